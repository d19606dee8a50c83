// The log-probabilities of the classes that `tokens` lists, and their gradient.
//
// An ignored token scores 0, and a row with no other is skipped. One that is no class makes its row
// NaN.
#pragma once

#include "kernels/softmax.h"

namespace {

// The token at one place in each row's list.
template <class T>
struct Listed {
  static constexpr int32_t ignored = -1, invalid = -2;
  int32_t tokens[lanes<T>];
  Vec<T> logit;  // -inf for a token that is no class.

  template <class Rows>
  OUTLINE Listed(const Rows& rows, int64_t place) {
    int64_t ignore_index = rows.integer(IgnoreIndex, 0);
    logit = rows.of_each_row([&](int lane) LAMBDA {
      int64_t token =
          read_integer(rows.run.operands[Tokens].type, rows.address(Tokens, place, lane));
      bool skips = token == ignore_index, outside = token < 0 || token >= rows.length;
      tokens[lane] = skips ? ignored : outside ? invalid : int32_t(token);
      return skips || outside ? -infinity<T> : rows.logit(lane, token);
    });
  }
};

struct Pick {
  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    auto top = rows.argmax(rows.x);
    Exp<T> exp(top.value, rows.scale());
    Vec<T> others = sum_of_others<Unroll::unless_masked>(rows, rows.x, exp, top.index);
    if (rows.settled())
      put_results(rows.base(), exp.shift, SumExp<T>::of(top.value, others, exp.unit));
  }

 private:
  template <class Rows, class T>
  static OUTLINE void put_results(const Rows rows, const Shift<T> shift, SumExp<T> row) {
    Vec<T> log_total = log1p_of<T>(row.sum_exp_m1);
    Mask<T> counted = {}, invalid = {};
    // The second round is only for rows that the first has found to be invalid.
    for (int round = 0; round == 0 || (round == 1 && any<T>(invalid)); round++) {
      log_total = invalid ? not_a_number<T> : log_total;
      for (int64_t place = 0; place < rows.run.list_size; place++) {
        Listed<T> listed(rows, place);
        Vec<T> token = rows.of_each_row([&](int lane) LAMBDA { return T(listed.tokens[lane]); });
        counted |= token != T(listed.ignored), invalid |= token == T(listed.invalid);
        rows.put(LogProbs, token == T(listed.ignored) ? 0 : shift(listed.logit) - log_total, place);
      }
    }
    row = {invalid ? not_a_number<T> : row.row_max, invalid ? not_a_number<T> : row.sum_exp_m1};
    SumExp<T>{counted ? row.row_max : -infinity<T>, counted ? row.sum_exp_m1 : 0}.put_stats(rows);
  }
};

// grad_x = (g, added at its tokens, - p sum(g)) / T, where g counts as 0 at a score of -inf.
//
// At a confident maximum that cancels. With `top` and `rest` the sums of g on and off the maxima,
// it equals (top E - rest) / (1 + E) / T.
struct PickGrad {
  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    const Saved<T> saved(rows.base());
    Span span = rows.next_span();
    auto gradient = [&](At at) LAMBDA { return saved.gradient(rows.x(at), Vec<T>{}); };
    rows.template fill<Unroll::unless_masked>(GradX, gradient, saved.exp.rare());
    add_at_tokens(rows.base(), saved, span);
  }

 private:
  template <class T>
  struct Saved {
    SumExp<T> row;
    Exp<T> exp;
    Vec<T> slope, ceiling, per_exp, at_top;

    template <class Rows>
    OUTLINE explicit Saved(const Rows rows)
        : row(SumExp<T>::from_stats(rows)),
          exp(row.row_max, rows.scale()),
          slope(exp.shift.saturated() ? 1 : exp.shift.scale),
          ceiling(row.row_max == -infinity<T> ? row.row_max : infinity<T>) {
      CompensatedSum<T> top = {}, rest = {};
      for (int64_t place = 0; place < rows.run.list_size; place++) {
        Vec<T> x = Listed<T>(rows, place).logit, g = grad_at(rows, place, x);
        top.add(exp.shift(x) == 0 ? g : 0), rest.add(exp.shift(x) == 0 ? 0 : g);
      }
      Vec<T> p_top = 1 / (1 + row.sum_exp_m1);
      per_exp = -(top.value() + rest.value()) * p_top / exp.unit;
      at_top = (top.value() * row.sum_exp_m1 - rest.value()) * p_top * slope;
    }

    INLINE Mask<T> is_dead(Vec<T> x) const { return lesser(x, ceiling) == -infinity<T>; }
    template <class Rows>
    INLINE Vec<T> grad_at(const Rows& rows, int64_t place, Vec<T> x) const {
      Mask<T> still = is_dead(x) | (exp.shift(x) == -infinity<T>) | exp.shift.saturated();
      return still ? 0 : rows.get(GradLogProbs, place);
    }
    INLINE Vec<T> gradient(Vec<T> x, Vec<T> g) const {
      return is_dead(x) ? 0 : fma(exp(x), per_exp, g) * slope;
    }
  };

  // Half precision must be rounded once. So NaN marks the tokens' entries, which are then written
  // afresh, and only a repeated token is added to what is stored.
  template <class Rows, class T>
  static OUTLINE void add_at_tokens(const Rows rows, const Saved<T>& saved, Span span) {
    Type type = rows.run.operands[GradX].type;
    for (int marking = type != type_of<T>; marking >= 0 && span.start < span.stop; marking--) {
      for (int64_t place = 0; place < rows.run.list_size; place++) {
        Listed<T> listed(rows, place);
        Vec<T> x = listed.logit, g = saved.grad_at(rows, place, x), more = g * saved.slope;
        Mask<T> whole = (saved.exp.shift(x) == saved.row.confident_z()) & ~saved.is_dead(x);
        Vec<T> fresh = whole ? saved.at_top : saved.gradient(x, g);
        for (int lane = 0; lane < rows.count; lane++) {
          int64_t token = listed.tokens[lane];
          if (token < span.start || token >= span.stop) continue;
          T stored = read_as<T>(type, rows.address(GradX, token, lane));
          T sum = whole[lane] || stored != stored ? fresh[lane] : stored + more[lane];
          rows.overwrite(GradX, lane, token, marking ? not_a_number<T> : sum);
        }
      }
    }
  }
};

}  // namespace
