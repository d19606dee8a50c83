"""Dead entries, infinities, NaN and extreme temperatures. Any warning fails a test."""

import numpy as np
import oracle
import pytest
from cases import DIFFERENTIABLE, FUNCTIONS, LABELS, SHAPE, each
from harness import assert_close, dtypes, f32, normal
from numpy import inf, log, nan

import logitkit as lk

SPECIAL = f32([[0, -inf, 0, 0, 0], [-inf] * 5, [inf, 1, -inf, 2, inf], [0, 1, nan, -inf, inf]])
QUARTER, HALF = log(0.25), log(0.5)
EXPECTED = {
    "softmax": [[0.25, 0, 0.25, 0.25, 0.25], [0] * 5, [0.5, 0, 0, 0, 0.5], [nan] * 5],
    "log_softmax": [
        [QUARTER, -inf, QUARTER, QUARTER, QUARTER],
        [-inf] * 5,
        [HALF, -inf, -inf, -inf, HALF],
        [nan] * 5,
    ],
    "logsumexp": [-QUARTER, -inf, inf, nan],
    "label_loss": [inf, inf, -HALF, nan],
    "log_prob": [-inf, -inf, HALF, nan],
    "entropy": [-QUARTER, 0, -HALF, nan],
}
TIED = f32([[1, 3, 3, 0, -inf], [2, 2, 2, 2, 2], [-5, -1, -3, -2, -1], [0, 1, 7, 3, 4]])


@dtypes()
@each(EXPECTED)
def test_special_rows(backend, name, dtype):
    result = backend.run(lambda x: DIFFERENTIABLE[name](lk, x), SPECIAL.astype(dtype))
    assert_close(result, np.array(EXPECTED[name]).astype(result.dtype))


@pytest.mark.parametrize("special", [nan, inf, -inf])
@pytest.mark.parametrize("length", [17, 300])
def test_special_value_in_every_position(backend, special, length):
    positions = np.arange(0, length, 1 + length // 40)
    x = normal(len(positions), length)
    x[np.arange(len(positions)), positions] = special
    assert_close(backend.run(lk.softmax, x), oracle.softmax(x), rtol=1e-5)
    assert_close(backend.run(lk.logsumexp, x), oracle.logsumexp(x))


@each(FUNCTIONS)
@pytest.mark.parametrize("hidden", [nan, inf, 3e38])
def test_a_mask_acts_as_minus_infinity_whatever_it_hides(backend, name, hidden):
    x, keep = normal(*SHAPE), normal(*SHAPE, seed=1) > -1
    keep[:, 0] = True
    hidden /= 2 if name == "kl_divergence" else 1  # that call doubles its logits
    masked = backend.run(FUNCTIONS[name], np.where(keep, x, hidden), where=keep)
    assert_close(masked, backend.run(FUNCTIONS[name], np.where(keep, x, -inf)), atol=1e-7)


@each(FUNCTIONS, without=["sample", "cross_entropy"])
def test_a_masked_row_is_a_dead_row(backend, name):
    x, keep = normal(*SHAPE), np.array([[True], [False], [True], [True]])
    masked = backend.run(FUNCTIONS[name], np.where(keep, x, nan), where=keep)
    assert_close(masked, backend.run(FUNCTIONS[name], np.where(keep, x, -inf)), atol=1e-7)


@each(FUNCTIONS, without=["sample"])
def test_nan_stays_in_its_row(backend, name):
    x = normal(*SHAPE)
    expected = backend.run(FUNCTIONS[name], x).copy()
    x[2, 3] = expected[2] = nan
    assert_close(backend.run(FUNCTIONS[name], x), expected, rtol=0)


@each(DIFFERENTIABLE, without=["logsumexp"])
@pytest.mark.parametrize(
    "temperature", [0, 0.0, 0.3, 1e30, f32([0, 0.5, 2, 0]), f32([[1], [0], [3], [0.25]])], ids=str
)
def test_temperature(backend, name, temperature):
    call = DIFFERENTIABLE[name]
    result = backend.run(lambda x, t: call(lk, x, temperature=t), TIED, temperature)
    assert_close(result, call(oracle, TIED, temperature=temperature), rtol=1e-5, atol=1e-7)


@each(DIFFERENTIABLE, without=["logsumexp"])
@pytest.mark.parametrize("temperature", [1e-40, 1e-310, np.full(4, 1e-40, np.float32)], ids=str)
def test_a_subnormal_temperature_is_zero(backend, name, temperature):
    call = DIFFERENTIABLE[name]
    result = backend.run(lambda x, t: call(lk, x, temperature=t), TIED, temperature)
    assert_close(result, call(oracle, TIED, temperature=0))


@pytest.mark.parametrize("temperature", [2e-38, np.full(4, 2e-38, np.float32)], ids=str)
def test_a_tiny_temperature_does_not_overflow(backend, temperature):
    result = backend.run(lk.softmax, TIED * 100, temperature=temperature)
    assert_close(result, oracle.softmax(TIED, temperature=0))


@pytest.mark.parametrize("temperature", [0, 1e-40, np.zeros(4, np.float32)], ids=str)
def test_temperature_zero_draws_the_first_maximum(backend, temperature):
    draws = backend.run(lk.sample, TIED, temperature=temperature, seed=0, num_samples=8)
    assert draws.T.tolist() == [[1, 0, 1, 2]] * 8


@dtypes("float32", "float64")
def test_the_widest_row_does_not_overflow(backend, dtype):
    top = np.finfo(dtype).max
    x = np.array([top, -top, top], dtype)
    assert_close(backend.run(lk.softmax, x), [0.5, 0, 0.5])
    assert_close(backend.run(lk.logsumexp, x), top)
    assert_close(backend.run(lk.entropy, x), log(2))


@pytest.mark.needs("numpy")
@each(FUNCTIONS, without=["sample"])
def test_numpy_error_state_is_neither_tripped_nor_changed(backend, name):
    with np.errstate(all="raise"):
        FUNCTIONS[name](np.concatenate([SPECIAL, TIED * 100]))
        assert set(np.geterr().values()) == {"raise"}


def test_kl_divergence_special_rows(backend):
    p = f32([[0, 0, -inf], [0, 0, 0], [-inf] * 3, [inf, 0, inf], [0, nan, 0], [0, 0, 0]])
    q = f32([[0, 0, 0], [0, 0, -inf], [0, 0, 0], [0, 0, 0], [0, 0, 0], [0, nan, 0]])
    assert_close(backend.run(lk.kl_divergence, p, q), [log(1.5), inf, 0, log(1.5), nan, nan])


def test_kl_divergence_is_infinite_however_rare_the_entry_that_q_lacks(backend):
    assert backend.run(lk.kl_divergence, f32([0, -200]), f32([0, -inf])) == inf


def test_log_prob_picks_from_log_softmax(backend):
    x = normal(*SHAPE)
    assert_close(backend.run(lk.log_prob, x.T, np.int8(LABELS), 0), oracle.log_prob(x, LABELS))
