"""What a call of `FusedMoE` does: `_route`, `_experts`, and then the sums over ranks."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, ClassVar

from qlayers._engines.engine import Engine, check_operands
from qlayers._framework.modes import follow_autocast
from qlayers._framework.protocol import Module, Tensor, check_tensor
from qlayers._layers.linear import check_out_dtype
from qlayers._layers.moe.placement import naming_ep
from qlayers._layers.moe.routing import RoutingMixin
from qlayers._layers.moe.state import ExpertStateMixin
from qlayers._ops.activations import quantized_rows
from qlayers._ops.steps import Mixture, mix
from qlayers._sharding.group import Group
from shared_kernels.epilogue import Gate

Input = Tensor | tuple[Tensor, ...]
NO_GRADIENT = "FusedMoE has no backward pass; detach its inputs, or keep the experts in a float module"
_GPT_OSS_LIMIT = 7.0


class ForwardMixin(RoutingMixin, ExpertStateMixin):
    # Gives the result of a function, recorded so that a backward pass to any of the tensors raises.
    _refusing_backward: ClassVar[Callable[..., Tensor]]
    _tp: Group
    _ep: Group
    _adds_shared: bool
    activation: str
    swiglu_limit: float | None
    apply_router_weight_on_input: bool
    reduce_results: bool
    shared_experts: Module | None

    def forward(
        self,
        x: Input,
        router_logits: Tensor | None = None,
        *,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        input_ids: Tensor | None = None,
        out_dtype: Any = None,
    ) -> Tensor:
        """x is `[..., H]`, or `(codes, scales)`. Give `router_logits`, or `topk_ids` and `topk_weights`."""
        x, leading, dtype = self._accept(x, out_dtype)
        if not (topk_ids is None) == (topk_weights is None) == (router_logits is not None):
            raise ValueError("give either router_logits, or both topk_ids and topk_weights")
        routed = router_logits is not None
        if routed:
            topk_ids, topk_weights = self._choose(self._engine, x, leading, router_logits, input_ids)
        # Every rank runs them, as they may have collectives of their own.
        shared = None if self.shared_experts is None else self.shared_experts(x)
        addend = shared if self._adds_shared else None
        compute = partial(self._experts, x, topk_ids, topk_weights, addend, dtype, routed)
        inputs = *(x if isinstance(x, tuple) else [x]), router_logits, topk_weights, shared
        y = self._guarded(compute, *inputs, *self._registered.values())
        if self.reduce_results:
            if self._tp.size > 1:
                y = self._tp.summed(y)
            if self._ep.size > 1:
                with naming_ep():
                    y = self._ep.summed(y)
        return y

    def select_experts(
        self, x: Input, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The `topk_weights` and `topk_ids` that `forward` would use, before any balancing or `log2phy`."""
        x, leading, _ = self._accept(x, None)
        ids, weights = self._choose(self._engine, x, leading, router_logits, input_ids)
        if self.custom_routing_function is None:
            weights = self._guarded(partial(self._framework.copy, weights), router_logits)
        return weights, ids

    @property
    def _engine(self) -> Engine:
        return self._projections["w13_"].stack.engine

    def _gate(self) -> Gate:
        function: Any = self.activation
        usual = _GPT_OSS_LIMIT if function == "swigluoai" else inf
        return Gate(function, usual if self.swiglu_limit is None else float(self.swiglu_limit))

    def _accept(self, x: Input, out_dtype: Any) -> tuple[Input, tuple[int, ...], str]:
        """Checks the layer and x. Gives x after autocast, its leading shape, and the result's dtype."""
        if self._pending:
            self.process_weights_after_loading()
        self._check_parameters()
        framework, spec = self._framework, self._projections["w13_"].spec
        dtype, tracing = spec.dtype, False  # In a graph, the ops make the checks that need a device.
        if self._modes.any():
            (dtype, (x,)), tracing = follow_autocast(framework, self._modes, dtype, x), self._modes.tracing()
        if isinstance(x, tuple):
            if spec.config is None:
                raise TypeError("an unquantized layer takes float activations, not (codes, scales)")
            dtype = dtype if out_dtype is None else framework.dtype_name(out_dtype)
            if not tracing:
                quantized_rows(self._engine, x, dtype)
            return x, tuple(x[0].shape[:-1]), dtype
        check_tensor(framework, x, "x", [dtype])
        if not tracing:
            check_operands(framework, self._device, spec.n, spec.k, x, None)
        check_out_dtype(framework, x, out_dtype)
        return x, tuple(x.shape[:-1]), dtype

    def _guarded(self, compute: Callable[[], Tensor], *inputs: Tensor | None) -> Tensor:
        """A model may run with gradients on, so only a backward pass is refused."""
        wanting = [tensor for tensor in inputs if self._framework.needs_gradient(tensor, None)]
        return type(self)._refusing_backward(compute, *wanting) if wanting else compute()

    def _experts(
        self, x: Input, ids: Tensor, weights: Tensor, addend: Tensor | None, dtype: str, routed: bool
    ) -> Tensor:
        """This rank's part of the result, for logical ids. `routed` says that `_choose` gave them."""
        w13, w2 = self._projections.values()
        others = self.custom_routing_function, self.hash_indices_table, self.log2phy, self._expert_map
        mixture = Mixture(
            w13.weights(dtype),
            w2.weights(dtype, with_bias=self._tp.rank == 0),  # so that the ranks' sum has it once
            self._gate(),
            self.apply_router_weight_on_input,
            self.num_experts if self.enable_force_load_balance else 0,
            routed and all(other is None for other in others),
            self.log2phy,
            self._expert_map,
            w2.stack.columns,
        )
        return self._mix(mixture, x, ids, weights, addend, dtype)

    def _mix(self, mixture: Mixture, *operands: Any) -> Tensor:
        return mix(mixture, *operands)
