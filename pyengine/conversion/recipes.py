"""Which type each tensor takes. The choices are llama.cpp's, so that a name means the same size."""

import re
from typing import NamedTuple

import numpy as np

from pyengine.architectures import Network
from pyengine.checkpoints import DTYPES, Tensor


class Recipe(NamedTuple):
    name: str
    base: str  # the type of most matrices
    file_type: int  # GGUF's number for the recipe


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("F16", "F16", 1),
        Recipe("BF16", "BF16", 32),
        Recipe("Q8_0", "Q8_0", 7),
        Recipe("Q6_K", "Q6_K", 18),
        Recipe("Q5_K_M", "Q5_K", 17),
        Recipe("Q5_0", "Q5_0", 8),
        Recipe("Q4_K_M", "Q4_K", 15),
        Recipe("IQ4_NL", "IQ4_NL", 25),
        Recipe("Q4_0", "Q4_0", 2),
    )
}
QUANTIZE_TYPES = tuple(RECIPES)
# For rows that do not fill blocks of 256: a type with blocks of 32 that is no less precise.
NARROW_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
# Tensors of two dimensions that are small or delicate, or that are not multiplied by.
NOT_A_MATRIX = re.compile(r"_norm\.|ffn_gate_inp|position_embd|token_types|conv1d|\.conv\.")
EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
NEVER_QUANTIZED = "per_layer_model_proj.weight"


def recipe_named(quantize: str) -> Recipe:
    if not isinstance(quantize, str) or quantize.upper() not in RECIPES:
        raise ValueError(f"quantize must be one of {', '.join(RECIPES)}, not {quantize!r}.")
    return RECIPES[quantize.upper()]


def is_matrix(tensor: Tensor) -> bool:
    has_rows = len(tensor.shape) > 1 and tensor.size > tensor.shape[-1]
    return has_rows and tensor.name.endswith(".weight") and not NOT_A_MATRIX.search(tensor.name)


def matrix_types(network: Network, recipe: Recipe) -> dict[str, str]:
    """The type of each matrix that `recipe` applies to, by name."""
    mix = Mix(network, recipe)
    return {
        name: mix.type_of(tensor)
        for name, tensor in network.tensors.items()
        if is_matrix(tensor) and name != NEVER_QUANTIZED
    }


class Mix:
    """Spends more bits on the matrices whose errors cost a network the most."""

    def __init__(self, network: Network, recipe: Recipe) -> None:
        def setting(key: str, default: int) -> int:
            """The first layer's value, where layers differ."""
            return int(np.ravel(network.metadata.get(f"{network.architecture}.{key}", default))[0])

        heads = setting("attention.head_count", 0)
        kv_heads = setting("attention.head_count_kv", heads)
        self.recipe = recipe
        self.layers = network.layers
        self.queries_per_value = heads // kv_heads if kv_heads else 0
        self.eight_experts = setting("expert_count", 0) == 8
        self.head_names = ("output.weight",) if "output.weight" in network.tensors else EMBEDDINGS
        places = map(place_of, network.tensors)
        self.value_layers = sorted({layer for layer, role in places if role == "attn_v"})

    def type_of(self, tensor: Tensor) -> str:
        wanted = self.recipe.base
        if DTYPES[wanted].block_values == 1:
            return wanted
        if tensor.name not in self.head_names:
            wanted = self.layer_type(*place_of(tensor.name))
        elif wanted != "Q8_0":
            wanted = "Q6_K"
        choices = (wanted, NARROW_FALLBACKS.get(wanted, "F16"), "F16")
        return next(
            type_ for type_ in choices if tensor.shape[-1] % DTYPES[type_].block_values == 0
        )

    def layer_type(self, layer: int, role: str) -> str:
        name, base, _ = self.recipe
        if self.eight_experts and role in ("attn_k", "attn_v"):
            return "Q8_0"
        if self.eight_experts and role == "attn_output" and name in ("Q4_K_M", "IQ4_NL"):
            return "Q5_K"
        if name == "IQ4_NL":
            shared_values = role == "attn_v" and self.queries_per_value >= 4
            early_down = role == "ffn_down" and layer < self.layers // 8
            return "Q5_K" if shared_values or early_down else base
        if name.endswith("_M") and role == "ffn_down":
            return "Q6_K" if takes_more_bits(layer, self.layers) else base
        if name.endswith("_M") and role == "attn_v":
            if takes_more_bits(self.value_layers.index(layer), len(self.value_layers)):
                return "Q6_K"
            is_70b = self.layers == 80 and self.queries_per_value > 1
            return "Q5_K" if is_70b else base
        return base


def place_of(name: str) -> tuple[int, str]:
    """A tensor's layer and role. Experts count as the dense matrix, and a fused QKV as V."""
    found = re.fullmatch(r"blk\.(\d+)\.(\w+?)(?:_exps|_shexp|\.\d+)?\.weight", name)
    return (int(found[1]), found[2].replace("attn_qkv", "attn_v")) if found else (-1, name)


def takes_more_bits(index: int, count: int) -> bool:
    """The first and last eighths, and every third between them."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2
