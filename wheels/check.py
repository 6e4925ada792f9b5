"""Installs the last commit in each of three ways, and asks each installation a question.

Usage: python wheels/check.py [MODEL]   (default: the command's own default model)
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import venv
import zipfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
LARGEST_WHEEL = 5_000_000  # bytes
QUESTION, ANSWER = "What is the capital of France?", "Paris"
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command: str | Path, folder: Path, path: str | Path = os.environ["PATH"]) -> str:
    environment = CLEAN | {"PATH": str(path)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def check_wheel(wheel: Path) -> None:
    size = wheel.stat().st_size
    print(f"{wheel.name}: {size / 1e6:.2f} MB")
    if size >= LARGEST_WHEEL:
        sys.exit(f"The wheel must be under {LARGEST_WHEEL:,} bytes.")
    with zipfile.ZipFile(wheel) as archive:
        if not any(".libs/libgomp" in name for name in archive.namelist()):
            sys.exit("The wheel does not bundle OpenMP.")


def check_installation(folder: Path, source: str, model: str | None) -> None:
    venv.create(folder, with_pip=True)
    programs = folder / "bin"
    # For a wheel, PATH holds no compiler.
    path = programs if source.endswith(".whl") else os.environ["PATH"]
    began = time.monotonic()
    run(programs / "pip", "install", "--no-cache-dir", source, folder=folder, path=path)
    seconds = time.monotonic() - began

    choice = ["--model", model] if model else []
    command = ["pyengine", "run", *choice, "--temperature=0", "--max-tokens=16", QUESTION]
    reply = run(*command, folder=folder, path=programs)
    print(f"{folder.name}: installed in {seconds:.0f} s, dependencies included; said {reply!r}")
    if ANSWER not in reply:
        sys.exit(f"The reply lacks {ANSWER!r}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a hub id or an absolute path")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        run("git", "clone", PROJECT, "checkout", folder=work)
        began = time.monotonic()
        run(work / "checkout/wheels/build.sh", work / "built", folder=work)
        print(f"Built and repaired in {time.monotonic() - began:.0f} s on {os.cpu_count()} cores")

        [wheel], [sdist] = work.glob("built/*.whl"), work.glob("built/*.tar.gz")
        check_wheel(wheel)
        check_installation(work / "wheel", str(wheel), model)
        check_installation(work / "sdist", str(sdist), model)
        check_installation(work / "git", f"git+{(work / 'checkout').as_uri()}", model)


if __name__ == "__main__":
    main()
