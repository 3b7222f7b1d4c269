// y = x @ W^T in FP8 for many tokens, on sm_90. Here tokens are the A operand. A thread then needs
// a few scales for a step, where gemm_wgmma_8bit.cu reads one for every two sums, and it has room for
// a tile of 256 rows, as each half's fresh sums reuse the same registers.
// A warpgroup has 64 tokens and all the rows, in TILES blocks.
//
// Sharing the tensor cores, the warpgroups fall into turns: one adds its fresh sums while the other multiplies.
#include "gemm/sm90/step8.cuh"
#include "gemm/sm90/token_outputs.cuh"

static_assert(TOKENS == BLOCK && CONSUMERS == 2 && K_PARTS == 1 && (!GROUPED || BLOCK_ROWS == BLOCK));

// All that a thread needs of the current stage. Like its operands, it is built a step ahead.
struct Step {
  static constexpr bool SCALED = GROUPED || X_BLOCK_COLUMNS;
  int stage;
  Operands operands;
  ScalePair block_scales[TILES];  // A block's even rows share a scale, and so do its odd ones.
  XScale::Bits token_scales[2];

  Step(const Consumer& consumer, bool exists = true)
      : stage(consumer.at.stage),
        operands(consumer.shared.ring.x[stage][0][64 * warpgroup_of(consumer)], consumer.shared.ring.records[stage]) {
    consumer.shared.full[stage].wait_if(exists, consumer.at.phase);
    fence_gathered_x();
    if (!exists) return;
#pragma unroll
    for (int block = 0; block < TILES; block++)
      if (GROUPED) block_scales[block] = reinterpret_cast<const ScalePair&>(consumer.shared.ring.tails[stage][block * BLOCK_SLABS]);
#pragma unroll
    for (int i = 0; i < 2; i++)
      if (X_BLOCK_COLUMNS) token_scales[i] = consumer.shared.ring.x_scales[stage][first_token(consumer) + 8 * i];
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

inline Step next_step(Consumer& consumer, bool exists) {
  consumer.at.advance();
  return Step(consumer, exists);
}

// The take_ functions return the step that follows, which exists if there is `more`.

// With nothing to scale, the first step's fresh sums are the sums.
template <int BLOCKS> Step take_first_step(Consumer& consumer, const Step& step, Sums (&sums)[BLOCKS], bool more) {
#pragma unroll
  for (int block = 0; block < BLOCKS; block++) step.start(sums[block], block);
  const Step next = next_step(consumer, more);
  wgmma_wait<0>();
#pragma unroll
  for (Sums& block : sums) pin(block);
  consumer.release(step.stage);
  return next;
}

template <int BLOCKS> Step take_step(Consumer& consumer, const Step& step, Sums (&sums)[BLOCKS], bool more) {
  Sums fresh;
  if (BLOCKS == 2) {
    step.start(fresh, 0);
    wgmma_wait<0>();
    step.add(sums[0], fresh, 0);
  }
  step.start(fresh, BLOCKS - 1);
  const Step next = next_step(consumer, more);
  wgmma_wait<0>();
  consumer.release(step.stage);
  step.add(sums[BLOCKS - 1], fresh, BLOCKS - 1);
  return next;
}

// A single block leaves registers for two steps at once, which gives the other warpgroup a longer turn.
inline Step take_two_steps(Consumer& consumer, const Step& first, Sums& sums, bool more) {
  Sums fresh[2];
  first.start(fresh[0], 0);
  const Step second = next_step(consumer, true);
  second.start(fresh[1], 0);
  wgmma_wait<1>();
  consumer.release(first.stage);
  first.add(sums, fresh[0], 0);
  const Step next = next_step(consumer, more);
  pin(sums);
  wgmma_wait<0>();
  consumer.release(second.stage);
  second.add(sums, fresh[1], 0);
  return next;
}

template <int BLOCKS> void multiply(Consumer& consumer, const Tile& tile) {
  const Epilogue epilogue(consumer, tile);
  Sums sums[BLOCKS] = {};

  int left = tile.end_step - tile.first_step;  // at least one
  Step step(consumer);
  if (!Step::SCALED) {
    step = take_first_step(consumer, step, sums, left > 1);
    left--;
  }
  if constexpr (TILES == 1) {  // Beside the code for two blocks, two steps at once would spill.
#pragma unroll 1
    for (; left >= 2; left -= 2) step = take_two_steps(consumer, step, sums[0], left > 2);
    if (left) take_step(consumer, step, sums, false);
  } else {
#pragma unroll 1
    for (; left; left--) step = take_step(consumer, step, sums, left > 1);
  }
  if (completed(tile, sums)) epilogue.store(consumer, tile.batch, sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    gemm_wgmma_tokens_a(const __grid_constant__ Problem problem, const __grid_constant__ TensorMaps maps) {
  run_pipeline(problem, maps, [](Consumer& consumer, const Tile& tile) {
    const int first = 64 * warpgroup_of(consumer);
    if (MAPPED && consumer.only_gaps(tile.batch, first, first + 64)) consumer.pass_over(tile);
    else if (tile.is_short) multiply<1>(consumer, tile);
    else multiply<TILES>(consumer, tile);
  });
}
