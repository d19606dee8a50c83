// The per-row scores that losses are made of. With c the class weights:
//
//   log_prob         log p at the label
//   logsumexp        row_max + log1p(E)
//   entropy          log1p(E) - sum(p z)
//   mean_log_prob    sum(c log p) over the live entries, divided by their number
//   target_log_prob  sum(c t log p), for targets t
#pragma once

#include "kernels/loss.h"
#include "kernels/sum_exp.h"

namespace {

enum ScoreStat { z_at_label = sum_exp_size, score_stats_size };
enum WeightStat { share_stat, rest_stat, top_stat, weight_stats_size };

SLOT(Targets, "targets", entry, reals, operand);
SLOT(LogProb, "log_prob", row, reals, result);
SLOT(LogSumExp, "logsumexp", row, reals, result);
SLOT(Entropy, "entropy", row, reals, result);
SLOT(MeanLogProb, "mean_log_prob", row, reals, result);
SLOT(TargetLogProb, "target_log_prob", row, reals, result);
SLOT(TargetSum, "target_sum", row, reals, result);
SLOT(TargetWeight, "target_weight", row, reals, result);
SLOT(TargetMin, "target_min", row, reals, result);
SLOT(MeanShifted, "mean_shifted", row, reals, saved);
SAVED_COLUMNS(UntemperedStats, "untempered_stats", score_stats_size);
SAVED_COLUMNS(MeanStats, "mean_stats", weight_stats_size);
SAVED_COLUMNS(TargetStats, "target_stats", weight_stats_size);

// How far from 1 a loss lets a row of probabilities sum.
constexpr double sum_tolerance = 0.01;

// For the gradient of share * sum(w log p): `share`, and share * sum(w) off and on the maxima.
template <class T>
struct WeightStats {
  Vec<T> share, rest, top;

  template <class Rows>
  INLINE void put(const Rows& rows, Slot slot, Mask<T> no_gradient) const {
    rows.put(slot, no_gradient ? 0 : share, share_stat);
    rows.put(slot, no_gradient ? 0 : share * rest, rest_stat);
    rows.put(slot, no_gradient ? 0 : share * top, top_stat);
  }
  // The saved values times the result's gradient.
  template <class Rows>
  static INLINE WeightStats scaled(const Rows& rows, Slot slot, Vec<T> grad, Mask<T> saturated) {
    if (!rows.has(slot)) return {Vec<T>{}, Vec<T>{}, Vec<T>{}};
    Vec<T> share = rows.get(slot, share_stat), g = saturated | (share == 0) ? 0 : grad;
    return {g * share, g * rows.get(slot, rest_stat), g * rows.get(slot, top_stat)};
  }
};

struct Score {
  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    RowLabels<T> labels(rows);
    Mask<T> skipped = labels.ignored;
    if (is_loss(rows) && rows.template has_any<SampleWeight, Where>())
      skipped |= weightless_rows(rows.base());
    Mask<T> active = ~skipped & (lane_numbers<T>() < T(rows.count));
    if (!any<T>(active)) return put_skipped(rows);
    if (RARELY(any<T>(active & (labels.index < 0)) && rows.has(Labels))) rows.suspect();
    Vec<T> label_x = rows.has(Labels) ? (skipped ? 0 : labels.logit(rows)) : Vec<T>{};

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
    others = label_x == label_x ? others : label_x;
    auto row = SumExp<T>::of(top.value, others, exp.unit);
    Vec<T> log_total = log1p_of<T>(row.sum_exp_m1);

    Vec<T> z = rows.has(Labels) ? exp.shift(label_x) : Vec<T>{};
    LossTerms<T> terms = {z - log_total, {}, row.row_max + log_total, splat(T(1))};
    if (rows.has(Targets)) skipped = score_targets(rows, exp.shift, row, log_total, skipped, terms);
    if (rows.template has_any<MeanLogProb, MeanStats, LabelSmoothing>())
      terms.mean_log_prob = score_mean(rows, exp.shift, row, log_total, skipped);
    if (rows.template has_any<Entropy, MeanShifted>()) {
      Vec<T> mean_shifted = moment / (others + exp.unit);
      rows.put(MeanShifted, skipped ? 0 : mean_shifted);
      rows.put(Entropy, skipped ? 0 : log_total - mean_shifted);
    }
    rows.put(LogProb, skipped ? 0 : z - log_total);
    rows.put(LogSumExp, skipped ? 0 : terms.logsumexp);
    SumExp<T>{skipped ? -infinity<T> : row.row_max, skipped ? 0 : row.sum_exp_m1}.put_stats(rows);
    rows.put(Stats, skipped ? 0 : z + 0 * log_total, z_at_label);  // NaN in a NaN row.

    if (RARELY(rows.has(ZLoss) && rows.has(Temperature))) {  // The z-loss sees no temperature.
      Exp<T> plain(top.value, splat(T(1)));
      others = sum_of_others<Unroll::never>(rows, rows.x, plain, top.index);
      row = SumExp<T>::of(top.value, others, plain.unit);
      terms.logsumexp = row.row_max + log1p_of<T>(row.sum_exp_m1);
      rows.put(UntemperedStats, skipped ? -infinity<T> : row.row_max);
      rows.put(UntemperedStats, skipped ? 0 : row.sum_exp_m1, 1);
      rows.put(UntemperedStats, Vec<T>{}, z_at_label);
    }
    if (is_loss(rows) && rows.settled()) {
      terms.log_prob = skipped ? 0 : terms.log_prob;
      put_losses(rows, labels, terms, skipped);
    }
  }

 private:
  template <class Rows>
  static INLINE bool is_loss(const Rows& rows) {
    return rows.template has_any<Loss, Losses>();
  }

  // For rows that are all skipped, whose logits are then not read.
  template <class Rows, class T = typename Rows::Real>
  static INLINE void put_skipped(const Rows& rows) {
    constexpr Slots three = slots<Stats, UntemperedStats, MeanStats, TargetStats>;
    constexpr Slots one = slots<Losses, LogProb, LogSumExp, Entropy, MeanLogProb, TargetLogProb,
                                TargetSum, TargetWeight, TargetMin, MeanShifted>;
    for (Slots left = rows.run.present & (one | three); left; left &= left - 1) {
      Slot slot = Slot(__builtin_ctzll(left));
      for (int i = 0; i < (three >> slot & 1 ? 3 : 1); i++)
        rows.put(slot,
                 splat((slot == Stats || slot == UntemperedStats) && i == 0 ? -infinity<T> : 0), i);
    }
  }

  template <class Rows, class T>
  static INLINE Vec<T> score_mean(const Rows& rows, const Shift<T>& shift, SumExp<T> row,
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
    return mean;
  }

  // Returns the rows that are skipped, by their label or for having no target. In a loss, a row
  // whose targets are not probabilities becomes NaN.
  template <class Rows, class T>
  static INLINE Mask<T> score_targets(const Rows& rows, const Shift<T>& shift, SumExp<T>& row,
                                      Vec<T> log_total, Mask<T> skipped, LossTerms<T>& loss) {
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
    if (is_loss(rows)) {
      Mask<T> sums_to_1 =
          (target_sum >= T(1 - sum_tolerance)) & (target_sum <= T(1 + sum_tolerance));
      Mask<T> good = sums_to_1 & (negative_sum == 0);
      loss.log_prob = good ? result : not_a_number<T>, loss.target_weight = weight;
      row = {good ? row.row_max : not_a_number<T>, good ? row.sum_exp_m1 : not_a_number<T>};
    }
    return skipped;
  }
};

}  // namespace
