// log|sum(w exp(x))| and its gradient. `stats` holds the row's maximum, and total = sum(w exp(z)).
#pragma once

#include "kernels/rows.h"

namespace {

struct WeightedLogSumExp {
  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    auto weights = rows.input(Weights);
    auto shown = [&](At at) LAMBDA { return weights(at) == 0 ? -infinity<T> : rows.x(at); };
    Vec<T> row_max = rows.argmax(shown).value;
    Exp<T, true> exp(row_max, splat(T(1)));
    Vec<T> per_unit = 1 / exp.unit;
    auto sums = rows.template sum<2>([&](At at) LAMBDA {
      rows.x.prefetch(at), weights.prefetch(at);
      Vec<T> x = shown(at), w = x == -infinity<T> ? 0 : weights(at);
      return Terms<T, 2>{{x == row_max ? w : 0, x == row_max ? 0 : w * (exp(x) * per_unit)}};
    });

    // While the maxima outweigh the rest, log1p keeps the rest.
    Vec<T> lead = sums[0], rest = sums[1], total = lead + rest;
    Mask<T> leads = greater(lead, -lead) > 2 * greater(rest, -rest);
    Vec<T> size = leads ? lead : total;
    Vec<T> log_size = rows.of_each_row(
        [&](int lane) LAMBDA { return T(__builtin_log(__builtin_fabs(size[lane]))); });
    rows.put(LogSumExp, row_max + (log_size + log1p_of<T>(leads ? rest / lead : 0)));
    rows.put(Sign, total > 0 ? 1 : total < 0 ? -1 : total);
    rows.put(Stats, row_max, 0), rows.put(Stats, total, 1);
  }
};

// grad_weights = g exp(z) / total, and grad_x is w times that. A total of 0 passes none.
struct WeightedLogSumExpGrad {
  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    auto weights = rows.input(Weights);
    Vec<T> total = rows.get(Stats, 1), factor = total == 0 ? 0 : rows.get(GradLogSumExp) / total;
    Shift<T> shift(rows.get(Stats, 0), splat(T(1)));
    Exp<T, true> exp(Vec<T>{}, splat(T(1)));
    // A hidden entry can lie above the maximum. As a square, exp(z) overflows where it should.
    auto per_weight = [&](Vec<T> x) LAMBDA {
      Vec<T> half = lesser(shift(x) * T(0.5), splat(T(Format<T>::bias / 2)));
      Vec<T> root = exp(half) * T(1.0 / (1 << Exp<T>::headroom)), value = root * root;
      return x == -infinity<T> ? 0 : (value < infinity<T> ? value : 0) * factor;
    };
    if (rows.has(GradX)) {
      rows.fill(GradX, [&](At at) LAMBDA {
        Vec<T> x = rows.x(at), w = weights(at);
        return (w == 0) | (x == -infinity<T>) ? 0 : w * per_weight(x);
      });
    }
    if (rows.has(GradWeights))
      rows.fill(GradWeights, [&](At at) LAMBDA { return per_weight(rows.x(at)); });
  }
};

}  // namespace
