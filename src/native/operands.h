// Reading the memory layout of a NumPy array or a plain CPU tensor, without either's headers.
#pragma once

#include <nanobind/nanobind.h>

#include "schedule.h"

// Returns whether the object is a tensor.
bool describe(nanobind::handle object, Array& array);

void accept_tensors(nanobind::handle tensor_type, nanobind::tuple dtypes,
                    nanobind::handle thread_count);

int tensor_thread_count();
