#include "runtime/call.h"

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>

#include "runtime/float_mode.h"

namespace {

constexpr int64_t least_piece_cost = 32768;
constexpr int64_t row_overhead = 24, listed_cost = 16;
constexpr int64_t widest_vector = 16, widest_panel = 128, longest_repeated_row = 64;

int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

template <class T>
bool all_within(const Array& array, const char* from, int axis, T least, T most) {
  int64_t size = axis < array.rank ? array.shape[axis] : 1;
  int64_t step = axis < array.rank ? array.strides[axis] : 0;
  if (step == 0) size = std::min<int64_t>(size, 1);
  int good = 1;
  auto check = [&](int64_t offset) {
    T value;
    std::memcpy(&value, from + offset, sizeof value);
    good &= (value >= least) & (value <= most);
  };
  int64_t at = 0;
  if (axis + 1 < array.rank) {
    for (; at < size; at++) good &= all_within(array, from + at * step, axis + 1, least, most);
  } else if (step == sizeof(T)) {
    for (; at + 16 <= size; at += 16) {  // A fixed count, which the compiler vectorises.
      for (int i = 0; i < 16; i++) check((at + i) * sizeof(T));
    }
  }
  for (; at < size; at++) check(at * step);
  return good;
}

}  // namespace

bool all_within(const Array& given, double least, double most) {
  Array array;  // Without axes of size 1, so that the innermost loop is a long one.
  array.rank = 0;
  for (int axis = 0; axis < given.rank; axis++) {
    if (given.shape[axis] == 1) continue;
    array.shape[array.rank] = given.shape[axis], array.strides[array.rank++] = given.strides[axis];
  }
  if (given.type == Type::f64) return all_within<double>(array, given.data, 0, least, most);
  if (given.type != Type::f32) throw std::invalid_argument("within takes float32 or float64");
  return all_within<float>(array, given.data, 0, float(least), float(most));
}

int64_t Array::bytes() const {
  int64_t most = 0;
  for (int axis = 0; axis < rank; axis++) {
    if (shape[axis] > 1) most = std::max(most, shape[axis] * strides[axis]);
  }
  return most;
}

Slot find_slot(const Family& family, std::string_view name, bool may_be_unknown) {
  for (Slot slot = 0; slot < family.slot_count && !name.empty(); slot++) {
    const char* known = family.slots[slot].name;
    if (name[0] == known[0] && name == known) return slot;
  }
  if (may_be_unknown) return no_slot;
  throw std::invalid_argument("there is no slot named " + std::string(name));
}

void Call::refuse(Slot slot, const char* reason) const {
  throw std::invalid_argument(std::string("the kernel's ") + run_.info[slot].name + " " + reason);
}

Call::Call(FoundKernel found, const Array& x, int64_t axis)
    : kernel_(found.kernel),
      float_type_(x.type == Type::f64 ? Type::f64 : Type::f32),
      axis_(int(axis)),
      rank_(x.rank - 1) {
  run_.info = found.family.slots;
  if (axis < 0 || axis >= x.rank) refuse(X, "has no such axis");
  run_.present = run_.along_rows = 0, run_.rows = 1, run_.length = x.shape[axis],
  run_.list_size = run_.second_list_size = 0;
  if (run_.length < 1 || run_.length > INT32_MAX) refuse(X, "needs 1 to 2**31 - 1 entries a row");
  for (int at = 0; at < rank_; at++) run_.rows *= shape_[at] = x.shape[at + (at >= axis)];
  bind(X, x);
}

void Call::check_type(Slot slot, Type type) const {
  const SlotInfo& info = run_.info[slot];
  bool fits;
  if (info.holds == Holds::flags) {
    fits = type == Type::boolean;
  } else if (info.holds == Holds::integers) {
    fits =
        info.role == Role::operand ? type >= Type::boolean : type == Type::i64 || type == Type::i32;
  } else if (info.role == Role::operand) {
    fits = type <= Type::f64;
  } else {
    bool half_will_do = info.extent == Extent::entry && float_type_ == Type::f32;
    fits = type == float_type_ || (half_will_do && type <= Type::bf16);
  }
  if (!fits) refuse(slot, "has the wrong dtype");
}

void Call::bind(Slot slot, const Array& array) {
  const SlotInfo& info = run_.info[slot];
  check_type(slot, array.type);
  if (info.extent == Extent::numbering) refuse(slot, "must be a number");
  if (info.extent == Extent::call) {
    if (std::count(array.shape, array.shape + array.rank, 1) != array.rank)
      refuse(slot, "must be one value");
    return add(slot, {array.data, 0, 0, array.type}, nullptr, 0);
  }
  // The leading axes that it lacks, and whether it has the class axis. A vector of classes lies
  // along that axis, and so lacks the axes after it too.
  bool of_entries = info.extent == Extent::entry || info.extent == Extent::classes;
  bool of_batch = !of_entries && array.rank == rank_;
  int lacking = of_batch ? 0 : rank_ + 1 - array.rank;
  if (info.extent == Extent::classes && array.rank == 1) lacking = axis_;
  bool has_axis = !of_batch && lacking <= axis_;
  if (lacking < 0 || (lacking && info.role != Role::operand)) refuse(slot, "has the wrong rank");
  int64_t size = has_axis ? array.shape[axis_ - lacking] : 1, wanted = 1;
  if (of_entries) {
    wanted = size == 1 && info.role == Role::operand ? 1 : run_.length;
  } else if (info.extent == Extent::list || info.extent == Extent::ranking) {
    if (!std::exchange(has_list_, true)) run_.list_size = size;
    wanted = info.extent == Extent::list ? run_.list_size : std::min(run_.list_size, run_.length);
  } else if (info.extent == Extent::second_list) {
    wanted = run_.second_list_size = size;
  } else if (info.extent != Extent::row) {
    wanted = info.extent == Extent::stats ? kernel_.stats_size : info.columns;
  }
  if (size != wanted) refuse(slot, "has the wrong size on the axis");
  int64_t step = size > 1 ? array.strides[axis_ - lacking] : 0;
  add(slot, {array.data, step, 0, array.type}, &array, of_batch ? most_axes : axis_, lacking);
}

void Call::bind(Slot slot, double number) {
  const SlotInfo& info = run_.info[slot];
  if (info.holds != Holds::reals || info.role != Role::operand)
    refuse(slot, "cannot be this number");
  numbers_[slot].real = number;
  add(slot, {reinterpret_cast<char*>(&numbers_[slot]), 0, 0, Type::f64}, nullptr, 0);
}

void Call::bind(Slot slot, int64_t number) {
  const SlotInfo& info = run_.info[slot];
  if (info.holds != Holds::integers) return bind(slot, double(number));
  if (info.role != Role::operand || info.extent == Extent::list ||
      info.extent == Extent::second_list)
    refuse(slot, "must be an array");
  if (info.extent == Extent::numbering) {
    add(slot, {reinterpret_cast<char*>(numbering_start), 0, 0, Type::i64}, nullptr, 0);
    for (int64_t at = rank_ - 1, step = 1; at >= 0; step *= shape_[at--])
      strides_[at][bound_count_ - 1] = step;
    return;
  }
  numbers_[slot].integer = number;
  add(slot, {reinterpret_cast<char*>(&numbers_[slot]), 0, 0, Type::i64}, nullptr, 0);
}

void Call::bind(Slot slot, uint64_t number) {
  if (run_.info[slot].holds != Holds::integers) return bind(slot, double(number));
  bind(slot, int64_t(number));
  run_.operands[slot].type = Type::u64;
}

// With no array, every row has the same value.
void Call::add(Slot slot, Operand operand, const Array* array, int axis, int lacking) {
  if (has(run_, slot)) refuse(slot, "is given twice");
  for (int at = 0; at < rank_; at++) {
    int own = at + (at >= axis) - lacking;
    int64_t size = array && 0 <= own && own < array->rank ? array->shape[own] : 1;
    if (size != shape_[at] && (size != 1 || (array && run_.info[slot].role == Role::result)))
      refuse(slot, "does not fit the shape of x");
    strides_[at][bound_count_] = size == 1 ? 0 : array->strides[own];
  }
  run_.operands[slot] = operand;
  run_.present |= Slots(1) << slot;
  Extent extent = run_.info[slot].extent;
  run_.along_rows |= Slots(extent == Extent::entry || extent == Extent::classes) << slot;
  bound_[bound_count_++] = slot;
}

int64_t Call::cost() const {
  int64_t each_listed = kernel_.listed_cost ? kernel_.listed_cost : listed_cost;
  int64_t listed = run_.list_size + run_.second_list_size;
  return run_.rows * repeats_ * (run_.length + row_overhead + listed * each_listed);
}

bool Call::can_use_threads() const {
  if (run_.rows > 1) return cost() >= 2 * least_piece_cost;
  return kernel_.splits_rows && run_.length > longest_whole_row;
}

bool Call::can_run_long() const {
  return kernel_.listed_cost &&
         run_.rows * run_.list_size * (kernel_.listed_cost + run_.length / 128) > 1 << 26;
}

// Joins batch axes that every operand steps through evenly, and puts last the one to run along.
void Call::merge_axes() {
  int kept = 0;
  for (int at = 0; at < rank_; at++) {
    if (shape_[at] == 1) continue;
    bool even = kept > 0;
    for (int i = 0; even && i < bound_count_; i++)
      even = strides_[kept - 1][i] == strides_[at][i] * shape_[at];
    if (even) shape_[kept - 1] *= shape_[at];
    else shape_[kept++] = shape_[at];
    if (kept - 1 != at) std::copy_n(strides_[at], bound_count_, strides_[kept - 1]);
  }
  if (kept == 0) {
    shape_[kept++] = 1;
    std::fill_n(strides_[0], bound_count_, 0);
  }
  rank_ = kept;
  put_closest_axis_last();
  // So few short rows would leave most of a vector's lanes empty.
  if (rank_ > 1 && shape_[rank_ - 1] < widest_vector / 2 && run_.length <= longest_repeated_row) {
    repeats_ = shape_[--rank_], run_.rows /= repeats_;
    put_closest_axis_last();
  }
  int last = rank_ - 1;
  for (int i = 0; i < bound_count_; i++) run_.operands[bound_[i]].row_step = strides_[last][i];
  const Operand& x = run_.operands[X];
  run_.across = shape_[last] >= 4 && x.row_step && std::abs(x.row_step) < std::abs(x.step);
}

void Call::put_closest_axis_last() {
  int last = rank_ - 1;
  for (int at = 0; at < last; at++) {
    int64_t spacing = std::abs(strides_[at][0]);
    if (spacing && spacing < std::abs(strides_[last][0])) {
      std::swap(shape_[at], shape_[last]);
      std::swap_ranges(strides_[at], strides_[at] + bound_count_, strides_[last]);
    }
  }
}

void Call::run_rows(int64_t row, int64_t stop, Tally& tally) const {
  Run run;
  std::memcpy(&run, &run_, offsetof(Run, tally));
  run.tally = &tally;
  for (; row < stop; row += run.rows) {
    for (int i = 0; i < bound_count_; i++) run.operands[bound_[i]] = run_.operands[bound_[i]];
    run.rows = std::min(stop - row, shape_[rank_ - 1] - row % shape_[rank_ - 1]);
    int64_t rest = row;
    for (int at = rank_ - 1; at >= 0 && rest; at--) {
      int64_t index = rest % shape_[at];
      rest /= shape_[at];
      for (int i = 0; i < bound_count_; i++)
        run.operands[bound_[i]].data += index * strides_[at][i];
    }
    kernel_.run(run);
    for (int64_t repeat = 1; repeat < repeats_; repeat++) {
      for (int i = 0; i < bound_count_; i++) run.operands[bound_[i]].data += strides_[rank_][i];
      kernel_.run(run);
    }
  }
}

int64_t Call::rows_in_a_piece(int threads) const {
  int64_t wanted = std::clamp<int64_t>(cost() / least_piece_cost, 1, most_pieces);
  int64_t size = (run_.rows + wanted - 1) / wanted;
  // Rows that lie side by side share pages, so a piece takes many. The pieces of a loss depend on
  // the shape alone, or its sum would depend on the threads.
  if (run_.across && !kernel_.finish)
    size = std::max(size, std::min(widest_panel, run_.rows / threads));
  return run_.across || size > widest_vector ? round_up(size, widest_vector) : size;
}

Tally Call::run_pieces(Threads threads) {
  int64_t size = rows_in_a_piece(threads.count);
  int pieces = int((run_.rows + size - 1) / size);
  // With too few long rows to share out evenly, all of the threads work on each in turn.
  run_.threads = threads;
  bool split = kernel_.splits_rows && run_.length > longest_whole_row &&
               pieces < 4 * threads.count && pieces % threads.count != 0;
  (split ? threads : run_.threads).count = 1;

  Tally tallies[most_pieces], all = {};
  auto run_piece = [&](int piece) {
    Tally tally = {};
    if (!interrupted(threads))
      run_rows(piece * size, std::min(run_.rows, (piece + 1) * size), tally);
    tallies[piece] = tally;
  };
  if (pieces == 1) {
    run_piece(0);
  } else {
    auto call = [](void* context, int piece) {
      (*static_cast<decltype(run_piece)*>(context))(piece);
    };
    run_on_threads({call, &run_piece, pieces}, threads);
  }
  for (int piece = 0; piece < pieces; piece++) {
    for (size_t i = 0; i < std::size(all.sums); i++) all.sums[i] += tallies[piece].sums[i];
    all.suspect |= tallies[piece].suspect;
    all.out_of_memory |= tallies[piece].out_of_memory;
  }
  return all;
}

bool Call::execute(Threads threads) {
  if (Slots missing = kernel_.needs & ~run_.present) refuse(__builtin_ctzll(missing), "is missing");
  DefaultFloatMode mode;
  return [&]() __attribute__((noinline)) {
    Tally tally = {};
    if (run_.rows) merge_axes(), tally = run_pieces(threads);
    if (tally.out_of_memory) throw std::bad_alloc();
    run_.tally = &tally;
    if (kernel_.finish) kernel_.finish(run_);
    run_.tally = nullptr;
    return tally.suspect;
  }();
}
