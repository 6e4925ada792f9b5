"""Translates Megatron's settings into a config.json, or says why that cannot be done."""

from typing import Any

from pyengine.checkpoints.nemo.ranks import is_gpt
from pyengine.errors import UnsupportedModelError

# Settings that change the result and have no counterpart, with the values that are harmless.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "transformer_block_type": ("pre_ln",),
    "attention_type": ("multihead",),
    "normalize_attention_scores": (True,),
    "num_moe_experts": (0, 1),
    "megatron_legacy": (False,),
    "headscale": (False,),
    "rotary_interleaved": (False,),
    "apply_embedding_scaling": (False,),
    "apply_residual_connection_post_layernorm": (False,),
    "parallel_attention": (False,),
    "new_decoder_architecture": (False,),
}
# With rope and LayerNorm, the activation decides: the model type, its activation and its eps key.
LAYER_NORM_FAMILIES = {
    "swiglu": ("stablelm", "silu", "layer_norm_eps"),
    "fast-swiglu": ("stablelm", "silu", "layer_norm_eps"),
    "squared-relu": ("nemotron", "relu2", "norm_eps"),
}
STILL_OPENS = "It still opens as a checkpoint, with `open_checkpoint`."


def hub_config(source: str, settings: dict[str, Any]) -> dict[str, Any]:
    if not is_gpt(settings):
        kind = settings.get("target") or settings.get("_target_")
        kind = kind if isinstance(kind, str) else "a model of an unnamed kind"
        raise UnsupportedModelError(
            f"{source} holds {kind}, and of NeMo's models only NeMo 1's Megatron GPT and Llama "
            f"can generate text. {STILL_OPENS}"
        )
    given = {key: value for key, value in settings.items() if value is not None}
    problems = [
        f"{key}: {given[key]!r:.40}"
        for key in NEUTRAL
        if given.get(key, NEUTRAL[key][0]) not in NEUTRAL[key]
    ]
    positions = given.get("position_embedding_type", "learned_absolute")
    norm = given.get("normalization", "layernorm")
    activation = given.get("activation", "gelu")
    match positions, norm, activation:
        case "rope", "rmsnorm", "swiglu" | "fast-swiglu" if not given.get("openai_gelu"):
            config = llama_config(given)
        case "rope", "layernorm" | "layernorm1p", str() if (
            activation in LAYER_NORM_FAMILIES and not given.get("openai_gelu")
        ):
            config = layer_norm_config(given, *LAYER_NORM_FAMILIES[activation])
            if given.get("window_size"):
                problems.append(f"window_size with {norm}")
        case "learned_absolute", "layernorm" | "layernorm1p", "gelu":
            config = gpt2_config(given)
        case _:
            problems.append(f"{positions} positions with {norm} and {activation}")
    if problems:
        raise UnsupportedModelError(
            f"{source} cannot generate, as it is not like Llama, StableLM, Nemotron or GPT-2: "
            f"it has {'; '.join(problems)}. {STILL_OPENS}"
        )
    return config | {"tie_word_embeddings": given.get("share_embeddings_and_output_weights", True)}


def llama_config(given: dict[str, Any]) -> dict[str, Any]:
    width = int(given["hidden_size"])
    heads = int(given["num_attention_heads"])
    config = {
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": width,
        "intermediate_size": int(given["ffn_hidden_size"]),
        "num_hidden_layers": given["num_layers"],
        "num_attention_heads": heads,
        "num_key_value_heads": int(given.get("num_query_groups", heads)),
        "head_dim": given.get("kv_channels", width // heads),
        "max_position_embeddings": context_length(given),
        "rms_norm_eps": given.get("layernorm_epsilon", 1e-5),
        "rope_theta": given.get("rotary_base", 10000),
        "partial_rotary_factor": given.get("rotary_percentage", 1.0),
    }
    if factor := given.get("seq_len_interpolation_factor"):
        config["rope_scaling"] = {"rope_type": "linear", "factor": factor}
    elif given.get("scale_positional_embedding"):
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": given.get("scale_factor", 8),
            "low_freq_factor": 1,
            "high_freq_factor": 4,
            "original_max_position_embeddings": 8192,
        }
    if window := given.get("window_size"):  # which counts the positions before the current one
        config |= {"model_type": "mistral", "sliding_window": window[0] + 1}
    return config


def layer_norm_config(
    given: dict[str, Any], model_type: str, activation: str, eps_key: str
) -> dict[str, Any]:
    config = llama_config(given)
    config[eps_key] = config.pop("rms_norm_eps")
    return config | {"model_type": model_type, "hidden_act": activation}


def gpt2_config(given: dict[str, Any]) -> dict[str, Any]:
    # Megatron's kernel that fuses the bias with GELU computes the tanh form.
    tanh = any(
        given.get(key) for key in ("openai_gelu", "bias_activation_fusion", "bias_gelu_fusion")
    )
    return {
        "model_type": "gpt2",
        "activation_function": "gelu_new" if tanh else "gelu",
        "n_embd": given["hidden_size"],
        "n_inner": given.get("ffn_hidden_size"),
        "n_layer": given["num_layers"],
        "n_head": int(given["num_attention_heads"]),
        "n_positions": context_length(given),
        "layer_norm_epsilon": given.get("layernorm_epsilon", 1e-5),
    }


def context_length(given: dict[str, Any]) -> Any:
    stated = given.get("max_position_embeddings")  # may be "${.encoder_seq_length}", unresolved
    return stated if isinstance(stated, int) else given["encoder_seq_length"]
