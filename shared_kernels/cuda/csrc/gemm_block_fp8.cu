// y = x @ W^T for many tokens with 128x128 and 1x128 FP8 blocks, on sm_90. Here tokens are the left
// operand: a thread then needs three scales for a step, where gemm_wgmma8.cu reads one for every
// two sums and so runs out of shared memory bandwidth.
// Compile-time: as in pipeline.cuh. A warpgroup has 64 tokens and all the rows, in TILES blocks.
#include "step8.cuh"

constexpr int BLOCK = 128, BLOCK_SLABS = BLOCK / SLAB_ROWS;
static_assert(TOKENS == BLOCK && CONSUMERS == 2 && SPLIT == 1 && BLOCK_ROWS == BLOCK && X_BLOCK_COLUMNS == STEP);

inline void multiply(Consumer& me, int first_slab, int first_token, int first_step, int end_step) {
  const int warp = me.first_tile / TILES, token = warp * 16 + me.lane / 4;  // and token + 8
  float sums[TILES][BLOCK / 2] = {}, partial[BLOCK / 2] = {};

#pragma unroll 1
  for (int step = first_step; step < end_step; step++, me.at.advance()) {
    const int stage = me.at.stage;
    me.shared.full[stage].wait(me.at.phase);
#pragma unroll
    for (int block = 0; block < TILES; block++) {
      start_step(partial, me.shared.x[stage][0][warp / 4 * 64], me.shared.records[stage][block * BLOCK_SLABS], false);
      const float weight_scale = reinterpret_cast<const ScalePair&>(me.shared.tails[stage][block * BLOCK_SLABS])[0];
      float scales[2];
#pragma unroll
      for (int i = 0; i < 2; i++) scales[i] = weight_scale * XScale::decode(me.shared.x_scales[stage][token + 8 * i]);
      pin(scales);
      wgmma_wait<0>();
      pin(partial);
      if (block == TILES - 1) __syncwarp(), me.release(stage);
#pragma unroll
      for (int i = 0; i < BLOCK / 2; i++) sums[block][i] += partial[i] * scales[i % 4 / 2];
    }
  }

  // A tile's even rows come eight columns before its odd ones, so sums 4 apart are neighbours in y.
#pragma unroll
  for (int tile = 0; tile < ROWS / TILE_ROWS; tile++) {
    const float* sum = &sums[tile / 8][tile % 8 * 8];
#pragma unroll
    for (int pair = 0; pair < 2; pair++) {
      const int row = first_slab * SLAB_ROWS + tile * TILE_ROWS + me.lane % 4 * 4 + 2 * pair;
      const OutputPair output(me.problem, row, first_token + token);
      output.store(me.problem, 0, sum[pair], sum[pair + 4], 1);
      output.store(me.problem, 8, sum[pair + 2], sum[pair + 6], 1);
    }
  }
}
