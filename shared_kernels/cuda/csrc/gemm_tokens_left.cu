// y = x @ W^T in FP8 for many tokens, on sm_90. Here tokens are the left operand. A thread then needs
// a few scales for a step, where gemm_wgmma8.cu reads one for every two sums, and it has room for
// a tile of 256 rows, as each half's fresh sums reuse the same registers.
// Compile-time: as in pipeline.cuh. A warpgroup has 64 tokens and all the rows, in TILES blocks.
//
// Sharing the tensor cores, the warpgroups fall into turns: one adds its fresh sums while the other multiplies.
#include "step8.cuh"
#include "token_outputs.cuh"

static_assert(TOKENS == BLOCK && CONSUMERS == 2 && SPLIT == 1 && (!GROUPED || BLOCK_ROWS == BLOCK));

// All that a thread needs of the current stage. Like its operands, it is built a step ahead.
struct Step {
  static constexpr bool SCALED = GROUPED || X_BLOCK_COLUMNS;
  int stage;
  Operands operands;
  ScalePair block_scales[TILES];  // A block's even rows share a scale, and so do its odd ones.
  XScale::Bits token_scales[2];

  Step(const Consumer& me, bool exists = true)
      : stage(me.at.stage), operands(me.shared.x[stage][0][64 * warpgroup_of(me)], me.shared.records[stage]) {
    me.shared.full[stage].wait_if(exists, me.at.phase);
    if (!exists) return;
#pragma unroll
    for (int block = 0; block < TILES; block++)
      if (GROUPED) block_scales[block] = reinterpret_cast<const ScalePair&>(me.shared.tails[stage][block * BLOCK_SLABS]);
#pragma unroll
    for (int i = 0; i < 2; i++)
      if (X_BLOCK_COLUMNS) token_scales[i] = me.shared.x_scales[stage][first_token(me) + 8 * i];
  }

  void start(Sums& fresh, int block) const { operands.start(fresh, false, block * BLOCK * STEP); }

  void add(Sums& sums, Sums& fresh, int block) const {
    pin(fresh);
#pragma unroll
    for (int i = 0; i < BLOCK / 2; i++) {
      const float rows = GROUPED ? block_scales[block][GATED && i % 8 >= 4] : 1;
      sums[i] += fresh[i] * (rows * (X_BLOCK_COLUMNS ? XScale::decode(token_scales[i / 2 % 2]) : 1));
    }
  }
};

inline Step next_step(Consumer& me, bool exists) {
  me.at.advance();
  return Step(me, exists);
}

// The take_ functions return the step that follows, which exists if there is `more`.

// With nothing to scale, the first step's fresh sums are the sums.
inline Step take_first_step(Consumer& me, const Step& step, Sums (&sums)[TILES], bool more) {
#pragma unroll
  for (int block = 0; block < TILES; block++) step.start(sums[block], block);
  const Step next = next_step(me, more);
  wgmma_wait<0>();
#pragma unroll
  for (Sums& block : sums) pin(block);
  me.release(step.stage);
  return next;
}

inline Step take_step(Consumer& me, const Step& step, Sums (&sums)[TILES], bool more) {
  Sums fresh;
  if (TILES == 2) {
    step.start(fresh, 0);
    wgmma_wait<0>();
    step.add(sums[0], fresh, 0);
  }
  step.start(fresh, TILES - 1);
  const Step next = next_step(me, more);
  wgmma_wait<0>();
  me.release(step.stage);
  step.add(sums[TILES - 1], fresh, TILES - 1);
  return next;
}

// A single block leaves registers for two steps at once, which gives the other warpgroup a longer turn.
inline Step take_two_steps(Consumer& me, const Step& first, Sums& sums, bool more) {
  Sums fresh[2];
  first.start(fresh[0], 0);
  const Step second = next_step(me, true);
  second.start(fresh[1], 0);
  wgmma_wait<1>();
  me.release(first.stage);
  first.add(sums, fresh[0], 0);
  const Step next = next_step(me, more);
  pin(sums);
  wgmma_wait<0>();
  me.release(second.stage);
  second.add(sums, fresh[1], 0);
  return next;
}

inline void multiply(Consumer& me, const Tile& tile) {
  if (MAPPED && me.only_gaps(tile.batch, 64 * warpgroup_of(me), 64 * warpgroup_of(me) + 64)) return me.pass_over(tile);
  const Epilogue epilogue(me, tile);
  Sums sums[TILES] = {};

  int left = tile.end_step;  // at least one, as K is not split
  Step step(me);
  if (!Step::SCALED) {
    step = take_first_step(me, step, sums, left > 1);
    left--;
  }
  if constexpr (TILES == 1) {
#pragma unroll 1
    for (; left >= 2; left -= 2) step = take_two_steps(me, step, sums[0], left > 2);
    if (left) take_step(me, step, sums, false);
  } else {
#pragma unroll 1
    for (; left; left--) step = take_step(me, step, sums, left > 1);
  }
  epilogue.store(me, tile.batch, sums);
}
