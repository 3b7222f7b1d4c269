"""The logic of the gated MLPs, which each framework mixes into its own module class."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, Unpack

from qlayers._config.config import ConfigLike
from qlayers._framework.protocol import Models, Module, Tensor, TensorT, check_shape, check_tensor
from qlayers._layers.foreign import float_matrix
from qlayers._layers.linear import Input, LinearMixin, check_float_linear
from qlayers._layers.options import MLPOptions, PlacementOptions
from qlayers._layers.siblings import is_bare
from qlayers._ops.epilogues import apply_gate
from shared_kernels.epilogue import Gate

_NAMES = "gate", "up", "down"


def _is_invariant(models: Models, layer: Module) -> bool:
    """It may be inside an adapter."""
    if isinstance(layer, LinearMixin):
        return layer._weight._is_invariant
    return any(_is_invariant(models, child) for _, child in models.children(layer))


class _MLP(Generic[TensorT]):
    """Its two layers are ordinary ones, so loaders, state dicts and checkpoints treat them as usual."""

    _first_type: ClassVar[type[Any]]
    _second_type: ClassVar[type[Any]]

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        quant_config: ConfigLike | None = None,
        *,
        activation: str = "silu",
        swiglu_limit: float | None = None,
        output_size: int | None = None,
        down_bias: bool | None = None,
        reduce_results: bool = True,
        **options: Unpack[PlacementOptions],
    ) -> None:
        if unknown := options.keys() - {*PlacementOptions.__annotations__, "act_order"}:
            raise TypeError(f"{type(self).__name__} takes no {min(unknown)}")
        super().__init__()
        self.activation, self.swiglu_limit = activation, swiglu_limit
        self._gate().check()
        # Ranks that each train a replica have a default group too, and must not be summed over.
        if all(options.get(name) is None for name in ("tp_group", "tp_rank", "tp_size")):
            options["disable_tp"] = True
        owner = options.pop("prefix", "") or type(self).__name__
        shared = {"quant_config": quant_config, "return_bias": False, **options}
        self.gate_up_proj: Any = self._first_type(
            hidden_size,
            [intermediate_size] * 2,
            prefix=f"{owner}.gate_up_proj",
            **self._first(bias),
            **shared,
        )
        self.down_proj: Any = self._second_type(
            intermediate_size,
            hidden_size if output_size is None else output_size,
            prefix=f"{owner}.down_proj",
            reduce_results=reduce_results,
            **self._second(bias if down_bias is None else down_bias),
            **shared,
        )

    def _first(self, bias: bool) -> dict[str, bool]:
        """The options of `gate_up_proj` that differ between the kinds of MLP."""
        return self._second(bias)

    def _second(self, bias: bool) -> dict[str, bool]:
        return {"bias": bias}

    def _gate(self) -> Gate:
        return Gate.of(self.activation, self.swiglu_limit)

    def _apply_gate(self, halves: Tensor) -> Tensor:
        kind = self._first_type
        return apply_gate(
            kind._framework, halves, self._gate(), _is_invariant(kind._models, self.gate_up_proj)
        )

    def process_weights_after_loading(self) -> None:
        """Makes all that was loaded into both layers take effect, or raises naming what has not come."""
        self.gate_up_proj.process_weights_after_loading()
        self.down_proj.process_weights_after_loading()

    @classmethod
    def _from_linears(cls, experts: Sequence[Sequence[Module]], config: Any, options: Any) -> Self:
        """Each expert is a gate, an up and a down."""
        kind = cls._first_type
        for linears in experts:
            if not isinstance(linears, Sequence) or len(linears) != len(_NAMES):
                raise TypeError(f"an expert must be three linears, {', '.join(_NAMES)}; got {linears!r}")
            for linear in linears:
                check_float_linear(kind, linear)
        framework, (gate, _, down) = kind._framework, experts[0]
        weight, order = float_matrix(kind._models, gate), -1 if framework.transposed else 1
        (inner, hidden), outputs = weight.shape[::order], float_matrix(kind._models, down).shape[::order][0]
        shapes = (inner, hidden), (inner, hidden), (outputs, inner)
        for linears in experts:
            for name, linear, shape, like in zip(_NAMES, linears, shapes, (gate, gate, down), strict=True):
                matrix, label = float_matrix(kind._models, linear), f"the weight of {name}"
                check_tensor(framework, matrix, label, [framework.dtype(weight)], framework.device(weight))
                check_shape(matrix, label, shape[::order])
                if (linear.bias is None) != (like.bias is None):
                    raise ValueError(
                        f"{name} differs from the linears that it is fused with in having a bias"
                    )

        known = {"params_dtype": weight.dtype, "device": framework.device(weight), "output_size": outputs}
        known["down_bias"] = down.bias is not None
        mlp: Any = cls(hidden, inner, gate.bias is not None, config, **known | options)
        for expert, linears in enumerate(experts):
            layers = [layer.gen_exp if expert else layer for layer in (mlp.gate_up_proj, mlp.down_proj)]
            for layer, shard_id, linear in zip((layers[0], *layers), (0, 1, None), linears, strict=True):
                layer._load("weight", float_matrix(kind._models, linear), shard_id)
                if linear.bias is not None:
                    layer._load("bias", linear.bias, shard_id)
        mlp.process_weights_after_loading()
        if not gate.training:
            mlp.eval()
        return mlp

    def _residual_option(self, x: Input[Tensor], residual: Tensor | None) -> dict[str, Tensor]:
        """It is checked before the first launch. A wrapper of `down_proj` need not know the keyword."""
        if residual is not None and isinstance(self.down_proj, LinearMixin):
            residual = self.down_proj._checked_residual(x, residual, None)
        return {} if residual is None else {"residual": residual}


class GatedMLPMixin(_MLP[TensorT]):
    """A transformer's gated feed-forward block: `y = down(act(gate(x)) * up(x)) + residual`.

    `gate_up_proj` is a `MergedColumnParallelLinear` and `down_proj` a `RowParallelLinear`, each with its
    loaders. Gate and up take one launch, and on Hopper and the CPU the activation is its epilogue.
    `from_float` makes one from three float layers. It is split over ranks only if it is given a `tp_group`,
    or a `tp_rank` and a `tp_size`.

    Args:
        hidden_size: The inputs of gate and up.
        intermediate_size: The outputs of each, on all ranks together.
        bias: Whether the three have biases. Default: False.
        quant_config: A scheme's name, a dict or a `QuantConfig`. Default: None, which keeps floats.
        activation: "silu", "gelu", "gelu_tanh" or "swigluoai". Default: "silu".
        swiglu_limit: Caps the gate, and clamps up on both sides. Default: 7 for "swigluoai", or none.
        output_size: The outputs of down. Default: `hidden_size`.
        down_bias: Whether down has a bias. Default: as `bias` says.
        reduce_results: Whether the ranks' results are summed. Default: True.
        **options: `params_dtype`, `scale_dtype`, `device`, `method`, `prefix` and the `tp_` keywords,
            as in `ColumnParallelLinear`.

    Example:
        >>> linears = nn.Linear(128, 256), nn.Linear(128, 256), nn.Linear(256, 128)
        >>> mlp, x = ql.GatedMLP.from_float(*linears, "wint4"), randn(3, 128)
        >>> list(mlp(x, residual=x).shape)
        [3, 128]
    """

    def _first(self, bias: bool) -> dict[str, bool]:
        return {"bias": bias, "_gated": True}

    @classmethod
    def from_float(
        cls, gate: Module, up: Module, down: Module, config: ConfigLike | None, **options: Unpack[MLPOptions]
    ) -> Self:
        """A quantized copy of three of the framework's linear layers, on the same device.

        Args:
            gate: The `nn.Linear` whose output goes through the activation.
            up: The one that it is multiplied by, of the same shape.
            down: The one that follows.
            config: A scheme's name, a dict or a `QuantConfig`. None keeps the weights in floats.
            **options: The constructor's keywords, such as `activation`.
        """
        return cls._from_linears([(gate, up, down)], config, options)

    def forward(self, x: Input[TensorT], residual: TensorT | None = None) -> TensorT:
        """Computes the block, of shape `[..., output_size]`.

        Args:
            x: `[..., hidden_size]` in the layer's dtype, or `(codes, scales)` from a quantizer.
            residual: Added to the result, whose shape and dtype it has. Default: None.
        """
        first, added = self.gate_up_proj, self._residual_option(x, residual)
        if type(first) is self._first_type and is_bare(first._models, first):
            hidden = first._gated_forward(x, self._gate())
        else:  # An adapter or a hook must see both halves.
            hidden = self._apply_gate(first(x))
        return self.down_proj(hidden, **added)

    if TYPE_CHECKING:
        __call__ = forward

    def _qlayers_gates(self) -> dict[Module, Gate]:
        """For `warmup`."""
        return {self.gate_up_proj: self._gate()}


class MoTGatedMLPMixin(_MLP[TensorT]):
    """`GatedMLP` with one set of weights for text tokens and another for an image's.

    Its layers are a `MoTMergedColumnParallelLinear` and a `MoTRowParallelLinear`, whose `gen_exp` hold
    the image's weights. Each product is one launch for both experts.

    Args:
        hidden_size: The inputs of gate and up.
        intermediate_size: The outputs of each, on all ranks together.
        bias: Whether both experts have biases. Default: False.
        quant_config: A scheme's name, a dict or a `QuantConfig`. Default: None, which keeps floats.
        activation: "silu", "gelu", "gelu_tanh" or "swigluoai". Default: "silu".
        swiglu_limit: Caps the gate, and clamps up on both sides. Default: 7 for "swigluoai", or none.
        output_size: The outputs of down. Default: `hidden_size`.
        down_bias: Whether down has a bias. Default: as `bias` says.
        reduce_results: Whether the ranks' results are summed. Default: True.
        **options: The keywords of `GatedMLP`.

    Example:
        >>> text, image = ([nn.Linear(128, 128) for _ in range(3)] for _ in range(2))
        >>> mlp, order = ql.MoTGatedMLP.from_float(text, image, "wint8"), randn(5).argsort()
        >>> list(mlp(randn(5, 128), order[:2], order[2:]).shape)
        [5, 128]
    """

    def _second(self, bias: bool) -> dict[str, bool]:
        return {"bias": bias, "vae_bias": bias}

    @classmethod
    def from_float(
        cls,
        text_linears: Sequence[Module],
        gen_linears: Sequence[Module],
        config: ConfigLike | None,
        **options: Unpack[MLPOptions],
    ) -> Self:
        """A quantized copy of six of the framework's linear layers, on the same device.

        Args:
            text_linears: The gate, up and down for text tokens.
            gen_linears: Those for an image's, of the same shapes.
            config: A scheme's name, a dict or a `QuantConfig`. None keeps the weights in floats.
            **options: The constructor's keywords, such as `activation`.
        """
        return cls._from_linears([text_linears, gen_linears], config, options)

    def forward(
        self,
        x: Input[TensorT],
        text_indices: TensorT | None = None,
        vae_indices: TensorT | None = None,
        residual: TensorT | None = None,
    ) -> TensorT:
        """Sends each token through its own expert, as `MoTLinear` does.

        Args:
            x: `[..., hidden_size]` in the layer's dtype, or `(codes, scales)` from a quantizer.
            text_indices: An int32 or int64 vector of x's rows. With neither list, every token is text.
            vae_indices: The same for the image's tokens. Default: None.
            residual: Added to the result, whose shape and dtype it has. Default: None.
        """
        added = self._residual_option(x, residual)
        halves = self.gate_up_proj(x, text_indices, vae_indices)
        hidden = self._apply_gate(halves)
        return self.down_proj(hidden, text_indices, vae_indices, **added)

    if TYPE_CHECKING:
        __call__ = forward
