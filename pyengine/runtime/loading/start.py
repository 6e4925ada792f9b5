"""From a blueprint to the parts of a running model, within the memory allowed."""

from __future__ import annotations

import math
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pyengine.errors import ModelFileError
from pyengine.runtime.calls.admission import Calls
from pyengine.runtime.calls.generations import Generations
from pyengine.runtime.calls.inputs import Inputs
from pyengine.runtime.info import MemoryEstimate, ModelInfo
from pyengine.runtime.loading.blueprint import Blueprint
from pyengine.runtime.loading.memory import combined, fitting_context, parse_limit
from pyengine.runtime.loading.settings import LoadSettings
from pyengine.runtime.scheduler import Scheduler
from pyengine.sampling import recommended_options, suppressed_tokens
from pyengine.text import ChatTemplate, Tokenizer, load_tokenizer
from pyengine.text.vocabulary import Kind

if TYPE_CHECKING:
    from pyengine.runtime.draft_model import DraftModel

PREFIX_BUDGET = 256_000_000  # beside the latest conversation, where no memory_limit decides


class Parts(NamedTuple):
    """What a loaded model is made of."""

    blueprint: Blueprint
    tokenizer: Tokenizer
    template: ChatTemplate
    inputs: Inputs
    generations: Generations
    calls: Calls


def start(files: ExitStack, model: Blueprint, settings: LoadSettings) -> Parts:
    checkpoint = model.checkpoint
    named = settings.get("tokenizer")
    vocabulary = checkpoint if named is None else named
    tokenizer = load_tokenizer(vocabulary, eos=settings.get("eos"), model=checkpoint)
    _check_tokenizer(model, tokenizer)
    template = ChatTemplate(tokenizer, settings.get("chat_template"))
    draft = None
    if (source := settings.get("draft")) is not None:
        draft = Blueprint(files, source, {"threads": model.threads, "kv_type": model.kv_type})
        _check_draft(model, tokenizer, draft)
    info, scheduler, drafts = _schedule(model, draft, settings)
    inputs = Inputs(info, tokenizer)
    recommended = recommended_options(checkpoint)
    suppressed = suppressed_tokens(checkpoint, info.vocabulary_size)
    generations = Generations(inputs, template, scheduler, drafts, recommended, suppressed)
    return Parts(model, tokenizer, template, inputs, generations, Calls(scheduler))


def _schedule(
    model: Blueprint, draft: Blueprint | None, settings: LoadSettings
) -> tuple[ModelInfo, Scheduler, DraftModel | None]:
    def needs(length: int) -> MemoryEstimate:
        memory = model.memory(length)
        return combined(memory, draft.memory(length)) if draft else memory

    length, state_limit, draft_limit = model.context_length, math.inf, math.inf
    if (memory_limit := settings.get("memory_limit")) is not None:
        limit = parse_limit(memory_limit)
        may_shrink = settings.get("context_length") is None
        length = fitting_context(needs, limit, length, may_shrink=may_shrink)
        state_limit = limit - needs(length).total + model.memory(length).state
        draft_limit = draft.memory(length).state if draft else 0
    store = None
    if (cache_dir := settings.get("cache_dir")) is not None:
        from pyengine.runtime.store import PrefixStore

        store = PrefixStore(Path(cache_dir).expanduser(), model.identity(), model.plan.layout)
    budget = PREFIX_BUDGET if memory_limit is None else state_limit
    scheduler = model.scheduler_type(model.build(), state_limit, budget, store)
    drafts = None
    if draft:
        from pyengine.runtime.draft_model import DraftModel

        drafts = DraftModel(draft.build(), draft.context_length, draft_limit)
    return model.info(length, needs(length)), scheduler, drafts


def _check_tokenizer(model: Blueprint, tokenizer: Tokenizer) -> None:
    """Added tokens may lie past the model's rows, as one of Gemma 3's does."""
    rows = model.network.vocabulary_size
    if Kind.NORMAL in tokenizer.vocabulary.kinds[rows:]:
        raise ModelFileError(
            f"The tokenizer has {tokenizer.size} tokens, but {model.checkpoint.name} has rows for "
            f"{rows}. Use the tokenizer that the model was trained with."
        )


def _check_draft(model: Blueprint, tokenizer: Tokenizer, draft: Blueprint) -> None:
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
