import numpy as np
import pytest

from qlayers._engines import selection
from shared_kernels.cpu.backend import CpuBackend
from shared_kernels.dlpack import CPU, ITEM_BYTES, View, dense_strides
from shared_kernels.formats import QuantTensors
from tests.conftest import CPU_KITS, GPU_KITS, make_kit


class PrepackingBackend(CpuBackend):
    """Like `cuda`, it keeps all tensors in one private buffer."""

    @property
    def prepack(self):
        return self

    def size(self, matrix):
        return sum(map(_bytes, matrix.format.tensor_specs(matrix.n, matrix.k).present()))

    def pack(self, matrix, tensors, out, stream):
        for source, target in zip(tensors.present(), _inside(matrix, out).present(), strict=True):
            target.numpy()[...] = source.numpy()

    def unpack(self, matrix, packed, out, stream):
        for source, target in zip(_inside(matrix, packed).present(), out.present(), strict=True):
            target.numpy()[...] = source.numpy()

    def gemm(self, matrix, weight, dtype, out_dtype):
        return super().gemm(matrix, _inside(matrix, weight.codes), dtype, out_dtype)

    def mapped_gemm(self, matrix, experts, *rest):
        return super().mapped_gemm(matrix, [_inside(matrix, expert.codes) for expert in experts], *rest)


def _bytes(spec):
    return -(-int(np.prod(spec.shape)) * ITEM_BYTES[spec.dtype] // 16) * 16


def _inside(matrix, packed):
    views, at = [], packed.pointer + packed.shape[0]
    for spec in matrix.format.tensor_specs(matrix.n, matrix.k):
        at -= _bytes(spec) if spec else 0
        views.append(spec and View(at, (CPU, 0), spec.dtype, spec.shape, dense_strides(spec.shape)))
    return QuantTensors(*views)


_PLAIN = [kit for kit in CPU_KITS if "framework" not in kit.id]
_PREPACKED = [pytest.param((*kit.values[0][:2], "prepacked"), id=f"{kit.id}-prepacked") for kit in _PLAIN]


@pytest.fixture(params=_PLAIN + _PREPACKED + [kit for kit in GPU_KITS if kit.id.endswith(("cuda", "triton"))])
def storage_kit(request, monkeypatch):
    """Each way of holding a weight: plain and prepacked, on the CPU and on a GPU."""
    if request.param[2] == "prepacked":
        monkeypatch.setattr(selection, "_backend", lambda *_: PrepackingBackend())
    return make_kit(*request.param, monkeypatch)


@pytest.fixture(params=_PLAIN)
def host_kit(request, monkeypatch):
    """Each framework once, for what no method has a part in."""
    return make_kit(*request.param, monkeypatch)
