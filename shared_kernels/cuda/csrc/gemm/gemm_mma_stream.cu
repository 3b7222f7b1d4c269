// y = x @ W^T on mma.sync, for sm_80 and up. It is built for few tokens, where the only job is to keep
// memory streaming. A block walks down the rows; its warps split K, each with its own ring of copies.
// It takes the 16-bit tensor cores, for which nibbles decode fastest, unless both sides are bytes.
#include "gemm/mma.cuh"
#include "gemm/outputs.cuh"
#include "gemm/prologue.cuh"
using namespace packed;

constexpr int TILES = QL_TILES;                    // A block takes this many tiles of 16 rows at a time.
constexpr int WARPS = QL_WARPS, DEPTH = QL_DEPTH;  // Each warp has DEPTH steps in flight.
constexpr int KEPT_STEPS = QL_KEPT_STEPS;          // With a prologue, the steps of x that a warp keeps. Otherwise 0.

constexpr int ROWS = TILES * TILE_ROWS;
constexpr int OCTETS = ceil_div(TOKENS, 8);  // one mma takes eight tokens
constexpr int TERMS = SAME<Activation, Float32> ? 3 : 1;
constexpr int WEIGHT_TERMS = WIDE && !SAME<Element, Wide<BFloat16>> ? TERMS : 1;
using Decoder = Either<SWIZZLED, ByteDecoder, HalfDecoder>;
constexpr bool UNSCALED_SUMS = SCALED_FIRST && !X_BLOCK_COLUMNS;
constexpr int CHUNK = 16 / sizeof(Activation::Bits);  // activations in one copy
constexpr bool KEPT = NORM || QUANTIZES;
// A prologue must leave half of the registers to the next kernel, where that spills nothing. With no such room, that one's blocks
// would crowd into the first SMs to be free.
constexpr int RESIDENT = QL_ARCH >= 90 && KEPT && Element::BITS == 4 && TILES <= 2 && TOKENS <= 2 && TOKENS * KEPT_STEPS <= 8 ? 2 : 1;
static_assert(SLAB_TILES % TILES == 0 && !PLAIN);
static_assert(!KEPT || (X_SCALED == QUANTIZES && !MAPPED));

// The padding spreads the rows of x over the banks.
using StepOfX = Activation::Bits[TOKENS][STEP + (EIGHT_BIT ? 16 : 8)];

// One step of one warp. With a prologue, x lies elsewhere. Copies that straddle lines of shared memory would be a tenth slower.
struct alignas(128) Stage {
  u8 codes[TILES * TILE_BYTES];
  ScalePair scales[GROUPED ? GROUPS : 1][ROWS / 2];
  u16 zeros[GROUPED ? GROUPS : 1][ROWS / 2];
  Either<KEPT, u8, StepOfX> own_x;

  StepOfX& x() { return reinterpret_cast<StepOfX&>(own_x); }
};
struct Shared {
  Stage stages[WARPS][DEPTH];
  float2 sums[WARPS][TOKENS][ROWS / 2 + 1];
};
using Kept = KeptX<WARPS, KEPT ? KEPT_STEPS : 1, StepOfX>;  // It follows Shared.
static_assert(sizeof(Shared) + KEPT * sizeof(Kept) <= SHARED_BYTES);

// Hides how a pointer was made, so that the compiler keeps it rather than making it again.
template <class T> const T* opaque(const T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// Copies this block's share of each of `LINES` lines that a record holds for a whole slab.
template <int LINES, int BYTES> void copy_lines(void* to, const u8* from, u32 part, u32 lane) {
  constexpr u32 PARTS = SLAB_TILES / TILES, CHUNKS = BYTES / 16;
  const u8* mine = opaque(from + (part * BYTES + 16 * lane));
#pragma unroll
  for (u32 first = 0; first < LINES * CHUNKS; first += 32) {
    const u32 skipped = LINES > 1 ? (first + lane) / CHUNKS * (PARTS - 1) * BYTES : 0;
    if (first + 32 <= LINES * CHUNKS || first + lane < LINES * CHUNKS)
      copy_async(static_cast<u8*>(to) + 16 * lane + 16 * first, mine + skipped + 16 * first);
  }
}

// Takes the next bf16 term off two floats. Truncating keeps the terms exact; an infinity stays in the first.
inline u32 take_term(float2& rest) {
  const u32 low = __float_as_uint(rest.x) & 0xFFFF0000, high = __float_as_uint(rest.y) & 0xFFFF0000;
  rest = {isinf(rest.x) ? 0 : rest.x - __uint_as_float(low), isinf(rest.y) ? 0 : rest.y - __uint_as_float(high)};
  return low >> 16 | high;
}

// Two of four neighbouring codes, `first` and `first + 2`, as fp16. That is how nibbles in the 8-bit order pair up.
inline u32 widen_codes(u32 codes, int first) {
  if (SAME<Activation, Int8>) {  // In the mantissa of 1024, a byte counts in ones.
    const u32 planted = (codes >> 8 * first & both_halves(0xFF)) ^ both_halves(0x6480);
    return Float16::fma(planted, pair_of_two_to<Float16>(0), both_halves(0xE480));
  }
#if QL_ARCH >= 89
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(codes) : "h"(u16(__byte_perm(codes, 0, 0x20 + 0x11 * first))));
#endif
  return codes;
}

// The right operand for 32 columns of eight tokens.
struct Activations {
  u32 terms[TERMS][4];

  Activations(const StepOfX& x, int octet, int column, int lane) {
    if constexpr (EIGHT_BIT) {
      const u32* codes = reinterpret_cast<const u32*>(&x[(octet * 8 + lane / 4) % TOKENS][column]) + lane % 4;
#pragma unroll
      for (int i = 0; i < 4; i++) terms[0][i] = widen_codes(codes[i / 2 * 4], i % 2);
    } else if constexpr (TERMS == 1) {
      load_fragment(terms[0], &x[(octet * 8 + lane % 8) % TOKENS][column + lane / 8 * 8]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        float2 rest = reinterpret_cast<const float2&>(x[(octet * 8 + lane / 4) % TOKENS][column + i * 8 + lane % 4 * 2]);
#pragma unroll
        for (int term = 0; term < TERMS; term++) terms[term][i] = take_term(rest);
      }
    }
  }
  Activations() = default;
};

// Codes enter the tensor cores unscaled, and each group's sum is scaled in FP32, unless
// scaling them first is exact and free.
template <class Widening> void multiply(float (&total)[TILES][OCTETS][4], const Stage& stage, const StepOfX& step_x,
                                        Widening (&decode)[TILES], const float (&x_scales)[OCTETS][2], int lane) {
  LaneCodes codes[TILES];
#pragma unroll
  for (int t = 0; t < TILES; t++) codes[t].load(stage.codes + t * TILE_BYTES, lane);
  Activations x[OCTETS];
#pragma unroll
  for (int group = 0; group < STEP / GROUP; group++) {
    // Tensor cores truncate at every addition, so the small terms of fp32 have a sum of their own.
    float sum[TILES][OCTETS][4] = {}, small[TILES][OCTETS][4] = {};
#pragma unroll
    for (int t = 0; t < TILES; t++)
      if (GROUPED && ZERO_POINT) decode[t] = HalfDecoder(stage.zeros[group][t * 8 + lane / 4]);
#pragma unroll
    for (int f = group * GROUP / 16; f < (group + 1) * GROUP / 16; f++) {
#pragma unroll
      for (int o = 0; o < OCTETS; o++)
        if (f % 2 == 0) x[o] = Activations(step_x, o, f * 16, lane);
#pragma unroll
      for (int t = 0; t < TILES; t++) {
        u32 fragment[WEIGHT_TERMS][4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
          if constexpr (WEIGHT_TERMS > 1) {
            float2 rest = WideDecoder::values(codes[t], 4 * f + i);
#pragma unroll
            for (auto& term : fragment) term[i] = take_term(rest);
          } else if constexpr (SCALED_FIRST) {
            fragment[0][i] = BlockFloatDecoder(stage.scales[group][t * 8 + lane / 4], 0)(codes[t], 4 * f + i);
          } else {
            fragment[0][i] = decode[t](codes[t], 4 * f + i);
          }
        }
#pragma unroll
        for (int o = 0; o < OCTETS; o++)
#pragma unroll
          for (int i = WEIGHT_TERMS * TERMS - 1; i >= 0; i--) {
            const u32* right = x[o].terms[i % TERMS] + f % 2 * 2;
            if (i / TERMS + i % TERMS < TERMS) mma((UNSCALED_SUMS ? total : i ? small : sum)[t][o], fragment[i / TERMS], right);
          }
      }
    }
    if (UNSCALED_SUMS) continue;
#pragma unroll
    for (int t = 0; t < TILES; t++) {
      const ScalePair scales = stage.scales[group][t * 8 + lane / 4];
#pragma unroll
      for (int i = 0; i < OCTETS * 4; i++) {
        if (TERMS > 1) sum[t][i / 4][i % 4] += small[t][i / 4][i % 4];
        total[t][i / 4][i % 4] += sum[t][i / 4][i % 4] * ((SCALED_AFTER ? scales[i % 4 / 2] : 1) * x_scales[i / 4][i % 2]);
      }
    }
  }
}

// Bytes on both sides go in as they are.
inline void multiply(float (&total)[TILES][OCTETS][4], const Stage& stage, const StepOfX& step_x, ByteDecoder (&)[TILES],
                     const float (&x_scales)[OCTETS][2], int lane) {
  static_assert(!SWIZZLED || OCTETS == 1);
  u32 x[2][4];
#pragma unroll
  for (int half = 0; half < 2; half++) load_fragment(x[half], &step_x[lane % 8 % TOKENS][half * STEP / 2 + lane / 8 * 16]);
#pragma unroll
  for (int t = 0; t < TILES; t++) {
    LaneCodes codes;
    codes.load_fragments(stage.codes + t * TILE_BYTES, lane);
    Either<SAME<Activation, Int8>, int, float> sum[4] = {};
#pragma unroll
    for (int f = 0; f < SWIZZLED * 4; f++) mma(sum, reinterpret_cast<const u32(&)[4]>(codes.words[4 * f]), x[f / 2] + f % 2 * 2);
    const ScalePair scales = stage.scales[0][t * 8 + lane / 4];
#pragma unroll
    for (int i = 0; i < 4; i++) total[t][0][i] += float(sum[i]) * ((GROUPED ? scales[i / 2] : 1) * x_scales[0][i % 2]);
  }
}

// Runs ahead of one warp, through the same rows and steps.
struct Fetcher {
  static constexpr int ACROSS = STEP / CHUNK;  // lanes that copy one token's step
  const Batch& batch;
  const Problem& problem;
  const int lane, first_step, my_token, my_column;
  const Activation::Bits* const my_x;
  int step, first_row;

  Fetcher(const Batch& batch, int warp, int lane)
      : batch(batch),
        problem(batch.problem),
        lane(lane),
        first_step(warp),
        my_token(lane / ACROSS),
        my_column(lane % ACROSS * CHUNK),
        my_x(opaque(problem.x + (MAPPED ? 0 : batch.first + my_token) * problem.x_stride + my_column)),
        step(warp),
        first_row(warp < problem.weights.steps() ? blockIdx.y * ROWS : problem.weights.n) {}

  bool done() const { return first_row >= problem.weights.n; }
  void advance() {
    step += WARPS;
    if (step >= problem.weights.steps()) step = first_step, first_row += gridDim.y * ROWS;
  }

  void weights(Stage& stage) const {
    const u8* record = batch.weights.record(u32(first_row) / SLAB_ROWS, step);
    const u32 part = u32(first_row) % SLAB_ROWS / ROWS;
    copy_lines<1, sizeof(stage.codes)>(stage.codes, record, part, lane);
    copy_lines<GROUPS, sizeof(stage.scales[0])>(stage.scales, record + SCALES_AT, part, lane);
    if (ZERO_POINT) copy_lines<GROUPS, sizeof(stage.zeros[0])>(stage.zeros, record + ZEROS_AT, part, lane);
  }

  // Rows past the last token keep what they held: their results are never stored.
  void x(Stage& stage) const {
    if (KEPT) return;
    const int tokens = MAPPED ? TOKENS : min(problem.tokens - batch.first, TOKENS);
    const int valid = max(min(problem.weights.k - my_column - step * STEP, CHUNK), 0) * sizeof(Activation::Bits);
#pragma unroll
    for (int first = 0; first < TOKENS; first += 32 / ACROSS) {
      const int row = MAPPED ? batch.source(first + my_token) : first;
      if (first + my_token < tokens && row >= 0)
        copy_async(&stage.x()[first + my_token][my_column], my_x + row * problem.x_stride + u32(step * STEP), valid);
    }
  }
};

extern "C" __global__ void __launch_bounds__(WARPS * 32, RESIDENT) gemm_mma_stream(const __grid_constant__ Problem problem) {
  Shared& shared = shared_memory<Shared>();
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  Stage* stages = shared.stages[warp];
  Kept& kept = reinterpret_cast<Kept&>((&shared)[1]);

  if (MAPPED) wait_for_previous_kernel();
  let_next_kernel_start();
  if (MAPPED && blockIdx.x >= problem.batches()) return;
  // A block with no rows keeps its place until the next kernel has been spread over the SMs. An empty SM would get two of its blocks.
  if (QL_ARCH >= 90 && blockIdx.y * ROWS >= problem.weights.n) __nanosleep(1000);
  const Batch batch(problem, blockIdx.x);
  Fetcher fetch(batch, warp, lane), early = fetch;
#pragma unroll 1
  for (int slot = 0; slot < DEPTH && !early.done(); slot++, early.advance()) early.weights(stages[slot]);
  Kept::prefetch(problem);
  wait_for_previous_kernel();
#pragma unroll
  for (int slot = 0; slot < DEPTH; slot++) {
    if (!fetch.done()) fetch.x(stages[slot]), fetch.advance();
    commit_copies();
  }
  if constexpr (KEPT) kept.fill(batch, warp, lane);

  int slot = 0;
  for (int first_row = blockIdx.y * ROWS; first_row < problem.weights.n; first_row += gridDim.y * ROWS) {
    const int pair = threadIdx.x % (ROWS / 2), first_token = threadIdx.x / (ROWS / 2);
    Outputs output;
    Results<2> residual = {};
    if (first_token < TOKENS) output = Outputs(batch, first_row + 2 * pair);
    if (RESIDUAL && first_token < TOKENS) residual = output.residual(problem, batch.slot(first_token));
    auto scale_of = [&](int token) { return QUANTIZES && !X_BLOCK_COLUMNS ? kept.scales[warp][0][token] : batch.token_scale(token); };
    float token_scale = scale_of(first_token % TOKENS);
    Decoder decode[TILES];
#pragma unroll
    for (int t = 0; t < TILES; t++) decode[t] = Decoder(batch.row_zeros(first_row + t * TILE_ROWS + lane / 4 * 2));

    float total[TILES][OCTETS][4] = {};
#pragma unroll 1
    for (int step = warp; step < problem.weights.steps(); step += WARPS) {
      float x_scales[OCTETS][2];
#pragma unroll
      for (int i = 0; i < 2 * OCTETS; i++) {
        const int token = (i / 2 * 8 + lane % 4 * 2 + i % 2) % TOKENS;
        x_scales[i / 2][i % 2] = !X_BLOCK_COLUMNS ? 1
                                 : QUANTIZES      ? kept.scales[warp][u32(step) / WARPS][token]
                                                  : XScale::decode(problem.x_scale(batch.source(token), step));
      }
      wait_for_copies<DEPTH - 1>();
      multiply(total, stages[slot], KEPT ? kept.x[warp][u32(step) / WARPS] : stages[slot].x(), decode, x_scales, lane);
      __syncwarp();
      if (!fetch.done()) {
        fetch.weights(stages[slot]);
        if (fetch.step != step) fetch.x(stages[slot]);  // a short K comes round to the same x
        fetch.advance();
      }
      commit_copies();
      slot = slot + 1 == DEPTH ? 0 : slot + 1;
    }

    if (first_row != blockIdx.y * ROWS) __syncthreads();  // the last sums have been read
#pragma unroll
    for (int t = 0; t < TILES; t++)
#pragma unroll
      for (int i = 0; i < OCTETS * 2; i++)
        if (const int token = i / 2 * 8 + lane % 4 * 2 + i % 2; token < TOKENS)
          shared.sums[warp][token][t * 8 + lane / 4] = {total[t][i / 2][i % 2], total[t][i / 2][2 + i % 2]};
    __syncthreads();
    for (int token = first_token; token < TOKENS; token += WARPS * 32 / (ROWS / 2)) {
      float2 sum = {};
#pragma unroll
      for (const auto& sums : shared.sums) sum = {sum.x + sums[token][pair].x, sum.y + sums[token][pair].y};
      if (token != first_token) token_scale = scale_of(token);
      const float unit = token_scale * Exact<Decoder>::UNIT;
      if (RESIDUAL && token == first_token) output.store(problem, batch.slot(token), {sum.x, sum.y}, unit, residual);
      else output.store(problem, batch.slot(token), {sum.x, sum.y}, unit);
    }
  }
}
