"""MoT: two lists of tokens, each multiplied by its own weight."""

from math import prod

from qlayers._engines.engine import ExpertRequest, ExpertWeights, QuantizedRows, check_alike
from qlayers._framework.protocol import Tensor, check_tensor
from qlayers._ops.moe import check_input
from shared_kernels.mapping import ExpertLoad


def mot_linear(
    x: Tensor | QuantizedRows, lists: tuple[Tensor, Tensor], experts: tuple[ExpertWeights, ExpertWeights]
) -> tuple[Tensor, Tensor]:
    """y `[..., N]` for x `[..., K]`, and int32 `[...]` with each token's expert: 0, 1 or -1.

    `lists` are int32 or int64 vectors that count x's rows in order. An index out of range is passed
    over, a token in both lists is the second's, and one in neither gives zeros. The experts are of
    one matrix, device and method. A dynamic scale for the whole tensor is found over all of x.
    """
    engine = experts[0].engine
    framework, device, n = engine.framework, engine.device, engine.matrix.n
    leading, dtype = check_input(engine, x)
    _check(lists, experts)
    product = engine.product(
        ExpertRequest(experts, dtype, x.format if isinstance(x, QuantizedRows) else None)
    )

    tokens, counts = prod(leading), (lists[0].shape[0], lists[1].shape[0])
    y = framework.empty((tokens, n), dtype, device)
    if not tokens:
        ids = framework.empty((0,), "int32", device)
    elif not any(counts):
        with framework.ops.scope(y):
            framework.clear(y)
            ids = framework.ops.full((tokens,), -1, "int32", y)
    else:
        load = ExpertLoad(sum(counts), 2, counts)
        rows = engine.dispatcher.assign(lists, y, load, product.tile_width(load))
        product(x, rows, y)
        ids = rows.ids
    if len(leading) == 1:
        return y, ids
    return framework.reshape(y, (*leading, n)), framework.reshape(ids, leading)


def _check(lists: tuple[Tensor, Tensor], experts: tuple[ExpertWeights, ExpertWeights]) -> None:
    first, second = experts[0].engine, experts[1].engine
    for name, indices in zip(("text_indices", "vae_indices"), lists, strict=True):
        check_tensor(first.framework, indices, name, ("int32", "int64"), first.device)
        if len(indices.shape) != 1:
            raise ValueError(f"{name} must be a vector, got shape {list(indices.shape)}")
    check_alike(first, second, "both experts")
    if first.matrix != second.matrix:
        raise ValueError(
            f"both experts must have one shape and format, got {first.matrix} and {second.matrix}"
        )
    if (experts[0].input_scale is None) != (experts[1].input_scale is None):
        raise ValueError("both experts must have a static input_scale, or neither")
