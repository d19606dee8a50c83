"""Every kind of tile that a large call gets, on a few hard rows, against the definitions."""

import ml_dtypes
import numpy as np
import oracle
import pytest
import test_accuracy
from comparing import agreed, computed, defined
from harness import assert_close, f32, normal
from launches import forget
from numpy import inf, nan

from logitkit._kernels.triton import compiler, tiling

pytestmark = pytest.mark.needs("default")

ROWS = 9
# A row's length, the sizes of the axes after it, and the dtype.
LAYOUTS = {
    "scalars": (21, (), "float32"),
    "peeled_pairs": (37, (), "bfloat16"),
    "vectors": (72, (), "bfloat16"),
    "peeled": (523, (), "float32"),
    "long": (1100, (), "float32"),
    "long_peeled": (2077, (), "bfloat16"),
    "side_by_side": (5, (3,), "float32"),
    "side_by_side_in_parts": (35, (17,), "float32"),
}


@pytest.fixture(autouse=True)
def tiles(monkeypatch):
    """Treat every call as large, and rows of over 1,024 as long. Yields the tiles that ran."""
    monkeypatch.setattr(tiling, "SMALL_CALL", 0)
    monkeypatch.setattr(tiling, "LOOP_ROWS", 1)
    for name, reach in vars(tiling).items():
        if isinstance(reach, tiling.Reach):
            monkeypatch.setattr(tiling, name, reach._replace(whole=1024, held=16, interleaved=0))
    seen, load = [], compiler.load

    def noted(variant, *rest):
        seen.append(variant.constants[-1])
        return load(variant, *rest)

    monkeypatch.setattr(compiler, "load", noted)
    forget()
    yield seen
    forget()


def hard_rows(length, after):
    """Special values at a row's ends, which a peeled tile takes apart, and in its middle."""
    x, middle = np.round(normal(ROWS, length, *after, scale=1), 1), length // 2
    x[0, [0, middle, -1]] = 5
    x[1, [1, -1]] = inf
    x[2, -1] = nan
    x[3, 1:-2] = -inf
    x[4, middle] = 40
    x[5] = -inf
    x[6] = np.sort(x[6], 0)
    x[7, 0] = 40
    return x


@pytest.fixture(params=LAYOUTS)
def given(request, monkeypatch):
    length, after, dtype = LAYOUTS[request.param]
    if request.param == "side_by_side_in_parts":
        monkeypatch.setattr(tiling, "LARGEST_BLOCK", 64)
    x = hard_rows(length, after).astype(getattr(ml_dtypes, dtype, dtype))
    where = normal(*x.shape, seed=1) > -5
    where[:, [0, length // 2, -1]] = True
    temperature = per_row(x, [0.5, 2, 1, 0.5, 1.5, 1, 0.7, 1, 0])
    return {"x": x, "where": where, "temperature": temperature}


def per_row(x, values):
    return np.moveaxis(np.broadcast_to(f32(values), x[:, :1].T.shape), -1, 0).reshape(
        x[:, :1].shape
    )


def rounding(x):
    return {"rtol": 2e-5 if x.dtype == np.float32 else 2.0**-7}


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(backend, given, name):
    x = given["x"]
    saved = agreed(backend, name, given, atol=2e-7, **rounding(x))
    upstream = np.abs(normal(*x.shape, scale=1, seed=2)) / np.sqrt(x.shape[1], dtype="float32")
    given |= {"stats": saved["stats"], "grad_output": upstream.astype(x.dtype)}
    agreed(backend, name + "_grad", given, atol=2e-5, **rounding(x))


def test_scores(backend, given):
    x, length = given["x"], given["x"].shape[1]
    labels = per_row(x, [length - 1, 1, 0, length - 1, length // 2, 0, -100, 0, length])
    targets = f32(np.abs(normal(*x.shape, seed=3)) * (x > -inf) * given["where"] / length)
    given |= {"labels": labels.astype("int64"), "targets": targets}
    names = ["log_prob", "entropy", "mean_log_prob", "target_log_prob"]
    want = [*names, "stats", "mean_shifted", "mean_stats", "target_stats", "target_min"]
    given |= agreed(backend, "score", given | {"ignore_index": -100}, want)
    given |= {f"grad_{name}": per_row(x, np.linspace(0.5, 2, ROWS)) for name in names}
    agreed(backend, "score_grad", given, atol=2e-5, **rounding(x))


def test_kl(backend, given):
    x = given["x"]
    q = f32(x) + normal(*x.shape, scale=1.5, seed=4)
    q[3], q[6, 0] = 0, -inf
    given["q"] = q.astype(x.dtype)
    found = agreed(backend, "kl", given, atol=2e-6)
    assert_close(found["kl"], defined("kl", given)["kl"], rtol=1e-5)
    given |= {"stats": found["stats"], "grad_kl": per_row(x, np.linspace(0.5, 2, ROWS))}
    agreed(backend, "kl_grad", given, atol=2e-6, **rounding(x))


def test_long_kl_rows_on_both_sides_of_the_fast_forms_limit(backend, tiles):
    p = f32(normal(5, 1100, scale=2))
    q = p + f32(normal(*p.shape, scale=0.01, seed=4))
    p[1], q[1] = p[1] + 3e4, q[1] - 3e4
    q[2] = 1e9 + 64 * np.round(q[2] / 8)
    p[3], q[3] = 1e20, q[3] + 3e7
    p[4, :2], q[4, :2] = (3e38, 3e38), (3e38, 2e38)
    found = computed(backend, "kl", {"x": p, "q": q}, ["kl"])["kl"][:, 0]
    assert_close(found, oracle.kl_divergence(p, q), rtol=1e-5)
    assert all(tile.loops for tile in tiles)


@pytest.mark.costly
@pytest.mark.parametrize("kind", ["labels", "targets"])
def test_loss(backend, given, kind):
    x, length = given["x"], given["x"].shape[1]
    given["where"][6] = False
    if kind == "labels":
        labels = per_row(x, [length - 1, 1, -100, 0, length // 2, 0, 0, 0, length // 2])
        given |= {"labels": labels.astype("int64"), "ignore_index": -100}
    else:
        masses = f32(np.abs(normal(*x.shape, seed=3)) * (x > -inf) * given["where"])
        masses[[1, 2, 8]] = 0
        given["targets"] = masses / np.maximum(masses.sum(1, keepdims=True), 1e-9)
    given |= {
        "class_weight": f32(np.arange(length) % 3 + 0.5).reshape(1, -1, *[1] * (x.ndim - 2)),
        "sample_weight": per_row(x, [1, 0, 2, 3, 0.5, 0, 1, 1, 0]),
        **{"label_smoothing": 0.125, "z_loss": 0.01, "mean": True},
    }
    agreed(backend, "loss", given | {"mean": None}, ["losses"])
    want = ["loss", "stats", "mean_stats", "untempered_stats", "factor", "z_factor"]
    found = agreed(backend, "loss", given, want + ["target_stats"] * (kind == "targets"))
    assert np.isfinite(found["loss"])
    given |= found | {"grad_loss": np.array(3, "float32")}
    agreed(backend, "loss_grad", given, atol=2e-6, **rounding(x))


def test_binary_loss(backend, given):
    x, shown = given["x"], given["where"]
    given = {"x": x, "targets": f32(np.abs(np.cos(normal(*x.shape, seed=3)))), "pos_weight": 2.0}
    given["targets"][0, 0] = 1.5
    agreed(backend, "binary_loss", given)
    given |= {"sample_weight": f32(shown * np.isfinite(x)) * per_row(x, range(ROWS)), "mean": True}
    found = agreed(backend, "binary_total", given)
    assert np.isfinite(found["loss"])
    given |= {"factor": found["factor"], "grad_loss": np.array(3, "float32")}
    agreed(backend, "binary_total_grad", given, atol=1e-9, **rounding(x))


def test_weighted_logsumexp(backend, given):
    x = given["x"]
    weights = f32(
        np.exp(normal(*x.shape, seed=3)) * per_row(x, [1, 1, 1, -1, 1, 1, 1e-30, 1, 1e30])
    )
    weights[7, 0], weights[4, -1] = 0, 1e20
    given = {"x": x, "where": given["where"], "weights": weights}
    found = agreed(backend, "weighted_logsumexp", given, ["logsumexp", "sign"])
    assert (found["sign"][3] == -1).all()
    given |= computed(backend, "weighted_logsumexp", given)
    given["grad_logsumexp"] = per_row(x, np.linspace(0.5, 2, ROWS))
    expected = defined("weighted_logsumexp_grad", given | defined("weighted_logsumexp", given))
    for name, value in agreed(backend, "weighted_logsumexp_grad", given, **rounding(x)).items():
        assert_close(f32(value), f32(expected[name]), atol=1e-37, **rounding(x))


def test_pick(backend, given):
    x, length = given["x"], given["x"].shape[1]
    listed = np.array([length // 2, 0, -100, length - 1, 0, 1, 2, 3, length // 2, 4])
    tokens = np.moveaxis(np.broadcast_to(listed, (ROWS, *x.shape[2:], 10)), -1, 1).copy()
    tokens[2], tokens[6, -1] = -100, length
    given |= {"tokens": tokens, "ignore_index": -100}
    given |= agreed(backend, "pick", given)
    given["grad_log_probs"] = np.abs(normal(*tokens.shape, scale=1, seed=2))
    agreed(backend, "pick_grad", given, atol=2e-6, **rounding(x))


@pytest.mark.parametrize("length", [33, 1101])
def test_bound(backend, length):
    test_accuracy.check_bound(backend, length, "float32")


def test_these_layouts_reach_every_kind_of_tile(backend, tiles):
    for length, after, _ in LAYOUTS.values():
        computed(backend, "softmax", {"x": np.zeros((2, length, *after), "float32")}, ["output"])
    kinds = {(tile.vector > 1, tile.peels, tile.loops) for tile in tiles}
    assert kinds == {(0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 0, 1), (1, 1, 1)}


@pytest.mark.parametrize("shape", [(1, 601), (6, 1)], ids=["classes", "rows"])
def test_arrays_that_are_aligned_differently_are_not_peeled(backend, tiles, shape):
    where = np.arange(np.prod(shape)).reshape(shape) % 2 == 1
    agreed(backend, "softmax", {"x": normal(6, 601), "where": where}, ["output"])
    assert not tiles[0].peels
