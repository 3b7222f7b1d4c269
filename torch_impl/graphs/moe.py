"""The steps of `FusedMoE` as custom ops, which only graphs call."""

from typing import Any

import torch
from torch import Tensor

from qlayers._layers.moe.layer import refuse_gradient
from qlayers._ops.steps import Mixture, Router, choose, mix
from qlayers._weight.traced import borrowed_weight, read_traced
from shared_kernels.epilogue import Gate
from shared_kernels.mapping import Routing
from torch_impl.graphs.ops import FRAMEWORK, define, rows_like


def _route(
    logits: Tensor,
    input_ids: Tensor | None,
    bias: Tensor | None,
    by_token: Tensor | None,
    w13: list[Tensor],
    form: str,
    top_k: int,
    renormalize: bool,
    scoring: str,
    groups: int,
    top_groups: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    routing = Routing._make([top_k, renormalize, scoring, groups, top_groups, scale])
    engine = borrowed_weight(FRAMEWORK, form, w13)._engine
    ids, weights = choose(engine, Router(routing, bias, by_token), logits, input_ids)
    return ids.contiguous(), weights.contiguous()


def _fake_route(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    top_k = rest[5]
    return rows_like(logits, top_k, "int32"), rows_like(logits, top_k, "float32")


def _mix(
    x: list[Tensor],
    dtype: str,
    w13_form: str,
    w2_form: str,
    w13: list[Tensor],
    w2: list[Tensor],
    ids: Tensor,
    weights: Tensor,
    addend: Tensor | None,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    function: str,
    limit: float | None,
    weight_on_input: bool,
    balanced_over: int,
    all_local: bool,
    log2phy: Tensor | None,
    expert_map: Tensor | None,
) -> Tensor:
    first, second = borrowed_weight(FRAMEWORK, w13_form, w13), borrowed_weight(FRAMEWORK, w2_form, w2)
    experts = first._with_bias(w13_bias), second._with_bias(w2_bias)
    gate = Gate._make([function, torch.inf if limit is None else limit])
    mixture = Mixture(
        *experts, gate, weight_on_input, balanced_over, all_local, log2phy, expert_map, second._sources
    )
    return mix(mixture, tuple(x) if x[1:] else x[0], ids, weights, addend, dtype).contiguous()


def _fake_mix(x: list[Tensor], dtype: str, w13_form: str, w2_form: str, *rest: Any) -> Tensor:
    return rows_like(x[0], read_traced(FRAMEWORK, w2_form).spec.n, dtype)


def _copy(y: Tensor, inputs: list[Tensor]) -> Tensor:
    return y.clone()


def _refuse(grad: Tensor) -> Tensor:
    """A backward pass is traced with the forward one, and must raise only if it runs."""
    return refuse_gradient(grad)


_route_op, _mix_op = define("route", _route, _fake_route), define("mix_experts", _mix, _fake_mix)
_refuse_op = define("refuse_gradient", _refuse, lambda grad: grad.new_empty(()))
refusing_backward = define("refusing_backward", _copy, _copy)


def _keep_shapes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.likes = [(tensor.shape, tensor.dtype) for tensor in inputs[1]]


def _backward(ctx: Any, grad: Tensor) -> tuple[None, list[Tensor]]:
    refusal = _refuse_op(grad)
    return None, [refusal.to(dtype).expand(shape) for shape, dtype in ctx.likes]


torch.library.register_autograd(refusing_backward, _backward, setup_context=_keep_shapes)


def traced_route(
    stack: Any, router: Router, logits: Tensor, input_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    w13, form = stack._operands, stack._form
    with torch.no_grad():
        return _route_op(logits, input_ids, router.bias, router.by_token, w13, form, *router.routing)


def traced_mix(
    stacks: list[Any],
    mixture: Mixture,
    x: Any,
    ids: Tensor,
    weights: Tensor,
    addend: Tensor | None,
    dtype: str,
) -> Tensor:
    w13, w2, (function, limit), *options, _ = mixture
    given = [tensor for tensor in x if tensor is not None] if isinstance(x, tuple) else [x]
    held = *(stack._form for stack in stacks), *(stack._operands for stack in stacks)
    gate = function, None if limit == torch.inf else limit  # Inductor's code may have no name for inf.
    with torch.no_grad():
        return _mix_op(given, dtype, *held, ids, weights, addend, w13.bias, w2.bias, *gate, *options)
