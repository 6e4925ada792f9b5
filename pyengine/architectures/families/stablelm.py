"""StableLM: the plain decoder with LayerNorm, and rope over part of each head."""

from typing import Any

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.layer_norm import LayerNormDecoder, LayerNormTranslation
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import BIASES
from pyengine.errors import UnsupportedModelError

REFUSED = dict.fromkeys(["qk_layernorm", "use_parallel_residual"], (False,))


class Model(LayerNormDecoder):
    def configure(self) -> None:
        if self.hub_order:
            return
        # Only a GGUF's tensors tell: its use_parallel_residual is true where a config had none.
        first = self.weights.layer(0)
        found = {
            "qk_layernorm": first.has("attn_q_norm.weight"),
            "use_parallel_residual": not first.has("ffn_norm.weight"),
        }
        Settings(found).refuse(REFUSED)


class PartialRope(LayerNormTranslation):
    """A config that must state rope's share of a head, since its default is not the whole."""

    partial_rope = True

    def config(self, model: Decoder) -> dict[str, Any]:
        config = super().config(model)
        config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        return config


class Hub(PartialRope):
    model_type = "stablelm"
    eps_key = "layer_norm_eps"
    defaults = PartialRope.defaults | {
        "layer_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "num_key_value_heads": 32,
        "partial_rotary_factor": 0.25,
    }
    refused = PartialRope.refused | REFUSED

    def promised(self, config: Settings) -> list[str]:
        biased = config.flag("use_qkv_bias", False)
        return ["attn_q.bias", "attn_k.bias", "attn_v.bias"] if biased else []

    def config(self, model: Decoder) -> dict[str, Any]:
        config = super().config(model)
        if any(config.pop(key) for key in BIASES) or model.heads * model.head_size != model.width:
            raise UnsupportedModelError(
                "transformers' StableLM has biases only on queries, keys and values, and heads "
                "that add up to its width. This model differs. Save a GGUF."
            )
        return config | {"use_qkv_bias": model.weights.layer(0).has("attn_q.bias")}
