// The epilogue: row scales, bias, gate and residual, on the way from sums to y.
#pragma once
#include "gemm/problem.cuh"

constexpr int ROW_MULTIPLE = QL_ROW_MULTIPLE;  // 1, 2, 4 or 8, which divides N.
// The Curve of epilogue.py.
constexpr float GATE_SLOPE = QL_GATE_SLOPE, GATE_CUBIC = QL_GATE_CUBIC, GATE_UP_OFFSET = QL_GATE_UP_OFFSET;
constexpr bool GATE_ERF = QL_GATE_ERF;
constexpr bool RESIDUAL = QL_RESIDUAL;
static_assert(!RESIDUAL || !(GATED || MAPPED || PLAIN));

inline float gated(float gate, float up, float limit) {
  asm("min.NaN.f32 %0, %0, %2; min.NaN.f32 %1, %1, %2; max.NaN.f32 %1, %1, %3;" : "+f"(gate), "+f"(up) : "f"(limit), "f"(-limit));
  const float logit = GATE_SLOPE * (GATE_CUBIC ? gate + GATE_CUBIC * gate * gate * gate : gate);
  if (GATE_UP_OFFSET) up += GATE_UP_OFFSET;
  if (GATE_ERF) return 0.5f * gate * erfcf(-logit) * up;
  return (sizeof(Output::Bits) == 4 ? gate / (1 + expf(-logit)) : __fdividef(gate, 1 + __expf(-logit))) * up;
}

using HalfOutput = Either<SAME<Output, Float16>, Float16, BFloat16>;

// Predicated by hand: the compiler would branch around every store.
template <int BYTES> void store_if(bool wanted, void* to, const u32* words) {
#define STORE(HOW, ...) \
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %0, 0; @wanted st.global." HOW "; }" ::"r"(u32(wanted)), "l"(to), __VA_ARGS__)
  if constexpr (BYTES == 2) STORE("b16 [%1], %2", "h"(u16(words[0])));
  if constexpr (BYTES == 4) STORE("b32 [%1], %2", "r"(words[0]));
  if constexpr (BYTES == 8) STORE("v2.b32 [%1], {%2, %3}", "r"(words[0]), "r"(words[1]));
  if constexpr (BYTES == 16) STORE("v4.b32 [%1], {%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
#undef STORE
}

// From row `slot` of a matrix, or 0 unless it is below `slots`. Left to the compiler, each address and
// predicate would be kept for the store that follows, and wide tiles would spill.
template <int BYTES> u32 load_from_row(const void* column, u32 slot, u32 slots, u32 row_bytes) {
  u32 word = 0;
#define LOAD(HOW)                                                                                   \
  asm volatile(                                                                                     \
      "{ .reg .pred wanted; .reg .u64 at; setp.lt.u32 wanted, %2, %3; mad.wide.u32 at, %2, %4, %1;" \
      "@wanted ld.global." HOW " %0, [at]; }" : "+r"(word) : "l"(column), "r"(slot), "r"(slots), "r"(row_bytes))
  if constexpr (BYTES == 2) LOAD("u16");
  if constexpr (BYTES == 4) LOAD("b32");
#undef LOAD
  return word;
}

// The gate JOINS the interleaved halves of a GATED matrix. Without it they go APART, each to its half of y.
constexpr bool JOINS = QL_JOINS, APART = GATED && !JOINS;
constexpr int JOINED = JOINS ? 2 : 1;  // rows that make one result
static_assert(GATED || !JOINS);

// What rows `row` and `row + 1` bring to their results. Built early, so that its loads are back when needed.
struct RowTerms {
  float2 scales = {1, 1};
  Output::Bits biases[2] = {};

  RowTerms() = default;
  RowTerms(const Batch& batch, int row) {
    // The prepack pads its rows, so these need no check once they are inside it.
    const int inside = row < batch.weights.n ? row : 0;
    scales = batch.row_scales(inside);
#pragma unroll
    for (int i = 0; i < 2; i++)
      if (batch.bias && (ROW_MULTIPLE > 1 || inside + i < batch.weights.n)) biases[i] = batch.bias[batch.weights.plain_row(inside + i)];
  }

  // Both scales, then both biases.
  float4 floats() const { return {scales.x, scales.y, Output::decode(biases[0]), Output::decode(biases[1])}; }
};

// One token's results for ROWS neighbouring rows.
template <int ROWS> struct Results {
  static constexpr int COUNT = ROWS / JOINED;
  // All of its rows exist or none, and so it can leave in one store.
  static constexpr bool WHOLE = sizeof(Output::Bits) == 2 && ROW_MULTIPLE % ROWS == 0 && !APART;
  u32 words[WHOLE ? ceil_div(COUNT, 2) : COUNT];

  Results() = default;
  // The sums are in units of `unit`.
  Results(const Problem& problem, int slot, const float (&sums)[ROWS], float unit, const float4 (&terms)[ROWS / 2]) {
    if (FACTORS && slot >= 0) unit *= problem.mapping.factors[slot];
    float values[COUNT + 1] = {};
#pragma unroll
    for (int i = 0; i < ROWS; i += 2) {
      const float4 pair = terms[i / 2];
      const float even = fmaf(sums[i], unit * pair.x, pair.z), odd = fmaf(sums[i + 1], unit * pair.y, pair.w);
      if (JOINS) values[i / 2] = gated(even, odd, problem.mapping.gate_limit);
      else values[i] = even, values[i + 1] = odd;
    }
#pragma unroll
    for (int i = 0; i < sizeof(words) / 4; i++)
      words[i] = WHOLE ? HalfOutput::pair(values[2 * i], values[2 * i + 1]) : Output::encode(values[i]);
  }

  // Both are rounded already, so the sum has the bits that a kernel of its own would give.
  const Results& plus(const Results& residual) {
#pragma unroll
    for (int i = 0; i < RESIDUAL * sizeof(words) / 4; i++) {
      if (sizeof(Output::Bits) == 2) words[i] = HalfOutput::fma(words[i], pair_of_two_to<HalfOutput>(0), residual.words[i]);
      else words[i] = __float_as_uint(__fadd_rn(__uint_as_float(words[i]), __uint_as_float(residual.words[i])));
    }
    return *this;
  }

  // Nothing is stored unless `wanted`. The matrix has `rows` rows from its first on, whose results lie `gap` apart.
  void store(bool wanted, Output::Bits* to, int rows, int gap = 1) const {
    if constexpr (WHOLE) {
      store_if<2 * COUNT>(wanted, to, words);
    } else if (wanted) {
#pragma unroll
      for (int i = 0; i < COUNT; i++)
        if (JOINED * i < rows) to[i * gap] = words[i];
    }
  }
};

// Where the row of `slot` starts in y.
inline u64 start_of(const Problem& problem, int slot) { return u64(u32(slot)) * (u32(problem.weights.n) / JOINED); }

// The whole way, for a thread that has the same two rows for all its tokens.
struct Outputs {
  Output::Bits* y;
  int rows;
  u32 slots;  // those below it are stored
  RowTerms terms;

  Outputs() = default;
  Outputs(const Batch& batch, int row)
      : y(batch.problem.y + row / (GATED ? 2 : 1)), rows(batch.weights.n - row), slots(rows > 0 ? batch.slots() : 0), terms(batch, row) {}

  // Apart from `store`, so that a kernel can start all its loads first: none can pass a store.
  Results<2> residual(const Problem& problem, int slot) const {
    constexpr int WORDS = sizeof(Results<2>) / 4, BYTES = 2 * sizeof(Output::Bits) / WORDS;
    Results<2> loaded = {};
    const Output::Bits* from = problem.dense.residual + (y - problem.y);
#pragma unroll
    for (int i = 0; RESIDUAL && i < WORDS; i++)
      loaded.words[i] = load_from_row<BYTES>(from + i, slot, i && rows == 1 ? 0 : slots, problem.weights.n * sizeof(Output::Bits));
    return loaded;
  }

  void store(const Problem& problem, int slot, const float (&sums)[2], float unit, const Results<2>& residual) const {
    const int gap = APART ? problem.weights.n / 2 : 1;
    Results<2>(problem, slot, sums, unit, {terms.floats()}).plus(residual).store(u32(slot) < slots, y + start_of(problem, slot), rows, gap);
  }
  void store(const Problem& problem, int slot, const float (&sums)[2], float unit) const {
    store(problem, slot, sums, unit, residual(problem, slot));
  }
};
