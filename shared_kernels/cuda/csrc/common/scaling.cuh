// How a block's scale, zero point and codes follow from its values. cpu/scales.py has the same rules.
#pragma once
#include "common/matrix.cuh"

enum class Rounding { floor, up, even };  // of E8M0 scales

inline float clamp(float value, float low, float high) { return fminf(fmaxf(value, low), high); }
inline float quotient(float value, float scale) { return scale == 0 ? 0 : value / scale; }

template <class Element, class Scale, bool ZERO_POINT = false, Rounding ROUNDING = Rounding::floor> struct Scaling {
  using ScaleBits = typename Scale::Bits;
  static constexpr int BITS = Element::BITS;
  static constexpr float LOWEST_CODE = ZERO_POINT ? -Element::MIDDLE : Element::LOW;

  struct Range {
    static constexpr bool SIGN_MATTERS = ZERO_POINT || Element::LOW != -Element::HIGH;
    float low = 0, high = 0;

    // These forms of min and max keep a NaN.
    void include(Range other) {
      if (SIGN_MATTERS) asm("min.NaN.f32 %0, %0, %1;" : "+f"(low) : "f"(other.low));
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(high) : "f"(other.high));
    }
    void include_value(float value) { include({value, SIGN_MATTERS ? value : fabsf(value)}); }
    bool finite() const { return isfinite(low) && isfinite(high); }
  };

  template <class Type> static typename Type::Bits round_scale(Range range, float, Type) {
    constexpr float LEVELS = (1 << BITS) - 1;
    float exact = range.high / (ZERO_POINT ? LEVELS : Element::HIGH);
    if (Range::SIGN_MATTERS) exact = fabsf(ZERO_POINT ? exact - range.low / LEVELS : fmaxf(exact, range.low / Element::LOW));
    const auto bits = Type::encode(exact);
    // Subnormal scales are coarse enough that rounding down would clip.
    return bits + (bits < Type::SMALLEST_NORMAL && Type::decode(bits) < exact);
  }

  static u8 round_scale(Range range, float, E8M0) {
    if (ROUNDING == Rounding::up) {
      const u32 ratio = __float_as_uint(range.high / Element::HIGH);
      return ratio > 1 << 22 ? ratio + 0x7FFFFF >> 23 : 0;
    }
    constexpr u32 CARRY = ROUNDING == Rounding::even ? 1 << 22 - Element::MANTISSA : 0;
    return max(int(__float_as_uint(range.high) + CARRY >> 23) - Element::TOP_EXPONENT, 0);
  }

  static u8 round_scale(Range range, float outer, E4M3) {
    const float exact = range.high / Element::HIGH / outer;
    return isnan(exact) ? E4M3::NOT_A_NUMBER : E4M3::encode(fmaxf(exact, 0x1p-6f));
  }

  static ScaleBits scale_for(Range range, float outer) { return range.finite() ? round_scale(range, outer, Scale{}) : Scale::NOT_A_NUMBER; }

  static float outer_scale_for(Range whole) {
    if (!whole.finite()) return Float32::decode(Float32::NOT_A_NUMBER);
    return fmaxf(whole.high / (E4M3::HIGH * Element::HIGH), 0x1p-120f);
  }

  static float zero_point_for(Range range, ScaleBits scale) {
    if (!range.finite()) return 0;
    return clamp(LOWEST_CODE - rintf(quotient(range.low, Scale::decode(scale))), LOWEST_CODE, Element::HIGH);
  }

  struct Encoder {
    static constexpr bool MULTIPLIES = SAME<Scale, E4M3>;
    // Whether a scale may be so far below its exact value that a small float overflows.
    static constexpr bool CLIPS = !Element::IS_INTEGER && !SAME<Scale, Float32> && !(SAME<Scale, E8M0> && ROUNDING == Rounding::up);
    float scale, zero, reciprocal;
    bool ordinary;

    // `bounded`: the scale came from these values, so that no quotient is large or NaN.
    Encoder(ScaleBits stored, float zero, float outer, bool bounded) : scale(Scale::decode(stored)), zero(zero) {
      if (SAME<Scale, E8M0> && stored == 0) scale = ROUNDING == Rounding::up ? 1 : 0x1p-126f;
      reciprocal = MULTIPLIES ? quotient(1 / outer, scale) : 1 / scale;
      ordinary = bounded && reciprocal > 0x1p-60f && reciprocal < 0x1p60f;
    }

    // These two take `ordinary` from a caller that has branched on it.
    template <class Run> u64 operator()(const Run& run, bool ordinary) const {
      if (!ordinary) return carefully(*this, run);
      float scaled[RUN];
#pragma unroll
      for (int i = 0; i < RUN; i++) scaled[i] = divided(run[i]);
      return codes(scaled);
    }

    // What its codes stand for, less their zero point and without their scale.
    template <class Run> void round(const Run& run, bool ordinary, float (&values)[RUN]) const {
      if (ordinary) {
#pragma unroll
        for (int i = 0; i < RUN; i++) {
          const float scaled = in_range(divided(run[i]));
          values[i] = Element::round(CLIPS ? clamp(scaled, Element::LOW, Element::HIGH) : scaled) - (ZERO_POINT ? zero : 0);
        }
      } else {
        const u64 run_of_codes = carefully(*this, run);
#pragma unroll
        for (int i = 0; i < RUN; i++) values[i] = Element::decode(run_of_codes >> i * BITS & (1 << BITS) - 1) - zero;
      }
    }

    // This is IEEE division, less its range checks. A power of two has an exact reciprocal.
    float divided(float value) const {
      const float guess = __fmul_rn(value, reciprocal);
      return MULTIPLIES || SAME<Scale, E8M0> ? guess : fmaf(-fmaf(guess, scale, -value), reciprocal, guess);
    }

    // Only integers need this.
    float in_range(float scaled) const {
      return Element::IS_INTEGER ? clamp(__fadd_rn(scaled, IN_ONES) - (IN_ONES - zero), LOWEST_CODE, Element::HIGH) : scaled;
    }

    // By value, so that the call costs the ordinary path no memory.
    template <class Run> static __noinline__ u64 carefully(Encoder encoder, Run run) {
      const float scale = encoder.scale;
      float scaled[RUN];
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        scaled[i] = isnan(scale) || scale == 0 ? 0 : MULTIPLIES ? run[i] * encoder.reciprocal : run[i] / scale;
        if (Element::IS_INTEGER && (isnan(scaled[i]) || isnan(scale))) scaled[i] = -encoder.zero;
      }
      u64 run_of_codes = encoder.codes(scaled);
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        constexpr u64 ALL = (1 << BITS) - 1, NOT_A_NUMBER = Element::HAS_NAN ? ALL / 2 : 0;
        if (isnan(scaled[i])) run_of_codes = run_of_codes & ~(ALL << i * BITS) | NOT_A_NUMBER << i * BITS;
      }
      return run_of_codes;
    }

    u64 codes(const float (&scaled)[RUN]) const {
      u64 run = 0;
#if QL_ARCH >= 89
      if (SAME<Element, E4M3>) {
#pragma unroll
        for (int i = 0; i < RUN; i += 2) {
          u16 pair;
          asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(scaled[i + 1]), "f"(scaled[i]));
          run |= u64(pair) << 8 * i;
        }
        return run;
      }
#endif
#pragma unroll
      for (int i = 0; i < RUN; i++) run |= u64(Element::encode(in_range(scaled[i]))) << i * BITS;
      return run;
    }
  };
};
