"""SmolVLM (Idefics 3): a grid of square tiles, and then the whole picture as one more."""

import math

from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import Keys
from pyengine.native.graph import Value
from pyengine.vision import siglip
from pyengine.vision.family import LANCZOS, Family, Layout, Size, Tile

MERGE = "projector.scale_factor"
LONGEST_EDGE = "preproc_image_size"
SPLITS = "image_splitting"  # llama.cpp has no such key
FENCE = "<fake_token_around_image>"
MOST_EDGE = 4096


def layout(settings: Settings, size: Size, low: bool) -> Layout:
    side = settings.count("image_size")
    whole: list[str | Tile] = [f"{FENCE}<global-img>", Tile((side, side)), FENCE]
    fitted = _with_longest_edge(size, settings.count(LONGEST_EDGE, 4 * side, most=MOST_EDGE))
    if low or not settings.flag(SPLITS, True):
        return Layout(whole, (fitted,))
    columns, rows = _grid(fitted, side)
    parts: list[str | Tile] = []
    for row in range(rows):
        for column in range(columns):
            corner = (column * side, row * side)
            parts += [f"{FENCE}<row_{row + 1}_col_{column + 1}>", Tile((side, side), corner)]
        parts.append("\n")
    parts = [*parts, "\n", *whole] if rows * columns > 1 else whole
    return Layout(parts, (fitted, (columns * side, rows * side)))


def _with_longest_edge(size: Size, edge: int) -> Size:
    """The other edge becomes even. The processor's own roundings decide the grid, so they stay."""
    width, height = size
    ratio = width / height
    other = int(edge / ratio if width >= height else edge * ratio)
    other = max(1, other + other % 2)
    return (edge, other) if width >= height else (other, edge)


def _grid(size: Size, side: int) -> tuple[int, int]:
    """Columns and rows: the longer edge is stretched to whole tiles, and then the shorter."""
    width, height = size
    ratio = width / height
    along = math.ceil(max(size) / side)
    shorter = int(along * side / ratio if width >= height else along * side * ratio)
    across = max(1, math.ceil(shorter / side))
    return (along, across) if width >= height else (across, along)


def project(square: Value, model: Scope) -> Value:
    return model.linear(square, "mm.model.fc", model.settings.count("projection_dim"))


def hub_keys(config: Settings, processor: Settings) -> Keys:
    keys = siglip.hub_keys(
        config, {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    )
    processor.refuse({"max_image_size": [{"longest_edge": keys["image_size"]}]})
    size = Settings(processor.section("size"))
    return keys | {
        MERGE: config.count("scale_factor", 2),
        LONGEST_EDGE: size.count("longest_edge", 4 * keys["image_size"]),
        SPLITS: processor.flag("do_image_splitting", True),
    }


FAMILY = Family(
    "SmolVLM",
    "idefics3",
    model_types=("idefics3", "smolvlm"),
    marker="<image>",
    placeholder="<image>",
    merge_key=MERGE,
    defaults={"resample": LANCZOS},
    layout=layout,
    project=project,
    hub_keys=hub_keys,
    names=siglip.NAMES | {r"^connector\.modality_projection\.proj": "mm.model.fc"},
)
