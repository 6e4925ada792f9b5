import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.models import tiny_model

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    model = tiny_model("llama", tmp_path_factory.mktemp("model"), max_position_embeddings=2048)

    def output(name, *arguments):
        command = [sys.executable, "-X", "utf8", EXAMPLES / name, model, *arguments]
        return subprocess.check_output(command, encoding="utf-8", timeout=60)

    return output


def test_extract(run):
    assert re.fullmatch(r"Order\(product=.*, postcode='\d{5}'\)\n", run("extract.py"))


def test_route(run):
    assert (
        len(re.findall(r"^(billing|shipping|repairs|a person) +\d+%", run("route.py"), re.M)) == 3
    )


def test_tool_loop(run):
    assert re.match(r"temperature\(\{'room': '\w+'\}\) -> .*celsius", run("tool_loop.py"))


def test_a_document_is_read_once_for_two_processes(run, tmp_path):
    document = tmp_path / "manual.txt"
    document.write_text("".join(f"Valve {n} opens at {n * 7} bar.\n" for n in range(40)))

    def ask(question):
        output = run("ask_document.py", document, question, tmp_path / "cache")
        return map(int, re.search(r"(\d+) of (\d+) tokens were already read", output).groups())

    assert next(ask("When does valve 3 open?")) == 0
    cached, total = ask("Which valve opens last?")
    assert cached > 0.85 * total


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_without_arguments_says_how_to_run_it(example):
    result = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and f"python examples/{example.name} MODEL" in result.stderr
