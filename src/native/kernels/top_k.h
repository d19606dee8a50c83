// The indices of a row's k largest logits in order, and their log-probabilities. The lower index
// comes first among equals, and dead entries last. A row that holds NaN gives its first k indices.
#pragma once

#include "kernels/filters.h"
#include "kernels/walk.h"
#include "runtime/ranking.h"

namespace {

// The map from a logit to its log-probability. Making it saves the row's `stats`.
template <class T>
struct LogSoftmax {
  Exp<T> exp;
  Vec<T> log_total;

  template <class Rows>
  INLINE LogSoftmax(const Rows& rows, Vec<T> row_max, typename Rows::Index first)
      : exp(row_max, rows.scale()) {
    Vec<T> others = sum_of_others<Unroll::unless_masked>(rows, rows.x, exp, first);
    SumExp<T> row = SumExp<T>::of(row_max, others, exp.unit);
    row.put_stats(rows);
    log_total = log1p_of<T>(row.sum_exp_m1);
  }
  INLINE Vec<T> operator()(Vec<T> x) const { return exp.shift(x) - log_total; }
};

// For short rows, one in each lane. Each of k passes finds the entry that ranks after the last one.
struct TopKAcross {
  template <class Rows, class T = typename Rows::Real>
  static INLINE void apply(const Rows& rows) {
    using Index = typename Rows::Index;
    int length = int(rows.length);
    auto logit = [&](int index) LAMBDA { return rows.x({index, lanes<T>}); };
    Mask<T> has_nan = {};
    for (int i = 0; i < length; i++)
      rows.x.prefetch({i, lanes<T>}), has_nan |= logit(i) != logit(i);

    Tile<T> ranked;
    ArgMax<T, Index> last = {splat(infinity<T>), Index{} - 1};
    Index first = {};
    for (int place = 0; place < rows.run.list_size; place++) {
      ArgMax<T, Index> next = {splat(-infinity<T>), Index{}};
      for (int i = length - 1; i >= 0; i--) {  // Backwards, so that the lower index wins a tie.
        Vec<T> x = logit(i);
        Vec<T> left = x < last.value ? x : not_a_number<T>;
        left = x == (last.index < i ? last.value : not_a_number<T>) ? x : left;
        next = {greater(left, next.value), left >= next.value ? i : next.index};
      }
      last = next, ranked[place] = next.value, first = place ? first : next.index;
      Index found = has_nan ? place : next.index;
      for (int lane = 0; lane < rows.count; lane++)
        write_index(rows.run.operands[Ranking], rows.address(Ranking, place, lane), found[lane]);
    }
    if (!rows.template has_any<LogProbs, Stats>()) return;
    const LogSoftmax<T> log_softmax(rows, ranked[0], has_nan ? -1 : first);
    for (int place = 0; place < rows.run.list_size; place++)
      rows.put(LogProbs, log_softmax(ranked[place]), place);
  }
};

// For long rows: the top-k filter, and a sort of what it keeps.
struct TopKAlong {
  template <class Row, class T = typename Row::Real>
  static void apply_to_all(const Run& run) {
    int64_t k = run.list_size;
    FilterMemory<T> memory(run, k * sizeof(Entry));
    if (memory.failed()) return;
    Entry* entries = static_cast<Entry*>(memory.extra);
    for (int64_t index = 0; index < run.rows; index++) {
      const Row row(run, index);
      FilteredRow<Row> cut(row, memory, {k, 1, 0}, false);
      int64_t size = cut.has_nan ? 0 : find_kept(cut, entries, k);
      sort_by_rank(entries, size);
      for (int64_t at = 0; size < k && at < run.length; at++) {
        if (cut.has_nan || row.logit(0, at) == -infinity<T>) entries[size++] = {-infinity<T>, at};
      }
      for (int64_t i = 0; i < k; i++)
        write_index(run.operands[Ranking], row.address(Ranking, i), entries[i].index);
      if (!row.template has_any<LogProbs, Stats>()) continue;
      const LogSoftmax<T> log_softmax(row, splat(cut.row_max), cut.has_nan ? -1 : entries[0].index);
      for (int64_t i = 0; i < k; i++) row.put(LogProbs, log_softmax(splat(T(entries[i].logit))), i);
    }
  }

 private:
  // Returns how many live entries pass the cut.
  template <class Row, class T = typename Row::Real>
  static INLINE int64_t find_kept(const FilteredRow<Row>& cut, Entry* entries, int64_t room) {
    const Row row = cut.row;
    Vec<T> least = splat(greater(cut.floor, -largest<T>));
    Entry* end = entries;
    cut.each_block_from(cut.floor, false, [&](int64_t start) LAMBDA {
      auto visit = [&](At at) LAMBDA {
        Vec<T> x = row.x(at);
        for (unsigned bits = bits_at_least(x, least); bits; bits &= bits - 1) {
          int lane = __builtin_ctz(bits);
          bool kept = x[lane] > cut.floor || at.index + lane <= cut.last_tie;
          if (kept && end < entries + room) *end++ = {x[lane], at.index + lane};
        }
      };
      row.each(visit, start, start + block_size);
      return true;
    });
    return end - entries;
  }
};

// Beyond so many steps for a vector of rows, k passes take longer than selecting row by row.
constexpr int64_t most_steps_across = 1024;

template <class T>
void top_k_in(const Run& run) {
  bool fills_tiles = run.length <= longest_tiled_row && 2 * run.rows >= lanes<T> &&
                     run.length * run.list_size <= most_steps_across;
  if (run.length > short_row && !fills_tiles) return along<TopKAlong>(run);
  apply_across<TopKAcross, Across<T, TiledEntries>, T>(run, 0, run.rows, nullptr);
}

void top_k(const Run& run) {
  if (run.list_size == 0) return;
  if (run.operands[X].type == Type::f64) top_k_in<double>(run);
  else top_k_in<float>(run);
}

}  // namespace
