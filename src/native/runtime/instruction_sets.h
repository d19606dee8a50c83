// Which build of the kernels this CPU runs.
#pragma once

#include <string_view>
#include <vector>

#include "runtime/run.h"

struct InstructionSet {
  const char* name;
  std::vector<const Family*> families;
};

struct FoundKernel {
  const Family& family;
  const Kernel& kernel;
};

// Those that were built and that this CPU has, the fastest first.
const std::vector<InstructionSet>& instruction_sets();

// These throw std::invalid_argument if there is no such set or kernel.
const InstructionSet& instruction_set();
void use_instruction_set(std::string_view name);
FoundKernel find_kernel(std::string_view name);
