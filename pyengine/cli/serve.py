"""Serve a model through OpenAI's API, with a chat page at /."""

import os
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from typing import Any

import pyengine
from pyengine.cli import cluster, loading, options, terminal, values
from pyengine.server.settings import LIMITS, Settings, without_chat_options

# Of a memory limit: the web framework, as measured on Linux, and the JSON that is being written.
SERVER_MEMORY = "35MB"


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", help=f"the address to listen on (default: {Settings.host})")
    add("--port", type=int, help=f"0 takes any free port (default: {Settings.port})")
    add("--name", help="the model's id; requests for any other are then refused")
    add(
        "--api-key",
        metavar="KEY",
        type=values.key,
        default=os.environ.get("PYENGINE_API_KEY"),
        help="the key that clients must send (default: $PYENGINE_API_KEY)",
    )
    add(
        "--allow-anyone-without-key",
        action="store_true",
        help="listen on an address other than loopback although there is no key",
    )
    for flag, metavar, summary in [
        ("host", "NAME", "a name of this machine that clients use; may be repeated"),
        ("origin", "URL", "a web site that may call the server; may be repeated"),
    ]:
        add(
            f"--allow-{flag}",
            dest=f"allowed_{flag}s",
            action="append",
            metavar=metavar,
            help=summary,
        )
    add(
        "--embed-token-ids",
        action="store_true",
        help="let /v1/embeddings take token ids; only for clients that use this model's tokenizer",
    )
    for name, summary in LIMITS.items():
        described = f"{summary} (default: {getattr(Settings, name) or 'no limit'})"
        add("--" + name.replace("_", "-"), type=values.positive, metavar="N", help=described)
    loading.add_model_flags(parser)
    cluster.add_cluster_flags(parser)
    options.add_option_flags(parser)


def run(args: Namespace) -> None:
    given = loading.keywords(args, [field.name for field in fields(Settings)])
    settings = Settings(**given, defaults=options.chosen_options(args))
    try:
        from pyengine.server.app import listen, serve
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"the server needs {error.name}; in pyengine's folder, run: pip install '.[server]'"
        ) from None
    with listen(settings) as listener, loading.load(args, reserved_memory=SERVER_MEMORY) as model:
        _try_defaults(model, options.chosen_options(args))
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        terminal.note(f"Serving {model.info.name}: chat at {url}, API at {url}/v1")
        serve(model, settings, listener)


def _try_defaults(model: pyengine.Model, defaults: dict[str, Any]) -> None:
    """A flag that would fail every request fails now. A request may bring the tools to choose."""
    trial: dict[str, Any] = defaults | {"max_tokens": 0, "cache": False}
    if defaults.get("tools"):
        model.chat("", **trial)
    elif defaults:
        model.generate([0], **without_chat_options(trial))
