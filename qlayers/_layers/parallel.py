"""The logic of the tensor-parallel layers, which each framework mixes into its own `Linear`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from qlayers._config.config import ConfigLike
from qlayers._framework.protocol import Module, Tensor, TensorT
from qlayers._layers.deferred import computed
from qlayers._layers.foreign import float_matrix
from qlayers._layers.linear import Input, check_float_linear
from qlayers._layers.loading import LoadingMixin
from qlayers._layers.options import LinearOptions, ParallelOptions
from qlayers._ops.epilogues import add_residual
from qlayers._sharding.group import ALONE, Group
from qlayers._sharding.shard import Shard, by_columns, by_heads, by_rows
from shared_kernels.epilogue import Gate


class ParallelMixin(LoadingMixin[TensorT]):
    """A forward is `_after(_product(_before(x)))`, and only `_before` and `_after` involve other ranks."""

    def __init__(
        self,
        divide: Callable[[int, int], Shard],
        bias: bool,
        quant_config: ConfigLike | None,
        *,
        params_dtype: Any = None,
        tp_group: Any = None,
        tp_rank: int | None = None,
        tp_size: int | None = None,
        disable_tp: bool = False,
        skip_bias_add: bool = False,
        return_bias: bool = False,
        act_order: bool = False,
        scale_dtype: Any = None,
        device: Any = None,
        method: str | None = None,
        prefix: str = "",
        _layer: str = "linear",
        _gated: bool = False,
    ) -> None:
        place = ALONE if disable_tp else (tp_group, tp_rank, tp_size)
        group = Group(self._framework, self._collectives, "tp", *place)
        shard, options = (
            divide(group.rank, group.size),
            (quant_config, params_dtype, scale_dtype, device, method),
        )
        super().__init__(
            self._new_weight(shard, options, act_order, layer=_layer, gated=_gated), bias, prefix
        )
        self._tp, self.tp_rank, self.tp_size = group, group.rank, group.size
        self.skip_bias_add, self.return_bias, self._adds_bias = skip_bias_add, return_bias, True
        self.input_size, self.input_size_per_partition = shard.k, len(shard.columns)
        self.output_sizes = [part.size for part in shard.parts]
        self.output_partition_sizes = [len(part.rows) for part in shard.parts]
        self.output_size, self.output_size_per_partition = sum(self.output_sizes), shard.n

    @classmethod
    def from_float(cls, linear: Module, config: ConfigLike | None, **options: Unpack[LinearOptions]) -> Self:
        """This rank's share of one of the framework's whole linear layers, on the same device.

        Layers of several parts have no such layer to come from: build them, and load each part.

        Args:
            linear: An `nn.Linear`, which is left as it is.
            config: A scheme's name, a dict or a `QuantConfig`. None keeps the weight in floats.
            **options: The constructor's keywords.
        """
        layer = cls._shaped_like(linear, config, **options)
        layer._load_linear(linear)
        return layer

    @classmethod
    def _shaped_like(cls, linear: Module, config: ConfigLike | None, **options: Any) -> Self:
        if issubclass(cls, MergedColumnMixin | QKVMixin):
            raise TypeError(f"{cls.__name__} has several parts: build it, and load each one")
        check_float_linear(cls, linear)
        framework, weight = cls._framework, float_matrix(cls._models, linear)
        n, k = weight.shape[::-1] if framework.transposed else weight.shape
        options = {"params_dtype": weight.dtype, "device": framework.device(weight), **options}
        return cls(k, n, bias=linear.bias is not None, quant_config=config, **options)  # type: ignore[misc]

    def _load_linear(self, linear: Module) -> None:
        self._load("weight", float_matrix(self._models, linear))
        if linear.bias is not None:
            self._load("bias", linear.bias)
        self._finish_loading()
        self.training = linear.training

    @property
    def params_dtype(self) -> Any:
        """The framework's dtype of inputs, outputs and bias."""
        return self._framework.empty((1,), self._input_dtype, self._weight._device).dtype

    def forward(
        self, x: Input[TensorT], out_dtype: Any = None, *, residual: TensorT | None = None
    ) -> TensorT | Any:
        """Computes the rank's product, with the exchanges that the layer's options ask for.

        Args:
            x: `[..., K]` in the layer's dtype, or `(codes, scales)` from one of `functional`'s quantizers.
            out_dtype: The result's dtype for `(codes, scales)`. Default: the layer's.
            residual: Added to y, whose shape and dtype it has. Where ranks' results are left to be summed,
                rank 0 alone adds it. Default: None.

        Returns:
            y, of shape `[..., N]`. With `return_bias` it is `(y, bias)`, where a bias that was added is None.
        """
        if self._pending:
            self._finish_loading()
        if residual is not None:
            residual = self._checked_residual(x, residual, out_dtype)
        bias = self._parameters["bias"]
        added = bias if self._adds_bias and not self.skip_bias_add else None
        if self.tp_size == 1:
            y = self._product(x, added, out_dtype, residual=residual)
        else:
            y = self._after(self._product(self._before(computed(x)), added, out_dtype))
            y = y if residual is None else self._with_residual(y, residual)
        return (y, bias if self.skip_bias_add else None) if self.return_bias else y

    if TYPE_CHECKING:
        __call__ = forward

    def _with_residual(self, y: Tensor, residual: Tensor) -> Tensor:
        return add_residual(self._framework, y, residual)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, tp_rank={self.tp_rank}, tp_size={self.tp_size}"

    def _before(self, x: Input[Tensor]) -> Input[Tensor]:
        return x

    def _after(self, y: Tensor) -> Tensor:
        return y


class ReplicatedMixin(ParallelMixin[TensorT]):
    """A linear layer that every rank holds whole: `y = x @ W^T + bias`. It is built empty, and then loaded.

    Args:
        input_size: K.
        output_size: N.
        bias: Whether the layer has a bias. Default: False.
        quant_config: A scheme's name, a dict or a `QuantConfig`. Default: None, which keeps floats.
        **options: The keywords that `ColumnParallelLinear` lists.

    Example:
        >>> layer = ql.ReplicatedLinear(128, 128, quant_config="wint8")
        >>> layer.weight.weight_loader(layer.weight, randn(128, 128))
        >>> list(layer(randn(3, 128)).shape)
        [3, 128]
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = False,
        quant_config: ConfigLike | None = None,
        **options: Unpack[ParallelOptions],
    ) -> None:
        options["disable_tp"] = True
        super().__init__(partial(by_rows, input_size, [output_size]), bias, quant_config, **options)


class ColumnMixin(ParallelMixin[TensorT]):
    """A linear layer whose outputs are divided among ranks: rank r computes `x @ W[r]^T + bias[r]`.

    It is built empty. Each parameter's `weight_loader(param, tensor, shard_id=None)` takes a checkpoint's
    whole tensor, and keeps the rank's share. A float weight, `[N, K]` in torch and `[K, N]` in Paddle,
    is quantized as it comes.

    Args:
        input_size: K.
        output_size: N of all ranks together.
        bias: Whether the layer has a bias. Default: False.
        quant_config: A scheme's name, a dict or a `QuantConfig`. Default: None, which keeps floats.
        gather_output: Whether every rank gets all N outputs. Default: False.
        **options: The keywords below, which all tensor-parallel layers take.

    Keyword Args:
        params_dtype: Of inputs, outputs and bias. Default: the framework's default dtype.
        scale_dtype: Of the scales of wint4 and wint8. Default: that of the first ones loaded.
        device: Default: the framework's default device.
        method: Forces a method, such as "triton". Default: the best one for the device.
        prefix: The layer's name in errors. Default: its class's name.
        tp_group: A process group. Default: the default group, or a single rank if there is none.
        tp_rank: With `tp_size`, builds one rank's shard without a process group. Default: the group's.
        tp_size: The number of ranks. Default: the group's.
        disable_tp: Keeps the layer whole. Default: False.
        skip_bias_add: Leaves the bias out of the result. Default: False.
        return_bias: Makes a call return `(y, bias)`. Default: False.
        act_order: Adds `weight_g_idx`, for GPTQ's act-order. Default: False.

    Example:
        >>> layer = ql.ColumnParallelLinear(128, 128, quant_config="wint4", tp_rank=0, tp_size=2)
        >>> layer.weight.weight_loader(layer.weight, randn(128, 128))
        >>> list(layer(randn(3, 128)).shape)
        [3, 64]
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = False,
        quant_config: ConfigLike | None = None,
        *,
        gather_output: bool = False,
        **options: Unpack[ParallelOptions],
    ) -> None:
        super().__init__(partial(by_rows, input_size, [output_size]), bias, quant_config, **options)
        self.gather_output = gather_output

    def _before(self, x: Input[Tensor]) -> Input[Tensor]:
        return self._tp.shared(x)

    def _after(self, y: Tensor) -> Tensor:
        return self._tp.gathered(y, self.output_partition_sizes) if self.gather_output else y

    @property
    def _output_width(self) -> int:
        return self.output_size if self.gather_output else self.out_features


class MergedColumnMixin(ColumnMixin[TensorT]):
    """Several column-parallel layers over one input, such as gate and up: `y = concat(x @ W_i^T + bias_i)`.

    Each rank holds its share of every part, and each part keeps its own scales. A loader's `shard_id` is
    the part's index, or None for a tensor that is already fused.

    Args:
        input_size: K.
        output_sizes: Each part's N, of all ranks together.
        bias: Whether the layer has a bias. Default: False.
        quant_config: A scheme's name, a dict or a `QuantConfig`. Default: None, which keeps floats.
        gather_output: Whether every rank gets the whole parts, in order. Default: False.
        **options: The keywords that `ColumnParallelLinear` lists.

    Example:
        >>> layer = ql.MergedColumnParallelLinear(128, [128, 128], quant_config="wint4")
        >>> for shard_id in 0, 1:
        ...     layer.weight.weight_loader(layer.weight, randn(128, 128), shard_id)
        >>> list(layer(randn(3, 128)).shape)
        [3, 256]
    """

    def __init__(
        self,
        input_size: int,
        output_sizes: Sequence[int],
        bias: bool = False,
        quant_config: ConfigLike | None = None,
        *,
        gather_output: bool = False,
        **options: Unpack[ParallelOptions],
    ) -> None:
        if not isinstance(output_sizes, Sequence) or not output_sizes:
            raise ValueError(f"output_sizes must list the size of each part, got {output_sizes!r}")
        divide = partial(by_rows, input_size, output_sizes, fused=True)
        ParallelMixin.__init__(self, divide, bias, quant_config, **options)
        self.gather_output = gather_output

    def _gated_forward(self, x: Input[Tensor], gate: Gate) -> Tensor:
        """For a gate and an up, whose results stay on their rank."""
        if self._pending:
            self._finish_loading()
        x = x if self.tp_size == 1 else self._before(x)
        return self._product(x, self._parameters["bias"], None, gate=gate)


class QKVMixin(ColumnMixin[TensorT]):
    """Attention's three projections in one product: `y = concat(x @ W_q^T, x @ W_k^T, x @ W_v^T) + bias`.

    Each rank computes some of the heads, and `output_partition_sizes` splits its y. With fewer KV heads
    than ranks, a rank holds the one that its queries use. A loader's `shard_id` is "q", "k" or "v", or
    None for a tensor that is already fused.

    Args:
        hidden_size: K.
        head_size: The outputs of one query or key head.
        total_num_heads: The query heads of all ranks.
        total_num_kv_heads: Their key and value heads. Default: as many as query heads.
        bias: Whether the layer has a bias. Default: False.
        quant_config: A scheme's name, a dict or a `QuantConfig`. Default: None, which keeps floats.
        v_head_size: The outputs of one value head. Default: `head_size`.
        **options: The keywords that `ColumnParallelLinear` lists.

    Example:
        >>> layer = ql.QKVParallelLinear(128, 32, 4, quant_config="wint8", tp_rank=1, tp_size=2)
        >>> for shard_id in "qkv":
        ...     layer.weight.weight_loader(layer.weight, randn(128, 128), shard_id)
        >>> list(layer(randn(3, 128)).shape), layer.output_partition_sizes
        ([3, 192], [64, 64, 64])
    """

    def __init__(
        self,
        hidden_size: int,
        head_size: int,
        total_num_heads: int,
        total_num_kv_heads: int | None = None,
        bias: bool = False,
        quant_config: ConfigLike | None = None,
        *,
        v_head_size: int | None = None,
        **options: Unpack[ParallelOptions],
    ) -> None:
        kv_heads = total_num_heads if total_num_kv_heads is None else total_num_kv_heads
        v_head_size = head_size if v_head_size is None else v_head_size
        divide = partial(by_heads, hidden_size, head_size, v_head_size, total_num_heads, kv_heads)
        ParallelMixin.__init__(self, divide, bias, quant_config, **options)
        self.gather_output = False
        self.hidden_size, self.head_size, self.v_head_size = hidden_size, head_size, v_head_size
        self.total_num_heads, self.total_num_kv_heads = total_num_heads, kv_heads
        self.num_heads, self.num_kv_heads = (rows // head_size for rows in self.output_partition_sizes[:2])
        self.num_kv_head_replicas = max(self.tp_size // kv_heads, 1)


class RowMixin(ParallelMixin[TensorT]):
    """A linear layer whose inputs are divided among ranks: `y = sum(x[r] @ W[r]^T) + bias` over ranks r.

    Rank 0 alone adds the bias, so that the sum has it once.

    Args:
        input_size: K of all ranks together.
        output_size: N.
        bias: Whether the layer has a bias. Default: False.
        quant_config: A scheme's name, a dict or a `QuantConfig`. Default: None, which keeps floats.
        input_is_parallel: Whether x has only this rank's inputs. Otherwise it has all K. Default: True.
        reduce_results: Whether the ranks' results are summed. Otherwise y is this rank's term. Default: True.
        **options: The keywords that `ColumnParallelLinear` lists.

    Example:
        >>> layer = ql.RowParallelLinear(256, 256, False, "wint4", tp_rank=0, tp_size=2, reduce_results=False)
        >>> layer.weight.weight_loader(layer.weight, randn(256, 256))
        >>> list(layer(randn(3, 128)).shape)
        [3, 256]
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = False,
        quant_config: ConfigLike | None = None,
        *,
        input_is_parallel: bool = True,
        reduce_results: bool = True,
        **options: Unpack[ParallelOptions],
    ) -> None:
        super().__init__(partial(by_columns, input_size, output_size), bias, quant_config, **options)
        self.input_is_parallel, self.reduce_results = input_is_parallel, reduce_results
        self._adds_bias = self.tp_rank == 0  # so that the ranks' sum has it once

    def _before(self, x: Input[Tensor]) -> Input[Tensor]:
        return x if self.input_is_parallel else self._tp.split(x, self.input_size)

    def _after(self, y: Tensor) -> Tensor:
        return self._tp.summed(y) if self.reduce_results else y

    def _with_residual(self, y: Tensor, residual: Tensor) -> Tensor:
        return super()._with_residual(y, residual) if self.reduce_results or self.tp_rank == 0 else y
