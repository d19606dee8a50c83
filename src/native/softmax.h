// softmax, log_softmax and their gradients.
#pragma once

#include "rows.h"

namespace {

// A row's mass, with its first maximum apart, which keeps the small part of a confident row.
template <class T, bool Fine = false>
struct Weighed {
  Vec<T> peak;
  Masses<T, Fine> masses;
  Vec<T> others;

  // `keep` leaves each entry's mass with the rows.
  template <class Rows>
  INLINE explicit Weighed(const Rows& rows, bool keep = false) : Weighed(rows, rows.top(), keep) {}

  template <class Rows, class Index>
  INLINE Weighed(const Rows& rows, Top<T, Index> top, bool keep)
      : peak(top.peak), masses(peak, rows.scale()) {
    others = apart(rows.masked() || masses.any_shifted || keep != Fine, [&]() LAMBDA {
      auto term = [&](At at) LAMBDA {
        rows.prefetch(at);
        Vec<T> mass = masses(rows.logits(at));
        if (keep) rows.keep(at, mass);
        return Terms<T, 1>{{mass}};
      };
      return rows.template sum<1>(term, top.index).term[0];
    });
  }

  // The total in units, less 1. It is 0 for a dead row, and NaN if a logit or the temperature is.
  INLINE Vec<T> excess() const { return others / masses.unit; }

  template <class Rows>
  INLINE void put_stats(const Rows& rows) const {
    if (!rows.has(Stats)) return;
    rows.put(Stats, excess() == excess() ? peak : excess(), Peak);
    rows.put(Stats, excess(), Excess);
  }
};

struct Softmax {
  static constexpr bool keeps = true;

  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    Weighed<T, true> row(rows, rows.can_keep());
    row.put_stats(rows);
    // The reciprocal in two parts is as good as a division: a lone entry gets exactly 1.
    Vec<T> total = row.others + row.masses.unit, share = 1 / total, share_low = {};
    if (has_fused) share_low = fused(-total, share, splat(T(1))) * share;
    auto divided = [&](Vec<T> mass) LAMBDA { return fused(mass, share, mass * share_low); };
    if (rows.can_keep()) rows.fill([&](At at) LAMBDA { return divided(rows.kept(at)); });
    else rows.fill([&](At at) LAMBDA { return divided(row.masses(rows.logits(at))); });
  }
};

struct LogSoftmax {
  static constexpr bool keeps = false;

  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    Weighed<T> row(rows);
    row.put_stats(rows);
    Vec<T> log_total = log1p_of<T>(row.excess());
    const Shift<T>& shift = row.masses.shift;
    apart(rows.masked() || shift.any_frozen, [&]() LAMBDA {
      rows.fill([&](At at) LAMBDA { return shift(rows.logits(at)) - log_total; });
    });
  }
};

struct NormaliseGradient {
  static constexpr bool keeps = false;

  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    if (rows.run.options.log) of<true>(rows);
    else of<false>(rows);
  }

  template <bool Log, class Rows, class T = typename Rows::Real>
  static INLINE void of(const Rows& rows) {
    Masses<T> masses(rows.get(Stats, Peak), rows.scale());
    const Shift<T>& shift = masses.shift;
    Vec<T> excess = rows.get(Stats, Excess), share = 1 / (1 + excess), per_unit = 1 / masses.unit;
    // The upstream gradient, weighted by probability for softmax: off the maxima, and on them.
    auto sums = rows.template sum<2>([&](At at) LAMBDA {
      rows.prefetch(at);
      Vec<T> x = rows.logits(at), shifted = shift(x), upstream = rows.upstream(at), weighted;
      if constexpr (Log) {
        weighted = shifted == -infinity<T> ? 0 : upstream;
      } else {
        Vec<T> mass = masses(x) * per_unit;
        weighted = mass == 0 ? 0 : mass * upstream;
      }
      return Terms<T, 2>{{shifted == 0 ? 0 : weighted, shifted == 0 ? weighted : 0}};
    });
    Vec<T> others = sums.term[0], top = sums.term[1], mean = (others + top) * share;
    // A single maximum's gradient, in a form that does not cancel when it is confident.
    Vec<T> single_top = (top * excess - others) * (Log ? share : share * share);
    Vec<T> single_at = excess < T(0.9) ? Vec<T>{} : not_a_number<T>;
    Vec<T> slope = shift.frozen() ? 0 : shift.scale;
    Vec<T> dead_below = shift.frozen() ? splat(infinity<T>) : -infinity<T>;
    rows.fill([&](At at) LAMBDA {
      Vec<T> x = rows.logits(at), shifted = shift(x), upstream = rows.upstream(at), gradient;
      Vec<T> mass = masses(x) * per_unit;
      if constexpr (Log) gradient = upstream - mass * mean;
      else gradient = mass == 0 ? 0 : mass * share * (upstream - mean);
      gradient = (shifted == single_at ? single_top : gradient) * slope;
      gradient = shifted <= dead_below ? 0 : gradient;
      return x == -infinity<T> ? 0 : gradient;
    });
  }
};

}  // namespace
