// Tiles from two experts' lists of tokens.
#include "common/overlap.cuh"
#include "moe/tiles.cuh"

constexpr int THREADS = QL_THREADS, MOST_TOKENS = QL_MOST_TOKENS;  // The last is a block's share.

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
    for_each_entry<THREADS>(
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
