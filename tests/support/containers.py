"""Writers of GGUF, legacy GGML, PyTorch and tar files for tests. None of them uses pyengine."""

import io
import json
import pickle
import struct
import tarfile
import zipfile
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import numpy as np


def read_hub(folder):
    """A hub folder's config, and its F32 or BF16 weights as float32."""
    data = np.fromfile(folder / "model.safetensors", np.uint8)
    start = 8 + int(data[:8].view("<u8")[0])
    weights = {}
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if name != "__metadata__" and not name.endswith(".attn.bias"):
            stored = data[start:][slice(*entry["data_offsets"])]
            if entry["dtype"] == "BF16":
                stored = stored.view("<u2").astype("<u4") << 16
            weights[name.removeprefix("transformer.")] = stored.view("<f4").reshape(entry["shape"])
    return json.loads((folder / "config.json").read_text()), weights


def gguf_bytes(keys=(), tensors=(), data=b"", *, version=3, counts=None):
    """`keys` are (name, type id, encoded value); `tensors`, (name, dims, type id, offset)."""
    size = "I" if version == 1 else "Q"

    def string(text):
        return struct.pack(f"<{size}", len(text)) + text.encode()

    header = b"GGUF" + struct.pack(f"<I2{size}", version, *(counts or (len(tensors), len(keys))))
    for name, kind, value in keys:
        header += string(name) + struct.pack("<I", kind) + value
    for name, dims, kind, offset in tensors:
        header += string(name) + struct.pack(
            f"<I{len(dims)}{size}IQ", len(dims), *dims, kind, offset
        )
    return header + bytes(-len(header) % 32) + data


def write_gguf(path, arrays, *, fill=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    fill(writer)
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def old_blocks(values, dtype, version):
    """Quantize `values`, and lay the blocks out as that version of ggml did."""
    kind = gguf.GGMLQuantizationType[dtype]
    blocks = gguf.quants.quantize(values, kind)
    if version == 3 or dtype in ("F32", "F16"):
        return blocks.tobytes()
    blocks = blocks.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]).copy()
    if version == 1 and dtype != "Q8_0":
        codes = np.hstack([blocks[:, -16:] & 15, blocks[:, -16:] >> 4])
        blocks[:, -16:] = codes[:, 0::2] | (codes[:, 1::2] << 4)
    narrow = {"Q4_0": 2, "Q4_1": 4, "Q8_0": 2}.get(dtype, 0)
    scales = blocks[:, :narrow].copy().view("<f2").astype("<f4")
    return np.hstack([scales.view(np.uint8), blocks[:, narrow:]]).tobytes()


def write_ggml_tensors(file, arrays, dtype, version, *, aligned):
    for name, array in arrays.items():
        kind = dtype if array.ndim == 2 and name != "model/wpe" else "F32"
        fields = (array.ndim, len(name), gguf.GGMLQuantizationType[kind], *array.shape[::-1])
        file.write(struct.pack(f"<{len(fields)}I", *fields) + name.encode())
        file.write(bytes(-file.tell() % 32 * aligned) + old_blocks(array, kind, version))


def hub_tokens(folder):
    """The bytes of each token of a byte-level tokenizer.json."""
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    byte_of = {letter: byte for byte, letter in gguf.vocab.bytes_to_unicode().items()}
    return [bytes(map(byte_of.get, token)) for token in sorted(vocabulary, key=vocabulary.get)]


def write_llama_ggml(path, folder, magic="ggjt", version=3, dtype="F32"):
    config, weights = read_hub(folder)
    width, heads = config["hidden_size"], config["num_attention_heads"]
    arrays = {
        "tok_embeddings.weight": weights["model.embed_tokens.weight"],
        "norm.weight": weights["model.norm.weight"],
        "output.weight": weights.get("lm_head.weight", weights["model.embed_tokens.weight"]),
    }
    roles = {f"self_attn.{role}_proj": f"attention.w{role}" for role in "qkvo"} | {
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
    }
    for layer in range(config["num_hidden_layers"]):
        for hub, role in roles.items():
            array = weights[f"model.layers.{layer}.{hub}.weight"]
            if role in ("attention.wq", "attention.wk"):  # rope pairs neighbours here
                halves = array.reshape(-1, 2, width // heads // 2, width)
                array = halves.swapaxes(1, 2).reshape(array.shape)
            arrays[f"layers.{layer}.{role}.weight"] = array
    size = config["vocab_size"]
    tokens = [" ⁇ ".encode(), b"", b"", *(bytes([byte]) for byte in range(256))]
    tokens += [b" ", b"a", b"b", b" a", b"ab", b" ab"]
    tokens += [b"#%d" % token for token in range(len(tokens), size)]
    # The only record of the FFN's width, for readers that do not look at the shapes.
    multiple = config["intermediate_size"]
    header = (size, width, multiple, heads, config["num_hidden_layers"], width // heads)
    with path.open("wb") as file:
        file.write(magic.encode()[::-1] + (struct.pack("<I", version) if version else b""))
        file.write(
            struct.pack(
                "<7I", *header, gguf.LlamaFileType[FILE_TYPES.get(dtype, f"MOSTLY_{dtype}")]
            )
        )
        for token, piece in enumerate(tokens):
            score = struct.pack("<f", -token) if version else b""
            file.write(struct.pack("<I", len(piece)) + piece + score)
        write_ggml_tensors(file, arrays, dtype, max(version, 1), aligned=magic == "ggjt")
    return path


FILE_TYPES = {"F32": "ALL_F32"}


def write_gpt2_ggml(path, folder, version=3, dtype="F32", *, early=False):
    """`early` converters transposed only the last matrix of each layer."""
    config, weights = read_hub(folder)
    arrays = {}
    for name, array in weights.items():
        module, kind = name.replace("h.", "h", 1).replace(".", "/").rsplit("/", 1)
        if array.ndim == 2 and name.startswith("h.") and (not early or "mlp.c_proj" in name):
            array = np.ascontiguousarray(array.T)
        suffix = "/b" if kind == "bias" else "/g" if "ln_" in name else "/w" * ("c_" in name)
        arrays[f"model/{module}{suffix}"] = array
    file_type = gguf.LlamaFileType[FILE_TYPES.get(dtype, f"MOSTLY_{dtype}")] + 1000 * (version - 1)
    header = [config[key] for key in ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")]
    with path.open("wb") as file:
        file.write(b"lmgg" + struct.pack("<7I", *header, file_type, config["vocab_size"]))
        file.writelines(struct.pack("<I", len(piece)) + piece for piece in hub_tokens(folder))
        write_ggml_tensors(file, arrays, dtype, version, aligned=False)
    return path


class View(NamedTuple):
    """A torch tensor on a flat storage. Offset and strides count values."""

    storage: np.ndarray
    offset: int
    shape: tuple
    strides: tuple


class Name(NamedTuple):
    """A global in a pickle, which is called if it has `arguments`."""

    dotted: str
    arguments: tuple | None = None


@dataclass(eq=False)
class Built:
    """An object in a pickle, which is made by `call` and then given `state`."""

    call: Name
    state: dict


class Persistent(NamedTuple):
    key: tuple


STORAGES = {"f8": "Double", "f4": "Float", "f2": "Half", "i8": "Long", "c8": "ComplexFloat"}


def pickled(value, storages=None, old=False):
    """Protocol 2, with arrays as torch would put them. Fills `storages` with their data."""

    def encode(value):
        if isinstance(value, np.ndarray):
            packed = value.copy()
            strides = tuple(stride // packed.itemsize for stride in packed.strides)
            value = View(packed.reshape(-1), 0, packed.shape, strides)
        if isinstance(value, View):
            known = [key for key, storage in storages.items() if storage is value.storage]
            key = known[0] if known else str(len(storages))
            storages[key] = value.storage
            kind = Name(f"torch.{STORAGES[value.storage.dtype.str[1:]]}Storage")
            stored = Persistent(("storage", kind, key, "cpu", value.storage.size, *[None] * old))
            hooks = Name("collections.OrderedDict", ())
            value = Name("torch._utils._rebuild_tensor_v2", (stored, *value[1:], False, hooks))
        if isinstance(value, Persistent):
            return encode(value.key) + pickle.BINPERSID
        if isinstance(value, Built):
            return encode(value.call) + encode(value.state) + pickle.BUILD
        if isinstance(value, Name):
            named = pickle.GLOBAL + "\n".join([*value.dotted.rsplit(".", 1), ""]).encode()
            return named + (b"" if value.arguments is None else encode(value.arguments) + b"R")
        if isinstance(value, dict):
            return b"}(" + b"".join(encode(k) + encode(v) for k, v in value.items()) + b"u"
        if isinstance(value, list):
            return b"](" + b"".join(map(encode, value)) + b"e"
        if isinstance(value, tuple):
            return b"(" + b"".join(map(encode, value)) + b"t"
        return pickle.dumps(value, 2)[2:-1]

    return b"\x80\x02" + encode(value) + b"."


def torch_bytes(saved, *, old=False, compression=zipfile.ZIP_STORED):
    storages = {}
    main = pickled(saved, storages, old)
    if old:
        keys = sorted(storages, reverse=True)
        opening = [0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}]
        data = [struct.pack("<q", storages[key].size) + storages[key].tobytes() for key in keys]
        return b"".join([*map(pickled, opening), main, pickled(keys), *data])
    members = {f"archive/data/{key}": storage.tobytes() for key, storage in storages.items()}
    return zip_bytes({"archive/data.pkl": main} | members, compression)


def zip_bytes(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def write_tar(path, members, *, gzip=False):
    with tarfile.open(
        path, "w:gz" if gzip else "w", **({"compresslevel": 0} if gzip else {})
    ) as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name if name.startswith("/") else f"./{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path
