"""A small network that takes pictures, and its NumPy twin."""

import numpy as np

from pyengine.native import ops
from pyengine.runtime.insets import Inset
from pyengine.runtime.request import Request
from support.native import float_matrix

WIDTH = 32
AXES = [0, 1, 2, 0] * 4
FREQUENCIES = np.geomspace(1, 0.01, 16, dtype=np.float32)
TABLE, *LAYERS = np.random.default_rng(0).standard_normal((3, WIDTH, WIDTH), np.float32) / 4


def forward():
    """The values after each of two layers. The second stands for the logits."""
    x = ops.substitute(ops.embed(float_matrix(TABLE)))
    angles = ops.rotation(FREQUENCIES, axes=AXES)
    residuals = []
    for weights in LAYERS:
        turned = ops.rope(ops.linear(x, float_matrix(weights)), angles, WIDTH, pairs="halves")
        x = x + ops.attend(turned, ops.write_kv(turned, x, WIDTH), 1.0)
        residuals.append(x)
    return dict(zip(["early", "logits"], residuals, strict=True))


def reference(tokens, insets):
    x = TABLE[tokens].astype(np.float64)
    seen = np.tri(len(tokens), dtype=bool)
    positions = []
    for index in range(len(tokens)):
        inset = next((each for each in insets if each.start == index), None)
        following = np.max(positions, initial=-1) + 1
        if inset and inset.rope_offsets is not None:
            positions += list(following + inset.rope_offsets)
        elif len(positions) == index:
            positions.append([following] * 3)
    for inset in insets:
        inside = slice(inset.start, inset.end)
        seen[inside, inside] |= inset.bidirectional
        if inset.rows is not None:
            x[inside] = inset.rows
    turns = np.exp(1j * np.array(positions)[:, AXES] * FREQUENCIES)
    residuals = []
    for weights in LAYERS:
        real, imaginary = np.hsplit(x @ weights.T, 2)
        pairs = (real + 1j * imaginary) * turns
        turned = np.hstack([pairs.real, pairs.imag])
        attention = np.exp(turned @ turned.T) * seen
        x = x + attention / attention.sum(axis=1, keepdims=True) @ x
        residuals.append(x)
    return dict(zip(["early", "logits"], residuals, strict=True))


def picture(start, height, width, seed=0, **fields):
    rows = np.random.default_rng(seed).standard_normal((height * width, WIDTH), np.float32) / 4
    offsets = np.array([(0, y, x) for y in range(height) for x in range(width)], np.int32)
    return Inset(start, start + len(rows), rows=rows, rope_offsets=offsets, **fields)


class Reading(Request):
    """Collects the outputs of its last `wanted` tokens."""

    def __init__(self, tokens, insets, wanted, *, cache=False, side_outputs=()):
        super().__init__(tokens, len(tokens) - wanted, cache)
        self.insets = insets
        self.side_outputs = side_outputs
        self.rows = {name: [] for name in ("logits", *side_outputs)}

    def start(self, cached_tokens):
        self.cached_tokens = cached_tokens

    def receive_side_outputs(self, segment, rows):
        for name, each in rows.items():
            self.rows[name] += each.tolist()

    def receive(self, state, segment, rows):
        self.rows["logits"] += rows.tolist()
        self.next_wanted += len(rows)
        self.complete = self.next_wanted == len(self.tokens)
