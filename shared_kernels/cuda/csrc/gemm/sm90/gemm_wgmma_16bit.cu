// y = x @ W^T on wgmma for 16-bit x, on sm_90. Weights are decoded in registers.
#include "gemm/decode.cuh"
#include "gemm/sm90/pipeline.cuh"

constexpr int BURST = QL_BURST;  // The fragments that are decoded for one group of wgmma.
static_assert(!X_BLOCK_COLUMNS);

// Scales that span a row wait for the epilogue.
using GroupDecoder = Either<BlockFloatDecoder::SERVES, BlockFloatDecoder, WeightDecoder>;
using Decoder = Either<GROUPED, GroupDecoder, CodeDecoder>;

// Leaves the last stage held, and gives its number. `previous_stage` is one that is held already, or -1.
template <int SUMS>
int add_steps(Consumer& consumer, int first, int end, int previous_stage, Decoder (&decode)[TILES], float (&sums)[TILES][SUMS]) {
#pragma unroll
  for (int t = 0; t < TILES; t++) pin(sums[t]);
#pragma unroll 1
  for (int step = first; step < end; step++, consumer.at.advance()) {
    consumer.acquire();
    const Swizzled x(consumer.shared.ring.x[consumer.at.stage]);
    LaneCodes codes[TILES];
#pragma unroll
    for (int t = 0; t < TILES; t++)
      if (!WIDE) codes[t].load(consumer.codes(t), consumer.lane);

    // One burst is decoded while the one before it multiplies.
#pragma unroll
    for (int burst = 0; burst < FRAGMENTS; burst += BURST) {
      u32 fragments[BURST * TILES][4];
#pragma unroll
      for (int i = 0; i < BURST * TILES; i++) {
        const int f = burst + i / TILES, t = i % TILES;
        // Wide codes are their own fragments: loaded any earlier, they would land under a running wgmma.
        if (WIDE) codes[t].load(consumer.codes(t), consumer.lane, f * VECTORS / FRAGMENTS, VECTORS / FRAGMENTS);
        if (GROUPED && f * 16 % GROUP == 0) load_group(decode[t], consumer.scales(t, f * 16 / GROUP), consumer.zeros(t, f * 16 / GROUP));
#pragma unroll
        for (int pair = 0; pair < 4; pair++) fragments[i][pair] = decode[t](codes[t], 4 * f + pair);
        pin(fragments[i]);
      }
      wgmma_begin();
#pragma unroll
      for (int i = 0; i < BURST * TILES; i++) {
        wgmma(sums[i % TILES], fragments[i], x.from(x_offset((burst + i / TILES) * 16)), true);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (burst == 0) consumer.release(previous_stage, previous_stage >= 0);
    }
    previous_stage = consumer.at.stage;
  }
  wgmma_wait<0>();
#pragma unroll
  for (int t = 0; t < TILES; t++) pin(sums[t]);
  return previous_stage;
}

template <int WIDTH> void multiply(Consumer& consumer, const Tile& tile) {
  float sums[TILES][WIDTH / 2] = {};
  Decoder decode[TILES];
  Outputs outputs[TILES];
#pragma unroll
  for (int t = 0; t < TILES; t++) {
    outputs[t] = Outputs(tile.batch, consumer.row(tile, t));
    load_row(decode[t], tile.batch.row_zeros(consumer.row(tile, t)));
  }
  // The tensor cores would idle while a load after the steps is under way.
  const float unit = Decoder::UNIT * (X_BLOCK_ROWS ? 1 : tile.batch.token_scale(0));

  FirstHalf<WIDTH / 2> first_half;
  const int middle = HALVES ? first_half.end(tile) : tile.end_step;
  int stage = add_steps(consumer, tile.first_step, middle, -1, decode, sums);
  if (HALVES) first_half.take(sums), stage = add_steps(consumer, middle, tile.end_step, stage, decode, sums);
  if (stage >= 0) consumer.conclude(stage, sums, first_half);
  consumer.release(stage, stage >= 0);
  consumer.finish(tile, sums, outputs, unit);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    gemm_wgmma_16bit(const __grid_constant__ Problem problem, const __grid_constant__ TensorMaps maps) {
  run_pipeline(problem, maps, [](Consumer& consumer, const Tile& tile) {
    consumer.at_its_width(tile.batch, [&](auto width) { multiply<width>(consumer, tile); });
  });
}
