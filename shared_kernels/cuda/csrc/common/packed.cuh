// The prepacked layout: weights in the order that tensor cores take their A operand.
//
// The matrix is padded to slabs of 64 rows and steps of STEP columns. Each (slab, step) is one
// record, steps running fastest, so that one contiguous copy brings a kernel all that it needs:
//   codes   [4 tiles of 16 rows][VECTORS][32 lanes] 16 bytes
//   scales  [GROUPS][64 rows], or half as many where two rows share a float32 scale
//   zeros   [GROUPS][64 rows] bytes, with zero points only
// After the records come a float and a byte for each row. The float is a scale that spans the row,
// or the outer scale. The byte is a zero point that spans the row, or says that the row has a NaN.
//
// A lane holds rows 2g and 2g + 1 of its tile, g = lane / 4, where the hardware's fragment has
// rows g and g + 8. Its outputs are then neighbours, and leave in one store. With GATED the halves
// of the matrix are interleaved, so that those two are a gate and its up.
#pragma once
#include "common/copies.cuh"
#include "common/format.cuh"

constexpr bool EIGHT_BIT = QL_EIGHT_BIT;  // The codes are for the 8-bit tensor cores, and not the 16-bit ones.
constexpr bool GATED = QL_GATED;

namespace packed {

constexpr bool WIDE = Element::BITS > 8, SWIZZLED = EIGHT_BIT && Element::BITS == 8;
constexpr int TILE_ROWS = 16, SLAB_TILES = 4, SLAB_ROWS = 64, STEP = WIDE ? 64 : 128;
constexpr int FRAGMENTS = STEP / 16;                     // 16x16 fragments in a tile's step
constexpr int VECTORS = FRAGMENTS * Element::BITS / 16;  // 16-byte loads that hold a lane's share of them
constexpr int WORDS = 4 * VECTORS;
constexpr bool GROUPED = BLOCK_COLUMNS != 0;
constexpr int GROUP = GROUPED && BLOCK_COLUMNS < STEP ? BLOCK_COLUMNS : STEP;
constexpr int GROUPS = GROUPED ? STEP / GROUP : 0;

constexpr int SCALE_ROWS = GROUPED && BLOCK_ROWS > 1 && SAME<Scale, Float32> && !GATED ? 2 : 1;
// A row's E8M0 scales are stored shifted, so that its largest reads 2^127, and that one becomes the
// row's scale. A 16-bit type then has the range for them, however large or small they are.
constexpr bool SHIFTED_SCALES = GROUPED && SAME<Scale, E8M0> && !EIGHT_BIT;
constexpr bool ROW_SCALE = !GROUPED || OUTER_SCALE || SHIFTED_SCALES;
// Decoding by shifts makes a NaN code finite, and a NaN anywhere in a row decides its outputs.
constexpr bool ROW_NAN = Element::HAS_NAN && !EIGHT_BIT;

constexpr int TILE_BYTES = VECTORS * 32 * 16;
constexpr int SCALES_AT = SLAB_TILES * TILE_BYTES;
constexpr int ZEROS_AT = SCALES_AT + GROUPS * SLAB_ROWS / SCALE_ROWS * sizeof(Scale::Bits);
constexpr int RECORD_BYTES = ZEROS_AT + (ZERO_POINT ? GROUPS * SLAB_ROWS : 0);
static_assert(RECORD_BYTES == QL_RECORD_BYTES, "prepack.py sizes the buffer");

// A lane has four pairs of codes to a fragment. Pair p lies at bit p * BITS of the stream
// formed by its words' low halves, and likewise of their high halves: one mask frees both codes.
// With EIGHT_BIT, one mask frees a row's four neighbouring nibbles from a word. Whole bytes are SWIZZLED
// instead, and the tensor cores read them straight from shared memory, as either operand. A tile
// is then 16 lines of 128 bytes, even rows before odd ones, as TMA would leave them.
constexpr int row_of(int lane, int pair) {
  const int line = pair / 8 * 4 + lane / 8;
  return SWIZZLED ? line % 8 * 2 + line / 8 : lane / 4 * 2 + pair % 2;
}
constexpr int column_of(int lane, int pair, int half) {
  const int line = pair / 8 * 4 + lane / 8;
  if (SWIZZLED) return (lane ^ line) % 8 * 16 + pair % 8 / 2 * 4 + half * 2 + pair % 2;
  return EIGHT_BIT ? pair / 4 * 16 + lane % 4 * 4 + half * 2 + pair % 4 / 2 : pair / 2 * 8 + lane % 4 * 2 + half;
}
constexpr int CODE_FLIP = EIGHT_BIT ? 0 : Element::TO_UNSIGNED;

// Within a word, the bits of E2M1 codes are shuffled, so that three of its four pairs are one
// rotation and one mask from where bf16 has its sign and those three bits of its magnitude.
constexpr int shuffled_bit(int bit) {
  constexpr int PLACES[16] = {6, 7, 8, 15, 0, 1, 2, 9, 10, 11, 12, 19, 4, 5, 14, 13};
  return SAME<Element, E2M1> && !EIGHT_BIT ? (PLACES[bit % 16] + bit / 16 * 16) % 32 : bit;
}
inline u32 e2m1_pair(u32 word, int pair) {
  if (pair == 3) return word << 2 & both_halves(0x80C0) | word >> 6 & both_halves(0x0100);
  return (pair == 0 ? word : pair == 1 ? word << 6 : __funnelshift_r(word, word, 4)) & both_halves(0x81C0);
}

// The scales of a lane's two rows.
struct alignas(2 / SCALE_ROWS * sizeof(Scale::Bits)) ScalePair {
  Scale::Bits bits[2 / SCALE_ROWS];
  float operator[](int row) const {
    if constexpr (SAME<Scale, E4M3>) return Float16::decode(widened<Float16>() >> 16 * row);
    return Scale::decode(bits[row / SCALE_ROWS]) * (SHIFTED_SCALES ? 0x1p-127f : 1);
  }

  // Two E4M3 scales as a pair of Half.
  template <class Half> u32 widened() const {
    const u16 both = reinterpret_cast<const u16&>(*this);
#if QL_ARCH >= 89
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(both));
    return SAME<Half, Float16> ? halves : Half::pair(Float16::decode(halves), Float16::decode(halves >> 16));
#else
    constexpr int LOWEST = Half::MANTISSA - E4M3::MANTISSA, SPARE = 8 - LOWEST;  // bits of the exponent
    const u32 high = __byte_perm(both, 0, 0x1404), magnitudes = high >> SPARE & both_halves(0x7F << LOWEST);
    // Only NaN carries out of its magnitude, and a multiple of that bit fills the exponent.
    const u32 carries = magnitudes + both_halves(1 << LOWEST) & both_halves(0x80 << LOWEST);
    return Half::mul(high & both_halves(0x8000) | magnitudes + ((1 << SPARE) - 1) * carries, pair_of_two_to<Half>(Half::BIAS - E4M3::BIAS));
#endif
  }
};

// A lane's share of one tile's step.
struct LaneCodes {
  alignas(16) u32 words[WORDS];

  void load(const u8* tile, int lane, int first = 0, int count = VECTORS) {
#pragma unroll
    for (int v = first; v < first + count; v++) reinterpret_cast<uint4*>(words)[v] = reinterpret_cast<const uint4*>(tile)[v * 32 + lane];
  }
  // SWIZZLED codes, as the tensor cores take them.
  void load_fragments(const u8* tile, int lane) {
#pragma unroll
    for (int f = 0; f < SWIZZLED * VECTORS; f++)
      load_fragment(reinterpret_cast<u32(&)[4]>(words[4 * f]), tile + lane % 16 * 128 + (2 * f + lane / 16 ^ lane % 8) * 16);
  }
};

struct Weights {
  u8* data;
  int n, k;

  int slabs() const { return ceil_div(n, SLAB_ROWS); }
  int steps() const { return ceil_div(k, STEP); }
  int plain_row(int row) const { return GATED && row < n ? row / 2 + row % 2 * (n / 2) : row; }
  u8* record(int slab, int step) const { return data + u64(u32(slab * steps() + step)) * RECORD_BYTES; }
  float* row_scales() const { return reinterpret_cast<float*>(record(slabs(), 0)); }
  u8* row_bytes() const { return reinterpret_cast<u8*>(row_scales() + slabs() * SLAB_ROWS); }

  // What spans rows `row` and `row + 1`, which must lie inside the padding.
  u32 zeros_of_rows(int row) const { return ZERO_POINT && !GROUPED ? *reinterpret_cast<const u16*>(row_bytes() + row) : 0; }
  float2 scales_of_rows(int row) const {
    float2 scales = ROW_SCALE ? reinterpret_cast<const float2&>(row_scales()[row]) : float2{1, 1};
    if (ROW_NAN && row_bytes()[row]) scales.x = Float32::decode(Float32::NOT_A_NUMBER);
    if (ROW_NAN && row_bytes()[row + 1]) scales.y = Float32::decode(Float32::NOT_A_NUMBER);
    return scales;
  }
};

}  // namespace packed
