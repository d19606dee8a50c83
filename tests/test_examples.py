"""The worked examples, and the cases that other libraries get wrong."""

import numpy as np
import pytest
from harness import assert_close, dtypes, f32
from numpy import inf

import logitkit as lk

WORDS = [2.0, 2.5, 0.1, -1.0]


@pytest.mark.parametrize(
    ("logits", "temperature", "expected", "atol"),
    [
        ([2.0, 1.0, 0.1], 1, [0.65900114, 0.24243297, 0.09856589], 0),
        ([1000, 1001, 1002], 1, [0.09003057, 0.24472847, 0.66524096], 0),
        ([2.5, 1.2, 0.3], 1, [0.7229, 0.1970, 0.0801], 5e-5),
        ([1.0, 1.2, 0.9], 1, [0.31987306, 0.39069383, 0.28943311], 0),
        ([2.0, 1.0, 0.5], 1, [0.62853172, 0.23122390, 0.14024438], 0),
        ([5.0, 1.0, 0.2], 1, [0.97414105, 0.01784202, 0.00801693], 0),
        ([2.0, 1.0, 0.1], 0.5, [0.86377712, 0.11689952, 0.01932336], 0),
        ([2.0, 1.0, 0.1], 2, [0.50168776, 0.30428901, 0.19402324], 0),
        (WORDS, 0.2, [0.076, 0.924, 0.000, 0.000], 5e-4),
        (WORDS, 1, [0.351, 0.579, 0.053, 0.017], 5e-4),
        (WORDS, 3, [0.325, 0.384, 0.172, 0.119], 5e-4),
    ],
)
def test_worked_softmax(backend, logits, temperature, expected, atol):
    result = backend.run(lk.softmax, backend.asarray(logits), temperature=temperature)
    assert_close(result, expected, atol=atol)


def test_worked_cross_entropy(backend):
    logits = f32([[2.5, 1.2, 0.3], [-1.0, 3.0, 0.5]])
    assert_close(backend.run(lk.cross_entropy, logits, [0, 1]), 0.2101, atol=5e-5)


@pytest.mark.parametrize(
    ("logits", "targets", "smoothing", "expected"),
    [
        ([0, -20], 0, 0.0, 2.0611536e-9),
        ([1e8, 1e8, 1e8], 0, 0.0, 1.0986123),
        ([[0, 1], [-inf, -inf]], [0, -100], 0.0, 1.3132617),
        ([-inf, 0, 1], [0.0, 0.0, 1.0], 0.0, 0.31326169),
        ([-inf, 0, 1], [0.0, 0.0, 1.0], 0.1, 0.36326169),
    ],
)
def test_hard_losses(backend, logits, targets, smoothing, expected):
    loss = backend.run(lk.cross_entropy, f32(logits), targets, label_smoothing=smoothing)
    assert_close(loss, expected)


@pytest.mark.needs("grad")
@pytest.mark.parametrize(
    ("function", "logits", "expected"),
    [
        (lambda x: lk.cross_entropy(x, 0), [0, -20], [-2.0611536e-9, 2.0611536e-9]),
        (lk.logsumexp, [1e8, 1e8, 1e8], [1 / 3] * 3),
        (
            lambda x: lk.logsumexp(lk.logsumexp(x)),
            [[-inf, -inf], [0, 1]],
            [[0, 0], [0.26894142, 0.73105858]],
        ),
        (
            lambda x: lk.cross_entropy(x, [0, -100]),
            [[0, 1], [-inf, -inf]],
            [[-0.73105858, 0.73105858], [0, 0]],
        ),
    ],
)
def test_hard_gradients(backend, function, logits, expected):
    assert_close(backend.grad(function, f32(logits))[0], expected)


@pytest.mark.large
@dtypes("float16")
def test_more_half_precision_terms_than_it_can_count(backend, dtype):
    logs = backend.run(lk.log_softmax, np.zeros(70_000, dtype))
    assert_close(logs, np.full(70_000, -11.156, dtype))
    loss = backend.run(lk.cross_entropy, np.zeros((70_000, 2), dtype), np.zeros(70_000, int))
    assert_close(loss, 0.69314718)


@pytest.mark.large
def test_small_terms_add_up_along_a_strided_axis(backend):
    logits = np.full((2**18, 2), -17, np.float32)
    logits[0] = 0
    assert_close(backend.run(lk.softmax, logits, axis=0)[0], [0.98926396] * 2, rtol=1e-6)


def test_small_integers_do_not_wrap(backend):
    assert_close(backend.run(lk.softmax, np.int8([-100, 100])), [0, 1], atol=1e-80)


def test_draw_at_a_tiny_temperature(backend):
    assert backend.run(lk.sample, f32([10, 12, 11]), temperature=2e-38, seed=0) == 1


@pytest.mark.large
@dtypes("bfloat16")
def test_draws_from_bfloat16_cover_the_row(backend, dtype):
    draws = backend.run(lk.sample, np.zeros(1024, dtype), seed=0, num_samples=10_000)
    assert abs(draws.mean() - 511.5) < 4 * 296 / 100  # four standard errors


@pytest.mark.large
@dtypes()
def test_top_p_counts_a_flat_row_exactly(backend, dtype):
    kept = backend.run(lk.filter_logits, np.zeros(50_001, dtype), top_p=0.9) > -inf
    assert np.array_equal(kept, np.arange(50_001) < 45_001)
