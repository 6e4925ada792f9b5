"""Talk with a model. Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the commands."""

import base64
import json
import mimetypes
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyengine
from pyengine.cli import cluster, loading, options, replies, terminal, values

_HISTORY_LINES = 1000
_HELP: list[tuple[str, ...]] = [
    ("/system [TEXT]", "set the system message, or show it"),
    ("/image FILE", "show the model a picture with your next message"),
    ("/reset", "forget the conversation, but not the system message"),
    ("/save FILE", "write the conversation as JSON"),
    ("/load FILE", "go on with a saved conversation, in place of this one"),
    ("/exit", "leave, as Ctrl-D does"),
    ("Ctrl-C", "stop the reply, or drop what you have typed"),
    ("\\", "at the end of a line, go on to another"),
]


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--system", type=replies.system_message, metavar="TEXT", help="the system message"
    )
    loading.add_model_flags(parser)
    cluster.add_cluster_flags(parser)
    parser.set_defaults(overflow="trim")
    options.add_option_flags(parser)


def run(args: Namespace) -> None:
    options.refuse_idle_flags(args)
    if sys.stdin is None:
        raise OSError("standard input is closed")
    interactive = sys.stdin.isatty() or args.pipeline  # mpiexec makes a terminal a pipe
    editable = sys.stdin.isatty() and find_spec("readline")  # which Windows lacks
    with loading.load(args) as model, _line_editing() if editable else nullcontext():
        chat = Chat(model, args.system, options.chosen_options(args), interactive)
        if interactive:
            terminal.note(f"{model.info.name}. /help lists the commands; Ctrl-D leaves.")
            _converse(chat)
        else:  # a script: a message or command on each line, and the first error ends it
            for line in values.read_text("-").split("\n"):
                if not chat.take(line):
                    break


class Chat:
    def __init__(
        self, model: pyengine.Model, system: str | None, chosen: dict[str, Any], interactive: bool
    ) -> None:
        self._model = model
        self._system = system
        self._options = chosen
        self._interactive = interactive
        self._turns: list[replies.Message] = []
        self._pictures: list[dict[str, Any]] = []  # parts of the next message
        self._saved: set[Path] = set()

    def take(self, line: str) -> bool:
        """Act on a command or a message, and say whether the chat goes on."""
        command = re.fullmatch(r"/([a-z]+)(?:\s+(.*))?", line.strip(), re.DOTALL)
        match command and command.groups():
            case None if line.strip():
                self._answer(line)
            case ("system", text):
                self._system = text or self._system
                terminal.note(f"System message: {self._system or 'none'}")
            case ("reset", None):
                self._turns.clear()
                self._pictures.clear()
                terminal.note("The conversation is forgotten.")
            case ("save", str(name)):
                self._save(_path(name))
            case ("load", str(name)):
                self._load(_path(name))
            case ("image", str(name)):
                self._attach(_path(name))
            case ("save" | "load" | "image" as verb, None):
                raise ValueError(f"/{verb} needs the name of a file")
            case ("help", None):
                terminal.table(_HELP, "<<")
            case ("exit" | "quit", None):
                return False
            case (_, _):
                raise ValueError(f"{line.strip()!r} is not a command; /help lists them")
        return True

    def _answer(self, text: str) -> None:
        content = [*self._pictures, {"type": "text", "text": text}] if self._pictures else text
        turns = [*self._turns, {"role": "user", "content": content}]
        stream = self._model.chat_stream(replies.conversation(self._system, turns), **self._options)
        with suppress(KeyboardInterrupt) if self._interactive else nullcontext():
            replies.show(stream, wrap=True)
        reply = stream.reply
        self._turns = [*turns, reply.message]
        self._pictures.clear()
        if reply.dropped_messages:
            terminal.note(
                f"The {reply.dropped_messages} oldest messages no longer fit the context."
            )
        replies.show_statistics(reply)

    def _attach(self, path: Path) -> None:
        """As a data URL, so that a saved conversation holds its pictures."""
        media_type = mimetypes.guess_type(path)[0] or "image/jpeg"
        url = f"data:{media_type};base64,{base64.b64encode(path.read_bytes()).decode()}"
        picture = {"type": "image_url", "image_url": {"url": url}}
        self._model.render([{"role": "user", "content": [picture]}])  # so that a fault shows now
        self._pictures.append(picture)
        terminal.note(f"{path.name} goes with your next message.")

    def _save(self, path: Path) -> None:
        if path.exists() and path not in self._saved:
            raise FileExistsError(f"{path} exists; choose another name")
        messages = replies.conversation(self._system, self._turns)
        text = json.dumps(messages, indent=2, ensure_ascii=False) + "\n"
        path.write_bytes(text.encode())  # what cannot be encoded must not empty an earlier save
        self._saved.add(path)
        terminal.note(f"Saved {len(messages)} messages to {path}")

    def _load(self, path: Path) -> None:
        try:
            messages = json.loads(path.read_bytes())
            if not isinstance(messages, list):
                raise ValueError("it is not a list of messages")
            _refuse_paths(messages)
            if messages:  # a fault shows now, while the present conversation is still there
                self._model.render(messages, add_generation_prompt=False)
        except (RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a saved conversation: {error}") from None
        match messages:
            case [{"role": "system", "content": str(system)}, *turns]:
                self._system = system
                self._turns = turns
            case _:
                self._system = None
                self._turns = messages
        self._saved.add(path)
        terminal.note(f"Loaded {len(messages)} messages from {path}")


def _path(name: str) -> Path:
    return Path(name.strip("\"'")).expanduser()


def _refuse_paths(value: object) -> None:
    """A conversation from somebody else must not show the model a file of ours."""
    if isinstance(value, dict) and value.get("type") == "image":
        raise ValueError("it names a picture's file; a saved picture is a data URL")
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            _refuse_paths(member)


def _converse(chat: Chat) -> None:
    """Until the user leaves. No mistake costs them the conversation."""
    while True:
        try:
            terminal.say()
            if not chat.take(_read_message()):
                return None
        except EOFError:
            return terminal.say()
        except KeyboardInterrupt:
            continue
        except BrokenPipeError:
            raise
        except (pyengine.Error, MemoryError, OSError, ValueError) as error:
            terminal.complain(error)


def _read_message() -> str:
    text = input(">>> ")
    while text.endswith("\\"):
        text = text[:-1] + "\n" + input("... ")
    return text


@contextmanager
def _line_editing() -> Iterator[None]:
    """Give `input` editing keys, and a history that outlasts the chat where it can be written."""
    import readline

    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    history = state / "pyengine" / "history"
    readline.parse_and_bind("set enable-bracketed-paste on")  # a pasted text is one message
    readline.set_history_length(_HISTORY_LINES)
    with suppress(OSError):
        readline.read_history_file(history)
    try:
        yield
    finally:
        with suppress(OSError):
            history.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            readline.write_history_file(history)
