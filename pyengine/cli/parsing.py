"""From the words after `pyengine` to a subcommand's arguments, or to its help."""

import re
from argparse import Action, ArgumentParser, HelpFormatter, Namespace
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

import pyengine
from pyengine.cli import terminal
from pyengine.cli.commands import COMMANDS, Command

MISUSED = 2


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        terminal.complain(f"{message} (see '{self.prog} --help')")
        raise SystemExit(MISUSED)


class _ArgumentList(HelpFormatter):
    """Only the positional arguments and the common flags, with no headings."""

    def __init__(self, prog: str, common: list[str]) -> None:
        super().__init__(prog, max_help_position=26)
        self._common = common

    def add_argument(self, action: Action) -> None:
        if not action.option_strings or action.option_strings[-1] in self._common:
            super().add_argument(action)

    def _omit(self, *arguments: Any, **keywords: Any) -> None:
        pass

    add_usage = add_text = start_section = end_section = _omit


class _Help(Action):
    """Its `const` is the command."""

    def __call__(
        self, parser: ArgumentParser, args: Namespace, value: Any, flag: str | None = None
    ) -> NoReturn:
        command: Command = self.const
        for example in command.examples:
            terminal.say(f"Example: pyengine {example}")
        terminal.say()
        if flag == "--help-all":
            terminal.say(parser.format_help().rstrip())
        else:
            terminal.say(f"{command.summary[0].upper()}{command.summary[1:]}.\n")
            parser.formatter_class = partial(_ArgumentList, common=command.common_flags.split())
            terminal.say(parser.format_help())
            terminal.say(f"'{parser.prog} --help-all' lists every flag.")
        parser.exit()


def parse(arguments: Sequence[str]) -> Namespace:
    if arguments and arguments[0] in COMMANDS:
        command = _parser_of(arguments[0])
        args, unknown = command.parse_known_args(arguments[1:])
        if unknown:
            command.error(_unrecognized(unknown, command))
        return args
    parser = _Parser(prog="pyengine", description="Run language models on the CPU.")
    parser.epilog = f"Example: pyengine {COMMANDS['run'].examples[0]}"
    parser.add_argument("--version", action="version", version=f"pyengine {pyengine.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, described in COMMANDS.items():
        commands.add_parser(name, help=described.summary)
    if set(arguments) & set(COMMANDS) and re.match("-(?!h|-help|-version)", arguments[0]):
        parser.error("the command comes first, and then its flags")
    return parser.parse_args(arguments)


def _parser_of(name: str) -> ArgumentParser:
    module = import_module(f"pyengine.cli.{name}")  # importing the others would slow the start
    parser = _Parser(
        prog=f"pyengine {name}", description=module.__doc__, allow_abbrev=False, add_help=False
    )
    add_help = partial(parser.add_argument, action=_Help, nargs=0, const=COMMANDS[name])
    add_help("-h", "--help", help="show an example and the common flags")
    add_help("--help-all", help="show every flag")
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="log the work, and show tracebacks"
    )
    parser.set_defaults(run=module.run)
    module.configure(parser)
    return parser


def _unrecognized(words: list[str], command: ArgumentParser) -> str:
    from difflib import get_close_matches

    problem = f"unrecognized arguments: {' '.join(words)}"
    flags = re.findall(r"--[\w-]+", command.format_help())
    if close := get_close_matches(words[0].partition("=")[0], flags, n=1, cutoff=0.8):
        return f"{problem}; did you mean {close[0]}?"
    if "--model" in flags and not words[0].startswith("-"):
        return f"{problem}; put -m before a model, and quotes around a text"
    return problem
