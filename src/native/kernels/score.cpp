// Scores and losses of rows, and their gradients.
#include "kernels/score.h"

#include "kernels/family.h"
#include "kernels/pick.h"
#include "kernels/score_grad.h"

KERNELS(passes<Score>("score", score_stats_size),
        passes<ScoreGrad, Stats>("score_grad", score_stats_size),
        passes<Score>("loss", score_stats_size, finish_loss),
        passes<ScoreGrad, Stats>("loss_grad", score_stats_size),
        passes<Pick, Tokens, IgnoreIndex>("pick", sum_exp_size),
        passes<PickGrad, Tokens, IgnoreIndex, Stats, GradLogProbs, GradX>("pick_grad",
                                                                          sum_exp_size));
