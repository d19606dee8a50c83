// Elementary functions and sums on vectors.
#pragma once

#include "vectors.h"

namespace {

template <class T> struct Format;
template <>
struct Format<float> {
  using Bits = Vec<uint32_t>;
  static constexpr int mantissa = 23, bias = 127, log_terms = 5;
  static constexpr float tiny = 0x1p-126f, least_exponent = -87.33654f;
  static constexpr float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
  // A minimax fit of exp on +-ln(2)/2, good to 3.1e-9, from the highest power down.
  static constexpr float exp_series[] = {
      0.0013814560370519757f, 0.008368735201656818f, 0.04166838899254799f,
      0.1666652113199234f,    0.4999999403953552f,   1, 1};
};
template <>
struct Format<double> {
  using Bits = Vec<uint64_t>;
  static constexpr int mantissa = 52, bias = 1023, log_terms = 11;
  static constexpr double tiny = 0x1p-1022, least_exponent = -708.3964185322;
  static constexpr double ln2_high = 0x1.62e42feep-1, ln2_low = 0x1.a39ef35793c76p-33;
  static constexpr double exp_series[] = {
      1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880, 1. / 40320,
      1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1, 1};
};

// Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
template <class T>
constexpr T rounder = T(int64_t(3) << (Format<T>::mantissa - 1)) + Format<T>::bias;

// exp(x + low) for x <= 0 and a tiny `low`. It is 1 at 0, 0 below the normal range, and keeps NaN.
template <class T, bool HasLow = false>
INLINE Vec<T> exp_of(Vec<T> x, Vec<T> low = Vec<T>{}) {
  using F = Format<T>;
  Vec<T> rounded = fused(x, splat(T(1.4426950408889634)), splat(rounder<T>));
  Vec<T> twos = rounded - rounder<T>;
  Vec<T> rest = fused(twos, splat(-F::ln2_high), x);
  if constexpr (HasLow) rest += fused(twos, splat(-F::ln2_low), low);
  else rest = fused(twos, splat(-F::ln2_low), rest);
  Vec<T> series = splat(F::exp_series[0]);
#pragma GCC unroll 16
  for (unsigned i = 1; i < sizeof F::exp_series / sizeof(T); i++) {
    series = fused(series, rest, splat(F::exp_series[i]));
  }
  Vec<T> power = Vec<T>(typename F::Bits(rounded) << F::mantissa);
  return x < F::least_exponent ? 0 : series * power;
}

// log(1 + x) for finite x > -1, or NaN.
template <class T>
INLINE Vec<T> log1p_of(Vec<T> x) {
  using F = Format<T>;
  using Bits = typename F::Bits;
  Vec<T> sum = 1 + x;
  Bits one = Bits(splat(T(1)));
  // sum = 2^twos * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  Bits exponent = (Bits(sum) + (one - Bits(splat(T(0.7071067811865476))))) >> F::mantissa;
  Vec<T> f = Vec<T>(Bits(sum) + one - (exponent << F::mantissa)) - 1;
  Vec<T> twos = Vec<T>(Bits(splat(rounder<T> - F::bias)) + exponent) - rounder<T>;
  Vec<T> s = f / (2 + f), square = s * s, series = {};
#pragma GCC unroll 16
  for (int term = F::log_terms; term; term--) series = (series + T(2) / (2 * term + 1)) * square;
  Vec<T> half_square = T(0.5) * f * f, rounded_off = (x - (sum - 1)) / sum;
  Vec<T> small = s * (half_square + series) + (twos * F::ln2_low + rounded_off);
  return twos * F::ln2_high + (f - (half_square - small));
}

// What the rounded `sum` of a and b leaves out.
template <class V>
INLINE V rounding_error(V a, V b, V sum) {
  V b_part = sum - a;
  return (a - (sum - b_part)) + (b - b_part);
}

// A sum in each lane whose error does not grow with the number of terms.
template <class T>
struct Total {
  Vec<T> high = {}, low = {};

  INLINE void add(Vec<T> term) {
    Vec<T> sum = high + term;
    low += rounding_error(high, term, sum);
    high = sum;
  }
  INLINE Vec<T> value() const { return low == low ? high + low : high; }
  double of_all_lanes() const {
    double sum = 0;
    for (int lane = 0; lane < lanes<T>; lane++) sum += double(high[lane]) + double(low[lane]);
    return sum;
  }
};

// The map from a logit to (logit - maximum) / temperature.
template <class T>
struct Shift {
  Vec<T> peak, scale;

  // A dead row is shifted by 0. The scale is infinite at temperature 0.
  INLINE Shift(Vec<T> maximum, Vec<T> scale) : peak(maximum == -infinity<T> ? 0 : maximum), scale(scale) {}

  INLINE Vec<T> operator()(Vec<T> x) const { return x == peak ? 0 : (x - peak) * scale; }

  // exp of the shifted logit, without the error of rounding the difference.
  INLINE Vec<T> exact_mass(Vec<T> x) const {
    Vec<T> difference = x - peak, shifted = (*this)(x);
    Vec<T> low = fused(difference, scale, -shifted) + rounding_error(x, -peak, difference) * scale;
    return exp_of<T, true>(shifted, x == peak ? 0 : low);
  }

  // Whether no finite change of the logits moves the row's probabilities.
  INLINE Mask<T> frozen() const { return (peak == infinity<T>) | (scale == infinity<T>); }
};

template <class T>
INLINE T scale_at(const Operand& temperature, int64_t row) {
  if (temperature.type == Type::absent) return 1;
  double value = number_at(temperature, row);
  if (T(value) < Format<T>::tiny) return infinity<T>;
  return T(value > 1 / Format<T>::tiny ? Format<T>::tiny : 1 / value);
}

}  // namespace
