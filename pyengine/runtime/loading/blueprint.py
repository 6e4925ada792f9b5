"""A model as its header describes it: checked and planned, with no weight read yet."""

from __future__ import annotations

import mmap
import sys
from collections import Counter
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Protocol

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
from pyengine.native import Kernel, Plan
from pyengine.native.paging import PagingIn
from pyengine.native.threads import default_threads
from pyengine.runtime.info import MemoryEstimate, ModelInfo, StageInfo
from pyengine.runtime.loading.memory import estimate
from pyengine.runtime.loading.settings import LoadSettings
from pyengine.runtime.runner import Runner, StepRunner
from pyengine.version import __version__
from pyengine.vision.finding import Tower

_SAMPLE_BYTES = 1024
_SAMPLES_PER_FILE = 64
_NO_OPENMP = (
    "This build has no OpenMP, so it runs on one thread. Install a wheel, or build with a "
    "compiler that has OpenMP (on macOS, `brew install libomp` first)."
)


class Split(Protocol):
    """How a model is shared out over several processes."""

    def memory(self, context_length: int) -> MemoryEstimate: ...
    def stages(self, context_length: int) -> list[StageInfo]: ...
    def build(self) -> StepRunner: ...


class Blueprint:
    """The files that it opens are closed with `files`; a caller's checkpoint is left open."""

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
        self.split: Split | None = None
        self.quantize = quantize
        self._stored = describe(
            self.checkpoint, overrides=settings.get("overrides"), lora=settings.get("lora")
        )
        self.tower = files.enter_context(
            Tower(source, self._stored, settings.get("projector"), settings.get("lora"))
        )
        self.context_length = settings.get("context_length") or self._stored.context_length
        self._adopt(self._stored if quantize is None else _as_if_quantized(self._stored, quantize))

    def memory(self, context_length: int) -> MemoryEstimate:
        if self.split:
            return self.split.memory(context_length)
        return estimate(self.network, self.plan, context_length, self.network.tensors.values())

    def info(self, context_length: int, memory: MemoryEstimate) -> ModelInfo:
        network = self.network
        notes = [] if native.HAS_OPENMP else [_NO_OPENMP]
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
            vision=self.tower.exists,
            kind=network.usage.kind,
            stages=self.split.stages(context_length) if self.split else [],
        )

    def facts(self) -> dict[str, object]:
        """What makes this model the same as another, on any machine, by the names of settings."""
        types = Counter(tensor.dtype for tensor in self.network.tensors.values())
        return {
            "version of pyengine": __version__,
            "model": self._weights_digest(),
            "lora or overrides": self.network.variant,
            "quantize": f"{self.quantize} {dict(types)}",
            "kv_type": self.kv_type,
            "context_length": self.context_length,
        }

    def identity(self) -> str:
        """All that decides the bits of a sequence's state on this machine, beside its tokens."""
        build = Path(str(sys.modules[native.Executor.__module__].__file__)).stat()
        dates = [file.modified for file in self._source.files]
        return repr((self.facts(), dates, build.st_size, build.st_mtime_ns, native.TARGET))

    def paging_in(self) -> AbstractContextManager[None]:
        """While the caller does other work, fault in the weights that every token reads."""
        if self.threads == 1 or self.split:  # other ranks' layers must not become resident
            return nullcontext()
        matrices = (
            operation.weights[0]
            for phase in self.plan.phases
            for operation in phase.operations
            if operation.kernel is Kernel.MATMUL and len(operation.weights) == 1
        )
        return PagingIn(each.data for each in matrices if isinstance(each, Tensor) and each.mapped)

    def build(self) -> StepRunner:
        if self.split:
            return self.split.build()
        if self.quantize is not None:
            from pyengine.conversion import quantized

            stored = self._with_kept_matrices(self.quantize)
            self._adopt(quantized(stored, self.quantize, self.threads))
        return self.runner(self.plan)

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

    def runner(self, plan: Plan) -> Runner:
        values = {"logits": self.forward.output, "hidden": self.forward.hidden}
        runner = Runner(plan, values, self.threads, self.verify)
        runner.verify()  # some weights have been copied by now
        return runner

    def _weights_digest(self) -> str:
        """From samples, since to read it all would take minutes on a small board."""
        import hashlib

        source = self._source
        digest = hashlib.sha256(repr(list(source.tensors.values())).encode())
        for name in sorted(source.replaced):
            digest.update(source.tensors[name].data.data)
        # A fine-tune may leave most tensors as they were, so each is sampled.
        for tensor in self._stored.tensors.values():
            if tensor.mapped:
                digest.update(tensor.data[:_SAMPLE_BYTES].data)
        for file in source.files:
            view = file.view()
            for start in range(0, file.size, max(_SAMPLE_BYTES, file.size // _SAMPLES_PER_FILE)):
                digest.update(view[start : start + _SAMPLE_BYTES])
            if isinstance(view.obj, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
                view.obj.madvise(mmap.MADV_DONTNEED)  # other ranks' layers must not stay resident
        return digest.hexdigest()[:32]

    def _adopt(self, network: Network) -> None:
        self.network = network
        self.forward = network.forward(self.context_length)
        # Ranks must plan alike, though only the first needs to have the projector.
        rows = self.tower.step_rows if self._settings.get("comm") is None else 0
        rows = max(rows, network.step_rows(self.context_length))
        self.plan = Plan([self.forward.output], kv_type=self.kv_type, rows=rows)


def _as_if_quantized(network: Network, quantize: str) -> Network:
    """With the types and sizes that `quantize` will give, so a refusal comes before the work."""
    from pyengine.conversion.encoding import Recoding
    from pyengine.conversion.recipes import matrix_types, recipe_named

    types = matrix_types(network, recipe_named(quantize))
    planned = {name: Recoding(network.tensors[name], dtype).result for name, dtype in types.items()}
    return network.with_tensors(planned)
