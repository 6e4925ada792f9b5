"""Rewrites a hub model as Megatron holds it, and packs that as a NeMo archive."""

import json
import re

import numpy as np
import yaml

from support.containers import Built, Name, pickled, read_hub, torch_bytes, write_tar

HASH = "0123456789abcdef" * 2
OLDER_NAMES = {
    "model.": "model.language_model.",
    "decoder.": "encoder.",
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
}
# The hub's model type -> its key for eps, then Megatron's norm, activation and share of rope.
ROTARY = {
    "llama": ("rms_norm_eps", "rmsnorm", "fast-swiglu", 1.0),
    "stablelm": ("layer_norm_eps", "layernorm", "fast-swiglu", 0.25),
    "nemotron": ("norm_eps", "layernorm1p", "squared-relu", 0.5),
}


def megatron_model(folder, *, padding=0):
    """Settings, a Megatron Core state dict, and the tokenizer's members."""
    config, weights = read_hub(folder)
    settings, arrays = (from_gpt2 if config["model_type"] == "gpt2" else from_rotary)(
        config, weights
    )
    for name in arrays.keys() & {"embedding.word_embeddings.weight", "output_layer.weight"}:
        arrays[name] = np.pad(arrays[name], [(0, padding), (0, 0)], constant_values=1)
    settings |= {
        "target": "nemo.collections.nlp.models.language_modeling.MegatronGPTModel",
        "share_embeddings_and_output_weights": "output_layer.weight" not in arrays,
    }
    if config["model_type"] in ROTARY:
        settings["tokenizer"] = {"library": "huggingface"}
        members = {f"{HASH}_tokenizer.json": (folder / "tokenizer.json").read_bytes()}
    else:
        bpe = json.loads((folder / "tokenizer.json").read_bytes())["model"]
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in bpe["merges"]]
        members = {
            f"{HASH}_bpe.json": json.dumps(bpe["vocab"]).encode(),
            f"{HASH}_bpe.txt": "\n".join(merges).encode(),
        }
        settings["tokenizer"] = {
            "vocab_file": f"nemo:{HASH}_bpe.json",
            "merge_file": f"nemo:{HASH}_bpe.txt",
        }
    return settings, {f"model.{name}": array for name, array in arrays.items()}, members


def grouped(queries, keys, values, groups):
    """Each group's query heads, key head and value head in turn."""
    shares = zip(*(np.split(part, groups) for part in (queries, keys, values)), strict=True)
    return np.concatenate([share for group in shares for share in group])


def fused_layer(hub, groups):
    """One layer's weights, or its biases, by the start of their names in Megatron."""
    layer = {
        "self_attention.linear_qkv.layer_norm_": hub.get("input_layernorm"),
        "self_attention.linear_proj.": hub.get("o_proj"),
        "mlp.linear_fc1.layer_norm_": hub.get("post_attention_layernorm"),
        "mlp.linear_fc2.": hub.get("down_proj"),
    }
    if "q_proj" in hub:
        projections = (hub[f"{role}_proj"] for role in "qkv")
        layer["self_attention.linear_qkv."] = grouped(*projections, groups)
    if inner := [hub[name] for name in ("gate_proj", "up_proj") if name in hub]:
        layer["mlp.linear_fc1."] = np.concatenate(inner)
    return {name: array for name, array in layer.items() if array is not None}


def from_rotary(config, weights):
    eps_key, norm, activation, share = ROTARY[config["model_type"]]
    arrays = {"embedding.word_embeddings.weight": weights["model.embed_tokens.weight"]}
    for kind in "weight", "bias":
        for index in range(config["num_hidden_layers"]):
            hub = {
                name.split(".")[-2]: array
                for name, array in weights.items()
                if f".layers.{index}." in name and name.endswith(kind)
            }
            for name, array in fused_layer(hub, config["num_key_value_heads"]).items():
                arrays[f"decoder.layers.{index}.{name}{kind}"] = array
        if f"model.norm.{kind}" in weights:
            arrays[f"decoder.final_layernorm.{kind}"] = weights[f"model.norm.{kind}"]
    if "lm_head.weight" in weights:
        arrays["output_layer.weight"] = weights["lm_head.weight"]
    return {
        "num_layers": config["num_hidden_layers"],
        "hidden_size": config["hidden_size"],
        "ffn_hidden_size": config["intermediate_size"],
        "num_attention_heads": config["num_attention_heads"],
        "num_query_groups": config["num_key_value_heads"],
        "kv_channels": config.get("head_dim"),
        "max_position_embeddings": config["max_position_embeddings"],
        "layernorm_epsilon": config.get(eps_key, 1e-5),
        "rotary_base": config.get("rope_theta"),
        "rotary_percentage": config.get("partial_rotary_factor", share),
        "position_embedding_type": "rope",
        "normalization": norm,
        "activation": activation,
        "bias": config.get("mlp_bias", False),
    }, arrays


def from_gpt2(config, weights):
    arrays = {
        "embedding.word_embeddings.weight": weights["wte.weight"],
        "embedding.position_embeddings.weight": weights["wpe.weight"],
    }
    modules = {
        "ln_1": "self_attention.linear_qkv.layer_norm_",
        "attn.c_attn": "self_attention.linear_qkv.",
        "attn.c_proj": "self_attention.linear_proj.",
        "ln_2": "mlp.linear_fc1.layer_norm_",
        "mlp.c_fc": "mlp.linear_fc1.",
        "mlp.c_proj": "mlp.linear_fc2.",
    }
    for kind in "weight", "bias":
        for index in range(config["n_layer"]):
            for hub, module in modules.items():
                array = np.ascontiguousarray(weights[f"h.{index}.{hub}.{kind}"].T)
                if hub == "attn.c_attn":
                    array = grouped(*np.split(array, 3), config["n_head"])
                arrays[f"decoder.layers.{index}.{module}{kind}"] = array
        arrays[f"decoder.final_layernorm.{kind}"] = weights[f"ln_f.{kind}"]
    return {
        "num_layers": config["n_layer"],
        "hidden_size": config["n_embd"],
        "num_attention_heads": config["n_head"],
        "encoder_seq_length": config["n_positions"],
        "openai_gelu": True,
    }, arrays


def with_older_names(arrays):
    pattern = re.compile("|".join(map(re.escape, OLDER_NAMES)))
    return {pattern.sub(lambda m: OLDER_NAMES[m[0]], name): array for name, array in arrays.items()}


def rank_slice(name, array, rank, ranks, gated):
    if "norm" in name or "position" in name:
        return array
    if "linear_proj" in name or "linear_fc2" in name:
        return np.split(array, ranks, axis=1)[rank] if array.ndim == 2 else array
    halves = np.split(array, 2 if gated and "linear_fc1" in name else 1)
    return np.concatenate([np.split(half, ranks)[rank] for half in halves])


def rank_members(settings, arrays, ranks, stages, save=torch_bytes):
    per_stage, gated = settings["num_layers"] // stages, "glu" in settings.get("activation", "")
    members = {}
    for stage in range(stages):
        held = {}
        for name, array in arrays.items():
            if layer := re.search(r"layers\.(\d+)", name):
                owner, local = divmod(int(layer[1]), per_stage)
                name = name.replace(layer[0], f"layers.{local}")
            else:
                owner = 0 if "embedding" in name else stages - 1
            if owner == stage:
                held[name] = array
        if 0 < stage == stages - 1 and settings["share_embeddings_and_output_weights"]:
            held["model.word_embeddings.weight"] = arrays["model.embedding.word_embeddings.weight"]
        for rank in range(ranks):
            folder = f"tp_rank_{rank:02}_pp_rank_{stage:03}" if stages > 1 else f"mp_rank_{rank:02}"
            share = {
                name: rank_slice(name, array, rank, ranks, gated) for name, array in held.items()
            }
            members[f"{folder}/model_weights.ckpt"] = save(share)
    return members


def stacked(arrays):
    """The layers on axis 0, as sharded weights have them."""
    stacks = {}
    for name, array in arrays.items():
        stacks.setdefault(re.sub(r"layers\.\d+", "layers", name), []).append(array)
    return {
        name: np.stack(stack) if "layers" in name else stack[0] for name, stack in stacks.items()
    }


def zarr_members(arrays):
    """A chunk for each layer, and two for each other tensor."""
    members = {"model_weights/metadata.json": b'{"sharded_backend": "zarr"}'}
    for name, array in stacked(arrays).items():
        chunks = np.split(array, len(array) if "layers" in name else 2)
        description = {"shape": array.shape, "chunks": chunks[0].shape, "dtype": array.dtype.str}
        description |= {"order": "C", "compressor": None, "filters": None, "fill_value": None}
        members[f"model_weights/{name}/.zarray"] = json.dumps(description).encode()
        for index, chunk in enumerate(chunks):
            members[f"model_weights/{name}/{index}{'.0' * (array.ndim - 1)}"] = chunk.tobytes()
    return members


def torch_dist_members(arrays):
    """Two chunks for each tensor, all in one file. Equal chunks are stored once."""

    def described(kind, **state):
        return Built(Name(f"torch.distributed.checkpoint.metadata.{kind}", ()), state)

    data, tensors, places = b"", {}, {}
    properties = described("TensorProperties", dtype=Name("torch.float32"))
    for name, array in stacked(arrays).items():
        tensors[name] = described("TensorStorageMetadata", size=array.shape, properties=properties)
        for number, chunk in enumerate(np.split(array, 2)):
            corner, saved = (number * len(chunk), *[0] * (array.ndim - 1)), torch_bytes(chunk)
            data += b"" if saved in data else saved
            places[described("MetadataIndex", fqn=name, offset=corner)] = described(
                "StorageInfo", relative_path="0.distcp", offset=data.index(saved), length=len(saved)
            )
    index = described("Metadata", state_dict_metadata=tensors, storage_data=places)
    return {"model_weights/.metadata": pickled(index), "model_weights/0.distcp": data}


def write_nemo(path, settings, members, *, gzip=False):
    return write_tar(
        path, {"model_config.yaml": yaml.safe_dump(settings).encode()} | members, gzip=gzip
    )
