// One call: arrays of any rank and strides, cut into runs of rows for the kernels.
#pragma once

#include "run.h"

constexpr int most_axes = 64;

struct Array {
  char* data;
  Type type;
  int rank;
  int64_t shape[most_axes], strides[most_axes];
};

class Call {
 public:
  Call(const Array& logits, int axis);
  Call(const Call&) = delete;

  // An array that broadcasts to the logits, or to one value a row with or without the axis.
  void bind(Slot slot, const Array& array);
  // An array of the batch shape followed by `size` values a row.
  void bind_per_row(Slot slot, const Array& array, int axis, int64_t size);
  void bind(Slot slot, double number);
  void bind(Slot slot, int64_t number);

  Type type(Slot slot) const { return run_.operands[slot].type; }
  Options& options() { return run_.options; }
  int axis() const { return axis_; }
  // A measure of the time that the call takes.
  int64_t cost() const;

  Tally execute(Kernel kernel, int threads, bool with_openmp);

 private:
  void bind_batch(Slot slot, const Array& array, int axis);
  void merge_axes();
  void run_rows(Kernel kernel, int64_t row, int64_t stop, Tally& tally) const;

  Run run_ = {};
  int axis_, rank_;  // `rank_` counts the batch axes.
  int64_t rows_ = 1;
  int64_t shape_[most_axes], row_numbers_[most_axes], strides_[SlotCount][most_axes];
  int bound_[SlotCount], bound_count_ = 0;
  union {
    double real;
    int64_t integer;
  } numbers_[SlotCount];
};

// Asks for huge pages, as NumPy does and torch does not. Page faults dominate a large output.
void advise_huge_pages(const Array& array);
