"""From how many tokens decoding a weight for the framework's matmul beats gemm_mma_tiles on a card."""

from shared_kernels.backend import Matrix, floor_tokens
from shared_kernels.cuda.prepack import layout_of
from shared_kernels.gpu.driver import Chip

# Cycles that gemm_mma_tiles spends outside the tensor cores for each FLOP on one SM: where it decodes
# or adds fresh sums, and where INT8 codes go straight in.
_DECODING_CYCLES, _LOADING_CYCLES = 0.78 / 4096, 0.42 / 4096


def first_on_floor(chip: Chip, matrix: Matrix, dtype: str) -> int | None:
    """None where the kernels keep up with the framework's matmul, and for float32, which that may round."""
    if chip.capability == 90 or dtype == "float32":
        return None
    layout = layout_of(matrix, chip)
    other_cycles = (
        _LOADING_CYCLES if layout.swizzled and matrix.format.element.is_integer else _DECODING_CYCLES
    )
    slowdown = chip.flops * (1 / (chip.mma_flops * (1 + layout.eight_bit)) + other_cycles)
    return floor_tokens(matrix, chip.flops_per_byte, 1 / slowdown) if slowdown > 1 else None
