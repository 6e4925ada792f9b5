"""Score a text: lower is better. With --against, also measure how far two models differ on it."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack

import pyengine
from pyengine.cli import loading, terminal, values

DEFAULT_WINDOW = 4096
_FLAGS = [name for name in loading.FLAGS if name not in ("chat_template", "eos", "draft")]


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("text", metavar="FILE", help="UTF-8 text, or - for standard input")
    parser.add_argument(
        "--against", metavar="OTHER", help="the model to take the KL divergence from"
    )
    parser.add_argument(
        "--window",
        type=values.positive,
        metavar="N",
        help=f"tokens scored together (default: the context, up to {DEFAULT_WINDOW})",
    )
    loading.add_model_flags(parser, _FLAGS)


def run(args: Namespace) -> None:
    text = values.read_text(args.text)
    with ExitStack() as stack:
        model = stack.enter_context(loading.load(args))
        other = None
        if args.against is not None:
            shared = loading.keywords(args, ["threads", "context_length"])
            other = stack.enter_context(pyengine.load(args.against, **shared))
        tokens = model.tokenize(text, parse_special=False)
        if len(tokens) < 2:
            raise ValueError(f"{args.text} is too short to score: it needs at least two tokens")
        context = min(each.info.context_length for each in (model, other) if each)
        window = args.window or min(DEFAULT_WINDOW, context)
        if min(window, len(tokens)) - 1 > context:  # a window's last token is not fed
            raise ValueError(f"--window is {window} tokens, but the context holds {context}")
        score = _score(model, other, tokens, window)
    terminal.say(f"tokens      {len(score.tokens)}")
    terminal.say(f"perplexity  {score.perplexity:.4f}")
    if other:
        terminal.say(f"KL          {score.kl:.6f}")


def _score(
    model: pyengine.Model, other: pyengine.Model | None, tokens: list[int], size: int
) -> pyengine.Score:
    logprobs: list[float] = []
    divergence = 0.0
    with terminal.progress_bar("Scoring", unit=" tokens") as progress:
        for context, window in _windows(model, tokens, size):
            progress(len(logprobs), len(tokens) - 1)
            score = model.score(window, context=context, against=other)
            logprobs += score.logprobs
            divergence += (score.kl or 0) * len(window)
        progress(len(logprobs), len(tokens) - 1)
    return pyengine.Score(tokens[1:], logprobs, divergence / len(logprobs) if other else None)


def _windows(
    model: pyengine.Model, tokens: list[int], size: int
) -> Iterator[tuple[list[int], list[int]]]:
    """Contexts and what to score after them, such that each token but the first counts once."""
    if size < 3:
        raise ValueError(f"a window needs at least 3 tokens, not {size}")
    # Models that were trained with a BOS token predict badly without one.
    bos = tokens[:1] if tokens[:1] == model.tokenize("")[:1] else []
    start = 1
    while start < len(tokens):
        context = [*bos, tokens[start - 1]] if start > 1 else tokens[:1]
        end = start + size - len(context)
        yield context, tokens[start:end]
        start = end
