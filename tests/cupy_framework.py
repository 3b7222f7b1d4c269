"""CuPy as a third framework. It stands in for Paddle on a GPU.

Like Paddle, it has `[K, N]` float weights and streams that torch knows nothing of, and it runs
the same `quantize` and `linear`. Only the few calls below differ.
"""

import itertools
import sys

import cupy
import numpy as np

from qlayers._framework.protocol import Device
from qlayers._weight.quantize import quantize
from shared_kernels import dlpack
from tests.checks import CONFIGS, assert_product, seen_input, stored_weight
from tests.kits import random

SPIN = cupy.RawKernel(
    'extern "C" __global__ void spin() { for (long long t = clock64(); clock64() - t < 20000000;); }', "spin"
)


class CupyFramework:
    name, tensor_type, transposed = "cupy", cupy.ndarray, True
    view = staticmethod(dlpack.view)

    address = staticmethod(dlpack.pointer)

    def signature(self, x, bias):
        return self.view(x)[1:], None if bias is None else self.view(bias)[1:]

    def device(self, tensor):
        return Device("gpu", tensor.device.id)

    def dtype(self, tensor):
        return tensor.dtype.name

    def stream(self, device):
        return cupy.cuda.get_current_stream(device.number).ptr

    def empty(self, shape, dtype, device):
        return cupy.full((*shape[:-1], shape[-1] * np.dtype(dtype).itemsize), 255, np.uint8).view(dtype)

    def scratch(self, device):
        return None

    def all_finite(self, tensor):
        return bool(cupy.isfinite(tensor).all())

    def parameter(self, tensor):
        return tensor

    def needs_gradient(self, x, bias):
        return False


def plain(q):
    """`state_dict()`, less the `detach()` that CuPy does not have."""
    return q._spec.by_name(q._engine.plain(q._resident))


def main():
    rng, checked = np.random.default_rng(0), 0
    configs = [CONFIGS[name] for name in ("wint4-g128", "wint8-g-1", "wint4-g32-zeros", "w8a8")]
    with cupy.cuda.Stream(non_blocking=True):
        for config, dtype in itertools.product(configs, ("float16", "float32")):
            weight, bias = random(rng, (712, 200), dtype, 0.05), random(rng, 200, dtype)
            q = quantize(CupyFramework(), cupy.asarray(weight), config, "weight")
            stored = stored_weight({name: t.get() for name, t in plain(q).items()}, config, 712)
            assert np.array_equal(q.dequantize().get(), stored.T.astype(np.float32))
            assert np.linalg.norm(stored.T - weight) < 0.15 * np.linalg.norm(weight.astype(np.float64))
            for tokens, first in itertools.product((1, 16, 70), (0, 1)):
                x = random(rng, (tokens, 720), dtype)
                source, bias_tensor = cupy.asarray(x), cupy.asarray(bias)
                for _ in range(2):  # the first round compiles, which gives the stream time to catch up
                    late = cupy.zeros_like(source)
                    SPIN((1,), (1,), ())  # a launch on any other stream would now read zeros
                    late += source
                    y = q._linear(late[:, first : first + 712], bias_tensor).get()
                assert_product(y, seen_input({}, config, x[:, first : first + 712]), stored, bias)
                checked += 1
    assert sys.modules["torch"] is None
    print("checked", checked)
