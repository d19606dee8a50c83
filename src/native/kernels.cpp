// Compiled once for each instruction set: picks the way to walk a run's rows.
#include "draw.h"
#include "score.h"

namespace {

int size_of(Type type) {
  return type == Type::boolean ? 1 : type == Type::f32 ? 4 : type == Type::f64 ? 8 : 2;
}

bool adjacent(const Operand& operand) {
  return operand.type == Type::absent || operand.step == size_of(operand.type);
}

// Past this, computing a value again is cheaper than fetching it back.
constexpr int64_t longest_kept = 1 << 18;

template <class Kernel>
struct RowByRow {
  template <class Row>
  static OUTLINE void apply_to_all(const Run& run) {
    Scratch<typename Row::Real> spare;
    if (Kernel::keeps && !Row::out_can_keep(run) && run.options.length <= longest_kept)
      spare.reserve(run.options.length);
    for (int64_t index = 0; index < run.rows; index++) Kernel::apply(Row(run, index, spare.data));
  }
};

template <class Kernel, bool FillsOut = true>
void along(const Run& run) {
  const Operand* operands = run.operands;
  bool dense = adjacent(operands[Logits]) && adjacent(operands[Where]) &&
               adjacent(operands[Upstream]) && (!FillsOut || adjacent(operands[Out]));
  Type type = operands[Logits].type;
  if (type == Type::f64) {
    if (dense) Kernel::template apply_to_all<Along<double, double>>(run);
    else Kernel::template apply_to_all<Along<double, void>>(run);
  } else if (!dense) {
    Kernel::template apply_to_all<Along<float, void>>(run);
  } else if (type == Type::f32) {
    Kernel::template apply_to_all<Along<float, float>>(run);
  } else if (type == Type::f16) {
    Kernel::template apply_to_all<Along<float, Half>>(run);
  } else {
    Kernel::template apply_to_all<Along<float, BrainHalf>>(run);
  }
}

template <class Kernel, class Rows>
OUTLINE void across(const Run& run) {
  for (int64_t first = 0; first < run.rows; first += Rows::width) {
    Kernel::apply(Rows(run, first, int(lesser<int64_t>(Rows::width, run.rows - first))));
  }
}

template <class Kernel>
void either_way(const Run& run) {
  bool wide = run.operands[Logits].type == Type::f64;
  if (run.options.length <= short_row) {
    wide ? across<Kernel, Across<double, true>>(run) : across<Kernel, Across<float, true>>(run);
  } else if (run.options.across) {
    wide ? across<Kernel, Across<double, false>>(run) : across<Kernel, Across<float, false>>(run);
  } else {
    along<RowByRow<Kernel>>(run);
  }
}

void normalise(const Run& run) {
  run.options.log ? either_way<LogSoftmax>(run) : either_way<Softmax>(run);
}

}  // namespace

const Kernels LOGITKIT_KERNELS = {normalise,         either_way<NormaliseGradient>,
                                  either_way<Score>, either_way<ScoreGradient>,
                                  along<Cut>,        along<Draw, false>};
