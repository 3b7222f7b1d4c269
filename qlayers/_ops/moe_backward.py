"""The backward pass of a `FusedMoE`'s two steps, in the framework's own ops.

It keeps nothing of a forward pass but its inputs. Experts are frozen and decoded one at a time, and
activations count as not quantized.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from math import inf, pi, prod, sqrt
from operator import add
from typing import Any, NamedTuple

import numpy as np

from qlayers._engines.engine import Engine, ExpertWeights
from qlayers._engines.fallback.decoder import as_arrays, decode, operand_dtype
from qlayers._engines.fallback.dispatcher import scores_of, sigmoid, within
from qlayers._engines.fallback.experts import join
from qlayers._framework.arrays import Array, Workspace, concat, workspace
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Framework, Tensor
from qlayers._ops.activations import quantized_rows
from qlayers._ops.steps import Mixture, Router, choose, mix, physical_ids
from shared_kernels.epilogue import Gate
from shared_kernels.mapping import Routing

Dequantize = Callable[[str, int], Tensor]  # an expert's matrix in a dtype, in the framework's orientation


class Gradients(NamedTuple):
    x: Any
    weights: Any
    w13_bias: Any
    w2_bias: Any


def recorded_choose(
    engine: Engine, router: Router, logits: Tensor, input_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`choose`, whose weights pass gradients to the logits."""
    framework, (ids, weights) = engine.framework, choose(engine, router, logits, input_ids)

    def backward(grad: Tensor, logits: Tensor, ids: Tensor) -> list[Tensor]:
        return [routing_gradient(framework, router.routing, logits, ids, grad)]

    kept = logits, framework.copy(ids)  # The caller may map its ids in place.
    return ids, framework.with_backward(lambda _: framework.copy(weights), backward, logits, kept=kept)


def recorded_mix(
    mixture: Mixture,
    matrices: Sequence[Dequantize],
    x: Tensor | tuple[Tensor, ...],
    ids: Tensor,
    weights: Tensor,
    addend: Tensor | None,
    dtype: str,
) -> Tensor:
    """`mix`, which passes gradients to a float x, the weights, the addend and the biases."""
    biases, is_float = (mixture.w13.bias, mixture.w2.bias), not isinstance(x, tuple)
    watched = *biases, mixture.log2phy  # They are kept so that a change is noticed.

    def forward(*_: Tensor) -> Tensor:
        return mix(mixture, x, ids, weights, addend, dtype).detach()  # A view could not change in place.

    def backward(grad: Tensor, ids: Tensor, weights: Tensor, *rest: Tensor) -> list[Tensor | None]:
        parts = rest[len(watched) :]
        found = mix_gradients(mixture, matrices, parts[0] if is_float else parts, ids, weights, grad)
        return [None if absent else one for one, absent in zip((*found, grad), absences, strict=True)]

    inputs = x if is_float else None, weights, *biases, addend
    absences, kept = [one is None for one in inputs], (ids, weights, *watched, *([x] if is_float else x))
    return mixture.w13.engine.framework.with_backward(forward, backward, *inputs, kept=kept)


def routing_gradient(
    framework: Framework, routing: Routing, logits: Tensor, ids: Tensor, grad: Tensor
) -> Tensor:
    """Of the logits, from that of the chosen weights. The choice itself has none."""
    _refuse_second_order(framework, grad, logits)
    tokens, experts, top_k = prod(logits.shape[:-1]), logits.shape[-1], routing.top_k
    if not tokens:
        return framework.copy(logits)
    with workspace(framework, logits) as space:
        scores = scores_of(routing, space.array(logits).to("float32").reshape(tokens, experts))
        chosen = within(space.array(ids), experts).reshape(tokens, top_k)
        d_chosen = space.array(grad).to("float32").reshape(tokens, top_k) * routing.scale
        if routing.renormalize:
            shares = scores.resized(tokens, experts + 1).pick_in_rows(chosen)  # Padding scores 0.
            total = shares.sum(1) + 1e-20
            d_chosen = (d_chosen - (d_chosen * shares).sum(1) / total) / total
        d_scores, columns = space.zeros((tokens, experts), "float32"), space.arange(experts)
        for choice in (slice(index, index + 1) for index in range(top_k)):
            d_scores = d_scores.replaced(chosen[:, choice].equals(columns), d_scores + d_chosen[:, choice])
        products = d_scores * scores
        d_logits = products - scores * (products if routing.scoring == "sigmoid" else products.sum(1))
        return d_logits.to(framework.dtype(logits)).reshape(*logits.shape).tensor


def mix_gradients(
    mixture: Mixture,
    matrices: Sequence[Dequantize],
    x: Tensor | tuple[Tensor, ...],
    ids: Tensor,
    weights: Tensor,
    grad: Tensor,
) -> Gradients:
    """This rank's terms, from the result's gradient. It waits for the device once, to read the ids."""
    engine, count = mixture.w13.engine, mixture.w13.resident.codes.shape[0]
    framework, dtype, (n, hidden) = engine.framework, engine.framework.dtype(grad), engine.matrix[1:3]
    _refuse_second_order(framework, grad, weights, x)
    tokens, top_k = prod(ids.shape[:-1]), ids.shape[-1]
    with workspace(framework, grad) as space:
        if not tokens:
            biases = (space.zeros((count, width), dtype).tensor for width in (n, hidden))
            return Gradients(framework.copy(grad), framework.copy(weights), *biases)
        if isinstance(x, tuple):
            format, tensors, _ = quantized_rows(engine, x, dtype)
            x = decode(format, as_arrays(space, tensors), hidden).to(dtype).tensor
        inputs, grads = (space.array(tensor).reshape(tokens, hidden) for tensor in (x, grad))
        factors = space.array(weights).to("float32").column()

        order, edges = _slots_by_place(mixture, ids, count)
        rank = np.minimum(order.argsort(), edges[-1])  # A slot with no place takes the row of zeros.
        tables = np.array([order, order // top_k, rank.reshape(tokens, top_k).T.ravel()], np.int32)
        slots, owners, rows = (space.array(table) for table in to_tensor(framework, tables, engine.device))
        found = {}
        for place, run in enumerate(slice(*ends) for ends in pairwise(edges)):
            if run.stop > run.start:
                own = inputs.pick(owners[run]), factors.pick(slots[run]), grads.pick(owners[run])
                found[place] = _expert_gradients(mixture, matrices, place, *own)

        kinds = (hidden, dtype), (1, "float32"), (n, "float32"), (hidden, "float32")
        zeros = Gradients(*(space.zeros((1, width), kind) for width, kind in kinds))
        by_slot, by_place = [*found.values(), zeros], [found.get(place, zeros) for place in range(count)]
        d_x, d_weights = concat([one.x for one in by_slot], 0), concat([one.weights for one in by_slot], 0)
        choices = [rows[choice * tokens : (choice + 1) * tokens] for choice in range(top_k)]
        d_x = reduce(add, (d_x.pick(choice).to("float32") for choice in choices))
        d_weights = concat([d_weights.pick(choice) for choice in choices], 1)
        return Gradients(
            d_x.to(dtype).reshape(*grad.shape).tensor,
            d_weights.to(framework.dtype(weights)).reshape(*weights.shape).tensor,
            concat([one.w13_bias for one in by_place], 0).to(dtype).tensor,
            concat([one.w2_bias for one in by_place], 0).to(dtype).tensor,
        )


def _slots_by_place(mixture: Mixture, ids: Tensor, count: int) -> tuple[np.ndarray, list[int]]:
    """All slots, with those that have no place on this rank last, and where each place's run begins."""
    framework = mixture.w13.engine.framework
    ids = to_array(framework, physical_ids(mixture, ids)).ravel()
    table = np.arange(count) if mixture.expert_map is None else to_array(framework, mixture.expert_map)
    places = np.append(table, -1)[np.where((ids >= 0) & (ids < len(table)), ids, -1)]
    order = np.argsort(places := np.where(places < 0, count, places), kind="stable")
    return order, np.searchsorted(places[order], np.arange(count + 1)).tolist()


def _expert_gradients(
    mixture: Mixture, matrices: Sequence[Dequantize], place: int, x: Array, factors: Array, grad: Array
) -> Gradients:
    """For one expert's slots. Sums stay in float32, as a router's gradient is a difference of them."""
    space, gate = x.space, mixture.gate
    dtype = operand_dtype(space.device, x.dtype)
    w13, w2 = (space.array(dequantize(dtype, place)) for dequantize in matrices)
    w13, w2 = (w13.T, w2.T) if space.framework.transposed else (w13, w2)
    w13_bias, w2_bias = (_bias_of(space, experts, place) for experts in (mixture.w13, mixture.w2))

    product, d_middle, d_result = x.as_dtype(dtype) @ w13, grad.as_dtype(dtype) @ w2.T, grad.to("float32")
    if mixture.weight_on_input:
        d_sums = _gate_gradient(gate, product * factors + w13_bias, d_middle)
        d_product, d_factors = d_sums * factors, (d_sums * product).sum(1)
    else:
        sums = product + w13_bias
        d_product = d_sums = _gate_gradient(gate, sums, d_middle * factors)
        d_factors = (d_middle * join(gate, sums)).sum(1) + (d_result * w2_bias).sum(1)
        d_result *= factors
    d_x = d_product.as_dtype(dtype) @ w13.T
    return Gradients(d_x.to(x.dtype), d_factors, d_sums.sum(0), d_result.sum(0))


def _bias_of(space: Workspace, experts: ExpertWeights, place: int) -> Array:
    return space.constant(0) if experts.bias is None else space.array(experts.bias)[place].to("float32")


def _gate_gradient(gate: Gate, sums: Array, grad: Array) -> Array:
    """Of `join`'s sums. A value that the limit clamps has none."""
    half, limit, (slope, cubic, up_offset, erf) = sums.shape[1] // 2, gate.limit, gate.curve
    gates, ups = sums[:, :half], sums[:, half:]
    if limit < inf:
        capped, clamped = gates > limit, (ups > limit) | (ups < -limit)
        gates = gates.replaced(capped, limit)
        ups = ups.replaced(ups > limit, limit).replaced(ups < -limit, -limit)
    squares = gates * gates
    if erf:
        squashed = (gates.gelu() / gates).replaced(squares < 1e-14, 0.5)  # Not every device has erf.
        steepness = (squares * -0.5).exp() / sqrt(2 * pi)
    else:
        squashed = sigmoid((squares * cubic + 1) * gates * slope)
        steepness = (squashed - squashed * squashed) * (squares * (3 * cubic) + 1) * slope
    d_gates, d_ups = grad * (ups + up_offset) * (squashed + gates * steepness), grad * gates * squashed
    if limit < inf:
        d_gates, d_ups = d_gates.replaced(capped, 0), d_ups.replaced(clamped, 0)
    return concat([d_gates, d_ups], 1)


def _refuse_second_order(framework: Framework, *operands: Any) -> None:
    """These steps record no graph, so a second derivative would silently lack their terms."""
    if any(framework.needs_gradient(operand, None) for operand in operands):
        raise NotImplementedError("FusedMoE has no second derivative; leave out create_graph=True")
