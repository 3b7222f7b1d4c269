"""A fork while another thread is importing or compiling leaves a child that works.

The cases run one after another in a new process, which has imported little.
"""

import faulthandler
import importlib
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shared_kernels.formats import INT8, WHOLE, Format
from shared_kernels.gpu.cache import cached

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
reached, forked = threading.Event(), threading.Event()


def linger(seconds=0.2):
    """Keeps the other thread where it is, until the fork is done or has plainly waited."""
    if threading.current_thread() is not threading.main_thread() and not reached.is_set():
        reached.set()
        forked.wait(seconds)
    return b""


def fork_during(work, in_child=None):
    reached.clear()
    forked.clear()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(work)
        assert reached.wait(120)
        if os.fork() == 0:
            faulthandler.dump_traceback_later(120, exit=True)
            try:
                (in_child or work)()
                os._exit(0)
            finally:
                os._exit(1)
        forked.set()
        other.result()
        assert os.wait()[1] == 0


def linger_in_import(file, seconds=0.2):
    sys.addaudithook(lambda event, code: event == "exec" and file in repr(code) and linger(seconds))


def quantize():
    from qlayers._packing.quantize import quantize_array

    quantize_array(Format(INT8, (1, WHOLE), "float32"), np.ones((2, 8), np.float32))


def during_our_lazy_import():
    linger_in_import("numba/__init__.py")
    fork_during(quantize)


def during_the_import_of_one_of_our_modules():
    linger_in_import("_parity/excerpts.py")
    fork_during(lambda: importlib.import_module("qlayers._parity.records"))


def during_an_import_by_a_library_that_we_call():
    def library():
        return importlib.import_module("colorsys").rgb_to_hls and b""

    linger_in_import("colorsys.py")
    fork_during(lambda: cached("import", library), in_child=library)


def during_a_cpu_compile():
    from numba.core import event

    from shared_kernels.cpu.jit import Kernel
    from shared_kernels.cpu.threads import Worker

    class Listener(event.Listener):
        def on_start(self, _):
            linger()

        def on_end(self, _): ...

    def nothing(_: None, worker: Worker) -> None: ...

    with event.install_listener("numba:llvm_lock", Listener()):
        fork_during(lambda: Kernel(nothing).compiled(None))


def during_a_gpu_compile():
    fork_during(lambda: cached("compile", linger))


def during_an_import_that_is_none_of_ours():
    """It may never end, as that of a server does."""
    linger_in_import("sched.py", 120)
    start = time.monotonic()
    fork_during(lambda: importlib.import_module("sched"), in_child=lambda: None)
    assert time.monotonic() - start < 120


def test_the_child_works(monkeypatch, tmp_path):
    from tests.checks import run_python  # It imports Numba, which a case must be the first to do.

    monkeypatch.setenv("QLAYERS_CACHE_DIR", str(tmp_path))
    calls = (f"cases.{name}()" for name in globals() if name.startswith("during_"))
    run_python("\n".join([f"import {__name__} as cases", *calls]))
