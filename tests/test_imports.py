"""Imports point one way, so that each part can be read and changed without those above it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.models import tiny_model

import pyengine

SOURCE = Path(__file__).parents[1] / "pyengine"
# A part may import itself and the parts of later rows.
ORDER = [
    {"__init__", "__main__"},
    {"cli"},
    {"server"},
    {"model"},
    {"tasks"},
    {"runtime"},
    {"library"},
    {"conversion"},
    {"architectures", "sampling"},
    {"text"},
    {"checkpoints"},
    {"native"},
    {"errors", "version"},
]
RANK = {part: rank for rank, parts in enumerate(ORDER) for part in parts}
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
    return {part, *(name for name in RANK if RANK[name] > RANK[part])}


def part_of(path):
    return Path(path.relative_to(SOURCE).parts[0]).stem


def test_every_part_has_its_place():
    assert set(map(part_of, FILES)) == RANK.keys()


@pytest.mark.parametrize("part", RANK)
def test_a_part_imports_only_what_lies_below_it(part):
    extra = {path.name: imported(path) - allowed(part) for path in FILES if part_of(path) == part}
    assert {name: names for name, names in extra.items() if names} == {}


UNNEEDED = [
    "asyncio", "gguf", "huggingface_hub", "jinja2", "llguidance", "pyengine.conversion",
    "pyengine.runtime.pipeline", "pyengine.tasks", "pyengine.runtime.store",
    "pyengine.sampling.schemas", "pyengine.text.from_hub", "pyengine.text.tools",
]  # fmt: skip


def modules_after(program):
    code = f"import sys, pyengine, pyengine.cli; {program}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_short_jobs_import_no_feature_that_they_do_not_use(tmp_path):
    path = tmp_path / "model.gguf"
    arguments = ["convert", str(tiny_model("llama", tmp_path / "source")), str(path)]
    assert "numpy" not in modules_after("pass")
    converting = modules_after(f"pyengine.cli.main({arguments})")
    assert converting.isdisjoint(["gguf", "pyengine.runtime", "tqdm"])
    running = modules_after(f"pyengine.load({str(path)!r}, threads=1).generate('a', max_tokens=1)")
    assert running.intersection(UNNEEDED) == set()
