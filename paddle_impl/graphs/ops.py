"""Ops that run Python in a static program."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core, dygraph
from paddle.pir import Value

Amp = tuple[Any, str, tuple[set[str], set[str]]]  # the level, the dtype, and the white and black lists

NOT_SAVED = (
    "paddle.jit.save cannot save a program with qlayers' layers, which run as Python ops. "
    "Save the model with ql.save_checkpoint, and load it with ql.load_checkpoint"
)
_core: Any = core  # whose stubs lack AMP
_NO_AMP: Amp = _core.AmpLevel.O0, "float32", (set(), set())
_PREFIX, _numbers = "qlayers_", count()  # Paddle knows an op by its name


def python_op(run: Callable[..., list[Tensor]], inputs: list[Value], specs: list[Any]) -> list[Value]:
    """What `paddle.static.register_op` records, for any number of tensors."""

    _refuse_to_be_saved()
    dtypes = [dtype for _, dtype in specs]

    def run_eagerly(*tensors: Tensor) -> Any:
        with eager():
            results = run(*tensors)
        if [result.dtype for result in results] != dtypes:
            raise TypeError("a layer was cast after to_static traced it; call to_static again")
        return _unpacked(results)

    def infer_meta(*_: Any) -> Any:
        return _unpacked([paddle.static.MetaTensor(shape=shape, dtype=dtype) for shape, dtype in specs])

    with amp_as(_NO_AMP):  # or Paddle would cast the operands
        return paddle._C_ops._run_python_op(  # type: ignore[attr-defined]
            *inputs,
            name=f"{_PREFIX}{next(_numbers)}",
            input_names=[f"x{place}" for place in range(len(inputs))],
            output_names=[f"y{place}" for place in range(len(specs))],
            attrs={"infer_meta_fn_ptr": infer_meta, "fn_ptr": run_eagerly},
            inplace_map={},
        )


def token_op(run: Callable[..., Any], results: Callable[..., list[tuple[int, Any]]]) -> Callable[..., Any]:
    """`run` as one op that breaks no graph, and has no gradient.

    `results` takes the same tensors, and gives each result's last axis and dtype. Its other axes are those
    of the first tensor.
    """

    def op(*tensors: Any) -> Any:
        if paddle.in_dynamic_mode():
            return run(*tensors)
        specs = [([*tensors[0].shape[:-1], width], dtype) for width, dtype in results(*tensors)]
        values = python_op(lambda *given: [*paddle.utils.flatten(run(*given))], list(tensors), specs)
        for value in values:
            value.stop_gradient = True
        return _unpacked(values)

    return paddle.jit.marker.unified(op)


@cache
def _refuse_to_be_saved() -> None:
    """Paddle crashes on writing a Python op, and has no hook that every way of saving a program calls."""
    write = _core.serialize_pir_program

    def checked(program: Any, *arguments: Any, **options: Any) -> Any:
        if f"py_op.{_PREFIX}" in str(program):
            raise NotImplementedError(NOT_SAVED)
        return write(program, *arguments, **options)

    _core.serialize_pir_program = checked


def _unpacked(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


@contextmanager
def eager() -> Iterator[None]:
    with dygraph.base.to_static_mode_guard(False), dygraph.guard():
        yield


def amp_state() -> Amp:
    state = _core._get_amp_attrs()
    return state._amp_level, state._amp_dtype, _core._get_amp_op_list()


@contextmanager
def amp_as(wanted: Amp) -> Iterator[None]:
    before = amp_state()
    _set_amp(wanted)
    try:
        yield
    finally:
        _set_amp(before)


def _set_amp(amp: Amp) -> None:
    state = _core._get_amp_attrs()
    state._amp_level, state._amp_dtype, lists = amp
    _core._set_amp_op_list(*lists)
