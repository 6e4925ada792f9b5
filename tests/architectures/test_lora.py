import numpy as np
import pytest
from support.adapters import ALPHA, RANK, random_factors, write_gguf_adapter, write_peft
from support.models import random_weights, tiny_config, tiny_model, write_safetensors
from support.variants import (
    assert_close,
    llama_cpp_logits,
    logits_of,
    network_of,
    torch_logits,
    transformers_model,
    write_gguf,
)

from pyengine.architectures.export import as_gguf
from pyengine.architectures.lora import merged
from pyengine.errors import ModelFileError, UnsupportedModelError


def logits_with_sums(family, folder, factors, strength):
    """The logits of a model that was saved with the products added in."""
    weights = random_weights(family, tiny_config(family))
    for module, (a, b) in factors.items():
        weights[f"{module}.weight"] += strength * b @ a
    write_safetensors(tiny_model(family, folder) / "model.safetensors", weights)
    return logits_of(network_of(folder))


@pytest.mark.parametrize(
    ("family", "form"), [("llama", "peft"), ("llama", "gguf"), ("qwen35", "peft")]
)
def test_an_adapter_of_either_form_on_a_model_of_either_form(family, form, tmp_path):
    factors, hub = random_factors(family), tiny_model(family, tmp_path / "hub")
    adapter = (write_peft if form == "peft" else write_gguf_adapter)(tmp_path / "lora", factors)
    expected = logits_with_sums(family, tmp_path / "sums", factors, 0.5 * ALPHA / RANK)
    assert np.std(expected - logits_of(network_of(hub))) > 0.1
    for source in (hub, write_gguf(network_of(hub), tmp_path / "model.gguf")):
        network = network_of(source, lora=(adapter, 0.5))
        assert network.tensors["blk.0.ffn_down.weight"].mapped
        for adapted in (network, merged(network), as_gguf(network)):
            assert_close(logits_of(adapted), expected)


def test_rank_stabilized_scaling(tmp_path):
    factors = random_factors("llama")
    adapter = write_peft(tmp_path / "lora", factors, use_rslora=True)
    network = network_of(tiny_model("llama", tmp_path / "hub"), lora=adapter)
    assert_close(
        logits_of(network), logits_with_sums("llama", tmp_path, factors, ALPHA / RANK**0.5)
    )


def test_what_an_adapter_does_to_a_vision_tower_is_left_out(tmp_path):
    hub, factors = tiny_model("gemma3", tmp_path), random_factors("gemma3")
    seeing = factors | {"model.vision_tower.layers.0.q_proj": next(iter(factors.values()))}
    text, both = write_peft(tmp_path / "a", factors), write_peft(tmp_path / "b", seeing)
    assert np.array_equal(*(logits_of(network_of(hub, lora=lora)) for lora in (text, both)))


def test_the_variant_tells_adapters_and_scales_apart(tmp_path):
    hub, adapter = (
        tiny_model("llama", tmp_path),
        write_peft(tmp_path / "a", random_factors("llama")),
    )
    choices = (None, adapter, (adapter, 1.0), (adapter, 0.5))
    none, plain, whole, half = (network_of(hub, lora=lora).variant for lora in choices)
    assert plain == whole
    assert len({none, plain, half}) == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 96}, r"model.layers.0.self_attn.q_proj.weight is \(128, 64\)"),
        ({"num_hidden_layers": 3}, "layers.2.self_attn.q_proj.lora_A.weight adapts none"),
    ],
)
def test_an_adapter_for_other_weights_raises(changes, message, tmp_path):
    adapter = write_peft(tmp_path / "lora", random_factors("llama", **changes))
    with pytest.raises(ModelFileError, match=f"does not fit this model.*{message}"):
        network_of(tiny_model("llama", tmp_path), lora=adapter)


def test_what_is_no_plain_adapter_for_this_model_is_refused(tmp_path):
    hub, factors = tiny_model("llama", tmp_path / "hub"), random_factors("llama")
    head = {"base_model.model.lm_head.weight": np.ones((288, 64), np.float32)}
    foreign = write_gguf_adapter(tmp_path / "a.gguf", factors, "granite")
    for lora, error, message in [
        (foreign, ModelFileError, "for granite, not llama"),
        (write_peft(tmp_path / "b", factors, head), ModelFileError, "lm_head.weight adapts none"),
        (write_peft(tmp_path / "c", factors, use_dora=True), UnsupportedModelError, "use_dora"),
        (
            write_peft(tmp_path / "d", factors, init_lora_weights="pissa"),
            UnsupportedModelError,
            "pissa",
        ),
        (hub, ModelFileError, "no adapter_config.json"),
        ((foreign, float("nan")), ValueError, "scale"),
    ]:
        with pytest.raises(error, match=message):
            network_of(hub, lora=lora)
    with pytest.raises(ModelFileError, match="is an adapter"):
        network_of(foreign)


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:The following rank_pattern")
@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3", "gemma4", "lfm2", "qwen35"])
def test_against_peft(family, tmp_path):
    import peft
    import torch

    hub = tiny_model(family, tmp_path / "hub")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=RANK,
        lora_alpha=2,
        target_modules="all-linear",
        rank_pattern={"down_proj": 6},
        init_lora_weights=False,
    )
    model = peft.get_peft_model(transformers_model(hub), config).eval()
    model.save_pretrained(tmp_path / "lora")
    for source in (hub, write_gguf(network_of(hub), tmp_path / "model.gguf")):
        logits = logits_of(network_of(source, lora=tmp_path / "lora"))
        assert_close(logits, torch_logits(model))


@pytest.mark.oracle
def test_a_gguf_adapter_against_llama_cpp(tmp_path):
    model = write_gguf(network_of(tiny_model("llama", tmp_path)), tmp_path / "model.gguf")
    adapter = write_gguf_adapter(tmp_path / "lora.gguf", random_factors("llama"))
    expected = llama_cpp_logits(model, lora_path=str(adapter), lora_scale=0.5)
    assert_close(logits_of(network_of(model, lora=(adapter, 0.5))), expected)
