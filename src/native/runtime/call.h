// One call of a kernel: arrays of any rank and strides, cut into runs of rows.
#pragma once

#include <string_view>

#include "runtime/instruction_sets.h"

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
// unknown name is `no_slot` if it `may_be_unknown`, and otherwise an error.
constexpr Slot no_slot = -1;
Slot find_slot(const Family& family, std::string_view name, bool may_be_unknown);

// Whether all of an array's floats lie from `least` to `most`, which NaN does not.
bool all_within(const Array& array, double least, double most);

// Whatever does not fit throws std::invalid_argument.
class Call {
 public:
  Call(FoundKernel found, const Array& x, int64_t axis);
  Call(const Call&) = delete;

  // An operand's axes of size 1 broadcast, and so do those that it lacks.
  void bind(Slot slot, const Array& array);
  void bind(Slot slot, double number);
  void bind(Slot slot, int64_t number);
  void bind(Slot slot, uint64_t number);

  // A measure of the time that the call takes, in entries.
  int64_t cost() const;
  bool can_use_threads() const;
  // Whether it can take far longer than a pass over x.
  bool can_run_long() const;

  // Returns whether a row may hold a bad value.
  bool execute(Threads threads);

 private:
  void add(Slot slot, Operand operand, const Array* array, int axis, int lacking = 0);
  void check_type(Slot slot, Type type) const;
  void merge_axes();
  void put_closest_axis_last();
  int64_t rows_in_a_piece(int threads) const;
  Tally run_pieces(Threads threads);
  void run_rows(int64_t row, int64_t stop, Tally& tally) const;
  [[noreturn]] void refuse(Slot slot, const char* reason) const;

  const Kernel& kernel_;
  Run run_;
  Type float_type_;  // That of the arithmetic.
  int axis_, rank_;  // `rank_` counts the batch axes.
  int bound_count_ = 0;
  bool has_list_ = false;
  Slot bound_[most_slots];
  union {
    double real;
    int64_t integer;
  } numbers_[most_slots];
  int64_t shape_[most_axes];
  int64_t strides_[most_axes][most_slots];  // In the order of `bound_`, so x's come first.
  int64_t repeats_ = 1;  // The size of a batch axis after the others, which no run goes along.
};
