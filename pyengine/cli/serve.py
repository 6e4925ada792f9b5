"""Serve models through OpenAI's and Ollama's APIs, with a chat page at /."""

from __future__ import annotations

import os
import re
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from contextlib import closing
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

import pyengine
from pyengine.cli import cluster, loading, options, terminal, values
from pyengine.server import heap
from pyengine.server.settings import LIMITS, Settings, without_chat_options

if TYPE_CHECKING:
    from pyengine.server.registry import Registry

# With several models, these flags hold for all. Any other loading flag is given with --for.
_SHARED_FLAGS = ("threads", "quantize", "kv_type", "cache_dir", "context_length")
_NAMED = re.compile(r"(\w[\w.:/ -]*)=(.+)")


class _Model(Action):
    """Collects (name, source) in `models`. `model` is the source, as other commands have it."""

    def __call__(
        self, parser: ArgumentParser, args: Namespace, value: Any, flag: str | None = None
    ) -> None:
        named = None if os.path.exists(value) else _NAMED.fullmatch(value)  # noqa: PTH110
        args.model = named[2] if named else value
        args.models = [*args.models, (named[1] if named else None, args.model)]


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", help=f"the address to listen on (default: {Settings.host})")
    add("--port", type=int, help=f"0 takes any free port (default: {Settings.port})")
    add("--name", help="a lone model's id; requests for any other are then refused")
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
        default = getattr(Settings, name)
        described = f"{summary} (default: {default})" if default else summary
        add("--" + name.replace("_", "-"), type=values.positive, metavar="N", help=described)
    parser.add_argument(
        "-m",
        "--model",
        action=_Model,
        metavar="[NAME=]MODEL",
        help="a path or owner/name[:TYPE]; may be repeated (default: as for run)",
    )
    parser.add_argument(
        "--for",
        dest="own_flags",
        action="append",
        nargs=2,
        default=[],
        metavar=("NAME", "FLAG=VALUE"),
        help="a loading flag for one model, as in --for talk context-length=8192",
    )
    loading.add_flags(parser, loading.FLAGS)
    cluster.add_cluster_flags(parser)
    parser.set_defaults(models=[], launch=_launch)
    options.add_option_flags(parser)


def _launch(args: Namespace) -> None:
    if args.pipeline and (len(args.models) > 1 or args.own_flags):
        raise ValueError("--pipeline serves one model; give one -m, and no --for")
    cluster.launch(args)


def run(args: Namespace) -> None:
    given = loading.keywords(args, [field.name for field in fields(Settings)])
    defaults = options.chosen_options(args)
    settings = Settings(**given, defaults=defaults)
    try:
        from pyengine.server.app import listen, serve
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"the server needs {error.name}; in pyengine's folder, run: pip install '.[server]'"
        ) from None
    heap.share_among_threads()
    register = _several if len(args.models) > 1 else _one
    with listen(settings) as listener, closing(register(args, defaults)) as registry:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        names = ", ".join(served.name for served in registry.models)
        terminal.note(f"Serving {names}: chat and Ollama's API at {url}, OpenAI's at {url}/v1")
        serve(registry, settings, listener)


def _one(args: Namespace, defaults: dict[str, Any]) -> Registry:
    """A lone model is loaded now, and has the whole budget."""
    from pyengine.server.registry import Registry
    from pyengine.server.served import Served, can_think
    from pyengine.server.shares import SERVER_BYTES

    name = args.name or (args.models[0][0] if args.models else None)
    vars(args).update(_own_flags(args, [name])[name])
    model = loading.load(args, reserved_memory=SERVER_BYTES)
    _try_defaults(defaults, model)
    keywords: dict[str, Any] = loading.keywords(args) | {"reserved_memory": SERVER_BYTES}
    again = None if args.pipeline else partial(pyengine.load, loading.source(args), **keywords)
    served = Served(name or model.info.name, model.info, again, model, can_think(model))
    return Registry([served], any_name=args.name is None)


def _several(args: Namespace, defaults: dict[str, Any]) -> Registry:
    from pyengine.server.shares import Source, share_out

    if args.name:
        raise ValueError("--name is for one model; name several as in -m NAME=MODEL")
    for keyword in loading.keywords(args).keys() - {*_SHARED_FLAGS, "memory_limit"}:
        flag = keyword.replace("_", "-")
        raise ValueError(f"say which model --{flag} is for, as in --for NAME {flag}=...")
    own = _own_flags(args, [name for name, _ in args.models])
    shared = loading.keywords(args, _SHARED_FLAGS)
    sources = [Source(name, path, shared | own[name]) for name, path in args.models]
    with loading.cleaning_up_on_signals():
        return share_out(sources, args.memory_limit, partial(_try_defaults, defaults))


def _own_flags(args: Namespace, names: list[str | None]) -> dict[str | None, dict[str, Any]]:
    """What --for gives each model, as keywords of `pyengine.load`."""
    own: dict[str | None, dict[str, Any]] = {name: {} for name in names}
    for name, setting in args.own_flags:
        flag, _, text = setting.partition("=")
        keyword = flag.replace("-", "_")
        if name not in own:
            raise ValueError(f"--for {name}: no model has that name; give it with -m {name}=MODEL")
        if keyword not in loading.FLAGS or keyword == "memory_limit" or not text:
            raise ValueError(f"--for {name} {setting}: expected a loading flag, such as lora=PATH")
        _, parse = loading.FLAGS[keyword]
        try:
            value = values.explained(parse)(text)
        except ArgumentTypeError as error:
            raise ValueError(f"--for {name} {flag}: {error}") from None
        if keyword == "eos":
            value = [*own[name].get(keyword, ()), value]
        elif keyword in own[name]:
            raise ValueError(f"--for {name} {flag}: may be given only once")
        own[name][keyword] = value
    return own


def _try_defaults(defaults: dict[str, Any], model: pyengine.Model) -> None:
    """A flag that would fail every request fails now. A request may bring the tools to choose."""
    if model.info.kind != "chat":
        return
    trial: dict[str, Any] = defaults | {"max_tokens": 0, "cache": False}
    if defaults.get("tools"):
        model.chat("", **trial)
    elif defaults:
        model.generate([0], **without_chat_options(trial))
