import os
import zlib
from collections import defaultdict
from ctypes import c_size_t, c_uint64, c_void_p
from functools import cache
from importlib.util import find_spec
from math import prod

import numpy as np
import pytest

from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.gpu import driver
from tests.kits import PaddleKit, TorchKit
from tests.pairs import covering_pairs

FORCED = {
    "sm80": {"QLAYERS_CUDA_ARCH": "80"},
    "sm89": {"QLAYERS_CUDA_ARCH": "89"},
    "framework": {"QLAYERS_METHOD": "framework"},
    "triton": {"QLAYERS_METHOD": "triton"},
}
CPU_KITS = [
    pytest.param((kind, "cpu", forced), id="-".join(filter(None, [kind.name, forced])))
    for kind in (TorchKit, PaddleKit)
    for forced in (None, "framework")
]
GPU_KITS = [
    pytest.param((kind, device, forced), id=f"{kind.name}-gpu-{forced or 'cuda'}", marks=pytest.mark.gpu)
    for kind, device in ((TorchKit, "cuda"), (PaddleKit, "gpu:0"))
    for forced in (None, *FORCED)
]


def pytest_addoption(parser):
    parser.addoption(
        "--full", action="store_true", help="run every combination of parameters, not every pair"
    )


def pytest_configure(config):
    """Workers fill the cores, so more threads would only spin. BLAS must know before it is imported."""
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(trylast=True)  # Pairs are chosen among what -k and -m have left.
def pytest_collection_modifyitems(config, items):
    kept = items
    # Without a driver, GPU tests are left out. Asked for by name, they are not.
    if "gpu" not in config.option.markexpr and not os.path.exists("/dev/nvidiactl"):
        kept = [item for item in kept if not item.get_closest_marker("gpu")]
    if not config.option.full:
        kept = pairwise(item for item in kept if not item.get_closest_marker("full"))
    kept = set(kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pairwise(items):
    """Cases that will be skipped are chosen apart, so that no pair is left to one of them."""
    tests = defaultdict(dict)
    for item in items:
        if not hasattr(item, "callspec"):
            yield item
            continue
        kits = [value for name, value in item.callspec.params.items() if name.endswith("kit")]
        runs = all(can_run(*kit[:2]) for kit in kits)
        tests[item.parent, item.originalname, runs][tuple(item.callspec._idlist)] = item
    for cases in tests.values():
        alike = [mark.args for mark in next(iter(cases.values())).iter_markers("alike")]
        yield from map(cases.get, covering_pairs(cases, alike))


@cache
def can_run(kind, device):
    return bool(find_spec(kind.name)) and (device == "cpu" or kind(device).available())


def make_kit(kind, device, forced, monkeypatch):
    """A kit whose every new tensor and bare scratch is poisoned: all bits set is NaN in each float type."""
    kit = kind(device)
    if not kit.available():
        pytest.skip(f"this {kit.name} has no GPU")
    for name, value in FORCED.get(forced, {}).items():
        monkeypatch.setenv(name, value)
    kit.method = os.environ.get("QLAYERS_METHOD") or ("cuda" if kit.on_gpu else "cpu")
    framework = type(kit.framework)
    empty, scratch = (getattr(one, "unpoisoned", one) for one in (framework.empty, framework.scratch))

    def poisoned(self, shape, dtype, device):
        if not prod(shape) or device.platform == "meta":
            return empty(self, shape, dtype, device)
        if not shape:
            return self.reshape(poisoned(self, (1,), dtype, device), ())
        memory = empty(self, (*shape[:-1], shape[-1] * ITEM_BYTES[dtype]), "uint8", device).fill_(255)
        return self.reinterpret(memory, dtype).detach()

    def poisoned_scratch(self, device):
        def take(size, stream):
            address = bare.take(size, stream)
            with driver.device(device.number).current():
                driver.call("cuMemsetD8Async", c_uint64(address), 255, c_size_t(size), c_void_p(stream))
            return address

        bare = scratch(self, device)
        return bare and bare._replace(take=take)

    poisoned.unpoisoned, poisoned_scratch.unpoisoned = empty, scratch
    monkeypatch.setattr(framework, "empty", poisoned)
    monkeypatch.setattr(framework, "scratch", poisoned_scratch)
    return kit


@pytest.fixture(params=CPU_KITS + GPU_KITS)
def kit(request, monkeypatch):
    return make_kit(*request.param, monkeypatch)


@pytest.fixture(params=[kit for kit in CPU_KITS + GPU_KITS if kit.id.endswith("framework")])
def framework_kit(request, monkeypatch):
    return make_kit(*request.param, monkeypatch)


@pytest.fixture(params=CPU_KITS)
def cpu_kit(request, monkeypatch):
    return make_kit(*request.param, monkeypatch)


@pytest.fixture(params=GPU_KITS)
def gpu_kit(request, monkeypatch):
    return make_kit(*request.param, monkeypatch)


@pytest.fixture
def torch_cpu(monkeypatch):
    return make_kit(TorchKit, "cpu", None, monkeypatch)


@pytest.fixture
def paddle_cpu(monkeypatch):
    return make_kit(PaddleKit, "cpu", None, monkeypatch)


@pytest.fixture(params=[None, *FORCED], ids=["cuda", *FORCED])
def torch_gpu(request, monkeypatch):
    kit = make_kit(TorchKit, "cuda", request.param, monkeypatch)
    yield kit
    kit.lib.cuda.synchronize()


@pytest.fixture
def cuda_kit(monkeypatch):
    return make_kit(TorchKit, "cuda", None, monkeypatch)


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
