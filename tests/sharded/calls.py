"""The calls that every engine makes, on rows that are special in every way, and their truth."""

import functools
from typing import NamedTuple

import numpy as np
import oracle
from numpy import inf, nan

import logitkit as lk

LAYOUTS = ("batch", "classes", "both")


class Call(NamedTuple):
    """`function(m, arrays)`, where `m` is logitkit or the oracle."""

    function: object
    wrt: tuple = ("x",)


def inputs(rows, classes):
    """Row 0 is confident, 1 is dead, 2 has +inf on both sides, 3 ties across the split."""
    random = np.random.default_rng(0)
    x, other, soft = 2 * random.standard_normal((3, rows, classes))
    where = random.random((rows, classes)) < 0.8
    where[:, [0, -1]], where[-1] = True, False
    labels = np.resize([classes - 1, 0], rows)
    x[0, -1], x[3, [0, -1]] = 30, 9
    x[4, : classes // 2 + 1] = -inf  # A whole shard of the row is dead.
    special = x.copy()
    special[1], special[2, [0, -1]], special[5, -1] = -inf, inf, nan
    soft = np.where(where & (x > -inf), np.exp(soft), 0)
    arrays = {
        "x": x,
        "special": special,
        "hidden": np.where(where, x, nan),
        "other": other,
        "soft": soft / np.maximum(soft.sum(-1, keepdims=True), 1e-9),
        "class_weight": np.linspace(0.5, 2, classes),
        "temperature": np.linspace(0.5, 2, rows),
        "cold": np.where(np.arange(rows) == 3, 0, 1.5),
        "weight": np.arange(rows) % 3 / 2,
        "fraction": np.linspace(0.3, 0.9, rows),
    }
    integers = {
        "labels": labels,
        "targets": np.where(np.arange(rows) == 2, -100, labels),
        "count": np.arange(rows) % 4 * 2,
    }
    return (
        {name: array.astype(np.float32) for name, array in arrays.items()}
        | {name: array.astype(np.int32) for name, array in integers.items()}
        | {"where": where}
    )


def _shaped(a):
    return {"temperature": a["temperature"], "where": a["where"]}


def _loss(a):
    shares = dict.fromkeys(("label_smoothing", "z_loss"), a["fraction"])
    return _shaped(a) | shares | {"class_weight": a["class_weight"], "sample_weight": a["weight"]}


def _filters(a):
    return {"temperature": a["cold"], "top_k": a["count"], "top_p": a["fraction"], "min_p": 0.01}


def _over_all(m, x):
    return lk.log_softmax(x, None) if m is lk else m.log_softmax(x.ravel()).reshape(x.shape)


_SHAPED = ("hidden", "temperature")
REDUCING = {
    "softmax": Call(lambda m, a: m.softmax(a["special"], temperature=a["cold"]), ("special",)),
    "log_softmax": Call(lambda m, a: m.log_softmax(a["hidden"], **_shaped(a)), _SHAPED),
    "all_axes": Call(lambda m, a: _over_all(m, a["x"])),
    "logsumexp": Call(lambda m, a: m.logsumexp(a["special"]), ("special",)),
    "label_loss": Call(lambda m, a: m.cross_entropy(a["x"], a["targets"])),
    "smoothed_loss": Call(
        lambda m, a: m.cross_entropy(
            a["x"], a["targets"], reduction="none", label_smoothing=0.125, z_loss=0.25
        )
    ),
    "label_loss_options": Call(
        lambda m, a: m.cross_entropy(a["hidden"], a["targets"], **_loss(a)),
        (*_SHAPED, "class_weight"),
    ),
    "soft_loss_options": Call(
        lambda m, a: m.cross_entropy(a["hidden"], a["soft"], reduction="sum", **_loss(a)), _SHAPED
    ),
    "log_prob": Call(lambda m, a: m.log_prob(a["special"], a["labels"]), ("special",)),
    "entropy": Call(lambda m, a: m.entropy(a["hidden"], **_shaped(a)), _SHAPED),
    "kl_divergence": Call(
        lambda m, a: m.kl_divergence(a["hidden"], a["other"], **_shaped(a)), (*_SHAPED, "other")
    ),
}
GATHERING = {
    "filter_logits": lambda a: lk.filter_logits(a["hidden"], where=a["where"], **_filters(a)),
    "sample": lambda a: lk.sample(a["x"], seed=2**63 + 5, step=3, num_samples=50),
    "sample_numbers": lambda a: lk.sample(a["x"], top_k=5, top_p=0.9, seed=1, num_samples=50),
    "sample_by_row": lambda a: lk.sample(a["x"], seed=a["labels"], step=a["count"], **_filters(a)),
    "top_log_probs": lambda a: (
        lk.top_log_probs(a["other"], 3, temperature=a["temperature"]).log_probs
    ),
    "penalties": lambda a: lk.apply_penalties(a["x"], a["count"][:, None], frequency=a["fraction"]),
}

HIDDEN, WEIGHT = np.random.default_rng(2).standard_normal((2, 13, 3), np.float32)


def _linear_loss(m, h, w, labels):
    if m is lk:
        return lk.linear_cross_entropy(h, w, labels, softcap=3.0, label_smoothing=0.1, chunk_size=3)
    return oracle.cross_entropy(oracle.head(h, w, softcap=3), labels, label_smoothing=0.1)


def _linear_kl(m, h, w, labels):
    if m is lk:
        return lk.linear_kl_divergence(h, w, h, w, logit_scale=(1.0, 2.0), chunk_size=3).sum()
    return oracle.kl_divergence(oracle.head(h, w), oracle.head(h, w, logit_scale=2)).sum()


LINEAR = {"loss": _linear_loss, "kl": _linear_kl}


def check_linear(name, shape, value, *gradients):
    function = functools.partial(LINEAR[name], oracle, labels=inputs(*shape)["targets"])
    arrays = HIDDEN[: shape[0]], WEIGHT[: shape[1]]
    np.testing.assert_allclose(value, float(function(*arrays)), rtol=1e-5)
    for ours, right in zip(gradients, oracle.grad(function, *arrays), strict=True):
        np.testing.assert_allclose(ours, right, atol=1e-5 * np.abs(right).max())


def upstream(shape):
    return np.asarray(np.random.default_rng(1).standard_normal(shape), np.float32)


@functools.cache
@np.errstate(invalid="ignore")  # NumPy 2.0 warns when it casts mpmath's NaN
def truth(name, shape):
    """A call's value and gradients."""
    call, arrays = REDUCING[name], inputs(*shape)
    value = np.asarray(call.function(oracle, arrays)).astype(float)

    def function(*values):
        return call.function(oracle, arrays | dict(zip(call.wrt, values, strict=True)))

    if call.wrt != ("special",):
        given = [arrays[key] for key in call.wrt]
        return value, oracle.grad(function, *given, upstream=upstream(value.shape))
    # Differences do not see limits or NaN, so those rows are set as the manual says.
    special, weights = arrays["special"], upstream(value.shape)
    (gradient,) = oracle.grad(function, np.where(np.isnan(special), 0, special), upstream=weights)
    gradient[2] = (special[2] == inf) * weights[2] / 2 if name == "logsumexp" else 0
    if name == "softmax":
        gradient[3] = 0
    gradient[5] = nan
    return value, [gradient]


def check_value(name, shape, value):
    expected = truth(name, shape)[0]
    assert value.shape == expected.shape
    np.testing.assert_allclose(value, expected, rtol=1e-5)


def check_gradients(name, shape, gradients):
    for gradient, expected in zip(gradients, truth(name, shape)[1], strict=True):
        known = ~np.isnan(expected)
        assert np.isnan(gradient[~known]).any() or known.all()
        scale = np.abs(expected[known]).max()
        np.testing.assert_allclose(gradient[known], expected[known], rtol=1e-5, atol=2e-6 * scale)


def check_unsplit(name, shape, value):
    expected = GATHERING[name](inputs(*shape))
    assert value.shape == expected.shape
    np.testing.assert_allclose(value, expected, rtol=1e-6)
