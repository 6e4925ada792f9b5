"""Files as other programs write them give the logits of the model that they were made from."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from support.models import random_weights, tiny_config, tiny_model, write_safetensors
from support.references import reference, sample
from support.variants import (
    YARN,
    assert_close,
    logits_of,
    network_of,
    torch_logits,
    transformers_model,
    write_hub,
    write_variant,
)

import pyengine
from pyengine.architectures import describe
from pyengine.checkpoints import Tensor, as_language_model, open_checkpoint
from pyengine.errors import ModelFileError, UnsupportedModelError

ONES = Tensor.from_array("ones", np.ones((32, 32), np.float32))
SENSES = dict.fromkeys(["v.blk.0.attn_k.weight", "a.conv.weight", "mm.0.weight", "mtp.fc"], ONES)
VISION = {"vision.block_count": 1, "vision.attention.layer_norm_epsilon": 1e-6}
EPS = "attention.layer_norm_rms_epsilon"
NO_BETAS = {"rope.scaling.yarn_beta_fast": None, "rope.scaling.yarn_beta_slow": None}


def converted(folder):
    return open_checkpoint(pyengine.convert(folder, folder / "model.gguf"))


def rewritten(file, keys, renames=(), tensors=(), architecture=None):
    """A key of None is left out. `renames` are pairs of a part of a name and its replacement."""
    old = file.metadata["general.architecture"]
    new = architecture or old
    metadata = {key.replace(f"{old}.", f"{new}.", 1): v for key, v in file.metadata.items()}
    metadata |= {"general.architecture": new} | {f"{new}.{key}": v for key, v in keys.items()}
    found = dict(file.tensors)
    for part, replacement in renames:
        found = {name.replace(part, replacement): tensor for name, tensor in found.items()}
    metadata = {key: value for key, value in metadata.items() if value is not None}
    return replace(file, metadata=metadata, tensors=found | dict(tensors))


def assert_same_model(file, folder, caplog):
    """Also once converted, which must not restate anything a second time."""
    expected = logits_of(network_of(folder))
    assert_close(logits_of(describe(file)), expected)
    assert_close(logits_of(network_of(pyengine.convert(file, folder / "again.gguf"))), expected)
    assert not caplog.records


def test_ollamas_gemma3_1b(tmp_path, caplog):
    folder = tiny_model("gemma3", tmp_path, max_position_embeddings=32768)
    keys = dict.fromkeys(["rope.freq_base", "rope.freq_base_swa", "attention.scale"])
    keys |= {"rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4}
    file = rewritten(converted(folder), keys | {"final_logit_softcapping": 3.0})
    assert_same_model(file, folder, caplog)


@pytest.mark.parametrize("context", [8192, 131072])
def test_ollamas_gemma3_4b(context, tmp_path, caplog):
    folder = tiny_model("gemma3", tmp_path, rope_scaling={"rope_type": "linear", "factor": 8.0})
    file = converted(folder)
    keys = {key.removeprefix("gemma3."): None for key in file.metadata if ".rope." in key}
    keys |= VISION | {EPS: None, "context_length": context, "mm.tokens_per_image": 256}
    file = rewritten(file, keys, tensors=SENSES)
    file.metadata["tokenizer.ggml.tokens"] = [*file.metadata["tokenizer.ggml.tokens"], "<image>"]
    file.metadata["tokenizer.ggml.token_type"] = [*file.metadata["tokenizer.ggml.token_type"], 3]
    assert_same_model(file, folder, caplog)


def test_a_gemma3_keeps_a_cap_that_its_config_states(tmp_path, caplog):
    folder = tiny_model("gemma3", tmp_path, final_logit_softcapping=3.0)
    keys = {"rope.freq_base_swa": None, "rope.local.freq_base": 1e4}
    assert_same_model(rewritten(converted(folder), keys, tensors=SENSES), folder, caplog)


@pytest.mark.parametrize("interval", [4, None])
def test_ollamas_qwen35(interval, tmp_path, caplog):
    folder = tiny_model("qwen35", tmp_path)
    keys = VISION | {
        "attention.head_count_kv": np.array([0, 0, 0, 2], np.uint32),
        "full_attention_interval": interval,
        "image_token_id": 5,
        "mrope_sections": np.array([11, 11, 10]),
        "rope.dimension_sections": np.array([11, 11, 10]),
        "rope.mrope_interleaved": True,
        "ssm.v_head_reordered": True,
    }
    file = rewritten(converted(folder), keys, [("ssm_dt.bias", "ssm_dt")], SENSES)
    assert_same_model(file, folder, caplog)
    with pytest.raises(UnsupportedModelError, match="v_head_reordered"):
        describe(rewritten(file, {"ssm.v_head_reordered": False}))


@pytest.mark.parametrize(
    ("variant", "keys", "renames"),
    [
        ("lfm2", {"feed_forward_length": 144}, [("token_embd_norm", "output_norm")]),
        ("llama", {"attention.head_dim": 32, "rope.dimension_count": 16}, []),
        (
            "qwen3moe",
            {"expert_feed_forward_length": None, "expert_weights_norm": None}
            | {"norm_top_k_prob": True},
            [],
        ),
        (
            "mistral3",
            NO_BETAS
            | dict.fromkeys(["attention.temperature_scale", "rope.scaling.attn_factor"])
            | {"rope.scaling.beta_fast": 32.0, "rope.scaling.beta_slow": 1.0}
            | {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0}
            | {"rope.scaling_beta": 0.1, "spatial_merge_size": 2, "image_token_index": 10},
            [],
        ),
        ("llama-mixtral", {}, [("_up_", "_swap_"), ("_down_", "_up_"), ("_swap_", "_down_")]),
        ("gemma4-experts", {}, [("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")]),
        ("qwen35moe", {"feed_forward_length": 0}, []),
        ("qwen2", {"rope.scaling.type": "", "rope.scaling.factor": 0.0}, []),
    ],
)
def test_ollamas_other_families(variant, keys, renames, tmp_path, caplog):
    folder = write_variant(variant, tmp_path)
    assert_same_model(rewritten(converted(folder), keys, renames, SENSES), folder, caplog)


@pytest.mark.parametrize(
    ("architecture", "betas"), [("olmo2", NO_BETAS), ("olmo3", NO_BETAS), ("olmo2", {})]
)
def test_olmo3s_attn_factor_is_all_of_yarns_magnitude(architecture, betas, tmp_path, caplog):
    folder = write_variant("olmo2-olmo3", tmp_path)
    keys = betas | {"rope.scaling.attn_factor": 1 + 0.1 * math.log(YARN["factor"])}
    file = rewritten(converted(folder), keys, architecture=architecture)
    assert_close(sample(logits_of(describe(file))), reference("olmo2-olmo3"))
    assert_same_model(file, folder, caplog)


def test_an_olmo3_that_pyengine_converted_keeps_its_own_magnitude(tmp_path, caplog):
    scaling = YARN | {"attention_factor": 1.1}
    folder = tiny_model(
        "olmo2",
        tmp_path,
        model_type="olmo3",
        sliding_window=24,
        num_hidden_layers=4,
        rope_scaling=scaling,
    )
    assert_same_model(converted(folder), folder, caplog)


def test_vllms_attn_factor_is_not_taken_for_the_magnitude(tmp_path, caplog):
    folder = write_variant("qwen3-yarn", tmp_path)
    keys = {"rope.scaling.yarn_attn_factor": 1 / (1 + 0.1 * math.log(YARN["factor"]))}
    assert_same_model(rewritten(converted(folder), keys), folder, caplog)


def test_llama_cpp_joins_qwen35s_matrices_that_share_their_input(tmp_path, caplog):
    folder = tiny_model("qwen35", tmp_path)
    file = converted(folder)
    joins = {
        "attn_qkv_gate": ["attn_qkv", "attn_gate"],
        "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    }
    for block in range(3):
        for joined, parts in joins.items():
            rows = np.vstack([file.tensors.pop(f"blk.{block}.{p}.weight").floats() for p in parts])
            file.tensors[f"blk.{block}.{joined}.weight"] = Tensor.from_array(joined, rows)
    assert_same_model(file, folder, caplog)


def test_llama_cpp_holds_a_shared_experts_gate_as_a_vector(tmp_path, caplog):
    folder = tiny_model("qwen35moe", tmp_path)
    file = converted(folder)
    gates = {name: each.reshaped(64) for name, each in file.tensors.items() if "inp_shexp" in name}
    assert_same_model(rewritten(file, {}, tensors=gates), folder, caplog)


def test_ollamas_gemma3_gets_the_template_that_its_file_lacks(tmp_path):
    file = rewritten(converted(tiny_model("gemma3", tmp_path)), {EPS: None})
    del file.metadata["tokenizer.chat_template"]
    with pyengine.load(file, threads=1) as model:
        prompt = model.detokenize(model.render([{"role": "user", "content": "hi"}]))
    assert prompt.endswith("<start_of_turn>user\nhi<end_of_turn>\n<start_of_turn>model\n")


def test_a_gguf_that_holds_ropes_frequencies(tmp_path, caplog):
    folder = tiny_model("llama", tmp_path)
    file = rewritten(converted(folder), {}, tensors={"blk.0.attn_rot_embd": ONES})
    assert_same_model(file, folder, caplog)


@pytest.mark.parametrize(
    ("family", "stated", "restated"),
    [
        ("gemma4", {"model": "llama"}, {"model": "gemma4"}),
        ("mistral3", {"pre": "default"}, {"pre": "tekken"}),
    ],
)
def test_ollamas_names_for_tokenizers(family, stated, restated, tmp_path):
    file = converted(tiny_model(family, tmp_path))
    file.metadata.update({f"tokenizer.ggml.{key}": value for key, value in stated.items()})
    metadata = as_language_model(file).metadata
    assert {key: metadata[f"tokenizer.ggml.{key}"] for key in restated} == restated


def resaved(family, folder, rename=str, extra=(), **config):
    weights = random_weights(family, tiny_config(family))
    arrays = {rename(name): array for name, array in weights.items() if rename(name)}
    tiny_model(family, folder, **config)
    write_safetensors(
        folder / "model.safetensors", arrays | dict.fromkeys(extra, np.ones((1, 64), np.float32))
    )
    return folder


@pytest.mark.parametrize(
    ("rename", "extra"),
    [
        ("_orig_mod.{}".format, []),
        ("module._orig_mod.{}".format, []),
        ("base_model.model.{}".format, []),
        (lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module._orig_mod.mlp."), []),
        ("pretrained_model.{}".format, ["v_head.summary.weight", "v_head.summary.bias"]),
        (str, [f"model.layers.0.self_attn.rotary_emb.{each}_cached" for each in ("cos", "sin")]),
    ],
)
def test_what_trainers_wrap_around_a_model_or_save_beside_it(rename, extra, tmp_path):
    network = network_of(resaved("llama", tmp_path, rename, extra))
    assert_close(sample(logits_of(network)), reference("llama"))


def test_a_tensor_of_unknown_use_does_not_make_a_file_damaged(tmp_path):
    with pytest.raises(
        ModelFileError, match=r"Unused: model\.mixer\.weight\. The file is a variant"
    ):
        network_of(resaved("llama", tmp_path, extra=["model.mixer.weight"]))


@pytest.mark.parametrize(
    ("extra", "config"),
    [([], {}), (["score.weight"], {"architectures": ["LlamaForSequenceClassification"]})],
)
def test_a_model_without_a_head_only_embeds_in_every_form(extra, config, tmp_path):
    def body(name):
        return name.removeprefix("model.") if name != "lm_head.weight" else None

    head = random_weights("llama", tiny_config("llama"))["lm_head.weight"]
    folder = resaved("llama", tmp_path / "body", body, extra, **config)
    gguf = network_of(pyengine.convert(folder, tmp_path / "body.gguf"))
    for network in network_of(folder), gguf, network_of(write_hub(gguf, tmp_path / "back")):
        hidden = logits_of(network)
        assert_close(sample(hidden @ head.T), reference("llama"))
        with pytest.raises(UnsupportedModelError, match="only `embed` works"):
            network.require_head()


UNIFIED = {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": None}


def test_gemma4_unified(tmp_path):
    path = write_variant("gemma4-dense", tmp_path) / "config.json"
    text = json.loads(path.read_text()) | {"model_type": "gemma4_unified_text"}
    del text["hidden_size_per_layer_input"]
    path.write_text(json.dumps({"model_type": "gemma4_unified", "text_config": text}))
    file = open_checkpoint(tmp_path)
    seeing = replace(file, tensors=file.tensors | {"model.vision_embedder.pos_embedding": ONES})
    assert_close(sample(logits_of(describe(seeing))), reference("gemma4-dense"))


@pytest.mark.oracle
def test_gemma4_unified_against_transformers(tmp_path):
    folder = tiny_model("gemma4", tmp_path, **UNIFIED)
    assert_close(logits_of(network_of(folder)), torch_logits(transformers_model(folder)))
