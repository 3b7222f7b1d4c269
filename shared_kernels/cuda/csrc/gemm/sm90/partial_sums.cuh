// Adds up the sums of a tile whose K is split. The order is fixed, so the bits never vary.
#pragma once
#include "gemm/sm90/schedule.cuh"

inline int consumer_warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
inline int row_warp() { return K_GROUPS > 1 ? u32(consumer_warp()) % (ROW_THREADS / 32) : consumer_warp(); }
inline int k_group() { return K_GROUPS > 1 ? u32(consumer_warp()) / (ROW_THREADS / 32) : 0; }

// Within a cluster, a thread stores every K_PARTS-th octet. The last may lie past the end.
constexpr int SHARE = ceil_div(OCTETS, K_PARTS);
inline int k_part() { return threadIdx.x / ROW_THREADS * SPLIT + split_rank(); }
inline int first_of_share() { return (k_part() + threadIdx.x % ROW_THREADS / 32) % K_PARTS; }

// Every thread sends each octet's sums to the block that stores it. That takes one trip, and nobody has to stay for a reader.
template <class Store> void sum_over_cluster(Shared& shared, float (&sums)[TILES][TOKENS / 2], Store store) {
  constexpr bool KEEPS_OWN = K_GROUPS == 1;  // What stays in the block is then for the same thread.
  const u32 thread = threadIdx.x % ROW_THREADS, first = first_of_share();
  if (!INBOX_APART) SPLIT > 1 ? meet_cluster() : sync_consumers<CONSUMER_THREADS>();  // The rings have been read.
#pragma unroll
  for (int i = 0; i < TILES * OCTETS; i++) {
    const u32 t = i / OCTETS, octet = i % OCTETS, rank = (octet + (SPLIT - 1) * row_warp()) % SPLIT;
    float4& to = shared.inbox()[k_part()][t][octet / SPLIT][thread];
    const float* sum = &sums[t][octet * 4];
    // Outside a cluster, sending is an illegal instruction.
    if (SPLIT == 1 || (KEEPS_OWN && rank == split_rank())) to = {sum[0], sum[1], sum[2], sum[3]};
    else send_to_block(&to, sum, shared.received, rank);
  }
  if (SPLIT > 1) {
    const int octets = ceil_div(OCTETS - int(first), K_PARTS);
    if (thread % 32 == 0) shared.received.arrive_expecting(octets * TILES * (K_PARTS - KEEPS_OWN) * 32 * sizeof(float4));
    shared.received.wait(0);
  } else {
    sync_consumers<CONSUMER_THREADS>();
  }

  float4 totals[TILES][SHARE] = {};
#pragma unroll
  for (int i = 0; i < TILES * SHARE; i++) {
    const u32 t = i / SHARE, octet = first + i % SHARE * K_PARTS;
    float4& total = totals[t][i % SHARE];
    if (OCTETS % K_PARTS && octet >= OCTETS) continue;
#pragma unroll
    for (const auto& part : shared.inbox()) {
      const float4 sum = part[t][octet / SPLIT][thread];
      total = {total.x + sum.x, total.y + sum.y, total.z + sum.z, total.w + sum.w};
    }
  }
#pragma unroll
  for (int i = 0; i < TILES * SHARE; i++)
    if (const int octet = first + i % SHARE * K_PARTS; octet < OCTETS) store(i / SHARE, i % SHARE, octet, totals[i / SHARE][i % SHARE]);
}

// Under HALVES, the sums of a tile's first half of K, while the second is summed.
template <int SUMS> struct FirstHalf {
  float kept[TILES][SUMS];

  static int end(const Tile& tile) { return u32(tile.end_step + 1) / 2; }

  void take(float (&sums)[TILES][SUMS]) {
#pragma unroll
    for (int i = 0; i < TILES * SUMS; i++) kept[i / SUMS][i % SUMS] = sums[i / SUMS][i % SUMS], sums[i / SUMS][i % SUMS] = 0;
  }
};

// Under stream-K, what one warp hands on to its like in a later block. Scratch has one for each.
struct alignas(128) Handover {
  // Scratch is never cleared first. No arithmetic gives these two NaNs, and whoever reads them erases them.
  static constexpr u64 READY = 0xFF9C51E37FA6D2B5;
  float4 sums[TILES * OCTETS][32];
  u64 state;

  void publish() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) release(&state, READY);
  }
  void await() {
    while (acquire(&state) != READY) continue;
    __syncwarp();
    if (threadIdx.x % 32 == 0) state = 0;
  }
};

// Whether this block has the tile's last step. If so it adds its helpers' sums to its own, and otherwise it hands those on.
template <int SETS, int SUMS> bool completed(const Tile& tile, float (&sums)[SETS][SUMS]) {
  if (!STREAM_K) return true;
  constexpr int WARPS = CONSUMER_THREADS / 32, VECTORS = SUMS / 4;
  Handover* handover = static_cast<Handover*>(tile.batch.problem.dense.scratch) + blockIdx.x * WARPS + threadIdx.x / 32;
  if (tile.end_step < tile.batch.weights.steps()) {
#pragma unroll
    for (int i = 0; i < SETS * VECTORS; i++) {
      const float* sum = &sums[i / VECTORS][i % VECTORS * 4];
      handover->sums[i][threadIdx.x % 32] = {sum[0], sum[1], sum[2], sum[3]};
    }
    handover->publish();
    return false;
  }
#pragma unroll 1
  for (int left = tile.first_step; left > 0; left -= tile.share) {
    handover -= CLUSTER * WARPS;
    handover->await();
#pragma unroll
    for (int i = 0; i < SETS * VECTORS; i++) {
      float* sum = &sums[i / VECTORS][i % VECTORS * 4];
      const float4 theirs = handover->sums[i][threadIdx.x % 32];
      sum[0] += theirs.x, sum[1] += theirs.y, sum[2] += theirs.z, sum[3] += theirs.w;
    }
  }
  return true;
}
