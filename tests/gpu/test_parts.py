"""Rows that are split among programs, with tiles so small that the interpreter can run them."""

import numpy as np
import oracle
import pytest
import stream
import test_accuracy
import test_gradients
from harness import NO_DRAW, assert_close, f32, normal
from numpy import inf, nan

import logitkit as lk
from logitkit._kernels.triton import tiling

pytestmark = pytest.mark.needs("default")

# Nine parts, whose summaries are two parts.
LENGTH = 70


@pytest.fixture(autouse=True)
def _tiny_tiles(backend, monkeypatch):
    assert lk.code_path(backend.asarray([0.0])) == "triton"
    for name, value in vars(tiling).items():
        if isinstance(value, tiling.Reach):
            monkeypatch.setattr(tiling, name, tiling.Reach(8, 8, 8))


def special_rows():
    """Ties, infinities and NaN in different parts; dead parts; a confident row; a dead one."""
    x = np.round(normal(8, LENGTH, scale=1), 1)
    x[0, [2, 40, 69]] = 5
    x[1, [3, 68]] = inf
    x[2, 66] = nan
    x[3, 8:66] = -inf
    x[4, 50] = 40
    x[5] = -inf
    x[6, 8:16], x[7, 16:24] = nan, -3e38
    return x


@pytest.mark.parametrize("temperature", [1.0, 0.3])
def test_bound(backend, temperature):
    test_accuracy.check_bound(backend, LENGTH, "float32", temperature)


@pytest.mark.parametrize("temperature", [1.0, f32([0, 2, 1, 0.5, 3, 0, 1, 2])], ids=["one", "each"])
def test_special_rows(backend, temperature):
    x, labels = special_rows(), np.array([40, 68, 0, 67, 50, -100, 1, 2])
    options = {"temperature": temperature, "where": np.arange(LENGTH) != 1}
    assert_close(backend.run(lk.softmax, x, **options), oracle.softmax(x, **options), 2e-5, 1e-37)
    options |= {"label_smoothing": 0.25, "z_loss": 0.125, "reduction": "none"}
    losses = backend.run(lk.cross_entropy, x, labels, **options)
    assert_close(losses, oracle.cross_entropy(x, labels, **options), rtol=1e-5)


def test_rows_side_by_side(backend):
    x = normal(2, 17, 2)
    assert_close(backend.run(lk.softmax, x, 1).swapaxes(1, 2), oracle.softmax(x.swapaxes(1, 2)))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_loss_over_more_rows_than_a_tile(backend, reduction):
    x, labels = normal(LENGTH, 3), np.where(np.arange(LENGTH) % 4, np.arange(LENGTH) % 3, -100)
    loss = backend.run(lk.cross_entropy, x, labels, reduction=reduction)
    assert_close(loss, oracle.cross_entropy(x, labels, reduction=reduction))


@pytest.mark.needs("grad")
def test_derivatives(backend):
    test_gradients.test_longer_rows(backend, LENGTH)


@pytest.mark.needs("grad")
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_confident_row_keeps_its_gradient(backend, name):
    x, upstream = special_rows()[4, 40:60], np.eye(20, dtype="float32")[10]
    (gradient,) = backend.grad(getattr(lk, name), x, upstream=upstream)
    assert_close(gradient, oracle.grad(getattr(oracle, name), x, upstream=upstream)[0], rtol=2e-5)


def test_ties_are_cut_across_parts(backend):
    x, limits = np.round(normal(3, 27, scale=0.7)), {"top_k": 17, "top_p": f32([1, 0.8, 0.3])}
    assert_close(backend.run(lk.filter_logits, x, **limits), oracle.filter_logits(x, **limits))


def test_a_draw_from_more_blocks_than_a_tile(backend, monkeypatch):
    few = tiling.Tiling((4, 2, 1), 1, 1200, 1)
    monkeypatch.setattr(tiling, "for_draws", lambda length: few)
    x = normal(4, 1200)
    x[3, [700, 1100]] = 20
    drawn = backend.run(lk.sample, x, seed=5, temperature=f32([1, 1, 1, 0]))
    assert drawn.tolist() == [*(stream.draw(x[i].tolist(), 5, 0, i, 0, 1) for i in range(3)), 700]


@pytest.mark.parametrize("limits", [{}, {"top_k": 3}], ids=["unfiltered", "top_k"])
def test_a_nan_in_an_unlikely_block_spoils_the_draw(backend, limits):
    x = np.full(600, -50, np.float32)
    x[0], x[599] = 0, nan
    if backend.has("raises"):
        with pytest.raises(ValueError, match="NaN"):
            backend.run(lk.sample, x, seed=0, **limits)
    else:
        assert backend.run(lk.sample, x, seed=0, **limits) == NO_DRAW
