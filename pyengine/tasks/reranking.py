"""How well each document answers a query, by a model that reads the two together."""

import logging
from collections.abc import Iterable
from functools import partial
from weakref import WeakSet

import numpy as np

from pyengine.architectures import Network
from pyengine.architectures.layers.embeddings import TYPE_TABLE
from pyengine.errors import UnsupportedModelError
from pyengine.native.graph import Floats
from pyengine.runtime.calls.inputs import Inputs
from pyengine.runtime.feed import Feed, Feeder, Task
from pyengine.tasks.cutting import leading_tokens, shares
from pyengine.tasks.pooling import Pooler
from pyengine.text import judging

log = logging.getLogger(__name__)

_PAIR = "The query with its document"
_ADVICE = ", or pass truncate=True"
_warned: WeakSet[Network] = WeakSet()


class Reranker:
    """The query and the options of one call of `rerank`, checked."""

    def __init__(
        self, network: Network, query: str, instruction: str | None, truncate: bool
    ) -> None:
        _check_purpose(network)
        self._network = network
        self._query = _checked("query", query)
        self._truncate = truncate
        self._instruction = judging.INSTRUCTION
        if instruction is not None and network.family.bidirectional:
            raise ValueError("This reranker takes no instruction. Qwen3-Reranker does.")
        if instruction is not None:
            self._instruction = _checked("instruction", instruction)
        self._pooler = Pooler(network, network.pooling or "last")

    def __call__(self, feeder: Feeder, documents: Iterable[str]) -> Floats:
        inputs = feeder.inputs
        if self._network.family.bidirectional:
            prepare = partial(self._pair_task, inputs, self._tokens(inputs, self._query))
        else:
            prepare = partial(self._judge_task, inputs)
        return np.array(feeder.run_each(documents, prepare, any_length=True), np.float32)

    def _pair_task(self, inputs: Inputs, query: list[int], text: str) -> Task[float]:
        vocabulary = inputs.tokenizer.vocabulary
        document = self._tokens(inputs, _checked("document", text))
        if self._truncate:
            frame = vocabulary.prefix + vocabulary.separator + vocabulary.suffix
            room = max(0, inputs.info.context_length - len(frame))
            of_query, of_document = shares(len(query), len(document), room)
            query = query[:of_query]
            document = document[:of_document]
        first = vocabulary.prefix + query + vocabulary.separator
        second = document + vocabulary.suffix
        inputs.check(first + second, _PAIR, _ADVICE)
        second_type = min(vocabulary.second_type, self._network.model.rows(TYPE_TABLE) - 1)
        types = [0] * len(first) + [second_type] * len(second)
        feed, score = self._pooler.task(first + second, token_types=types)
        return [feed], lambda: float(score()[0])

    def _judge_task(self, inputs: Inputs, text: str) -> Task[float]:
        """The score is the logit of yes, less that of no."""
        tokenizer = inputs.tokenizer
        opening = tokenizer.encode(judging.OPENING, add_special=False)
        closing = tokenizer.encode(judging.CLOSING, add_special=False)
        case = judging.CASE.format(
            instruction=self._instruction, query=self._query, document=_checked("document", text)
        )
        middle = self._tokens(inputs, case)
        if self._truncate:  # but never into the query, or all documents would score the same
            least = len(self._tokens(inputs, case.removesuffix(text)))
            middle = middle[: max(least, inputs.info.context_length - len(opening + closing))]
        tokens = opening + middle + closing
        inputs.check(tokens, _PAIR, "" if self._truncate else _ADVICE)
        if self._network.pooled_head:
            feed, scores = self._pooler.task(tokens)
            return [feed._replace(cache=True)], lambda: float(np.subtract.reduce(scores()))
        answers = judging.answer_tokens(tokenizer)
        logits = np.empty(len(answers), np.float32)

        def receive(position: int, rows: Floats) -> None:
            logits[:] = rows[0, answers]

        return [Feed(tokens, 1, receive)], lambda: float(np.subtract.reduce(logits))

    def _tokens(self, inputs: Inputs, text: str) -> list[int]:
        if self._truncate:
            return leading_tokens(inputs.tokenizer, text, inputs.info.context_length)
        inputs.refuse_far_too_long([text], _PAIR)
        return inputs.tokenizer.encode_parts([text])


def _checked(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"A {name} must be a str, not {text!r:.60}")
    return text


def _check_purpose(network: Network) -> None:
    if network.usage.kind == "reranker":
        return
    if network.usage.kind != "chat" or network.architecture != "qwen3":
        raise UnsupportedModelError(
            "This model is no reranker: it has no head that gives one score for a query and a "
            "document. Load one such as cross-encoder/ms-marco-MiniLM-L6-v2."
        )
    if network not in _warned:  # a copy under another name cannot be told from a chat model
        _warned.add(network)
        log.warning("This model is not named Qwen3-Reranker, but is asked as if it were one.")
