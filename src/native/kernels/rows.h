// There are two ways to walk rows with vectors, behind one interface, so that each kernel is
// written once. This is what they share.
//
// Along: the lanes are neighbouring entries of one row, and a per-row value fills every lane.
// Across: each lane is a row. It serves short rows, and rows that lie side by side in memory.
//
// A kernel is a series of passes over the entries: `argmax`, `sum` and `fill`. A row's length alone
// decides the order of its sums, so its bits do not depend on its layout, its batch or the threads.
#pragma once

#include "kernels/exp.h"
#include "kernels/stages.h"

namespace {

// A row of at most this many entries is summed in order.
constexpr int short_row = 32;

// Entries `index` to `index + count` of a row; for Across, entry `index` of each row.
struct At {
  int64_t index;
  int count;
};

// A row's maximum, and the index at which it first stands. NaN is passed over; the sums find it.
template <class T, class Index>
struct ArgMax {
  Vec<T> value;
  Index index;
};

// What an entry adds to each of N sums.
template <class T, int N>
struct Terms {
  Vec<T> term[N];

  INLINE Vec<T> operator[](int i) const { return term[i]; }
  INLINE Terms operator+(Terms other) const {
#pragma GCC unroll 8
    for (int i = 0; i < N; i++) other.term[i] += term[i];
    return other;
  }
  INLINE Terms unless(Mask<T> dropped) const {
    Terms rest;
#pragma GCC unroll 8
    for (int i = 0; i < N; i++) rest.term[i] = dropped ? 0 : term[i];
    return rest;
  }
};

// Unrolling lets the long chains of neighbouring vectors overlap. Each step costs build time.
enum class Unroll { never, unless_masked, always };

// The rows in hand, and their per-row operands.
template <class T, bool OneRow>
struct Rows {
  using Real = T;
  static constexpr int width = lanes<T>;
  const Run& run;
  int64_t first, length;
  int count;
  Stage<T>* stage;  // Null unless the passes are run one at a time.

  INLINE Rows(const Run& run, int64_t first, int count, Stage<T>* stage)
      : run(run), first(first), length(run.length), count(count), stage(stage) {}

  // What a function needs that visits no entries, and so is compiled once for all the walkers.
  INLINE Rows base() const { return *this; }

  INLINE bool has(Slot slot) const { return ::has(run, slot); }
  template <Slot... Any> INLINE bool has_any() const { return run.present & slots<Any...>; }

  // The slot must be present.
  INLINE char* address(Slot slot, int64_t index = 0, int lane = 0) const {
    const Operand& operand = run.operands[slot];
    return operand.data + (first + lane) * operand.row_step + index * operand.step;
  }
  INLINE double number(Slot slot, double otherwise, int lane = 0) const {
    if (!has(slot)) return otherwise;
    return read_as<double>(run.operands[slot].type, address(slot, 0, lane));
  }
  INLINE int64_t integer(Slot slot, int64_t otherwise, int lane = 0) const {
    return has(slot) ? read_integer(run.operands[slot].type, address(slot, 0, lane)) : otherwise;
  }

  template <class E = T, class OfRow>
  INLINE Vec<E> of_each_row(OfRow of_row) const {
    if constexpr (OneRow) return splat<E>(of_row(0));
    E values[width] = {};
    for (int lane = 0; lane < count; lane++) values[lane] = of_row(lane);
    return read<Vec<E>>(reinterpret_cast<char*>(values));
  }
  // Whether the rows' values make one vector as they lie.
  static INLINE bool is_adjacent(const Operand& operand) {
    return operand.type == type_of<T> && operand.row_step == sizeof(T);
  }
  // A per-row float, or 0 if it is absent.
  INLINE Vec<T> get(Slot slot, int64_t index = 0) const {
    if (!has(slot)) return Vec<T>{};
    const Operand& operand = run.operands[slot];
    if (OneRow || operand.row_step == 0)
      return splat(read_as<T>(operand.type, address(slot, index)));
    if (is_adjacent(operand)) return load<T, T>(address(slot, index), count);
    return gather<T>(operand.type, address(slot, index), operand.row_step, count);
  }
  INLINE void put(Slot slot, Vec<T> values, int64_t index = 0) const {
    if (!has(slot) || !settled()) return;
    if constexpr (OneRow) write_bytes(address(slot, index), T(values[0]), sizeof(T));
    else if (is_adjacent(run.operands[slot])) store<T, T>(address(slot, index), values, count);
    else scatter<T>(type_of<T>, address(slot, index), run.operands[slot].row_step, values, count);
  }
  INLINE Vec<T> scale() const {
    if (!has(Temperature)) return splat(T(1));
    auto of_row = [&](int lane) LAMBDA { return scale_of<T>(number(Temperature, 1, lane)); };
    return OneRow || run.operands[Temperature].row_step == 0 ? splat(of_row(0))
                                                             : of_each_row(of_row);
  }

  // One logit, which is -inf if it is masked.
  INLINE T logit(int lane, int64_t index) const {
    if (has(Where) && !*address(Where, index, lane)) return -infinity<T>;
    return read_as<T>(run.operands[X].type, address(X, index, lane));
  }
  INLINE void overwrite(Slot slot, int lane, int64_t index, T value) const {
    Type type = run.operands[slot].type;
    if (type == type_of<T>) write_bytes(address(slot, index, lane), value, sizeof value);
    else scatter<T>(type, address(slot, index, lane), 0, splat(value), 1);
  }

  // Says that a row may hold a bad value, which Python will then look for.
  INLINE void suspect() const { __atomic_store_n(&run.tally->suspect, true, __ATOMIC_RELAXED); }

  // Whether the passes so far have given the whole rows' results, which may then be written.
  INLINE bool settled() const { return !RARELY(stage) || stage->settled(); }
  // The entries that the next pass visits.
  INLINE Span next_span() const { return RARELY(stage) ? stage->next_span() : Span{0, length}; }

 protected:
  template <int N>
  INLINE Terms<T, N> end_sums(Terms<T, N> sums) const {
    static_assert(N <= most_sums);
    if (!RARELY(stage)) return sums;
    Terms<T, N> whole = sums;  // A copy, so that `sums` can stay in registers.
    stage->end_sums(whole.term, N);
    return whole;
  }
};

}  // namespace
