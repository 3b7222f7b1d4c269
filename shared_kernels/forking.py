"""Makes a fork wait until no other thread is importing or compiling for us.

A child inherits the locks that those take, but not the threads that would release them. Imports are
found on the threads' stacks, which also shows those that a library makes when we call it.
"""

import _imp
import logging  # noqa: F401  Imports need its lock, which its earlier hook then takes only after ours.
import os
import sys
import threading
import time
from traceback import walk_stack
from types import FrameType

_PACKAGES = {"qlayers", "shared_kernels", "torch_impl", "paddle_impl"}

compiling = threading.RLock()  # Numba and Triton each compile on one thread at a time anyway.


def _imports_for_us(innermost: FrameType) -> bool:
    """Whether it is in an import that our code led to, or in that of one of our modules."""
    importing = False
    for frame, _ in walk_stack(innermost):
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "_find_and_load" and "importlib" in frame.f_code.co_filename:
            importing, module = True, frame.f_locals["name"]
        if importing and str(module).partition(".")[0] in _PACKAGES:
            return True
    return False


def _pause() -> None:
    while True:
        compiling.acquire()
        _imp.acquire_lock()  # No import can begin now.
        others = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
        if not any(map(_imports_for_us, others)):
            return
        _resume()
        time.sleep(0.005)


def _resume() -> None:
    compiling.release()
    _imp.release_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume)
