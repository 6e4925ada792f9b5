"""Every family gives transformers' logits, from the hub's form and from GGUF."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support.models import FAMILIES, random_weights, tiny_config, tiny_model, write_safetensors
from support.references import reference, sample
from support.variants import (
    LLAMA3,
    ORIGINAL,
    VARIANTS,
    YARN,
    assert_close,
    logits_of,
    network_of,
    write_gguf,
    write_hub,
    write_variant,
)

from pyengine.architectures import describe, families
from pyengine.architectures.export import as_hub
from pyengine.checkpoints import Tensor, open_checkpoint
from pyengine.errors import ModelFileError, UnsupportedModelError
from pyengine.native import Plan


def test_every_family_has_a_tiny_model():
    decoders = [name for name in families.names() if not families.find(name).bidirectional]
    assert sorted(FAMILIES) == decoders


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_survive_the_way_from_hub_to_gguf_and_back(variant, tmp_path):
    from_hub = network_of(write_variant(variant, tmp_path / "hub"))
    from_gguf = network_of(write_gguf(from_hub, tmp_path / "model.gguf"))
    back = network_of(write_hub(from_gguf, tmp_path / "back"))
    for network in (from_hub, from_gguf, back):
        assert_close(sample(logits_of(network)), reference(variant))


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_bit_equal_for_any_chunking_and_thread_count(family, tmp_path):
    network = network_of(tiny_model(family, tmp_path))
    whole = logits_of(network)
    for chunk, threads in [(1, 1), (7, 2), (33, 3), (128, 2)]:
        assert np.array_equal(logits_of(network, chunk=chunk, threads=threads), whole)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"gpt2"}))
def test_matrices_of_the_hub_stay_in_their_file(family, tmp_path):
    plan = Plan([network_of(tiny_model(family, tmp_path)).forward().logits])
    assert [weights.name for weights in plan.weights if not weights.mapped] == []


@pytest.mark.parametrize("scaling", [{"rope_type": "default"}, LLAMA3 | {ORIGINAL: 64}, YARN])
def test_nested_rope_settings_give_the_logits_of_flat_ones(scaling, tmp_path):
    def logits(name, **config):
        return logits_of(network_of(tiny_model("llama", tmp_path / name, **config)))

    nested = logits("nested", rope_theta=None, rope_parameters=scaling | {"rope_theta": 300.0})
    assert np.array_equal(nested, logits("flat", rope_theta=300.0, rope_scaling=scaling))
    assert not np.array_equal(nested, logits("plain"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bits", [0x7F800001, 0x7F800000, 0, 1], ids=["nan", "inf", "zero", "tiny"])
def test_damaged_rope_factors_are_refused_without_a_warning(bits, tmp_path):
    network = network_of(tiny_model("llama", tmp_path, rope_scaling=LLAMA3 | {ORIGINAL: 64}))
    name = "rope_freqs.weight"
    factors = np.full(network.tensors[name].shape, bits, np.uint32).view(np.float32)
    with pytest.raises(ModelFileError, match="not positive numbers"):
        network.with_tensors({name: Tensor.from_array(name, factors)}).forward()


def test_weights_at_an_odd_address_give_the_same_logits(tmp_path):
    usual = logits_of(network_of(tiny_model("llama", tmp_path / "usual")))
    path = tiny_model("llama", tmp_path / "odd") / "model.safetensors"
    content = path.read_bytes()
    size = int.from_bytes(content[:8], "little")
    header = content[8 : 8 + size] + b" " * (1 - size % 2)
    path.write_bytes(len(header).to_bytes(8, "little") + header + content[8 + size :])
    assert np.array_equal(logits_of(network_of(path.parent)), usual)


def test_windowed_layers_keep_their_keys_apart(tmp_path):
    layout = Plan([network_of(tiny_model("gemma3", tmp_path)).forward().logits]).layout
    sizes = {kind.window: size for kind, size in layout.block_bytes.items()}
    assert sizes == {0: sizes[0], 24: 5 * sizes[0]}


def test_a_window_as_long_as_the_context_is_no_window(tmp_path):
    network = network_of(tiny_model("phi3", tmp_path, sliding_window=262144))
    assert Plan([network.forward().logits]).layout.keeps_every_position


def test_the_two_forms_of_gelu_are_told_apart(tmp_path):
    variants = ("gpt2", "gpt2-erf")
    tanh, erf = (sample(logits_of(network_of(write_variant(v, tmp_path / v)))) for v in variants)
    difference = reference("gpt2") - reference("gpt2-erf")
    assert np.corrcoef((tanh - erf).ravel(), difference.ravel())[0, 1] > 0.5


def test_the_tensors_of_a_stablelm_gguf_say_which_options_it_has(tmp_path):
    path = write_gguf(network_of(tiny_model("stablelm", tmp_path)), tmp_path / "model.gguf")
    file = open_checkpoint(path)
    claiming = replace(file, metadata=file.metadata | {"stablelm.use_parallel_residual": True})
    assert_close(sample(logits_of(describe(claiming))), reference("stablelm"))

    parallel = {name: each for name, each in file.tensors.items() if "ffn_norm" not in name}
    normed = {**file.tensors, "blk.0.attn_q_norm.weight": file.tensors["output_norm.weight"]}
    for option, tensors in ("use_parallel_residual", parallel), ("qk_layernorm", normed):
        with pytest.raises(UnsupportedModelError, match=option):
            describe(replace(file, tensors=tensors))


@pytest.mark.parametrize("changes", [{"mlp_bias": True}, {"head_dim": 32}])
def test_a_stablelm_that_transformers_cannot_hold_is_not_saved_for_it(changes, tmp_path):
    network = network_of(tiny_model("stablelm", tmp_path, **changes))
    with pytest.raises(UnsupportedModelError, match="Save a GGUF"):
        as_hub(network)


@pytest.mark.parametrize(
    ("variant", "overrides", "message"),
    [
        ("llama", {"rope.dimension_count": 8}, "all of a head"),
        ("llama-biased-tied", {"sliding_window": 9}, "attention_bias"),
        ("qwen3", {"rope.dimension_count": 8}, "partial_rotary_factor"),
        ("granite", {"sliding_window": 9}, "sliding window"),
        ("phi3-window", {"attention.sliding_window_pattern": 2}, "sliding window"),
        ("qwen3moe", {"sliding_window": 9, "attention.sliding_window_pattern": 2}, "window"),
        ("lfm2", {"hidden_activation": "gelu"}, "activation"),
        ("gemma2", {"attention.scale": 0.3}, "attention scale"),
        ("gemma3", {"sliding_window": 0}, "rope"),
    ],
)
def test_no_config_is_saved_that_transformers_would_read_as_another_model(
    variant, overrides, message, tmp_path
):
    network = network_of(write_variant(variant, tmp_path), overrides=overrides)
    with pytest.raises(UnsupportedModelError, match=message) as raised:
        as_hub(network)
    assert "Save a GGUF" in str(raised.value)


def rewritten(family, folder, change_weights, change_config=dict):
    """A tiny model's logits, once it is saved in another way."""
    config = tiny_config(family)
    (folder / "config.json").write_text(json.dumps(change_config(dict(config))))
    write_safetensors(folder / "model.safetensors", change_weights(random_weights(family, config)))
    return sample(logits_of(network_of(folder)))


@pytest.mark.parametrize(
    ("family", "wrapper", "prefix"),
    [
        ("gemma3", "gemma3", "language_model.model."),
        ("gemma4", "gemma4", "model.language_model."),
        ("qwen35", "qwen3_5", "model.language_model."),
        ("qwen35moe", "qwen3_5_moe", "model.language_model."),
        ("mistral3", "mistral3", "language_model.model."),
    ],
)
def test_the_text_part_of_a_multimodal_model(family, wrapper, prefix, tmp_path):
    def wrap(weights):
        others = ["vision_tower.patch.weight", "model.visual.merger.weight", "mtp.fc.weight"]
        text = {name.replace("model.", prefix, 1): array for name, array in weights.items()}
        return text | dict.fromkeys(others, np.ones((2, 2), np.float32))

    logits = rewritten(family, tmp_path, wrap, lambda c: {"model_type": wrapper, "text_config": c})
    assert_close(logits, reference(family))


def test_a_mistral3_whose_text_part_names_no_type_is_a_mistral(tmp_path):
    def wrap(config):
        del config["model_type"]
        return {"model_type": "mistral3", "text_config": config}

    assert_close(rewritten("llama", tmp_path, dict, wrap), reference("llama"))


def test_old_gpt2_files_lack_a_prefix_and_hold_masks(tmp_path):
    def as_of_old(weights):
        bare = {name.removeprefix("transformer."): array for name, array in weights.items()}
        return bare | {"h.0.attn.bias": np.ones((1, 1, 4, 4), np.float32)}

    assert_close(rewritten("gpt2", tmp_path, as_of_old), reference("gpt2"))


def test_a_tied_model_that_saved_only_its_head(tmp_path):
    def head_only(weights):
        return {"lm_head.weight": weights.pop("model.embed_tokens.weight")} | weights

    assert_close(rewritten("qwen3", tmp_path, head_only), reference("qwen3"))


def test_gemma4_as_transformers_saves_it_with_keys_that_shared_layers_never_use(tmp_path):
    def per_layer(config):
        del config["global_head_dim"]
        return config | {"per_layer_config": {str(i): {"head_dim": 64} for i in (1, 3, 5)}}

    spare = {"model.layers.4.self_attn.k_proj.weight": np.ones((64, 64), np.float32)}
    assert_close(rewritten("gemma4", tmp_path, lambda w: w | spare, per_layer), reference("gemma4"))


def test_layers_that_only_draft_tokens_are_left_out(tmp_path):
    plain = write_gguf(network_of(tiny_model("qwen35", tmp_path / "a")), tmp_path / "a.gguf")
    longer = network_of(tiny_model("qwen35", tmp_path / "b", num_hidden_layers=5))
    drafting = network_of(
        write_gguf(longer, tmp_path / "b.gguf"), overrides={"nextn_predict_layers": 1}
    )
    assert np.array_equal(logits_of(drafting), logits_of(network_of(plain)))


def test_lfm2_derives_its_inner_width(tmp_path):
    def derived(config):
        stated = {"block_ff_dim": 130, "block_multiple_of": 32, "block_auto_adjust_ff_dim": True}
        return config | stated | {"layer_types": None, "full_attn_idxs": [1]}

    assert_close(rewritten("lfm2", tmp_path, dict, derived), reference("lfm2"))
