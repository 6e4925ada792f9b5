"""How likely the model finds each of a set of labels for a text."""

from collections.abc import Iterable, Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from pyengine.runtime.feed import Feeder, Task
from pyengine.tasks.label_tree import LabelTree, Logprobs
from pyengine.tasks.scoring import tokens_of
from pyengine.text.template import ChatTemplate

# Beyond this many labels, examples would crowd the text out of the context: they are listed.
MOST_EXAMPLES = 20

# An instruction is heeded better if it also follows the text, but there each text pays for it.
_LONGEST_REPEATED = 200  # characters

# Everyday texts, evenly spread in tone, on which a model's bias among the labels is measured. A
# blank text will not do: `neutral` or `other` suits it, and would be marked down for being right.
REFERENCE_TEXTS = (
    "Thank you, this is excellent work.",
    "We are proud of what the team achieved.",
    "I like it a lot.",
    "That was a horrible experience.",
    "Something went wrong and I am upset.",
    "It failed again, what a shame.",
    "The door is on the left.",
    "The committee met on Thursday.",
    "He walked home along the river.",
    "Prices were unchanged last month.",
    "Could you tell me how this works?",
    "Please send it to me by tomorrow.",
)

_BIASES_KEPT = 64  # for each model, so that a loop over single texts measures the bias once
_biases: WeakKeyDictionary[ChatTemplate, dict[tuple[str, ...], Logprobs]] = WeakKeyDictionary()


def classify(
    feeder: Feeder,
    template: ChatTemplate,
    texts: str | Iterable[str],
    labels: Sequence[str],
    instruction: str | None = None,
    calibrate: bool = True,
) -> dict[str, float] | list[dict[str, float]]:
    """For each text, how likely the answer is each label, given that it is one of them.

    Small models favour some labels whatever the text says. `calibrate` divides that bias out.
    """
    _check(labels)
    # The model always sees the labels sorted, so the caller's order cannot change a result.
    question = _Question(feeder, template, instruction or "", sorted(labels))
    bias = question.bias() if calibrate else 0.0

    def chances(logprobs: Logprobs) -> dict[str, float]:
        scores = logprobs - bias
        probabilities = np.exp(scores - np.logaddexp.reduce(scores))
        by_label = dict(zip(question.labels, probabilities.tolist(), strict=True))
        return {label: by_label[label] for label in labels}

    def prepare(text: str) -> Task[dict[str, float]]:
        feeds, logprobs = question.task(text)
        return feeds, lambda: chances(logprobs())

    if isinstance(texts, str):
        return chances(question.logprobs([texts])[0])
    return feeder.run_each(texts, prepare)


def _check(labels: Sequence[str]) -> None:
    if isinstance(labels, str | Mapping) or not all(isinstance(label, str) for label in labels):
        raise TypeError(f"labels must be a list of strings, not {labels!r:.60}")
    if len(labels) < 2 or len(set(labels)) < len(labels) or not all(map(str.strip, labels)):
        raise ValueError(f"labels must be two or more, distinct and not blank: {labels!r:.80}")


class _Question:
    """An instruction and its labels, which can be put to the model about any text."""

    def __init__(
        self, feeder: Feeder, template: ChatTemplate, instruction: str, labels: list[str]
    ) -> None:
        feeder.inputs.refuse_far_too_long([instruction, *labels])
        self.labels = labels
        self._feeder = feeder
        self._tokenizer = feeder.inputs.tokenizer
        self._template = template
        self._instruction = instruction
        self._tree = LabelTree(self._tokenizer, labels)
        # Given a list, a small model mostly answers with its first label. Examples, in which each
        # label is the answer to its own name, put them on a more equal footing.
        self._examples = labels if len(labels) <= MOST_EXAMPLES else []

    def task(self, text: str) -> Task[Logprobs]:
        if not isinstance(text, str):
            raise TypeError(f"classify takes a str or a list of them, not {text!r:.60}")
        return self._tree.task(self._prompt(text))

    def logprobs(self, texts: Sequence[str]) -> list[Logprobs]:
        """For a few texts that are no batch of the caller's, so an error names no item."""
        self._feeder.inputs.refuse_far_too_long(texts)
        tasks = [self.task(text) for text in texts]
        self._feeder.run(feed for feeds, _ in tasks for feed in feeds)
        return [finish() for _, finish in tasks]

    def bias(self) -> Logprobs:
        """Each label's mean log-probability, over texts that are none of the caller's.

        The labels' names are among them: among topics, everyday texts alone would all be `other`.
        """
        known = _biases.setdefault(self._template, {})
        key = (self._instruction, *self.labels)
        if (bias := known.get(key)) is None:
            bias = np.mean(self.logprobs([*REFERENCE_TEXTS, *self._examples]), axis=0)
            if len(known) >= _BIASES_KEPT:
                known.clear()
            known[key] = bias
        return bias

    def _prompt(self, text: str) -> list[int]:
        """The answer is begun for the model, or a small one would start a sentence instead."""
        opening = self._instruction or "Classify the text."
        if not self._examples:
            opening += f" The labels are: {', '.join(self.labels)}."
        messages = [{"role": "system", "content": opening}]
        for label in self._examples:
            messages.append({"role": "user", "content": f"Text: {label}"})
            messages.append({"role": "assistant", "content": f"Label: {label}"})
        question = f"Text: {text}"
        if 0 < len(self._instruction) <= _LONGEST_REPEATED:
            question += f"\n{self._instruction}"
        messages.append({"role": "user", "content": question})

        if self._template.source is None:
            lines = [message["content"] for message in messages]
            return tokens_of(self._tokenizer, "\n".join([*lines, "Label:"]))
        prompt = self._template.render(messages, template_args={"enable_thinking": False})
        thinking = prompt.reasoning
        skip = f"\n{thinking.closer}\n\n" if thinking and thinking.opened else ""
        return prompt.tokens + self._tokenizer.encode(f"{skip}Label:", add_special=False)
