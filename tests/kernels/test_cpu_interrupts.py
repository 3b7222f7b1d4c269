"""Ctrl-C at every step of a threaded call. The caller's arrays may be freed as soon as it raises."""

import itertools
import os
import signal
import sys
import threading
import time
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

from shared_kernels import cpu
from shared_kernels.cpu import threads
from tests.kernels.test_cpu_decode import WINT4, gemm, random_planes


@pytest.fixture(autouse=True)
def three_threads():
    before = cpu.get_num_threads()
    cpu.set_num_threads(3)
    yield
    cpu.set_num_threads(before)


def interrupted_at(step, call):
    """Whether `call` got as far as `step`. Steps are instructions of ours, and calls of any function."""
    steps = itertools.count()

    def trace(frame, event, _):
        if event in ("call", "opcode") and next(steps) == step:
            raise KeyboardInterrupt
        frame.f_trace_opcodes = True
        return trace if frame.f_code.co_filename == threads.__file__ else None

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


class SlowHelpers:
    """Stands for a kernel that the helpers enter first and leave last."""

    def __init__(self, linger=lambda: time.sleep(0.002)):
        self.caller, self.linger, self.entered = threading.current_thread(), linger, SimpleQueue()
        self.over, self.inside, self.late = False, [], []

    def __call__(self, *_):
        if threading.current_thread() is self.caller:
            self.entered.get(timeout=60)
            return
        self.inside.append(None)
        self.late.append(self.over)
        self.entered.put(None)
        self.linger()
        self.inside.pop()

    def run(self):
        threads.run(SimpleNamespace(compiled=lambda _: self), None, threads=3, scratch=1)

    def outlived_the_call(self):
        self.over = True
        inside = bool(self.inside)
        SlowHelpers().run()  # Helpers take work in order, so any that was left has now begun.
        return inside or any(self.late)


def test_no_helper_outlives_the_call():
    for step in itertools.count():
        kernel = SlowHelpers()
        interrupted = interrupted_at(step, kernel.run)
        assert not kernel.outlived_the_call(), f"step {step}"
        if not interrupted:
            break
    assert step > 50


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_nor_when_ctrl_c_is_pressed_again_and_again():
    pressing, received = threading.Lock(), SimpleQueue()

    def interrupt(*_):
        received.put(None)
        raise KeyboardInterrupt

    def linger():
        if pressing.acquire(blocking=False):
            for _ in range(4):
                time.sleep(0.02)
                if not kernel.over:
                    signal.pthread_kill(kernel.caller.ident, signal.SIGUSR1)
                    received.get(timeout=60)

    kernel, earlier = SlowHelpers(linger), signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            kernel.run()
        assert not kernel.outlived_the_call()
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def test_scratch_is_never_left_pointing_at_freed_memory():
    for step in itertools.count():
        workspace = threads._Workspace()
        workspace.scratch(8)
        if not interrupted_at(step, lambda workspace=workspace: workspace.scratch(1 << 16)):
            break
        address = workspace.scratch(8)
        assert 0 <= address - workspace.memory.ctypes.data <= workspace.memory.nbytes - 32, f"step {step}"


def test_the_next_product_is_right(rng):
    tensors, x = random_planes(WINT4, 3200, 1024, rng), np.ones((1, 1024), np.float32)
    assert threads.threads_for(3200 * 1024) == 3
    expected = gemm(WINT4, tensors, x).tobytes()
    for step in itertools.count():
        if not interrupted_at(step, lambda: gemm(WINT4, tensors, x)):
            break
        assert gemm(WINT4, tensors, x).tobytes() == expected, f"step {step}"
