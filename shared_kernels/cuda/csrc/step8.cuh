// One step on the 8-bit tensor cores. For FP8 they keep only some 14 bits of a running sum, so
// every step starts a fresh one, which the kernel scales and adds in FP32.
#pragma once
#include "pipeline.cuh"

// Both operands are swizzled rows of 128 bytes. `partial` is ready after wgmma_wait<0>().
template <class Sum, int COUNT> void start_step(Sum (&partial)[COUNT], const void* left, const void* right, bool add) {
  const u64 a = describe_swizzled(left), b = describe_swizzled(right);
  pin(partial);
  wgmma_begin();
#pragma unroll
  for (int column = 0; column < STEP; column += 32) wgmma(partial, a + column / 16, b + column / 16, add || column > 0);
  wgmma_commit();
}
