#include "runtime/instruction_sets.h"

#include <atomic>
#include <stdexcept>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

// CMake writes this. It defines EACH_FAMILY(F, set) as F(family, set) for each file in kernels/.
#include "families.h"

#define DECLARATION(family, set) extern const Family FAMILY_NAME(family, set);
#define ADDRESS(family, set) &FAMILY_NAME(family, set),
EACH_FAMILY(DECLARATION, avx512)
EACH_FAMILY(DECLARATION, avx2)
EACH_FAMILY(DECLARATION, baseline)

namespace {

#if defined(__x86_64__)
// Each asks for every flag that CMakeLists.txt gives that set.
[[maybe_unused]] bool has_avx2() {
  __builtin_cpu_init();
  unsigned a, b, c, d;  // Not every compiler's __builtin_cpu_supports knows F16C.
  bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

[[maybe_unused]] bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

std::vector<InstructionSet> find_instruction_sets() {
  std::vector<InstructionSet> found;
#if defined(LOGITKIT_HAS_AVX512)
  if (has_avx512()) found.push_back({"avx512", {EACH_FAMILY(ADDRESS, avx512)}});
#endif
#if defined(LOGITKIT_HAS_AVX2)
  if (has_avx2()) found.push_back({"avx2", {EACH_FAMILY(ADDRESS, avx2)}});
#endif
#if defined(LOGITKIT_HAS_BASELINE)
  found.push_back({"baseline", {EACH_FAMILY(ADDRESS, baseline)}});
#endif
  return found;
}

// Never freed, since XLA's threads may run a kernel while the process exits.
const std::vector<InstructionSet>& available = *new auto(find_instruction_sets());
std::atomic<size_t> in_use{0};

}  // namespace

const std::vector<InstructionSet>& instruction_sets() { return available; }

const InstructionSet& instruction_set() {
  if (available.empty()) throw std::invalid_argument("no kernels were built for this CPU");
  return available[in_use];
}

void use_instruction_set(std::string_view name) {
  for (size_t i = 0; i < available.size(); i++) {
    if (name == available[i].name) return in_use.store(i);
  }
  throw std::invalid_argument("name is not among instruction_sets()");
}

FoundKernel find_kernel(std::string_view name) {
  for (const Family* family : instruction_set().families) {
    for (int i = 0; i < family->size && !name.empty(); i++) {
      const Kernel& kernel = family->kernels[i];
      if (name[0] == kernel.name[0] && name == kernel.name) return {*family, kernel};
    }
  }
  throw std::invalid_argument("there is no kernel named " + std::string(name));
}
