"""Which tilings take in an RMS norm or a residual. They keep the order of the plain product's sums."""

from shared_kernels.backend import FusedTokens
from shared_kernels.cuda.gemm.kernel import Problem, Tiling
from shared_kernels.cuda.gemm.mma_stream import FEW_TOKENS, MmaStream
from shared_kernels.cuda.gemm.wgmma import Pipeline
from shared_kernels.formats import ceil_div
from shared_kernels.gpu.driver import Chip

_NARROW_TOKENS = 128  # More may take a wgmma tile that has no room for a residual.


def fused_tiling(chip: Chip, problem: Problem, plain: Tiling) -> Tiling | None:
    """What the plain product's tiling becomes, or None if its kernel cannot take the problem."""
    if problem.residual and (problem.layout.gated or not _holds_residual(problem, plain)):
        return None
    if problem.norm:
        return plain.with_norm(chip, problem) if isinstance(plain, MmaStream) else None
    return plain


def fused_tokens(chip: Chip, problem: Problem) -> FusedTokens:
    streamed = 0 if problem.layout.swizzled or problem.invariant else FEW_TOKENS
    norm = streamed if MmaStream.normalizes(problem) else 0
    return FusedTokens(norm, _NARROW_TOKENS if chip.capability == 90 else streamed)


def _holds_residual(problem: Problem, tiling: Tiling) -> bool:
    """A thread must load all of its share before it stores any, or it would wait for memory at each store."""
    if not isinstance(tiling, Pipeline) or tiling.tokens_a:
        return isinstance(tiling, MmaStream)
    pairs = 2 * tiling.tiles * ceil_div(tiling.tokens // 8, tiling.split)
    if problem.n % 2 or problem.out_dtype == "float32":  # A pair takes two registers.
        return pairs <= 8
    return pairs <= (24 if tiling.consumers == 3 else 32)  # More would spill.
