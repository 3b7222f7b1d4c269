// Turns a lane's packed words into tensor-core fragments: of type Half, or with EIGHT_BIT of x's own type.
#pragma once
#include "common/packed.cuh"

using Activation = QL_Activation;
// fp32 activations go through the 16-bit tensor cores as sums of bf16 terms, and 8-bit ones as fp16.
using Half = Either<SAME<Activation, Float16> || EIGHT_BIT, Float16, BFloat16>;

using packed::LaneCodes;
using packed::ScalePair;

inline u32 mask_and_set(u32 word, u32 mask, u32 set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(set));
  return word;
}

// A scale of another type may be too small for fp16, though the weights are not. Codes then
// shrink to about 1, and scales grow to about the size of the weights.
constexpr int SHRINK = SAME<Half, Float16> && !SAME<Scale, Half> ? Element::TOP_EXPONENT : 0;

// The decoders below give code - zero, exactly, in units of UNIT, with no conversion instruction.

// A byte in the low bits of a bf16 is already a (subnormal) number proportional to it, and in the
// mantissa of fp16 1024 it counts in ones. One fma then removes the zero point. The second row's
// nibble is used where it lies, 16 times too large.
struct IntegerDecoder {
  static constexpr bool SUBNORMAL = SAME<Half, BFloat16>;
  static constexpr int GAIN = SUBNORMAL ? 126 : -SHRINK;  // subnormals count in 2^-133
  static constexpr float UNIT = two_to((SUBNORMAL ? 133 : 0) - GAIN);
  static constexpr int position(int row) { return Element::BITS == 4 ? 4 * row : 0; }

  u32 multiplier[2], addend[2];

  static u32 plant(u32 word, int row) {
    const u32 mask = both_halves((1 << Element::BITS) - 1 << position(row));
    return SUBNORMAL ? word & mask : mask_and_set(word, mask, pair_of_two_to<Half>(10));
  }

  IntegerDecoder() = default;
  // `zeros` has a byte for each row.
  explicit IntegerDecoder(u32 zeros) {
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

// A small float's fields, moved to where Half has them, give its value but for the exponent's bias.
struct FloatDecoder {
  static constexpr float UNIT = two_to(SHRINK);
  static constexpr int BITS = Element::BITS, REBIAS = Half::BIAS - Element::BIAS - SHRINK;

  FloatDecoder() = default;
  explicit FloatDecoder(u32) {}

  static u32 shift(u32 word, int left) { return left >= 0 ? word << left : word >> -left; }

  // Too small by 2^(Half::BIAS - Element::BIAS).
  static u32 biased(const LaneCodes& codes, int pair) {
    if constexpr (SAME<Element, E2M1> && !EIGHT_BIT) {
      const u32 as_bf16 = packed::e2m1_pair(codes.words[pair / 4], pair % 4);
      return SAME<Half, BFloat16> ? as_bf16 : as_bf16 * 9 & both_halves(0x8E00);  // fp16 has it 3 bits higher
    }
    int at = pair * BITS % 16;
    u32 word = codes.words[pair * BITS / 16];
    if (at + BITS > 16) {  // the codes run on into the next word
      const u32 low = both_halves(0xFFFF >> at);
      word = word >> at & low | codes.words[pair * BITS / 16 + 1] << (16 - at) & ~low;
      at = 0;
    }
    constexpr int LOWEST = Half::MANTISSA - Element::MANTISSA;
    const u32 magnitude = shift(word, LOWEST - at) & both_halves((1 << BITS - 1) - 1 << LOWEST);
    return mask_and_set(shift(word, 16 - BITS - at), both_halves(0x8000), magnitude);
  }

  u32 operator()(const LaneCodes& codes, int pair) const {
    return REBIAS ? Half::mul(biased(codes, pair), pair_of_two_to<Half>(REBIAS)) : biased(codes, pair);
  }
};

// Unquantized weights take x's type, as they would in a float layer.
struct WideDecoder {
  static constexpr float UNIT = 1;

  WideDecoder() = default;
  explicit WideDecoder(u32) {}

  static float2 values(const LaneCodes& codes, int pair) {
    const u32* words = codes.words + pair * Element::BITS / 16;
    if (Element::BITS == 16) return {Element::decode(words[0] & 0xFFFF), Element::decode(words[0] >> 16)};
    return {Element::decode(__byte_perm(words[0], words[1], 0x5410)), Element::decode(__byte_perm(words[0], words[1], 0x7632))};
  }

  u32 operator()(const LaneCodes& codes, int pair) const {
    return SAME<Element, Wide<Half>> ? codes.words[pair] : Half::pair(values(codes, pair).x, values(codes, pair).y);
  }
};

constexpr u32 each_byte(u32 byte) { return byte * 0x01010101; }
// Each byte becomes all ones or all zeros, as its top bit is.
inline u32 spread_signs(u32 bytes) {
  asm("prmt.b32 %0, %0, 0, 0xBA98;" : "+r"(bytes));
  return bytes;
}
// Adds one to each byte of which `mask` is all ones. Such a mask is 255 times the ones, and this is 1/255 modulo 2^32.
inline u32 add_one_where(u32 bytes, u32 mask) { return bytes + mask * 0xFEFEFEFF; }

// Four nibbles become INT8 or E4M3. Up to 16, a byte read as E4M3 counts in 2^-9.
struct NibbleDecoder {
  static constexpr bool TO_INTEGER = SAME<Activation, Int8>;
  static constexpr bool SIXTEENFOLD = Element::IS_INTEGER && TO_INTEGER && !ZERO_POINT;  // The nibble's sign is the byte's.
  static constexpr float UNIT = SIXTEENFOLD ? 0x1p-4f : Element::IS_INTEGER ? (TO_INTEGER ? 1 : 512) : TO_INTEGER ? 0.5 : 64;
  u32 offsets[2];

  NibbleDecoder() = default;
  explicit NibbleDecoder(u32 zeros) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const u32 zero = ZERO_POINT ? __byte_perm(zeros, 0, 0x1111 * row) : each_byte(Element::MIDDLE);
      offsets[row] = TO_INTEGER ? each_byte(0x80) - zero : each_byte(0x7F) + zero;
    }
  }

  u32 operator()(const LaneCodes& codes, int pair) const {
    const int row = pair % 2;
    const u32 low = codes.words[pair / 2] >> 4 * row, high = codes.words[pair / 2] << 4 * (1 - row);
    if (SIXTEENFOLD) return high & each_byte(0xF0) ^ each_byte(0x80);
    if (Element::IS_INTEGER && TO_INTEGER) return (low & each_byte(0x0F)) + offsets[row] ^ each_byte(0x80);
    if (Element::IS_INTEGER) {  // 127 - value is one short of a negative value's byte, and the complement of any other's.
      const u32 flipped = offsets[row] - (low & each_byte(0x0F)), negative = spread_signs(flipped);
      return add_one_where(flipped ^ ~negative & each_byte(0x7F), negative);
    }
    if (!TO_INTEGER) return mask_and_set(high, each_byte(0x80), high >> 2 & each_byte(0x1C));
    const u32 fields = low & each_byte(7), negative = spread_signs(high);
    const u32 doubled = __byte_perm(0x03020100, 0x0C080604, __byte_perm(fields | fields >> 4, 0, 0x20));
    return add_one_where(doubled ^ negative & each_byte(0x7F), negative) ^ negative & each_byte(0x80);
  }
};

// Swizzled bytes are their own fragments.
struct ByteDecoder {
  static constexpr float UNIT = 1;

  ByteDecoder() = default;
  explicit ByteDecoder(u32) {}
  u32 operator()(const LaneCodes& codes, int pair) const { return codes.words[pair]; }
};

using HalfDecoder = Either<packed::WIDE, WideDecoder, Either<Element::IS_INTEGER, IntegerDecoder, FloatDecoder>>;
using CodeDecoder = Either<packed::SWIZZLED, ByteDecoder, Either<EIGHT_BIT, NibbleDecoder, HalfDecoder>>;

// Gives (code - zero) * scale, rounded once to Half, in units of UNIT.
struct WeightDecoder {
  // A symmetric zero point is a power of two, so zero * scale is exact and the scale can join the
  // fma. The gain leaves room both ways: scales up to 2^37, products down to 2^-83.
  static constexpr bool FUSED = Element::IS_INTEGER && SAME<Half, BFloat16> && SAME<Scale, Half> && !ZERO_POINT;
  static constexpr int GAIN = 90;
  static constexpr float GROWTH = two_to(SHRINK), UNIT = FUSED ? two_to(133 - GAIN) : CodeDecoder::UNIT / GROWTH;
  static constexpr bool ONE_TERM = SAME<Scale, Half> || sizeof(Scale::Bits) == 1;

  CodeDecoder decode;
  u32 scale[2], remainder[2];  // a scale that Half cannot hold takes two terms

  WeightDecoder() = default;
  WeightDecoder(ScalePair scales, u32 zeros) : decode(zeros) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      if constexpr (SAME<Scale, Half>) {
        scale[row] = spread_half(reinterpret_cast<const u32&>(scales), row);
      } else {
        const float grown = scales[row] * GROWTH;
        scale[row] = Half::pair(grown, grown);
        const float rest = grown - Half::decode(scale[row]);
        remainder[row] = Half::pair(rest, rest);
      }
      if (FUSED) fuse(decode, row);
    }
  }

  template <class Other> void fuse(Other&, int) const {}
  void fuse(IntegerDecoder& integers, int row) const {
    constexpr u32 MINUS_ZERO = pair_of_two_to<BFloat16>(Element::BITS - 1 + GAIN - 133) ^ both_halves(0x8000);
    integers.multiplier[row] = Half::mul(scale[row], pair_of_two_to<BFloat16>(GAIN - IntegerDecoder::position(row)));
    integers.addend[row] = Half::mul(scale[row], MINUS_ZERO);
  }

  u32 operator()(const LaneCodes& codes, int pair) const {
    const u32 value = decode(codes, pair);
    if (FUSED) return value;
    if (ONE_TERM) return Half::mul(value, scale[pair % 2]);
    return Half::fma(value, scale[pair % 2], Half::mul(value, remainder[pair % 2]));
  }
};

// A small float times a one-byte scale is exact in 16 bits, so one multiply both scales and rebiases.
// fp16 has the range for all of NVFP4's products, but only for the larger ones of a row's shifted scales.
struct BlockFloatDecoder {
  static constexpr bool NVFP4 = SAME<Element, E2M1> && SAME<Scale, E4M3>;
  static constexpr bool SERVES = !Element::IS_INTEGER && packed::GROUPED && (NVFP4 || packed::SHIFTED_SCALES);
  static constexpr bool EXACT = SERVES && SAME<Activation, Half> && (NVFP4 || SAME<Half, BFloat16>);
  static constexpr int GAIN = Half::BIAS - (NVFP4 ? E4M3::TOP_EXPONENT : 0);  // all that the largest scale has room for
  static constexpr float UNIT = two_to(Half::BIAS - Element::BIAS - GAIN);
  u32 multipliers;  // one half for each row

  BlockFloatDecoder() = default;
  BlockFloatDecoder(ScalePair scales, u32) {
    if (packed::SHIFTED_SCALES) {
      u32 exponents = __byte_perm(reinterpret_cast<const u16&>(scales), 0, 0x4140);
      // As subnormal numbers they count in ones, so this subtracts and stops at zero.
      if (SAME<Half, Float16>)
        asm("fma.rn.relu.f16x2 %0, %0, %1, %2;" : "+r"(exponents) : "r"(pair_of_two_to<Float16>(0)),
                                                                    "r"(both_halves(0x8000 | 254 - 2 * Float16::BIAS)));
      multipliers = exponents << Half::MANTISSA;
    } else {
      multipliers = Half::mul(scales.widened<Half>(), pair_of_two_to<Half>(GAIN));
    }
  }

  u32 operator()(const LaneCodes& codes, int pair) const {
    return Half::mul(FloatDecoder::biased(codes, pair), spread_half(multipliers, pair % 2));
  }
};

// For kernels that round no weight. Where scaling the codes first is not exact, a group's sum is scaled afterwards.
constexpr bool SCALED_FIRST = BlockFloatDecoder::EXACT, SCALED_AFTER = packed::GROUPED && !SCALED_FIRST;
template <class Codes> using Exact = Either<SCALED_FIRST, BlockFloatDecoder, Codes>;
using ExactDecoder = Exact<CodeDecoder>;

// A decoder learns of its rows once, and then of each group.
inline void load_row(CodeDecoder& decode, u32 zeros) { decode = CodeDecoder(zeros); }
template <class Scaling> void load_row(Scaling&, u32) {}
inline void load_group(CodeDecoder& decode, ScalePair, u32 zeros) { decode = CodeDecoder(zeros); }
template <class Scaling> void load_group(Scaling& decode, ScalePair scales, u32 zeros) { decode = Scaling(scales, zeros); }
