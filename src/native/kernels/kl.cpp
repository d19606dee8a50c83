// KL(p || q) and its gradient. The slot `x` holds p's logits.
//
// With r = log q - log p, KL = sum(q - p - p r), since the q - p sum to 0. No such term is
// negative, so nothing cancels. Near r = 0 a term is p (expm1(r) - r), by a series, and r comes
// from the exact difference of the logits. An error in the constant part of r shows as u = sum(q -
// p), and adds u^2 / 2 to the sum, which is taken out again.
#include "kernels/family.h"
#include "kernels/sum_exp.h"

namespace {

SLOT(Q, "q", entry, logits, operand);
SLOT(Kl, "kl", row, reals, result);
SLOT(GradKl, "grad_kl", row, reals, operand);
SLOT(GradQ, "grad_q", entry, logits, result);

// Where each saved value stands in `stats`. The first two are a SumExp each.
enum KlStat { p_stats = 0, q_stats = 2, kl_offset = 4, kl_value, kl_rest, kl_stats_size };

// One of the two distributions.
template <class T>
struct KlSide {
  SumExp<T> row;
  Exp<T> exp;
  Vec<T> per_exp, least_live;

  // In a saturated row only the maxima are live.
  INLINE KlSide(SumExp<T> row, const Exp<T>& exp)
      : row(row),
        exp(exp),
        per_exp(1 / ((1 + row.sum_exp_m1) * exp.unit)),
        least_live(exp.shift.saturated() & (row.row_max > -infinity<T>) ? row.row_max
                                                                        : -largest<T>) {}
};

// p r, for entries whose q is so small that r may overflow, or p underflow while p r does not.
// There r = (q's logit - its maximum) / T to 9 digits, and the product goes through logarithms.
template <class T>
OUTLINE __attribute__((cold)) Vec<T> extreme_p_times_r(unsigned wanted, Vec<T> p_times_r,
                                                       Vec<T> p_z, Vec<T> p_sum_exp_m1, Vec<T> q_x,
                                                       Vec<T> q_max, Vec<T> scale) {
  for (; wanted; wanted &= wanted - 1) {
    int lane = __builtin_ctz(wanted);
    double half_gap = double(q_max[lane]) / 2 - double(q_x[lane]) / 2;
    double log_product = p_z[lane] + __builtin_log(half_gap) + __builtin_log(2.0 * scale[lane]);
    p_times_r[lane] = T(-__builtin_exp(log_product - __builtin_log1p(p_sum_exp_m1[lane])));
  }
  return p_times_r;
}

template <class T>
struct KlEntry {
  Vec<T> p_z, q_z, p, r;
  Mask<T> near;  // Whether |r| < 2.
  Vec<T> p_times_r, q_minus_p;
  Vec<T> term;  // q - p - p r
};

template <class T>
struct KlPair {
  static constexpr T extreme_z = -0x1p40;  // Above this, p r is negligible if p underflows.
  KlSide<T> p, q;
  Vec<T> offset;  // log(1 + q's E) - log(1 + p's E)
  Vec<T> gap, gap_low;

  INLINE KlPair(const KlSide<T>& p, const KlSide<T>& q, Vec<T> offset)
      : p(p), q(q), offset(offset), gap(q.row.row_max - p.row.row_max) {
    gap_low = rounding_error(q.row.row_max, -p.row.row_max, gap);
  }

  INLINE KlEntry<T> operator()(Vec<T> p_x, Vec<T> q_x) const {
    KlEntry<T> entry;
    entry.p_z = p.exp.shift(p_x), entry.q_z = q.exp.shift(q_x);
    entry.p = p.exp(p_x) * p.per_exp;
    Vec<T> difference = q_x - p_x, difference_low = rounding_error(q_x, -p_x, difference);
    // Not finite in a saturated row, or if either entry is dead.
    Vec<T> fine = fma((difference - gap) + (difference_low - gap_low), p.exp.shift.scale, -offset);
    Vec<T> r = entry.r = fine * fine < 4 ? fine : (entry.q_z - entry.p_z) - offset;
    entry.near = r * r < 4;
    entry.p_times_r = entry.p == 0 ? 0 : entry.p * r;
    if (RARELY(bits_at_least(splat(extreme_z), entry.q_z))) mend_extremes(entry, p_x, q_x);
    Vec<T> near_term = entry.p * expm1_minus_x<T>(r);
    Vec<T> far_difference = fma(q.exp(q_x), q.per_exp, -entry.p);
    entry.q_minus_p = entry.near ? near_term + entry.p_times_r : far_difference;
    entry.term = entry.near ? near_term : far_difference - entry.p_times_r;
    return entry;
  }

 private:
  INLINE void mend_extremes(KlEntry<T>& entry, Vec<T> p_x, Vec<T> q_x) const {
    Mask<T> q_dead = q_x < q.least_live;
    entry.p_times_r = q_dead & (p_x >= p.least_live) ? -infinity<T> : entry.p_times_r;
    // Below this z, p r is 0 even in double precision, whatever r is.
    Mask<T> matters = (entry.p_z > -2200) & (entry.q_z <= extreme_z) & ~q_dead;
    Mask<T> wrong = matters & ((entry.p < Format<T>::tiny * 4) | (entry.q_z == -infinity<T>));
    if (unsigned wanted = bits_at_least(wrong ? splat(T(1)) : 0, splat(T(1)))) {
      entry.p_times_r = extreme_p_times_r<T>(wanted, entry.p_times_r, entry.p_z, p.row.sum_exp_m1,
                                             q_x, q.row.row_max, q.exp.shift.scale);
    }
  }
};

struct KlDivergence {
  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    auto q_x = rows.logits(Q);
    KlSide<T> p = summarise(rows, rows.x), q = summarise(rows, q_x);
    KlPair<T> pair(p, q, log1p_of<T>(q.row.sum_exp_m1) - log1p_of<T>(p.row.sum_exp_m1));
    auto sums = rows.template sum<4>([&](At at) LAMBDA {
      KlEntry<T> entry = pair(rows.x(at), q_x(at));
      Mask<T> top = entry.p_z == 0;
      return Terms<T, 4>{
          {entry.term, entry.q_minus_p, top ? 0 : entry.p_times_r, top ? 0 : entry.p}};
    });
    Vec<T> u = sums[1], kl = sums[0] - u * u / 2;
    kl = (kl < 0) | (p.row.row_max == -infinity<T>) ? 0 : kl;
    kl = pair.offset == pair.offset ? kl : pair.offset;
    rows.put(Kl, kl);
    p.row.put_stats(rows, p_stats), q.row.put_stats(rows, q_stats);
    rows.put(Stats, pair.offset + u, kl_offset);
    rows.put(Stats, kl, kl_value);
    rows.put(Stats, sums[2] - u * sums[3], kl_rest);
  }

 private:
  template <class Rows, class Logits, class T = typename Rows::Real>
  static INLINE KlSide<T> summarise(const Rows& rows, const Logits& x) {
    auto top = rows.argmax(x);
    Exp<T> exp(top.value, rows.scale());
    Vec<T> others = sum_of_others<Unroll::unless_masked>(rows, x, exp, top.index);
    return {SumExp<T>::of(top.value, others, exp.unit), exp};
  }
};

// grad_x = -g p (r + KL) / T and grad_q = g (q - p) / T.
//
// At a confident maximum of p, r + KL = r E / (1 + E) - the sum of p r over the other entries.
// Given the saved values this is entry by entry, so it serves any block of classes, and in place.
struct KlGrad {
  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    auto q_x = rows.logits(Q);
    auto restore = [&](int index) LAMBDA {
      auto row = SumExp<T>::from_stats(rows, index);
      return KlSide<T>(row, Exp<T>(row.row_max, rows.scale()));
    };
    KlPair<T> pair(restore(p_stats), restore(q_stats), rows.get(Stats, kl_offset));
    const SumExp<T>& p_row = pair.p.row;
    Vec<T> kl = rows.get(Stats, kl_value), rest = rows.get(Stats, kl_rest);
    Vec<T> g = kl == kl ? rows.get(GradKl) : kl, scale = pair.p.exp.shift.scale;
    Vec<T> one_minus_p = p_row.sum_exp_m1 / (1 + p_row.sum_exp_m1),
           confident_z = p_row.confident_z();

    // A logit has no gradient where min(logit, ceiling) is -inf.
    auto ceiling_of = [&](const KlSide<T>& side) LAMBDA {
      Mask<T> constant =
          (kl == infinity<T>) | (p_row.row_max == -infinity<T>) | side.exp.shift.saturated();
      return constant & (kl == kl) ? -infinity<T> : splat(infinity<T>);
    };
    Vec<T> p_ceiling = ceiling_of(pair.p), q_ceiling = ceiling_of(pair.q);
    Mask<T> both_move = lesser(p_ceiling, q_ceiling) > 0;

    auto grad_x = rows.output(GradX), grad_q = rows.output(GradQ, true);
    bool wants_x = rows.has(GradX), wants_q = rows.has(GradQ);
    bool wants_temperature = rows.has(GradTemperature);
    auto sums = rows.template sum<1>([&](At at) LAMBDA {
      Vec<T> p_logit = rows.x(at), q_logit = q_x(at);
      KlEntry<T> entry = pair(p_logit, q_logit);
      Vec<T> of_p = entry.p_z == confident_z ? entry.p * rest - entry.p_times_r * one_minus_p
                                             : -fma(entry.p, kl, entry.p_times_r);
      of_p = lesser(p_logit, p_ceiling) == -infinity<T> ? 0 : of_p * g * scale;
      Vec<T> of_q = lesser(q_logit, q_ceiling) == -infinity<T> ? 0 : entry.q_minus_p * g * scale;
      if (wants_x) grad_x.write(at, of_p);
      if (wants_q) grad_q.write(at, of_q);
      if (!wants_temperature) return Terms<T, 1>{};
      // For near entries the two sides almost cancel, so the term is regrouped as
      // -(grad_x + grad_q) z_p - grad_q (z_q - z_p).
      Vec<T> apart = Gradient<T>{of_p, entry.p_z}.temperature_term() +
                     Gradient<T>{of_q, entry.q_z}.temperature_term();
      Vec<T> together =
          (entry.p * kl - entry.term) * g * scale * entry.p_z - of_q * (entry.r + pair.offset);
      return Terms<T, 1>{{entry.near & both_move & (entry.p > 0) ? together : apart}};
    });
    if (wants_x) grad_x.flush();
    if (wants_q) grad_q.flush();
    rows.put(GradTemperature, sums[0]);
  }
};

}  // namespace

KERNELS(passes<KlDivergence, Q>("kl", kl_stats_size),
        passes<KlGrad, Q, Stats, GradKl>("kl_grad", kl_stats_size));
