"""Loading, reading and saving models."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from random import Random
from typing import Any

import gguf
import numpy as np

import pyengine
from benchmarks.breadth.bench import Bench
from benchmarks.breadth.case import TRANSFORMERS, Case, counted, named
from benchmarks.engines import OURS, PEER
from pyengine.conversion.recipes import RECIPES

PROMPT = [300, 301]


def our_reply(bench: Bench, tokens: int, path: Path | None = None, **settings: Any) -> None:
    with bench.load(path, **settings) as model:
        if tokens:
            model.generate(PROMPT, max_tokens=tokens, ignore_eos=True, speculate=False)


def llama_reply(bench: Bench, tokens: int, path: Path | None = None, **settings: Any) -> None:
    with closing(bench.load_llama(path, **settings)) as llama:
        list(zip(range(tokens), llama.generate(PROMPT), strict=False))


def torch_reply(bench: Bench, tokens: int) -> None:
    bench.load_hub_tokenizer()
    model = bench.load_torch("auto")
    if tokens:
        model.generate(bench.torch.tensor([PROMPT]), min_new_tokens=tokens, max_new_tokens=tokens)


def our_convert(bench: Bench, source: Path, kind: str) -> None:
    pyengine.convert(source, bench.folder / "ours.gguf", quantize=kind, threads=bench.threads)


def llama_quantize(bench: Bench, source: Path, kind: str | None) -> Path:
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    out = bench.folder / "theirs.gguf"
    options.nthread = bench.threads
    options.only_copy = kind is None
    options.allow_requantize = True
    options.ftype = RECIPES[kind or "F16"].file_type
    if llama_cpp.llama_model_quantize(bytes(source), bytes(out), options):
        raise SystemExit(f"llama.cpp cannot rewrite {source}.")
    return out


def touch(arrays: Iterable[Any]) -> None:
    """Read a value of each page, since a mapping that nobody reads costs nothing."""
    for array in arrays:
        np.asarray(array).reshape(-1)[::1024].copy()


def with_fresh_memory(bench: Bench, size: str, random: Random) -> None:
    """A program reads its weights once, so it finds no pages that an earlier call has freed."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def new_folder(bench: Bench, size: str, random: Random) -> Path:
    """So that every file is written, and none has to be deleted first."""
    shutil.rmtree(folder := bench.folder / "saved", ignore_errors=True)
    return folder


def our_floats(path: Path) -> None:
    with pyengine.open_checkpoint(path) as checkpoint:
        touch(checkpoint.tensors[name].floats() for name in checkpoint.tensors)


def gguf_floats(path: Path) -> None:
    tensors = gguf.GGUFReader(path).tensors
    touch(gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors)


def our_state(path: Path) -> None:
    with pyengine.open_checkpoint(path) as checkpoint:
        touch(checkpoint.state_dict().values())


def sync(*paths: Path) -> None:
    """pyengine returns once its files are on the disk. The peers leave that to the caller."""
    for path in paths:
        with path.open("r+b") as stream:
            os.fsync(stream.fileno())


def torch_save(bench: Bench, folder: Path) -> None:
    bench.torch_model_as_stored.save_pretrained(folder)
    bench.hub_tokenizer.save_pretrained(folder)
    sync(*folder.iterdir())


def safetensors_state(bench: Bench, _: None) -> None:
    from safetensors import safe_open

    with safe_open(bench.safetensors, "pt") as file:
        touch([file.get_tensor(name).to(bench.torch.float32) for name in file.offset_keys()])


def torch_state(bench: Bench, _: None) -> None:
    state = bench.torch.load(bench.pickled, mmap=True)
    touch([tensor.float() for tensor in state.values()])


WHOLE = named("all tensors")
CASES = [
    Case(
        "load, generate, close: GGUF", counted("token", 0, 1), {OURS: our_reply, PEER: llama_reply}
    ),
    Case(
        "load, generate, close: safetensors",
        counted("token", 0, 1),
        {OURS: lambda bench, count: our_reply(bench, count, bench.hub), TRANSFORMERS: torch_reply},
    ),
    Case(
        "load(lora=), generate",
        counted("token", 1, 64),
        {
            OURS: lambda bench, count: our_reply(bench, count, lora=bench.adapter),
            PEER: lambda bench, count: llama_reply(bench, count, lora_path=str(bench.adapter)),
        },
    ),
    Case(
        "load(quantize=), generate",
        named("Q8_0", "Q4_K_M"),
        {
            OURS: lambda bench, kind: our_reply(bench, 1, bench.converted("F16"), quantize=kind),
            PEER: lambda bench, kind: llama_reply(
                bench, 1, llama_quantize(bench, bench.converted("F16"), kind)
            ),
        },
    ),
    Case(
        "state_dict of safetensors",
        WHOLE,
        {
            OURS: lambda bench, _: our_state(bench.safetensors),
            "safetensors": safetensors_state,
        },
        with_fresh_memory,
    ),
    Case(
        "state_dict of PyTorch",
        WHOLE,
        {OURS: lambda bench, _: our_state(bench.pickled), "torch.load": torch_state},
        with_fresh_memory,
    ),
    Case(
        "open_checkpoint, floats of Q4_K_M",
        WHOLE,
        {
            OURS: lambda bench, _: our_floats(bench.converted("Q4_K_M")),
            "gguf": lambda bench, _: gguf_floats(bench.converted("Q4_K_M")),
        },
    ),
    Case(
        "convert, fsync",
        named("F16", "Q4_0"),
        {
            OURS: lambda bench, kind: our_convert(bench, bench.path, kind),
            PEER: lambda bench, kind: sync(llama_quantize(bench, bench.path, kind)),
        },
    ),
    Case(
        "convert from Q4_K_M, fsync",
        named("F16", "Q4_0"),
        {
            OURS: lambda bench, kind: our_convert(bench, bench.converted("Q4_K_M"), kind),
            PEER: lambda bench, kind: sync(llama_quantize(bench, bench.converted("Q4_K_M"), kind)),
        },
    ),
    Case(
        "save, fsync",
        named("GGUF"),
        {
            OURS: lambda bench, _: bench.model.save(bench.folder / "ours.gguf"),
            PEER: lambda bench, _: sync(llama_quantize(bench, bench.path, None)),
        },
    ),
    Case(
        "save, fsync",
        named("safetensors"),
        {
            OURS: lambda bench, folder: bench.hub_model.save(folder / "model.safetensors"),
            TRANSFORMERS: torch_save,
        },
        new_folder,
    ),
]
