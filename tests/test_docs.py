"""The examples of the README and docs/ run as written, with tiny models under their names."""

import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import pytest
from support.adapters import random_factors, write_gguf_adapter, write_peft
from support.cluster import finished, needs_mpi
from support.containers import read_hub
from support.encoders import write_encoder
from support.forms import FORMS, SMALL
from support.frontends import serving
from support.models import tiny_model, write_safetensors
from support.pictures import drawing, tiny_seeing_model

import pyengine
from pyengine.architectures.families import qwen3
from pyengine.cli import loading, main
from pyengine.sampling import Sampler

ROOT = Path(__file__).parents[1]


def blocks(language):
    return {
        f"{page.name}-{number}": code
        for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
        for number, code in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S), 1
        )
    }


EXAMPLES = blocks("python")
# Left out are those under mpiexec, which name other hosts, those with a placeholder, and those
# on the caches, which tests/library runs against a hub of its own.
COMMANDS = re.findall(
    r"^(?!mpiexec|.* MODEL)(?:.* )?pyengine (?!pull|list|rm)(.*)",
    "".join(blocks("sh").values()),
    re.M,
)


def take(mark):
    """The one example with `mark` in it, which a test of its own deals with."""
    [name] = [name for name, code in EXAMPLES.items() if mark in code]
    return EXAMPLES.pop(name)


CLIENT, CLUSTER, FAMILY = take("OpenAI("), take("COMM_WORLD"), take("FAMILY = Family(")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A hub id is a path where its folder exists, so nothing is fetched."""
    root = tmp_path_factory.mktemp("files")
    gpt2 = tiny_model("gpt2", root / "openai-community/gpt2")
    as_published = {k.removeprefix("transformer."): v for k, v in read_hub(gpt2)[1].items()}
    write_safetensors(gpt2 / "model.safetensors", as_published)
    for size, quantize in ("135M", "Q8_0"), ("360M", "Q8_0"), ("1.7B", "Q4_K_M"):
        folder = tiny_model("llama", root / f"HuggingFaceTB/SmolLM2-{size}-Instruct")
        pyengine.convert(folder, folder / f"{quantize}.gguf", quantize=quantize)
    folder = tiny_model("llama", root / "a/hub-folder", max_position_embeddings=2048)
    for name in ("model.gguf", "base.gguf"):
        pyengine.convert(folder, root / name)
    seeing = tiny_seeing_model("smolvlm", root / "HuggingFaceTB/SmolVLM-256M-Instruct")
    pyengine.convert(seeing, root / "vision.gguf")
    drawing().save(root / "photo.jpg")
    write_peft(root / "my-adapter", random_factors("llama"))
    write_gguf_adapter(root / "style.gguf", random_factors("llama"))
    older = {
        "llama.nemo": "nemo zarr",
        "codellama.ggml": "ggml",
        "llama-2-7b.ggmlv3.q4_0.bin": "ggml",
    }
    for name, form in older.items():
        path, _ = FORMS[form](tiny_model("llama", tmp_path_factory.mktemp("form"), **SMALL))
        path.rename(root / name)
    encoders = {
        "sentence-transformers/all-MiniLM-L6-v2": "bert",
        "cross-encoder/ms-marco-MiniLM-L6-v2": "bert-reranker",
    }
    for name, kind in encoders.items():
        encoder = write_encoder(root / name, kind)
        pyengine.convert(encoder, encoder / "Q8_0.gguf", quantize="Q8_0")
    return root


@pytest.fixture
def model(files, tmp_path, monkeypatch):
    """The reader's model and folder. Random weights would not end a string or a reply unaided."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    for home in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(home, str(tmp_path))
    tokenizer, sample = pyengine.load_tokenizer("model.gguf"), Sampler.sample
    endings = [*tokenizer.encode('"'), *tokenizer.encode("}"), tokenizer.eos]

    def briefly(self, logits, reply, mask=None):
        logits = logits.copy()
        logits[endings] += len(reply)
        return sample(self, logits, reply, mask)

    monkeypatch.setattr(Sampler, "sample", briefly)
    with pyengine.load(files / "model.gguf", threads=1) as model:
        yield model


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, model, files):
    with pyengine.load(files / "model.gguf", quantize="Q8_0", threads=1) as small:
        taken_for_granted = {
            "pyengine": pyengine,
            "dataclass": dataclass,
            "Annotated": Annotated,
            "Literal": Literal,
            "model": model,
            "original": model,
            "small": small,
            "messages": [{"role": "user", "content": "Is it raining in Oslo?"}],
            "text": "The parcel is late.",
            "texts": ["The parcel is late.", "I was charged twice."],
            "labels": ["billing", "shipping"],
        }
        exec(compile(EXAMPLES[name], name, "exec"), {"__name__": "__main__"} | taken_for_granted)


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_runs(line, model, monkeypatch, capsys):
    """`serve` only reads its flags: the examples' addresses and ports are not ours to take."""
    monkeypatch.setattr("pyengine.cli.serve.run", print)
    monkeypatch.setattr("sys.stdin", None)
    monkeypatch.setenv("PYENGINE_MODEL", loading.DEFAULT_MODEL)
    if line.startswith("perplexity"):
        shutil.copy("model.gguf", "small.gguf")
        Path("text.txt").write_text("The parcel is late.")
    assert main(shlex.split(line, comments=True)) == 0
    assert any(capsys.readouterr())


def test_the_client_gets_a_reply(model):
    names = {}
    with serving(model) as url:
        exec(re.sub(r"http://[\d.:]+", url, CLIENT), names)
    assert names["reply"].choices[0].finish_reason == "stop"


@needs_mpi
def test_the_cluster_lists_its_stages(model):
    status, output, errors = finished("-n", 2, sys.executable, "-X", "utf8", "-c", CLUSTER)
    assert (status, errors) == (0, "")
    assert re.findall(r"^(\d) \S+ \[\d\] \d+$", output, re.M) == ["0", "1"]


def test_the_family_is_quoted_in_full():
    assert Path(qwen3.__file__).read_text(encoding="utf-8").endswith(f"\n\n\n{FAMILY}")
