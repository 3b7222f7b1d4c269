// The way from sums to y: row scales, bias and gate.
// Compile-time: GATE (its function), ROW_MULTIPLE (1, 2 or 4, which divides N).
#pragma once
#include "gemm.cuh"

enum class Gate { none, silu, gelu, gelu_tanh, swigluoai };
static_assert(GATED == (Gate::GATE != Gate::none));

inline float times_sigmoid(float value, float of) {
  return sizeof(Output::Bits) == 4 ? value / (1 + expf(-of)) : __fdividef(value, 1 + __expf(-of));
}

inline float gated(float gate, float up, float limit) {
  asm("min.NaN.f32 %0, %0, %2; min.NaN.f32 %1, %1, %2; max.NaN.f32 %1, %1, %3;" : "+f"(gate), "+f"(up) : "f"(limit), "f"(-limit));
  switch (Gate::GATE) {
    case Gate::gelu: return 0.5f * gate * erfcf(-0.70710678f * gate) * up;
    case Gate::gelu_tanh: return times_sigmoid(gate, 1.59576912f * (gate + 0.044715f * gate * gate * gate)) * up;
    case Gate::swigluoai: return times_sigmoid(gate, 1.702f * gate) * (up + 1);
    default: return times_sigmoid(gate, gate) * up;
  }
}

using HalfOutput = Either<SAME<Output, Float16>, Float16, BFloat16>;

// Predicated by hand: the compiler would branch around every store.
template <int COUNT> void store_halves_if_below(u32 slot, u32 slots, void* to, const float (&values)[COUNT]) {
#define STORE(HOW, ...) \
  asm volatile("{ .reg .pred held; setp.lt.u32 held, %0, %1; @held st.global." HOW "; }" ::"r"(slot), "r"(slots), "l"(to), __VA_ARGS__)
  if constexpr (COUNT == 1) STORE("b16 [%2], %3", "h"(HalfOutput::encode(values[0])));
  if constexpr (COUNT == 2) STORE("b32 [%2], %3", "r"(HalfOutput::pair(values[0], values[1])));
  if constexpr (COUNT == 4) STORE("v2.b32 [%2], {%3, %4}", "r"(HalfOutput::pair(values[0], values[1])), "r"(HalfOutput::pair(values[2], values[3])));
#undef STORE
}

// COUNT neighbouring rows of the weights, for any of a batch's tokens. Built early, so that its
// loads are back when needed.
template <int COUNT> struct Outputs {
  static constexpr int JOINED = GATED ? 2 : 1, RESULTS = COUNT / JOINED;
  static constexpr bool WHOLE = ROW_MULTIPLE % COUNT == 0;  // all of its rows exist, or none

  Output::Bits* y;
  int row;
  u32 slots;  // those below it are stored
  float scale[COUNT];
  Output::Bits bias[COUNT] = {};

  Outputs() = default;
  Outputs(const Batch& batch, int row)
      : y(batch.problem.y + row / JOINED), row(row), slots(row >= batch.weights.n ? 0 : batch.slots()) {
    // The prepack pads its rows, so these need no check once they are inside it.
    const int inside = row < batch.weights.n ? row : 0;
    struct alignas(4 * COUNT) Scales {
      float of[COUNT];
    } scales;
    if (packed::ROW_SCALE) scales = reinterpret_cast<const Scales&>(batch.weights.row_scales()[inside]);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      scale[i] = packed::ROW_SCALE ? scales.of[i] : 1;
      if (packed::ROW_NAN && batch.weights.row_bytes()[inside + i]) scale[i] = Float32::decode(Float32::NOT_A_NUMBER);
      if (batch.bias && (WHOLE || inside + i < batch.weights.n)) bias[i] = batch.bias[batch.weights.plain_row(inside + i)];
    }
  }

  // The sums are in units of `unit`.
  void store(const Problem& problem, int slot, const float (&sums)[COUNT], float unit) const {
    if (FACTORS && slot >= 0) unit *= problem.mapping.factors[slot];
    float values[COUNT], results[RESULTS];
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] = fmaf(sums[i], unit * scale[i], Output::decode(bias[i]));
#pragma unroll
    for (int i = 0; i < RESULTS; i++)
      results[i] = GATED ? gated(values[JOINED * i], values[JOINED * i + GATED], problem.mapping.gate_limit) : values[i];

    Output::Bits* out = y + u64(u32(slot)) * (u32(problem.weights.n) / JOINED);
    if constexpr (sizeof(Output::Bits) == 2 && WHOLE) {
      store_halves_if_below(slot, slots, out, results);
    } else if (u32(slot) < slots) {
#pragma unroll
      for (int i = 0; i < RESULTS; i++)
        if (row + JOINED * i < problem.weights.n) out[i] = Output::encode(results[i]);
    }
  }
};
