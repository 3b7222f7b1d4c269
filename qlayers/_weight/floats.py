"""Weights that need no engine."""

from qlayers._engines.engine import Method, check_operands
from qlayers._engines.selection import INVARIANT_VARIABLE, UNQUANTIZED, wants_invariance
from qlayers._framework.protocol import (
    Tensor,
)
from qlayers._weight.spec import State
from qlayers._weight.weight import QuantizedWeight


class FloatWeight(QuantizedWeight[Tensor], _kind="floats"):
    """An unquantized linear layer's weight, which the framework's own matmul takes."""

    method = UNQUANTIZED

    def _hold(self, state: State) -> None:
        self._tensors = {name: self._framework.parameter(tensor) for name, tensor in state.items()}
        self._operands, self._must_be_invariant = list(self._tensors.values()), wants_invariance()

    def _read(self, expert: int = 0) -> dict[str, Tensor]:
        return {name: tensor.detach() for name, tensor in self._tensors.items()}

    def _overwrite(self, state: State, expert: int = 0) -> None:
        self._framework.assign(self._tensors["weight"], state["weight"])
        self._framework.mark_changed(self._tensors["weight"])

    def _dequantize(self, dtype: str, expert: int = 0) -> Tensor:
        return self._framework.copy(self._tensors["weight"], dtype=dtype)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        check_operands(self._framework, self._device, self.out_features, self.in_features, x, bias)
        return self._float_product(x, bias)

    def _float_product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._must_be_invariant:  # This waits for a call, since a checkpoint may yet bring a scheme.
            raise ValueError(
                f"an unquantized layer takes the framework's matmul, which is not batch-invariant, as "
                f"{INVARIANT_VARIABLE}=1 asks; give it a scheme"
            )
        return self._framework.float_linear(x, self._tensors["weight"], bias)


class MetaWeight(FloatWeight, _kind="meta"):
    """On the meta device, where tensors have names and shapes alone. Its layer replaces it to load."""

    method = Method("meta", "the method is chosen once the weight is on a real device")
