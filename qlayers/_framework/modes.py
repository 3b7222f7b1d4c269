"""Autocast and graph compilers: what a call asks about them, and how its operands follow autocast."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from qlayers._framework.protocol import Framework, Module, Tensor
from shared_kernels.formats import FLOAT_DTYPES

# From `x` and a bias to the result, or to None for the floats' own.
Product = Callable[[Tensor, Tensor | None], Tensor | None]


class Modes(Protocol):
    def any(self) -> bool:
        """Whether autocast is on or a graph is being traced. An ordinary call asks nothing else."""

    def tracing(self) -> bool:
        """Whether a graph is being traced through the layer's own code."""

    def may_defer(self) -> bool:
        """Whether a model's code can now be handed an object that only stands for a tensor."""

    def version(self, tensor: Tensor) -> int | None:
        """A count of the changes in place to it and its views, or None if none can be relied on."""

    def mark(self, tensor: Tensor) -> object:
        """Like `version`, but graphs and watched tensors have one too. Only its equality counts."""

    def watch(self, tensor: Tensor) -> object:
        """Its mark, which a change in place makes differ in every mode, until `unwatch`."""

    def unwatch(self, tensor: Tensor) -> None: ...

    def versioned(self, compute: Callable[[], Tensor]) -> Tensor:
        """Its result, with a version even in a mode whose new tensors have none."""

    def untraced(self, call: Callable[[], None]) -> None:
        """A graph breaks here."""

    def is_compiled_alone(self, layer: Module) -> bool:
        """Whether a call of it would begin a graph."""

    def compiled_callers(self) -> int:
        """How many of the functions on the stack would be graphs, were they not made to run eagerly."""

    def surely_at_most(self, count: int, limit: int) -> bool:
        """For a size that a graph may leave open. Asking does not fix it."""

    def autocast_dtype(self, x: Tensor) -> str | None:
        """What the framework's own linear layer would cast x to, if anything."""

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """It keeps gradients."""

    def inference(
        self, products: Iterable[tuple[Tensor, Product]] = ()
    ) -> Callable[[], AbstractContextManager[None]]:
        """Makes eager scopes with no gradients, which give any thread this one's autocast, device and stream.

        In them, a product with one of these weights goes to its function.
        """

    def forked_random(self) -> AbstractContextManager[None]:
        """After it, the current device draws the same random numbers again."""

    def traceable(self, weight: Any) -> Any:
        """The weight, or while a graph is traced, something with the same two products."""


def follow_autocast(
    framework: Framework, modes: Modes, dtype: str, x: Any, *others: Any
) -> tuple[str, list[Any]]:
    """The dtype that a layer of this `dtype` computes in, and its operands. x may be `(codes, scales)`."""
    first = x[0] if isinstance(x, tuple) and x else x
    wanted = modes.autocast_dtype(first) if isinstance(first, framework.tensor_type) else None
    if wanted is None:
        return dtype, [x, *others]
    return wanted, [cast_floats(framework, modes, operand, wanted) for operand in (x, *others)]


def cast_floats(framework: Framework, modes: Modes, operand: Any, dtype: str) -> Any:
    """Anything but a float tensor is left for the usual checks."""
    is_float = isinstance(operand, framework.tensor_type) and framework.dtype(operand) in FLOAT_DTYPES
    return modes.cast(operand, dtype) if is_float else operand
