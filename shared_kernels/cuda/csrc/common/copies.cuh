// Asynchronous copies into shared memory that each thread issues for itself, from sm_80 on.
// clang-format off: it cannot lay out inline PTX.
#pragma once
#include "common/numbers.cuh"

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The block's dynamic shared memory. The shuffle makes its address a value to keep: the compiler would
// otherwise derive it anew inside loops, from a special register that is slow to read.
template <class Layout> Layout& shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return *reinterpret_cast<Layout*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(memory), 0)));
}

// Copies 16 bytes, of which only the first `valid` are read; the rest become zero.
inline void copy_async(void* to, const void* from, int valid = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(valid));
}
// Copies 16 bytes at offsets that go into the instruction, or with GAPS zeros if `from` is negative.
template <int TO, int FROM, bool GAPS = true> void copy_async_at(u32 to, const void* from) {
  asm volatile("{ .reg .pred gap; setp.lt.s64 gap, %4, 0; cp.async.cg.shared.global [%0+%2], [%1+%3], 16, gap; }"
               ::"r"(to), "l"(from), "n"(TO), "n"(FROM), "l"(GAPS ? u64(from) : 0));
}
inline void copy_word_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from));
}
inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  __syncwarp();
}

// Four 8x8 matrices of 16-bit items, whose rows the lanes point at.
inline void load_fragment(u32 (&fragment)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3]) : "r"(shared_address(row)));
}
