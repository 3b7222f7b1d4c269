"""What a method does for a quantized matrix, alone or as one of several experts, on a framework's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from qlayers._framework.arrays import concat, workspace
from qlayers._framework.protocol import Device, Framework, Tensor, check_shape, check_tensor, item
from shared_kernels.backend import FusedTokens, Matrix
from shared_kernels.epilogue import Gate
from shared_kernels.formats import (
    FLOAT_DTYPES,
    WHOLE,
    WIDE_ELEMENTS,
    Format,
    QuantTensors,
    TensorSpec,
    spans_rows,
)
from shared_kernels.mapping import ExpertLoad, Quantizing, Routing


@dataclass(frozen=True)
class Method:
    """Which code computes a layer, and why: what `layer.method` and `select_method` give.

    Args:
        name: Such as "cpu", "cuda", "triton", "native" or "framework".
        reason: Why it was chosen, with whatever kept a faster one from serving.

    Example:
        >>> ql.Linear.from_float(nn.Linear(256, 64), "wint4", method="framework").method.name
        'framework'
    """

    name: str
    reason: str


class Norm(NamedTuple):
    """Llama's RMS norm: `x / sqrt(mean(x^2) + eps)` in float32, rounded to x's dtype, times the gain."""

    gain: Tensor
    eps: float


class Engine(ABC):
    """Serves one `[n, k]` matrix on one device. It holds no tensor, and is cheap to make.

    "Plain" tensors are as `Format.tensor_specs` says; scales may have any strides. "Resident" ones are
    what a layer keeps: the plain ones, or a prepack alone as `codes`. Callers check their operands,
    except those of `linear`. No method changes its inputs or waits for the device.

    A matrix of an `unquantized_format` is served like any other: quantizing it is a cast.
    """

    def __init__(self, framework: Framework, device: Device, matrix: Matrix, method: Method) -> None:
        self.framework, self.device, self.matrix, self.method = framework, device, matrix, method

    def quantize(
        self,
        source: Tensor,
        *,
        transposed: bool = False,
        scales: Tensor | None = None,
        outer: Tensor | None = None,
        eps: float = 0.0,
        into: Tensor | None = None,
    ) -> QuantTensors[Tensor]:
        """Plain tensors of `source`: `[..., k]` with n rows in all, or `[k, n]` if `transposed`.

        It may be empty and have any strides. `scales` and `outer` are used if given, else found.
        Scales that are found go `into` that tensor, if there is one.
        """
        format, n, k = self.matrix[:3]
        if format.element.name not in WIDE_ELEMENTS:
            return self._quantize(source, transposed, scales, outer, eps, into)
        framework, ops = self.framework, self.framework.ops
        with ops.scope(source):
            values = framework.reshape(
                ops.cast(source.T if transposed else source, format.element.name), (n, k)
            )
            return QuantTensors(
                framework.reinterpret(values, "uint8"), ops.full((1, 1), 1, "float32", source)
            )

    def dequantize(self, plain: QuantTensors[Tensor], dtype: str, *, transposed: bool = False) -> Tensor:
        """A dense `[n, k]` tensor, or `[k, n]`. The tensors may be empty and have any strides."""
        element = self.matrix.format.element
        if element.name not in WIDE_ELEMENTS:
            return self._dequantize(plain, dtype, transposed)
        ops = self.framework.ops
        with ops.scope(plain.codes):
            values = self.framework.reinterpret(ops.cast(plain.codes, "uint8"), element.name)
            return ops.cast(values.T if transposed else values, dtype)

    @abstractmethod
    def resident(self, plain: QuantTensors[Tensor]) -> QuantTensors[Tensor]:
        """It may share memory with `plain`, which may have any strides."""

    @abstractmethod
    def overwrite(self, resident: QuantTensors[Tensor], plain: QuantTensors[Tensor]) -> None:
        """In place, so that captured graphs see the new weights."""

    @abstractmethod
    def plain(self, resident: QuantTensors[Tensor]) -> QuantTensors[Tensor]:
        """It may be `resident` itself."""

    @abstractmethod
    def linear(
        self,
        resident: QuantTensors[Tensor],
        x: Tensor,
        bias: Tensor | None,
        input_scale: Tensor | None = None,
    ) -> Tensor:
        """x @ W^T + bias in x's dtype, x being quantized first if the matrix has `activations`.

        `input_scale` is a static float32 scale of shape [1] for that: the outer one, if there is one.
        """

    @abstractmethod
    def quantized_linear(
        self,
        resident: QuantTensors[Tensor],
        x_format: Format,
        x: QuantTensors[Tensor],
        bias: Tensor | None,
        dtype: str,
    ) -> Tensor:
        """The same in `dtype`, for the plain tensors of a `[tokens, k]` matrix."""

    def fp8_linear(
        self, plain: QuantTensors[Tensor], x: QuantTensors[Tensor], bias: Tensor | None, dtype: str
    ) -> Tensor:
        """The same for one use of plain FP8 weights, with the matrix's own FP8 activations."""
        assert self.matrix.activations
        return self.quantized_linear(self.resident(plain), self.matrix.activations, x, bias, dtype)

    def gating(self, gate: Gate) -> "Engine | None":
        """One whose `linear` takes the same resident tensors and applies the gate, if a kernel can."""
        return None

    def fused(
        self, resident: QuantTensors[Tensor], x: Tensor, norm: Norm | None, residual: Tensor | None
    ) -> Callable[[Tensor, Tensor | None, Tensor | None], Tensor] | None:
        """`linear` of x, a bias and an input scale, with the norm before it and the residual added.

        None unless one kernel takes them as they lie. Only x's leading axes and dtype matter here.
        """
        return None

    def fused_tokens(self, dtype: str) -> FusedTokens:
        return FusedTokens()

    def stack(self, count: int) -> QuantTensors[Tensor]:
        """Unwritten resident tensors of `count` such matrices, on a leading axis. See `expert`."""
        return self._allocate(self._stacked_specs((count,)))

    def expert(self, stack: QuantTensors[Tensor], index: int) -> QuantTensors[Tensor]:
        """One matrix of a stack as resident tensors that share its memory, to `overwrite` or read back."""
        if not 0 <= index < stack.codes.shape[0]:
            raise IndexError(f"expert must be from 0 to {stack.codes.shape[0] - 1}, got {index}")
        return stack.map(lambda tensor: item(self.framework, tensor, index))

    @abstractmethod
    def product(self, request: "ExpertRequest") -> "ExpertMatmul":
        """Checks and binds a mapped product for one call, and launches nothing."""

    @property
    @abstractmethod
    def dispatcher(self) -> "Dispatcher":
        """Routes tokens, sorts them by expert and combines the experts' results."""

    def variants(self, most_tokens: int) -> list[Callable[[], object]]:
        """Each compiles a kernel that calls like those so far could take, with other numbers of tokens."""
        return []

    def resident_specs(self) -> QuantTensors[TensorSpec]:
        return self.matrix.format.tensor_specs(self.matrix.n, self.matrix.k)

    def check_resident(self, resident: QuantTensors[Tensor], leading: tuple[int, ...] = ()) -> None:
        for tensor, spec in zip(resident.present(), self._stacked_specs(leading).present(), strict=True):
            name = "a quantized tensor that was changed from outside its layer"
            check_tensor(self.framework, tensor, name, [spec.dtype], self.device)
            check_shape(tensor, name, spec.shape)

    @abstractmethod
    def _quantize(
        self,
        source: Tensor,
        transposed: bool,
        scales: Tensor | None,
        outer: Tensor | None,
        eps: float,
        into: Tensor | None,
    ) -> QuantTensors[Tensor]: ...

    @abstractmethod
    def _dequantize(self, plain: QuantTensors[Tensor], dtype: str, transposed: bool) -> Tensor: ...

    def _stacked_specs(self, leading: tuple[int, ...]) -> QuantTensors[TensorSpec]:
        return self.resident_specs().map(lambda spec: spec._replace(shape=leading + spec.shape))

    def _allocate(self, specs: QuantTensors[TensorSpec]) -> QuantTensors[Tensor]:
        return specs.map(lambda spec: self.framework.empty(spec.shape, spec.dtype, self.device))

    def _check_operands(self, x: Tensor, bias: Tensor | None) -> None:
        check_operands(self.framework, self.device, self.matrix.n, self.matrix.k, x, bias)


def check_operands(
    framework: Framework, device: Device, n: int, k: int, x: Tensor, bias: Tensor | None
) -> None:
    check_tensor(framework, x, "x", FLOAT_DTYPES, device)
    if list(x.shape[-1:]) != [k]:
        raise ValueError(f"x must have shape [..., {k}], got {list(x.shape)}")
    if bias is not None:
        check_tensor(framework, bias, "bias", [framework.dtype(x)], device)
        check_shape(bias, "bias", [n])


def check_alike(first: Engine, second: Engine, names: str) -> None:
    if first.device != second.device or first.method.name != second.method.name:
        where = " and ".join(f"{engine.method.name} on {engine.device}" for engine in (first, second))
        raise ValueError(f"{names} must have one method and device, got {where}")


class ExpertWeights(NamedTuple):
    """One expert of MoT, or with a leading axis on each tensor, all local experts of MoE."""

    engine: Engine
    resident: QuantTensors[Tensor]  # from `engine.resident`, or from `engine.stack`
    bias: Tensor | None = None  # [N] or [E, N], in the result's dtype
    input_scale: Tensor | None = None  # static, float32: [1], or [E]. One for all experts is faster.


class QuantizedRows(NamedTuple):
    """Activations as the plain tensors of a `[tokens, K]` matrix, and the dtype that results get."""

    format: Format
    tensors: QuantTensors[Tensor]
    dtype: str


class Logits(NamedTuple):
    """`Dispatcher.route`'s arguments, which stand for its ids and weights until those are needed."""

    routing: Routing
    values: Tensor  # [tokens, experts]
    bias: Tensor | None


class RowMap(NamedTuple):
    """Which expert has which slot. `ids`, and the four fields of `Tiles`, are dense int32."""

    ids: Tensor  # [slots]; -1 where no expert has the slot
    load: ExpertLoad
    slots: Tensor
    experts: Tensor
    capacity: int
    width: int
    weights: Tensor | None = None  # dense float32 [tokens, top_k], if the map was made from `Logits`
    # If there is one, no tensor is written until the first product calls it. See `Dispatch.group`.
    fill: Callable[[Quantizing | None], bool] | None = None
    reused: bool = False  # whether a product has been launched on it


class ExpertRequest(NamedTuple):
    experts: tuple[ExpertWeights] | tuple[ExpertWeights, ExpertWeights]  # a stack, or two that lie apart
    dtype: str  # of y, and of x unless it comes quantized
    x_format: Format | None = None  # of x that comes quantized
    gate: Gate | None = None


class ExpertMatmul(ABC):
    """One call's product of each row with its own expert. Those of equal `kind` can share a RowMap."""

    kind: Hashable = None

    def __init__(self, engine: Engine, request: ExpertRequest) -> None:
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

    def group(
        self, ids: Tensor | Logits, expert_map: Tensor | None, load: ExpertLoad, width: int
    ) -> RowMap: ...

    def assign(self, lists: tuple[Tensor, Tensor], y: Tensor, load: ExpertLoad, width: int) -> RowMap: ...

    def combine(self, y: Tensor, ids: Tensor, weights: Tensor | None, addend: Tensor | None) -> Tensor: ...
