"""The products as custom ops, which only graphs call. Each takes a weight's tensors and its form."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from qlayers._engines.engine import Norm
from qlayers._layers.mot_matmul import Expert, routed_linear
from qlayers._weight.engine import EngineWeight
from qlayers._weight.products import Products
from qlayers._weight.spec import INVARIANT_MARK, WeightSpec
from qlayers._weight.traced import borrowed_weight, read_traced, whole_form
from shared_kernels.epilogue import Gate
from torch_impl.graphs.ops import FRAMEWORK, define, rows_like, surely_at_most


def _weight(tensors: list[Tensor], form: str) -> EngineWeight:
    return borrowed_weight(FRAMEWORK, form, tensors)


def _outputs(form: str) -> int:
    return read_traced(FRAMEWORK, form).spec.n


def _linear(
    x: Tensor, bias: Tensor | None, scales: list[Tensor], dtype: str, weight: list[Tensor], form: str
) -> Tensor:
    """With `scales`, x is codes."""
    held = _weight(weight, form)
    return held._quantized_linear((x, *scales), bias, dtype) if scales else held._linear(x, bias)


def _fake_linear(x: Tensor, *rest: Any) -> Tensor:
    return rows_like(x, _outputs(rest[-1]), rest[2])


def _gated_linear(
    x: Tensor, bias: Tensor | None, function: str, limit: float, weight: list[Tensor], form: str
) -> Tensor:
    return _weight(weight, form)._gated_linear(x, bias, Gate(function, limit))  # type: ignore[arg-type]


def _normed_linear(
    x: Tensor,
    bias: Tensor | None,
    gain: Tensor,
    eps: float,
    function: str,
    limit: float,
    weight: list[Tensor],
    form: str,
) -> Tensor:
    """With no `function` there is no gate."""
    gate = Gate(function, limit) if function else None  # type: ignore[arg-type]
    return _weight(weight, form)._normed_linear(x, bias, Norm(gain, eps), gate).contiguous()


def _fake_normed_linear(x: Tensor, *rest: Any) -> Tensor:
    return rows_like(x, _outputs(rest[-1]) // (2 if rest[3] else 1))


def _residual_linear(
    x: Tensor, bias: Tensor | None, residual: Tensor, weight: list[Tensor], form: str
) -> Tensor:
    return _weight(weight, form)._residual_linear(x, bias, residual).contiguous()


def _routed(
    x: Tensor,
    text_bias: Tensor | None,
    vae_bias: Tensor | None,
    scales: list[Tensor],
    dtype: str,
    lists: list[Tensor],
    text: list[Tensor],
    vae: list[Tensor],
    text_form: str,
    vae_form: str,
) -> tuple[Tensor, Tensor]:
    experts = Expert(_weight(text, text_form), text_bias), Expert(_weight(vae, vae_form), vae_bias)
    y, ids = routed_linear((x, *scales) if scales else x, (lists[0], lists[1]), *experts, dtype)
    return y.contiguous(), ids.contiguous()


def _fake_routed(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return rows_like(x, _outputs(rest[-1]), rest[3]), x.new_empty(x.shape[:-1], dtype=torch.int32)


def _dequantize(weight: list[Tensor], form: str, dtype: str) -> Tensor:
    return _weight(weight, form)._dequantize(dtype).contiguous()


def _fake_dequantize(weight: list[Tensor], form: str, dtype: str) -> Tensor:
    spec = read_traced(FRAMEWORK, form).spec
    return weight[0].new_empty((spec.n, spec.k), dtype=getattr(torch, dtype))


def _input_gradient(grad: Tensor, weight: list[Tensor], form: str) -> Tensor:
    """One op, or a compiler would dequantize in the forward pass and keep every float weight."""
    with FRAMEWORK.ops.scope(grad):
        return (grad @ _weight(weight, form)._dequantize(FRAMEWORK.dtype(grad))).contiguous()


linear = define("linear", _linear, _fake_linear)
recorded_linear = define("recorded_linear", _linear, _fake_linear)
gated_linear = define("gated_linear", _gated_linear, lambda x, *rest: rows_like(x, _outputs(rest[-1]) // 2))
normed_linear = define("normed_linear", _normed_linear, _fake_normed_linear)
residual_linear = define(
    "residual_linear", _residual_linear, lambda x, *rest: rows_like(x, _outputs(rest[-1]))
)
routed = define("routed_linear", _routed, _fake_routed)
recorded_routed = define("recorded_routed_linear", _routed, _fake_routed)
dequantize = define("dequantize", _dequantize, _fake_dequantize)
input_gradient = define(
    "input_gradient",
    _input_gradient,
    lambda grad, weight, form: rows_like(grad, read_traced(FRAMEWORK, form).spec.k),
)


def _keep_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *_, weight, ctx.form = inputs
    ctx.save_for_backward(*weight)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    weight, (for_x, for_bias) = list(ctx.saved_tensors), ctx.needs_input_grad[:2]
    grad_x = input_gradient(grad, weight, ctx.form) if for_x else None
    return grad_x, _over_tokens(grad) if for_bias else None, [], None, [None] * len(weight), None


def _keep_routed(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    text, vae, *ctx.forms = inputs[6:]
    ctx.text_count = len(text)
    ctx.save_for_backward(output[1], *text, *vae)


def _routed_backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Any, ...]:
    (ids, *tensors), (for_x, *for_biases) = ctx.saved_tensors, ctx.needs_input_grad[:3]
    weights = tensors[: ctx.text_count], tensors[ctx.text_count :]
    grads = [grad.where((ids == expert).unsqueeze(-1), 0) for expert in range(2)]
    grad_x = sum(map(input_gradient, grads, weights, ctx.forms)) if for_x else None
    biases = [_over_tokens(own) if wanted else None for own, wanted in zip(grads, for_biases, strict=True)]
    return grad_x, *biases, [], None, [None] * 2, *([None] * len(weight) for weight in weights), None, None


def _over_tokens(grad: Tensor) -> Tensor:
    return grad.reshape(-1, grad.shape[-1]).sum(0)


torch.library.register_autograd(recorded_linear, _linear_backward, setup_context=_keep_linear)
torch.library.register_autograd(recorded_routed, _routed_backward, setup_context=_keep_routed)


class TracedWeight(Products):
    """Stands for a weight while a graph is traced."""

    _framework = FRAMEWORK

    def __init__(self, weight: Any) -> None:
        self._held = weight

    @property
    def _is_invariant(self) -> bool:
        return (self._held._form or "").endswith(INVARIANT_MARK)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = self._held
        if weight._form is None:
            return weight._float_product(x, bias)
        op = recorded_linear if FRAMEWORK.needs_gradient(x, bias) else linear
        return op(x, bias, [], FRAMEWORK.dtype(x), weight._operands, weight._form)

    def _gated_linear(self, x: Tensor, bias: Tensor | None, gate: Gate) -> Tensor:
        weight = self._held
        if weight._form is None or FRAMEWORK.needs_gradient(x, bias):
            return super()._gated_linear(x, bias, gate)
        return gated_linear(x, bias, gate.function, gate.limit, weight._operands, weight._form)

    def _fused_linear(
        self, x: Tensor, bias: Tensor | None, norm: Norm | None, gate: Gate | None, residual: Tensor | None
    ) -> Tensor | None:
        weight = self._held
        other: Any = residual if norm is None else norm.gain
        if weight._form is None or FRAMEWORK.needs_gradient(x, bias) or FRAMEWORK.needs_gradient(other, None):
            return None
        if norm is not None:
            function, limit = ("", 0.0) if gate is None else gate
            return normed_linear(x, bias, *norm, function, limit, weight._operands, weight._form)
        # Where no kernel adds it, the compiler may join the add to what follows.
        most = weight._residual_tokens
        if other.dtype != x.dtype or not (most and surely_at_most(prod(x.shape[:-1]), most)):
            return None
        return residual_linear(x, bias, other, weight._operands, weight._form)

    def _quantized_linear(self, x: tuple[Tensor, ...], bias: Tensor | None, dtype: str) -> Tensor:
        weight = self._held
        if weight._form is None:
            return weight._quantized_linear(x, bias, dtype)  # which raises
        with torch.no_grad():
            return linear(
                x[0], bias, [t for t in x[1:] if t is not None], dtype, weight._operands, weight._form
            )


class Operands:
    """A weight that a compiler has taken apart. Its tensors may be fake, so only ops use them."""

    def __init__(self, operands: list[Tensor], form: str, residual_tokens: int = 0) -> None:
        self._operands, self._form, self._residual_tokens = operands, form, residual_tokens

    @property
    def _spec(self) -> WeightSpec:
        return read_traced(FRAMEWORK, self._form).spec

    @property
    def _whole(self) -> "Operands":
        return Operands(self._operands, whole_form(self._form))

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return TracedWeight(self)._linear(x, bias)

    def _dequantize(self, dtype: str) -> Tensor:
        return dequantize(self._operands, self._form, dtype)


def traced_routed_linear(x: Any, lists: tuple[Tensor, Tensor], text: Expert, vae: Expert, dtype: str) -> Any:
    x, *scales = [t for t in x if t is not None] if isinstance(x, tuple) else [x]
    recorded = not scales and any(FRAMEWORK.needs_gradient(x, bias) for _, bias in (text, vae))
    weights = text.weight._operands, vae.weight._operands, text.weight._form, vae.weight._form
    with torch.set_grad_enabled(recorded):
        return (recorded_routed if recorded else routed)(
            x, text.bias, vae.bias, scales, dtype, list(lists), *weights
        )
