// Floats to the plain layout, with the arithmetic of the CPU kernels, bit for bit.
#pragma once
#include "common/cluster.cuh"
#include "common/floats.cuh"
#include "common/overlap.cuh"
#include "common/plain.cuh"
#include "common/scaling.cuh"

using Rules = Scaling<Element, Scale, ZERO_POINT, Rounding::QL_ROUNDING>;
using Range = Rules::Range;

constexpr int THREADS = QL_THREADS;
constexpr int TEAM = QL_TEAM;     // The threads that share a block of values, which may be a cluster.
constexpr int KEPT = QL_KEPT;     // The runs that a thread keeps in registers between its two passes.
constexpr bool ALONE = QL_ALONE;  // A matrix with one scale is small enough for one team, which spares find_range.
constexpr enum class Given { nothing, outer, scales } GIVEN = Given::QL_GIVEN;
// With DECODED, what the codes stand for is stored in their place, as Value. It lacks any float32 scale unless SCALED.
using Value = QL_Value;
constexpr bool DECODED = QL_DECODED, SCALED = QL_SCALED;
constexpr bool VALUES_HOLD_SCALES = DECODED && (SCALED || sizeof(Scale::Bits) == 1);

constexpr bool SPANS_TEAMS = !BLOCK_ROWS && !BLOCK_COLUMNS && !ALONE;  // one scale, and a team for each row
constexpr bool FINDS_SCALES = GIVEN != Given::scales;
constexpr bool NEEDS_WHOLE_RANGE = GIVEN == Given::nothing && (SPANS_TEAMS || OUTER_SCALE);
constexpr bool TALL = ALONE || BLOCK_ROWS > 1;
static_assert(!(ALONE && OUTER_SCALE));

template <int SIZE, int BLOCK = THREADS> void merge(Range& range) {
#pragma unroll
  for (int distance = 1; distance < min(SIZE, 32); distance *= 2)
    range.include({__shfl_xor_sync(~0u, range.low, distance), __shfl_xor_sync(~0u, range.high, distance)});
  if constexpr (SIZE > 32) {
    static_assert(SIZE % BLOCK == 0);
    __shared__ float2 warps[BLOCK / 32];
    warps[threadIdx.x / 32] = {range.low, range.high};
    __syncthreads();
    for (const float2 warp : warps) range.include({warp.x, warp.y});
  }
  if constexpr (SIZE > BLOCK) {
    __shared__ float4 mine;
    if (threadIdx.x == 0) mine = {range.low, range.high};
    sync_cluster();
    const float4 theirs = load_from_block(&mine, threadIdx.x % (SIZE / BLOCK));
    range.include({theirs.x, theirs.y});
    merge<SIZE / BLOCK>(range);
    meet_cluster();  // nobody leaves while another may use its memory
  }
}

inline void include(Range& range, const FloatRun& run) {
#pragma unroll
  for (int i = 0; i < RUN; i++) range.include_value(run[i]);
}

inline Matrix<Value::Bits> values_in(const Plain& plain) {
  return {reinterpret_cast<Value::Bits*>(plain.codes.data), plain.codes.row_stride, 1};
}

template <bool ALIGNED>
void quantize_block(u32 share, const Plain& plain, const Floats& source, const Range* ranges, int range_count, float eps) {
  constexpr int SLOTS = ALIGNED ? KEPT : 0;  // Rare cases read their runs again, and need no unrolled code.
  const u32 width = BLOCK_COLUMNS ? BLOCK_COLUMNS : plain.k, runs = ceil_div(width, RUN);
  const int height = ALONE ? plain.n : max(BLOCK_ROWS, 1);
  const u32 across = BLOCK_COLUMNS ? ceil_div(plain.k, width) : 1;
  const u32 block = share * (THREADS / TEAM) + threadIdx.x / TEAM, member = (share * THREADS + threadIdx.x) % TEAM;
  const int top = block / across * height, left = block % across * width;
  // Calls work(slot, row, column) for this thread's runs. The first so many have a slot; the rest have -1.
  auto for_each_run = [&](auto slots, auto work) {
    auto visit = [&](int slot, u32 index) {
      if (index >= height * runs) return;
      const int row = top + (TALL ? index / runs : 0), column = left + (TALL ? index % runs : index) * RUN;
      if (row < plain.n && column < plain.k) work(slot, row, column);
    };
#pragma unroll
    for (int slot = 0; slot < slots; slot++) visit(slot, member + slot * TEAM);
#pragma unroll 1
    for (u32 index = member + slots * TEAM; index < height * runs; index += TEAM) visit(-1, index);
  };
  wait_for_previous_kernel();

  Range range{0, eps}, whole{0, eps};
  FloatRun kept[KEPT] = {};
  for_each_run(Index<SLOTS>{}, [&](int slot, int row, int column) {
    const FloatRun run(source, row, column, plain.k, ALIGNED);
    if (slot >= 0) kept[slot] = run;
    else if (FINDS_SCALES && !SPANS_TEAMS) include(range, run);
  });
  if (NEEDS_WHOLE_RANGE) {
    for (int i = threadIdx.x; i < range_count; i += THREADS) whole.include(ranges[i]);
    merge<THREADS>(whole);
  }
  if (FINDS_SCALES && !SPANS_TEAMS) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot++) include(range, kept[slot]);
    merge<TEAM>(range);
  }
  if (top >= plain.n) return;

  const float outer = !OUTER_SCALE ? 1 : NEEDS_WHOLE_RANGE ? Rules::outer_scale_for(whole) : plain.outer_at(top);
  const Scale::Bits scale = FINDS_SCALES ? Rules::scale_for(SPANS_TEAMS ? whole : range, outer) : plain.scale_at(top, left);
  const float zero = !ZERO_POINT ? 0 : FINDS_SCALES ? Rules::zero_point_for(range, scale) : plain.zero_at(top, left);
  if (FINDS_SCALES && member == 0) {
    if (!VALUES_HOLD_SCALES && (!SPANS_TEAMS || block == 0)) plain.scale_at(top, left) = scale;
    if (ZERO_POINT) plain.zero_at(top, left) = zero;
    if (OUTER_SCALE && NEEDS_WHOLE_RANGE && block == 0) *plain.outer = outer;
  }
  const Rules::Encoder encode(scale, zero, outer, FINDS_SCALES);
  auto store = [&](auto ordinary) {
    return [&, ordinary](int slot, int row, int column) {
      const FloatRun run = slot >= 0 ? kept[slot] : FloatRun(source, row, column, plain.k, ALIGNED);
      if (!DECODED) return plain.store_run(row, column, encode(run, ordinary), ALIGNED);
      const float factor = VALUES_HOLD_SCALES ? Scale::decode(scale) : 1;
      float rounded[RUN];
      encode.round(run, ordinary, rounded);
      const RunOf<Value> values([&](int i) { return rounded[i] * factor * (SCALED ? outer : 1); });
      values.store(values_in(plain), row, column, plain.k, ALIGNED);
    };
  };
  if (encode.ordinary) for_each_run(Index<SLOTS>{}, store(Index<true>{}));
  else for_each_run(Index<(FINDS_SCALES ? 0 : SLOTS)>{}, store(Index<false>{}));
}

// The work of one block of threads, which includes waiting for the previous kernel.
inline void quantize_share(u32 share, const Plain& plain, const Floats& source, const Range* ranges, int range_count, float eps) {
  const bool aligned = source.is_aligned(plain.k) && (DECODED ? values_in(plain).is_aligned(plain.k) : plain.is_aligned());
  with_alignment(aligned, [&](auto aligned) { quantize_block<aligned>(share, plain, source, ranges, range_count, eps); });
}
