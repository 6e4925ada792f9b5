"""Random LoRA adapters for the tiny models, as PEFT folders and as GGUF files."""

import json

import numpy as np

from support.models import random_weights, tiny_config, write_safetensors
from support.variants import finish

RANK, ALPHA = 4, 6.0
TARGETS = ("q_proj", "k_proj", "down_proj", "in_proj_qkv", "out_proj")


def random_factors(family, **changes):
    """A and B for some matrices, by the names of their modules."""
    random, factors = np.random.default_rng(1), {}
    for name, weights in random_weights(family, tiny_config(family, **changes)).items():
        if (module := name.removesuffix(".weight")).endswith(TARGETS):
            shapes = (RANK, weights.shape[1]), (len(weights), RANK)
            factors[module] = [0.1 * random.standard_normal(shape, np.float32) for shape in shapes]
    return factors


def write_peft(folder, factors, extra=(), **config):
    folder.mkdir()
    stated = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA} | config
    (folder / "adapter_config.json").write_text(json.dumps(stated))
    arrays = {
        f"base_model.model.{module}.lora_{letter}.weight": array
        for module, pair in factors.items()
        for letter, array in zip("AB", pair, strict=True)
    }
    write_safetensors(folder / "adapter_model.safetensors", arrays | dict(extra))
    return folder


def write_gguf_adapter(path, factors, architecture="llama"):
    """As llama.cpp's converter does: with its names, and its order of Q's and K's rows."""
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", ALPHA)
    for module, (a, b) in factors.items():
        if module.endswith("embed_tokens"):  # a table's factors change places
            a, b = b, a.T.copy()
        if module.endswith(("q_proj", "k_proj")):
            b = b.reshape(-1, 2, 16, RANK).swapaxes(1, 2).reshape(b.shape)
        writer.add_tensor(f"{names.get_name(module)}.weight.lora_a", a)
        writer.add_tensor(f"{names.get_name(module)}.weight.lora_b", b)
    return finish(writer, path)
