// The frame of the wgmma kernels: producer warps fill a ring by TMA, and consumer warpgroups
// multiply. Weights are normally the left operand, which wgmma can take from registers, and
// tokens the right one, which may be as few as eight.
// Compile-time: TOKENS per block, CONSUMERS (warpgroups), TILES (16 rows each) per warp, STAGES,
// SPLIT (blocks of a cluster, which split K), RESIDENT (blocks that should fit one SM), and for
// quantized x, XScale and X_BLOCK_ROWS and X_BLOCK_COLUMNS (0 spans the axis).
#pragma once
#include "hopper.cuh"
#include "wgmma.cuh"
using namespace packed;

constexpr int SLABS = CONSUMERS * TILES, ROWS = SLABS * SLAB_ROWS;
constexpr int CONSUMER_THREADS = CONSUMERS * 128, THREADS = CONSUMER_THREADS + 128;
constexpr int OCTETS = TOKENS / 8;
constexpr int BOX = 128 / sizeof(Activation::Bits);  // columns in a swizzled row of 128 bytes

// Producers hand their registers to consumers that need them.
constexpr int EVEN_SHARE = 65536 / (THREADS * RESIDENT) / 8 * 8, REGISTERS = EVEN_SHARE * (CONSUMERS + 1);
constexpr int CONSUMER_REGISTERS = (REGISTERS - 32) / CONSUMERS / 8 * 8;
constexpr int PRODUCER_REGISTERS = REGISTERS - CONSUMERS * CONSUMER_REGISTERS;
constexpr bool REBALANCE = CONSUMER_REGISTERS <= 240 && (TILES + EIGHT_BIT) * TOKENS / 2 + 64 >= EVEN_SHARE;

// Codes that wgmma reads in place must follow each other, so their scales are copied apart.
constexpr int HEAD_BYTES = EIGHT_BIT ? SCALES_AT : RECORD_BYTES, TAIL_BYTES = RECORD_BYTES - HEAD_BYTES;

struct Shared {
  union {
    struct {
      Activation::Bits x[STAGES][STEP / BOX][TOKENS][BOX];
      u8 records[STAGES][SLABS][HEAD_BYTES];
      u8 tails[STAGES][SLABS][TAIL_BYTES ? TAIL_BYTES : 16];
      XScale::Bits x_scales[STAGES][EIGHT_BIT ? TOKENS : 1];
    };
    float4 partial_sums[SPLIT > 1 ? TILES * OCTETS : 1][CONSUMER_THREADS];
  };
  Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Calls work(first_slab, first_token, first_step, end_step) for each of this block's tiles. They
// go by bands of rows, so that the blocks running together share weights and x through L2.
template <class Work> void for_each_tile(const Problem& problem, Work work) {
  constexpr u32 BAND = 4096 / ROWS;
  const u32 down = ceil_div(problem.weights.n, ROWS), across = ceil_div(problem.tokens, TOKENS);
  const int steps = problem.weights.steps(), rank = blockIdx.x % SPLIT;
  for (u32 tile = blockIdx.x / SPLIT; tile < down * across; tile += gridDim.x / SPLIT) {
    const u32 top = tile / (BAND * across) * BAND, height = min(BAND, down - top), place = tile - top * across;
    work((top + place % height) * SLABS, place / height * TOKENS, steps * rank / SPLIT, steps * (rank + 1) / SPLIT);
    if (SPLIT > 1) break;  // the sum overwrites the ring, so a cluster gets one tile
  }
}

// Calls fill(stage, first_slab, first_token, step) whenever a stage is free.
template <class Fill> void produce(const Problem& problem, Shared& shared, Fill fill) {
  Cursor at;
  for_each_tile(problem, [&](int first_slab, int first_token, int first_step, int end_step) {
#pragma unroll 1
    for (int step = first_step; step < end_step; step++, at.advance()) {
      shared.empty[at.stage].wait(at.phase ^ 1);
      fill(at.stage, first_slab, first_token, step);
    }
  });
}

inline void produce_weights(const Problem& problem, Shared& shared) {
  const int last_slab = problem.weights.slabs() - 1;
  produce(problem, shared, [&](int stage, int first_slab, int, int step) {
    shared.full[stage].arrive_expecting(SLABS * RECORD_BYTES);
#pragma unroll
    for (int s = 0; s < SLABS; s++) {
      const u8* record = problem.weights.record(min(first_slab + s, last_slab), step);
      copy_bytes(shared.records[stage][s], record, HEAD_BYTES, shared.full[stage]);
      if (TAIL_BYTES) copy_bytes(shared.tails[stage][s], record + HEAD_BYTES, TAIL_BYTES, shared.full[stage]);
    }
  });
}

inline void produce_x(const Problem& problem, Shared& shared, const TensorMap& x) {
  constexpr int SCALE = sizeof(XScale::Bits);
  prefetch(x);
  wait_for_previous_kernel();
  produce(problem, shared, [&](int stage, int, int first_token, int step) {
    const int scale_bytes = EIGHT_BIT && X_BLOCK_ROWS ? min(TOKENS, problem.x_scales_stride - first_token) * SCALE : 0;
    shared.full[stage].arrive_expecting(sizeof(shared.x[0]) + scale_bytes);
#pragma unroll
    for (int box = 0; box < STEP / BOX; box++)
      copy_box(shared.x[stage][box], x, step * STEP + box * BOX, first_token, shared.full[stage]);
    if (EIGHT_BIT && X_BLOCK_ROWS) {
      const i64 first = (X_BLOCK_COLUMNS ? i64(step) * problem.x_scales_stride : 0) + first_token;
      copy_bytes(shared.x_scales[stage], problem.x_scales + first * SCALE, scale_bytes, shared.full[stage]);
    }
  });
}

// Every block leaves its sums in its own shared memory, then adds up a share of everyone's, in
// rank order so that the bits never vary.
template <class Store> void sum_over_cluster(Shared& shared, float (&sums)[TILES][TOKENS / 2], Store store) {
  sync_threads<CONSUMER_THREADS>();
#pragma unroll
  for (int i = 0; i < TILES * OCTETS; i++) {
    const float* sum = &sums[i / OCTETS][i % OCTETS * 4];
    shared.partial_sums[i][threadIdx.x] = {sum[0], sum[1], sum[2], sum[3]};
  }
  sync_cluster();
  constexpr int SHARE = ceil_div(OCTETS, SPLIT);
  const int first = (blockIdx.x + threadIdx.x / 32) % SPLIT;
  float4 totals[TILES][SHARE] = {};
#pragma unroll
  for (int i = 0; i < TILES * SHARE; i++) {
    const int t = i / SHARE, octet = first + i % SHARE * SPLIT;
    float4& total = totals[t][i % SHARE];
    if (OCTETS % SPLIT && octet >= OCTETS) continue;
#pragma unroll
    for (int rank = 0; rank < SPLIT; rank++) {
      const float4 part = load_from_block(&shared.partial_sums[t * OCTETS + octet][threadIdx.x], rank);
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
  }
#pragma unroll
  for (int i = 0; i < TILES * SHARE; i++)
    if (const int octet = first + i % SHARE * SPLIT; octet < OCTETS) store(i / SHARE, octet, totals[i / SHARE][i % SHARE]);
  meet_cluster();  // nobody leaves while its memory is being read
}

// One consumer thread, and where its tiles lie.
struct Consumer {
  const Problem& problem;
  Shared& shared;
  const int lane = threadIdx.x % 32, first_tile = __shfl_sync(~0u, threadIdx.x / 32, 0) * TILES;
  Cursor at;

  const u8* record(int t) const { return shared.records[at.stage][(first_tile + t) / SLAB_TILES]; }
  const u8* codes(int t) const { return record(t) + (first_tile + t) % SLAB_TILES * TILE_BYTES; }
  int pair_in_slab(int t) const { return (first_tile + t) % SLAB_TILES * 8 + lane / 4; }
  int row(int first_slab, int t) const { return first_slab * SLAB_ROWS + (first_tile + t) * TILE_ROWS + lane / 4 * 2; }
  OutputPair output(int first_slab, int first_token, int t) const {
    return OutputPair(problem, row(first_slab, t), first_token + lane % 4 * 2);
  }
  // One lane speaks for its warp, so the warp must have met since its last read of the stage.
  void release(int stage) const {
    if (lane == 0) shared.empty[stage].arrive();
  }

  // The sums are in units of `unit`.
  void finish(float (&sums)[TILES][TOKENS / 2], const OutputPair (&outputs)[TILES], float unit) const {
    auto store = [&](int t, int octet, float4 sum) {
      outputs[t].store(problem, octet * 8, sum.x, sum.z, unit);
      outputs[t].store(problem, octet * 8 + 1, sum.y, sum.w, unit);
    };
    if constexpr (SPLIT > 1) {
      sum_over_cluster(shared, sums, store);
    } else {
#pragma unroll
      for (int i = 0; i < OCTETS * TILES; i++) {
        const float* sum = &sums[i % TILES][i / TILES * 4];
        store(i % TILES, i / TILES, {sum[0], sum[1], sum[2], sum[3]});
      }
    }
  }
};

// Each kernel's own part: one tile of y, or this block's share of its K.
inline void multiply(Consumer& me, int first_slab, int first_token, int first_step, int end_step);

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
gemm_wgmma(const __grid_constant__ Problem problem, const __grid_constant__ TensorMap x) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = reinterpret_cast<Shared&>(memory);
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(2);
    shared.empty[threadIdx.x].init(CONSUMER_THREADS / 32);
  }
  publish_barriers();
  let_next_kernel_start();

  if (threadIdx.x >= CONSUMER_THREADS) {
    if constexpr (REBALANCE) shrink_registers<PRODUCER_REGISTERS>();
    // Two warps, so that weights stream while x still waits for the previous kernel.
    if (threadIdx.x == CONSUMER_THREADS) produce_weights(problem, shared);
    if (threadIdx.x == CONSUMER_THREADS + 32) produce_x(problem, shared, x);
  } else {
    if constexpr (REBALANCE) grow_registers<CONSUMER_REGISTERS>();
    wait_for_previous_kernel();
    Consumer me{problem, shared};
    for_each_tile(problem, [&](auto... tile) { multiply(me, tile...); });
  }
}
