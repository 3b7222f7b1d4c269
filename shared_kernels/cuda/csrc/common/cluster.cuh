// Blocks of a cluster, which run together and can read each other's shared memory, on sm_90.
// clang-format off: it cannot lay out inline PTX.
#pragma once
#include "common/copies.cuh"

inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
// For when nothing written needs to be seen, which spares waiting for stores in flight.
inline void meet_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

inline float4 load_from_block(const float4* local, int rank) {
  float4 v;
  asm volatile(
      "{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %4, %5;\n"
      "ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [remote]; }"
      : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(shared_address(local)), "r"(rank));
  return v;
}
