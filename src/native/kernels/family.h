// A family is the kernels of one source file, which is compiled once for each instruction set.
// The file ends with KERNELS(...), and CMake finds it. Nothing else needs to know of it.
#pragma once

#include <utility>

#include "kernels/walk.h"

namespace {

// A kernel that is a series of passes. After its type come the slots that it cannot do without.
template <class Passes, Slot... Needs>
constexpr Kernel passes(const char* name, int stats_size, void (*finish)(const Run&) = nullptr) {
  return {name, either_way<Passes>, finish, slots<Needs...>, stats_size, true, 0};
}

// A kernel that takes one whole row at a time. `listed_cost` is as in Kernel.
template <class OfRows, Slot... Needs>
constexpr Kernel whole_rows(const char* name, int stats_size = 0, int listed_cost = 0) {
  return {name, along<OfRows>, nullptr, slots<Needs...>, stats_size, false, listed_cost};
}

template <class Numbers> struct DeclaredSlots;
template <Slot... Each>
struct DeclaredSlots<std::integer_sequence<Slot, Each...>> {
  static constexpr int count = sizeof...(Each);
  static_assert(count <= most_slots, "too many slots for one source file");
  static constexpr SlotInfo info[] = {slot_info<Each>...};
};

}  // namespace

#define KERNELS(...)                                                             \
  namespace {                                                                    \
  using Declared = DeclaredSlots<std::make_integer_sequence<Slot, __COUNTER__>>; \
  constexpr Kernel kernels[] = {__VA_ARGS__};                                    \
  }                                                                              \
  extern const Family FAMILY_NAME(LOGITKIT_FAMILY, LOGITKIT_SET) = {             \
      kernels, sizeof kernels / sizeof kernels[0], Declared::info, Declared::count}
