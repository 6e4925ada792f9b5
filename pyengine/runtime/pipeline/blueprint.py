"""Opening a model on every rank, checking that it is the same one, and sharing it out."""

from __future__ import annotations

import hashlib
import math
import mmap
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import astuple, replace
from functools import partial
from typing import Any

from mpi4py import MPI

from pyengine.checkpoints import Checkpoint, Source, Tensor
from pyengine.errors import Error
from pyengine.native import Plan, StateLayout
from pyengine.runtime.info import MemoryEstimate, ModelInfo, StageInfo
from pyengine.runtime.loading.blueprint import Blueprint
from pyengine.runtime.loading.memory import estimate
from pyengine.runtime.loading.settings import LoadSettings
from pyengine.runtime.pipeline.cuts import cut
from pyengine.runtime.pipeline.ring import Ring
from pyengine.runtime.pipeline.scheduler import PipelineScheduler
from pyengine.runtime.pipeline.stages import LastStage, serve_stage
from pyengine.runtime.state import state_bytes
from pyengine.version import __version__

RANK_TIMEOUT = 30  # seconds
_SAMPLES, _SAMPLE_BYTES = 64, 4096  # of each file; to read it all would take minutes on a board


def open_on_ranks(
    comm: MPI.Intracomm, files: ExitStack, source: Source | Checkpoint, settings: LoadSettings
) -> Blueprint:
    """Returns on rank 0. The others serve their stages until `files` is closed there, and exit."""
    if settings.get("cache_dir") is not None:
        raise ValueError("cache_dir cannot be used with a model that is split over ranks")
    if (timeout := settings.get("rank_timeout")) is None:
        timeout = RANK_TIMEOUT
    if not 0 < timeout < math.inf:
        raise ValueError(f"rank_timeout must be a positive number of seconds, not {timeout}")
    ring = files.enter_context(closing(Ring(comm, timeout)))
    blueprint = SplitBlueprint(ring, files, source, settings)
    if ring.rank:
        blueprint.serve()
        raise SystemExit(0)
    return blueprint


class SplitBlueprint(Blueprint):
    """Every rank makes one at the same time, and if one of them cannot, all raise."""

    scheduler_type = PipelineScheduler

    def __init__(
        self, ring: Ring, files: ExitStack, source: Source | Checkpoint, settings: LoadSettings
    ) -> None:
        self._ring = ring
        host = MPI.Get_processor_name()
        try:
            super().__init__(files, source, settings)
            self._share_out(_checked(settings.get("split"), ring.size))
            report: dict[str, Any] = {"facts": self._facts()}
        except Exception as error:
            report = {"problem": str(error)}
        reports = ring.gather(report | {"host": host})
        _require_agreement(reports)
        self._hosts = [each["host"] for each in reports]
        if settings.get("threads") is None:
            self.threads = max(1, self.threads // self._hosts.count(host))

    def serve(self) -> None:
        plan = self._plans[self._ring.rank]
        serve_stage(self._ring, plan, self.threads, self.checkpoint.verify)

    def memory(self, context_length: int) -> MemoryEstimate:
        """Enough for any one rank, which is what memory_limit is held against."""
        stages = [self._stage_memory(plan, context_length) for plan in self._plans]
        fullest = max(stages, key=lambda memory: memory.total - memory.state)
        state = state_bytes(self._layout, context_length, self.plan.rows)
        return replace(fullest, state=state, total=fullest.total - fullest.state + state)

    def info(self, context_length: int, memory: MemoryEstimate) -> ModelInfo:
        stages = [
            StageInfo(host, list(span.layers), self._stage_memory(plan, context_length))
            for host, span, plan in zip(self._hosts, self._spans, self._plans, strict=True)
        ]
        return replace(super().info(context_length, memory), stages=stages)

    def paging_in(self) -> AbstractContextManager[None]:
        return nullcontext()  # other ranks' layers must not become resident

    def build(self) -> LastStage:
        """With `quantize`, the network's matrices are lazy, so a rank encodes only its own."""
        plan, verify = self._plans[0], self.checkpoint.verify
        hidden_plan = partial(
            Plan, [self._forward.hidden], inputs=plan.inputs, kv_type=self.kv_type
        )
        return LastStage(self._ring, self._layout, plan, hidden_plan, self.threads, verify)

    def _share_out(self, shares: list[float]) -> None:
        *others, last = cut(self._forward, [*shares[1:], shares[0]])
        self._spans = [last, *others]  # by rank
        self._plans = [
            Plan(span.outputs, inputs=span.inputs, kv_type=self.kv_type) for span in self._spans
        ]
        layouts = [astuple(plan.layout) for plan in self._plans]
        self._layout = StateLayout(*map(max, *layouts))

    def _stage_memory(self, plan: Plan, context_length: int) -> MemoryEstimate:
        tensors = [each for each in plan.weights if isinstance(each, Tensor)]
        return estimate(self.network, plan, context_length, tensors)

    def _facts(self) -> dict[str, object]:
        """What must be the same on all ranks, by the name that an error gives it."""
        types = " ".join(tensor.dtype for tensor in self.network.tensors.values())
        return {
            "version of pyengine": __version__,
            "model": _sampled_digest(self._source),
            "lora or overrides": self.network.variant,
            "quantize": hashlib.sha256(types.encode()).hexdigest()[:12],
            "kv_type": self.kv_type,
            "context_length": self.context_length,
            "split": [len(span.layers) for span in self._spans],
        }


def _checked(split: Sequence[float] | None, ranks: int) -> list[float]:
    shares = [1.0] * ranks if split is None else list(split)
    if len(shares) != ranks or not all(0 < share < math.inf for share in shares):
        raise ValueError(f"split needs a positive number for each of {ranks} ranks, not {split}")
    return shares


def _require_agreement(reports: list[dict[str, Any]]) -> None:
    names = [f"Rank {rank} on {report['host']}" for rank, report in enumerate(reports)]
    for name, report in zip(names, reports, strict=True):
        if "problem" in report:
            raise Error(f"{name} cannot load the model: {report['problem']}")
    for name, report in zip(names, reports, strict=True):
        for what, ours in reports[0]["facts"].items():
            if (theirs := report["facts"].get(what)) != ours:
                raise Error(
                    f"{name} differs from rank 0 in its {what} ({theirs}, against {ours}). "
                    "Every rank needs the same pyengine, the same files and the same settings."
                )


def _sampled_digest(checkpoint: Checkpoint) -> str:
    """The same for copies of the files, unlike the checkpoint's fingerprint."""
    digest = hashlib.sha256(repr(list(checkpoint.tensors.values())).encode())
    for file in checkpoint.files:
        view = file.view()
        for start in range(0, file.size, max(_SAMPLE_BYTES, file.size // _SAMPLES)):
            digest.update(view[start : start + _SAMPLE_BYTES])
            if isinstance(view.obj, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
                view.obj.madvise(mmap.MADV_DONTNEED)  # other ranks' layers must not stay resident
    for name in sorted(checkpoint.replaced):
        digest.update(checkpoint.tensors[name].data.data)
    return digest.hexdigest()[:12]
