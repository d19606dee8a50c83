"""Cross-entropy: from the scores to the loss, and back. `_definitions/losses.py` has the formula.

The options are applied by a launch of their own, in which each thread takes whole rows. In `score`
every thread that shares a row would repeat them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._definitions.loss_weights import OPTIONS
from ..._definitions.losses import SUM_TOLERANCE
from . import tiling
from .chunks import locate_span
from .recorder import Recorder, Slots, joined_axes, named
from .score import CLASS_WEIGHTS, ignore_index_of, launch_score
from .score_grad import label_term, launch_score_grad, saved_row, weighted_term, write_gradient
from .shift import bounds_of, in_range, log1p, mul_no_nan, nan_where
from .tiles import INF, Operand, Tile, Values, address, get, locate, put
from .totals import add_to_totals, start_with_totals

_WEIGHTS, _SMOOTHINGS, _Z_LOSSES = (
    bounds_of(OPTIONS[name]) for name in ("sample_weight", "label_smoothing", "z_loss")
)
_LEAST_SUM, _MOST_SUM = tl.constexpr(1 - SUM_TOLERANCE), tl.constexpr(1 + SUM_TOLERANCE)


class _Options(NamedTuple):
    sample_weight: Values
    of_class: Values  # The weight of the label's class.
    smoothing: Values
    z_loss: Values


@triton.jit
def _options(
    labels: Operand, class_weight: Operand, sample_weight: Operand, label_smoothing: Operand,
    z_loss: Operand, classes: Values, tile: Tile,
) -> _Options:  # fmt: skip
    weight, of_class = get(None, tile) + 1, get(None, tile) + 1
    if sample_weight is not None:
        weight = in_range(get(sample_weight, tile), _WEIGHTS)
    if class_weight is not None and labels is not None:
        label = get(labels, tile, 0, tl.int64)
        label = tl.where((label >= 0) & (label < classes), label, 0)
        of_class = in_range(get(class_weight, tile, label), CLASS_WEIGHTS)
    smoothing = in_range(get(label_smoothing, tile), _SMOOTHINGS)
    return _Options(weight, of_class, smoothing, in_range(get(z_loss, tile), _Z_LOSSES))


@triton.jit
def _overwrite(saved: Operand, tile: Tile, rows: Values, first: Values, others: Values) -> None:
    """Replace the three saved values of some rows."""
    if saved is not None:
        for column in tl.static_range(3):
            value = first if column == 0 else others
            tl.store(address(saved, tile, column), value, tile.has_row & rows)


@triton.jit
def weigh_losses(
    extent: tl.tuple, log_prob: Operand, mean_log_prob: Operand, logsumexp: Operand,
    target_sum: Operand, target_weight: Operand, target_min: Operand, shown: Operand,
    labels: Operand, ignore_index: Operand, classes: Operand,
    class_weight: Operand, sample_weight: Operand, label_smoothing: Operand, z_loss: Operand,
    stats: Operand, mean_stats: Operand, target_stats: Operand, untempered_stats: Operand,
    losses: Operand, partial: Operand, loss: Operand, factor: Operand, z_factor: Operand,
    MEAN: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """`log_prob` is the label's or the targets'. An ignored row's scores are already 0."""
    tile = locate(extent, SHAPE)
    options = _options(
        labels, class_weight, sample_weight, label_smoothing, z_loss, classes[0], tile
    )
    active, row_weight, bad = tile.has_row, options.of_class, tile.rows < 0
    if sample_weight is not None:
        active &= options.sample_weight != 0
    if shown is not None:
        active &= get(shown, tile) != 0
    if target_sum is not None:
        total, row_weight = get(target_sum, tile), get(target_weight, tile)
        bad = (total != 0) & ~((total >= _LEAST_SUM) & (total <= _MOST_SUM))
        bad = active & (bad | (get(target_min, tile) < 0))
        active &= total != 0
    if target_sum is not None or (sample_weight is not None or shown is not None):
        _overwrite(stats, tile, ~active & ~bad, -INF, 0.0)
        _overwrite(untempered_stats, tile, ~active, -INF, 0.0)
        _overwrite(mean_stats, tile, ~active, 0.0, 0.0)
        _overwrite(target_stats, tile, ~active, 0.0, 0.0)
    if target_sum is not None:
        _overwrite(stats, tile, bad, float("nan"), float("nan"))

    weight, score = options.sample_weight.to(tl.float64), tl.where(active, get(log_prob, tile), 0.0)
    of_target = ((1 - options.smoothing) * options.of_class).to(tl.float64)
    main = mul_no_nan(weight * of_target, nan_where(bad, score).to(tl.float64))
    if label_smoothing is not None:
        score = tl.where(active, get(mean_log_prob, tile), 0.0)
        main += mul_no_nan(weight * options.smoothing.to(tl.float64), score.to(tl.float64))
    main, square = tl.where(tile.has_row, 0 - main, 0.0), get(None, tile, 0, tl.float64)
    if z_loss is not None:
        score = tl.where(active, get(logsumexp, tile), 0.0)
        square = mul_no_nan(weight * options.z_loss.to(tl.float64), (score * score).to(tl.float64))
        square = tl.where(tile.has_row, square, 0.0)
    put(losses, tile, main + square)

    if partial is not None or loss is not None:
        if ignore_index is not None:
            active &= get(labels, tile, 0, tl.int64) != ignore_index[0]
        # A bad weight is NaN. Kept out of the total, it spoils the gradient of its row alone.
        weight = tl.where(active & (options.sample_weight > 0), weight, 0.0)
        terms = main, weight * tl.where(row_weight > 0, row_weight, 0.0).to(tl.float64)
        if z_loss is not None:
            terms += (square, weight)
        add_to_totals(terms, partial, loss, (factor, z_factor), MEAN)


@triton.jit
def _scaled(g: Values, weight: Values, factor: Operand, tile: Tile) -> Values:
    if factor is not None:
        weight *= get(factor, tile)
    return g * weight


@triton.jit
def loss_grad(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, stats: Operand,
    labels: Operand, targets: Operand,
    class_weight: Operand, sample_weight: Operand, label_smoothing: Operand, z_loss: Operand,
    mean_stats: Operand, target_stats: Operand, untempered_stats: Operand,
    factor: Operand, z_factor: Operand, grad_loss: Operand, grad_losses: Operand,
    grad_x: Operand, grad_temperature: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """Each score's gradient is its weight in the loss."""
    span = locate_span(extent, x, SHAPE)
    tile = span.tile
    row, g = (
        saved_row(stats, temperature, tile),
        get(grad_losses if grad_loss is None else grad_loss, tile),
    )
    options = _options(
        labels, class_weight, sample_weight, label_smoothing, z_loss, tile.length, tile
    )
    of_total, label, mean, target, untempered = get(None, tile), (), (), (), ()
    if z_loss is not None:
        plain = saved_row(stats if untempered_stats is None else untempered_stats, None, tile)
        logsumexp = tl.where(
            tl.abs(plain.row_max) == INF, 0.0, plain.row_max + log1p(plain.sum_exp_m1)
        )
        of_square = logsumexp * _scaled(
            2 * g, options.z_loss * options.sample_weight, z_factor, tile
        )
        if untempered_stats is None:
            of_total = of_square
        else:
            untempered = plain.row_max, of_square * plain.share
    weight = (1 - options.smoothing) * options.of_class * options.sample_weight
    if labels is None:
        target = weighted_term(target_stats, -_scaled(g, weight, factor, tile), row, tile)
    else:
        label, of_total = label_term(
            labels, stats, -_scaled(g, weight, factor, tile), of_total, row, tile
        )
    if label_smoothing is not None:
        weight = options.smoothing * options.sample_weight
        mean = weighted_term(mean_stats, -_scaled(g, weight, factor, tile), row, tile)
    arrays, terms = (x, where, targets, class_weight), (label, (), mean, target, untempered)
    write_gradient(arrays, row, of_total, terms, grad_x, grad_temperature, span, SHAPE)


def launch_loss(recorder: Recorder, axis: int, slots: Slots) -> None:
    x, of_target = slots["x"], "log_prob" if "labels" in slots else "target_log_prob"
    names = [of_target]
    names += ["target_sum", "target_weight", "target_min"] * ("targets" in slots)
    names += ["mean_log_prob"] * ("label_smoothing" in slots)
    names += ["logsumexp"] * ("z_loss" in slots) + ["shown"] * ("where" in slots)
    scores = {name: recorder.per_row(x, axis) for name in names}

    given = slots | scores
    if "mean_log_prob" not in scores and "targets" not in slots:
        given.pop("class_weight", None)
    if "z_loss" in slots and "temperature" in slots:  # The z-loss sees no temperature.
        plain: Slots = {n: slots[n] for n in ("x", "where", "labels", "ignore_index") if n in slots}
        plain |= {"logsumexp": given.pop("logsumexp"), "stats": slots.get("untempered_stats")}
        launch_score(recorder, axis, plain)
    launch_score(recorder, axis, given)

    given = slots | scores | {"log_prob": scores[of_target], "classes": x.shape[axis]}
    given["ignore_index"] = ignore_index_of(slots)
    operands = named(weigh_losses, given, "log_prob", "losses")
    warps = 2 if joined_axes(axis, tuple(operands))[0][0] <= 256 else 8
    tiles = tiling.Tiling(tiling.TileShape(128 * warps, 1), warps, 1, 1)
    terms = 4 if "z_loss" in slots else 2
    start_with_totals(recorder, weigh_losses, tiles, axis, slots, terms, *operands)


def launch_loss_grad(recorder: Recorder, axis: int, slots: Slots) -> None:
    launch_score_grad(recorder, axis, slots, loss_grad)
