"""Ops that run Python in a static program."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core, dygraph
from paddle.pir import Value

_numbers = count()  # Paddle knows an op by its name


def python_op(run: Callable[..., list[Tensor]], inputs: list[Value], specs: list[Any]) -> list[Value]:
    """What `paddle.static.register_op` records, for any number of tensors."""

    def run_eagerly(*tensors: Tensor) -> Any:
        with eager():
            return _unpacked(run(*tensors))

    def infer_meta(*_: Any) -> Any:
        return _unpacked([paddle.static.MetaTensor(shape=shape, dtype=dtype) for shape, dtype in specs])

    with amp_as(None):  # or Paddle would cast the operands
        return paddle._C_ops._run_python_op(
            *inputs,
            name=f"qlayers_{next(_numbers)}",
            input_names=[f"x{place}" for place in range(len(inputs))],
            output_names=[f"y{place}" for place in range(len(specs))],
            attrs={"infer_meta_fn_ptr": infer_meta, "fn_ptr": run_eagerly},
            inplace_map={},
        )


def _unpacked(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


@contextmanager
def eager() -> Iterator[None]:
    with dygraph.base.to_static_mode_guard(False), dygraph.guard():
        yield


def amp_state() -> tuple[Any, str]:
    state = core._get_amp_attrs()
    return state._amp_level, state._amp_dtype


@contextmanager
def amp_as(wanted: tuple[Any, str] | None) -> Iterator[None]:
    """A program keeps the AMP that it was traced under."""
    state, before = core._get_amp_attrs(), amp_state()
    state._amp_level, state._amp_dtype = wanted or (core.AmpLevel.O0, "float32")
    try:
        yield
    finally:
        state._amp_level, state._amp_dtype = before
