// logitkit._native: the launcher that _kernels/launched.py describes, for CPUs.
#include <nanobind/nanobind.h>

#include <cstring>
#include <new>
#include <optional>
#include <vector>

#include "operands.h"
#include "threads.h"

namespace nb = nanobind;
using Object = nb::handle;

namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

std::vector<InstructionSet> find_instruction_sets() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", &avx512_kernels});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    found.push_back({"avx2", &avx2_kernels});
#endif
  found.push_back({"baseline", &baseline_kernels});
  return found;
}

const std::vector<InstructionSet> instruction_sets = find_instruction_sets();
const InstructionSet* in_use = &instruction_sets[0];

// Below this cost, handing over the GIL takes longer than the work.
constexpr int64_t brief = 16384;

class Launch {
 public:
  Launch(Object x, int axis, Object temperature, Object where)
      : tensors_(describe(x, array_)), call_(array_, axis) {
    bind(Temperature, temperature).bind(Where, where);
  }

  Options& options() { return call_.options(); }

  Launch& bind(Slot slot, Object value) {
    if (PyFloat_Check(value.ptr())) {
      call_.bind(slot, PyFloat_AsDouble(value.ptr()));
    } else if (PyLong_Check(value.ptr())) {
      call_.bind(slot, nb::cast<int64_t>(value));
    } else if (!value.is_none()) {
      if (describe(value, array_) && slot == Out) advise_huge_pages(array_);
      if (slot == Stats) call_.bind_per_row(slot, array_, call_.axis(), StatCount);
      else call_.bind(slot, array_);
    }
    return *this;
  }

  Launch& bind_limits(Object limits) {
    if (limits.is_none()) return *this;
    return bind(Entries, limits[0]).bind(Mass, limits[1]).bind(Ratio, limits[2]);
  }

  Launch& bind_draws(Object out) {
    describe(out, array_);
    options().draws = array_.shape[array_.rank - 1];
    call_.bind_per_row(Out, array_, array_.rank - 1, options().draws);
    return *this;
  }

  Tally run(Kernel Kernels::* member) {
    Kernel kernel = in_use->kernels->*member;
    int threads = 1;
    std::optional<nb::gil_scoped_release> released;
    if (call_.cost() >= brief) {
      threads = tensors_ ? tensor_thread_count() : default_thread_count();
      released.emplace();
    }
    Tally tally = call_.execute(kernel, threads, tensors_);
    if (tally.out_of_memory) throw std::bad_alloc();
    return tally;
  }

 private:
  Array array_;
  bool tensors_;
  Call call_;
};

void normalise(Object x, int axis, Object temperature, Object where, bool log, Object stats,
               Object out) {
  Launch launch(x, axis, temperature, where);
  launch.options().log = log;
  launch.bind(Stats, stats).bind(Out, out).run(&Kernels::normalise);
}

void normalise_gradient(Object x, int axis, Object temperature, Object where, bool log,
                        Object stats, Object upstream, Object out) {
  Launch launch(x, axis, temperature, where);
  launch.options().log = log;
  launch.bind(Stats, stats)
      .bind(Upstream, upstream)
      .bind(Out, out)
      .run(&Kernels::normalise_gradient);
}

void score(Object x, int axis, Object temperature, Object where, Object labels, int64_t skip,
           Object stats, Object log_prob, Object logsumexp, Object mean) {
  Launch launch(x, axis, temperature, where);
  launch.options().skip = skip;
  launch.bind(Labels, labels).bind(Stats, stats);
  launch.bind(LogProb, log_prob)
      .bind(LogSumExp, logsumexp)
      .bind(MeanLogProb, mean)
      .run(&Kernels::score);
}

void score_gradient(Object x, int axis, Object temperature, Object where, Object labels,
                    int64_t skip, Object stats, Object log_prob, Object logsumexp, Object mean,
                    Object factor, Object out) {
  Launch launch(x, axis, temperature, where);
  launch.options().skip = skip;
  launch.bind(Labels, labels).bind(Stats, stats).bind(Factor, factor).bind(Out, out);
  launch.bind(LogProb, log_prob)
      .bind(LogSumExp, logsumexp)
      .bind(MeanLogProb, mean)
      .run(&Kernels::score_gradient);
}

nb::object label_loss(Object x, int axis, Object labels, int64_t skip, bool mean, Object stats,
                      Object out) {
  Launch launch(x, axis, nb::none(), nb::none());
  launch.options().skip = skip;
  Tally tally = launch.bind(Labels, labels).bind(Stats, stats).run(&Kernels::score);
  if (tally.bad_labels) return nb::none();
  double factor = mean && tally.counted ? -1.0 / double(tally.counted) : -1.0;
  double loss = tally.log_prob * factor + 0.0;
  Array result;
  describe(out, result);
  if (result.type == Type::f64) *reinterpret_cast<double*>(result.data) = loss;
  else *reinterpret_cast<float*>(result.data) = float(loss);
  return nb::float_(factor);
}

void cut(Object x, int axis, Object temperature, Object where, Object limits, Object out) {
  Launch(x, axis, temperature, where).bind_limits(limits).bind(Out, out).run(&Kernels::cut);
}

void draw(Object x, int axis, Object temperature, Object where, Object limits, Object stream,
          Object out) {
  Launch launch(x, axis, temperature, where);
  nb::object seed = stream[0], step = stream[1];
  launch.options().seed_per_row = nb::cast<bool>(stream[2]);
  launch.bind(SeedLow, seed[0])
      .bind(SeedHigh, seed[1])
      .bind(StepLow, step[0])
      .bind(StepHigh, step[1]);
  launch.bind_limits(limits).bind_draws(out).run(&Kernels::draw);
}

template <class Result, class... Arguments>
void define(nb::module_& module, const char* name, Result (*function)(Arguments...)) {
  module.def(name, function, ((void)sizeof(Arguments), nb::arg().none())...);
}

}  // namespace

NB_MODULE(_native, module) {
  define(module, "normalise", normalise);
  define(module, "normalise_gradient", normalise_gradient);
  define(module, "score", score);
  define(module, "score_gradient", score_gradient);
  define(module, "label_loss", label_loss);
  define(module, "cut", cut);
  define(module, "draw", draw);
  module.def("accept_tensors", accept_tensors);
  module.def("instruction_set", [] { return in_use->name; });
  module.def("instruction_sets", [] {
    nb::list names;
    for (const InstructionSet& set : instruction_sets) names.append(set.name);
    return names;
  });
  module.def("use_instruction_set", [](const char* name) {
    for (const InstructionSet& set : instruction_sets) {
      if (std::strcmp(set.name, name) == 0) return void(in_use = &set);
    }
    throw nb::value_error("name is not among instruction_sets()");
  });
}
