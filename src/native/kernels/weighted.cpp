// log|sum(w exp(x))| and its gradient.
//
// A row is shifted by the logit of its largest term. Another entry's exp(z) may then be out of
// range although w exp(z) is not, so each term is (w r) r, with r = s exp(z / 2). s is a power of
// two that brings a huge or tiny largest term nearer to 1.
#include "kernels/family.h"

namespace {

SLOT(Weights, "weights", entry, reals, operand);
SLOT(LogSumExp, "logsumexp", row, reals, result);
SLOT(Sign, "sign", row, reals, result);
SLOT(GradLogSumExp, "grad_logsumexp", row, reals, operand);
SLOT(GradWeights, "grad_weights", entry, reals, result);

enum WeightedStat { origin_stat, total_stat, scale_stat, weighted_stats_size };
constexpr double rescale = 0x1p32;

// The map from x to r.
template <class T>
struct Root {
  Shift<T> shift;
  Exp<T, true> exp;
  Vec<T> scale;

  INLINE Root(Vec<T> origin, Vec<T> s)
      : shift(origin, splat(T(1))), exp(Vec<T>{}, splat(T(1))), scale(s / exp.unit) {}

  // Beyond this bound `exp` would wrap round. It leaves r^2 infinite, as it should be.
  INLINE Vec<T> operator()(Vec<T> x) const {
    constexpr T most = (Format<T>::bias - Exp<T>::headroom) * T(0.69);
    return exp(lesser(splat(most), shift(x) * T(0.5))) * scale;
  }
};

// log|w| to within 0.06, from its bits. That is enough to find a term near the largest.
template <class T>
INLINE Vec<T> rough_log(Vec<T> w) {
  Mask<T> unsigned_bits = Mask<T>(w) & ~Mask<T>(-splat(T(0)));
  Mask<T> bits = unsigned_bits - Mask<T>(splat(T(1)));
  return __builtin_convertvector(bits, Vec<T>) * T(0.6931 / (int64_t(1) << Format<T>::mantissa));
}

struct WeightedLogSumExp {
  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    auto weights = rows.input(Weights);
    auto shown = [&](At at) LAMBDA { return weights(at) == 0 ? -infinity<T> : rows.x(at); };
    auto top = rows.argmax([&](At at) LAMBDA { return shown(at) + rough_log<T>(weights(at)); });
    Vec<T> origin = top.value, s = splat(T(1));
    find_origin(rows.base(), top.index, origin, s);
    Root<T> root(origin, s);
    auto sums = rows.template sum<2>([&](At at) LAMBDA {
      rows.x.prefetch(at), weights.prefetch(at);
      Vec<T> x = shown(at), r = root(x), term = x == -infinity<T> ? 0 : (weights(at) * r) * r;
      return Terms<T, 2>{{x == origin ? term : 0, x == origin ? 0 : term}};
    });

    // log(lead + rest) = log(lead) + log1p(rest / lead), where `lead` sums the terms with z = 0.
    Vec<T> lead = sums[0], rest = sums[1], total = lead + rest;
    Mask<T> leads = greater(lead, -lead) > 2 * greater(rest, -rest);
    Vec<T> size = leads ? lead : total;
    Vec<T> log_size = rows.of_each_row([&](int lane) LAMBDA {
      return T(__builtin_log(__builtin_fabs(size[lane]) / s[lane] / s[lane]));
    });
    Vec<T> result = origin + (log_size + log1p_of<T>(leads ? rest / lead : 0));
    Mask<T> undefined = rows.has(Sign) ? Mask<T>{} : total < 0;
    rows.put(LogSumExp, undefined ? not_a_number<T> : result);
    rows.put(Sign, total > 0 ? 1 : total < 0 ? -1 : total);
    rows.put(Stats, origin, origin_stat), rows.put(Stats, s, scale_stat);
    rows.put(Stats, undefined ? 0 : total, total_stat);
  }

 private:
  // `origin` comes in as the largest x + log|w|, which is -inf if no entry is live.
  template <class Rows, class Index, class T = typename Rows::Real>
  static INLINE void find_origin(const Rows rows, Index index, Vec<T>& origin, Vec<T>& s) {
    auto index_of = [&](int lane) LAMBDA {
      if constexpr (same<Index, int64_t>) return index;
      else return int64_t(index[lane]);
    };
    auto is_live = [&](int lane) LAMBDA { return origin[lane] > -infinity<T>; };
    s = rows.of_each_row([&](int lane) LAMBDA {
      if (!is_live(lane)) return T(1);
      const char* from = rows.address(Weights, index_of(lane), lane);
      double weight = __builtin_fabs(read_as<T>(rows.run.operands[Weights].type, from));
      return T(weight > rescale ? 1 / rescale : weight < 1 / rescale ? rescale : 1);
    });
    origin = rows.of_each_row([&](int lane) LAMBDA {
      return is_live(lane) ? rows.logit(lane, index_of(lane)) : -infinity<T>;
    });
  }
};

// grad_weights = g r^2 / total, and grad_x is w times that. A total of 0 passes none.
struct WeightedLogSumExpGrad {
  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    auto weights = rows.input(Weights);
    Vec<T> total = rows.get(Stats, total_stat);
    Vec<T> factor = total == 0 ? 0 : rows.get(GradLogSumExp) / total;
    Root<T> root(rows.get(Stats, origin_stat), rows.get(Stats, scale_stat));
    if (rows.has(GradX)) {
      rows.fill(GradX, [&](At at) LAMBDA {
        Vec<T> x = rows.x(at), w = weights(at), r = root(x);
        return (w == 0) | (x == -infinity<T>) ? 0 : (w * r) * r * factor;
      });
    }
    if (!rows.has(GradWeights)) return;
    rows.fill(GradWeights, [&](At at) LAMBDA {
      Vec<T> x = rows.x(at), r = root(x), square = r * r;
      return x == -infinity<T> ? 0 : (square < infinity<T> ? square : 0) * factor;
    });
  }
};

}  // namespace

KERNELS(passes<WeightedLogSumExp, Weights>("weighted_logsumexp", weighted_stats_size),
        passes<WeightedLogSumExpGrad, Weights, Stats>("weighted_logsumexp_grad",
                                                      weighted_stats_size));
