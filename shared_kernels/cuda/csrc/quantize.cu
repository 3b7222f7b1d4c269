// Floats to the plain layout and back, with the arithmetic of the CPU kernels, bit for bit.
// Compile-time: Float (the type outside), TEAM (threads that share a block), THREADS.
#include "plain.cuh"

struct Range {
  float low = 0, high = 0;

  // These forms of min and max keep a NaN.
  void include(float smallest, float largest) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(low) : "f"(smallest));
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(high) : "f"(largest));
  }
  bool finite() const { return isfinite(low) && isfinite(high); }

  void merge_team() {
    for (int distance = 1; distance < min(TEAM, 32); distance *= 2)
      include(__shfl_xor_sync(~0u, low, distance), __shfl_xor_sync(~0u, high, distance));
    if constexpr (TEAM > 32) {
      static_assert(TEAM <= 32 || TEAM == THREADS);
      __shared__ float2 warps[THREADS / 32];
      warps[threadIdx.x / 32] = {low, high};
      __syncthreads();
      for (const float2 warp : warps) include(warp.x, warp.y);
    }
  }
};

inline float clamp(float value, float low, float high) { return fminf(fmaxf(value, low), high); }

struct Quantizer {
  static constexpr float LOWEST = ZERO_POINT ? -Element::MIDDLE : Element::LOW;
  Scale::Bits stored = Scale::NOT_A_NUMBER;
  float scale = 0, zero = 0;

  explicit Quantizer(Range range) {
    if (!range.finite()) return;
    constexpr float LEVELS = (1 << BITS) - 1;
    const float exact = fabsf(ZERO_POINT ? range.high / LEVELS - range.low / LEVELS
                                         : fmaxf(range.high / Element::HIGH, range.low / Element::LOW));
    stored = Scale::encode(exact);
    // Subnormal scales are coarse enough that rounding down would clip.
    if (stored < Scale::SMALLEST_NORMAL && Scale::decode(stored) < exact) stored++;
    scale = Scale::decode(stored);
    if (ZERO_POINT) zero = clamp(LOWEST - rintf(scaled(range.low)), LOWEST, Element::HIGH);
  }
  float scaled(float value) const { return scale == 0 ? 0 : value / scale; }
  u32 code(float value) const {
    return Element::encode(clamp(rintf(scaled(value)) + zero, LOWEST, Element::HIGH));
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) quantize(Plain plain, Matrix<Float::Bits> source) {
  const int width = BLOCK_COLUMNS ? BLOCK_COLUMNS : plain.k, across = ceil_div(plain.k, width);
  const i64 block = (i64(blockIdx.x) * THREADS + threadIdx.x) / TEAM;
  const int row = block / across, first = block % across * width;
  const int end = row < plain.n ? min(first + width, plain.k) : 0;  // spare threads still join shuffles
  const int start = first + threadIdx.x % TEAM * RUN;
  auto value_at = [&](int column) { return column < end ? Float::decode(source(row, column)) : 0.0f; };

  Range range;
  for (int column = start; column < end; column += TEAM * RUN)
    for (int i = 0; i < RUN; i++) range.include(value_at(column + i), value_at(column + i));
  range.merge_team();

  const Quantizer quantizer(range);
  if (start == first && start < end) {
    plain.scale_at(row, first) = quantizer.stored;
    if (ZERO_POINT) plain.zero_at(row, first) = quantizer.zero;
  }
  for (int column = start; column < end; column += TEAM * RUN) {
    u64 run = 0;
    for (int i = 0; i < RUN; i++) run |= u64(quantizer.code(value_at(column + i))) << i * BITS;
    plain.store_run(row, column, run);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) dequantize(Plain plain, Matrix<Float::Bits> out) {
  const int across = ceil_div(plain.k, RUN);
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  const int row = index / across, column = index % across * RUN;
  if (row >= plain.n) return;
  const u64 run = plain.load_run(row, column);
  const float scale = Scale::decode(plain.scale_at(row, column));
  const float zero = ZERO_POINT ? plain.zero_at(row, column) : 0;
  for (int i = 0; i < RUN && column + i < plain.k; i++)
    out(row, column + i) = Float::encode((Element::decode(code_in_run(run, i)) - zero) * scale);
}
