"""A network, its tokenizer and its recommended sampling as the contents of a GGUF file."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pyengine.architectures import Network
from pyengine.architectures.export import as_gguf
from pyengine.architectures.layers.embeddings import HEAD, TOKEN_TABLE, TYPE_TABLE
from pyengine.architectures.layers.pooled import SCORER
from pyengine.checkpoints import Checkpoint, Tensor
from pyengine.checkpoints.gguf_writer import ALIGNMENT, gguf_header
from pyengine.conversion.encoding import Recoding, commonest_type
from pyengine.conversion.output import Layout
from pyengine.conversion.recipes import RECIPES, Recipe, is_matrix, matrix_types
from pyengine.sampling import GGUF_KEYS, SUPPRESSED_KEY, recommended_options, suppressed_tokens
from pyengine.text import Tokenizer, gguf_metadata, judging

FILE_TYPE = "general.file_type"
FILE_TYPES = {"F32": 0} | {recipe.base: recipe.file_type for recipe in RECIPES.values()}
# Only other programs read these, so a tokenizer does not carry them.
FILL_IN_KEY = re.compile(r"tokenizer\.ggml\.(fim_\w+|prefix|suffix|middle)_token_id")


def gguf_layout(
    network: Network, tokenizer: Tokenizer, checkpoint: Checkpoint, recipe: Recipe | None
) -> Layout:
    network = as_gguf(network)
    if network.usage.judges and not network.pooled_head:
        network = with_scorer(network, tokenizer)
    types = matrix_types(network, recipe) if recipe else {}
    recodings = [
        Recoding(tensor.renamed(name), types.get(name) or kept_type(tensor))
        for name, tensor in network.tensors.items()
    ]
    metadata = {
        "general.name": name_of(network, tokenizer, checkpoint),
        **with_tokenizer(network, tokenizer),
        **sampling_keys(checkpoint, network.vocabulary_size),
        **({FILE_TYPE: recipe.file_type} if recipe else kept_file_type(network, recodings)),
        "general.quantization_version": 2,
    }
    tensors = [recoding.result for recoding in recodings]
    return Layout(gguf_header(dict(sorted(metadata.items())), tensors), recodings, ALIGNMENT, {})


def kept_file_type(network: Network, recodings: Sequence[Recoding]) -> dict[str, int]:
    """A mix is not always named after its commonest type, so an unchanged file keeps its name."""
    unchanged = all(tensor.mapped for tensor in network.tensors.values() if is_matrix(tensor))
    commonest = commonest_type(recodings)
    if (unchanged and FILE_TYPE in network.metadata) or commonest not in FILE_TYPES:
        return {}
    return {FILE_TYPE: FILE_TYPES[commonest]}


def kept_type(tensor: Tensor) -> str:
    """llama.cpp runs matrices of many types, and everything else as F32 only."""
    runnable = tensor.quantized or tensor.dtype in ("F16", "BF16")
    return tensor.dtype if runnable and is_matrix(tensor) else "F32"


def name_of(network: Network, tokenizer: Tokenizer, checkpoint: Checkpoint) -> str:
    """Only its name tells llama.cpp that a Phi-3's added tokens swallow the space after them."""
    swallows = network.architecture == "phi3" and tokenizer.vocabulary.strips_right
    is_named = re.search("phi-?3", checkpoint.name.lower())
    return f"{checkpoint.name} (Phi-3)" if swallows and not is_named else checkpoint.name


def with_tokenizer(network: Network, tokenizer: Tokenizer) -> dict[str, Any]:
    """The network's keys, with those of `tokenizer` in place of any that its file had."""
    metadata = network.metadata
    kept = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
    fill_in = {key: value for key, value in metadata.items() if FILL_IN_KEY.fullmatch(key)}
    if fill_in and metadata.get("tokenizer.ggml.tokens") == list(tokenizer.vocabulary.tokens):
        kept |= fill_in
    encoder = network.family.bidirectional
    keys = gguf_metadata(tokenizer, network.vocabulary_size, network.architecture, encoder=encoder)
    if TYPE_TABLE in network.tensors:
        keys["tokenizer.ggml.token_type_count"] = network.model.rows(TYPE_TABLE)
    if network.usage.judges:
        keys["tokenizer.chat_template.rerank"] = judging.TEMPLATE
        keys["tokenizer.chat_templates"] = sorted({*tokenizer.templates, "rerank"} - {"default"})
    return kept | keys


def with_scorer(network: Network, tokenizer: Tokenizer) -> Network:
    """llama.cpp wants a judge's head cut down to its rows for yes and no."""
    tensors = dict(network.tensors)
    head = tensors.pop(HEAD, None) or tensors[TOKEN_TABLE]
    rows = [head[token].floats() for token in judging.answer_tokens(tokenizer)]
    return replace(network, tensors=tensors | {SCORER: Tensor.from_array(SCORER, np.stack(rows))})


def sampling_keys(checkpoint: Checkpoint, vocabulary_size: int) -> dict[str, Any]:
    keys: dict[str, Any] = {
        GGUF_KEYS[name]: np.int32(value) if isinstance(value, int) else value
        for name, value in recommended_options(checkpoint).items()
    }
    if suppressed := suppressed_tokens(checkpoint, vocabulary_size):
        keys[SUPPRESSED_KEY] = np.array(suppressed, np.int32)
    return keys
