// From a row's logits to their shifted values and masses, as _primitives/shift.py defines them.
#pragma once

#include "maths.h"

namespace {

// 1 / temperature, which is infinite at the limit of temperature 0.
template <class T>
INLINE T scale_at(const Operand& temperature, int64_t row) {
  if (temperature.type == Type::absent) return 1;
  double value = number_at(temperature, row);
  if (T(value) < Format<T>::tiny) return infinity<T>;
  return T(value > 1 / Format<T>::tiny ? Format<T>::tiny : 1 / value);
}

// The map from a logit to (logit - maximum) / temperature.
template <class T>
struct Shift {
  Vec<T> peak, scale;
  bool any_frozen;

  // A dead row is shifted by 0.
  INLINE Shift(Vec<T> maximum, Vec<T> scale)
      : peak(maximum == -infinity<T> ? 0 : maximum), scale(scale), any_frozen(any<T>(frozen())) {}

  INLINE Vec<T> operator()(Vec<T> x) const {
    Vec<T> shifted = (x - peak) * scale;
    if (RARELY(any_frozen)) shifted = (x == peak) & (scale == scale) ? 0 : shifted;
    return shifted;
  }

  // Whether no finite change of the logits moves the row's probabilities.
  INLINE Mask<T> frozen() const { return (peak == infinity<T>) | (scale == infinity<T>); }
};

// The map from a logit to exp(shifted logit) times `unit`, a number near 4 that belongs to the row.
// It keeps NaN, and is 0 below the normal range. `Fine` costs two more steps and saves a last bit.
//
// In an ordinary row nothing is subtracted from the logits: the shift is a whole number of powers
// of two, taken from the exponent. That is free and exact, but needs fused multiply-adds.
template <class T, bool Fine = false>
struct Masses {
  using F = Format<T>;
  static constexpr int headroom = 2;  // Keeps every mass that matters a normal number.
  Shift<T> shift;
  Mask<T> ordinary;
  bool any_shifted;
  Vec<T> rate, rate_low, offset, lowest, unit;

  INLINE Masses(Vec<T> maximum, Vec<T> scale) : shift(maximum, scale) {
    Vec<T> top = shift.peak * scale;
    ordinary =
        (top * top < (has_fused ? T(0x1p22) : 0)) & (scale > T(0x1p-40)) & (scale < T(0x1p40));
    any_shifted = any<T>(~ordinary);
    Vec<T> factor = ordinary ? scale : 1;
    rate = factor * F::log2e_high;
    rate_low = fused(factor, splat(F::log2e_low), fused(factor, splat(F::log2e_high), -rate));
    Vec<T> twos = fused(ordinary ? shift.peak : 0, rate, splat(rounder<T>)) - rounder<T>;
    offset = (rounder<T> + headroom) - twos;
    lowest = (twos - (F::bias + headroom)) / rate;  // Its exponent's bits are those of 0.
    unit = (*this)(shift.peak);
  }

  INLINE Vec<T> operator()(Vec<T> x) const {
    if (RARELY(any_shifted)) x = ordinary ? x : shift(x);
    x = greater(lowest, x);
    Vec<T> rounded = fused(x, rate, offset), minus_twos = offset - rounded, rest;
    if constexpr (!has_fused) {
      rest = ((x + minus_twos * F::ln2_high) + minus_twos * F::ln2_low) * rate;
    } else {
      rest = fused(x, rate, minus_twos);
      if constexpr (Fine) rest = fused(x, rate_low, rest);
    }
    Vec<T> power = Vec<T>(typename F::Bits(rounded) << F::mantissa);
    return (Fine ? polynomial(F::fine_series, rest) : polynomial(F::series, rest)) * power;
  }
};

}  // namespace
