"""MoT and MoE in float64, a token at a time, with what a kernel's roundings may add to each result."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests import reference
from tests.checks import cpu_quantize


class Expert(NamedTuple):
    weight: np.ndarray  # float64 [N, K]
    bias: np.ndarray | None = None
    input_scale: float | None = None


class Numerics(NamedTuple):
    """How a product rounds. The flags are those of `checks.assert_product`."""

    dtype: str
    activations: object = None  # a Format
    rounded_weights: bool = False
    fp8_sums: bool = False


def assert_within(actual, expected, bound):
    assert actual.shape == expected.shape
    wrong = ~(abs(actual.astype(np.float64) - expected) <= bound)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} wrong, first at {np.argwhere(wrong)[0]}: got {actual[wrong][0]}, "
        f"expected {expected[wrong][0]} within {np.broadcast_to(bound, wrong.shape)[wrong][0]}"
    )


def rounding(values, dtype):
    info = ml_dtypes.finfo(reference.dtype(dtype))
    return float(info.eps) / 2 * abs(values) + float(info.smallest_subnormal)


def seen(format, x, scale=None):
    """What quantizing leaves of the matrix x."""
    if format is None or not x.size:
        return x.astype(np.float64)
    static = {}
    if scale is not None:
        static = {"outer": np.float32([scale])} if format.outer_scale else {"scales": np.float32([[scale]])}
    return reference.dequantize(format, cpu_quantize(format, x, **static), x.shape[1])


def seen_by_slot(format, x, owners, experts, fanout=1):
    """The row of x that each slot's expert multiplies."""
    by_scale = {scale: seen(format, x, scale) for scale in {expert.input_scale for expert in experts}}
    return np.array([by_scale[experts[e].input_scale][slot // fanout] for slot, e in enumerate(owners)])


def gated(gate, gates, ups):
    gates, ups = np.minimum(gates, gate.limit), np.maximum(np.minimum(ups, gate.limit), -gate.limit)
    if gate.function == "silu":
        return gates * (1 + np.tanh(gates / 2)) / 2 * ups
    if gate.function == "swigluoai":
        return gates * (1 + np.tanh(0.851 * gates)) / 2 * (ups + 1)
    if gate.function == "gelu_tanh":
        return gates * (1 + np.tanh(math.sqrt(2 / math.pi) * (gates + 0.044715 * gates**3))) / 2 * ups
    return gates * (1 + np.vectorize(math.erf)(gates / math.sqrt(2))) / 2 * ups


def products(inputs, owners, experts, numerics, gate=None, factors=None):
    """Each float64 row by its owner, and bounds on the error. A row whose owner is -1 gives exact zeros."""
    n, k = experts[0].weight.shape
    values, bounds = np.zeros((2, len(owners), n // 2 if gate else n))
    info = ml_dtypes.finfo(reference.dtype(numerics.dtype))
    magnitudes, squares = ([function(expert.weight) for expert in experts] for function in (abs, np.square))
    for slot, owner in enumerate(owners):
        if owner < 0:
            continue
        weight, bias, _ = experts[owner]
        x = inputs[slot] * (1 if factors is None else float(factors[slot]))
        offset = 0 if bias is None else bias.astype(np.float64)
        product, spread = weight @ x, np.sqrt(squares[owner] @ x**2)
        value = product + offset
        bound = 2.0**-24 * (8 + np.sqrt(k)) * (magnitudes[owner] @ abs(x) + abs(offset))
        if numerics.fp8_sums:
            bound += 2.0**-8 * (spread + abs(product))
        if info.bits == 16:
            bound += (
                2.0**-23 * k / 16 * abs(value) + numerics.rounded_weights * 1.5 * float(info.eps) * spread
            )
        if gate:
            (gates, ups), (gate_bound, up_bound) = np.split(value, 2), np.split(bound, 2)
            value = gated(gate, gates, ups)
            # No gate is steeper than 1.13 or larger than its argument. float32's own exp and erf err too.
            sizes = np.minimum(abs(gates), np.where(gates > 0, gate.limit, np.inf))
            others = np.minimum(abs(ups), gate.limit) + (gate.function == "swigluoai") + up_bound
            bound = (1.13 * gate_bound + 2.0**-20 * sizes) * others + up_bound * sizes
        values[slot], bounds[slot] = value, bound + rounding(abs(value) + bound, numerics.dtype)
    return values, bounds


def mot(x, lists, experts, numerics):
    """y, bounds and each token's expert, for a matrix x."""
    second, first = set(lists[1].tolist()), set(lists[0].tolist())
    owners = np.array([1 if t in second else 0 if t in first else -1 for t in range(len(x))])
    inputs = seen_by_slot(numerics.activations, x, owners, experts)
    return *products(inputs, owners, experts, numerics), owners


def local_ids(ids, count, expert_map=None):
    table = dict(enumerate(range(count) if expert_map is None else expert_map.tolist()))
    return np.array([e if 0 <= (e := table.get(i, -1)) < count else -1 for i in ids.ravel().tolist()])


def combined(results, bounds, weights, addend, dtype):
    """The weighted sum over each token's slots, and its bounds."""
    weights = weights.astype(np.float64)[..., None]
    terms = results.reshape(*weights.shape[:2], -1) * weights
    offset = 0 if addend is None else addend.astype(np.float64)
    y = terms.sum(1) + offset
    bound = (bounds.reshape(terms.shape) * abs(weights)).sum(1)
    bound += 2.0**-24 * (terms.shape[1] + 1) * (abs(terms).sum(1) + abs(offset))
    return y, bound + rounding(abs(y) + bound, dtype)


def moe(
    x,
    ids,
    weights,
    w13,
    w2,
    gate,
    numerics,
    *,
    second=None,
    expert_map=None,
    weight_on_input=False,
    addend=None,
    columns=None,
):
    """y and bounds for a matrix x. `w13` and `w2` are lists of experts, and `second` is w2's Numerics.

    Where the intermediate is quantized, its codes may flip, and the bounds are several times the
    noise of that. Check the two products apart for more.
    """
    second, owners = second or numerics, local_ids(ids, len(w13), expert_map)
    inputs = seen_by_slot(numerics.activations, x, owners, w13, ids.shape[1])
    middle, noise = products(
        inputs, owners, w13, numerics, gate, weights.ravel() if weight_on_input else None
    )
    if columns is not None:
        middle, noise = middle[:, columns], noise[:, columns]
    if second.activations:
        rounded = seen_by_slot(second.activations, middle.astype(reference.dtype(second.dtype)), owners, w2)
        middle, noise = rounded, noise + 2 * abs(rounded - middle)
    results, bounds = products(middle, owners, w2, second)
    for slot in np.flatnonzero(owners >= 0):
        bounds[slot] += 4 * np.sqrt(w2[owners[slot]].weight ** 2 @ noise[slot] ** 2)
    return combined(results, bounds, np.ones(ids.shape) if weight_on_input else weights, addend, second.dtype)


def route(logits, routing, bias=None):
    """Ids, weights, and for each token the narrowest gap that a choice rested on, ties aside."""
    top_k, renormalize, scoring, groups, top_groups, scale = routing
    all_ids, all_weights, margins = [], [], []
    for row in logits.astype(np.float64):
        scores = np.exp(row - row.max()) if scoring == "softmax" else 1 / (1 + np.exp(-row))
        scores /= scores.sum() if scoring == "softmax" else 1
        merits = scores + (0 if bias is None else bias.astype(np.float64))
        worths = [sum(sorted(group)[-1 if bias is None else -2 :]) for group in np.split(merits, groups)]
        ranked = sorted(range(groups), key=lambda group: -worths[group])
        allowed = [e for e in range(len(row)) if e // (len(row) // groups) in ranked[:top_groups]]
        best = sorted(allowed, key=lambda e: -merits[e])
        weights = scores[best[:top_k]]
        all_ids.append(best[:top_k])
        all_weights.append(weights / (weights.sum() + 1e-20 if renormalize else 1) * scale)
        runs = merits[best[: top_k + 1]], np.array(worths)[ranked[top_groups - 1 : top_groups + 1]]
        gaps = np.concatenate(
            [
                -np.diff(run) / np.maximum(abs(run[1:]), scores.max() * (bias is not None) + 1e-30)
                for run in runs
            ]
        )
        margins.append(gaps[gaps > 0].min(initial=np.inf))
    return np.array(all_ids), np.array(all_weights), np.array(margins)
