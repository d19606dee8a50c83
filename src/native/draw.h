// The draw, on the random stream that _primitives/draw.py defines.
#pragma once

#include "cut.h"

namespace {

constexpr int block = 256;
constexpr int64_t no_draw = INT32_MIN;

template <class W>
struct Pair {
  W first, second;
};

template <class W>
INLINE Pair<W> threefry(Pair<uint32_t> key, Pair<W> counter) {
  constexpr int rotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[3] = {key.first, key.second, key.first ^ key.second ^ 0x1BD11BDA};
  W a = counter.first + keys[0], b = counter.second + keys[1];
#pragma GCC unroll 5
  for (uint32_t group = 0; group < 5; group++) {
#pragma GCC unroll 4
    for (int bits : rotations[group % 2]) {
      a += b;
      b = (b << bits | b >> (32 - bits)) ^ a;
    }
    a += keys[(group + 1) % 3];
    b += keys[(group + 2) % 3] + group + 1;
  }
  return {a, b};
}

// The position of the largest mass / wait.
OUTLINE int64_t race(const float* masses, int64_t size, Pair<uint32_t> key, uint32_t level) {
  Floats best = {};
  Words winners = {}, positions = lane_numbers<uint32_t>();
  each_vector(masses, size, [&](Floats mass) LAMBDA {
    if (bits_at_least(mass, splat(Format<float>::tiny))) {
      Pair<Words> bits = threefry<Words>(key, {positions, Words{} + level});
      Floats coarse = __builtin_convertvector(Mask<float>(bits.first >> 1), Floats);
      Floats fine = __builtin_convertvector(Mask<float>(bits.second >> 1), Floats);
      Floats uniform = lesser(coarse * 0x1p-31f + (fine + 0.5f) * 0x1p-62f, splat(1 - 0x1p-24f));
      Floats pace = mass / -log1p_of<float>(-uniform);
      winners = pace > best ? positions : winners;
      best = greater(pace, best);
    }
    positions += lanes<float>;
  });
  return fold(best == fold(best, greater<Floats>) ? winners : ~0u, lesser<Words>)[0];
}

struct Draw {
  template <class Row, class T = typename Row::Real>
  static void apply_to_all(const Run& run) {
    Scratch<T> scratch;
    Scratch<float> totals;
    int64_t blocks = (run.options.length + block - 1) / block;
    if ((run.tally->out_of_memory |=
         !reserve_for_cut<Row>(run, scratch) || !totals.reserve(blocks)))
      return;
    for (int64_t index = 0; index < run.rows; index++) {
      Row row(run, index);
      draw(CutRow<Row>(row, scratch.data), totals.data, blocks);
    }
  }

 private:
  // Returns the sum of the blocks' masses.
  template <class Row, class T = typename Row::Real>
  static OUTLINE float weigh_blocks(const CutRow<Row>& cut, float* totals, int64_t blocks) {
    const Row row = cut.row;
    const Masses<T> masses(cut.shift.peak, cut.shift.scale);
    float all = 0;
    for (int64_t number = 0; number < blocks; number++) {
      int64_t start = number * block;
      Vec<T> sum = {};
      if (!cut.limited) {
        row.each(
            [&](At at) LAMBDA {
              row.prefetch(at);
              sum += masses(row.logits(at));
            },
            start, start + block);
      } else if (!bits_at_least(row.maxima(start, start + block), splat(cut.floor))) {
        // All of the block is cut.
      } else if (cut.simple(start, start + block)) {
        Vec<T> least = splat(cut.least_from(start));
        row.each(
            [&](At at) LAMBDA {
              Vec<T> x = row.logits(at);
              sum += x < least ? 0 : masses(x);
            },
            start, start + block);
      } else if (start <= cut.last_tie || cut.floor < cut.peak) {
        row.each([&](At at) LAMBDA { sum += masses(cut.kept_logits(at)); }, start, start + block);
      }
      all += totals[number] = float(fold(sum, [](Vec<T> a, Vec<T> b) LAMBDA { return a + b; })[0]);
    }
    return all;
  }

  template <class Row, class T = typename Row::Real>
  static void draw(const CutRow<Row>& cut, float* totals, int64_t blocks) {
    const Row& row = cut.row;
    const Run& run = row.run;
    auto word = [&](Slot slot) { return uint32_t(integer_at(run.operands[slot], row.first)); };
    auto key = threefry<uint32_t>({word(SeedLow), word(SeedHigh)}, {word(StepLow), word(StepHigh)});
    uint32_t row_number =
        run.options.seed_per_row ? 0 : uint32_t(run.first_row + row.first * run.row_number_step);

    bool drawable = !cut.found_nan && weigh_blocks(cut, totals, blocks) > 0;
    bool greedy = cut.greedy();
    int64_t drawn = !drawable ? no_draw : greedy ? cut.position_of_tie(1, cut.peak) : 0;
    const Masses<T> mass_of_logit(cut.shift.peak, cut.shift.scale);
    float masses[block];
    for (int64_t number = 0, loaded = -1; number < run.options.draws; number++) {
      if (drawable && !greedy) {
        auto draw_key = threefry<uint32_t>(key, {row_number, uint32_t(number)});
        int64_t start = blocks == 1 ? 0 : race(totals, blocks, draw_key, 0) * block;
        if (start != loaded) {
          row.each(
              [&](At at) LAMBDA {
                auto found =
                    __builtin_convertvector(mass_of_logit(cut.kept_logits(at)), Lanes<float, T>);
                memcpy(masses + (at.index - start), &found, sizeof found);
              },
              start, start + block);
          loaded = start;
        }
        drawn = start + race(masses, lesser<int64_t>(block, row.length - start), draw_key, 1);
      }
      memcpy(row.address(Out, number), &drawn, sizeof drawn);
    }
  }
};

}  // namespace
