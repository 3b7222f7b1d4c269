"""Compiles a section's kernels ahead of timing it, on every core. Humming's compilers are processes too."""

import os
from concurrent.futures import ThreadPoolExecutor

from shared_kernels.cuda.compiler import in_processes
from tests.benchmarks.timing import synchronize


def compile_ahead(jobs):
    """Runs `jobs` for the kernels that they need. One that fails will fail again, and be reported, later."""
    synchronize()
    # Some threads will be waiting for the same kernel.
    with in_processes(), ThreadPoolExecutor(2 * min(16, os.cpu_count())) as runners:
        for job in jobs:
            runners.submit(job)
    synchronize()
