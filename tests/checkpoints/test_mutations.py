"""A small model with a few bytes changed generates, or is refused with one of our errors."""

import random
import re

import pytest
from support.containers import read_hub, torch_bytes, write_gpt2_ggml, write_llama_ggml, written
from support.megatron import megatron_model, rank_members, write_nemo, zarr_members
from support.models import tiny_model

import pyengine

ROUNDS = 100
SMALL = {"head_dim": None, "hidden_size": 32, "intermediate_size": 32}
STRUCTURE = re.compile(rb'[\w./"{}:, \[\]-]{6,}')  # names and settings, as opposed to weights


def hub_file(name):
    return lambda folder: (folder, folder / name)


def as_gguf(folder):
    path = pyengine.convert(folder, folder / "m.gguf", quantize="Q8_0")
    return path, path


def as_ggml(folder):
    path = write_llama_ggml(folder / "m.bin", folder, dtype="Q8_0")
    return path, path


def as_gpt2_ggml(folder):
    path = write_gpt2_ggml(folder / "m.bin", tiny_model("gpt2", folder / "gpt2", n_embd=32))
    return path, path


def as_pytorch(old):
    def write(folder):
        path = written(folder / "pytorch_model.bin", torch_bytes(read_hub(folder)[1], old=old))
        (folder / "model.safetensors").unlink()
        return folder, path

    return write


def as_nemo(members):
    def write(folder):
        settings, arrays, tokenizer = megatron_model(folder)
        path = write_nemo(folder / "m.nemo", settings, members(settings, arrays) | tokenizer)
        return path, path

    return write


# Each gives what to load, and the file to change.
FORMS = {
    "gguf": as_gguf,
    "ggml": as_ggml,
    "gpt2 ggml": as_gpt2_ggml,
    "safetensors": hub_file("model.safetensors"),
    "config": hub_file("config.json"),
    "tokenizer": hub_file("tokenizer.json"),
    "tokenizer config": hub_file("tokenizer_config.json"),
    "pytorch": as_pytorch(old=False),
    "old pytorch": as_pytorch(old=True),
    "nemo ranks": as_nemo(lambda settings, arrays: rank_members(settings, arrays, 2, 2)),
    "nemo zarr": as_nemo(lambda settings, arrays: zarr_members(arrays)),
}


def mutations(content, count):
    """Changes fall in or just after readable text, where a file keeps its sizes and types."""
    chance, spans = random.Random(0), [found.span() for found in STRUCTURE.finditer(content)]
    for _ in range(count):
        changed = bytearray(content)
        for start, end in chance.choices(spans, k=chance.randint(1, 2)):
            at = min(chance.randrange(start, end + 24), len(content) - 1)
            similar = (
                chance.choice(b"0123456789-") if chr(content[at]).isdigit() else content[at] ^ 1
            )
            changed[at] = chance.choice([similar, similar, 0, 255, chance.randrange(256)])
        yield changed


@pytest.mark.parametrize("form", FORMS)
def test_a_changed_model_generates_or_is_refused(form, tmp_path):
    source, path = FORMS[form](tiny_model("llama", tmp_path, **SMALL))
    original, refused = path.read_bytes(), []
    for content in [original, *mutations(original, ROUNDS)]:
        path.write_bytes(content)
        try:
            with pyengine.load(source, threads=1) as model:
                model.generate("Hello there", max_tokens=2, seed=0)
        except pyengine.Error:
            refused.append(content)
    assert refused and original not in refused
