"""How a `FusedMoE` chooses each token's experts."""

from collections.abc import Callable
from typing import Any, ClassVar

from qlayers._engines.engine import Engine
from qlayers._framework.modes import Modes
from qlayers._framework.protocol import Framework, Tensor, check_shape, check_tensor
from qlayers._ops.routing import check_routing
from qlayers._ops.steps import INTEGERS, Router, choose
from shared_kernels.formats import FLOAT_DTYPES
from shared_kernels.mapping import Routing

# Kept as they were given, so that their owner can load or change them later.
TABLES = "e_score_correction_bias", "hash_indices_table", "log2phy"


class RoutingMixin:
    """The options are plain attributes, which may be changed between calls."""

    _framework: ClassVar[Framework]
    _modes: ClassVar[Modes]
    num_experts: int
    top_k: int
    renormalize: bool
    scoring_func: Any
    use_grouped_topk: bool
    num_expert_group: Any
    topk_group: Any
    routed_scaling_factor: float
    custom_routing_function: Callable[..., tuple[Tensor, Tensor]] | None
    enable_force_load_balance: bool
    e_score_correction_bias: Tensor | None
    hash_indices_table: Tensor | None
    log2phy: Tensor | None

    def _routing(self) -> Routing:
        groups, best = (self.num_expert_group, self.topk_group) if self.use_grouped_topk else (1, 1)
        return Routing(
            self.top_k, self.renormalize, self.scoring_func, groups, best, self.routed_scaling_factor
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
            if self.use_grouped_topk or any(getattr(self, name) is not None for name in TABLES[:2]):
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
        self, engine: Engine, x: Any, leading: tuple[int, ...], logits: Tensor, input_ids: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Logical ids and their weights."""
        device = None if self._modes.tracing() else engine.device
        check_tensor(self._framework, logits, "router_logits", FLOAT_DTYPES, device)
        check_shape(logits, "router_logits", [*leading, self.num_experts])
        if self.custom_routing_function is None:
            if self.hash_indices_table is not None:
                self._check_token_table()
            router = Router(self._routing(), self.e_score_correction_bias, self.hash_indices_table)
            return self._route(engine, router, logits, input_ids)
        weights, ids = self.custom_routing_function(
            hidden_states=x, gating_output=logits, topk=self.top_k, renormalize=self.renormalize
        )
        check_tensor(self._framework, weights, "custom_routing_function's first result", FLOAT_DTYPES)
        if self.routed_scaling_factor != 1:
            weights = self._framework.ops.cast(weights, "float32") * self.routed_scaling_factor
        return ids, weights

    def _route(self, engine: Engine, router: Router, *operands: Tensor | None) -> tuple[Tensor, Tensor]:
        return choose(engine, router, *operands)
