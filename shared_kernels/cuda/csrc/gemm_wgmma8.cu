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
  const Outputs outputs[] = {{tile.batch, me.row(tile, 0)}};
  const float tensor_scale = X_BLOCK_ROWS ? 1 : *reinterpret_cast<const float*>(me.problem.x_scales);
  float sums[1][WIDTH / 2] = {};
  Partial partial[WIDTH / 2] = {};
  const int slab = me.first_tile / SLAB_TILES;
  auto operands_at = [&](Cursor at) { return Operands(me.shared.records[at.stage][slab], me.shared.x[at.stage]); };

  Operands operands = operands_at(me.at);
  me.acquire_first(tile);
#pragma unroll 1
  for (int step = tile.first_step; step < tile.end_step; step++, me.at.advance()) {
    operands.start(partial, EXACT);
    operands = operands_at(me.at.next());
    me.acquire_next_if(step + 1 < tile.end_step);

    const auto* x_scales = reinterpret_cast<const TokenScales*>(me.shared.x_scales[me.at.stage]) + me.lane % 4;
    float scale[2] = {1, 1};
    if (GROUPED) {
      const ScalePair pair = reinterpret_cast<const ScalePair*>(me.shared.tails[me.at.stage][slab])[me.pair_in_slab(0)];
      scale[0] = pair[0], scale[1] = pair[BLOCK_ROWS == 1 || GATED];
    }
    wgmma_wait<0>();
    pin(partial);

    const bool last = step + 1 == tile.end_step;
    me.release(me.at.stage, !X_BLOCK_COLUMNS && !last);
    if (!EXACT || last) {
#pragma unroll
      for (int octet = 0; octet < WIDTH / 8; octet++) {
        const TokenScales tokens = x_scales[4 * octet];
#pragma unroll
        for (int i = 0; i < 4; i++)
          sums[0][4 * octet + i] += value_of(partial[4 * octet + i]) * (scale[i / 2] * (X_BLOCK_COLUMNS ? tokens[i % 2] : 1));
      }
    }
    if (X_BLOCK_ROWS && !X_BLOCK_COLUMNS && last) {
#pragma unroll
      for (int i = 0; i < WIDTH / 2; i++) sums[0][i] *= x_scales[i / 4 * 4][i % 2];
    }
    if (X_BLOCK_COLUMNS || last) me.release(me.at.stage);
  }
  me.finish(tile.batch, sums, outputs, tensor_scale);
}

inline void multiply(Consumer& me, const Tile& tile) {
  me.at_its_width(tile.batch, [&](auto width) { multiply_tokens<width>(me, tile); });
}
