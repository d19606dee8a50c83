// softmax, log_softmax and their gradients.
#include "kernels/family.h"
#include "kernels/sum_exp.h"

namespace {

// p = exp(z) / (1 + E)
struct Softmax {
  static constexpr bool keeps = true;

  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    auto top = rows.argmax(rows.x);
    Exp<T, true> exp(top.value, rows.scale());
    bool keep = rows.can_keep();
    auto term = [&](At at) LAMBDA {
      rows.x.prefetch(at);
      Vec<T> value = exp(rows.x(at));
      if (keep) rows.keep(at, value);
      return Terms<T, 1>{{value}};
    };
    Vec<T> others = rows.template sum<1, Unroll::always>(term, exp.rare() || !keep, top.index)[0];
    if (rows.has(Stats)) SumExp<T>::of(top.value, others, exp.unit).put_stats(rows);
    if (!rows.has(Output)) return;

    // The reciprocal in two parts is as good as a division: a lone entry gets exactly 1.
    Vec<T> total = others + exp.unit, inverse = 1 / total, inverse_low = {};
    if (has_fma) inverse_low = fma(-total, inverse, splat(T(1))) * inverse;
    auto divided = [&](Vec<T> value) LAMBDA { return fma(value, inverse, value * inverse_low); };
    if (keep) {
      rows.template fill<Unroll::always>(Output,
                                         [&](At at) LAMBDA { return divided(rows.kept(at)); });
    } else {
      rows.fill(Output, [&](At at) LAMBDA { return divided(exp(rows.x(at))); });
    }
  }
};

// log p = z - log1p(E)
struct LogSoftmax {
  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    auto top = rows.argmax(rows.x);
    Exp<T> exp(top.value, rows.scale());
    Vec<T> others = sum_of_others<Unroll::always>(rows, rows.x, exp, top.index);
    auto row = SumExp<T>::of(top.value, others, exp.unit);
    row.put_stats(rows);
    if (!rows.has(Output)) return;
    Vec<T> log_total = log1p_of<T>(row.sum_exp_m1);
    auto log_p = [&](At at) LAMBDA { return exp.shift(rows.x(at)) - log_total; };
    rows.template fill<Unroll::always>(Output, log_p, exp.shift.any_saturated);
  }
};

// For softmax, grad_x = p (g - sum(p g)) / T. For log_softmax, grad_x = (g - p sum(g)) / T.
//
// At a confident maximum both cancel. With `top` and `rest` the sums on and off the maxima, of
// exp(z) g or of g, they equal (top E - rest) / (1 + E)^2 / T and (top E - rest) / (1 + E) / T.
template <bool Log>
struct GradFromInput {
  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    auto row = SumExp<T>::from_stats(rows);
    Exp<T> exp(row.row_max, rows.scale());
    const Shift<T>& shift = exp.shift;
    auto grad_output = rows.input(GradOutput);
    Vec<T> p_top = 1 / (1 + row.sum_exp_m1), per_unit = 1 / exp.unit;
    auto terms = [&](At at) LAMBDA {
      rows.x.prefetch(at);
      Vec<T> x = rows.x(at), z = shift(x), g = grad_output(at), weighted;
      if constexpr (Log) {
        weighted = z == -infinity<T> ? 0 : g;
      } else {
        Vec<T> exp_z = exp(x) * per_unit;
        weighted = exp_z == 0 ? 0 : exp_z * g;
      }
      return Terms<T, 2>{{z == 0 ? 0 : weighted, z == 0 ? weighted : 0}};
    };
    auto sums = rows.template sum<2, Unroll::unless_masked>(terms, exp.rare());

    Vec<T> rest = sums[0], top = sums[1], mean = (rest + top) * p_top;
    Vec<T> at_top = (top * row.sum_exp_m1 - rest) * (Log ? p_top : p_top * p_top);
    Vec<T> confident_z = row.confident_z(), slope = shift.saturated() ? 0 : shift.scale;
    Vec<T> dead_below = shift.saturated() ? splat(infinity<T>) : -infinity<T>;
    auto gradient = [&](At at) LAMBDA {
      Vec<T> x = rows.x(at), z = shift(x), g = grad_output(at), exp_z = exp(x) * per_unit, grad;
      if constexpr (Log) grad = g - exp_z * mean;
      else grad = exp_z == 0 ? 0 : exp_z * p_top * (g - mean);
      grad = (z == confident_z ? at_top : grad) * slope;
      grad = z <= dead_below ? 0 : grad;
      return Gradient<T>{x == -infinity<T> ? 0 : grad, z};
    };
    put_gradients<Unroll::unless_masked>(rows, gradient, exp.rare());
  }
};

// grad_x = p (g - sum(p g)) / T, where the slot `x` holds p.
//
// At a confident maximum, g - sum(p g) = g E / (1 + E) - the sum of p g over the other entries.
struct SoftmaxGradFromOutput {
  static constexpr bool light = true;

  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    auto row = SumExp<T>::from_stats(rows);
    Shift<T> shift(row.row_max, rows.scale());
    auto grad_output = rows.input(GradOutput);
    Vec<T> top_above = row.sum_exp_m1 < T(confident) ? splat(T(0.5)) : infinity<T>;
    auto terms = [&](At at) LAMBDA {
      rows.x.prefetch(at);
      Vec<T> p = rows.x(at), weighted = p <= 0 ? 0 : p * grad_output(at);
      return Terms<T, 2>{{p > top_above ? 0 : weighted, p > top_above ? weighted : 0}};
    };
    auto sums = rows.template sum<2, Unroll::unless_masked>(terms);

    Vec<T> rest = sums[0], mean = rest + sums[1], slope = shift.saturated() ? 1 : shift.scale;
    Vec<T> at_top = (sums[1] * row.sum_exp_m1 - rest) / (1 + row.sum_exp_m1);
    Vec<T> dead_below = shift.saturated() ? splat(infinity<T>) : 0;
    auto gradient = [&](At at) LAMBDA {
      grad_output.prefetch(at);
      Vec<T> p = rows.x(at), grad = p > top_above ? at_top : p * (grad_output(at) - mean);
      return p <= dead_below ? 0 : grad * slope;
    };
    rows.template fill<Unroll::unless_masked>(GradX, gradient);
  }
};

}  // namespace

KERNELS(passes<Softmax>("softmax", sum_exp_size), passes<LogSoftmax>("log_softmax", sum_exp_size),
        passes<GradFromInput<false>, Stats, GradOutput>("softmax_grad", sum_exp_size),
        passes<GradFromInput<true>, Stats, GradOutput>("log_softmax_grad", sum_exp_size),
        passes<SoftmaxGradFromOutput, Stats, GradOutput, GradX>("softmax_output_grad",
                                                                sum_exp_size));
