// Hopper's asynchronous machinery: barriers in shared memory, TMA and wgmma.
// clang-format off: it cannot lay out inline PTX.
#pragma once
#include "common/cluster.cuh"
#include "gemm/problem.cuh"

struct alignas(64) TensorMap {
  u8 opaque[128];
};
struct TensorMaps {
  TensorMap maps[MAPPED ? 1 : 2 + PLAIN];

  const TensorMap& x() const { return maps[0]; }
  const TensorMap& last_of_x() const { return maps[!MAPPED]; }  // Its box has only the last tile's tokens.
  const TensorMap& plain_weights() const { return maps[2 * PLAIN]; }
};

struct Barrier {
  u64 state;

  void init(int arrivals) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)); }
  void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Predicated by hand: a branch would serialize wgmma.
  void arrive_in_block_if(bool arrives, int rank) {
    asm volatile("{ .reg .pred arrives; .reg .u32 remote; setp.ne.u32 arrives, %2, 0; mapa.shared::cluster.u32 remote, %0, %1;\n"
                 "@arrives mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(this)), "r"(rank), "r"(u32(arrives)) : "memory");
  }
  // Once this thread's copy_async calls have landed, and if asked its stores, which costs more.
  template <bool AND_STORES> void arrive_after_copies() {
    if constexpr (AND_STORES) {
      asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
      arrive();
    } else {
      asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }
  }
  void wait_if(bool wanted, int phase) {
    asm volatile(
        "{ .reg .pred done; setp.eq.u32 done, %2, 0;\n"
        "again: @!done mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)), "r"(phase), "r"(u32(wanted)) : "memory");
  }
  void arrive(int count) { asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory"); }
  void wait(int phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)), "r"(phase) : "memory");
  }
};

// What a block wrote before a release is visible to another after the acquire that sees it.
inline void release(u64* flag, u64 value) { asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory"); }
inline u64 acquire(const u64* flag) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
}

inline void copy_bytes(void* to, const void* from, int bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&done)) : "memory");
}

// The same for bytes that nobody will read again, which L2 may drop first.
inline void stream_bytes(void* to, const void* from, int bytes, Barrier& done) {
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], policy; }"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&done)) : "memory");
}

// The same into both blocks of a cluster of two, at the same place.
inline void multicast_bytes(void* to, const void* from, int bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&done)), "h"(u16(3)) : "memory");
}

// To the same place in a block of the cluster, whose barrier counts the bytes.
inline void send_to_block(float4* to, const float* values, Barrier& done, int rank) {
  asm volatile("{ .reg .u32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;\n"
               "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [done]; }"
               ::"r"(shared_address(to)), "r"(shared_address(&done)), "r"(rank), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]) : "memory");
}

// What lies outside the tensor arrives as zeros. With two RECEIVERS, it is multicast.
#define COPY(RANK, PLACE, HOW, MASK)                                                                                                   \
  asm volatile("cp.async.bulk.tensor." RANK ".shared::cluster.global.mbarrier::complete_tx::bytes" HOW " [%0], [%1, " PLACE "], [%4]" MASK ";" \
               ::"r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done)), "h"(u16(3)), "r"(0) : "memory")
template <int RECEIVERS> void copy_box(void* to, const TensorMap& map, int column, int row, Barrier& done) {
  if constexpr (RECEIVERS == 1) COPY("2d", "{%2, %3}", "", "");
  else COPY("2d", "{%2, %3}", ".multicast::cluster", ", %5");
}
// The same for tiles of plain weights, whose map gives even rows before odd ones. `row` counts in tiles.
template <int RECEIVERS> void copy_tiles(void* to, const TensorMap& map, int column, int row, Barrier& done) {
  if constexpr (RECEIVERS == 1) COPY("4d", "{%2, %6, %6, %3}", "", "");
  else COPY("4d", "{%2, %6, %6, %3}", ".multicast::cluster", ", %5");
}
#undef COPY
inline void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Rows of 128 bytes, swizzled as TMA wrote them. wgmma counts in 16 bytes.
struct Swizzled {
  u32 start;

  explicit Swizzled(const void* rows) : start((shared_address(rows) & 0x3FFFF) / 16) {}
  // Describes to wgmma those from `bytes` further on.
  u64 from(u32 bytes) const {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = u64(8 * 128 / 16) << 32;
    return SWIZZLE_128 | EIGHT_ROWS | (start + bytes / 16);
  }
};

// wgmma reads through the async proxy. What cp.async wrote needs this between the barrier and the read.
inline void fence_gathered_x() {
  if (MAPPED) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

template <int COUNT> void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Named barriers. 0 is that of __syncthreads.
constexpr int OF_CONSUMERS = 1, OF_PRODUCERS = 2, OF_FIRST_WARPGROUP = 3;

template <int THREADS> void sync_consumers() { asm volatile("bar.sync %0, %1;" ::"n"(OF_CONSUMERS), "n"(THREADS) : "memory"); }
inline void sync_warpgroup(int index) { asm volatile("bar.sync %0, 128;" ::"r"(OF_FIRST_WARPGROUP + index) : "memory"); }
inline bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xFFFFFFFF; selp.u32 %0, 1, 0, chosen; }" : "=r"(chosen));
  return chosen;
}
inline bool all_producers(u32 holds) {
  asm volatile("{ .reg .pred all; setp.ne.u32 all, %0, 0; bar.red.and.pred all, %1, 128, all; selp.u32 %0, 1, 0, all; }"
               : "+r"(holds) : "n"(OF_PRODUCERS));
  return __all_sync(~0u, holds);  // so that the compiler knows the lanes agree
}
