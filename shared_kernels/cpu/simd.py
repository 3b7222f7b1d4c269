"""Vector arithmetic that reads like NumPy and emits target-independent LLVM IR.

LLVM splits a vector over as many registers as the machine needs, so one source serves x86 and Arm.
"""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()

BUILDER: ContextVar[ir.IRBuilder] = ContextVar("builder")

Operand: TypeAlias = "Value | float | np.floating | list[int]"


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Value", Operand], "Value"]:
    def emit(self: "Value", other: Operand) -> "Value":
        instruction = getattr(BUILDER.get(), on_floats if self.is_float else on_integers)
        return Value(instruction(self.node, self.like(other).node))

    return emit


def _comparison(symbol: str) -> Callable[["Value", Operand], "Value"]:
    def emit(self: "Value", other: Operand) -> "Value":
        builder = BUILDER.get()
        compare = builder.fcmp_ordered if self.is_float else builder.icmp_signed
        return Value(compare(symbol, self.node, self.like(other).node))

    return emit


class Value:
    """A scalar or a vector in the function being compiled.

    Integers are signed and floats are strict IEEE. A right operand takes the type of the left.
    """

    def __init__(self, node: ir.Value) -> None:
        self.node = node
        self.is_vector = isinstance(node.type, ir.VectorType)
        self.lanes: int = node.type.count if self.is_vector else 1
        self.dtype = node.type.element if self.is_vector else node.type
        self.is_float = not isinstance(self.dtype, ir.IntType)

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    equals = _comparison("==")

    def like(self, other: Operand) -> "Value":
        """`other` with this value's type and lanes."""
        if isinstance(other, Value):
            other = other.to(self.dtype)
            return other.take([0] * self.lanes) if self.is_vector and not other.is_vector else other
        if self.is_vector and not isinstance(other, list):
            return Value(ir.Constant(self.node.type, [other] * self.lanes))
        return Value(ir.Constant(self.node.type, other))

    def to(self, dtype: ir.Type) -> "Value":
        """Convert each lane's number."""
        if dtype == self.dtype:
            return self
        if isinstance(dtype, ir.IntType):
            name = "fptosi" if self.is_float else "sext" if dtype.width > self.dtype.width else "trunc"
        else:
            name = "sitofp" if not self.is_float else "fpext" if self.dtype == F16 else "fptrunc"
        target = ir.VectorType(dtype, self.lanes) if self.is_vector else dtype
        return Value(getattr(BUILDER.get(), name)(self.node, target))

    def view(self, dtype: ir.Type) -> "Value":
        """Reinterpret the bits."""
        lanes = self.lanes * _width(self.dtype) // _width(dtype)
        target = ir.VectorType(dtype, lanes) if self.is_vector else dtype
        return Value(BUILDER.get().bitcast(self.node, target))

    def take(self, lanes: Iterable[int], then: "Value | None" = None) -> "Value":
        """Pick lanes from this value, followed by `then`."""
        builder, node, order = BUILDER.get(), self.node, list(lanes)
        if not self.is_vector:
            node = builder.insert_element(ir.VectorType(self.dtype, 1)(ir.Undefined), node, I32(0))
        mask = ir.Constant(ir.VectorType(I32, len(order)), order)
        return Value(builder.shuffle_vector(node, then.node if then else node, mask))

    def lane(self, index: int) -> "Value":
        return Value(BUILDER.get().extract_element(self.node, I32(index)))


class Pointer:
    """The address of consecutive numbers of one type, at any alignment."""

    def __init__(self, address: Value | ir.Value, dtype: ir.Type = F32) -> None:
        self.dtype = dtype
        is_integer = isinstance(address, Value)
        self.node = BUILDER.get().inttoptr(address.node, dtype.as_pointer()) if is_integer else address

    def __add__(self, count: Value | int) -> "Pointer":
        index = count.node if isinstance(count, Value) else I64(count)
        return Pointer(BUILDER.get().gep(self.node, [index]), self.dtype)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load(1).lane(0)

    def __setitem__(self, index: Value | int, value: Any) -> None:
        """Any number that a kernel assigns arrives as a `Value`."""
        (self + index).store(value.to(self.dtype))

    def load(self, lanes: int) -> Value:
        builder = BUILDER.get()
        typed = builder.bitcast(self.node, ir.VectorType(self.dtype, lanes).as_pointer())
        return Value(builder.load(typed, align=1))

    def store(self, value: Value) -> None:
        builder = BUILDER.get()
        builder.store(value.node, builder.bitcast(self.node, value.node.type.as_pointer()), align=1)


def _width(dtype: ir.Type) -> int:
    return dtype.width if isinstance(dtype, ir.IntType) else 16 if dtype == F16 else 32


def constant(dtype: ir.Type, lanes: Iterable[float]) -> Value:
    numbers = list(lanes)
    return Value(ir.Constant(ir.VectorType(dtype, len(numbers)), numbers))


def call(name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
    builder = BUILDER.get()
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def math(name: str, first: Value, *others: Operand) -> Value:
    """One of LLVM's lane-wise functions of float32 vectors."""
    nodes = [first.like(other).node for other in others]
    return Value(call(f"llvm.{name}.v{first.lanes}f32", first.node.type, first.node, *nodes))


def where(condition: Value, chosen: Operand, otherwise: Value) -> Value:
    return Value(BUILDER.get().select(condition.node, otherwise.like(chosen).node, otherwise.node))


def maximum(value: Value, floor: Operand) -> Value:
    """A NaN in `value` stays."""
    return where(value < floor, floor, value)


def minimum(value: Value, ceiling: Operand) -> Value:
    """A NaN in `value` stays."""
    return where(value > ceiling, ceiling, value)


def clamp(value: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(value, low), high)


def is_nan(value: Value) -> Value:
    return Value(BUILDER.get().fcmp_unordered("uno", value.node, value.node))


def join(*parts: Value) -> Value:
    """Concatenate vectors of one length. Their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    first, second = join(*parts[: len(parts) // 2]), join(*parts[len(parts) // 2 :])
    return first.take(range(2 * first.lanes), second)


def fold(value: Value, combine: Callable[[Value, Value], Value], groups: int = 1) -> Value:
    """Reduce each of `groups` equal runs of lanes to one lane, always in the same order."""
    while value.lanes > groups:
        half = value.lanes // groups // 2
        lower = [lane for lane in range(value.lanes) if lane // half % 2 == 0]
        value = combine(value.take(lower), value.take(lane + half for lane in lower))
    return value


def switch(selector: Value, cases: Iterable[int], emit: Callable[[int], Value | None]) -> Any:
    """Compile `emit` for every case, and choose among them at run time."""
    builder = BUILDER.get()
    blocks = {case: builder.append_basic_block() for case in cases}
    end = builder.append_basic_block()
    jump = builder.switch(selector.node, next(iter(blocks.values())))
    results = []
    for case, block in blocks.items():
        jump.add_case(int(case), block)
        builder.position_at_end(block)
        if result := emit(case):
            results.append((result.node, builder.block))
        builder.branch(end)
    builder.position_at_end(end)
    if not results:
        return None
    merged = builder.phi(results[0][0].type)
    for node, block in results:
        merged.add_incoming(node, block)
    return Value(merged)


def accumulate(
    stop: Value, step: int, initial: list[Value], update: Callable[[Value, list[Value]], list[Value]]
) -> list[Value]:
    """Carry values in registers through `range(0, stop, step)`, which must not be empty."""
    builder = BUILDER.get()
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    starts = [stop.like(0), *initial]
    index, *carried = (Value(builder.phi(start.node.type)) for start in starts)
    following, updated = index + step, update(index, carried)
    for current, start, end in zip([index, *carried], starts, [following, *updated], strict=True):
        current.node.add_incoming(start.node, before)
        current.node.add_incoming(end.node, builder.block)
    builder.cbranch((following < stop).node, body, after)
    builder.position_at_end(after)
    return updated
