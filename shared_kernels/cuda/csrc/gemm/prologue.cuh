// The prologue of gemm_mma_stream.cu: x goes through an RMS norm, a quantizer or both, and then stays in shared memory.
// Each warp loads the steps that it will multiply, so only a token's statistics pass between warps.
#pragma once
#include "common/floats.cuh"
#include "common/scaling.cuh"
#include "gemm/problem.cuh"

constexpr bool NORM = QL_NORM, QUANTIZES = QL_QUANTIZES;  // With either, x comes as 16-bit Float.

// A warp has every WARPS-th step, and at most STEPS of them. K is a multiple of RUN.
template <int WARPS, int STEPS, class StepOfX> struct alignas(16) KeptX {
  static constexpr int ACROSS = packed::STEP / RUN, PASSES = ceil_div(STEPS * ACROSS, 32);  // A lane takes a run in each pass.
  using Runs = FloatRun[PASSES];
  StepOfX x[WARPS][STEPS];
  float squares[TOKENS][WARPS], highest[TOKENS][WARPS];
  float scales[WARPS][STEPS][TOKENS];

  // A prefetch reads nothing, so it may come before the wait. The gain would otherwise come from memory, long after x.
  static void prefetch(const Problem& problem) {
#pragma unroll 1
    for (int column = threadIdx.x * 64; NORM && column < problem.weights.k; column += WARPS * 32 * 64)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(problem.dense.gain + column));
  }

  static int step_in(int pass) { return (pass * 32 + threadIdx.x % 32) / ACROSS; }

  void fill(const Batch& batch, int warp, int lane) {
    const Problem& problem = batch.problem;
    Runs runs[TOKENS], gains;
    auto load = [&](Runs& to, bool wanted, const u16* row) {
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        const int column = (warp + step_in(pass) * WARPS) * packed::STEP + lane % ACROSS * RUN;
        reinterpret_cast<uint4&>(to[pass]) = wanted && column < problem.weights.k ? reinterpret_cast<const uint4&>(row[column]) : uint4{};
      }
    };
#pragma unroll
    for (int token = 0; token < TOKENS; token++)
      load(runs[token], batch.source(token) >= 0, reinterpret_cast<const u16*>(problem.x) + batch.source(token) * problem.x_stride);
    if constexpr (NORM) load(gains, true, problem.dense.gain), normalize(runs, gains, problem, warp, lane);
    if constexpr (QUANTIZES) {
      quantize(runs, problem, warp, lane);
    } else {
#pragma unroll
      for (int i = 0; i < TOKENS * PASSES; i++)
        if (const int step = step_in(i % PASSES); step < STEPS)
          reinterpret_cast<FloatRun*>(x[warp][step][i / PASSES])[lane % ACROSS] = runs[i / PASSES][i % PASSES];
    }
    __syncwarp();
  }

  template <class Type = Float> void normalize(Runs (&runs)[TOKENS], const Runs& gains, const Problem& problem, int warp, int lane) {
#pragma unroll
    for (int token = 0; token < TOKENS; token++) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < PASSES * RUN; i += 2) {
        const float even = runs[token][i / RUN][i % RUN], odd = runs[token][i / RUN][i % RUN + 1];
        sum += fmaf(even, even, odd * odd);
      }
#pragma unroll
      for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
      if (lane == 0) squares[token][warp] = sum;
    }
    __syncthreads();

#pragma unroll
    for (int token = 0; token < TOKENS; token++) {
      float sum = 0;
#pragma unroll
      for (const float part : squares[token]) sum += part;
      const float scale = rsqrtf(__fdividef(sum, problem.weights.k) + problem.dense.eps);
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        // As in Llama, x is rounded before the gain and again after it.
        const FloatRun normed([&](int i) { return runs[token][pass][i] * scale; });
#pragma unroll
        for (int i = 0; i < RUN / 2; i++) runs[token][pass].words[i] = Type::mul(normed.words[i], gains[pass].words[i]);
      }
    }
  }

  // Magnitudes are in the order of their bits, with NaN on top.
  static float highest_in(u32 lanes, float magnitude) { return __uint_as_float(__reduce_max_sync(lanes, __float_as_uint(magnitude))); }

  // With the bits that convert/quantize.cu gives. A scale for the whole of x is `x_scales`, if that is not null.
  template <class Code = Activation> void quantize(const Runs (&runs)[TOKENS], const Problem& problem, int warp, int lane) {
    using Rules = Scaling<Code, Float32>;
    const bool given = !X_BLOCK_ROWS && problem.x_scales;
    const u32 given_scale = given ? *problem.x_scales : 0;
    typename Rules::Range ranges[TOKENS][PASSES];
    auto range_of = [&](int token, int pass) -> auto& { return ranges[X_BLOCK_ROWS ? token : 0][X_BLOCK_COLUMNS ? pass : 0]; };
#pragma unroll
    for (int i = 0; i < TOKENS * PASSES * RUN; i++)
      range_of(i / RUN / PASSES, i / RUN % PASSES).include_value(runs[i / RUN / PASSES][i / RUN % PASSES][i % RUN]);
    if (!X_BLOCK_COLUMNS && !given) {
      constexpr int COUNT = X_BLOCK_ROWS ? TOKENS : 1;
#pragma unroll
      for (int token = 0; token < COUNT; token++)
        if (const float high = highest_in(~0u, ranges[token][0].high); lane == 0) highest[token][warp] = high;
      __syncthreads();
#pragma unroll
      for (int token = 0; token < COUNT; token++) ranges[token][0].high = highest_in(~0u, highest[token][lane % WARPS]);
    }

#pragma unroll
    for (int token = 0; token < TOKENS; token++) {
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        auto range = range_of(token, pass);
#pragma unroll
        for (int distance = 1; X_BLOCK_COLUMNS && distance < ACROSS; distance *= 2)
          range.include({0, __shfl_xor_sync(~0u, range.high, distance)});
        const u32 scale = given ? given_scale : Rules::scale_for(range, 1);
        const typename Rules::Encoder encode(scale, 0, 1, !given);
        if (const int step = step_in(pass); step < STEPS && token < problem.tokens) {
          reinterpret_cast<u64*>(x[warp][step][token])[lane % ACROSS] = encode(runs[token][pass], encode.ordinary);
          if (lane % ACROSS == 0) scales[warp][step][token] = Float32::decode(scale);
        }
      }
    }
  }
};
