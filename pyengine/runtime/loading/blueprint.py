"""A model as its header describes it: checked and planned, with no weight read yet."""

from __future__ import annotations

import sys
import zlib
from collections import Counter
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path

from pyengine import native
from pyengine.architectures import Network, describe
from pyengine.checkpoints import (
    Check,
    Checkpoint,
    Source,
    Tensor,
    as_language_model,
)
from pyengine.library.fetching import kept_matrices, open_model
from pyengine.native import Plan
from pyengine.native.paging import PagingIn
from pyengine.native.threads import default_threads
from pyengine.runtime.info import MemoryEstimate, ModelInfo
from pyengine.runtime.loading.memory import estimate
from pyengine.runtime.loading.settings import LoadSettings
from pyengine.runtime.runner import Runner
from pyengine.runtime.scheduler import Scheduler
from pyengine.version import __version__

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
        settings: LoadSettings,
        check: Check | None = None,
    ) -> None:
        """`check` sees the headers of a hub model before its weights are downloaded."""
        file = settings.get("file")
        revision = settings.get("revision")
        quantize = settings.get("quantize")
        self._files = files
        self._named = source
        self._settings = settings
        if not isinstance(source, Checkpoint):
            opened = open_model(
                source,
                file=file,
                revision=revision,
                overrides=settings.get("overrides"),
                threads=settings.get("threads"),
                check=check,
            )
            source = files.enter_context(opened)
        elif file is not None or revision is not None:
            raise ValueError("file and revision choose what to open, and this checkpoint is open")
        self._source = source  # under its own names, by which it knows its replaced tensors
        self.checkpoint = as_language_model(source)
        self._mapped = [self.checkpoint]
        self.threads = (settings.get("threads") or default_threads()) if native.HAS_OPENMP else 1
        self.kv_type = settings.get("kv_type") or "F16"
        self._quantize = quantize
        self._stored = describe(
            self.checkpoint, overrides=settings.get("overrides"), lora=settings.get("lora")
        )
        self.context_length = settings.get("context_length") or self._stored.context_length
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

            stored = self._with_kept_matrices(self._quantize)
            self._adopt(quantized(stored, self._quantize, self.threads))
        hidden, kv_type = self._forward.hidden, self.kv_type
        return Runner(self.plan, lambda: Plan([hidden], kv_type=kv_type), self.threads, self.verify)

    def verify(self) -> None:
        """Raise if a file that the weights are mapped from has changed."""
        for checkpoint in self._mapped:
            checkpoint.verify()

    def _with_kept_matrices(self, quantize: str) -> Network:
        """A hub model's matrices are converted once and mapped from a copy, not at each load."""
        settings = self._settings
        if settings.get("overrides") or settings.get("lora") is not None:  # may change a matrix
            return self._stored
        copy, kept = kept_matrices(
            self._named,
            self._stored,
            quantize,
            file=settings.get("file"),
            revision=settings.get("revision"),
            threads=self.threads,
        )
        if copy:
            self._mapped.append(self._files.enter_context(copy))
        return self._stored.with_tensors(kept)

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
