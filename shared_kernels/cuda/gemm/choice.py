"""Chooses a kernel and its tiling: the cheapest that any kernel offers."""

from functools import lru_cache

from shared_kernels.cuda.gemm.kernel import Problem, Tiling
from shared_kernels.cuda.gemm.mma_stream import MmaStream
from shared_kernels.cuda.gemm.mma_tiles import MmaTiles
from shared_kernels.cuda.gemm.wgmma import Wgmma8Bit, Wgmma16Bit, WgmmaGroups, WgmmaTokensA
from shared_kernels.gpu.driver import Chip

KERNELS: tuple[type[Tiling], ...] = MmaStream, MmaTiles, Wgmma16Bit, Wgmma8Bit, WgmmaGroups, WgmmaTokensA


@lru_cache(maxsize=4096)
def choose_tiling(chip: Chip, problem: Problem, tokens: int, width: int | None = None) -> Tiling:
    """Under a mapping, the tokens are slots in tiles of `width`."""
    candidates = (one for kernel in KERNELS for one in kernel.candidates(chip, problem, tokens, width))
    best = min(candidates, key=lambda tiling: tiling.microseconds(chip, problem, tokens))
    return best.refined(chip, problem, tokens)
