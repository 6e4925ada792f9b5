"""From a checkpoint, a path or a hub id to its tokenizer."""

from pathlib import Path

from pyengine.checkpoints import Checkpoint, Source, as_language_model, open_checkpoint
from pyengine.checkpoints.files import parsing
from pyengine.checkpoints.folders import TOKENIZER_FILES
from pyengine.text.from_gguf import PREFIX, gguf_vocabulary
from pyengine.text.tokenizer import EndTokens, Tokenizer


def load_tokenizer(
    source: Source | Checkpoint,
    *,
    file: str | None = None,
    revision: str | None = None,
    eos: EndTokens | None = None,
) -> Tokenizer:
    """The tokenizer of a model file, a folder, a hub id or a tokenizer file. Needs no weights.

    `eos` replaces the model's end tokens: an id, a token's spelling, or a list of those.
    """
    if not isinstance(source, Checkpoint):
        if Path(source).name in TOKENIZER_FILES and Path(source).expanduser().is_file():
            source = Path(source).parent
        with open_checkpoint(source, file=file, revision=revision, weights=False) as checkpoint:
            return load_tokenizer(checkpoint, eos=eos)
    checkpoint = as_language_model(source)
    if checkpoint.dialect == "gguf" or f"{PREFIX}tokens" in checkpoint.metadata:
        with parsing(f"The tokenizer of {checkpoint.name}"):
            vocabulary = gguf_vocabulary(checkpoint.metadata)
    else:
        from pyengine.text.from_hub import hub_vocabulary

        vocabulary = hub_vocabulary(checkpoint)
    return Tokenizer(vocabulary, eos=eos)
