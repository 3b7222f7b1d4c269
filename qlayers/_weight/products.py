"""A product with a norm before it, or a gate or a residual after it: one kernel, or else composed."""

from abc import ABC, abstractmethod

from qlayers._engines.engine import Norm
from qlayers._framework.protocol import Framework, Tensor
from qlayers._ops.epilogues import add_residual, apply_gate, apply_norm
from shared_kernels.epilogue import Gate


class Products(ABC):
    """Of a weight, and of what stands for one in a graph."""

    _framework: Framework

    @property
    @abstractmethod
    def _is_invariant(self) -> bool: ...

    @abstractmethod
    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor: ...

    def _apply_gate(self, halves: Tensor, gate: Gate) -> Tensor:
        return apply_gate(self._framework, halves, gate, self._is_invariant)

    def _gated_linear(self, x: Tensor, bias: Tensor | None, gate: Gate) -> Tensor:
        return self._apply_gate(self._linear(x, bias), gate)

    def _normed_linear(self, x: Tensor, bias: Tensor | None, norm: Norm, gate: Gate | None) -> Tensor:
        if (y := self._fused_linear(x, bias, norm, gate, None)) is not None:
            return y
        if gate is not None and (y := self._fused_linear(x, bias, norm, None, None)) is not None:
            return self._apply_gate(y, gate)
        x = apply_norm(self._framework, x, norm)
        return self._linear(x, bias) if gate is None else self._gated_linear(x, bias, gate)

    def _residual_linear(self, x: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
        y = self._fused_linear(x, bias, None, None, residual)
        return add_residual(self._framework, self._linear(x, bias), residual) if y is None else y

    def _fused_linear(
        self, x: Tensor, bias: Tensor | None, norm: Norm | None, gate: Gate | None, residual: Tensor | None
    ) -> Tensor | None:
        """None unless one kernel does it all."""
        return None
