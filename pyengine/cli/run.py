"""Answer one prompt. The reply goes to standard output, and its speed to standard error."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from pyengine.cli import cluster, loading, options, replies, terminal, values


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", metavar="PROMPT", help="follows any piped input")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    form.add_argument(
        "--system", type=replies.system_message, metavar="TEXT", help="the system message"
    )
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="a picture to ask about"
    )
    parser.add_argument(
        "--detail", choices=["low", "high"], help="low takes the fewest tokens for each picture"
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="print no statistics")
    loading.add_model_flags(parser)
    cluster.add_cluster_flags(parser)
    options.add_option_flags(parser)


def run(args: Namespace) -> None:
    options.refuse_idle_flags(args)
    if args.raw and args.chat_template is not None:
        raise ValueError("--chat-template does nothing with --raw; leave one out")
    if args.raw and args.image:
        raise ValueError("--image needs a chat template; leave --raw out")
    if args.detail and not args.image:
        raise ValueError("--detail does nothing without --image")
    pictures = [
        {"type": "image", "image": Path(name).expanduser().read_bytes(), "detail": args.detail}
        for name in args.image
    ]
    if args.prompt == ["-"]:  # the usual name of the pipe
        args.prompt = []
    prompt = _prompt(args)
    if not prompt.strip() and not (args.raw and (prompt or args.prompt)):
        raise ValueError("there is no prompt: give one, pipe one in, or use 'pyengine chat'")
    if args.prompt and values.names_a_file(args.prompt[0]):
        terminal.note(f"{args.prompt[0]} is taken as words. Name a model with -m; pipe a text in.")
    with loading.load(args) as model:
        if args.raw:
            stream = model.generate_stream(prompt, **options.chosen_options(args))
        else:
            content = [*pictures, {"type": "text", "text": prompt}] if pictures else prompt
            messages = replies.conversation(args.system, [{"role": "user", "content": content}])
            stream = model.chat_stream(messages, **options.chosen_options(args))
        reply = replies.show(stream)
        if not args.quiet:
            replies.show_statistics(reply)
    if args.schema is not None and reply.finish_reason == "length":
        raise ValueError("the reply was cut off before it met --schema; allow it more tokens")


def _prompt(args: Namespace) -> str:
    if args.pipeline and args.prompt:  # mpiexec makes even a terminal a pipe, which never ends
        return " ".join(args.prompt)
    piped = values.read_text("-") if sys.stdin and not sys.stdin.isatty() else ""
    if args.raw and not args.prompt:
        return piped
    return "\n\n".join(filter(None, [piped.rstrip("\n"), " ".join(args.prompt)]))
