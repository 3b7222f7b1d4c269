"""The three kinds of compiled function, and what Numba needs to know about them.

- A `Kernel` is called from Python. It is compiled once per element type and cached on disk.
- A `helper` is Numba code that kernels call. Loops and branches go in these two.
- A `traced` function is plain Python over `simd` values. It runs while its caller compiles, and
  leaves its instructions inline.

Kernels pass helpers `np.int64(0)` because a bare literal would compile another copy of the helper.
"""

import hashlib
import operator
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.core.serialize import dumps
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import NativeValue, lower_builtin, models, register_model, unbox

from shared_kernels import checked_files, formats
from shared_kernels.cpu.simd import BUILDER, F32, I64, Pointer, Value
from shared_kernels.forking import compiling
from shared_kernels.formats import Element

_njit: Callable[..., Any] = partial(numba.njit, error_model="numpy", no_cfunc_wrapper=True)
_SOURCES = b"".join(
    map(Path.read_bytes, [*sorted(Path(__file__).parent.glob("*.py")), Path(formats.__file__)])
)

# The triple, the processor and its features, as Numba will compile for them.
TRIPLE, _, _features = _MACHINE = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(feature[1:] for feature in _features.split(",") if feature.startswith("+"))


class _Register(types.Type):
    """The Numba type of a vector or a pointer."""

    def __init__(self, llvm: ir.Type) -> None:
        self.llvm = llvm
        super().__init__(f"simd({llvm})")


class _Static(types.Dummy):
    """The Numba type of one element, which traced functions therefore see as a Python object."""

    def __init__(self, element: Element | None) -> None:
        self.element = element
        super().__init__(f"static({element})")


register_model(_Static)(models.OpaqueModel)
register_model(_Register)(lambda manager, type_: models.PrimitiveModel(manager, type_, type_.llvm))
unbox(_Static)(lambda type_, object_, context: NativeValue(context.context.get_dummy_value()))


def _trace(function: Callable, builder: ir.IRBuilder, kinds: Sequence, nodes: Sequence) -> Any:
    def wrap(kind: types.Type, node: ir.Value) -> Any:
        if isinstance(kind, _Static):
            return kind.element
        return Pointer(node) if isinstance(node.type, ir.PointerType) else Value(node)

    token = BUILDER.set(builder)
    try:
        return function(*map(wrap, kinds, nodes))
    finally:
        BUILDER.reset(token)


def _result_type(function: Callable, kinds: Sequence) -> types.Type:
    """Found by tracing into a function that is thrown away."""
    parameters = [cpu_target.target_context.get_value_type(kind) for kind in kinds]
    draft = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "draft")
    result = _trace(function, ir.IRBuilder(draft.append_basic_block()), kinds, draft.args)
    if result is None:
        return types.none
    llvm = result.node.type
    return types.float32 if llvm == F32 else types.int64 if llvm == I64 else _Register(llvm)


def _register(function: Callable, *leading: type) -> None:
    """Make Numba trace `function` whenever its first arguments have the `leading` types."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Sequence, keywords: dict) -> Any:
            if not all(map(isinstance, arguments, leading)):
                return None
            kinds = [types.unliteral(kind) for kind in arguments]
            return _result_type(function, kinds)(*kinds)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, nodes: Sequence) -> ir.Value:
        result = _trace(function, builder, signature.args, nodes)
        return context.get_dummy_value() if result is None else result.node

    infer_global(function, types.Function(Template))
    lower_builtin(function, *leading, types.VarArg(types.Any))(lower)


for _name in ("add", "iadd", "sub", "mul", "truediv", "getitem", "setitem"):
    _register(getattr(operator, _name), _Register)


def traced(function: Callable) -> Callable[..., Any]:
    _register(function)
    return function


def helper(function: Callable) -> Callable[..., Any]:
    return _njit(function, no_cpython_wrapper=True)


def _numba_type(annotation: Any) -> types.Type:
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float32
    fields = [_numba_type(field) for field in annotation.__annotations__.values()]
    return types.BaseTuple.from_types(fields, annotation)


class _CacheFile:
    """Stands in for Numba's index and data files, which it would load and run however damaged.

    Numba also notices edits only to a function's own file. Here all of the sources are in the name.
    """

    def __init__(self, folder: str, name: str) -> None:
        machine = repr((numba.__version__, sys.implementation.cache_tag, _MACHINE))
        self._path = Path(folder, f"{name}.{hashlib.sha256(machine.encode()).hexdigest()[:16]}.nbc")

    def load(self, _: object) -> Any:
        content = checked_files.read(self._path)
        return content and pickle.loads(content)

    def save(self, _: object, compiled: Any) -> None:
        with suppress(OSError):  # A full disk only means compiling again.
            checked_files.write(self._path, dumps(compiled))


class Kernel:
    """A function of an element, then of ints, float32s and named tuples of them, as annotated.

    Arrays come as addresses, so their dtypes, strides and flags cause no further compiles.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._entry_points: dict[Element | None, Callable[..., None]] = {}
        self.dispatchers: list[Any] = []  # They own the machine code.

    def compiled(self, element: Element | None) -> Callable[..., None]:
        if entry_point := self._entry_points.get(element):
            return entry_point
        with compiling:
            if element not in self._entry_points:
                self._entry_points[element] = self._compile(element)
        return self._entry_points[element]

    def _compile(self, element: Element | None) -> Callable[..., None]:
        digest = hashlib.sha256(_SOURCES + repr(element).encode()).hexdigest()[:16]
        function = FunctionType(self._function.__code__, self._function.__globals__)
        function.__qualname__ = f"{function.__name__}_{digest}"
        try:
            dispatcher = _njit(function, nogil=True, cache=True)
            dispatcher._cache._cache_file = _CacheFile(dispatcher.stats.cache_path, function.__qualname__)
        except RuntimeError:  # No folder is writable.
            dispatcher = _njit(function, nogil=True)
        self.dispatchers.append(dispatcher)
        _, *parameters, _ = self._function.__annotations__.values()
        # The bare entry point skips dispatch, which takes longer on tuples than a small layer does.
        return dispatcher.compile((_Static(element), *map(_numba_type, parameters)))
