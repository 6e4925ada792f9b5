"""Keys that no layer read. One that may change the results is refused, and the rest are logged."""

import logging
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from pyengine.architectures.layers import hub_rope
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import ModelType
from pyengine.errors import UnsupportedModelError

log = logging.getLogger(__name__)


def _any_word(*words: str) -> str:
    """A pattern for whole words of a key, so that "rope" is not found in "properties"."""
    return rf"(?i)(?<![a-z])({'|'.join(words)})(?![a-z])"


DECISIVE = _any_word(
    *["m?rope", "nope", "rotary", "yarn", "ntk", "alibi", "position_embedding_type"],
    *["attention", "attn", "causal", "qkv?", "window", "swa", "per_layer_config"],
    *["[a-z]*norm(s|alize|alization)?", "eps", "epsilon"],
    *["(re|m)?scal(e|es|ed|ing|ar)", "multipliers?", "mup", "(soft)?cap(ping)?", "clamp", "clip"],
    *["gating", "scoring", "v_head_reordered"],
)
# These concern training, the choice of kernels, or a model's other senses.
INCIDENTAL = _any_word(
    *["dropout", "pdrop", "init", "initializer", "loss", "grad", "gradient", "lora", "lr"],
    *["flash", "xformers", "sdpa", "fused?", "implementation", "backend", "upcast", "fp32"],
    *["vision", "visual", "image", "video", "audio", "mm", "mtp"],
)
# A switch that is off asks for nothing, unless the thing is normally on.
NORMALLY_ON = r"(use|apply|enable)_(rope|rotary)|scale_attn|causal|do_layer_norm|pre_"

ANY = None
# Keys that real files state, and the values with which they leave the results as they are.
HARMLESS_IN_GGUF: Mapping[str, list[Any] | None] = {
    # The tensors' shapes confirm these.
    "attention.head_count_kv": ANY,
    "attention.value_length": ANY,
    "attention.value_length_swa": ANY,
    "dense_2_feat_in": ANY,
    "dense_2_feat_out": ANY,
    "dense_3_feat_in": ANY,
    "dense_3_feat_out": ANY,
    "expert_feed_forward_length": ANY,
    "expert_shared_feed_forward_length": ANY,
    "expert_used_count": ANY,
    "feed_forward_length": ANY,
    "use_parallel_residual": ANY,
    "vocab_size": ANY,
    # Converters write these whether or not the model has the layer or the scaling that reads them.
    "attention.layer_norm_epsilon": ANY,
    "attention.layer_norm_rms_epsilon": ANY,
    "classifier.activation": ANY,
    "rope.dimension_count_swa": ANY,
    "rope.freq_base_swa": ANY,
    "rope.scale_linear": ANY,
    "rope.scaling.attn_factor": ANY,
    "rope.scaling.finetuned": ANY,
    "rope.scaling.original_context_length": ANY,
    "rope.scaling.yarn_attn_factor": ANY,
    "rope.scaling.yarn_beta_fast": ANY,
    "rope.scaling.yarn_beta_slow": ANY,
    "rope.scaling.yarn_log_multiplier": ANY,
    "ssm.conv_kernel": ANY,
    "ssm.group_count": ANY,
    "ssm.inner_size": ANY,
    "ssm.state_size": ANY,
    "ssm.time_step_rank": ANY,
    "normalize_embeddings": ANY,  # Ollama's. Every vector is normalized
    # Text has the same position in all sections.
    "rope.dimension_sections": ANY,
    "rope.section_order": ANY,
    "attn_logit_softcapping": [0],
    "expert_count": [0],
    "expert_gating_func": [1],  # softmax
    "expert_weights_scale": [0, 1],
    "final_logit_softcapping": [0],
    "tensor_data_layout": ["Meta AI original pth"],
}
HARMLESS_IN_CONFIG: Mapping[str, list[Any] | None] = {
    # Left from the config that a model was derived from. transformers passes over them.
    "_sliding_window_pattern": ANY,
    "max_window_layers": ANY,
    "rope_local_base_freq": ANY,
    "sliding_window": ANY,
    "sliding_window_pattern": ANY,
    "sliding_window_size": ANY,
    "use_sliding_window": ANY,
    # Older names, which stand beside the ones that are read.
    "layer_norm_eps": ANY,
    "layer_norm_epsilon": ANY,
    "norm_eps": ANY,
    "rms_norm_eps": ANY,
    # These say what the model does anyway.
    "norm_topk_prob": [True],
    "attn_output_gate": [True],  # the shapes confirm it
    "context_window": ANY,
    "context_window_size": ANY,
    "dual_chunk_attention_config": ANY,  # for contexts beyond the one that the config states
    "full_attn_mod": [1],
    "output_attentions": ANY,
    "position_embedding_type": ["rope", "rotary"],
    "rotary_scaling_factor": [1],
}


def check_gguf_keys(settings: Settings) -> None:
    """To be called once the forward pass has been built."""
    own = (key for key in settings.values if key.startswith(settings.prefix))
    unread = {key.removeprefix(settings.prefix) for key in own} - settings.read.keys()
    peeking = Settings(settings.values, settings.prefix)
    unknown = _unknown({key: peeking.get(key) for key in unread}, HARMLESS_IN_GGUF)
    _refuse({key: value for key, value in unknown.items() if re.search(DECISIVE, key)})
    if unknown:
        log.warning("pyengine does not know these keys, and ignores them: %s", ", ".join(unknown))


def check_config_keys(config: Settings, model_type: ModelType) -> None:
    """To be called once the config has been translated."""
    known = {*config.read, *config.overridden, *model_type.defaults}
    unread = {key: value for key, value in config.values.items() if key not in known}
    unknown = _unknown(unread, HARMLESS_IN_CONFIG)
    decisive = {
        key: value
        for key, value in unknown.items()
        if re.search(DECISIVE, key) and not re.search(INCIDENTAL, key)
        if value not in (False, {}, []) or re.match(NORMALLY_ON, key)
    }
    _refuse(decisive | _unknown(hub_rope.stated_keys(config), hub_rope.KNOWN_KEYS))
    # Not a warning: every config has such keys, from `architectures` to `use_cache`.
    log.info("These keys of config.json take no part in the results: %s", ", ".join(unknown))


def without_keys(config: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    """A config less these keys, also within its rope settings."""
    return {
        key: without_keys(value, keys)
        if key in hub_rope.SECTIONS and isinstance(value, dict)
        else value
        for key, value in config.items()
        if key not in keys
    }


def _unknown(stated: Mapping[str, Any], harmless: Mapping[str, list[Any] | None]) -> dict[str, Any]:
    def is_harmless(key: str, value: object) -> bool:
        values = harmless.get(key, [])
        return value is None or values is ANY or value in values

    return {key: value for key, value in sorted(stated.items()) if not is_harmless(key, value)}


def _refuse(keys: Mapping[str, Any]) -> None:
    if keys:
        stated = ", ".join(f"{key} = {reprlib.repr(value)}" for key, value in keys.items())
        ignoring = ", ".join(f'"{key}": None' for key in keys)
        raise UnsupportedModelError(
            f"The model states {stated}, which pyengine does not know and which may change its "
            f"results. To run it as if it did not, pass overrides={{{ignoring}}}."
        )
