// Rows of a prepack to dense floats, for the framework's matmul. Each weight is scaled in FP32 and rounded
// once. A warp takes one tile of a record, and turns it in shared memory so that it leaves in whole lines.
#include "common/floats.cuh"
#include "common/overlap.cuh"
#include "gemm/decode.cuh"
using namespace packed;
static_assert(!EIGHT_BIT && !GATED && sizeof(Float::Bits) == 2);

extern "C" __global__ void __launch_bounds__(SLAB_TILES * 32) decode_rows(Weights weights, int first_slab, int rows, Floats out) {
  constexpr int RUNS = STEP / RUN;
  __shared__ FloatRun tiles[SLAB_TILES][2][TILE_ROWS / 2][RUNS + 1];  // Even rows come first. The padding spreads them over the banks.
  const int tile = threadIdx.x / 32, lane = threadIdx.x % 32, pair = tile * 8 + lane / 4;
  const int slab = blockIdx.x / weights.steps(), step = blockIdx.x % weights.steps(), row = (first_slab + slab) * SLAB_ROWS + 2 * pair;
  let_next_kernel_start();
  wait_for_previous_kernel();

  const u8* record = weights.record(first_slab + slab, step);
  LaneCodes codes;
  codes.load(record + tile * TILE_BYTES, lane);
  const float2 row_scales = weights.scales_of_rows(row);
  CodeDecoder decode(weights.zeros_of_rows(row));
  float scales[] = {CodeDecoder::UNIT * row_scales.x, CodeDecoder::UNIT * row_scales.y};
#pragma unroll
  for (int i = 0; i < 4 * FRAGMENTS; i++) {
    if (GROUPED && i % (GROUP / 4) == 0) {
      const int index = i / (GROUP / 4) * (SLAB_ROWS / 2) + pair;
      const ScalePair group = reinterpret_cast<const ScalePair*>(record + SCALES_AT)[index];
      scales[0] = CodeDecoder::UNIT * group[0] * row_scales.x, scales[1] = CodeDecoder::UNIT * group[1] * row_scales.y;
      if (ZERO_POINT) decode = CodeDecoder(reinterpret_cast<const u16*>(record + ZEROS_AT)[index]);
    }
    const u32 values = decode(codes, i);
    tiles[tile][i % 2][lane / 4][i / 2].words[lane % 4] =
        Float::pair(Half::decode(values) * scales[i % 2], Half::decode(values >> 16) * scales[i % 2]);
  }
  __syncwarp();
#pragma unroll
  for (int i = lane; i < TILE_ROWS * RUNS; i += 32) {
    const int line = i / RUNS, to = slab * SLAB_ROWS + tile * TILE_ROWS + line;
    if (to < rows) tiles[tile][line % 2][line / 2][i % RUNS].store(out, to, step * STEP + i % RUNS * RUN, weights.k);
  }
}
