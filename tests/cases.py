"""Calls that several test files share."""

import functools

import numpy as np
import pytest

import logitkit as lk

SHAPE = (4, 5)
LABELS = [1, 0, 4, 2]
OTHER = np.linspace(-1.0, 2.0, 20, dtype=np.float32).reshape(SHAPE) ** 2


def _labels(x, axis):
    return np.zeros([size for i, size in enumerate(x.shape) if i != axis % x.ndim], np.int32)


def _cross_entropy(x, axis=-1, **options):
    return lk.cross_entropy(x, _labels(x, axis), axis=axis, reduction="none", **options)


# Each public function as function(logits, axis=-1, **options), for logits of any shape.
FUNCTIONS = {
    "softmax": lk.softmax,
    "log_softmax": lk.log_softmax,
    "logsumexp": lk.logsumexp,
    "cross_entropy": _cross_entropy,
    "log_prob": lambda x, axis=-1, **options: lk.log_prob(x, _labels(x, axis), axis, **options),
    "entropy": lk.entropy,
    "kl_divergence": lambda x, axis=-1, **options: lk.kl_divergence(x, x + x, axis, **options),
    "filter_logits": functools.partial(lk.filter_logits, top_k=3),
    "sample": functools.partial(lk.sample, seed=1),
}


def each(table, without=()):
    return pytest.mark.parametrize("name", [key for key in table if key not in without])


# Each differentiable function of logits of SHAPE. `m` is logitkit or the oracle.
DIFFERENTIABLE = {
    "softmax": lambda m, x, **options: m.softmax(x, **options),
    "log_softmax": lambda m, x, **options: m.log_softmax(x, **options),
    "logsumexp": lambda m, x, **options: m.logsumexp(x, **options),
    "label_loss": lambda m, x, **options: m.cross_entropy(x, LABELS, reduction="none", **options),
    "smoothed_loss": lambda m, x, **options: m.cross_entropy(
        x, LABELS, label_smoothing=0.125, z_loss=0.25, class_weight=[1, 2, 3, 4, 0.5], **options
    ),
    "soft_loss": lambda m, x, **options: m.cross_entropy(
        x, [[0.25, 0.5, 0.25, 0.0, 0.0]] * 4, reduction="none", **options
    ),
    "log_prob": lambda m, x, **options: m.log_prob(x, LABELS, **options),
    "entropy": lambda m, x, **options: m.entropy(x, **options),
    "kl_from": lambda m, x, **options: m.kl_divergence(x, OTHER, **options),
    "filter_logits": lambda m, x, **options: m.filter_logits(x, top_k=3, **options),
}

# Every function with every option, as function(logits, arrays), where arrays are `OPTIONS` moved
# to the library and device of the logits.
OPTIONS = {
    "labels": np.int32(LABELS),
    "probabilities": np.full(SHAPE, 0.2, np.float32),
    "other": OTHER,
    "layer": np.eye(5, dtype=np.float32) + 0.25,
    "where": np.arange(5) != 3,
    "class_weight": np.float32([1, 2, 3, 4, 0.5]),
    "fraction": np.float32([0.25, 0.5, 0.75, 0.875]),
    "count": np.int32([3, 0, 1, 2]),
}


def _common(a):
    return {"temperature": a["fraction"], "where": a["where"]}


def _loss(a):
    names = ("sample_weight", "label_smoothing", "z_loss")
    return dict(_common(a), **dict.fromkeys(names, a["fraction"]), class_weight=a["class_weight"])


def _filters(a):
    return dict(_common(a), top_k=a["count"], top_p=a["fraction"], min_p=a["fraction"] / 8)


SMOOTH_CALLS = {
    "softmax": lambda x, a: lk.softmax(x),
    "softmax_options": lambda x, a: lk.softmax(x, **_common(a)),
    "log_softmax": lambda x, a: lk.log_softmax(x, 0, temperature=0.5),
    "logsumexp": lambda x, a: lk.logsumexp(x),
    "logsumexp_options": lambda x, a: lk.logsumexp(x, None, where=a["where"], keepdims=True),
    "signed_logsumexp": lambda x, a: lk.logsumexp(x, weights=a["class_weight"], return_sign=True)[
        0
    ],
    "label_loss": lambda x, a: lk.cross_entropy(x, a["labels"]),
    "label_loss_options": lambda x, a: lk.cross_entropy(x, a["labels"], **_loss(a)),
    "soft_loss": lambda x, a: lk.cross_entropy(x, a["probabilities"], reduction="sum"),
    "linear_loss": lambda x, a: lk.linear_cross_entropy(x, a["layer"], a["labels"], chunk_size=3),
    "log_prob": lambda x, a: lk.log_prob(x, a["labels"], **_common(a)),
    "entropy": lambda x, a: lk.entropy(x, **_common(a)),
    "kl_divergence": lambda x, a: lk.kl_divergence(x, a["other"], **_common(a)),
    "filter_logits": lambda x, a: lk.softmax(lk.filter_logits(x, **_filters(a))),
    "top_log_probs": lambda x, a: lk.top_log_probs(x, 2, **_common(a)).log_probs,
    "penalties": lambda x, a: lk.apply_penalties(
        x, a["labels"][None, :], repetition=a["fraction"], frequency=0.5
    ),
    "binary_loss": lambda x, a: lk.binary_cross_entropy(
        x, a["probabilities"], pos_weight=a["class_weight"]
    ),
    "linear_entropy": lambda x, a: lk.linear_log_prob(
        x, a["layer"], a["labels"], softcap=4.0, return_entropy=True, chunk_size=2
    )[1],
    "linear_kl": lambda x, a: lk.linear_kl_divergence(
        x, a["layer"], a["other"], a["layer"], chunk_size=2
    ),
}
LINEAR = [name for name in SMOOTH_CALLS if name.startswith("linear")]
CALLS = SMOOTH_CALLS | {
    "sample": lambda x, a: lk.sample(x, seed=2**63 + 5, step=3, num_samples=2),
    "sample_numbers": lambda x, a: lk.sample(x, temperature=0.5, top_k=3, top_p=0.9, seed=1),
    "sample_options": lambda x, a: lk.sample(x, seed=a["labels"], step=a["count"], **_filters(a)),
    "sample_log_prob": lambda x, a: lk.sample(x, seed=1, return_log_prob=True, **_filters(a))[1],
}


def options_on(move):
    return {name: move(array) for name, array in OPTIONS.items()}
