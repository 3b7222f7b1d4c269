// What the GEMM kernels share: their arguments, and which rows of x and y meet which weights.
#pragma once
#include "common/copies.cuh"
#include "common/overlap.cuh"
#include "gemm/decode.cuh"

using Output = QL_Output;
constexpr int TOKENS = QL_TOKENS, SHARED_BYTES = QL_SHARED_BYTES;  // Both are a block's.
constexpr bool MAPPED = QL_MAPPED, FACTORS = QL_FACTORS;           // These and FANOUT are as in mapping.py's MappedGemm.
constexpr int FANOUT = QL_FANOUT;
constexpr bool PLAIN = QL_PLAIN;  // The weights are FP8 codes as their caller keeps them, and no prepack.
static_assert(!PLAIN || (packed::SWIZZLED && !MAPPED));
// Quantized x has scales, whether it comes as codes or as their values in 16 bits.
using XScale = QL_XScale;
constexpr bool X_SCALED = QL_X_SCALED;
constexpr int X_BLOCK_ROWS = QL_X_BLOCK_ROWS, X_BLOCK_COLUMNS = QL_X_BLOCK_COLUMNS;

// Keeps the compiler from moving uses of these registers past this point, such as a wgmma fence or wait.
template <int COUNT> void pin(float (&values)[COUNT]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}
template <class Integer, int COUNT> void pin(Integer (&values)[COUNT]) {
#pragma unroll
  for (Integer& value : values) asm volatile("" : "+r"(value)::"memory");
}

// As mapping.py describes it.
struct Mapping {
  const int *slots, *experts;
  const float* factors;
  const Output::Bits* second_bias;
  i64 expert_bytes;
  int width;
  float gate_limit;  // A dense product with a gate has this field alone.
  int settled;       // An earlier mapped product has waited for it. See overlap.cuh.
};

struct PlainWeights {
  const float* scales;  // dense
  i64 stride;           // of the codes' rows, a multiple of 16
};

// What a dense product takes in from the steps around it, and room for sums that pass between blocks.
struct Dense {
  const Output::Bits* residual;  // laid out as y
  const u16* gain;               // of an RMS norm of x, dense
  float eps;
  void* scratch;
};

struct Problem {
  packed::Weights weights;  // the first expert's, like the bias
  const Activation::Bits* x;
  const Output::Bits* bias;  // may be null
  Output::Bits* y;
  i64 x_stride;
  const XScale::Bits* x_scales;  // by columns
  int x_scales_stride, tokens;
  union {
    Mapping mapping;
    PlainWeights plain;
    Dense dense;
  };

  // Rows past the end repeat the last.
  const float* plain_scale(int row, int step = 0) const {
    const u32 block_row = BLOCK_ROWS ? u32(min(row, weights.n - 1)) / max(BLOCK_ROWS, 1) : 0;
    return plain.scales + (packed::GROUPED ? block_row * weights.steps() + step : block_row);
  }

  // These need the mapping to have been waited for.
  int batches() const { return MAPPED ? mapping.experts[0] * (mapping.width / TOKENS) : ceil_div(tokens, TOKENS); }
  int expert_of(int batch) const { return MAPPED ? mapping.experts[1 + u32(batch * TOKENS) / u32(mapping.width)] : 0; }

  // Any scale will do for a gap.
  XScale::Bits x_scale(int source, int step = 0) const {
    return x_scales[i64(step) * x_scales_stride + (X_BLOCK_ROWS ? max(source, 0) : 0)];
  }
};

// TOKENS neighbouring tokens, or slots of one expert.
struct Batch {
  const Problem& problem;
  int first;
  packed::Weights weights;
  const Output::Bits* bias;

  Batch(const Problem& problem, int index) : Batch(problem, index, problem.expert_of(index)) {}
  Batch(const Problem& problem, int index, int expert)
      : problem(problem), first(index * TOKENS), weights(problem.weights), bias(problem.bias) {
    if constexpr (MAPPED) {
      const Mapping& mapping = problem.mapping;
      weights.data += expert * mapping.expert_bytes;
      if (expert) bias = mapping.second_bias ? mapping.second_bias + (expert - 1) * (mapping.second_bias - bias) : nullptr;
    }
  }

  // The row of y. It is negative, or past the last token, where the batch has a gap.
  int slot(int token) const { return MAPPED ? problem.mapping.slots[first + token] : first + token; }
  // As unsigned numbers, slots below this are no gaps.
  u32 slots() const { return MAPPED ? 1u << 31 : problem.tokens; }
  // The row of x, or -1.
  int source(int token) const {
    const int row = slot(token);
    return MAPPED ? (row < 0 ? -1 : u32(row) / FANOUT) : row < problem.tokens ? row : -1;
  }

  // x's scale, where one spans the token.
  float token_scale(int token) const { return X_SCALED && !X_BLOCK_COLUMNS ? XScale::decode(problem.x_scale(source(token))) : 1; }

  float2 row_scales(int row) const {
    return PLAIN && !packed::GROUPED ? float2{*problem.plain_scale(row), *problem.plain_scale(row + 1)} : weights.scales_of_rows(row);
  }
  u32 row_zeros(int row) const { return row < weights.n ? weights.zeros_of_rows(row) : 0; }
};
