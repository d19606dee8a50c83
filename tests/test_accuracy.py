"""The bound (8 + 2d) eps, on any row length, axis and layout."""

import functools

import ml_dtypes
import numpy as np
import oracle
import pytest
from harness import assert_close, dtypes, normal

import logitkit as lk

EDGES = [1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 257, 1025]
# Where a shape costs a compilation or a task graph, these stand for the lengths above.
FEW = [1, 17, 257]


@functools.cache
def reference(length, dtype, temperature=1.0):
    """A flat, an ordinary, a far-off and a confident row, with their exact results."""
    pool = normal(4, min(length, 300), scale=1, dtype="float64") * [[0.01], [3], [10], [1]]
    x = pool[:, np.random.default_rng(1).permutation(length) % pool.shape[1]]
    x[2] += 1000
    x[3, length // 2] = 30
    x = x.astype(dtype)
    labels = np.array([0, length - 1, length // 3, length // 2])
    exact = oracle.log_softmax(x, temperature=temperature)
    probabilities, logs = np.empty((2, *x.shape))
    for row in range(4):  # rounding only the distinct values keeps long rows quick
        _, first, inverse = np.unique(x[row].astype(float), True, True)
        logs[row] = exact[row, first].astype(float)[inverse]
        probabilities[row] = np.array([*map(oracle.mp.exp, exact[row, first])], float)[inverse]
    return x, labels, probabilities, logs, oracle.logsumexp(x).astype(float)


def assert_within(actual, expected, bound, dtype):
    error = np.abs(actual.astype(float) - expected)
    worst = np.max(error / (bound + np.finfo(dtype).smallest_normal))
    assert worst <= 1, f"the error is {worst:.3g} times the bound"


def check_bound(backend, length, dtype, temperature=1.0, axis=-1, arrange=lambda x: x):
    x, labels, probabilities, logs, totals = reference(length, dtype, temperature)
    wide = "float64" if dtype == "float64" else "float32"
    eps, top = np.finfo(wide).eps, x.astype(float).max(-1, keepdims=True)
    distance = (top - x.astype(float)) / temperature
    # The runner-up decides the log-probability of the maximum.
    runner_up = np.sort(distance)[:, min(1, length - 1), None]
    log_bound = (8 + 2 * np.maximum(distance, runner_up)) * eps * np.abs(logs)
    picked = np.arange(4), labels

    logits = arrange(backend.asarray(np.moveaxis(x, -1, axis).copy()))
    options = {"axis": axis, "temperature": temperature}
    both = options | ({"dtype": backend.dtype(wide)} if dtype != wide else {})
    result = np.moveaxis(backend.run(lk.softmax, logits, **both), axis, -1)
    assert_within(result, probabilities, (8 + 2 * distance) * eps * probabilities, wide)
    result = np.moveaxis(backend.run(lk.log_softmax, logits, **both), axis, -1)
    assert_within(result, logs, log_bound, wide)
    result = backend.run(lk.log_prob, logits, labels, **options)
    assert_within(result, logs[picked], log_bound[picked], wide)
    result = backend.run(lk.cross_entropy, logits, labels, reduction="none", **options)
    assert_within(result, -logs[picked], log_bound[picked], wide)
    scale = np.maximum(np.abs(totals), np.abs(top[:, 0]))
    assert_within(backend.run(lk.logsumexp, logits, axis), totals, 8 * eps * scale, wide)


@dtypes("float32", "float64")
@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("length", FEW)
def test_bound(backend, length, axis, dtype):
    check_bound(backend, length, dtype, axis=axis)


@pytest.mark.needs("quick")
@dtypes("float32", "float64")
@pytest.mark.parametrize("axis", [-1, 0])
def test_bound_on_every_short_length_and_block_edge(backend, axis, dtype):
    for length in sorted({*range(1, 71), *EDGES}):
        check_bound(backend, length, dtype, axis=axis)


@pytest.mark.large
@dtypes("float32", "float64")
@pytest.mark.parametrize("axis", [-1, 0])
def test_bound_on_long_rows(backend, axis, dtype):
    check_bound(backend, 128_257, dtype, axis=axis)


@dtypes("float32", "float64")
@pytest.mark.parametrize("temperature", [0.3, 7.0])
def test_bound_after_temperature(backend, temperature, dtype):
    check_bound(backend, 257, dtype, temperature)


@dtypes("float16", "bfloat16")
def test_half_precision_is_computed_in_float32(backend, dtype):
    check_bound(backend, 257, dtype)


@pytest.mark.needs("strides")
@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("length", [257, pytest.param(128_257, marks=pytest.mark.large)])
def test_bound_on_other_layouts(backend, axis, length):
    def column_major(x):
        return backend.asarray(backend.to_numpy(x).T.copy()).T

    def every_other(x):
        return backend.asarray(backend.to_numpy(x).repeat(2, 0).repeat(2, 1))[::2, ::2]

    for arrange in (column_major, every_other):
        check_bound(backend, length, "float32", axis=axis, arrange=arrange)


@pytest.mark.large
@dtypes("float32", "float64")
@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize(("length", "value"), [(2**20 + 3, -0.125), (70_001, -17)])
def test_equal_terms_do_not_drift(backend, length, value, axis, dtype):
    x = np.full((2, length), value, dtype)
    x[:, 7] = 0
    expected = float(1 / (1 + (length - 1) * oracle.mp.exp(value)))
    result = backend.run(lk.softmax, np.moveaxis(x, -1, axis).copy(), axis)
    assert_close(result.take(7, axis), [expected] * 2, rtol=8 * np.finfo(dtype).eps)


@dtypes("float16", "bfloat16")
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_half_precision_rounds_once_and_to_subnormals(backend, name, dtype):
    x = normal(4, 257, dtype=dtype)
    result = backend.run(getattr(lk, name), x)
    expected, info = getattr(oracle, name)(x).astype(float), ml_dtypes.finfo(dtype)
    power = np.maximum(2 ** np.floor(np.log2(np.abs(expected))), float(info.smallest_normal))
    half_step = power * float(info.eps) / 2
    assert np.all(np.abs(result.astype(float) - expected) <= half_step + 1e-5 * np.abs(expected))


@dtypes("float32", "float64")
def test_entropy(backend, dtype):
    x = reference(257, dtype)[0]
    assert_close(backend.run(lk.entropy, x), oracle.entropy(x), rtol=72 * np.finfo(dtype).eps)


@pytest.mark.parametrize("noise", [1, 1e-2, 1e-4, 3e-5])
@pytest.mark.parametrize("offset", [0, 5, -50, 1e6])
def test_kl_divergence_of_nearly_equal_rows(backend, noise, offset):
    p = normal(4, 257)
    q = p + normal(4, 257, scale=noise, seed=1) + offset
    assert_close(backend.run(lk.kl_divergence, p, q), oracle.kl_divergence(p, q), rtol=1e-5)


@pytest.mark.pinned
@pytest.mark.parametrize(
    ("p", "q", "temperature"),
    [
        ([1, 0, -1e9], [0, 2, np.finfo("float32").min], 0.7),  # q's shift overflows
        ([0, -100, -np.inf], [0, -3e38, 0], 1.5),
        ([0, -100, -100], [0, -3e38, -100], 1.001),  # p underflows, and its term does not
        ([0, -35, -np.inf], [0, -34.86, -np.inf], 1.001),
        ([np.inf, 0, 0], [0, -20, -np.inf], 1.001),
        ([3e38, 3e38, -3e38], [-3e38, -3e38, -3e38], 0.5),
    ],
    ids=str,
)
def test_kl_divergence_at_the_limits_of_float32(backend, p, q, temperature):
    p, q, temperature = np.float32(p), np.float32(q), float(np.float32(temperature))
    expected = oracle.kl_divergence(p, q, temperature=temperature)
    assert_close(backend.run(lk.kl_divergence, p, q, temperature=temperature), expected, 1e-5)


def test_entropy_of_confident_rows(backend):
    x = normal(4, 257, scale=1) + np.float32([[1000], [0], [-50], [7]])
    x[:, 5] += [8, 15, 22, 30]
    assert_close(backend.run(lk.entropy, x), oracle.entropy(x), rtol=1e-5)


@pytest.mark.large
@pytest.mark.needs("native")
def test_equal_terms_do_not_drift_in_a_huge_row(backend):
    result = backend.run(lk.softmax, np.full(2**26, 0.3, np.float32))
    assert_close([result.min(), result.max()], [2.0**-26] * 2, rtol=8 * np.finfo("float32").eps)


def test_kl_divergence_of_distant_rows(backend):
    p, q = normal(4, 257, scale=40), normal(4, 257, scale=40, seed=1)
    assert_close(backend.run(lk.kl_divergence, p, q), oracle.kl_divergence(p, q), rtol=1e-5)


def test_kl_divergence_of_equal_models_is_never_negative(backend):
    p = normal(64, 257)
    divergence = backend.run(lk.kl_divergence, p, p + normal(64, 257, scale=1e-6, seed=1))
    assert np.all((divergence >= 0) & (divergence < 1e-10))
    assert np.all(backend.run(lk.kl_divergence, p, p) == 0)
