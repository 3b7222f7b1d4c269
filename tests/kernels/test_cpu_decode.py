"""The CPU's dequantize and GEMM against the float64 reference."""

from typing import Literal

import numpy as np
import pytest

from shared_kernels import cpu
from shared_kernels.cpu import matmul
from shared_kernels.formats import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E8M0,
    FLOAT_DTYPES,
    INT4,
    INT8,
    WHOLE,
    Element,
    Format,
    QuantTensors,
)
from tests import reference
from tests.reference import dtype, random_planes

WINT4 = Format(INT4, (1, 128), "bfloat16")
NVFP4 = Format(E2M1, (1, 16), E4M3.name, outer_scale=True)
FORMATS = [
    WINT4,
    NVFP4,
    Format(INT4, (1, 32), "float16", zero_point=True),
    Format(INT4, (1, WHOLE), "float32", zero_point=True),
    Format(INT4, (1, 1), "float16", zero_point=True),
    Format(INT4, (3, 24), "float32"),
    Format(INT8, (1, WHOLE), "bfloat16"),
    Format(INT8, (1, 48), "float32", zero_point=True),
    Format(E4M3, (WHOLE, WHOLE), "float32"),
    Format(E4M3, (128, 128), "float32"),
    Format(E4M3, (1, 32), E8M0),
    Format(E3M2, (1, 32), E8M0),
    Format(E2M3, (1, 32), E8M0),
    Format(E2M1, (1, 32), E8M0),
]
SHAPES = [(1, 1), (1, 2152), (3, 15), (5, 16), (33, 17), (65, 1023), (130, 1025), (259, 576), (4, 0), (0, 32)]


def name(format: Format) -> str:
    zeros, outer = "-zeros" * format.zero_point, "-outer" * format.outer_scale
    return f"{format.element.name}-{format.block[0]}x{format.block[1]}-{format.scale_dtype}{zeros}{outer}"


every_format = pytest.mark.parametrize("format", FORMATS, ids=name)
every_element = pytest.mark.parametrize("element", [INT8, INT4, E4M3, E3M2, E2M3, E2M1], ids=lambda e: e.name)
every_scale_dtype = pytest.mark.parametrize("scale_dtype", ["bfloat16", "float16", E8M0, E4M3.name])


@pytest.fixture
def rng() -> np.random.Generator:
    return np.random.default_rng(0)


def dequantize(format: Format, tensors: QuantTensors, k: int, out_dtype: str = "float32") -> np.ndarray:
    out = np.full((len(tensors.codes), k), np.nan, dtype(out_dtype))
    cpu.dequantize(format, tensors, out)
    return out


def gemm(
    format: Format,
    tensors: QuantTensors,
    x: np.ndarray,
    bias: np.ndarray | None = None,
    out_dtype: str = "float32",
) -> np.ndarray:
    fenced = np.full((len(x) + 2, len(tensors.codes)), 12288, dtype(out_dtype))
    cpu.gemm(format, tensors, x, bias, fenced[1:-1])
    assert (fenced[[0, -1]] == 12288).all()
    return fenced[1:-1]


def check_gemm(format: Format, tensors: QuantTensors, x: np.ndarray, bias: np.ndarray | None = None) -> None:
    weight, exact = reference.dequantize(format, tensors, x.shape[1]), x.astype(np.float64)
    offset = 0 if bias is None else bias.astype(np.float64)
    error = abs(gemm(format, tensors, x, bias) - (exact @ weight.T + offset))
    assert (error <= 2.0**-21 * (abs(exact) @ abs(weight.T) + abs(offset))).all()


def assert_same_floats(actual: np.ndarray, expected: np.ndarray) -> None:
    """Bit for bit, except that any NaN will do."""
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def check_codes(decode, element, counts):
    """`counts` wrap around to the element's codes. `decode` takes what `dequantize` does."""
    fields = (counts % 2**element.bits).astype(np.uint8)
    tensors = QuantTensors(reference.pack(element, fields), np.ones((1, 1), np.float32))
    out = decode(Format(element, (WHOLE, WHOLE), "float32"), tensors, fields.shape[1])
    assert_same_floats(out, reference.decode(element, fields))


def check_every_scale(decode, scale_dtype, k, order="C"):
    size = dtype(scale_dtype).itemsize
    scales = np.arange(256**size, dtype=f"u{size}").view(dtype(scale_dtype)).reshape(-1, k).copy(order)
    tensors = QuantTensors(
        np.ones(scales.shape, np.int8), scales.view(np.uint8) if scale_dtype == E8M0 else scales
    )
    assert_same_floats(decode(Format(INT8, (1, 1), scale_dtype), tensors, k), scales)


@every_element
def test_every_code_decodes_in_every_lane(element: Element) -> None:
    check_codes(dequantize, element, np.arange(256)[:, None] + 5 * np.arange(35))


@every_scale_dtype
@pytest.mark.parametrize("order", "CF")
def test_every_scale_decodes(scale_dtype: str, order: Literal["C", "F"]) -> None:
    check_every_scale(dequantize, scale_dtype, 64, order)


@pytest.mark.parametrize("out_dtype", ["bfloat16", "float16"])
def test_outputs_round_to_nearest_even(out_dtype: str) -> None:
    around_ties = (np.arange(2**20, dtype=np.uint32)[:, None] << 12) + np.array([0, 1, 4095], np.uint32)
    values = around_ties.view(np.float32).reshape(-1, 1024)
    out = dequantize(
        Format(INT8, (1, 1), "float32"),
        QuantTensors(np.ones(values.shape, np.int8), values),
        1024,
        out_dtype,
    )
    with np.errstate(over="ignore", invalid="ignore"):
        assert_same_floats(out, values.astype(dtype(out_dtype)))


@every_format
@pytest.mark.parametrize(("n", "k"), SHAPES)
def test_dequantize_is_exact(format: Format, n: int, k: int, rng: np.random.Generator) -> None:
    tensors = random_planes(format, n, k, rng)
    assert_same_floats(dequantize(format, tensors, k), reference.dequantize(format, tensors, k))


@pytest.mark.parametrize("out_dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("steps", [(1, 1), (-1, 2), (3, -1)])
def test_dequantize_fills_only_its_view(
    out_dtype: str, order: Literal["C", "F"], steps: tuple, rng: np.random.Generator
) -> None:
    memory = np.full((112, 1100), 7, dtype(out_dtype), order)
    out = memory[1:-1, 1:-1][:: steps[0], :: steps[1]]
    tensors = random_planes(WINT4, len(out), out.shape[1], rng)
    cpu.dequantize(WINT4, tensors, out)
    assert_same_floats(
        out, reference.dequantize(WINT4, tensors, out.shape[1]).astype(np.float32).astype(out.dtype)
    )
    out[:] = 7
    assert (memory == 7).all()


@every_format
@pytest.mark.parametrize(("n", "k"), SHAPES)
def test_gemm(format: Format, n: int, k: int, rng: np.random.Generator) -> None:
    tensors, bias = random_planes(format, n, k, rng), rng.standard_normal(n, np.float32)
    for m in (0, 1, 2, 3, 4, matmul.TASK_TOKENS, matmul.TASK_TOKENS + 1):
        check_gemm(format, tensors, rng.standard_normal((m, k), np.float32), bias if m != 3 else None)


@pytest.mark.parametrize("m", [1, 5])
class TestBothGemmKernels:
    @pytest.mark.parametrize("x_dtype", FLOAT_DTYPES)
    @pytest.mark.parametrize("y_dtype", FLOAT_DTYPES)
    def test_dtypes(self, m: int, x_dtype: str, y_dtype: str, rng: np.random.Generator) -> None:
        tensors, bias = random_planes(WINT4, 37, 203, rng), rng.standard_normal(37).astype(dtype(y_dtype))
        x = rng.standard_normal((m, 250)).astype(dtype(x_dtype))[::-1, 1:204]
        wide = gemm(WINT4, tensors, x.astype(np.float32), bias.astype(np.float32))
        assert_same_floats(gemm(WINT4, tensors, x, bias, y_dtype), wide.astype(dtype(y_dtype)))

    def test_strided_planes_and_an_outer_scale_per_row(self, m: int, rng: np.random.Generator) -> None:
        codes, scales, _, _ = random_planes(NVFP4, 70, 640, rng)
        outer = rng.uniform(1, 2, 70).astype(np.float32)
        tensors = QuantTensors(codes[::-1, 8:], np.asfortranarray(scales[:, 1:]), None, outer[::-1])
        check_gemm(NVFP4, tensors, rng.standard_normal((m, 624), np.float32))
        assert_same_floats(dequantize(NVFP4, tensors, 624), reference.dequantize(NVFP4, tensors, 624))

    def test_long_sums_of_float16(self, m: int, rng: np.random.Generator) -> None:
        check_gemm(WINT4, random_planes(WINT4, 9, 4096, rng), rng.uniform(1, 2, (m, 4096)).astype(np.float16))

    def test_large_block_scales_do_not_overflow_float16(self, m: int) -> None:
        scales = np.full((2, 16), 448, dtype(E4M3.name))
        tensors = QuantTensors(np.full((2, 128), 0x77, np.uint8), scales, None, np.array([1e-4], np.float32))
        assert (
            gemm(NVFP4, tensors, np.ones((m, 256), np.float16), None, "float16") == np.float16(68.8128)
        ).all()

    @every_format
    def test_nan_stays_in_its_token_and_its_call(
        self, m: int, format: Format, rng: np.random.Generator
    ) -> None:
        gemm(format, random_planes(format, 9, 1100, rng), np.full((m + 2, 1100), np.nan, np.float32))
        tensors, bias = random_planes(format, 9, 77, rng), rng.standard_normal(9, np.float32)
        x = np.zeros((m, 77), np.float32)
        assert (gemm(format, tensors, x, bias) == bias).all()
        x[m // 2, 76] = np.nan
        assert_same_floats(gemm(format, tensors, x, bias), np.where(x[:, -1:] == 0, bias, np.nan))


def test_offsets_beyond_32_bits(rng: np.random.Generator) -> None:
    def far_apart(array: np.ndarray) -> np.ndarray:
        untouched = np.empty((2, 2**31 // array.itemsize + 64), array.dtype)[:, : array.shape[1]]
        untouched[:] = array
        return untouched

    tensors, x = random_planes(WINT4, 2, 40, rng), rng.standard_normal((2, 40), np.float32)
    y = far_apart(np.zeros((2, 2), np.float32))
    cpu.gemm(WINT4, tensors.map(far_apart), far_apart(x), None, y)
    assert_same_floats(y, gemm(WINT4, tensors, x))


def test_mismatches_are_refused(rng: np.random.Generator) -> None:
    tensors, x = random_planes(WINT4, 8, 256, rng), np.zeros((2, 256), np.float32)
    with pytest.raises(ValueError, match="expected codes of a"):
        gemm(WINT4, tensors, x[:, :128])
    with pytest.raises(ValueError, match="expected scales of a"):
        gemm(WINT4, tensors._replace(scales=tensors.scales.astype(np.float32)), x)
    with pytest.raises(ValueError, match="contiguous rows"):
        gemm(WINT4, tensors._replace(codes=np.asfortranarray(tensors.codes)), x)
    with pytest.raises(ValueError, match="float64"):
        gemm(WINT4, tensors, x.astype(np.float64))
    with pytest.raises(ValueError, match="bias"):
        gemm(WINT4, tensors, x, np.zeros(7, np.float32))
    with pytest.raises(ValueError, match="read-only"):
        cpu.gemm(WINT4, tensors, x, None, np.broadcast_to(np.float32(0), (2, 8)))
