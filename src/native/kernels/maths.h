// Elementary functions and sums on vectors.
#pragma once

#include "kernels/vectors.h"

namespace {

// Each series is a minimax fit of 2^f on +-0.501, from the highest power down.
template <class T> struct Format;
template <>
struct Format<float> {
  using Bits = Vec<uint32_t>;
  static constexpr int mantissa = 23, bias = 127, log_terms = 5, expm1_terms = 14;
  static constexpr float tiny = 0x1p-126f;
  static constexpr float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
  static constexpr float log2e_high = 0x1.715476p0f, log2e_low = 0x1.4ae0cp-26f;
  // Good to 9.5e-8 and to 3.1e-9.
  static constexpr float series[] = {0.0013269872f, 0.009671492f, 0.05550711f,
                                     0.24022244f,   0.693147f,    1};
  static constexpr float fine_series[] = {
      0.00015326796f, 0.0013391024f, 0.009618506f, 0.055503596f, 0.24022648f, 0.6931472f, 1};
};
template <>
struct Format<double> {
  using Bits = Vec<uint64_t>;
  static constexpr int mantissa = 52, bias = 1023, log_terms = 11, expm1_terms = 24;
  static constexpr double tiny = 0x1p-1022;
  static constexpr double ln2_high = 0x1.62e42feep-1, ln2_low = 0x1.a39ef35793c76p-33;
  static constexpr double log2e_high = 0x1.71547652b82fep0, log2e_low = 0x1.777d0ffda0d24p-56;
  static constexpr double series[] = {
      4.4549983631048684e-10, 7.072656799362923e-09,  1.0178062256646543e-07,
      1.3215442232969344e-06, 1.5252733830147138e-05, 0.00015403530442319546,
      0.001333355814641675,   0.009618129107606541,   0.0555041086648216,
      0.240226506959101,      0.6931471805599453,     1};
  static constexpr auto& fine_series = series;
};

// Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
template <class T>
constexpr T rounder = T(int64_t(3) << (Format<T>::mantissa - 1)) + Format<T>::bias;

template <class T, int N>
INLINE Vec<T> polynomial(const T (&series)[N], Vec<T> x) {
  Vec<T> result = splat(series[0]);
#pragma GCC unroll 16
  for (int i = 1; i < N; i++) result = fma(result, x, splat(series[i]));
  return result;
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

template <class T>
struct InverseFactorials {
  T of[Format<T>::expm1_terms + 1] = {1};
  constexpr InverseFactorials() {
    double factorial = 1;
    for (int n = 1; n <= Format<T>::expm1_terms; n++) of[n] = T(1 / (factorial *= n));
  }
};

// exp(x) - 1 - x for |x| < 2, by its Taylor series. The odd and even powers make two short chains.
template <class T>
INLINE Vec<T> expm1_minus_x(Vec<T> x) {
  constexpr int last = Format<T>::expm1_terms;
  static constexpr InverseFactorials<T> inverse;
  Vec<T> square = x * x, even = splat(inverse.of[last]), odd = splat(inverse.of[last - 1]);
#pragma GCC unroll 16
  for (int power = last - 2; power >= 2; power -= 2) {
    even = fma(even, square, splat(inverse.of[power]));
    if (power > 2) odd = fma(odd, square, splat(inverse.of[power - 1]));
  }
  return fma(odd, x, even) * square;
}

// What the rounded `sum` of a and b leaves out (Knuth's two-sum).
template <class V>
INLINE V rounding_error(V a, V b, V sum) {
  V b_part = sum - a;
  return (a - (sum - b_part)) + (b - b_part);
}

// A sum in each lane, good to the last bit or two for up to about 2^14 terms. Past that, `low`
// itself rounds too often.
template <class T>
struct CompensatedSum {
  Vec<T> high, low;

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

}  // namespace
