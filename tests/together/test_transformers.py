"""On rows without ties, the filters keep what Transformers' warpers keep."""

import numpy as np
import pytest
import torch
import transformers
from harness import assert_close, normal

import logitkit as lk

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 50},
        {"top_p": 0.9},
        {"min_p": 0.05},
        {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
        {"temperature": 1.5, "top_k": 400, "top_p": 0.95, "min_p": 0.02},
    ],
    ids=str,
)
def test_the_same_entries_survive(backend, options):
    x = normal(8, 1000, scale=1, seed=1) * np.linspace(0.5, 5, 8, dtype=np.float32)[:, None]
    assert all(len(set(row)) == len(row) for row in x)
    scores = torch.from_numpy(x).double()
    for name, value in options.items():
        scores = WARPERS[name](value)(None, scores)
    assert_close(backend.run(lk.filter_logits, x, **options), scores - scores.amax(-1, True))
