"""The contract in 80-digit arithmetic, over the last axis. It shares no code with logitkit.

The functions take logitkit's arguments and return object arrays of mpmath numbers, so a test can
write `lambda m, x: m.softmax(x)` once and pass either module.
"""

import functools
from collections import Counter

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 80
INF = float("inf")
STEP = mp.mpf(2) ** -70  # of the central differences; their error is about STEP**2
NOISE = 1e-30  # derivatives below this are zero
SLACK = 1 - mp.mpf(2) ** -22


def exact(values):
    values = np.asarray(values)
    return values if values.dtype == object else values.astype(np.float64).astype(object)


def _rows(function, entries, scalars=(), keep_axis=False):
    """Call function(*one row of each of entries, *one value of each of scalars) on every row."""
    *batch, length = shape = np.shape(entries[0])
    entries = [np.broadcast_to(exact(entry), shape) for entry in entries]
    scalars = [exact(s)[..., 0] if np.ndim(s) == len(shape) else exact(s) for s in scalars]
    scalars = [np.broadcast_to(scalar, batch) for scalar in scalars]
    result = np.empty((*batch, length) if keep_axis else batch, dtype=object)
    for row in np.ndindex(*batch):
        result[row] = function(*(list(e[row]) for e in entries), *(s[row] for s in scalars))
    return result


def _masked(x, where):
    return exact(x) if where is None else np.where(where, exact(x), -INF)


def _shift(row, temperature):
    """(value - maximum) / temperature for each distinct value, which keeps long rows cheap."""
    top = max(row)
    if top == -INF:
        return {top: mp.ninf}
    if top == INF or temperature == 0:
        return {value: mp.zero if value == top else mp.ninf for value in set(row)}
    return {value: (mp.mpf(value) - top) / temperature for value in set(row)}


def _log_probs(row, temperature=1):
    if any(value != value for value in row):
        return [mp.nan] * len(row)
    if max(row) == -INF:
        return [mp.ninf] * len(row)
    shifted, others = _shift(row, temperature), Counter(row) - Counter([max(row)])
    log_total = mp.log1p(mp.fsum(n * mp.exp(shifted[value]) for value, n in others.items()))
    table = {value: shift - log_total for value, shift in shifted.items()}
    return [table[value] for value in row]


def _logsumexp(row):
    if any(value != value for value in row):
        return mp.nan
    top = max(row)
    return mp.mpf(top) if abs(top) == INF else top - _log_probs(row)[row.index(top)]


def _dot(weights, values):
    """With 0 * inf as 0."""
    return mp.fsum(w * value for w, value in zip(weights, values, strict=True) if w != 0)


def log_softmax(x, *, temperature=1, where=None):
    return _rows(_log_probs, [_masked(x, where)], [temperature], keep_axis=True)


def softmax(x, **options):
    return np.frompyfunc(functools.cache(mp.exp), 1, 1)(log_softmax(x, **options))


def logsumexp(x, *, where=None):
    return _rows(_logsumexp, [_masked(x, where)])


def log_prob(x, indices, **options):
    return np.take_along_axis(log_softmax(x, **options), np.asarray(indices)[..., None], -1)[..., 0]


def entropy(x, **options):
    logs = log_softmax(x, **options)
    return _rows(lambda row: -_dot(map(mp.exp, row), row), [logs])


def kl_divergence(p, q, **options):
    def row(log_p, log_q):
        if any(map(mp.isnan, log_p + log_q)):
            return mp.nan
        return _dot(map(mp.exp, log_p), [a - b for a, b in zip(log_p, log_q, strict=True)])

    return _rows(row, [log_softmax(p, **options), log_softmax(q, **options)])


def cross_entropy(
    x,
    targets,
    *,
    reduction="mean",
    ignore_index=-100,
    class_weight=1,
    sample_weight=1,
    label_smoothing=0,
    z_loss=0,
    temperature=1,
    where=None,
):
    targets = np.asarray(targets)
    if targets.ndim < np.ndim(x):
        classes = np.arange(np.shape(x)[-1])
        targets = (targets[..., None] == classes) & (classes != ignore_index)
    shown = np.broadcast_to(True if where is None else where, np.shape(x)).any(-1, keepdims=True)
    targets = np.where(shown, exact(targets), 0)

    def loss(row, target, weights, scale, smoothing, temperature):
        if scale == 0 or not any(target):
            return mp.zero
        live = [value != -INF for value in row]
        spread = mp.mpf(smoothing) / max(sum(live), 1)
        terms = zip(weights, target, live, strict=True)
        mixed = [w * ((1 - mp.mpf(smoothing)) * t + spread * alive) for w, t, alive in terms]
        return -scale * _dot(mixed, _log_probs(row, temperature))

    def penalty(row, target, scale, z):
        return scale * z * _logsumexp(row) ** 2 if scale and z and any(target) else mp.zero

    x, weight = _masked(x, where), [sample_weight]
    losses = _rows(loss, [x, targets, class_weight], [*weight, label_smoothing, temperature])
    penalties = _rows(penalty, [x, targets], [*weight, z_loss])
    if reduction == "none":
        return np.asarray(losses + penalties)

    def reduced(terms, weights):
        divisor = mp.fsum(weights.flat) if reduction == "mean" else 1
        return mp.fsum(terms.flat) / divisor if divisor else mp.zero

    weights = _rows(lambda t, w, scale: scale * _dot(t, w), [targets, class_weight], weight)
    counts = _rows(lambda t, scale: scale * any(t), [targets], weight)
    return np.asarray(reduced(losses, weights) + reduced(penalties, counts))


def _filter(row, temperature, top_k, top_p, min_p):
    shifted = _shift(row, temperature)
    mass = {value: mp.exp(shift) for value, shift in shifted.items()}
    ranking = sorted(range(len(row)), key=lambda i: -row[i])
    ranking = ranking[: 1 if temperature == 0 else max(int(top_k), 0) or None]
    if top_p < 1:
        totals = np.cumsum([mass[row[i]] for i in ranking])
        ranking = ranking[: 1 + np.searchsorted(totals, totals[-1] * top_p * SLACK)]
    floor = min_p * SLACK
    kept = {i for i in ranking if mass[row[i]] >= floor}
    return [shifted[value] if i in kept else mp.ninf for i, value in enumerate(row)]


def filter_logits(x, *, temperature=1, top_k=0, top_p=1, min_p=0, where=None):
    return _rows(_filter, [_masked(x, where)], [temperature, top_k, top_p, min_p], keep_axis=True)


def _total(function, args, upstream):
    """sum(upstream * result), leaving out infinite results, which are constants."""
    result = np.asarray(function(*args), dtype=object)
    weights = np.broadcast_to(exact(1 if upstream is None else upstream), result.shape)
    return mp.fsum(w * r for w, r in zip(weights.flat, result.flat, strict=True) if not mp.isinf(r))


def _grad(function, args, upstream):
    gradients = [np.empty(arg.shape, dtype=object) for arg in args]
    for arg, gradient in zip(args, gradients, strict=True):
        for index in np.ndindex(arg.shape):
            value, sides = arg[index], []
            for step in (STEP, -STEP):
                arg[index] = value + step
                sides.append(_total(function, args, upstream))
            arg[index], gradient[index] = value, (sides[0] - sides[1]) / (2 * STEP)
    return gradients


def grad(function, *args, upstream=None):
    """The gradient of sum(upstream * function(*args)) for each argument, as float64."""
    return [g.astype(float) for g in _grad(function, [exact(a).copy() for a in args], upstream)]


@np.errstate(invalid="ignore")  # NaN under a mask
def hvp(function, *args, upstream=None, directions):
    """The Hessian of sum(upstream * function(*args)) times `directions`, as float64."""

    def gradients(step):
        pairs = zip(args, directions, strict=True)
        return _grad(function, [np.array(exact(a) + exact(d) * step) for a, d in pairs], upstream)

    pairs = zip(gradients(STEP), gradients(-STEP), strict=True)
    return [np.array((ahead - behind) / (2 * STEP), dtype=float) for ahead, behind in pairs]


@np.errstate(invalid="ignore")  # NaN
def binary_cross_entropy(x, targets, *, reduction="mean", sample_weight=1, pos_weight=1):
    def entry(x, y, weight, positive):
        if weight == 0:
            return mp.zero
        softplus = [mp.log1p(mp.exp(sign * mp.mpf(x))) for sign in (1, -1)]
        return weight * _dot([1 - mp.mpf(y), positive * mp.mpf(y)], softplus)

    arrays = np.broadcast_arrays(*map(exact, (x, targets, sample_weight, pos_weight)))
    losses = np.asarray(np.frompyfunc(entry, 4, 1)(*arrays))
    if reduction == "none":
        return losses
    return np.asarray(
        mp.fsum(losses.flat) / (mp.fsum(arrays[2].flat) if reduction == "mean" else 1)
    )


@np.errstate(invalid="ignore")  # NaN
def apply_penalties(x, tokens, *, prompt=None, repetition=1, presence=0, frequency=0):
    result = exact(x) + mp.zero
    settings = np.broadcast_arrays(*map(exact, (repetition, presence, frequency)), result[..., 0])
    for row in np.ndindex(result.shape[:-1]):
        scale, flat, each = (setting[row] for setting in settings[:3])
        counts = Counter(np.asarray(tokens)[row].tolist())
        for token in {*counts, *([] if prompt is None else prompt[row].tolist())} - {-100}:
            value, n = result[(*row, token)], counts[token]
            value = value / scale if value > 0 else value * scale
            result[(*row, token)] = value - flat - n * each if n else value
    return result


def head(hidden, weight, bias=0, logit_scale=1, softcap=None):
    """A linear head's logits."""
    hidden, weight, bias, scale = (exact(a) + mp.zero for a in (hidden, weight, bias, logit_scale))
    z = (hidden @ weight.T + bias) * scale
    if softcap is None:
        return z
    return np.frompyfunc(lambda v: v if v == -INF else softcap * mp.tanh(v / softcap), 1, 1)(z)
