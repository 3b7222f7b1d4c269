"""Runs a kernel on several threads, which claim its tasks from a shared counter.

The threads are Python's, and kernels release the GIL. Unlike Numba's threading layers, that is safe
with concurrent callers, after a fork, and beside a framework's own OpenMP.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

import numba
import numpy as np

from shared_kernels.cpu.jit import Kernel, traced
from shared_kernels.cpu.simd import BUILDER, I64, Pointer, Value
from shared_kernels.formats import Element

# About 100 microseconds, counted in weights decoded. Waking a thread for less loses time.
WORK_PER_THREAD = 1 << 20
_CACHE_LINE = 64


class Worker(NamedTuple):
    """A kernel's last argument."""

    counter: int  # address of the next task's number
    scratch: int  # address of this thread's own memory


@traced
def claim(counter: Value) -> Value:
    """The number of a task that no other thread gets."""
    return Value(BUILDER.get().atomic_rmw("add", Pointer(counter, I64).node, I64(1), "monotonic"))


class _Workspace(threading.local):
    def __init__(self) -> None:
        self.counter = ctypes.c_int64()
        self.floats = self.address = 0

    def scratch(self, floats: int) -> int:
        if floats > self.floats:
            self.floats = 0  # in case of an interrupt, since the old memory is about to go
            self.memory = np.zeros(floats + _CACHE_LINE, np.float32)
            self.address = (self.memory.ctypes.data | _CACHE_LINE - 1) + 1
            self.floats = floats
        return self.address


class _Helpers:
    """Threads that take up offers of work. An interrupt can leave an executor's locks held, but not these.

    An offer comes with a lock, which a helper holds while it works. So a caller that takes the lock
    has either waited for the helper or withdrawn the offer.
    """

    def __init__(self) -> None:
        self._offers: SimpleQueue[tuple[Callable[[], None], threading.RLock]] = SimpleQueue()
        self._started = 0

    def offer(self, work: Callable[[], None], locks: "list[threading.RLock]") -> None:
        with suppress(RuntimeError):  # No thread starts once the interpreter is exiting.
            while self._started < len(locks):
                threading.Thread(target=self._serve, name="qlayers", daemon=True).start()
                self._started += 1
        for lock in locks[: self._started]:
            self._offers.put((work, lock))

    def _serve(self) -> None:
        while True:
            work, lock = self._offers.get()
            if lock.acquire(blocking=False):
                try:
                    with suppress(MemoryError):  # With no scratch it claims no task, and the others do all.
                        work()
                finally:
                    lock.release()


def _default_count() -> int:
    cores = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    limit = os.environ.get("OMP_NUM_THREADS", "")  # Launchers set it to share a machine among ranks.
    return min(cores, int(limit)) if limit.isdecimal() and int(limit) else cores


def set_num_threads(count: int) -> None:
    """Limit the threads of one call, the caller's included. Results do not depend on it."""
    global _count
    if count < 1:
        raise ValueError(f"expected at least 1 thread, got {count}")
    _count = count


def get_num_threads() -> int:
    return _count


_count, _helpers, _workspace = _default_count(), _Helpers(), _Workspace()
if hasattr(os, "register_at_fork"):  # A child inherits no threads.
    os.register_at_fork(after_in_child=lambda: globals().update(_helpers=_Helpers()))


def threads_for(work: int) -> int:
    return min(_count, work // WORK_PER_THREAD) or 1


def run(kernel: Kernel, element: Element | None, *arguments: Any, threads: int, scratch: int) -> None:
    """Call `kernel(element, *arguments, worker)` on each thread, with `scratch` floats of its own."""
    compiled = kernel.compiled(element)
    _workspace.counter.value = 0
    counter = ctypes.addressof(_workspace.counter)

    def work() -> None:
        compiled(element, *arguments, Worker(counter, _workspace.scratch(scratch)))

    if threads == 1:
        return work()
    locks = [threading.RLock() for _ in range(threads - 1)]
    try:
        _helpers.offer(work, locks)
        work()
        _take(locks)
    except BaseException:
        # Helpers may still be using the caller's arrays, so not even a further Ctrl-C ends the wait.
        while True:
            try:
                _take(locks)
                break
            except BaseException:
                continue
        raise


def _take(locks: "list[threading.RLock]") -> None:
    """They are re-entrant, so this can start again wherever it was interrupted."""
    for lock in locks:
        lock.acquire()
