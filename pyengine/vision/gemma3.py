"""Gemma 3: one square tile, whose patches are averaged. Its tokens all see each other."""

import math
import operator
from functools import reduce

from pyengine.architectures.layers.norms import LAYER_EPS
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings
from pyengine.architectures.tensors import mapped
from pyengine.architectures.translation import Keys
from pyengine.checkpoints import Tensor
from pyengine.native import ops
from pyengine.native.graph import Value
from pyengine.vision import siglip
from pyengine.vision.family import BILINEAR, Family, Layout, Size, Tile

MERGE = "projector.scale_factor"
GAIN = "mm.soft_emb_norm.weight"


def layout(settings: Settings, size: Size, low: bool) -> Layout:
    side = settings.count("image_size")
    return Layout(["\n\n<start_of_image>", Tile((side, side)), "<end_of_image>\n\n"])


def project(square: Value, model: Scope) -> Value:
    count = square.width // model.width
    mean = reduce(operator.add, square.split(*[model.width] * count)) * (1 / count)
    normed = ops.rms_norm(mean, model.floats(GAIN, model.width), model.settings.number(LAYER_EPS))
    columns = model.settings.count("projection_dim")
    matrix = model.tensor("mm.input_projection.weight", model.width, columns)
    return ops.linear(normed, matrix.transposed())


def hub_keys(config: Settings, processor: Settings) -> Keys:
    keys = siglip.hub_keys(
        config, {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
    )
    side = keys["image_size"]
    processor.refuse({"do_pan_and_scan": [False], "size": [{"height": side, "width": side}]})
    tokens_across = math.isqrt(config.count("mm_tokens_per_image", 256))
    return keys | {MERGE: side // keys["patch_size"] // tokens_across}


def imported(tensors: dict[str, Tensor], settings: Settings, hub: bool) -> None:
    if hub and GAIN in tensors:  # like Gemma's other gains, it lies around 0 on the hub
        tensors[GAIN] = mapped(tensors[GAIN], lambda gain: gain + 1)


FAMILY = Family(
    "Gemma 3",
    "gemma3",
    model_types=("gemma3",),
    marker="<start_of_image>",
    placeholder="<image_soft_token>",
    merge_key=MERGE,
    defaults={MERGE: 4, "resample": BILINEAR},
    layout=layout,
    project=project,
    hub_keys=hub_keys,
    names=siglip.NAMES | {r"^(multi_modal_projector|mm)\.mm_": "mm.", "_weight$": ".weight"},
    imported=imported,
    bidirectional=True,
)
