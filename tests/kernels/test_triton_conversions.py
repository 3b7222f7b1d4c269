"""Triton's quantizers, prepack and copies under its interpreter, against the CPU's."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from qlayers._config.schemes import ACTIVATIONS
from shared_kernels import cpu
from shared_kernels.backend import FLOOR_ROWS, SCRATCH_FLOATS, Matrix, Values, decode
from shared_kernels.formats import (
    E2M1,
    E3M2,
    E4M3,
    E8M0,
    FLOAT_DTYPES,
    INT4,
    WHOLE,
    Format,
    unquantized_format,
)
from tests import reference
from tests.kernels import triton_interpreter
from tests.kernels.test_cpu_decode import (
    FORMATS,
    NVFP4,
    WINT4,
    assert_same_floats,
    check_codes,
    check_every_scale,
    every_element,
    every_format,
    every_scale_dtype,
    name,
)
from tests.kernels.test_cpu_quantize import assert_same_bytes, poisoned, quantize, weights
from tests.kernels.triton_interpreter import prepacked, view
from tests.reference import dtype, random_planes

backend = triton_interpreter.backend
ROUNDED = [
    Format(element, block, E8M0, scale_rounding=rounding)
    for element, block in [(E4M3, (128, 128)), (E3M2, (1, 32)), (E2M1, (1, 32))]
    for rounding in ("up", "even")
]
every_rule = pytest.mark.parametrize(
    "format", [*FORMATS, *ROUNDED, replace(NVFP4, outer_scale=False)], ids=name
)


def assert_quantizes_as_the_cpu(backend, format, source, start=None, **options):
    start = start or poisoned(format, *source.shape)
    ours, expected = start.map(lambda tensor: tensor.copy("F")), start.map(np.copy)
    ours = ours._replace(codes=start.codes.copy())
    scratch = view(np.full(SCRATCH_FLOATS, np.nan, np.float32)).pointer
    backend.quantize(format, view(source), ours.map(view), 0, scratch=scratch, **options)
    cpu.quantize(format, source, expected, **options)
    assert_same_bytes(ours, expected)


@every_rule
@pytest.mark.alike("2-2152", "131-17", "9-288")
@pytest.mark.parametrize(("n", "k"), [(1, 1), (2, 2152), (131, 17), (9, 288)])
def test_quantize_gives_the_bytes_of_the_cpu(backend, format, n, k):
    assert_quantizes_as_the_cpu(backend, format, weights(n, k))


@every_rule
def test_quantize_at_the_ends_of_the_range(backend, format):
    for exponents in (-149, -115), (110, 126):
        assert_quantizes_as_the_cpu(backend, format, weights(14, 64, exponents))
    assert_quantizes_as_the_cpu(backend, format, weights(7, 40), eps=1e-4)
    assert_quantizes_as_the_cpu(backend, format, np.zeros((2, 40), np.float32))


@every_rule
def test_quantize_flags_what_is_not_finite(backend, format):
    w = weights(5, 150)
    w[[0, 1, 2, 3], [0, 149, 40, 77]] = np.nan, -np.nan, np.inf, -np.inf
    assert_quantizes_as_the_cpu(backend, format, w)
    assert_quantizes_as_the_cpu(backend, format, w, given="outer")


@pytest.mark.parametrize("format", [WINT4, NVFP4, Format(E4M3, (128, 128), "float32")], ids=name)
@pytest.mark.parametrize("source_dtype", FLOAT_DTYPES)
def test_quantize_takes_any_strides_and_dtype(backend, format, source_dtype):
    w = weights(10, 66).astype(dtype(source_dtype))
    for source in (w.T, w[::-1, ::2], w[:, 1:65], np.broadcast_to(w[:, :1], w.shape)):
        assert_quantizes_as_the_cpu(backend, format, source)


def test_quantize_finds_one_scale_in_more_tiles_than_programs(backend, monkeypatch):
    monkeypatch.setattr("shared_kernels.triton.backend.SCRATCH_FLOATS", 4)
    w = weights(18, 300)
    w[-1, -1] = -1e6
    assert_quantizes_as_the_cpu(backend, Format(INT4, (WHOLE, WHOLE), "float32", zero_point=True), w)


@every_element
def test_given_scales_round_and_saturate(backend, element):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 256)
    format = Format(element, (WHOLE, WHOLE), "float32")
    start = poisoned(format, *halves.shape)._replace(scales=np.full((1, 1), 0.5, np.float32))
    assert_quantizes_as_the_cpu(backend, format, halves, start, given="scales")


def dequantize(backend, format, tensors, k, out_dtype="float32", order="C"):
    out = np.full((len(tensors.codes), k), 12288, dtype(out_dtype), order)
    backend.dequantize(format, tensors.map(view), view(out), 0)
    return out


@every_element
def test_every_code_decodes_in_every_lane(backend, element):
    check_codes(partial(dequantize, backend), element, np.arange(5)[:, None] + np.arange(259))


@every_scale_dtype
def test_every_scale_decodes(backend, scale_dtype):
    check_every_scale(partial(dequantize, backend), scale_dtype, 256)


@every_format
@pytest.mark.parametrize(("out_dtype", "order", "k"), [("float32", "C", 288), ("bfloat16", "F", 259)])
def test_dequantize_gives_the_values_of_the_cpu(backend, rng, format, out_dtype, order, k):
    tensors, expected = random_planes(format, 7, k, rng), np.empty((7, k), dtype(out_dtype))
    cpu.dequantize(format, tensors, expected)
    assert_same_floats(dequantize(backend, format, tensors, k, out_dtype, order), expected)


@every_format
@pytest.mark.parametrize(("n", "k"), [(1, 1), (35, 288), (131, 133)])
def test_the_prepack_is_exactly_invertible(backend, rng, format, n, k):
    fields = rng.integers(0, 2**format.element.bits, (n, k))
    tensors = random_planes(format, n, k, rng)._replace(codes=reference.pack(format.element, fields))
    (matrix, weight), back = prepacked(backend, format, tensors, k), poisoned(format, n, k)
    backend.prepack.unpack(matrix, weight.codes, back.map(view), 0)
    assert_same_bytes(back, tensors)


@pytest.mark.parametrize("format", [*FORMATS, unquantized_format("bfloat16")], ids=name)
def test_the_prepack_is_as_small_as_the_plain_layout(backend, format):
    specs = format.tensor_specs(6144, 3072).present()
    plain = sum(np.prod(spec.shape) * dtype(spec.dtype).itemsize for spec in specs)
    assert plain <= backend.prepack.size(Matrix(format, 6144, 3072)) <= 1.001 * plain


@every_format
@pytest.mark.parametrize(("out_dtype", "k"), [("float16", 160), ("bfloat16", 131)])
def test_the_floor_gets_the_values_of_the_cpu(backend, rng, format, out_dtype, k):
    tensors = random_planes(format, FLOOR_ROWS + 7, k, rng)
    expected, out = np.full((2, FLOOR_ROWS + 7, k), 12288, dtype(out_dtype))
    cpu.dequantize(format, tensors, expected)
    floor = backend.floor(*prepacked(backend, format, tensors, k), out_dtype)
    for rows in slice(FLOOR_ROWS, None), slice(0, FLOOR_ROWS):
        floor.decode(rows.start, view(out[rows]), 0)
    assert_same_floats(out, expected)


@pytest.mark.parametrize("format", ACTIVATIONS.values(), ids=ACTIVATIONS)
@pytest.mark.parametrize(("scaled", "k"), [(True, 288), (False, 4133)])
def test_activations_become_the_values_of_their_codes(backend, format, scaled, k):
    x = weights(3, k)
    x[1, 7] = np.nan if format.block[0] == 1 and not format.outer_scale else 0
    tensors, expected = quantize(format, x), np.empty((3, k), np.float32)
    if scaled or format.scale_dtype == E8M0:
        scaled, bare = True, tensors
    elif format.outer_scale:
        bare = tensors._replace(outer=np.ones(1, np.float32))
    else:
        bare = tensors._replace(scales=np.ones_like(tensors.scales))
    cpu.dequantize(format, bare, expected)

    ours, (fused, decoded) = poisoned(format, 3, k), np.full((2, 3, k), 12288, np.float32)
    scratch = view(np.full(SCRATCH_FLOATS, np.nan, np.float32)).pointer
    backend.quantize(format, view(x), ours.map(view), 0, scratch=scratch, values=Values(view(fused), scaled))
    decode(backend, format, tensors.map(view), Values(view(decoded), scaled), 0)
    # Scales that the values hold need not be stored.
    assert_same_bytes(
        ours._replace(codes=tensors.codes, scales=tensors.scales if scaled else ours.scales), tensors
    )
    assert_same_floats(fused, expected)
    assert_same_floats(decoded, expected)


@pytest.mark.parametrize("item", ["uint8", "float16", "float32", "int64"])
def test_copy_gathers_any_strides(backend, rng, item):
    whole = rng.integers(1, 100, (3, 5, 7, 22)).astype(item)
    for source in (
        whole,
        whole.transpose(2, 0, 3, 1)[::-1],
        whole[0, 0, 0, ::2],
        whole[0, 0, :1, :1],
        whole[:0],
    ):
        expected = source.reshape(-1, source.shape[-1])
        padded = np.zeros((len(expected), expected.shape[1] + 3), item)
        backend.copy(view(source), view(padded[:, :-3]), 0)
        np.testing.assert_array_equal(padded, np.pad(expected, ((0, 0), (0, 3))))
