"""NumPy with `scipy.special`, or CuPy with its twin."""

import math

from benchmarks.plain.base import Plain


class NumPyStyle(Plain):
    """What NumPy, CuPy and JAX spell alike."""

    def linear(self, hidden, weight, bias):
        logits = hidden @ weight.T
        return (logits if bias is None else logits + bias).astype("float32", copy=False)

    def pick(self, x, y, axis=-1):
        if y.ndim == x.ndim:
            return self.xp.take_along_axis(x, y, axis)
        return self.xp.take_along_axis(x, self.xp.expand_dims(y, axis), axis).squeeze(axis)

    def label_loss(self, x, y, axis):
        return -self.pick(self.log_softmax(x, axis), y, axis)

    def cross_entropy(
        self, logits, y, axis=-1, reduction="mean", ignore_index=None, class_weight=None,
        sample_weight=None, label_smoothing=0, z_loss=0, temperature=None, where=None,
    ):  # fmt: skip
        x, weights = self.prepare(logits, temperature, where), sample_weight
        if ignore_index is not None:
            weights = y != ignore_index
            y = y * weights
        if y.ndim == x.ndim:
            losses = -(y * self.log_softmax(x, axis)).sum(axis)
        elif label_smoothing:
            log_p = self.xp.moveaxis(self.log_softmax(x, axis), axis, -1)
            spread = log_p.mean(-1)
            if class_weight is not None:
                spread = log_p @ class_weight / (len(class_weight) * class_weight[y])
            losses = (label_smoothing - 1) * self.pick(log_p, y) - label_smoothing * spread
        else:
            losses = self.label_loss(x, y, axis)
        if z_loss:
            losses = losses + z_loss * self.logsumexp(logits, axis) ** 2
        if class_weight is not None:
            weights = class_weight[y] if weights is None else class_weight[y] * weights
        return self.reduce(losses, reduction, weights)

    def reduce(self, losses, reduction, weights):
        if weights is not None:
            losses = losses * weights
        if reduction != "mean":
            return losses if reduction == "none" else losses.sum()
        return losses.mean() if weights is None else losses.sum() / weights.sum()

    def filter_logits(
        self, x, axis=-1, temperature=None, top_k=None, top_p=None, min_p=None, where=None
    ):
        """Each filter is a threshold, so only top-p sorts, and it sorts no indices."""
        xp = self.xp
        x = xp.moveaxis(self.prepare(x, temperature, where), axis, -1)
        if top_k:
            x = xp.where(x >= self.top_values(x, top_k).min(-1, keepdims=True), x, -math.inf)
        if top_p:
            ranked = xp.sort(x, -1)[..., ::-1]
            last = (xp.cumsum(self.softmax(ranked), -1)[..., :-1] < top_p).sum(-1, keepdims=True)
            x = xp.where(x >= self.pick(ranked, last), x, -math.inf)
        if min_p:
            x = xp.where(x >= x.max(-1, keepdims=True) + math.log(min_p), x, -math.inf)
        return xp.moveaxis(x, -1, axis)

    def sample(
        self, x, axis=-1, temperature=None, top_k=None, where=None, seed=None, step=0,
        num_samples=None, return_log_prob=False, **filters,
    ):  # fmt: skip
        if temperature == 0:
            return x.argmax(axis)
        x = self.xp.moveaxis(self.prepare(x, None, where), axis, -1).astype("float32", copy=False)
        if top_k:
            x, order = self.top_k(x, top_k)
        x = self.filter_logits(x, temperature=temperature, **filters)
        draws = self.draw(x, seed, step, num_samples or 1)
        log_probs = self.pick(self.log_softmax(x), draws)[..., 0] if return_log_prob else None
        if top_k:
            draws = self.pick(order, draws)
        draws = draws if num_samples else draws[..., 0]
        return (draws, log_probs) if return_log_prob else draws

    def top_log_probs(self, x, k, axis=-1, temperature=None, where=None):
        log_p = self.xp.moveaxis(self.log_softmax(x, axis, temperature, where), axis, -1)
        return tuple(self.xp.moveaxis(part, -1, axis) for part in self.top_k(log_p, k))

    def apply_penalties(
        self, x, tokens, axis=-1, repetition=1.0, presence=0.0, frequency=0.0, ignore_index=None,
        prompt=None,
    ):  # fmt: skip
        xp = self.xp
        if prompt is not None:
            x = self.apply_penalties(x, xp.concatenate([prompt, tokens], axis), axis, repetition)
            return self.apply_penalties(x, tokens, axis, 1.0, presence, frequency)
        x, tokens = xp.moveaxis(x, axis, -1), xp.moveaxis(tokens, axis, -1)
        if ignore_index is not None:
            tokens = xp.where(tokens == ignore_index, tokens[..., :1], tokens)
        seen = (*xp.ix_(*map(xp.arange, tokens.shape))[:-1], tokens)
        scores = x[seen]
        scores = xp.where(scores > 0, scores / repetition, scores * repetition) - presence
        return xp.moveaxis(self.overwrite(x, seen, scores, frequency), -1, axis)


class SciPy(NumPyStyle):
    def __init__(self, xp, special):
        self.xp, self.special, self.generator = xp, special, xp.random.default_rng(0)

    def softmax(self, x, axis=-1, temperature=None, where=None, dtype=None):
        return self.special.softmax(self.prepare(x, temperature, where), axis)

    def log_softmax(self, x, axis=-1, temperature=None, where=None, dtype=None):
        return self.special.log_softmax(self.prepare(x, temperature, where), axis)

    def logsumexp(self, x, axis=-1, where=None, weights=None, **rest):
        return self.special.logsumexp(self.prepare(x, None, where), axis, weights, **rest)

    def binary_cross_entropy(self, x, y, reduction="mean", sample_weight=None, pos_weight=None):
        xp = self.xp
        # Several times as fast as `logaddexp` or `log_expit`, which are not vectorised.
        softplus = xp.maximum(-x, 0) + xp.log1p(xp.exp(-xp.abs(x)))
        if pos_weight is not None:
            softplus *= 1 + (pos_weight - 1) * y
        return self.reduce((1 - y) * x + softplus, reduction, sample_weight)

    def fit_temperature(
        self, x, y, axis=-1, ignore_index=None, sample_weight=None, probabilities=None
    ):
        # What CalibratedClassifierCV(method="temperature") fits, without its cross-validation.
        from sklearn.calibration import _TemperatureScaling

        x = self.xp.log(x) if probabilities else x
        x, y = self.xp.moveaxis(x, axis, -1).reshape(y.size, -1), y.ravel()
        counts = slice(None) if ignore_index is None else y != ignore_index
        weights = None if sample_weight is None else sample_weight.ravel()[counts]
        return 1 / float(_TemperatureScaling().fit(x[counts], y[counts], weights).beta_)

    def top_values(self, x, k):
        return self.xp.partition(x, -k, -1)[..., -k:]

    def top_k(self, x, k):
        order = self.xp.argpartition(x, -k, -1)[..., -k:]
        order = self.pick(order, self.xp.argsort(-self.pick(x, order), -1))
        return self.pick(x, order), order

    def draw(self, x, seed, step, count):
        sums = self.xp.cumsum(self.xp.exp(x - x.max(-1, keepdims=True)), -1)
        points = sums[..., -1:] * (1 - self.generator.random((*x.shape[:-1], count), "float32"))
        return (sums[..., None, :] < points[..., None]).sum(-1)

    def overwrite(self, x, seen, scores, frequency):
        x = x.copy(order="K")
        x[seen] = scores
        if frequency:
            self.xp.add.at(x, seen, x.dtype.type(-frequency))
        return x
