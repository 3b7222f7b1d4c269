"""Which tilings take in an RMS norm or a residual. They keep the order of the plain product's sums."""

from shared_kernels.backend import FusedTokens, Matrix
from shared_kernels.cuda.gemm.kernel import Problem, Tiling
from shared_kernels.cuda.gemm.mma_stream import FEW_TOKENS, MmaStream, has_prologue
from shared_kernels.cuda.gemm.pipeline import Pipeline
from shared_kernels.cuda.prepack import layout_of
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


def fused_tokens(chip: Chip, matrix: Matrix, dtype: str, quantizing: int) -> FusedTokens:
    """Up to `quantizing` tokens, the product quantizes x itself."""
    streamed = 0 if matrix.invariant else quantizing if layout_of(matrix, chip).swizzled else FEW_TOKENS
    norm = 0 if not has_prologue(dtype, matrix.k) else quantizing if matrix.activations else streamed
    return FusedTokens(norm, _NARROW_TOKENS if chip.capability == 90 else streamed)


def _holds_residual(problem: Problem, tiling: Tiling) -> bool:
    """A thread must load all of its share before it stores any, or it would wait for memory at each store."""
    if not isinstance(tiling, Pipeline) or tiling.tokens_a:
        return isinstance(tiling, MmaStream)
    pairs = 2 * tiling.tiles * ceil_div(tiling.tokens // 8, tiling.k_parts)
    if problem.n % 2 or problem.out_dtype == "float32":  # A pair takes two registers.
        return pairs <= 8
    return pairs <= {3: 24, 4: 16}.get(tiling.warpgroups, 32)  # More would spill.
