// Reading the memory layout of a NumPy array or a plain CPU tensor, without either's headers.
#pragma once

#include <nanobind/nanobind.h>

#include "runtime/call.h"

// Describes the arrays of one call. Their memory is valid while it lives.
class ArrayReader {
 public:
  ArrayReader() {}
  ArrayReader(const ArrayReader&) = delete;
  ~ArrayReader();

  // The result is overwritten by the next call. Once for each slot, at most.
  const Array& describe(nanobind::handle object, bool to_write);
  bool was_tensor() const { return was_tensor_; }

 private:
  void describe_numpy(nanobind::handle object, bool to_write);

  bool was_tensor_ = false;
  int held_count_ = 0;
  PyObject* held_[most_slots + 1];
  Array array_;
};

// Call once, when the module loads.
void intern_attribute_names();

void accept_tensors(nanobind::handle tensor_type, nanobind::tuple dtypes,
                    nanobind::handle thread_count);

int tensor_thread_count();
