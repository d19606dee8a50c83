// softmax, log_softmax and their gradients.
#pragma once

#include "rows.h"

namespace {

// A row's total mass less the 1 of its maximum, which keeps the small part of a confident row.
// It is 0 for a dead row, and NaN if a logit or the temperature is.
template <class Rows, class T>
INLINE Vec<T> excess_mass(const Rows& rows, const Shift<T>& shift) {
  auto sums = rows.template sum<2>([&](At at) LAMBDA {
    rows.prefetch(at);
    Vec<T> shifted = shift(rows.logits(at));
    return Terms<T, 2>{{shifted == 0 ? 0 : exp_of<T>(shifted), shifted == 0 ? splat(T(1)) : 0}};
  });
  Vec<T> others = sums.term[0], ties = sums.term[1];
  return shift.scale == shift.scale ? others + (ties > 0 ? ties - 1 : 0) : shift.scale;
}

struct Normalise {
  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    Vec<T> peak = rows.maximum();
    Shift<T> shift(peak, rows.scale());
    Vec<T> excess = excess_mass(rows, shift);
    rows.put(Stats, excess == excess ? peak : excess, Peak);
    rows.put(Stats, excess, Excess);
    if (rows.run.options.log) {
      Vec<T> log_total = log1p_of<T>(excess);
      rows.each([&](At at) LAMBDA { rows.write(at, shift(rows.logits(at)) - log_total); });
    } else {
      Vec<T> share = 1 / (1 + excess);
      rows.each([&](At at) LAMBDA { rows.write(at, shift.exact_mass(rows.logits(at)) * share); });
    }
  }
};

struct NormaliseGradient {
  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    if (rows.run.options.log) of<true>(rows);
    else of<false>(rows);
  }

  template <bool Log, class Rows, class T = typename Rows::Real>
  static INLINE void of(const Rows& rows) {
    Shift<T> shift(rows.get(Stats, Peak), rows.scale());
    Vec<T> excess = rows.get(Stats, Excess), share = 1 / (1 + excess);
    // The upstream gradient, weighted by probability for softmax: off the maxima, and on them.
    auto sums = rows.template sum<2>([&](At at) LAMBDA {
      rows.prefetch(at);
      Vec<T> shifted = shift(rows.logits(at)), upstream = rows.upstream(at), weighted;
      if constexpr (Log) {
        weighted = shifted == -infinity<T> ? 0 : upstream;
      } else {
        Vec<T> mass = exp_of<T>(shifted);
        weighted = mass == 0 ? 0 : mass * upstream;
      }
      return Terms<T, 2>{{shifted == 0 ? 0 : weighted, shifted == 0 ? weighted : 0}};
    });
    Vec<T> others = sums.term[0], top = sums.term[1], mean = (others + top) * share;
    // A single maximum's gradient, in a form that does not cancel when it is confident.
    Vec<T> single_top = (top * excess - others) * (Log ? share : share * share);
    Vec<T> single_at = excess < T(0.9) ? Vec<T>{} : not_a_number<T>;
    Vec<T> slope = shift.frozen() ? 0 : shift.scale;
    Vec<T> dead_below = shift.frozen() ? splat(infinity<T>) : -infinity<T>;
    rows.each([&](At at) LAMBDA {
      Vec<T> x = rows.logits(at), shifted = shift(x), upstream = rows.upstream(at), gradient;
      Vec<T> mass = exp_of<T>(shifted);
      if constexpr (Log) gradient = upstream - mass * mean;
      else gradient = mass == 0 ? 0 : mass * share * (upstream - mean);
      gradient = (shifted == single_at ? single_top : gradient) * slope;
      gradient = shifted <= dead_below ? 0 : gradient;
      rows.write(at, x == -infinity<T> ? 0 : gradient);
    });
  }
};

}  // namespace
