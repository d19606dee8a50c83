"""The gradient of the scores.

With p = exp(z) / (1 + E), d log p[j] / dz[i] = [i = j] - p[i]. So each score adds to grad_z:

    log_prob         g ([i = label] - p)       where 1 - p is E / (1 + E) at the maximum
    logsumexp        g p
    entropy          g p (sum(p z) - z)
    sum(w log p)     g (w - p sum(w))          = g (top E - rest) / (1 + E) at a confident maximum

`top` and `rest` are the saved sums of w on and off the maximum. A saturated row keeps only
logsumexp's term. Nothing is summed here, so x may be any block of a row's classes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import tiling
from .chunks import Chunk, Span, is_column, last_pass, load, locate_span
from .recorder import Recorder, Slots, named
from .score import AT_LABEL, class_weighted, finite_part
from .shift import (
    CONFIDENT,
    LOG2_E,
    ROW_MAX,
    SUM_EXP_M1,
    exp_shifted,
    is_saturated,
    load_logits,
    reciprocal,
    row_operands,
    scale_of,
    shift,
    temperature_terms,
)
from .sums import start_summing
from .tiles import INF, Operand, Tile, Values, get, put


class Row(NamedTuple):
    """What the forward pass saved of a row."""

    row_max: Values
    sum_exp_m1: Values
    share: Values  # 1 / sum(exp(z))
    scale: Values
    saturated: Values


@triton.jit
def saved_row(stats: Operand, temperature: Operand, tile: Tile) -> Row:
    row_max, sum_exp_m1 = get(stats, tile, ROW_MAX), get(stats, tile, SUM_EXP_M1)
    scale = scale_of(temperature, tile)
    return Row(row_max, sum_exp_m1, reciprocal(1 + sum_exp_m1), scale, is_saturated(row_max, scale))


@triton.jit
def label_term(
    labels: Operand, stats: Operand, g: Values, of_total: Values, row: Row, tile: Tile
) -> tuple[tl.tuple, Values]:
    """The label with its own gradient, and `of_total` with log_prob's part of it."""
    at_label = get(stats, tile, AT_LABEL)
    g = tl.where(row.saturated | (at_label == -INF), 0.0, g)
    p = tl.exp2(at_label * LOG2_E) * row.share
    on_label = g * tl.where(at_label == 0, row.sum_exp_m1 * row.share, 1 - p) + of_total * p
    return (get(labels, tile, 0, tl.int64), on_label), of_total - g


@triton.jit
def weighted_term(stats: Operand, g: Values, row: Row, tile: Tile) -> tl.tuple:
    """g times the factor of each weight, and times their sums off and on the maxima."""
    g = tl.where(row.saturated, 0.0, g)
    return get(stats, tile, 0) * g, get(stats, tile, 1) * g, get(stats, tile, 2) * g


@triton.jit
def weighted_gradient(
    weights: Values, term: tl.tuple, shifted: Values, exps: Values, row: Row
) -> Values:
    each, rest, top = term
    gradient = tl.where(shifted == -INF, 0.0, each * weights) - exps * ((rest + top) * row.share)
    confident = (shifted == 0) & (row.sum_exp_m1 < CONFIDENT - 1)
    return tl.where(confident, (top * row.sum_exp_m1 - rest) * row.share, gradient)


@triton.jit
def _step(
    chunk: Chunk, arrays: tl.tuple, row: Row, of_total: Values, terms: tl.tuple
) -> tuple[Values, Values]:
    x, where, targets, class_weight = arrays
    label, entropy, mean, target, untempered = terms
    values = load_logits(chunk, x, where)
    shifted = shift(values, row.row_max, row.scale)
    exps = exp_shifted(values, row.row_max, row.scale)
    gradient = exps * (of_total * row.share)
    if len(label) > 0:
        gradient = tl.where(is_column(chunk, label[0]), label[1], gradient)
    if len(entropy) > 0:
        gradient += exps * (entropy[0] - finite_part(shifted)) * entropy[1]
    if len(mean) > 0:
        weights = class_weighted(tl.full(values.shape, 1, tl.float32), class_weight, chunk)
        gradient += weighted_gradient(weights, mean, shifted, exps, row)
    if len(target) > 0:
        weights = class_weighted(load(targets, chunk, 0.0).to(tl.float32), class_weight, chunk)
        gradient += weighted_gradient(weights, target, shifted, exps, row)
    dead = (row.row_max == -INF) | (values == -INF)
    gradient = tl.where(dead, 0.0, gradient * tl.where(row.scale == INF, 1.0, row.scale))
    of_temperature = temperature_terms(gradient, shifted)
    if len(untempered) > 0:
        gradient += tl.where(dead, 0.0, exp_shifted(values, untempered[0], 1.0) * untempered[1])
    return gradient, of_temperature


@triton.jit
def write_gradient(
    arrays: tl.tuple, row: Row, of_total: Values, terms: tl.tuple, grad_x: Operand,
    grad_temperature: Operand, span: Span, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """`arrays` are x, where, targets and class_weight, and `of_total` multiplies p.

    `terms` has a tuple, empty if it is absent, for each of: the label, the entropy, the mean, the
    targets, and a logsumexp at temperature 1.
    """
    found = last_pass(_step, (arrays, row, of_total, terms), (grad_x,), span, SHAPE)
    put(grad_temperature, span.tile, found[0], span.tile.part)


@triton.jit
def score_grad(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, stats: Operand,
    labels: Operand, targets: Operand, class_weight: Operand,
    mean_shifted: Operand, mean_stats: Operand, target_stats: Operand,
    grad_log_prob: Operand, grad_logsumexp: Operand, grad_entropy: Operand,
    grad_mean_log_prob: Operand, grad_target_log_prob: Operand,
    grad_x: Operand, grad_temperature: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    span = locate_span(extent, x, SHAPE)
    tile = span.tile
    row, of_total = saved_row(stats, temperature, tile), get(grad_logsumexp, tile)
    label, entropy, mean, target = (), (), (), ()
    if grad_log_prob is not None and labels is not None:
        label, of_total = label_term(labels, stats, get(grad_log_prob, tile), of_total, row, tile)
    if grad_entropy is not None and mean_shifted is not None:
        g = tl.where(row.saturated, 0.0, get(grad_entropy, tile) * row.share)
        entropy = get(mean_shifted, tile), g
    if grad_mean_log_prob is not None and mean_stats is not None:
        mean = weighted_term(mean_stats, get(grad_mean_log_prob, tile), row, tile)
    if grad_target_log_prob is not None and target_stats is not None:
        target = weighted_term(target_stats, get(grad_target_log_prob, tile), row, tile)
    arrays, terms = (x, where, targets, class_weight), (label, entropy, mean, target, ())
    write_gradient(arrays, row, of_total, terms, grad_x, grad_temperature, span, SHAPE)


def launch_score_grad(
    recorder: Recorder, axis: int, slots: Slots, kernel: triton.JITFunction = score_grad
) -> None:
    others = [slots.get(name) for name in ("where", "targets", "grad_x")]
    if "mean_stats" in slots or "target_stats" in slots:
        others.append(slots.get("class_weight"))
    tiles = tiling.for_rows(axis, tiling.ENTRYWISE, slots["x"], *others)
    operands = *row_operands(slots), *named(kernel, slots, "stats", "grad_x")
    start_summing(recorder, kernel, tiles, axis, slots.get("grad_temperature"), *operands)
