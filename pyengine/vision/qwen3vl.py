"""Qwen3-VL and Qwen3.5: one tile of the picture's own size and shape, with rope in two axes."""

import math
import re
from functools import partial

import numpy as np

from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import MAX_LAYERS, Settings
from pyengine.architectures.tensors import computed
from pyengine.architectures.translation import Keys
from pyengine.checkpoints import Tensor
from pyengine.native.graph import Floats, Value
from pyengine.vision import siglip
from pyengine.vision.family import BICUBIC, Family, Layout, Size, Tile
from pyengine.vision.tower import CHANNELS, DEEPSTACK, MOST_PATCH, two_layers

MERGE = "spatial_merge_size"
LEAST_PIXELS = "image_min_pixels"
MOST_PIXELS = "image_max_pixels"
LOW_DETAIL_PIXELS = 512 * 512  # what `detail: "low"` means to OpenAI
PATCHES = "v.patch_embd.weight"
FRAMES = 2


def layout(settings: Settings, size: Size, low: bool) -> Layout:
    step = settings.count("patch_size") * settings.count(MERGE)
    most = settings.count(MOST_PIXELS, least=step * step, most=2**26)
    if low:
        most = min(most, LOW_DETAIL_PIXELS)
    least = min(most, settings.count(LEAST_PIXELS, most=2**26))
    area = math.prod(size)
    counts = [round(edge / step) for edge in size]
    if math.prod(counts) * step**2 > most:
        counts = [math.floor(edge / math.sqrt(area / most) / step) for edge in size]
    elif math.prod(counts) * step**2 < least:
        counts = [math.ceil(edge * math.sqrt(least / area) / step) for edge in size]
    # The processor refuses a strip so thin that this bound matters.
    width, height = (step * max(1, min(count, most // step**2)) for count in counts)
    return Layout(["<|vision_start|>", Tile((width, height)), "<|vision_end|>"])


def project(square: Value, model: Scope) -> Value:
    return two_layers(square, model, "mm.0", "mm.2")


def hub_keys(config: Settings, processor: Settings) -> Keys:
    tower = Settings(config.section("vision_config"))
    tower.refuse(siglip.TANH_GELU | {"temporal_patch_size": [FRAMES]})
    Settings(tower.section("rope_parameters")).refuse({"rope_theta": [10000]})
    blocks = tower.count("depth", 27, most=MAX_LAYERS)
    patch = tower.count("patch_size", 16)
    usual = [8, 16, 24] if config.get("model_type") == "qwen3_vl" else []
    size = Settings(processor.section("size"))
    return {
        "block_count": blocks,
        "embedding_length": tower.count("hidden_size", 1152),
        "feed_forward_length": tower.count("intermediate_size", 4304),
        "attention.head_count": tower.count("num_heads", 16),
        "attention.layer_norm_epsilon": 1e-6,
        "image_size": patch * math.isqrt(tower.count("num_position_embeddings", 2304)),
        "patch_size": patch,
        MERGE: tower.count(MERGE, 2),
        DEEPSTACK: deepstack_flags(tower, blocks, usual),
        LEAST_PIXELS: processor.get("min_pixels", size.get("shortest_edge")),
        MOST_PIXELS: processor.get("max_pixels", size.get("longest_edge")),
    }


def deepstack_flags(tower: Settings, blocks: int, usual: list[int]) -> list[bool]:
    indices = tower.get("deepstack_visual_indexes", usual)
    if not isinstance(indices, list):
        raise tower.fault("deepstack_visual_indexes", indices, "a list")
    return [index in indices for index in range(blocks)]


def imported(tensors: dict[str, Tensor], settings: Settings, hub: bool) -> None:
    """llama.cpp has a kernel for each frame, one matrix for Q, K and V, and taps named by block."""
    patch = settings.count("patch_size", most=MOST_PATCH)
    width = settings.count("embedding_length")
    if both := tensors.get(PATCHES):
        both = both.reshaped(width, CHANNELS, FRAMES, patch, patch)
        for index, name in enumerate([PATCHES, f"{PATCHES}.1"]):
            shape = (width, CHANNELS, patch, patch)
            tensors[name] = computed(name, shape, partial(_frame, both, index))
    flags = settings.pattern(DEEPSTACK, settings.count("block_count", most=MAX_LAYERS), 1)
    for name in [name for name in tensors if ".attn_q." in name]:  # Ollama splits them
        parts = [tensors.pop(name.replace("attn_q", f"attn_{role}"), None) for role in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = _stacked(name, list(filter(None, parts)))
    for number, block in enumerate(index for index, flag in enumerate(flags) if flag):
        for name in list(tensors):
            if found := re.fullmatch(rf"v\.tap\.{number}\.(?:linear_)?(.+)", name):
                tensors[f"v.deepstack.{block}.{found[1]}"] = tensors.pop(name)


def _stacked(name: str, parts: list[Tensor]) -> Tensor:
    first = parts[0]
    shape = (len(parts) * sum(first.shape[:1]), *first.shape[1:])
    if all((each.dtype, each.shape) == (first.dtype, first.shape) for each in parts):
        return Tensor(name, first.dtype, shape, lambda: np.concatenate([x.data for x in parts]))
    return computed(name, shape, lambda: np.concatenate([x.floats().ravel() for x in parts]))


def _frame(kernel: Tensor, index: int) -> Floats:
    return kernel.floats()[:, :, index]


FAMILY = Family(
    "Qwen3-VL, Qwen3.5",
    "qwen3vl_merger",
    model_types=("qwen3_vl", "qwen3_5", "qwen3_5_moe"),
    marker="<|vision_start|><|image_pad|><|vision_end|>",
    placeholder="<|image_pad|>",
    merge_key=MERGE,
    defaults={MERGE: 2, LEAST_PIXELS: 2**16, MOST_PIXELS: 2**24, "resample": BICUBIC},
    layout=layout,
    project=project,
    hub_keys=hub_keys,
    names={
        r"^visual\.": "v.",
        r"^v\.blocks": "v.blk",
        r"patch_embed(\.proj)?": "patch_embd",
        "pos_embed": "position_embd",
        r"\.norm([12])": r".ln\1",
        r"attn\.qkv": "attn_qkv",
        r"attn\.proj": "attn_out",
        r"mlp\.linear_fc1": "ffn_up",
        r"mlp\.linear_fc2": "ffn_down",
        r"^v\.merger\.norm": "v.post_ln",
        r"^v\.merger\.linear_fc1": "mm.0",
        r"^v\.merger\.linear_fc2": "mm.2",
        "deepstack_merger(_list)?": "tap",
    },
    imported=imported,
    rope=True,
)
