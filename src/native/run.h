// What the kernels are given: a run of evenly spaced rows.
#pragma once

#include <stdint.h>

enum class Type : uint8_t {
  absent,
  f16,
  bf16,
  f32,
  f64,
  boolean,
  i8,
  i16,
  i32,
  i64,
  u8,
  u16,
  u32,
  u64
};

// The operands that a kernel may have. A gradient finds its upstream values where the scores went.
enum Slot {
  Logits,
  Temperature,
  Where,
  Out,
  Stats,
  Upstream,
  Labels,
  LogProb,
  LogSumExp,
  MeanLogProb,
  Factor,
  Entries,
  Mass,
  Ratio,
  SeedLow,
  SeedHigh,
  StepLow,
  StepHigh,
  SlotCount
};

// The three numbers a row in Stats.
enum Stat { Peak, Excess, LiveCount, StatCount };

struct Operand {
  char* data;
  int64_t step;      // Bytes from one entry of a row to the next.
  int64_t row_step;  // Bytes from one row to the next.
  Type type;
};

// Kept by each piece of a call, and merged in a fixed order.
struct Tally {
  double log_prob;
  int64_t counted, bad_labels;
  bool out_of_memory;
};

struct Options {
  int64_t length;
  int64_t skip;   // The label of a row to skip.
  int64_t draws;  // A row.
  bool log;
  bool seed_per_row;
  bool across;  // Whether rows lie closer together than a row's entries do.
};

struct Run {
  Operand operands[SlotCount];
  Options options;
  int64_t rows;
  int64_t first_row, row_number_step;  // Positions in the batch, in C order.
  Tally* tally;
};

using Kernel = void (*)(const Run&);

struct Kernels {
  Kernel normalise, normalise_gradient, score, score_gradient, cut, draw;
};

extern const Kernels baseline_kernels, avx2_kernels, avx512_kernels;
