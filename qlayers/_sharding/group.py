"""A rank among others, and what they exchange before and after a product."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any, Protocol

from qlayers._framework.protocol import Framework, Tensor, check_tensor
from qlayers._sharding.shard import check_size
from shared_kernels.formats import FLOAT_DTYPES

ALONE = None, 0, 1  # the process group, rank and size of a layer that is kept whole


class Collectives(Protocol):
    """A group is the framework's own kind, or None for the default one."""

    def place(self, group: Any) -> tuple[int, int] | None:
        """This process's rank in the group, and its size. None if there is no such group."""

    def all_reduce(self, tensor: Tensor, group: Any) -> None:
        """Sums a dense tensor in place."""

    def all_gather(self, tensor: Tensor, group: Any) -> list[Tensor]: ...


class Group:
    """Each of its steps passes gradients on, given that all ranks compute the same loss.

    Pickles name this class, so it stays here.
    """

    kind = "tp"  # or "ep": how the names of the layer's options begin

    def __init__(
        self, framework: Framework, collectives: Collectives, kind: str, handle: Any, rank: Any, size: Any
    ) -> None:
        """A rank and a size given outright need no process group until something is exchanged."""
        self._framework, self._collectives = framework, collectives
        self.kind, self.handle, self._lost = kind, handle, False
        place = collectives.place(handle) if rank is None or size is None or handle is not None else None
        if place and place[0] < 0:
            raise ValueError(f"this process is not a member of {kind}_group")
        self.size = (place or (0, 1))[1] if size is None else size
        check_size(f"{kind}_size", self.size)
        if rank is None and self.size > 1 and not (place and place[1] == self.size):
            raise ValueError(f"{kind}_size={size} needs a {kind}_rank, as no process group has that size")
        self.rank = (place[0] if place and self.size > 1 else 0) if rank is None else rank
        if not isinstance(self.rank, Integral) or not 0 <= int(self.rank) < self.size:
            raise ValueError(f"{kind}_rank must be from 0 to {self.size - 1}, got {rank!r}")
        if handle is not None and place != (self.rank, self.size):
            raise ValueError(
                f"{kind}_rank={rank} and {kind}_size={size} disagree with {kind}_group's {place}"
            )

    def joined(self, handle: Any) -> "Group":
        """The same rank of another process group."""
        return Group(self._framework, self._collectives, self.kind, handle, self.rank, self.size)

    def shared(self, x: Tensor | tuple[Tensor, ...]) -> Tensor | tuple[Tensor, ...]:
        """An input that every rank has whole, so that its gradient is the sum of theirs."""
        if self.size > 1 and self._framework.needs_gradient(x, None) and self._is_present():
            copied = self._framework.copy
            return self._framework.with_backward(copied, lambda grad: [self._sum(copied(grad))], x)
        return x

    @property
    def is_joined(self) -> bool:
        """Whether the other ranks, if there are any, are processes that this one can exchange with."""
        return self.size == 1 or self._is_present()

    def split(self, x: Tensor, k: int) -> Tensor:
        """This rank's columns of an input that every rank has whole."""
        if isinstance(x, tuple):
            raise TypeError("(codes, scales) cannot be split among ranks; use input_is_parallel=True")
        check_tensor(self._framework, x, "x", FLOAT_DTYPES)
        if list(x.shape[-1:]) != [k]:
            raise ValueError(f"x must have shape [..., {k}], got {list(x.shape)}")
        width = k // self.size
        return self.shared(x)[..., self.rank * width : (self.rank + 1) * width]  # type: ignore[call-overload]

    def summed(self, y: Tensor) -> Tensor:
        """The sum of all ranks' y, which may be overwritten."""
        self._require("reduce_results=True")
        if self._framework.needs_gradient(y, None):
            return self._framework.with_backward(
                lambda t: self._sum(self._framework.copy(t)), lambda g: [g], y
            )
        return self._sum(y)

    def gathered(self, y: Tensor, widths: Sequence[int]) -> Tensor:
        """All ranks' y, whose parts have these widths, in the order that a single rank would give."""
        self._require("gather_output=True")
        spans = list(pairwise(accumulate(widths, initial=0)))
        if self._framework.needs_gradient(y, None):
            return self._framework.with_backward(partial(self._gather, spans), partial(self._own, spans), y)
        return self._gather(spans, y)

    def _sum(self, y: Tensor) -> Tensor:
        if 0 in y.shape:
            return y
        wide = self._widened(y)
        self._collectives.all_reduce(wide, self.handle)
        return y if wide is y else self._framework.copy(wide, dtype=self._framework.dtype(y))

    def _gather(self, spans: list[tuple[int, int]], y: Tensor) -> Tensor:
        framework = self._framework
        if 0 in y.shape:
            return framework.empty(
                (*y.shape[:-1], y.shape[-1] * self.size), framework.dtype(y), framework.device(y)
            )
        wide = self._widened(y)
        ranks = self._collectives.all_gather(wide, self.handle)
        whole = framework.ops.concat([one[..., start:stop] for start, stop in spans for one in ranks], -1)
        return whole if wide is y else framework.copy(whole, dtype=framework.dtype(y))

    def _own(self, spans: list[tuple[int, int]], whole: Tensor) -> list[Tensor]:
        starts = [start * self.size + self.rank * (stop - start) for start, stop in spans]
        pieces = [whole[..., at : at + stop - start] for at, (start, stop) in zip(starts, spans, strict=True)]
        return [self._framework.ops.concat(pieces, -1)]

    def _widened(self, y: Tensor) -> Tensor:
        """Paddle's gloo sums float16 wrongly, and torch's rounds after every term."""
        framework = self._framework
        narrow = framework.dtype(y) != "float32" and framework.on_cpu(y)
        return framework.copy(y, dtype="float32") if narrow else y

    def _is_present(self) -> bool:
        return not self._lost and self._collectives.place(self.handle) == (self.rank, self.size)

    def _require(self, reason: str) -> None:
        if not self._is_present():
            hint = f"a pickle does not hold one, so set {self.kind}_group" if self._lost else "there is none"
            raise RuntimeError(
                f"{reason} needs a process group in which this is rank {self.rank} of {self.size}; {hint}"
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "handle": None, "_lost": self._lost or self.handle is not None}
