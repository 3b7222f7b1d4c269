"""Triton's dense products under its interpreter, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest

from qlayers._config.schemes import ACTIVATIONS
from shared_kernels.backend import Matrix
from shared_kernels.formats import (
    E4M3,
    E8M0,
    FLOAT_DTYPES,
    WHOLE,
    Format,
    QuantTensors,
    round_up,
)
from shared_kernels.triton.compiler import Target
from tests import reference
from tests.checks import assert_product
from tests.kernels import triton_interpreter
from tests.kernels.scratch import poisoned_scratch
from tests.kernels.test_cpu_decode import FORMATS, NVFP4, WINT4, every_format, name
from tests.kernels.test_cpu_quantize import assert_same_bytes, poisoned, quantize, weights
from tests.kernels.triton_interpreter import ARRAYS, prepacked, view
from tests.reference import dtype, random_planes

backend, eight_bit = triton_interpreter.backend, triton_interpreter.eight_bit
FP8_ROWS, INT8_ROWS = ACTIVATIONS["fp8_per_token"], ACTIVATIONS["int8_per_token"]


def aligned_rows(array):
    """Between the rows, all bits are set: that is NaN in each float type."""
    memory = np.full((len(array), round_up(array.shape[1] + 1, 16) * array.itemsize), 255, np.uint8)
    rows = memory.view(array.dtype)[:, : array.shape[1]]
    rows[:] = array
    return view(rows)


def run(gemm, rows, bias, y, *scales):
    gemm.borrow_from(poisoned_scratch(lambda array: ARRAYS.append(array) or array))
    addresses = 0 if bias is None else view(bias).pointer, view(y).pointer
    gemm(rows.pointer, len(y), rows.strides[0], *addresses, 0, *scales)
    return y


def multiply(backend, format, tensors, x, bias=None):
    gemm = backend.gemm(*prepacked(backend, format, tensors, x.shape[1]), x.dtype.name, x.dtype.name)
    return run(gemm, aligned_rows(x), bias, np.full((len(x), len(tensors.codes)), 12288, x.dtype))


@every_format
@pytest.mark.parametrize("x_dtype", FLOAT_DTYPES)
@pytest.mark.parametrize(
    ("tokens", "n", "k"), [(1, 1, 1), (17, 33, 160), (70, 131, 135), (257, 5, 67), (2, 16, 2152)]
)
def test_gemm(backend, rng, format, x_dtype, tokens, n, k):
    tensors, x = random_planes(format, n, k, rng), rng.standard_normal((tokens, k)).astype(dtype(x_dtype))
    bias = rng.standard_normal(n).astype(x.dtype) if tokens < 100 else None
    y = multiply(backend, format, tensors, x, bias)
    rounded = format.block[1] in (32, 64) and format.scale_dtype == x_dtype
    assert_product(y, x, reference.dequantize(format, tensors, k), bias, rounded_weights=rounded)


def test_gemm_takes_an_outer_scale_for_each_row(backend, rng):
    format, x = replace(NVFP4, outer_by_row=True), rng.standard_normal((2, 48)).astype(np.float16)
    tensors = random_planes(format, 35, 48, rng)._replace(outer=rng.uniform(0, 1e-3, 35).astype(np.float32))
    y = multiply(backend, format, tensors, x)
    assert_product(y, x, reference.dequantize(NVFP4, tensors, 48), rounded_weights=False)


@pytest.mark.parametrize("x_dtype", FLOAT_DTYPES)
def test_nan_reaches_only_its_own_token_or_output(backend, rng, x_dtype):
    format = Format(E4M3, (1, 32), E8M0)
    tensors, x = random_planes(format, 6, 70, rng), np.zeros((3, 70), dtype(x_dtype))
    tensors.codes.view(np.uint8)[1, 69], tensors.scales[4, 0], x[2, 5] = 0xFF, 255, np.nan
    expected = np.zeros((3, 6))
    expected[2], expected[:, [1, 4]] = np.nan, np.nan
    np.testing.assert_array_equal(multiply(backend, format, tensors, x).astype(np.float64), expected)


@pytest.mark.parametrize("block", [(WHOLE, WHOLE), (1, WHOLE), (1, 128)], ids=str)
@pytest.mark.parametrize(
    "format", [WINT4, FORMATS[2], NVFP4, FORMATS[-1], Format(E4M3, (128, 128), "float32")], ids=name
)
@pytest.mark.parametrize(("tokens", "n", "k"), [(3, 33, 1056), (70, 130, 135)])
def test_quantized_activations_are_multiplied_exactly_in_16_bits(backend, rng, block, format, tokens, n, k):
    x_format = Format(E4M3, block, "float32")
    tensors, x = random_planes(format, n, k, rng), random_planes(x_format, tokens, k, rng)
    matrix, weight = prepacked(backend, format, tensors, k)
    assert backend.quantized_gemm(matrix, weight, x_format, "float32") is None
    values = backend.x_values(matrix, x_format, "float32")
    assert values.element.bits == 16
    rows, scales = (
        aligned_rows(x.codes.astype(np.float32).astype(dtype(values.element.name))),
        aligned_rows(x.scales.T),
    )
    bias, y = rng.standard_normal(n).astype(np.float32), np.full((tokens, n), np.nan, np.float32)
    run(
        backend.quantized_gemm(matrix, weight, values, "float32"),
        rows,
        bias,
        y,
        scales.pointer,
        scales.strides[0],
    )
    assert_product(y, reference.dequantize(x_format, x, k), reference.dequantize(format, tensors, k), bias)


def multiply_codes(backend, format, tensors, x_format, x, bias=None):
    (tokens, k), n = x.codes.shape, len(tensors.codes)
    gemm = backend.quantized_gemm(*prepacked(backend, format, tensors, k, x_format), x_format, "float32")
    scales, y = aligned_rows(x.scales.T), np.full((tokens, n), 12288, np.float32)
    return run(gemm, aligned_rows(x.codes), bias, y, scales.pointer, scales.strides[0])


@pytest.mark.parametrize(
    ("format", "x_format"),
    [
        (FP8_ROWS, FP8_ROWS),
        (ACTIVATIONS["fp8_per_tensor"], ACTIVATIONS["fp8_per_tensor"]),
        (FP8_ROWS, ACTIVATIONS["fp8_per_group"]),
        (FP8_ROWS, Format(E4M3, (1, 128), E8M0)),
        (replace(INT8_ROWS, scale_dtype="bfloat16"), INT8_ROWS),
    ],
    ids=name,
)
@pytest.mark.parametrize(("tokens", "n", "k"), [(1, 1, 1), (3, 33, 2152), (140, 130, 135)])
def test_codes_of_one_type_are_multiplied_as_they_are(eight_bit, rng, format, x_format, tokens, n, k):
    tensors, x = random_planes(format, n, k, rng), random_planes(x_format, tokens, k, rng)
    bias = rng.standard_normal(n).astype(np.float32)
    y = multiply_codes(eight_bit, format, tensors, x_format, x, bias)
    assert_product(y, reference.dequantize(x_format, x, k), reference.dequantize(format, tensors, k), bias)

    (matrix, weight), back = prepacked(eight_bit, format, tensors, k, x_format), poisoned(format, n, k)
    eight_bit.prepack.unpack(matrix, weight.codes, back.map(view), 0)
    assert_same_bytes(back, tensors)
    assert eight_bit.floor(matrix, weight, "bfloat16") is None


def test_a_nan_code_reaches_only_its_own_token_or_output(eight_bit, rng):
    tensors, x = random_planes(FP8_ROWS, 6, 70, rng), random_planes(FP8_ROWS, 3, 70, rng)
    tensors.codes.view(np.uint8)[1, 69], x.codes.view(np.uint8)[2, 5] = 0xFF, 0x7F
    expected = np.zeros((3, 6), bool)
    expected[2], expected[:, 1] = True, True
    assert np.array_equal(np.isnan(multiply_codes(eight_bit, FP8_ROWS, tensors, FP8_ROWS, x)), expected)


@pytest.mark.parametrize(
    ("architecture", "matrix"),
    [
        ("gfx90a", Matrix(INT8_ROWS, 8, 64, INT8_ROWS)),
        ("gfx942", Matrix(FP8_ROWS, 8, 64, FP8_ROWS)),
        ("gfx950", Matrix(FP8_ROWS, 8, 64, INT8_ROWS)),
        ("gfx950", Matrix(FP8_ROWS, 8, 64, ACTIVATIONS["mxfp8"])),
        ("gfx950", Matrix(replace(FP8_ROWS, block=(128, 128)), 8, 64, FP8_ROWS)),
        ("gfx950", Matrix(replace(INT8_ROWS, zero_point=True), 8, 64, INT8_ROWS)),
        ("gfx950", Matrix(INT8_ROWS, 8, 2**17, INT8_ROWS)),  # -128 squared, so many times, overflows
    ],
    ids=["slow", "other-fp8", "unlike", "fine-x", "blocks", "zeros", "long"],
)
def test_other_codes_are_decoded(backend, architecture, matrix):
    backend._device.target = Target("rocm", architecture)
    weight = QuantTensors(view(np.zeros(backend.prepack.size(matrix), np.uint8)))
    assert backend.quantized_gemm(matrix, weight, matrix.activations, "float32") is None


def test_rows_may_lie_gigabytes_apart(backend, rng):
    def far_apart(array):
        memory = np.empty((len(array), 2**30 + 64), array.dtype)  # Untouched pages cost nothing.
        memory[:, : array.shape[1]] = array
        return memory[:, : array.shape[1]]

    w, x = weights(3, 64).astype(np.float16), far_apart(rng.standard_normal((3, 64)).astype(np.float16))
    tensors, y = poisoned(WINT4, 3, 64), np.full((3, 3), np.nan, np.float32)
    tensors = tensors._replace(codes=far_apart(tensors.codes))
    backend.quantize(WINT4, view(far_apart(w)), tensors.map(view), 0)
    assert_same_bytes(tensors, quantize(WINT4, w))
    run(backend.gemm(*prepacked(backend, WINT4, tensors, 64), "float16", "float32"), view(x), None, y)
    assert_product(y, x, reference.dequantize(WINT4, tensors, 64), rounded_weights=False)
