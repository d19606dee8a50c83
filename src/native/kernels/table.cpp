// Every kernel, by name. This file is compiled once for each instruction set.
#include "kernels/binary.h"
#include "kernels/draw.h"
#include "kernels/filters.h"
#include "kernels/kl.h"
#include "kernels/penalise.h"
#include "kernels/pick.h"
#include "kernels/score.h"
#include "kernels/softmax.h"
#include "kernels/top_k.h"
#include "kernels/walk.h"
#include "kernels/weighted.h"

namespace {

// A kernel that is a series of passes, and the size of its `stats`.
template <class Passes, Slot... Needs>
constexpr Kernel passes(const char* name, int stats_size) {
  return {name, either_way<Passes>, slots<Needs...>, stats_size, true};
}

// A kernel that takes one whole row at a time.
template <class OfRows, Slot... Needs>
constexpr Kernel whole_rows(const char* name) {
  return {name, along<OfRows>, slots<Needs...>, 0, false};
}

// After each kernel's type come the slots that it cannot do without.
constexpr Kernel kernels[] = {
    passes<Softmax>("softmax", 2),
    passes<LogSoftmax>("log_softmax", 2),
    passes<GradFromInput<false>, Stats, GradOutput>("softmax_grad", 2),
    passes<GradFromInput<true>, Stats, GradOutput>("log_softmax_grad", 2),
    passes<SoftmaxGradFromOutput, Stats, GradOutput, GradX>("softmax_output_grad", 2),
    passes<Score>("score", 3),
    passes<ScoreGrad, Stats>("score_grad", 3),
    passes<Score, Labels, Loss>("label_loss", 3),
    passes<ScoreGrad, Labels, Stats, GradLoss, Factor>("label_loss_grad", 3),
    passes<Pick, Tokens, IgnoreIndex>("pick", 2),
    passes<PickGrad, Tokens, IgnoreIndex, Stats, GradLogProbs, GradX>("pick_grad", 2),
    passes<KlDivergence, Q>("kl", kl_stats_size),
    passes<KlGrad, Q, Stats, GradKl>("kl_grad", kl_stats_size),
    passes<WeightedLogSumExp, Weights>("weighted_logsumexp", 2),
    passes<WeightedLogSumExpGrad, Weights, Stats>("weighted_logsumexp_grad", 2),
    passes<BinaryLoss<false>, Targets>("binary_loss", 0),
    passes<BinaryLoss<true>, Targets, GradX>("binary_loss_grad", 0),
    whole_rows<KeepMask, Keep>("keep_mask"),
    whole_rows<Filter, Output>("filter"),
    whole_rows<Draw, Draws>("draw"),
    whole_rows<TopIndices, Indices>("top_k"),
    whole_rows<Penalise, Tokens, Output>("penalise"),
};

}  // namespace

const KernelTable LOGITKIT_KERNELS = {kernels, sizeof kernels / sizeof kernels[0]};
