// From a row's logits x to z = (x - row_max) / temperature, and to exp(z).
#pragma once

#include "kernels/maths.h"

namespace {

// 1 / temperature, which is infinite at the limit of temperature 0.
template <class T>
INLINE T scale_of(double temperature) {
  if (T(temperature) < Format<T>::tiny) return infinity<T>;
  return T(temperature > 1 / Format<T>::tiny ? Format<T>::tiny : 1 / temperature);
}

// The map from x to z. In a saturated row, z is 0 at the maxima and -inf elsewhere.
template <class T>
struct Shift {
  Vec<T> origin, scale;
  bool any_saturated;  // It does no harm if this is true when none is.

  // A dead row is shifted by 0.
  INLINE Shift(Vec<T> row_max, Vec<T> scale)
      : origin(row_max == -infinity<T> ? 0 : row_max),
        scale(scale),
        any_saturated(any<T>(saturated())) {}

  INLINE Vec<T> operator()(Vec<T> x) const {
    Vec<T> z = (x - origin) * scale;
    if (RARELY(any_saturated)) z = (x == origin) & (scale == scale) ? 0 : z;
    return z;
  }

  // Whether no finite change of the logits moves the row's probabilities.
  INLINE Mask<T> saturated() const { return (origin == infinity<T>) | (scale == infinity<T>); }
};

// The map from x to exp(z) times `unit`, a number near 4 that belongs to the row. It keeps NaN, and
// is 0 below the normal range. `Fine` costs two more steps and saves a last bit.
//
// In an ordinary row nothing is subtracted from the logits: the shift is a whole number of powers
// of two, taken from the exponent. That is free and exact, but needs fused multiply-adds.
template <class T, bool Fine = false>
struct Exp {
  using F = Format<T>;
  static constexpr int headroom = 2;  // Keeps every result that matters a normal number.
  Shift<T> shift;
  Mask<T> ordinary;
  bool any_shifted;
  Vec<T> rate, rate_low, offset, lowest, unit;

  INLINE Exp(Vec<T> row_max, Vec<T> scale) : shift(row_max, scale) {
    Vec<T> top = shift.origin * scale;
    ordinary = (top * top < (has_fma ? T(0x1p22) : 0)) & (scale > T(0x1p-40)) & (scale < T(0x1p40));
    any_shifted = !has_fma || any<T>(~ordinary);
    // A saturated row is not ordinary. With one flag for both, a loop can lose both branches.
    if (has_fma) shift.any_saturated = any_shifted;
    Vec<T> factor = ordinary ? scale : 1;
    rate = factor * F::log2e_high;
    rate_low = fma(factor, splat(F::log2e_low), fma(factor, splat(F::log2e_high), -rate));
    Vec<T> twos = fma(ordinary ? shift.origin : 0, rate, splat(rounder<T>)) - rounder<T>;
    offset = (rounder<T> + headroom) - twos;
    lowest = (twos - (F::bias + headroom)) / rate;  // Its exponent's bits are those of 0.
    unit = (*this)(shift.origin);
  }

  INLINE Vec<T> operator()(Vec<T> x) const {
    if constexpr (!has_fma) x = shift(x);
    else if (RARELY(any_shifted)) x = ordinary ? x : shift(x);
    x = greater(lowest, x);
    Vec<T> rounded = fma(x, rate, offset), minus_twos = offset - rounded, rest;
    if constexpr (!has_fma) {
      rest = ((x + minus_twos * F::ln2_high) + minus_twos * F::ln2_low) * rate;
    } else {
      rest = fma(x, rate, minus_twos);
      if constexpr (Fine) rest = fma(x, rate_low, rest);
    }
    Vec<T> power = Vec<T>(typename F::Bits(rounded) << F::mantissa);
    return (Fine ? polynomial(F::fine_series, rest) : polynomial(F::series, rest)) * power;
  }

  // Whether this or `shift` takes a branch that most rows do not.
  INLINE bool rare() const { return shift.any_saturated; }
};

}  // namespace
