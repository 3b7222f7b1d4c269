// Rows of a prepack to dense floats, for the framework's matmul. Each weight is scaled in FP32 and rounded
// once. A warp takes one tile of a record, and turns it in shared memory so that it leaves in whole lines.
#include "common/floats.cuh"
#include "common/overlap.cuh"
#include "gemm/decode.cuh"
using namespace packed;
static_assert(!GATED && sizeof(Float::Bits) == 2);

constexpr int RUNS = STEP / RUN;

// A tile's values. Even rows come first, and the padding spreads them over the banks.
struct Values {
  FloatRun lines[2][TILE_ROWS / 2][RUNS + 1];
  FloatRun& at(int row, int column) { return lines[row % 2][row / 2][column / RUN]; }
};

// A lane's share of one tile's step.
struct Tile {
  const Weights& weights;
  const u8* record;
  int first_row, lane;
  LaneCodes codes;

  int pair_in_slab(int row, int group) const { return (group * SLAB_ROWS + first_row % SLAB_ROWS + row) / 2; }
  // Of a row and the next.
  float2 scales(int row, int group, float unit) const {
    const float2 rows = weights.scales_of_rows(first_row + row);
    if (!GROUPED) return {unit * rows.x, unit * rows.y};
    const ScalePair groups = reinterpret_cast<const ScalePair*>(record + SCALES_AT)[pair_in_slab(row, group)];
    return {unit * groups[0] * rows.x, unit * groups[1] * rows.y};
  }

  void decode_fragments(Values& values) const {
    const int row = row_of(lane, 0);
    HalfDecoder decode(weights.zeros_of_rows(first_row + row));
#pragma unroll
    for (int group = 0; group < STEP / GROUP; group++) {
      const float2 both = scales(row, group, HalfDecoder::UNIT);
      if (GROUPED && ZERO_POINT) decode = HalfDecoder(reinterpret_cast<const u16*>(record + ZEROS_AT)[pair_in_slab(row, group)]);
#pragma unroll
      for (int in_group = 0; in_group < GROUP / 4; in_group++) {
        const int i = group * GROUP / 4 + in_group;
        // In the 8-bit order, neighbouring columns are in the same half of two pairs.
        const u32 pair = EIGHT_BIT ? __byte_perm(decode(codes, i & ~2), decode(codes, i | 2), i & 2 ? 0x7632 : 0x5410) : decode(codes, i);
        const u32 column = EIGHT_BIT ? column_of(lane, i & ~2, i / 2 % 2) : column_of(lane, i, 0);
        const float scale = i % 2 ? both.y : both.x;
        values.at(row + i % 2, column).words[column % RUN / 2] = Float::pair(Half::decode(pair) * scale, Half::decode(pair >> 16) * scale);
      }
    }
  }

  // Each of a lane's vectors is 16 neighbours in a row.
  void decode_swizzled(Values& values) const {
#pragma unroll
    for (int run = 0; run < 2 * VECTORS; run++) {
      const int row = row_of(lane, 4 * run);
      const float2 both = scales(row & ~1, 0, 1);
      values.at(row, column_of(lane, 4 * run, 0)) =
          FloatRun([&](int i) { return Element::decode(codes.words[2 * run + i / 4] >> i % 4 * 8 & 0xFF) * (row % 2 ? both.y : both.x); });
    }
  }
};

extern "C" __global__ void __launch_bounds__(SLAB_TILES * 32) decode_rows(Weights weights, int first_slab, int rows, Floats out) {
  __shared__ Values tiles[SLAB_TILES];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int slab = blockIdx.x / weights.steps(), step = blockIdx.x % weights.steps(), top = slab * SLAB_ROWS + warp * TILE_ROWS;
  let_next_kernel_start();
  wait_for_previous_kernel();

  Tile tile{weights, weights.record(first_slab + slab, step), first_slab * SLAB_ROWS + top, int(lane)};
  tile.codes.load(tile.record + warp * TILE_BYTES, lane);
  if constexpr (SWIZZLED) tile.decode_swizzled(tiles[warp]);
  else tile.decode_fragments(tiles[warp]);
  __syncwarp();
  const int column = lane % RUNS * RUN;
  if (step * STEP + column >= weights.k) return;
  with_alignment(out.is_aligned(weights.k), [&](auto aligned) {
#pragma unroll(aligned ? TILE_ROWS : 1)
    for (int first = 0; first < TILE_ROWS; first += 32 / RUNS)
      if (const int row = first + lane / RUNS; top + row < rows)
        tiles[warp].at(row, column).store(out, top + row, step * STEP + column, weights.k, aligned);
  });
}
