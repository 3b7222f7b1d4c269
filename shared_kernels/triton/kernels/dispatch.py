"""The kernels around a mapped product, as `shared_kernels.mapping.Dispatch` describes them.

Addresses that may be 0 are integers.
"""

import triton
import triton.language as tl

from shared_kernels.mapping import Tiles
from shared_kernels.triton.operands import Indices, Strided

LOWEST = tl.constexpr(-3.4028234663852886e38)  # of the keys that may be chosen
TAKEN = tl.constexpr(float("-inf"))


@triton.jit
def route(
    logits: Strided,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    ROUTING: tl.constexpr,
    SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program takes one token, whose scores are a tile with a group of SIZE experts in each row."""
    token, groups, members = tl.program_id(0).to(tl.int64), tl.arange(0, HEIGHT), tl.arange(0, WIDTH)[None, :]
    exists = (groups[:, None] < ROUTING.groups) & (members < SIZE)
    experts = tl.where(exists, groups[:, None] * SIZE + members, HEIGHT * WIDTH)
    scores = tl.load(
        logits.pointer + token * logits.row_stride + experts * logits.column_stride, exists, TAKEN
    )
    if ROUTING.scoring == "softmax":
        powers = tl.exp(scores.to(tl.float32) - tl.max(scores))
        scores = tl.div_rn(powers, tl.sum(powers))
    else:
        scores = tl.div_rn(1.0, 1 + tl.exp(-scores.to(tl.float32)))
    keys = scores + tl.load(bias.to(weights.dtype) + experts, exists & (bias != 0), other=0.0)
    keys = tl.where(exists, tl.where(keys > LOWEST, keys, LOWEST), TAKEN)
    if ROUTING.top_groups < ROUTING.groups:
        worth, best = tl.max(keys, 1, return_indices=True)
        if SIZE > 1:
            worth += tl.where(bias != 0, tl.max(tl.where(members == best[:, None], TAKEN, keys), 1), 0.0)
        ahead = (worth > worth[:, None]) | (worth == worth[:, None]) & (groups < groups[:, None])
        keys = tl.where(tl.sum(ahead.to(tl.int32), 1)[:, None] < ROUTING.top_groups, keys, TAKEN)

    places = tl.full(keys.shape, -1, tl.int32)
    for place in range(ROUTING.top_k):
        chosen = experts == tl.min(tl.where(keys == tl.max(keys), experts, HEIGHT * WIDTH))
        places, keys = tl.where(chosen, place, places), tl.where(chosen, TAKEN, keys)
    scores += tl.sum(scores) * 0  # Any NaN spoils them all.
    if ROUTING.renormalize:
        scores = tl.div_rn(scores, tl.sum(tl.where(places < 0, 0.0, scores)) + 1e-20)
    tl.store(ids + token * ROUTING.top_k + places, experts, places >= 0)
    tl.store(weights + token * ROUTING.top_k + places, scores * scale, places >= 0)


@triton.jit
def _entries(indices: Indices, places: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """-1 for each that is missing, or not below `limit`."""
    entries = tl.load(
        indices.pointer + places * indices.stride, (places >= 0) & (places < indices.length), -1
    )
    return tl.where((entries >= 0) & (entries < limit), entries, -1).to(tl.int32)


@triton.jit
def _owners(
    ids: Indices, expert_map: Indices, slots: tl.tensor, experts: tl.tensor, MAPPED: tl.constexpr
) -> tl.tensor:
    owners = _entries(ids, slots, expert_map.length if MAPPED else experts)
    return _entries(expert_map, owners, experts) if MAPPED else owners


@triton.jit
def group(
    ids: Indices,
    expert_map: Indices,
    experts: tl.tensor,
    local_ids: tl.tensor,
    tiles: Tiles,
    MAPPED: tl.constexpr,
    BINS: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """A program reads all ids twice: to find where its expert's tiles begin, then to fill them."""
    expert, lanes, bins = tl.program_id(0), tl.arange(0, ITEMS), tl.arange(0, BINS)
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(0, ids.length, ITEMS):
        owners = _owners(ids, expert_map, start + lanes, experts, MAPPED)
        counts += tl.histogram(owners, BINS, owners >= 0)
        tl.store(
            local_ids + start + lanes,
            owners,
            (start + lanes < ids.length) & (start // ITEMS % experts == expert),
        )
    tile_counts = tl.cdiv(counts, tiles.width)
    first, stop = (
        tl.sum(tl.where(bins < expert, tile_counts, 0)),
        tl.sum(tl.where(bins <= expert, tile_counts, 0)),
    )
    tl.store(tiles.experts, stop, expert == experts - 1)
    for start in range(first, stop, ITEMS):
        tl.store(tiles.experts + 1 + start + lanes, expert, start + lanes < stop)
    filled = first * tiles.width
    for start in range(0, ids.length, ITEMS):
        mine = (_owners(ids, expert_map, start + lanes, experts, MAPPED) == expert).to(tl.int32)
        tl.store(tiles.slots + filled + tl.cumsum(mine) - 1, start + lanes, mine != 0)
        filled += tl.sum(mine)
    tl.store(tiles.slots + filled + lanes, -1, filled + lanes < stop * tiles.width)


@triton.jit
def assign(
    first: Indices,
    second: Indices,
    ids: tl.tensor,
    tiles: Tiles,
    y: tl.tensor,
    tokens: tl.tensor,
    halves: tl.tensor,
    SHARE: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """A program reads both lists, and settles the entries that name its SHARE of the tokens.

    A row of y is so many 16-bit `halves`.
    """
    mine, first_tiles = tl.program_id(0) * SHARE + tl.arange(0, SHARE), tl.cdiv(first.length, tiles.width)
    for start in range(0, tiles.capacity + 1, tl.num_programs(0) * SHARE):
        places = start + mine
        header = tl.where(places == 0, tiles.capacity, (places > first_tiles).to(tl.int32))
        tl.store(tiles.experts + places, header, places <= tiles.capacity)
    tl.store(ids + mine, -1, mine < tokens)
    tl.debug_barrier()
    _claim(second, 1, ids, tiles.slots + first_tiles * tiles.width, tiles.width, tokens, SHARE, ITEMS)
    _claim(first, 0, ids, tiles.slots, tiles.width, tokens, SHARE, ITEMS)
    orphans = tl.load(ids + mine, mine < tokens, other=0) < 0
    if tl.max(orphans.to(tl.int32)) > 0:
        for start in range(0, halves, 64):
            columns = start + tl.arange(0, 64)
            tl.store(
                y + mine[:, None].to(tl.int64) * halves + columns, 0, orphans[:, None] & (columns < halves)
            )


@triton.jit
def _claim(
    indices: Indices,
    expert: tl.constexpr,
    ids: tl.tensor,
    slots: tl.tensor,
    width: tl.tensor,
    tokens: tl.tensor,
    SHARE: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """The first program also has the entries that name no token."""
    padded = tl.cdiv(indices.length, width) * width
    for start in range(0, padded, ITEMS):
        places = start + tl.arange(0, ITEMS)
        named = _entries(indices, places, tokens)
        mine = (tl.maximum(named, 0) // SHARE == tl.program_id(0)) & (places < padded)
        kept = tl.load(ids + named, mine & (named >= 0), other=2) <= expert
        tl.store(ids + named, expert, kept)
        tl.store(slots + places, tl.where(kept, named, -1), mine)
    tl.debug_barrier()


@triton.jit
def combine(
    y: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    TOP_K: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """With no `ids`, every slot counts."""
    token = (tl.program_id(0) // tl.cdiv(n, ITEMS)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(n, ITEMS) * ITEMS + tl.arange(0, ITEMS)
    total = tl.zeros((ITEMS,), tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        counts = tl.load(ids.to(tl.pointer_type(tl.int32)) + slot, ids != 0, other=0) >= 0
        weight = tl.load(weights.to(tl.pointer_type(tl.float32)) + slot, counts & (weights != 0), other=1.0)
        total += tl.load(y + slot * n + columns, counts & (columns < n), other=0.0) * weight
    total += tl.load(addend.to(out.dtype) + token * n + columns, (addend != 0) & (columns < n), other=0.0)
    tl.store(out + token * n + columns, total, columns < n)
