"""MPI jobs on loopback, or across network namespaces that last as long as the test."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
LOOPBACK = ["-iface", "lo", "-genv", "UCX_NET_DEVICES", "lo"]
PYENGINE = [sys.executable, "-m", "pyengine"]
PROGRAMS = [sys.executable, "-m", "mpi4py", "-m", "support.rank_programs"]

needs_mpi = pytest.mark.skipif(not MPIEXEC, reason="needs the cluster extra")


@contextmanager
def started(*arguments, launcher=(MPIEXEC, *LOOPBACK)):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # MPICH itself ends a job that hangs, with all of its ranks.
    limits = {"MPIEXEC_TIMEOUT": "40", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    folders = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    paths = {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    command = [*map(str, [*launcher, *arguments])]
    with subprocess.Popen(command, text=True, env=os.environ | limits | paths, **pipes) as job:
        try:
            yield job
        finally:
            job.kill()


def finished(*arguments, given="", **where):
    """The status, output and errors of a job."""
    with started(*arguments, **where) as job:
        output, errors = job.communicate(given, timeout=50)
        return job.returncode, output, errors


def _remove_namespace(name):
    """With what is left in it: MPICH's proxy on a host that was unplugged."""
    for process in subprocess.check_output(["ip", "netns", "pids", name]).split():
        with suppress(ProcessLookupError):
            os.kill(int(process), signal.SIGKILL)
    subprocess.run(["ip", "netns", "delete", name], check=True)


class Network:
    """Hosts on one switch, with no way out. mpiexec runs on the first, as it would on a board."""

    def __init__(self, count, folder, cleanup):
        self._prefix = f"pyengine-{os.getpid()}-"
        self.hosts = [f"10.77.0.{number}" for number in range(1, count + 1)]
        for name in ["switch", *self.hosts]:
            if subprocess.run(["ip", "netns", "add", self._prefix + name]).returncode:
                pytest.skip("may not make network namespaces")
            cleanup.callback(_remove_namespace, self._prefix + name)
        self.ip("switch", "link add name bridge0 up type bridge")
        for number, host in enumerate(self.hosts):
            peer = f"peer name eth0 netns {self._prefix}{host}"
            self.ip("switch", f"link add name port{number} up master bridge0 type veth {peer}")
            self.ip(host, f"address add {host}/24 dev eth0")
            self.ip(host, "link set eth0 up")
            self.ip(host, "link set lo up")
        shell = folder / "remote-shell"
        shell.write_text(
            f'#!/bin/sh\nat=$1; shift; exec ip netns exec {self._prefix}$at sh -c "$*"'
        )
        shell.chmod(0o700)
        self.launcher = [
            *("ip", "netns", "exec", self._prefix + self.hosts[0], MPIEXEC),
            *("-launcher", "rsh", "-launcher-exec", shell, "-iface", "eth0"),
            *("-hosts", ",".join(self.hosts), "-genv", "UCX_TLS", "tcp,self"),
        ]

    def ip(self, host, command):
        words = ["ip", "-n", self._prefix + host, *command.split()]
        return subprocess.check_output(words, text=True)


@contextmanager
def network(count, folder):
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    with ExitStack() as cleanup:
        yield Network(count, folder, cleanup)
