"""Jagged nested tensors give what their sequences give one by one, or are refused by name."""

import numpy as np
import oracle
import pytest
import torch
from cases import each
from harness import assert_close, normal

import logitkit as lk

pytestmark = pytest.mark.needs("torch")

OFFSETS = [0, 3, 7, 8]
X, LABELS = normal(8, 5), np.array([0, 1, -100, 3, 4, 0, 1, 2])
WEIGHT = np.linspace(0.5, 2, 8, dtype=np.float32)
SOFT = np.float32(oracle.softmax(normal(8, 5, seed=1)))

# function(logits, what moves an array of one entry a token to where the logits are)
CALLS = {
    "softmax": lambda x, to: lk.softmax(x, temperature=to(WEIGHT), where=to(X > -2)),
    "logsumexp": lambda x, to: lk.logsumexp(x, weights=to(SOFT)),
    "label_loss": lambda x, to: lk.cross_entropy(x, to(LABELS), sample_weight=to(WEIGHT)),
    "soft_loss": lambda x, to: lk.cross_entropy(x, to(SOFT), class_weight=WEIGHT[:5]),
    "binary_mean": lambda x, to: lk.binary_cross_entropy(x, to(SOFT)),
    "log_prob": lambda x, to: lk.log_prob(x, to(LABELS)),
    "kl_divergence": lambda x, to: lk.kl_divergence(x, to(SOFT)),
    "top_log_probs": lambda x, to: lk.top_log_probs(x, 2).log_probs,
    "penalties": lambda x, to: lk.apply_penalties(x, to(LABELS[:, None]), repetition=2.0),
    "sample": lambda x, to: lk.sample(x, top_k=3, seed=1),
}


@pytest.fixture
def jagged(backend):
    offsets = backend.asarray(OFFSETS)

    def make(values):
        values = values if torch.is_tensor(values) else backend.asarray(values)
        return torch.nested.nested_tensor_from_jagged(values, offsets)

    return make


def with_gradient(result, leaf):
    result = result.values() if result.is_nested else result
    if not result.requires_grad:
        return result
    return result, torch.autograd.grad(result.square().sum(), leaf)


@each(CALLS)
def test_tokens_are_rows(backend, jagged, name):
    x = backend.asarray(X).requires_grad_()
    found, expected = CALLS[name](jagged(x), jagged), CALLS[name](x, backend.asarray)
    torch.testing.assert_close(with_gradient(found, x), with_gradient(expected, x))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_along_the_jagged_axis(backend, jagged, name):
    x = backend.asarray(X).requires_grad_()
    parts = [getattr(torch, name)(part, 0) for part in x.split(np.diff(OFFSETS).tolist())]
    expected = torch.stack(parts) if name == "logsumexp" else torch.cat(parts)
    found = getattr(lk, name)(jagged(x), 1)
    torch.testing.assert_close(with_gradient(found, x), with_gradient(expected, x))


def test_a_binary_mean_counts_the_entries_that_there_are(backend, jagged):
    x, y, by_sequence = X[:, 0], SOFT[:, 0], np.float32([[1], [5], [2]])
    found = lk.binary_cross_entropy(jagged(x), jagged(y))
    assert_close(backend.to_numpy(found), oracle.binary_cross_entropy(x, y))
    found = lk.binary_cross_entropy(jagged(x), jagged(y), sample_weight=by_sequence)
    weight = np.repeat(by_sequence, np.diff(OFFSETS))
    assert_close(backend.to_numpy(found), oracle.binary_cross_entropy(x, y, sample_weight=weight))


def test_holes_are_refused_and_the_advice_is_right(backend):
    dense, lengths = backend.asarray(normal(2, 4, 5)), backend.asarray([1, 3])
    holed = torch.nested.narrow(dense, 1, backend.asarray([1, 0]), lengths, layout=torch.jagged)
    with pytest.raises(TypeError, match=r"holes.*as_nested_tensor\(x.unbind\(\)"):
        lk.logsumexp(holed, 1)
    packed = torch.nested.as_nested_tensor(holed.unbind(), layout=torch.jagged)
    expected = torch.stack([dense[0, 1], dense[1, :3].logsumexp(0)])
    torch.testing.assert_close(lk.logsumexp(packed, 1), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: lk.softmax(x, None),
        lambda x: lk.logsumexp(x, 0),
        lambda x: lk.sample(x, seed=1),
        lambda x: lk.log_prob(x, [0, 0, 2]),
        lambda x: lk.cross_entropy(x, [0, 0, 2]),
        lambda x: lk.filter_logits(x, top_k=2),
    ],
)
def test_what_a_jagged_axis_cannot_do_is_refused_by_name(backend, jagged, call):
    with pytest.raises(TypeError, match="jagged"):
        call(jagged(X[:, 0]))
