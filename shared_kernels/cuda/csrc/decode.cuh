// Turns a lane's packed words into tensor-core fragments of type Half.
#pragma once
#include "packed.cuh"

// fp32 activations go through the tensor cores as sums of bf16 terms.
using Half = Either<SAME<Activation, Float16>, Float16, BFloat16>;

// The scales of a lane's two rows, as a record stores them.
struct alignas(2 * sizeof(Scale::Bits)) ScalePair {
  Scale::Bits bits[2];
  float operator[](int row) const { return Scale::decode(bits[row]); }
};

struct LaneCodes {
  u32 words[packed::WORDS];

  void load(const u8* tile, int lane) {
#pragma unroll
    for (int v = 0; v < packed::VECTORS; v++)
      reinterpret_cast<uint4*>(words)[v] = reinterpret_cast<const uint4*>(tile)[v * 32 + lane];
  }
};

// Gives code - zero, exactly, in units of UNIT.
//
// No conversion instruction is used. A byte in the low bits of a bf16 is already a (subnormal)
// number proportional to it, and in the mantissa of fp16 1024 it counts in ones. One fma then
// removes the zero point. The second row's nibble is used where it lies, 16 times too large.
struct CodeDecoder {
  static constexpr bool SUBNORMAL = SAME<Half, BFloat16>;
  static constexpr int GAIN = SUBNORMAL ? 126 : 0;  // subnormals count in 2^-133
  static constexpr float UNIT = SUBNORMAL ? two_to(133 - GAIN) : 1;
  static constexpr int position(int row) { return Element::BITS == 4 ? 4 * row : 0; }

  u32 multiplier[2], addend[2];

  static u32 plant(u32 word, int row) {
    const u32 mask = both_halves((1 << Element::BITS) - 1 << position(row));
    if (SUBNORMAL) return word & mask;
    u32 pair;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(pair) : "r"(word), "r"(mask), "r"(pair_of_two_to<Half>(10)));
    return pair;
  }

  CodeDecoder() = default;
  // `zeros` has a byte for each row.
  explicit CodeDecoder(u32 zeros) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      multiplier[row] = pair_of_two_to<Half>(GAIN - position(row));
      const u32 zero = ZERO_POINT ? __byte_perm(zeros, 0, row ? 0x4141 : 0x4040) : both_halves(Element::MIDDLE);
      addend[row] = Half::mul(plant(zero << position(row), row), multiplier[row] ^ both_halves(0x8000));
    }
  }

  u32 operator()(const LaneCodes& codes, int pair) const {
    const int bit = pair * Element::BITS, row = pair % 2;
    return Half::fma(plant(codes.words[bit / 16] >> bit % 16 - position(row), row), multiplier[row], addend[row]);
  }
};

// Gives (code - zero) * scale, rounded once to Half, in units of UNIT.
struct WeightDecoder {
  // A symmetric zero point is a power of two, so zero * scale is exact and the scale can join the
  // fma. The gain leaves room both ways: scales up to 2^37, products down to 2^-83.
  static constexpr bool FUSED = SAME<Half, BFloat16> && SAME<Scale, BFloat16> && !ZERO_POINT;
  static constexpr int GAIN = 90;
  static constexpr float UNIT = FUSED ? two_to(133 - GAIN) : CodeDecoder::UNIT;

  CodeDecoder decode;
  u32 scale[2], remainder[2];  // a scale of another type takes two terms

  WeightDecoder() = default;
  WeightDecoder(ScalePair scales, u32 zeros) : decode(zeros) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      if constexpr (SAME<Scale, Half>) {
        scale[row] = spread_half(reinterpret_cast<const u32&>(scales), row);
      } else {
        scale[row] = Half::pair(scales[row], scales[row]);
        const float rest = scales[row] - Half::decode(scale[row]);
        remainder[row] = Half::pair(rest, rest);
      }
      if constexpr (FUSED) {
        constexpr u32 MINUS_ZERO = pair_of_two_to<BFloat16>(Element::BITS - 1 + GAIN - 133) ^ both_halves(0x8000);
        decode.multiplier[row] = Half::mul(scale[row], pair_of_two_to<Half>(GAIN - CodeDecoder::position(row)));
        decode.addend[row] = Half::mul(scale[row], MINUS_ZERO);
      }
    }
  }

  u32 operator()(const LaneCodes& codes, int pair) const {
    const u32 value = decode(codes, pair);
    if (FUSED) return value;
    if (SAME<Scale, Half>) return Half::mul(value, scale[pair % 2]);
    return Half::fma(value, scale[pair % 2], Half::mul(value, remainder[pair % 2]));
  }
};
