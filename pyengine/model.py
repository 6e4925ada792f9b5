"""`load`, `inspect` and `Model`: the library's front door."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Self, Unpack, cast, overload

from pyengine.checkpoints import Checkpoint, Source
from pyengine.library.fetching import open_headers
from pyengine.native.graph import Floats
from pyengine.runtime.calls.blocking import BlockingCall
from pyengine.runtime.calls.gateway import CLOSED, Gateway
from pyengine.runtime.calls.generations import Generations
from pyengine.runtime.calls.inputs import TextOrTokens
from pyengine.runtime.calls.job import Job
from pyengine.runtime.calls.stream import Stream
from pyengine.runtime.engine import engine
from pyengine.runtime.feed import Feeder
from pyengine.runtime.info import ModelInfo, PhaseProfile
from pyengine.runtime.loading.blueprint import Blueprint
from pyengine.runtime.loading.fitting import Fit
from pyengine.runtime.loading.settings import (
    LOAD_SETTINGS,
    InspectSettings,
    LoadSettings,
    check_settings,
    taking,
    without_choice_of_file,
)
from pyengine.runtime.loading.start import Parts, check_before_download, start
from pyengine.runtime.reply import Reply
from pyengine.sampling import Options
from pyengine.text import Messages

if TYPE_CHECKING:
    from pyengine.conversion import Progress
    from pyengine.tasks.embedding import Pooling
    from pyengine.tasks.scoring import Score, Text

log = logging.getLogger(__name__)


@taking(LOAD_SETTINGS)
def load(source: Source | Checkpoint, **settings: Unpack[LoadSettings]) -> Model:
    """Load a model from a file of any container, a folder, a hub id or an open checkpoint.

    With `comm`, every rank must call this. Rank 0 gets the model; the others serve it until it is
    closed, and then raise SystemExit.
    """
    started = perf_counter()
    check_settings(settings)
    with ExitStack() as files:
        if (comm := settings.get("comm")) is None or comm.size == 1:
            blueprint = Blueprint(files, source, settings, partial(check_before_download, settings))
        else:
            from pyengine.runtime.pipeline.blueprint import open_on_ranks

            blueprint = open_on_ranks(comm, files, source, settings)
        with blueprint.paging_in():
            parts = start(files, blueprint, settings)
        model = Model(parts, files.pop_all(), settings.get("chat_template"))
    _log_loaded(model.info, blueprint, perf_counter() - started)
    return model


@taking(InspectSettings.__annotations__)
def inspect(source: Source | Checkpoint, **settings: Unpack[InspectSettings]) -> ModelInfo:
    """The `info` that `load` would give, memory estimate included, from the header alone."""
    as_loaded = cast(LoadSettings, settings)
    check_settings(as_loaded)
    with ExitStack() as files:
        if not isinstance(source, Checkpoint):
            headers = open_headers(
                source,
                file=settings.get("file"),
                revision=settings.get("revision"),
                overrides=settings.get("overrides"),
            )
            source = files.enter_context(headers)
            as_loaded = without_choice_of_file(as_loaded)
        return Fit(Blueprint(files, source, as_loaded), None, as_loaded).info()


class Model:
    """A loaded model, made by `load`. Threads, tasks and streams may all use it at once."""

    def __init__(self, parts: Parts, files: ExitStack, chat_template: str | None) -> None:
        self.info = parts.inputs.info
        self._loaded: Parts | None = parts
        self._files = files
        self._chat_template = chat_template

    def __repr__(self) -> str:
        return f"<pyengine.Model {self.info.name}{'' if self._loaded else ', closed'}>"

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Reply:
        """Answer a user's message, or a conversation of OpenAI-style messages."""
        generation = self._generations.chat_factory(options)(messages)
        return BlockingCall(self._gateway).run(generation.as_work())

    def chat_stream(self, messages: Messages, **options: Unpack[Options]) -> Stream:
        """`chat`, read as it goes. Bad arguments raise here, and the work starts at once."""
        return Stream(self._generations.chat_factory(options)(messages), self._gateway)

    def chat_batch(
        self, conversations: Iterable[Messages], **options: Unpack[Options]
    ) -> list[Reply]:
        """Answer many conversations together. Each reply is the one that `chat` would give."""
        generation = self._generations.chat_factory(options)
        return BlockingCall(self._gateway).run_each(
            conversations, lambda each: generation(each).as_work()
        )

    def generate(self, prompt: TextOrTokens, **options: Unpack[Options]) -> Reply:
        """Continue text or token ids, with no chat template."""
        generation = self._generations.completion_factory(options)(prompt)
        return BlockingCall(self._gateway).run(generation.as_work())

    def generate_stream(self, prompt: TextOrTokens, **options: Unpack[Options]) -> Stream:
        """`generate`, read as it goes. Bad arguments raise here, and the work starts at once."""
        return Stream(self._generations.completion_factory(options)(prompt), self._gateway)

    def generate_batch(
        self, prompts: Iterable[TextOrTokens], **options: Unpack[Options]
    ) -> list[Reply]:
        """Continue many prompts together. Each reply is the one that `generate` would give."""
        generation = self._generations.completion_factory(options)
        return BlockingCall(self._gateway).run_each(
            prompts, lambda each: generation(each).as_work()
        )

    def tokenize(
        self, text: str, *, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        """The ids that `generate` reads for `text`. The switches are `Tokenizer.encode`'s."""
        encode = self._parts.tokenizer.encode
        return encode(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The text of token ids. Control tokens are left out, unless `special` asks for them."""
        decode = self._parts.tokenizer.decode
        return decode(ids, special=special, padded_to=self.info.vocabulary_size)

    def render(
        self, messages: Messages, *, add_generation_prompt: bool = True, **options: Unpack[Options]
    ) -> list[int]:
        """The ids that `chat` reads for these messages and options, however many they are."""
        return self._parts.generations.render(messages, options, add_generation_prompt)

    def logits(self, ids: TextOrTokens) -> Floats:
        """float32 [tokens, vocabulary]. Row i scores the token that follows token i."""
        return self._logits_feeder().logits(ids)

    def score(
        self,
        text: Text,
        *,
        context: Text | None = None,
        against: Model | None = None,
        alternatives: int | None = None,
    ) -> Score:
        """Each token's log-probability and the perplexity; with `against`, also the mean KL."""
        from pyengine.tasks import scoring

        if not isinstance(against, Model | None):
            raise TypeError(f"against must be a model from pyengine.load, not {against!r:.60}")
        other = against._logits_feeder() if against else None
        return scoring.score(self._logits_feeder(), text, context, other, alternatives)

    def score_job(
        self, text: Text, *, context: Text | None = None, alternatives: int | None = None
    ) -> Job[Score]:
        """`score` in the background, to be awaited or cancelled."""
        from pyengine.tasks import scoring

        feeder = self._logits_feeder()
        return Job(feeder, partial(scoring.score, feeder, text, context, None, alternatives))

    @overload
    def classify(  # type: ignore[overload-overlap]
        self,
        text: str,
        labels: Sequence[str],
        *,
        instruction: str | None = None,
        calibrate: bool = True,
    ) -> dict[str, float]: ...
    @overload
    def classify(
        self,
        text: Sequence[str],
        labels: Sequence[str],
        *,
        instruction: str | None = None,
        calibrate: bool = True,
    ) -> list[dict[str, float]]: ...
    def classify(
        self,
        text: str | Sequence[str],
        labels: Sequence[str],
        *,
        instruction: str | None = None,
        calibrate: bool = True,
    ) -> dict[str, float] | list[dict[str, float]]:
        """The probability of each label for a text, or for each of several."""
        from pyengine.tasks import classification

        return classification.classify(
            self._logits_feeder(), self._parts.template, text, labels, instruction, calibrate
        )

    def embed(
        self,
        texts: str | Iterable[Text],
        *,
        pooling: Pooling | None = None,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> Floats:
        """float32 [len(texts), width], each row of length 1. The default pooling is the model's.

        `prompt_name` chooses one of the model's prompts, such as "query". A text that is too long
        is an error, unless `truncate` asks for its end to be cut off.
        """
        from pyengine.tasks.embedding import Embedder

        embed = Embedder(self._parts.blueprint.network, pooling, dimensions, prompt_name, truncate)
        return embed(self._feeder(), texts)

    def embed_job(
        self,
        texts: str | Iterable[Text],
        *,
        pooling: Pooling | None = None,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> Job[Floats]:
        """`embed` in the background, to be awaited or cancelled."""
        from pyengine.tasks.embedding import Embedder

        embed = Embedder(self._parts.blueprint.network, pooling, dimensions, prompt_name, truncate)
        feeder = self._feeder()
        return Job(feeder, partial(embed, feeder, texts))

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        instruction: str | None = None,
        truncate: bool = False,
    ) -> Floats:
        """float32 [len(documents)]: the model's logit for each, higher for a better answer."""
        from pyengine.tasks.reranking import Reranker

        rerank = Reranker(self._parts.blueprint.network, query, instruction, truncate)
        return rerank(self._feeder(), documents)

    def rerank_job(
        self,
        query: str,
        documents: Iterable[str],
        *,
        instruction: str | None = None,
        truncate: bool = False,
    ) -> Job[Floats]:
        """`rerank` in the background, to be awaited or cancelled."""
        from pyengine.tasks.reranking import Reranker

        rerank = Reranker(self._parts.blueprint.network, query, instruction, truncate)
        feeder = self._feeder()
        return Job(feeder, partial(rerank, feeder, documents))

    def verify(self) -> None:
        """Raise ModelFileError if the model's files have changed since it was loaded."""
        self._gateway.scheduler.runner.verify()

    def profile(self) -> list[PhaseProfile]:
        """The time spent in each phase of the forward pass since the last call of this."""
        return engine.call(self._gateway.scheduler.runner.profile)

    def save(
        self, out: Source, *, quantize: str | None = None, progress: Progress | None = None
    ) -> Path:
        """Write the model as it is loaded: as GGUF, or as safetensors if `out` ends that way."""
        from pyengine.conversion import save

        blueprint = self._parts.blueprint
        return save(
            blueprint.network,
            self._parts.tokenizer,
            blueprint.checkpoint,
            out,
            quantize=quantize,
            chat_template=self._chat_template,
            threads=self.info.threads,
            progress=progress,
            tower=blueprint.tower,
        )

    def close(self) -> None:
        """Stop all work, and give back the memory and the files."""
        loaded = self._loaded
        self._loaded = None
        if loaded:
            loaded.gateway.close()
            self._files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _feeder(self) -> Feeder:
        return Feeder(self._gateway, self._parts.inputs)

    def _logits_feeder(self) -> Feeder:
        self._parts.blueprint.network.require_head()
        return self._feeder()

    @property
    def _gateway(self) -> Gateway:
        return self._parts.gateway

    @property
    def _generations(self) -> Generations:
        self._parts.blueprint.network.require_head()
        return self._parts.generations

    @property
    def _parts(self) -> Parts:
        if (loaded := self._loaded) is None:
            raise ValueError(CLOSED)
        return loaded


def _log_loaded(info: ModelInfo, blueprint: Blueprint, seconds: float) -> None:
    tensors = blueprint.network.tensors.values()
    size = sum(tensor.nbytes for tensor in tensors) / 1e6
    log.info("Loaded %s: %d tensors, %.0f MB, in %.2f s", info.name, len(tensors), size, seconds)
    for note in info.notes:
        log.info("%s", note)
