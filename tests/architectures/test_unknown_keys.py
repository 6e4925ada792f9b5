"""A file never runs on a guess, and an ordinary file is never refused."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest
from support.models import FAMILIES, tiny_model
from support.variants import YARN, gguf_checkpoint, hub_checkpoint, logits_of, network_of, stating

import pyengine
from pyengine.architectures import describe, families, require_supported
from pyengine.checkpoints import Checkpoint
from pyengine.errors import ModelFileError, UnsupportedModelError


@pytest.mark.parametrize(
    ("opened", "key", "value"),
    [
        (gguf_checkpoint, "rope.freq_scale", 0.5),
        (gguf_checkpoint, "rope.scaling.mscale", 0.7),
        (gguf_checkpoint, "attention.scale", 0.5),
        (gguf_checkpoint, "attention.qk_clip", np.array([1.0, 2.0])),
        (gguf_checkpoint, "post_norm_epsilon", 1e-3),
        (gguf_checkpoint, "embedding_scale", 12.0),
        (gguf_checkpoint, "final_logit_softcapping", 30.0),
        (gguf_checkpoint, "expert_gating_func", 2),
        (hub_checkpoint, "scale_emb", 12),
        (hub_checkpoint, "rope_interleaved", True),
        (hub_checkpoint, "rotary_pct", 0.25),
        (hub_checkpoint, "use_rope", False),
        (hub_checkpoint, "attention_chunk_size", 16),
        (hub_checkpoint, "use_qk_norm", True),
        (hub_checkpoint, "clip_qkv", 8.0),
        (hub_checkpoint, "residual_multiplier", 0.2),
    ],
)
def test_a_key_that_may_change_the_results_is_refused_until_overridden(
    opened, key, value, tmp_path
):
    plain = opened("llama", tmp_path)
    odd = stating(plain, {f"llama.{key}" if plain.dialect == "gguf" else key: value})
    with pytest.raises(UnsupportedModelError) as raised:
        describe(odd)
    assert f'overrides={{"{key}": None}}' in str(raised.value)
    forced = describe(odd, overrides={key: None})
    assert np.array_equal(logits_of(forced), logits_of(describe(plain)))
    assert (
        network_of(
            pyengine.convert(
                odd,
                tmp_path / "out.gguf",
                overrides={key: None},
                tokenizer=tmp_path / "tokenizer.json",
            )
        ).layers
        == 2
    )


@pytest.mark.parametrize("nested", [False, True])
def test_any_unknown_key_among_ropes_settings_is_refused(nested, tmp_path):
    def model(name, scaling):
        stated = {"full_attention": scaling, "sliding_attention": {"rope_theta": 1e4}}
        config = {"rope_parameters": stated} if nested else {"rope_scaling": scaling}
        return tiny_model("gemma3", tmp_path / name, **config)

    odd = model("odd", YARN | {"alpha": 1000.0})
    with pytest.raises(UnsupportedModelError, match='"alpha": None'):
        network_of(odd)
    forced = network_of(odd, overrides={"alpha": None})
    assert np.array_equal(logits_of(forced), logits_of(network_of(model("plain", YARN))))


@pytest.mark.parametrize(
    ("opened", "key"), [(gguf_checkpoint, "llama.training_steps"), (hub_checkpoint, "properties")]
)
def test_other_unknown_keys_are_logged(opened, key, tmp_path, caplog):
    checkpoint = stating(opened("llama", tmp_path), {key: 7})
    with caplog.at_level(logging.INFO, "pyengine"):
        describe(checkpoint)
    assert key.removeprefix("llama.") in caplog.text


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_file_has_no_unknown_key(family, tmp_path, caplog):
    describe(gguf_checkpoint(family, tmp_path))
    assert not caplog.records


# Keys that published configs state beside those that are read.
PUBLISHED_EXTRAS = {
    "llama": {
        "_attn_implementation_autoset": True,
        "_flash_attn_2_enabled": True,
        "attention_dropout": 0.1,
        "rope_interleaved": False,
        "sliding_window": 4096,
        "unsloth_fixed": True,
    },
    "qwen2": {"use_mrope": False, "dual_chunk_attention_config": {"chunk_size": 262144}},
    "qwen3": {"rope_scaling": YARN | {"attn_factor": 0.878, "finetuned": True}},
    "qwen3moe": {"use_qk_norm": True, "qkv_bias": False, "router_aux_loss_coef": 0.0},
    "qwen35": {
        "attn_output_gate": True,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
    },
    "gemma2": {"hidden_act": "gelu_pytorch_tanh", "sliding_window_size": 4096},
    "gemma3": {"_sliding_window_pattern": 6, "attn_logit_softcapping": None},
    "gpt2": {"attn_pdrop": 0.1, "reorder_and_upcast_attn": True, "n_ctx": 1024},
    "lfm2": {"block_norm_eps": 1e-5, "block_mlp_init_scale": 1.0, "use_pos_enc": True},
    "nemotron": {"normalization": "layernorm1p", "rope_percent": 0.5},
    "phi3": {"attention_bias": False, "full_attn_mod": 1, "interpolate_factor": 1},
    "stablelm": {"rotary_scaling_factor": 1.0, "rope_pct": 0.25, "norm_eps": 1e-5},
}


@pytest.mark.parametrize("family", PUBLISHED_EXTRAS)
def test_the_extra_keys_of_published_configs_are_accepted(family, tmp_path):
    assert describe(stating(hub_checkpoint(family, tmp_path), PUBLISHED_EXTRAS[family])).has_head


@pytest.mark.oracle
@pytest.mark.parametrize("model_type", sorted({each.name for _, each in families.model_types()}))
def test_every_key_of_transformers_config_is_known_and_has_its_default(model_type):
    from transformers import AutoConfig

    def keys(config):
        checkpoint = Checkpoint("config", "safetensors", "hub", config, {})
        require_supported(checkpoint)
        unmarked = (each for _, each in families.model_types() if not each.marker)
        hub = next(each for each in unmarked if each.name == model_type)
        translated = hub.translate(hub.read(config)).keys
        return {"rope.freq_base_swa": translated.get("rope.freq_base")} | translated

    whole = json.loads(AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    sizes = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    sizes += [
        "n_embd",
        "n_layer",
        "n_head",
        "num_experts",
        "num_local_experts",
        "moe_intermediate_size",
    ]
    bare = {key: whole[key] for key in ["model_type", *sizes] if key in whole}
    assert keys(bare) == keys(whole)


@pytest.mark.parametrize(
    ("family", "base"),
    [("llama", 1e4), ("gemma3", 1e6), ("qwen2", 1e6), ("olmo2", 5e5), ("qwen35", 1e7)],
)
def test_a_missing_rope_base_is_that_of_the_familys_models(family, base, tmp_path):
    stated = gguf_checkpoint(family, tmp_path)
    lacking = stating(stated, {f"{family}.rope.freq_base": None})
    expected = logits_of(describe(stated, overrides={"rope_base": base}))
    assert np.array_equal(logits_of(describe(lacking)), expected)


@pytest.mark.parametrize("family", ["qwen35", "stablelm", "nemotron"])
def test_a_missing_rope_size_is_the_familys_share_of_a_head(family, tmp_path):
    stated = gguf_checkpoint(family, tmp_path)
    lacking = stating(stated, {f"{family}.rope.dimension_count": None})
    assert np.array_equal(logits_of(describe(lacking)), logits_of(describe(stated)))


@pytest.mark.parametrize(
    ("family", "key"),
    [("granite", "rope.freq_base"), ("granite", "residual_scale"), ("mistral3", "rope.freq_base")],
)
def test_no_default_is_supplied_where_a_familys_models_differ(family, key, tmp_path):
    file = gguf_checkpoint(family, tmp_path)
    lacking = {name: value for name, value in file.metadata.items() if name != f"{family}.{key}"}
    with pytest.raises(ModelFileError, match=f'overrides=."{key}"'):
        describe(replace(file, metadata=lacking))
