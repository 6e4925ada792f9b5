"""Real models and outside data. Tests that need what is missing here are skipped."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"
REPOSITORIES = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "olmo2-1b": "allenai/OLMo-2-0425-1B-Instruct",
    "smolvlm-256m": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "gpt2": "openai-community/gpt2",
}


def shared(relative):
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"needs ../shared/{relative}")
    return path


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")


@cache
def hub_folder(model):
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.safetensors", "merges.txt", "*.jinja"]
    return Path(
        snapshot_download(REPOSITORIES[model], allow_patterns=wanted, ignore_patterns=["onnx/*"])
    )


@cache
def gguf_file(model, kind):
    """A file written by the gguf package and quantized by llama.cpp, without pyengine."""
    if kind != "F16":
        program("llama-quantize")
    command = [sys.executable, shared("tools/make_gguf.py"), model, kind]
    return Path(os.fsdecode(subprocess.check_output(command).strip()))
