// Picks the way to walk a run's rows, from their length, types and layout.
#pragma once

#include "kernels/across.h"
#include "kernels/along.h"

namespace {

// Side-by-side rows that are longer than this do not stay in the cache from one pass to the next.
constexpr int64_t longest_cached_across = 1024;

// Whether Along can load and store whole vectors of every array.
bool is_dense(const Run& run) {
  Type own = run.operands[X].type, wide = own == Type::f64 ? own : Type::f32;
  for (Slots left = run.along_rows; left; left &= left - 1) {
    Slot slot = __builtin_ctzll(left);
    const Operand& operand = run.operands[slot];
    const SlotInfo& info = run.info[slot];
    if (info.holds == Holds::flags && info.role == Role::result) continue;
    bool is_logits = slot == X || info.holds == Holds::logits;
    if (operand.step == 0 && info.role == Role::operand && !is_logits) continue;
    bool mixed = info.holds == Holds::logits && wide == Type::f32 && operand.type <= Type::f32;
    bool known = info.holds == Holds::flags || operand.type == own || operand.type == wide || mixed;
    if (!known || operand.step != size_of(operand.type)) return false;
  }
  return true;
}

// Calls `Kernel::apply_to_all<Row>(run)`, for a kernel that takes one row at a time.
template <class Kernel>
void along(const Run& run) {
  Type type = run.operands[X].type;
  bool dense = is_dense(run);
  if (type == Type::f64) {
    if (dense) Kernel::template apply_to_all<Along<double, double>>(run);
    else Kernel::template apply_to_all<Along<double, void>>(run);
  } else if (!dense) {
    Kernel::template apply_to_all<Along<float, void>>(run);
  } else if (type == Type::f32) {
    Kernel::template apply_to_all<Along<float, float>>(run);
  } else if (type == Type::f16) {
    Kernel::template apply_to_all<Along<float, Float16>>(run);
  } else {
    Kernel::template apply_to_all<Along<float, BFloat16>>(run);
  }
}

// A kernel whose `keeps` is true holds a value for each entry from one pass to the next.
template <class Kernel, class = void> constexpr bool keeps = false;
template <class Kernel> constexpr bool keeps<Kernel, decltype(void(Kernel::keeps))> = Kernel::keeps;

// One that is `light` does so little once a row that a tile's transposes would cost more.
template <class Kernel, class = void> constexpr bool light = false;
template <class Kernel> constexpr bool light<Kernel, decltype(void(Kernel::light))> = Kernel::light;

template <class Kernel>
struct RowByRow {
  template <class Row, class T = typename Row::Real>
  static void apply_to_all(const Run& run) {
    if (run.length > longest_whole_row) Panel<T>::apply_to_all(run, apply_to_rows<Row, T>, 1);
    else apply_to_rows<Row, T>(run, 0, run.rows, nullptr);
  }

  template <class Row, class T>
  static OUTLINE void apply_to_rows(const Run& run, int64_t first, int64_t stop, Stage<T>* stage) {
    // In a very long row, computing a value again is cheaper than fetching it back.
    bool needs_room = keeps<Kernel> && !stage && has(run, Output) && !Row::output_can_keep(run);
    Scratch room(needs_room ? run.length * sizeof(T) : 0);
    Spare<T> spare;
    spare.row = static_cast<T*>(room.data);
    for (int64_t row = first; row < stop; row++) Kernel::apply(Row(run, row, &spare, stage));
  }
};

template <class Kernel, class Walker, class T>
OUTLINE void apply_across(const Run& run, int64_t first, int64_t stop, Stage<T>* stage) {
  for (; first < stop; first += lanes<T>)
    Walker::template apply<Kernel>(run, first, int(lesser<int64_t>(lanes<T>, stop - first)), stage);
}

template <class Kernel, class T>
void either_way_in(const Run& run) {
  // Tiles share the work that is done once a row, which is most of a short row's.
  bool worth_tiles = run.across || (!light<Kernel> && 2 * run.rows >= lanes<T>);
  bool fills_tiles = run.length <= longest_tiled_row && worth_tiles;
  if (run.length <= short_row || fills_tiles)
    return apply_across<Kernel, Across<T, TiledEntries>, T>(run, 0, run.rows, nullptr);
  if (!run.across) return along<RowByRow<Kernel>>(run);
  ApplyToRows<T> apply = apply_across<Kernel, Across<T, SpacedEntries>, T>;
  if (run.length > (run.rows > lanes<T> ? longest_cached_across : longest_whole_row))
    Panel<T>::apply_to_all(run, apply, lanes<T>);
  else apply(run, 0, run.rows, nullptr);
}

// Calls `Kernel::apply(rows)`, for a kernel that is a series of passes.
template <class Kernel>
void either_way(const Run& run) {
  if (run.operands[X].type == Type::f64) either_way_in<Kernel, double>(run);
  else either_way_in<Kernel, float>(run);
}

}  // namespace
