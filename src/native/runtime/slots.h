// The named operands and results that a kernel may have.
#pragma once

#include <stdint.h>

// How many values a slot has.
enum class Extent : uint8_t {
  entry,  // One for each entry of x.
  row,    // One a row.
  three,  // Three a row, on the axis.
  stats,  // As many a row as the kernel's table entry says.
  list,   // Any number a row. A call's lists are equally long.
  call    // One for the whole call.
};

enum class Holds : uint8_t { reals, integers, flags };

// Statistics are written by one kernel and read by its gradient, so they are `saved`.
enum class Role : uint8_t { operand, saved, result };

// clang-format off
#define LOGITKIT_SLOTS(SLOT)                                                \
  SLOT(X,                 "x",                    entry, reals,    operand) \
  SLOT(Temperature,       "temperature",          row,   reals,    operand) \
  SLOT(Where,             "where",                entry, flags,    operand) \
  SLOT(Output,            "output",               entry, reals,    result)  \
  SLOT(Stats,             "stats",                stats, reals,    saved)   \
  SLOT(GradOutput,        "grad_output",          entry, reals,    operand) \
  SLOT(GradX,             "grad_x",               entry, reals,    result)  \
  SLOT(GradTemperature,   "grad_temperature",     row,   reals,    result)  \
  SLOT(Labels,            "labels",               row,   integers, operand) \
  SLOT(IgnoreIndex,       "ignore_index",         call,  integers, operand) \
  SLOT(Mean,              "mean",                 call,  integers, operand) \
  SLOT(Loss,              "loss",                 call,  reals,    result)  \
  SLOT(Factor,            "factor",               call,  reals,    saved)   \
  SLOT(GradLoss,          "grad_loss",            call,  reals,    operand) \
  SLOT(Targets,           "targets",              entry, reals,    operand) \
  SLOT(ClassWeight,       "class_weight",         entry, reals,    operand) \
  SLOT(LogProb,           "log_prob",             row,   reals,    result)  \
  SLOT(LogSumExp,         "logsumexp",            row,   reals,    result)  \
  SLOT(Entropy,           "entropy",              row,   reals,    result)  \
  SLOT(MeanLogProb,       "mean_log_prob",        row,   reals,    result)  \
  SLOT(TargetLogProb,     "target_log_prob",      row,   reals,    result)  \
  SLOT(TargetSum,         "target_sum",           row,   reals,    result)  \
  SLOT(TargetWeight,      "target_weight",        row,   reals,    result)  \
  SLOT(TargetMin,         "target_min",           row,   reals,    result)  \
  SLOT(MeanShifted,       "mean_shifted",         row,   reals,    saved)   \
  SLOT(MeanStats,         "mean_stats",           three, reals,    saved)   \
  SLOT(TargetStats,       "target_stats",         three, reals,    saved)   \
  SLOT(GradLogProb,       "grad_log_prob",        row,   reals,    operand) \
  SLOT(GradLogSumExp,     "grad_logsumexp",       row,   reals,    operand) \
  SLOT(GradEntropy,       "grad_entropy",         row,   reals,    operand) \
  SLOT(GradMeanLogProb,   "grad_mean_log_prob",   row,   reals,    operand) \
  SLOT(GradTargetLogProb, "grad_target_log_prob", row,   reals,    operand) \
  SLOT(Q,                 "q",                    entry, reals,    operand) \
  SLOT(Kl,                "kl",                   row,   reals,    result)  \
  SLOT(GradKl,            "grad_kl",              row,   reals,    operand) \
  SLOT(GradQ,             "grad_q",               entry, reals,    result)  \
  SLOT(Weights,           "weights",              entry, reals,    operand) \
  SLOT(GradWeights,       "grad_weights",         entry, reals,    result)  \
  SLOT(Sign,              "sign",                 row,   reals,    result)  \
  SLOT(RowLoss,           "row_loss",             row,   reals,    result)  \
  SLOT(GradRowLoss,       "grad_row_loss",        row,   reals,    operand) \
  SLOT(TopK,              "top_k",                row,   integers, operand) \
  SLOT(TopP,              "top_p",                row,   reals,    operand) \
  SLOT(MinP,              "min_p",                row,   reals,    operand) \
  SLOT(Keep,              "keep",                 entry, flags,    result)  \
  SLOT(SeedLow,           "seed_low",             row,   integers, operand) \
  SLOT(SeedHigh,          "seed_high",            row,   integers, operand) \
  SLOT(StepLow,           "step_low",             row,   integers, operand) \
  SLOT(StepHigh,          "step_high",            row,   integers, operand) \
  SLOT(RowNumber,         "row_number",           row,   integers, operand) \
  SLOT(Draws,             "draws",                list,  integers, result)  \
  SLOT(Indices,           "indices",              list,  integers, result)  \
  SLOT(Tokens,            "tokens",               list,  integers, operand) \
  SLOT(LogProbs,          "log_probs",            list,  reals,    result)  \
  SLOT(GradLogProbs,      "grad_log_probs",       list,  reals,    operand) \
  SLOT(Repetition,        "repetition",           row,   reals,    operand) \
  SLOT(Presence,          "presence",             row,   reals,    operand) \
  SLOT(Frequency,         "frequency",            row,   reals,    operand)
// clang-format on

enum Slot : uint8_t {
#define SLOT(slot, ...) slot,
  LOGITKIT_SLOTS(SLOT) SlotCount
#undef SLOT
};

struct SlotInfo {
  const char* name;
  Extent extent;
  Holds holds;
  Role role;
};

constexpr SlotInfo slot_info[] = {
#define SLOT(slot, name, extent, holds, role) {name, Extent::extent, Holds::holds, Role::role},
    LOGITKIT_SLOTS(SLOT)
#undef SLOT
};

// A set of slots, a bit each.
using Slots = uint64_t;
static_assert(SlotCount <= 64);
template <Slot... Members> constexpr Slots slots = ((Slots(1) << Members) | ... | 0);
