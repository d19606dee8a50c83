// Walking several rows at once, one in each lane.
#pragma once

#include "kernels/rows.h"
#include "kernels/tiles.h"

namespace {

// Makes the same additions as Along does, with the array `totals` where it has lanes.
template <class T>
OUTLINE void add_as_along(CompensatedSum<T>* totals, bool first, const Vec<T>* terms, int size) {
  constexpr int width = lanes<T>;
  int grouped = size - size % (4 * width);
  for (int lane = 0; lane < width; lane++) {
    CompensatedSum<T> total = first ? CompensatedSum<T>{} : totals[lane];
    int i = lane;
    for (; i < grouped; i += 4 * width)
      total.add((terms[i] + terms[i + width]) + (terms[i + 2 * width] + terms[i + 3 * width]));
    for (; i < size; i += width) total.add(terms[i]);
    totals[lane] = total;
  }
}

template <class T>
OUTLINE Vec<T> fold_as_along(const CompensatedSum<T>* totals) {
  Vec<T> values[lanes<T>];
#pragma GCC unroll 16
  for (int i = 0; i < lanes<T>; i++) values[i] = totals[i].value();
#pragma GCC unroll 4
  for (int half = lanes<T> / 2; half; half /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < half; i++) values[i] += values[i + half];
  }
  return values[0];
}

template <class T>
OUTLINE Vec<T> sum_as_along(const Vec<T>* terms, int size) {
  CompensatedSum<T> totals[lanes<T>];
  add_as_along<T>(totals, true, terms, size);
  return fold_as_along<T>(totals);
}

// The sum of a row that fits a tile.
template <class T>
INLINE Vec<T> sum_of_tile(const Vec<T>* terms, int size) {
  if (size > short_row) return sum_as_along<T>(terms, size);
  CompensatedSum<T> total = {};
  for (int i = 0; i < size; i++) total.add(terms[i]);
  return total.value();
}

// An operand or result of short rows, transposed into a tile once.
template <class T>
struct TiledEntries {
  Operand rows;
  int length, count;
  mutable Tile<T> tile;

  INLINE TiledEntries(Operand rows, int64_t length, int count)
      : rows(rows), length(int(length)), count(count) {}
  INLINE TiledEntries(Operand rows, int64_t length, int count, const Operand* where)
      : TiledEntries(rows, length, count) {
    if (where || !side_by_side()) read_tile<T>(tile, rows, where, this->length, count);
    else
      for (int i = 0; i < length; i++) tile[i] = load<T, T>(rows.data + i * rows.step, count);
  }
  TiledEntries(const TiledEntries&) = delete;

  INLINE Vec<T> operator()(At at) const { return tile[at.index]; }
  INLINE void write(At at, Vec<T> values) const { tile[at.index] = values; }
  INLINE void flush() const {
    if (length > 4 || !side_by_side()) return write_tile<T>(tile, rows, length, count);
    for (int i = 0; i < length; i++) store<T, T>(rows.data + i * rows.step, tile[i], count);
  }
  INLINE bool side_by_side() const { return Rows<T, false>::is_adjacent(rows); }

  // Lets memory deliver the next rows, whether they lie beside these or after them.
  INLINE void prefetch(At at) const {
    bool beside = rows.step > rows.row_step;
    int64_t offset = beside ? 128 : lanes<T> * rows.row_step;
    int64_t step = beside ? rows.step : lanes<T> * rows.step;
    uintptr_t ahead = uintptr_t(rows.data) + offset + at.index * step;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
  }
};

// An operand or result of long rows, used where it lies.
template <class T>
struct SpacedEntries {
  Operand rows, where = {};
  int count;
  bool whole, whole_bfloat16;  // Whether a vector is adjacent values of type T, or of bfloat16.

  INLINE SpacedEntries(Operand rows, int64_t, int count, const Operand* given = nullptr)
      : rows(rows),
        count(count),
        whole(side_by_side(type_of<T>)),
        whole_bfloat16(same<T, float> && side_by_side(Type::bf16)) {
    if (given) where = *given;
  }

  INLINE Vec<T> operator()(At at) const {
    Vec<T> values = unmasked(look_ahead(at));
    if (!RARELY(where.data)) return values;
    Mask<T> live = gather_flags<T>(where.data + at.index * where.step, where.row_step, count);
    return live ? values : -infinity<T>;
  }
  INLINE void write(At at, Vec<T> values) const {
    char* to = look_ahead(at);
    if (whole) return store<T, T>(to, values, lanes<T>);
    if constexpr (same<T, float>) {
      if (whole_bfloat16) return store<T, BFloat16>(to, values, lanes<T>);
    }
    scatter<T>(rows.type, to, rows.row_step, values, count);
  }
  INLINE void flush() const {}
  INLINE void prefetch(At) const {}

 private:
  INLINE bool side_by_side(Type type) const {
    return rows.type == type && rows.row_step == size_of(type) && count == lanes<T>;
  }
  // Returns the entry's address. The hardware does not foresee such long strides.
  INLINE char* look_ahead(At at) const {
    char* address = rows.data + at.index * rows.step;
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(address) + 24 * rows.step), 0, 2);
    return address;
  }
  INLINE Vec<T> unmasked(const char* from) const {
    if (whole) return load<T, T>(from, lanes<T>);
    if constexpr (same<T, float>) {
      if (whole_bfloat16) return load<T, BFloat16>(from, lanes<T>);
    }
    if (rows.row_step == 0 && rows.type == type_of<T>) return splat(read<T>(from));
    return gather<T>(rows.type, from, rows.row_step, count);
  }
};

// Lanes past `count` hold values that nobody reads.
template <class T, template <class> class EntriesOf>
struct Across : Rows<T, false> {
  using Base = Rows<T, false>;
  using Base::count, Base::length, Base::run, Base::stage, Base::width;
  using Entries = EntriesOf<T>;
  using Index = Mask<T>;
  static constexpr bool tiled = same<Entries, TiledEntries<T>>;

  const Entries &x, &kept_entries;

  template <class Kernel>
  static INLINE void apply(const Run& run, int64_t first, int count, Stage<T>* stage) {
    Base rows(run, first, count, tiled ? nullptr : stage);
    Entries x = logits_of(rows, X), kept(operand_of(rows, Output), run.length, count);
    Kernel::apply(Across{rows, x, kept});
  }

  INLINE Entries logits(Slot slot) const { return logits_of(*this, slot); }
  INLINE Entries output(Slot slot, bool = false) const {
    return {operand_of(*this, slot), length, count};
  }
  // `otherwise` is 0 or 1.
  INLINE Entries input(Slot slot, T otherwise = 0) const {
    static T constants[] = {0, 1};
    Operand operand = operand_of(*this, slot);
    if (!this->has(slot)) operand.data = reinterpret_cast<char*>(&constants[int(otherwise)]);
    return {operand, length, count, nullptr};
  }

  INLINE Index index_of(Mask<T> indices) const { return indices; }
  INLINE Mask<T> is_at(Index index, At at) const { return index == int(at.index); }

  INLINE bool can_keep() const { return this->has(Output) && (tiled || output_is_wide()); }
  INLINE void keep(At at, Vec<T> values) const { kept_entries.write(at, values); }
  INLINE Vec<T> kept(At at) const { return kept_entries(at); }

  template <class Of>
  INLINE ArgMax<T, Index> argmax(const Of& of) const {
    ArgMax<T, Index> top = {splat(-infinity<T>), Index{} - 1};
    for (auto [index, stop] = this->next_span(); index < stop; index++) {
      // Comparing the new maximum, not the entry, keeps the comparison out of the loop's chain.
      Vec<T> most = greater(of(At{index, width}), top.value);
      top = {most, most > top.value ? int(index) : top.index};
    }
    if (!RARELY(stage)) return top;
    ArgMax<T, Index> whole = top;
    stage->end_argmax(whole.value, whole.index);
    return whole;
  }

  template <int N, Unroll = Unroll::never, class Of>
  INLINE Terms<T, N> sum(Of of, bool = false, Index left_out = Index{} - 1) const {
    Tile<T> terms[N];
    auto find_terms = [&](int64_t start, int size) LAMBDA {
      for (int i = 0; i < size; i++) {
        At at = {start + i, width};
        Terms<T, N> found = of(at).unless(is_at(left_out, at) & (left_out >= 0));
#pragma GCC unroll 8
        for (int n = 0; n < N; n++) terms[n][i] = found[n];
      }
    };
    Terms<T, N> sums = {};
    if constexpr (tiled) {
      find_terms(0, int(length));
#pragma GCC unroll 8
      for (int n = 0; n < N; n++) sums.term[n] = sum_of_tile<T>(terms[n], int(length));
      return sums;
    } else {
      CompensatedSum<T> own[N][width];
      auto* totals = stage && stage->running ? stage->running->of : own;
      Span span = this->next_span(), segment = stage ? stage->segment : span;
      for (int64_t start = span.start; start < span.stop; start += longest_tiled_row) {
        int size = int(lesser<int64_t>(longest_tiled_row, span.stop - start));
        find_terms(start, size);
        for (int n = 0; n < N; n++) {
          add_as_along<T>(totals[n], start == segment.start, terms[n], size);
          if (start + size == segment.stop) sums.term[n] = fold_as_along<T>(totals[n]);
        }
      }
      return this->end_sums(sums);
    }
  }

  template <Unroll = Unroll::never, class Of>
  INLINE void fill(Slot slot, Of of, bool = false) const {
    Entries out = output(slot);
    for (auto [index, stop] = this->next_span(); index < stop; index++)
      out.write({index, width}, of(At{index, width}));
    out.flush();
    if (RARELY(stage)) stage->end_fill();
  }

 private:
  INLINE bool output_is_wide() const { return run.operands[Output].type == type_of<T>; }

  static INLINE Operand operand_of(const Base& rows, Slot slot) {
    if (!rows.has(slot)) return {nullptr, 0, 0, type_of<T>};
    Operand operand = rows.run.operands[slot];
    operand.data = rows.address(slot);
    return operand;
  }
  static INLINE Entries logits_of(const Base& rows, Slot slot) {
    Operand where = operand_of(rows, Where);
    return {operand_of(rows, slot), rows.length, rows.count, where.data ? &where : nullptr};
  }
};

}  // namespace
