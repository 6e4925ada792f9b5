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
    write_variant,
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
        ({"num_hidden_layers": 3}, "layers.2.self_attn.q_proj is none"),
    ],
)
def test_an_adapter_for_other_weights_raises(changes, message, tmp_path):
    adapter = write_peft(tmp_path / "lora", random_factors("llama", **changes))
    with pytest.raises(ModelFileError, match=f"does not fit this model.*{message}"):
        network_of(tiny_model("llama", tmp_path), lora=adapter)


def test_what_is_no_plain_adapter_for_this_model_is_refused(tmp_path):
    hub, factors = tiny_model("llama", tmp_path / "hub"), random_factors("llama")
    head = {"base_model.model.lm_head.weight": np.ones((288, 32), np.float32)}
    foreign = write_gguf_adapter(tmp_path / "a.gguf", factors, "granite")
    for lora, error, message in [
        (foreign, ModelFileError, "for granite, not llama"),
        (write_peft(tmp_path / "b", factors, head), ModelFileError, "lm_head.weight of shape"),
        (write_peft(tmp_path / "c", factors, use_new=True), UnsupportedModelError, "use_new"),
        (
            write_peft(tmp_path / "e", factors, alpha_pattern={"(.*)*x": 1}),
            UnsupportedModelError,
            "alpha_pattern",
        ),
        (
            write_peft(tmp_path / "d", factors, init_lora_weights="loftq"),
            UnsupportedModelError,
            "loftq",
        ),
        (hub, ModelFileError, "no adapter_config.json"),
        ((foreign, float("nan")), ValueError, "scale"),
        ([foreign, float("inf")], ValueError, "finite"),
        ([foreign, foreign], ValueError, "one adapter"),
    ]:
        with pytest.raises(error, match=message):
            network_of(hub, lora=lora)
    with pytest.raises(ModelFileError, match="is an adapter"):
        network_of(foreign)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"layers.0.mlp.up_proj.lora_A.weight": (4, 64)}, "has no 'lora_B'"),
        ({"norm.lora_A.weight": (4, 64), "norm.lora_B.weight": (64, 4)}, r"is \(64,\)"),
        ({"embed_tokens.token_adapter.trainable_tokens_delta": (1, 64)}, "trainable_tokens_delta"),
        ({"embed_tokens.weight": (290, 64)}, "resizes only one"),
    ],
)
def test_an_incomplete_adapter_is_refused(shapes, message, tmp_path):
    arrays = {
        f"base_model.model.model.{name}": np.ones(shape, np.float32)
        for name, shape in shapes.items()
    }
    adapter = write_peft(tmp_path / "lora", {}, arrays, trainable_token_indices=[1, 2])
    with pytest.raises(ModelFileError, match=message):
        network_of(tiny_model("llama", tmp_path / "hub"), lora=adapter)


def test_a_scale_takes_dora_and_whole_tensors_part_of_the_way(tmp_path):
    weights = random_weights("llama", tiny_config("llama"))
    module = "model.layers.1.self_attn.q_proj"
    a, b = random_factors("llama")[module]
    magnitude = np.linspace(0.5, 2, len(b), dtype=np.float32)
    direction = weights[f"{module}.weight"] + ALPHA / RANK * b @ a
    trained = {
        f"{module}.weight": direction * (magnitude / np.linalg.norm(direction, axis=1))[:, None],
        "lm_head.weight": weights["lm_head.weight"][::-1].copy(),
    }
    extra = {
        f"base_model.model.{module}.lora_magnitude_vector": magnitude,
        "base_model.model.lm_head.weight": trained["lm_head.weight"],
    }
    adapter = write_peft(tmp_path / "lora", {module: (a, b)}, extra, use_dora=True)
    hub = tiny_model("llama", tmp_path / "hub")
    between = {name: 0.7 * weights[name] + 0.3 * each for name, each in trained.items()}
    write_safetensors(tiny_model("llama", tmp_path) / "model.safetensors", weights | between)
    expected = logits_of(network_of(tmp_path))
    for source in (hub, write_gguf(network_of(hub), tmp_path / "model.gguf")):
        network = network_of(source, lora=(adapter, 0.3))
        assert_close(logits_of(network), expected)
        assert_close(logits_of(merged(network)), expected)


def test_the_variant_tells_apart_adapters_that_differ_in_a_whole_tensor(tmp_path):
    hub = tiny_model("llama", tmp_path / "hub")
    variants = set()
    for gain in (1, 2):
        saved = {"base_model.model.model.norm.weight": np.full(64, gain, np.float32)}
        variants.add(network_of(hub, lora=write_peft(tmp_path / str(gain), {}, saved)).variant)
    assert len(variants) == 2


ALL = {"target_modules": "all-linear"}
TABLES = ["embed_tokens", "lm_head"]
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PEFT_CASES = [
    *[(family, ALL) for family in ["llama", "gpt2", "phi3", "gemma4", "lfm2", "qwen35"]],
    *[(family, ALL | {"use_dora": True}) for family in ["llama", "gpt2", "qwen35"]],
    ("llama", ALL | {"use_rslora": True, "rank_pattern": {"down_proj": 6}}),
    ("llama", ALL | {"alpha_pattern": {r"layers\.0\..*q_proj": 9, "up_proj": 0.5}}),
    ("llama", ALL | {"init_lora_weights": "pissa"}),
    ("llama", ALL | {"init_lora_weights": "olora"}),
    ("llama", ALL | {"lora_bias": True}),
    ("llama-biased-tied", {"bias": "all", "lora_bias": True}),
    ("qwen2", {"bias": "lora_only"}),
    *[(family, {"target_modules": TABLES}) for family in ["llama", "qwen3", "gemma3"]],
    ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    ("gemma3", {"target_modules": ["embed_tokens"], "use_dora": True}),
    ("gpt2", {"target_modules": ["wte", "wpe"]}),
    *[(family, {"modules_to_save": TABLES}) for family in ["llama", "qwen3"]],
    *[("qwen3", {"modules_to_save": [table]}) for table in TABLES],
    ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ("gemma3", {"modules_to_save": ["input_layernorm", "model.norm", "mlp"]}),
    ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["q_proj"]}),
    ("qwen35", {"modules_to_save": ["linear_attn"]}),
    *[(family, {"trainable_token_indices": [5, 15, 39]}) for family in ["llama", "qwen3"]],
    ("llama", {"trainable_token_indices": {"embed_tokens": [5, 15], "lm_head": [7]}}),
    *[(family, EXPERTS) for family in ["llama-mixtral", "gemma4-experts"]],
    *[(family, ALL) for family in ["qwen3moe", "qwen35moe"]],
]


def assert_as_in_peft(model, hub, tmp_path, **saving):
    """Train it at random and save it. PEFT's own reading of that is the truth."""
    import peft
    import torch

    with torch.no_grad():
        for weight in model.parameters():
            weight += weight.requires_grad * 0.05 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "lora", **saving)
    base = transformers_model(hub)
    plain = torch_logits(base)
    rows = model.get_input_embeddings().weight.shape[0]
    if rows != plain.shape[1]:
        base.resize_token_embeddings(rows, mean_resizing=False)
    expected = torch_logits(peft.PeftModel.from_pretrained(base, tmp_path / "lora").eval())
    assert np.std(expected[:, : plain.shape[1]] - plain) > 0.008 * np.std(plain)
    for source in (hub, write_gguf(network_of(hub), tmp_path / "model.gguf")):
        network = network_of(source, lora=tmp_path / "lora")
        assert_close(logits_of(network), expected)
        assert_close(logits_of(as_gguf(network)), expected)


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize(("variant", "options"), PEFT_CASES, ids=str)
def test_against_peft(variant, options, tmp_path):
    import peft
    import torch

    hub = write_variant(variant, tmp_path / "hub")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        **{"r": RANK, "lora_alpha": ALPHA, "target_modules": ["q_proj"]} | options
    )
    assert_as_in_peft(peft.get_peft_model(transformers_model(hub), config), hub, tmp_path)


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("method", ["added tokens", "trainable tokens", "norms"])
def test_other_things_that_peft_saves(method, family, tmp_path):
    import peft
    import torch

    hub = tiny_model(family, tmp_path / "hub")
    base = transformers_model(hub)
    torch.manual_seed(0)
    if method == "added tokens":
        base.resize_token_embeddings(291, mean_resizing=False)
    config = {
        "added tokens": peft.LoraConfig(target_modules=["q_proj"]),
        "trainable tokens": peft.TrainableTokensConfig(token_indices=[5, 15]),
        "norms": peft.LNTuningConfig(target_modules=["input_layernorm"]),
    }[method]
    model = peft.get_peft_model(base, config)
    assert_as_in_peft(model, hub, tmp_path, save_embedding_layers=method == "added tokens")


@pytest.mark.oracle
def test_a_gguf_adapter_against_llama_cpp(tmp_path):
    model = write_gguf(network_of(tiny_model("llama", tmp_path)), tmp_path / "model.gguf")
    random = np.random.default_rng(2)
    table = [0.1 * random.standard_normal(shape, np.float32) for shape in [(RANK, 64), (288, RANK)]]
    factors = random_factors("llama") | {"model.embed_tokens": table, "lm_head": table}
    adapter = write_gguf_adapter(tmp_path / "lora.gguf", factors)
    expected = llama_cpp_logits(model, lora_path=str(adapter), lora_scale=0.5)
    assert_close(logits_of(network_of(model, lora=(adapter, 0.5))), expected)
