// The sums of gemm_wgmma_tokens_a.cu, and their way to y.
#pragma once
#include "gemm/sm90/pipeline.cuh"

constexpr int BLOCK = 128, BLOCK_SLABS = BLOCK / SLAB_ROWS, BLOCK_TILES = BLOCK / TILE_ROWS;

// Two tokens by 32 rows: four neighbouring rows of each tile, the even ones first.
using Sums = float[BLOCK / 2];

inline int warpgroup_of(const Consumer& consumer) { return consumer.first_tile / TILES / 4; }
// The first of a thread's tokens. The other is 8 further.
inline int first_token(const Consumer& consumer) { return consumer.first_tile / TILES * 16 + consumer.lane / 4; }

// A thread's part of one token's row of y. A store costs by the lines of memory that it touches. So
// neighbouring lanes trade results where they can: each stores eight rows of one tile, not four of two.
struct Line {
  static constexpr bool TRADES = Results<8>::WHOLE;
  int slot, rows;
  Output::Bits* y;
  bool odd;

  Line(const Batch& batch, int token, int first_row, int lane) : slot(batch.slot(token)), odd(lane % 2) {
    const int row = first_row + (TRADES ? odd * TILE_ROWS + lane % 4 / 2 * 8 : lane % 4 * 4);
    rows = u32(slot) < batch.slots() ? batch.weights.n - row : 0;
    y = batch.problem.y + start_of(batch.problem, slot) + row / JOINED;
  }

  template <int COUNT> void store(int row, const Results<COUNT>& results) const { results.store(row < rows, y + row / JOINED, rows - row); }

  void store(int row, const Results<4>& upper, const Results<4>& lower) const {
    if constexpr (TRADES) {
      constexpr int WORDS = sizeof(upper) / 4;
      Results<8> traded;
#pragma unroll
      for (int i = 0; i < WORDS; i++) {
        const u32 theirs = __shfl_xor_sync(~0u, odd ? upper.words[i] : lower.words[i], 1);
        traded.words[i] = odd ? theirs : upper.words[i];
        traded.words[WORDS + i] = odd ? lower.words[i] : theirs;
      }
      store(row, traded);
    } else {
      store(row, upper), store(row + TILE_ROWS, lower);
    }
  }
};

// The tensor cores idle from a tile's last step to the next one's first. So what that stretch needs is
// loaded before the steps, each row's terms by one thread, and shared afterwards.
struct Epilogue {
  static constexpr int PAIRS = ROWS / 2;
  const int first_row;
  const RowTerms my_rows;
  float units[2];

  Epilogue(const Consumer& consumer, const Tile& tile)
      : first_row(tile.first_slab * SLAB_ROWS), my_rows(tile.batch, first_row + threadIdx.x % PAIRS * 2) {
#pragma unroll
    for (int i = 0; i < 2; i++) units[i] = tile.batch.token_scale(first_token(consumer) + 8 * i);
  }

  template <int BLOCKS> void store(const Consumer& consumer, const Batch& batch, const Sums (&sums)[BLOCKS]) const {
    const int warpgroup = warpgroup_of(consumer);
    float4* terms = consumer.shared.row_terms[warpgroup];
    sync_warpgroup(warpgroup);  // the last tile's have been read
    if (threadIdx.x % 128 < PAIRS) terms[threadIdx.x % PAIRS] = my_rows.floats();
    sync_warpgroup(warpgroup);

    const Line lines[] = {{batch, first_token(consumer), first_row, consumer.lane},
                          {batch, first_token(consumer) + 8, first_row, consumer.lane}};
    auto results = [&](int tile, int i) {
      const float* sum = &sums[tile / BLOCK_TILES][tile % BLOCK_TILES * 8 + i * 2];
      const float4* mine = terms + tile * TILE_ROWS / 2 + consumer.lane % 4 * 2;
      // As in gemm_wgmma_8bit.cu, a token's own scale goes on the sums, so that both give the same bits.
      const float own = X_BLOCK_ROWS ? units[i] : 1, unit = X_BLOCK_ROWS ? 1 : units[i];
      return Results<4>(consumer.problem, lines[i].slot, {sum[0] * own, sum[4] * own, sum[1] * own, sum[5] * own}, unit,
                        {mine[0], mine[1]});
    };
#pragma unroll
    for (int tile = 0; tile < BLOCKS * BLOCK_TILES; tile += 2) {
      const Results<4> both[2][2] = {{results(tile, 0), results(tile + 1, 0)}, {results(tile, 1), results(tile + 1, 1)}};
#pragma unroll
      for (int i = 0; i < 2; i++) lines[i].store(tile * TILE_ROWS, both[i][0], both[i][1]);
    }
  }
};
