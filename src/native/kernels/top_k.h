// The indices of a row's k largest logits in order: the lower first among equals, the dead last.
#pragma once

#include "kernels/filters.h"
#include "runtime/ranking.h"

namespace {

struct TopIndices {
  template <class Row, class T = typename Row::Real>
  static void apply_to_all(const Run& run) {
    int64_t k = run.list_size;
    FilterMemory<T> memory(run, k * sizeof(Entry));
    if (memory.failed() || k == 0) return;
    Entry* entries = static_cast<Entry*>(memory.extra);
    for (int64_t index = 0; index < run.rows; index++) {
      const Row row(run, index);
      FilteredRow<Row> cut(row, memory, {k, 1, 0}, false);
      int64_t size = cut.has_nan ? 0 : find_kept(cut, entries, k);
      sort_by_rank(entries, size);
      // A NaN row has no ranking, and takes its first entries.
      for (int64_t at = 0; size < k && at < run.length; at++) {
        if (cut.has_nan || row.logit(0, at) == -infinity<T>) entries[size++].index = at;
      }
      for (int64_t i = 0; i < size; i++)
        write_index(run.operands[Indices], row.address(Indices, i), entries[i].index);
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

}  // namespace
