// Fills mapping.py's Tiles. Every block reads all the input and writes its own share of the output,
// which takes one launch and no global atomics.
#include "common/numbers.cuh"
#include "common/overlap.cuh"

constexpr int THREADS = QL_THREADS, EXPERTS = QL_EXPERTS, MOST_TOKENS = QL_MOST_TOKENS;  // The last is a block's share.

struct Tiles {
  int *slots, *experts;
  int capacity, width;
};

struct Indices {
  const void* data;
  i64 stride;
  int count, wide;

  // -1 unless it exists and is below `limit`.
  int get(int i, int limit) const {
    const u32* words = static_cast<const u32*>(data) + (min(i, count - 1) * stride << wide);
    const u32 low = words[0], last = words[wide];
    return i < count && low < limit && !(wide && last) ? low : -1;
  }
};

// Calls use(i, load(i)) for i below `count`, with a few loads in flight. `load` also gets some beyond it.
// More would cost more than they save: these kernels run once, from a cold instruction cache.
template <class Load, class Use> void for_each_entry(int count, Load load, Use use) {
  constexpr int AHEAD = 4;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += AHEAD * THREADS) {
    int entries[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; i++) entries[i] = load(first + i * THREADS);
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
      if (first + i * THREADS < count) use(first + i * THREADS, entries[i]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    group(Indices ids, const int* expert_map, int mapped, int* local_ids, Tiles tiles, int share) {
  __shared__ int earlier[EXPERTS], counts[EXPERTS], first_tile[EXPERTS];
  const int begin = blockIdx.x * share, end = min(begin + share, ids.count), lane = threadIdx.x % 32;
  auto expert_of = [&](int slot) {
    int expert = ids.get(slot, expert_map ? mapped : EXPERTS);
    if (expert_map && expert >= 0) expert = expert_map[expert];
    return u32(expert) < EXPERTS ? expert : -1;
  };
  let_next_kernel_start();
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) earlier[expert] = counts[expert] = 0;
  __syncthreads();
  wait_for_previous_kernel();

  for_each_entry(ids.count, expert_of, [&](int slot, int expert) {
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

  // The order within an expert may vary from run to run. No slot's result depends on it.
#pragma unroll 1
  for (int slot = begin + threadIdx.x; slot < end; slot += THREADS) {
    const int expert = local_ids[slot] = expert_of(slot);
    if (expert >= 0) tiles.slots[first_tile[expert] * tiles.width + atomicAdd(earlier + expert, 1)] = slot;
  }
  constexpr int TEAM = 8;
#pragma unroll 1
  for (int expert = (blockIdx.x * THREADS + threadIdx.x) / TEAM; expert < EXPERTS; expert += gridDim.x * THREADS / TEAM) {
    const int first = first_tile[expert], used = ceil_div(counts[expert], tiles.width);
#pragma unroll 1
    for (int i = counts[expert] + lane % TEAM; i < used * tiles.width; i += TEAM) tiles.slots[first * tiles.width + i] = -1;
#pragma unroll 1
    for (int i = lane % TEAM; i < used; i += TEAM) tiles.experts[1 + first + i] = expert;
  }
}

// A block's share is a run of tokens. The first block also has the entries that name none.
extern "C" __global__ void __launch_bounds__(THREADS)
    assign(Indices first, Indices second, int* ids, Tiles tiles, u16* y, i64 row_halves, int tokens, int share) {
  __shared__ int owners[MOST_TOKENS];
  const int begin = blockIdx.x * share, count = min(share, tokens - begin), first_tiles = ceil_div(first.count, tiles.width);
  let_next_kernel_start();
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += THREADS) owners[i] = -1;
  __syncthreads();
  wait_for_previous_kernel();

#pragma unroll 1
  for (int i = blockIdx.x * THREADS + threadIdx.x; i <= tiles.capacity; i += gridDim.x * THREADS)
    tiles.experts[i] = i ? i > first_tiles : tiles.capacity;
  // The second list claims its tokens first.
#pragma unroll 1
  for (int expert = 1; expert >= 0; expert--) {
    const Indices list = expert ? second : first;
    int* slots = tiles.slots + expert * first_tiles * tiles.width;
    for_each_entry(
        ceil_div(list.count, tiles.width) * tiles.width, [&](int i) { return list.get(i, tokens); },
        [&](int i, int token) {
          if (u32(token - begin) < count) slots[i] = atomicMax(owners + token - begin, expert) > expert ? -1 : token;
          if (token < 0 && blockIdx.x == 0) slots[i] = -1;
        });
    __syncthreads();
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += THREADS) ids[begin + i] = owners[i];
#pragma unroll 1
  for (int i = threadIdx.x / 32; i < count; i += THREADS / 32)
    if (owners[i] < 0)
#pragma unroll 1
      for (i64 half = threadIdx.x % 32; half < row_halves; half += 32) y[(begin + i) * row_halves + half] = 0;
}
