"""From a blueprint to the parts of a running model, within the memory allowed."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pyengine.checkpoints import Checkpoint
from pyengine.errors import ModelFileError
from pyengine.runtime.calls.budget import Budget
from pyengine.runtime.calls.gateway import Gateway
from pyengine.runtime.calls.generations import Generations
from pyengine.runtime.calls.inputs import Inputs
from pyengine.runtime.loading.blueprint import Blueprint
from pyengine.runtime.loading.fitting import Fit
from pyengine.runtime.loading.seeing import Seeing
from pyengine.runtime.loading.settings import LoadSettings, without_choice_of_file
from pyengine.runtime.scheduler import Scheduler
from pyengine.runtime.state import state_bytes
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
    gateway: Gateway


def check_before_download(settings: LoadSettings, headers: Checkpoint) -> None:
    """Raise what `load` would, from a checkpoint whose weights are stand-ins."""
    with ExitStack() as files:
        model = Blueprint(files, headers, without_choice_of_file(settings) | {"lora": None})
        _tokenizer_of(model, settings)
        Fit(model, None, settings).check()


def start(files: ExitStack, model: Blueprint, settings: LoadSettings) -> Parts:
    checkpoint = model.checkpoint
    tokenizer = _tokenizer_of(model, settings)
    template = ChatTemplate(tokenizer, settings.get("chat_template"))
    draft = None
    if (source := settings.get("draft")) is not None:
        draft = Blueprint(files, source, {"threads": model.threads, "kv_type": model.kv_type})
        _check_draft(model, tokenizer, draft)
    fit = Fit(model, draft, settings)
    fit.check()
    scheduler, drafts = _schedule(model, draft, fit, settings)
    info = fit.info()
    runner = scheduler.runner
    sequence_bytes = partial(state_bytes, runner.layout, rows=runner.rows)
    budget = Budget(scheduler.pool, sequence_bytes, info, strict=fit.strict)
    gateway = Gateway(scheduler, drafts, budget)
    inputs = Inputs(info, tokenizer)
    recommended = recommended_options(checkpoint)
    suppressed = suppressed_tokens(checkpoint, info.vocabulary_size)
    seeing = Seeing(model, inputs, gateway, strict=fit.strict)
    generations = Generations(inputs, template, gateway, recommended, suppressed, seeing.sight)
    return Parts(model, tokenizer, template, inputs, generations, gateway)


def _schedule(
    model: Blueprint, draft: Blueprint | None, fit: Fit, settings: LoadSettings
) -> tuple[Scheduler, DraftModel | None]:
    state_limit, draft_limit = fit.state_limits()
    store = None
    if (cache_dir := settings.get("cache_dir")) is not None:
        from pyengine.runtime.store import PrefixStore

        store = PrefixStore(Path(cache_dir).expanduser(), model.identity(), model.plan.layout)
    prefix_budget = state_limit if fit.strict else PREFIX_BUDGET
    scheduler = Scheduler(model.build(), state_limit, prefix_budget, store)
    drafts = None
    if draft:
        from pyengine.runtime.draft_model import DraftModel

        drafts = DraftModel(draft.runner(draft.plan), draft.context_length, draft_limit)
    return scheduler, drafts


def _tokenizer_of(model: Blueprint, settings: LoadSettings) -> Tokenizer:
    named = settings.get("tokenizer")
    vocabulary = model.checkpoint if named is None else named
    tokenizer = load_tokenizer(vocabulary, eos=settings.get("eos"), model=model.checkpoint)
    # Added tokens may lie past the model's rows, as one of Gemma 3's does.
    rows = model.network.vocabulary_size
    if Kind.NORMAL in tokenizer.vocabulary.kinds[rows:]:
        raise ModelFileError(
            f"The tokenizer has {tokenizer.size} tokens, but {model.checkpoint.name} has rows for "
            f"{rows}. Use the tokenizer that the model was trained with."
        )
    return tokenizer


def _check_draft(model: Blueprint, tokenizer: Tokenizer, draft: Blueprint) -> None:
    """Another vocabulary could do no harm to the reply, but its guesses would all be wrong."""
    draft.network.require_head()
    size = model.network.vocabulary_size
    draft_size = draft.network.vocabulary_size
    theirs = load_tokenizer(draft.checkpoint)
    probes = range(0, min(tokenizer.size, theirs.size), 7)
    differing = sum(tokenizer.token_bytes(token) != theirs.token_bytes(token) for token in probes)
    if size != draft_size or differing > len(probes) // 20:  # tuning renames a few control tokens
        raise ValueError(
            f"draft must have the model's vocabulary, but {draft.checkpoint.name} has another "
            f"({draft_size} tokens, against {size}). Use a smaller model of the same family."
        )
