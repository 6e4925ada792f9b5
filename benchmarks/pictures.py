"""From a picture to the first token beside llama-cpp-python, and the encoder beside ONNX Runtime.

python -m benchmarks.pictures

It converts SmolVLM-256M once, into `--folder`, and both engines read those files. ONNX Runtime gets
transformers' encoder, exported and quantized to int8 as its documentation says. Needs torch,
transformers, onnx and onnxruntime.
"""

import argparse
import base64
import io
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from PIL import Image, ImageDraw

import pyengine
from benchmarks.engines import open_peer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TILE = 512
TILE_TOKENS = 64  # more than all the text of a prompt here
CASES = {"one tile": ((TILE, TILE), "low"), "fully tiled": ((1600, 1200), "high")}


def drawing(size: tuple[int, int]) -> Image.Image:
    colours = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    image = Image.fromarray(colours).resize(size)
    ImageDraw.Draw(image).text((40, 40), "Platform 9\nNo entry", "black", font_size=size[1] // 6)
    return image


def question(image: Image.Image, detail: str) -> list[Any]:
    image.save(stream := io.BytesIO(), "JPEG", quality=90)
    url = f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}"
    picture = {"type": "image_url", "image_url": {"url": url, "detail": detail}}
    return [{"role": "user", "content": [picture, {"type": "text", "text": "What does it say?"}]}]


def best_seconds(work: Callable[[], object], rounds: int) -> float:
    def seconds() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return min(seconds() for _ in range(rounds))


def converted(source: Path, folder: Path, quantize: str) -> tuple[Path, dict[str, Path]]:
    """The model, and its projector for each `detail`.

    llama.cpp has no `detail`, but does not enlarge a picture if the projector states no longest
    edge. Even then it encodes a lone tile twice, so there is also a ratio for each tile.
    """
    path = folder / f"smolvlm-{quantize}.gguf"
    projectors = {
        "high": folder / f"mmproj-{path.name}",
        "low": folder / f"one-tile-{quantize}.bin",
    }
    if not projectors["low"].exists():
        pyengine.convert(source, path, quantize=quantize)
        content = projectors["high"].read_bytes()
        projectors["low"].write_bytes(content.replace(b"preproc_image", b"unknown_image", 1))
    return path, projectors


def our_first_token(
    path: Path, projector: Path, messages: list[Any], threads: int, rounds: int
) -> tuple[float, int]:
    with pyengine.load(path, projector=projector, threads=threads) as model:
        ask = partial(model.chat, messages, max_tokens=1, cache=False)
        return best_seconds(ask, rounds), len(model.render(messages)) // TILE_TOKENS


def peer_first_token(
    path: Path,
    projector: Path,
    messages: list[Any],
    threads: int,
    rounds: int,
    *,
    flash_attention: bool,
) -> tuple[float, int]:
    """Its handler keeps nothing from call to call. It logs to standard error regardless."""
    from llama_cpp.llama_chat_format import MTMDChatHandler

    handler = MTMDChatHandler(str(projector), verbose=False)
    model = open_peer(path, threads, n_ctx=2048, chat_handler=handler, flash_attn=flash_attention)
    model.create_chat_completion([{"role": "user", "content": "Hi"}], max_tokens=1)  # loads it
    seconds = best_seconds(partial(model.create_chat_completion, messages, max_tokens=1), rounds)
    tokens = model.n_tokens
    model.close()
    return seconds, tokens // TILE_TOKENS


def compare_first_tokens(source: Path, args: argparse.Namespace) -> None:
    print("| Picture | Type | pyengine | Tiles | llama-cpp-python | Tiles | Ratio | A tile |")
    print("|---|---|---|---|---|---|---|---|")
    for quantize in args.types:
        flash_attention = [False, True]
        path, projectors = converted(source, args.folder, quantize)
        for case, (size, detail) in CASES.items():
            trial = (path, projectors[detail], question(drawing(size), detail), args.threads)
            rounds = args.rounds if case == "one tile" else 1
            ours, our_tiles = our_first_token(*trial, rounds + 1)
            peers = {
                each: peer_first_token(*trial, rounds, flash_attention=each)
                for each in flash_attention
            }
            flash_attention = [min(peers, key=peers.__getitem__)]  # the long case takes the faster
            theirs, their_tiles = peers[flash_attention[0]]
            per_tile = (theirs / their_tiles) / (ours / our_tiles)
            print(
                f"| {case} | {quantize} | {ours:.2f} s | {our_tiles} | {theirs:.2f} s "
                f"| {their_tiles} | {theirs / ours:.1f}x | {per_tile:.1f}x |",
                flush=True,
            )


def exported(source: Path, folder: Path) -> dict[str, Path]:
    paths = {"float32": folder / "encoder.onnx", "int8": folder / "encoder-int8.onnx"}
    if paths["int8"].exists():
        return paths
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from transformers import AutoModel

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            whole = AutoModel.from_pretrained(source, dtype="float32", attn_implementation="eager")
            self.tower = whole.vision_model
            self.connector = whole.connector

        def forward(self, pixels: torch.Tensor) -> Any:
            tables = self.tower.embeddings
            patches = tables.patch_embedding(pixels).flatten(2).transpose(1, 2)
            hidden = self.tower.encoder(patches + tables.position_embedding.weight)[0]
            return self.connector(self.tower.post_layernorm(hidden))

    example = (torch.zeros(1, 3, TILE, TILE),)
    torch.onnx.export(Encoder(), example, paths["float32"], input_names=["pixels"], dynamo=False)
    quantize_dynamic(paths["float32"], paths["int8"], op_types_to_quantize=["MatMul"])
    return paths


def compare_encoders(source: Path, args: argparse.Namespace) -> None:
    import onnxruntime

    from pyengine.architectures import describe
    from pyengine.vision.encoder import Encoder
    from pyengine.vision.projector import describe_projector

    tile = np.asarray(drawing((TILE, TILE)))
    pixels = {"pixels": tile.transpose(2, 0, 1)[None] / np.float32(127.5) - 1}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = args.threads
    encoders: dict[str, Callable[[], Any]] = {}
    for kind, path in exported(source, args.folder).items():
        session = onnxruntime.InferenceSession(path, options)
        encoders[f"ONNX Runtime {kind}"] = partial(session.run, None, pixels)
    for quantize in args.types:
        path, projectors = converted(source, args.folder, quantize)
        network = describe(pyengine.open_checkpoint(path))
        tower = pyengine.open_checkpoint(projectors["high"])
        encoder = Encoder(describe_projector(tower, network), args.threads)
        encoders[f"pyengine {quantize}"] = partial(encoder.encode, tile)

    def unit_rows(name: str) -> NDArray[Any]:
        rows = np.squeeze(encoders[name]())
        return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True))

    print("\n| Encoder | One tile | Least cosine |\n|---|---|---|")
    truth = unit_rows("ONNX Runtime float32")
    for name, encode in encoders.items():
        cosine = (truth * unit_rows(name)).sum(axis=1).min()
        print(f"| {name} | {best_seconds(encode, args.rounds):.2f} s | {cosine:.4f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/pyengine-benchmarks")
    parser.add_argument("--types", nargs="+", default=["Q8_0"], help="such as Q8_0 F16")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["first-token", "encoder"])
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    source = Path(snapshot_download(MODEL, ignore_patterns=["onnx/*"]))
    if args.only != "encoder":
        compare_first_tokens(source, args)
    if args.only != "first-token":
        compare_encoders(source, args)


if __name__ == "__main__":
    main()
