// One call of a kernel: arrays of any rank and strides, cut into runs of rows.
#pragma once

#include <string_view>

#include "runtime/run.h"

constexpr int most_axes = 64;

struct Array {
  char* data;
  Type type;
  int rank;
  int64_t shape[most_axes], strides[most_axes];

  // The bytes that it spans, if it is dense.
  int64_t bytes() const;
};

// A call may also carry integer flags that only shape its results, such as a count of draws. So an
// unknown name is SlotCount if it `may_be_unknown`, and otherwise an error.
Slot find_slot(std::string_view name, bool may_be_unknown);

// Whatever does not fit throws std::invalid_argument.
class Call {
 public:
  Call(const Kernel& kernel, const Array& x, int64_t axis);
  Call(const Call&) = delete;

  // The array has the rank of x, of the batch shape, or 0. An operand's axes of size 1 broadcast.
  void bind(Slot slot, const Array& array);
  void bind(Slot slot, double number);
  void bind(Slot slot, int64_t number);

  // A measure of the time that the call takes, in entries.
  int64_t cost() const;
  bool can_use_threads() const;
  // Whether it can take far longer than a pass over x.
  bool can_run_long() const;

  void execute(Threads threads);

 private:
  void add(Slot slot, Operand operand, const Array* array, int axis);
  void check_type(Slot slot, Type type) const;
  void merge_axes();
  void put_closest_axis_last();
  int64_t rows_in_a_piece(int threads) const;
  Tally run_pieces(Threads threads);
  void run_rows(int64_t row, int64_t stop, Tally& tally) const;
  void write_loss(const Tally& tally) const;

  const Kernel& kernel_;
  Run run_;
  Type float_type_;  // That of the arithmetic.
  int axis_, rank_;  // `rank_` counts the batch axes.
  int bound_count_ = 0;
  Slot bound_[SlotCount];
  union {
    double real;
    int64_t integer;
  } numbers_[SlotCount];
  int64_t shape_[most_axes];
  int64_t strides_[most_axes][SlotCount];  // In the order of `bound_`, so x's come first.
  int64_t repeats_ = 1;  // The size of a batch axis after the others, which no run goes along.
};
