// Each row's label, as a vector. With few classes, reading them one by one would take most of the
// time.
#pragma once

#include "kernels/rows.h"

namespace {

SLOT(Labels, "labels", row, integers, operand);

template <class T>
struct RowLabels {
  Mask<T> index;  // -1 for a label that is no class.
  Mask<T> ignored;

  template <class Rows>
  INLINE explicit RowLabels(const Rows& rows) : index(Mask<T>{} - 1), ignored{} {
    if (!rows.has(Labels)) return;
    const Operand& operand = rows.run.operands[Labels];
    int64_t ignore_index = rows.integer(IgnoreIndex, 0);
    bool may_ignore = rows.has(IgnoreIndex);
    if (rows.count == lanes<T> && operand.type == Type::i64 && operand.row_step == 8) {
      auto labels = read<Lanes<int64_t, T>>(rows.address(Labels));
      auto known = Lanes<uint64_t, T>(labels) < uint64_t(rows.length);
      index = __builtin_convertvector(labels | ~known, Mask<T>);
      if (may_ignore) ignored = __builtin_convertvector(labels == ignore_index, Mask<T>);
      return;
    }
    auto label = [&](int lane) LAMBDA { return rows.integer(Labels, 0, lane); };
    index = rows.template of_each_row<MaskLane<T>>([&](int lane) LAMBDA {
      return uint64_t(label(lane)) < uint64_t(rows.length) ? label(lane) : -1;
    });
    if (!may_ignore) return;
    ignored = rows.template of_each_row<MaskLane<T>>(
        [&](int lane) LAMBDA { return -int(label(lane) == ignore_index); });
  }

  // `of_class(i)` at each label, by trying every class. `otherwise` where there is none.
  template <class OfClass>
  INLINE Vec<T> select(int64_t length, OfClass of_class, Vec<T> otherwise) const {
    for (int i = 0; i < length; i++) otherwise = index == i ? of_class(i) : otherwise;
    return otherwise;
  }

  // NaN for a label that is no class.
  template <class Rows>
  INLINE Vec<T> logit(const Rows& rows) const {
    Vec<T> found = splat(not_a_number<T>);
    if (is_short(rows))
      return select(rows.length, [&](int i) LAMBDA { return rows.x({i, lanes<T>}); }, found);
    found = rows.of_each_row(
        [&](int lane) LAMBDA { return rows.logit(lane, greater<int64_t>(index[lane], 0)); });
    return index < 0 ? not_a_number<T> : found;
  }

  // Whether each lane is a row of so few classes that trying them all beats a gather.
  template <class Rows>
  static INLINE bool is_short(const Rows& rows) {
    return !same<typename Rows::Index, int64_t> && rows.length <= short_row;
  }
};

}  // namespace
