// logitkit._native: the CPU kernels, behind one function that fills the arrays it is given.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <optional>

#include "bindings/arrays.h"
#include "bindings/xla.h"
#include "runtime/cpu_quota.h"
#include "runtime/instruction_sets.h"
#include "runtime/interrupt.h"
#include "runtime/memory.h"

namespace nb = nanobind;

namespace {

// Below this cost, handing over the GIL takes longer than the work.
constexpr int64_t brief = 16384;

PyObject* name_of_x;

std::string_view text_of(nb::handle object) {
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(object.ptr(), &size);
  if (!text) throw nb::python_error();
  return {text, size_t(size)};
}

// Lets other Python threads run while it lives.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() { PyEval_RestoreThread(state_); }

  // Runs Python's signal handlers. If one raises, its exception stays set.
  static bool check_signals(void* self) {
    PyThreadState*& state = static_cast<WithoutGil*>(self)->state_;
    PyEval_RestoreThread(state);
    bool raised = PyErr_CheckSignals() != 0;
    state = PyEval_SaveThread();
    return raised;
  }

 private:
  PyThreadState* state_;
};

bool execute(Call& call, bool tensors) {
  Threads threads = {1, tensors, nullptr};
  if (call.cost() < brief) return call.execute(threads);
  if (call.can_use_threads())
    threads.count = std::max(1, tensors ? tensor_thread_count() : default_thread_count());
  std::optional<Interrupt> interrupt;
  bool suspect;
  {
    WithoutGil released;
    if (call.can_run_long()) {
      threads.interrupt = &interrupt.emplace(WithoutGil::check_signals, &released);
      threads.openmp = false;  // A thread that waits for OpenMP's cannot watch for signals.
    }
    suspect = call.execute(threads);
  }
  if (interrupt && interrupt->raised()) throw nb::python_error();
  return suspect;
}

bool launch(nb::handle kernel, int64_t axis, nb::dict given) {
  nb::handle x = PyDict_GetItem(given.ptr(), name_of_x);
  if (!x || x.is_none()) throw nb::value_error("the kernel's x is missing");
  ArrayReader reader;
  FoundKernel found = find_kernel(text_of(kernel));
  Call call(found, reader.describe(x, false), axis);
  bool tensors = reader.was_tensor();
  for (auto [name, value] : given) {
    if (value.is_none()) continue;
    bool integer = PyLong_Check(value.ptr());
    Slot slot = find_slot(found.family, text_of(name), integer);
    if (slot == X || slot == no_slot) continue;
    if (integer) {
      int overflow;
      int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
      uint64_t large = overflow ? PyLong_AsUnsignedLongLong(value.ptr()) : 0;  // Such as a seed.
      if (number == -1 && PyErr_Occurred()) throw nb::python_error();
      if (overflow) call.bind(slot, large);
      else call.bind(slot, number);
    } else if (PyFloat_Check(value.ptr())) {
      call.bind(slot, PyFloat_AsDouble(value.ptr()));
    } else {
      bool result = found.family.slots[slot].role == Role::result;
      const Array& array = reader.describe(value, result);
      call.bind(slot, array);
      if (result && reader.was_tensor()) advise_huge_pages(array.data, array.bytes());
    }
  }
  return execute(call, tensors);
}

}  // namespace

NB_MODULE(_native, module) {
  instruction_set();  // Refuses to load if this CPU can run none of the kernels.
  intern_attribute_names();
  name_of_x = PyUnicode_InternFromString("x");

  module.def(
      "launch", launch,
      "launch(kernel, axis, slots): fill the results among `slots`, in which None is absent. "
      "Returns whether a row may hold a bad value.");
  module.def("within", [](nb::handle array, double least, double most) {
    ArrayReader reader;
    return all_within(reader.describe(array, false), least, most);
  });
  module.def("kernels", [] {
    nb::list names;
    for (const Family* family : instruction_set().families) {
      for (int i = 0; i < family->size; i++) names.append(family->kernels[i].name);
    }
    return names;
  });
  module.def("accept_tensors", accept_tensors);
  module.def("xla_handler",
             [] { return nb::steal(PyCapsule_New(xla_handler(), nullptr, nullptr)); });
  module.def("instruction_set", [] { return instruction_set().name; });
  module.def("instruction_sets", [] {
    nb::list names;
    for (const InstructionSet& set : instruction_sets()) names.append(set.name);
    return names;
  });
  module.def("use_instruction_set", [](const char* name) { use_instruction_set(name); });
  module.def("thread_count", default_thread_count, "The most threads that a NumPy call uses.");
  module.def(
      "cpu_quota", [](const char* root) { return cpu_quota(root); },
      "cpu_quota(root): the CPUs that the cgroups under `root` allow, or 0 for no limit.");
}
