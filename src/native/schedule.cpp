#include "schedule.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

#include "threads.h"

namespace {

constexpr int64_t least_piece_cost = 32768;
constexpr int64_t row_overhead = 24, draw_cost = 512;
constexpr int64_t widest_vector = 16;

void require(bool condition) {
  if (!condition) throw std::invalid_argument("a kernel's operand does not fit the logits");
}

}  // namespace

Call::Call(const Array& logits, int axis) : axis_(axis), rank_(logits.rank - 1) {
  require(0 <= axis && axis < logits.rank);
  run_.options.length = logits.shape[axis];
  for (int at = rank_ - 1; at >= 0; at--) {
    shape_[at] = logits.shape[at + (at >= axis)];
    row_numbers_[at] = rows_;
    rows_ *= shape_[at];
  }
  require(rows_ > 0 && run_.options.length > 0);
  bind(Logits, logits);
}

void Call::bind(Slot slot, const Array& array) {
  if (array.rank <= rank_) {
    require(array.rank == rank_ || array.rank == 0);
    return bind_batch(slot, array, most_axes);
  }
  bind_per_row(slot, array, axis_, array.shape[axis_] == 1 ? 1 : run_.options.length);
}

void Call::bind_per_row(Slot slot, const Array& array, int axis, int64_t size) {
  require(array.rank == rank_ + 1 && array.shape[axis] == size);
  bind_batch(slot, array, axis);
  run_.operands[slot].step = size == 1 ? 0 : array.strides[axis];
}

void Call::bind_batch(Slot slot, const Array& array, int axis) {
  for (int at = 0; at < rank_; at++) {
    int own = at + (at >= axis);
    bool repeated = array.rank == 0 || array.shape[own] == 1;
    require(repeated || array.shape[own] == shape_[at]);
    strides_[slot][at] = repeated ? 0 : array.strides[own];
  }
  run_.operands[slot] = {array.data, 0, 0, array.type};
  bound_[bound_count_++] = slot;
}

void Call::bind(Slot slot, double number) {
  numbers_[slot].real = number;
  run_.operands[slot] = {reinterpret_cast<char*>(&numbers_[slot]), 0, 0, Type::f64};
}

void Call::bind(Slot slot, int64_t number) {
  numbers_[slot].integer = number;
  run_.operands[slot] = {reinterpret_cast<char*>(&numbers_[slot]), 0, 0, Type::i64};
}

int64_t Call::cost() const {
  return rows_ * (run_.options.length + row_overhead + run_.options.draws * draw_cost);
}

// Joins batch axes that every operand steps through evenly, and puts last the one to run along.
void Call::merge_axes() {
  auto for_strides = [&](auto change) {
    change(row_numbers_);
    for (int i = 0; i < bound_count_; i++) change(strides_[bound_[i]]);
  };
  int kept = 0;
  for (int at = 0; at < rank_; at++) {
    if (shape_[at] == 1) continue;
    bool even = kept > 0;
    for_strides(
        [&](int64_t* strides) { even = even && strides[kept - 1] == strides[at] * shape_[at]; });
    if (even) shape_[kept - 1] *= shape_[at];
    else shape_[kept++] = shape_[at];
    for_strides([&](int64_t* strides) { strides[kept - 1] = strides[at]; });
  }
  if (kept == 0) {
    shape_[kept++] = 1;
    for_strides([](int64_t* strides) { strides[0] = 0; });
  }
  rank_ = kept;
  int last = rank_ - 1;
  for (int at = 0; at < last; at++) {
    int64_t spacing = std::abs(strides_[Logits][at]);
    if (spacing && spacing < std::abs(strides_[Logits][last])) {
      std::swap(shape_[at], shape_[last]);
      for_strides([&](int64_t* strides) { std::swap(strides[at], strides[last]); });
    }
  }
  for (int i = 0; i < bound_count_; i++)
    run_.operands[bound_[i]].row_step = strides_[bound_[i]][last];
  run_.row_number_step = row_numbers_[last];
  const Operand& logits = run_.operands[Logits];
  run_.options.across =
      shape_[last] >= 4 && logits.row_step && std::abs(logits.row_step) < std::abs(logits.step);
}

void Call::run_rows(Kernel kernel, int64_t row, int64_t stop, Tally& tally) const {
  while (row < stop) {
    Run run = run_;
    run.tally = &tally;
    run.rows = std::min(stop - row, shape_[rank_ - 1] - row % shape_[rank_ - 1]);
    int64_t rest = row;
    for (int at = rank_ - 1; at >= 0 && rest; at--) {
      int64_t index = rest % shape_[at];
      rest /= shape_[at];
      run.first_row += index * row_numbers_[at];
      for (int i = 0; i < bound_count_; i++)
        run.operands[bound_[i]].data += index * strides_[bound_[i]][at];
    }
    kernel(run);
    row += run.rows;
  }
}

Tally Call::execute(Kernel kernel, int threads, bool with_openmp) {
  merge_axes();
  // The pieces depend on the shape alone, so the tally does not depend on the threads.
  int64_t wanted = std::clamp<int64_t>(cost() / least_piece_cost, 1, most_pieces);
  int64_t size = (rows_ + wanted - 1) / wanted;
  if (run_.options.across || size > widest_vector)
    size = (size + widest_vector - 1) / widest_vector * widest_vector;
  int pieces = int((rows_ + size - 1) / size);

  Tally tallies[most_pieces], all = {};
  auto run_piece = [&](int piece) {
    Tally tally = {};
    run_rows(kernel, piece * size, std::min(rows_, (piece + 1) * size), tally);
    tallies[piece] = tally;
  };
  if (pieces == 1) {
    run_piece(0);
  } else {
    auto call = [](void* context, int piece) {
      (*static_cast<decltype(run_piece)*>(context))(piece);
    };
    run_on_threads({call, &run_piece, pieces}, threads, with_openmp);
  }
  for (int piece = 0; piece < pieces; piece++) {
    all.log_prob += tallies[piece].log_prob;
    all.counted += tallies[piece].counted;
    all.bad_labels += tallies[piece].bad_labels;
    all.out_of_memory |= tallies[piece].out_of_memory;
  }
  return all;
}

void advise_huge_pages([[maybe_unused]] const Array& array) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t page = 1 << 21;
  int64_t bytes = 0;
  for (int axis = 0; axis < array.rank; axis++) {
    if (array.shape[axis] > 1) bytes = std::max(bytes, array.shape[axis] * array.strides[axis]);
  }
  if (bytes < int64_t(2 * page)) return;
  uintptr_t start = (uintptr_t(array.data) + page - 1) & -page,
            stop = (uintptr_t(array.data) + bytes) & -page;
  madvise(reinterpret_cast<void*>(start), stop - start, MADV_HUGEPAGE);
#endif
}
