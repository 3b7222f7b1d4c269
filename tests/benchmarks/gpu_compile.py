"""Compiles a section's kernels ahead of timing it, on every core.

Threads run the layers, but NVRTC would make them take turns, so each of our kernels is compiled by a
process of its own. Humming's compilers are processes already.
"""

import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

from shared_kernels.cuda import compiler
from tests.benchmarks.timing import synchronize

CORES = min(16, os.cpu_count())
_COMPILE = f"""
import pickle, sys
from {compiler.__name__} import _compile
sys.stdout.buffer.write(_compile(*pickle.load(sys.stdin.buffer)))
"""


def compile_ahead(jobs):
    """Runs `jobs` for the kernels that they need. One that fails will fail again, and be reported, later."""
    binaries, lock = {}, threading.Lock()

    def compile_once(*arguments):
        key = repr(arguments)
        with lock:
            if key not in binaries:
                binaries[key] = compilers.submit(_compile_in_a_process, arguments)
        return binaries[key].result()

    synchronize()
    with (
        ThreadPoolExecutor(CORES) as compilers,
        patch.object(compiler, "_compile", compile_once),
        ThreadPoolExecutor(2 * CORES) as runners,  # some will be waiting for the same kernel
    ):
        for job in jobs:
            runners.submit(job)
    synchronize()


def _compile_in_a_process(arguments):
    # With no GPU in sight, NVRTC does not spend time on starting the driver.
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"}
    command, request = [sys.executable, "-c", _COMPILE], pickle.dumps(arguments)
    return subprocess.run(command, input=request, env=environment, stdout=subprocess.PIPE, check=True).stdout
