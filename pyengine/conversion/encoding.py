"""Tensors turned into other types a slab at a time, on several threads and in little memory."""

from __future__ import annotations

import logging
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import numpy as np

from pyengine.architectures import Network
from pyengine.checkpoints import Tensor
from pyengine.checkpoints.tensor import Bytes
from pyengine.conversion.recipes import matrix_types, recipe_named
from pyengine.errors import ModelFileError
from pyengine.native.quantize import SOURCE_TYPES, encode

log = logging.getLogger(__name__)

SLAB_VALUES = 2**20  # whole blocks of every type
INFINITY_BITS = {"F32": 0x7F800000, "F16": 0x7C00, "BF16": 0x7F80}


class Recoding(NamedTuple):
    source: Tensor
    dtype: str

    @property
    def result(self) -> Tensor:
        """The tensor in its new type, computed when its data is asked for."""
        return Tensor(self.source.name, self.dtype, self.source.shape, self.encoded)

    @property
    def requantizes(self) -> bool:
        return self.source.quantized and self.result.quantized and self.source.dtype != self.dtype

    def encoded(self) -> Bytes:
        source, dtype = self
        try:
            if source.dtype == dtype:
                require_finite(source)
                return source.data
            if source.dtype not in SOURCE_TYPES:
                source = Tensor.from_array(source.name, source.floats())
            return encode(source.data, source.dtype, dtype)
        except FloatingPointError as error:
            raise ModelFileError(
                f"Tensor {source.name} cannot be stored as {dtype}: {error}. "
                "Check the source of the weights."
            ) from None

    def slabs(self) -> Iterator[Recoding]:
        source = self.source
        data = source.data  # held, so that a computed tensor is computed once for all its slabs
        flat = Tensor(source.name, source.dtype, (source.size,), lambda: data)
        for start in range(0, flat.size, SLAB_VALUES):
            yield Recoding(flat[start : start + SLAB_VALUES], self.dtype)


def require_finite(tensor: Tensor) -> None:
    """Compares the floats' bits as integers, which needs no conversion.

    Infinity and NaN have the largest bits: the positive ones if signed, the negative if unsigned.
    """
    if not (infinity := INFINITY_BITS.get(tensor.dtype)):
        return
    bits = tensor.items()
    sign = 1 << 8 * bits.itemsize - 1
    if bits.view(f"i{bits.itemsize}").max() >= infinity or bits.max() >= sign | infinity:
        raise FloatingPointError("a weight is NaN or infinite")


def commonest_type(recodings: Sequence[Recoding]) -> str:
    """The type that most of the weights end in."""
    counts: Counter[str] = Counter()
    for source, dtype in recodings:
        counts[dtype] += source.size
    return counts.most_common(1)[0][0]


def encoded_slabs(recodings: Sequence[Recoding], threads: int) -> Generator[Bytes]:
    """The bytes of the results in order, encoded a few slabs ahead of the caller.

    The threads are Python's and end with the iteration. OpenMP's would outlive it, and would
    hang a forked child.
    """
    if twice := sum(recoding.requantizes for recoding in recodings):
        log.warning(
            "%d tensors are quantized already and lose precision again. "
            "Quantizing the original weights gives a better model.",
            twice,
        )
    ahead: deque[Callable[[], Bytes]] = deque()
    with ThreadPoolExecutor(threads, "pyengine-quantize") as pool:
        for recoding in recodings:
            for slab in recoding.slabs():
                # Handing over a slab that keeps its type takes longer than checking it.
                kept = slab.source.dtype == slab.dtype
                ahead.append(slab.encoded if kept else pool.submit(slab.encoded).result)
                if len(ahead) > 2 * threads:
                    yield ahead.popleft()()
        while ahead:
            yield ahead.popleft()()


def slabs_of(tensor: Tensor, slabs: Iterator[Bytes]) -> Iterator[Bytes]:
    """Take from a stream of slabs those that make up `tensor`."""
    return islice(slabs, -(-tensor.size // SLAB_VALUES))


def quantized(network: Network, quantize: str, threads: int) -> Network:
    """`network` with its matrices quantized into memory, as `convert` would store them."""
    types = matrix_types(network, recipe_named(quantize))
    recodings = [Recoding(network.tensors[name], dtype) for name, dtype in types.items()]
    recodings = [recoding for recoding in recodings if recoding.source.dtype != recoding.dtype]
    with closing(encoded_slabs(recodings, threads)) as slabs:
        tensors = [collected(recoding.result, slabs) for recoding in recodings]
    return network.with_tensors({tensor.name: tensor for tensor in tensors})


def collected(tensor: Tensor, slabs: Iterator[Bytes]) -> Tensor:
    data = np.empty(tensor.nbytes, np.uint8)
    filled = 0
    for slab in slabs_of(tensor, slabs):
        data[filled : filled + slab.size] = slab
        filled += slab.size
    return Tensor(tensor.name, tensor.dtype, tensor.shape, lambda: data)
