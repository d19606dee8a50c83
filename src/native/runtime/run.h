// What a kernel is given: a run of evenly spaced rows.
//
// The kernels include this once for each instruction set, so its functions are static or are
// defined elsewhere. Otherwise the linker could hand one set's code to another.
#pragma once

#include "runtime/slots.h"
#include "runtime/threads.h"

enum class Type : uint8_t { f16, bf16, f32, f64, boolean, i8, i16, i32, i64, u8, u16, u32, u64 };

static constexpr int size_of(Type type) {
  switch (type) {
    case Type::boolean:
    case Type::i8:
    case Type::u8: return 1;
    case Type::f32:
    case Type::i32:
    case Type::u32: return 4;
    case Type::f64:
    case Type::i64:
    case Type::u64: return 8;
    default: return 2;
  }
}

// A longer row is summed in segments, which different threads may take.
constexpr int64_t longest_whole_row = 1 << 18;

struct Operand {
  char* data;
  int64_t step;      // Bytes from one entry of a row to the next.
  int64_t row_step;  // Bytes from one row to the next.
  Type type;
};

// Kept by each piece of a call, and merged in a fixed order.
struct Tally {
  double sums[4];  // Whatever the kernel's `finish` needs.
  bool suspect;    // Whether a row may hold a bad value.
  bool out_of_memory;
};

struct Run {
  const SlotInfo* info;
  Slots present, along_rows;  // The second are those with a value for each entry or class.
  int64_t rows, length;
  int64_t list_size;  // How many draws, indices or tokens a row has.
  int64_t second_list_size;
  bool across;      // Whether rows lie closer together than a row's entries do.
  Threads threads;  // Those that one row may use.
  Tally* tally;
  Operand operands[most_slots];  // Only those that are present are set.
};

static inline bool has(const Run& run, Slot slot) { return run.present >> slot & 1; }

// A numbering has no memory. It steps by 1 from row to row in C order, from this false address.
constexpr uintptr_t numbering_start = 1;
static inline int64_t row_number(const char* address) {
  return int64_t(reinterpret_cast<uintptr_t>(address) - numbering_start);
}

struct Kernel {
  const char* name;
  void (*run)(const Run&);
  void (*finish)(const Run&);  // Writes the results of the whole call from its tally, or null.
  Slots needs;
  int stats_size;
  bool splits_rows;  // Whether it spreads a long row over `Run::threads`.
  int listed_cost;   // The time of one item of a list, in entries, if it is far more than one.
};

// The kernels of one source file, and the slots that they may take.
struct Family {
  const Kernel* kernels;
  int size;
  const SlotInfo* slots;
  int slot_count;
};

#define FAMILY_NAME(family, set) JOINED_NAME(family, set)
#define JOINED_NAME(family, set) family##_kernels_for_##set
