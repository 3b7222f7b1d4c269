"""The logic of `FusedMoE`, which each framework mixes into its own module class."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, Unpack, cast

import numpy as np

from qlayers._config.config import ConfigLike, QuantConfig
from qlayers._engines.engine import Logits, Method, check_operands
from qlayers._framework.host import to_tensor
from qlayers._framework.modes import cast_floats, follow_autocast
from qlayers._framework.protocol import Module, Tensor, TensorT, check_shape, check_tensor
from qlayers._layers.deferred import computed
from qlayers._layers.linear import Input, check_out_dtype
from qlayers._layers.moe import placement
from qlayers._layers.moe.router import RouterMixin
from qlayers._layers.moe.tables import TABLES
from qlayers._layers.options import MoEOptions
from qlayers._ops.moe_backward import recorded_mix
from qlayers._ops.routing import chosen
from qlayers._ops.steps import Mixture, leading_shape, mix
from qlayers._sharding.group import ALONE, Group
from qlayers._sharding.shard import check_size
from qlayers._weight.weight import FLOATS_ONLY
from shared_kernels.epilogue import Gate
from shared_kernels.formats import FLOAT_DTYPES


class MoEMixin(RouterMixin, Generic[TensorT]):
    """A frozen mixture of E gated experts, with its routing. Its arguments have vLLM's names.

    For each token, `y = sum(weight_e * w2_e(activation(w1_e(x)) * w3_e(x)))` over its `top_k` experts e.
    The gate w1 and the up w3 are held together as w13. Gradients reach x, the router's logits and the
    shared experts, so adapters around the layer train.

    It is built empty. Each parameter, such as `w13_weight`, has a `weight_loader(param, loaded_weight,
    weight_name=None, shard_id=None, expert_id=None, return_success=False)`, which takes a checkpoint's
    whole tensor and keeps the rank's share. `shard_id` is "w1", "w3" or "w2". With none, the tensor has
    gate and up together, and with no `expert_id` it has all experts on a leading axis.

    Args:
        num_experts: E.
        top_k: How many experts each token takes.
        hidden_size: H, the width of x and y.
        intermediate_size: I, the width inside an expert, of all ranks together.
        quant_config: A scheme's name, a dict or a `QuantConfig`. Default: None, which keeps floats.
        params_dtype: Of inputs, outputs and biases. Default: the framework's default dtype.
        has_bias: Whether both matrices have a bias. Default: False.
        activation: "silu", "gelu", "gelu_tanh", or gpt-oss's "swigluoai". Default: "silu".
        swiglu_limit: Caps the gate and clamps the up. Default: 7 for "swigluoai", and otherwise none.
        renormalize: Whether a token's chosen weights sum to 1. Default: True.
        scoring_func: "softmax" or "sigmoid". Default: "softmax".
        use_grouped_topk: Chooses within the best groups of experts. Default: False.
        num_expert_group: How many groups there are. Default: None.
        topk_group: How many of them a token may use. Default: None.
        e_score_correction_bias: `[E]`, added to the scores to choose but not to weigh. Default: None.
        routed_scaling_factor: Multiplies the chosen weights. Default: 1.
        custom_routing_function: `f(hidden_states, gating_output, topk, renormalize)`, which returns
            weights and ids. Default: None.
        hash_indices_table: `[vocabulary, top_k]`, the experts of each token id. Default: None.
        apply_router_weight_on_input: The weights multiply x and not the results. Default: False.
        enable_force_load_balance: For profiling: experts are taken in turn. Default: False.
        shared_experts: A module whose output for x is added. Default: None.
        reduce_results: Whether the ranks' results are summed. Default: True.
        tp_group: The processes that each hold a slice of I. Default: all, unless an `ep_` option is given.
        tp_rank: With `tp_size`, builds one rank's slice without a process group. Default: the group's.
        tp_size: The number of slices. Default: the group's.
        disable_tp: Keeps each expert whole. Default: False.
        ep_group: The processes that each hold a run of the experts. Default: None.
        ep_rank: With `ep_size`, builds one rank's run without a process group. Default: the group's.
        ep_size: The number of runs. Default: the group's.
        expert_map: For each physical expert, its place on this rank or -1. Default: the rank's run.
        num_redundant_experts: Physical experts beyond E, which hold copies. Default: 0.
        log2phy: `[E]` or `[E, copies]`, the physical experts of each logical one. Default: None.
        scale_dtype: Of the scales of wint4 and wint8. Default: that of the first ones loaded.
        device: Default: the framework's default device.
        method: Forces a method, such as "triton". Default: the best one for the device.
        prefix: The layer's name in errors. Default: its class's name.

    Example:
        >>> moe = ql.FusedMoE(4, 2, 64, 64, quant_config="wint8")
        >>> for expert in range(4):
        ...     for shard_id, param in ("w1", moe.w13_weight), ("w3", moe.w13_weight), ("w2", moe.w2_weight):
        ...         param.weight_loader(param, randn(64, 64), shard_id=shard_id, expert_id=expert)
        >>> list(moe(randn(5, 64), router_logits=randn(5, 4)).shape)
        [5, 64]
    """

    e_score_correction_bias: TensorT | None
    hash_indices_table: TensorT | None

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
        e_score_correction_bias: TensorT | None = None,
        routed_scaling_factor: float = 1.0,
        custom_routing_function: Callable[..., tuple[TensorT, TensorT]] | None = None,
        hash_indices_table: TensorT | None = None,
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
        # These go past the framework, which would take them for this layer's own parameters and buffers.
        vars(self).update(
            e_score_correction_bias=e_score_correction_bias,
            hash_indices_table=hash_indices_table,
            log2phy=placement.as_table(framework, log2phy),
            _log2phy=None,  # as in a copy, which one compiled graph must serve too
            _expert_map=None,
            _table_owners={},
        )
        self._check_options()
        self._gate().check()

        tp, ep = (tp_group, tp_rank, tp_size), (ep_group, ep_rank, ep_size)
        by_expert = any(option is not None for option in (*ep, expert_map))
        whole = disable_tp or (by_expert and all(option is None for option in tp))
        self._tp = Group(framework, self._collectives, "tp", *(ALONE if whole else tp))
        self._ep = Group(framework, self._collectives, "ep", *(ep if by_expert else ALONE))
        placement.check_apart(self._collectives, self._tp, self._ep)
        self.tp_rank, self.tp_size = self._tp.rank, self._tp.size
        self.ep_rank, self.ep_size = self._ep.rank, self._ep.size
        physical = num_experts + num_redundant_experts
        self._places = placement.local_experts(framework, expert_map, physical, self._ep).tolist()
        self.local_num_experts, self._loaded_experts = len(self._local_experts()), {}
        self.shared_experts = shared_experts

        w13, w2 = placement.shards(hidden_size, intermediate_size, self._tp)
        options = quant_config, params_dtype, scale_dtype, device, method
        stack = partial(self._new_weight, layer="moe", experts=self.local_num_experts, has_bias=has_bias)
        self._sharded = {"w13_": stack(w13, options, gated=True), "w2_": stack(w2, options)}
        self._input_dtype, self._registered, self._pending = self._sharded["w2_"].spec.dtype, {}, True
        self.intermediate_size_per_partition = intermediate_size // self.tp_size
        self._register_weight()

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
        if table is getattr(self, name):
            self._pending |= name == "log2phy"
            return
        old = {name: vars(self)[name]} if name in vars(self) else {}  # An owner's table is not an attribute.
        vars(self)[name] = placement.as_table(self._framework, table) if name == "log2phy" else table
        try:
            self._check_options()
            self._local_experts()
        except (TypeError, ValueError):
            del vars(self)[name]
            vars(self).update(old)
            raise
        self._table_owners.pop(name, None)
        if name == "log2phy" or (table is not None and self._framework.device(table) != self._device):
            self._pending = True

    @classmethod
    def from_float(
        cls,
        w13: TensorT,
        w2: TensorT,
        top_k: int,
        quant_config: ConfigLike | None = None,
        *,
        w13_bias: TensorT | None = None,
        w2_bias: TensorT | None = None,
        **options: Unpack[MoEOptions[TensorT]],
    ) -> Self:
        """This rank's share of all experts, quantized on their own device.

        Args:
            w13: `[E, 2I, H]` in torch and `[E, H, 2I]` in Paddle, with the gate first.
            w2: `[E, H, I]` in torch and `[E, I, H]` in Paddle.
            top_k: How many experts each token takes.
            quant_config: A scheme's name, a dict or a `QuantConfig`. Default: None, which keeps floats.
            w13_bias: `[E, 2I]`. Default: None.
            w2_bias: `[E, H]`. Default: None.
            **options: The constructor's keywords.

        Example:
            >>> w13 = randn(4, 128, 128)
            >>> w2 = randn(4, 64, 128) if ql.__name__.endswith("paddle") else randn(4, 128, 64)
            >>> ql.FusedMoE.from_float(w13, w2, 2, "wint8").intermediate_size
            64
        """
        framework = cls._framework
        check_tensor(framework, w13, "w13", FLOAT_DTYPES)
        check_tensor(framework, w2, "w2", FLOAT_DTYPES)
        shape, order = list(cast(Tensor, w2).shape), -1 if framework.transposed else 1
        if len(shape) != 3:
            raise ValueError(f"w2 must have three axes, the first for experts, got shape {shape}")
        count, (hidden, intermediate) = shape[0], shape[1:][::order]
        check_shape(w13, "w13, to match w2,", [count, *(2 * intermediate, hidden)[::order]])
        has_bias = w13_bias is not None or w2_bias is not None
        usual: Any = {
            "params_dtype": framework.dtype(w13),
            "device": framework.device(w13),
            "has_bias": has_bias,
        }
        layer = cls(count, top_k, hidden, intermediate, quant_config=quant_config, **usual | options)
        layer._load("w13_weight", w13)
        layer._load("w2_weight", w2)
        if has_bias or layer.has_bias:
            for name, bias, n in (("w13_bias", w13_bias, 2 * intermediate), ("w2_bias", w2_bias, hidden)):
                layer._load(name, np.zeros((count, n), np.float32) if bias is None else bias)
        layer.process_weights_after_loading()
        return layer

    @property
    def quant_config(self) -> QuantConfig | None:
        """How the experts are quantized, or None if they are not."""
        return self._sharded["w13_"].spec.config

    @property
    def method(self) -> Method:
        """How the layer is computed on its device, and why."""
        return self._sharded["w13_"].weight.method

    @property
    def expert_map(self) -> TensorT:
        """A copy, in int32: for each physical expert, its place on this rank or -1."""
        device = self._lazy.home(self._device) if self._device.platform == "meta" else self._device
        return to_tensor(self._framework, np.array(self._places, np.int32), device)

    @property
    def ep_group(self) -> Any:
        """The process group of expert parallelism. Set it again after opening a pickle."""
        return self._ep.handle

    @ep_group.setter
    def ep_group(self, handle: Any) -> None:
        self._ep = self._ep.joined(handle)

    def dequantized_weights(self) -> tuple[TensorT, TensorT]:
        """This rank's w13 and w2 in float32, with the axes that `from_float` takes."""
        self._finish_loading()
        return self._sharded["w13_"].weight.dequantize(), self._sharded["w2_"].weight.dequantize()

    def forward(
        self,
        x: Input[TensorT],
        router_logits: TensorT | None = None,
        *,
        topk_ids: TensorT | None = None,
        topk_weights: TensorT | None = None,
        input_ids: TensorT | None = None,
        out_dtype: Any = None,
    ) -> TensorT:
        """Routes each token, runs its experts and sums their results, as `[..., H]`.

        Give either `router_logits`, or both `topk_ids` and `topk_weights`.

        Args:
            x: `[..., H]` in the layer's dtype, or `(codes, scales)` from one of `functional`'s quantizers.
            router_logits: `[..., E]`, in any float dtype. Default: None.
            topk_ids: `[..., top_k]` in int32 or int64. An id out of range contributes nothing. Default: None.
            topk_weights: `[..., top_k]`, used as they are. Default: None.
            input_ids: `[...]`, the token ids for a `hash_indices_table`. Default: None.
            out_dtype: The result's dtype for `(codes, scales)`. Default: the layer's.
        """
        x, leading, dtype = self._accept(x, out_dtype)
        if not (topk_ids is None) == (topk_weights is None) == (router_logits is not None):
            raise ValueError("give either router_logits, or both topk_ids and topk_weights")
        routed = router_logits is not None
        ids, weights = topk_ids, topk_weights
        if routed:
            ids, weights = self._choose(x, leading, router_logits, input_ids, later=True)
        # Every rank runs them, as they may have collectives of their own.
        shared = None if self.shared_experts is None else self.shared_experts(x)
        addend = shared if self._adds_shared else self._in_place_of(shared)
        if self._tp.size > 1 or self._ep.size > 1:
            x, weights = self._on_every_rank(x), self._on_every_rank(weights)
        y = self._experts(x, ids, weights, addend, dtype, routed)
        if self.reduce_results:
            if self._tp.size > 1:
                y = self._tp.summed(y)
            if self._ep.size > 1:
                y = self._ep.summed(y)
        return y

    if TYPE_CHECKING:
        __call__ = forward

    def select_experts(
        self, x: Input[TensorT], router_logits: TensorT, input_ids: TensorT | None = None
    ) -> tuple[TensorT, TensorT]:
        """The `topk_weights` and `topk_ids` that a call would use, before any balancing or `log2phy`.

        Args:
            x: `[..., H]`, or `(codes, scales)`.
            router_logits: `[..., E]`.
            input_ids: `[...]`, the token ids for a `hash_indices_table`. Default: None.

        Returns:
            float32 weights and int32 ids, both `[..., top_k]`.
        """
        x, leading, _ = self._accept(x, None)
        ids, weights = self._choose(x, leading, router_logits, input_ids)
        return weights, ids

    def extra_repr(self) -> str:
        names = "num_experts", "top_k", "hidden_size", "intermediate_size", "activation", "tp_size", "ep_size"
        scheme = self.quant_config and self.quant_config.name
        described = [f"{name}={getattr(self, name)}" for name in names]
        return ", ".join([*described, f"quant_config={scheme}", f"method={self.method.name}"])

    def _gate(self) -> Gate:
        return Gate.of(self.activation, self.swiglu_limit)

    def _accept(self, x: Input[Tensor], out_dtype: Any) -> tuple[Input[Tensor], tuple[int, ...], str]:
        """Checks the layer and x. Gives x after autocast, its leading shape, and the result's dtype."""
        if self._pending or (
            self._log2phy is not None and not self._modes.tracing() and self._log2phy_changed()
        ):
            self.process_weights_after_loading()
        self._check_parameters()
        x = computed(x)
        framework, w13, dtype = self._framework, self._sharded["w13_"].weight, self._input_dtype
        tracing = False  # In a graph, the ops make the checks that need a device.
        if self._modes.any():
            (dtype, (x,)), tracing = follow_autocast(framework, self._modes, dtype, x), self._modes.tracing()
        if isinstance(x, tuple):
            if w13.config is None:
                raise TypeError(FLOATS_ONLY)
            dtype = dtype if out_dtype is None else framework.dtype_name(out_dtype)
            if not tracing:
                w13._stored_rows(x, dtype)
            return x, tuple(x[0].shape[:-1]), dtype
        check_tensor(framework, x, "x", [dtype])
        if not tracing:
            check_operands(framework, w13._device, w13.out_features, w13.in_features, x, None)
        check_out_dtype(framework, x, out_dtype)
        return x, tuple(x.shape[:-1]), dtype

    def _on_every_rank(self, operand: Any) -> Any:
        """Its gradient is the sum of all ranks' terms."""
        return self._ep.shared(self._tp.shared(operand))

    def _in_place_of(self, shared: Tensor | None) -> Tensor | None:
        """Zeros for shared experts that another rank adds. This rank's copy needs the gradient as well."""
        framework = self._framework
        if not (framework.needs_gradient(shared, None) and self._tp.is_joined and self._ep.is_joined):
            return None
        return framework.with_backward(
            lambda y: framework.ops.full(y.shape, 0, framework.dtype(y), y), lambda grad: [grad], shared
        )

    def _experts(
        self,
        x: Input[Tensor],
        ids: Tensor | Logits,
        weights: Tensor | None,
        addend: Tensor | None,
        dtype: str,
        routed: bool,
    ) -> Tensor:
        """This rank's part of the result, for logical ids. `routed` says that `_choose` gave them."""
        w13, w2 = self._sharded["w13_"].weight, self._sharded["w2_"].weight
        w13_bias, w2_bias = w13._extras.get("bias"), w2._extras.get("bias")
        if dtype != self._input_dtype:
            w13_bias = cast_floats(self._framework, self._modes, w13_bias, dtype)
            w2_bias = cast_floats(self._framework, self._modes, w2_bias, dtype)
        others = self.custom_routing_function, self.hash_indices_table, self._log2phy, self._expert_map
        mixture = Mixture(
            w13._with_bias(w13_bias),
            w2._with_bias(w2_bias if self._tp.rank == 0 else None),  # The ranks' sum must have it once.
            self._gate(),
            self.apply_router_weight_on_input,
            self.num_experts if self.enable_force_load_balance else 0,
            routed and all(other is None for other in others),
            self._log2phy,
            self._expert_map,
            w2._sources,
        )
        return self._mix(mixture, x, ids, weights, addend, dtype)

    def _mix(self, mixture: Mixture, *operands: Any) -> Tensor:
        if not self._mix_is_recorded(mixture, *operands):
            return mix(mixture, *operands)
        x, ids, weights, *rest = operands
        if isinstance(ids, Logits):  # The backward pass needs them.
            ids, weights = chosen(self._engine, ids, leading_shape(x))
        matrices = [sharded.weight._for_backward() for sharded in self._sharded.values()]
        return recorded_mix(mixture, matrices, x, ids, weights, *rest)

    def _mix_is_recorded(
        self, mixture: Mixture, x: Any, ids: Tensor, weights: Tensor, addend: Any, dtype: str
    ) -> bool:
        wants, biases = self._framework.needs_gradient, (mixture.w13.bias, mixture.w2.bias)
        return any(wants(operand, None) for operand in (x, weights, addend, *biases))
