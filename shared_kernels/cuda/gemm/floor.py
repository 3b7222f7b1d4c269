"""From how many tokens decoding a weight for the framework's matmul beats gemm_mma_tiles on a card."""

from shared_kernels.backend import Matrix, floor_tokens
from shared_kernels.cuda.prepack import layout_of
from shared_kernels.gpu.driver import Chip

# Cycles that gemm_mma_tiles spends outside the tensor cores, for each FLOP on one SM.
_DECODING_CYCLES = 0.78 / 4096


def first_on_floor(chip: Chip, matrix: Matrix, dtype: str) -> int | None:
    """wgmma and the 8-bit tensor cores keep up with the framework's matmul, which may round float32."""
    if chip.capability == 90 or layout_of(matrix, chip).eight_bit or dtype == "float32":
        return None
    efficiency = 1 / (chip.flops / chip.mma_flops + _DECODING_CYCLES * chip.flops)
    return floor_tokens(matrix, chip.flops_per_byte, efficiency)
