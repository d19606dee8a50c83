// The per-row scores that losses are made of, and their gradient.
#pragma once

#include "softmax.h"

namespace {

template <class T>
struct Labelled {
  int64_t label[lanes<T>];  // -1 where there is no entry to read.
  Mask<T> skipped;
  Vec<T> logit;  // NaN for a label that is no class.
  int bad = 0, counted = 0;

  template <class Rows>
  INLINE explicit Labelled(const Rows& rows) {
    logit = rows.of_each_row([&](int lane) LAMBDA {
      label[lane] = -1;
      if (!rows.has(Labels)) return counted++, T(0);
      int64_t given = integer_at(rows.run.operands[Labels], rows.first + lane);
      if (given == rows.run.options.skip) return label[lane] = -2, T(0);
      counted++;
      if (given < 0 || given >= rows.length) return bad++, not_a_number<T>;
      return rows.logit(lane, label[lane] = given);
    });
    skipped = Mask<T>{};
    if (counted < rows.count)
      skipped = rows.of_each_row([&](int lane) LAMBDA { return T(label[lane]); }) == -2;
  }
};

struct Score {
  static constexpr bool keeps = false;

  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    Labelled<T> labels(rows);
    Vec<T> peak = {}, excess = {}, live = {}, log_prob = {}, log_total = {}, mean = {};
    if (labels.counted) {
      Weighed<T> row(rows);
      const Shift<T>& shift = row.masses.shift;
      excess = labels.logit == labels.logit ? row.excess() : labels.logit;
      peak = excess == excess ? row.peak : excess;
      log_total = log1p_of<T>(excess);
      log_prob = shift(labels.logit) - log_total;
      if (rows.has(MeanLogProb)) {
        // Scaled down before the sum, which could otherwise overflow.
        T part = 1 / T(rows.length);
        auto spread = rows.template sum<2>([&](At at) LAMBDA {
          Vec<T> x = rows.logits(at);
          return Terms<T, 2>{
              {x == -infinity<T> ? 0 : shift(x) * part, x == -infinity<T> ? 0 : splat(T(1))}};
        });
        live = spread.term[1];
        mean = (live > 0 ? spread.term[0] / (live * part) : 0) - log_total;
        live = mean == -infinity<T> ? 0 : live;
      }
    }
    log_prob = labels.skipped ? 0 : log_prob;
    rows.put(LogProb, log_prob);
    rows.put(LogSumExp, labels.skipped ? 0 : peak + log_total);
    rows.put(MeanLogProb, labels.skipped ? 0 : mean);
    rows.put(Stats, peak, Peak);
    rows.put(Stats, excess, Excess);
    rows.put(Stats, live, LiveCount);

    double sum = 0;
    for (int lane = 0; lane < rows.count; lane++) sum += log_prob[lane];
    rows.run.tally->log_prob += sum;
    rows.run.tally->counted += labels.counted;
    rows.run.tally->bad_labels += labels.bad;
  }
};

struct ScoreGradient {
  static constexpr bool keeps = false;

  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    Labelled<T> labels(rows);
    if (!labels.counted) return rows.fill([](At) LAMBDA { return Vec<T>{}; });
    Masses<T> masses(rows.get(Stats, Peak), rows.scale());
    const Shift<T>& shift = masses.shift;
    Vec<T> excess = rows.get(Stats, Excess), live = rows.get(Stats, LiveCount),
           share = 1 / (1 + excess);
    Vec<T> at_label = shift(labels.logit), slope = shift.frozen() ? 1 : shift.scale;

    // The upstream gradient of each score. One that is -inf, or cannot move, passes none on.
    Vec<T> of_label = rows.get(LogProb) * T(number_at(rows.run.operands[Factor], 0));
    of_label = shift.frozen() | (at_label == -infinity<T>) ? 0 : of_label;
    Vec<T> of_mean = shift.frozen() | (live == 0) ? 0 : rows.get(MeanLogProb);
    Vec<T> of_total = rows.get(LogSumExp) - of_mean, even = live == 0 ? 0 : of_mean / live;

    Vec<T> per_mass = (of_total - of_label) * share / masses.unit;
    // The slope goes in once a row, unless that overflows.
    Mask<T> early = (per_mass * slope * 0 == 0) & (even * slope * 0 == 0);
    Vec<T> late = early ? 1 : slope, factor = per_mass * (early ? slope : 1),
           term = even * (early ? slope : 1);
    Vec<T> ceiling = labels.skipped ? splat(-infinity<T>) : infinity<T>;  // It replaces NaN too.
    bool mend = any<T>(labels.skipped | (even != 0) | ~early);
    apart(rows.masked() || masses.any_shifted || mend, [&]() LAMBDA {
      rows.fill([&](At at) LAMBDA {
        Vec<T> x = rows.logits(at), gradient = fused(masses(x), factor, term);
        if (mend) gradient = lesser(x, ceiling) == -infinity<T> ? 0 : gradient * late;
        return gradient;
      });
    });

    Vec<T> p = masses(labels.logit) / masses.unit * share,
           not_p = at_label == 0 ? excess * share : 1 - p;
    Vec<T> gradient =
        labels.logit == -infinity<T> ? 0 : (of_label * not_p + of_total * p + even) * slope;
    for (int lane = 0; lane < rows.count; lane++) {
      if (labels.label[lane] >= 0) rows.overwrite(lane, labels.label[lane], gradient[lane]);
    }
  }
};

}  // namespace
