// Finding where a row's ranking is cut, by selection: no sort, and linear time on any input.
#pragma once

#include "rows.h"

namespace {

constexpr double slack = 0x1p-22;

// Kept: logits above `floor`, the first `ties` equal to it, and of those the ones that min-p keeps.
template <class T>
struct Boundary {
  T floor;
  int64_t ties;
};

template <class T, class Visit>
INLINE void each_vector(const T* values, int64_t size, Visit visit) {
  constexpr int width = lanes<T>;
  const char* bytes = reinterpret_cast<const char*>(values);
  int64_t index = 0;
  for (; index + width <= size; index += width) visit(load<T, T>(bytes + index * sizeof(T), width));
  if (int rest = int(size - index)) {
    visit(lane_numbers<T>() < T(rest) ? load<T, T>(bytes + index * sizeof(T), rest)
                                      : not_a_number<T>);
  }
}

template <class T>
OUTLINE double mass_of(const T* values, int64_t size, const Masses<T, true>& given) {
  Masses<T, true> masses = given;
  Total<T> total;
  each_vector(values, size,
              [&](Vec<T> x) LAMBDA { total.add(masses(greater(x, splat(-infinity<T>)))); });
  return total.of_all_lanes();
}

// Halfway between two floats in the order of their bits.
template <class T>
T halfway(T low, T high) {
  using Integer = decltype(+Mask<T>{}[0]);
  constexpr Integer size_bits = Integer(~uint64_t(0) >> (65 - 8 * sizeof(T)));
  auto flip = [](Integer bits) { return bits < 0 ? bits ^ size_bits : bits; };
  Integer a = flip(read<Integer>(reinterpret_cast<char*>(&low)));
  Integer b = flip(read<Integer>(reinterpret_cast<char*>(&high)));
  Integer middle = flip((a >> 1) + (b >> 1) + (a & b & 1));
  return read<T>(reinterpret_cast<char*>(&middle));
}

template <class T>
INLINE T median(T a, T b, T c) {
  return greater(lesser(a, b), lesser(greater(a, b), c));
}

// The shortest prefix of the ranked `values` whose weight reaches `target`. A weight is a mass, or
// 1 with no `masses`. Both buffers need a spare vector at their end, and both are overwritten.
template <class T>
OUTLINE Boundary<T> select(T* values, T* spare, int64_t size, double target,
                           const Masses<T, true>* masses) {
  T low = -infinity<T>, high = infinity<T>;
  Boundary<T> all_so_far = {infinity<T>, 0};
  bool shrinking = true;
  while (size) {
    auto sample = [&](int ninth) { return values[size * (2 * ninth + 1) / 18]; };
    auto of_three = [&](int first) {
      return median(sample(first), sample(first + 3), sample(first + 6));
    };
    // After a poor pivot, halve the range of floats instead, which cannot happen more than 64
    // times.
    T pivot = shrinking ? median(of_three(0), of_three(1), of_three(2)) : halfway(low, high);
    Vec<T> pivots = splat(pivot);
    T* end = spare;
    int64_t equal = 0, before = size;
    each_vector(values, size, [&](Vec<T> x) LAMBDA {
      unsigned at_least = bits_at_least(x, pivots), at_most = bits_at_least(pivots, x);
      end = pack<T>(end, x, at_least & ~at_most);
      equal += __builtin_popcount(at_least & at_most);
    });
    int64_t above = end - spare;
    double weight = masses ? mass_of(spare, above, *masses) : double(above);
    if (above && weight >= target) {
      end = values, values = spare, spare = end;
      size = above, low = pivot;
    } else {
      // A halfway pivot can lie above the peak, where there is no mass to ask for.
      double each = masses && equal ? (*masses)(pivots)[0] : 1;
      target -= weight;
      if (equal && each * equal >= target) {
        int64_t ties = target > 0 ? int64_t(target / each) : 0;
        return {pivot, lesser(equal, greater<int64_t>(1, ties + (each * ties < target)))};
      }
      target -= each * equal;
      if (equal || above) all_so_far = {pivot, equal};
      end = values;
      each_vector(values, size, [&](Vec<T> x) LAMBDA {
        end = pack<T>(end, x, bits_at_least(pivots, x) & ~bits_at_least(x, pivots));
      });
      size = end - values, high = pivot;
    }
    shrinking = !shrinking || size <= before - before / 8;
  }
  return all_so_far;
}

// One row with its limits applied.
template <class Row, class T = typename Row::Real>
struct CutRow {
  static constexpr int width = lanes<T>, group = 16 * width;
  const Row& row;
  Shift<T> shift;
  T peak, floor = -infinity<T>, above_floor = floor, least_shifted = -infinity<T>;
  int64_t last_tie = INT64_MAX;
  bool limited = false, found_nan = false;

  static int64_t scratch_size(int64_t length) { return 2 * (length + 2 * width); }

  CutRow(const Row& row, T* scratch) : row(row), shift(Vec<T>{}, row.scale()) {
    const Operand* operands = row.run.operands;
    int64_t entries = row.has(Entries) ? integer_at(operands[Entries], row.first) : 0;
    double mass = row.has(Mass) ? number_at(operands[Mass], row.first) : 1;
    double ratio = row.has(Ratio) ? number_at(operands[Ratio], row.first) : 0;
    if (entries <= 0 || entries >= row.length) entries = 0;
    limited = entries || mass < 1 || ratio > 0;
    if (ratio > 0) least_shifted = T(__builtin_log(ratio) - slack);
    T *values = scratch, *spare = scratch ? scratch + scratch_size(row.length) / 2 : nullptr;

    T lowest = -infinity<T>;
    if (entries && entries < row.length / 64) lowest = bound_by_groups(values, spare, entries);
    else peak = row.maximum()[0];
    shift = Shift<T>(splat(peak), shift.scale);
    found_nan = shift.scale[0] != shift.scale[0];
    if (peak == -infinity<T> || found_nan || !(entries || mass < 1)) return;

    Masses<T, true> masses(splat(peak), shift.scale);
    Boundary<T> boundary;
    if (entries) {
      int64_t size = collect(values, lowest, true);
      if (found_nan) return;
      boundary = select<T>(values, spare, size, double(entries), nullptr);
      if (mass < 1) {
        // Entries above the floor are all among the first `entries`; copies stand for the ties.
        size = collect(values, boundary.floor, true, true);
        for (int64_t tie = 0; tie < boundary.ties; tie++) values[size++] = boundary.floor;
        boundary = select(values, spare, size, mass * (1 - slack) * mass_of(values, size, masses),
                          &masses);
      }
    } else {
      double total = total_mass(masses);
      if ((found_nan = total != total)) return;
      // Entries lighter than this cannot together outweigh half of what may be left out.
      double light = __builtin_log((1 - mass) * total / (2 * double(row.length) * masses.unit[0])) /
                     shift.scale[0];
      int64_t size = collect(values, T(peak + light), total < 2 * masses.unit[0]);
      boundary = select(values, spare, size, mass * (1 - slack) * total, &masses);
    }
    floor = boundary.floor;
    above_floor =
        same<T, float> ? __builtin_nextafterf(floor, peak) : __builtin_nextafter(floor, peak);
    last_tie = position_of_tie(boundary.ties, floor);
  }

  bool greedy() const { return shift.scale[0] == infinity<T>; }

  // -inf for what is cut. NaN stays.
  INLINE Vec<T> kept_logits(At at) const {
    Vec<T> x = row.logits(at);
    T last_lane = T(lesser<int64_t>(greater<int64_t>(last_tie - at.index, -1), width));
    Vec<T> late = lane_numbers<T>() > last_lane ? x : not_a_number<T>;
    Vec<T> kept = x < floor ? -infinity<T> : x;
    kept = late == floor ? -infinity<T> : kept;
    return shift(x) < least_shifted ? -infinity<T> : kept;
  }

  // Whether one comparison decides the entries from `start` to `stop`: that with
  // `least_from(start)`.
  bool simple(int64_t start, int64_t stop) const {
    return least_shifted == -infinity<T> &&
           (stop <= last_tie || (start > last_tie && floor < peak));
  }
  T least_from(int64_t start) const { return start > last_tie ? above_floor : floor; }

  int64_t position_of_tie(int64_t tie, T value) const {
    if (tie == 0) return -1;
    Row row = this->row;
    Vec<T> wanted = splat(value);
    int64_t index = 0;
    for (; index + group <= row.length; index += group) {
      Mask<T> counts = {};
      row.each([&](At at) LAMBDA { counts -= row.logits(at) == wanted; }, index, index + group);
      int64_t count = fold(counts, [](Mask<T> a, Mask<T> b) LAMBDA { return a + b; })[0];
      if (count >= tie) break;
      tie -= count;
    }
    for (; index < row.length; index += width) {
      Vec<T> x =
          index + width <= row.length ? row.logits({index, width}) : row.logits(row.at(index));
      unsigned bits = bits_at_least(x, wanted) & bits_at_least(wanted, x);
      if (!bits) continue;
      if (int count = __builtin_popcount(bits); count < tie) {
        tie -= count;
        continue;
      }
      while (--tie) bits &= bits - 1;
      return index + __builtin_ctz(bits);
    }
    return INT64_MAX;
  }

 private:
  // The kth largest of the maxima of small groups is at most the kth largest logit, and near it.
  OUTLINE T bound_by_groups(T* maxima, T* spare, int64_t entries) {
    Row row = this->row;
    Vec<T> largest = splat(-infinity<T>);
    int64_t size = 0,
            span = group * greater<int64_t>(1, lesser<int64_t>(8, row.length / (256 * entries)));
    for (int64_t start = 0; start < row.length; start += span, size += width) {
      Vec<T> found = row.maxima(start, start + span);
      memcpy(maxima + size, &found, sizeof found);
      largest = greater(found, largest);
    }
    peak = fold(largest, greater<Vec<T>>)[0];
    return select<T>(maxima, spare, size, double(entries), nullptr).floor;
  }

  // Copies the logits from `lowest` up, or above it, and notes any NaN. Skipping the vectors with
  // none pays only if they are `sparse`; otherwise the branch is mispredicted.
  OUTLINE int64_t collect(T* values, T lowest, bool sparse, bool strictly = false) {
    Row row = this->row;
    Vec<T> bound = splat(lowest);
    T* end = values;
    unsigned ordered = all_lanes<T>;
    row.each([&](At at) LAMBDA {
      row.prefetch(at);
      Vec<T> x = row.logits(at);
      unsigned at_least = bits_at_least(x, bound), at_most = bits_at_least(bound, x);
      ordered &= at_least | at_most;
      unsigned wanted =
          (strictly ? at_least & ~at_most : at_least) & (all_lanes<T> >> (width - at.count));
      if (!sparse || wanted) end = pack<T>(end, x, wanted);
    });
    found_nan = ordered != all_lanes<T>;
    return end - values;
  }

  OUTLINE double total_mass(const Masses<T, true>& given) const {
    Row row = this->row;
    Masses<T, true> masses = given;
    Total<T> total;
    int64_t index = 0;
    for (; index + 4 * width <= row.length; index += 4 * width) {
      auto mass = [&](int i) LAMBDA { return masses(row.logits({index + i * width, width})); };
      row.prefetch({index, width}), row.prefetch({index + 2 * width, width});
      total.add((mass(0) + mass(1)) + (mass(2) + mass(3)));
    }
    row.each([&](At at) LAMBDA { total.add(masses(row.logits(at))); }, index);
    return total.of_all_lanes();
  }
};

template <class Row, class T>
bool reserve_for_cut(const Run& run, Scratch<T>& scratch) {
  bool ranked =
      run.operands[Entries].type != Type::absent || run.operands[Mass].type != Type::absent;
  return !ranked || scratch.reserve(CutRow<Row>::scratch_size(run.options.length));
}

// Fills booleans with what is kept, or floats with the shifted logits that are.
struct Cut {
  template <class Row, class T = typename Row::Real>
  static void apply_to_all(const Run& run) {
    Scratch<T> scratch;
    if ((run.tally->out_of_memory |= !reserve_for_cut<Row>(run, scratch))) return;
    for (int64_t index = 0; index < run.rows; index++) {
      Row row(run, index);
      CutRow<Row> cut(row, scratch.data);
      if (run.operands[Out].type == Type::boolean) write_flags(cut);
      else write_shifted(cut);
    }
  }

 private:
  template <class Row, class T = typename Row::Real>
  static void write_flags(const CutRow<Row> cut) {
    const Row row = cut.row;
    int64_t step = row.run.operands[Out].step;
    row.each([&](At at) LAMBDA {
      auto kept =
          __builtin_convertvector((cut.kept_logits(at) > -infinity<T>)&1, Lanes<uint8_t, T>);
      if (step == 1) write_bytes(row.out + at.index, kept, at.count);
      else
        copy_spaced<char>(row.out + at.index * step, step, reinterpret_cast<char*>(&kept), 1,
                          at.count);
    });
  }

  template <class Row, class T = typename Row::Real>
  static void write_shifted(CutRow<Row> cut) {
    const Row row = cut.row;
    if (cut.greedy()) cut.floor = cut.peak, cut.last_tie = cut.position_of_tie(1, cut.peak);
    Vec<T> nan_or_zero = {};
    row.each([&](At at) LAMBDA {
      Vec<T> shifted = cut.shift(cut.kept_logits(at));
      nan_or_zero = shifted == shifted ? nan_or_zero : shifted;
      row.write(at, shifted);
    });
    if (cut.found_nan || bits_at_least(nan_or_zero, Vec<T>{}) != all_lanes<T>) {
      row.each([&](At at) LAMBDA { row.write(at, splat(not_a_number<T>)); });
    }
  }
};

}  // namespace
