// Repetition, presence and frequency penalties, and their gradient.
//
// A class that occurs in `tokens` or in `prompt` becomes x > 0 ? x / repetition : x * repetition.
// If it occurs n > 0 times in `tokens`, it then loses presence + n * frequency.
#include "kernels/family.h"
#include "kernels/tokens.h"

namespace {

SLOT(Prompt, "prompt", second_list, integers, operand);
SLOT(Repetition, "repetition", row, reals, operand);
SLOT(Presence, "presence", row, reals, operand);
SLOT(Frequency, "frequency", row, reals, operand);

// Appends the classes that a history names to `end`. Returns null if a token is no class.
template <class T>
OUTLINE int32_t* list_classes(const Rows<T, true> row, Slot slot, int64_t size, int32_t* end) {
  if (!row.has(slot)) return end;
  Operand tokens = row.run.operands[slot];
  const char* from = row.address(slot);
  bool may_ignore = row.has(IgnoreIndex);
  int64_t ignore_index = row.integer(IgnoreIndex, 0);
  for (int64_t i = 0; i < size; i++) {
    int64_t token = read_integer(tokens.type, from + i * tokens.step);
    if (may_ignore && token == ignore_index) continue;
    if (token < 0 || token >= row.length) return nullptr;
    *end++ = int32_t(token);
  }
  return end;
}

// Lists each class of either history once. For those alone, `counts` becomes 1 more than the count
// in `tokens`. Returns how many there are, or -1 if a token is no class.
template <class T>
OUTLINE int64_t count_tokens(const Rows<T, true> row, int32_t* classes, uint32_t* counts) {
  int32_t* middle = list_classes(row, Tokens, row.run.list_size, classes);
  int32_t* end = middle ? list_classes(row, Prompt, row.run.second_list_size, middle) : nullptr;
  if (!end) return -1;
  for (int32_t* at = classes; at < end; at++) counts[*at] = 0;
  int64_t distinct = 0;
  for (int32_t* at = classes; at < end; at++) {
    int32_t token = classes[distinct] = *at;
    bool is_new = counts[token] == 0;
    distinct += is_new, counts[token] += is_new + (at < middle);
  }
  return distinct;
}

// The gradient scales g as its logit was scaled, unless that is infinite.
template <bool IsGradient>
struct Penalise {
  static constexpr Slot result = IsGradient ? GradX : Output;

  template <class Row, class T = typename Row::Real>
  static void apply_to_all(const Run& run) {
    int64_t listed = run.list_size + run.second_list_size;
    Scratch scratch(listed * sizeof(int32_t) + run.length * sizeof(uint32_t));
    if ((run.tally->out_of_memory |= !scratch.data)) return;
    auto* classes = static_cast<int32_t*>(scratch.data);
    auto* counts = reinterpret_cast<uint32_t*>(classes + listed);
    Spare<T> spare;
    spare.row = nullptr;
    for (int64_t index = 0; index < run.rows; index++) {
      const Row row(run, index, &spare);
      T repetition = T(row.number(Repetition, 1));
      T presence = T(row.number(Presence, 0)), frequency = T(row.number(Frequency, 0));
      int64_t size = count_tokens(row.base(), classes, counts);
      if (size < 0 || repetition != repetition || presence != presence || frequency != frequency) {
        row.fill(result, [](At) LAMBDA { return splat(not_a_number<T>); });
        run.tally->suspect = true;
        continue;
      }
      if constexpr (IsGradient) row.fill(GradX, row.input(GradOutput));
      else
        row.template fill<Unroll::unless_masked>(Output, [&](At at) LAMBDA { return row.x(at); });
      // In vectors, since a branch on the sign would be mispredicted.
      for (int64_t start = 0; start < size; start += lanes<T>) {
        int count = int(lesser<int64_t>(lanes<T>, size - start));
        auto of_each_class = [&](auto of) LAMBDA {
          T values[lanes<T>] = {};
          for (int i = 0; i < count; i++) values[i] = of(classes[start + i]);
          return read<Vec<T>>(reinterpret_cast<char*>(values));
        };
        Vec<T> x = of_each_class([&](int32_t at) LAMBDA { return row.logit(0, at); }), value;
        if constexpr (IsGradient) {
          Vec<T> g = of_each_class([&](int32_t at) LAMBDA { return row.get(GradOutput, at)[0]; });
          value = x - x != 0 ? g : x > 0 ? g / repetition : g * repetition;
        } else {
          Vec<T> n = of_each_class([&](int32_t at) LAMBDA { return T(counts[at] - 1); });
          value =
              (x > 0 ? x / repetition : x * repetition) - (n > 0 ? presence + n * frequency : 0);
        }
        for (int i = 0; i < count; i++) row.overwrite(result, 0, classes[start + i], value[i]);
      }
    }
  }
};

}  // namespace

KERNELS(whole_rows<Penalise<false>, Tokens, Output>("penalise"),
        whole_rows<Penalise<true>, Tokens, GradOutput, GradX>("penalise_grad"));
