"""What `describe` refuses, and how the caller corrects a file."""

import json
import random
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from support.models import FAMILIES, FULL, tiny_model
from support.variants import (
    LLAMA3,
    ORIGINAL,
    YARN,
    gguf_checkpoint,
    hub_checkpoint,
    logits_of,
    network_of,
    stating,
    write_gguf,
    write_variant,
)

from pyengine.architectures import describe, require_supported
from pyengine.architectures.export import as_gguf
from pyengine.checkpoints import Tensor, open_checkpoint
from pyengine.errors import Error, ModelFileError, UnsupportedModelError


def holding(checkpoint, shapes):
    """With tensors of these shapes added or replaced; None takes one away."""
    tensors = checkpoint.tensors | {
        name: shape and Tensor.from_array(name, np.ones(shape, np.float32))
        for name, shape in shapes.items()
    }
    return replace(checkpoint, tensors={name: t for name, t in tensors.items() if t is not None})


@pytest.mark.parametrize(
    ("opened", "missing", "misshapen", "unused"),
    [
        (gguf_checkpoint, "blk.1.attn_k.weight", "blk.0.ffn_norm.weight", "blk.0.attn_q.scale"),
        (
            hub_checkpoint,
            "model.layers.1.self_attn.k_proj.weight",
            "model.layers.0.mlp.up_proj.weight",
            "model.layers.0.self_attn.q_norm.weight",
        ),
        (hub_checkpoint, "model.norm.weight", "lm_head.weight", "score.weight"),
    ],
)
def test_all_faulty_tensors_are_named_at_once(opened, missing, misshapen, unused, tmp_path):
    faulty = holding(opened("llama", tmp_path), {missing: None, misshapen: (3,), unused: (3,)})
    with pytest.raises(ModelFileError) as raised:
        describe(faulty)
    for part in (f"Missing: {missing}.", f"Misshapen: {misshapen} is [3]", f"Unused: {unused}."):
        assert part in str(raised.value)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen2", "model.layers.1.self_attn.v_proj.bias"),
        ("gpt2", "transformer.h.0.mlp.c_fc.bias"),
        ("phi3", "model.layers.0.self_attn.qkv_proj.weight"),
        ("gemma4", "model.layers.1.self_attn.v_proj.weight"),
        ("qwen3moe", "model.layers.1.mlp.experts.3.up_proj.weight"),
    ],
)
def test_a_tensor_that_other_models_do_without_is_still_missed(family, name, tmp_path):
    with pytest.raises(ModelFileError, match=f"Missing: {name}"):
        describe(holding(hub_checkpoint(family, tmp_path), {name: None}))


@pytest.mark.parametrize(
    ("opened", "family", "keys", "message"),
    [
        (gguf_checkpoint, "llama", {"general.architecture": "mamba"}, "'mamba'.*gemma3.*llama"),
        (gguf_checkpoint, "llama", {"general.architecture": "__init__"}, "'__init__'.*llama"),
        (gguf_checkpoint, "llama", {"llama.rope.scaling.type": "ntk"}, "'ntk'.*linear, yarn"),
        (gguf_checkpoint, "llama", {"llama.attention.causal": False}, "attention.causal"),
        (gguf_checkpoint, "qwen3", {"prism.hadamard.version": 1}, "prism.hadamard"),
        (hub_checkpoint, "qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (hub_checkpoint, "qwen3", {"rope_scaling": YARN | {"truncate": None}}, "truncate"),
        (hub_checkpoint, "llama", {"rope_parameters": {FULL: {}}}, "by layer type"),
        (hub_checkpoint, "llama", {"per_layer_config": {"0": {"skip": ["mlp"]}}}, "per_layer"),
        (hub_checkpoint, "gemma4", {"per_layer_config": {"0": {"skip": ["mlp"]}}}, "'skip'"),
        (hub_checkpoint, "llama", {"model_type": "mistral", "mlp_bias": True}, "mlp_bias"),
        (hub_checkpoint, "llama", {"model_type": "t5"}, "'t5'.*gemma3_text.*mistral"),
        (hub_checkpoint, "llama", {"rope_scaling": {"type": "dynamic"}}, "'dynamic'.*llama3"),
        (hub_checkpoint, "llama", {"hidden_act": "mish"}, "'mish'.*silu"),
        (hub_checkpoint, "stablelm", {"qk_layernorm": True}, "qk_layernorm"),
        (hub_checkpoint, "stablelm", {"use_parallel_residual": True}, "use_parallel_residual"),
        (hub_checkpoint, "llama", {"quantization_config": {"quant_method": "awq"}}, "awq"),
        (hub_checkpoint, "gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer"),
        (hub_checkpoint, "gemma2", {"layer_types": ["chunked"] * 2}, "'chunked'.*sliding"),
        (hub_checkpoint, "gemma2", {"use_bidirectional_attention": True}, "bidirectional"),
    ],
)
def test_what_is_not_built_is_refused_by_name(opened, family, keys, message, tmp_path):
    with pytest.raises(UnsupportedModelError, match=message):
        describe(stating(opened(family, tmp_path), keys))


def test_a_config_alone_tells_whether_a_model_is_supported(tmp_path):
    bare = replace(hub_checkpoint("llama", tmp_path), tensors={})
    require_supported(bare)
    for keys in {"model_type": "mamba"}, {"quantization_config": {"quant_method": "awq"}}:
        with pytest.raises(UnsupportedModelError, match=next(iter(keys))):
            require_supported(stating(bare, keys))


def test_weights_without_a_config(tmp_path):
    (tiny_model("llama", tmp_path) / "config.json").unlink()
    with pytest.raises(ModelFileError, match=r"needs a config\.json"):
        network_of(tmp_path)


ODD_VALUES = [0, -1, 1, 3, 500, 2**18, 2**31 - 1, 2**60, 10**400, 1e-300, 0.5, 1e30, float("nan")]
ODD_VALUES += [None, True, "", "llama", [], [0], [[1]] * 2, [2**60] * 4, {}, {"type": []}]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("opened", [hub_checkpoint, gguf_checkpoint])
@pytest.mark.parametrize("family", FAMILIES)
def test_odd_settings_give_a_network_or_our_own_error(family, opened, tmp_path):
    checkpoint, chance, refusals = opened(family, tmp_path), random.Random(0), 0
    for key in checkpoint.metadata:
        for value in chance.sample(ODD_VALUES, 4):
            try:
                describe(stating(checkpoint, {key: value}))
            except Error:
                refusals += 1
    assert refusals > len(checkpoint.metadata)


@pytest.mark.parametrize("family", FAMILIES)
def test_tensors_of_odd_ranks_are_named(family, tmp_path):
    checkpoint = hub_checkpoint(family, tmp_path)
    for name in [name for name in checkpoint.tensors if ".1." not in name][:24]:
        with pytest.raises(ModelFileError, match="Misshapen"):
            describe(holding(checkpoint, {name: (2, 1, 2, 2)}))


def test_a_false_claim_of_a_huge_model_takes_little_memory(tmp_path):
    claims = {"llama.block_count": 512, "llama.embedding_length": 2**18}
    checkpoint = stating(gguf_checkpoint("llama", tmp_path), claims)
    tracemalloc.start()
    with pytest.raises(ModelFileError, match="There may be more"):
        describe(checkpoint)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 30e6


@pytest.mark.parametrize(
    ("overrides", "config"),
    [
        ({"rope_base": 300}, {"rope_theta": 300.0}),
        ({"norm_eps": 0.01}, {"rms_norm_eps": 0.01}),
        ({"rope_scale": 4}, {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ({"attention.sliding_window": 9}, {"model_type": "mistral", "sliding_window": 9}),
    ],
)
@pytest.mark.parametrize("opened", [hub_checkpoint, gguf_checkpoint])
def test_an_override_acts_as_if_the_file_said_so(opened, overrides, config, tmp_path):
    checkpoint = opened("llama", tmp_path / "plain")
    stated = network_of(tiny_model("llama", tmp_path / "stated", **config))
    if checkpoint.dialect == "gguf":
        stated = as_gguf(stated)
    corrected = describe(checkpoint, overrides=overrides)
    assert np.array_equal(logits_of(corrected), logits_of(stated))
    assert corrected.variant != describe(checkpoint).variant == describe(checkpoint).variant


def test_the_order_of_rope_sections_concerns_only_images(tmp_path):
    checkpoint = gguf_checkpoint("qwen35", tmp_path)
    reordered = stating(checkpoint, {"qwen35.rope.section_order": "zyxt"})
    assert np.array_equal(logits_of(describe(reordered)), logits_of(describe(checkpoint)))


def test_gemma4_takes_an_overridden_attention_scale(tmp_path):
    folder = tiny_model("gemma4", tmp_path)
    scaled = network_of(folder, overrides={"attention.scale": 0.5})
    assert not np.array_equal(logits_of(scaled), logits_of(network_of(folder)))


def test_llama3_factors_follow_an_overridden_base(tmp_path):
    scaling = {"rope_scaling": LLAMA3 | {ORIGINAL: 64}}
    stated = network_of(tiny_model("llama", tmp_path / "a", rope_theta=300.0, **scaling))
    corrected = network_of(
        tiny_model("llama", tmp_path / "b", **scaling), overrides={"rope_base": 300}
    )
    assert np.array_equal(logits_of(corrected), logits_of(stated))


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", {"rope_bsae": 1e6}, "no hyperparameter rope_bsae.*rope_base"),
        ("gpt2", {"rope_base": 1e6}, "no hyperparameter rope.freq_base"),
        ("llama", {"norm_eps": "1e-5"}, "override of .*epsilon is '1e-5'"),
        ("llama", {"context_length": 0}, "override of context_length is 0"),
    ],
)
def test_a_bad_override_is_the_callers_error(family, overrides, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        network_of(tiny_model(family, tmp_path), overrides=overrides)


def test_an_overridden_guess_is_no_longer_assumed(tmp_path):
    guesses = frozenset(["llama.rope.freq_base", "llama.context_length"])
    checkpoint = replace(gguf_checkpoint("llama", tmp_path), assumed=guesses)
    assert describe(checkpoint, overrides={"rope_base": 1e6}).assumed == {"llama.context_length"}


@pytest.mark.parametrize(
    ("variant", "changes", "default", "longest"),
    [
        ("llama", {}, 1024, 1024),
        ("phi3-long", {}, 64, 1024),
        ("qwen3-yarn", {"max_position_embeddings": 64}, 64, 1024),
        ("mistral3", {"max_position_embeddings": 262144}, 16384, 16384),
    ],
)
def test_context_lengths(variant, changes, default, longest, tmp_path):
    network = describe(stating(open_checkpoint(write_variant(variant, tmp_path)), changes))
    assert (network.context_length, network.longest_context) == (default, longest)
    with pytest.raises(ValueError, match=f"{longest + 1}.*{longest}.*overrides"):
        network.forward(longest + 1)


def test_learned_positions_cannot_be_stretched(tmp_path):
    with pytest.raises(ModelFileError, match=r"wpe.weight is \[1024, 64\], not \[2048, 64\]"):
        network_of(tiny_model("gpt2", tmp_path), overrides={"context_length": 2048})


def test_pooling_is_read_from_the_hub_and_kept_in_gguf(tmp_path):
    assert network_of(tiny_model("qwen3", tmp_path)).pooling is None
    (tmp_path / "1_Pooling").mkdir()
    stated = tmp_path / "1_Pooling/config.json"
    stated.write_text(json.dumps({"pooling_mode_lasttoken": True, "pooling_mode_cls_token": False}))
    assert network_of(write_gguf(network_of(tmp_path), tmp_path / "m.gguf")).pooling == "last"
    stated.write_text(json.dumps({"pooling_mode_max_tokens": True}))
    with pytest.raises(UnsupportedModelError, match="max_tokens"):
        network_of(tmp_path)
