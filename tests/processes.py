"""Processes that need not import the frameworks again, which takes longer than most tests do.

They are forked from a server that has imported those, but not `qlayers`, and they see no GPU. A test of
what gets imported, or of memory, needs `run_python` instead.
"""

import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
from contextlib import chdir
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import local_ranks

from tests.checks import ROOT

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["tests", "pytest", "torch._dynamo", "paddle", "transformers.modeling_utils", "shared_kernels.cpu"]
)
_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}  # CUDA does not survive a fork.
_PATIENCE_SECONDS = 600


def run_script(path):
    """Runs the file in the current folder, and returns its output."""
    return _run([os.environ], runpy.run_path, path)


def run_ranks(ranks, module, *arguments):
    """Runs `python -m module` as each rank of a group on gloo, and returns their output."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    environments = [local_ranks.environment(rank, ranks, port) for rank in range(ranks)]
    output = _run(environments, runpy.run_module, module, *arguments)
    assert output.count("passed") == ranks, output
    return output


def _run(environments, *command):
    with chdir(ROOT), mock.patch.dict(os.environ, _NO_GPU):
        forkserver.ensure_running()
    with tempfile.NamedTemporaryFile() as log:
        processes = [_CONTEXT.Process(target=_main, args=(dict(e), log.name, *command)) for e in environments]
        for process in processes:
            process.start()
        # Once one has failed, the others would wait for it forever.
        running = {process.sentinel: process for process in processes}
        try:
            while running:
                ended = wait(running, _PATIENCE_SECONDS)
                assert ended, Path(log.name).read_text()
                (process := running.pop(ended[0])).join()
                assert process.exitcode == 0, Path(log.name).read_text()
        finally:
            for process in running.values():
                process.kill()
        return Path(log.name).read_text()


def _main(environment, log, run, name, *arguments):
    os.environ.clear()
    os.environ.update(environment | _NO_GPU)
    for stream in sys.stdout, sys.stderr:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
    sys.argv[1:] = map(str, arguments)
    run(str(name), run_name="__main__")
