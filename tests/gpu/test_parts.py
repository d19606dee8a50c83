"""Rows that are split among programs, with tiles so small that the interpreter can run them."""

import numpy as np
import oracle
import pytest
import test_accuracy
import test_gradients
from comparing import agreed, defined
from harness import assert_close, f32, normal
from launches import forget
from numpy import inf, nan

import logitkit as lk
from logitkit._core.operation import TABLE
from logitkit._kernels.triton import compiler, tiling

pytestmark = pytest.mark.needs("default")

# Nine parts, whose summaries are two parts.
LENGTH = 70


@pytest.fixture(autouse=True)
def _tiny_tiles(backend, monkeypatch):
    assert lk.code_path(backend.asarray([0.0])) == "triton"
    monkeypatch.setattr(tiling, "WIDEST", 8)
    for name, reach in vars(tiling).items():
        if isinstance(reach, tiling.Reach):
            monkeypatch.setattr(tiling, name, reach._replace(whole=8))
    forget()  # Each launcher remembers its tiles.
    yield
    forget()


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


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_several_draws_on_any_axis(backend, axis):
    x = normal(3, 4, 5)
    options = {"axis": axis, "seed": 3, "num_samples": 3, "min_p": 0.01}
    assert np.array_equal(backend.run(lk.sample, x, **options), lk.sample(x, **options))


def hard_operands(length):
    """`special_rows`, whole or in parts, then a cold row and one with a NaN temperature."""
    columns = [1, 2, 3, 16, 40, 50, 66] if length < LENGTH else slice(None)
    x = np.concatenate([special_rows(), normal(4, LENGTH)])[:, columns]
    x[7] = np.maximum(x[7], -1e30)  # Whether a sum of both signs overflows depends on its order.
    temperature = f32([0.5, 2, 1, 0.5, 1.5, 1, 1, 1, 0, nan, 0.7, 1])[:, None]
    return {"x": x, "temperature": temperature, "where": np.arange(length)[None] != 0}


lengths = pytest.mark.parametrize("length", [7, LENGTH], ids=["whole", "parts"])
UPSTREAM = np.linspace(0.5, 2, 12, dtype="float32")[:, None]


@lengths
@pytest.mark.parametrize("name", ["softmax_grad", "log_softmax_grad", "softmax_output_grad"])
def test_softmax_gradients_follow_the_definition(backend, name, length):
    """From the definition's forward results, as after a forward kernel that failed."""
    given = hard_operands(length)
    saved = defined("log_softmax" if "log" in name else "softmax", given)
    given |= {"stats": saved["stats"], "grad_output": normal(12, length, scale=1, seed=2)}
    if name == "softmax_output_grad":
        given["x"] = saved["output"]
    found = agreed(backend, name, given, atol=2e-6)
    if name != "log_softmax_grad":  # The confident row is far below that tolerance.
        agreed(backend, name, {k: v[4:5] if len(v) > 1 else v for k, v in given.items()})
    if "grad_temperature" in found:
        alone = agreed(backend, name, given, ["grad_temperature"], atol=2e-6)
        assert_close(alone["grad_temperature"], found["grad_temperature"], rtol=0)


@lengths
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
def test_every_score_and_gradient_follows_the_definition(backend, weighted, length):
    given = hard_operands(length)
    targets = np.abs(normal(12, length, seed=3)) * (given["x"] > -1e30) * given["where"]
    targets[3], targets[10] = 1, 0  # Weight on dead classes, and a row to skip.
    labels = np.array([4, 2, 1, 3, 5 if length == 7 else 50, 1, -100, 4, 1, 1, 1, length])[:, None]
    given |= {"labels": labels, "targets": f32(targets / length)}
    if weighted:
        given["class_weight"] = f32(np.arange(length) % 3)[None] / 2
    want = [name for name in TABLE["score"].results if name != "logsumexp"]
    saved = agreed(backend, "score", given | {"ignore_index": -100}, want)
    names = ("log_prob", "entropy", "mean_log_prob", "target_log_prob")
    upstream = {f"grad_{name}": UPSTREAM * (at + 1) for at, name in enumerate(names)}
    agreed(backend, "score_grad", given | saved | upstream, atol=2e-5)
    confident = {k: v[4:5] if len(v) > 1 else v for k, v in (given | saved).items()}
    for name in names[:2]:
        agreed(backend, "score_grad", confident | {f"grad_{name}": UPSTREAM[:1]})


@lengths
def test_logsumexp_follows_the_definition(backend, length):
    given = hard_operands(length) | {"temperature": None}
    saved = agreed(backend, "logsumexp", given)
    agreed(backend, "logsumexp_grad", given | saved | {"grad_logsumexp": UPSTREAM})


def test_the_gradient_of_a_block_of_classes(backend):
    x, labels = normal(3, LENGTH), np.array([[2], [30], [60]])
    stats = agreed(backend, "score", {"x": x, "labels": labels}, ["log_prob", "stats"])["stats"]
    block = {"x": x[:, 20:40], "labels": labels - 20, "stats": stats, "grad_log_prob": UPSTREAM[:3]}
    expected = UPSTREAM[:3] * ((np.arange(LENGTH) == labels) - oracle.softmax(x).astype(float))
    assert_close(agreed(backend, "score_grad", block)["grad_x"], expected[:, 20:40], rtol=1e-5)


@lengths
def test_kl_and_its_gradients_follow_the_definition(backend, length):
    given = hard_operands(length)
    given["q"] = given["x"] + normal(12, length, scale=1.5, seed=4)
    given["q"][3], given["q"][7, 2], given["q"][10, 4] = 0, -3e38, -inf
    given["q"][1, 4] = inf
    agreed(backend, "kl", given, ["kl"])
    saved = agreed(backend, "kl", given, ["stats"], atol=2e-6)
    given |= saved | {"grad_kl": UPSTREAM}
    agreed(backend, "kl_grad", given, atol=2e-6)
    agreed(backend, "kl_grad", {k: v[4:5] if len(v) > 1 else v for k, v in given.items()})


@lengths
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_a_small_kl_is_accurate_under_an_offset(backend, temperature, length):
    p = normal(6, length, scale=1)
    p[5, 3] = 20
    moves = f32([3e-5, 3e-5, 1e-3, 0.1, 2, 0.2])[:, None] * normal(6, length, scale=1, seed=1)
    q = p + moves + f32([0, 50, -1000, 3, 0.3, 50])[:, None]
    expected = oracle.kl_divergence(p, q, temperature=temperature)
    assert_close(backend.run(lk.kl_divergence, p, q, temperature=temperature), expected, rtol=1e-5)


def test_a_kernel_that_fails_leaves_the_call_to_the_definition(backend, monkeypatch):
    """The last of the call's kernels fails, after the others have run."""
    load, attempts = compiler.load, []

    def refuse(*arguments, stream):
        attempts.append(stream)
        raise RuntimeError("too many resources requested")

    def loaded(variant, *rest):
        return refuse if variant.kernel.fn.__name__ == "softmax" else load(variant, *rest)

    monkeypatch.setattr(compiler, "load", loaded)
    x = normal(2, 20)
    with pytest.warns(RuntimeWarning, match="too many resources") as caught:
        results = [backend.run(lk.softmax, x, temperature=0.5) for _ in range(2)]
    assert (len(caught), len(attempts)) == (1, 1)
    assert_close(results, [oracle.softmax(x, temperature=0.5)] * 2)
