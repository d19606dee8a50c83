// Two ways to walk rows with vectors, behind one interface, so that each kernel is written once.
//
// Along: the lanes are neighbouring entries of one row, and a per-row value fills every lane.
// Across: each lane is a row. It serves short rows, and rows that lie side by side in memory.
// A row's length alone decides the order of its sums, so its bits do not depend on the layout.
#pragma once

#include <stdlib.h>

#include "masses.h"

namespace {

constexpr int short_row = 32;

// Entries `index` to `index + count` of a row; for Across, entry `index` of each row.
struct At {
  int64_t index;
  int count;
};

// A row's maximum, and the index at which it first stands.
template <class T, class Index>
struct Top {
  Vec<T> peak;
  Index index;
};

template <class T, int N>
struct Terms {
  Vec<T> term[N];

  INLINE Terms operator+(Terms other) const {
#pragma GCC unroll 4
    for (int i = 0; i < N; i++) other.term[i] += term[i];
    return other;
  }
  INLINE Terms unless(Mask<T> dropped) const {
    Terms rest;
#pragma GCC unroll 4
    for (int i = 0; i < N; i++) rest.term[i] = dropped ? 0 : term[i];
    return rest;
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

// Memory for one run. Only the part that is used gets touched.
template <class T>
struct Scratch {
  T* data = nullptr;
  ~Scratch() { free(data); }
  bool reserve(int64_t count) {
    return data || (data = static_cast<T*>(malloc(count * sizeof(T))));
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
    return has(slot) ? operand.data + (first + lane) * operand.row_step + index * operand.step
                     : nullptr;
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
  char* kept_data;

  // `spare` is room for a row, or null.
  INLINE Along(const Run& run, int64_t row, T* spare = nullptr)
      : Batch<T, true>(run, row, 1),
        x(this->address(Logits)),
        where(this->address(Where)),
        upstream_data(this->address(Upstream)),
        out(this->address(Out)),
        wide_out(run.operands[Out].type == type_of<T>),
        wide_upstream(run.operands[Upstream].type == type_of<T>),
        to_next_row(run.operands[Logits].row_step),
        kept_data(out_can_keep(run) ? out : reinterpret_cast<char*>(spare)) {}

  static bool out_can_keep(const Run& run) {
    return !same<S, void> && run.operands[Out].type == type_of<T>;
  }

  INLINE bool masked() const { return where; }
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
      if (RARELY(where)) values = load_flags<T>(where + at.index, at.count) ? values : -infinity<T>;
    }
    return at.count == width ? values : lane_numbers<T>() < T(at.count) ? values : -infinity<T>;
  }
  INLINE Vec<T> upstream(At at) const {
    if constexpr (same<S, void>) return spaced(Upstream, at);
    else if (same<S, T> || wide_upstream)
      return load<T, T>(upstream_data + at.index * sizeof(T), at.count);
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
  template <class Of>
  INLINE void fill(Of of) const {
    int64_t index = 0;
    for (; index + 4 * width <= length; index += 4 * width) {
      Vec<T> values[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++) values[i] = of(At{index + i * width, width});
      if constexpr (!same<S, void> && !same<S, T>) {
        if (!RARELY(wide_out)) {
          store_pair<T, S>(out + index * sizeof(S), values[0], values[1]);
          store_pair<T, S>(out + (index + 2 * width) * sizeof(S), values[2], values[3]);
          continue;
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++) write({index + i * width, width}, values[i]);
    }
    for (; index < length; index += width) write(at(index), of(at(index)));
  }

  // One value an entry, held from one pass to the next.
  INLINE bool can_keep() const { return kept_data; }
  INLINE void keep(At at, Vec<T> values) const {
    char* to = kept_data + at.index * sizeof(T);
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(to) + 1024), 1);
    store<T, T>(to, values, at.count);
  }
  INLINE Vec<T> kept(At at) const { return load<T, T>(kept_data + at.index * sizeof(T), at.count); }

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

  INLINE Top<T, int64_t> top() const {
    constexpr int stretch = 32 * width;
    Top<T, int64_t> top = {splat(-infinity<T>), 0};
    for (int64_t start = 0; start < length; start += stretch) {
      Vec<T> found = maxima(start, start + stretch);
      if (bits_at_least(top.peak, found) != all_lanes<T>)
        top = {fold(found, greater<Vec<T>>), start};
    }
    for (; top.index + width < length; top.index += width) {
      if (bits_at_least(logits({top.index, width}), top.peak)) break;
    }
    top.index += __builtin_ctz(bits_at_least(logits(at(top.index)), top.peak) | 1u << width);
    return top;
  }

  // Terms must be 0 where the logit is -inf. Those of the entry `left_out` are not added.
  template <int N, class Of>
  INLINE Terms<T, N> sum(Of of, int64_t left_out = -1) const {
    Totals<T, N> totals;
    auto lane_left_out = [&](int64_t index)
                             LAMBDA { return lane_numbers<T>() == T(left_out - index); };
    int64_t index = 0;
    for (; index + 4 * width <= length; index += 4 * width) {
      Terms<T, N> terms[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++) terms[i] = of(At{index + i * width, width});
      if (RARELY(uint64_t(left_out - index) < 4 * width)) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) terms[i] = terms[i].unless(lane_left_out(index + i * width));
      }
      totals.add((terms[0] + terms[1]) + (terms[2] + terms[3]));
    }
    for (; index < length; index += width) totals.add(of(at(index)).unless(lane_left_out(index)));
    Terms<T, N> terms = totals.value();
#pragma GCC unroll 4
    for (int i = 0; i < N; i++)
      terms.term[i] = fold(terms.term[i], [](Vec<T> a, Vec<T> b) LAMBDA { return a + b; });
    return terms;
  }

 private:
  INLINE Vec<T> spaced(Slot slot, At at) const {
    const Operand& operand = run.operands[slot];
    return gather<T>(operand.type, this->address(slot, at.index), operand.step, at.count);
  }
};

// Copies rows between their own layout and a tile, in which a row is one lane of each vector.
template <class E, int Width>
OUTLINE void transpose(bool to_tile, char* tile, char* rows, const Operand& operand, int64_t length,
                       int count) {
  int64_t step = operand.step, row_step = operand.row_step;
  for (int64_t index = 0; index < length; index++, tile += Width * sizeof(E), rows += step) {
    if (count < Width) {
      if (to_tile) memset(tile, 0, Width * sizeof(E));
      if (to_tile) copy_spaced<E>(tile, sizeof(E), rows, row_step, count);
      else copy_spaced<E>(rows, row_step, tile, sizeof(E), count);
    } else if (to_tile) {
#pragma GCC unroll 16
      for (int lane = 0; lane < Width; lane++)
        memcpy(tile + lane * sizeof(E), rows + lane * row_step, sizeof(E));
    } else {
#pragma GCC unroll 16
      for (int lane = 0; lane < Width; lane++)
        memcpy(rows + lane * row_step, tile + lane * sizeof(E), sizeof(E));
    }
  }
}

// Short rows are transposed into tiles once. Long ones are read where they lie.
template <class T, bool Short>
struct Across : Batch<T, false> {
  static constexpr int width = lanes<T>;
  using Batch<T, false>::run;
  using Batch<T, false>::length;
  using Batch<T, false>::count;
  using Tile = Vec<T>[Short ? short_row : 1];
  Tile logits_tile, upstream_tile;
  mutable Tile out_tile;

  INLINE Across(const Run& run, int64_t first, int count) : Batch<T, false>(run, first, count) {
    if constexpr (Short) {
      read_tile(Logits, logits_tile);
      if (this->has(Upstream)) read_tile(Upstream, upstream_tile);
      if (this->has(Where))
        each([&](At at) LAMBDA { logits_tile[at.index] = under_mask(logits(at), at); });
    }
  }

  INLINE Vec<T> logits(At at) const {
    return Short ? logits_tile[at.index] : under_mask(spaced(Logits, at.index), at);
  }
  INLINE Vec<T> upstream(At at) const {
    return Short ? upstream_tile[at.index] : spaced(Upstream, at.index);
  }

  template <class Of>
  INLINE void fill(Of of) const {
    each([&](At at) LAMBDA { keep(at, of(at)); });
    if constexpr (Short) write_tile();
  }

  INLINE bool can_keep() const { return Short || run.operands[Out].type == type_of<T>; }
  INLINE void keep(At at, Vec<T> values) const {
    if constexpr (Short) {
      out_tile[at.index] = values;
    } else {
      look_ahead(Out, at.index);
      write(at.index, values);
    }
  }
  INLINE Vec<T> kept(At at) const { return Short ? out_tile[at.index] : spaced(Out, at.index); }
  INLINE void prefetch(At) const {}
  INLINE bool masked() const { return false; }

  template <class Visit>
  INLINE void each(Visit visit) const {
    for (int64_t index = 0; index < length; index++) visit(At{index, width});
  }

  INLINE Top<T, Mask<T>> top() const {
    Top<T, Mask<T>> top = {splat(-infinity<T>), Mask<T>{} - 1};
    each([&](At at) LAMBDA {
      Vec<T> x = logits(at);
      top = {greater(x, top.peak), x > top.peak ? int(at.index) : top.index};
    });
    return top;
  }

  template <int N, class Of>
  INLINE Terms<T, N> sum(Of of_all, Mask<T> left_out = Mask<T>{} - 1) const {
    auto of = [&](At at) LAMBDA { return of_all(at).unless(left_out == int(at.index)); };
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
            totals[i].add((group[i] + group[i + width]) +
                          (group[i + 2 * width] + group[i + 3 * width]));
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
  INLINE bool side_by_side(const Operand& operand) const {
    return operand.type == type_of<T> && operand.row_step == sizeof(T) && count == width;
  }
  // The hardware does not foresee such long strides.
  INLINE void look_ahead(Slot slot, int64_t index) const {
    __builtin_prefetch(this->address(slot, lesser(index + 24, length - 1)), 0, 2);
  }
  INLINE Vec<T> spaced(Slot slot, int64_t index) const {
    const Operand& operand = run.operands[slot];
    const char* from = this->address(slot, index);
    if constexpr (!Short) look_ahead(slot, index);
    return side_by_side(operand) ? load<T, T>(from, width)
                                 : gather<T>(operand.type, from, operand.row_step, count);
  }
  INLINE void write(int64_t index, Vec<T> values) const {
    const Operand& operand = run.operands[Out];
    char* to = this->address(Out, index);
    if (side_by_side(operand)) store<T, T>(to, values, width);
    else scatter<T>(operand.type, to, operand.row_step, values, count);
  }
  INLINE Vec<T> under_mask(Vec<T> values, At at) const {
    if (!this->has(Where)) return values;
    return gather_flags<T>(this->address(Where, at.index), run.operands[Where].row_step, count)
               ? values
               : -infinity<T>;
  }

  OUTLINE void read_tile(Slot slot, Tile& tile) const {
    const Operand& operand = run.operands[slot];
    if (side_by_side(operand)) {
      each([&](At at) LAMBDA { tile[at.index] = spaced(slot, at.index); });
    } else if (operand.type == type_of<T>) {
      transpose<T, width>(true, reinterpret_cast<char*>(tile), this->address(slot), operand, length,
                          count);
    } else {
      char halves[short_row][2 * width];
      transpose<Half, width>(true, reinterpret_cast<char*>(halves), this->address(slot), operand,
                             length, count);
      each([&](At at)
               LAMBDA { tile[at.index] = gather<T>(operand.type, halves[at.index], 2, width); });
    }
  }
  OUTLINE void write_tile() const {
    const Operand& operand = run.operands[Out];
    if (side_by_side(operand)) {
      each([&](At at) LAMBDA { write(at.index, out_tile[at.index]); });
    } else if (operand.type == type_of<T>) {
      transpose<T, width>(false, reinterpret_cast<char*>(out_tile), this->address(Out), operand,
                          length, count);
    } else {
      char halves[short_row][2 * width];
      each([&](At at) LAMBDA {
        scatter<T>(operand.type, halves[at.index], 2, out_tile[at.index], width);
      });
      transpose<Half, width>(false, reinterpret_cast<char*>(halves), this->address(Out), operand,
                             length, count);
    }
  }
};

}  // namespace
