"""Ten times the input takes about ten times the work. Calls are counted, since clocks are noisy."""

import sys
import tracemalloc

import pytest
from support.containers import gguf_bytes, written
from support.vocabularies import CHATML, byte_level_metadata, tokenizer_of

from pyengine import open_checkpoint
from pyengine.text import ChatTemplate, ReplyText

TOKENIZER = tokenizer_of(byte_level_metadata())


def prompt(size, folder):
    return lambda: TOKENIZER.encode("".join(f"one two {index} " for index in range(size)))


def one_word(size, folder):
    return lambda: TOKENIZER.encode("theone" * size)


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


def vocabulary(size, folder):
    added = [f"<word{index}>" for index in range(10 * size)]
    return lambda: tokenizer_of(byte_level_metadata(user_defined=added)).encode("one <word7>")


def tensors(size, folder):
    index = [(f"t{number}", (8,), 0, 32 * number) for number in range(size)]
    path = written(folder / f"{size}.gguf", gguf_bytes([], index, b"\1" * 32 * size))
    return lambda: open_checkpoint(path).close()


def cost(work):
    """Calls of Python's and C's functions, and the peak of memory."""
    calls = 0

    def count(*event):
        nonlocal calls
        calls += 1

    tracemalloc.start()
    sys.setprofile(count)
    try:
        work()
        return calls, tracemalloc.get_traced_memory()[1]
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


@pytest.mark.parametrize("task", [prompt, one_word, stop_list, messages, vocabulary, tensors])
def test_work_and_memory_grow_in_proportion(task, tmp_path):
    task(1, tmp_path)()  # imports
    usual, large = (cost(task(size, tmp_path)) for size in (100, 1000))
    assert usual[0] < large[0] < 15 * usual[0]
    assert large[1] < 15 * usual[1] + 200_000
