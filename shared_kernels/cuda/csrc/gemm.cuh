// What the GEMM kernels share: their arguments, and the way out to y.
#pragma once
#include "overlap.cuh"
#include "packed.cuh"

struct Problem {
  packed::Weights weights;
  const Activation::Bits* x;
  const Output::Bits* bias;  // may be null
  Output::Bits* y;
  i64 x_stride;
  const u8* x_scales;  // of quantized activations, by columns
  int x_scales_stride, tokens;
};

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The zero points of rows `row` and `row + 1`, where they span the row.
inline u32 row_zeros(const packed::Weights& weights, int row) {
  if (!ZERO_POINT || packed::GROUPED || row >= weights.n) return 0;
  return *reinterpret_cast<const u16*>(weights.row_bytes() + row);
}

// Two neighbouring outputs of the tokens from `first_token` on. Built early, so that its loads
// are back when needed.
struct OutputPair {
  Output::Bits* y;
  int row, tokens;
  float scale[2] = {1, 1};
  Output::Bits bias[2] = {};

  OutputPair() = default;
  OutputPair(const Problem& problem, int row, int first_token)
      : y(problem.y + i64(first_token) * problem.weights.n + row),
        row(row),
        tokens(row < problem.weights.n ? problem.tokens - first_token : 0) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (row + i >= problem.weights.n) continue;
      if (packed::ROW_SCALE) scale[i] = problem.weights.row_scales()[row + i];
      if (packed::ROW_NAN && problem.weights.row_bytes()[row + i]) scale[i] = Float32::decode(Float32::NOT_A_NUMBER);
      if (problem.bias) bias[i] = problem.bias[row + i];
    }
  }

  // The sums are in units of `unit`.
  void store(const Problem& problem, int token, float first, float second, float unit) const {
    first = fmaf(first, unit * scale[0], Output::decode(bias[0]));
    second = fmaf(second, unit * scale[1], Output::decode(bias[1]));
    Output::Bits* out = y + u64(u32(token)) * u32(problem.weights.n);
    if constexpr (sizeof(Output::Bits) == 2 && EVEN_ROWS) {
      // Predicated by hand: the compiler would branch around every store.
      asm volatile("{ .reg .pred held; setp.lt.s32 held, %2, %3; @held st.global.b32 [%0], %1; }"
                   ::"l"(out), "r"(Either<SAME<Output, Float16>, Float16, BFloat16>::pair(first, second)), "r"(token), "r"(tokens));
    } else if (token < tokens) {
      out[0] = Output::encode(first);
      if (row + 1 < problem.weights.n) out[1] = Output::encode(second);
    }
  }
};
