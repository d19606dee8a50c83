"""The forms that the definitions take when JAX lowers them for a GPU, run on any device."""

import jax
import numpy as np
import oracle
import pytest
from harness import assert_close, normal
from numpy import inf, nan

import logitkit as lk
from logitkit._backends.jax.backend import JaxBackend
from logitkit._definitions import shift

pytestmark = pytest.mark.needs("jax", "portable")


@pytest.fixture
def as_for_a_gpu(monkeypatch):
    """The tests use shapes of their own, so that JAX has no CPU form of them in its cache."""
    lowered, calls = JaxBackend.lowered, []

    def for_a_gpu(self, on_cpu, split, accelerator):
        calls.append(None)
        return lowered(self, False, split, True)

    monkeypatch.setattr(JaxBackend, "lowered", for_a_gpu)
    yield
    assert calls


@pytest.mark.usefixtures("as_for_a_gpu")
@pytest.mark.parametrize(
    "name", ["softmax", "log_softmax", "logsumexp", "entropy", "kl_divergence"]
)
def test_special_rows(backend, name):
    x = np.tile(normal(1, 11), (7, 1))
    x[1, 3], x[2, [3, 5]], x[3, :4], x[4], x[5, [0, 9]], x[6, 2] = 40, 9, -inf, -inf, inf, nan
    arrays = (x, normal(7, 11, seed=1)) if name == "kl_divergence" else (x,)
    expected = getattr(oracle, name)(*arrays)
    assert_close(backend.run(getattr(lk, name), *arrays), expected, rtol=1e-5)


@pytest.mark.usefixtures("as_for_a_gpu")
def test_softmaxs_gradient_on_long_rows(backend):
    x, g = normal(3, 2**14 + 3, scale=1), normal(3, 2**14 + 3, seed=1)
    x[1, 7], x[2, 7] = 30, 11
    (gradient,) = backend.grad(lk.softmax, x, upstream=g)
    p = np.exp(np.float64(x))
    p /= p.sum(1, keepdims=True)
    centred = np.float64(g) - g[:, 7:8]  # so that the confident row does not cancel
    assert_close(gradient / p, centred - (p * centred).sum(1, keepdims=True), atol=1e-5)
    assert_close(gradient[1, 7], -(p * centred)[1].sum() * p[1, 7], rtol=1e-4)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_the_platform_chooses_the_forms_and_gradients_are_declared(backend, monkeypatch, platform):
    def total(x):
        return (lk.softmax(x) * lk.log_softmax(x)).sum() + lk.kl_divergence(x, 2 * x).sum()

    forms, at_least = set(), shift.at_least

    def spy(backend, *arguments):
        forms.add(backend.reduce.fuses_rows)
        return at_least(backend, *arguments)

    monkeypatch.setattr(shift, "at_least", spy)
    monkeypatch.setattr(shift, "_stable_gradient", None)  # differentiating a definition calls it
    jax.export.export(jax.jit(jax.grad(total)), platforms=[platform])(normal(3, 19))
    assert (True in forms) == (platform == "cuda")
