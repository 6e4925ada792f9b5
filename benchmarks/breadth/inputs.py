"""Text that differs from call to call, since every engine's caches flatter a repeated input."""

import string
import sysconfig
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from random import Random

from benchmarks.breadth.bench import Bench

_PROSE = " ".join(topics.values()).split()
_IDEOGRAPHS = [*map(chr, range(0x4E00, 0x5A00)), *map(chr, range(0x3041, 0x3094)), *"，。" * 150]
_CYRILLIC = [*map(chr, range(0x430, 0x450)), *" " * 5]


@cache
def _sources() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text("utf-8") for file in files)


def prose(words: int, random: Random) -> str:
    start = random.randrange(len(_PROSE) - words)
    return " ".join(_PROSE[start : start + words])


def code(size: int, random: Random) -> str:
    start = random.randrange(len(_sources()) - size)
    return _sources()[start : start + size]


def cjk(size: int, random: Random) -> str:
    return "".join(random.choices(_IDEOGRAPHS, k=size // 3))


def word(size: int, random: Random) -> str:
    return "".join(random.choices(string.ascii_lowercase, k=size))


def numbers(size: int, random: Random) -> str:
    return "".join(random.choices(string.digits + " ,.", k=size))


def mixed(size: int, random: Random) -> str:
    """About `size` bytes of prose, code, CJK, made-up Cyrillic words and one very long word."""
    tenth = size // 10
    cyrillic = "".join(random.choices(_CYRILLIC, k=tenth // 2))
    parts = prose(tenth // 2, random), code(3 * tenth, random), cjk(2 * tenth, random), cyrillic
    return "\n".join([*parts, word(tenth, random)])


def tokens(bench: Bench, count: int, random: Random) -> list[int]:
    return random.choices(range(300, 20_000), k=count)


def sentences(bench: Bench, count: int, random: Random) -> list[str]:
    return [prose(random.randint(6, 14), random) for _ in range(count)]


def messages(bench: Bench, count: int, random: Random, words: int = 20) -> list[dict[str, str]]:
    roles = ["system", *["user", "assistant"] * count][:count]
    return [{"role": role, "content": prose(words, random)} for role in roles]
