"""Floats to codes and back for `ql.functional`, with the checks that come before any launch."""

from collections.abc import Sequence
from math import prod
from numbers import Real
from typing import Generic

from qlayers._engines.engine import Engine
from qlayers._engines.selection import make_engine
from qlayers._framework.host import with_memory
from qlayers._framework.protocol import (
    Device,
    DTypeT,
    Framework,
    Tensor,
    TensorT,
    check_tensor,
    filled,
    float_dtype,
)
from shared_kernels.backend import Matrix
from shared_kernels.formats import FLOAT_DTYPES, WHOLE, Format, QuantTensors, ceil_div, round_up

_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-126, 2.0**127  # of a normal float32
_TMA_FLOATS = 4  # TMA reads rows that start every 16 bytes


class Functions(Generic[TensorT, DTypeT]):
    """The base of each family of functions in `ql.functional`."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework


def quantize_rows(
    framework: Framework,
    x: Tensor,
    format: Format,
    *,
    scale: Tensor | float | None = None,
    outer: Tensor | float | None = None,
    eps: float = 0.0,
) -> tuple[Tensor, ...]:
    """Codes, scales and any outer scale of `[..., K]`, with its leading dimensions."""
    engine = _engine_for_rows(framework, x, format)
    if scale is not None:
        scale = framework.reshape(_one_scale(framework, scale, "scale", engine.device), (1, 1))
    if outer is not None:
        outer = _one_scale(framework, outer, "outer_scale", engine.device)
    tensors = engine.quantize(x, scales=scale, outer=outer, eps=eps)
    assert tensors.scales is not None
    scale_shape = (1,) if format.block[0] == WHOLE else (*x.shape[:-1], tensors.scales.shape[1])
    tensors = tensors._replace(
        codes=framework.reshape(tensors.codes, (*x.shape[:-1], tensors.codes.shape[1])),
        scales=framework.reshape(tensors.scales, scale_shape),
    )
    return tuple(tensors.present())


def quantize_to_columns(
    framework: Framework, x: Tensor, format: Format, eps: float, tma_aligned: bool
) -> tuple[Tensor, ...]:
    """The same, with the scales of each `[tokens, K]` matrix of x stored group by group."""
    engine = _engine_for_rows(framework, x, format)
    if len(x.shape) == 1 or 0 in x.shape:
        return quantize_rows(framework, x, format, eps=eps)
    *batch, tokens, k = x.shape
    height = round_up(tokens, _TMA_FLOATS) if tma_aligned else tokens
    columns = framework.empty((*batch, ceil_div(k, format.block[1]), height), "float32", engine.device)
    if not batch:
        scales = columns[..., :tokens].mT
        return engine.quantize(x, eps=eps, into=scales).codes, scales
    # A batch of such matrices has no single row stride for a kernel to write by.
    codes, scales = quantize_rows(framework, x, format, eps=eps)
    with framework.ops.scope(columns):
        columns[..., :tokens] = scales.mT
    return codes, columns[..., :tokens].mT


def quantize_weight(framework: Framework, weight: Tensor, format: Format) -> tuple[Tensor, ...]:
    check_tensor(framework, weight, "weight", FLOAT_DTYPES)
    check_matrix(weight, "weight")
    n, k = weight.shape[::-1] if framework.transposed else weight.shape
    engine = make_engine(framework, framework.device(weight), Matrix(format, n, k), None)
    return tuple(engine.quantize(with_memory(weight), transposed=framework.transposed).present())


def dequantize(
    framework: Framework,
    format: Format,
    given: Sequence[Tensor],
    out_dtype: object,
    k: int | None = None,
    is_weight: bool = False,
) -> Tensor:
    """The inverse of `quantize_rows`, or of `quantize_weight`, from the tensors that it returned."""
    codes, scales, outer = given[0], given[1], given[2] if len(given) == 3 else None
    dtype = result_dtype(framework, out_dtype, "float32")
    check_codes(framework, codes, "codes", format)
    if is_weight:
        check_matrix(codes, "codes")
    bits, width = format.element.bits, codes.shape[-1]
    if k is None:
        k = width * 8 // bits
    if type(k) is not int or k < 0 or ceil_div(k * bits, 8) != width:
        raise ValueError(f"k must be a number of {bits}-bit codes that takes {width} bytes, got {k!r}")
    _, tensors = match_scales(framework, [format], QuantTensors(codes, scales, outer=outer), k, "scales")
    engine = make_engine(framework, framework.device(codes), Matrix(format, tensors.codes.shape[0], k), None)
    floats = engine.dequantize(tensors, dtype, transposed=is_weight and framework.transposed)
    return floats if is_weight else framework.reshape(floats, (*codes.shape[:-1], k))


def match_scales(
    framework: Framework, formats: list[Format], given: QuantTensors[Tensor], k: int, name: str
) -> tuple[Format, QuantTensors[Tensor]]:
    """The first format whose scales have the given shape, and the tensors as those of a matrix."""
    codes, outer = given.codes, given.outer
    scales: Tensor = given.scales
    leading, device = tuple(codes.shape[:-1]), framework.device(codes)
    shapes = []
    for format in formats:
        specs = format.tensor_specs(prod(leading), k)
        assert specs.scales
        check_beside(framework, scales, name, specs.scales.dtype, device)
        shape = (*leading, specs.scales.shape[1]) if format.block[0] == 1 else specs.scales.shape
        if format.block[0] == WHOLE:
            shape, fits = (1,), prod(scales.shape) == 1
        else:
            fits = shape in (tuple(scales.shape), (*scales.shape, 1))
        if fits:
            return format, QuantTensors(
                framework.reshape(codes, specs.codes.shape),
                framework.reshape(scales, specs.scales.shape),
                outer=None if outer is None else _one_scale(framework, outer, "outer_scale", device),
            )
        shapes.append(str(list(shape)))
    raise ValueError(
        f"{name} must have shape {' or '.join(dict.fromkeys(shapes))} for codes of shape "
        f"{list(codes.shape)}, got {list(scales.shape)}"
    )


def result_dtype(framework: Framework, out_dtype: object, default: str) -> str:
    return float_dtype(framework, "out_dtype", default if out_dtype is None else out_dtype)


def check_codes(framework: Framework, codes: Tensor, name: str, format: Format) -> None:
    check_tensor(framework, codes, name, [format.element.storage])
    check_rows(codes, name)


def check_beside(framework: Framework, tensor: Tensor, name: str, dtype: str, device: Device) -> None:
    check_tensor(framework, tensor, name, [dtype])
    if (found := framework.device(tensor)) != device:
        raise ValueError(f"{name} must be on {device} with the other operands, got {found}")


def check_rows(tensor: Tensor, name: str) -> None:
    if not len(tensor.shape):
        raise ValueError(f"{name} must have shape [..., K], got []")


def check_matrix(tensor: Tensor, name: str) -> None:
    if len(tensor.shape) != 2:
        raise ValueError(f"{name} must be a matrix, got shape {list(tensor.shape)}")


def _engine_for_rows(framework: Framework, x: Tensor, format: Format) -> Engine:
    check_tensor(framework, x, "x", FLOAT_DTYPES)
    check_rows(x, "x")
    return make_engine(framework, framework.device(x), Matrix(format, prod(x.shape[:-1]), x.shape[-1]), None)


def _one_scale(framework: Framework, scale: Tensor | float, name: str, device: Device) -> Tensor:
    """As a tensor of shape [1]. A tensor's value goes unchecked, as reading it would wait for the device."""
    if isinstance(scale, Real) and not isinstance(scale, bool):
        if not _SMALLEST_SCALE <= float(scale) <= _LARGEST_SCALE:
            raise ValueError(f"{name} must be a positive, finite number, got {scale!r}")
        return filled(framework, (1,), float(scale), "float32", device)
    tensor: Tensor = scale
    check_beside(framework, tensor, name, "float32", device)
    if prod(tensor.shape) != 1:
        raise ValueError(f"{name} must have one element, got shape {list(tensor.shape)}")
    return framework.reshape(tensor, (1,))
