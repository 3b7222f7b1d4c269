// mma.sync on a 16-row fragment of weights and eight tokens, 32 bytes of K deep.
// clang-format off: it cannot lay out inline PTX.
#pragma once
#include "common/numbers.cuh"

#define MMA(SUM)                                                                                \
  asm("mma.sync.aligned." QL_MMA " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"       \
      : SUM(sums[0]), SUM(sums[1]), SUM(sums[2]), SUM(sums[3])                                  \
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(x[0]), "r"(x[1]))
inline void mma(float (&sums)[4], const u32 (&weights)[4], const u32* x) { MMA("+f"); }
inline void mma(int (&sums)[4], const u32 (&weights)[4], const u32* x) { MMA("+r"); }
#undef MMA
