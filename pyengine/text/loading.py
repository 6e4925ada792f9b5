"""From a checkpoint, a path or a hub id to its tokenizer."""

from dataclasses import replace
from pathlib import Path

from pyengine.checkpoints import Checkpoint, Source, as_language_model, open_checkpoint
from pyengine.checkpoints.choosing import TOKENIZER_FILES
from pyengine.checkpoints.files import parsing
from pyengine.text.from_gguf import PREFIX, gguf_settings, gguf_vocabulary
from pyengine.text.tokenizer import EndTokens, Tokenizer
from pyengine.text.vocabulary import Vocabulary


def load_tokenizer(
    source: Source | Checkpoint,
    *,
    file: str | None = None,
    revision: str | None = None,
    eos: EndTokens | None = None,
    model: Checkpoint | None = None,
) -> Tokenizer:
    """The tokenizer of a model file, a folder, a hub id or a tokenizer file. Needs no weights.

    `eos` replaces the model's end tokens: an id, a token's spelling, or a list of those.
    `model` is the model that a separate tokenizer is for. Its end tokens count too, and its
    templates serve if the tokenizer has none.
    """
    if isinstance(source, Checkpoint):
        vocabulary = _read(as_language_model(source))
    else:
        if Path(source).name in TOKENIZER_FILES and Path(source).expanduser().is_file():
            source = Path(source).parent
        with open_checkpoint(source, file=file, revision=revision, weights=False) as checkpoint:
            vocabulary = _read(as_language_model(checkpoint))
    if model is not None and model is not source:
        vocabulary = _completed(vocabulary, as_language_model(model))
    return Tokenizer(vocabulary, eos=eos)


def _read(checkpoint: Checkpoint) -> Vocabulary:
    if checkpoint.dialect == "hub" and f"{PREFIX}tokens" not in checkpoint.metadata:
        from pyengine.text.from_hub import hub_vocabulary

        return hub_vocabulary(checkpoint)
    with parsing(f"The tokenizer of {checkpoint.name}"):
        return gguf_vocabulary(checkpoint.metadata)


def _completed(vocabulary: Vocabulary, model: Checkpoint) -> Vocabulary:
    with parsing(f"The tokenizer's settings in {model.name}"):
        if model.dialect == "hub":
            from pyengine.text.from_hub import with_hub_settings

            stated = with_hub_settings(vocabulary, model)
        else:
            stated = replace(vocabulary, **gguf_settings(model.metadata, len(vocabulary.tokens)))
    eos = {stated.roles["eos"]} if "eos" in stated.roles else set()
    return replace(
        vocabulary,
        roles={**stated.roles, **vocabulary.roles},
        end_tokens=vocabulary.end_tokens | stated.end_tokens | eos,
        templates=vocabulary.templates or stated.templates,
    )
