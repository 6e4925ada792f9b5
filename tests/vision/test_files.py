"""A tower in each of its forms: on the hub, in an mmproj file, and in Ollama's one file."""

import re
import shutil

import numpy as np
import pytest
from support.models import tiny_model, write_safetensors
from support.pictures import BLOCKS, PATCH, SEEING, WIDTH, asking, drawing
from support.variants import assert_close

import pyengine
from pyengine.checkpoints import Tensor
from pyengine.checkpoints.gguf_writer import ALIGNMENT, gguf_header
from pyengine.checkpoints.projectors import projector_among

CHAT = asking("Is", drawing(), "red?")


def logits(source, **settings):
    with pyengine.load(source, threads=1, **settings) as model:
        return model.logits(model.render(CHAT))


def rows(source):
    with pyengine.load(source, threads=1) as model:
        return model.render(CHAT).insets[0].rows.make()


def write_gguf(path, metadata, arrays):
    tensors = [Tensor.from_array(name, array) for name, array in arrays.items()]
    padded = (each.data.tobytes() + bytes(-each.nbytes % ALIGNMENT) for each in tensors)
    path.write_bytes(gguf_header(metadata, tensors) + b"".join(padded))
    return path


@pytest.mark.parametrize("name", SEEING)
def test_convert_writes_a_pair_that_can_be_saved_again(name, seeing, tmp_path):
    expected = logits(seeing(name))
    path = pyengine.convert(seeing(name), tmp_path / "model.gguf")
    assert_close(logits(path), expected)
    with pyengine.load(path, threads=1) as model:
        small = model.save(tmp_path / "small.gguf", quantize="Q8_0")
    assert np.array_equal(logits(small), logits(path, quantize="Q8_0"))
    assert_close(rows(small), rows(path), 0.05)
    with pyengine.open_checkpoint(tmp_path / "mmproj-small.gguf") as tower:
        assert tower.tensors["v.blk.0.ffn_up.weight"].dtype == "Q8_0"


def test_a_tower_in_f16(seeing, tmp_path):
    folder = seeing("smolvlm")
    path = pyengine.convert(folder, tmp_path / "model.gguf", quantize="F16")
    assert_close(rows(path), rows(folder))
    assert_close(logits(folder, quantize="F16"), logits(path))


def test_a_projector_elsewhere_or_of_another_model(seeing, tmp_path):
    path = pyengine.convert(seeing("gemma3"), tmp_path / "model.gguf")
    expected = logits(path)
    moved = (tmp_path / "mmproj-model.gguf").rename(tmp_path / "eyes.bin")
    assert not pyengine.inspect(path).vision
    with pytest.raises(pyengine.UnsupportedModelError, match="needs its mmproj file"):
        logits(path)
    assert np.array_equal(logits(path, projector=moved), expected)
    with pytest.raises(pyengine.ModelFileError, match="projector of another model: a Gemma 3"):
        pyengine.load(seeing("qwen35"), projector=moved)
    with pytest.raises(pyengine.ModelFileError, match="is no projector"):
        pyengine.load(path, projector=path)
    with pytest.raises(pyengine.ModelFileError, match="tokenizer lacks <start_of_image>"):
        logits(tiny_model("gemma3", tmp_path / "text"), projector=moved)
    with pytest.raises(pyengine.ModelFileError, match="projector="):
        pyengine.load(moved)


def test_older_and_unknown_mmproj_files(seeing, tmp_path, caplog):
    path = pyengine.convert(seeing("smolvlm"), tmp_path / "model.gguf")
    expected = logits(path)
    beside = tmp_path / "mmproj-model.gguf"
    with pyengine.open_checkpoint(shutil.copy(beside, tmp_path / "copy")) as tower:
        swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        arrays = {
            re.sub("ffn_(up|down)", lambda found: swap[found[0]], name): array
            for name, array in tower.state_dict().items()
        }
        write_gguf(beside, tower.metadata, arrays)
        assert np.array_equal(logits(path), expected)
        write_gguf(beside, tower.metadata | {"clip.projector_type": "pixtral"}, arrays)
    with pytest.raises(pyengine.UnsupportedModelError, match="'pixtral'"):
        logits(path)
    assert not pyengine.inspect(pyengine.convert(path, tmp_path / "out" / "text.gguf")).vision
    assert "will take text alone" in caplog.text


def ollamas_gemma3(hub):
    replacements = {
        "vision_tower.vision_model.embeddings": "v",
        "vision_tower.vision_model": "v",
        "encoder.layers": "blk",
        **{f"self_attn.{role}_proj": f"attn_{role}" for role in "qkv"},
        "self_attn.out_proj": "attn_output",
        "input_projection_weight": "input_projection.weight",
        "multi_modal_projector": "mm",
    }
    arrays = renamed(hub, replacements)
    arrays["mm.mm_soft_emb_norm.weight"] = arrays["mm.mm_soft_emb_norm.weight"] + 1
    return {"vision.image_size": 96, "mm.tokens_per_image": 144}, arrays


def ollamas_qwen(hub):
    replacements = {
        "model.visual": "v",
        "patch_embed.proj": "patch_embed",
        "blocks": "blk",
        "attn.proj": "attn_out",
        "merger_list": "merger",
    }
    arrays = renamed(hub, replacements)
    for name in [name for name in arrays if "attn.qkv" in name]:
        for role, part in zip("qkv", np.split(arrays.pop(name), 3), strict=True):
            arrays[name.replace("attn.qkv", f"attn_{role}")] = part
    arrays["v.patch_embed.weight"] = arrays["v.patch_embed.weight"].reshape(-1, 2, PATCH, PATCH)
    taps = hub.metadata["vision_config"]["deepstack_visual_indexes"]
    keys = {"vision.deepstack_visual_indexes": np.array(taps, np.int32)}
    return keys | {"vision.shortest_edge": 32**2, "vision.longest_edge": 112**2}, arrays


def renamed(hub, replacements):
    arrays = {}
    for name, array in hub.state_dict().items():
        for old, new in replacements.items():
            name = name.replace(old, new)
        if name.startswith(("v.", "mm.")):
            arrays[name] = array
    return arrays


@pytest.mark.parametrize("name", ["gemma3", "qwen3vl", "qwen35"])
def test_ollamas_one_file(name, seeing, tmp_path):
    """Under the names and keys that Ollama's converter gives."""
    pair = pyengine.convert(seeing(name), tmp_path / "pair" / "model.gguf")
    with pyengine.open_checkpoint(pair) as text, pyengine.open_checkpoint(seeing(name)) as hub:
        keys, arrays = (ollamas_gemma3 if name == "gemma3" else ollamas_qwen)(hub)
        keys |= {"vision.block_count": BLOCKS, "vision.embedding_length": WIDTH}
        keys |= {"vision.attention.head_count": 2, "vision.patch_size": PATCH}
        metadata = text.metadata | {f"{name}.{key}": value for key, value in keys.items()}
        metadata.pop("qwen3vl.n_deepstack_layers", None)
        if (sections := metadata.pop(f"{name}.rope.dimension_sections", None)) is not None:
            metadata[f"{name}.mrope_sections"] = sections[:3]
        blob = write_gguf(tmp_path / "sha256-0", metadata, text.state_dict() | arrays)
    assert_close(logits(blob), logits(pair))
    assert_close(logits(pyengine.convert(blob, tmp_path / "again" / "model.gguf")), logits(pair))


def test_an_adapter_of_the_tower_is_not_passed_over(seeing, tmp_path):
    modules = [
        "text_model.layers.0.self_attn.o_proj",
        "vision_model.encoder.layers.0.self_attn.q_proj",
    ]
    arrays = {}
    for module, columns in zip(modules, [128, WIDTH], strict=True):
        arrays[f"base_model.model.model.{module}.lora_A.weight"] = np.ones((2, columns), np.float32)
        arrays[f"base_model.model.model.{module}.lora_B.weight"] = np.ones((WIDTH, 2), np.float32)
    write_safetensors(tmp_path / "adapter_model.safetensors", arrays)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    with pytest.raises(pyengine.UnsupportedModelError, match="adapter also changes the vision"):
        logits(seeing("smolvlm"), lora=tmp_path)


@pytest.mark.parametrize(
    ("model", "expected", "others"),
    [
        ("gemma-3-4b-it-Q4_K_M", "mmproj-model-f16", "gemma-3-4b-it-Q8_0"),
        ("gemma-3-4b-it-q4_0", "mmproj-model-f16-4B", ""),
        ("Qwen3.5-2B-UD-Q4_K_XL", "mmproj-F16", "mmproj-BF16 mmproj-F32 Qwen3.5-2B-IQ4_XS"),
        ("SmolVLM-256M-Q8_0", "mmproj-SmolVLM-256M-Q8_0", "mmproj-SmolVLM-256M-f16 mmproj-x x"),
        ("SmolVLM-256M-f16", "mmproj-SmolVLM-256M-f16", "mmproj-SmolVLM-256M-Q8_0"),
        ("tuned.i1-Q4_0", "tuned.mmproj-f16", "base.Q4_0 base.mmproj-f16"),
        ("Q8_0/big-Q8_0-00001-of-00002", "mmproj-F16", "Q8_0/big-Q8_0-00002-of-00002"),
        ("gemma-3-4b-it-Q4_0", None, "medgemma-4b-it-Q4_0 mmproj-model-f16"),
        ("gemma-3-4b-it-Q4_0", None, "medgemma-4b-it-Q4_0 mmproj-medgemma-4b-it-f16"),
        ("gemma-3-4b-it-Q4_0", None, "mmproj-medgemma-4b-it-f16"),
    ],
)
def test_which_projector_goes_with_a_model(model, expected, others):
    names = [f"{name}.gguf" for name in (model, expected, *others.split()) if name]
    assert projector_among(names, names[0]) == (expected and f"{expected}.gguf")
