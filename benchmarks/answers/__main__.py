"""How often a model's answers are right: extraction, tool use and classification.

python -m benchmarks.answers MODEL.gguf [--engine llama-cpp-python] [--only JOB ...]
"""

import argparse
import json
from pathlib import Path

from benchmarks.answers import classification, extraction, tool_use
from benchmarks.answers.engines import ENGINES
from benchmarks.answers.marks import table

JOBS = {
    "typed": extraction.typed,
    "strings": extraction.as_strings,
    "tools": tool_use.requests,
    "results": tool_use.after_results,
    "classify": classification.classify,
    "choose": classification.choose,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--engine", choices=ENGINES, default="pyengine")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS), metavar="JOB")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--answers", type=Path, help="a file to append each answer to, as JSON")
    arguments = parser.parse_args()

    engine = ENGINES[arguments.engine](arguments.model, arguments.threads)
    print("| Measure | Cases | Count |\n|---|---|---|")
    for job in arguments.only:
        marks = list(JOBS[job](engine))
        print(table(marks), flush=True)
        if arguments.answers:
            with arguments.answers.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(mark._asdict()) + "\n" for mark in marks)


if __name__ == "__main__":
    main()
