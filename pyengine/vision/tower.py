"""The vision transformer that all families share, under the names of an mmproj file."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from pyengine.architectures.layers import rope
from pyengine.architectures.layers.attention import project
from pyengine.architectures.layers.heads import head_size, query_heads
from pyengine.architectures.layers.norms import layer_norm
from pyengine.architectures.scope import Scope, TensorLedger
from pyengine.checkpoints import Tensor
from pyengine.checkpoints.tensor import Bytes
from pyengine.native import ops
from pyengine.native.graph import Floats, Kernel, Operation, Value
from pyengine.vision.family import Family

CHANNELS = 3
DEEPSTACK = "is_deepstack_layers"
MOST_PATCH = 64
MOST_MERGE = 16
_ROPE_BASE = 10000.0
_INT16_BLOCK = 32  # other rows would have to be copied, to be padded


class Graph(NamedTuple):
    """Two passes: the tower takes a row for each patch, and the projector one for each token."""

    pixels: Value
    positions: Value
    features: list[Value]  # the tower's last, then those of earlier blocks that are also projected
    merged: list[Value]  # the same, with the patches of a square side by side
    rows: list[Value]  # their projections, which side by side are what the language model takes
    position_table: Floats  # [side, side, width]


def graph(model: Scope, family: Family) -> Graph:
    tower = replace(model, prefix="v.")
    patch = model.settings.count("patch_size", most=MOST_PATCH)
    side = model.settings.count("image_size", least=patch, most=256 * patch) // patch
    table = tower.floats("position_embd.weight", side * side, model.width)
    pixels = _given(CHANNELS * patch * patch)
    positions = _given(model.width)

    x = _embed_patches(pixels, tower, patch) + positions
    tapped = {}
    for scope, is_tapped in zip(tower.blocks(), model.flags(DEEPSTACK, 1), strict=True):
        x = x + _attention(layer_norm(x, scope, "ln1"), scope, rotary=family.rope)
        x = x + _feed_forward(layer_norm(x, scope, "ln2"), scope)
        if is_tapped:
            tapped[scope.index] = x
    features = [layer_norm(x, tower, "post_ln"), *tapped.values()]

    merge = model.settings.count(family.merge_key, most=MOST_MERGE)
    last, *earlier = merged = [_given(merge * merge * model.width) for _ in features]
    rows = [family.project(last, model)]
    for index, square in zip(tapped, earlier, strict=True):
        scope = replace(model, prefix=f"v.deepstack.{index}.")
        rows.append(two_layers(layer_norm(square, scope, "norm"), scope, "fc1", "fc2"))
    return Graph(pixels, positions, features, merged, rows, table.reshape(side, side, -1))


class _AsInt16:
    dtype = "F16_AS_INT16"

    def __init__(self, tensor: Tensor) -> None:
        self.name = tensor.name
        self.shape = tensor.shape
        self._tensor = tensor

    @property
    def data(self) -> Bytes:
        return self._tensor.data


class TowerLedger(TensorLedger):
    """Hands out the blocks' F16 matrices to be multiplied as BF16 ones are.

    A tower is bound by arithmetic, which some CPUs do twice as fast in int16 as in floats.
    """

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = super().take(name, shape)
        is_matrix = name.startswith("v.blk.") and len(shape) == 2
        if is_matrix and tensor.dtype == "F16" and shape[1] % _INT16_BLOCK == 0:
            return cast(Tensor, _AsInt16(tensor))  # all that a matrix is used for is `ops.linear`
        return tensor


def two_layers(x: Value, scope: Scope, first: str, second: str) -> Value:
    hidden = ops.activate(scope.linear(x, first, x.width), "gelu")
    return scope.linear(hidden, second, scope.settings.count("projection_dim"))


def _embed_patches(pixels: Value, tower: Scope, patch: int) -> Value:
    """A model that also takes video has a kernel for each of two frames. A picture is both."""

    def frame(name: str) -> Value:
        kernel = tower.tensor(name, tower.width, CHANNELS, patch, patch)
        return ops.linear(pixels, kernel.reshaped(tower.width, pixels.width))

    x = frame("patch_embd.weight")
    if tower.has("patch_embd.weight.1"):
        x = x + frame("patch_embd.weight.1")
    return tower.biased(x, "patch_embd")


def _attention(x: Value, scope: Scope, *, rotary: bool) -> Value:
    size = head_size(scope)
    queries, keys, values = project(x, scope, query_heads(scope))
    if rotary:
        queries = ops.rope(queries, scope.shared(_angles), size, pairs="halves")
        keys = ops.rope(keys, scope.shared(_angles), size, pairs="halves")
    cache = ops.write_kv(keys, values, size, bidirectional=True)
    return scope.linear(ops.attend(queries, cache, size**-0.5), "attn_out", x.width)


def _feed_forward(x: Value, scope: Scope) -> Value:
    up = scope.linear(x, "ffn_up", scope.count("feed_forward_length"))
    return scope.linear(ops.activate(up, "gelu_tanh"), "ffn_down", x.width)


def _angles(tower: Scope) -> Value:
    """Half of a head's pairs turn by the patch's row, and the others by its column."""
    frequencies = rope.frequencies(_ROPE_BASE, head_size(tower) // 2).astype(np.float32)
    axes = [0] * len(frequencies) + [1] * len(frequencies)
    return ops.rotation(np.tile(frequencies, 2), axes=axes)


def _given(width: int) -> Value:
    return Operation(Kernel.INPUT, (), width).result
