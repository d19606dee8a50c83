// Two ways to walk rows with vectors, behind one interface, so that each kernel is written once.
//
// Along: the lanes are neighbouring entries of one row, and a per-row value fills every lane.
// Across: each lane is a row. It serves short rows, and rows that lie side by side in memory.
// A row's length alone decides the order of its sums, so its bits do not depend on the layout.
#pragma once

#include "maths.h"

namespace {

constexpr int short_row = 32;

// Entries `index` to `index + count` of a row; for Across, entry `index` of each row.
struct At {
  int64_t index;
  int count;
};

template <class T, int N>
struct Terms {
  Vec<T> term[N];

  INLINE Terms operator+(Terms other) const {
#pragma GCC unroll 4
    for (int i = 0; i < N; i++) other.term[i] += term[i];
    return other;
  }
};

template <class T, int N>
struct Totals {
  Total<T> total[N];

  INLINE void add(Terms<T, N> terms) {
#pragma GCC unroll 4
    for (int i = 0; i < N; i++) total[i].add(terms.term[i]);
  }
  INLINE Terms<T, N> value() const {
    Terms<T, N> terms;
#pragma GCC unroll 4
    for (int i = 0; i < N; i++) terms.term[i] = total[i].value();
    return terms;
  }
};

// The rows in hand, and their per-row operands.
template <class T, bool Fill>
struct Batch {
  using Real = T;
  const Run& run;
  int64_t first, length;
  int count;

  INLINE Batch(const Run& run, int64_t first, int count)
      : run(run), first(first), length(run.options.length), count(count) {}

  INLINE bool has(Slot slot) const { return run.operands[slot].type != Type::absent; }
  INLINE char* address(Slot slot, int64_t index = 0, int lane = 0) const {
    const Operand& operand = run.operands[slot];
    return has(slot) ? operand.data + (first + lane) * operand.row_step + index * operand.step : nullptr;
  }

  template <class OfRow>
  INLINE Vec<T> of_each_row(OfRow of_row) const {
    if constexpr (Fill) return splat<T>(of_row(0));
    T values[lanes<T>] = {};
    for (int lane = 0; lane < count; lane++) values[lane] = of_row(lane);
    return read<Vec<T>>(reinterpret_cast<char*>(values));
  }
  INLINE Vec<T> get(Slot slot, int index = 0) const {
    if (!has(slot)) return Vec<T>{};
    int64_t step = run.operands[slot].row_step;
    if (Fill || step == 0) return splat(read<T>(address(slot, index)));
    return gather<T>(type_of<T>, address(slot, index), step, count);
  }
  INLINE void put(Slot slot, Vec<T> values, int index = 0) const {
    if (!has(slot)) return;
    if constexpr (Fill) write_bytes(address(slot, index), T(values[0]), sizeof(T));
    else scatter<T>(type_of<T>, address(slot, index), run.operands[slot].row_step, values, count);
  }
  INLINE Vec<T> scale() const {
    const Operand& temperature = run.operands[Temperature];
    if (!has(Temperature) || temperature.row_step == 0) return splat(scale_at<T>(temperature, 0));
    return of_each_row([&](int lane) LAMBDA { return scale_at<T>(temperature, first + lane); });
  }

  INLINE T logit(int lane, int64_t index) const {
    if (has(Where) && !*address(Where, index, lane)) return -infinity<T>;
    Type type = run.operands[Logits].type;
    const char* from = address(Logits, index, lane);
    return type == type_of<T> ? read<T>(from) : gather<T>(type, from, 0, 1)[0];
  }
  INLINE void overwrite(int lane, int64_t index, T value) const {
    Type type = run.operands[Out].type;
    if (type == type_of<T>) write_bytes(address(Out, index, lane), value, sizeof value);
    else scatter<T>(type, address(Out, index, lane), 0, splat(value), 1);
  }
};

// S is how adjacent logits are stored, or void for any type and spacing.
template <class T, class S>
struct Along : Batch<T, true> {
  static constexpr int width = lanes<T>;
  using Batch<T, true>::run;
  using Batch<T, true>::length;
  // Copies that stay in registers while a loop writes memory.
  const char *x, *where, *upstream_data;
  char* out;
  bool wide_out, wide_upstream;
  int64_t to_next_row;

  INLINE Along(const Run& run, int64_t row)
      : Batch<T, true>(run, row, 1), x(this->address(Logits)), where(this->address(Where)),
        upstream_data(this->address(Upstream)), out(this->address(Out)),
        wide_out(run.operands[Out].type == type_of<T>),
        wide_upstream(run.operands[Upstream].type == type_of<T>),
        to_next_row(run.operands[Logits].row_step) {}

  INLINE At at(int64_t index) const { return {index, int(lesser<int64_t>(width, length - index))}; }

  // Masked entries, and lanes past the end, are -inf.
  INLINE Vec<T> logits(At at) const {
    Vec<T> values;
    if constexpr (same<S, void>) {
      values = spaced(Logits, at);
      if (where) {
        int64_t step = run.operands[Where].step;
        values = gather_flags<T>(where + at.index * step, step, at.count) ? values : -infinity<T>;
      }
    } else {
      values = load<T, S>(x + at.index * sizeof(S), at.count);
      if (where) values = load_flags<T>(where + at.index, at.count) ? values : -infinity<T>;
    }
    return at.count == width ? values : lane_numbers<T>() < T(at.count) ? values : -infinity<T>;
  }
  INLINE Vec<T> upstream(At at) const {
    if constexpr (same<S, void>) return spaced(Upstream, at);
    else if (same<S, T> || wide_upstream) return load<T, T>(upstream_data + at.index * sizeof(T), at.count);
    else return load<T, S>(upstream_data + at.index * sizeof(S), at.count);
  }
  INLINE void write(At at, Vec<T> values) const {
    if constexpr (same<S, void>) {
      const Operand& operand = run.operands[Out];
      scatter<T>(operand.type, out + at.index * operand.step, operand.step, values, at.count);
    } else if (same<S, T> || wide_out) {
      store<T, T>(out + at.index * sizeof(T), values, at.count);
    } else {
      store<T, S>(out + at.index * sizeof(S), values, at.count);
    }
  }
  // Lets memory deliver the next row while this one is computed on.
  INLINE void prefetch(At at) const {
    if constexpr (!same<S, void>) {
      uintptr_t ahead = uintptr_t(x) + to_next_row + at.index * sizeof(S);
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    }
  }

  template <class Visit>
  INLINE void each(Visit visit, int64_t index = 0, int64_t stop = INT64_MAX) const {
    stop = lesser(stop, length);
    for (; index + width <= stop; index += width) visit(At{index, width});
    if (index < stop) visit(At{index, int(stop - index)});
  }

  // Ignores NaN, which the sums then find.
  INLINE Vec<T> maxima(int64_t index, int64_t stop) const {
    Vec<T> a = splat(-infinity<T>), b = a, c = a, d = a;
    for (stop = lesser(stop, length); index + 4 * width <= stop; index += 4 * width) {
      a = greater(logits({index, width}), a);
      b = greater(logits({index + width, width}), b);
      c = greater(logits({index + 2 * width, width}), c);
      d = greater(logits({index + 3 * width, width}), d);
    }
    each([&](At at) LAMBDA { a = greater(logits(at), a); }, index, stop);
    return greater(greater(a, b), greater(c, d));
  }
  INLINE Vec<T> maximum() const { return fold(maxima(0, length), greater<Vec<T>>); }

  // Terms must be 0 where the logit is -inf.
  template <int N, class Of>
  INLINE Terms<T, N> sum(Of of) const {
    Totals<T, N> totals;
    int64_t index = 0;
    for (; index + 4 * width <= length; index += 4 * width) {
      Terms<T, N> pair = of(At{index, width}) + of(At{index + width, width});
      totals.add(pair + (of(At{index + 2 * width, width}) + of(At{index + 3 * width, width})));
    }
    each([&](At at) LAMBDA { totals.add(of(at)); }, index);
    Terms<T, N> terms = totals.value();
#pragma GCC unroll 4
    for (int i = 0; i < N; i++) terms.term[i] = fold(terms.term[i], [](Vec<T> a, Vec<T> b) LAMBDA { return a + b; });
    return terms;
  }

 private:
  INLINE Vec<T> spaced(Slot slot, At at) const {
    const Operand& operand = run.operands[slot];
    return gather<T>(operand.type, this->address(slot, at.index), operand.step, at.count);
  }
};

// Short rows are transposed into `tile` once. Long ones are read where they lie.
template <class T, bool Short>
struct Across : Batch<T, false> {
  static constexpr int width = lanes<T>;
  using Batch<T, false>::run;
  using Batch<T, false>::length;
  using Batch<T, false>::count;
  Vec<T> tile[Short ? short_row : 1];

  INLINE Across(const Run& run, int64_t first, int count) : Batch<T, false>(run, first, count) {
    if constexpr (Short) {
      for (int64_t index = 0; index < length; index++) tile[index] = masked(index);
    }
  }

  INLINE Vec<T> logits(At at) const { return Short ? tile[at.index] : masked(at.index); }
  INLINE Vec<T> upstream(At at) const { return spaced(Upstream, at.index); }
  INLINE void write(At at, Vec<T> values) const {
    const Operand& operand = run.operands[Out];
    scatter<T>(operand.type, this->address(Out, at.index), operand.row_step, values, count);
  }
  INLINE void prefetch(At) const {}

  template <class Visit>
  INLINE void each(Visit visit) const {
    for (int64_t index = 0; index < length; index++) visit(At{index, width});
  }

  INLINE Vec<T> maximum() const {
    Vec<T> largest = splat(-infinity<T>);
    each([&](At at) LAMBDA { largest = greater(logits(at), largest); });
    return largest;
  }

  template <int N, class Of>
  INLINE Terms<T, N> sum(Of of) const {
    if constexpr (Short) {
      Totals<T, N> totals;
      each([&](At at) LAMBDA { totals.add(of(at)); });
      return totals.value();
    } else {
      // The same additions as Along makes, with an array where it has lanes.
      Totals<T, N> totals[width];
      Terms<T, N> group[4 * width];
      for (int64_t start = 0; start < length; start += 4 * width) {
        int size = int(lesser<int64_t>(4 * width, length - start));
        for (int i = 0; i < size; i++) group[i] = of(At{start + i, width});
        if (size < 4 * width) {
          for (int i = 0; i < size; i++) totals[i % width].add(group[i]);
        } else {
          for (int i = 0; i < width; i++) {
            totals[i].add((group[i] + group[i + width]) + (group[i + 2 * width] + group[i + 3 * width]));
          }
        }
      }
      for (int i = 0; i < width; i++) group[i] = totals[i].value();
      for (int half = width / 2; half; half /= 2) {
        for (int i = 0; i < half; i++) group[i] = group[i] + group[i + half];
      }
      return group[0];
    }
  }

 private:
  INLINE Vec<T> spaced(Slot slot, int64_t index) const {
    const Operand& operand = run.operands[slot];
    const char* from = this->address(slot, index);
    if (operand.type == type_of<T> && operand.row_step == sizeof(T) && count == width) {
      return load<T, T>(from, width);
    }
    return gather<T>(operand.type, from, operand.row_step, count);
  }
  INLINE Vec<T> masked(int64_t index) const {
    Vec<T> values = spaced(Logits, index);
    if (!this->has(Where)) return values;
    return gather_flags<T>(this->address(Where, index), run.operands[Where].row_step, count) ? values : -infinity<T>;
  }
};

}  // namespace
