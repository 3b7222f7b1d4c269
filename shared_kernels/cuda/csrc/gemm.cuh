// What the GEMM kernels share: their arguments, dependent launch and the way out to y.
#pragma once
#include "decode.cuh"

struct Problem {
  packed::Weights weights;
  const Activation::Bits* x;
  const Activation::Bits* bias;  // may be null
  Activation::Bits* y;
  i64 x_stride;
  int tokens;
};

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// With dependent launch a kernel starts while the one ahead still runs. Until it has waited,
// it may touch nothing but the weights.
inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The zero points of rows `row` and `row + 1`, where they span the row.
inline u32 row_zeros(const packed::Weights& weights, int row) {
  if (!ZERO_POINT || packed::GROUPED || row >= weights.n) return 0;
  return *reinterpret_cast<const u16*>(weights.row_zeros() + row);
}

// Two neighbouring outputs of the tokens from `first_token` on. Built early, so that its loads
// are back when needed.
struct OutputPair {
  Activation::Bits* y;
  int row, tokens;
  float scale[2] = {1, 1};
  Activation::Bits bias[2] = {};

  OutputPair() = default;
  OutputPair(const Problem& problem, int row, int first_token)
      : y(problem.y + i64(first_token) * problem.weights.n + row),
        row(row),
        tokens(row < problem.weights.n ? problem.tokens - first_token : 0) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (row + i >= problem.weights.n) continue;
      if (!packed::GROUPED) scale[i] = problem.weights.row_scales()[row + i];
      if (problem.bias) bias[i] = problem.bias[row + i];
    }
  }

  // The sums are in units of `unit`.
  void store(const Problem& problem, int token, float first, float second, float unit) const {
    first = fmaf(first, unit * scale[0], Activation::decode(bias[0]));
    second = fmaf(second, unit * scale[1], Activation::decode(bias[1]));
    Activation::Bits* out = y + u64(u32(token)) * u32(problem.weights.n);
    if constexpr (sizeof(Activation::Bits) == 2 && EVEN_ROWS) {
      // Predicated by hand: the compiler would branch around every store.
      asm volatile("{ .reg .pred held; setp.lt.s32 held, %2, %3; @held st.global.b32 [%0], %1; }"
                   ::"l"(out), "r"(Half::pair(first, second)), "r"(token), "r"(tokens));
    } else if (token < tokens) {
      out[0] = Activation::encode(first);
      if (row + 1 < problem.weights.n) out[1] = Activation::encode(second);
    }
  }
};
