// Tiles from the expert of each slot. With few tokens a launch costs more than its work, so this one can take in two
// more: with ROUTES its one block finds the experts first, and with QUANTIZES further blocks quantize x meanwhile.
#include "common/overlap.cuh"
#include "moe/parts.cuh"  // generated: routing.cuh and quantize.cuh, where they are needed
#include "moe/tiles.cuh"

namespace grouping {

constexpr int THREADS = QL_THREADS, EXPERTS = QL_LOCAL_EXPERTS;

struct Grouping {
  const int* expert_map;
  int* local_ids;
  Tiles tiles;
  int mapped, share, blocks;  // The map's length, a block's slots, and the blocks that have any.

  int id_limit() const { return expert_map ? mapped : EXPERTS; }
  // For an id below that limit, or -1.
  int local(int id) const {
    if (expert_map && id >= 0) id = expert_map[id];
    return u32(id) < EXPERTS ? id : -1;
  }
};

// In both forms, the order within an expert may vary from run to run. No slot's result depends on it.
#if QL_ROUTES
using Source = routing::Router;

// A thread has one slot. Its tile comes after those with a lower key, and so few are sooner counted than all experts scanned.
inline void fill_tiles(const Source& router, const Grouping& to) {
  __shared__ int ids[THREADS], counts[EXPERTS], used;
  __shared__ __align__(16) u32 keys[THREADS];
  const Tiles& tiles = to.tiles;
  const int slot = threadIdx.x, slots = router.tokens * routing::TOP_K, warp = routing::warp_index();
#pragma unroll 1
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) counts[expert] = 0;
  keys[slot] = EXPERTS * THREADS;
  if (slot == 0) used = 0;
  wait_for_previous_kernel();

  // The last warps pad the tiles, as they are the least likely to have a token.
#pragma unroll 1
  for (int i = THREADS - 1 - threadIdx.x; i < tiles.capacity * tiles.width; i += THREADS) tiles.slots[i] = -1;
#pragma unroll 1
  for (int token = warp; token < router.tokens; token += THREADS / 32) routing::route_token(router, token, ids);
  __syncthreads();

  const int expert = to.local(slot < slots && ids[slot] < to.id_limit() ? ids[slot] : -1);
  if (slot < slots) to.local_ids[slot] = expert;
  u32 key = 0, place = 0;
  if (expert >= 0) {
    key = expert * THREADS, place = atomicAdd(counts + expert, 1);
#pragma unroll 1
    while (place >= tiles.width) key++, place -= tiles.width;
    if (place == 0) keys[atomicAdd(&used, 1)] = key;
  }
  __syncthreads();

  const int count = used;
  if (slot == 0) tiles.experts[0] = count;
  if (expert < 0) return;
  auto below = [&](u32 other) { return other - key >> 31; };  // A comparison would make a longer chain.
  int tile = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += 16)
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint4 others = reinterpret_cast<const uint4*>(keys + first)[i];
      tile += below(others.x) + below(others.y) + below(others.z) + below(others.w);
    }
  tiles.slots[tile * tiles.width + place] = slot;
  if (place == 0) tiles.experts[1 + tile] = expert;
}
#else
using Source = Indices;

inline void fill_tiles(const Source& ids, const Grouping& to) {
  __shared__ int earlier[EXPERTS], counts[EXPERTS], first_tile[EXPERTS];
  const Tiles& tiles = to.tiles;
  const int begin = blockIdx.x * to.share, end = min(begin + to.share, ids.count), lane = threadIdx.x % 32;
  auto expert_of = [&](int slot) { return to.local(ids.get(slot, to.id_limit())); };
#pragma unroll 1
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) earlier[expert] = counts[expert] = 0;
  __syncthreads();
  wait_for_previous_kernel();

  for_each_entry<THREADS>(ids.count, expert_of, [&](int slot, int expert) {
    if (expert >= 0) atomicAdd((slot < begin ? earlier : counts) + expert, 1);
  });
  __syncthreads();

  if (threadIdx.x < 32) {
    constexpr int MINE = ceil_div(EXPERTS, 32);
    const int first = lane * MINE, last = min(first + MINE, EXPERTS);
    int mine = 0;
#pragma unroll 1
    for (int expert = first; expert < last; expert++) {
      first_tile[expert] = mine;
      mine += ceil_div(counts[expert] += earlier[expert], tiles.width);
    }
    int through_mine = mine;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      if (const int before = __shfl_up_sync(~0u, through_mine, distance); lane >= distance) through_mine += before;
#pragma unroll 1
    for (int expert = first; expert < last; expert++) first_tile[expert] += through_mine - mine;
    if (blockIdx.x == 0 && lane == 31) tiles.experts[0] = through_mine;
  }
  __syncthreads();

#pragma unroll 1
  for (int slot = begin + threadIdx.x; slot < end; slot += THREADS) {
    const int expert = to.local_ids[slot] = expert_of(slot);
    if (expert >= 0) tiles.slots[first_tile[expert] * tiles.width + atomicAdd(earlier + expert, 1)] = slot;
  }
  constexpr int TEAM = THREADS / 128;
#pragma unroll 1
  for (int expert = (blockIdx.x * THREADS + threadIdx.x) / TEAM; expert < EXPERTS; expert += to.blocks * THREADS / TEAM) {
    const int first = first_tile[expert], used = ceil_div(counts[expert], tiles.width);
#pragma unroll 1
    for (int i = counts[expert] + lane % TEAM; i < used * tiles.width; i += TEAM) tiles.slots[first * tiles.width + i] = -1;
#pragma unroll 1
    for (int i = lane % TEAM; i < used; i += TEAM) tiles.experts[1 + first + i] = expert;
  }
}
#endif

#if QL_QUANTIZES
extern "C" __global__ void __launch_bounds__(THREADS) group(Source source, Grouping to, Plain plain, Floats x) {
  let_next_kernel_start();
  if (blockIdx.x < to.blocks) fill_tiles(source, to);
  else quantize_share(blockIdx.x - to.blocks, plain, x, nullptr, 0, 0);
}
#else
extern "C" __global__ void __launch_bounds__(THREADS) group(Source source, Grouping to) {
  let_next_kernel_start();
  fill_tiles(source, to);
}
#endif

}  // namespace grouping
