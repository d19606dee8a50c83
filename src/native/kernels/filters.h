// The top-k, top-p and min-p filters.
//
// One read of the row finds the maximum of each block. After that, only the blocks that can hold a
// survivor are read again.
#pragma once

#include "kernels/along.h"
#include "kernels/select.h"
#include "kernels/sum_exp.h"

namespace {

SLOT(TopK, "top_k", row, integers, operand);
SLOT(TopP, "top_p", row, reals, operand);
SLOT(MinP, "min_p", row, reals, operand);
SLOT(Keep, "keep", entry, flags, result);
SLOT(Ranking, "tokens", ranking, integers, result);
SLOT(LogProbs, "log_probs", list, reals, result);

// Keeps a bound that was rounded to float32 from changing how many entries stay.
constexpr double mass_rtol = 0x1p-22;

// The random stream is defined on blocks of this size.
constexpr int block_size = 256;

struct Filters {
  int64_t top_k;
  double top_p, min_p;

  template <class Row>
  static INLINE Filters of(const Row& row) {
    return {row.integer(TopK, 0), row.number(TopP, 1), row.number(MinP, 0)};
  }
  // Python has made a float that is out of range NaN.
  INLINE bool is_bad() const { return top_k < -1 || top_p != top_p || min_p != min_p; }
};

// Working memory for the rows of one run.
template <class T>
struct FilterMemory {
  int64_t blocks, block_room, row_room;
  Scratch scratch;
  T *block_maxima, *values, *spare;
  void* extra;

  // Only a filter that ranks the entries needs room for them. Check `failed` before any use.
  FilterMemory(const Run& run, size_t extra_bytes = 0)
      : blocks((run.length + block_size - 1) / block_size),
        block_room(padded(blocks)),
        row_room(run.present & slots<TopK, TopP, Ranking> ? padded(run.length) : 0),
        scratch((block_room + 2 * row_room) * sizeof(T) + extra_bytes) {
    if ((run.tally->out_of_memory |= failed())) return;
    block_maxima = static_cast<T*>(scratch.data);
    values = block_maxima + block_room, spare = values + row_room, extra = spare + row_room;
  }
  bool failed() const { return !scratch.data; }
  static int64_t padded(int64_t size) { return (size / lanes<T> + 3) * lanes<T>; }
};

// One row with its filters applied.
template <class Row, class T = typename Row::Real>
struct FilteredRow {
  static constexpr int width = lanes<T>;
  const Row& row;
  const FilterMemory<T>& memory;
  Shift<T> shift;
  T row_max;
  bool has_nan;  // A bad setting counts too.
  bool filtered;
  // Kept: logits above `floor`, those equal to it up to `last_tie`, and no z below `least_z`.
  T floor = -infinity<T>, above_floor = floor, least_z = -infinity<T>;
  int64_t last_tie = INT64_MAX;

  // At temperature 0, `greedy` keeps the first maximum alone.
  OUTLINE FilteredRow(const Row& row, const FilterMemory<T>& memory, Filters filters, bool greedy)
      : row(row), memory(memory), shift(Vec<T>{}, row.scale()) {
    bool bad = filters.is_bad();
    if (bad) row.suspect();
    if (filters.top_k <= 0 || filters.top_k >= row.length) filters.top_k = 0;
    filtered = filters.top_k || filters.top_p < 1 || filters.min_p > 0;
    if (filters.min_p > 0) least_z = T(__builtin_log(filters.min_p) - mass_rtol);
    find_maxima();
    shift = Shift<T>(splat(row_max), shift.scale);
    has_nan |= bad || shift.scale[0] != shift.scale[0];
    if (row_max == -infinity<T> || has_nan) return;
    if (greedy && at_temperature_0()) cut_at({row_max, 1});
    else if (filters.top_k) cut_at(by_top_k(filters.top_k, filters.top_p));
    else if (filters.top_p < 1) cut_at(by_top_p(filters.top_p));
  }

  bool at_temperature_0() const { return shift.scale[0] == infinity<T>; }
  int64_t first_maximum() const { return position_of(row_max, 1); }
  bool keeps_all() const { return !filtered && !at_temperature_0(); }

  // -inf for what is cut. NaN stays.
  INLINE Vec<T> kept_logits(At at) const {
    Vec<T> x = row.x(at);
    T last_lane = T(lesser<int64_t>(greater<int64_t>(last_tie - at.index, -1), width));
    Vec<T> late = lane_numbers<T>() > last_lane ? x : not_a_number<T>;
    Vec<T> kept = x < floor ? -infinity<T> : x;
    kept = late == floor ? -infinity<T> : kept;
    return shift(x) < least_z ? -infinity<T> : kept;
  }

  // Calls `visit(start)` for each block that has a logit of at least `least` that min-p keeps,
  // until it returns false.
  template <class Visit>
  INLINE void each_block_from(T least, bool heed_min_p, Visit visit) const {
    const char* maxima = reinterpret_cast<const char*>(memory.block_maxima);
    for (int64_t first = 0; first < memory.blocks; first += width) {
      Vec<T> found = load<T, T>(maxima + first * sizeof(T), width);
      unsigned bits = bits_at_least(found, splat(greater(least, -largest<T>)));
      if (heed_min_p) bits &= bits_at_least(shift(found), splat(least_z));
      for (; bits; bits &= bits - 1) {
        if (!visit((first + __builtin_ctz(bits)) * block_size)) return;
      }
    }
  }

 private:
  // The sum of a row is NaN if any entry is, and rarely otherwise. So it is a cheap first test.
  INLINE void find_maxima() {
    const Row row = this->row;
    T* maxima = memory.block_maxima;
    Vec<T> all = splat(-infinity<T>), sum = {};
    for (int64_t start = 0; start < row.length; start += block_size) {
      Vec<T> found = splat(-infinity<T>);
      int64_t index = start, stop = lesser(start + block_size, row.length);
      for (; Row::dense && index + 4 * width <= stop; index += 4 * width) {
        Vec<T> a = row.x({index, width}), b = row.x({index + width, width});
        Vec<T> c = row.x({index + 2 * width, width}), d = row.x({index + 3 * width, width});
        found = greater(d, greater(c, greater(b, greater(a, found))));
        sum += (a + b) + (c + d);
      }
      for (; index < stop; index += width) {
        Vec<T> x = row.x(row.at(index));
        found = greater(x, found), sum += x;
      }
      all = greater(found, all);
      *maxima++ = max_of_lanes(found)[0];
    }
    store<T, T>(reinterpret_cast<char*>(maxima), splat(-infinity<T>), width);
    row_max = max_of_lanes(all)[0];
    has_nan = false;
    if (!RARELY(any<T>(sum != sum))) return;
    for (int64_t index = 0; index < row.length && !has_nan; index += width) {
      Vec<T> x = row.x(row.at(index));
      has_nan = any<T>(x != x);
    }
  }

  Boundary<T> by_top_k(int64_t top_k, double top_p) const {
    T *values = memory.values, *spare = memory.spare;
    int64_t size = collect(lower_bound(top_k), false);
    Boundary<T> boundary = select_prefix<T>(values, spare, size, double(top_k), nullptr);
    if (!(top_p < 1)) return boundary;
    // top-p then cuts the k survivors: those above the floor, and as many copies of it as are kept.
    size = collect(boundary.floor, true);
    for (int64_t tie = 0; tie < boundary.ties; tie++) values[size++] = boundary.floor;
    Exp<T, true> exp(splat(row_max), shift.scale);
    double target = top_p * (1 - mass_rtol) * mass_of(values, size, exp);
    return select_prefix(values, spare, size, target, &exp);
  }

  Boundary<T> by_top_p(double top_p) const {
    Exp<T, true> exp(splat(row_max), shift.scale);
    double total = total_mass(exp);
    // Entries lighter than this cannot together outweigh half of what may be left out.
    double light_z = __builtin_log((1 - top_p) * total / (2 * double(row.length) * exp.unit[0]));
    int64_t size = collect(T(row_max + light_z / shift.scale[0]), false);
    return select_prefix(memory.values, memory.spare, size, top_p * (1 - mass_rtol) * total, &exp);
  }

  void cut_at(Boundary<T> boundary) {
    floor = boundary.floor;
    above_floor = same<T, float> ? __builtin_nextafterf(floor, infinity<T>)
                                 : __builtin_nextafter(floor, infinity<T>);
    last_tie = boundary.ties ? position_of(floor, boundary.ties) : -1;
  }

  // A lower bound of the kth largest logit: the kth largest among the maxima of groups of entries.
  // The more groups there are, the tighter it is.
  OUTLINE T lower_bound(int64_t k) const {
    int64_t size = 0;
    if (4 * k <= 3 * memory.blocks) {
      size = memory.blocks;
      memcpy(memory.values, memory.block_maxima, size * sizeof(T));
    } else if (k < row.length / 64) {
      const Row row = this->row;
      for (int64_t start = 0; start < row.length; start += 16 * width, size += width) {
        Vec<T> found = row.maxima(row.x, start, start + 16 * width);
        memcpy(memory.values + size, &found, sizeof found);
      }
    } else {
      return -infinity<T>;
    }
    return select_prefix<T>(memory.values, memory.spare, size, double(k), nullptr).floor;
  }

  // Copies the live logits from `least` up, or those above it, to `memory.values`.
  OUTLINE int64_t collect(T least, bool strictly) const {
    const Row row = this->row;
    Vec<T> bound = splat(greater(least, -largest<T>));
    T* end = memory.values;
    each_block_from(least, false, [&](int64_t start) LAMBDA {
      auto copy = [&](At at) LAMBDA {
        Vec<T> x = row.x(at);
        end = pack<T>(end, x,
                      strictly ? ~bits_at_least(bound, x) & all_lanes<T> : bits_at_least(x, bound));
      };
      row.each(copy, start, start + block_size);
      return true;
    });
    return end - memory.values;
  }

  // The index at which `value` occurs for the `tie`th time, counting from 1.
  OUTLINE int64_t position_of(T value, int64_t tie) const {
    const Row row = this->row;
    Vec<T> wanted = splat(value);
    int64_t position = INT64_MAX;
    each_block_from(value, false, [&](int64_t start) LAMBDA {
      for (int64_t index = start; index < lesser(start + block_size, row.length); index += width) {
        Vec<T> x = row.x(row.at(index));
        unsigned bits = bits_at_least(x, wanted) & bits_at_least(wanted, x);
        if (int count = __builtin_popcount(bits); count < tie) {
          tie -= count;
          continue;
        }
        while (--tie) bits &= bits - 1;
        position = index + __builtin_ctz(bits);
        return false;
      }
      return true;
    });
    return position;
  }

  OUTLINE double total_mass(const Exp<T, true>& given) const {
    const Row row = this->row;
    Exp<T, true> exp = given;
    double mass = 0;
    for (int64_t index = 0; index < row.length;) {
      int64_t stop = lesser(index + summed_at_once, row.length);
      CompensatedSum<T> sum = {};
      unswitch(exp.rare() || row.x.where, [&]() LAMBDA {
        for (; index + 4 * width <= stop; index += 4 * width) {
          auto of = [&](int i) LAMBDA { return exp(row.x({index + i * width, width})); };
          row.x.prefetch({index, width}), row.x.prefetch({index + 2 * width, width});
          sum.add((of(0) + of(1)) + (of(2) + of(3)));
        }
      });
      for (; index < stop; index += width) sum.add(exp(row.x(row.at(index))));
      mass += sum.of_all_lanes();
    }
    return mass;
  }
};

// Whether each entry is live and passes the filters.
struct KeepMask {
  template <class Row, class T = typename Row::Real>
  static void apply_to_all(const Run& run) {
    FilterMemory<T> memory(run);
    if (memory.failed()) return;
    int64_t step = run.operands[Keep].step;
    for (int64_t index = 0; index < run.rows; index++) {
      const Row row(run, index);
      const auto cut = FilteredRow<Row>(row, memory, Filters::of(row), false);
      char* out = row.address(Keep);
      row.each([&](At at) LAMBDA {
        auto kept =
            __builtin_convertvector((cut.kept_logits(at) > -infinity<T>)&1, Lanes<uint8_t, T>);
        if (step == 1) return write_bytes(out + at.index, kept, at.count);
        copy_spaced<char>(out + at.index * step, step, reinterpret_cast<char*>(&kept), 1, at.count);
      });
    }
  }
};

// z where an entry passes the filters, and -inf elsewhere.
struct Filter {
  template <class Row, class T = typename Row::Real>
  static void apply_to_all(const Run& run) {
    FilterMemory<T> memory(run);
    if (memory.failed()) return;
    for (int64_t index = 0; index < run.rows; index++) {
      const Row row(run, index);
      const auto cut = FilteredRow<Row>(row, memory, Filters::of(row), true);
      const Shift<T> shift = cut.shift;  // A copy, which the stores cannot alias.
      auto shifted = [&](At at) LAMBDA { return row.x.prefetch(at), shift(row.x(at)); };
      auto kept = [&](At at) LAMBDA { return row.x.prefetch(at), shift(cut.kept_logits(at)); };
      if (cut.has_nan) row.fill(Output, [&](At) LAMBDA { return splat(not_a_number<T>); });
      else if (cut.keeps_all())
        row.template fill<Unroll::unless_masked>(Output, shifted, shift.any_saturated);
      else row.fill(Output, kept);
    }
  }
};

// z = (x - x[first maximum]) / T on what is kept. So grad_x is g / T there, and minus the sum of
// that at the first maximum. A saturated row passes no gradient.
struct FilterGrad {
  template <class Row, class T = typename Row::Real>
  static void apply_to_all(const Run& run) {
    FilterMemory<T> memory(run);
    if (memory.failed()) return;
    Spare<T> spare;
    spare.row = nullptr;
    for (int64_t index = 0; index < run.rows; index++) {
      const Row row(run, index, &spare);
      const auto cut = FilteredRow<Row>(row, memory, Filters::of(row), true);
      const auto g = row.input(GradOutput);
      bool constant = cut.row_max == -infinity<T> || cut.shift.any_saturated;
      int64_t first = constant || cut.has_nan ? -1 : cut.first_maximum();
      auto of = [&](At at) LAMBDA {
        if (RARELY(first < 0)) {
          T value = cut.has_nan ? not_a_number<T> : 0;
          return Gradient<T>{row.x(at) == -infinity<T> ? 0 : splat(value), Vec<T>{}};
        }
        Vec<T> z = cut.shift(cut.kept_logits(at));
        return Gradient<T>{(z == -infinity<T>) | row.is_at(first, at) ? 0 : g(at) * cut.shift.scale,
                           z};
      };
      put_gradients<Unroll::never>(row, of, false);
      if (first < 0 || !row.has(GradX)) continue;
      auto term = [&](At at) LAMBDA { return Terms<T, 1>{{of(at).grad_x}}; };
      row.overwrite(GradX, 0, first, 0 - row.template sum<1>(term)[0][0]);
    }
  }
};

INLINE void write_index(const Operand& operand, char* to, int64_t index) {
  if (operand.type == Type::i64) write_bytes(to, index, sizeof index);
  else write_bytes(to, int32_t(index), sizeof(int32_t));
}

}  // namespace
