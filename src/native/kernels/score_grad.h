// The gradient of the scores, and of a loss that is made of them.
#pragma once

#include "kernels/score.h"

namespace {

SLOT(GradLogProb, "grad_log_prob", row, reals, operand);
SLOT(GradLogSumExp, "grad_logsumexp", row, reals, operand);
SLOT(GradEntropy, "grad_entropy", row, reals, operand);
SLOT(GradMeanLogProb, "grad_mean_log_prob", row, reals, operand);
SLOT(GradTargetLogProb, "grad_target_log_prob", row, reals, operand);

// The gradient that arrives at each score: as it is given, or as the score's weight in a loss.
template <class T>
struct Upstream {
  Vec<T> label, logsumexp, mean, target;
  Vec<T> untempered = {};  // In place of `logsumexp`, for a z-loss beside a temperature.

  template <class Rows>
  INLINE Upstream(const Rows& rows, const RowLabels<T>& labels, const SumExp<T>& row) {
    if (!rows.template has_any<GradLoss, GradLosses>()) {
      label = rows.get(GradLogProb), logsumexp = rows.get(GradLogSumExp);
      mean = rows.get(GradMeanLogProb), target = rows.get(GradTargetLogProb);
      return;
    }
    auto factor = [&](Slot slot) LAMBDA { return rows.has(slot) ? rows.get(slot) : splat(T(1)); };
    Vec<T> g = rows.has(GradLoss) ? rows.get(GradLoss) : rows.get(GradLosses);
    Vec<T> of_target = factor(Factor);
    logsumexp = mean = Vec<T>{};
    if (rows.template has_any<SampleWeight, ClassWeight, LabelSmoothing, ZLoss>()) {
      LossWeights<T> weights(rows, labels);
      Vec<T> scale = weights.sample * factor(Factor);
      of_target = weights.of_target() * scale, mean = -g * (weights.smoothing * scale);
      if (rows.has(ZLoss)) {
        bool apart = rows.has(UntemperedStats);
        SumExp<T> own = apart ? SumExp<T>::from_stats(rows, 0, UntemperedStats) : row;
        Vec<T> value = own.row_max + log1p_of<T>(own.sum_exp_m1);
        value = greater(value, -value) == infinity<T> ? 0 : value;
        (apart ? untempered : logsumexp) =
            value * (2 * g * (weights.z_loss * (weights.sample * factor(ZFactor))));
      }
    }
    label = rows.has(Labels) ? -g * of_target : Vec<T>{}, target = -g * of_target;
  }
};

// With m = g_log_prob [i = label] + c (g_mean / live count + g_target t),
//
//   grad_x = (m - p sum(m) - g_entropy p (z - sum(p z))) / T + g_logsumexp p.
//
// A saturated row keeps only the last term, and a score of -inf passes no gradient. Given the saved
// values this is entry by entry, so x may be any block of the rows' classes, and may be grad_x.
struct ScoreGrad {
  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    Saved<T> saved(rows);
    if (!rows.template has_any<GradX, GradTemperature>()) return;
    if (saved.all_dead(rows.count)) {
      if (rows.has(GradX))
        rows.template fill<Unroll::unless_masked>(GradX, [](At) LAMBDA { return Vec<T>{}; });
      return rows.put(GradTemperature, Vec<T>{});
    }
    bool weighted =
        rows.has(ClassWeight) && rows.template has_any<GradMeanLogProb, LabelSmoothing>();
    bool has_targets =
        rows.has(TargetStats) && rows.template has_any<GradTargetLogProb, GradLoss, GradLosses>();
    if (weighted || has_targets || rows.template has_any<GradEntropy, GradTemperature>())
      in_general(rows, saved);
    else with_even_weights(rows, saved);
    if (RARELY(rows.has(UntemperedStats) && rows.has(GradX))) add_untempered(rows, saved);
  }

 private:
  template <class T>
  struct Saved : SavedRow<T> {
    RowLabels<T> labels;
    Upstream<T> g;
    Vec<T> label_z;
    WeightStats<T> mean;

    template <class Rows>
    INLINE explicit Saved(const Rows& rows)
        : SavedRow<T>(rows),
          labels(rows),
          g(rows, labels, this->row),
          label_z(rows.get(Stats, z_at_label)),
          mean(WeightStats<T>::scaled(rows, MeanStats, g.mean, this->exp.shift.saturated())) {
      g.label = this->exp.shift.saturated() | (label_z == -infinity<T>) ? 0 : g.label;
    }
  };

  // Adds g_logsumexp p at temperature 1.
  template <class Rows, class T>
  static INLINE void add_untempered(const Rows& rows, const Saved<T>& saved) {
    auto row = SumExp<T>::from_stats(rows, 0, UntemperedStats);
    Exp<T> exp(row.row_max, splat(T(1)));
    Vec<T> factor = saved.g.untempered / ((1 + row.sum_exp_m1) * exp.unit);
    auto so_far = rows.input(GradX);
    rows.fill(GradX, [&](At at) LAMBDA {
      Vec<T> x = rows.x(at);
      return saved.unless_dead(x, fma(exp(x), factor, so_far(at)));
    });
  }

  // The usual loss. Every entry but the label's is one multiple of p plus one constant.
  template <class Rows, class T>
  static INLINE void with_even_weights(const Rows& rows, const Saved<T>& saved) {
    const Exp<T>& exp = saved.exp;
    Span span = rows.next_span();
    Vec<T> label_x = saved.labels.logit(rows);
    Vec<T> even = saved.mean.share, slope = saved.slope;
    Vec<T> g_total = saved.g.logsumexp - (even == 0 ? 0 : saved.g.mean);
    Vec<T> per_exp = (g_total - saved.g.label) * saved.p_top / exp.unit;
    // The slope goes in once a row, unless that overflows.
    Mask<T> early = (per_exp * slope * 0 == 0) & (even * slope * 0 == 0);
    Vec<T> late = early ? 1 : slope, factor = per_exp * (early ? slope : 1);
    Vec<T> constant = even * (early ? slope : 1);

    Vec<T> p = exp(label_x) / exp.unit * saved.p_top;
    Vec<T> one_minus_p = saved.label_z == 0 ? saved.row.sum_exp_m1 * saved.p_top : 1 - p;
    Vec<T> at_label =
        saved.unless_dead(label_x, (saved.g.label * one_minus_p + g_total * p + even) * slope);
    if (saved.labels.is_short(rows)) {
      return rows.fill(GradX, [&](At at) LAMBDA {
        Vec<T> x = rows.x(at), others = saved.unless_dead(x, fma(exp(x), factor, constant) * late);
        return saved.labels.index == int(at.index) ? at_label : others;
      });
    }
    if (any<T>((saved.ceiling < 0) | (even != 0) | ~early)) {
      auto gradient = [&](At at) LAMBDA {
        Vec<T> x = rows.x(at);
        return saved.unless_dead(x, fma(exp(x), factor, constant) * late);
      };
      rows.template fill<Unroll::unless_masked>(GradX, gradient, exp.rare());
    } else {
      auto gradient = [&](At at) LAMBDA { return fma(exp(rows.x(at)), factor, Vec<T>{}); };
      rows.template fill<Unroll::always>(GradX, gradient, exp.rare());
    }
    for (int lane = 0; lane < rows.count; lane++) {
      int64_t label = saved.labels.index[lane];
      if (span.start <= label && label < span.stop)
        rows.overwrite(GradX, lane, label, at_label[lane]);
    }
  }

  // At a confident maximum m - p sum(m) cancels. With `top` and `rest` the sums of m on and off the
  // maxima, it equals (top E - rest) / (1 + E).
  template <class Rows, class T>
  static INLINE void in_general(const Rows& rows, const Saved<T>& saved) {
    const Exp<T>& exp = saved.exp;
    Mask<T> saturated = exp.shift.saturated();
    auto targets = rows.input(Targets), class_weight = rows.input(ClassWeight, 1);
    auto label = rows.index_of(saved.labels.index);
    auto target = WeightStats<T>::scaled(rows, TargetStats, saved.g.target, saturated);
    Vec<T> g_entropy = saturated ? 0 : rows.get(GradEntropy), mean_z = rows.get(MeanShifted);

    Vec<T> top = saved.mean.top + target.top + (saved.label_z == 0 ? saved.g.label : 0);
    Vec<T> rest = saved.mean.rest + target.rest + (saved.label_z == 0 ? 0 : saved.g.label);
    Vec<T> per_p = saved.g.logsumexp - (top + rest), per_exp = saved.p_top / exp.unit;
    Vec<T> at_top =
        (top * saved.row.sum_exp_m1 - rest + g_entropy * mean_z + saved.g.logsumexp) * saved.p_top;
    Vec<T> confident_z = saved.row.confident_z();
    auto gradient = [&](At at) LAMBDA {
      Vec<T> x = rows.x(at), z = exp.shift(x), p = exp(x) * per_exp;
      Vec<T> m = class_weight(at) * fma(targets(at), target.share, saved.mean.share);
      m = rows.is_at(label, at) ? m + saved.g.label : m;
      Vec<T> spread = p * (mean_z - greater(z, splat(-largest<T>)));
      Vec<T> grad = z == confident_z ? at_top : fma(spread, g_entropy, fma(p, per_p, m));
      return Gradient<T>{saved.unless_dead(x, grad * saved.slope), z};
    };
    put_gradients<Unroll::unless_masked>(rows, gradient, exp.rare());
  }
};

}  // namespace
