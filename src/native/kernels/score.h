// The per-row scores that losses are made of, and their gradient. With c the class weights:
//
//   log_prob         log p at the label
//   logsumexp        row_max + log1p(E)
//   entropy          log1p(E) - sum(p z)
//   mean_log_prob    sum(c log p) over the live entries, divided by their number
//   target_log_prob  sum(c t log p), for targets t
#pragma once

#include "kernels/softmax.h"

namespace {

// `stats` holds the row's maximum, its E, and then this.
constexpr int z_at_label = 2;

// For the gradient of share * sum(w log p): `share`, and share * sum(w) off and on the maxima.
template <class T>
struct WeightStats {
  Vec<T> share, rest, top;

  template <class Rows>
  INLINE void put(const Rows& rows, Slot slot, Mask<T> no_gradient) const {
    rows.put(slot, no_gradient ? 0 : share, 0);
    rows.put(slot, no_gradient ? 0 : share * rest, 1);
    rows.put(slot, no_gradient ? 0 : share * top, 2);
  }
  // The saved values times the result's gradient.
  template <class Rows>
  static INLINE WeightStats scaled(const Rows& rows, Slot slot, Slot grad, Mask<T> saturated) {
    if (!rows.has(slot) || !rows.has(grad)) return {Vec<T>{}, Vec<T>{}, Vec<T>{}};
    Vec<T> share = rows.get(slot, 0), g = saturated | (share == 0) ? 0 : rows.get(grad);
    return {g * share, g * rows.get(slot, 1), g * rows.get(slot, 2)};
  }
};

struct Score {
  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    Labelled<T> labels(rows);
    if (!labels.counted) return put_skipped(rows);
    Mask<T> skipped = labels.skipped;

    auto top = rows.argmax(rows.x);
    Exp<T> exp(top.value, rows.scale());
    Vec<T> others, moment = {};
    if (rows.template has_any<Entropy, MeanShifted>()) {
      auto terms = [&](At at) LAMBDA {
        rows.x.prefetch(at);
        Vec<T> x = rows.x(at), value = exp(x);
        return Terms<T, 2>{{value, value * greater(exp.shift(x), splat(-largest<T>))}};
      };
      auto sums = rows.template sum<2, Unroll::unless_masked>(terms, exp.rare(), top.index);
      others = sums[0], moment = sums[1];
    } else {
      others = sum_of_others<Unroll::always>(rows, rows.x, exp, top.index);
    }
    others = labels.logit == labels.logit ? others : labels.logit;
    auto row = SumExp<T>::of(top.value, others, exp.unit);
    Vec<T> log_total = log1p_of<T>(row.sum_exp_m1);

    if (rows.has(Targets)) skipped = score_targets(rows, exp.shift, row, log_total, skipped);
    if (rows.template has_any<MeanLogProb, MeanStats>())
      score_mean(rows, exp.shift, row, log_total, skipped);
    if (rows.template has_any<Entropy, MeanShifted>()) {
      Vec<T> mean_shifted = moment / (others + exp.unit);
      rows.put(MeanShifted, skipped ? 0 : mean_shifted);
      rows.put(Entropy, skipped ? 0 : log_total - mean_shifted);
    }
    Vec<T> z = rows.has(Labels) ? exp.shift(labels.logit) : Vec<T>{};
    Vec<T> log_prob = skipped ? 0 : z - log_total;
    rows.put(LogProb, log_prob);
    rows.put(LogSumExp, skipped ? 0 : row.row_max + log_total);
    SumExp<T>{skipped ? -infinity<T> : row.row_max, skipped ? 0 : row.sum_exp_m1}.put_stats(rows);
    rows.put(Stats, skipped ? 0 : z + 0 * log_total, z_at_label);  // NaN in a NaN row.

    if (rows.has(Loss) && rows.settled()) {
      double sum = 0;
      for (int lane = 0; lane < rows.count; lane++) sum += log_prob[lane];
      rows.run.tally->log_prob += sum;
      rows.run.tally->counted += labels.counted;
    }
  }

 private:
  template <class T>
  struct Labelled {
    Vec<T> logit = {};  // NaN for a label that is no class.
    Mask<T> skipped = {};
    int counted;

    template <class Rows>
    INLINE explicit Labelled(const Rows& rows) : counted(rows.count) {
      if (!rows.has(Labels)) return;
      int64_t ignore_index = rows.integer(IgnoreIndex, 0);
      auto skips = [&](int64_t label)
                       LAMBDA { return label == ignore_index && rows.has(IgnoreIndex); };
      logit = rows.of_each_row([&](int lane) LAMBDA {
        int64_t label = rows.integer(Labels, 0, lane);
        if (skips(label)) return counted--, T(0);
        return label < 0 || label >= rows.length ? not_a_number<T> : rows.logit(lane, label);
      });
      if (counted < rows.count) {
        auto flag = [&](int lane) LAMBDA { return T(skips(rows.integer(Labels, 0, lane))); };
        skipped = rows.of_each_row(flag) != 0;
      }
    }
  };

  // For rows that are all skipped, whose logits are then not read.
  template <class Rows, class T = typename Rows::Real>
  static INLINE void put_skipped(const Rows& rows) {
    constexpr Slots three = slots<Stats, MeanStats, TargetStats>;
    constexpr Slots one = slots<LogProb, LogSumExp, Entropy, MeanLogProb, TargetLogProb, TargetSum,
                                TargetWeight, TargetMin, MeanShifted>;
    for (Slots left = rows.run.present & (one | three); left; left &= left - 1) {
      Slot slot = Slot(__builtin_ctzll(left));
      for (int i = 0; i < (three >> slot & 1 ? 3 : 1); i++)
        rows.put(slot, splat(slot == Stats && i == 0 ? -infinity<T> : 0), i);
    }
  }

  template <class Rows, class T>
  static INLINE void score_mean(const Rows& rows, const Shift<T>& shift, SumExp<T> row,
                                Vec<T> log_total, Mask<T> skipped) {
    T part = 1 / T(rows.length);  // Scales the terms down, or their sum could overflow.
    Vec<T> one = splat(T(1)), weighted_z, live, rest, top;
    if (rows.has(ClassWeight)) {
      auto class_weight = rows.input(ClassWeight);
      auto sums = rows.template sum<4>([&](At at) LAMBDA {
        Vec<T> x = rows.x(at), z = shift(x), w = x == -infinity<T> ? 0 : class_weight(at);
        return Terms<T, 4>{{w == 0 ? 0 : w * (z * part), x == -infinity<T> ? 0 : one,
                            z == 0 ? w : 0, z == 0 ? 0 : w}};
      });
      weighted_z = sums[0], live = sums[1], top = sums[2], rest = sums[3];
    } else {
      auto terms = [&](At at) LAMBDA {
        Vec<T> x = rows.x(at), z = shift(x);
        Mask<T> dead = x == -infinity<T>;
        return Terms<T, 3>{{dead ? 0 : z * part, dead ? 0 : one, z == 0 ? one : 0}};
      };
      auto sums = rows.template sum<3, Unroll::unless_masked>(terms, shift.any_saturated);
      weighted_z = sums[0], live = sums[1], top = sums[2], rest = live - top;
    }
    live = live > 0 ? live : 1;
    Vec<T> mean_weight = rows.has(ClassWeight) ? (rest + top) / live : one;
    Vec<T> mean = weighted_z / (live * part) - log_total * mean_weight;
    rows.put(MeanLogProb, skipped ? 0 : mean);
    Mask<T> no_gradient = skipped | (mean == -infinity<T>) | (row.row_max == -infinity<T>);
    WeightStats<T>{1 / live, rest, top}.put(rows, MeanStats, no_gradient);
  }

  // Returns the rows that are skipped, by their label or for having no target.
  template <class Rows, class T>
  static INLINE Mask<T> score_targets(const Rows& rows, const Shift<T>& shift, SumExp<T> row,
                                      Vec<T> log_total, Mask<T> skipped) {
    auto targets = rows.input(Targets), class_weight = rows.input(ClassWeight, 1);
    auto terms = [&](At at) LAMBDA {
      Vec<T> z = shift(rows.x(at)), t = targets(at), w = t * class_weight(at);
      return Terms<T, 5>{{w == 0 ? 0 : w * z, z == 0 ? 0 : w, z == 0 ? w : 0, t, t > 0 ? 0 : t}};
    };
    auto sums = rows.template sum<5, Unroll::unless_masked>(terms, shift.any_saturated);
    Vec<T> weight = sums[1] + sums[2], target_sum = sums[3], negative_sum = sums[4];
    rows.put(TargetSum, skipped ? 0 : target_sum);
    rows.put(TargetWeight, skipped ? 0 : weight);
    Vec<T> least = negative_sum;  // This is right where it is 0 or NaN.
    if (RARELY(rows.has(TargetMin) && any<T>(negative_sum < 0))) {
      Vec<T> most_negated = rows.argmax([&](At at) LAMBDA { return -targets(at); }).value;
      least = negative_sum < 0 ? -most_negated : least;
    }
    rows.put(TargetMin, skipped ? 0 : least);

    skipped |= (target_sum == 0) & (negative_sum == 0);
    Vec<T> result = sums[0] - log_total * weight;
    rows.put(TargetLogProb, skipped ? 0 : result);
    Mask<T> no_gradient = skipped | (result == -infinity<T>) | (row.row_max == -infinity<T>);
    WeightStats<T>{splat(T(1)), sums[1], sums[2]}.put(rows, TargetStats, no_gradient);
    return skipped;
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
    bool weighted = rows.has(ClassWeight) && rows.has(GradMeanLogProb);
    if (weighted || rows.template has_any<GradTargetLogProb, GradEntropy, GradTemperature>())
      in_general(rows, saved);
    else with_even_weights(rows, saved);
  }

 private:
  template <class T>
  struct Saved {
    SumExp<T> row;
    Exp<T> exp;
    Vec<T> label_z, p_top, slope;
    Vec<T> ceiling;  // x is dead where min(x, ceiling) is -inf, which replaces NaN too.
    Vec<T> g_label, g_logsumexp;
    WeightStats<T> mean;

    template <class Rows>
    INLINE explicit Saved(const Rows& rows)
        : row(SumExp<T>::from_stats(rows)),
          exp(row.row_max, rows.scale()),
          label_z(rows.get(Stats, z_at_label)),
          p_top(1 / (1 + row.sum_exp_m1)),
          slope(exp.shift.saturated() ? 1 : exp.shift.scale),
          ceiling(row.row_max == -infinity<T> ? row.row_max : infinity<T>),
          g_label(rows.has(GradLoss) ? rows.get(GradLoss) * rows.get(Factor)
                                     : rows.get(GradLogProb)),
          g_logsumexp(rows.get(GradLogSumExp)),
          mean(WeightStats<T>::scaled(rows, MeanStats, GradMeanLogProb, exp.shift.saturated())) {
      g_label = exp.shift.saturated() | (label_z == -infinity<T>) ? 0 : g_label;
    }

    INLINE bool all_dead(int count) const {
      return (~bits_at_least(splat(-infinity<T>), ceiling) & ((1u << count) - 1)) == 0;
    }
    INLINE Vec<T> unless_dead(Vec<T> x, Vec<T> gradient) const {
      return lesser(x, ceiling) == -infinity<T> ? 0 : gradient;
    }
  };

  // -1 if the label is not among these entries.
  template <class Rows>
  static INLINE int64_t label_within(const Rows& rows, int lane, Span span) {
    int64_t label = rows.integer(Labels, -1, lane);
    return span.start <= label && label < span.stop ? label : -1;
  }

  // The usual loss. Every entry but the label's is one multiple of p plus one constant.
  template <class Rows, class T>
  static INLINE void with_even_weights(const Rows& rows, const Saved<T>& saved) {
    const Exp<T>& exp = saved.exp;
    Span span = rows.next_span();
    int64_t labels[lanes<T>];
    Vec<T> label_x = rows.of_each_row([&](int lane) LAMBDA {
      labels[lane] = label_within(rows, lane, span);
      return labels[lane] < 0 ? T(0) : rows.logit(lane, labels[lane]);
    });

    Vec<T> even = saved.mean.share, slope = saved.slope;
    Vec<T> g_total = saved.g_logsumexp - (even == 0 ? 0 : rows.get(GradMeanLogProb));
    Vec<T> per_exp = (g_total - saved.g_label) * saved.p_top / exp.unit;
    // The slope goes in once a row, unless that overflows.
    Mask<T> early = (per_exp * slope * 0 == 0) & (even * slope * 0 == 0);
    Vec<T> late = early ? 1 : slope, factor = per_exp * (early ? slope : 1);
    Vec<T> constant = even * (early ? slope : 1);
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

    Vec<T> p = exp(label_x) / exp.unit * saved.p_top;
    Vec<T> one_minus_p = saved.label_z == 0 ? saved.row.sum_exp_m1 * saved.p_top : 1 - p;
    Vec<T> at_label =
        saved.unless_dead(label_x, (saved.g_label * one_minus_p + g_total * p + even) * slope);
    for (int lane = 0; lane < rows.count; lane++) {
      if (labels[lane] >= 0) rows.overwrite(GradX, lane, labels[lane], at_label[lane]);
    }
  }

  // At a confident maximum m - p sum(m) cancels. With `top` and `rest` the sums of m on and off the
  // maxima, it equals (top E - rest) / (1 + E).
  template <class Rows, class T>
  static INLINE void in_general(const Rows& rows, const Saved<T>& saved) {
    const Exp<T>& exp = saved.exp;
    Mask<T> saturated = exp.shift.saturated();
    auto targets = rows.input(Targets), class_weight = rows.input(ClassWeight, 1);
    auto label = rows.index_of_each_row(
        [&](int lane) LAMBDA { return label_within(rows, lane, {0, rows.length}); });
    auto target = WeightStats<T>::scaled(rows, TargetStats, GradTargetLogProb, saturated);
    Vec<T> g_entropy = saturated ? 0 : rows.get(GradEntropy), mean_z = rows.get(MeanShifted);

    Vec<T> top = saved.mean.top + target.top + (saved.label_z == 0 ? saved.g_label : 0);
    Vec<T> rest = saved.mean.rest + target.rest + (saved.label_z == 0 ? 0 : saved.g_label);
    Vec<T> per_p = saved.g_logsumexp - (top + rest), per_exp = saved.p_top / exp.unit;
    Vec<T> at_top =
        (top * saved.row.sum_exp_m1 - rest + g_entropy * mean_z + saved.g_logsumexp) * saved.p_top;
    Vec<T> confident_z = saved.row.confident_z();
    auto gradient = [&](At at) LAMBDA {
      Vec<T> x = rows.x(at), z = exp.shift(x), p = exp(x) * per_exp;
      Vec<T> m = class_weight(at) * fma(targets(at), target.share, saved.mean.share);
      m = rows.is_at(label, at) ? m + saved.g_label : m;
      Vec<T> spread = p * (mean_z - greater(z, splat(-largest<T>)));
      Vec<T> grad = z == confident_z ? at_top : fma(spread, g_entropy, fma(p, per_p, m));
      return Gradient<T>{saved.unless_dead(x, grad * saved.slope), z};
    };
    put_gradients<Unroll::unless_masked>(rows, gradient, exp.rare());
  }
};

}  // namespace
