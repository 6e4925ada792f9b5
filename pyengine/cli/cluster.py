"""--pipeline: every rank of an MPI job loads its part of the model, and rank 0 runs the command."""

import signal
from argparse import ArgumentParser, Namespace

import pyengine
from pyengine.cli import loading, terminal, values


def add_cluster_flags(parser: ArgumentParser) -> None:
    parser.set_defaults(launch=launch)
    add = parser.add_argument_group("cluster").add_argument
    add("--pipeline", action="store_true", help="split the model over the ranks of mpiexec")
    add(
        "--split",
        metavar="A,B,...",
        type=values.explained(lambda text: [float(share) for share in text.split(",")]),
        help="each rank's share of the weights (default: equal)",
    )
    add(
        "--rank-timeout",
        metavar="SECONDS",
        type=float,
        help="end the job if a rank is silent for this long (default: 30)",
    )


def launch(args: Namespace) -> None:
    (_run_on_ranks if args.pipeline else args.run)(args)


def _run_on_ranks(args: Namespace) -> None:
    """The model is loaded first, so whatever ends the command also releases the other ranks."""
    try:
        from mpi4py import MPI
    except ImportError:
        raise ModuleNotFoundError(
            "--pipeline needs mpi4py and MPI; in pyengine's folder, run: pip install '.[cluster]'"
        ) from None
    comm = MPI.COMM_WORLD
    if comm.size == 1:
        terminal.note("There is only one rank. Start more with: mpiexec -n 2 pyengine ...")
    if comm.rank:  # mpiexec passes signals to all, and rank 0 may have replies to finish
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        args.loaded = loading.load(args, comm=comm)
    except pyengine.Error:
        if comm.rank:  # rank 0 has the same error, and reports it
            raise SystemExit(1) from None
        raise
    with args.loaded:
        args.run(args)
