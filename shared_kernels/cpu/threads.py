"""Runs a kernel on several threads, which claim its tasks from a shared counter.

The threads are Python's, and kernels release the GIL. Unlike Numba's threading layers, that is safe
with concurrent callers, after a fork, and beside a framework's own OpenMP.
"""

import ctypes
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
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
            self.memory = np.zeros(floats + _CACHE_LINE, np.float32)
            self.floats, self.address = floats, (self.memory.ctypes.data | _CACHE_LINE - 1) + 1
        return self.address


def _default_count() -> int:
    cores = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    limit = os.environ.get("OMP_NUM_THREADS", "")  # Launchers set it to share a machine among ranks.
    return min(cores, int(limit)) if limit.isdecimal() and int(limit) else cores


def set_num_threads(count: int) -> None:
    """Limit the threads of one call, the caller's included. Results do not depend on it."""
    global _count, _pool
    if count < 1:
        raise ValueError(f"expected at least 1 thread, got {count}")
    _count, _pool = count, ThreadPoolExecutor(max(count - 1, 1), "qlayers")


def get_num_threads() -> int:
    return _count


_count: int
_pool: ThreadPoolExecutor
_workspace = _Workspace()
set_num_threads(_default_count())
if hasattr(os, "register_at_fork"):  # A child inherits the pool but not its threads.
    os.register_at_fork(after_in_child=lambda: set_num_threads(_count))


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
    helpers: list[Future[None]] = []
    try:
        with suppress(RuntimeError):  # The pool takes no work once the interpreter is exiting.
            helpers.extend(_pool.submit(work) for _ in range(threads - 1))
        work()
    finally:
        # No task is left for a helper that has not started. The others still use the caller's arrays.
        for started in [helper for helper in helpers if not helper.cancel()]:
            started.result()
