"""Results that wait for their use, so that a product can take in the norm before it or the add after it.

A block goes on running its own forward. What its norm or its linear returns is a `Deferred`, and whatever
is done with that other than the one awaited step first computes it alone.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from math import prod
from types import CodeType, FrameType
from typing import Any, NamedTuple

from qlayers._engines.engine import Norm
from qlayers._framework.modes import Modes
from qlayers._framework.protocol import Framework, Module, Tensor
from qlayers._ops.epilogues import apply_norm
from qlayers._weight.weight import Revision

_KEPT_BY_A_NORM = "shape", "size", "ndim", "dim", "dtype", "device", "place"
_CHANGED = (
    "an input or a parameter of a {} was changed in place before the result was used, and fuse computes that "
    "result only at its use. Fuse again with an example that takes this path, or change a copy"
)
_ASKED = (
    "{} line {} asked for the type of a result that fuse computes only at its use, and was not told that it "
    "is a tensor. Fuse again with an example that takes this path"
)
_PACKAGES = "qlayers.", "torch_impl.", "paddle_impl."

Line = tuple[CodeType, int]


class Question(NamedTuple):
    """Code has asked what type a `Deferred` has, as `isinstance` does."""

    line: Line
    frame: FrameType
    instruction: int


class Scope:
    """One block's call, in which results may wait. It refers to no module, so it is in no cycle."""

    def __init__(self, framework: Framework, modes: Modes, harmless: set[Line]) -> None:
        """A trial gave the same result though the `harmless` lines asked for a type."""
        self.framework, self.modes, self._call = framework, modes, threading.local()
        self._harmless = harmless

    def run(self, call: Callable[[], Any]) -> Any:
        try:
            self._call.is_open, self._call.questions = self.modes.may_defer(), ()
            result = computed(call(), self)
            if self._call.questions:
                self._note_misled([question.line for question in self._call.questions])
            return result
        finally:
            self._call.is_open, self._call.questions = False, ()

    def _note_misled(self, lines: list[Line]) -> None:
        code, number = lines[0]
        raise RuntimeError(_ASKED.format(code.co_filename, number))

    def note_question(self, frame: FrameType) -> None:
        """Our own code knows what waits, and a compiler asks about all that it meets."""
        if frame.f_globals.get("__name__", "").startswith(_PACKAGES):
            return
        is_new = (line := (frame.f_code, frame.f_lineno)) not in self._harmless
        if is_new and getattr(self._call, "is_open", False) and not self.modes.compiled_callers():
            self._call.questions += (Question(line, frame, frame.f_lasti),)

    def note_operator(self) -> None:
        """One that asked about its operand and then handed over to it, at one instruction, was not misled."""
        if questions := getattr(self._call, "questions", ()):
            self._call.questions = tuple(one for one in questions if one.frame.f_lasti != one.instruction)

    def takes(self, x: Tensor, other: Tensor | None, most_tokens: int) -> bool:
        """Whether a step on these operands may wait, given how many tokens its kernel takes."""
        if not getattr(self._call, "is_open", False) or self.framework.needs_gradient(x, other):
            return False
        return not self.casts(x) and self._are_few(x, most_tokens)

    def casts(self, x: Tensor) -> bool:
        return self.modes.any() and self.modes.autocast_dtype(x) is not None

    def _are_few(self, x: Tensor, most_tokens: int) -> bool:
        return self.modes.surely_at_most(prod(x.shape[:-1]), most_tokens)

    def held(self, operand: Tensor) -> Tensor:
        """An operand for later: a copy, where no counter would show a change. Inductor drops idle copies."""
        return operand.detach().clone() if self.modes.version(operand) is None else operand.detach()

    def note_made(self, deferred: "Deferred") -> None:
        """For a trial."""

    def note_use(self, deferred: "Deferred", taker: Module | None) -> None:
        """A trial is told of each use: the layer whose product took the step in, or None if it ran alone."""


class PendingNorm(NamedTuple):
    x: Tensor
    gain: Tensor
    eps: float
    module: Module


class PendingProduct(NamedTuple):
    x: Tensor
    bias: Tensor | None
    module: Module
    revision: Revision

    def weight(self) -> Any:
        """It is asked for late, as a graph may have begun or ended since."""
        weight = self.module._current_weight()
        if self.module._weight._revision is not self.revision:
            raise RuntimeError(_CHANGED.format(type(self.module).__name__))
        return self.module._modes.traceable(weight)

    def fits(self, residual: Any) -> bool:
        if not isinstance(residual, self.module._framework.tensor_type):
            return False
        return (
            list(residual.shape) == [*self.x.shape[:-1], self.module.out_features]
            and residual.dtype == self.x.dtype
        )


class Deferred:
    """The result of a norm or a linear layer inside a block that `fuse` has changed."""

    def __init__(self, scope: Scope, step: PendingNorm | PendingProduct) -> None:
        """The step's tensors are what `scope.held` gave."""
        self._scope, self._step = scope, step
        operands = step.x, step.gain if isinstance(step, PendingNorm) else step.bias
        versions = [(one, scope.modes.version(one)) for one in operands if one is not None]
        self._versions = [(one, version) for one, version in versions if version is not None]
        self._result: Tensor | None = None
        scope.note_made(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """It cannot pass for a tensor, or raise here: the frameworks' C code asks too, and would crash."""
        if scope := vars(self).get("_scope"):  # Dynamo asks one that has no state.
            scope.note_question(sys._getframe(1))
        return type(self)

    def _use(self, taker: Module | None) -> None:
        self._scope.note_use(self, taker)
        if self._versions:
            self._scope.modes.untraced(self._check_versions)

    def _check_versions(self) -> None:
        if any(self._scope.modes.version(operand) != version for operand, version in self._versions):
            raise RuntimeError(_CHANGED.format(type(self._step.module).__name__))

    def _computed(self) -> Tensor:
        step = self._step
        self._scope.note_operator()
        if self._result is None:
            self._use(None)
            if isinstance(step, PendingNorm):
                self._result = apply_norm(self._scope.framework, step.x, Norm(step.gain, step.eps))
            else:
                self._result = step.weight()._linear(step.x, step.bias)
        return self._result

    def _for_product(self, layer: Module, takes_norm: bool) -> tuple[Tensor, Norm | None]:
        """A linear layer's x, and any norm that is yet to be applied to it."""
        step = self._step
        if (
            isinstance(step, PendingNorm)
            and takes_norm
            and self._result is None
            and not self._scope.casts(step.x)
        ):
            self._use(layer)
            return step.x, Norm(step.gain, step.eps)
        return self._computed(), None

    def __add__(self, other: Any) -> Tensor:
        step, other = self._step, computed(other)
        # Once it is computed, it may have been changed in place.
        if isinstance(step, PendingProduct) and self._result is None and step.fits(other):
            self._scope.note_operator()
            self._use(step.module)
            return self._scope.modes.versioned(
                partial(step.weight()._residual_linear, step.x, step.bias, other)
            )
        return self._computed() + other

    __radd__ = __add__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Libraries probe for these, even on an object that has no state yet.
            raise AttributeError(name)
        is_known = name in _KEPT_BY_A_NORM and isinstance(self._step, PendingNorm) and self._result is None
        return getattr(self._step.x if is_known else self._computed(), name)


def _passed_on(name: str) -> Callable[..., Any]:
    def method(self: Deferred, *operands: Any) -> Any:
        return getattr(self._computed(), name)(*computed(operands))

    return method


def _settable(name: str) -> property:
    return property(
        lambda self: getattr(self._computed(), name),
        lambda self, value: setattr(self._computed(), name, value),
    )


_ARITHMETIC = "sub", "mul", "truediv", "floordiv", "mod", "matmul", "pow"
for _name in (
    *_ARITHMETIC,
    *(f"r{name}" for name in _ARITHMETIC),
    *("iadd", "isub", "imul", "itruediv", "neg", "abs", "getitem", "setitem", "len", "iter", "bool"),
    *("eq", "ne", "lt", "le", "gt", "ge", "ipow", "pos", "deepcopy"),
):
    setattr(Deferred, f"__{_name}__", _passed_on(f"__{_name}__"))
for _name in "data", "requires_grad", "stop_gradient":
    setattr(Deferred, _name, _settable(_name))


def computed(value: Any, scope: Scope | None = None) -> Any:
    """With tensors in the place of all that waits, or of what waits in one scope."""
    if isinstance(value, Deferred):
        return value._computed() if scope is None or value._scope is scope else value
    if type(value) in (tuple, list, dict):
        given = list(value.values() if isinstance(value, dict) else value)
        found = [computed(item, scope) for item in given]
        if any(new is not old for new, old in zip(found, given, strict=True)):
            return dict(zip(value, found, strict=True)) if isinstance(value, dict) else type(value)(found)
    return value
