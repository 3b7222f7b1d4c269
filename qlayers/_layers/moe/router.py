"""How a `FusedMoE` chooses experts: its routing options, their checks, and the step that applies them."""

from collections.abc import Callable
from typing import Any

from qlayers._engines.engine import Engine
from qlayers._framework.protocol import Tensor, check_shape, check_tensor
from qlayers._layers.moe.loading import ExpertLoadingMixin
from qlayers._layers.moe.tables import SAVED_TABLES, TABLES
from qlayers._ops.moe_backward import recorded_choose
from qlayers._ops.routing import check_routing, checked_logits
from qlayers._ops.steps import INTEGERS, Router, choose
from shared_kernels.formats import FLOAT_DTYPES
from shared_kernels.mapping import Routing


class RouterMixin(ExpertLoadingMixin):
    top_k: int
    renormalize: bool
    scoring_func: Any
    use_grouped_topk: bool
    num_expert_group: int | None
    topk_group: int | None
    routed_scaling_factor: float
    custom_routing_function: Callable[..., tuple[Tensor, Tensor]] | None

    @property
    def _engine(self) -> Engine:
        return self._sharded["w13_"].weight._engine

    def _routing(self) -> Routing:
        groups: Any = (self.num_expert_group, self.topk_group) if self.use_grouped_topk else (1, 1)
        return Routing(
            self.top_k, self.renormalize, self.scoring_func, groups[0], groups[1], self.routed_scaling_factor
        )

    def _check_options(self) -> None:
        if self.use_grouped_topk and None in (self.num_expert_group, self.topk_group):
            raise ValueError("use_grouped_topk needs num_expert_group and topk_group")
        if not self.use_grouped_topk and self.num_expert_group != self.topk_group:
            raise ValueError("num_expert_group and topk_group need use_grouped_topk=True")
        check_routing(self._routing(), self.num_experts)
        if self.custom_routing_function is not None:
            if not callable(self.custom_routing_function):
                raise TypeError(
                    f"custom_routing_function must be callable, got {self.custom_routing_function!r}"
                )
            if self.use_grouped_topk or any(getattr(self, name) is not None for name in SAVED_TABLES):
                raise ValueError(
                    f"custom_routing_function chooses the experts, so use_grouped_topk, {TABLES[0]} "
                    f"and {TABLES[1]} would have no effect"
                )
        if (bias := self.e_score_correction_bias) is not None:
            check_tensor(self._framework, bias, "e_score_correction_bias", FLOAT_DTYPES)
            check_shape(bias, "e_score_correction_bias", [self.num_experts])
        if self.hash_indices_table is not None:
            self._check_token_table()

    def _check_token_table(self) -> None:
        table: Tensor = self.hash_indices_table
        check_tensor(self._framework, table, "hash_indices_table", INTEGERS)
        if list(table.shape[1:]) != [self.top_k] or not table.shape[0]:
            raise ValueError(
                f"hash_indices_table must have shape [vocabulary, {self.top_k}], got {list(table.shape)}"
            )

    def _choose(
        self, x: Any, leading: tuple[int, ...], logits: Tensor, input_ids: Tensor | None, later: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Logical ids and their weights. With `later` they may be `Logits` and None, as `mix` takes them."""
        engine, tracing = self._engine, self._modes.tracing()
        device = None if tracing else engine.device
        check_tensor(self._framework, logits, "router_logits", FLOAT_DTYPES, device)
        check_shape(logits, "router_logits", [*leading, self.num_experts])
        if self.custom_routing_function is None:
            if self.hash_indices_table is not None:
                self._check_token_table()
            router = Router(self._routing(), *self._router_tables())
            if (
                later
                and router.by_token is None
                and not (tracing or self._framework.needs_gradient(logits, None))
            ):
                return checked_logits(engine, logits, router.routing, router.bias), None
            return self._route(engine, router, logits, input_ids)
        weights, ids = self.custom_routing_function(
            hidden_states=x, gating_output=logits, topk=self.top_k, renormalize=self.renormalize
        )
        check_tensor(self._framework, weights, "custom_routing_function's first result", FLOAT_DTYPES)
        if self.routed_scaling_factor != 1:
            weights = self._framework.ops.cast(weights, "float32") * self.routed_scaling_factor
        return ids, weights

    def _route(
        self, engine: Engine, router: Router, logits: Tensor, input_ids: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """A framework may put this step and `_mix` in a graph."""
        step = recorded_choose if self._framework.needs_gradient(logits, None) else choose
        return step(engine, router, logits, input_ids)
