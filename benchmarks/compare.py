"""Prefill and decode on any GGUF files, beside llama-cpp-python.

python -m benchmarks.compare MODEL.gguf ... [--prefill 512] [--decode-after 1]
"""

import argparse
from collections import defaultdict
from pathlib import Path

from benchmarks.engines import INTERFACES, OURS, Work, geometric_mean, side_by_side


def add_common_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    parser.add_argument("--ik-bench", type=Path, help="ik_llama.cpp's llama-bench, as a peer")


def show(path: Path, work: Work, speeds: dict[str, float]) -> None:
    peers = [f"{name} {speed:7.1f} {speeds[OURS] / speed:5.2f}x" for name, speed in speeds.items()]
    print(f"{path.stem:28}{work!s:19}{speeds[OURS]:7.1f} tokens/s ", *peers[1:], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--prefill", nargs="*", type=int, default=[512], metavar="TOKENS")
    parser.add_argument("--decode-after", nargs="*", type=int, default=[1], metavar="TOKENS")
    parser.add_argument("--reply-tokens", type=int, default=48)
    parser.add_argument("--interface", choices=INTERFACES, default="call")
    add_common_flags(parser)
    args = parser.parse_args()

    works = [Work(tokens) for tokens in args.prefill]
    works += [Work(tokens, args.reply_tokens) for tokens in args.decode_after]
    how = {key: getattr(args, key) for key in ("threads", "rounds", "interface", "ik_bench")}
    ratios = defaultdict(list)
    for path in args.models:
        for work, speeds in side_by_side(path, works, **how).items():
            show(path, work, speeds)
            for peer in speeds.keys() - {OURS}:
                ratios[work, peer].append(speeds[OURS] / speeds[peer])
    for (work, peer), found in ratios.items():
        print(f"{work}: mean {geometric_mean(found):.2f}x {peer}, least {min(found):.2f}x")


if __name__ == "__main__":
    main()
