"""Runs many calls of a model side by side, stopping each at the layers that are to be calibrated.

Each call has a thread, only to keep its place: one runs at a time, in a fixed order. So a layer sees
all batches before any goes past it, in a single pass, and nothing need know how the model is built.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple


class Stop(NamedTuple):
    """A call of a module that is about to be made."""

    target: int  # which layer it is
    arguments: tuple[Any, ...]  # keywords too, in the order of the parameters


class _Cancelled(BaseException):
    """Unwinds a call. Being no Exception, it gets past the model's own handlers."""


class Run(threading.Thread):
    """One call. `stop` is where it waits, or None before it starts and once it is over."""

    def __init__(self, call: Callable[[], object], quantized: bool) -> None:
        super().__init__(name="qlayers calibration", daemon=True)
        self.stop: Stop | None = None
        self.quantized, self._call = quantized, call
        self._is_watched, self._context = True, copy_context()
        self.assignments: dict[tuple[Any, str], Callable[[], None]] = {}  # by module and attribute
        self._go_on: SimpleQueue[bool] = SimpleQueue()
        self._reports: SimpleQueue[Stop | BaseException | None] = SimpleQueue()

    @staticmethod
    def current() -> "Run | None":
        """The caller's own. None on a thread of the user's, and within `unwatched`."""
        thread = threading.current_thread()
        return thread if isinstance(thread, Run) and thread._is_watched else None

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """For the inside of a layer, whose product is no second call."""
        self._is_watched = False
        try:
            yield
        finally:
            self._is_watched = True

    def advance(self) -> None:
        """Lets the call run to its next stop, and raises what it raises."""
        self.stop = None
        if self.ident is None:
            self.start()
        else:
            self._go_on.put(True)
        if isinstance(report := self._reports.get(), BaseException):
            raise report
        self.stop = report

    def cancel(self) -> None:
        """When this returns, the thread has ended."""
        self.stop = None
        self._go_on.put(False)
        if self.ident is not None:
            self.join()

    def wait_at(self, stop: Stop) -> None:
        """For the call itself."""
        self._reports.put(stop)
        del stop
        if not self._go_on.get():
            self._go_on.put(False)  # for any stop that it reaches while it unwinds
            raise _Cancelled
        for assign in self.assignments.values():
            assign()

    def run(self) -> None:
        try:
            self._context.run(self._call)
            self._reports.put(None)
        except BaseException as error:
            self._reports.put(error)


@contextmanager
def attributes_by_run(module_type: Any) -> Iterator[None]:
    """A forward may keep a tensor on `self`. Each run finds its own there when it goes on."""
    plain = module_type.__setattr__

    def assign(module: Any, name: str, value: Any) -> None:
        plain(module, name, value)
        if run := Run.current():
            run.assignments[module, name] = partial(plain, module, name, value)

    module_type.__setattr__ = assign
    try:
        yield
    finally:
        module_type.__setattr__ = plain
