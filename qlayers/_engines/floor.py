"""The floor under every method: decode the weight to bounded scratch, and call the framework's matmul.

Every vendor has tuned that matmul, so from some number of tokens on, a pass over the weight costs less
than a slower kernel does.
"""

from collections.abc import Callable
from math import prod

from qlayers._framework.protocol import Framework, Tensor
from shared_kernels.backend import FLOOR_ROWS
from shared_kernels.formats import ceil_div, round_up

SCRATCH_VALUES = 2**26


def row_parts(n: int, k: int, most_values: int) -> list[slice]:
    """Equal parts, as a short last one would leave the device half idle."""
    parts = ceil_div(n, max(most_values // (k * FLOOR_ROWS), 1) * FLOOR_ROWS)
    height = round_up(ceil_div(n, parts), FLOOR_ROWS)
    return [slice(first, min(first + height, n)) for first in range(0, n, height)]


def decoded_linear(
    framework: Framework,
    x: Tensor,
    n: int,
    decode: Callable[[slice], Tensor],
    bias: Tensor | None,
    most_values: int = SCRATCH_VALUES,
) -> Tensor:
    """`x @ W^T + bias` in x's dtype. `decode` gives rows of W, from a multiple of FLOOR_ROWS on."""
    *leading, k = x.shape
    y = framework.empty((prod(leading), n), framework.dtype(x), framework.device(x))
    with framework.ops.scope(x):
        x = framework.reshape(x, (prod(leading), k))
        for rows in row_parts(n, k, most_values):
            y = framework.ops.linear(x, decode(rows), None if bias is None else bias[rows], y, rows)
    return y if len(leading) == 1 else framework.reshape(y, (*leading, n))
