"""Opening a model on every rank, checking that it is the same one, and sharing it out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any
from weakref import proxy

from mpi4py import MPI

from pyengine.checkpoints import Checkpoint, Source, Tensor
from pyengine.errors import Error
from pyengine.native import Plan
from pyengine.runtime.info import MemoryEstimate, StageInfo
from pyengine.runtime.loading.blueprint import Blueprint
from pyengine.runtime.loading.memory import estimate
from pyengine.runtime.loading.settings import LoadSettings
from pyengine.runtime.pipeline.cuts import cut
from pyengine.runtime.pipeline.ring import Ring
from pyengine.runtime.pipeline.stages import PipelineRunner, serve_stage, widest_layout
from pyengine.runtime.state import state_bytes

RANK_TIMEOUT = 30  # seconds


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
    # Every rank loads at the same time, and if one of them cannot, all raise.
    try:
        blueprint = Blueprint(files, source, settings)
        blueprint.split = split = RankSplit(ring, blueprint, settings.get("split"))
        report: dict[str, Any] = {"facts": blueprint.facts() | {"split": split.layer_counts}}
    except Exception as error:
        report = {"problem": str(error)}
    host = MPI.Get_processor_name()
    reports = ring.gather(report | {"host": host})
    _require_agreement(reports)
    split.hosts = [each["host"] for each in reports]
    if settings.get("threads") is None:
        blueprint.threads = max(1, blueprint.threads // split.hosts.count(host))
    if ring.rank:
        serve_stage(ring, split.plans[ring.rank], blueprint.threads, blueprint.verify)
        raise SystemExit(0)
    return blueprint


class RankSplit:
    """Which layers each rank has. Its lists are by rank."""

    def __init__(self, ring: Ring, model: Blueprint, split: Sequence[float] | None) -> None:
        if model.network.family.bidirectional:
            raise ValueError("An encoder is not split over ranks: run a copy on each machine.")
        self._ring = ring
        self._model = proxy(model)  # it holds us, and a cycle would keep the files mapped
        shares = _checked(split, ring.size)
        *others, last = cut(model.forward, [*shares[1:], shares[0]])
        self._spans = [last, *others]
        self.hosts: list[str] = []
        self.layer_counts = [len(span.layers) for span in self._spans]
        self.plans = [
            Plan(span.outputs, inputs=span.inputs, kv_type=model.kv_type, rows=model.plan.rows)
            for span in self._spans
        ]

    def memory(self, context_length: int) -> MemoryEstimate:
        """Enough for any one rank, which is what memory_limit is held against."""
        stages = [self._stage_memory(plan, context_length) for plan in self.plans]
        fullest = max(stages, key=lambda memory: memory.total - memory.state)
        state = state_bytes(widest_layout(self.plans), context_length, self.plans[0].rows)
        return replace(fullest, state=state, total=fullest.total - fullest.state + state)

    def stages(self, context_length: int) -> list[StageInfo]:
        return [
            StageInfo(host, list(span.layers), self._stage_memory(plan, context_length))
            for host, span, plan in zip(self.hosts, self._spans, self.plans, strict=True)
        ]

    def build(self) -> PipelineRunner:
        """With `quantize`, the network's matrices are lazy, so a rank encodes only its own."""
        return PipelineRunner(self._ring, self.plans, self._model.runner(self.plans[0]))

    def _stage_memory(self, plan: Plan, context_length: int) -> MemoryEstimate:
        tensors = [each for each in plan.weights if isinstance(each, Tensor)]
        return estimate(self._model.network, plan, context_length, tensors)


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
