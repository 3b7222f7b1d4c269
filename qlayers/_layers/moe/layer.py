"""The logic of `FusedMoE`, which each framework mixes into its own module class."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from qlayers._config.config import ConfigLike, QuantConfig, get_config
from qlayers._engines.engine import Method
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import (
    Models,
    Module,
    Tensor,
    check_shape,
    check_tensor,
    float_dtype,
    initial_device,
)
from qlayers._layers.moe import placement
from qlayers._layers.moe.forward import ForwardMixin
from qlayers._layers.moe.projection import Projection
from qlayers._layers.moe.routing import TABLES
from qlayers._sharding.group import Collectives, Group
from qlayers._sharding.shard import check_size
from qlayers._weight.spec import WeightSpec
from qlayers._weight.weight import MetaWeight
from shared_kernels.formats import FLOAT_DTYPES

_ALONE = None, 0, 1  # a group, a rank and a size


class MoEMixin(ForwardMixin):
    _collectives: ClassVar[Collectives]
    _models: ClassVar[Models]

    def __init__(
        self,
        num_experts: int,
        top_k: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        quant_config: ConfigLike | None = None,
        params_dtype: Any = None,
        has_bias: bool = False,
        activation: str = "silu",
        swiglu_limit: float | None = None,
        renormalize: bool = True,
        scoring_func: str = "softmax",
        use_grouped_topk: bool = False,
        num_expert_group: int | None = None,
        topk_group: int | None = None,
        e_score_correction_bias: Tensor | None = None,
        routed_scaling_factor: float = 1.0,
        custom_routing_function: Callable[..., tuple[Tensor, Tensor]] | None = None,
        hash_indices_table: Tensor | None = None,
        apply_router_weight_on_input: bool = False,
        enable_force_load_balance: bool = False,
        shared_experts: Module | None = None,
        reduce_results: bool = True,
        tp_group: Any = None,
        tp_rank: int | None = None,
        tp_size: int | None = None,
        disable_tp: bool = False,
        ep_group: Any = None,
        ep_rank: int | None = None,
        ep_size: int | None = None,
        expert_map: Any = None,
        num_redundant_experts: int = 0,
        log2phy: Any = None,
        scale_dtype: Any = None,
        device: Any = None,
        method: str | None = None,
        prefix: str = "",
    ) -> None:
        super().__init__()
        framework = self._framework
        check_size("num_experts", num_experts)
        check_size("top_k", top_k)
        if not isinstance(num_redundant_experts, int) or num_redundant_experts < 0:
            raise ValueError(f"num_redundant_experts must be 0 or more, got {num_redundant_experts!r}")
        self.num_experts, self.top_k, self.prefix = num_experts, top_k, prefix
        self.hidden_size, self.intermediate_size, self.has_bias = hidden_size, intermediate_size, has_bias
        self.activation, self.swiglu_limit = activation, swiglu_limit
        self.renormalize, self.scoring_func = renormalize, scoring_func
        self.use_grouped_topk = use_grouped_topk
        self.num_expert_group, self.topk_group = num_expert_group, topk_group
        self.routed_scaling_factor = routed_scaling_factor
        self.custom_routing_function = custom_routing_function
        self.apply_router_weight_on_input = apply_router_weight_on_input
        self.enable_force_load_balance, self.reduce_results = enable_force_load_balance, reduce_results
        # Past the framework, which would take them for this layer's own parameters and buffers.
        vars(self).update(
            e_score_correction_bias=e_score_correction_bias,
            hash_indices_table=hash_indices_table,
            log2phy=placement.as_table(framework, log2phy),
            _expert_map=None,
        )
        self._check_options()
        self._gate().check()

        tp, ep = (tp_group, tp_rank, tp_size), (ep_group, ep_rank, ep_size)
        by_expert = any(option is not None for option in (*ep, expert_map))
        whole = disable_tp or (by_expert and all(option is None for option in tp))
        self._tp = Group(framework, self._collectives, *(_ALONE if whole else tp))
        with placement.naming_ep():
            self._ep = Group(framework, self._collectives, *(ep if by_expert else _ALONE))
        placement.check_apart(self._collectives, self._tp, self._ep)
        self.tp_rank, self.tp_size = self._tp.rank, self._tp.size
        self.ep_rank, self.ep_size = self._ep.rank, self._ep.size
        physical = num_experts + num_redundant_experts
        self._places = placement.local_experts(framework, expert_map, physical, self._ep).tolist()
        self.local_num_experts = len(self._local_experts())
        self.shared_experts = shared_experts

        given = framework.default_dtype() if params_dtype is None else params_dtype
        dtype, config = float_dtype(framework, "params_dtype", given), get_config(quant_config)
        scale_dtype = None if scale_dtype is None else float_dtype(framework, "scale_dtype", scale_dtype)
        device = initial_device(framework, self._lazy, device)
        self._projections, self._registered, self._tenants, self._pending = {}, {}, {}, True
        shards = placement.shards(hidden_size, intermediate_size, self._tp)
        for start, shard in zip(("w13_", "w2_"), shards, strict=True):
            spec = WeightSpec(framework, config, shard.n, len(shard.columns), dtype, method)
            count = self.local_num_experts
            self._projections[start] = Projection(spec, shard, count, device, has_bias, scale_dtype)
        self.intermediate_size_per_partition = intermediate_size // self.tp_size
        self._register()

    def __setattr__(self, name: str, value: Any) -> None:
        """Tables and shared experts that come later are taken as the constructor takes them."""
        if name in TABLES:
            self._set_table(name, value)
            return
        if name == "shared_experts":
            self._adds_shared = value is not None and placement.adds_shared(
                self._models, value, self._tp, self._ep, -1 in self._places
            )
        super().__setattr__(name, value)

    def _set_table(self, name: str, table: Any) -> None:
        old = vars(self)[name]
        vars(self)[name] = placement.as_table(self._framework, table) if name == "log2phy" else table
        try:
            self._check_options()
            self._local_experts()
        except (TypeError, ValueError):
            vars(self)[name] = old
            raise
        if name == "log2phy" or (table is not None and self._framework.device(table) != self._device):
            self._pending = True

    @classmethod
    def from_float(
        cls,
        w13: Tensor,
        w2: Tensor,
        top_k: int,
        quant_config: ConfigLike | None = None,
        *,
        w13_bias: Tensor | None = None,
        w2_bias: Tensor | None = None,
        **options: Any,
    ) -> Self:
        """This rank's share of all experts, on their device. `options` are the constructor's.

        In torch, `w13` is `[E, 2I, H]`, gate first, and `w2` is `[E, H, I]`. Paddle swaps the last two axes.
        """
        framework = cls._framework
        check_tensor(framework, w13, "w13", FLOAT_DTYPES)
        check_tensor(framework, w2, "w2", FLOAT_DTYPES)
        if len(w2.shape) != 3:
            raise ValueError(f"w2 must have three axes, the first for experts, got shape {list(w2.shape)}")
        order = -1 if framework.transposed else 1
        count, (hidden, intermediate) = w2.shape[0], w2.shape[1:][::order]
        check_shape(w13, "w13, to match w2,", [count, *(2 * intermediate, hidden)[::order]])
        has_bias = w13_bias is not None or w2_bias is not None
        options = {
            "params_dtype": w13.dtype,
            "device": framework.device(w13),
            "has_bias": has_bias,
            **options,
        }
        layer = cls(count, top_k, hidden, intermediate, quant_config=quant_config, **options)
        tensors = {"w13_weight": w13, "w2_weight": w2}
        if has_bias or layer.has_bias:
            for name, bias, n in (("w13_bias", w13_bias, 2 * intermediate), ("w2_bias", w2_bias, hidden)):
                tensors[name] = np.zeros((count, n), np.float32) if bias is None else bias
        for name, tensor in tensors.items():
            layer._load(name, tensor, None, None)
        layer.process_weights_after_loading()
        return layer

    @property
    def quant_config(self) -> QuantConfig | None:
        return self._projections["w13_"].spec.config

    @property
    def method(self) -> Method:
        return MetaWeight.method if self._device.platform == "meta" else self._engine.method

    @property
    def expert_map(self) -> Tensor:
        """A copy: for each physical expert, its place on this rank or -1."""
        device = self._lazy.home(self._device) if self._device.platform == "meta" else self._device
        return to_tensor(self._framework, np.array(self._places, np.int32), device)

    @property
    def tp_group(self) -> Any:
        return self._tp.handle

    @tp_group.setter
    def tp_group(self, handle: Any) -> None:
        self._tp = Group(self._framework, self._collectives, handle, self.tp_rank, self.tp_size)

    @property
    def ep_group(self) -> Any:
        return self._ep.handle

    @ep_group.setter
    def ep_group(self, handle: Any) -> None:
        with placement.naming_ep():
            self._ep = Group(self._framework, self._collectives, handle, self.ep_rank, self.ep_size)

    def dequantized_weights(self) -> tuple[Tensor, Tensor]:
        """This rank's w13 and w2 in float32, in the framework's orientation."""
        self.process_weights_after_loading()
        first, second = (projection.stack.dequantized() for projection in self._projections.values())
        return first, second

    def extra_repr(self) -> str:
        names = "num_experts", "top_k", "hidden_size", "intermediate_size", "activation", "tp_size", "ep_size"
        scheme = self.quant_config and self.quant_config.name
        described = [f"{name}={getattr(self, name)}" for name in names]
        return ", ".join([*described, f"quant_config={scheme}", f"method={self.method.name}"])
