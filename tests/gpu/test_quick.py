"""Every kernel once, with its real tiles, against the definition: the first check of a card.

A kernel that falls back warns, which fails its test. JAX runs the definitions, compiled by XLA.
"""

import numpy as np
import pytest
from comparing import agreed, defined
from harness import assert_close, dtypes, normal

import logitkit as lk
from logitkit._core.operation import TABLE

pytestmark = pytest.mark.needs("default")

SHAPES = [
    pytest.param((5, 1000), id="whole"),
    pytest.param((2, 21, 40), id="side_by_side"),
    pytest.param((3, 50_257), id="parts", marks=pytest.mark.large),
]


@pytest.fixture(params=SHAPES)
def rows(request, backend):
    if not backend.has("jax"):
        assert lk.code_path(backend.asarray([0.0])) == "triton"
    shape = request.param
    where = normal(*shape, scale=1, seed=1) > -1
    where[:, 0] = True
    return {"x": normal(*shape), "temperature": per_row(normal(*shape)), "where": where}


def per_row(x):
    return np.linspace(0.75, 2, x[:, :1].size, dtype="float32").reshape(x[:, :1].shape)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(backend, rows, name):
    output = agreed(backend, name, rows, ["output"])["output"]
    saved = agreed(backend, name, rows, ["output", "stats"], atol=2e-6)
    # It falls with the log-probability, so that no gradient is a small difference of large sums.
    given = rows | {"stats": saved["stats"], "grad_output": np.exp(rows["x"] - rows["x"].max())}
    agreed(backend, name + "_grad", given, atol=2e-6)
    if name == "softmax":
        agreed(backend, "softmax_output_grad", given | {"x": output}, atol=2e-6)


def test_score(backend, rows):
    x, targets = rows["x"], np.exp(normal(*rows["x"].shape, scale=1, seed=2)) * rows["where"]
    class_weight = np.abs(x[:1, :, :1] if x.ndim == 3 else x[:1]) / 3
    given = rows | {"labels": np.zeros(x[:, :1].shape, "int32"), "class_weight": class_weight}
    given["targets"] = targets / targets.sum(1, keepdims=True)
    want = [name for name in TABLE["score"].results if name != "logsumexp"]
    given |= agreed(backend, "score", given, want)
    names = ("log_prob", "entropy", "mean_log_prob", "target_log_prob")
    agreed(backend, "score_grad", given | {f"grad_{name}": per_row(x) for name in names}, atol=1e-5)


def test_loss(backend, rows):
    labels = np.full(rows["x"][:, :1].shape, 7, "int32")
    labels[0] = -100
    given = {"x": rows["x"], "labels": labels, "ignore_index": -100, "mean": True}
    given |= agreed(backend, "loss", given, ["loss", "stats", "factor"])
    agreed(backend, "loss_grad", given | {"grad_loss": np.array(2, "float32")}, ["grad_x"])


def test_kl(backend, rows):
    given = rows | {"q": rows["x"] + normal(*rows["x"].shape, scale=1, seed=2)}
    agreed(backend, "kl", given, ["kl"])
    given |= defined("kl", given) | {"grad_kl": per_row(rows["x"])}
    agreed(backend, "kl_grad", given, atol=2e-6)


def test_filters_and_draws(backend, rows):
    x, options = rows["x"], {"axis": 1, "top_k": 20, "top_p": 0.9, "min_p": 0.01}
    assert_close(backend.run(lk.filter_logits, x, **options), lk.filter_logits(x, **options))
    options |= {"seed": 1, "num_samples": 3}
    assert np.array_equal(backend.run(lk.sample, x, **options), lk.sample(x, **options))


@dtypes("float16", "bfloat16")
def test_half_precision(backend, dtype):
    x = normal(5, 1000, scale=1).astype(dtype)
    expected = lk.log_softmax(x.astype("float32"))
    assert_close(
        backend.run(lk.log_softmax, x), expected, rtol=2.0 ** (-10 if dtype == "float16" else -7)
    )
