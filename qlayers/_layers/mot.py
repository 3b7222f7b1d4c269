"""The logic of the MoT layers, which each framework mixes into its own tensor-parallel ones."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from qlayers._config.config import ConfigLike
from qlayers._framework.modes import follow_autocast
from qlayers._framework.protocol import Module, Tensor, check_shape, check_tensor
from qlayers._layers.linear import check_float_linear, check_out_dtype
from qlayers._layers.mot_matmul import Expert, Lists, by_expert, routed_linear, routed_quantized_linear
from qlayers._layers.parallel import Input, ParallelMixin
from qlayers._weight.spec import MoTWeightSpec


class MoTMixin(ParallelMixin):
    """The layer is the text expert, and `gen_exp`, a plain layer of the same shard, is the image's."""

    _plain_type: ClassVar[type[Any]]
    _returns_bias: ClassVar[bool] = True  # by default

    def __init__(
        self, sizes: tuple[Any, ...], bias: bool, vae_bias: bool, prefix: str = "", **options: Any
    ) -> None:
        if not isinstance(vae_bias, bool):  # where the plain layers take their config
            raise TypeError(f"vae_bias must be True or False, got {vae_bias!r}; pass quant_config by name")
        options = {"return_bias": self._returns_bias, **options, "_spec_type": MoTWeightSpec}
        super().__init__(*sizes, bias=bias, prefix=prefix, **options)  # type: ignore[misc]
        prefix = f"{prefix or type(self).__name__}.gen_exp"
        self.gen_exp: ParallelMixin = self._plain_type(*sizes, bias=vae_bias, prefix=prefix, **options)

    @classmethod
    def from_float(  # type: ignore[override]
        cls, text_linear: Module, gen_linear: Module, config: ConfigLike | None, **options: Any
    ) -> Self:
        """This rank's share of two of the framework's whole linear layers, on the same device."""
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
        """For both experts."""
        self._finish_loading()
        self.gen_exp._finish_loading()

    def restore_weights_for_rl_loading(self) -> None:
        """For both experts."""
        super().restore_weights_for_rl_loading()
        self.gen_exp.restore_weights_for_rl_loading()

    def forward(  # type: ignore[override]
        self,
        x: Input,
        text_indices: Tensor | None = None,
        vae_indices: Tensor | None = None,
        *,
        out_dtype: Any = None,
    ) -> Tensor | tuple[Tensor, Tensor | None]:
        """The indices count the rows of x, `[..., K]`, in order. With none, every token is text."""
        if text_indices is None and vae_indices is None:
            return super().forward(x, out_dtype)
        if text_indices is None or vae_indices is None:
            raise ValueError("give both text_indices and vae_indices, or neither; one may be an empty tensor")
        if self.tp_size == 1:
            y, ids = self._routed_product(x, text_indices, vae_indices, out_dtype)
        else:
            y, ids = self._routed_product(self._before(x), text_indices, vae_indices, out_dtype)
            y = self._after(y)
        return (y, self._token_bias(ids) if self.skip_bias_add else None) if self.return_bias else y

    def _routed_product(
        self, x: Input, text_indices: Tensor, vae_indices: Tensor, out_dtype: Any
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
            text, vae = text.giving(dtype), vae.giving(dtype)
            return self._routed_quantized_linear(x, (text_indices, vae_indices), text, vae, dtype)
        check_tensor(framework, x, "x", (dtype,))
        check_out_dtype(framework, x, out_dtype)
        return self._routed_linear(x, (text_indices, vae_indices), text, vae)

    def _routed_linear(self, x: Tensor, lists: Lists, text: Expert, vae: Expert) -> tuple[Tensor, Tensor]:
        return routed_linear(x, lists, text, vae)

    def _routed_quantized_linear(self, *operands: Any) -> tuple[Tensor, Tensor]:
        return routed_quantized_linear(*operands)

    def _token_bias(self, ids: Tensor) -> Tensor | None:
        text, vae = self._parameters["bias"], self.gen_exp._parameters["bias"]
        return None if text is None and vae is None else by_expert(self._framework, ids, text, vae)

    def _join(self, handle: Any) -> None:
        super()._join(handle)
        self.gen_exp._join(handle)


class OneMatrixMixin(MoTMixin):
    def __init__(
        self, input_size: int, output_size: int, bias: bool = False, vae_bias: bool = False, **options: Any
    ) -> None:
        super().__init__((input_size, output_size), bias, vae_bias, **options)


class MergedColumnMixin(MoTMixin):
    def __init__(
        self,
        input_size: int,
        output_sizes: Sequence[int],
        bias: bool = False,
        vae_bias: bool = False,
        **options: Any,
    ) -> None:
        super().__init__((input_size, output_sizes), bias, vae_bias, **options)


class QKVMixin(MoTMixin):
    def __init__(
        self,
        hidden_size: int,
        head_size: int,
        total_num_heads: int,
        total_num_kv_heads: int | None = None,
        bias: bool = False,
        vae_bias: bool = False,
        **options: Any,
    ) -> None:
        sizes = hidden_size, head_size, total_num_heads, total_num_kv_heads
        super().__init__(sizes, bias, vae_bias, **options)


def _expert(layer: ParallelMixin, adds_bias: bool) -> Expert:
    if layer._pending:
        layer._finish_loading()
    weight: Any = layer._current_weight()  # An engine holds every MoT weight that is loaded.
    return Expert(weight, layer._parameters["bias"] if adds_bias else None)
