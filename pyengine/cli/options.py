"""A flag for each generation option, derived from its one definition."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from functools import partial
from typing import Any

import pyengine
from pyengine.cli import values

_METAVARS = {int: "N", float: "X", object: "JSON", str: "NAME"}


def add_option_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group(
        "generation",
        "Where a model recommends a value, that is the default. JSON may be given as @FILE.",
    )
    for name, option in pyengine.OPTIONS.items():
        flag = "--" + name.replace("_", "-")
        default = parser.get_default(name) or option.default
        described = values.as_help(option.help) + (f" (default: {default})" if default else "")
        if option.kind is bool:
            group.add_argument(flag, action=BooleanOptionalAction, help=described)
        elif option.kind is list:
            group.add_argument(flag, action="append", metavar="TEXT", help=described)
        else:
            group.add_argument(
                flag,
                action=values.Once if option.kind is object else "store",
                type=values.explained(partial(_parse, option)),
                metavar="|".join(option.choices) or _METAVARS[option.kind],
                help=described,
            )


def _parse(option: pyengine.Option, text: str) -> Any:
    """Check the value here, so that a mistake shows before a model is fetched or loaded."""
    value = values.json_value(text) if option.kind is object else text
    try:
        return option.check(value if option.kind is object else option.kind(text))
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"expected {option.accepts}, not {text!r:.80}") from None


def chosen_options(args: Namespace) -> dict[str, Any]:
    return {name: value for name in pyengine.OPTIONS if (value := getattr(args, name)) is not None}


def refuse_idle_flags(args: Namespace) -> None:
    """For commands whose options hold for every reply. A server's requests may set their own."""
    if args.draft is not None and args.speculate is False:
        raise ValueError("--draft does nothing with --no-speculate; leave one out")
    if args.cache_dir is not None and args.cache is False:
        raise ValueError("--cache-dir does nothing with --no-cache; leave one out")
    if args.parallel_tool_calls is not None and not args.tools:
        raise ValueError("--parallel-tool-calls and --no-parallel-tool-calls need --tools")
