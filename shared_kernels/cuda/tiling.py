"""Chooses a kernel and its tile sizes for a problem."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import ceil

from shared_kernels.cuda.prepack import SLAB_ROWS, STEP, TILE_ROWS
from shared_kernels.cuda.problem import MmaTiling, Problem, Tiling, WgmmaTiling
from shared_kernels.formats import WHOLE, ceil_div, round_up
from shared_kernels.gpu.driver import Chip

WIDTHS = 16, 32, 48, 64, 96, 128, 160, 176, 192, 256
_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block


def takes_wgmma(chip: Chip, problem: Problem) -> bool:
    return chip.capability == 90 and problem.dtype != "float32"


def choose_tiling(chip: Chip, problem: Problem, tokens: int) -> Tiling:
    """Above 8 tokens, it changes only after a multiple of 16."""
    if takes_wgmma(chip, problem) and (tokens > 4 or problem.x_format):
        return _wgmma_tiling(chip, problem, round_up(tokens, 16 if tokens <= 1024 else 64), WIDTHS)
    width = next((w for w in (2, 4, 8, 16) if tokens <= w), 16 if problem.dtype == "float32" else 32)
    return _mma_tiling(chip, problem, tokens, width)


def choose_mapped_tiling(chip: Chip, problem: Problem, width: int, tiles: int) -> Tiling:
    """For `tiles` tiles of `width` slots, which its own width divides."""
    if takes_wgmma(chip, problem):
        return _wgmma_tiling(chip, problem, tiles * width, (width,))
    return _mma_tiling(chip, problem, tiles * width, 16 if width % 32 or problem.dtype == "float32" else 32)


def _mma_tiling(chip: Chip, problem: Problem, tokens: int, width: int) -> MmaTiling:
    """The tallest tile that leaves no SM with much more than its share, and the most warps that fit."""
    tallest = 2 if problem.layout.format.element.bits > 4 and width <= 8 else 4  # leaves room for 16 warps

    def cost(tiles: int) -> float:
        blocks = ceil_div(problem.n, tiles * TILE_ROWS) * ceil_div(tokens, width)
        return ceil_div(blocks, chip.multiprocessors) * (tiles + 0.4 + width / 8)

    tiles = min((tiles for tiles in (1, 2, 4) if tiles <= tallest), key=cost)
    most_warps = min(16 if width <= 8 else 4, max(4, 2 * problem.steps - 1))
    tilings = (
        MmaTiling(width, tiles, warps, depth)
        for warps, depth in product((16, 8, 4, 2), (3, 2))
        # With two steps a warp, a ring of two keeps x in place.
        if warps <= most_warps and (depth == 2 or problem.steps > 2 * warps)
    )
    return next(tiling for tiling in tilings if tiling.shared_bytes(problem) <= chip.shared_bytes)


@lru_cache(maxsize=4096)
def _wgmma_tiling(chip: Chip, problem: Problem, tokens: int, widths: tuple[int, ...]) -> WgmmaTiling:
    candidates = _wgmma_candidates(chip, problem, tokens, widths)
    best = min(candidates, key=lambda tiling: microseconds(chip, problem, tokens, tiling))
    return _sharing_x(chip, problem, tokens, best)


def _sharing_x(chip: Chip, problem: Problem, tokens: int, tiling: WgmmaTiling) -> WgmmaTiling:
    """Fetching a wide tile of 16-bit x once for two blocks saves power, unless it costs a round."""
    narrowest, fewest_rounds = (128, 2) if problem.layout.step < STEP else (256, 4)
    if problem.x_format or tiling.tokens < narrowest or tiling.consumers == 1 or tiling.split > 1:
        return tiling
    twins = tiling._replace(twins=2)
    alone, paired = (ceil_div(t.blocks(problem, tokens), chip.multiprocessors) for t in (tiling, twins))
    return twins if alone == paired >= fewest_rounds else tiling


def _wgmma_candidates(
    chip: Chip, problem: Problem, tokens: int, widths: tuple[int, ...] = WIDTHS
) -> Iterator[WgmmaTiling]:
    heights = (1, 1), (2, 1), (3, 1), (2, 2)
    for width, (consumers, tiles), split in product(widths, heights, (1, 2, 3, 4, 8)):
        # Registers of sums. Quantized x takes two sets, but no decoded fragments.
        sums, most = (width, 192) if problem.x_format else (width * tiles // 2, 128)
        if problem.mapped and width > 128:  # gathering takes more of them
            most = 0 if consumers == 3 else min(most, 176)
        if (
            sums > (min(most, 96) if consumers == 3 else most)
            or (problem.x_format and tiles > 1)
            or 2 * (split - 1) > problem.steps
        ):
            continue
        burst = 4 if sums <= 16 and problem.layout.step == STEP else 2
        tiling = WgmmaTiling(width, consumers, tiles, 0, burst, split, 1)
        # Only when needed: blocks that can share an SM do so even while others stand empty.
        room = 1 if sums > 32 or consumers * tiles > 2 else 4 - consumers
        resident = min(room, ceil_div(tiling.blocks(problem, tokens), _usable(chip, split)))
        budget = (chip.shared_bytes + _RESERVED_SHARED_BYTES) // resident - _RESERVED_SHARED_BYTES
        tiling = tiling._replace(stages=min(tiling.stages_in(problem, budget), 16), resident=resident)
        if tiling.stages >= 2 and tiling.shared_bytes(problem) <= budget:
            yield tiling
    if 128 in widths and _takes_tokens_left(problem):
        # These twins share weights, so they need tiles of tokens that pair up, and of one expert.
        twins = 1 if problem.mapped or ceil_div(tokens, 128) % 2 else 2
        for tiles in (1, 2):
            tiling = WgmmaTiling(128, 2, tiles, 0, 2, 1, 1, tokens_left=True, twins=twins)
            yield tiling._replace(stages=tiling.stages_in(problem, chip.shared_bytes))


def _takes_tokens_left(problem: Problem) -> bool:
    """Whether 128 rows of the prepack have one scale in a step, or one for each half of a gate."""
    format = problem.layout.format
    blocks = format.block == (STEP, STEP) and not (problem.layout.gated and problem.n % STEP)
    return problem.dtype == "float8_e4m3fn" and (format.block[1] == WHOLE or blocks)


def _usable(chip: Chip, cluster: int) -> int:
    """A cluster stays within a group of 16 or 18 SMs, which strands some unless its size is 1 or 2."""
    if cluster <= 2:
        return chip.multiprocessors
    return chip.multiprocessors * 10 // 11 - (cluster if cluster % 2 else 0)


def _further_decoding(problem: Problem) -> int:
    """About how many more instructions a fragment takes than one of symmetric INT4 in bf16."""
    format, grouped, bf16 = problem.layout.format, problem.layout.groups > 0, problem.dtype == "bfloat16"
    if format.element.bits > 8:
        return 0
    if format.element.is_integer:
        return 4 if grouped and (format.zero_point or not bf16) else 0
    return (1 if format.element.bits == 4 and bf16 else 9) + 4 * grouped


def microseconds(chip: Chip, problem: Problem, tokens: int, tiling: Tiling, experts: int = 1) -> float:
    """A rough model with constants measured on Hopper. Only the order that it gives matters."""
    assert isinstance(tiling, WgmmaTiling)
    filled = tiling.blocks(problem, tokens) / _usable(chip, tiling.cluster)
    slabs, width, outputs = tiling.rows // SLAB_ROWS, tiling.tokens, tiling.rows * tiling.tokens
    rounds: float = ceil(filled)
    if filled >= 4 and width >= 64:
        # A long run is short of power. Idle SMs leave theirs to the others, and small tiles waste it.
        rounds = (filled + rounds) / 2 * (1 + 1200 / outputs)
    if tiling.tokens_left:
        # The tensor cores are the limit, or L2 if a small tile fetches all of its operands.
        cycles: float = slabs * (315 if tiling.tiles == tiling.twins == 1 else 295)
    elif problem.x_format:
        # Shared memory is the limit: TMA fills it, wgmma reads it, and so may a scale for each token.
        scale_reads = problem.x_format.block[1] == STEP
        traffic = tiling.stage_bytes(problem) / 128 + slabs * (64 + width * (1.75 if scale_reads else 1))
        cycles = max(1.15 * traffic, (240 + 2.4 * width) / tiling.resident)
    else:
        # One wgmma waits for the tensor cores, for decoding, or for lack of other warps to run.
        warpgroups = tiling.consumers * tiling.resident
        each = max(width / 2 + 4, 20 + 26 / warpgroups**1.3 + width / 4.2 + _further_decoding(problem))
        cycles = slabs * problem.layout.step / 16 * each
    cycles = max(cycles, tiling.stage_bytes(problem) / 60) * (1.1 if tiling.stages == 2 else 1)
    compute = rounds * ceil_div(problem.steps, tiling.split) * cycles / 1755
    memory = experts * problem.layout.size(problem.n, problem.k) / 4.0e6
    memory *= 1.3 if width < min(tokens / experts, 128) else 1  # each narrow tile fetches the weights again

    if tiling.split == 1:
        overhead = 2.4 + rounds * outputs / (11_500 if tiling.tokens_left else 15_000)
    else:
        restarts = ceil(rounds / tiling.resident)
        overhead = restarts * (2.1 + 0.16 * tiling.split) + rounds * outputs / 5_500
    return (compute**4 + memory**4) ** 0.25 + overhead
