// Binary cross-entropy and its gradient. With y the target, c its class weight and w the weight,
//
//   loss = w ((1 - y) softplus(x) + c y softplus(-x)),  softplus(x) = max(x, 0) + log1p(exp(-|x|))
#pragma once

#include "kernels/rows.h"

namespace {

// An entry with no weight counts as x = -inf and y = 0. A target outside 0 to 1 is NaN.
template <class T>
struct BinaryEntry {
  Vec<T> x, weight, negative, positive, size, odds;

  INLINE BinaryEntry(Vec<T> logit, Vec<T> y, Vec<T> c, Vec<T> w, const Exp<T, true>& exp)
      : x(w == 0 ? -infinity<T> : logit), weight(w) {
    y = w == 0 ? 0 : (y >= 0) & (y <= 1) ? y : not_a_number<T>;
    negative = 1 - y, positive = c * y;
    size = x > 0 ? x : -x;
    odds = exp(-size) * T(1.0 / (1 << Exp<T>::headroom));
  }

  INLINE Vec<T> loss() const {
    Vec<T> slope = x > 0 ? negative : positive, linear = slope == 0 ? 0 : slope * size;
    return weight * (linear + (negative + positive) * log1p_of<T>(odds));
  }

  // w ((1 - y) sigmoid(x) - c y sigmoid(-x)). An infinite logit has none.
  INLINE Vec<T> gradient(Vec<T> g) const {
    Vec<T> slope = x > 0 ? negative - positive * odds : negative * odds - positive;
    return size == infinity<T> ? 0 : slope / (1 + odds) * (weight * g);
  }
};

template <bool Gradient>
struct BinaryLoss {
  static constexpr bool light = true;

  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    auto targets = rows.input(Targets), weights = rows.input(Weights, 1);
    auto class_weight = rows.input(ClassWeight, 1);
    Exp<T, true> exp(Vec<T>{}, splat(T(1)));
    auto entry = [&](At at) LAMBDA {
      return BinaryEntry<T>(rows.x(at), targets(at), class_weight(at), weights(at), exp);
    };
    if constexpr (Gradient) {
      auto grad_output = rows.input(GradOutput);
      Vec<T> g = rows.get(GradRowLoss);
      rows.fill(GradX, [&](At at) LAMBDA { return entry(at).gradient(grad_output(at) + g); });
    } else {
      if (rows.has(Output)) rows.fill(Output, [&](At at) LAMBDA { return entry(at).loss(); });
      if (!rows.has(RowLoss)) return;
      auto term = [&](At at) LAMBDA { return Terms<T, 1>{{entry(at).loss()}}; };
      rows.put(RowLoss, rows.template sum<1>(term)[0]);
    }
  }
};

}  // namespace
