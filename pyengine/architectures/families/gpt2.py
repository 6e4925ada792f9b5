"""GPT-2: learned positions, LayerNorm, biases throughout, and no gate."""

from typing import Any

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.layer_norm import LayerNormDecoder, LayerNormTranslation
from pyengine.architectures.learned_positions import PositionDecoder, PositionTranslation
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import BIASES, Translation
from pyengine.checkpoints import Tensor
from pyengine.native.graph import Value

PROJECTIONS = ("attn_qkv", "attn_output", "ffn_up", "ffn_down")
OWN_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class Model(PositionDecoder, LayerNormDecoder):
    gated = False
    default_activation = "gelu_new"

    def configure(self) -> None:
        for index in range(self.layers):
            self.weights.layer(index).promise("attn_qkv.weight")
            self.weights.layer(index).promise(*(f"{name}.bias" for name in PROJECTIONS))

    def head(self, x: Value, *, precise: bool = True) -> Value:
        # A few of the final values are a hundred times the rest, which one int8 term would lose.
        return super().head(x, precise=precise)


class Hub(PositionTranslation, LayerNormTranslation):
    model_type = "gpt2"
    root, layers_name = "transformer", "h"
    eps_key, activation_key = "layer_norm_epsilon", "activation_function"
    default_activation = Model.default_activation
    defaults = Translation.defaults | {
        "layer_norm_epsilon": 1e-5,
        "n_positions": 1024,
        "tie_word_embeddings": True,
    }
    refused = Translation.refused | {
        "scale_attn_by_inverse_layer_idx": [False],
        "scale_attn_weights": [True],
    }
    names = Translation.names | {"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm"}
    layer_names = Translation.layer_names | {
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    }

    def settings(self, config: Settings) -> dict[str, Any]:
        common = {key: config.get(own_key) for key, own_key in OWN_KEYS.items()}
        common["intermediate_size"] = config.count("n_inner", 4 * config.count("n_embd"))
        return super().settings(Settings(common).over(config.values))

    def layers(self, config: Settings) -> int:
        return super().layers(config.over({"num_hidden_layers": config.get("n_layer")}))

    def config(self, model: Decoder) -> dict[str, Any]:
        config = super().config(model)
        return {OWN_KEYS.get(key, key): value for key, value in config.items() if key not in BIASES}

    def imported(self, tensor: Tensor) -> Tensor:
        """The hub holds the blocks' matrices as [in, out]."""
        turned = len(tensor.shape) == 2 and tensor.name.startswith("blk.")
        return tensor.transposed() if turned else tensor

    exported = imported
