import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.oracle
def test_a_question_is_answered_from_the_right_file(tmp_path):
    (tmp_path / "boiler.md").write_text("# Boiler\n\nIt is blue.\n\nThe valve opens at 7 bar.\n")
    (tmp_path / "garden.txt").write_text("Water the roses on Mondays.\n\nMow the lawn in May.\n")
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    question = "At what pressure does the valve open?"
    command = [sys.executable, ROOT / "examples/ask_folder.py", model, tmp_path, question]
    output = subprocess.check_output(command, encoding="utf-8")
    assert re.search(r"7 bar.*Sources: boiler\.md:5,", output, re.DOTALL)
