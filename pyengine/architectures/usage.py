"""What a model is for, and how it wants texts given and its rows pooled."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from pyengine.architectures.layers.pooled import has_scorer, judges
from pyengine.architectures.scope import Scope

Kind: TypeAlias = Literal["chat", "embedder", "reranker"]

POOLING = "pooling_type"
MEAN, FIRST, LAST, RANK = 1, 2, 3, 4
POOLINGS = {0: None, MEAN: "mean", FIRST: "cls", LAST: "last"}
SCORE_POOLING = "classifier.pooling_type"
# Our own keys, for what sentence-transformers states beside the model.
USUAL_LENGTH = "embedding.max_length"
LOWERCASE = "embedding.lowercase"
POOLS_PROMPT = "embedding.pools_prompt"
PROMPT_NAMES = "embedding.prompt_names"
PROMPTS = "embedding.prompts"
DEFAULT_PROMPT = "embedding.default_prompt"


class Usage(NamedTuple):
    kind: Kind
    pooling: str | None  # how one vector is made of many: "mean", "cls" or "last"
    judges: bool  # a reranker that is asked in words, and answers yes or no
    prompts: Mapping[str, str]  # by name, what may go before a text
    default_prompt: str | None  # the name of the one that does unless another is chosen
    pools_prompt: bool
    lowercase: bool


def read_usage(model: Scope, *, bidirectional: bool, has_head: bool) -> Usage:
    settings = model.settings
    pooling = settings.choice(POOLING, POOLINGS | {RANK: None}, 0)
    score_pooling = settings.choice(SCORE_POOLING, POOLINGS, FIRST if bidirectional else LAST)
    kind: Kind = "embedder" if pooling or not has_head else "chat"
    if judges(model) or has_scorer(model):
        kind = "reranker"
        pooling = score_pooling
    names = settings.texts(PROMPT_NAMES)
    prompts = settings.texts(PROMPTS)
    if len(names) != len(prompts):
        raise settings.fault(PROMPTS, prompts, f"a list of {len(names)}")
    choices = {"": None} | {name: name for name in names}
    return Usage(
        kind,
        pooling,
        judges(model),
        dict(zip(names, prompts, strict=True)),
        settings.choice(DEFAULT_PROMPT, choices, ""),
        settings.flag(POOLS_PROMPT, True),
        settings.flag(LOWERCASE, False),
    )
