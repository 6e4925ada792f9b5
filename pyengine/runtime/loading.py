"""From blueprints to a scheduler that runs them within the memory allowed."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pyengine.errors import ModelFileError
from pyengine.runtime.blueprint import Blueprint
from pyengine.runtime.info import MemoryEstimate, ModelInfo
from pyengine.runtime.memory import combined, fitting_context, parse_limit
from pyengine.runtime.scheduler import Scheduler
from pyengine.text import Tokenizer, load_tokenizer
from pyengine.text.vocabulary import Kind

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from pyengine.runtime.draft_model import DraftModel

PREFIX_BUDGET = 256_000_000  # beside the latest conversation, where no memory_limit decides
RANK_TIMEOUT = 30


def opener(
    comm: Intracomm | None, split: Sequence[float] | None, timeout: float | None, *, stored: bool
) -> Callable[..., Blueprint]:
    """What opens the model, given Blueprint's arguments: in this process, or over `comm`."""
    if comm is None and split is not None:
        raise ValueError("split shares a model among ranks, so it needs comm (or --pipeline)")
    if comm is None and timeout is not None:
        raise ValueError("rank_timeout limits a rank's silence, so it needs comm (or --pipeline)")
    if comm is None or comm.size == 1:
        return Blueprint
    if stored:
        raise ValueError("cache_dir cannot be used with a model that is split over ranks")
    from pyengine.runtime.pipeline.blueprint import open_on_ranks

    return partial(open_on_ranks, comm, split, RANK_TIMEOUT if timeout is None else timeout)


def start(
    model: Blueprint,
    draft: Blueprint | None,
    *,
    may_shrink: bool,
    memory_limit: int | str | None,
    cache_dir: str | os.PathLike[str] | None,
) -> tuple[ModelInfo, Scheduler, DraftModel | None]:
    """`may_shrink`: the context is only a default, which gives way to the limit."""

    def needs(length: int) -> MemoryEstimate:
        memory = model.memory(length)
        return combined(memory, draft.memory(length)) if draft else memory

    length, state_limit, draft_limit = model.context_length, math.inf, math.inf
    if memory_limit is not None:
        limit = parse_limit(memory_limit)
        length = fitting_context(needs, limit, length, may_shrink=may_shrink)
        state_limit = limit - needs(length).total + model.memory(length).state
        draft_limit = draft.memory(length).state if draft else 0
    store = None
    if cache_dir == "":
        raise ValueError("cache_dir is empty. Name a folder, or leave it out.")
    if cache_dir is not None:
        from pyengine.runtime.store import PrefixStore

        store = PrefixStore(Path(cache_dir).expanduser(), model.identity(), model.plan.layout)
    budget = PREFIX_BUDGET if memory_limit is None else state_limit
    scheduler = model.scheduler_type(model.build(), state_limit, budget, store)
    drafts = None
    if draft:
        from pyengine.runtime.draft_model import DraftModel

        drafts = DraftModel(draft.build(), draft.context_length, draft_limit)
    return model.info(length, needs(length)), scheduler, drafts


def check_tokenizer(model: Blueprint, tokenizer: Tokenizer) -> None:
    """Added tokens may lie past the model's rows, as one of Gemma 3's does."""
    rows = model.network.vocabulary_size
    if Kind.NORMAL in tokenizer.vocabulary.kinds[rows:]:
        raise ModelFileError(
            f"The tokenizer has {tokenizer.size} tokens, but {model.checkpoint.name} has rows for "
            f"{rows}. Use the tokenizer that the model was trained with."
        )


def check_draft(model: Blueprint, tokenizer: Tokenizer, draft: Blueprint) -> None:
    """Another vocabulary could do no harm to the reply, but its guesses would all be wrong."""
    size, draft_size = model.network.vocabulary_size, draft.network.vocabulary_size
    theirs = load_tokenizer(draft.checkpoint)
    probes = range(0, min(tokenizer.size, theirs.size), 7)
    differing = sum(tokenizer.token_bytes(token) != theirs.token_bytes(token) for token in probes)
    if size != draft_size or differing > len(probes) // 20:  # tuning renames a few control tokens
        raise ValueError(
            f"draft must have the model's vocabulary, but {draft.checkpoint.name} has another "
            f"({draft_size} tokens, against {size}). Use a smaller model of the same family."
        )
