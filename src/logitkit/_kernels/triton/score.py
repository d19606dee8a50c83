"""The per-row scores that losses are made of.

`_definitions/score.py` has the formulas. Every sum here is over z relative to the maximum of what
is summed, so the summaries of a row's parts merge as if each part were one entry.
"""

import triton
import triton.language as tl

from ..._definitions.labels import SKIP
from ..._definitions.loss_weights import OPTIONS
from ..._definitions.softmax import SOFTMAX
from . import tiling
from .chunks import Chunk, Span, load, locate_span, maxima, sums
from .recorder import Buffer, Recorder, Slots, named
from .shift import (
    ROW_MAX,
    SUM_EXP_M1,
    bounds_of,
    exp_shifted,
    in_range,
    live_logits,
    load_logits,
    log1p,
    nan_where,
    origin,
    reciprocal,
    row_operands,
    scale_of,
    shift,
)
from .tiles import INF, Operand, Tile, Values, get, moved, put

AT_LABEL = tl.constexpr(2)  # The last column of `stats`.

# The later sections of an array of summaries. `_MEAN` and `_TARGET` start three each.
_MOMENT, _LIVE, _MEAN, _TARGET, _TARGET_SUM, _TARGET_MIN = map(tl.constexpr, (2, 3, 4, 7, 10, 11))
_SHOWN, SECTIONS = tl.constexpr(12), 13
CLASS_WEIGHTS = bounds_of(OPTIONS["class_weight"])


@triton.jit
def _section(parts: Operand, chunk: Chunk, SECTION: tl.constexpr) -> Values:
    return load(parts, chunk, -INF if SECTION == ROW_MAX else 0.0, chunk.tile.length * SECTION)


@triton.jit
def finite_part(shifted: Values) -> Values:
    """Safe to multiply by its exponential, as 0 * -inf is not."""
    return tl.maximum(shifted, -(2.0**15))


@triton.jit
def class_weighted(weights: Values, class_weight: Operand, chunk: Chunk) -> Values:
    if class_weight is not None:
        weights *= in_range(load(class_weight, chunk, 0.0), CLASS_WEIGHTS)
    return weights


@triton.jit
def _weighted_terms(
    weights: Values, parts: Operand, SECTION: tl.constexpr, chunk: Chunk, shifted: Values,
    on_max: Values,
) -> tuple[Values, Values, Values]:  # fmt: skip
    """w z, and w off and on the maxima: of `weights`, or else of `parts`."""
    rest, top = tl.where(on_max, 0.0, weights), tl.where(on_max, weights, 0.0)
    if parts is not None:
        rest, top = _section(parts, chunk, SECTION + 1), _section(parts, chunk, SECTION + 2)
        weights = rest + top
        rest, top = tl.where(on_max, rest, weights), tl.where(on_max, top, 0.0)
    terms = tl.where((shifted == -INF) & (weights <= 0), 0.0, weights * shifted)
    if parts is not None:
        terms += _section(parts, chunk, SECTION)
    return terms, rest, top


@triton.jit
def _extremes_step(
    chunk: Chunk, x: Operand, where: Operand, targets: Operand, parts: Operand, SHOWN: tl.constexpr
) -> tuple[Values, Values, Values]:
    """The logits, how far below 0 the targets are, and the mask."""
    if parts is None:
        values = load_logits(chunk, x, where)
        shown = (load(where, chunk, 0) != 0).to(tl.float32) if SHOWN else values
        least = values if targets is None else load(targets, chunk, 0.0).to(tl.float32)
    else:
        values = _section(parts, chunk, ROW_MAX)
        shown = _section(parts, chunk, _SHOWN) if SHOWN else values
        least = values if targets is None else _section(parts, chunk, _TARGET_MIN)
    return values, tl.where(least < 0, -least, 0.0), shown


@triton.jit
def _sums_step(
    chunk: Chunk, x: Operand, where: Operand, targets: Operand, class_weight: Operand,
    parts: Operand, row_max: Values, scale: Values, unit: Values,
    ENTROPY: tl.constexpr, MEAN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The terms of the sums that are wanted, in the order that `_summary` takes them."""
    values = load_logits(chunk, x, where) if parts is None else _section(parts, chunk, ROW_MAX)
    on_max, exps = values == origin(row_max), exp_shifted(values, row_max, scale)
    if parts is None:
        terms = tl.where(on_max, 0.0, exps), on_max.to(tl.float32)
    else:
        extra = _section(parts, chunk, SUM_EXP_M1)
        terms = tl.where(on_max, extra, exps * (1 + extra)), on_max.to(tl.float32)
    if MEAN or targets is not None:
        shifted = shift(values, row_max, scale)
    if ENTROPY:  # exp(z) z, which is 0 on the maxima
        moment = terms[0] * finite_part((values - origin(row_max)) * scale)
        if parts is not None:
            moment = tl.where(on_max, 0.0, moment) + exps * _section(parts, chunk, _MOMENT)
        terms += (moment,)
    if MEAN:
        live = (values != -INF).to(tl.float32) if parts is None else _section(parts, chunk, _LIVE)
        weights = class_weighted(live, class_weight if parts is None else None, chunk)
        terms += (live,)
        if class_weight is None and parts is None:  # The weights' sums follow from the counts.
            terms += (tl.where(values == -INF, 0.0, shifted * unit), live, terms[1])
        else:
            terms += _weighted_terms(weights, parts, _MEAN, chunk, shifted * unit, on_max)
    if targets is not None:
        if parts is None:
            given = load(targets, chunk, 0.0).to(tl.float32)
        else:
            given = _section(parts, chunk, _TARGET_SUM)
        weights = class_weighted(given, class_weight if parts is None else None, chunk)
        terms += (given,)
        terms += _weighted_terms(weights, parts, _TARGET, chunk, shifted, on_max)
    return terms


@triton.jit
def _summary(
    x: Operand, where: Operand, targets: Operand, class_weight: Operand, unit: Operand,
    parts: Operand, span: Span, scale: Values,
    ENTROPY: tl.constexpr, MEAN: tl.constexpr, SHOWN: tl.constexpr, SHAPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Summarise logits, or the summaries of their `parts` if given: one value for each section.

    The mean's z are multiplied by `unit`, which keeps their sum from overflowing.
    """
    row_max, below, shown = maxima(_extremes_step, (x, where, targets, parts, SHOWN), span, SHAPE)
    row_max, factor = nan_where(scale != scale, row_max), get(unit, span.tile)
    found = sums(
        _sums_step, (x, where, targets, class_weight, parts, row_max, scale, factor, ENTROPY, MEAN),
        span, SHAPE,
    )  # fmt: skip
    sum_exp_m1, zero = found[0] + tl.maximum(found[1] - 1, 0.0), get(None, span.tile)
    moment, mean, target = zero, (zero, zero, zero, zero), (zero, zero, zero, zero)
    if ENTROPY:
        moment = found[2]
    if MEAN:
        mean = found[3:7] if ENTROPY else found[2:6]
        if class_weight is None and parts is None:
            mean = mean[0], mean[1], mean[2] - mean[3], mean[3]
    if targets is not None:
        target = found[len(found) - 4 :]
    return row_max, sum_exp_m1, moment, mean[0], mean[1:], target[1:], target[0], 0 - below, shown


@triton.jit
def score_parts(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand,
    targets: Operand, class_weight: Operand, unit: Operand, parts: Operand, out: Operand,
    ENTROPY: tl.constexpr, MEAN: tl.constexpr, SHOWN: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    span, count = locate_span(extent, x, SHAPE), extent[1]
    tile = span.tile
    scale = scale_of(temperature, tile)
    row_max, sum_exp_m1, moment, live, mean, target, target_sum, target_min, shown = _summary(
        x, where, targets, class_weight, unit, parts, span, scale, ENTROPY, MEAN, SHOWN, SHAPE
    )
    put(out, tile, row_max, count * ROW_MAX + tile.part)
    put(out, tile, sum_exp_m1, count * SUM_EXP_M1 + tile.part)
    if SHOWN:
        put(out, tile, shown, count * _SHOWN + tile.part)
    if ENTROPY:
        put(out, tile, moment, count * _MOMENT + tile.part)
    if MEAN:
        put(out, tile, live, count * _LIVE + tile.part)
        for at in tl.static_range(3):
            put(out, tile, mean[at], count * (_MEAN + at) + tile.part)
    if targets is not None:
        put(out, tile, target_sum, count * _TARGET_SUM + tile.part)
        put(out, tile, target_min, count * _TARGET_MIN + tile.part)
        for at in tl.static_range(3):
            put(out, tile, target[at], count * (_TARGET + at) + tile.part)


@triton.jit
def _labelled(
    x: Operand, where: Operand, labels: Operand, ignore_index: Operand, classes: Values, tile: Tile
) -> tuple[Values, Values]:
    """Whether each row's label skips it, and the label's logit: NaN if it is no class."""
    skipped, logit = tile.rows < 0, get(None, tile)
    if labels is not None:
        label = get(labels, tile, 0, tl.int64)
        known = (label >= 0) & (label < classes)
        logit = nan_where(~known, live_logits(x, where, moved(tile, label, known)))
        if ignore_index is not None:
            skipped = label == ignore_index[0]
    return skipped, logit


@triton.jit
def _put_weighted(
    log_prob: Operand, stats: Operand, tile: Tile, skipped: Values,
    total: Values, share: Values, rest: Values, top: Values,
) -> None:  # fmt: skip
    """A weighted sum of log-probabilities, and what its gradient needs. At -inf it has none."""
    put(log_prob, tile, tl.where(skipped, 0.0, total))
    constant = skipped | (total == -INF)
    put(stats, tile, tl.where(constant, 0.0, share), 0)
    put(stats, tile, tl.where(constant, 0.0, rest * share), 1)
    put(stats, tile, tl.where(constant, 0.0, top * share), 2)


@triton.jit
def score(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand,
    targets: Operand, class_weight: Operand, unit: Operand, parts: Operand,
    labels: Operand, ignore_index: Operand, classes: Operand,
    log_prob: Operand, logsumexp: Operand, entropy: Operand,
    mean_log_prob: Operand, target_log_prob: Operand,
    target_sum: Operand, target_weight: Operand, target_min: Operand, shown: Operand,
    stats: Operand, mean_shifted: Operand, mean_stats: Operand, target_stats: Operand,
    ENTROPY: tl.constexpr, MEAN: tl.constexpr, SAVE_LABEL: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """`shown` is for the loss: whether `where` leaves the row any entry."""
    span = locate_span(extent, x, SHAPE)
    tile, scale = span.tile, scale_of(temperature, span.tile)
    skipped, logit = _labelled(x, where, labels, ignore_index, classes[0], tile)
    row_max, sum_exp_m1, moment, live, mean, target, total, least, any_shown = _summary(
        x,
        where,
        targets,
        class_weight,
        unit,
        parts,
        span,
        scale,
        ENTROPY,
        MEAN,
        shown is not None,
        SHAPE,
    )
    put(shown, tile, any_shown)
    sum_exp_m1 = nan_where(logit != logit, sum_exp_m1)
    row_max, log_total = nan_where(sum_exp_m1 != sum_exp_m1, row_max), log1p(sum_exp_m1)

    if targets is not None:
        skipped |= (total == 0) & (least == 0)
        weight, one = target[1] + target[2], tl.full(tile.rows.shape, 1, tl.float32)
        put(target_sum, tile, tl.where(skipped, 0.0, total))
        put(target_weight, tile, tl.where(skipped, 0.0, weight))
        put(target_min, tile, tl.where(skipped, 0.0, least))
        value = target[0] - weight * log_total
        _put_weighted(
            target_log_prob, target_stats, tile, skipped, value, one, target[1], target[2]
        )
    if MEAN:
        live = tl.maximum(live, 1.0)
        share = reciprocal(live)
        weight = (mean[1] + mean[2]) * share
        value = mean[0] * reciprocal(live * get(unit, tile)) - weight * log_total
        _put_weighted(mean_log_prob, mean_stats, tile, skipped, value, share, mean[1], mean[2])
    if ENTROPY:
        expected = moment * reciprocal(1 + sum_exp_m1)
        put(mean_shifted, tile, tl.where(skipped, 0.0, expected))
        put(entropy, tile, tl.where(skipped, 0.0, log_total - expected))
    at_label = get(None, tile)
    if labels is not None and log_prob is not None:
        at_label = tl.where(skipped, 0.0, shift(logit, row_max, scale))
    put(log_prob, tile, tl.where(skipped, 0.0, at_label - log_total))
    put(logsumexp, tile, tl.where(skipped, 0.0, row_max + log_total))
    put(stats, tile, tl.where(skipped, -INF, row_max), ROW_MAX)
    put(stats, tile, tl.where(skipped, 0.0, sum_exp_m1), SUM_EXP_M1)
    if SAVE_LABEL:
        put(stats, tile, at_label, AT_LABEL)


def ignore_index_of(slots: Slots, labels: str = "labels") -> int | None:
    """None if no label can equal it. The kernels read labels as int64, where uint64 wraps."""
    if labels not in slots:
        return None
    index = slots.get("ignore_index", SKIP)
    least = 0 if "uint" in slots[labels].dtype else -(2**63)
    return index if least <= index < 2**63 else None


def launch_score(recorder: Recorder, axis: int, slots: Slots) -> None:
    x, stats, parts = slots["x"], slots.get("stats"), None
    classes, targets = x.shape[axis], slots.get("targets")
    entropy = "entropy" in slots or "mean_shifted" in slots
    mean = "mean_log_prob" in slots or "mean_stats" in slots
    shown = "shown" in slots
    unit = 2.0 ** -classes.bit_length() if mean else None
    given = *row_operands(slots), targets, slots.get("class_weight"), unit
    sections = SECTIONS if entropy or mean or shown or targets is not None else 2
    others = slots.get("where"), targets, slots.get("class_weight")
    reach = tiling.REDUCE_MORE if mean or any(others) else tiling.REDUCE
    reach = tiling.REDUCE_MOST if any(others[1:]) else reach
    tiles = tiling.for_rows(axis, reach, x, *others)
    while tiles.parts > 1:
        out = recorder.per_row(x, axis, tiles.parts * sections)
        recorder.start(score_parts, tiles, axis, *given, parts, out, flags=(entropy, mean, shown))
        parts, tiles = out, tiling.plain(tiles.parts)
    labels = slots.get("labels"), ignore_index_of(slots), classes
    flags = entropy, mean, stats is not None and stats.shape[axis] > AT_LABEL.value
    results = named(score, slots, "log_prob", "target_stats")
    recorder.start(score, tiles, axis, *given, parts, *labels, *results, flags=flags)


def row_stats(recorder: Recorder, axis: int, slots: Slots, stats: Buffer | None = None) -> Buffer:
    """Find each row's maximum and sum of exponentials, as softmax saves them."""
    width = SOFTMAX.results["stats"].size
    assert isinstance(width, int)
    stats = stats or recorder.per_row(slots["x"], axis, width)
    rows = {name: slots[name] for name in ("x", "temperature", "where") if name in slots}
    launch_score(recorder, axis, rows | {"stats": stats})
    return stats
