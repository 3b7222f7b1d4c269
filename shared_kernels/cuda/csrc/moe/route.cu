// Routing as a launch of its own.
#include "common/overlap.cuh"
#include "moe/routing.cuh"

constexpr int THREADS = QL_THREADS;

extern "C" __global__ void __launch_bounds__(THREADS) route(routing::Router router, int* ids) {
  let_next_kernel_start();
  const i64 token = i64(blockIdx.x) * (THREADS / 32) + routing::warp_index();
  wait_for_previous_kernel();
  if (token < router.tokens) routing::route_token(router, token, ids);
}
