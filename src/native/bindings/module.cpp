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

PyObject* slot_names[SlotCount];  // Interned, so that a literal is found by its address.

std::string_view text_of(nb::handle object) {
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(object.ptr(), &size);
  if (!text) throw nb::python_error();
  return {text, size_t(size)};
}

Slot slot_named(nb::handle name, bool may_be_unknown) {
  PyObject** found = std::find(slot_names, slot_names + SlotCount, name.ptr());
  if (found < slot_names + SlotCount) return Slot(found - slot_names);
  return find_slot(text_of(name), may_be_unknown);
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

void execute(Call& call, bool tensors) {
  Threads threads = {1, tensors, nullptr};
  if (call.cost() < brief) return call.execute(threads);
  if (call.can_use_threads())
    threads.count = std::max(1, tensors ? tensor_thread_count() : default_thread_count());
  std::optional<Interrupt> interrupt;
  {
    WithoutGil released;
    if (call.can_run_long()) {
      threads.interrupt = &interrupt.emplace(WithoutGil::check_signals, &released);
      threads.openmp = false;  // A thread that waits for OpenMP's cannot watch for signals.
    }
    call.execute(threads);
  }
  if (interrupt && interrupt->raised()) throw nb::python_error();
}

void launch(nb::handle kernel, int64_t axis, nb::dict given) {
  nb::handle x = PyDict_GetItem(given.ptr(), slot_names[X]);
  if (!x || x.is_none()) throw nb::value_error("the kernel's x is missing");
  ArrayReader reader;
  Call call(find_kernel(text_of(kernel)), reader.describe(x, false), axis);
  bool tensors = reader.was_tensor();
  for (auto [name, value] : given) {
    if (value.is_none()) continue;
    bool integer = PyLong_Check(value.ptr());
    Slot slot = slot_named(name, integer);
    if (slot == X || slot == SlotCount) continue;
    if (integer) {
      long long number = PyLong_AsLongLong(value.ptr());
      if (number == -1 && PyErr_Occurred()) throw nb::python_error();
      call.bind(slot, int64_t(number));
    } else if (PyFloat_Check(value.ptr())) {
      call.bind(slot, PyFloat_AsDouble(value.ptr()));
    } else {
      bool result = slot_info[slot].role == Role::result;
      const Array& array = reader.describe(value, result);
      call.bind(slot, array);
      if (result && reader.was_tensor()) advise_huge_pages(array.data, array.bytes());
    }
  }
  execute(call, tensors);
}

}  // namespace

NB_MODULE(_native, module) {
  instruction_set();  // Refuses to load if this CPU can run none of the kernels.
  intern_attribute_names();
  for (int slot = 0; slot < SlotCount; slot++)
    slot_names[slot] = PyUnicode_InternFromString(slot_info[slot].name);

  module.def("launch", launch,
             "launch(kernel, axis, slots): fill the results among `slots`. None is absent.");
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
