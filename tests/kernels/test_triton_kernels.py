"""The Triton back end under Triton's interpreter, against the CPU quantizer and the float64 reference."""

import importlib
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from qlayers._config.schemes import ACTIVATIONS
from shared_kernels import cpu
from shared_kernels.backend import FLOOR_ROWS, SCRATCH_FLOATS, Matrix, Values, decode
from shared_kernels.dlpack import CPU, View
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
    Format,
    QuantTensors,
    round_up,
    unquantized_format,
)
from shared_kernels.triton.compiler import Target
from tests import reference
from tests.checks import assert_product
from tests.kernels.scratch import poisoned_scratch
from tests.kernels.test_cpu_decode import FORMATS, NVFP4, WINT4, assert_same_floats, every_format, name
from tests.kernels.test_cpu_quantize import assert_same_bytes, poisoned, quantize, weights
from tests.reference import dtype, random_planes

triton = pytest.importorskip("triton")
tl = importlib.import_module("triton.language")
interpreter = importlib.import_module("triton.runtime.interpreter")

ROUNDED = [
    Format(element, block, E8M0, scale_rounding=rounding)
    for element, block in [(E4M3, (128, 128)), (E3M2, (1, 32)), (E2M1, (1, 32))]
    for rounding in ("up", "even")
]
every_rule = pytest.mark.parametrize(
    "format", [*FORMATS, *ROUNDED, replace(NVFP4, outer_scale=False)], ids=name
)
every_element = pytest.mark.parametrize("element", [INT8, INT4, E4M3, E3M2, E2M3, E2M1], ids=lambda e: e.name)
FP8_ROWS, INT8_ROWS = ACTIVATIONS["fp8_per_token"], ACTIVATIONS["int8_per_token"]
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
    fields = ((np.arange(5)[:, None] + np.arange(259)) % 2**element.bits).astype(np.uint8)
    tensors = QuantTensors(reference.pack(element, fields), np.ones((1, 1), np.float32))
    out = dequantize(backend, Format(element, (WHOLE, WHOLE), "float32"), tensors, 259)
    assert_same_floats(out, reference.decode(element, fields))


@pytest.mark.parametrize("scale_dtype", ["bfloat16", "float16", E8M0, E4M3.name])
def test_every_scale_decodes(backend, scale_dtype):
    size = dtype(scale_dtype).itemsize
    scales = np.arange(256**size, dtype=f"u{size}").view(dtype(scale_dtype)).reshape(-1, 256)
    tensors = QuantTensors(
        np.ones(scales.shape, np.int8), scales.view(np.uint8) if scale_dtype == E8M0 else scales
    )
    assert_same_floats(dequantize(backend, Format(INT8, (1, 1), scale_dtype), tensors, 256), scales)


@every_format
@pytest.mark.parametrize(("out_dtype", "order", "k"), [("float32", "C", 288), ("bfloat16", "F", 259)])
def test_dequantize_gives_the_values_of_the_cpu(backend, rng, format, out_dtype, order, k):
    tensors, expected = random_planes(format, 7, k, rng), np.empty((7, k), dtype(out_dtype))
    cpu.dequantize(format, tensors, expected)
    assert_same_floats(dequantize(backend, format, tensors, k, out_dtype, order), expected)


def prepacked(backend, format, tensors, k, activations=None):
    """Memory that packing leaves unwritten is NaN in each float type."""
    matrix = Matrix(format, len(tensors.codes), k, activations)
    packed = view(np.full(backend.prepack.size(matrix), 255, np.uint8))
    backend.prepack.pack(matrix, tensors.map(view), packed, 0)
    return matrix, QuantTensors(packed)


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


@pytest.fixture
def eight_bit(backend):
    """The back end as on a card whose tensor cores take both INT8 and E4M3."""
    backend._device.target = Target("rocm", "gfx950")
    return backend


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
