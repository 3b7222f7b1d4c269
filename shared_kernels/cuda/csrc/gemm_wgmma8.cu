// y = x @ W^T on the FP8 or INT8 tensor cores of sm_90. Codes go in as they are.
// Compile-time: as in pipeline.cuh.
#include "step8.cuh"
static_assert(TILES == 1 && GROUPS <= 1);

// Integer sums are exact, so they run to the end.
constexpr bool EXACT = Element::IS_INTEGER;
using Partial = Either<EXACT, u32, float>;
inline float value_of(float partial) { return partial; }
inline float value_of(u32 partial) { return int(partial); }

// The scales of a thread's two tokens in one octet.
struct alignas(2 * sizeof(XScale::Bits)) TokenScales {
  XScale::Bits bits[2];
  float operator[](int token) const { return XScale::decode(bits[token]); }
};

template <int WIDTH> void multiply_tokens(Consumer& me, const Tile& tile) {
  // A narrow wgmma is mostly latency, so several steps run before any is waited for.
  constexpr int AT_ONCE = EXACT || TOKENS > 32 || STAGES < 4 ? 1 : TOKENS > 16 || STAGES < 9 ? 2 : 4;
  const Outputs<2> outputs[] = {{tile.batch, me.row(tile, 0)}};
  const float tensor_scale = X_BLOCK_ROWS ? 1 : *reinterpret_cast<const float*>(me.problem.x_scales);
  const int slab = me.first_tile / SLAB_TILES;
  float sums[1][WIDTH / 2] = {};
  Partial partials[AT_ONCE][WIDTH / 2] = {};

  auto add = [&](const Partial (&partial)[WIDTH / 2], int stage, ScalePair weight_scales, bool last) {
    const auto* x_scales = reinterpret_cast<const TokenScales*>(me.shared.x_scales[stage]) + me.lane % 4;
    me.release(stage, !X_BLOCK_COLUMNS && !last);
    if (!EXACT || last) {
#pragma unroll
      for (int octet = 0; octet < WIDTH / 8; octet++) {
        const TokenScales tokens = x_scales[4 * octet];
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const float scale = GROUPED ? weight_scales[BLOCK_ROWS == 1 || GATED ? i / 2 : 0] : 1;
          sums[0][4 * octet + i] += value_of(partial[4 * octet + i]) * (scale * (X_BLOCK_COLUMNS ? tokens[i % 2] : 1));
        }
      }
    }
    if (X_BLOCK_ROWS && !X_BLOCK_COLUMNS && last) {
#pragma unroll
      for (int i = 0; i < WIDTH / 2; i++) sums[0][i] *= x_scales[i / 4 * 4][i % 2];
    }
    if (X_BLOCK_COLUMNS || last) me.release(stage);
  };

  me.acquire_first(tile);
#pragma unroll 1
  for (int step = tile.first_step; step < tile.end_step; step += AT_ONCE) {
    int stages[AT_ONCE];
    ScalePair weight_scales[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      // Past the end it repeats the first step, for nothing: a branch would serialize wgmma.
      const bool exists = i == 0 || step + i < tile.end_step;
      stages[i] = exists ? me.at.stage : stages[0];
      start_step(partials[i], me.shared.records[stages[i]][slab], me.shared.x[stages[i]], EXACT);
      if (GROUPED) weight_scales[i] = reinterpret_cast<const ScalePair*>(me.shared.tails[stages[i]][slab])[me.pair_in_slab(0)];
      me.acquire_next_if(step + i + 1 < tile.end_step);
      if (exists) me.at.advance();
    }
    wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      pin(partials[i]);
      if (i == 0 || step + i < tile.end_step) add(partials[i], stages[i], weight_scales[i], step + i + 1 == tile.end_step);
    }
  }
  me.finish(tile.batch, sums, outputs, tensor_scale);
}

inline void multiply(Consumer& me, const Tile& tile) {
  me.at_its_width(tile.batch, [&](auto width) { multiply_tokens<width>(me, tile); });
}
