// Which tiles a block of the wgmma kernels takes, and which of their steps.
#pragma once
#include "gemm/sm90/ring.cuh"

// One tile of y, or this block's share of its K.
struct Tile {
  Batch batch;
  int first_slab, first_step, end_step;
  int share;      // Under stream-K, the steps that each block takes of the tiles that are shared.
  bool is_short;  // It has half the rows.
};

struct Place {
  int first_slab, batch, expert, first_step, end_step;  // There is no such tile if the first is negative.
  bool is_short;
};

// A worker is a block or a cluster. It takes a tile in each round.
struct Schedule {
  static constexpr int HEIGHT = ROWS * X_MULTICAST, TALLEST_BAND = 2048 / HEIGHT;
  const Problem& problem;
  const u32 worker = blockIdx.x / CLUSTER, workers = gridDim.x / CLUSTER, steps = problem.weights.steps();
  const u32 down = ceil_div(problem.weights.n, HEIGHT), across = ceil_div(problem.batches(), WEIGHT_MULTICAST);
  // Stream-K shares the last round together with the one before it, so that a tile has few parts.
  const u32 tiles = down * across, whole_rounds = max(tiles / workers, 1) - 1, shared_steps = (tiles - whole_rounds * workers) * steps;
  const u32 share = (shared_steps + workers - 1) / workers;

  // Tiles go by bands of rows, so that the blocks running together share weights and x through L2.
  Place place(u32 tile, int first_step, int end_step) const {
    if (tile >= tiles) return {-1};
    const u32 band = ceil_div(down, ceil_div(down, TALLEST_BAND));
    const u32 top = tile / (band * across) * band, height = min(band, down - top), rest = tile - top * across;
    const int first_slab = ((top + rest % height) * X_MULTICAST + multicast_rank() % X_MULTICAST) * SLABS;
    const int batch = rest / height * WEIGHT_MULTICAST + multicast_rank() % WEIGHT_MULTICAST;
    return {first_slab, batch, problem.expert_of(batch), first_step, end_step};
  }

  Place in_round(u32 round) const {
    const u32 index = worker + round * workers, tail = tiles % workers;
    if (SHORT_TAIL && 2 * tail <= workers && index >= tiles - tail) {
      const u32 half = index - (tiles - tail);
      Place cut = place(tiles - tail + half / 2, 0, steps);
      if (half < 2 * tail) cut.first_slab += half % 2 * SLABS / 2, cut.is_short = true;
      return cut;
    }
    if (!STREAM_K || round < whole_rounds) return place(index, 0, steps);
    // From its last tile backwards: what a worker hands on is then ready early, and it waits only for lower ones.
    const int begin = worker * share, end = min(begin + share, shared_steps);
    const int tile = (end - 1) / steps - (round - whole_rounds), start = tile * steps;
    const int first_step = max(begin - start, 0), end_step = min(end - start, int(steps));
    return place(first_step < end_step ? whole_rounds * workers + tile : tiles, first_step, end_step);
  }
};

// The divisions that place a tile take some 800 cycles. So the lanes place 32 tiles at once, and a dense
// product does that while the previous kernel still runs.
template <class Work> void for_each_tile(const Problem& problem, Work work) {
  const Schedule schedule{problem};
  Place mine;
#pragma unroll 1
  for (u32 round = 0;; round++) {
    if (round % 32 == 0) mine = schedule.in_round(K_PARTS > 1 ? 0 : round + threadIdx.x % 32);
    auto current = [&](int field) { return __shfl_sync(~0u, field, round % 32); };
    const int first_slab = current(mine.first_slab);
    if (first_slab < 0) break;
    const Batch batch(problem, current(mine.batch), MAPPED ? current(mine.expert) : 0);
    const int first_step = STREAM_K ? current(mine.first_step) : (schedule.steps * split_rank() + SPLIT - 1) / SPLIT;
    const int end_step = STREAM_K ? current(mine.end_step) : (schedule.steps * (split_rank() + 1) + SPLIT - 1) / SPLIT;
    work(Tile{batch, first_slab, first_step, end_step, int(schedule.share), SHORT_TAIL && current(mine.is_short)});
    if (K_PARTS > 1) break;  // The inbox serves once.
  }
}
