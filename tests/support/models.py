"""Tiny hub folders with seeded random weights, for every family, written with NumPy alone."""

import json
import zlib
from pathlib import Path

import numpy as np

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
CHATML = (
    "{% for turn in messages %}"
    "{{ '<|im_start|>' ~ turn.role ~ '\\n' ~ turn.content ~ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
COMMON = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
SLIDING, FULL = "sliding_attention", "full_attention"
NULL = object()  # a key that the config states as null
# GGUF's name of a family -> its config. None removes a common key. Keys that are left out, such
# as eps and the rope base, must take the default of the model's class.
FAMILIES = {
    "llama": {"model_type": "llama", "rope_theta": 50000.0, "rms_norm_eps": 1e-5},
    "mistral3": {"model_type": "ministral3"},
    "qwen2": {"model_type": "qwen2", "head_dim": None},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3vl": {"model_type": "qwen3_vl_text", "rope_scaling": {"mrope_section": [6, 5, 5]}},
    "qwen3moe": {
        "model_type": "qwen3_moe",
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "qwen35": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
    },
    "qwen35moe": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "intermediate_size": None,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 96,
    },
    "olmo2": {"model_type": "olmo2", "head_dim": None, "num_key_value_heads": 4},
    "gpt2": dict.fromkeys(COMMON.keys() - {"vocab_size", "bos_token_id", "eos_token_id"})
    | {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 1024},
    "gemma2": {
        "model_type": "gemma2",
        "sliding_window": 24,
        "query_pre_attn_scalar": 32,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "sliding_window": 24,
        "query_pre_attn_scalar": 32,
    },
    "gemma4": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 6,
        "layer_types": [SLIDING, FULL] * 3,
        "sliding_window": 24,
        "global_head_dim": 64,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 288,
        "final_logit_softcapping": 3.0,
    },
    "phi3": {"model_type": "phi3", "head_dim": None, "original_max_position_embeddings": 1024},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4, "head_dim": None},
    "granite": {
        "model_type": "granite",
        "head_dim": None,
        "embedding_multiplier": 6.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.15,
        "logits_scaling": 0.8,
    },
    "lfm2": {
        "model_type": "lfm2",
        "num_hidden_layers": 3,
        "layer_types": ["conv", FULL, "conv"],
        "head_dim": None,
        "block_auto_adjust_ff_dim": False,
    },
    "stablelm": {"model_type": "stablelm", "head_dim": None},
    "nemotron": {"model_type": "nemotron", "head_dim": None},
    "exaone4": {
        "model_type": "exaone4",
        "head_dim": None,
        "sliding_window": NULL,
        "layer_types": [FULL, FULL],
    },
}
TIED = ("gpt2", "gemma2", "gemma3", "gemma4", "smollm3", "lfm2")
FUSED_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")
LAYER_NORMED = ("stablelm", "nemotron")
OFFSET_GAINS = ("gemma2", "gemma3", "qwen35", "qwen35moe", "nemotron")


def tiny_model(family, folder, *, seed=0, **changes):
    """Write a model into `folder` and return that path. `changes` replace keys of its config."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = tiny_config(family, **changes)
    (folder / "config.json").write_text(json.dumps(config))
    write_safetensors(folder / "model.safetensors", random_weights(family, config, seed))
    write_tokenizer(folder)
    return folder


def tiny_config(family, **changes):
    merged = COMMON | FAMILIES[family] | changes
    stated = {key: value for key, value in merged.items() if value is not None}
    return {key: None if value is NULL else value for key, value in stated.items()}


def random_weights(family, config, seed=0):
    """Matrices keep their input's size; gains and biases are random too, so that each matters."""
    weights = {}
    for name, shape in hub_shapes(family, config).items():
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        noise = random.standard_normal(shape, np.float32)
        offset_by_one = family in OFFSET_GAINS and "attn.norm" not in name
        if len(shape) > 1:
            weights[name] = noise * shape[-1] ** -0.5
        elif name.endswith("bias") or offset_by_one:
            weights[name] = 0.25 * noise
        else:
            weights[name] = 1 + 0.25 * noise
        if family == "gemma4" and "q_norm" in name:  # its scores have no scale of their own
            weights[name] *= config["head_dim"] ** -0.5
    return weights


def write_safetensors(path, arrays):
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, array in arrays.items():
        span = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": f"F{array.itemsize * 8}", "shape": array.shape}
        header[name]["data_offsets"] = span
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(array.tobytes() for array in arrays.values())


def write_tokenizer(folder):
    """A byte-level BPE of 288 tokens: three special ones, the bytes, and 29 merges."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(code) for code in [*visible, *range(256, 512 - len(visible))]]
    merges = [["Ġ", letter] for letter in "abcdefghilmnoprstw"]
    merges += [list(pair) for pair in ("he", "in", "er", "an", "re", "on", "es", "or", "ll", "is")]
    merges.append(["Ġt", "he"])
    tokens = [*SPECIAL_TOKENS, *alphabet, *map("".join, merges)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": text, "special": True, **flags}
            for i, text in enumerate(SPECIAL_TOKENS)
        ],
        "pre_tokenizer": level | {"use_regex": True},
        "decoder": level | {"use_regex": True},
        "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": merges},
    }
    settings = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>", "chat_template": CHATML}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def hub_shapes(family, config):
    """The tensors that transformers saves for this config."""
    if family == "gpt2":
        return _gpt2_shapes(config)
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    table = (config["vocab_size"], width)
    final = "embedding_norm" if family == "lfm2" else "norm"
    shapes = {"model.embed_tokens.weight": table, f"model.{final}.weight": (width,)}
    if not config.get("tie_word_embeddings", family in TIED):
        shapes["lm_head.weight"] = table
    if extra := config.get("hidden_size_per_layer_input"):
        shapes["model.embed_tokens_per_layer.weight"] = (table[0], layers * extra)
        shapes["model.per_layer_model_projection.weight"] = (layers * extra, width)
        shapes["model.per_layer_projection_norm.weight"] = (extra,)
    for i in range(layers):
        layer = _mixer(family, config, i) | _feed_forward(family, config, i)
        layer |= dict.fromkeys(_norms(family), (width,))
        if family == "gemma4":
            layer["layer_scalar"] = (1,)
        if extra:
            layer["per_layer_input_gate"] = (extra, width)
            layer["per_layer_projection"] = (width, extra)
            layer["post_per_layer_input_norm"] = (width,)
        for name, shape in layer.items():
            suffix = (
                ""
                if name.endswith(("bias", "A_log", "scalar", "scale", *FUSED_EXPERTS))
                else ".weight"
            )
            shapes[f"model.layers.{i}.{name}{suffix}"] = shape
    if family in LAYER_NORMED:
        gains = [name for name in shapes if name.endswith("norm.weight")]
        shapes |= {name.replace(".weight", ".bias"): (width,) for name in gains}
    return shapes


def _norms(family):
    if family == "lfm2":
        return ["operator_norm", "ffn_norm"]
    places = ["post_attention", "post_feedforward" if family in ("olmo2", "exaone4") else "input"]
    if family.startswith("gemma"):
        places += ["pre_feedforward", "post_feedforward"]
    return [f"{place}_layernorm" for place in places]


def _shares_keys(config, i):
    return i >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)


def _mixer(family, config, i):
    width = config["hidden_size"]
    if family == "lfm2" and config["layer_types"][i] == "conv":
        shapes = {"in_proj": (3 * width, width), "conv": (width, 1, 3), "out_proj": (width, width)}
        return _within("conv", shapes, biased=shapes if config.get("conv_bias") else ())
    if family.startswith("qwen35") and (i + 1) % config.get("full_attention_interval", 4):
        heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
        rows = {"qkv": channels, "z": heads * size, "a": heads, "b": heads}
        shapes = {f"in_proj_{name}": (count, width) for name, count in rows.items()}
        shapes |= {"conv1d": (channels, 1, 4), "A_log": (heads,), "dt_bias": (heads,)}
        return _within("linear_attn", shapes | {"norm": (size,), "out_proj": (width, heads * size)})
    return _attention(family, config, i)


def _attention(family, config, i):
    width, heads = config["hidden_size"], config["num_attention_heads"]
    size, key_heads = config.get("head_dim", width // heads), config["num_key_value_heads"]
    wide = family == "gemma4" and config["layer_types"][i] == FULL
    if wide:
        size = config["global_head_dim"]
        key_heads = config.get("num_global_key_value_heads", key_heads)
    queries, keys = heads * size, key_heads * size
    output = {"out_proj" if family == "lfm2" else "o_proj": (width, queries)}
    if family == "phi3":
        return _within("self_attn", output | {"qkv_proj": (queries + 2 * keys, width)})
    shapes = {"q_proj": (queries * (2 if family.startswith("qwen35") else 1), width)}
    shapes |= {"k_proj": (keys, width), "v_proj": (keys, width)}
    biased = [*shapes] if family == "qwen2" or config.get("use_qkv_bias") else []
    if config.get("attention_bias"):
        biased = [*shapes, *output]
    if family.startswith("qwen3") or family in ("gemma3", "gemma4", "exaone4"):
        shapes |= {"q_norm": (size,), "k_norm": (size,)}
    elif family == "lfm2":
        shapes |= {"q_layernorm": (size,), "k_layernorm": (size,)}
    elif family == "olmo2":
        shapes |= {"q_norm": (queries,), "k_norm": (keys,)}
    if wide and config.get("attention_k_eq_v"):
        del shapes["v_proj"]
    if _shares_keys(config, i):
        shapes = {name: shape for name, shape in shapes.items() if name.startswith("q_")}
    return _within("self_attn", shapes | output, biased)


def _feed_forward(family, config, i):
    width = config["hidden_size"]
    inner = config.get("intermediate_size")

    def gated(size, names=("gate_proj", "up_proj", "down_proj")):
        return dict(zip(names, [(size, width), (size, width), (width, size)], strict=True))

    if family == "lfm2":
        return _within("feed_forward", gated(inner, ("w1", "w3", "w2")))
    if family == "phi3":
        return {"mlp.gate_up_proj": (2 * inner, width), "mlp.down_proj": (width, inner)}
    if config["model_type"] == "mixtral":
        expert = gated(inner, ("w1", "w3", "w2"))
        return _within("block_sparse_moe", _routed(config["num_local_experts"], width, expert))
    if family.endswith("moe") and i not in config.get("mlp_only_layers", []):
        shapes = _routed(config["num_experts"], width, gated(config["moe_intermediate_size"]))
        if shared := config.get("shared_expert_intermediate_size"):
            shapes |= _within("shared_expert", gated(shared)) | {"shared_expert_gate": (1, width)}
        return _within("mlp", shapes)
    doubled = config.get("use_double_wide_mlp") and _shares_keys(config, i)
    shapes = gated(2 * inner if doubled else inner)
    if family == "nemotron":
        del shapes["gate_proj"]
    shapes = _within("mlp", shapes, biased=shapes if config.get("mlp_bias") else ())
    return shapes | (_gemma4_experts(config) if config.get("enable_moe_block") else {})


def _routed(count, width, expert):
    shapes = {"gate": (count, width)}
    for index in range(count):
        shapes |= _within(f"experts.{index}", expert)
    return shapes


def _gemma4_experts(config):
    width = config["hidden_size"]
    count = config["num_experts"]
    inner = config["moe_intermediate_size"]
    return {
        "router.proj": (count, width),
        "router.scale": (width,),
        "router.per_expert_scale": (count,),
        "experts.gate_up_proj": (count, 2 * inner, width),
        "experts.down_proj": (count, width, inner),
        "pre_feedforward_layernorm_2": (width,),
        "post_feedforward_layernorm_1": (width,),
        "post_feedforward_layernorm_2": (width,),
    }


def _within(module, shapes, biased=()):
    biases = {f"{name}.bias": shapes[name][:1] for name in biased}
    return {f"{module}.{name}": shape for name, shape in (shapes | biases).items()}


def _gpt2_shapes(config):
    width = config["n_embd"]
    modules = {"ln_f": (width,)}
    layer = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    for i in range(config["n_layer"]):
        modules |= _within(f"h.{i}", layer)
    shapes = {"wte.weight": (config["vocab_size"], width)}
    shapes["wpe.weight"] = (config["n_positions"], width)
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return _within("transformer", shapes)
