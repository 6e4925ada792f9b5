"""Which models see, and which tensors they see with."""

import re

# The kind of projector that each architecture of language model takes.
PROJECTOR_TYPES = {
    "llama": "idefics3",
    "gemma3": "gemma3",
    **dict.fromkeys(["qwen3vl", "qwen35", "qwen35moe"], "qwen3vl_merger"),
}
MODEL_TYPES = ("idefics3", "smolvlm", "gemma3", "qwen3_vl", "qwen3_5", "qwen3_5_moe")

_TOWER_TENSOR = re.compile(
    r"^(v|mm)\.|(^|\.)(vision_model|vision_tower|visual|connector|multi_modal_projector)\."
)


def is_tower_tensor(name: str) -> bool:
    return _TOWER_TENSOR.search(name) is not None
