"""Arrays of more than 2**31 entries. They take about 15 GB, so run these in one process."""

import numpy as np
import oracle
import pytest
from harness import assert_close, normal

import logitkit as lk

pytestmark = pytest.mark.needs("gpu", "default")

PERIOD, REPEATS, LENGTH = 4, 10_752, 50_257
ROWS = np.round(normal(PERIOD, LENGTH), 1).astype(np.float16)
LABELS = np.int32([0, 7, 30_000, LENGTH - 1])
assert PERIOD * REPEATS * LENGTH > 2**31


@pytest.fixture
def x(backend):
    yield backend.xp.tile(backend.asarray(ROWS), (REPEATS, 1))
    if backend.has("torch"):
        backend.xp.cuda.empty_cache()
    if backend.has("cupy"):
        backend.xp.get_default_memory_pool().free_all_blocks()


def test_the_last_rows_are_right(backend, x):
    def last(result):
        return backend.to_numpy(result[-PERIOD:])

    assert_close(last(lk.log_softmax(x)), oracle.log_softmax(ROWS), rtol=1e-3)
    assert_close(last(lk.logsumexp(x)), oracle.logsumexp(ROWS))
    loss = lk.cross_entropy(x, np.tile(LABELS, REPEATS))
    assert_close(backend.to_numpy(loss), oracle.cross_entropy(ROWS, LABELS))
    seeds = np.tile(LABELS, REPEATS)
    assert np.array_equal(
        last(lk.sample(x, seed=seeds, step=1)), lk.sample(ROWS, seed=LABELS, step=1)
    )


@pytest.mark.needs("torch")
def test_the_last_gradients_are_right(backend, x):
    lk.cross_entropy(x.requires_grad_(), np.tile(LABELS, REPEATS), reduction="sum").backward()
    expected = oracle.softmax(ROWS).astype(float) - (np.arange(LENGTH) == LABELS[:, None])
    assert_close(backend.to_numpy(x.grad[-PERIOD:]), expected, rtol=1e-3, atol=2.0**-24)


@pytest.mark.parametrize("axis", [0, None])
def test_rows_that_span_the_whole_array(backend, x, axis):
    expected = np.log(REPEATS * np.exp(ROWS.astype(float)).sum(axis))
    assert_close(backend.to_numpy(lk.logsumexp(x, axis)), expected)
