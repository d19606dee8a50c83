// Walking one row, with neighbouring entries in the lanes.
#pragma once

#include "kernels/rows.h"

namespace {

// Memory that a row may use.
template <class T>
struct Spare {
  T* row;                        // Room for the whole row, or null.
  Vec<T> constants[most_slots];  // What operands that are the same all along the row are read from.
};

// S is how adjacent logits are stored, or void for any type and spacing.
template <class T, class S>
struct Along : Rows<T, true> {
  using Base = Rows<T, true>;
  using Base::length, Base::run, Base::stage, Base::width;
  using Index = int64_t;
  static constexpr bool dense = !same<S, void>;

  // An operand or result with a value for each entry. Lanes past the end read as 0.
  struct Entries {
    char* data;
    int64_t step, row_step;
    Type type;
    bool mixed;

    INLINE bool is_half() const {
      return same<T, float> && (mixed || !same<S, T>) && type != Type::f32;
    }
    INLINE bool is_float16() const { return mixed ? type == Type::f16 : same<S, Float16>; }

    INLINE Vec<T> operator()(At at) const {
      const char* from = data + at.index * step;
      if constexpr (!dense) {
        if (step) return gather<T>(type, from, step, at.count);
      } else if constexpr (same<T, float>) {
        if (is_half())
          return is_float16() ? load<T, Float16>(from, at.count)
                              : load<T, BFloat16>(from, at.count);
      }
      return load<T, T>(from, at.count);
    }
    INLINE void write(At at, Vec<T> values) const {
      char* to = data + at.index * step;
      if constexpr (!dense) {
        return scatter<T>(type, to, step, values, at.count);
      } else if constexpr (same<T, float>) {
        if (is_half() && is_float16()) return store<T, Float16>(to, values, at.count);
        if (is_half()) return store<T, BFloat16>(to, values, at.count);
      }
      store<T, T>(to, values, at.count);
    }
    INLINE void flush() const {}

    // Lets memory deliver the next row while this one is computed on.
    INLINE void prefetch(At at) const {
      uintptr_t ahead = uintptr_t(data) + row_step + at.index * step;
      if constexpr (dense) __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    }
  };

  // Masked entries, and lanes past the end, are -inf.
  struct Logits {
    Entries entries;
    const char* where;
    int64_t where_step;

    INLINE Vec<T> operator()(At at) const {
      Vec<T> values;
      if constexpr (dense) {
        values =
            entries.mixed ? entries(at) : load<T, S>(entries.data + at.index * sizeof(S), at.count);
        if (RARELY(where))
          values = load_flags<T>(where + at.index * where_step, at.count) ? values : -infinity<T>;
      } else {
        values =
            gather<T>(entries.type, entries.data + at.index * entries.step, entries.step, at.count);
        if (where) {
          Mask<T> live = gather_flags<T>(where + at.index * where_step, where_step, at.count);
          values = live ? values : -infinity<T>;
        }
      }
      return at.count == width ? values : lane_numbers<T>() < T(at.count) ? values : -infinity<T>;
    }
    INLINE void prefetch(At at) const { entries.prefetch(at); }
  };

  Spare<T>* spare;
  Logits x;
  char* kept_data;

  INLINE Along(const Run& run, int64_t row, Spare<T>* spare = nullptr, Stage<T>* stage = nullptr)
      : Base(run, row, 1, stage),
        spare(spare),
        x(logits(X)),
        kept_data(output_can_keep(run) ? this->address(Output)
                  : spare              ? reinterpret_cast<char*>(spare->row)
                                       : nullptr) {}

  static INLINE bool output_can_keep(const Run& run) {
    return dense && has(run, Output) && run.operands[Output].type == type_of<T>;
  }

  // `mixed` is for a slot that holds logits.
  INLINE Entries output(Slot slot, bool mixed = false) const {
    if (!this->has(slot)) return {nullptr, 0, 0, type_of<T>, mixed};
    const Operand& operand = run.operands[slot];
    return {this->address(slot), operand.step, operand.row_step, operand.type, mixed};
  }
  INLINE Entries input(Slot slot, T otherwise = 0) const {
    Entries entries = output(slot);
    if (entries.step) return entries;
    Vec<T>& constant = spare->constants[slot];
    constant = this->has(slot) ? this->get(slot) : splat(otherwise);
    return {reinterpret_cast<char*>(&constant), 0, 0, type_of<T>, entries.mixed};
  }
  INLINE Logits logits(Slot slot) const {
    Entries entries = output(slot, slot != X);
    if (slot != X) return {entries, x.where, x.where_step};
    if constexpr (dense) entries.step = sizeof(S);
    if (!this->has(Where)) return {entries, nullptr, 0};
    const char* where = this->address(Where);
    if (run.operands[Where].step) return {entries, where, run.operands[Where].step};
    static constexpr char none[width] = {};  // One flag serves the whole row.
    return {entries, *where ? nullptr : none, 0};
  }

  INLINE At at(int64_t index) const { return {index, int(lesser<int64_t>(width, length - index))}; }
  INLINE Index index_of(Mask<T> indices) const { return indices[0]; }
  INLINE Mask<T> is_at(Index index, At at) const {
    return lane_numbers<T>() == T(index - at.index);
  }

  // One value an entry, held from one pass to the next.
  INLINE bool can_keep() const { return kept_data; }
  INLINE void keep(At at, Vec<T> values) const {
    char* to = kept_data + at.index * sizeof(T);
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(to) + 1024), 1);
    store<T, T>(to, values, at.count);
  }
  INLINE Vec<T> kept(At at) const { return load<T, T>(kept_data + at.index * sizeof(T), at.count); }

  template <class Visit>
  INLINE void each(Visit visit, int64_t index = 0, int64_t stop = INT64_MAX) const {
    stop = lesser(stop, length);
    for (; index + width <= stop; index += width) visit(At{index, width});
    if (index < stop) visit(At{index, int(stop - index)});
  }

  // The maximum in each lane, passing over NaN.
  template <class Of>
  INLINE Vec<T> maxima(const Of& of, int64_t index, int64_t stop) const {
    Vec<T> a = splat(-infinity<T>), b = a, c = a, d = a;
    for (stop = lesser(stop, length); dense && index + 4 * width <= stop; index += 4 * width) {
      a = greater(of({index, width}), a);
      b = greater(of({index + width, width}), b);
      c = greater(of({index + 2 * width, width}), c);
      d = greater(of({index + 3 * width, width}), d);
    }
    for (; index < stop; index += width) a = greater(of(at(index)), a);
    return greater(greater(a, b), greater(c, d));
  }

  template <class Of>
  INLINE ArgMax<T, Index> argmax(const Of& of) const {
    constexpr int stretch = 32 * width;
    auto [start, stop] = this->next_span();
    ArgMax<T, Index> top = {splat(-infinity<T>), start};
    for (; start < stop; start += stretch) {
      Vec<T> found = maxima(of, start, start + stretch);
      if (bits_at_least(top.value, found) != all_lanes<T>) top = {max_of_lanes(found), start};
    }
    for (; top.index < stop; top.index += width) {
      if (unsigned bits = bits_at_least(of(at(top.index)), top.value)) {
        top.index += __builtin_ctz(bits);
        break;
      }
    }
    if (!RARELY(stage)) return top;
    Vec<T> value = top.value;
    Mask<T> index = Mask<T>{} + MaskLane<T>(lesser(top.index, length));
    stage->end_argmax(value, index);
    return {value, index[0]};
  }

  // Terms must be 0 in lanes past the end. Those of the entry `left_out` are not added. `rare` says
  // that `of` takes a branch, which the unrolled loop then need not have.
  template <int N, Unroll Unrolling = Unroll::never, class Of>
  INLINE Terms<T, N> sum(Of of, bool rare = false, Index left_out = -1) const {
    CompensatedSum<T> totals[N] = {};
    auto add = [&](Terms<T, N> terms) LAMBDA {
#pragma GCC unroll 8
      for (int i = 0; i < N; i++) totals[i].add(terms[i]);
    };
    Span span = this->next_span();
    int64_t index = span.start;
    unrolled<Unrolling>(rare, [&](auto) LAMBDA {
      for (; index + 4 * width <= span.stop; index += 4 * width) {
        Terms<T, N> terms[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) terms[i] = of(At{index + i * width, width});
        if (RARELY(left_out >= 0 && uint64_t(left_out - index) < 4 * width)) {
#pragma GCC unroll 4
          for (int i = 0; i < 4; i++)
            terms[i] = terms[i].unless(is_at(left_out, {index + i * width, width}));
        }
        add((terms[0] + terms[1]) + (terms[2] + terms[3]));
      }
    });
    // The same additions, and then the last few vectors one by one.
    Terms<T, N> group[4];
    int64_t grouped = span.stop - span.stop % (4 * width);
    for (unsigned i = 0; index < span.stop; index += width, i = (i + 1) % 4) {
      Terms<T, N> terms = of(at(index));
      if (left_out >= 0) terms = terms.unless(is_at(left_out, {index, width}));
      if (index < grouped) {
        if (i < 3) {
          group[i] = terms;
          continue;
        }
        terms = (group[0] + group[1]) + (group[2] + terms);
      }
      add(terms);
    }
    Terms<T, N> sums;
#pragma GCC unroll 8
    for (int i = 0; i < N; i++) sums.term[i] = sum_of_lanes(totals[i].value());
    return this->end_sums(sums);
  }

  template <Unroll Unrolling = Unroll::never, class Of>
  INLINE void fill(Slot slot, Of of, bool rare = false) const {
    Entries out = output(slot);
    Span span = this->next_span();
    int64_t index = span.start;
    unrolled<Unrolling>(rare, [&](auto) LAMBDA {
      for (; index + 4 * width <= span.stop; index += 4 * width) {
        Vec<T> values[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) values[i] = of(At{index + i * width, width});
        write_four(out, index, values);
      }
    });
    for (; index < span.stop; index += width) out.write(at(index), of(at(index)));
    if (RARELY(stage)) stage->end_fill();
  }

 private:
  // `loop` is generic, so that it is compiled only where it is called.
  template <Unroll Unrolling, class Loop>
  INLINE void unrolled([[maybe_unused]] bool rare, [[maybe_unused]] Loop loop) const {
    if constexpr (dense && Unrolling == Unroll::always && same<T, float>) {
      if (!RARELY(rare)) unswitch(x.where, [&]() LAMBDA { loop(0); });
    } else if constexpr (dense && Unrolling != Unroll::never) {
      if (!RARELY(rare || x.where)) loop(0);
    }
  }

  static INLINE void write_four(const Entries& out, int64_t index, const Vec<T> (&values)[4]) {
    if constexpr (dense && !same<S, T>) {
      if (out.is_half()) {
        store_pair<T, S>(out.data + index * sizeof(S), values[0], values[1]);
        store_pair<T, S>(out.data + (index + 2 * width) * sizeof(S), values[2], values[3]);
        return;
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++)
      store<T, T>(out.data + (index + i * width) * sizeof(T), values[i], width);
  }
};

}  // namespace
