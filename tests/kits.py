"""One way to drive each framework on each device, so that a test is written once.

Arrays go in and come out as NumPy, and weights are always `[N, K]` on this side.
"""

import importlib

import numpy as np
import pytest

from tests.reference import dtype


class Kit:
    def __init__(self, device):
        self.lib = pytest.importorskip(self.name)
        self.ql = importlib.import_module(f"qlayers.{self.name}")
        self.nn, self.device, self.on_gpu = self.lib.nn, device, device != "cpu"
        self.framework = self.ql.Linear._framework

    def weight(self, array):
        return self.tensor(array.T if self.framework.transposed else array)

    def weight_array(self, tensor):
        return self.array(tensor).T if self.framework.transposed else self.array(tensor)

    def state(self, holder):
        return {name: self.array(tensor) for name, tensor in holder.state_dict().items()}

    def layer(self, weight, config, bias=None):
        return self.ql.Linear.from_float(self.float_linear(weight, bias), config)

    def parallel(self, kind, *arguments, **options):
        name = "ReplicatedLinear" if kind == "Replicated" else f"{kind}ParallelLinear"
        return getattr(self.ql, name)(*arguments, **{"device": self.device, **options})

    def tensor(self, array):
        array = np.array(array, order="C")
        if array.dtype.kind != "V" and "float8" not in array.dtype.name:
            return self._from_numpy(array)
        return self.framework.reinterpret(
            self._from_numpy(array.view(_BITS[array.itemsize])), array.dtype.name
        )

    def array(self, tensor):
        tensor = self.framework.copy(tensor, "cpu")
        return self.framework.view(tensor).numpy().copy()


_BITS = {1: np.uint8, 2: np.int16}


class TorchKit(Kit):
    name = "torch"

    def __init__(self, device):
        super().__init__(device)
        self.Module = self.nn.Module

    def available(self):
        return not self.on_gpu or self.lib.cuda.is_available()

    def _from_numpy(self, array):
        return self.lib.from_numpy(array).to(self.device)

    def float_linear(self, weight, bias=None):
        linear = self.nn.Linear(1, 1, bias=bias is not None)
        linear.out_features, linear.in_features = weight.shape
        linear.weight = self.nn.Parameter(self.weight(weight))
        if bias is not None:
            linear.bias = self.nn.Parameter(self.tensor(bias))
        return linear

    def cast(self, module, name):
        return module.to(getattr(self.lib, name))

    def load(self, module, state):
        return module.load_state_dict(state)

    def trainable(self, array):
        return self.tensor(array).requires_grad_()


class PaddleKit(Kit):
    name = "paddle"

    def __init__(self, device):
        super().__init__(device)
        self.Module = self.nn.Layer

    def available(self):
        return not self.on_gpu or (
            self.lib.is_compiled_with_cuda() and self.lib.device.cuda.device_count() > 0
        )

    def _from_numpy(self, array):
        return self.lib.to_tensor(array, place=self.device)

    def float_linear(self, weight, bias=None):
        parameter = self.lib.base.framework.EagerParamBase.from_tensor
        linear = self.nn.Linear(1, 1, bias_attr=None if bias is not None else False)
        linear.weight = parameter(self.weight(weight))
        if bias is not None:
            linear.bias = parameter(self.tensor(bias))
        return linear

    def cast(self, module, name):
        return module.to(dtype=name)

    def load(self, module, state):
        return module.set_state_dict(state)

    def trainable(self, array):
        tensor = self.tensor(array)
        tensor.stop_gradient = False
        return tensor


def random(rng, shape, name="float32", scale=1.0):
    return (rng.standard_normal(shape, np.float32) * np.float32(scale)).astype(dtype(name))


def same_bytes(first, second):
    """Whether two arrays, or two dicts of them, are identical to the bit."""
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same_bytes(first[key], second[key]) for key in first)
    return (first.dtype, first.shape, first.tobytes()) == (second.dtype, second.shape, second.tobytes())
