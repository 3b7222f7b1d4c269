// The quantizer as a launch of its own, and the pass that finds the range of a whole matrix for it.
#include "convert/quantize.cuh"

constexpr int RANGE_THREADS = QL_RANGE_THREADS, RANGE_COLUMNS = QL_RANGE_COLUMNS;  // A warp of find_range reads so many at once.

// Leaves one range for each block of threads. Every block of `quantize` merges them all, so they must be few.
extern "C" __global__ void __launch_bounds__(RANGE_THREADS) find_range(Floats source, int n, int k, Range* ranges) {
  constexpr int IN_FLIGHT = RANGE_COLUMNS / (32 * RUN);
  let_next_kernel_start();
  const u32 across = ceil_div(k, RANGE_COLUMNS), pieces = n * across, warps = gridDim.x * (RANGE_THREADS / 32);
  wait_for_previous_kernel();
  Range range;
  with_alignment(source.is_aligned(k), [&](auto aligned) {
    for (u32 piece = threadIdx.x / 32 * gridDim.x + blockIdx.x; piece < pieces; piece += warps) {
      // From the last row up, so that L2 still holds the first ones for the second pass.
      const int row = n - 1 - piece / across, first = piece % across * RANGE_COLUMNS + threadIdx.x % 32 * RUN;
      FloatRun runs[IN_FLIGHT] = {};
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++)
        if (const int column = first + i * 32 * RUN; column < k) runs[i] = FloatRun(source, row, column, k, aligned);
#pragma unroll
      for (const FloatRun& run : runs) include(range, run);
    }
  });
  merge<RANGE_THREADS, RANGE_THREADS>(range);
  if (threadIdx.x == 0) ranges[blockIdx.x] = range;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    quantize(Plain plain, Floats source, const Range* ranges, int range_count, float eps) {
  let_next_kernel_start();
  quantize_share(blockIdx.x, plain, source, ranges, range_count, eps);
}
