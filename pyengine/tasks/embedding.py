"""A vector for each text, as the model's sentence-transformers settings describe it."""

import logging
import mmap
from collections.abc import Iterable, Iterator, Sized
from typing import Literal, TypeAlias, get_args
from weakref import WeakSet

import numpy as np

from pyengine.architectures import Network
from pyengine.arguments import check_count
from pyengine.errors import UnsupportedModelError
from pyengine.native.graph import Floats
from pyengine.runtime.calls.inputs import Inputs, token_ids
from pyengine.runtime.feed import Feeder, Task
from pyengine.tasks.cutting import leading_tokens
from pyengine.tasks.pooling import Pooler
from pyengine.tasks.scoring import Text

log = logging.getLogger(__name__)

Pooling: TypeAlias = Literal["mean", "cls", "last"]
_BLOCK_ROWS = 1024
_warned: WeakSet[Network] = WeakSet()


class Embedder:
    """The options of one call of `embed`, checked."""

    def __init__(
        self,
        network: Network,
        pooling: Pooling | None,
        dimensions: int | None,
        prompt_name: str | None,
        truncate: bool,
    ) -> None:
        _check_purpose(network)
        head = network.pooled_head
        width = head.output.width if head else network.width
        check_count("dimensions", dimensions, width)
        self._dimensions = dimensions or width
        self._usage = network.usage
        self._pooler = Pooler(network, _chosen_pooling(network, pooling))
        self._prompt = _chosen_prompt(network, prompt_name)
        self._named_prompt = prompt_name is not None
        self._truncate = truncate

    def __call__(self, feeder: Feeder, texts: str | Iterable[Text]) -> Floats:
        """Rows of unit length, one a text; a lone string gives a lone vector."""
        if isinstance(texts, str):
            feeds, finish = self._task(feeder.inputs, texts, np.empty(self._dimensions, np.float32))
            feeder.run(feeds)
            return finish()
        # Rows are filled in place, since stacking the vectors would take their memory twice.
        if isinstance(texts, Sized):
            vectors = np.empty((len(texts), self._dimensions), np.float32)
            self._fill(feeder, texts, iter(vectors))
            return vectors
        blocks: list[Floats] = []
        count = self._fill(feeder, texts, _growing(blocks, self._dimensions))
        vectors = np.empty((count, self._dimensions), np.float32)
        for start in range(0, count, _BLOCK_ROWS):
            vectors[start : start + _BLOCK_ROWS] = blocks.pop(0)[: count - start]
        return vectors

    def _fill(self, feeder: Feeder, texts: Iterable[Text], rows: Iterator[Floats]) -> int:
        def prepare(text: Text) -> Task[Floats]:
            return self._task(feeder.inputs, text, next(rows))

        results = feeder.run_each(texts, prepare, any_length=True)
        count = len(results)
        results.clear()  # the feeder holds these views, which would keep every block
        return count

    def _task(self, inputs: Inputs, text: Text, row: Floats) -> Task[Floats]:
        tokens = self._tokens(inputs, text)
        if not tokens:
            raise ValueError("The input is empty, so there is nothing to embed.")
        inputs.check(tokens, advice=", or pass truncate=True")
        skipped = 0
        if isinstance(text, str) and self._prompt and not self._usage.pools_prompt:
            skipped = len(self._tokens(inputs, "")) - len(inputs.tokenizer.vocabulary.suffix)
        feed, pooled = self._pooler.task(tokens, skipped=skipped)

        def finish() -> Floats:
            vector = pooled()[: len(row)]
            row[:] = vector / max(np.sqrt(np.square(vector).sum()), 1e-30)
            return row

        return [feed], finish

    def _tokens(self, inputs: Inputs, text: Text) -> list[int]:
        """Ids are taken as they are. In a string, the spelling of a control token is only text."""
        tokenizer = inputs.tokenizer
        prefix = tokenizer.vocabulary.prefix
        suffix = tokenizer.vocabulary.suffix
        room = inputs.info.context_length
        if isinstance(text, str):
            text = self._prompt + text
            text = text.lower() if self._usage.lowercase else text
            if not self._truncate:
                inputs.refuse_far_too_long([text])
                return prefix + tokenizer.encode_parts([text]) + suffix
            tokens = prefix + leading_tokens(tokenizer, text, room) + suffix
        elif self._named_prompt:
            raise ValueError("prompt_name goes with texts. Token ids are taken as they are.")
        else:
            tokens = token_ids(text)
        if not self._truncate or len(tokens) <= room:
            return tokens
        ending = suffix if tokens[len(tokens) - len(suffix) :] == suffix else []
        return tokens[: room - len(ending)] + ending


def _growing(blocks: list[Floats], width: int) -> Iterator[Floats]:
    """Rows without end. Each block is mapped, so that the system gets it back once it is freed."""
    while True:
        memory = mmap.mmap(-1, _BLOCK_ROWS * width * 4, access=mmap.ACCESS_COPY)
        blocks.append(np.frombuffer(memory, np.float32).reshape(-1, width))
        yield from blocks[-1]


def _check_purpose(network: Network) -> None:
    if network.usage.kind == "reranker":
        raise UnsupportedModelError(
            "This model is a reranker: it scores documents against a query with `rerank`. For "
            "vectors, load an embedder such as sentence-transformers/all-MiniLM-L6-v2."
        )
    if network.usage.kind == "chat" and network not in _warned:
        _warned.add(network)
        log.warning(
            "This is a chat model and no embedder, so its vectors are of little use for search. "
            "Load an embedder such as sentence-transformers/all-MiniLM-L6-v2."
        )


def _chosen_pooling(network: Network, given: str | None) -> str:
    # The first token of a causal model has seen none of the text.
    offered = get_args(Pooling) if network.family.bidirectional else ("mean", "last")
    choices = " or ".join(map(repr, offered))
    if given not in (None, *offered):
        raise ValueError(f"pooling must be {choices}, not {given!r:.60}")
    pooling = given or network.pooling or "mean"
    if pooling not in offered:
        raise UnsupportedModelError(
            f"the model declares {pooling!r:.60} pooling; pass pooling={choices}"
        )
    return pooling


def _chosen_prompt(network: Network, name: str | None) -> str:
    prompts = network.usage.prompts
    if name is None:
        return prompts.get(network.usage.default_prompt or "", "")
    if name not in prompts:
        known = f"It has {', '.join(map(repr, prompts))}." if prompts else "Its files name none."
        raise ValueError(f"The model has no prompt named {name!r:.60}. {known}")
    return prompts[name]
