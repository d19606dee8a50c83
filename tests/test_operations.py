"""Every kernel against its definition, on thousands of distinct rows; and the table itself.

A kernel's rarer turns depend on the data, and the oracle is too slow for so many rows.
"""

import numpy as np
import pytest
from cases import each
from harness import assert_close, f32, normal

import logitkit as lk
from logitkit._api.arguments import accept
from logitkit._api.planned import forget_plans
from logitkit._backends import backend_of
from logitkit._core.operation import TABLE
from logitkit._definitions.filters import Filters, kept
from logitkit._kernels import KernelFailure

ROWS = 2048
lengths = pytest.mark.parametrize("length", [7, pytest.param(300, marks=pytest.mark.large)])


def arrays(length, rows=ROWS):
    """Flat to confident rows, a quarter of them with ties, and a setting of each kind a row."""
    rng = np.random.default_rng(length)
    x = normal(rows, length, scale=1) * f32(np.geomspace(0.05, 12, rows)[:, None])
    x[::4] = np.round(x[::4] * 4) / 4
    where = rng.random(x.shape) < 0.9
    where[:, :3] = True
    soft = rng.random(x.shape) ** 4 * where
    return {
        "x": x,
        "q": x + normal(rows, length, scale=1, seed=1) * f32(10 ** rng.uniform(-3, 1, (rows, 1))),
        "where": where,
        "soft": f32(soft / soft.sum(-1, keepdims=True)),
        "labels": np.int32(np.where(rng.random(rows) < 0.1, -100, rng.integers(3, size=rows))),
        "tokens": np.int32(rng.integers(length, size=(rows, 9))),
        "weights": f32(rng.uniform(0.5, 2, length)),
        "t": f32(rng.uniform(0.5, 2, rows)),
        "share": f32(rng.uniform(0.05, 0.99, rows)),
        "k": np.int32(rng.integers(length, size=rows)),
    }


def loss(x, t, targets, a):
    options = {"label_smoothing": 0.1, "class_weight": a["weights"], "where": a["where"]}
    return lk.cross_entropy(x, targets, reduction="none", temperature=t, **options)


def every_weight(a):
    weights = {"class_weight": a["weights"], "sample_weight": a["share"] * (a["k"] % 5 != 0)}
    return {"label_smoothing": a["share"], "z_loss": 0.01, "where": a["where"], **weights}


def kept_by_every_filter(rows):
    return kept(rows.replace(temperature=0.7), Filters(5, 0.9, 0.01, None))


def keep_mask(x):
    """On a CPU, public calls reach this kernel only for a second derivative."""
    backend, rows = accept("x", x, 1, 1.0, None)
    return backend.run(kept_by_every_filter, rows)


# function(x, temperature, the other arrays)
SMOOTH = {
    "masked_softmax": lambda x, t, a: lk.softmax(x, where=a["where"]),
    "softmax": lambda x, t, a: lk.softmax(x, temperature=t),
    "log_softmax": lambda x, t, a: lk.log_softmax(x, temperature=t),
    "labels": lambda x, t, a: loss(x, t, a["labels"], a),
    "targets": lambda x, t, a: loss(x, t, a["soft"], a),
    "weighted_mean": lambda x, t, a: lk.cross_entropy(x, a["labels"], **every_weight(a)),
    "weighted_mean_of_targets": lambda x, t, a: lk.cross_entropy(x, a["soft"], **every_weight(a)),
    "tempered_z_loss": lambda x, t, a: lk.cross_entropy(
        x, a["labels"], temperature=t, **every_weight(a)
    ),
    "logsumexp": lambda x, t, a: lk.logsumexp(x),
    "entropy": lambda x, t, a: lk.entropy(x, temperature=t, where=a["where"]),
    "mean_loss": lambda x, t, a: lk.cross_entropy(x, a["labels"], temperature=t),
    "kl": lambda x, t, a: lk.kl_divergence(x, a["q"], temperature=t, where=a["where"]),
    "weighted_logsumexp": lambda x, t, a: lk.logsumexp(x + 10, weights=a["soft"], where=a["where"]),
    "binary_loss": lambda x, t, a: lk.binary_cross_entropy(
        x, a["soft"], reduction="none", sample_weight=a["where"], pos_weight=a["weights"]
    ),
    "weighted_binary_mean": lambda x, t, a: lk.binary_cross_entropy(
        x, a["where"], sample_weight=a["soft"], pos_weight=a["weights"]
    ),
    "binary_mean": lambda x, t, a: lk.binary_cross_entropy(x, a["soft"]),
    "pick": lambda x, t, a: lk.log_prob(
        x, np.where(a["where"][:, -4:], a["tokens"][:, :4], -100), temperature=a["t"]
    ),
    "filter": lambda x, t, a: lk.softmax(lk.filter_logits(x, temperature=t, top_k=5)),
    "top_log_probs": lambda x, t, a: lk.top_log_probs(x, 3, temperature=a["t"]).log_probs,
    "penalties": lambda x, t, a: lk.apply_penalties(
        x, a["tokens"][:, :4], prompt=a["tokens"], repetition=a["t"]
    ),
    "head": lambda x, t, a: lk.linear_log_prob(
        x,
        np.eye(x.shape[1], dtype="float32"),
        a["labels"],
        bias=x[0, :],
        logit_scale=0.5,
        softcap=20.0,
    ),
    "kl_from_a_prior": lambda x, t, a: lk.kl_divergence(x[:1, :], x),
}
SELECTING = {
    "filter": lambda x, t, a: lk.filter_logits(
        x, temperature=t, top_k=a["k"], top_p=a["share"], min_p=0.01
    ),
    "filter_mask": lambda x, t, a: keep_mask(x),
    "draw": lambda x, t, a: lk.sample(x, temperature=t, seed=1),
    "filtered_draw": lambda x, t, a: lk.sample(x, top_k=5, top_p=a["share"], min_p=0.05, seed=1),
    "top_k": lambda x, t, a: lk.top_log_probs(x, 5, where=a["where"]).indices,
    "penalise": lambda x, t, a: lk.apply_penalties(x, a["tokens"], repetition=t, frequency=0.5),
}


def on_both_paths(compute):
    with lk.portable():
        expected = compute()
    return compute(), expected


@pytest.mark.needs("default")
@lengths
@each(SMOOTH)
def test_values_and_gradients(backend, name, length):
    a = arrays(length)

    def function(x, t):
        return SMOOTH[name](x, t, a)

    found, expected = on_both_paths(lambda: backend.run(function, a["x"], a["t"]))
    assert_close(found, expected, rtol=3e-5, atol=1e-12)
    if backend.has("grad"):
        upstream = np.asarray(normal(*found.shape, scale=1, seed=2))
        pairs = on_both_paths(lambda: backend.grad(function, a["x"], a["t"], upstream=upstream))
        for ours, theirs in zip(*pairs, strict=True):
            # Terms cancel in a derivative, so its error scales with the largest in its row.
            scale = np.abs(theirs).max(-1, keepdims=True) + 1e-30
            assert np.max(np.abs(ours - theirs) / scale) < 1e-4


@pytest.mark.needs("default")
@lengths
@each(SELECTING)
def test_selections(backend, name, length):
    a = arrays(length)
    found, expected = on_both_paths(
        lambda: backend.run(lambda x, t: SELECTING[name](x, t, a), a["x"], a["t"])
    )
    alike = np.isclose(found, expected, rtol=2e-6, atol=1e-6).reshape(ROWS, -1).all(-1)
    assert np.count_nonzero(~alike) <= ("draw" in name or "filter" in name)  # Rounding may decide.


@pytest.mark.needs("torch", "default")
def test_the_cases_above_launch_every_kernel(backend, monkeypatch):
    a, launched = arrays(7, rows=8), set()
    x = backend.asarray(a["x"])
    launcher = backend_of(x).launcher({"x": x}, 1)
    launch = launcher.launch
    monkeypatch.setattr(launcher, "launch", lambda k, *rest: launched.add(k) or launch(k, *rest))
    forget_plans()
    try:
        for case in SMOOTH.values():
            backend.grad(lambda x, t, case=case: case(x, t, a), a["x"], a["t"])
        for case in SELECTING.values():
            backend.run(lambda x, t, case=case: case(x, t, a), a["x"], a["t"])
    finally:
        forget_plans()
    assert launched == set(launcher.kernels)
    assert launched <= {op.kernel for op in TABLE.values()}


@pytest.mark.needs("torch", "default")
@pytest.mark.parametrize("failing", ["forward", "backward"])
@each(SMOOTH)
def test_a_definition_stands_in_for_a_kernel_that_fails(backend, name, failing, monkeypatch):
    """What a kernel saves must suit its gradient's definition, and the other way round."""
    a = arrays(7, rows=16)
    x = backend.asarray(a["x"])
    launcher = backend_of(x).launcher({"x": x}, 1)
    launch = launcher.launch

    def fail(kernel, *rest):
        if kernel.endswith("_grad") == (failing == "backward"):
            raise KernelFailure
        return launch(kernel, *rest)

    def gradients():
        forget_plans()
        return backend.grad(lambda x, t: SMOOTH[name](x, t, a).square(), a["x"], a["t"])

    expected = gradients()
    monkeypatch.setattr(launcher, "launch", fail)
    try:
        for ours, right in zip(gradients(), expected, strict=True):
            assert_close(ours, right, rtol=1e-4, atol=1e-5 * np.abs(right).max())
    finally:
        forget_plans()


@each(TABLE)
def test_a_gradient_reads_only_what_its_operation_has(name):
    op = TABLE[name]
    for gradient in op.gradients:
        known = {*op.operands, *op.results, *(f"grad_{result}" for result in op.results)}
        optional = set(gradient.definition.__kwdefaults__ or ())
        assert set(gradient.operands) <= known | optional
        assert {n.removeprefix("grad_") for n in gradient.results} <= {"x", "temperature", *known}
