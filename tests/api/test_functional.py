"""`ql.functional`, element by element against the reference decoder."""

from typing import NamedTuple

import numpy as np
import pytest

from qlayers import get_config
from shared_kernels.cuda.prepack import CudaPrepack
from shared_kernels.formats import E2M1, E2M3, E3M2, E4M3, E8M0, INT8, WHOLE, Format, QuantTensors
from tests import reference
from tests.checks import DTYPES, assert_product
from tests.kits import random, same_bytes

TENSOR, ROW, GROUP, BLOCK = (
    Format(E4M3, block, "float32") for block in ((WHOLE, WHOLE), (1, WHOLE), (1, 128), (128, 128))
)


class Case(NamedTuple):
    stem: str
    format: Format
    options: dict | None = None  # of the quantizer and its inverse

    def quantize(self, kit, x):
        options = {"outer_scale": "dynamic"} if self.format.outer_scale else self.options or {}
        return getattr(kit.ql.functional, f"{self.stem}_quant")(x, **options)

    def dequantize(self, kit, parts, k, **options):
        options |= (self.options or {}) | ({"k": k} if self.format.element.bits < 8 else {})
        return getattr(kit.ql.functional, f"{self.stem}_dequant")(*parts, **options)


ROWS = {
    "tensor": Case("fp8_per_tensor", TENSOR),
    "token": Case("fp8_per_token", ROW),
    "group": Case("fp8_per_token_group", GROUP),
    "group48": Case("fp8_per_token_group", Format(E4M3, (1, 48), "float32"), {"group_size": 48}),
    "mxfp8": Case("mxfp8", Format(E4M3, (1, 32), E8M0)),
    "e3m2": Case("mxfp6", Format(E3M2, (1, 32), E8M0)),
    "e2m3": Case("mxfp6", Format(E2M3, (1, 32), E8M0), {"element": "e2m3"}),
    "mxfp4": Case("mxfp4", Format(E2M1, (1, 32), E8M0)),
    "nvfp4": Case("nvfp4", Format(E2M1, (1, 16), E4M3.name)),
    "nvfp4-outer": Case("nvfp4", Format(E2M1, (1, 16), E4M3.name, outer_scale=True)),
}
WEIGHTS = {
    "channel": Case("fp8_per_channel", ROW),
    "block": Case("fp8_per_block", BLOCK),
    "int8": Case("int8_per_channel", Format(INT8, (1, WHOLE), "float32")),
}


def every(cases, name="case"):
    return pytest.mark.parametrize(name, cases.values(), ids=cases)


def as_planes(kit, parts):
    codes, scales, *outer = (kit.array(part) for part in parts)
    matrices = (array.reshape(-1, array.shape[-1]) for array in (codes, scales))
    return QuantTensors(*matrices, None, *outer)


def assert_quantized(format, tensors, x):
    """No code is nearer to its value than the one chosen, and float scales fit their blocks exactly."""
    (n, k), wide, element = x.shape, x.astype(np.float64), format.element
    assert [(p.shape, p.dtype.name) for p in tensors.present()] == format.tensor_specs(n, k).present()
    if format.scale_dtype == "float32":
        rows, columns = format.block_shape(n, k)
        largest = np.maximum.reduceat(abs(x.astype(np.float32)), range(0, n, rows), 0)
        largest = np.maximum.reduceat(largest, range(0, k, columns), 1)
        assert same_bytes(tensors.scales, largest / np.float32(element.high))
    scales = reference.spread(format, tensors.scales.view(reference.dtype(format.scale_dtype)), n, k)
    scales = scales.astype(np.float64) * (1 if tensors.outer is None else tensors.outer.item())
    grid = reference.decode(element, np.arange(2**element.bits, dtype=np.uint8))
    least = np.nanmin(abs(scales[..., None] * grid - wide[..., None]), -1)
    error = abs(reference.dequantize(format, tensors, k) - wide)
    assert (error <= least + 2.0**-21 * abs(wide)).all()  # the quotient is rounded to float32 first
    assert np.linalg.norm(error) < 0.2 * np.linalg.norm(wide)


def assert_decoded(values, format, tensors, k):
    expected = reference.dequantize(format, tensors, k)
    if format.outer_scale:  # two products, so two roundings
        np.testing.assert_allclose(values, expected, rtol=2.0**-23, atol=0)
    else:
        assert np.array_equal(values, expected.astype(np.float32).astype(values.dtype))


def strided(kit, array):
    """The same values, as every other element of a tensor that starts one element early."""
    wide = np.zeros((*array.shape[:-1], 2 * array.shape[-1] + 1), array.dtype)
    wide[..., 1::2] = array
    return kit.tensor(wide)[..., 1::2]


@every(ROWS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_there_and_back(kit, rng, case, dtype):
    for shape in ((256,), (2, 3, 331)):
        x, k = random(rng, shape, dtype), shape[-1]
        parts = case.quantize(kit, kit.tensor(x))
        assert tuple(parts[0].shape[:-1]) == shape[:-1]
        assert tuple(parts[1].shape[:-1]) == (() if case.format == TENSOR else shape[:-1])
        tensors, values = as_planes(kit, parts), kit.array(case.dequantize(kit, parts, k))
        assert_quantized(case.format, tensors, x.reshape(-1, k))
        assert (values.shape, values.dtype) == (shape, np.float32)
        assert_decoded(values.reshape(-1, k), case.format, tensors, k)
        narrow = kit.array(case.dequantize(kit, parts, k, out_dtype=getattr(kit.lib, dtype)))
        assert same_bytes(narrow, values.astype(x.dtype))


@every(WEIGHTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_there_and_back(kit, rng, case, dtype):
    weight = random(rng, (130, 141), dtype, 0.05)
    parts = case.quantize(kit, kit.weight(weight))
    assert_quantized(case.format, as_planes(kit, parts), weight)
    values = kit.weight_array(case.dequantize(kit, parts, 141))
    assert_decoded(values, case.format, as_planes(kit, parts), 141)


@every(ROWS | WEIGHTS)
def test_strided_input(kit, rng, case):
    x = random(rng, (160, 160), "bfloat16")
    parts = case.quantize(kit, kit.tensor(x))
    for source in (strided(kit, x), kit.tensor(x.T).mT):
        before = kit.framework.view(source)
        for ours, dense in zip(case.quantize(kit, source), parts, strict=True):
            assert same_bytes(kit.array(ours), kit.array(dense))
        assert kit.framework.view(source) == before and same_bytes(kit.array(source), x)
    scattered = [strided(kit, kit.array(part)) for part in parts]
    assert same_bytes(*(kit.array(case.dequantize(kit, given, 160)) for given in (scattered, parts)))


@every(ROWS | WEIGHTS)
def test_empty_input(kit, case):
    for shape in [(0, 64), (3, 0)] + ([] if case in WEIGHTS.values() else [(2, 0, 64)]):
        parts = case.quantize(kit, kit.tensor(np.zeros(shape, np.float32)))
        assert tuple(case.dequantize(kit, parts, shape[-1]).shape) == shape


def test_a_static_scale_saturates(kit, rng):
    x = random(rng, (5, 70), scale=45)
    expected = np.clip(x / np.float32(0.1), -448, 448).astype(reference.dtype(E4M3.name))
    for scale in (0.1, kit.tensor(np.float32([0.1])), kit.tensor(np.float32(0.1))):
        codes, scales = kit.ql.functional.fp8_per_tensor_quant(kit.tensor(x), scale)
        assert same_bytes(kit.array(codes), expected) and same_bytes(kit.array(scales), np.float32([0.1]))


def test_eps_is_a_floor_on_a_groups_range(kit):
    x = np.float32([[0] * 16 + [0.25] * 16 + [2] * 16])
    _, scales = kit.ql.functional.fp8_per_token_group_quant(kit.tensor(x), 16, eps=0.5)
    assert same_bytes(kit.array(scales), np.float32([[0.5, 0.5, 2]]) / np.float32(448))


@pytest.mark.parametrize(
    ("shape", "aligned", "strides"),
    [
        ((5, 300), False, (1, 5)),
        ((5, 300), True, (1, 8)),
        ((2, 5, 300), False, (15, 1, 5)),
        ((2, 5, 300), True, (24, 1, 8)),
        ((300,), True, (1,)),
        ((0, 300), True, None),
    ],
)
def test_column_major_scales(kit, rng, shape, aligned, strides):
    quantize, x = kit.ql.functional.fp8_per_token_group_quant, kit.tensor(random(rng, shape))
    parts, dense = quantize(x, column_major_scales=True, scale_tma_aligned=aligned), quantize(x)
    assert [tuple(part.shape) for part in parts] == [shape, (*shape[:-1], 3)]
    if strides:
        layer = kit.layer(random(rng, (16, 300)), "block_wise_fp8")
        assert same_bytes(kit.array(layer(parts)), kit.array(layer(dense)))
        assert all(same_bytes(kit.array(a), kit.array(b)) for a, b in zip(parts, dense, strict=True))
        assert kit.framework.view(parts[1]).strides == strides


@pytest.mark.parametrize("name", ["mxfp8", "e3m2", "e2m3", "mxfp4"])
@pytest.mark.parametrize(("rounding", "mode"), [("floor", "FLOOR"), ("up", "RCEIL"), ("even", "EVEN")])
def test_mx_bytes_match_torchao(kit, rng, name, rounding, mode):
    torch, mx = pytest.importorskip("torch"), pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    stem, format, options = ROWS[name]
    x = random(rng, (200, 128)) * np.float32(2.0 ** rng.integers(-20, 20, (200, 1)))
    target = {"mxfp8": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}.get(name, f"fp6_{name}")
    theirs = mx.to_mx(torch.from_numpy(x), target, 32, mx.ScaleCalculationMode[mode])
    scales, codes = (tensor.view(torch.uint8).numpy() for tensor in theirs)
    case = Case(stem, format, {"scale_rounding": rounding, **(options or {})})
    ours = as_planes(kit, case.quantize(kit, kit.tensor(x)))
    codes = reference.pack(format.element, codes) if stem == "mxfp6" else codes
    assert same_bytes(ours.codes.view(np.uint8), codes) and same_bytes(ours.scales, scales)


@pytest.mark.parametrize("outer", [None, "dynamic", 0.013])
def test_nvfp4_bytes_match_torchao(kit, rng, outer):
    torch, nv = pytest.importorskip("torch"), pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = random(rng, (200, 128)) * np.float32(2.0 ** rng.integers(-8, 8, (200, 1)))
    source = torch.from_numpy(x)
    found = nv.per_tensor_amax_to_scale(source.abs().max())
    scale = found if outer == "dynamic" else outer and torch.tensor(outer)
    scales, codes = (tensor.view(torch.uint8).numpy() for tensor in nv.nvfp4_quantize(source, 16, scale))
    ours = as_planes(kit, kit.ql.functional.nvfp4_quant(kit.tensor(x), outer))
    assert same_bytes(ours.codes, codes) and same_bytes(ours.scales.view(np.uint8), scales)
    assert ours.outer is None if outer is None else ours.outer.item() == scale.item()


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("tensor", "tensor_wise_fp8"),
        ("token", "wfp8afp8"),
        ("group", "block_wise_fp8"),
        ("mxfp8", "mxfp8"),
        ("e3m2", {"name": "mxfp6", "activations": "mxfp6"}),
        ("e2m3", {"name": "mxfp6", "activations": "mxfp6", "element": "e2m3"}),
        ("mxfp4", {"name": "mxfp4", "activations": "mxfp4"}),
        ("nvfp4", "nvfp4"),
        ("nvfp4-outer", {"name": "nvfp4", "activations": "nvfp4"}),
    ],
)
def test_layers_take_what_the_quantizers_return(kit, rng, name, config):
    layer, x = kit.layer(random(rng, (40, 300)), config), kit.tensor(random(rng, (2, 3, 300)))
    parts = ROWS[name].quantize(kit, x)
    y = kit.array(layer(parts))
    if get_config(config).activations:
        assert same_bytes(y, kit.array(layer(x)))
    else:
        decoded = reference.dequantize(ROWS[name].format, as_planes(kit, parts), 300).reshape(2, 3, 300)
        assert_product(y, decoded, kit.weight_array(layer.dequantized_weight()).astype(np.float64))


def fp8_operand(kit, rng, format, shape, tensor=None):
    """Random codes of this shape with their scales, and the float64 values that they stand for."""
    quantized = reference.random_planes(format, int(np.prod(shape[:-1])), shape[-1], rng)
    scales = quantized.scales.reshape(*shape[:-1], -1) if format.block[0] == 1 else quantized.scales
    tensors = [(tensor or type(kit).tensor)(kit, array) for array in (quantized.codes.reshape(shape), scales)]
    return tensors, reference.dequantize(format, quantized, shape[-1]).reshape(shape)


B_FORMATS = {"tensor": TENSOR, "channel": ROW, "block": BLOCK, "group": GROUP}


@every({"tensor": TENSOR, "token": ROW, "group": GROUP}, "a_format")
@every(B_FORMATS, "b_format")
def test_fp8_gemm(kit, rng, a_format, b_format):
    b, weight = fp8_operand(kit, rng, b_format, (200, 300))
    for shape, dtype in (((300,), "float32"), ((2, 35, 300), "bfloat16")):
        (a, x), bias = fp8_operand(kit, rng, a_format, shape), random(rng, 200, dtype)
        y = kit.array(kit.ql.functional.fp8_gemm(*a, *b, kit.tensor(bias)))
        assert y.dtype == bias.dtype
        assert_product(y, x, weight, bias, False, fp8_sums=kit.on_gpu)


@pytest.mark.gpu
@every(B_FORMATS, "b_format")
@pytest.mark.parametrize(
    ("tokens", "n", "k"), [(3, 16, 16), (20, 400, 4112), (256, 9008, 400), (2048, 2064, 272)]
)
@pytest.mark.parametrize("architecture", ["", "89"])
def test_fp8_gemm_reads_b_where_it_lies(cuda_kit, rng, monkeypatch, architecture, b_format, tokens, n, k):
    monkeypatch.setenv("QLAYERS_CUDA_ARCH", architecture)
    monkeypatch.setattr(CudaPrepack, "pack", lambda *_: pytest.fail("it prepacked b"))
    kit, (a, x) = cuda_kit, fp8_operand(cuda_kit, rng, GROUP, (tokens, k))
    b, _ = fp8_operand(kit, rng, b_format, (n, k))
    for _ in range(2):
        new, weight = fp8_operand(kit, rng, b_format, (n, k))
        for tensor, values in zip(b, new, strict=True):
            tensor.data.copy_(values)  # which no version counter sees
        assert_product(kit.array(kit.ql.functional.fp8_gemm(*a, *b)), x, weight, None, False, fp8_sums=True)


def test_fp8_gemm_on_strided_operands_and_flat_scales(kit, rng):
    (a, x), (b, weight) = (fp8_operand(kit, rng, ROW, (rows, 300), strided) for rows in (7, 200))
    gemm = kit.ql.functional.fp8_gemm
    y = kit.array(gemm(a[0], a[1][:, 0], b[0], b[1][:, 0], out_dtype=kit.lib.float16))
    assert y.dtype == np.float16 and gemm(*a, *b).dtype == kit.lib.bfloat16
    assert_product(y, x, weight, None, False, fp8_sums=kit.on_gpu)


@every(B_FORMATS, "b_format")
@pytest.mark.parametrize("dtype", DTYPES)
def test_fp8_weight_only_gemm(kit, rng, b_format, dtype):
    (b, weight), bias = fp8_operand(kit, rng, b_format, (200, 300), strided), random(rng, 200, dtype)
    for shape in ((300,), (2, 35, 300)):
        x = random(rng, shape, dtype)
        y = kit.array(kit.ql.functional.fp8_weight_only_gemm(strided(kit, x), *b, kit.tensor(bias)))
        assert y.dtype == x.dtype
        assert_product(y, x, weight, bias, kit.on_gpu and b_format.block[1] != WHOLE)


def test_gradients_pass_through_the_weight_only_gemm(kit, rng):
    (b, weight), x = fp8_operand(kit, rng, ROW, (20, 64)), kit.trainable(random(rng, (3, 64)))
    kit.ql.functional.fp8_weight_only_gemm(x, *b).sum().backward()
    assert_product(kit.array(x.grad), np.ones((3, 20), np.float32), weight.T)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 64), (3, 0, 64), (3, 8, 0)])
def test_gemms_with_an_empty_side(kit, rng, m, n, k):
    f, x, bias = kit.ql.functional, kit.tensor(random(rng, (m, k), "bfloat16")), random(rng, n, "bfloat16")
    a, b = f.fp8_per_token_quant(x), f.fp8_per_channel_quant(kit.weight(random(rng, (n, k))))
    for offset, expected in ((kit.tensor(bias), bias), (None, np.zeros(n))):
        for y in (f.fp8_gemm(*a, *b, offset), f.fp8_weight_only_gemm(x, *b, offset)):
            assert (tuple(y.shape), y.dtype) == ((m, n), x.dtype)
            assert k or (kit.array(y) == expected).all()


MISTAKES = {
    r"x must be a \w+ tensor, got numpy": lambda f, x, q, s: f.mxfp4_quant(np.zeros(32)),
    "x must have dtype bfloat16 .* got float8": lambda f, x, q, s: f.fp8_per_token_quant(q),
    r"\[..., K\], got \[\]": lambda f, x, q, s: f.fp8_per_token_quant(x.sum()),
    r"a matrix, got shape \[256\]": lambda f, x, q, s: f.fp8_per_block_quant(x[0]),
    "multiple of 16, got 24": lambda f, x, q, s: f.fp8_per_token_group_quant(x, 24),
    "eps .* got -1": lambda f, x, q, s: f.fp8_per_token_group_quant(x, eps=-1),
    "positive, finite number, got 0": lambda f, x, q, s: f.fp8_per_tensor_quant(x, 0),
    r"one element, got shape \[4, 1\]": lambda f, x, q, s: f.nvfp4_quant(x, s),
    "'dynamic', got 'auto'": lambda f, x, q, s: f.nvfp4_quant(x, "auto"),
    "'even', got 'near'": lambda f, x, q, s: f.mxfp8_quant(x, scale_rounding="near"),
    "'e2m3', got 'e2m1'": lambda f, x, q, s: f.mxfp6_quant(x, element="e2m1"),
    "takes 128 bytes, got 250": lambda f, x, q, s: f.mxfp4_dequant(*f.mxfp4_quant(x), k=250),
    "scales must have dtype uint8, got float32": lambda f, x, q, s: f.mxfp8_dequant(q, s),
    r"shape \[4, 2\] .* got \[4, 1\]": lambda f, x, q, s: f.fp8_per_token_group_dequant(q, s),
    "out_dtype .* got int8": lambda f, x, q, s: f.fp8_per_token_dequant(q, s, out_dtype="int8"),
    "a must have dtype float8_e4m3fn, got float32": lambda f, x, q, s: f.fp8_gemm(x, s, q, s),
    r"\[..., 256\] .* got \[4, 64\]": lambda f, x, q, s: f.fp8_gemm(q[:, :64], s, q, s),
    r"b_scale .* \[1, 2\] or \[4, 2\] .* got \[4, 8\]": lambda f, x, q, s: f.fp8_gemm(q, s, q, x[:, :8]),
    "bias must have dtype float16": lambda f, x, q, s: f.fp8_gemm(q, s, q, s, x[0, :4], "float16"),
    r"bias must have shape \[4\], got \[256\]": lambda f, x, q, s: f.fp8_weight_only_gemm(x, q, s, x[0]),
}


@pytest.mark.parametrize("message", MISTAKES, ids=range(len(MISTAKES)))
def test_bad_input(kit, rng, message):
    functional, x = kit.ql.functional, kit.tensor(random(rng, (4, 256)))
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message](functional, x, *functional.fp8_per_token_quant(x))


def test_scales_on_another_device(gpu_kit, rng):
    codes, scales = gpu_kit.ql.functional.fp8_per_token_quant(gpu_kit.tensor(random(rng, (4, 64))))
    with pytest.raises(ValueError, match=r"scales must be on gpu:0 .* got cpu"):
        gpu_kit.ql.functional.fp8_per_token_dequant(codes, scales.cpu())
