"""The share of JSON Schema's public test suite for which a model gives back a valid value.

python -m benchmarks.schemas MODEL JSON-Schema-Test-Suite/tests/draft2020-12

A schema counts if the suite has a valid instance of it and it refers to no other document. The
model is asked once, at temperature 0, and is not shown the schema. jsonschema judges its value.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema
import referencing

import pyengine

PROMPT = "Write one short JSON value."


def satisfiable_schemas(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for path in sorted(folder.glob("*.json")):
        for group in json.loads(path.read_text("utf-8")):
            if isinstance(group["schema"], dict) and any(test["valid"] for test in group["tests"]):
                yield f"{path.stem}: {group['description']}", group["schema"]


def outcome(model: pyengine.Model, schema: dict[str, Any]) -> str:
    try:
        reply = model.chat(PROMPT, schema=schema, temperature=0, max_tokens=100)
    except pyengine.InvalidReplyError:
        return "failed its check"
    except (ValueError, pyengine.Error) as error:
        return "remote" if "no other document" in str(error) else "refused"
    if reply.finish_reason != "stop":
        return "cut off"
    judge = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
    try:
        return "valid" if judge.is_valid(reply.parsed) else "invalid, yet returned"
    except re.error:
        return "a pattern that jsonschema cannot read"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("suite", type=Path)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    counts: Counter[str] = Counter()
    with pyengine.load(arguments.model, threads=arguments.threads) as model:
        for name, schema in satisfiable_schemas(arguments.suite):
            result = outcome(model, schema)
            counts[result] += 1
            if result not in ("valid", "remote"):
                print(f"{result}: {name}")
    remote = counts.pop("remote", 0)
    for result, count in counts.most_common():
        print(f"{count:4} {count / counts.total():6.1%} {result}")
    print(f"{remote:4} left out for their remote references")


if __name__ == "__main__":
    main()
