// A slot is a named operand or result of a kernel.
//
// Each source file in kernels/ numbers its own slots, after the few that are declared here. So a
// slot is declared once, beside its kernel, and only one file's slots share the 64 bits of a set.
#pragma once

#include <stdint.h>

// How many values a slot has. An array may lack the axes that Python's `missing_axes` names.
enum class Extent : uint8_t {
  entry,        // One for each entry of x.
  row,          // One a row.
  classes,      // One a class, the same in every row.
  columns,      // A few a row, side by side on the axis: as many as `SlotInfo::columns`.
  stats,        // The same, but as many as the kernel says.
  list,         // Any number a row. A call's lists are equally long.
  ranking,      // A list that is no longer than the row.
  second_list,  // A list with a length of its own.
  numbering,    // Given as any integer. The runtime makes it each row's index: see `row_number`.
  call          // One for the whole call.
};

// `logits` may be float or half precision, whichever x is. Other reals are fast only in x's own
// type or in the compute type.
enum class Holds : uint8_t { reals, logits, integers, flags };

// Statistics are written by one kernel and read by its gradient, so they are `saved`.
enum class Role : uint8_t { operand, saved, result };

struct SlotInfo {
  const char* name;
  Extent extent;
  Holds holds;
  Role role;
  int columns;
};

using Slot = int;
constexpr int most_slots = 64;

// A set of slots, a bit each.
using Slots = uint64_t;
template <Slot... Members> constexpr Slots slots = ((Slots(1) << Members) | ... | 0);

namespace {
template <Slot> constexpr SlotInfo slot_info = {};
}

// Use these inside an unnamed namespace.
#define DECLARE_SLOT(slot, ...)      \
  constexpr Slot slot = __COUNTER__; \
  template <> [[maybe_unused]] constexpr SlotInfo slot_info<slot> = {__VA_ARGS__}
#define SLOT(slot, name, extent, holds, role) \
  DECLARE_SLOT(slot, name, Extent::extent, Holds::holds, Role::role, 0)
#define SAVED_COLUMNS(slot, name, count) \
  DECLARE_SLOT(slot, name, Extent::columns, Holds::reals, Role::saved, count)

namespace {
SLOT(X, "x", entry, reals, operand);
SLOT(Temperature, "temperature", row, reals, operand);
SLOT(Where, "where", entry, flags, operand);
SLOT(Output, "output", entry, reals, result);
SLOT(Stats, "stats", stats, reals, saved);
SLOT(GradOutput, "grad_output", entry, reals, operand);
SLOT(GradX, "grad_x", entry, reals, result);
SLOT(GradTemperature, "grad_temperature", row, reals, result);
SLOT(IgnoreIndex, "ignore_index", call, integers, operand);
static_assert(X == 0, "nothing before this header may use __COUNTER__");
}  // namespace
