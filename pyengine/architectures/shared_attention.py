"""Attention whose full layers have heads of their own size, and whose last layers borrow caches."""

from functools import cached_property
from typing import Any

import numpy as np

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.rope import plain_angles
from pyengine.architectures.settings import Settings, unsupported
from pyengine.architectures.translation import Translation
from pyengine.native import ops
from pyengine.native.graph import Value, require
from pyengine.native.kernels import MAX_HEAD_SIZE

SHARED = "attention.shared_kv_layers"
BY_LAYER = ("head_dim", "num_key_value_heads")


class SharedAttentionDecoder(Decoder):
    """Values are normalized, and a full layer without a projection for them takes its keys."""

    def configure(self) -> None:
        super().configure()
        self.window_head_size = self.settings.count("attention.key_length_swa", most=MAX_HEAD_SIZE)
        self.own_caches = self.layers - self.settings.count(SHARED, 0, most=self.layers)
        self.caches: dict[bool, ops.KeyValues] = {}  # the latest, by whether it slides

    def attention(self, x: Value, layer: Parameters) -> Value:
        size, slides = self.size(layer), self.slides[layer.index]
        queries = layer.linear(x, "attn_q", self.heads * size)
        if layer.index < self.own_caches:
            keys = values = layer.linear(x, "attn_k", self.key_heads[layer.index] * size)
            if slides or layer.has("attn_v.weight"):
                values = layer.linear(x, "attn_v", keys.width)
            values = ops.rms_norm(values, np.ones(size, np.float32), self.eps)
            self.caches[slides] = self.write_kv(keys, values, layer)
        else:
            layer.skip("attn_k", "attn_v")
        require(slides in self.caches, f"layer {layer.index} has no cache to borrow")
        mixed = self.attend(queries, self.caches[slides], layer)
        return layer.linear(mixed, "attn_output", self.width)

    def size(self, layer: Parameters) -> int:
        return self.window_head_size if self.slides[layer.index] else self.head_size

    @cached_property
    def window_angles(self) -> Value:
        size = self.settings.count("rope.dimension_count_swa", self.window_head_size)
        return plain_angles(self.window_rope_base, size)


class SharedAttentionTranslation(Translation):
    def settings(self, config: Settings) -> dict[str, Any]:
        keys, slides = super().settings(config), self.slides(config)
        full, key_heads = self.full_layer(config, len(slides) - 1), keys["attention.head_count_kv"]
        full_heads = full.count("num_key_value_heads", key_heads)
        for kind in ("attention.key_length", "attention.value_length"):
            keys[f"{kind}_swa"] = keys["rope.dimension_count_swa"] = keys[kind]
            keys[kind] = full.count("head_dim", keys[kind], most=MAX_HEAD_SIZE)
        return keys | {
            "attention.head_count_kv": [key_heads if each else full_heads for each in slides],
            "attention.sliding_window_pattern": slides,
            SHARED: config.count("num_kv_shared_layers", 0, most=len(slides)),
        }

    def full_layer(self, config: Settings, index: int) -> Settings:
        """How the layers of full attention differ, which the shapes then confirm for each."""
        if "per_layer_config" in config.values:
            layers = Settings(config.section("per_layer_config"))
            for key in (key for layer in layers.values for key in layers.section(layer)):
                if key not in BY_LAYER:
                    raise unsupported("per_layer_config", key, BY_LAYER)
            return Settings(layers.section(str(index)))
        tied = config.flag("attention_k_eq_v", False)
        key_heads = config.get("num_global_key_value_heads") if tied else None
        size = config.get("global_head_dim")
        return Settings({"head_dim": size, "num_key_value_heads": key_heads})

    def promised(self, config: Settings) -> list[str]:
        own_values = [] if config.flag("attention_k_eq_v", False) else ["attn_v.weight"]
        return [*super().promised(config), *own_values]

    def config(self, model: Decoder) -> dict[str, Any]:
        full_layers = (i for i, slides in enumerate(model.slides) if not slides)
        first_full = model.weights.layer(next(full_layers, 0))
        return super().config(model) | {
            "attention_k_eq_v": not first_full.has("attn_v.weight"),
            "global_head_dim": model.head_size,
            "head_dim": model.settings.count("attention.key_length_swa"),
            "num_global_key_value_heads": model.key_heads[first_full.index],
            "num_key_value_heads": model.key_heads[0],
            "num_kv_shared_layers": model.settings.count(SHARED, 0),
        }
