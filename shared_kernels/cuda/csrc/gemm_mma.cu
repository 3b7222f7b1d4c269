// y = x @ W^T on mma.sync, for sm_80 and up. Built for few tokens, where the only job is to keep
// memory streaming: warps split K and never wait for each other until the final sum.
// Compile-time: TOKENS and TILES (16 rows each) per block, WARPS, DEPTH (steps in flight per warp).
#include "gemm.cuh"
using namespace packed;

constexpr int ROWS = TILES * TILE_ROWS;
constexpr int OCTETS = ceil_div(TOKENS, 8);  // one mma takes eight tokens
constexpr int TERMS = SAME<Activation, Float32> ? 3 : 1;
constexpr int CHUNK = 16 / sizeof(Activation::Bits);  // activations in one copy
static_assert(SLAB_TILES % TILES == 0);

// One step of one warp. The padding spreads the rows of x over the banks.
struct alignas(16) Stage {
  u8 codes[TILES * TILE_BYTES];
  ScalePair scales[GROUPED ? GROUPS : 1][ROWS / 2];
  u16 zeros[GROUPED ? GROUPS : 1][ROWS / 2];
  Activation::Bits x[TOKENS][STEP + 8];
};
union WarpMemory {
  Stage stages[DEPTH];
  float2 sums[TOKENS][ROWS / 2 + 1];
};
static_assert(WARPS * sizeof(WarpMemory) <= SHARED_BYTES);

// Copies 16 bytes, of which only the first `valid` are read; the rest become zero.
inline void copy_async(void* to, const void* from, int valid = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(valid));
}
inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  __syncwarp();
}

// Copies this block's share of each of `LINES` lines that a record holds for a whole slab.
template <int LINES, int BYTES> void copy_lines(void* to, const u8* from, int part, int lane) {
  constexpr int PARTS = SLAB_TILES / TILES, CHUNKS = BYTES / 16;
#pragma unroll
  for (int first = 0; first < LINES * CHUNKS; first += 32) {
    const int i = first + lane, line = LINES > 1 ? i / CHUNKS : 0;
    if (first + 32 <= LINES * CHUNKS || i < LINES * CHUNKS)
      copy_async(static_cast<u8*>(to) + 16 * i, from + (line * (PARTS - 1) + part) * BYTES + 16 * i);
  }
}

// The right operand for 32 columns of eight tokens.
struct Activations {
  u32 terms[TERMS][4];

  Activations(const Stage& stage, int octet, int column, int lane) {
    if constexpr (TERMS == 1) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(terms[0][0]), "=r"(terms[0][1]), "=r"(terms[0][2]), "=r"(terms[0][3])
                   : "r"(shared_address(&stage.x[(octet * 8 + lane % 8) % TOKENS][column + lane / 8 * 8])));
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        float2 rest = reinterpret_cast<const float2&>(stage.x[(octet * 8 + lane / 4) % TOKENS][column + i * 8 + lane % 4 * 2]);
#pragma unroll
        for (int term = 0; term < TERMS; term++) {
          // Truncating keeps the terms exact; an infinity stays in the first.
          const u32 low = __float_as_uint(rest.x) & 0xFFFF0000, high = __float_as_uint(rest.y) & 0xFFFF0000;
          terms[term][i] = low >> 16 | high;
          rest = {isinf(rest.x) ? 0 : rest.x - __uint_as_float(low), isinf(rest.y) ? 0 : rest.y - __uint_as_float(high)};
        }
      }
    }
  }
  Activations() = default;
};

inline void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF_PTX "." HALF_PTX ".f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Codes enter the tensor cores unscaled, and each group's sum is scaled in FP32.
inline void multiply(float (&total)[TILES][OCTETS][4], const Stage& stage, CodeDecoder (&decode)[TILES], int lane) {
  LaneCodes codes[TILES];
#pragma unroll
  for (int t = 0; t < TILES; t++) codes[t].load(stage.codes + t * TILE_BYTES, lane);
  Activations x[OCTETS];
#pragma unroll
  for (int group = 0; group < STEP / GROUP; group++) {
    float sum[TILES][OCTETS][4] = {};
#pragma unroll
    for (int t = 0; t < TILES; t++)
      if (GROUPED && ZERO_POINT) decode[t] = CodeDecoder(stage.zeros[group][t * 8 + lane / 4]);
#pragma unroll
    for (int f = group * GROUP / 16; f < (group + 1) * GROUP / 16; f++) {
#pragma unroll
      for (int o = 0; o < OCTETS; o++)
        if (f % 2 == 0) x[o] = Activations(stage, o, f * 16, lane);
#pragma unroll
      for (int t = 0; t < TILES; t++) {
        u32 fragment[4];
#pragma unroll
        for (int i = 0; i < 4; i++) fragment[i] = decode[t](codes[t], 4 * f + i);
#pragma unroll
        for (int o = 0; o < OCTETS; o++)
#pragma unroll
          for (int term = TERMS - 1; term >= 0; term--)
            mma(sum[t][o], fragment, x[o].terms[term][f % 2 * 2], x[o].terms[term][f % 2 * 2 + 1]);
      }
    }
#pragma unroll
    for (int t = 0; t < TILES; t++) {
      const ScalePair scales = stage.scales[group][t * 8 + lane / 4];
#pragma unroll
      for (int i = 0; i < OCTETS * 4; i++)
        total[t][i / 4][i % 4] += sum[t][i / 4][i % 4] * (GROUPED ? scales[i % 4 / 2] : 1.0f);
    }
  }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32) gemm_mma(const Problem problem) {
  extern __shared__ WarpMemory memory[];
  const Weights& weights = problem.weights;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int first_row = blockIdx.y * ROWS, first_token = blockIdx.x * TOKENS, steps = weights.steps();
  Stage* stages = memory[warp].stages;

  auto fetch_weights = [&](Stage& stage, int step) {
    const u8* record = weights.record(first_row / SLAB_ROWS, step);
    const int part = first_row % SLAB_ROWS / ROWS;
    copy_lines<1, sizeof(stage.codes)>(stage.codes, record, part, lane);
    copy_lines<GROUPS, sizeof(stage.scales[0])>(stage.scales, record + SCALES_AT, part, lane);
    if (ZERO_POINT) copy_lines<GROUPS, sizeof(stage.zeros[0])>(stage.zeros, record + ZEROS_AT, part, lane);
  };
  // Rows past the last token keep what they held: their results are never stored.
  constexpr int ACROSS = STEP / CHUNK;
  const int my_token = lane / ACROSS, my_column = lane % ACROSS * CHUNK;
  const int tokens = min(problem.tokens - first_token, TOKENS) - my_token;
  const Activation::Bits* my_x = problem.x + (first_token + my_token) * problem.x_stride + my_column;
  auto fetch_x = [&](Stage& stage, int step) {
    const int valid = max(min(weights.k - my_column - step * STEP, CHUNK), 0) * sizeof(Activation::Bits);
#pragma unroll
    for (int token = 0; token < TOKENS; token += 32 / ACROSS)
      if (token < tokens) copy_async(&stage.x[my_token + token][my_column], my_x + token * problem.x_stride + step * STEP, valid);
  };

  let_next_kernel_start();
#pragma unroll
  for (int slot = 0; slot < DEPTH; slot++)
    if (warp + slot * WARPS < steps) fetch_weights(stages[slot], warp + slot * WARPS);
  CodeDecoder decode[TILES];
#pragma unroll
  for (int t = 0; t < TILES; t++) decode[t] = CodeDecoder(row_zeros(weights, first_row + t * TILE_ROWS + lane / 4 * 2));
  wait_for_previous_kernel();
#pragma unroll
  for (int slot = 0; slot < DEPTH; slot++) {
    if (warp + slot * WARPS < steps) fetch_x(stages[slot], warp + slot * WARPS);
    commit_copies();
  }
  const int pair = threadIdx.x % (ROWS / 2);
  const OutputPair output(problem, first_row + 2 * pair, first_token);

  float total[TILES][OCTETS][4] = {};
#pragma unroll 1
  for (int step = warp, slot = 0; step < steps; step += WARPS, slot = slot + 1 == DEPTH ? 0 : slot + 1) {
    wait_for_copies<DEPTH - 1>();
    multiply(total, stages[slot], decode, lane);
    __syncwarp();
    if (const int next = step + DEPTH * WARPS; next < steps) {
      fetch_weights(stages[slot], next);
      fetch_x(stages[slot], next);
    }
    commit_copies();
  }

#pragma unroll
  for (int t = 0; t < TILES; t++)
#pragma unroll
    for (int i = 0; i < OCTETS * 2; i++)
      if (const int token = i / 2 * 8 + lane % 4 * 2 + i % 2; token < TOKENS)
        memory[warp].sums[token][t * 8 + lane / 4] = {total[t][i / 2][i % 2], total[t][i / 2][2 + i % 2]};
  __syncthreads();
  for (int token = threadIdx.x / (ROWS / 2); token < TOKENS; token += WARPS * 32 / (ROWS / 2)) {
    float2 sum = {};
#pragma unroll
    for (int w = 0; w < WARPS; w++) sum.x += memory[w].sums[token][pair].x, sum.y += memory[w].sums[token][pair].y;
    output.store(problem, token, sum.x, sum.y, CodeDecoder::UNIT);
  }
}
