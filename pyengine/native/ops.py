"""The operations that architectures are written in. Each checks its shapes; none computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args
from weakref import WeakValueDictionary

import numpy as np

from pyengine.native.graph import Floats, Kernel, Operation, Value, Weights, operand, require
from pyengine.native.kernels import MAX_HEAD_SIZE, MAX_ROPE_AXES
from pyengine.native.weights import is_quantized, stored_columns, weight_format

Activation = Literal[
    "silu", "gelu", "gelu_tanh", "relu_squared", "sigmoid", "tanh", "softplus", "exp"
]
TableKey = Literal["token", "position", "type"]
# The matrices that read one value share its quantization.
_quantized: WeakValueDictionary[tuple[Value, str], Operation] = WeakValueDictionary()


def embed(table: Weights, *, by: TableKey = "token") -> Value:
    """The row of `table` that each token's id, its first rope position or its type names."""
    _, columns = _matrix_shape(table)
    sizes = (get_args(TableKey).index(by),)
    return Operation(Kernel.EMBED, (), columns, sizes, weights=(table,)).result


def substitute(x: Value) -> Value:
    """x, except for the tokens whose segment gives a row in its place, as a picture's do."""
    return Operation(Kernel.SUBSTITUTE, (x,), x.width).result


def linear(
    x: Value, weights: Weights, bias: Floats | None = None, *, precise: bool = False
) -> Value:
    """x times the transpose of `weights`, plus `bias`.

    Quantized weights meet x as int8. `precise` adds a second int8 term for what the first lost,
    for inputs whose outliers drown the rest; the weights are still read once. A segment may keep
    that to its first tokens.
    """
    rows, columns = _matrix_shape(weights)
    require(columns == x.width, f"{weights.name} has {columns} columns, not {x.width}")
    if not (precise and is_quantized(weights)):
        inputs = (_prepare(x, weights),)
        product = Operation(Kernel.MATMUL, inputs, rows, (1, 0), weights=(weights,)).result
        return product if bias is None else product + bias
    term = _input_width(columns, weights)
    fresh = Operation(Kernel.QUANTIZE_TWICE, (x,), 2 * term)
    terms = _quantized.setdefault((x, fresh.kernel), fresh).result
    both = Operation(Kernel.MATMUL, (terms,), 2 * rows, (2, term), weights=(weights,)).result
    addends = () if bias is None else (operand(bias, rows),)
    return Operation(Kernel.ADD_TERMS, (both, *addends), rows).result


def rms_norm(x: Value, gain: Floats, eps: float) -> Value:
    """gain * x / sqrt(mean(x^2) + eps), over each run of len(gain) values: a row, or a head."""
    _count(x, gain.size, "a norm")
    inputs = (x, operand(gain, gain.size))
    return Operation(Kernel.RMS_NORM, inputs, x.width, sizes=(gain.size,), factors=(eps,)).result


def layer_norm(x: Value, gain: Floats, eps: float) -> Value:
    """gain * (x - mean) / sqrt(variance + eps). Add the bias to the result."""
    return rms_norm(Operation(Kernel.CENTER, (x,), x.width).result, gain, eps)


def activate(x: Value, function: Activation) -> Value:
    return Operation(Kernel(function), (x,), x.width).result


def soft_cap(x: Value, cap: float) -> Value:
    return activate(x * (1 / cap), "tanh") * cap


def take(x: Value, start: int, stop: int, *, every: int) -> Value:
    """Columns start:stop of each run of `every` values, side by side."""
    runs = _count(x, every, "a run")
    require(0 <= start < stop <= every, f"no columns {start}:{stop} in {every}")
    return Operation(
        Kernel.TAKE, (x,), runs * (stop - start), sizes=(start, stop - start, every)
    ).result


def pad(x: Value, width: int) -> Value:
    """x, and then zeros."""
    require(x.width <= width, f"{x.width} values do not fit in {width}")
    return Operation(Kernel.PAD, (x,), width, sizes=(x.width, width)).result


def rotation(
    frequencies: Floats, magnitude: float = 1.0, *, axes: Sequence[int] | None = None
) -> Value:
    """Cosines, then sines, of position * frequencies, times `magnitude`. Layers share it.

    For multi-section rope, `axes` says which of a token's rope positions each frequency takes.
    """
    require(frequencies.size > 0, "rope has no frequencies")
    if axes is None:
        axes = [0] * frequencies.size
    require(set(axes) <= set(range(MAX_ROPE_AXES)), f"rope has at most {MAX_ROPE_AXES} axes")
    inputs = (
        operand(frequencies, frequencies.size),
        operand(np.array(axes, np.float32), frequencies.size),
    )
    return Operation(Kernel.ROTATION, inputs, 2 * frequencies.size, factors=(magnitude,)).result


def rope(x: Value, angles: Value, head_size: int, *, pairs: Literal["adjacent", "halves"]) -> Value:
    """Turn the leading values of each head by a `rotation`; the others pass unchanged."""
    _count(x, head_size, "a head")
    require(angles.width <= head_size, f"rope turns {angles.width} of {head_size} values")
    sizes = (head_size, angles.width // 2)
    return Operation(Kernel(f"rope_{pairs}"), (x, angles), x.width, sizes=sizes).result


class KeyValues(NamedTuple):
    """One layer's cache. Several layers may attend to it."""

    operation: Operation


def write_kv(
    keys: Value,
    values: Value,
    head_size: int,
    *,
    window: int | None = None,
    bidirectional: bool = False,
) -> KeyValues:
    """Append to a cache, of which a query sees only keys less than `window` positions away.

    A `bidirectional` cache is an encoder's. Each segment is then a whole sequence whose tokens
    all see each other, so nothing outlasts the step and one layer's memory serves all layers.
    """
    heads = _count(keys, head_size, "a head")
    require(head_size <= MAX_HEAD_SIZE, f"heads of {head_size} are above {MAX_HEAD_SIZE}")
    require(window is None or 0 < window < 2**31, f"a window of {window} positions")
    inputs = (keys, operand(values, keys.width))
    sizes = (heads, head_size, window or 0, bidirectional)
    return KeyValues(Operation(Kernel.WRITE_KV, inputs, 0, sizes))


def attend(queries: Value, cache: KeyValues, scale: float, *, cap: float | None = None) -> Value:
    """Attention, which is causal unless its cache or a segment's key ranges say otherwise.

    Neighbouring query heads share a key head; `cap` soft-caps the scores.
    """
    heads, head_size, *_ = cache.operation.sizes
    _count(queries, heads * head_size, "the key heads")
    inputs = (queries, cache.operation.result)
    factors = (scale, cap or 0.0)
    return Operation(Kernel.ATTEND, inputs, queries.width, cache.operation.sizes, factors).result


def convolve(x: Value, taps: Floats) -> Value:
    """A causal convolution of each channel by `taps`, [channels, length], newest tap last."""
    require(taps.ndim == 2 and taps.shape[1] > 1, f"a convolution of shape {taps.shape}")
    length = taps.shape[1]
    inputs = (x, operand(taps.T, x.width * length))
    state = x.width * (length - 1)
    parts = -(-x.width // 512)
    return Operation(
        Kernel.CONVOLVE, inputs, x.width, sizes=(length,), state=state, parts=parts
    ).result


def delta_rule(
    queries: Value,
    keys: Value,
    values: Value,
    decay: Value,
    rate: Value,
    key_size: int,
    *,
    sharing: Literal["neighbours", "cyclic"],
) -> Value:
    """The gated delta rule, with one `decay` and one `rate` for each value head.

    S *= decay; S += key (x) rate * (value - S'key); the result is S'query. Value head j uses key
    head j // ratio when `sharing` is "neighbours", and j % key heads when it is "cyclic".
    """
    heads = decay.width
    key_heads = _count(keys, key_size, "a key head")
    value_size = _count(values, heads, "the value heads")
    ratio = _count(decay, key_heads, "the key heads")
    inputs = (operand(queries, keys.width), keys, values, decay, operand(rate, heads))
    sizes = (key_size, value_size, key_heads, ratio if sharing == "neighbours" else 1)
    state = key_size * values.width
    return Operation(
        Kernel.DELTA_RULE, inputs, values.width, sizes, state=state, parts=heads
    ).result


class Routing(NamedTuple):
    """For each token, `chosen` expert numbers and then their weights."""

    choices: Value
    chosen: int
    experts: int


def route(
    scores: Value, chosen: int, *, renormalize: bool, scales: Floats | None = None
) -> Routing:
    """Softmax over all experts, then the `chosen` largest; ties go to the lower number.

    Last, each chosen expert's weight is multiplied by its entry of `scales`.
    """
    require(0 < chosen <= scores.width, f"{chosen} of {scores.width} experts are chosen")
    inputs = (scores,) if scales is None else (scores, operand(scales, scores.width))
    choices = Operation(Kernel.ROUTE, inputs, 2 * chosen, sizes=(scores.width, renormalize)).result
    return Routing(choices, chosen, scores.width)


def expert_linear(x: Value, experts: Sequence[Weights], routing: Routing) -> Value:
    """The chosen experts' products, side by side. x is one input for all, or one for each."""
    require(len(experts) == routing.experts, f"{len(experts)} of {routing.experts} experts exist")
    first = experts[0]
    rows, columns = _matrix_shape(first)
    for expert in experts:
        alike = (expert.shape, expert.dtype) == (first.shape, first.dtype)
        require(alike, f"{expert.name} differs from {first.name} in shape or type")
    fits = x.width in (columns, columns * routing.chosen)
    require(fits, f"{first.name} has {columns} columns, not {x.width}")
    prepared = _prepare(x, first)
    slots = routing.chosen
    sizes = (slots, 0 if x.width == columns else prepared.width // slots)
    inputs = (prepared, routing.choices)
    return Operation(Kernel.MATMUL, inputs, slots * rows, sizes, weights=tuple(experts)).result


def mix(x: Value, routing: Routing) -> Value:
    """The weighted sum of the chosen experts' results."""
    width = _count(x, routing.chosen, "the chosen experts")
    return Operation(Kernel.MIX, (x, routing.choices), width, sizes=(routing.chosen,)).result


def _prepare(x: Value, weights: Weights) -> Value:
    """One or more inputs of `weights`, in the form that its kernel reads."""
    columns = weights.shape[1]
    stored = stored_columns(weights)
    if columns != stored:
        x = Operation(Kernel.PAD, (x,), x.width // columns * stored, sizes=(columns, stored)).result
    if quantizer := weight_format(weights).input_quantizer:
        fresh = Operation(Kernel(quantizer), (x,), _input_width(x.width, weights))
        x = _quantized.setdefault((x, quantizer), fresh).result
    return x


def _input_width(columns: int, weights: Weights) -> int:
    kind = weight_format(weights)
    return columns // kind.block_values * kind.input_floats


def _matrix_shape(weights: Weights) -> tuple[int, int]:
    shape = weights.shape
    sound = len(shape) == 2 and 0 < min(shape) <= max(shape) < 2**31 - 1
    require(sound, f"{weights.name} has shape {shape} and is no matrix")
    stored_columns(weights)
    return shape[0], shape[1]


def _count(x: Value, size: int, what: str) -> int:
    require(size > 0 and x.width % size == 0, f"{x.width} values do not divide by {size} ({what})")
    return x.width // size
