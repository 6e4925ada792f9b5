"""Files at the published dimensions of small models, with random weights.

    python -m benchmarks.shapes [--quantize TYPE] [--folder FOLDER] [MODEL ...]

They take as long to run as the real models and need no download. Their text means nothing.
"""

import argparse
import itertools
import os
import string
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

from pyengine.architectures import Network, families
from pyengine.architectures.scope import Scope, TensorLedger
from pyengine.architectures.settings import Settings
from pyengine.checkpoints import DTYPES, Tensor, byte_size
from pyengine.checkpoints.gguf_writer import ALIGNMENT, gguf_header
from pyengine.checkpoints.writing import replacing
from pyengine.conversion.recipes import matrix_types, recipe_named
from pyengine.native.quantize import encode

FOLDER = Path(os.environ.get("GGUF_MODELS", "~/.cache/gguf-models")).expanduser()
DIMENSIONS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)
# Each model's architecture, its DIMENSIONS, and the rest of its config.
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "llama-1b": ("llama", (128256, 2048, 8192, 16, 32, 8, 64, 131072), {"rope_theta": 5e5}),
    # No published model: widths and head counts that no tile size divides.
    "odd": ("llama", (30011, 1120, 3104, 11, 14, 2, 80, 8192), {}),
    "qwen3-0.6b": ("qwen3", (151936, 1024, 3072, 28, 16, 8, 128, 40960), {"rope_theta": 1e6}),
    "gemma3-270m": ("gemma3", (262144, 640, 2048, 18, 4, 1, 256, 32768), {"sliding_window": 512}),
    "lfm2-350m": (
        "lfm2",
        (65536, 1024, 6656, 16, 16, 8, 64, 128000),
        {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    ),
    "qwen3.5-0.8b": (
        "qwen35",
        (248320, 1024, 3584, 24, 8, 2, 256, 262144),
        {"linear_num_value_heads": 16, "rope_theta": 1e7},
    ),
}
POOL_BLOCKS = 8191  # a prime, so that neighbouring rows differ


class Inventor(TensorLedger):
    """Makes each tensor that a forward pass asks for, and so learns a family's shapes."""

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        assert isinstance(self.tensors, dict)
        self.tensors[name] = random_tensor(name, "F32", shape)
        return super().take(name, shape)


def shape_file(model: str, quantize: str = "Q4_K_M", folder: Path = FOLDER) -> Path:
    """The path of this model's file, which is written if it is not there."""
    path = folder / f"{model}-shape-{quantize}.gguf"
    if not path.exists():
        network, recipe = random_network(model), recipe_named(quantize)
        types = matrix_types(network, recipe)
        tensors = [
            random_tensor(name, types.get(name, "F32"), tensor.shape)
            for name, tensor in network.tensors.items()
        ]
        about = {"general.name": path.stem, "general.file_type": recipe.file_type}
        metadata = {**network.metadata, **about, **vocabulary(network.vocabulary_size)}
        with replacing(path) as file:
            file.write(gguf_header(metadata, tensors))
            for tensor in tensors:
                file.writelines([tensor.data.data, bytes(-tensor.nbytes % ALIGNMENT)])
    return path


def random_network(model: str) -> Network:
    architecture, dimensions, rest = MODELS[model]
    family = families.find(architecture)
    model_type = family.model_types[0]
    config = model_type.read(dict(zip(DIMENSIONS, dimensions, strict=True)) | rest)
    keys = model_type.translate(config).keys

    tensors = {"token_embd.weight": random_tensor("token_embd.weight", "F32", dimensions[:2])}
    family.forward(
        Scope(Settings(keys, defaults=family.defaults), Inventor(tensors, {}, set(), str))
    )
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return Network(architecture, {"general.architecture": architecture} | metadata, tensors)


def random_tensor(name: str, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """Gains are 1 and decay rates -1. The rest repeat a few blocks, which saves quantizing."""
    if len(shape) == 1:
        value = -1 if name.endswith("ssm_a") else 1
        return Tensor.from_array(name, np.full(shape, value, np.float32))

    def load() -> NDArray[np.uint8]:
        blocks = np.roll(pool(dtype), zlib.crc32(name.encode()) % POOL_BLOCKS, axis=0)
        return np.resize(blocks, byte_size(dtype, shape))

    return Tensor(name, dtype, shape, load)


@cache
def pool(dtype: str) -> NDArray[np.uint8]:
    size = POOL_BLOCKS * DTYPES[dtype].block_values
    data = (0.02 * np.random.default_rng(0).standard_normal(size, np.float32)).view(np.uint8)
    return (data if dtype == "F32" else encode(data, "F32", dtype)).reshape(POOL_BLOCKS, -1)


def vocabulary(size: int) -> dict[str, Any]:
    """A byte-level BPE of the real size, whose tokens are the shortest runs of letters."""
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    runs = (run for n in (2, 3, 4) for run in itertools.product(string.ascii_lowercase, repeat=n))
    words = [*map("".join, itertools.islice(runs, size - len(tokens)))]
    normal, control = 1, 3
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens + words,
        "token_type": [control] + [normal] * (size - 1),
        "merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)} (all)")
    parser.add_argument("--quantize", default="Q4_K_M", metavar="TYPE")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - MODELS.keys():
        parser.error(f"no model {', '.join(unknown)}; choose from {', '.join(MODELS)}")
    for model in arguments.models or MODELS:
        print(shape_file(model, arguments.quantize, arguments.folder))


if __name__ == "__main__":
    main()
