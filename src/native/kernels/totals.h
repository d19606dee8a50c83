// A loss that is summed or averaged over the whole call.
#pragma once

#include "kernels/rows.h"

namespace {

SLOT(Mean, "mean", call, integers, operand);
SLOT(Loss, "loss", call, reals, result);
SLOT(Factor, "factor", call, reals, saved);
SLOT(GradLoss, "grad_loss", call, reals, operand);

// The sum of the rows in hand. Doubles hold any product of two floats.
template <class T>
INLINE double sum_of_rows(Vec<T> values, Vec<T> weights, int count) {
  if (same<T, double> || count < lanes<T>) {
    double sum = 0;
    for (int lane = 0; lane < count; lane++) sum += double(values[lane]) * double(weights[lane]);
    return sum;
  }
  using Wide = Lanes<double, T>;
  Wide products = __builtin_convertvector(values, Wide) * __builtin_convertvector(weights, Wide);
  Doubles halves[sizeof(Wide) / sizeof(Doubles)];
  memcpy(halves, &products, sizeof products);
  return sum_of_lanes(halves[0] + halves[sizeof(Wide) / sizeof(Doubles) - 1])[0];
}

// What a sum is multiplied by: 1, or for a mean 1 / total weight. With no weight at all it is 0,
// and with a total that the compute type cannot divide by, NaN.
double factor_of(const Run& run, double total) {
  if (!has(run, Mean)) return 1;
  double tiny = run.operands[X].type == Type::f64 ? Format<double>::tiny : Format<float>::tiny;
  if (total == 0) return 0;
  return total >= 0x1p26 * tiny && total <= 1 / tiny ? 1 / total : __builtin_nan("");
}

double scaled(double sum, double factor) { return factor == 0 && sum == sum ? 0 : sum * factor; }

void put_total(const Run& run, Slot slot, double value) {
  if (!has(run, slot)) return;
  const Operand& result = run.operands[slot];
  if (result.type == Type::f64) write_bytes(result.data, value, sizeof value);
  else write_bytes(result.data, float(value), sizeof(float));
  run.tally->suspect |= value - value != 0;
}

}  // namespace
