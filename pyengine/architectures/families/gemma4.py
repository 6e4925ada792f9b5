"""Gemma 4: Gemma 3 with an embedding for each layer, and last layers that borrow their caches."""

from functools import cached_property
from typing import Any

import numpy as np

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.families import gemma3
from pyengine.architectures.hub_rope import FULL
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.rope import plain_angles
from pyengine.architectures.settings import Settings
from pyengine.native import ops
from pyengine.native.graph import Value, require
from pyengine.native.kernels import MAX_HEAD_SIZE

SHARED, PER_LAYER = "attention.shared_kv_layers", "embedding_length_per_layer_input"


class Model(gemma3.Model):
    def configure(self) -> None:
        super().configure()
        self.score_scale = 1.0
        self.window_head_size = self.settings.count("attention.key_length_swa", most=MAX_HEAD_SIZE)
        self.own_caches = self.layers - self.settings.count(SHARED, 0, most=self.layers)
        self.per_layer_width = self.settings.count(PER_LAYER, 0)
        self.caches: dict[bool, ops.KeyValues] = {}  # the latest, by whether it slides

    def embed(self) -> Value:
        x = super().embed()
        if size := self.per_layer_width:
            width = self.layers * size
            table = self.weights.tensor("per_layer_token_embd.weight", self.vocabulary_size, width)
            projected = self.weights.linear(x, "per_layer_model_proj", width) * self.width**-0.5
            projected = self.norm(projected, self.weights, "per_layer_proj_norm", size)
            inputs = (projected + ops.embed(table) * size**0.5) * 0.5**0.5
            self.layer_inputs: list[Value] = inputs.split(*[size] * self.layers)
        return x

    def block(self, x: Value, layer: Parameters) -> Value:
        x = super().block(x, layer)
        if self.per_layer_width:
            gate = ops.activate(layer.linear(x, "inp_gate", self.per_layer_width), self.activation)
            branch = layer.linear(gate * self.layer_inputs[layer.index], "proj", self.width)
            x = x + self.norm(branch, layer, "post_norm")
        scale = "layer_output_scale.weight"
        return x * float(layer.floats(scale, 1)[0]) if layer.has(scale) else x

    def attention(self, x: Value, layer: Parameters) -> Value:
        size, slides = self.size(layer), self.slides[layer.index]
        queries = layer.linear(x, "attn_q", self.heads * size)
        if layer.index < self.own_caches:
            keys = values = layer.linear(x, "attn_k", self.key_heads[layer.index] * size)
            if slides or layer.has("attn_v.weight"):
                values = layer.linear(x, "attn_v", keys.width)
            values = ops.rms_norm(values, np.ones(size, np.float32), self.eps)
            self.caches[slides] = self.remember(keys, values, layer)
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


class Hub(gemma3.Hub):
    model_type, wrapper = "gemma4_text", "gemma4"
    gain_offset = 0.0
    defaults = gemma3.Hub.defaults | {
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "query_pre_attn_scalar": 1,
        "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
        "sliding_window": 512,
    }
    refused = gemma3.Hub.refused | {"enable_moe_block": [False]}
    names = gemma3.Hub.names | {
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
    }
    layer_names = gemma3.Hub.layer_names | {
        "layer_scalar": "layer_output_scale.weight",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
    }

    def settings(self, config: Settings) -> dict[str, Any]:
        keys, slides = super().settings(config), self.slides(config)
        shared = config.count("num_kv_shared_layers", 0, most=len(slides))
        inner, key_heads = keys["feed_forward_length"], keys["attention.head_count_kv"]
        last_inner = 2 * inner if config.flag("use_double_wide_mlp", False) else inner
        full = self.full_layer(config, len(slides) - 1)
        full_heads = full.count("num_key_value_heads", key_heads)
        for kind in ("attention.key_length", "attention.value_length"):
            keys[f"{kind}_swa"] = keys["rope.dimension_count_swa"] = keys[kind]
            keys[kind] = full.count("head_dim", keys[kind], most=MAX_HEAD_SIZE)
        return keys | {
            "attention.head_count_kv": [key_heads if each else full_heads for each in slides],
            "attention.sliding_window_pattern": slides,
            "feed_forward_length": [inner] * (len(slides) - shared) + [last_inner] * shared,
            PER_LAYER: config.count("hidden_size_per_layer_input", 0),
            SHARED: shared,
        }

    def full_layer(self, config: Settings, index: int) -> Settings:
        """How the layers of full attention differ, which the shapes then confirm for each."""
        if "per_layer_config" in config.values:
            layers = Settings(config.section("per_layer_config"))
            return Settings(layers.section(str(index)))
        tied = config.flag("attention_k_eq_v", False)
        key_heads = config.get("num_global_key_value_heads") if tied else None
        size = config.get("global_head_dim")
        return Settings({"head_dim": size, "num_key_value_heads": key_heads})

    def slides(self, config: Settings) -> list[bool]:
        return [*super().slides(config)[:-1], False]

    def promised(self, config: Settings) -> list[str]:
        own_values = [] if config.flag("attention_k_eq_v", False) else ["attn_v.weight"]
        return [*super().promised(config), *own_values, "layer_output_scale.weight"]

    def config(self, model: Decoder) -> dict[str, Any]:
        full_layers = (i for i, slides in enumerate(model.slides) if not slides)
        first_full = model.weights.layer(next(full_layers, 0))
        return super().config(model) | {
            "attention_k_eq_v": not first_full.has("attn_v.weight"),
            "global_head_dim": model.head_size,
            "head_dim": model.settings.count("attention.key_length_swa"),
            "hidden_size_per_layer_input": model.settings.count(PER_LAYER, 0),
            "num_global_key_value_heads": model.key_heads[first_full.index],
            "num_key_value_heads": model.key_heads[0],
            "num_kv_shared_layers": model.settings.count(SHARED, 0),
            "use_double_wide_mlp": model.inner_widths[-1] != model.inner_widths[0],
            "vocab_size_per_layer_input": model.vocabulary_size,
        }
