"""The steps of `FusedMoE` as custom ops, which only graphs call."""

from typing import Any

import torch
from torch import Tensor

from qlayers._engines.engine import ExpertWeights
from qlayers._layers.moe.forward import NO_GRADIENT
from qlayers._ops.steps import Mixture, Router, choose, mix
from qlayers._weight.borrowed import borrowed_experts
from qlayers._weight.traced import read_traced
from shared_kernels.epilogue import Gate
from shared_kernels.mapping import Routing
from torch_impl.graphs.ops import FRAMEWORK, define, rows_like


def _experts(tensors: list[Tensor], form: str, gated: bool) -> ExpertWeights:
    return borrowed_experts(FRAMEWORK, form, gated, tensors, tensors[0].data_ptr())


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
    ids, weights = choose(
        _experts(w13, form, True).engine, Router(routing, bias, by_token), logits, input_ids
    )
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
    w13_scale: Tensor | None,
    w2_bias: Tensor | None,
    w2_scale: Tensor | None,
    function: str,
    limit: float | None,
    weight_on_input: bool,
    balanced_over: int,
    all_local: bool,
    log2phy: Tensor | None,
    expert_map: Tensor | None,
    columns: Tensor | None,
) -> Tensor:
    first = _experts(w13, w13_form, True)._replace(bias=w13_bias, input_scale=w13_scale)
    second = _experts(w2, w2_form, False)._replace(bias=w2_bias, input_scale=w2_scale)
    gate = Gate._make([function, torch.inf if limit is None else limit])
    mixture = Mixture(
        first, second, gate, weight_on_input, balanced_over, all_local, log2phy, expert_map, columns
    )
    return mix(mixture, tuple(x) if x[1:] else x[0], ids, weights, addend, dtype).contiguous()


def _fake_mix(x: list[Tensor], dtype: str, w13_form: str, w2_form: str, *rest: Any) -> Tensor:
    return rows_like(x[0], read_traced(FRAMEWORK, w2_form).spec.n, dtype)


def _copy(y: Tensor, inputs: list[Tensor]) -> Tensor:
    return y.clone()


def _refuse(grad: Tensor) -> Tensor:
    """A backward pass is traced with the forward one, and must raise only if it runs."""
    raise NotImplementedError(NO_GRADIENT)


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
    w13 = stack.resident.present()
    with torch.no_grad():
        return _route_op(logits, input_ids, router.bias, router.by_token, w13, stack.form, *router.routing)


def traced_mix(
    forms: list[str],
    mixture: Mixture,
    x: Any,
    ids: Tensor,
    weights: Tensor,
    addend: Tensor | None,
    dtype: str,
) -> Tensor:
    w13, w2, (function, limit), *options = mixture
    given = [tensor for tensor in x if tensor is not None] if isinstance(x, tuple) else [x]
    stacks, beside = (w13.resident.present(), w2.resident.present()), (*w13[2:], *w2[2:])
    gate = function, None if limit == torch.inf else limit  # Inductor's code may have no name for inf.
    with torch.no_grad():
        return _mix_op(given, dtype, *forms, *stacks, ids, weights, addend, *beside, *gate, *options)
