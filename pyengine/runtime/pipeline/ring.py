"""Messages from each rank to the next, with waits that sleep and a watch for silence."""

from __future__ import annotations

import atexit
import json
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic, sleep
from typing import Any, NoReturn

from mpi4py import MPI

from pyengine.errors import Error

_DATA, _HEARTBEAT, _GOODBYE = range(3)
_BEATS_PER_TIMEOUT = 10
# MPI's own waits spin. Ours sleep for a share of the time waited so far, which bounds the loss.
_NAP_SHARE = 1 / 64
_SHORTEST_NAP = 2e-5
_LONGEST_NAP = 0.02
_TRANSFER_NAP = 0.001


class Ring:
    """MPI moves data only during its calls, so a thread keeps calling while the rank computes."""

    def __init__(self, comm: MPI.Intracomm, timeout: float) -> None:
        """The job is ended if the previous rank says nothing for `timeout` seconds."""
        # Our lock cannot keep that thread's calls apart from the program's, or another ring's.
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise Error("A pipeline needs MPI's thread level 'multiple', as is mpi4py's default.")
        self.rank = comm.rank
        self.size = comm.size
        self._next = (self.rank + 1) % self.size
        self._previous = (self.rank - 1) % self.size
        self._timeout = timeout
        self._lock = threading.RLock()
        self._sending: deque[MPI.Request] = deque()
        self._arriving: deque[tuple[MPI.Request, int, bytearray]] = deque()
        self._arrived: deque[bytearray] = deque()
        self._said_goodbye = self._heard_goodbye = self._closed = False
        self._spoke_at = self._heard_at = monotonic()
        self._comm = self._joined(comm)
        threading.Thread(target=self._keep_moving, name="pyengine-ring", daemon=True).start()
        atexit.register(self.close)
        # A program may call Finalize itself, which first deletes COMM_SELF's attributes.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self.close()), None)

    def send(self, message: bytes) -> None:
        """Returns at once."""
        self._post(_DATA, message)

    def receive(self) -> bytearray:
        """Raises EOFError once the previous rank has closed its ring."""
        self._wait(lambda: bool(self._arrived) or self._heard_goodbye)
        with self._lock:
            if not self._arrived:
                raise EOFError("The pipeline is closed.")
            return self._arrived.popleft()

    def gather(self, report: dict[str, Any]) -> list[dict[str, Any]]:
        """Every rank's report, on every rank."""
        reports = {self.rank: report}
        for distance in range(1, self.size):
            self.send(json.dumps(report).encode())
            reports[(self.rank - distance) % self.size] = report = json.loads(self.receive())
        return [reports[rank] for rank in range(self.size)]

    def close(self) -> None:
        """Waits for the previous rank to close too, so that MPI is left with nothing under way."""
        atexit.unregister(self.close)
        self._post(_GOODBYE)
        self._wait(lambda: self._heard_goodbye and not self._sending)
        with self._lock:
            if not self._closed:
                self._closed = True
                self._comm.Free()

    @contextmanager
    def vital(self) -> Iterator[None]:
        """For work whose failure leaves the ranks out of step, and so must end the job."""
        try:
            yield
        except EOFError:
            raise
        except BaseException as error:
            _abort(f"rank {self.rank} failed: {str(error) or type(error).__name__}")

    def _joined(self, given: MPI.Intracomm) -> MPI.Intracomm:
        """A communicator of our own, on which the caller's messages cannot be mistaken for ours."""
        comm, joining = given.Idup()
        while not joining.Test():
            if monotonic() - self._heard_at > self._timeout:
                _abort(f"not every rank called load within {self._timeout:g} s")
            sleep(_TRANSFER_NAP)
        self._heard_at = monotonic()
        return comm

    def _post(self, tag: int, message: bytes = b"") -> None:
        with self._lock:
            if not self._said_goodbye:
                self._sending.append(self._comm.Isend(message, self._next, tag))
                self._said_goodbye = tag == _GOODBYE
                self._spoke_at = monotonic()

    def _wait(self, ready: Callable[[], bool]) -> None:
        started = monotonic()
        self._move()
        while not ready():
            longest = _SHORTEST_NAP if self._arriving else _LONGEST_NAP
            sleep(min(_SHORTEST_NAP + (monotonic() - started) * _NAP_SHARE, longest))
            self._move()

    def _keep_moving(self) -> None:
        while not self._closed:
            self._move()
            sleep(_TRANSFER_NAP if self._sending or self._arriving else _LONGEST_NAP)

    def _move(self) -> None:
        with self._lock:
            if self._closed:
                return
            try:
                self._collect()
                while self._sending and self._sending[0].Test():
                    self._sending.popleft()
                if monotonic() - self._spoke_at > self._timeout / _BEATS_PER_TIMEOUT:
                    self._post(_HEARTBEAT)
            except MPI.Exception as error:
                _abort(f"rank {self.rank} lost touch with its neighbours: {error}")
            # After a goodbye, all that remains to wait for is that the next rank takes ours.
            quiet_since = self._heard_at
            if self._heard_goodbye:
                quiet_since = max(quiet_since, self._spoke_at)
            if monotonic() - quiet_since > self._timeout:
                silent = self._next if self._heard_goodbye else self._previous
                _abort(f"rank {silent} has been silent for {self._timeout:g} s")

    def _collect(self) -> None:
        status = MPI.Status()
        # A probe that finds nothing may itself bring a message in, which the second one sees.
        probe = self._comm.Improbe
        while found := probe(self._previous, status=status) or probe(self._previous, status=status):
            buffer = bytearray(status.Get_count())
            self._arriving.append((found.Irecv(buffer), status.tag, buffer))
            self._heard_at = monotonic()
        while self._arriving and self._arriving[0][0].Test():
            _, tag, buffer = self._arriving.popleft()
            if tag == _DATA:
                self._arrived.append(buffer)
            self._heard_goodbye = tag == _GOODBYE


def _abort(problem: str) -> NoReturn:
    print(f"pyengine: ending the job, since {problem}", file=sys.stderr, flush=True)
    sleep(0.1)  # or the launcher may end before it has passed that on
    if sys.platform != "win32":
        signal.alarm(1)  # on a rank that is cut off, Abort may wait for ever for the launcher
    MPI.COMM_WORLD.Abort(1)  # on any other communicator, it needs the lost rank's help
    os._exit(1)  # MPICH's may return
