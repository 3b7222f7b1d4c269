// y = x @ W^T in FP8 for many tokens, on sm_90. Here tokens are the left operand. A thread then needs
// a few scales for a step, where gemm_wgmma8.cu reads one for every two sums, and it has room for
// a tile of 256 rows, as each half's fresh sums reuse the same registers.
// Compile-time: as in pipeline.cuh. A warpgroup has 64 tokens and all the rows, in TILES blocks.
#include "step8.cuh"

constexpr int BLOCK = 128, BLOCK_SLABS = BLOCK / SLAB_ROWS;
static_assert(TOKENS == BLOCK && CONSUMERS == 2 && SPLIT == 1 && (!GROUPED || BLOCK_ROWS == BLOCK));

inline void multiply(Consumer& me, const Tile& tile) {
  const int warp = me.first_tile / TILES, token = warp * 16 + me.lane / 4;  // and token + 8
  if (MAPPED && me.only_gaps(tile.batch, warp / 4 * 64, warp / 4 * 64 + 64)) return me.pass_over(tile);
  float sums[TILES][BLOCK / 2] = {}, partial[BLOCK / 2] = {}, token_scales[2];

  me.acquire_first(tile);
#pragma unroll 1
  for (int step = tile.first_step; step < tile.end_step; step++, me.at.advance()) {
    const int stage = me.at.stage;
#pragma unroll
    for (int block = 0; block < TILES; block++) {
      start_step(partial, me.shared.x[stage][0][warp / 4 * 64], me.shared.records[stage][block * BLOCK_SLABS], false);
      // A block's even rows share a scale, and so do its odd ones.
      const ScalePair pair = reinterpret_cast<const ScalePair&>(me.shared.tails[stage][block * BLOCK_SLABS]);
      float scales[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if (X_BLOCK_ROWS && block == 0 && i < 2) token_scales[i] = XScale::decode(me.shared.x_scales[stage][token + 8 * i]);
        scales[i] = (GROUPED ? pair[GATED ? i / 2 : 0] : 1) * (X_BLOCK_COLUMNS ? token_scales[i % 2] : 1);
      }
      if (block == TILES - 1) me.acquire_next_if(step + 1 < tile.end_step);
      wgmma_wait<0>();
      pin(partial);
      if (block == TILES - 1) me.release(stage);
#pragma unroll
      for (int i = 0; i < BLOCK / 2; i++) sums[block][i] += partial[i] * scales[i % 8 / 2];
    }
  }

  const int slots[] = {tile.batch.slot(token), tile.batch.slot(token + 8)};
  const float tensor_scale = X_BLOCK_ROWS ? 1 : *reinterpret_cast<const float*>(me.problem.x_scales);
#pragma unroll
  for (int slab = 0; slab < SLABS; slab++) {
    Outputs<4> outputs[SLAB_TILES];  // together, as no load can pass a store
#pragma unroll
    for (int t = 0; t < SLAB_TILES; t++)
      outputs[t] = Outputs<4>(tile.batch, (tile.first_slab + slab) * SLAB_ROWS + t * TILE_ROWS + me.lane % 4 * 4);
#pragma unroll
    for (int i = 0; i < 2 * SLAB_TILES; i++) {
      // A tile's even rows come eight columns before its odd ones.
      const float* sum = &sums[slab / BLOCK_SLABS][(slab % BLOCK_SLABS * SLAB_TILES + i / 2) * 8 + i % 2 * 2];
      const float unit = X_BLOCK_ROWS && !X_BLOCK_COLUMNS ? token_scales[i % 2] : tensor_scale;
      outputs[i / 2].store(me.problem, slots[i % 2], {sum[0], sum[4], sum[1], sum[5]}, unit);
    }
  }
}
