"""Runs the Triton back end under Triton's interpreter, and checks every address that it touches."""

import importlib
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from shared_kernels.backend import Matrix
from shared_kernels.dlpack import CPU, View
from shared_kernels.formats import (
    E4M3,
    QuantTensors,
)
from shared_kernels.triton.compiler import Target
from tests.reference import dtype

triton = pytest.importorskip("triton")
tl = importlib.import_module("triton.language")
interpreter = importlib.import_module("triton.runtime.interpreter")

ARRAYS = []  # all that a kernel may touch


def view(array):
    ARRAYS.append(array)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return View(array.ctypes.data, (CPU, 0), array.dtype.name, array.shape, strides)


def typed(kind, values):
    """The next of a launch's flat values as a parameter, which must keep the promise of its type."""
    if not isinstance(kind, str):
        return getattr(kind, "_make", tuple)([typed(field, values) for field in kind])
    (kind, _, multiple), value = kind.partition(":"), next(values)
    assert not multiple or value % int(multiple) == 0
    number = np.array([value], {"i32": np.int32, "i64": np.int64, "fp32": np.float32}.get(kind, np.uint64))
    return tl.tensor(interpreter.TensorHandle(number, tl.str_to_ty(kind, None)), tl.str_to_ty(kind, None))


@cache
def rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def interpret(function, *arguments, **constants):
    plain = (argument.value if isinstance(argument, tl.constexpr) else argument for argument in arguments)
    return rewritten(function.fn)(*plain, **constants)


def launch(program, grid, stream, *arguments):
    values = iter(arguments)
    parameters = typed(program.types, values)
    assert next(values, None) is None
    interpreter.interpreter_builder.set_grid_dim(grid, 1, 1)
    with np.errstate(all="ignore"):
        for index in range(grid):
            interpreter.interpreter_builder.set_grid_idx(index, 0, 0)
            interpret(program.function, *parameters, **program.constants)


def floats(handle):
    stored_as_bits = {"bf16": "bfloat16", "fp8e4nv": E4M3.name}.get(handle.dtype.scalar.name)
    return handle.data.view(dtype(stored_as_bits)) if stored_as_bits else handle.data


def cast(_, source, target, *rounding):
    if target.scalar == tl.bfloat16:
        return interpreter.TensorHandle(source.data.astype(dtype("bfloat16")).view(np.uint16), tl.bfloat16)
    return interpreter.TensorHandle(floats(source).astype(interpreter._get_np_dtype(target)), target.scalar)


def dot(_, a, b, total, *precision):
    product = floats(a).astype(total.data.dtype) @ floats(b).astype(total.data.dtype)
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


def within_arrays(access, mask_position):
    def checked(builder, pointers, *rest):
        addresses = pointers.data[np.broadcast_to(rest[mask_position].data.astype(bool), pointers.data.shape)]
        if addresses.size:
            bounds = map(np.lib.array_utils.byte_bounds, ARRAYS)
            assert any(low <= addresses.min() and addresses.max() < high for low, high in bounds)
        return access(builder, pointers, *rest)

    return checked


@pytest.fixture
def backend(monkeypatch):
    """Interprets for one test only, checks every address, and repairs bfloat16 and loop bounds."""
    module, builder = importlib.import_module("shared_kernels.triton.backend"), interpreter.InterpreterBuilder
    for kernels in ("convert", "dispatch", "gemm", "packed", "quantize"):
        importlib.import_module(f"shared_kernels.triton.kernels.{kernels}")
    gpu = SimpleNamespace(target=Target("rocm", "gfx942"), launch=launch, flops_per_byte=247)
    monkeypatch.setattr(module, "device", lambda platform, index: gpu)
    monkeypatch.setattr(triton.JITFunction, "__call__", interpret)
    monkeypatch.setattr(builder, "cast_impl", cast)
    monkeypatch.setattr(builder, "create_fp_to_fp", cast)
    monkeypatch.setattr(builder, "create_dot", dot)
    monkeypatch.setattr(builder, "create_masked_load", within_arrays(builder.create_masked_load, 0))
    monkeypatch.setattr(builder, "create_masked_store", within_arrays(builder.create_masked_store, 1))
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
    yield module.TritonBackend("rocm", 0)
    scope.restore()
    ARRAYS.clear()


def prepacked(backend, format, tensors, k, activations=None):
    """Memory that packing leaves unwritten is NaN in each float type."""
    matrix = Matrix(format, len(tensors.codes), k, activations)
    packed = view(np.full(backend.prepack.size(matrix), 255, np.uint8))
    backend.prepack.pack(matrix, tensors.map(view), packed, 0)
    return matrix, QuantTensors(packed)


@pytest.fixture
def eight_bit(backend):
    """The back end as on a card whose tensor cores take both INT8 and E4M3."""
    backend._device.target = Target("rocm", "gfx950")
    return backend
