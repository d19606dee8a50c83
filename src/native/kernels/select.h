// Finding where a ranking is cut, by selection: no sort, and linear time on any input.
#pragma once

#include "kernels/exp.h"

namespace {

// Kept: values above `floor`, and the first `ties` that equal it.
template <class T>
struct Boundary {
  T floor;
  int64_t ties;
};

// Lanes past the end are NaN.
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

// A long sum moves to double precision after each segment of this many entries.
constexpr int64_t summed_at_once = 1 << 16;

template <class T>
OUTLINE double mass_of(const T* values, int64_t size, const Exp<T, true>& given) {
  Exp<T, true> exp = given;
  double mass = 0;
  for (int64_t start = 0; start < size; start += summed_at_once) {
    CompensatedSum<T> sum = {};
    each_vector(values + start, lesser(summed_at_once, size - start),
                [&](Vec<T> x) LAMBDA { sum.add(exp(greater(x, splat(-infinity<T>)))); });
    mass += sum.of_all_lanes();
  }
  return mass;
}

// Halfway between two floats in the order of their bits.
template <class T>
T halfway(T low, T high) {
  using Integer = MaskLane<T>;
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
// 1 with no `exp`. Both buffers need a spare vector at their end, and both are overwritten.
template <class T>
OUTLINE Boundary<T> select_prefix(T* values, T* spare, int64_t size, double target,
                                  const Exp<T, true>* exp) {
  T low = -infinity<T>, high = infinity<T>;
  Boundary<T> all_so_far = {infinity<T>, 0};
  bool shrinking = true;
  while (size) {
    auto sample = [&](int ninth) { return values[size * (2 * ninth + 1) / 18]; };
    auto of_three = [&](int first) {
      return median(sample(first), sample(first + 3), sample(first + 6));
    };
    // After a poor pivot, halve the range of floats instead. That happens at most 64 times.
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
    double weight = exp ? mass_of(spare, above, *exp) : double(above);
    if (above && weight >= target) {
      end = values, values = spare, spare = end;
      size = above, low = pivot;
    } else {
      // A halfway pivot can lie above the maximum, where there is no mass to ask for.
      double each = exp && equal ? (*exp)(pivots)[0] : 1;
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

}  // namespace
