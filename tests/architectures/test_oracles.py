"""Live comparisons with transformers and llama.cpp."""

import os
import shutil
from functools import lru_cache

import pytest
from support import real
from support.models import FULL, SLIDING, tiny_model
from support.references import reference, sample
from support.variants import (
    LLAMA3,
    ORIGINAL,
    TOKENS,
    VARIANTS,
    assert_close,
    llama_cpp_logits,
    logits_of,
    network_of,
    torch_logits,
    transformers_model,
    write_gguf,
    write_hub,
    write_variant,
)

pytestmark = pytest.mark.oracle

# Settings that llama.cpp ignores or cannot load; docs/models.md lists them.
BEYOND_LLAMA_CPP = {
    "exaone4-period",
    "gemma2-scaled",
    "gpt2-erf",
    "lfm2-biased",
    "llama-mistral",
    "phi3-window",
    "qwen2-window",
    "qwen3-turns",
    "qwen3moe-mixed",
    "smollm3-interval",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_models(variant, tmp_path):
    folder = write_variant(variant, tmp_path / "hub")
    expected = torch_logits(transformers_model(folder))
    assert_close(reference(variant), sample(expected), 1e-4)
    assert_close(logits_of(network_of(folder)), expected)

    path = write_gguf(network_of(folder), tmp_path / "model.gguf")
    assert_close(logits_of(network_of(path)), expected)
    if variant not in BEYOND_LLAMA_CPP:
        assert_close(llama_cpp_logits(path), expected)

    back = write_hub(network_of(path), tmp_path / "back")
    assert_close(torch_logits(transformers_model(back)), expected, 1e-4)


def test_yarn_with_a_log_multiplier(tmp_path):
    folder = tiny_model("mistral3", tmp_path)
    keys = {"rope.scaling.attn_factor": 1.0, "rope.scaling.yarn_log_multiplier": 1.0}
    path = write_gguf(network_of(folder, overrides=keys), tmp_path / "model.gguf")
    for logits in (llama_cpp_logits(path), logits_of(network_of(path))):
        assert_close(sample(logits), reference("mistral3"))


def dimensions(width, inner, heads, key_heads, head_size, **rest):
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_size,
        "num_hidden_layers": 1,
    } | rest


# One layer of each kind, with the tiny vocabulary. Mixtures keep only 12 experts.
PUBLISHED = {
    "llama": dimensions(2048, 8192, 32, 8, 64, rope_scaling=LLAMA3 | {ORIGINAL: 512}),
    "mistral3": dimensions(3072, 9216, 32, 8, 128),
    "qwen2": dimensions(896, 4864, 14, 2, None),
    "qwen3": dimensions(1024, 3072, 16, 8, 128),
    "qwen3moe": dimensions(
        2048, 6144, 32, 4, 128, num_experts=12, num_experts_per_tok=8, moe_intermediate_size=768
    ),
    "qwen35": dimensions(1024, 3584, 8, 2, 256, num_hidden_layers=2, full_attention_interval=2)
    | dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 128)
    | dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 16),
    "qwen35moe": dimensions(2048, None, 16, 2, 256, num_experts=12, num_experts_per_tok=8)
    | dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 512)
    | dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 128)
    | {"num_hidden_layers": 2, "linear_num_key_heads": 16, "linear_num_value_heads": 32},
    "olmo2": dimensions(2048, 8192, 16, 16, None),
    "gpt2": {"n_embd": 768, "n_head": 12, "n_layer": 1},
    "gemma2": dimensions(2304, 9216, 8, 4, 256, query_pre_attn_scalar=256),
    "gemma3": dimensions(640, 2048, 4, 1, 256, query_pre_attn_scalar=256),
    "gemma4": dimensions(1536, 6144, 8, 1, 256, num_hidden_layers=2, layer_types=[SLIDING, FULL])
    | {"global_head_dim": 512, "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 0},
    "phi3": dimensions(3072, 8192, 32, 32, None),
    "smollm3": dimensions(2048, 11008, 16, 4, None),
    "granite": dimensions(2048, 8192, 32, 8, None),
    "lfm2": dimensions(1024, 4608, 16, 8, None, num_hidden_layers=2, layer_types=["conv", FULL]),
    "stablelm": dimensions(2048, 5632, 32, 32, None, use_qkv_bias=True),
    "nemotron": dimensions(3072, 9216, 24, 8, 128),
    "exaone4": dimensions(2048, 4096, 32, 8, 64, layer_types=[FULL]),
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_published_dimensions(family, tmp_path):
    folder, tokens = tiny_model(family, tmp_path / "hub", **PUBLISHED[family]), TOKENS[:28]
    expected = torch_logits(transformers_model(folder), tokens)
    assert_close(logits_of(network_of(folder), tokens), expected)
    shutil.rmtree(folder)


TEXT = (
    "The ferry left the harbour at ten past six, an hour before the storm. Marta stood at the "
    "stern and counted the lights of the town until only the lighthouse was left. She had 40 "
    "euros, a map of the islands and a letter that she had not yet opened.\n\n"
    "A hash table stores each key in a slot that is chosen by a function of the key. When two keys "
    "choose the same slot, the table either chains them in a list or probes for the next free one. "
    "In Python:\n\ndef count(words):\n    totals = {}\n    for word in words:\n"
    "        totals[word] = totals.get(word, 0) + 1\n    return totals\n\n"
    "Water boils at 100 degrees Celsius at sea level, and at a lower temperature on a mountain, "
    "because the air there presses on it less. That is why pasta takes longer to cook in the Alps."
)
large = pytest.mark.skipif(
    not os.environ.get("PYENGINE_LARGE_MODELS"), reason="set PYENGINE_LARGE_MODELS=1; needs 8 GB"
)


@lru_cache(1)
def truth(model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = real.hub_folder(model)
    tokens = AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    return tokens, torch_logits(
        AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), tokens
    )


def mean_kl(expected, logits):
    import torch

    p, q = (torch.from_numpy(each).double().log_softmax(-1) for each in (expected, logits))
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.mark.parametrize("form", ["hub", "F16", "Q8_0", "Q4_K_M", "Q4_0"])
@pytest.mark.parametrize(
    "model", ["smollm2-135m", "gpt2", pytest.param("olmo2-1b", marks=large)], scope="module"
)
def test_real_models(model, form):
    source = real.hub_folder(model) if form == "hub" else real.gguf_file(model, form)
    tokens, expected = truth(model)
    ours = mean_kl(expected, logits_of(network_of(source), tokens))
    theirs = mean_kl(expected, llama_cpp_logits(source, tokens)) if "Q" in form else None
    print(f"KL of {model} {form}: {ours:.3g}; llama.cpp's: {theirs}")
    assert ours < (1.1 * theirs if theirs else 1e-4)
