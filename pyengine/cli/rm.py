"""Delete a model from the hub's cache and from our converted copies, and from nowhere else."""

import sys
from argparse import ArgumentParser, Namespace

import pyengine
from pyengine.cli import terminal


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="owner/name:TYPE, or owner/name for all of its files")
    add("-y", "--yes", action="store_true", help="do not ask")
    add("--dry-run", action="store_true", help="only say what would be deleted")
    add("--keep-copies", action="store_true", help="delete the download, but no converted copy")


def run(args: Namespace) -> None:
    doomed = pyengine.remove_model(args.model, keep_copies=args.keep_copies, dry_run=True)
    terminal.say("This would delete:" if args.dry_run else "This will delete:")
    terminal.table([(terminal.megabytes(size), str(path)) for path, size in doomed.items()], "><")
    if args.dry_run:
        return
    if not args.yes and not _is_confirmed():
        raise ValueError("nothing was deleted; answer y, or pass --yes")
    deleted = pyengine.remove_model(args.model, keep_copies=args.keep_copies)
    terminal.note(f"Deleted {terminal.megabytes(sum(deleted.values()))}.")


def _is_confirmed() -> bool:
    """Other programs share the hub's cache, and a model may no longer be on the hub."""
    if sys.stdin is None:
        return False
    if sys.stdin.isatty():
        terminal.write(sys.stderr, "Go ahead? [y/N] ")
    return sys.stdin.readline().strip().lower() in ("y", "yes")
