"""From token ids to vectors, and from vectors to logits."""

from pyengine.architectures.layers.pooled import SCORER
from pyengine.architectures.layers.rope import Context
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import MAX_POSITIONS
from pyengine.architectures.translation import Keys, Translation
from pyengine.native import ops
from pyengine.native.graph import Value

TOKEN_TABLE = "token_embd.weight"
POSITION_TABLE = "position_embd.weight"
TYPE_TABLE = "token_types.weight"
HEAD = "output.weight"
# False in a model that was saved without its head. Without this key, it would pass for tied.
HAS_HEAD = "has_head"


def vocabulary_size(model: Scope) -> int:
    return model.rows(TOKEN_TABLE)


def embed_tokens(model: Scope) -> Value:
    return model.embed(TOKEN_TABLE, vocabulary_size(model), model.width)


def embed_positions(model: Scope) -> Value:
    """A learned vector for each position, in place of rope."""
    rows = max(model.rows(POSITION_TABLE), learned_context(model).longest)
    return model.embed(POSITION_TABLE, rows, model.width, by="position")


def embed_types(model: Scope) -> Value:
    """A learned vector for each text of a pair."""
    return model.embed(TYPE_TABLE, model.rows(TYPE_TABLE), model.width, by="type")


def learned_context(model: Scope) -> Context:
    trained = model.settings.count("context_length", most=MAX_POSITIONS)
    return Context(trained, trained)


def has_head(model: Scope) -> bool:
    """llama.cpp's converter puts a reranker's scorer in the place of its head."""
    return model.settings.flag(HAS_HEAD, not model.has(SCORER))


def lm_head(x: Value, model: Scope, *, precise: bool = False) -> Value:
    """The logits. A model with no matrix of its own for them is tied to its embeddings."""
    if model.has(HEAD):
        return model.linear(x, "output", vocabulary_size(model), precise=precise)
    table = model.tensor(TOKEN_TABLE, vocabulary_size(model), x.width)
    return ops.linear(x, table, precise=precise)


def _to_hub(model: Scope) -> Keys:
    return {
        "vocab_size": vocabulary_size(model),
        "tie_word_embeddings": has_head(model) and not model.has(HEAD),
        # These are the tokenizer's to say; a class's defaults are those of another vocabulary.
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }


TRANSLATION = Translation(names={"embed_tokens": "token_embd", "lm_head": "output"}, to_hub=_to_hub)
