"""A blocking call, whose requests are prepared and admitted a window at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from typing import Any, TypeAlias, TypeVar

from pyengine.errors import Error, ModelFileError
from pyengine.runtime.calls import shutdown
from pyengine.runtime.calls.budget import ChargedRequest, result_bytes
from pyengine.runtime.calls.gateway import CLOSED, Gateway
from pyengine.runtime.request import Signal

T = TypeVar("T")
R = TypeVar("R")
# An item's requests, which may be made lazily, and what gives its result once they have ended.
Work: TypeAlias = tuple[Iterable[ChargedRequest], Callable[[], R]]

WINDOW = 64  # requests: twice as many as a step takes, so that steps stay full during a refill
_WINDOW_BYTES = 16_000_000
_WINDOW_SHARE = 1 / 4  # of the budget
_REFILL_AT = 3 / 4  # of the window


class _Item:
    def __init__(self, index: int) -> None:
        self.index = index
        self.finish: Callable[[], object] | None = None  # set once all its requests are drawn
        self.unfinished = 0
        self.failed = False


class BlockingCall:
    """Runs once, on the caller's thread. Only `cancel` is for other threads."""

    def __init__(self, gateway: Gateway, cancelled: threading.Event | None = None) -> None:
        self._gateway = gateway
        self._cancelled = cancelled or threading.Event()
        self._most_bytes = min(_WINDOW_BYTES, _WINDOW_SHARE * gateway.budget.limit)
        self._window: dict[ChargedRequest, _Item] = {}
        self._unsent: list[ChargedRequest] = []
        self._ending = Signal()
        self._owner = object()
        self._results: list[Any] = []
        self._result_bytes = 0
        self._first_failed: int | None = None

    def run(self, work: Work[R]) -> R:
        """The result of one item."""
        self._compute([work], lambda work: work)
        if self._first_failed is not None:
            raise self._results.pop()
        result: R = self._results.pop()
        return result

    def run_each(self, items: Iterable[T], prepare: Callable[[T], Work[R]]) -> list[R]:
        """A result for each item. One that fails does not stop the others.

        Whatever is raised has `results`: each item's result or error, and None if it had neither.
        """
        if isinstance(items, str | Mapping):
            raise TypeError(f"A batch takes a list of inputs, not one {type(items).__name__}.")
        try:
            self._compute(items, prepare)
            if self._first_failed is not None:
                raise _naming_item(self._results[self._first_failed], self._first_failed)
        except BaseException as error:
            vars(error)["results"] = self._results
            raise
        return self._results

    def cancel(self) -> None:
        self._cancelled.set()
        self._cancel_window()

    def _compute(self, items: Iterable[T], prepare: Callable[[T], Work[R]]) -> None:
        try:
            for item, request in self._requests(items, prepare):
                self._add(item, request)
                if self._fullness() >= 1:
                    self._wait_for_fullness(_REFILL_AT)
            self._wait_for_fullness(0)
        finally:
            self._cancel_window()
            self._window.clear()
            self._unsent.clear()
            self._gateway.budget.ledger.batches.pop(id(self), None)

    def _requests(
        self, items: Iterable[T], prepare: Callable[[T], Work[R]]
    ) -> Iterator[tuple[_Item, ChargedRequest]]:
        for index, source in enumerate(items):
            self._check()
            item = _Item(index)
            self._results.append(None)
            try:
                requests, finish = prepare(source)
                for request in requests:
                    yield item, request
                    if item.failed:
                        break
                item.finish = finish
            except Exception as error:
                self._fail(item, error)
            self._finish_if_done(item)

    def _add(self, item: _Item, request: ChargedRequest) -> None:
        request.owner = self._owner
        request.ending = self._ending
        item.unfinished += 1
        self._window[request] = item
        self._unsent.append(request)

    def _fullness(self) -> float:
        held = sum(request.held_bytes for request in self._window)
        return max(len(self._window) / WINDOW, held / max(1, self._most_bytes))

    def _wait_for_fullness(self, fullness: float) -> None:
        if self._unsent:
            self._gateway.submit(self._unsent)
            self._unsent = []
        while self._fullness() > fullness:
            self._ending.wait(lambda: self._cancelled.is_set() or bool(self._ended()))
            ended = self._ended()
            self._check()  # after `ended` is known, since a cancelled request ends with no error
            for request in ended:
                self._collect(request)

    def _ended(self) -> list[ChargedRequest]:
        return [request for request in self._window if request.has_ended()]

    def _check(self) -> None:
        shutdown.end_thread_if_exiting()
        if self._gateway.closed.is_set():
            raise ValueError(CLOSED)
        if self._cancelled.is_set():
            raise Error("The job was closed before it had finished.")

    def _collect(self, request: ChargedRequest) -> None:
        item = self._window.pop(request)
        item.unfinished -= 1
        if isinstance(request.error, ModelFileError):  # no other item could do better
            raise copy(request.error)  # other calls may be raising the same one
        if request.error is not None:
            self._fail(item, request.error)
        self._finish_if_done(item)

    def _finish_if_done(self, item: _Item) -> None:
        if item.finish is None or item.unfinished or item.failed:
            return
        try:
            self._results[item.index] = result = item.finish()
        except Exception as error:
            self._fail(item, error)
            return
        self._result_bytes += result_bytes(result)
        self._gateway.budget.ledger.batches[id(self)] = self._result_bytes

    def _fail(self, item: _Item, error: BaseException) -> None:
        if item.failed:
            return
        item.failed = True
        self._results[item.index] = error
        if self._first_failed is None or item.index < self._first_failed:
            self._first_failed = item.index
        else:  # it will not be raised, and its frames would keep the item's requests
            error.__traceback__ = error.__cause__ = error.__context__ = None
        for request, owner in self._window.items():
            if owner is item:
                request.cancel()

    def _cancel_window(self) -> None:
        for request in self._window.copy():
            request.cancel()


def _naming_item(error: BaseException, index: int) -> BaseException:
    if error.args == (str(error),):
        error.args = (f"Item {index} of the batch: {error}",)
    error.add_note(f"Raised for item {index} of the batch. `error.results` has the other items'.")
    return error
