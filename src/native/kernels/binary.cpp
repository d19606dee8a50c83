// Binary cross-entropy and its gradient. With y the target, c its pos_weight and w its
// sample_weight,
//
//   loss = w ((1 - y) softplus(x) + c y softplus(-x)),  softplus(x) = max(x, 0) + log1p(exp(-|x|))
#include "kernels/family.h"
#include "kernels/totals.h"

namespace {

SLOT(Targets, "targets", entry, reals, operand);
SLOT(PosWeight, "pos_weight", entry, reals, operand);
SLOT(SampleWeight, "sample_weight", entry, reals, operand);
SLOT(RowLoss, "row_loss", row, reals, result);
SLOT(GradRowLoss, "grad_row_loss", row, reals, operand);

// What a total adds up in its Tally.
enum BinarySum { loss_sum, weight_sum };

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

  INLINE Vec<T> unweighted() const {
    Vec<T> slope = x > 0 ? negative : positive, linear = slope == 0 ? 0 : slope * size;
    return linear + (negative + positive) * log1p_of<T>(odds);
  }
  INLINE Vec<T> loss() const { return weight * unweighted(); }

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
    auto targets = rows.input(Targets), weights = rows.input(SampleWeight, 1);
    auto pos_weight = rows.input(PosWeight, 1);
    Exp<T, true> exp(Vec<T>{}, splat(T(1)));
    auto entry = [&](At at) LAMBDA {
      return BinaryEntry<T>(rows.x(at), targets(at), pos_weight(at), weights(at), exp);
    };
    if constexpr (Gradient) {
      auto grad_output = rows.input(GradOutput);
      Vec<T> g = rows.get(GradRowLoss) +
                 rows.get(GradLoss) * (rows.has(Factor) ? rows.get(Factor) : splat(T(1)));
      rows.fill(GradX, [&](At at) LAMBDA { return entry(at).gradient(grad_output(at) + g); });
    } else {
      Mask<T> saw_nan = {};
      if (rows.has(Output)) {
        rows.fill(Output, [&](At at) LAMBDA {
          Vec<T> loss = entry(at).loss();
          return saw_nan |= loss != loss, loss;
        });
      }
      if (any<T>(saw_nan)) rows.suspect();
      if (!rows.template has_any<RowLoss, Loss>()) return;
      // A mean scales each row's weights to sum to 1, so that its sum stays in range.
      Vec<T> weight = splat(T(rows.length)), scale = splat(T(1));
      if (rows.has(Mean) && rows.has(SampleWeight)) {
        weight = rows.template sum<1>([&](At at) LAMBDA {
          Mask<T> counts = (weights(at) > 0) & (lane_numbers<T>() < T(at.count));
          return Terms<T, 1>{{counts ? weights(at) : 0}};
        })[0];
      }
      if (rows.has(Mean)) scale = 1 / greater(weight, splat(Format<T>::tiny));
      Vec<T> sum = rows.template sum<1>([&](At at) LAMBDA {
        BinaryEntry<T> one = entry(at);
        return Terms<T, 1>{{(one.weight * scale) * one.unweighted()}};
      })[0];
      rows.put(RowLoss, sum);
      if (!rows.has(Loss) || !rows.settled()) return;
      for (int lane = 0; lane < rows.count; lane++) {
        rows.run.tally->sums[loss_sum] += double(sum[lane]) / scale[lane];
        rows.run.tally->sums[weight_sum] += weight[lane];
      }
    }
  }
};

void finish_total(const Run& run) {
  double factor = factor_of(run, run.tally->sums[weight_sum]);
  put_total(run, Loss, scaled(run.tally->sums[loss_sum], factor)), put_total(run, Factor, factor);
}

}  // namespace

KERNELS(passes<BinaryLoss<false>, Targets>("binary_loss", 0),
        passes<BinaryLoss<true>, Targets, GradX>("binary_loss_grad", 0),
        passes<BinaryLoss<false>, Targets, Loss>("binary_total", 0, finish_total),
        passes<BinaryLoss<true>, Targets, GradLoss, GradX>("binary_total_grad", 0));
