"""Sizes of the prepacked layout, which csrc/packed.cuh defines."""

from shared_kernels.cuda.compiler import format_constants
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import WHOLE, Format, ceil_div, round_up

TILE_ROWS, SLAB_ROWS, STEP = 16, 64, 128


def groups_per_step(format: Format) -> int:
    return 0 if format.block[1] == WHOLE else ceil_div(STEP, format.block[1])


def record_bytes(format: Format) -> int:
    group_bytes = ITEM_BYTES[format.scale_dtype] + format.zero_point
    return SLAB_ROWS * (STEP * format.element.bits // 8 + groups_per_step(format) * group_bytes)


def record_count(n: int, k: int) -> int:
    return ceil_div(n, SLAB_ROWS) * ceil_div(k, STEP)


def packed_bytes(format: Format, n: int, k: int) -> int:
    row_bytes = 0 if groups_per_step(format) else 4 + format.zero_point
    return record_count(n, k) * record_bytes(format) + round_up(n, SLAB_ROWS) * row_bytes


def layout_constants(format: Format) -> dict[str, object]:
    return {**format_constants(format), "HOST_RECORD_BYTES": record_bytes(format)}
