// The weighted sum of each token's slots.
#include "common/floats.cuh"
#include "common/overlap.cuh"

constexpr int THREADS = QL_THREADS, TOP_K = QL_TOP_K;
// Rows are read before their ids have come, which spares few tokens a trip to memory. Those of no expert are then dropped.
constexpr bool EAGER = QL_EAGER;

extern "C" __global__ void __launch_bounds__(THREADS)
    combine(Float::Bits* y, const int* ids, const float* weights, Float::Bits* addend, Float::Bits* out, int tokens, int n) {
  let_next_kernel_start();
  const int across = ceil_div(n, RUN);
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  const int token = index / across, column = index % across * RUN;
  wait_for_previous_kernel();
  if (token >= tokens) return;

  with_alignment(n % RUN == 0 && (u64(y) | u64(addend) | u64(out)) % 16 == 0, [&](auto aligned) {
    float sums[RUN] = {};
    auto add = [&](const FloatRun& run, float weight) {
#pragma unroll
      for (int i = 0; i < RUN; i++) sums[i] = fmaf(run[i], weight, sums[i]);
    };
    constexpr int AHEAD = TOP_K < 8 ? TOP_K : 8;  // loads that go out together
    for (int first = 0; first < TOP_K; first += AHEAD) {
      const int first_slot = token * TOP_K + first;
      bool held[AHEAD];
      float factors[AHEAD];
      FloatRun runs[AHEAD] = {};
#pragma unroll
      for (int i = 0; i < AHEAD; i++) {
        held[i] = first + i < TOP_K && ids[first_slot + i] >= 0;
        factors[i] = first + i < TOP_K && weights ? weights[first_slot + i] : 1;
      }
#pragma unroll
      for (int i = 0; i < AHEAD; i++)
        if (EAGER ? first + i < TOP_K : held[i]) runs[i] = FloatRun({y, n, 1}, first_slot + i, column, n, aligned);
#pragma unroll
      for (int i = 0; i < AHEAD; i++) add(EAGER ? runs[i].masked(held[i] ? ~0u : 0) : runs[i], held[i] ? factors[i] : 0);
    }
    if (addend) add(FloatRun({addend, n, 1}, token, column, n, aligned), 1);

    FloatRun([&](int i) { return sums[i]; }).store({out, n, 1}, token, column, n, aligned);
  });
}
