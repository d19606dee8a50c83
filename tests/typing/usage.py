"""The types that a user sees. mypy and pyright check this file; nothing runs it."""

# pyright: reportUnnecessaryTypeIgnoreComment=true

from typing import Any, assert_type

import jax
import numpy as np
import torch
from numpy.typing import NDArray

import logitkit as lk

Floats = np.ndarray[Any, np.dtype[np.floating[Any]]]
Indices = np.ndarray[Any, np.dtype[np.int64]]


def lists() -> None:
    probabilities = lk.softmax([1.0, 2.0])
    assert_type(probabilities, Floats)
    assert_type(lk.sample([1.0, 2.0], seed=0), Indices)
    assert_type(lk.fit_temperature([[1.0, 2.0]], [0]), float)


def arrays(x: NDArray[np.float32]) -> None:
    assert_type(lk.softmax(x, temperature=2, where=[True]), NDArray[np.float32])
    assert_type(lk.sample(x, top_k=3), Indices)
    assert_type(lk.top_log_probs(x, 2).indices, Indices)


def tensors(x: torch.Tensor) -> None:
    assert_type(lk.cross_entropy(x, x, sample_weight=x), torch.Tensor)
    assert_type(lk.sample(x), torch.Tensor)
    assert_type(lk.sample(x, return_log_prob=True), tuple[torch.Tensor, torch.Tensor])
    assert_type(lk.linear_log_prob(x, x, x), torch.Tensor)
    pair = lk.linear_log_prob(x, x, x, return_entropy=True)
    assert_type(pair, tuple[torch.Tensor, torch.Tensor])
    pair = lk.linear_cross_entropy(x, x, x, softcap=30.0, return_argmax=True)
    assert_type(pair, tuple[torch.Tensor, torch.Tensor])


def jax_arrays(x: jax.Array) -> None:
    assert_type(lk.logsumexp(x), jax.Array)
    assert_type(lk.logsumexp(x, weights=x, return_sign=True), tuple[jax.Array, jax.Array])
    assert_type(lk.top_log_probs(x, 2).log_probs, jax.Array)


def modules(x: torch.Tensor) -> None:
    assert_type(lk.validate.compare(x, x).ok, bool)


def mistakes(x: torch.Tensor) -> None:
    lk.sofmax(x)  # type: ignore[attr-defined]
    lk.cross_entropy(x, x, reduction="average")  # type: ignore[arg-type]
