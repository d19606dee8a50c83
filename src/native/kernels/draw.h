// Sampling by the Gumbel-max trick, on the random stream that docs/sampling.md defines.
//
// With w exponential, -log w is Gumbel, so the argmax of z - log w is that of exp(z) / w. It is
// taken twice: over the blocks of a row, and then over the entries of the chosen block.
#pragma once

#include "kernels/filters.h"

namespace {

// Beside a high word, a seed or a step is only the low word.
SLOT(Seed, "seed", row, integers, operand);
SLOT(SeedHigh, "seed_high", row, integers, operand);
SLOT(Step, "step", row, integers, operand);
SLOT(StepHigh, "step_high", row, integers, operand);
SLOT(RowNumber, "row_number", row, integers, operand);
SLOT(NumberRows, "number_rows", numbering, integers, operand);
SLOT(Draws, "draws", list, integers, result);

constexpr int64_t no_draw = INT32_MIN;
constexpr int draw_cost = 512;  // A draw takes as long as a pass over so many entries.

template <class W>
struct Pair {
  W first, second;
};

// Threefry-2x32 with 20 rounds.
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

// A row's seed or step as two words. Returns false if it is negative.
template <class T>
OUTLINE bool read_words(const Rows<T, true> row, Slot slot, Slot high, Pair<uint32_t>& words) {
  bool is_u64 = row.has(slot) && row.run.operands[slot].type == Type::u64;
  int64_t value = is_u64 ? read<int64_t>(row.address(slot)) : row.integer(slot, 0);
  words = {uint32_t(value), uint32_t(row.integer(high, value >> 32))};
  return value >= 0 || is_u64 || row.has(high);
}

// Masses, and their positions in the random stream. Those of mass 0 cannot win and are left out.
struct Candidates {
  float* masses;
  uint32_t* positions;
  int64_t size = 0;

  // Both arrays need room for a spare vector.
  INLINE void add(Floats more, Words where) {
    unsigned bits = bits_at_least(more, splat(__FLT_DENORM_MIN__));
    pack<float>(reinterpret_cast<float*>(positions + size), Floats(where), bits);
    size = pack<float>(masses + size, more, bits) - masses;
  }

  // The first position with the largest mass / w.
  OUTLINE uint32_t gumbel_max(Pair<uint32_t> key, uint32_t level) const {
    if (size == 1) return read<uint32_t>(reinterpret_cast<const char*>(positions));
    Floats best = {};
    Words winners = {};
    const char* next = reinterpret_cast<const char*>(positions);
    each_vector(masses, size, [&](Floats mass) LAMBDA {
      Words where = read<Words>(next);
      Pair<Words> bits = threefry<Words>(key, {where, Words{} + level});
      Floats coarse = __builtin_convertvector(Mask<float>(bits.first >> 1), Floats);
      Floats fine = __builtin_convertvector(Mask<float>(bits.second >> 1), Floats);
      Floats uniform = lesser(coarse * 0x1p-31f + (fine + 0.5f) * 0x1p-62f, splat(1 - 0x1p-24f));
      Floats ratio = mass / -log1p_of<float>(-uniform);
      winners = ratio > best ? where : winners;
      best = greater(ratio, best);
      next += sizeof where;
    });
    return fold(best == max_of_lanes(best) ? winners : ~0u, lesser<Words>)[0];
  }
};

struct Draw {
  template <class Row, class T = typename Row::Real>
  static void apply_to_all(const Run& run) {
    int64_t room = FilterMemory<float>::padded((run.length + block_size - 1) / block_size);
    FilterMemory<T> memory(run, 2 * room * sizeof(float));
    if (memory.failed()) return;
    float* masses = static_cast<float*>(memory.extra);
    int64_t work = 0;
    for (int64_t index = 0; index < run.rows; index++) {
      const Row row(run, index);
      FilteredRow<Row> cut(row, memory, Filters::of(row), true);
      Candidates blocks = {masses, reinterpret_cast<uint32_t*>(masses + room)};
      if (!draw(cut, blocks, work)) return;
    }
  }

 private:
  // Returns false if the user has interrupted the call. `work` counts towards the next check.
  template <class Row, class T = typename Row::Real>
  static bool draw(const FilteredRow<Row>& cut, Candidates blocks, int64_t& work) {
    const Row& row = cut.row;
    Pair<uint32_t> seed, step;
    bool drawable = read_words(row.base(), Seed, SeedHigh, seed) &&
                    read_words(row.base(), Step, StepHigh, step) && !cut.has_nan &&
                    cut.row_max > -infinity<T>;
    auto number_of_row = uint32_t(row.has(NumberRows) ? row_number(row.address(NumberRows))
                                                      : row.integer(RowNumber, 0));

    int64_t drawn = drawable && cut.at_temperature_0() ? cut.last_tie : no_draw;
    T log_total = 0;
    if (drawable && !cut.at_temperature_0()) log_total = weigh_blocks(cut, blocks);
    Pair<uint32_t> key = blocks.size ? threefry<uint32_t>(seed, step) : Pair<uint32_t>{};
    float masses[block_size + lanes<float>];
    uint32_t positions[block_size + lanes<float>];
    Candidates entries = {masses, positions};
    work += row.length / 16;
    for (int64_t number = 0, loaded = -1; number < row.run.list_size; number++) {
      if (blocks.size) {
        auto draw_key = threefry<uint32_t>(key, {number_of_row, uint32_t(number)});
        int64_t start = int64_t(blocks.gumbel_max(draw_key, 0)) * block_size;
        if (start != loaded) weigh_entries(cut, loaded = start, entries);
        drawn = start + entries.gumbel_max(draw_key, 1);
      }
      row.run.tally->suspect |= drawn == no_draw;
      write_index(row.run.operands[Draws], row.address(Draws, number), drawn);
      if (row.has(LogProbs)) {
        Vec<T> logit = splat(drawn == no_draw ? not_a_number<T> : row.logit(0, drawn));
        row.put(LogProbs, cut.shift(logit) - log_total, number);
      }
      if (RARELY((work += blocks.size + block_size) > 1 << 20)) {
        if (work = 0; interrupted(row.run.threads)) return false;
      }
    }
    return true;
  }

  // Lists each block's mass. Returns log(sum(exp(z))) if the log-probabilities are wanted.
  template <class Row, class T = typename Row::Real>
  static OUTLINE T weigh_blocks(const FilteredRow<Row>& given, Candidates& blocks) {
    const FilteredRow<Row> cut = given;
    const Row row = cut.row;
    const Exp<T> exp(cut.shift.origin, cut.shift.scale);
    // The first maximum stays out of `others`, so that a log-probability near 0 is accurate.
    int64_t size = 0, first = row.has(LogProbs) ? cut.first_maximum() : -1;
    double others = 0;
    cut.each_block_from(cut.floor, true, [&](int64_t start) LAMBDA {
      int64_t stop = start + block_size;
      Vec<T> sum = {};
      if (!cut.filtered) {
        auto add = [&](At at) LAMBDA { row.x.prefetch(at), sum += exp(row.x(at)); };
        if (Row::dense && stop <= row.length && !RARELY(exp.rare() || row.x.where)) {
#pragma GCC unroll 4
          for (int i = 0; i < block_size; i += lanes<T>) add({start + i, lanes<T>});
        } else {
          row.each(add, start, stop);
        }
      } else {
        // Vectors with no survivor are dropped, without a branch that could be mispredicted.
        Vec<T> kept[block_size / lanes<T>];
        int count = 0;
        auto hold = [&](Vec<T> x) LAMBDA {
          kept[count] = x;
          count += bits_at_least(x, splat(-largest<T>)) != 0;
        };
        bool one_bound = stop <= cut.last_tie || (start > cut.last_tie && cut.floor < infinity<T>);
        if (one_bound) {
          T least = start > cut.last_tie ? cut.above_floor : cut.floor;
          auto filter = [&](At at) LAMBDA {
            Vec<T> x = row.x(at);
            hold((x < least) | (cut.shift(x) < cut.least_z) ? -infinity<T> : x);
          };
          row.each(filter, start, stop);
        } else {
          row.each([&](At at) LAMBDA { hold(cut.kept_logits(at)); }, start, stop);
        }
        for (int i = 0; i < count; i++) sum += exp(kept[i]);
      }
      T total = sum_of_lanes(sum)[0];
      others += start <= first && first < stop ? mass_beside(cut, exp, start, first) : total;
      float mass = blocks.masses[size] = float(total);
      blocks.positions[size] = uint32_t(start / block_size);
      size += mass > 0;
      return true;
    });
    blocks.size = size;
    return first < 0 ? 0 : T(__builtin_log1p(others / exp.unit[0]));
  }

  // The mass that is kept of a block, less that of its entry `left_out`.
  template <class Row, class T>
  static OUTLINE T mass_beside(const FilteredRow<Row>& cut, const Exp<T> exp, int64_t start,
                               int64_t left_out) {
    Vec<T> sum = {};
    auto add = [&](At at)
                   LAMBDA { sum += cut.row.is_at(left_out, at) ? 0 : exp(cut.kept_logits(at)); };
    cut.row.each(add, start, start + block_size);
    return sum_of_lanes(sum)[0];
  }

  template <class Row, class T = typename Row::Real>
  static OUTLINE void weigh_entries(const FilteredRow<Row>& cut, int64_t start,
                                    Candidates& entries) {
    const Exp<T> exp(cut.shift.origin, cut.shift.scale);
    float masses[block_size];
    auto weigh = [&](At at) LAMBDA {
      auto found = __builtin_convertvector(exp(cut.kept_logits(at)), Lanes<float, T>);
      memcpy(masses + (at.index - start), &found, sizeof found);
    };
    cut.row.each(weigh, start, start + block_size);
    Words positions = lane_numbers<uint32_t>();
    entries.size = 0;
    each_vector(masses, lesser<int64_t>(block_size, cut.row.length - start),
                [&](Floats mass) LAMBDA {
                  entries.add(mass, positions);
                  positions += lanes<float>;
                });
  }
};

}  // namespace
