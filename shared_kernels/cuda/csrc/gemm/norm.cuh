// The prologue of gemm_mma_stream.cu: an RMS norm of x, which then stays in shared memory.
// Each warp loads and normalizes the steps that it will multiply, so only sums of squares pass between warps.
#pragma once
#include "gemm/problem.cuh"

// A warp has every WARPS-th step, and at most STEPS of them. K is a multiple of 8.
template <int WARPS, int STEPS, class StepOfX> struct alignas(16) NormedX {
  static constexpr int ACROSS = packed::STEP / 8, PASSES = ceil_div(STEPS * ACROSS, 32);  // A lane takes 8 columns in a pass.
  StepOfX x[WARPS][STEPS];
  float squares[TOKENS][WARPS];

  // A prefetch reads nothing, so it may come before the wait. The gain would otherwise come from memory, long after x.
  static void prefetch(const Problem& problem) {
#pragma unroll 1
    for (int column = threadIdx.x * 64; column < problem.weights.k; column += WARPS * 32 * 64)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(problem.fused.gain + column));
  }

  static float2 floats(u32 pair) { return {Half::decode(pair & 0xFFFF), Half::decode(pair >> 16)}; }

  void fill(const Batch& batch, int warp, int lane) {
    const Problem& problem = batch.problem;
    alignas(16) u32 pairs[PASSES][TOKENS][4], gains[PASSES][4];
    auto load = [](u32(&to)[4], bool wanted, const Activation::Bits* from) {
      reinterpret_cast<uint4&>(to) = wanted ? *reinterpret_cast<const uint4*>(from) : uint4{};
    };
    auto step_in = [&](int pass) { return (pass * 32 + lane) / ACROSS; };
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const int column = (warp + step_in(pass) * WARPS) * packed::STEP + lane % ACROSS * 8;
#pragma unroll
      for (int token = 0; token < TOKENS; token++) {
        const int row = batch.source(token);
        load(pairs[pass][token], column < problem.weights.k && row >= 0, problem.x + row * problem.x_stride + column);
      }
      load(gains[pass], column < problem.weights.k, problem.fused.gain + column);
    }

#pragma unroll
    for (int token = 0; token < TOKENS; token++) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < PASSES * 4; i++) {
        const float2 two = floats(pairs[i / 4][token][i % 4]);
        sum += fmaf(two.x, two.x, two.y * two.y);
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
      const float scale = rsqrtf(__fdividef(sum, problem.weights.k) + problem.fused.eps);
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        // As in Llama, x is rounded before the gain and again after it.
        auto normed = [&](int i) {
          const float2 two = floats(pairs[pass][token][i]);
          return Half::mul(Half::pair(two.x * scale, two.y * scale), gains[pass][i]);
        };
        if (step_in(pass) < STEPS)
          reinterpret_cast<uint4&>(x[warp][step_in(pass)][token][lane % ACROSS * 8]) = {normed(0), normed(1), normed(2), normed(3)};
      }
    }
    __syncwarp();
  }
};
