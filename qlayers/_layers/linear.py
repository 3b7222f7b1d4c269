"""The logic of `Linear`, which each framework mixes into its own module class."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeAlias

from qlayers._config.config import ConfigLike, QuantConfig
from qlayers._engines.engine import Method
from qlayers._framework.modes import follow_autocast
from qlayers._framework.protocol import (
    Device,
    Framework,
    Module,
    Tensor,
    TensorT,
    check_shape,
    check_tensor,
)
from qlayers._layers.deferred import Deferred, PendingProduct, Scope, computed
from qlayers._layers.foreign import (
    float_matrix,
    has_own_forward,
    is_float_linear,
    is_split,
    qualified_name,
    replacement_obstacle,
)
from qlayers._layers.siblings import Siblings
from qlayers._ops.epilogues import add_residual
from qlayers._weight.holder import WeightHolder
from qlayers._weight.quantize import quantize
from qlayers._weight.weight import QuantizedWeight, bias_in, blank_weight, check_weight
from shared_kernels.epilogue import Gate, GateFunction
from shared_kernels.formats import FLOAT_DTYPES

Input: TypeAlias = TensorT | tuple[TensorT, ...]  # floats, or `(codes, scales)`


class LinearMixin(WeightHolder, Generic[TensorT]):
    """A frozen linear layer over a quantized weight W of N outputs by K inputs: `y = x @ W^T + bias`.

    It stands in for the framework's own linear layer. `from_float` makes one from such a layer.

    Args:
        weight: What `quantize` or `import_weight` returned. The layer shares it.
        bias: `[N]`, on the weight's device, in the dtype of the floats that were quantized.
            It is copied. Default: None.

    Example:
        >>> layer = ql.Linear.from_float(nn.Linear(256, 64), "wint4")
        >>> list(layer(randn(2, 5, 256)).shape)
        [2, 5, 64]
    """

    _siblings: Siblings | None = None  # the layers that `fuse` has joined it with
    _scope: Scope | None = None  # in which `fuse` lets its product wait for a residual
    _deferred_type: ClassVar[type[Deferred]] = Deferred

    def __init__(self, weight: QuantizedWeight[TensorT], bias: TensorT | None = None) -> None:
        check_weight(self._framework, weight)
        if bias is not None:
            check_bias(self._framework, bias, "bias", weight._spec.dtype, weight._device, weight.out_features)
        super().__init__()
        self._weight, self._input_dtype, self._registered = weight, weight._spec.dtype, {}
        self._register_weight()
        frozen = None if bias is None else self._framework.parameter(self._framework.copy(bias))
        self._parameters["bias"] = frozen

    @classmethod
    def from_float(cls, linear: Module, config: ConfigLike | None, *, method: str | None = None) -> Self:
        """A quantized copy of one of the framework's linear layers, on the same device.

        Args:
            linear: An `nn.Linear`, which is left as it is.
            config: A scheme's name, a dict or a `QuantConfig`. None keeps the weight in floats.
            method: Forces a method, such as "triton". Default: the best one for the device.
        """
        check_float_linear(cls, linear)
        weight = quantize(
            cls._framework, float_matrix(cls._models, linear), config, f"the weight of {linear}", method
        )
        layer = cls(weight, linear.bias)
        layer.training = linear.training
        return layer

    @property
    def in_features(self) -> int:
        """K, the inputs that this rank holds."""
        return self._weight.in_features

    @property
    def out_features(self) -> int:
        """N, the outputs that this rank holds."""
        return self._weight.out_features

    @property
    def quant_config(self) -> QuantConfig | None:
        """How the weight is quantized, or None if it is not."""
        return self._weight.config

    @property
    def method(self) -> Method:
        """How the layer is computed on its device, and why."""
        return self._weight.method

    def dequantized_weight(self) -> TensorT:
        """The values that the layer multiplies by, in float32: `[N, K]` in torch and `[K, N]` in Paddle."""
        return self._weight.dequantize()

    def forward(
        self, x: Input[TensorT], out_dtype: Any = None, *, residual: TensorT | None = None
    ) -> TensorT:
        """Computes `x @ W^T + bias + residual`, of shape `[..., N]`.

        Args:
            x: `[..., K]` in the layer's dtype, or `(codes, scales)` from one of `functional`'s quantizers.
            out_dtype: The result's dtype for `(codes, scales)`. Default: the layer's.
            residual: Of the result's shape and dtype. Default: None.
        """
        if residual is not None:
            residual = self._checked_residual(x, residual, out_dtype)
        y = self._siblings.product(self, x) if self._siblings is not None and out_dtype is None else None
        if y is None:
            return self._product(x, self._parameters["bias"], out_dtype, residual=residual)
        return y if residual is None else add_residual(self._framework, y, residual)

    if TYPE_CHECKING:
        __call__ = forward

    def _product(
        self,
        x: Input[Tensor],
        bias: Tensor | None,
        out_dtype: Any,
        whole: bool = False,
        gate: Gate | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Every layer's product with its weight goes through here. The `whole` has its siblings' rows too.

        There is a gate or a residual, and never both.
        """
        framework, weight, own = self._framework, self._current_weight(), self._input_dtype
        norm = None
        if type(x) is self._deferred_type:
            x, norm = x._for_product(self, residual is None)
        if whole:
            weight = weight._whole
        if self._modes.any():
            own, (x, bias) = follow_autocast(framework, self._modes, own, x, bias)
            weight = self._modes.traceable(weight)
        if isinstance(x, tuple):
            dtype = own if out_dtype is None else framework.dtype_name(out_dtype)
            y = weight._quantized_linear(x, bias if dtype == own else bias_in(framework, bias, dtype), dtype)
            y = y if gate is None else weight._apply_gate(y, gate)
            return y if residual is None else add_residual(framework, y, residual)
        if out_dtype is not None or not isinstance(x, framework.tensor_type) or framework.dtype(x) != own:
            check_tensor(framework, x, "x", [own])
            check_out_dtype(framework, x, out_dtype)
        if norm is not None:
            product = partial(weight._normed_linear, x, bias, norm, gate)
            return product() if gate is None else self._modes.versioned(product)  # for down to wait on
        if gate is not None:
            return weight._gated_linear(x, bias, gate)
        if residual is not None:
            return weight._residual_linear(x, bias, residual)
        if self._scope is not None and self._scope.takes(x, bias, self._weight._residual_tokens):
            x, bias = self._scope.held(x), None if bias is None else self._scope.held(bias)
            return self._deferred_type(self._scope, PendingProduct(x, bias, self, self._weight._revision))
        return weight._linear(x, bias)

    def _joined_product(
        self, x: Input[Tensor], layers: Sequence[Module], gate: GateFunction | None
    ) -> Tensor:
        """The products of all its siblings, side by side or through a gate. Biases may change at any time."""
        biases, bias, ops = [layer._parameters["bias"] for layer in layers], None, self._framework.ops
        if some := [own for own in biases if own is not None]:
            for index, layer in enumerate(layers):
                if biases[index] is None:
                    biases[index] = ops.full([layer.out_features], 0, self._framework.dtype(some[0]), some[0])
            bias = ops.concat(biases, 0)
        return self._product(x, bias, None, True, None if gate is None else Gate(gate))

    @property
    def _output_width(self) -> int:
        return self.out_features

    def _checked_residual(self, x: Input[Tensor], residual: Tensor, out_dtype: Any) -> Tensor:
        residual = computed(residual)
        framework, rows = self._framework, x[0] if isinstance(x, tuple) and x else x
        if self._modes.any():
            check_tensor(framework, residual, "residual", FLOAT_DTYPES)
        else:
            dtype = self._input_dtype if out_dtype is None else framework.dtype_name(out_dtype)
            check_tensor(framework, residual, "residual", [dtype], self._device)
        if isinstance(rows, (framework.tensor_type, Deferred)):  # The product refuses any other x.
            check_shape(residual, "residual", [*rows.shape[:-1], self._output_width])  # type: ignore[attr-defined]
        return residual

    def extra_repr(self) -> str:
        return f"{self._weight._summary()}, bias={self._parameters['bias'] is not None}"

    def _weights(self) -> dict[str, QuantizedWeight[Tensor]]:
        return {"": self._weight}

    def _current_weight(self) -> QuantizedWeight[Tensor]:
        """The weight, once it is sure that the parameters are its tensors."""
        weight, parameters = self._weight, self._parameters
        for name, tensor in weight._tensors.items():
            if parameters.get(name) is not tensor:
                self._check_parameters()
                self._register_weight()  # Another layer that shares the weight has moved it.
        return weight

    def _convert_weights(self, device: Device, dtype: str) -> None:
        """A cast changes the dtype of inputs and outputs: codes and scales keep theirs."""
        weight = self._weight
        if "meta" in (device.platform, weight._device.platform):  # No values come along.
            self._weight = blank_weight(weight._spec, device, weight._scale_dtype, weight._act_order)
        else:
            weight._move(device)


def check_float_linear(layer_type: type[LinearMixin], linear: Module) -> None:
    models, kind = layer_type._models, type(linear)
    if not is_float_linear(models, linear):
        raise TypeError(f"expected a {layer_type._framework.name}.nn.Linear, got {qualified_name(kind)}")
    if has_own_forward(models, linear):
        raise TypeError(f"{kind.__name__} has a forward of its own, which a quantized layer would drop")
    if obstacle := replacement_obstacle(models, linear):
        raise TypeError(f"this {kind.__name__} cannot be quantized: {obstacle}")
    if is_split(models, linear):
        raise TypeError(f"this {kind.__name__} is split over several ranks; convert it with quantize_model")
    if obstacle := models.obstacle(linear):
        warnings.warn(
            f"a quantized copy of this {kind.__name__} takes its weight as it now is, and may compute "
            f"something else: {obstacle}, which are not copied",
            stacklevel=3,
        )


def check_bias(framework: Framework, bias: Tensor, name: str, dtype: str, device: Device, n: int) -> None:
    check_tensor(framework, bias, name, [dtype], device)
    check_shape(bias, name, [n])


def check_out_dtype(framework: Framework, x: Tensor, out_dtype: Any) -> None:
    if out_dtype is not None:
        name = "a float x, whose dtype the result has,"
        check_tensor(framework, x, name, [framework.dtype_name(out_dtype)])
