"""Imports point one way, so that each part can be read and changed without those above it."""

import re
from pathlib import Path

import pytest

import pyengine

SOURCE = Path(__file__).parents[1] / "pyengine"
# A part may import itself and the parts of later rows.
ORDER = [
    {"__init__", "__main__"},
    {"cli"},
    {"server"},
    {"model"},
    {"runtime", "conversion"},
    {"architectures", "sampling"},
    {"text"},
    {"checkpoints", "native"},
    {"errors", "version"},
]
RANK = {part: rank for rank, parts in enumerate(ORDER) for part in parts}
SIDEWAYS = {"runtime": {"conversion"}}
FRONT_ENDS = {"cli": {"cli", "server"}, "server": {"server"}}
IMPORT = re.compile(
    r"^\s*(?:(?:from|c?import) pyengine\.(\w+)|from pyengine import (\([^)]*\)|.*))", re.MULTILINE
)
FILES = sorted(path for path in SOURCE.rglob("*.p*") if path.suffix in (".py", ".pyx", ".pxd"))


def imported(path):
    """The names after `pyengine.` that a file imports, inside its functions too."""
    return set(re.findall(r"\w+", " ".join(map(" ".join, IMPORT.findall(path.read_text("utf-8"))))))


def allowed(part):
    if part in FRONT_ENDS:
        return FRONT_ENDS[part] | set(pyengine.__all__)
    return {part, *SIDEWAYS.get(part, ()), *(name for name in RANK if RANK[name] > RANK[part])}


def part_of(path):
    return Path(path.relative_to(SOURCE).parts[0]).stem


def test_every_part_has_its_place():
    assert set(map(part_of, FILES)) == RANK.keys()


@pytest.mark.parametrize("part", RANK)
def test_a_part_imports_only_what_lies_below_it(part):
    extra = {path.name: imported(path) - allowed(part) for path in FILES if part_of(path) == part}
    assert {name: names for name, names in extra.items() if names} == {}
