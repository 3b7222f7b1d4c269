"""The steps of `FusedMoE` as custom ops, which only graphs call."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from qlayers._ops.moe_backward import mix_gradients, routing_gradient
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
    return ids.contiguous(), weights.contiguous().detach()


def _fake_route(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    top_k = rest[5]
    return rows_like(logits, top_k, "int32"), rows_like(logits, top_k, "float32")


def _route_gradient(
    grad: Tensor, logits: Tensor, ids: Tensor, renormalize: bool, scoring: str, scale: float
) -> Tensor:
    routing = Routing._make([ids.shape[-1], renormalize, scoring, 1, 1, scale])
    return routing_gradient(FRAMEWORK, routing, logits, ids, grad).contiguous()


def _rebuilt(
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
) -> tuple[Any, ...]:
    """The experts' two matrices and `mix`'s arguments, from the flat ones of an op."""
    first, second = borrowed_weight(FRAMEWORK, w13_form, w13), borrowed_weight(FRAMEWORK, w2_form, w2)
    experts = first._with_bias(w13_bias), second._with_bias(w2_bias)
    gate = Gate._make([function, torch.inf if limit is None else limit])
    mixture = Mixture(
        *experts, gate, weight_on_input, balanced_over, all_local, log2phy, expert_map, second._sources
    )
    matrices = first._dequantize, second._dequantize
    return matrices, mixture, tuple(x) if x[1:] else x[0], ids, weights, addend, dtype


def _flat(run: Callable[..., Any]) -> Callable[..., Any]:
    """An op's function with the arguments of `_rebuilt`, whose results `run` takes."""

    def call(*arguments: Any) -> Any:
        return run(*_rebuilt(*arguments))

    returns = signature(run).return_annotation
    call.__signature__ = signature(_rebuilt).replace(return_annotation=returns)  # type: ignore[attr-defined]
    return call


@_flat
def _mix(matrices: Any, *operands: Any) -> Tensor:
    return mix(*operands).contiguous().detach()  # A view could not change in place.


@_flat
def _mix_gradients(
    matrices: Any, mixture: Mixture, x: Any, ids: Tensor, weights: Tensor, grad: Tensor, dtype: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result's gradient comes in the addend's place."""
    return tree_map(Tensor.contiguous, (*mix_gradients(mixture, matrices, x, ids, weights, grad),))


def _fake_mix(x: list[Tensor], dtype: str, w13_form: str, w2_form: str, *rest: Any) -> Tensor:
    return rows_like(x[0], read_traced(FRAMEWORK, w2_form).spec.n, dtype)


def _fake_mix_gradients(x: list[Tensor], dtype: str, w13_form: str, *rest: Any) -> tuple[Tensor, ...]:
    (weights, grad), spec = rest[4:6], read_traced(FRAMEWORK, w13_form).spec
    biases = (grad.new_empty(spec.experts, width) for width in (spec.n, spec.k))
    return grad.new_empty(grad.shape), weights.new_empty(weights.shape), *biases


_route_op, _mix_op = define("route", _route, _fake_route), define("mix_experts", _mix, _fake_mix)
_recorded_route = define("recorded_route", _route, _fake_route)
_recorded_mix = define("recorded_mix_experts", _mix, _fake_mix)
_route_gradient_op = define("route_gradient", _route_gradient, lambda _, x, *rest: x.new_empty(x.shape))
_mix_gradients_op = define("mix_gradients", _mix_gradients, _fake_mix_gradients)
_WEIGHTS, _ADDEND, _W13_BIAS, _W2_BIAS = range(7, 11)  # their places among `_rebuilt`'s arguments


def _keep_route(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *_, renormalize, scoring, _, _, scale = inputs
    ctx.options, ctx.nones = (renormalize, scoring, scale), _nones(inputs)
    ctx.save_for_backward(inputs[0], output[0].clone())  # The caller may map its ids in place.


def _route_backward(ctx: Any, _: Any, grad: Tensor) -> tuple[Any, ...]:
    return _route_gradient_op(grad, *ctx.saved_tensors, *ctx.options), *ctx.nones[1:]


def _keep_mix(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    leaves, ctx.layout = tree_flatten([*inputs[:_ADDEND], None, *inputs[_ADDEND + 1 :]])
    ctx.others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))


def _mix_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    leaves = [other if t is None else t for t, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
    inputs = tree_unflatten(leaves, ctx.layout)
    inputs[_ADDEND], grads = grad, _nones(inputs)
    x, weights, w13_bias, w2_bias = _mix_gradients_op(*inputs)
    for place, found in (_WEIGHTS, weights), (_ADDEND, grad), (_W13_BIAS, w13_bias), (_W2_BIAS, w2_bias):
        grads[place] = found if ctx.needs_input_grad[place] else None
    return grads[0] if inputs[0][1:] else [x], *grads[1:]


def _nones(inputs: Any) -> list[Any]:
    return tree_map(lambda _: None, list(inputs))


torch.library.register_autograd(_recorded_route, _route_backward, setup_context=_keep_route)
torch.library.register_autograd(_recorded_mix, _mix_backward, setup_context=_keep_mix)


def traced_route(
    stack: Any, router: Router, logits: Tensor, input_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    w13, form, recorded = stack._operands, stack._form, FRAMEWORK.needs_gradient(logits, None)
    op = _recorded_route if recorded else _route_op
    with torch.set_grad_enabled(recorded):
        return op(logits, input_ids, router.bias, router.by_token, w13, form, *router.routing)


def traced_mix(
    stacks: list[Any],
    recorded: bool,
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
    op = _recorded_mix if recorded else _mix_op
    with torch.set_grad_enabled(recorded):
        return op(given, dtype, *held, ids, weights, addend, w13.bias, w2.bias, *gate, *options)
