// The plain layout to floats. Scales that are null count as 1.
#include "common/floats.cuh"
#include "common/overlap.cuh"
#include "common/plain.cuh"

constexpr int THREADS = QL_THREADS;

extern "C" __global__ void __launch_bounds__(THREADS) dequantize(Plain plain, Floats out) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int across = ceil_div(plain.k, RUN);
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  const int row = index / across, column = index % across * RUN;
  if (row >= plain.n) return;
  const u64 codes = plain.load_run(row, column);
  const float scale = plain.scales.data ? Scale::decode(plain.scale_at(row, column)) : 1, outer = OUTER_SCALE ? plain.outer_at(row) : 1;
  const float zero = ZERO_POINT ? plain.zero_at(row, column) : 0;
  FloatRun run = {};
#pragma unroll
  for (int i = 0; i < RUN; i++) run.set(i, Float::encode(value_in_run(codes, i, zero, scale, outer)));
  run.store(out, row, column, plain.k);
}
