// What the kernels of softmax, the scores and KL share.
//
// In all of them z = (x - row_max) / T, p = softmax(z), and E = sum(exp(z)) - 1.
#pragma once

#include "kernels/rows.h"

namespace {

// `stats` starts with the row's maximum and its E.
constexpr int sum_exp_size = 2;

// A row with a smaller E has one maximum, which holds most of the mass.
constexpr double confident = 0.9;

// A row's maximum and its E. The first maximum stays out of the sum, so a small E is accurate.
template <class T>
struct SumExp {
  Vec<T> row_max;     // NaN in a NaN row.
  Vec<T> sum_exp_m1;  // E, which is 0 for a dead row.

  // `others` is the sum of `exp` over all but the first maximum.
  static INLINE SumExp of(Vec<T> row_max, Vec<T> others, Vec<T> unit) {
    Vec<T> sum_exp_m1 = others / unit;
    return {sum_exp_m1 == sum_exp_m1 ? row_max : sum_exp_m1, sum_exp_m1};
  }

  template <class Rows>
  static INLINE SumExp from_stats(const Rows& rows, int index = 0, Slot slot = Stats) {
    return {rows.get(slot, index), rows.get(slot, index + 1)};
  }
  template <class Rows>
  INLINE void put_stats(const Rows& rows, int index = 0) const {
    rows.put(Stats, row_max, index);
    rows.put(Stats, sum_exp_m1, index + 1);
  }

  // Compare z with this to find a single confident maximum. It is 0 or NaN.
  INLINE Vec<T> confident_z() const {
    return sum_exp_m1 < T(confident) ? Vec<T>{} : not_a_number<T>;
  }
};

// The sum of `exp(x)` over all entries but one.
template <Unroll Unrolling, class Rows, class Logits, class T>
INLINE Vec<T> sum_of_others(const Rows& rows, const Logits& x, const Exp<T>& exp,
                            typename Rows::Index left_out) {
  auto term = [&](At at) LAMBDA {
    x.prefetch(at);
    return Terms<T, 1>{{exp(x(at))}};
  };
  return rows.template sum<1, Unrolling>(term, exp.rare(), left_out)[0];
}

// An entry's gradient, and its z.
template <class T>
struct Gradient {
  Vec<T> grad_x, z;

  // Its term of grad_temperature = -sum(grad_x z).
  INLINE Vec<T> temperature_term() const {
    return (z == -infinity<T>) | (grad_x == 0) ? 0 : -grad_x * z;
  }
};

// Writes whichever of grad_x and grad_temperature are wanted. `of` gives an entry's Gradient.
template <Unroll Unrolling, class Rows, class Of, class T = typename Rows::Real>
INLINE void put_gradients(const Rows& rows, Of of, bool rare) {
  bool wants_x = rows.has(GradX);
  if (!RARELY(rows.has(GradTemperature))) {
    if (wants_x)
      rows.template fill<Unrolling>(GradX, [&](At at) LAMBDA { return of(at).grad_x; }, rare);
    return;
  }
  auto grad_x = rows.output(GradX);
  auto sums = rows.template sum<1>([&](At at) LAMBDA {
    Gradient<T> gradient = of(at);
    if (wants_x) grad_x.write(at, gradient.grad_x);
    return Terms<T, 1>{{gradient.temperature_term()}};
  });
  if (wants_x) grad_x.flush();
  rows.put(GradTemperature, sums[0]);
}

// What a gradient from the logits works out once a row, from `stats`.
template <class T>
struct SavedRow {
  SumExp<T> row;
  Exp<T> exp;
  Vec<T> p_top, slope;
  Vec<T> ceiling;  // x is dead where min(x, ceiling) is -inf, which replaces NaN too.

  template <class Rows>
  INLINE explicit SavedRow(const Rows& rows)
      : row(SumExp<T>::from_stats(rows)),
        exp(row.row_max, rows.scale()),
        p_top(1 / (1 + row.sum_exp_m1)),
        slope(exp.shift.saturated() ? 1 : exp.shift.scale),
        ceiling(row.row_max == -infinity<T> ? row.row_max : infinity<T>) {}

  INLINE Mask<T> is_dead(Vec<T> x) const { return lesser(x, ceiling) == -infinity<T>; }
  INLINE Vec<T> unless_dead(Vec<T> x, Vec<T> gradient) const { return is_dead(x) ? 0 : gradient; }
  INLINE bool all_dead(int count) const {
    return (~bits_at_least(splat(-infinity<T>), ceiling) & ((1u << count) - 1)) == 0;
  }
};

}  // namespace
