"""The CPU's quantize, byte for byte against the rules in NumPy and against torchao."""

from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import pytest

from shared_kernels import cpu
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
    ScaleRounding,
)
from tests import reference
from tests.kernels.test_cpu_decode import FORMATS, NVFP4, SHAPES, WINT4, every_format, name
from tests.reference import dtype

FLOAT_ELEMENTS = [E4M3, E3M2, E2M3, E2M1]
FLOAT_SCALED = [
    *(format for format in FORMATS if format.scale_dtype in FLOAT_DTYPES),
    Format(E4M3, (1, 128), "bfloat16"),
    Format(E2M3, (40, 32), "float16"),
]


def poisoned(format: Format, n: int, k: int) -> QuantTensors:
    return format.tensor_specs(n, k).map(lambda spec: np.full(spec.shape, 13, dtype(spec.dtype)))


def quantize(format: Format, source: np.ndarray, **options: Any) -> QuantTensors:
    out = poisoned(format, *source.shape)
    cpu.quantize(format, source, out, **options)
    return out


def assert_same_bytes(actual: QuantTensors, expected: QuantTensors) -> None:
    for field, ours, theirs in zip(QuantTensors._fields, actual, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None and theirs is not None:
            unsigned = f"u{ours.itemsize}"
            np.testing.assert_array_equal(ours.view(unsigned), theirs.view(unsigned), field, strict=True)


def weights(n: int, k: int, exponents: tuple[int, int] = (-26, 8)) -> np.ndarray:
    """Rows of very different sizes, some with one sign, many ties, or only zeros of both signs."""
    rng = np.random.default_rng(n + k)
    values = rng.standard_normal((n, k))
    values[1::7], values[2::7] = abs(values[1::7]), -abs(values[2::7])
    values[3::7] = np.rint(values[3::7] * 4) / 4
    values[4::7] *= 0
    return (values * 2.0 ** rng.integers(*exponents, (n, 1))).astype(np.float32)


def by_the_rules(format: Format, w: np.ndarray, eps: float = 0) -> QuantTensors:
    element, (n, k), scale_dtype = format.element, w.shape, dtype(format.scale_dtype)
    (rows, columns), blocks = format.block_shape(n, k), format.tensor_specs(n, k).scales.shape
    padded = np.zeros((blocks[0] * rows, blocks[1] * columns), np.float32)
    padded[:n, :k] = w
    tiles = padded.reshape(blocks[0], rows, blocks[1], columns)
    high, low = tiles.max((1, 3), initial=eps), tiles.min((1, 3), initial=0)

    half, levels = 2 ** (element.bits - 1), 2**element.bits - 1
    symmetric = np.maximum(high / element.high, low / element.low)
    exact = abs(high / levels - low / levels if format.zero_point else symmetric)
    stored = exact.astype(scale_dtype)
    nearest = stored.astype(np.float32)
    clips = (nearest < float(ml_dtypes.finfo(scale_dtype).smallest_normal)) & (nearest < exact)
    stored.view(f"u{stored.itemsize}")[clips] += 1
    scales = stored.astype(np.float32)

    def over(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.divide(a, b, out=np.zeros_like(a), where=b != 0)

    ratios, zeros = over(w, reference.spread(format, scales, n, k)), None
    if format.zero_point:
        zeros = np.clip(-half - np.rint(over(low, scales)), -half, half - 1).astype(np.int8)
        codes = np.clip(np.rint(ratios) + reference.spread(format, zeros, n, k), -half, half - 1)
    else:
        codes = np.clip(np.rint(ratios) if element.is_integer else ratios, element.low, element.high)
    typed = (
        codes.astype(np.int8) + element.offset if element.is_integer else codes.astype(dtype(element.name))
    )
    return QuantTensors(reference.pack(element, typed.view(np.uint8)), stored, zeros)


@pytest.mark.parametrize("format", FLOAT_SCALED, ids=name)
@pytest.mark.parametrize(("n", "k"), SHAPES)
def test_float_scales_follow_the_rules(format: Format, n: int, k: int) -> None:
    w = weights(n, k)
    assert_same_bytes(quantize(format, w), by_the_rules(format, w))
    assert_same_bytes(quantize(format, w, eps=1e-4), by_the_rules(format, w, 1e-4))


@pytest.mark.parametrize("format", FLOAT_SCALED, ids=name)
def test_subnormal_weights_follow_the_rules(format: Format) -> None:
    w = weights(70, 64, (-149, -115))
    assert_same_bytes(quantize(format, w), by_the_rules(format, w))


@every_format
@pytest.mark.parametrize("source_dtype", FLOAT_DTYPES)
def test_strides_and_dtypes_change_nothing(format: Format, source_dtype: str) -> None:
    w = weights(135, 171).astype(dtype(source_dtype))
    repeated = np.broadcast_to(w[0], w.shape), np.broadcast_to(w[:, :1], w.shape)
    for view in (w, w.T, w[::-1, ::2], w.T[::2, ::-1], w.T[::-1], *repeated):
        out = poisoned(format, *view.shape)
        out = out._replace(scales=np.asfortranarray(out.scales))
        cpu.quantize(format, view, out)
        assert_same_bytes(out, quantize(format, np.ascontiguousarray(view, np.float32)))


@every_format
def test_ragged_rows_end_as_if_padded_with_zero_fields(format: Format) -> None:
    w, memory = weights(5, 37), poisoned(format, 5, 64).codes
    out = poisoned(format, 5, 37)
    used = out.codes.shape[1]
    cpu.quantize(format, w, out._replace(codes=memory[:, :used]))
    fields = reference.unpack(format.element, quantize(format, np.pad(w, ((0, 0), (0, 27)))).codes, 37)
    assert memory[:, :used].tobytes() == reference.pack(format.element, fields).tobytes()
    assert (memory[:, used:] == 13).all()


@every_format
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_non_finite_value_flags_only_its_block(format: Format, bad: float) -> None:
    w = weights(130, 150)
    clean = quantize(format, w)
    out = clean.map(np.copy)
    w[129, 149] = bad
    cpu.quantize(format, w, out, given="outer")
    flagged = np.isnan(out.scales.view(dtype(format.scale_dtype)).astype(np.float32))
    assert flagged[-1, -1] and flagged.sum() == 1
    assert out.scales.itemsize > 1 or out.scales.view(np.uint8)[-1, -1] == (
        255 if format.scale_dtype == E8M0 else 127
    )
    assert out.zeros is None or out.zeros[-1, -1] == 0
    before, after = (reference.unpack(format.element, tensors.codes, 150) for tensors in (clean, out))
    assert (
        after == np.where(reference.spread(format, flagged, 130, 150), format.element.offset, before)
    ).all()


@every_format
@pytest.mark.parametrize("size", [0, 1e-44, 1e-36])
def test_vanishing_matrices_stay_finite(format: Format, size: float) -> None:
    tensors = quantize(format, np.eye(40, dtype=np.float32) * np.float32(size))
    assert abs(reference.dequantize(format, tensors, 40)).max() <= (1e-7 if size else 0)


@pytest.mark.parametrize("element", [INT8, INT4, *FLOAT_ELEMENTS], ids=lambda element: element.name)
def test_given_scales_round_and_saturate(element: Element) -> None:
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)[None]  # ties, infinities and NaNs among them
    format = Format(element, (WHOLE, WHOLE), "float32")
    out = poisoned(format, *halves.shape)._replace(scales=np.broadcast_to(np.float32(0.5), (1, 1)))
    cpu.quantize(format, halves, out, given="scales")
    ratios = np.clip(np.where(np.isnan(halves), 0, halves).astype(np.float32) * 2, element.low, element.high)
    if element.is_integer:
        fields = (np.rint(ratios).astype(np.int8) + element.offset).view(np.uint8)
    else:
        fields = ratios.astype(dtype(element.name)).view(np.uint8)
        fields[np.isnan(halves)] = 0x7F if element == E4M3 else 0
    np.testing.assert_array_equal(reference.unpack(element, out.codes, 2**16), fields)


@every_format
def test_given_its_own_scales_gives_the_same_codes(format: Format) -> None:
    w = weights(35, 150)
    first = quantize(format, w)
    second = first.map(np.copy)._replace(codes=np.ones_like(first.codes))
    cpu.quantize(format, w, second, given="scales")
    assert_same_bytes(second, first)


def test_formats_without_a_rule_are_refused() -> None:
    for format in (
        replace(NVFP4, zero_point=True),
        replace(WINT4, outer_scale=True),
        replace(WINT4, scale_dtype=E8M0),
    ):
        with pytest.raises(ValueError, match="expected"):
            quantize(format, weights(2, 32))


@pytest.mark.parametrize("element", FLOAT_ELEMENTS, ids=lambda element: element.name)
@pytest.mark.parametrize(("rounding", "mode"), [("floor", "FLOOR"), ("up", "RCEIL"), ("even", "EVEN")])
@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_mx_matches_torchao(element: Element, rounding: ScaleRounding, mode: str, precision: str) -> None:
    torch, mx = pytest.importorskip("torch"), pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    w = weights(2000, 128, (-140, 125)).astype(dtype(precision)).astype(np.float32)
    target = {E4M3: torch.float8_e4m3fn, E3M2: "fp6_e3m2", E2M3: "fp6_e2m3", E2M1: torch.float4_e2m1fn_x2}
    theirs = mx.to_mx(torch.from_numpy(w), target[element], 32, mx.ScaleCalculationMode[mode])
    scales, codes = (tensor.view(torch.uint8).numpy() for tensor in theirs)
    ours = quantize(Format(element, (1, 32), E8M0, scale_rounding=rounding), w)
    assert_same_bytes(
        ours, QuantTensors(reference.pack(element, codes) if element.bits == 6 else codes, scales)
    )


@pytest.mark.parametrize("outer", [None, "found", 0.013])
def test_nvfp4_matches_torchao(outer: str | float | None) -> None:
    torch, nv = pytest.importorskip("torch"), pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    format, w = replace(NVFP4, outer_scale=outer is not None), weights(2000, 128, (-10, 10))
    ours, scale = poisoned(format, *w.shape), None
    if outer == "found":
        scale = nv.per_tensor_amax_to_scale(torch.from_numpy(w).abs().max())
    elif ours.outer is not None:
        scale, ours.outer[0] = torch.tensor(outer), outer
    cpu.quantize(format, w, ours, given="outer" if isinstance(outer, float) else "nothing")
    scales, codes = (t.view(torch.uint8).numpy() for t in nv.nvfp4_quantize(torch.from_numpy(w), 16, scale))
    assert_same_bytes(ours, QuantTensors(codes, scales, None, None if scale is None else scale.numpy()[None]))
