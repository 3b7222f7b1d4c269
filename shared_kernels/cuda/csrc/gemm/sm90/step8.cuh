// One step on the 8-bit tensor cores. For FP8 they keep only some 14 bits of a running sum, so
// every step starts a fresh one, which the kernel scales and adds in FP32.
#pragma once
#include "gemm/sm90/pipeline.cuh"

// Meant to be built a step ahead: between adding one step and starting the next, every cycle counts.
struct Operands {
  Swizzled left, right;

  Operands(const void* left_rows, const void* right_rows) : left(left_rows), right(right_rows) {
    asm volatile("" : "+r"(left.start), "+r"(right.start));  // or the compiler would put that work off
  }

  // `fresh` is ready after wgmma_wait.
  template <class Sum, int COUNT> void start(Sum (&fresh)[COUNT], bool add, int right_offset = 0) const {
    pin(fresh);
    wgmma_begin();
#pragma unroll
    for (int column = 0; column < STEP; column += 32) wgmma(fresh, left.from(column), right.from(right_offset + column), add || column > 0);
    wgmma_commit();
  }
};
