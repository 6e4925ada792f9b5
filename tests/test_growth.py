"""Ten times the input takes about ten times the work. Calls are counted, since clocks are noisy."""

import sys
import tracemalloc

import numpy as np
import pytest
from support.containers import torch_bytes, write_gguf, written
from support.forms import SMALL
from support.megatron import write_nemo, zarr_members
from support.models import tiny_model, write_safetensors
from support.runtime import load, random_tokens
from support.vocabularies import CHATML, MERGES, byte_level_metadata, tokenizer_of

from pyengine import open_checkpoint
from pyengine.runtime.engine import engine
from pyengine.text import ChatTemplate, ReplyText

TOKENIZER = tokenizer_of(byte_level_metadata())


def prompt(size, folder):
    text = "".join(f"one two {index} " for index in range(size))
    return lambda: tokenizer_of(byte_level_metadata()).encode(text)  # which knows no words yet


def stop_list(size, folder):
    def reply():
        text = ReplyText(TOKENIZER, stop=[f"two {index}" for index in range(size)])
        return [text.push(token) for token in TOKENIZER.encode("one two " * 3)]

    return reply


def messages(size, folder):
    chat = [{"role": "user", "content": f"<one> {index}"} for index in range(size)]
    template = ChatTemplate(TOKENIZER, CHATML)
    template.render("compile it")
    return lambda: template.render(chat)


def added_tokens(size, folder):
    added = [f"<word{index}>" for index in range(size)]
    return lambda: tokenizer_of(byte_level_metadata(user_defined=added)).encode("one <word7>")


def vocabulary(size, folder):
    """Each number is a token, merged from a shorter one and a digit."""
    metadata, numbers = byte_level_metadata(), [*map(str, range(10, 10 + size))]
    metadata["tokenizer.ggml.tokens"] += numbers
    metadata["tokenizer.ggml.token_type"] += [1] * size
    metadata["tokenizer.ggml.merges"] = [*MERGES, *(f"{n[:-1]} {n[-1]}" for n in numbers)]
    return lambda: tokenizer_of(metadata).encode("one 12345")


def prefill(size, folder):
    source = tiny_model("llama", folder, max_position_embeddings=2**16, **SMALL)

    def reply():
        with load(source) as model:
            return model.generate(random_tokens(size), max_tokens=2)

    return reply


def tensors_in(write):
    def task(size, folder):
        arrays = {f"t{number}": np.ones(8, "f4") for number in range(size)}
        write(path := folder / f"{size}.bin", arrays)
        return lambda: open_checkpoint(path).close()

    return task


def write_torch(path, arrays):
    written(path, torch_bytes(arrays))


def write_zarr(path, arrays):
    write_nemo(path, {"x": 1}, zarr_members(arrays))


# Each with the smaller of its two sizes.
TASKS = {
    "prompt": (prompt, 300),
    "prefill": (prefill, 500),
    "stop list": (stop_list, 100),
    "messages": (messages, 100),
    "added tokens": (added_tokens, 1000),
    "vocabulary": (vocabulary, 15_000),
    "gguf": (tensors_in(write_gguf), 300),
    "safetensors": (tensors_in(write_safetensors), 300),
    "pytorch": (tensors_in(write_torch), 30),
    "zarr": (tensors_in(write_zarr), 15),
}


def cost(work):
    """Calls of Python's and C's functions, and the peak of memory."""
    calls = 0

    def count(*event):
        nonlocal calls
        calls += 1

    tracemalloc.start()
    engine.call(lambda: sys.setprofile(count))  # the thread that runs models
    sys.setprofile(count)
    try:
        work()
        return calls, tracemalloc.get_traced_memory()[1]
    finally:
        sys.setprofile(None)
        engine.call(lambda: sys.setprofile(None))
        tracemalloc.stop()


@pytest.mark.parametrize(("task", "size"), TASKS.values(), ids=TASKS)
def test_work_and_memory_grow_in_proportion(task, size, tmp_path):
    works = [task(times * size, tmp_path) for times in (1, 10)]
    works[1]()  # imports, and growth of Python's own tables
    usual, large = map(cost, works)
    assert large[0] > 1.5 * usual[0] or large[1] > 1.5 * usual[1]  # the size matters at all
    assert large[0] < 15 * usual[0]
    assert large[1] < 15 * usual[1] + 200_000
