// The frame of the wgmma kernels: a producer warpgroup fills a ring, and consumer warpgroups
// multiply. Weights are normally the A operand, which wgmma can take from registers, and
// tokens the B operand, which may be as few as eight.
#pragma once
#include "gemm/outputs.cuh"
#include "gemm/sm90/partial_sums.cuh"
#include "gemm/sm90/producers.cuh"
#include "gemm/sm90/wgmma.cuh"  // written by gemm/pipeline.py

constexpr int RESIDENT = QL_RESIDENT;  // The blocks that should fit one SM.

// Producers hand their registers to consumers that need them.
constexpr int WARPGROUPS = CONSUMERS * K_GROUPS;
constexpr int EVEN_SHARE = 65536 / (THREADS * RESIDENT) / 8 * 8, REGISTERS = EVEN_SHARE * (WARPGROUPS + 1);
constexpr int PRODUCER_NEEDS = MAPPED ? (TOKENS > 128 ? 88 : 56) : 32;  // gathering keeps an address for every pass
constexpr int CONSUMER_REGISTERS = (REGISTERS - PRODUCER_NEEDS) / WARPGROUPS / 8 * 8;
constexpr int PRODUCER_REGISTERS = REGISTERS - WARPGROUPS * CONSUMER_REGISTERS;
constexpr bool REBALANCE = CONSUMER_REGISTERS <= 240 && (TILES * (1 + HALVES) + EIGHT_BIT) * TOKENS / 2 + 64 >= EVEN_SHARE;

// The scales of a thread's two tokens in one octet.
struct alignas(2 * sizeof(XScale::Bits)) TokenScales {
  XScale::Bits bits[2];
  float operator[](int token) const { return XScale::decode(bits[token]); }
};

// One consumer thread, and where its tiles lie.
struct Consumer {
  const Problem& problem;
  Shared& shared;
  const int lane = threadIdx.x % 32, first_tile = row_warp() * TILES;
  Cursor<K_GROUPS> at = {k_group()};

  const u8* record(int t) const { return shared.ring.records[at.stage][(first_tile + t) / SLAB_TILES]; }
  const u8* codes(int t) const { return record(t) + (first_tile + t) % SLAB_TILES * TILE_BYTES; }
  int pair_in_slab(int t) const { return (first_tile + t) % SLAB_TILES * 8 + lane / 4; }
  ScalePair scales(int t, int group) const {
    return reinterpret_cast<const ScalePair*>(record(t) + SCALES_AT)[group * 32 + pair_in_slab(t)];
  }
  u32 zeros(int t, int group) const {
    return ZERO_POINT ? reinterpret_cast<const u16*>(record(t) + ZEROS_AT)[group * 32 + pair_in_slab(t)] : 0;
  }
  // Those of each octet lie four further.
  const TokenScales* x_scales(int stage) const { return reinterpret_cast<const TokenScales*>(shared.ring.x_scales[stage]) + lane % 4; }
  int row(const Tile& tile, int t) const { return tile.first_slab * SLAB_ROWS + (first_tile + t) * TILE_ROWS + lane / 4 * 2; }

  void acquire() const { shared.full[at.stage].wait(at.phase), fence_gathered_x(); }
  // For kernels that wait for the next stage while a wgmma runs, where that costs nothing.
  void acquire_first(const Tile& tile) const {
    shared.full[at.stage].wait_if(tile.first_step < tile.end_step, at.phase), fence_gathered_x();
  }
  void acquire_next_if(bool exists) const { shared.full[at.next().stage].wait_if(exists, at.next().phase), fence_gathered_x(); }
  // Every thread speaks for itself, which costs nothing. To the other block of a multicast pair, one lane speaks for its warp.
  static constexpr int RELEASES = ROW_THREADS + (MULTICAST - 1) * ROW_THREADS / 32;
  void release(int stage, bool held = true) const {
    if (held) shared.empty[stage].arrive();
    if (MULTICAST > 1) shared.empty[stage].arrive_in_block_if(held && lane == 0, multicast_rank() ^ 1);
  }

  bool only_gaps(const Batch& batch, int first, int end) const {
    bool gaps = true;
#pragma unroll
    for (int i = 0; i < TOKENS; i += 32) gaps &= i >= end - first || first + i + lane >= end || batch.slot(first + i + lane) < 0;
    return __all_sync(~0u, gaps);
  }
  // Calls multiply(Index<width>).
  template <class Multiply> void at_its_width(const Batch& batch, Multiply multiply) const {
    if constexpr (MAY_NARROW)
      if (only_gaps(batch, NARROW, TOKENS)) return multiply(Index<NARROW>{});
    multiply(Index<TOKENS>{});
  }
  void pass_over(const Tile& tile) {
    for (int step = tile.first_step; step < tile.end_step; step++, at.advance()) acquire(), release(at.stage);
  }

  // Applies any scales that came with the tile's last stage, and adds a first half as the other block of a pair would.
  template <int SUMS> void conclude(int stage, float (&sums)[TILES][SUMS], const FirstHalf<SUMS>& first_half = {}) const {
#pragma unroll
    for (int i = 0; i < (SCALES_LAST || HALVES) * TILES * SUMS; i++) {
      const int t = i % TILES, at = i / TILES;
      const float scale = SCALES_LAST ? x_scales(stage)[at / 4 * 4][at % 2] : 1;
      sums[t][at] *= scale;
      if (HALVES) sums[t][at] = __fadd_rn(first_half.kept[t][at] * scale, sums[t][at]);
    }
  }

  // The sums are in units of `unit`.
  template <int SUMS> void finish(const Tile& tile, float (&sums)[TILES][SUMS], const Outputs (&outputs)[TILES], float unit) {
    const Batch& batch = tile.batch;
    if (!completed(tile, sums)) return;
    auto slots_of = [&](int octet) { return int2{batch.slot(octet * 8 + lane % 4 * 2), batch.slot(octet * 8 + lane % 4 * 2 + 1)}; };
    Results<2> residuals[SHARE][TILES][2] = {};
#pragma unroll
    for (int i = 0; i < RESIDUAL * SHARE * TILES; i++) {
      const int t = i % TILES, index = i / TILES, octet = first_of_share() + index * K_PARTS;
      const int2 slots = slots_of(octet);
      residuals[index][t][0] = outputs[t].residual(problem, slots.x), residuals[index][t][1] = outputs[t].residual(problem, slots.y);
    }
    auto store = [&](int t, int index, int2 slots, float4 sum) {
      outputs[t].store(problem, slots.x, {sum.x, sum.z}, unit, residuals[index][t][0]);
      outputs[t].store(problem, slots.y, {sum.y, sum.w}, unit, residuals[index][t][1]);
    };
    if constexpr (K_PARTS > 1) {
      sum_over_cluster(shared, sums, [&](int t, int index, int octet, float4 sum) { store(t, index, slots_of(octet), sum); });
    } else {
      int2 slots[SUMS / 4];  // all at once, as no load can pass a store
#pragma unroll
      for (int octet = 0; octet < SUMS / 4; octet++) slots[octet] = slots_of(octet);
#pragma unroll
      for (int i = 0; i < SUMS / 4 * TILES; i++) {
        const float* sum = &sums[i % TILES][i / TILES * 4];
        store(i % TILES, i / TILES, slots[i / TILES], {sum[0], sum[1], sum[2], sum[3]});
      }
    }
  }
};

// `multiply(consumer, tile)` is each kernel's own part.
template <class Multiply> void run_pipeline(const Problem& problem, const TensorMaps& maps, Multiply multiply) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(Producer::ARRIVALS);
    shared.empty[threadIdx.x].init(Consumer::RELEASES);
  }
  if (SPLIT > 1 && threadIdx.x == STAGES) shared.received.init(CONSUMER_THREADS / 32);
  // L1 may hold an earlier mapping at the same address. A wait would drop that, and so does this.
  if (MAPPED && problem.mapping.settled && threadIdx.x == 32) acquire(reinterpret_cast<const u64*>(problem.mapping.experts));
  publish_barriers();
  if (CLUSTER > 1) meet_cluster();
  if (MAPPED && !problem.mapping.settled) wait_for_previous_kernel();

  if (__shfl_sync(~0u, threadIdx.x / 128, 0) == WARPGROUPS) {
    if constexpr (REBALANCE) shrink_registers<PRODUCER_REGISTERS>();
    Producer{problem, maps, shared}.run();
  } else {
    if constexpr (REBALANCE) grow_registers<CONSUMER_REGISTERS>();
    Consumer consumer{problem, shared};
    for_each_tile(problem, [&](Tile tile) {
      // The next kernel then finds the one before this gone, and its blocks spread over the SMs.
      wait_for_previous_kernel(), let_next_kernel_start();
      tile.end_step = tile.first_step + ceil_div(tile.end_step - tile.first_step - k_group(), K_GROUPS);  // Consumers only count steps.
      multiply(consumer, tile);
    });
    wait_for_previous_kernel();         // Even with no tile, this kernel must not end before that one.
    if (MULTICAST > 1) meet_cluster();  // nobody leaves while another may use its memory
  }
}
