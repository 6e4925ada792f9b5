"""Measure prefill and decode speed, with no prefix cache and no speculation."""

import random
import statistics
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict

import pyengine
from pyengine.cli import loading, terminal, values

_FLAGS = ("file", "revision", "tokenizer", "threads", "quantize", "kv_type", "lora", "overrides")


def configure(parser: ArgumentParser) -> None:
    for flag, default, summary in [
        ("--prompt-tokens", 512, "tokens to prefill"),
        ("--reply-tokens", 128, "tokens to decode"),
        ("--repeats", 3, "runs, of which the median is shown"),
    ]:
        described = f"{summary} (default: {default})"
        parser.add_argument(
            flag, type=values.positive, default=default, metavar="N", help=described
        )
    parser.add_argument("--profile", action="store_true", help="show the time of each operation")
    loading.add_model_flags(parser, _FLAGS)


def run(args: Namespace) -> None:
    with loading.load(args) as model:
        info = model.info
        terminal.say(f"{info.name}, CPU target {info.target}, threads {info.threads}")
        prompt = random.Random(0).choices(range(info.vocabulary_size), k=args.prompt_tokens)
        _generate(model, prompt[:32], 2)  # brings the weights into memory
        model.profile()

        runs = [_generate(model, prompt, 1) for _ in range(args.repeats)]
        speed = statistics.median(run.prefill_tokens_per_second for run in runs)
        terminal.say(f"prefill {len(prompt):5} tokens {speed:9.1f} tokens/s")
        prefill = model.profile()

        # The first token of a reply comes from the prefill.
        runs = [_generate(model, prompt[:1], args.reply_tokens + 1) for _ in range(args.repeats)]
        speed = statistics.median(run.decode_tokens_per_second for run in runs)
        decode = model.profile()
        gigabytes = sum(phase.weight_bytes for phase in decode) / 1e9
        terminal.say(
            f"decode  {args.reply_tokens:5} tokens {speed:9.1f} tokens/s"
            f" {speed * gigabytes:7.1f} GB/s"
        )
    if args.profile:
        _show_limits(info.threads)
        _show_profile("prefill", prefill, len(prompt) * args.repeats)
        _show_profile("decode", decode, (args.reply_tokens + 1) * args.repeats)


def _generate(model: pyengine.Model, prompt: list[int], tokens: int) -> pyengine.Timings:
    reply = model.generate(
        prompt, max_tokens=tokens, temperature=0, ignore_eos=True, cache=False, speculate=False
    )
    if reply.usage.completion_tokens < tokens:
        raise ValueError(f"the context of {model.info.context_length} tokens is too short for this")
    return reply.timings


def _show_limits(threads: int) -> None:
    read, int8, float32 = (rate / 1e9 for rate in pyengine.machine_limits(threads))
    terminal.say(
        f"\nthis machine: {read:.1f} GB/s from memory,"
        f" {int8:.0f} GOP/s in int8, {float32:.0f} GOP/s in float32"
    )


def _show_profile(stage: str, phases: list[pyengine.PhaseProfile], tokens: int) -> None:
    """Each operation over all layers, the slowest first. Decoding reads each weight per token."""
    seconds = defaultdict[str, float](float)
    weight_bytes = Counter[str]()
    operations = Counter[str]()
    decoding = stage == "decode"
    for phase in phases:
        seconds[phase.name] += phase.seconds / tokens
        weight_bytes[phase.name] += phase.weight_bytes if decoding else 0
        operations[phase.name] += 2 * (phase.multiplies if decoding else phase.prompt_multiplies)
    rows: list[tuple[str, ...]] = [(stage, "ms/token", "share", "GOP/s", "GB/s" * decoding)]
    for name, spent in sorted(seconds.items(), key=lambda item: -item[1]):
        rates = [
            f"{n / spent / 1e9:.1f}" if n else "" for n in (operations[name], weight_bytes[name])
        ]
        rows.append((name, f"{spent * 1e3:.4f}", f"{spent / sum(seconds.values()):.1%}", *rates))
    terminal.say()
    terminal.table(rows, "<>>>>")
