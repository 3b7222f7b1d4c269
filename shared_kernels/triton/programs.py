"""The variant and the tile of each kernel but the products. Sizes and strides are never part of a variant."""

from functools import cache
from math import gcd
from typing import NamedTuple

from shared_kernels.formats import WHOLE, Format
from shared_kernels.mapping import Routing
from shared_kernels.triton.codec import Rule, codec
from shared_kernels.triton.compiler import Program
from shared_kernels.triton.operands import (
    POINTERS,
    SPAN,
    TILES,
    Strided,
    indices_type,
    packed_type,
    quantized_type,
    strided_type,
)

TILE = {"HEIGHT": 4, "WIDTH": 256}  # of the kernels that treat each element alone
ITEMS = TILE["HEIGHT"] * TILE["WIDTH"]


class ValuesKind(NamedTuple):
    """What a variant needs to know of `backend.Values`."""

    dtype: str
    scaled: bool


def _power_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


@cache
def find_extremes(dtype: str, aligned: bool) -> Program:
    types = strided_type(dtype, aligned), "i32", "i32:32" if aligned else "i32", "*i32"
    return Program("quantize.find_extremes", types, {"DENSE_ROWS": aligned, **TILE})


def finishes_at_once(format: Format, has_values: bool) -> bool:
    """Whether `find_scales` leaves nothing for `find_codes`, which saves activations a launch."""
    return format.block[0] == 1 and (has_values or (format.element.bits == 8 and not format.zero_point))


@cache
def find_scales(
    format: Format, rule: Rule, dtype: str, aligned: bool, values: ValuesKind | None = None
) -> Program:
    items = 4 * ITEMS if format.block == (1, WHOLE) else ITEMS  # One program may be all that a token gets.
    rows, columns = (items if side == WHOLE else _power_above(side) for side in format.block)
    width = min(columns, items)
    height = min(rows, items // width)
    tile = {"BLOCKS": items // (height * width), "HEIGHT": height, "WIDTH": width}
    types, constants = _quantizing(format, rule, dtype, aligned, values)
    constants["FINISHES"] = finishes_at_once(format, bool(values))
    return Program("quantize.find_scales", (*types, "fp32"), constants | tile, items // 256)


@cache
def find_codes(
    format: Format, rule: Rule, dtype: str, aligned: bool, values: ValuesKind | None = None
) -> Program:
    types, constants = _quantizing(format, rule, dtype, aligned, values)
    return Program("quantize.find_codes", types, constants | TILE)


def _quantizing(
    format: Format, rule: Rule, dtype: str, aligned: bool, values: ValuesKind | None
) -> tuple[tuple, dict[str, object]]:
    values_type = strided_type(values.dtype if values else dtype, aligned)
    types = strided_type(dtype, aligned), quantized_type(format, aligned), values_type
    kind = values and ("scaled" if values.scaled else "unscaled")
    return types, {"CODEC": codec(format), "RULE": rule, "DENSE_ROWS": aligned, "VALUES": kind}


@cache
def dequantize(format: Format, dtype: str, aligned: bool, scaled: bool = True) -> Program:
    types = quantized_type(format, aligned), strided_type(dtype, aligned)
    return Program(
        "convert.dequantize", types, {"CODEC": codec(format), "SCALED": scaled, "DENSE_ROWS": aligned, **TILE}
    )


@cache
def copy(item_bytes: int, axes: int) -> Program:
    pointer, per_axis = f"*i{8 * item_bytes}", ("i64",) * axes
    types = pointer, per_axis, per_axis, Strided(pointer, "i64", "i64"), "i64", "i64"
    return Program("convert.copy", types, {"AXES": axes, "ITEMS": ITEMS})


@cache
def repack(way: str, format: Format, aligned: bool) -> Program:
    """`way` is "pack" or "unpack"."""
    types = quantized_type(format, aligned), packed_type(format)
    return Program(f"packed.{way}", types, {"CODEC": codec(format), "HEIGHT": 16})


@cache
def dequantize_packed(format: Format, dtype: str, aligned: bool) -> Program:
    weight = packed_type(format)._replace(columns="i32:32" if aligned else "i32")
    run = SPAN if format.block[1] == WHOLE else gcd(format.block[1], SPAN)
    constants = {"CODEC": codec(format), "RUN": run, "HEIGHT": 64}
    return Program(
        "packed.dequantize",
        (weight, "i32", "i32", strided_type(dtype, aligned)),
        constants,
        fused_multiply_add=True,
    )


@cache
def route(routing: Routing, experts: int, dtype: str) -> Program:
    size = experts // routing.groups
    tile = {"SIZE": size, "HEIGHT": _power_above(routing.groups), "WIDTH": _power_above(size)}
    types = strided_type(dtype), "i64", "*i32", "*fp32", "fp32"
    return Program("dispatch.route", types, {"ROUTING": routing, **tile}, warps=1)


@cache
def group(dtype: str, mapped: bool, experts: int, many_slots: bool) -> Program:
    types = indices_type(dtype), indices_type("int32"), "i32", "*i32", TILES
    constants = {
        "MAPPED": mapped,
        "BINS": max(_power_above(experts), 64),
        "ITEMS": 4096 if many_slots else 512,
    }
    return Program("dispatch.group", types, constants, warps=16 if many_slots else 4)


@cache
def assign(first_dtype: str, second_dtype: str) -> Program:
    types = indices_type(first_dtype), indices_type(second_dtype), "*i32", TILES, "*i16", "i32", "i32"
    return Program("dispatch.assign", types, {"SHARE": 128, "ITEMS": 2048}, warps=8)


@cache
def combine(dtype: str, out_dtype: str, top_k: int, aligned: bool) -> Program:
    y, out = POINTERS[dtype] + ":16", POINTERS[out_dtype] + ":16"
    types = y, "i64", "i64", "i64", out, "i32:16" if aligned else "i32"
    return Program("dispatch.combine", types, {"TOP_K": top_k, "ITEMS": ITEMS})
