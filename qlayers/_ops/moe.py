"""MoE's experts: two mapped products with a gate between them, and the sum over each token's choices."""

from math import prod

from qlayers._engines.engine import (
    Engine,
    ExpertRequest,
    ExpertWeights,
    Logits,
    QuantizedRows,
    check_alike,
    check_operands,
    dense,
)
from qlayers._framework.protocol import Tensor, check_shape, check_tensor, float_dtype
from shared_kernels.epilogue import Gate
from shared_kernels.formats import FLOAT_DTYPES, ceil_div, spans_rows
from shared_kernels.mapping import ExpertLoad


def moe_experts(
    x: Tensor | QuantizedRows,
    ids: Tensor | Logits,
    weights: Tensor | None,
    w13: ExpertWeights,
    w2: ExpertWeights,
    gate: Gate,
    *,
    expert_map: Tensor | None = None,
    weight_on_input: bool = False,
    addend: Tensor | None = None,
    columns: Tensor | None = None,
    all_local: bool = False,
) -> Tensor:
    """`sum(weights * w2(gate(w13(x)))) + addend` over each token's experts: `[..., H]`, in x's dtype.

    x is `[..., K]`. `ids`, int32 or int64, and `weights`, best float32, are `[..., top_k]`. w13 is a
    stack of gated `[2I, K]` matrices, gate first, and w2 one of `[H, I]`. Each product is rounded to
    x's dtype. A dynamic scale for the whole tensor spans all of x, then all rows that local experts made.

    `Logits` with a row for each token, from `checked_logits`, can stand for both ids and weights.

    `expert_map` is an int32 vector from ids to places in the stacks. An id that is out of range,
    before or after it, contributes nothing. With `weight_on_input`, weights multiply x and not the
    results. `addend` is like the result. `columns`, an int32 vector of indices below I that the caller
    vouches for, says which column of the intermediate each input of w2 is. With `all_local` the caller
    vouches that every id has a place.
    """
    engine, second_engine = w13.engine, w2.engine
    framework, device, dispatcher = engine.framework, engine.device, engine.dispatcher
    leading, dtype = check_input(engine, x)
    if isinstance(ids, Logits):
        top_k = ids.routing.top_k
    else:
        check_choices(engine, leading, ids, weights)
        top_k = ids.shape[-1]
    _check_map(engine, expert_map)
    gate.check()
    first = engine.product(
        ExpertRequest((w13,), dtype, x.format if isinstance(x, QuantizedRows) else None, gate)
    )
    second = second_engine.product(ExpertRequest((w2,), dtype))
    _check_chain(engine, second_engine, columns)
    if first.count != second.count:
        raise ValueError(f"w13 and w2 must have as many experts, got {first.count} and {second.count}")
    tokens, hidden = prod(leading), second_engine.matrix.n
    if addend is not None:
        check_tensor(framework, addend, "the shared experts' output", [dtype], device)
        check_shape(addend, "the shared experts' output", [*leading, hidden])
    if not tokens:
        return framework.empty((*leading, hidden), dtype, device)

    slots = tokens * top_k
    if not isinstance(ids, Logits):
        ids = framework.reshape(dense(framework, ids), (slots,))
    load = ExpertLoad(slots, first.count)
    if expert_map is not None:
        expert_map = dense(framework, expert_map)
        load = ExpertLoad(min(slots, ceil_div(slots * first.count, expert_map.shape[0])), first.count)
    rows = dispatcher.group(ids, expert_map, load, first.tile_width(load))
    weights = rows.weights if weights is None else dense(framework, weights, "float32")

    middle = framework.empty((slots, engine.matrix.n // 2), dtype, device)
    format = second_engine.matrix.activations
    if format and spans_rows(format) and w2.input_scale is None and not all_local:
        framework.clear(middle)  # Rows that no expert writes would reach the scale.
    first(x, rows, middle, top_k, weights if weight_on_input else None)
    if columns is not None:
        with framework.ops.scope(middle):
            middle = framework.ops.take(middle, dense(framework, columns), 1)

    if second.kind != first.kind and (width := second.tile_width(load)) != rows.width:
        rows = dispatcher.group(rows.ids, None, load, width)
    else:
        rows = rows._replace(fill=None, reused=True)
    results = framework.empty((tokens, top_k, hidden), dtype, device)
    second(middle, rows, results)
    addend = None if addend is None else dense(framework, addend)
    y = dispatcher.combine(results, rows.ids, None if weight_on_input else weights, addend)
    return y if len(leading) == 1 else framework.reshape(y, (*leading, hidden))


def check_input(engine: Engine, x: Tensor | QuantizedRows) -> tuple[tuple[int, ...], str]:
    """Gives x's leading shape, and the dtype of results."""
    framework, device, (n, k) = engine.framework, engine.device, engine.matrix[1:3]
    if not isinstance(x, QuantizedRows):
        check_operands(framework, device, n, k, x, None)
        return tuple(x.shape[:-1]), framework.dtype(x)
    float_dtype(framework, "out_dtype", x.dtype)
    if (own := engine.matrix.activations) and own.element != x.format.element:
        raise ValueError(f"this layer takes {own.element.name} activations, not {x.format.element.name}")
    tokens = x.tensors.codes.shape[0]
    for name, tensor, spec in zip(
        x.tensors._fields, x.tensors, x.format.tensor_specs(tokens, k), strict=True
    ):
        if spec:
            check_tensor(framework, tensor, f"x's {name}", [spec.dtype], device)
            check_shape(tensor, f"x's {name}", spec.shape)
    return (tokens,), x.dtype


def check_choices(engine: Engine, leading: tuple[int, ...], ids: Tensor, weights: Tensor) -> None:
    framework, device = engine.framework, engine.device
    check_tensor(framework, ids, "topk_ids", ("int32", "int64"), device)
    shape = tuple(ids.shape)
    if not shape or shape[:-1] != leading or not shape[-1]:
        raise ValueError(
            f"topk_ids must have x's leading shape {list(leading)} and then top_k, got {list(shape)}"
        )
    check_tensor(framework, weights, "topk_weights", FLOAT_DTYPES, device)
    check_shape(weights, "topk_weights", shape)


def _check_map(engine: Engine, expert_map: Tensor | None) -> None:
    if expert_map is not None:
        check_tensor(engine.framework, expert_map, "expert_map", ["int32"], engine.device)
        if len(expert_map.shape) != 1 or not expert_map.shape[0]:
            raise ValueError(f"expert_map must have shape [experts], got {list(expert_map.shape)}")


def _check_chain(first: Engine, second: Engine, columns: Tensor | None) -> None:
    check_alike(first, second, "w13 and w2")
    if columns is not None:
        check_tensor(first.framework, columns, "columns", ["int32"], first.device)
        check_shape(columns, "columns", [second.matrix.k])
    elif first.matrix.n != 2 * second.matrix.k:
        raise ValueError(f"w13 must have twice w2's {second.matrix.k} inputs as rows, got {first.matrix.n}")
