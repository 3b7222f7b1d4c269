// For the kernels that fill mapping.py's Tiles. Every block reads all the input and writes its own share of the output,
// which takes one launch and no global atomics.
#pragma once
#include "common/numbers.cuh"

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
template <int THREADS, class Load, class Use> void for_each_entry(int count, Load load, Use use) {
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
