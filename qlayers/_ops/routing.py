"""MoE's router: logits to experts and their weights."""

from math import isfinite, prod

from qlayers._engines.engine import Engine, Logits, dense
from qlayers._framework.protocol import Tensor, check_shape, check_tensor
from shared_kernels.formats import FLOAT_DTYPES
from shared_kernels.mapping import Routing


def route(
    engine: Engine, logits: Tensor, routing: Routing, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """int32 ids and float32 weights, both `[..., top_k]`, for logits `[..., experts]`. See `Routing`.

    `engine` is any of the layer's. The correction `bias` is `[experts]`, and is cast unless float32.
    """
    return chosen(engine, checked_logits(engine, logits, routing, bias), tuple(logits.shape[:-1]))


def chosen(engine: Engine, logits: Logits, leading: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The ids and weights that `logits` stand for, as `[*leading, top_k]`."""
    framework, device, shape = engine.framework, engine.device, (*leading, logits.routing.top_k)
    if 0 in shape:
        return framework.empty(shape, "int32", device), framework.empty(shape, "float32", device)
    ids, weights = engine.dispatcher.route(*logits)
    if len(leading) == 1:
        return ids, weights
    return framework.reshape(ids, shape), framework.reshape(weights, shape)


def checked_logits(engine: Engine, logits: Tensor, routing: Routing, bias: Tensor | None) -> Logits:
    """`route`'s arguments as a dispatcher takes them."""
    framework, device = engine.framework, engine.device
    check_tensor(framework, logits, "router_logits", FLOAT_DTYPES, device)
    if not len(logits.shape):
        raise ValueError("router_logits must have shape [..., experts], got []")
    *leading, experts = logits.shape
    check_routing(routing, experts)
    if bias is not None:
        check_tensor(framework, bias, "e_score_correction_bias", FLOAT_DTYPES, device)
        check_shape(bias, "e_score_correction_bias", [experts])
        bias = dense(framework, bias, "float32")
    if len(leading) != 1 and 0 not in leading:
        logits = framework.reshape(logits, (prod(leading), experts))
    return Logits(routing, logits, bias)


def check_routing(routing: Routing, experts: int) -> None:
    """A layer can call this when it is made."""
    top_k, _, scoring, groups, top_groups, scale = routing
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring_func must be 'softmax' or 'sigmoid', got {scoring!r}")
    if groups < 1 or experts % groups:
        raise ValueError(f"num_expert_group must divide the {experts} experts, got {groups}")
    if not 1 <= top_groups <= groups:
        raise ValueError(f"topk_group must be from 1 to {groups}, got {top_groups}")
    eligible = experts // groups * top_groups
    if not 1 <= top_k <= eligible:
        raise ValueError(f"top_k must be from 1 to the {eligible} experts that can be chosen, got {top_k}")
    if not isfinite(scale):
        raise ValueError(f"routed_scaling_factor must be finite, got {scale}")
