"""Activations that arrive already quantized, as `(codes, scales)`."""

from dataclasses import replace
from functools import cache
from math import prod

from qlayers._config.schemes import ACTIVATIONS
from qlayers._engines.engine import Engine, QuantizedRows
from qlayers._framework.protocol import Tensor, check_shape, check_tensor, float_dtype
from shared_kernels.formats import E2M3, E4M3, E8M0, FLOAT_DTYPES, WHOLE, Element, Format, QuantTensors


def quantized_input(
    engine: Engine,
    resident: QuantTensors[Tensor],
    x: tuple[Tensor, ...],
    bias: Tensor | None,
    dtype: str,
    column_map: tuple[int, Tensor] | None = None,
) -> Tensor:
    """Checks the operands, and multiplies. See `quantized_rows`."""
    framework, n = engine.framework, engine.matrix.n
    if bias is not None and dtype in FLOAT_DTYPES:
        check_tensor(framework, bias, "bias", [dtype], engine.device)
        check_shape(bias, "bias", [n])
    format, tensors, _ = quantized_rows(engine, x, dtype, column_map)
    y = engine.quantized_linear(resident, format, tensors, bias, dtype)
    return framework.reshape(y, (*x[0].shape[:-1], n))


def quantized_rows(
    engine: Engine, x: tuple[Tensor, ...], dtype: str, column_map: tuple[int, Tensor] | None = None
) -> QuantizedRows:
    """Checks `x` and works out its format. Codes are `[..., bytes of K]`.

    `column_map` is K, and the column of x that each of the engine's columns takes.
    """
    framework, device, k = engine.framework, engine.device, engine.matrix.k
    k, sources = column_map or (k, None)
    if len(x) not in (2, 3):
        raise ValueError(f"quantized activations are (codes, scales), or NVFP4's three; got {len(x)} items")
    float_dtype(framework, "out_dtype", dtype)
    codes, scales = x[:2]
    outer = x[2] if len(x) == 3 else None
    check_tensor(framework, codes, "x's codes", (E4M3.storage, "int8", "uint8"), device)
    check_tensor(framework, scales, "x's scales", ("float32", "uint8", E4M3.storage), device)
    if outer is not None:
        check_tensor(framework, outer, "x's outer scale", ["float32"], device)

    leading = tuple(codes.shape[:-1])
    own = engine.matrix.activations
    for format in _formats(own, engine.matrix.format.element, outer is not None, bool(column_map)):
        specs = format.tensor_specs(prod(leading), k)
        assert specs.scales
        if format.block[0] == WHOLE:
            scales_fit = prod(scales.shape) == 1
        else:
            shape = (*leading, specs.scales.shape[1])
            scales_fit = tuple(scales.shape) == shape or (*scales.shape, 1) == shape
        if (
            scales_fit
            and (framework.dtype(codes), framework.dtype(scales)) == (specs.codes.dtype, specs.scales.dtype)
            and tuple(codes.shape[-1:]) == specs.codes.shape[1:]
            and (outer is None or prod(outer.shape) == 1)
        ):
            given = zip(QuantTensors(codes, scales, None, outer), specs, strict=True)
            tensors: QuantTensors[Tensor] = QuantTensors._make(
                spec and framework.reshape(tensor, spec.shape) for tensor, spec in given
            )
            if column_map:
                taken = framework.take(framework.reinterpret(tensors.codes, "uint8"), sources, 1)
                tensors = tensors._replace(codes=framework.reinterpret(taken, specs.codes.dtype))
            return QuantizedRows(format, tensors, dtype)

    expected = f"{own.element.name} activations" if own else "any activation format"
    found = " and ".join(f"{framework.dtype(t)} {list(t.shape)}" for t in x if t is not None)
    if column_map:
        found += (
            ". This weight has act-order or begins inside a group, so it takes floats,"
            " or 8-bit codes with one scale to a token or tensor"
        )
    raise ValueError(f"expected the codes and scales of {expected} with K = {k}, got {found}")


@cache
def _formats(own: Format | None, weights: Element, with_outer: bool, mapped: bool) -> tuple[Format, ...]:
    """The formats that the layer takes, its own first: any, or else those of its own element and grain."""
    known = [*ACTIVATIONS.values(), replace(ACTIVATIONS["fp8_per_group"], scale_dtype=E8M0)]
    known += [replace(ACTIVATIONS["int8_per_token"], block=(WHOLE, WHOLE))]
    if weights == E2M3:  # its bytes look like E3M2's
        known.insert(0, replace(ACTIVATIONS["mxfp6"], element=E2M3))
    if own:
        known = [own, *(f for f in known if f.element == own.element and _is_fine(f) == _is_fine(own))]
    known += [replace(format, outer_scale=False) for format in known if format.outer_scale]
    return tuple(f for f in known if f.outer_scale == with_outer and not (mapped and f.block[1] != WHOLE))


def _is_fine(format: Format) -> bool:
    return format.block[1] not in (WHOLE, 128)
