"""A network as a safetensors file, with the files that transformers expects beside it."""

import json
from typing import Any

from pyengine.architectures import Network
from pyengine.architectures.export import as_hub
from pyengine.checkpoints import DTYPES, Checkpoint, Tensor
from pyengine.checkpoints.safetensors_writer import safetensors_header
from pyengine.conversion.encoding import Recoding, commonest_type
from pyengine.conversion.hub_tokenizer import tokenizer_config, tokenizer_json
from pyengine.conversion.output import Layout
from pyengine.conversion.recipes import Recipe
from pyengine.sampling import recommended_options, suppressed_tokens
from pyengine.text import Tokenizer

TORCH_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def hub_layout(
    network: Network, tokenizer: Tokenizer, checkpoint: Checkpoint, recipe: Recipe | None
) -> Layout:
    if recipe and recipe.base not in TORCH_TYPES:
        raise ValueError(f"safetensors cannot hold {recipe.name}. Use F16 or BF16, or save a GGUF.")
    config, tensors = as_hub(network)
    recodings = [Recoding(tensor, float_type(tensor, recipe)) for tensor in tensors.values()]
    # With the widest first, every tensor is aligned without the padding that the format forbids.
    recodings.sort(key=lambda recoding: -DTYPES[recoding.dtype].block_bytes)
    special = special_tokens(tokenizer)
    documents = {
        "config.json": config | special | {"dtype": TORCH_TYPES[commonest_type(recodings)]},
        "generation_config.json": special | sampling_settings(checkpoint, network.vocabulary_size),
        "tokenizer_config.json": tokenizer_config(tokenizer.vocabulary),
    }
    if network.usage.judges:
        documents["config.json"]["_name_or_path"] = "Qwen3-Reranker"  # by which it is known
    elif network.pooling:
        mode = "lasttoken" if network.pooling == "last" else network.pooling
        documents["1_Pooling/config.json"] = {
            "pooling_mode": mode,
            "include_prompt": network.usage.pools_prompt,
        }
        documents["config_sentence_transformers.json"] = {
            "prompts": network.usage.prompts,
            "default_prompt_name": network.usage.default_prompt,
        }
    companions = {name: as_json(document) for name, document in documents.items()}
    companions["tokenizer.json"] = tokenizer_json(tokenizer.vocabulary).encode()
    header = safetensors_header([recoding.result for recoding in recodings])
    return Layout(header, recodings, 1, companions)


def as_json(document: dict[str, Any]) -> bytes:
    return json.dumps(document, ensure_ascii=False, indent=1).encode()


def float_type(tensor: Tensor, recipe: Recipe | None) -> str:
    if recipe and len(tensor.shape) > 1:
        return recipe.base
    return tensor.dtype if tensor.dtype in TORCH_TYPES else "F32"


def special_tokens(tokenizer: Tokenizer) -> dict[str, Any]:
    """Each is stated, even as None: an absent key would take the default of the model's class."""
    ends = sorted(tokenizer.end_tokens)
    return {
        "bos_token_id": tokenizer.bos,
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": tokenizer.vocabulary.roles.get("pad"),
    }


def sampling_settings(checkpoint: Checkpoint, vocabulary_size: int) -> dict[str, Any]:
    options = dict(recommended_options(checkpoint))
    settings: dict[str, Any] = {}
    if suppressed := suppressed_tokens(checkpoint, vocabulary_size):
        settings["suppress_tokens"] = suppressed
    if "repeat_penalty" in options:
        settings["repetition_penalty"] = options["repeat_penalty"]
    if options.get("temperature") == 0:
        return settings | {"do_sample": False}
    sampled = ("temperature", "top_k", "top_p", "min_p")
    if stated := {name: options[name] for name in sampled if name in options}:
        settings |= stated | {"do_sample": True}
    return settings
