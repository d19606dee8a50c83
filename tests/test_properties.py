"""Properties of arbitrary rows. conftest.py seeds Hypothesis."""

import numpy as np
import oracle
from harness import assert_close
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy import inf, nan

import logitkit as lk

SHAPE = (3, 19)  # one shape, so that JAX compiles once
# Sixteenths add and subtract without rounding, and tie often.
sixteenths = st.integers(-320, 320).map(lambda n: n / 16)
finite = arrays(np.float32, SHAPE, elements=sixteenths)
anything = arrays(
    np.float32,
    SHAPE,
    elements=sixteenths | st.floats(width=32, allow_subnormal=False, allow_nan=False),
)
masks = arrays(bool, SHAPE)
temperatures = arrays(np.float32, 3, elements=st.sampled_from([0, 0.125, 0.75, 1, 3, 100]))
labels = arrays(np.int32, 3, elements=st.integers(0, 18))
fractions = arrays(np.float32, 3, elements=st.integers(0, 32).map(lambda n: n / 32))


@given(x=anything, keep=masks, temperature=temperatures)
def test_any_row_matches_the_oracle(backend, x, keep, temperature):
    x, options = np.where(keep, x, nan), {"where": keep, "temperature": temperature}
    for name in ("softmax", "entropy"):
        expected = getattr(oracle, name)(x, **options)
        assert_close(backend.run(getattr(lk, name), x, **options), expected, 3e-5, atol=1e-35)
    total = backend.run(lk.logsumexp, x, where=keep)
    assert_close(total, oracle.logsumexp(x, where=keep), atol=1e-5)


@given(x=finite, shift=st.integers(-10_000, 10_000))
def test_a_shift_changes_nothing(backend, x, shift):
    for function in (lk.softmax, lk.log_softmax, lk.entropy):
        assert_close(backend.run(function, x + shift), backend.run(function, x))


@given(x=finite, order=st.permutations(range(19)))
def test_softmax_is_a_distribution_that_follows_its_entries(backend, x, order):
    p = backend.run(lk.softmax, x)
    assert_close(p.sum(-1, float), np.ones(3))
    assert np.array_equal(p.max(-1), p[np.arange(3), x.argmax(-1)])
    assert_close(backend.run(lk.softmax, x[:, order]), p[:, order])


@given(x=finite, keep=masks, targets=labels, smoothing=fractions, weight=fractions)
def test_indices_and_one_hot_rows_give_the_oracles_loss(
    backend, x, keep, targets, smoothing, weight
):
    options = {"where": keep, "label_smoothing": smoothing, "sample_weight": weight}
    expected = oracle.cross_entropy(x, targets, reduction="none", **options)
    for form in (targets, np.eye(19, dtype=np.float32)[targets]):
        loss = backend.run(lk.cross_entropy, x, form, reduction="none", **options)
        assert_close(loss, expected, rtol=2e-5)


@given(p=finite, q=finite, keep=masks)
def test_kl_divergence_is_right_and_never_negative(backend, p, q, keep):
    divergence = backend.run(lk.kl_divergence, p, q, where=keep)
    assert np.all(divergence >= 0)
    assert_close(divergence, oracle.kl_divergence(p, q, where=keep), rtol=1e-4, atol=1e-12)


@given(
    x=finite,
    temperature=temperatures,
    top_k=labels,
    top_p=fractions,
    min_p=fractions,
    seed=st.integers(0, 2**64 - 1),
)
def test_a_draw_is_among_what_exact_filters_keep(
    backend, x, temperature, top_k, top_p, min_p, seed
):
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    expected = oracle.filter_logits(x, **options).astype(float)
    assert_close(backend.run(lk.filter_logits, x, **options), expected)
    assert np.all(expected[np.arange(3), backend.run(lk.sample, x, seed=seed, **options)] > -inf)
