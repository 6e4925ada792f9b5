"""`load`, `inspect` and `Model`: the library's front door."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Literal, Self, TypeVar, Unpack, overload

from pyengine.architectures import LoraSource
from pyengine.checkpoints import Checkpoint, Source
from pyengine.native.graph import Floats
from pyengine.runtime import loading
from pyengine.runtime.blueprint import Blueprint, KvType
from pyengine.runtime.calls import Calls, TextOrTokens
from pyengine.runtime.engine import engine
from pyengine.runtime.info import ModelInfo, PhaseProfile
from pyengine.runtime.reply import Reply
from pyengine.runtime.stream import CLOSED, Stream
from pyengine.sampling import Options, recommended_options, suppressed_tokens
from pyengine.text import ChatTemplate, EndTokens, Messages, load_tokenizer

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from pyengine.conversion import Progress
    from pyengine.tasks.scoring import Score, Text

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")


def load(
    source: Source | Checkpoint,
    *,
    file: str | None = None,
    revision: str | None = None,
    tokenizer: Source | None = None,
    chat_template: str | None = None,
    eos: EndTokens | None = None,
    context_length: int | None = None,
    threads: int | None = None,
    quantize: str | None = None,
    kv_type: KvType = "F16",
    memory_limit: int | str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    lora: LoraSource | None = None,
    draft: Source | Checkpoint | None = None,
    overrides: Mapping[str, object] | None = None,
    comm: Intracomm | None = None,
    split: Sequence[float] | None = None,
    rank_timeout: float | None = None,
) -> Model:
    """Load a model from a file of any container, a folder, a hub id or an open checkpoint.

    Args:
        file: Which file to take from a folder or hub repository.
        revision: A branch, tag or commit of a hub repository.
        tokenizer: A path or hub id to take the tokenizer from.
        chat_template: Jinja text to use in place of the model's template.
        eos: The tokens that end a reply: an id, a spelling, or a list of those.
        context_length: The most tokens in a prompt and its reply. The default is the model's.
        threads: The default is the fast physical cores that this process may use.
        quantize: Turn the weights into this type in memory, such as "Q8_0" or "Q4_K_M".
        kv_type: "Q8_0" about halves the memory of cached keys and values.
        memory_limit: Bytes, or a size such as "512MB", weights included.
        cache_dir: A folder in which computed prompts outlive the process.
        lora: An adapter, or an adapter and its scale.
        draft: A smaller model with the same vocabulary, to speed up decoding.
        overrides: Hyperparameters that the file lacks or has wrong, such as `rope_base`.
        comm: An mpi4py communicator over whose ranks to split the layers. All must call `load`.
            Rank 0 gets the model; the others serve it until it is closed, then raise SystemExit.
        split: Each rank's share of the weights. The default is equal shares.
        rank_timeout: The seconds for which a rank may be silent before the job is ended.
            The default is 30.
    """
    started = perf_counter()
    opener = loading.opener(comm, split, rank_timeout, stored=cache_dir is not None)
    with ExitStack() as files, ExitStack() as meanwhile:
        blueprint = opener(
            files,
            source,
            file=file,
            revision=revision,
            context_length=context_length,
            threads=threads,
            quantize=quantize,
            kv_type=kv_type,
            lora=lora,
            overrides=overrides,
        )
        meanwhile.enter_context(blueprint.paging_in())
        checkpoint = blueprint.checkpoint
        vocabulary = checkpoint if tokenizer is None else tokenizer
        words = load_tokenizer(vocabulary, eos=eos, model=checkpoint)
        loading.check_tokenizer(blueprint, words)
        template = ChatTemplate(words, chat_template)
        drafter = None
        if draft is not None:
            drafter = Blueprint(files, draft, threads=threads, kv_type=kv_type)
            loading.check_draft(blueprint, words, drafter)
        running = loading.start(
            blueprint,
            drafter,
            may_shrink=context_length is None,
            memory_limit=memory_limit,
            cache_dir=cache_dir,
        )
        suppressed = suppressed_tokens(checkpoint, blueprint.network.vocabulary_size)
        calls = Calls(*running, words, template, recommended_options(checkpoint), suppressed)
        model = Model(blueprint, calls, files.pop_all(), chat_template)
    _log_loaded(model.info, blueprint, perf_counter() - started)
    return model


def inspect(
    source: Source | Checkpoint,
    *,
    file: str | None = None,
    revision: str | None = None,
    context_length: int | None = None,
    threads: int | None = None,
    quantize: str | None = None,
    kv_type: KvType = "F16",
    overrides: Mapping[str, object] | None = None,
) -> ModelInfo:
    """The `info` that `load` would give, memory estimate included, from the header alone."""
    with ExitStack() as files:
        blueprint = Blueprint(
            files,
            source,
            file=file,
            revision=revision,
            context_length=context_length,
            threads=threads,
            quantize=quantize,
            kv_type=kv_type,
            overrides=overrides,
        )
        return blueprint.info(blueprint.context_length, blueprint.memory(blueprint.context_length))


class Model:
    """A loaded model, made by `load`. Threads, tasks and streams may all use it at once."""

    def __init__(
        self, blueprint: Blueprint, calls: Calls, files: ExitStack, chat_template: str | None
    ) -> None:
        self.info = calls.info
        self._loaded: tuple[Blueprint, Calls] | None = blueprint, calls
        self._files = files
        self._chat_template = chat_template

    def __repr__(self) -> str:
        return f"<pyengine.Model {self.info.name}{'' if self._loaded else ', closed'}>"

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Reply:
        """Answer a user's message, or a conversation of OpenAI-style messages."""
        calls = self._calls
        return calls.replies([calls.chat(messages, calls.options(options, chat=True))])[0]

    def chat_stream(self, messages: Messages, **options: Unpack[Options]) -> Stream:
        """`chat`, read as it goes. Bad arguments raise here, and the work starts at once."""
        calls = self._calls
        return calls.stream(calls.chat(messages, calls.options(options, chat=True)))

    def chat_batch(
        self, conversations: Iterable[Messages], **options: Unpack[Options]
    ) -> list[Reply]:
        """Answer many conversations together. Each reply is the one that `chat` would give."""
        calls = self._calls
        resolved = calls.options(options, chat=True)
        return calls.replies(_each(conversations, lambda each: calls.chat(each, resolved)))

    def generate(self, prompt: TextOrTokens, **options: Unpack[Options]) -> Reply:
        """Continue text or token ids, with no chat template."""
        calls = self._calls
        return calls.replies([calls.completion(prompt, calls.options(options, chat=False))])[0]

    def generate_stream(self, prompt: TextOrTokens, **options: Unpack[Options]) -> Stream:
        """`generate`, read as it goes. Bad arguments raise here, and the work starts at once."""
        calls = self._calls
        return calls.stream(calls.completion(prompt, calls.options(options, chat=False)))

    def generate_batch(
        self, prompts: Iterable[TextOrTokens], **options: Unpack[Options]
    ) -> list[Reply]:
        """Continue many prompts together. Each reply is the one that `generate` would give."""
        calls = self._calls
        resolved = calls.options(options, chat=False)
        return calls.replies(_each(prompts, lambda each: calls.completion(each, resolved)))

    def tokenize(
        self, text: str, *, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        """The ids that `generate` reads for `text`. The switches are `Tokenizer.encode`'s."""
        encode = self._calls.tokenizer.encode
        return encode(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The text of token ids. Control tokens are left out, unless `special` asks for them."""
        decode = self._calls.tokenizer.decode
        return decode(ids, special=special, padded_to=self.info.vocabulary_size)

    def render(
        self, messages: Messages, *, add_generation_prompt: bool = True, **options: Unpack[Options]
    ) -> list[int]:
        """The ids that `chat` reads for these messages and options, however many they are."""
        return self._calls.render(messages, options, add_generation_prompt)

    def logits(self, ids: TextOrTokens) -> Floats:
        """float32 [tokens, vocabulary]. Row i scores the token that follows token i."""
        return self._calls.logits(ids)

    def score(
        self,
        text: Text,
        *,
        context: Text | None = None,
        against: Model | None = None,
    ) -> Score:
        """Each token's log-probability and the perplexity; with `against`, also the mean KL."""
        from pyengine.tasks import scoring

        if not isinstance(against, Model | None):
            raise TypeError(f"against must be a model from pyengine.load, not {against!r:.60}")
        self._calls.refuse_hopeless([context, text])
        other = (against._calls.run, against._calls.tokenizer) if against else None
        return scoring.score(self._calls.run, self._calls.tokenizer, text, context, other)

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

        calls = self._calls
        return classification.classify(
            calls.run,
            calls.tokenizer,
            calls.template,
            calls.within_reach(text),
            labels,
            instruction,
            calibrate,
        )

    def embed(
        self,
        texts: str | Sequence[Text],
        *,
        pooling: Literal["mean", "last"] | None = None,
        dimensions: int | None = None,
    ) -> Floats:
        """float32 [len(texts), width], each row of length 1. The default pooling is the model's."""
        from pyengine.tasks import embedding

        blueprint, calls = self._parts()
        network = blueprint.network
        texts = calls.within_reach(texts)
        return embedding.embed(
            calls.run, calls.tokenizer, texts, network.pooling, network.width, pooling, dimensions
        )

    def profile(self) -> list[PhaseProfile]:
        """The time spent in each phase of the forward pass since the last call of this."""
        return engine.call(self._calls.scheduler.runner.profile)

    def save(
        self, out: Source, *, quantize: str | None = None, progress: Progress | None = None
    ) -> Path:
        """Write the model as it is loaded: as GGUF, or as safetensors if `out` ends that way."""
        from pyengine.conversion import save

        blueprint, calls = self._parts()
        return save(
            blueprint.network,
            calls.tokenizer,
            blueprint.checkpoint,
            out,
            quantize=quantize,
            chat_template=self._chat_template,
            threads=self.info.threads,
            progress=progress,
        )

    def close(self) -> None:
        """Stop all work, and give back the memory and the files."""
        loaded, self._loaded = self._loaded, None
        if loaded:
            loaded[1].close()
            self._files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _calls(self) -> Calls:
        return self._parts()[1]

    def _parts(self) -> tuple[Blueprint, Calls]:
        if (loaded := self._loaded) is None:
            raise ValueError(CLOSED)
        return loaded


def _log_loaded(info: ModelInfo, blueprint: Blueprint, seconds: float) -> None:
    tensors = blueprint.network.tensors.values()
    size = sum(tensor.nbytes for tensor in tensors) / 1e6
    log.info("Loaded %s: %d tensors, %.0f MB, in %.2f s", info.name, len(tensors), size, seconds)
    for note in info.notes:
        log.info("%s", note)


def _each(items: Iterable[T], prepare: Callable[[T], R]) -> list[R]:
    if isinstance(items, str | Mapping):
        kind = type(items).__name__
        raise TypeError(f"A batch takes a list of prompts or conversations, not one {kind}.")
    prepared: list[R] = []
    for item in items:
        try:
            prepared.append(prepare(item))
        except Exception as error:
            error.add_note(f"Raised for item {len(prepared)} of the batch.")
            raise
    return prepared
