// Repetition, presence and frequency penalties. A class that occurs n > 0 times in `tokens` becomes
//
//   (x > 0 ? x / repetition : x * repetition) - (presence + n * frequency).
#include "kernels/family.h"
#include "kernels/tokens.h"

namespace {

SLOT(Repetition, "repetition", row, reals, operand);
SLOT(Presence, "presence", row, reals, operand);
SLOT(Frequency, "frequency", row, reals, operand);

struct Penalise {
  template <class Row, class T = typename Row::Real>
  static void apply_to_all(const Run& run) {
    Scratch scratch(run.list_size * sizeof(int32_t) + run.length * sizeof(uint32_t));
    if ((run.tally->out_of_memory |= !scratch.data)) return;
    auto* classes = static_cast<int32_t*>(scratch.data);
    auto* counts = reinterpret_cast<uint32_t*>(classes + run.list_size);
    for (int64_t index = 0; index < run.rows; index++) {
      const Row row(run, index);
      T repetition = T(row.number(Repetition, 1));
      T presence = T(row.number(Presence, 0)), frequency = T(row.number(Frequency, 0));
      int64_t size = count_tokens(row, classes, counts);
      if (size < 0 || repetition != repetition || presence != presence || frequency != frequency) {
        row.fill(Output, [](At) LAMBDA { return splat(not_a_number<T>); });
        run.tally->suspect = true;
        continue;
      }
      row.template fill<Unroll::unless_masked>(Output, [&](At at) LAMBDA { return row.x(at); });
      // In vectors, since a branch on the sign would be mispredicted.
      for (int64_t start = 0; start < size; start += lanes<T>) {
        int count = int(lesser<int64_t>(lanes<T>, size - start));
        T logits[lanes<T>] = {}, times[lanes<T>] = {};
        for (int i = 0; i < count; i++)
          logits[i] = row.logit(0, classes[start + i]), times[i] = T(counts[classes[start + i]]);
        Vec<T> x = read<Vec<T>>(reinterpret_cast<char*>(logits));
        Vec<T> n = read<Vec<T>>(reinterpret_cast<char*>(times));
        x = (x > 0 ? x / repetition : x * repetition) - (presence + n * frequency);
        for (int i = 0; i < count; i++) row.overwrite(Output, 0, classes[start + i], x[i]);
      }
    }
  }

 private:
  // Lists the classes that occur, and sets `counts` for those alone. Returns how many there are, or
  // -1 if a token is no class.
  template <class T>
  static OUTLINE int64_t count_tokens(const Rows<T, true> row, int32_t* classes, uint32_t* counts) {
    Operand tokens = row.run.operands[Tokens];
    const char* from = row.address(Tokens);
    bool may_ignore = row.has(IgnoreIndex);
    int64_t ignore_index = row.integer(IgnoreIndex, 0), listed = row.run.list_size, size = 0;
    for (int64_t i = 0; i < listed; i++) {
      int64_t token = read_integer(tokens.type, from + i * tokens.step);
      if (may_ignore && token == ignore_index) continue;
      if (token < 0 || token >= row.length) return -1;
      classes[size++] = int32_t(token), counts[token] = 0;
    }
    int64_t distinct = 0;
    for (int64_t i = 0; i < size; i++) {
      int32_t token = classes[distinct] = classes[i];
      distinct += counts[token]++ == 0;
    }
    return distinct;
  }
};

}  // namespace

KERNELS(whole_rows<Penalise, Tokens, Output>("penalise"));
