// Cross-entropy's options: from a row's scores to its loss, and back for the gradient.
//
//   loss = -w ((1 - a) c[label] log_prob + a mean_log_prob) + w z_loss logsumexp^2
//
// For probability targets, target_log_prob replaces c[label] log_prob.
#pragma once

#include "kernels/labels.h"
#include "kernels/totals.h"

namespace {

SLOT(ClassWeight, "class_weight", classes, reals, operand);
SLOT(SampleWeight, "sample_weight", row, reals, operand);
SLOT(LabelSmoothing, "label_smoothing", row, reals, operand);
SLOT(ZLoss, "z_loss", row, reals, operand);
SLOT(Losses, "losses", row, reals, result);
SLOT(ZFactor, "z_factor", call, reals, saved);
SLOT(GradLosses, "grad_losses", row, reals, operand);

// What a loss adds up in its Tally.
enum LossSum { loss_sum, weight_sum, z_loss_sum, z_weight_sum };

template <class T>
struct LossWeights {
  Vec<T> sample, of_class, smoothing, z_loss;

  template <class Rows>
  INLINE LossWeights(const Rows& rows, const RowLabels<T>& labels)
      : sample(rows.has(SampleWeight) ? rows.get(SampleWeight) : splat(T(1))),
        of_class(rows.has(ClassWeight) && rows.has(Labels) ? at_labels(rows, labels) : splat(T(1))),
        smoothing(rows.get(LabelSmoothing)),
        z_loss(rows.get(ZLoss)) {}

  INLINE Vec<T> of_target() const { return (1 - smoothing) * of_class; }

 private:
  // A label that is no class takes the first weight. Its row is skipped or NaN.
  template <class Rows>
  static INLINE Vec<T> at_labels(const Rows& rows, const RowLabels<T>& labels) {
    Type type = rows.run.operands[ClassWeight].type;
    auto weight = [&](int64_t index)
                      LAMBDA { return read_as<T>(type, rows.address(ClassWeight, index)); };
    if (labels.is_short(rows))
      return labels.select(
          rows.length, [&](int i) LAMBDA { return splat(weight(i)); }, splat(weight(0)));
    return rows.of_each_row([&](int lane)
                                LAMBDA { return weight(greater<int64_t>(labels.index[lane], 0)); });
  }
};

// The rows that a loss leaves out whatever their label: those with no weight, or all masked.
template <class Rows, class T = typename Rows::Real>
OUTLINE Mask<T> weightless_rows(const Rows rows) {
  Mask<T> found = rows.has(SampleWeight) ? rows.get(SampleWeight) == 0 : Mask<T>{};
  if (!rows.has(Where)) return found;
  int64_t length = rows.run.operands[Where].step ? rows.length : 1;
  auto hidden = [&](int lane) LAMBDA {
    int64_t index = 0;
    while (index < length && !*rows.address(Where, index, lane)) index++;
    return T(index == length);
  };
  return found | (rows.of_each_row(hidden) != 0);
}

// What a row's loss is made of.
template <class T>
struct LossTerms {
  Vec<T> log_prob, mean_log_prob, logsumexp;
  Vec<T> target_weight;  // 1 for a label.
};

// Writes each row's loss, or adds it to the tally.
template <class Rows, class T>
INLINE void put_losses(const Rows& rows, const RowLabels<T>& labels, LossTerms<T> terms,
                       Mask<T> skipped) {
  Vec<T> one = splat(T(1)), weight = skipped ? 0 : one, row_weight = one;
  Vec<T> loss = 0 - terms.log_prob, z_loss = {};
  if (rows.template has_any<SampleWeight, ClassWeight, LabelSmoothing, ZLoss>()) {
    LossWeights<T> weights(rows, labels);
    // 0 * inf is 0.
    auto mul_no_nan = [](Vec<T> factor, Vec<T> term)
                          LAMBDA { return (factor == 0) & (term == term) ? 0 : factor * term; };
    loss = 0 - (mul_no_nan(weights.of_target(), terms.log_prob) +
                mul_no_nan(weights.smoothing, terms.mean_log_prob));
    z_loss = mul_no_nan(weights.z_loss, terms.logsumexp * terms.logsumexp);
    weight = skipped ? 0 : weights.sample, row_weight = weights.of_class;
    loss = skipped ? 0 : loss, z_loss = skipped ? 0 : z_loss;
  }
  Tally& tally = *rows.run.tally;
  if (rows.has(Losses)) {
    Vec<T> losses = weight * (loss + z_loss);
    rows.put(Losses, losses);
    tally.suspect |= any<T>((losses - losses != 0) & (lane_numbers<T>() < T(rows.count)));
  }
  if (!rows.has(Loss)) return;
  tally.sums[loss_sum] += sum_of_rows<T>(loss, weight, rows.count);
  // A bad weight is NaN. Kept out of the total, it spoils the gradient of its row alone.
  row_weight *= terms.target_weight;
  Vec<T> known = weight > 0 ? weight : 0;
  tally.sums[weight_sum] += sum_of_rows<T>(row_weight > 0 ? row_weight : 0, known, rows.count);
  if (!rows.has(ZLoss)) return;
  tally.sums[z_loss_sum] += sum_of_rows<T>(z_loss, weight, rows.count);
  tally.sums[z_weight_sum] += sum_of_rows<T>(one, known, rows.count);
}

void finish_loss(const Run& run) {
  const double* sums = run.tally->sums;
  double factor = factor_of(run, sums[weight_sum]), z_factor = factor_of(run, sums[z_weight_sum]);
  put_total(run, Loss, scaled(sums[loss_sum], factor) + scaled(sums[z_loss_sum], z_factor));
  put_total(run, Factor, factor), put_total(run, ZFactor, z_factor);
}

}  // namespace
