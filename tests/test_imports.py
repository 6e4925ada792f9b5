"""Imports point one way, so that each part can be read and changed without those above it."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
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
    {"vision"},
    {"architectures", "sampling"},
    {"text"},
    {"schemas"},
    {"checkpoints"},
    {"native"},
    {"arguments"},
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


def module_name(path):
    return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


def imports_that_run(node):
    """Those inside functions too, but not those that only a type checker sees."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_that_run(child)


def test_no_modules_import_each_other_in_a_cycle():
    modules = {module_name(path): path for path in FILES}
    graph = {name: set() for name, path in modules.items() if path.suffix == ".py"}
    for name, needed in graph.items():
        for statement in imports_that_run(ast.parse(modules[name].read_text("utf-8"))):
            origin = getattr(statement, "module", None)
            for alias in statement.names:
                whole = f"{origin}.{alias.name}" if origin else alias.name
                needed.add(whole if whole in modules else origin)
    TopologicalSorter(graph).prepare()  # which raises, naming a cycle


UNNEEDED = [
    "asyncio", "gguf", "huggingface_hub", "jinja2", "llguidance", "jsonschema", "pydantic", "regex",
    "filelock", "pyengine.checkpoints.hub", "pyengine.conversion",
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
    assert converting.isdisjoint(["gguf", "pyengine.model", "tqdm"])
    running = modules_after(f"pyengine.load({str(path)!r}, threads=1).generate('a', max_tokens=1)")
    assert running.intersection(UNNEEDED) == set()
