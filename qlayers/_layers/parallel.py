"""The logic of the tensor-parallel layers, which each framework mixes into its own `Linear`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

from qlayers._config.config import ConfigLike, get_config
from qlayers._framework.protocol import Module, Tensor, float_dtype, initial_device
from qlayers._layers.linear import check_float_linear
from qlayers._layers.loading import LoadingMixin
from qlayers._sharding.group import Collectives, Group
from qlayers._sharding.shard import Shard, by_columns, by_heads, by_rows
from qlayers._weight.spec import WeightSpec

Input = Tensor | tuple[Tensor, ...]


class ParallelMixin(LoadingMixin):
    """A forward is `_after(_product(_before(x)))`, and only `_before` and `_after` involve other ranks."""

    _collectives: ClassVar[Collectives]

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
        _spec_type: type[WeightSpec] = WeightSpec,
    ) -> None:
        framework = self._framework
        place = (None, 0, 1) if disable_tp else (tp_group, tp_rank, tp_size)
        group = Group(framework, self._collectives, *place)
        shard = divide(group.rank, group.size)
        given = framework.default_dtype() if params_dtype is None else params_dtype
        dtype = float_dtype(framework, "params_dtype", given)
        super().__init__(
            _spec_type(framework, get_config(quant_config), shard.n, len(shard.columns), dtype, method),
            shard,
            initial_device(framework, self._lazy, device),
            bias,
            act_order,
            None if scale_dtype is None else float_dtype(framework, "scale_dtype", scale_dtype),
            prefix,
        )
        self._group, self.tp_rank, self.tp_size = group, group.rank, group.size
        self.skip_bias_add, self.return_bias, self._adds_bias = skip_bias_add, return_bias, True
        self.input_size, self.input_size_per_partition = shard.k, len(shard.columns)
        self.output_sizes = [part.size for part in shard.parts]
        self.output_partition_sizes = [len(part.rows) for part in shard.parts]
        self.output_size, self.output_size_per_partition = sum(self.output_sizes), shard.n

    @classmethod
    def from_float(cls, linear: Module, config: ConfigLike | None, **options: Any) -> Self:
        """This rank's share of the framework's whole linear layer, on the same device."""
        layer = cls._shaped_like(linear, config, **options)
        layer._load_linear(linear)
        return layer

    @classmethod
    def _shaped_like(cls, linear: Module, config: ConfigLike | None, **options: Any) -> Self:
        if issubclass(cls, MergedColumnMixin | QKVMixin):
            raise TypeError(f"{cls.__name__} has several parts: build it, and load each one")
        check_float_linear(cls, linear)
        framework, weight = cls._framework, linear.weight
        n, k = weight.shape[::-1] if framework.transposed else weight.shape
        where = weight.place if hasattr(weight, "place") else weight.device
        options = {"params_dtype": weight.dtype, "device": where, **options}
        return cls(k, n, bias=linear.bias is not None, quant_config=config, **options)  # type: ignore[misc]

    def _load_linear(self, linear: Module) -> None:
        self._load("weight", linear.weight)
        if linear.bias is not None:
            self._load("bias", linear.bias)
        self._finish_loading()
        self.training = linear.training

    @property
    def params_dtype(self) -> Any:
        return self._framework.empty((1,), self._input_dtype, self._weight._device).dtype

    @property
    def tp_group(self) -> Any:
        return self._group.handle

    @tp_group.setter
    def tp_group(self, handle: Any) -> None:
        self._join(handle)

    def _join(self, handle: Any) -> None:
        self._group = Group(self._framework, self._collectives, handle, self.tp_rank, self.tp_size)

    def forward(self, x: Input, out_dtype: Any = None) -> Tensor | tuple[Tensor, Tensor | None]:
        """x is a float tensor, or `(codes, scales)`. `return_bias` gives `(y, the bias if skipped)`."""
        if self._pending:
            self._finish_loading()
        bias = self._parameters["bias"]
        added = bias if self._adds_bias and not self.skip_bias_add else None
        if self.tp_size == 1:
            y = self._product(x, added, out_dtype)
        else:
            y = self._after(self._product(self._before(x), added, out_dtype))
        return (y, bias if self.skip_bias_add else None) if self.return_bias else y

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, tp_rank={self.tp_rank}, tp_size={self.tp_size}"

    def _before(self, x: Input) -> Input:
        return x

    def _after(self, y: Tensor) -> Tensor:
        return y


class ReplicatedMixin(ParallelMixin):
    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = False,
        quant_config: ConfigLike | None = None,
        **options: Any,
    ) -> None:
        divide = partial(by_rows, input_size, [output_size])
        options["disable_tp"] = True
        super().__init__(divide, bias, quant_config, **options)


class ColumnMixin(ParallelMixin):
    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = False,
        quant_config: ConfigLike | None = None,
        *,
        gather_output: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(partial(by_rows, input_size, [output_size]), bias, quant_config, **options)
        self.gather_output = gather_output

    def _before(self, x: Input) -> Input:
        return self._group.shared(x)

    def _after(self, y: Tensor) -> Tensor:
        return self._group.gathered(y, self.output_partition_sizes) if self.gather_output else y


class MergedColumnMixin(ColumnMixin):
    def __init__(
        self,
        input_size: int,
        output_sizes: Sequence[int],
        bias: bool = False,
        quant_config: ConfigLike | None = None,
        *,
        gather_output: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(output_sizes, Sequence) or not output_sizes:
            raise ValueError(f"output_sizes must list the size of each part, got {output_sizes!r}")
        divide = partial(by_rows, input_size, output_sizes, fused=True)
        ParallelMixin.__init__(self, divide, bias, quant_config, **options)
        self.gather_output = gather_output


class QKVMixin(ColumnMixin):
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
        **options: Any,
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


class RowMixin(ParallelMixin):
    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = False,
        quant_config: ConfigLike | None = None,
        *,
        input_is_parallel: bool = True,
        reduce_results: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(partial(by_columns, input_size, output_size), bias, quant_config, **options)
        self.input_is_parallel, self.reduce_results = input_is_parallel, reduce_results
        self._adds_bias = self.tp_rank == 0  # so that the ranks' sum has it once

    def _before(self, x: Input) -> Input:
        return x if self.input_is_parallel else self._group.split(x, self.input_size)

    def _after(self, y: Tensor) -> Tensor:
        return self._group.summed(y) if self.reduce_results else y
