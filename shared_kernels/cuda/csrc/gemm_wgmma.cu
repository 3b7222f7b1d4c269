// y = x @ W^T on wgmma for 16-bit x, on sm_90. Weights are decoded in registers.
// Compile-time: as in pipeline.cuh, and BATCH (fragments decoded per wgmma group).
#include "decode.cuh"
#include "pipeline.cuh"

// Scales that span a row wait for the epilogue.
using Decoder = Either<GROUPED, WeightDecoder, CodeDecoder>;

inline void load_group(CodeDecoder&, const u8*, int) {}
inline void load_group(WeightDecoder& decode, const u8* record, int pair) {
  decode = WeightDecoder(reinterpret_cast<const ScalePair*>(record + SCALES_AT)[pair],
                         ZERO_POINT ? reinterpret_cast<const u16*>(record + ZEROS_AT)[pair] : 0);
}
inline void load_row(CodeDecoder& decode, const Weights& weights, int row) { decode = CodeDecoder(row_zeros(weights, row)); }
inline void load_row(WeightDecoder&, const Weights&, int) {}

inline void multiply(Consumer& me, int first_slab, int first_token, int first_step, int end_step) {
  float sums[TILES][TOKENS / 2] = {};
  Decoder decode[TILES];
  OutputPair outputs[TILES];
#pragma unroll
  for (int t = 0; t < TILES; t++) {
    outputs[t] = me.output(first_slab, first_token, t);
    load_row(decode[t], me.problem.weights, me.row(first_slab, t));
    pin(sums[t]);
  }

  int previous_stage = -1;
#pragma unroll 1
  for (int step = first_step; step < end_step; step++, me.at.advance()) {
    me.shared.full[me.at.stage].wait(me.at.phase);
    const u64 x = describe_swizzled(me.shared.x[me.at.stage]);
    LaneCodes codes[TILES];
#pragma unroll
    for (int t = 0; t < TILES; t++) codes[t].load(me.codes(t), me.lane);

    // One batch is decoded while the one before it multiplies.
#pragma unroll
    for (int batch = 0; batch < FRAGMENTS; batch += BATCH) {
      u32 fragments[BATCH * TILES][4];
#pragma unroll
      for (int i = 0; i < BATCH * TILES; i++) {
        const int f = batch + i / TILES, t = i % TILES;
        if (f * 16 % GROUP == 0) load_group(decode[t], me.record(t), f * 16 / GROUP * (SLAB_ROWS / 2) + me.pair_in_slab(t));
#pragma unroll
        for (int pair = 0; pair < 4; pair++) fragments[i][pair] = decode[t](codes[t], 4 * f + pair);
        pin(fragments[i]);
      }
      wgmma_begin();
#pragma unroll
      for (int i = 0; i < BATCH * TILES; i++) {
        const int column = (batch + i / TILES) * 16;
        wgmma(sums[i % TILES], fragments[i], x + (column / BOX * sizeof(me.shared.x[0][0]) + column % BOX * 2) / 16, true);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (batch == 0 && previous_stage >= 0) me.release(previous_stage);
    }
    previous_stage = me.at.stage;
  }
  wgmma_wait<0>();
#pragma unroll
  for (int t = 0; t < TILES; t++) pin(sums[t]);
  if (previous_stage >= 0) me.release(previous_stage);
  me.finish(sums, outputs, Decoder::UNIT);
}
