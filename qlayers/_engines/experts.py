"""A mapped product, in which each row is multiplied by its own expert: what every engine's has in common."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

from qlayers._framework.arrays import concat, workspace
from qlayers._framework.protocol import Framework, Tensor, check_shape, check_tensor
from shared_kernels.formats import WHOLE, Format, QuantTensors, spans_rows
from shared_kernels.mapping import ExpertLoad, Gate, Routing

if TYPE_CHECKING:
    from qlayers._engines.engine import Engine


class ExpertWeights(NamedTuple):
    """One expert of MoT, or with a leading axis on each tensor, all local experts of MoE."""

    engine: "Engine"
    resident: QuantTensors[Tensor]  # from `engine.resident`, or from `engine.stack`
    bias: Tensor | None = None  # [N] or [E, N], in the result's dtype
    input_scale: Tensor | None = None  # static, float32: [1], or [E]. One for all experts is faster.


class QuantizedRows(NamedTuple):
    """Activations as the plain tensors of a `[tokens, K]` matrix, and the dtype that results get."""

    format: Format
    tensors: QuantTensors[Tensor]
    dtype: str


class RowMap(NamedTuple):
    """Which expert has which slot. All tensors are dense int32, and the last four are those of `Tiles`."""

    ids: Tensor  # [slots]; -1 where no expert has the slot
    load: ExpertLoad
    slots: Tensor
    experts: Tensor
    capacity: int
    width: int


class ExpertRequest(NamedTuple):
    experts: tuple[ExpertWeights] | tuple[ExpertWeights, ExpertWeights]  # a stack, or two that lie apart
    dtype: str  # of y, and of x unless it comes quantized
    x_format: Format | None = None  # of x that comes quantized
    gate: Gate | None = None


class ExpertMatmul(ABC):
    """Serves one call. Products of equal `kind` can share a RowMap."""

    kind: Hashable = None

    def __init__(self, engine: "Engine", request: ExpertRequest) -> None:
        self._engine, self._request = engine, request
        first, *others = request.experts
        self.count = 2 if others else first.resident.codes.shape[0]
        self._leading = () if others else (self.count,)
        self._check()

        static = request.x_format is None and first.input_scale is not None
        self._scales_differ = static and (bool(others) or first.input_scale.shape[0] > 1)  # type: ignore[union-attr]
        self._x_format = format = request.x_format or engine.matrix.activations
        if format and self._scales_differ:
            self._x_format = (
                replace(format, outer_by_row=True)
                if format.outer_scale
                else replace(format, block=(1, WHOLE))
            )

    @abstractmethod
    def tile_width(self, load: ExpertLoad) -> int: ...

    @abstractmethod
    def __call__(
        self,
        x: Tensor | QuantizedRows,
        rows: RowMap,
        y: Tensor,
        fanout: int = 1,
        factors: Tensor | None = None,
    ) -> None:
        """`y[slot] = gate(factors[slot] * x[slot // fanout] @ W^T + bias)`, x being quantized as in `linear`.

        x is `[..., K]` and not empty. y and float32 `factors` are dense. The row of a slot that no
        expert has is left alone or cleared.
        """

    def _static_scale(self, rows: RowMap) -> Tensor | None:
        """One for each slot if `_scales_differ`."""
        experts = self._request.experts
        if not self._scales_differ:
            return experts[0].input_scale
        with workspace(self._engine.framework, rows.ids) as space:
            table = concat([space.array(expert.input_scale) for expert in experts], 0)
            return table.pick(space.array(rows.ids).at_least(0)).tensor

    def _check(self) -> None:
        framework, device, matrix = self._engine.framework, self._engine.device, self._engine.matrix
        if not (self.count and matrix.n and matrix.k):
            raise ValueError(f"experts must not be empty, got {self.count} of shape {[matrix.n, matrix.k]}")
        if matrix.gated != bool(self._request.gate) or (matrix.gated and matrix.n % 2):
            raise ValueError("w13 must be a gated matrix with an even number of rows, and no other may be")
        for _, _, bias, scale in self._request.experts:
            if bias is not None:
                check_tensor(framework, bias, "bias", [self._request.dtype], device)
                check_shape(bias, "bias", [*self._leading, matrix.n])
            if scale is not None:
                if not (matrix.activations and spans_rows(matrix.activations)):
                    raise ValueError("input_scale needs activations with a scale for the whole tensor")
                check_tensor(framework, scale, "input_scale", ["float32"], device)
                if list(scale.shape) != [1]:
                    check_shape(scale, "input_scale", self._leading or [1])


def dense(framework: Framework, tensor: Tensor, dtype: str | None = None) -> Tensor:
    """The tensor itself, unless it has gaps or another dtype."""
    if framework.ops.is_dense(tensor) and (dtype is None or framework.dtype(tensor) == dtype):
        return tensor
    with framework.ops.scope(tensor):
        return framework.ops.cast(tensor, dtype or framework.dtype(tensor))


class Dispatcher(Protocol):
    """Means what `Dispatch` does. Operands are checked already, and dense but for `logits` and `lists`."""

    def route(self, routing: Routing, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]: ...

    def group(self, ids: Tensor, expert_map: Tensor | None, load: ExpertLoad, width: int) -> RowMap: ...

    def assign(self, lists: tuple[Tensor, Tensor], y: Tensor, load: ExpertLoad, width: int) -> RowMap: ...

    def combine(self, y: Tensor, ids: Tensor, weights: Tensor | None, addend: Tensor | None) -> Tensor: ...
