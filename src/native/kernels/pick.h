// The log-probabilities of the classes that `tokens` lists, and their gradient.
//
// An ignored token scores 0, and a row with no other is skipped. One that is no class makes its row
// NaN.
#pragma once

#include "kernels/sum_exp.h"
#include "kernels/tokens.h"

namespace {

SLOT(LogProbs, "log_probs", list, reals, result);
SLOT(GradLogProbs, "grad_log_probs", list, reals, operand);

// The token at one place in each row's list.
template <class T>
struct Listed {
  static constexpr int32_t ignored = -1, invalid = -2;
  int32_t tokens[lanes<T>];
  Vec<T> logit;  // -inf for a token that is no class.

  template <class Rows>
  OUTLINE Listed(const Rows& rows, int64_t place) {
    logit = rows.of_each_row([&](int lane) LAMBDA {
      int32_t token = tokens[lane] = token_at(rows, place, lane);
      return token < 0 ? -infinity<T> : rows.logit(lane, token);
    });
  }

  template <class Rows>
  static INLINE int32_t token_at(const Rows& rows, int64_t place, int lane) {
    int64_t token = read_integer(rows.run.operands[Tokens].type, rows.address(Tokens, place, lane));
    if (token == rows.integer(IgnoreIndex, 0)) return ignored;
    return token < 0 || token >= rows.length ? invalid : int32_t(token);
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
    if (any<T>(invalid)) rows.suspect();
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
    auto gradient = [&](At at) LAMBDA { return saved.gradient(rows.x(at), Vec<T>{}); };
    rows.template fill<Unroll::unless_masked>(GradX, gradient, saved.exp.rare());
    if (rows.settled()) put_at_tokens(rows.base(), saved);
  }

 private:
  template <class T>
  struct Saved : SavedRow<T> {
    using SavedRow<T>::row, SavedRow<T>::exp, SavedRow<T>::p_top, SavedRow<T>::slope;
    Vec<T> per_exp, at_top;

    template <class Rows>
    OUTLINE explicit Saved(const Rows rows) : SavedRow<T>(rows) {
      CompensatedSum<T> top = {}, rest = {};
      for (int64_t place = 0; place < rows.run.list_size; place++) {
        Vec<T> x = Listed<T>(rows, place).logit,
               g = unless_constant(x, rows.get(GradLogProbs, place));
        top.add(exp.shift(x) == 0 ? g : 0), rest.add(exp.shift(x) == 0 ? 0 : g);
      }
      per_exp = -(top.value() + rest.value()) * p_top / exp.unit;
      at_top = (top.value() * row.sum_exp_m1 - rest.value()) * p_top * slope;
    }

    // A log-probability of -inf, or one in a saturated row, passes no gradient.
    INLINE Vec<T> unless_constant(Vec<T> x, Vec<T> g) const {
      Mask<T> constant = this->is_dead(x) | (exp.shift(x) == -infinity<T>) | exp.shift.saturated();
      return constant ? 0 : g;
    }
    INLINE Vec<T> gradient(Vec<T> x, Vec<T> g) const {
      return this->unless_dead(x, fma(exp(x), per_exp, g) * slope);
    }
  };

  // A repeated token's gradients are added up first, so that each entry is rounded once.
  template <class Rows, class T>
  static OUTLINE void put_at_tokens(const Rows rows, const Saved<T>& saved) {
    Scratch scratch(rows.length * rows.count * sizeof(double));
    if ((rows.run.tally->out_of_memory |= !scratch.data)) return;
    auto total = [&](int64_t token, int lane) LAMBDA {
      return static_cast<double*>(scratch.data) + token * rows.count + lane;
    };
    auto each_token = [&](auto visit) LAMBDA {
      for (int lane = 0; lane < rows.count; lane++) {
        for (int64_t place = 0; place < rows.run.list_size; place++) {
          int32_t token = Listed<T>::token_at(rows, place, lane);
          if (token >= 0) visit(*total(token, lane), place, lane);
        }
      }
    };
    each_token([](double& sum, int64_t, int) LAMBDA { sum = 0; });
    each_token([&](double& sum, int64_t place, int lane) LAMBDA {
      sum +=
          read_as<T>(rows.run.operands[GradLogProbs].type, rows.address(GradLogProbs, place, lane));
    });
    for (int64_t place = 0; place < rows.run.list_size; place++) {
      Listed<T> listed(rows, place);
      Vec<T> x = listed.logit, g = rows.of_each_row([&](int lane) LAMBDA {
        return listed.tokens[lane] < 0 ? T(0) : T(*total(listed.tokens[lane], lane));
      });
      Mask<T> on_top = (saved.exp.shift(x) == saved.row.confident_z()) & ~saved.is_dead(x);
      Vec<T> value = on_top ? saved.at_top : saved.gradient(x, saved.unless_constant(x, g));
      for (int lane = 0; lane < rows.count; lane++) {
        if (listed.tokens[lane] >= 0) rows.overwrite(GradX, lane, listed.tokens[lane], value[lane]);
      }
    }
  }
};

}  // namespace
