"""A head's top class, and several indices a token."""

import numpy as np
import oracle
import pytest
import test_linear_heads as small
from cases import each
from harness import assert_close, f32, normal
from numpy import inf
from test_linear_heads import (
    BIAS,
    HEAD,
    HIDDEN,
    LABELS,
    SPOILED,
    WEIGHT,
    WHERE,
    T,
    assert_gradients,
)

import logitkit as lk

INDICES = np.int32([[0, 6, 0], [6, -100, 1], [-100] * 3, [2, 3, 4], [-100, -100, 4]])
UPSTREAM = normal(5, 3, scale=1, seed=6)


def with_argmax(name, h, w, y, **options):
    function = lk.linear_cross_entropy if name == "loss" else lk.linear_log_prob
    if name == "several":
        y = np.stack([np.full_like(y, options.get("ignore_index", -100)), y], -1)
    return function(h, w, y, return_argmax=True, **options)


@pytest.mark.needs("default")
@each(["loss", "log_prob", "several"])
@pytest.mark.parametrize("size", [2, None])
def test_the_top_class(backend, name, size):
    options = {"bias": BIAS, "where": WHERE, "temperature": T, "chunk_size": size, **HEAD}
    found = backend.run(lambda h: with_argmax(name, h, WEIGHT, LABELS, **options)[1], SPOILED)
    logits = np.where(WHERE, oracle.head(HIDDEN, WEIGHT, BIAS, **HEAD).astype(float), -inf)
    assert found.dtype.kind == "i"
    assert np.array_equal(found, np.where(LABELS == -100, -100, logits.argmax(-1)))


@pytest.mark.needs("quick")
def test_the_top_class_of_ties_and_of_tokens_that_do_not_count(backend):
    def argmax(h):
        weight, labels = f32([[0], [1], [1], [-1], [-1]]), np.int32([[0, 0, 0], [0, 7, 0]])
        options = {"sample_weight": [[1, 1, 1], [0, 1, 1]], "ignore_index": 7}
        where = np.arange(6).reshape(2, 3, 1) != 5
        return with_argmax("loss", h, weight, labels, where=where, **options)[1]

    found = backend.run(argmax, f32([[[1], [-1], [0]], [[1], [1], [1]]]))
    assert found.tolist() == [[1, 3, 0], [7, 7, 7]]


@pytest.mark.needs("grad", "quick")
@each(["loss", "log_prob", "several"])
@pytest.mark.parametrize("size", [1, None])
def test_asking_for_the_top_class_changes_no_gradient(backend, name, size):
    def ours(h, w):
        return with_argmax(name, h, w, LABELS, chunk_size=size)[0].sum()

    def exact(h, w):
        loss = oracle.cross_entropy(oracle.head(h, w), LABELS, reduction="sum")
        return loss / 4 if name == "loss" else -loss

    assert_gradients(backend.grad(ours, SPOILED, WEIGHT), oracle.grad(exact, HIDDEN, WEIGHT))


def several(m, h, w, b, t, entropy, size):
    options = {"temperature": t, "where": WHERE}
    if m is lk:
        more = {"bias": b, "chunk_size": size, "return_entropy": entropy, **HEAD}
        found = lk.linear_log_prob(h, w, INDICES, **options, **more)
        return found[0] - 3 * found[1][:, None] if entropy else found
    z = oracle.head(h, w, b, **HEAD)
    picked = np.take_along_axis(oracle.log_softmax(z, **options), np.maximum(INDICES, 0), -1)
    bonus = np.where(small.COUNTS, -3 * entropy * oracle.entropy(z, **options), 0)
    return np.where(INDICES == -100, 0, picked) + bonus[:, None]


@pytest.mark.needs("quick")
@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("size", [2, None])
def test_several_indices(backend, entropy, size):
    found = backend.run(several_of(lk, entropy, size), SPOILED, WEIGHT, BIAS, T)
    assert_close(found, several(oracle, HIDDEN, WEIGHT, BIAS, T, entropy, size), rtol=5e-6)


def several_of(m, entropy, size, *fixed):
    return lambda *arrays: several(m, *arrays, *fixed, entropy, size)


@pytest.mark.needs("grad", "default")
@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("size", [2, None])
@pytest.mark.parametrize("trained", [1, 3, 4], ids=["hidden", "layer", "temperature"])
def test_gradients_of_several_indices(backend, entropy, size, trained):
    arrays = WEIGHT, np.nan_to_num(BIAS, neginf=1), T
    given, fixed = arrays[: trained - 1], arrays[trained - 1 :]
    found = backend.grad(several_of(lk, entropy, size, *fixed), SPOILED, *given, upstream=UPSTREAM)
    exact = several_of(oracle, entropy, size, *fixed)
    assert_gradients(found, oracle.grad(exact, HIDDEN, *given, upstream=UPSTREAM))


@pytest.mark.needs("raises", "quick")
def test_one_bad_index_among_several_is_named(backend):
    with pytest.raises(ValueError, match="indices is 7 in row 1"):
        backend.run(lk.linear_log_prob, HIDDEN[:2], WEIGHT, [[0, 1], [2, 7]])


@pytest.mark.needs("marks", "default")
def test_one_bad_index_among_several_spoils_its_token_alone(backend):
    function = backend.traced(lambda *arrays: lk.linear_log_prob(*arrays, return_entropy=True))
    found = function(*map(backend.asarray, (HIDDEN[:2], WEIGHT, np.int32([[0, 1], [2, 7]]))))
    log_prob, entropy = (np.isnan(backend.to_numpy(result)).tolist() for result in found)
    assert (log_prob, entropy) == ([[False, False], [True, True]], [False, True])
