// Number types. NVRTC has no toolkit headers, so conversions are written in PTX.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;
template <bool FIRST, class A, class B> struct Choice {
  using Type = A;
};
template <class A, class B> struct Choice<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::Type;

// A loop whose index is a constant expression.
template <int VALUE> struct Index {
  constexpr operator int() const { return VALUE; }
};
template <int COUNT, class Body> void for_each_index(Body body) {
  if constexpr (COUNT > 0) for_each_index<COUNT - 1>(body), body(Index<COUNT - 1>{});
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr float two_to(int power) {
  float value = 1;
  for (; power > 0; power--) value *= 2;
  for (; power < 0; power++) value /= 2;
  return value;
}

// A "pair" is two 16-bit numbers in one register.
constexpr u32 both_halves(u32 half) { return half * 0x10001; }
// In this spelling it folds into the arithmetic that uses it.
inline u32 spread_half(u32 pair, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

struct Float32 {
  using Bits = u32;
  static constexpr Bits SMALLEST_NORMAL = 0x00800000, NOT_A_NUMBER = 0x7FC00000;
  static float decode(Bits bits) { return __uint_as_float(bits); }
  static Bits encode(float value) { return __float_as_uint(value); }
};

#define PAIR_ARITHMETIC(TYPE)                                                    \
  static u32 pair(float low, float high) {                                       \
    u32 d;                                                                       \
    asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));    \
    return d;                                                                    \
  }                                                                              \
  static u32 fma(u32 a, u32 b, u32 c) {                                          \
    u32 d;                                                                       \
    asm("fma.rn." TYPE "x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c)); \
    return d;                                                                    \
  }                                                                              \
  /* sm_80 has no bf16 multiply. Adding -0 changes nothing. */                   \
  static u32 mul(u32 a, u32 b) { return fma(a, b, both_halves(0x8000)); }        \
  static Bits encode(float value) { return pair(value, 0); }

struct BFloat16 {
  using Bits = u16;
  static constexpr Bits SMALLEST_NORMAL = 0x0080, NOT_A_NUMBER = 0x7FC0;
  static constexpr int MANTISSA = 7, BIAS = 127;
  static float decode(Bits bits) { return __uint_as_float(u32(bits) << 16); }
  PAIR_ARITHMETIC("bf16")
};

struct Float16 {
  using Bits = u16;
  static constexpr Bits SMALLEST_NORMAL = 0x0400, NOT_A_NUMBER = 0x7E00;
  static constexpr int MANTISSA = 10, BIAS = 15;
  static float decode(Bits bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  PAIR_ARITHMETIC("f16")
};

// The pair whose halves are both 2^power.
template <class Half> constexpr u32 pair_of_two_to(int power) { return both_halves((Half::BIAS + power) << Half::MANTISSA); }

// Floats near this count in ones, so adding it rounds, and leaves an integer in the low bits. Conversion
// instructions would be four times slower.
constexpr float IN_ONES = 0x1.8p23f;

// Flipping a plain code with TO_UNSIGNED gives its value plus MIDDLE.
template <int WIDTH, int LOWEST, int FLIP> struct Integer {
  using Bits = u8;
  static constexpr bool IS_INTEGER = true, HAS_NAN = false;
  static constexpr int BITS = WIDTH, MIDDLE = 1 << (BITS - 1), TO_UNSIGNED = FLIP, TOP_EXPONENT = BITS - 1;
  static constexpr int MANTISSA = 0, BIAS = 0;
  static constexpr float LOW = LOWEST, HIGH = MIDDLE - 1;
  static float decode(u32 code) { return __uint_as_float(code ^ FLIP | __float_as_uint(IN_ONES)) - (IN_ONES + MIDDLE); }
  // Both are of a whole number in range.
  static float round(float value) { return value; }
  static u32 encode(float value) { return (__float_as_uint(value + (IN_ONES + MIDDLE)) ^ FLIP) & (1 << BITS) - 1; }
};
using Int8 = Integer<8, -127, 0x80>;
using Int4 = Integer<4, -8, 0>;

// No infinities. Only E4M3 has a NaN, which takes the place of its largest magnitude.
template <int EXPONENT, int FRACTION> struct SmallFloat {
  using Bits = u8;
  static constexpr int MANTISSA = FRACTION, BITS = 1 + EXPONENT + MANTISSA, BIAS = (1 << (EXPONENT - 1)) - 1;
  static constexpr bool IS_INTEGER = false, HAS_NAN = BITS == 8;
  static constexpr int MIDDLE = 0, TO_UNSIGNED = 0, TOP_EXPONENT = BIAS + 1;
  static constexpr Bits MAGNITUDE = (1 << (BITS - 1)) - 1, NOT_A_NUMBER = HAS_NAN ? MAGNITUDE : 0;
  static constexpr float HIGH = (2 - two_to(HAS_NAN - MANTISSA)) * two_to(TOP_EXPONENT), LOW = -HIGH;

  static float decode(u32 code) {
    constexpr float REBIAS = two_to(127 - BIAS);
    if (HAS_NAN && (code & MAGNITUDE) == NOT_A_NUMBER) return __uint_as_float(Float32::NOT_A_NUMBER);
    return __uint_as_float(code >> (BITS - 1) << 31 | (code & MAGNITUDE) << (23 - MANTISSA)) * REBIAS;
  }
  // Both go to nearest even, for a value that is not NaN. Floats near `carrier` count in this type's steps.
  static constexpr u32 LOWEST = 128 - BIAS << 23, SHIFT = 23 - MANTISSA;
  static u32 binade(float size) { return max(__float_as_uint(size) & 0x7F800000, LOWEST); }
  static float carrier(float size) { return __uint_as_float(binade(size) + (SHIFT << 23)); }
  // Only `encode` saturates, and keeps the sign of zero.
  static float round(float value) {
    constexpr float IN_STEPS = 1.5f * two_to(SHIFT);
    const float power = __uint_as_float(binade(value));
    return fmaf(power, -IN_STEPS, fmaf(power, IN_STEPS, value));
  }
  static u32 encode(float value) {
    const float size = fminf(fabsf(value), HIGH);
    const u32 steps = __float_as_uint(__fadd_rn(size, carrier(size)));
    return __float_as_uint(value) >> 31 << (BITS - 1) | steps + (binade(size) - LOWEST >> SHIFT) & MAGNITUDE;
  }
};
using E4M3 = SmallFloat<4, 3>;
using E3M2 = SmallFloat<3, 2>;
using E2M3 = SmallFloat<2, 3>;
using E2M1 = SmallFloat<2, 1>;

// An unquantized weight, whose bits are its code.
template <class Float> struct Wide : Float {
  static constexpr bool IS_INTEGER = false, HAS_NAN = false;
  static constexpr int BITS = 8 * sizeof(typename Float::Bits), MIDDLE = 0, TO_UNSIGNED = 0;
  static constexpr int TOP_EXPONENT = 0, MANTISSA = 0, BIAS = 0;
};

struct E8M0 {
  using Bits = u8;
  static constexpr Bits NOT_A_NUMBER = 255;
  static float decode(u32 bits) {
    return __uint_as_float(bits << 23 | (bits == 0 || bits == NOT_A_NUMBER) << 22);  // 2^-127 is subnormal
  }
  static Bits encode(float power_of_two) { return __float_as_uint(power_of_two) >> 23; }
};
