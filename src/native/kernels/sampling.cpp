// The kernels that cut a row by rank or by mass, and so share FilteredRow.
#include "kernels/draw.h"
#include "kernels/family.h"
#include "kernels/filters.h"
#include "kernels/top_k.h"

KERNELS(whole_rows<KeepMask, Keep>("keep_mask"), whole_rows<Filter, Output>("filter"),
        whole_rows<FilterGrad, GradOutput>("filter_grad"),
        whole_rows<Draw, Seed, Draws>("draw", 0, draw_cost),
        Kernel{"top_k", top_k, nullptr, slots<Ranking>, sum_exp_size, false, 0});
