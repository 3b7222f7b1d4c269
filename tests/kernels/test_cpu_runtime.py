"""The CPU kernels among threads, forks, fresh processes and other processors."""

import ctypes
import mmap
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest

from shared_kernels import cpu
from shared_kernels.cpu.jit import Kernel
from shared_kernels.cpu.threads import Worker, claim, run
from shared_kernels.formats import Format
from tests.kernels.test_cpu_decode import NVFP4, WINT4, check_gemm, dequantize, every_format, gemm
from tests.kernels.test_cpu_quantize import quantize, weights

N, K = 1500, 3001  # Enough work for four threads.

PRELUDE = f"""
import numpy as np
from shared_kernels import cpu
from tests.kernels.test_cpu_decode import WINT4, gemm, random_planes
cpu.set_num_threads(3)
tensors = random_planes(WINT4, {N}, {K}, np.random.default_rng(0))
def run(): return gemm(WINT4, tensors, np.ones((1, {K}), np.float32)).tobytes()
expected = run()
"""


def python(*arguments: str, **environment: str) -> str:
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def four_threads() -> Iterator[None]:
    before = cpu.get_num_threads()
    cpu.set_num_threads(4)
    yield
    cpu.set_num_threads(before)


def test_thread_count_changes_no_bit() -> None:
    w, x = weights(N, K), weights(70, K)

    def results(threads: int) -> list[bytes]:
        cpu.set_num_threads(threads)
        tensors = quantize(NVFP4, np.asfortranarray(w))
        products = [gemm(NVFP4, tensors, x[:m]) for m in (1, 2, 70)]
        return [array.tobytes() for array in (*tensors[:2], dequantize(NVFP4, tensors, K), *products)]

    assert results(1) == results(2) == results(7)


def test_concurrent_callers() -> None:
    tensors, x = quantize(WINT4, weights(N, K)), weights(8, K)
    check_gemm(WINT4, tensors, x)
    inputs = [x[start : start + m] for start in range(4) for m in (1, 4)] * 8

    def product(tokens: np.ndarray) -> bytes:
        return gemm(WINT4, tensors, tokens).tobytes()

    with ThreadPoolExecutor(6) as callers:
        assert list(callers.map(product, inputs)) == list(map(product, inputs))


def before_a_guard_page(array: np.ndarray) -> np.ndarray:
    """A copy that ends where any access faults."""
    size = (array.nbytes // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@every_format
@pytest.mark.parametrize("k", [1, 32, 531])
def test_nothing_is_touched_past_an_array(format: Format, k: int) -> None:
    w, bias = before_a_guard_page(weights(7, k)), before_a_guard_page(np.ones(7, np.float32))
    tensors = quantize(format, w).map(before_a_guard_page)
    for view in (w, before_a_guard_page(w.T).T):
        cpu.quantize(format, view, tensors)
        cpu.dequantize(format, tensors, view)
    for x in (w[-1:], w):
        cpu.gemm(format, tensors, x, bias, before_a_guard_page(np.zeros((len(x), 7), np.float32)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_fork_and_at_exit() -> None:
    script = """
import atexit, os
if os.fork() == 0:
    os._exit(run() != expected)
assert os.wait()[1] == 0
atexit.register(lambda: print(run() == expected))
"""
    assert python("-c", PRELUDE + script) == "True\n"


def test_a_second_process_loads_from_the_cache_and_imports_no_framework() -> None:
    script = """
import sys
print(len(cpu.matmul._gemv.dispatchers[0].stats.cache_hits), {"torch", "paddle"} & set(sys.modules))
"""
    check_gemm(WINT4, quantize(WINT4, weights(8, 128)), weights(1, 128))
    assert python("-c", PRELUDE + script) == "1 set()\n"


def _mark(_: None, address: int, worker: Worker) -> None:
    claim(address)


def loads_from_the_cache() -> bool:
    """Runs a kernel as a new process would."""
    kernel, marks = Kernel(_mark), np.zeros(1, np.int64)
    run(kernel, None, marks.ctypes.data, threads=1, scratch=0)
    assert marks[0] == 1
    return bool(kernel.dispatchers[0].stats.cache_hits)


DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[:-9],
    "zeroed": lambda content: bytes(len(content)),
    "machine code": lambda content: content.replace(b"\x7fELF", b"\x7fELG"),  # which still unpickles
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_cache_is_compiled_again(monkeypatch, tmp_path, damage) -> None:
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert not loads_from_the_cache() and loads_from_the_cache()
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(damage(path.read_bytes()))
    assert not loads_from_the_cache() and loads_from_the_cache()


def test_a_cache_that_can_be_neither_read_nor_written_is_passed_over(monkeypatch, tmp_path) -> None:
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    loads_from_the_cache()
    for path in list(tmp_path.rglob("*.nb?")):
        path.unlink()
        path.mkdir()
    assert not loads_from_the_cache()


def test_a_processor_without_extensions() -> None:
    """Takes the float16 conversions that use no special instruction."""
    tests = "every_scale or nearest_even or (every_code and e4m3)"
    python("-m", "pytest", "tests/kernels/test_cpu_decode.py", "-k", tests, NUMBA_CPU_NAME="generic")
