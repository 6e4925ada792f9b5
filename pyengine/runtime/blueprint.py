"""A model as its header describes it: checked and planned, with no weight read yet."""

from __future__ import annotations

import sys
import zlib
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from pyengine import native
from pyengine.architectures import LoraSource, Network, describe
from pyengine.checkpoints import Checkpoint, Source, Tensor, as_language_model, open_checkpoint
from pyengine.native import Plan
from pyengine.native.paging import PagingIn
from pyengine.native.threads import default_threads
from pyengine.runtime.info import MemoryEstimate, ModelInfo
from pyengine.runtime.memory import estimate
from pyengine.runtime.runner import Runner
from pyengine.runtime.scheduler import Scheduler
from pyengine.version import __version__

KvType: TypeAlias = Literal["F16", "Q8_0"]

MOST_THREADS = 256
_SAMPLE_BYTES = 1024
_NO_OPENMP = (
    "This build has no OpenMP, so it runs on one thread. Install a wheel, or build with a "
    "compiler that has OpenMP (on macOS, `brew install libomp` first)."
)


class Blueprint:
    """The files that it opens are closed with `files`; a caller's checkpoint is left open."""

    scheduler_type = Scheduler

    def __init__(
        self,
        files: ExitStack,
        source: Source | Checkpoint,
        *,
        file: str | None = None,
        revision: str | None = None,
        context_length: int | None = None,
        threads: int | None = None,
        quantize: str | None = None,
        kv_type: KvType = "F16",
        lora: LoraSource | None = None,
        overrides: Mapping[str, object] | None = None,
    ) -> None:
        check_count("context_length", context_length, 2**31 - 1)
        check_count("threads", threads, MOST_THREADS)
        if kv_type not in get_args(KvType):
            raise ValueError(f"kv_type must be 'F16' or 'Q8_0', not {kv_type!r}")
        if not isinstance(source, Checkpoint):
            source = files.enter_context(open_checkpoint(source, file=file, revision=revision))
        elif file is not None or revision is not None:
            raise ValueError("file and revision choose what to open, and this checkpoint is open")
        self._source = source  # under its own names, by which it knows its replaced tensors
        self.checkpoint = as_language_model(source)
        self.threads = (threads or default_threads()) if native.HAS_OPENMP else 1
        self.kv_type = kv_type
        self._quantize = quantize
        self._stored = describe(self.checkpoint, overrides=overrides, lora=lora)
        self.context_length = context_length or self._stored.context_length
        self._adopt(self._stored if quantize is None else _as_if_quantized(self._stored, quantize))

    def memory(self, context_length: int) -> MemoryEstimate:
        return estimate(self.network, self.plan, context_length, self.network.tensors.values())

    def info(self, context_length: int, memory: MemoryEstimate) -> ModelInfo:
        network, notes = self.network, [] if native.HAS_OPENMP else [_NO_OPENMP]
        if context_length < self.context_length:
            notes.append(f"memory_limit cut the context from {self.context_length} tokens.")
        return ModelInfo(
            name=self.checkpoint.name,
            architecture=network.architecture,
            container=self.checkpoint.container,
            parameters=sum(tensor.size for tensor in network.tensors.values()),
            layers=network.layers,
            width=network.width,
            vocabulary_size=network.vocabulary_size,
            context_length=context_length,
            max_context_length=network.longest_context,
            tensor_types=dict(Counter(t.dtype for t in network.tensors.values()).most_common()),
            kv_type=self.kv_type,
            memory=memory,
            target=native.TARGET,
            threads=self.threads,
            assumed=sorted(network.assumed),
            notes=notes,
        )

    def identity(self) -> str:
        """All that decides the bits of a sequence's state, beside its tokens."""
        build = Path(str(sys.modules[native.Executor.__module__].__file__)).stat()
        engine = __version__, build.st_size, build.st_mtime_ns, native.TARGET
        types = [tensor.dtype for tensor in self.network.tensors.values()]
        # System images give all files one date, and a tuning may leave most tensors as they were.
        mapped = [tensor for tensor in self._stored.tensors.values() if tensor.mapped]
        samples = zlib.crc32(b"".join(tensor.data[:_SAMPLE_BYTES].data for tensor in mapped))
        weights = self._source.fingerprint(), samples, self.network.variant, types
        return repr((engine, weights, self.kv_type, self.context_length))

    def paging_in(self) -> AbstractContextManager[None]:
        """While the caller does other work, fault in the weights that every token reads."""
        if self.threads == 1:
            return nullcontext()
        matrices = (
            operation.weights[0]
            for phase in self.plan.phases
            for operation in phase.operations
            if operation.kernel == "matmul" and len(operation.weights) == 1
        )
        return PagingIn(each.data for each in matrices if isinstance(each, Tensor) and each.mapped)

    def build(self) -> Runner:
        if self._quantize is not None:
            from pyengine.conversion import quantized

            self._adopt(quantized(self._stored, self._quantize, self.threads))
        hidden, kv_type = self._forward.hidden, self.kv_type
        return Runner(
            self.plan, lambda: Plan([hidden], kv_type=kv_type), self.threads, self.checkpoint.verify
        )

    def _adopt(self, network: Network) -> None:
        forward = network.forward(self.context_length)
        self.network, self._forward = network, forward
        self.plan = Plan([forward.logits], kv_type=self.kv_type)


def _as_if_quantized(network: Network, quantize: str) -> Network:
    """With the types and sizes that `quantize` will give, so a refusal comes before the work."""
    from pyengine.conversion.encoding import Recoding
    from pyengine.conversion.recipes import matrix_types, recipe_named

    types = matrix_types(network, recipe_named(quantize))
    planned = {name: Recoding(network.tensors[name], dtype).result for name, dtype in types.items()}
    return network.with_tensors(planned)


def check_count(name: str, value: int | None, most: int) -> None:
    if value is None:
        return
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not 1 <= value <= most:
        raise ValueError(f"{name} must be from 1 to {most}, not {value}")
