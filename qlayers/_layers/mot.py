"""The logic of the MoT layers, which each framework mixes into its own tensor-parallel ones."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, Unpack

from qlayers._config.config import ConfigLike
from qlayers._framework.modes import follow_autocast
from qlayers._framework.protocol import Module, Tensor, TensorT, check_shape, check_tensor
from qlayers._layers.deferred import computed
from qlayers._layers.linear import Input, check_float_linear, check_out_dtype
from qlayers._layers.mot_matmul import Expert, by_expert, routed_linear
from qlayers._layers.options import ColumnOptions, LinearOptions, ParallelOptions, RowOptions
from qlayers._layers.parallel import ParallelMixin
from qlayers._weight.weight import bias_in

OutputT = TypeVar("OutputT")  # what a call returns, unless `return_bias` says otherwise


class MoTMixin(ParallelMixin[TensorT], Generic[TensorT, OutputT]):
    """The layer is the text expert, and `gen_exp`, a plain layer of the same shard, is the image's."""

    _plain_type: ClassVar[type[Any]]
    _returns_bias: ClassVar[bool] = True  # by default
    _routed_linear: Any = staticmethod(routed_linear)  # A framework may put it in a graph.

    def __init__(
        self, sizes: tuple[Any, ...], bias: bool, vae_bias: bool, config: Any, **options: Any
    ) -> None:
        if not isinstance(vae_bias, bool):  # The plain layers take their config in this place.
            raise TypeError(f"vae_bias must be True or False, got {vae_bias!r}; pass quant_config by name")
        options = {"return_bias": self._returns_bias, "quant_config": config, **options, "_layer": "mot"}
        super().__init__(*sizes, bias=bias, **options)  # type: ignore[misc]
        options["prefix"] = f"{self._owner}.gen_exp"
        self.gen_exp: ParallelMixin[TensorT] = self._plain_type(*sizes, bias=vae_bias, **options)

    @classmethod
    def from_float(  # type: ignore[override]
        cls,
        text_linear: Module,
        gen_linear: Module,
        config: ConfigLike | None,
        **options: Unpack[LinearOptions],
    ) -> Self:
        """This rank's share of two of the framework's whole linear layers, on the same device.

        Args:
            text_linear: The `nn.Linear` for text tokens.
            gen_linear: The one for an image's, of the same shape and dtype.
            config: A scheme's name, a dict or a `QuantConfig`. None keeps the weights in floats.
            **options: The constructor's keywords.
        """
        for linear in text_linear, gen_linear:
            check_float_linear(cls, linear)
        framework, weight, name = cls._framework, text_linear.weight, "the weight of gen_linear"
        check_tensor(framework, gen_linear.weight, name, [framework.dtype(weight)], framework.device(weight))
        check_shape(gen_linear.weight, name, weight.shape)
        layer = cls._shaped_like(text_linear, config, vae_bias=gen_linear.bias is not None, **options)
        layer._load_linear(text_linear)
        layer.gen_exp._load_linear(gen_linear)
        return layer

    def process_weights_after_loading(self) -> None:
        """Makes all that was loaded into both experts take effect, or raises naming what has not come."""
        self._finish_loading()
        self.gen_exp._finish_loading()

    def restore_weights_for_rl_loading(self) -> None:
        """Begins a reload of both experts, in place."""
        super().restore_weights_for_rl_loading()
        self.gen_exp.restore_weights_for_rl_loading()

    def forward(  # type: ignore[override]
        self,
        x: Input[TensorT],
        text_indices: TensorT | None = None,
        vae_indices: TensorT | None = None,
        *,
        out_dtype: Any = None,
        residual: TensorT | None = None,
    ) -> OutputT | Any:
        """Multiplies each token by its own expert's weight. With neither list, every token is text.

        A token in neither list gives zeros, and one in both is the image's. An index that is out of
        range is passed over.

        Args:
            x: `[..., K]` in the layer's dtype, or `(codes, scales)` from one of `functional`'s quantizers.
            text_indices: An int32 or int64 vector of x's rows, counted as if x were flattened. Default: None.
            vae_indices: The same for the image's tokens. Default: None.
            out_dtype: The result's dtype for `(codes, scales)`. Default: the layer's.
            residual: Added to y, whose shape and dtype it has. Default: None.

        Returns:
            y, of shape `[..., N]`. With `return_bias` it is `(y, bias)`. That bias is None unless
            `skip_bias_add` is set, and then has each token's own, as `[..., N]`.
        """
        if text_indices is None and vae_indices is None:
            return super().forward(x, out_dtype, residual=residual)
        if text_indices is None or vae_indices is None:
            raise ValueError("give both text_indices and vae_indices, or neither; one may be an empty tensor")
        x = computed(x)
        if residual is not None:
            residual = self._checked_residual(x, residual, out_dtype)
        if self.tp_size == 1:
            y, ids = self._routed_product(x, text_indices, vae_indices, out_dtype)
        else:
            y, ids = self._routed_product(self._before(x), text_indices, vae_indices, out_dtype)
            y = self._after(y)
        if residual is not None:
            y = self._with_residual(y, residual)
        return (y, self._token_bias(ids) if self.skip_bias_add else None) if self.return_bias else y

    if TYPE_CHECKING:
        __call__ = forward  # type: ignore[assignment]

    def _routed_product(
        self, x: Input[Tensor], text_indices: Tensor, vae_indices: Tensor, out_dtype: Any
    ) -> tuple[Tensor, Tensor]:
        """This rank's y, and each token's expert. Every routed call goes through here."""
        framework, gen_exp, dtype = self._framework, self.gen_exp, self._input_dtype
        if gen_exp._input_dtype != dtype:
            raise TypeError(f"gen_exp must have its layer's dtype {dtype}, got {gen_exp._input_dtype}")
        adds_bias = self._adds_bias and not self.skip_bias_add
        text, vae = _expert(self, adds_bias), _expert(gen_exp, adds_bias)
        if self._modes.any():
            dtype, (x, *biases) = follow_autocast(framework, self._modes, dtype, x, text.bias, vae.bias)
            text, vae = Expert(text.weight, biases[0]), Expert(vae.weight, biases[1])
        if isinstance(x, tuple):
            dtype = dtype if out_dtype is None else framework.dtype_name(out_dtype)
            text, vae = (Expert(weight, bias_in(framework, bias, dtype)) for weight, bias in (text, vae))
        else:
            check_tensor(framework, x, "x", (dtype,))
            check_out_dtype(framework, x, out_dtype)
        return self._routed_linear(x, (text_indices, vae_indices), text, vae, dtype)

    def _token_bias(self, ids: Tensor) -> Tensor | None:
        text, vae = self._parameters["bias"], self.gen_exp._parameters["bias"]
        return None if text is None and vae is None else by_expert(self._framework, ids, text, vae)

    def _join(self, handle: Any) -> None:
        super()._join(handle)
        self.gen_exp._join(handle)


class ReplicatedMixin(MoTMixin[TensorT, TensorT]):
    """A Mixture-of-Transformers projection, with one weight for text tokens and another for an image's.

    `y[t] = x[t] @ W_e^T + bias_e`, where e is the expert whose list names token t. One launch serves both.
    The layer itself is the text expert, and `gen_exp`, with its own parameters and loaders, is the image's.

    Args:
        input_size: K.
        output_size: N.
        bias: Whether the text expert has a bias. Default: False.
        vae_bias: Whether the image expert has one. Default: False.
        quant_config: A scheme's name, a dict or a `QuantConfig`. Default: None, which keeps floats.
        **options: The keywords of `ReplicatedLinear`.

    Example:
        >>> layer = ql.MoTLinear.from_float(nn.Linear(128, 64), nn.Linear(128, 64), "wint4")
        >>> order = randn(5).argsort()
        >>> list(layer(randn(5, 128), text_indices=order[:2], vae_indices=order[2:]).shape)
        [5, 64]
    """

    _returns_bias = False

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = False,
        vae_bias: bool = False,
        *,
        quant_config: ConfigLike | None = None,
        **options: Unpack[ParallelOptions],
    ) -> None:
        super().__init__((input_size, output_size), bias, vae_bias, quant_config, **options)


class MergedColumnMixin(MoTMixin[TensorT, tuple[TensorT, TensorT | None]]):
    """`MergedColumnParallelLinear` for text tokens, with a second one, `gen_exp`, for an image's.

    Tokens are routed as in `MoTLinear`. A call returns `(y, bias)`.

    Args:
        input_size: K.
        output_sizes: Each part's N, of all ranks together.
        bias: Whether the text expert has a bias. Default: False.
        vae_bias: Whether the image expert has one. Default: False.
        quant_config: A scheme's name, a dict or a `QuantConfig`. Default: None, which keeps floats.
        **options: The keywords of `MergedColumnParallelLinear`. `return_bias` is True by default.

    Example:
        >>> layer = ql.MoTMergedColumnParallelLinear(128, [64, 64], quant_config="wint8")
        >>> for expert in layer, layer.gen_exp:
        ...     expert.weight.weight_loader(expert.weight, randn(128, 128))
        >>> order = randn(5).argsort()
        >>> y, bias = layer(randn(5, 128), order[:2], order[2:])
        >>> list(y.shape), bias
        ([5, 128], None)
    """

    def __init__(
        self,
        input_size: int,
        output_sizes: Sequence[int],
        bias: bool = False,
        vae_bias: bool = False,
        *,
        quant_config: ConfigLike | None = None,
        **options: Unpack[ColumnOptions],
    ) -> None:
        super().__init__((input_size, output_sizes), bias, vae_bias, quant_config, **options)


class QKVMixin(MoTMixin[TensorT, tuple[TensorT, TensorT | None]]):
    """`QKVParallelLinear` for text tokens, with a second one, `gen_exp`, for an image's.

    Tokens are routed as in `MoTLinear`. A call returns `(y, bias)`.

    Args:
        hidden_size: K.
        head_size: The outputs of one query or key head.
        total_num_heads: The query heads of all ranks.
        total_num_kv_heads: Their key and value heads. Default: as many as query heads.
        bias: Whether the text expert has a bias. Default: False.
        vae_bias: Whether the image expert has one. Default: False.
        quant_config: A scheme's name, a dict or a `QuantConfig`. Default: None, which keeps floats.
        v_head_size: The outputs of one value head. Default: `head_size`.
        **options: The keywords of `QKVParallelLinear`. `return_bias` is True by default.

    Example:
        >>> layer = ql.MoTQKVParallelLinear(128, 16, 4, 2, quant_config="wint8", tp_rank=0, tp_size=2)
        >>> for expert in layer, layer.gen_exp:
        ...     expert.weight.weight_loader(expert.weight, randn(128, 128))
        >>> order = randn(5).argsort()
        >>> y, bias = layer(randn(5, 128), order[:2], order[2:])
        >>> list(y.shape), bias
        ([5, 64], None)
    """

    def __init__(
        self,
        hidden_size: int,
        head_size: int,
        total_num_heads: int,
        total_num_kv_heads: int | None = None,
        bias: bool = False,
        vae_bias: bool = False,
        *,
        quant_config: ConfigLike | None = None,
        v_head_size: int | None = None,
        **options: Unpack[ParallelOptions],
    ) -> None:
        super().__init__(
            (hidden_size, head_size, total_num_heads, total_num_kv_heads),
            bias,
            vae_bias,
            quant_config,
            v_head_size=v_head_size,
            **options,
        )


class RowMixin(MoTMixin[TensorT, tuple[TensorT, TensorT | None]]):
    """`RowParallelLinear` for text tokens, with a second one, `gen_exp`, for an image's.

    Tokens are routed as in `MoTLinear`. A call returns `(y, bias)`.

    Args:
        input_size: K of all ranks together.
        output_size: N.
        bias: Whether the text expert has a bias. Default: False.
        vae_bias: Whether the image expert has one. Default: False.
        quant_config: A scheme's name, a dict or a `QuantConfig`. Default: None, which keeps floats.
        **options: The keywords of `RowParallelLinear`. `return_bias` is True by default.

    Example:
        >>> layer = ql.MoTRowParallelLinear(128, 128, quant_config="wint4")
        >>> for expert in layer, layer.gen_exp:
        ...     expert.weight.weight_loader(expert.weight, randn(128, 128))
        >>> order = randn(5).argsort()
        >>> y, bias = layer(randn(5, 128), order[:2], order[2:])
        >>> list(y.shape), bias
        ([5, 128], None)
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = False,
        vae_bias: bool = False,
        *,
        quant_config: ConfigLike | None = None,
        **options: Unpack[RowOptions],
    ) -> None:
        super().__init__((input_size, output_size), bias, vae_bias, quant_config, **options)


def _expert(layer: ParallelMixin[Tensor], adds_bias: bool) -> Expert:
    if layer._pending:
        layer._finish_loading()
    weight: Any = layer._current_weight()  # An engine holds every MoT weight that is loaded.
    return Expert(weight, layer._parameters["bias"] if adds_bias else None)
