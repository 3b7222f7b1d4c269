// y = x @ W^T on the FP8 or INT8 tensor cores of sm_90. Codes go in as they are.
#include "gemm/sm90/step8.cuh"
static_assert(TILES == 1 && GROUPS <= 1 && !HALVES);

// Integer sums are exact, so they run to the end.
constexpr bool EXACT = Element::IS_INTEGER;
using Partial = Either<EXACT, int, float>;

template <int WIDTH> void multiply(Consumer& consumer, const Tile& tile) {
  const Outputs outputs[] = {{tile.batch, consumer.row(tile, 0)}};
  const float tensor_scale = X_BLOCK_ROWS ? 1 : tile.batch.token_scale(0);
  float sums[1][WIDTH / 2] = {};
  Partial partial[WIDTH / 2] = {};
  const int slab = consumer.first_tile / SLAB_TILES;
  auto operands_at = [&](auto at) { return Operands(consumer.shared.ring.records[at.stage][slab], consumer.shared.ring.x[at.stage]); };

  Operands operands = operands_at(consumer.at);
  consumer.acquire_first(tile);
#pragma unroll 1
  for (int step = tile.first_step; step < tile.end_step; step++, consumer.at.advance()) {
    operands.start(partial, EXACT);
    operands = operands_at(consumer.at.next());
    consumer.acquire_next_if(step + 1 < tile.end_step);

    const auto* x_scales = consumer.x_scales(consumer.at.stage);
    float scale[2] = {1, 1};
    if (GROUPED) {
      const ScalePair pair =
          reinterpret_cast<const ScalePair*>(consumer.shared.ring.tails[consumer.at.stage][slab])[consumer.pair_in_slab(0)];
      scale[0] = pair[0], scale[1] = pair[BLOCK_ROWS == 1 || GATED];
    }
    wgmma_wait<0>();
    pin(partial);

    const bool last = step + 1 == tile.end_step;
    consumer.release(consumer.at.stage, !X_BLOCK_COLUMNS && !last);
    if (!EXACT || last) {
#pragma unroll
      for (int octet = 0; octet < WIDTH / 8; octet++) {
        const TokenScales tokens = x_scales[4 * octet];
#pragma unroll
        for (int i = 0; i < 4; i++)
          sums[0][4 * octet + i] += float(partial[4 * octet + i]) * (scale[i / 2] * (X_BLOCK_COLUMNS ? tokens[i % 2] : 1));
      }
    }
    if (last) consumer.conclude(consumer.at.stage, sums);
    if (X_BLOCK_COLUMNS || last) consumer.release(consumer.at.stage);
  }
  consumer.finish(tile, sums, outputs, tensor_scale);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    gemm_wgmma_8bit(const __grid_constant__ Problem problem, const __grid_constant__ TensorMaps maps) {
  run_pipeline(problem, maps, [](Consumer& consumer, const Tile& tile) {
    consumer.at_its_width(tile.batch, [&](auto width) { multiply<width>(consumer, tile); });
  });
}
