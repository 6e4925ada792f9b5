"""Between the hub's dialect (config.json, transformers' names) and GGUF's, in both directions."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pyengine.architectures import hub_rope
from pyengine.architectures.decoder import ACTIVATIONS, Decoder
from pyengine.architectures.hub_rope import FULL, SLIDING
from pyengine.architectures.settings import (
    MAX_HEADS,
    MAX_LAYERS,
    MAX_POSITIONS,
    Settings,
    periodic,
    shortest_pattern,
    unsupported,
)
from pyengine.architectures.tensors import mapped
from pyengine.checkpoints import Tensor
from pyengine.native.kernels import MAX_HEAD_SIZE

WRAPPING = re.compile(r"(?:(?:model|language_model|transformer)\.)*")
NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
CONVOLUTION = re.compile(r"conv(1d)?\.weight$")
# The other senses of a multimodal model, heads that draft tokens, and buffers of old files.
IRRELEVANT = re.compile(
    r"(vision_tower|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio|mtp)\."
    r"|.*\.(inv_freq|attn\.bias|attn\.masked_bias)$"
)
BIASES = {
    "attention_bias": ("attn_q", "attn_k", "attn_v", "attn_output"),
    "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down"),
}


class Translated(NamedTuple):
    """What a config comes to in GGUF's dialect."""

    keys: dict[str, Any]  # without the architecture's prefix
    factors: dict[str, Tensor]  # rope's, which GGUF holds as tensors
    promised: frozenset[str]  # tensors that a GGUF may lack, but that this config calls for


class Translation:
    """One `model_type` of the hub. The tables are those of a Llama."""

    model_type: ClassVar[str]
    wrapper: ClassVar[str | None] = None  # the multimodal model_type whose text part this is
    root, layers_name = "model", "layers"
    eps_key, activation_key = "rms_norm_eps", "hidden_act"
    default_activation = "silu"
    window_period: int | None = None  # as the decoder's; None for a family without windows
    gain_offset = 0.0  # what the hub's forward pass adds to a norm's gains; GGUF has it added
    partial_rope = False  # whether rope may leave a part of each head alone
    rope_by_layer = False  # whether windowed layers have rope settings of their own
    # Keys that are read here for other model types, but that transformers passes over in this one.
    unread: ClassVar[set[str]] = {"rope_local_base_freq"}
    # What transformers assumes for an absent key.
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
    }
    # Keys that mean the same on both sides: GGUF's name, then the hub's.
    counts: ClassVar[dict[str, str]] = {}
    numbers: ClassVar[dict[str, str]] = {}
    refused: ClassVar[dict[str, Sequence[Any]]] = {
        "add_cross_attention": [False],
        "is_causal": [True],
        "per_layer_config": [{}],
        "quantization_config": [],
        "use_bidirectional_attention": [False, "vision"],
    }
    rope_kinds: ClassVar[dict[str, hub_rope.Scaling]] = hub_rope.KINDS
    # The hub's names, then GGUF's. ".weight" and ".bias" carry over, and 0 stands for any number.
    names: ClassVar[dict[str, str]] = {
        "embed_tokens": "token_embd",
        "norm": "output_norm",
        "lm_head": "output",
    }
    layer_names: ClassVar[dict[str, str]] = {
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    }

    def read(self, stated: Mapping[str, Any]) -> Settings:
        """A config.json as transformers takes it, unless it asks for what is not built."""
        values = {key: value for key, value in stated.items() if key not in self.unread}
        if values.get("rope_parameters") is None:  # for other keys, null turns a default off
            values.pop("rope_parameters", None)
        config = Settings(values).over(self.defaults)
        config.refuse(self.refused)
        return config

    def translate(self, config: Settings, base: float | None = None) -> Translated:
        """`base` overrides rope's, on which its factors may depend."""
        keys = self.settings(config)
        keys |= self.rope(config, keys["attention.key_length"], base)
        factors = {
            name: Tensor.from_array(name, keys.pop(name).astype(np.float32))
            for name in [key for key in keys if key.endswith(".weight")]
        }
        layers = range(keys["block_count"])
        promised = {f"blk.{i}.{name}" for name in self.promised(config) for i in layers}
        head = [] if self.is_tied(config) else ["output.weight"]
        return Translated(keys, factors, frozenset([*promised, *head]))

    def settings(self, config: Settings) -> dict[str, Any]:
        """GGUF's keys, without the architecture's prefix. Rope is left to `rope`."""
        width = config.count("hidden_size")
        heads = config.count("num_attention_heads", most=MAX_HEADS)
        head_size = config.count("head_dim", width // heads or None, most=MAX_HEAD_SIZE)
        keys: dict[str, Any] = {
            "block_count": self.layers(config),
            "context_length": config.count("max_position_embeddings", most=MAX_POSITIONS),
            "embedding_length": width,
            "feed_forward_length": config.count("intermediate_size"),
            "attention.head_count": heads,
            "attention.head_count_kv": config.count("num_key_value_heads", heads),
            "attention.key_length": head_size,
            "attention.value_length": head_size,
            "attention.layer_norm_rms_epsilon": config.number(self.eps_key),
        }
        activation = config.choice(self.activation_key, ACTIVATIONS, self.default_activation)
        if activation != ACTIVATIONS[self.default_activation]:
            keys["hidden_activation"] = config.get(self.activation_key)
        if window := self.window(config):
            keys["attention.sliding_window"] = window
            keys["attention.sliding_window_pattern"] = shortest_pattern(self.slides(config))
        keys |= {key: config.count(hub_key) for key, hub_key in self.counts.items()}
        return keys | {key: config.number(hub_key) for key, hub_key in self.numbers.items()}

    def rope(self, config: Settings, head_size: int, base: float | None) -> dict[str, Any]:
        """Rope's keys, and its factor tensors as arrays."""
        by_layer = hub_rope.is_by_layer(config)
        if by_layer and not self.rope_by_layer:
            raise unsupported("rope_parameters", "by layer type", ["one set for all layers"])
        stated, windowed = hub_rope.parameters(config), hub_rope.parameters(config, SLIDING)
        if base:
            stated = Settings({"rope_theta": base}).over(stated.values)
        keys = hub_rope.to_gguf(stated, head_size, self.rope_kinds)
        if keys["rope.dimension_count"] != head_size and not self.partial_rope:
            stated.refuse({"partial_rotary_factor": [1]})
        windowed.refuse({"rope_type": ["default"]})
        if window_base := windowed.number("rope_theta", None if by_layer else 0):
            keys["rope.freq_base_swa"] = window_base
        return keys

    def config(self, model: Decoder) -> dict[str, Any]:
        """The reverse of `settings` and `rope`."""
        spellings = {function: name for name, function in reversed([*ACTIVATIONS.items()])}
        config = {
            "model_type": self.model_type,
            "vocab_size": model.vocabulary_size,
            "num_hidden_layers": model.layers,
            "max_position_embeddings": model.trained_context,
            "hidden_size": model.width,
            "intermediate_size": model.inner_widths[0],
            "num_attention_heads": model.heads,
            "num_key_value_heads": max(model.key_heads),
            "head_dim": model.head_size,
            self.eps_key: model.eps,
            self.activation_key: spellings[model.activation],
            "rope_parameters": hub_rope.to_hub(model.rope, model.head_size),
            "tie_word_embeddings": not model.weights.has("output.weight"),
            # These are the tokenizer's to say; a class's defaults are those of another vocabulary.
            **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
        }
        for key, names in BIASES.items():
            config[key] = any(f"{names[-1]}.bias" in name for name in model.weights.ledger.used)
        if model.window:
            config["use_sliding_window"], config["sliding_window"] = True, model.window
            config["layer_types"] = [SLIDING if slides else FULL for slides in model.slides]
        if model.window and model.window_rope_base:
            windowed = {"rope_type": "default", "rope_theta": model.window_rope_base}
            config["rope_parameters"] = {FULL: config["rope_parameters"], SLIDING: windowed}
        shared = (self.counts | self.numbers).items()
        return config | {hub_key: model.settings.get(key) for key, hub_key in shared}

    def layers(self, config: Settings) -> int:
        return config.count("num_hidden_layers", most=MAX_LAYERS)

    def window(self, config: Settings) -> int:
        """The window's length, or 0. A family without windows ignores the key, as the hub does."""
        if self.window_period is None:
            return 0
        return config.count("sliding_window", 0, most=MAX_POSITIONS)

    def slides(self, config: Settings) -> list[bool]:
        return self.layers_of_type(config, SLIDING, self.default_slides(config))

    def default_slides(self, config: Settings) -> list[bool]:
        return periodic(self.window_period or 0, self.layers(config))

    def layers_of_type(self, config: Settings, kind: str, default: list[bool]) -> list[bool]:
        """Which layers are of this kind and not of full attention."""
        if config.get("layer_types") is None:
            return default
        types = config.items("layer_types", len(default))
        for each in types:
            if each not in (kind, FULL):
                raise unsupported("layer type", each, [kind, FULL])
        return [each == kind for each in types]

    def is_tied(self, config: Settings) -> bool:
        return config.flag("tie_word_embeddings", False)

    def promised(self, config: Settings) -> list[str]:
        """The tensors that GGUF may lack, but that each layer of this model must have."""
        flagged = (names for key, names in BIASES.items() if config.flag(key, False))
        return [f"{name}.bias" for names in flagged for name in names]

    def tensors(self, found: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Under GGUF's names. One that has none keeps its own, and is reported as unused."""
        tensors: dict[str, Tensor] = {}
        for hub_name, tensor in found.items():
            name = self.gguf_name(hub_name)
            if name is not None and name not in tensors:
                tensors[name] = self.imported(tensor.renamed(name))
            elif not is_irrelevant(hub_name):
                tensors[hub_name] = tensor
        return tensors

    def imported(self, tensor: Tensor) -> Tensor:
        """The values that GGUF holds for a tensor of the hub. Large ones must not be copied."""
        if CONVOLUTION.search(tensor.name) and tensor.shape[1:-1] == (1,):
            return tensor.reshaped(tensor.shape[0], tensor.shape[2])
        return _offset(tensor, self.gain_offset)

    def exported(self, tensor: Tensor) -> Tensor:
        """The reverse of `imported`. Both see GGUF's name."""
        if CONVOLUTION.search(tensor.name):
            return tensor.reshaped(tensor.shape[0], 1, tensor.shape[1])
        return _offset(tensor, -self.gain_offset)

    def gguf_name(self, hub_name: str) -> str | None:
        return _renamed(WRAPPING.sub("", hub_name, count=1), self._to_gguf)

    def hub_name(self, name: str) -> str:
        bare = _renamed(name, self._to_hub)
        return f"{self.root}.{bare}" if bare and not bare.startswith("lm_head") else bare or name

    @cached_property
    def _to_gguf(self) -> dict[str, str]:
        layer = self.layer_names.items()
        return self.names | {f"{self.layers_name}.0.{hub}": f"blk.0.{name}" for hub, name in layer}

    @cached_property
    def _to_hub(self) -> dict[str, str]:
        return {name: hub for hub, name in self._to_gguf.items()}  # a family's own entries win


def is_irrelevant(hub_name: str) -> bool:
    return IRRELEVANT.match(WRAPPING.sub("", hub_name, count=1)) is not None


def _offset(tensor: Tensor, offset: float) -> Tensor:
    is_gain = tensor.name.endswith("norm.weight")
    return mapped(tensor, lambda gain: gain + offset) if offset and is_gain else tensor


def _renamed(name: str, table: Mapping[str, str]) -> str | None:
    numbers, general = iter(NUMBER.findall(name)), NUMBER.sub("0", name)
    stem, _, suffix = general.rpartition(".")
    if general in table:
        renamed = table[general]
    elif stem in table and suffix in ("weight", "bias"):
        renamed = f"{table[stem]}.{suffix}"
    else:
        return None
    return NUMBER.sub(lambda _: next(numbers), renamed)
