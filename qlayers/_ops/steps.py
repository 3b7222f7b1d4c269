"""The two steps of a `FusedMoE` that run on the device. They know no layer, so a graph can hold them."""

from math import prod
from typing import NamedTuple

from qlayers._engines.engine import Engine, ExpertWeights, Logits
from qlayers._framework.protocol import Tensor, check_shape, check_tensor
from qlayers._ops import choices
from qlayers._ops.activations import quantized_rows
from qlayers._ops.moe import check_choices, moe_experts
from qlayers._ops.routing import chosen, route
from shared_kernels.epilogue import Gate
from shared_kernels.formats import FLOAT_DTYPES
from shared_kernels.mapping import Routing

INTEGERS = "int32", "int64"


class Router(NamedTuple):
    routing: Routing
    bias: Tensor | None
    by_token: Tensor | None  # a table of each token's experts


class Mixture(NamedTuple):
    """A rank's experts."""

    w13: ExpertWeights
    w2: ExpertWeights
    gate: Gate
    weight_on_input: bool
    balanced_over: int  # this many experts take the tokens in turn, whatever was chosen; or 0
    all_local: bool  # every id has a place
    log2phy: Tensor | None
    expert_map: Tensor | None
    columns: Tensor | None


def choose(engine: Engine, router: Router, logits: Tensor, input_ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """Logical ids and their weights."""
    framework, device = engine.framework, engine.device
    if router.by_token is not None:
        check_tensor(framework, logits, "router_logits", FLOAT_DTYPES, device)
        check_tensor(framework, router.by_token, "hash_indices_table", INTEGERS, device)
        if input_ids is None:
            raise ValueError("a layer with a hash_indices_table needs input_ids")
        check_tensor(framework, input_ids, "input_ids", INTEGERS, device)
        check_shape(input_ids, "input_ids", logits.shape[:-1])
        if 0 not in logits.shape:
            return choices.by_token(framework, router.by_token, input_ids, logits, router.routing)
    return route(engine, logits, router.routing, router.bias)


def mix(
    mixture: Mixture,
    x: Tensor | tuple[Tensor, ...],
    ids: Tensor | Logits,
    weights: Tensor | None,
    addend: Tensor | None,
    dtype: str,
) -> Tensor:
    """The rank's part of the result, for logical ids and their weights, or for `Logits` in place of both."""
    engine = mixture.w13.engine
    framework, leading = engine.framework, leading_shape(x)
    remaps = mixture.balanced_over or mixture.log2phy is not None
    if isinstance(ids, Logits) and (remaps or isinstance(x, tuple)):
        ids, weights = chosen(engine, ids, leading)
    if remaps:
        check_choices(engine, leading, ids, weights)
        ids = physical_ids(mixture, ids)
    if isinstance(x, tuple):
        check_choices(engine, leading, ids, weights)
        x = quantized_rows(engine, x, dtype)
        ids, weights, addend = (_as_rows(engine, tensor) for tensor in (ids, weights, addend))
    y = moe_experts(
        x,
        ids,
        weights,
        mixture.w13,
        mixture.w2,
        mixture.gate,
        expert_map=mixture.expert_map,
        weight_on_input=mixture.weight_on_input,
        addend=addend,
        columns=mixture.columns,
        all_local=mixture.all_local,
    )
    return y if y.ndim == len(leading) + 1 else framework.reshape(y, (*leading, y.shape[-1]))


def leading_shape(x: Tensor | tuple[Tensor, ...]) -> tuple[int, ...]:
    return tuple((x[0] if isinstance(x, tuple) else x).shape[:-1])


def physical_ids(mixture: Mixture, ids: Tensor) -> Tensor:
    """Logical ids after balancing and `log2phy`."""
    engine = mixture.w13.engine
    if 0 in ids.shape:
        return ids
    if mixture.balanced_over:
        ids = choices.balanced(engine.framework, ids, mixture.balanced_over)
    if mixture.log2phy is not None:
        check_tensor(engine.framework, mixture.log2phy, "log2phy", INTEGERS, engine.device)
        ids = choices.physical(engine.framework, ids, mixture.log2phy)
    return ids


def _as_rows(engine: Engine, tensor: Tensor) -> Tensor:
    if tensor is None:
        return None
    return engine.framework.reshape(tensor, (prod(tensor.shape[:-1]), tensor.shape[-1]))
