"""The C++ extension on its own, against plain formulas in extended precision."""

import os
import signal
import subprocess
import sys
import threading
import time
from math import inf, nan

import numpy as np
import pytest

_native = pytest.importorskip("logitkit._native")
pytestmark = pytest.mark.needs("numpy")  # It takes no other array, so one session is enough.

WIDE = np.longdouble
# Each reaches a different way of walking rows. The last is summed in segments.
SHAPES = [(37, 1), (37, 10), (37, 49), (3, 64), (19, 333), (35, 1100), (2, 2**18 + 77)]
LAYOUTS = ["rows", "columns", "spaced"]


@pytest.fixture(autouse=True, params=_native.instruction_sets())
def instruction_set(request):
    before = _native.instruction_set()
    _native.use_instruction_set(request.param)
    with np.errstate(all="ignore"):
        yield
    _native.use_instruction_set(before)


def laid_out(array, layout):
    if array is None or layout == "rows":
        return array
    if layout == "columns":
        return np.asfortranarray(array)
    return np.repeat(array, 2, axis=1)[:, ::2]


def launch(kernel, results, **operands):
    """`results` maps each name to its size on axis 1, or to an array to fill."""
    x = operands["x"]
    dtype = np.promote_types(x.dtype, np.float32)
    results = {
        name: np.full((len(x), size), 7, dtype) if isinstance(size, int) else size
        for name, size in results.items()
    }
    _native.launch(kernel, 1, operands | results)
    return results


def logits(rng, shape, dtype):
    """Ordinary rows, then confident, partly dead, dead, +inf, NaN and tied ones."""
    x = rng.normal(size=shape) * 3
    for row, kind in zip(x, rng.permutation(max(len(x), 8)) % 9, strict=False):
        at = rng.integers(len(row), size=2)
        if kind == 1:
            row[at[0]] += 35
        elif kind == 2:
            row[rng.random(len(row)) < 0.5] = -inf
        elif kind == 3:
            row[:] = -inf
        elif kind in (4, 5):
            row[at] = inf if kind == 4 else nan
        elif kind == 6:
            row[:] = np.round(row)
    return x.astype(dtype)


def cases(test):
    """Calls `test(rng, place, operands)` for every shape, layout and dtype."""

    @pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
    @pytest.mark.parametrize("shape", SHAPES, ids=str)
    def every_case(shape, dtype):
        rng = np.random.default_rng(shape)
        if shape[1] > 2**18 and dtype != np.float32:
            shape = (5, 130)
        for turn, layout in enumerate(LAYOUTS * (2 if shape[1] < 1000 else 1)):
            temperature = [None, 0.7, rng.choice([0, 0.5, 2, 1], size=(shape[0], 1))][turn // 2]
            where = rng.random(shape) < 0.8 if turn in (2, 3) else None

            def place(array, layout=layout):
                return laid_out(array, layout)

            x = place(logits(rng, shape, dtype))
            test(rng, place, {"x": x, "temperature": temperature, "where": place(where)})

    every_case.__doc__ = test.__doc__
    return every_case


def total(values):
    return np.ascontiguousarray(values).sum(1, keepdims=True)


def times(weight, value):
    return np.where(weight == 0, 0, weight * value)


class Exact:
    """A distribution, by the manual's rules."""

    def __init__(self, x, temperature=None, where=None):
        self.eps = np.finfo(np.promote_types(x.dtype, np.float32)).eps
        self.x = x = np.where(True if where is None else where, x.astype(WIDE), -inf)
        self.temperature = WIDE(1 if temperature is None else temperature)
        self.max = x.max(1, keepdims=True)
        self.dead, self.nan = self.max == -inf, np.isnan(self.max)
        self.saturated = ((self.max == inf) | (self.temperature == 0)) & ~self.dead & ~self.nan
        z = np.where(x == self.max, 0, (x - self.max) / self.temperature)
        self.z = np.where(self.dead, -inf, z)
        self.top = np.arange(x.shape[1]) == np.argmax(x, 1)[:, None]
        self.sum_exp_m1 = np.where(self.nan, nan, total(np.where(self.top, 0, np.exp(self.z))))
        self.log_p = self.z - np.log1p(self.sum_exp_m1)
        self.p = np.exp(self.log_p)
        self.depth = np.where(np.isfinite(self.z), -self.z, 0)

    def through_log_p(self, m):
        """The gradient of sum(m log p) with respect to z, and the size of what cancels in it."""
        rest = total(np.where(self.top, 0, m))
        not_p = self.sum_exp_m1 / (1 + self.sum_exp_m1)
        gradient = np.where(self.top, m * not_p - self.p * rest, m - self.p * total(m))
        size_of_rest = total(np.where(self.top, 0, abs(m)))
        size = np.where(
            self.top, abs(m) * not_p + self.p * size_of_rest, abs(m) + self.p * total(abs(m))
        )
        return gradient, size

    def to_x(self, grad_z, still=False):
        grad_x = np.where(self.saturated | self.dead | still, 0, grad_z / self.temperature)
        return np.where(self.x == -inf, 0, np.where(self.nan, nan, grad_x))

    def check(self, found, wanted, size=None):
        """The manual's bound, at the depth of the row's deepest entry."""
        size = np.nan_to_num(abs(wanted) if size is None else size, posinf=0)
        bound = (8 + 2 * self.depth.max(1, keepdims=True)) * self.eps * size + 1e-36
        if found.dtype == np.float16:
            bound = bound + abs(np.nan_to_num(wanted)) * 2.0**-11 + 2.0**-25
        right = (abs(found - wanted) <= bound) | (found == wanted.astype(found.dtype))
        wrong = np.argwhere(~(right | (np.isnan(found) & np.isnan(wanted))))
        assert not len(wrong), (wrong[0], found[*wrong[0]], wanted[*wrong[0]], len(wrong))

    def check_gradients(self, found, grad_x, size):
        self.check(found["grad_x"], grad_x, size)
        if "grad_temperature" in found:
            wanted = np.where(np.isnan(total(grad_x)), nan, total(grad_x * self.depth))
            self.check(found["grad_temperature"], wanted, total(size * self.depth))


@cases
def test_softmax_and_its_gradients(rng, place, rows):
    exact, x = Exact(**rows), rows["x"]
    g = place(rng.normal(size=x.shape).astype(x.dtype))
    if rng.random() < 0.3:
        g = np.broadcast_to(g[:1, :1], x.shape)
    for name, wanted, weight in (("softmax", exact.p, exact.p), ("log_softmax", exact.log_p, 1)):
        found = launch(name, {"output": place(np.empty_like(x)), "stats": 2}, **rows)
        exact.check(found["output"], wanted)
        exact.check(found["stats"], np.hstack([exact.max, exact.sum_exp_m1]))
        grad_x, size = map(
            exact.to_x, exact.through_log_p(times(exact.z != -inf, weight * WIDE(g)))
        )
        saved = {"stats": found["stats"], "grad_output": g}
        for more in ({}, {"grad_temperature": 1}):
            results = {"grad_x": place(np.empty_like(x))} | more
            exact.check_gradients(launch(f"{name}_grad", results, **rows, **saved), grad_x, size)
        if name == "softmax" and x.dtype != np.float16:
            saved |= {"x": found["output"], "temperature": rows["temperature"]}
            found = launch("softmax_output_grad", {"grad_x": place(np.empty_like(x))}, **saved)
            exact.check(found["grad_x"], np.where(exact.nan, nan, grad_x), size)


@cases
def test_scores_and_their_gradient(rng, place, rows):
    exact, (count, length) = Exact(**rows), rows["x"].shape
    dtype = np.promote_types(rows["x"].dtype, np.float32)
    labels = np.where(rng.random((count, 1)) < 0.5, exact.top.argmax(1)[:, None], length // 2)
    labels = np.where(rng.random((count, 1)) < 0.1, -100, labels).astype(np.int32)
    targets = rng.random((count, length)) * (rng.random((count, 1)) < 0.9)
    targets[::2] *= exact.z[::2] != -inf
    targets = place((targets / length).astype(rng.choice([np.float32, np.float64])))
    weight = rng.integers(4, size=(1, length)).astype(dtype) if rng.random() < 0.5 else None
    c, live = 1 if weight is None else weight, exact.x != -inf
    weights = {
        "log_prob": WIDE(np.arange(length) == labels),
        "mean_log_prob": c * live / np.maximum(total(WIDE(live)), 1),
        "target_log_prob": c * WIDE(targets.astype(dtype)),
    }
    scores = {name: total(times(w, exact.log_p)) for name, w in weights.items()}
    scores["entropy"] = -total(times(exact.p, exact.log_p))
    pulled = {name: times(scores[name] != -inf, w) for name, w in weights.items()}
    pulled["entropy"] = times(exact.p, -exact.log_p - 1) + exact.p
    saved_sizes = {"stats": 3, "mean_shifted": 1, "mean_stats": 3, "target_stats": 3}

    for want in (["log_prob"], ["log_prob", "mean_log_prob"], list(scores)):
        given = {"labels": labels, "class_weight": weight}
        skipped = labels == -100
        if "target_log_prob" in want:
            given["targets"], skipped = targets, skipped | (total(targets) == 0)
        sizes = dict.fromkeys(want, 1) | saved_sizes
        found = launch("score", sizes, **rows, **given, ignore_index=-100)
        for name in want:
            wanted = np.where(skipped, 0, np.where(exact.nan, nan, scores[name]))
            exact.check(found[name], wanted)
        grads = {name: rng.normal(size=(count, 1)).astype(dtype) for name in want}
        parts = [exact.through_log_p(grads[name] * pulled[name]) for name in want]
        grad_x, size = (times(~skipped, exact.to_x(sum(p))) for p in zip(*parts, strict=True))
        given |= {f"grad_{name}": g for name, g in grads.items()}
        given |= {name: found[name] for name in saved_sizes}
        for more in ({}, {"grad_temperature": 1}):
            x = place(rows["x"].copy())
            gradients = launch("score_grad", {"grad_x": x} | more, **rows | {"x": x}, **given)
            exact.check_gradients(gradients, grad_x, size)


@cases
def test_kl_and_its_gradients(rng, place, rows):
    x = rows["x"]
    noise = rng.normal(size=x.shape) * rng.choice([1e-3, 0.3, 3], size=(len(x), 1))
    q = np.where(rng.random((len(x), 1)) < 0.7, x + noise + 5, logits(rng, x.shape, x.dtype))
    q = place(q.astype(np.float32 if x.dtype == np.float16 and rng.random() < 0.5 else x.dtype))
    p_side, q_side = Exact(**rows), Exact(**rows | {"x": q})
    p, live, either_nan = p_side.p, p_side.z != -inf, p_side.nan | q_side.nan
    r = times(live, q_side.log_p - p_side.log_p)
    moved = np.where(live & (abs(r) < 1), p * np.expm1(r), q_side.p - p)
    kl = np.where(either_nan, nan, times(~p_side.dead, total(moved - times(live, p * r))))
    found = launch("kl", {"kl": 1, "stats": 7}, **rows, q=q)
    tolerance = 1e-9 if x.dtype == np.float64 else 1e-5
    np.testing.assert_allclose(found["kl"], kl, rtol=tolerance, atol=1e-10 * tolerance)

    g = rng.normal(size=kl.shape).astype(found["kl"].dtype)
    results = {"grad_x": place(np.empty_like(x)), "grad_q": place(np.empty_like(q))}
    results["grad_temperature"] = 1
    found = launch("kl_grad", results, **rows, q=q, stats=found["stats"], grad_kl=g)
    still, spoil = (kl == inf) | (p_side.dead & ~either_nan), np.where(either_nan, nan, 0)
    wanted, size = 0, 0
    of_p = p_side.through_log_p(-p * r)[0]
    for name, side, grad_z in (("x", p_side, of_p), ("q", q_side, moved)):
        grad = side.to_x(g * grad_z, still) + times(side.x != -inf, spoil)
        # A row's error is relative to its largest entry, since r + KL can cancel.
        largest = np.nan_to_num(abs(grad)).max(1, keepdims=True)
        side.check(found[f"grad_{name}"], grad, 8 * largest)
        wanted, size = wanted + total(grad * side.depth), size + total(abs(grad) * side.depth)
    p_side.check(found["grad_temperature"], wanted, 8 * size)


@pytest.mark.parametrize(
    ("p", "q", "temperature", "wanted"),
    [
        ([1, 0, -1e9], [0, 2, np.finfo(np.float32).min], 0.7, 1.8696367),
        ([0, -100], [0, -3e38], 1, 1.1160228e-5),
        ([0, -35], [0, -34.86], 1, 6.4776923e-18),
        ([0, -1e9], [0, -inf], 1, inf),
        ([inf, 0], [0, -20], 1, 2.0611537e-9),
    ],
)
def test_kl_at_the_extremes(p, q, temperature, wanted):
    for padding in (0, 100):
        x, y = (np.float32([[*row, *[-inf] * padding]]) for row in (p, q))
        found = launch("kl", {"kl": 1}, x=x, q=y, temperature=temperature)
        assert found["kl"][0, 0] == pytest.approx(wanted, rel=1e-5, abs=0)


@pytest.mark.parametrize("offset", [0, 50, -3000])
@pytest.mark.parametrize("length", [2, 40, 5000])
def test_a_tiny_kl_is_accurate_under_any_offset(length, offset):
    rng = np.random.default_rng(length)
    x = rng.normal(size=(60, length)).astype(np.float32) * 2
    q = np.float32(x + offset + rng.normal(size=x.shape) * np.logspace(-5, 0, 60)[:, None])
    p_side, q_side = Exact(x, 0.7), Exact(q, 0.7)
    r = q_side.log_p - p_side.log_p
    found = launch("kl", {"kl": 1}, x=x, q=q, temperature=0.7)["kl"]
    np.testing.assert_allclose(found, total(p_side.p * (np.expm1(r) - r)), rtol=1e-5, atol=1e-15)


@cases
def test_top_k(rng, place, rows):
    exact, (count, length) = Exact(**rows), rows["x"].shape
    ranking = np.argsort(-exact.x, axis=1, kind="stable")
    for k in {1, min(3, length), min(20, length), length // 100 + 1, min(length, 2000)}:
        indices = place(np.empty((count, k), rng.choice([np.int32, np.int64])))
        launch("top_k", {"tokens": indices}, **rows)
        np.testing.assert_array_equal(indices, np.where(exact.nan, np.arange(k), ranking[:, :k]))


@cases
def test_penalties(rng, place, rows):
    exact, (count, length) = Exact(**rows), rows["x"].shape
    x = exact.x.astype(np.promote_types(rows["x"].dtype, np.float32))
    tokens = rng.integers(-1, min(length, 90), size=(count, rng.choice([0, 1, 150])), dtype="i2")
    n = np.array([np.bincount(row[row >= 0], minlength=length) for row in tokens], x.dtype)
    repetition = rng.uniform(0.5, 2, size=(count, 1)).astype(x.dtype)
    wanted = np.where(n, np.where(x > 0, x / repetition, x * repetition) - (0.25 + n * -0.5), x)
    repetition[0] = wanted[0] = nan
    if tokens.size:
        tokens[1, 0], wanted[1] = -2, nan
    settings = {"repetition": repetition, "presence": 0.25, "frequency": -0.5, "ignore_index": -1}
    results = {"output": place(np.empty_like(x))}
    found = launch("penalise", results, **rows, tokens=place(tokens), **settings)
    np.testing.assert_array_equal(found["output"], wanted)


def test_what_is_said_of_the_targets():
    targets = np.float32([[0.25, 0.5, 0], [0, 0, 0], [-0.5, 0.75, -0.25], [nan, 1, 0]])
    for padding in (0, 100):
        padded = np.pad(targets, ((0, 0), (padding, 0)))
        sizes = dict.fromkeys(["target_sum", "target_weight", "target_min"], 1) | {"stats": 3}
        found = launch("score", sizes, x=np.ones_like(padded), targets=padded, class_weight=2.0)
        np.testing.assert_array_equal(found["target_sum"][:, 0], [0.75, 0, 0, nan])
        np.testing.assert_array_equal(found["target_weight"][:, 0], [1.5, 0, 0, nan])
        np.testing.assert_array_equal(found["target_min"][:, 0], [0, 0, -0.5, nan])
        np.testing.assert_array_equal(found["stats"][:, 0], [1, -inf, 1, 1])


@pytest.mark.parametrize("entropy", [None, 0.5])
def test_a_block_of_classes_gets_its_part_of_the_gradient(entropy):
    rng = np.random.default_rng(0)
    x, labels = logits(rng, (20, 300), np.float32), rng.integers(300, size=(20, 1))
    saved = launch("score", {"stats": 3, "mean_shifted": 1}, x=x, labels=labels)
    saved |= {"grad_log_prob": 1.5, "grad_entropy": entropy}
    whole = launch("score_grad", {"grad_x": 300}, x=x, labels=labels, **saved)["grad_x"]
    for start, stop in ((0, 10), (10, 200), (200, 300)):
        block = x[:, start:stop].copy()
        launch("score_grad", {"grad_x": block}, x=block, labels=labels - start, **saved)
        np.testing.assert_array_equal(block, whole[:, start:stop])


@pytest.mark.parametrize("length", [50, 1500, 2**18 + 2**16 + 5])
def test_bits_do_not_depend_on_layout_batch_or_threads(length, monkeypatch):
    rng = np.random.default_rng(length)
    x = rng.normal(size=(20, length)).astype(np.float32)
    labels = rng.integers(length, size=(20, 1))

    def results(x):
        rows = {"x": x, "labels": labels[: len(x)]}
        found = launch("softmax", {"output": np.empty_like(x)}, x=x)
        found |= launch("score", {"entropy": 1, "stats": 3}, **rows)
        saved = {"stats": found["stats"], "grad_log_prob": 1.0}
        found |= launch("score_grad", {"grad_x": np.empty_like(x)}, **rows, **saved)
        return found | launch("kl", {"kl": 1}, x=x, q=x / 2)

    wanted = results(x)
    for threads, other in (("1", x[:1]), ("64", x[:1]), ("64", np.asfortranarray(x))):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        for name, found in results(other).items():
            np.testing.assert_array_equal(found, wanted[name][: len(other)], err_msg=name)


@pytest.mark.parametrize("axis", range(4))
def test_any_axis_with_broadcast_operands(axis):
    rng = np.random.default_rng(axis)
    x = rng.normal(size=(70, 6, 20, 40)).astype(np.float32).transpose(2, 0, 3, 1)[::-1]
    one_a_row = np.sum(x, axis, keepdims=True).shape
    for _ in range(6):
        q_shape, t_shape = (np.where(rng.random(4) < 0.5, s, 1) for s in (x.shape, one_a_row))
        rows = {"x": x, "q": rng.normal(size=q_shape).astype(np.float16)}
        rows["temperature"] = rng.uniform(1, 2, t_shape)
        found = np.empty(one_a_row, np.float32)
        _native.launch("kl", axis, rows | {"kl": found})
        flat = {
            name: np.moveaxis(np.broadcast_to(array, shape), axis, -1).reshape(found.size, -1)
            for (name, array), shape in zip(
                rows.items(), (x.shape, x.shape, one_a_row), strict=True
            )
        }
        np.testing.assert_array_equal(found.ravel(), launch("kl", {"kl": 1}, **flat)["kl"].ravel())


def test_sums_stay_accurate_in_a_very_long_row():
    length = 2**25 + 3
    x = np.full((1, length), 0.3, np.float32)
    x[0, 0] = 0.5
    wanted = (length - 1) * np.exp(np.float64(x[0, 1]) - 0.5)
    found = launch("softmax", {"stats": 2}, x=x)["stats"][0, 1]
    assert found == pytest.approx(wanted, rel=8 * 2.0**-23)
    keep = launch("keep_mask", {"keep": np.empty(x.shape, bool)}, x=x, top_p=0.5)["keep"]
    assert np.count_nonzero(keep) == pytest.approx(length / 2 * (1 - 2.0**-22), abs=2)


@pytest.mark.parametrize("mean", [None, True])
def test_loss(mean):
    x = np.random.default_rng(0).normal(size=(40, 70))
    labels, loss, factor = np.arange(40) % 5, np.empty(()), np.empty(())
    results = {"loss": loss, "factor": factor, "stats": 3}
    found = launch("loss", results, x=x, labels=labels, ignore_index=0, mean=mean)
    exact, chosen = Exact(x), (np.arange(70) == labels[:, None]) & (labels[:, None] != 0)
    assert factor == (1 / 32 if mean else 1)
    assert loss == pytest.approx(float(-factor * exact.log_p[chosen].sum()), rel=1e-14)
    saved = {"labels": labels, "stats": found["stats"], "factor": factor}
    found = launch("loss_grad", {"grad_x": 70}, x=x, grad_loss=np.float32(3), **saved)
    exact.check_gradients(found, *exact.through_log_p(-3 * factor * chosen))
    assert _native.launch("loss", 1, {"x": x, "labels": labels - 1, "loss": loss}) is True
    assert np.isnan(loss)
    assert _native.launch("loss", 1, {"x": x, "labels": labels, "loss": loss}) is False


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bad", [-1e-30, 1.001, nan, inf])
def test_within_finds_one_bad_value_anywhere(dtype, layout, bad):
    good = np.linspace(0, 1, 111, dtype=dtype).reshape(3, 37)
    assert _native.within(laid_out(good, layout), 0.0, 1.0)
    for index in np.ndindex(good.shape):
        spoiled = good.copy()
        spoiled[index] = bad
        assert not _native.within(laid_out(spoiled, layout), 0.0, 1.0)


@pytest.mark.parametrize(
    ("kernel", "slots", "message"),
    [
        ("softmin", {}, "no kernel named softmin"),
        ("softmax", {"x": None}, "x is missing"),
        ("softmax", {"outptu": np.empty((2, 3))}, "no slot named outptu"),
        ("softmax", {"output": np.empty((2, 4))}, "output has the wrong size"),
        ("softmax", {"output": np.empty((1, 3))}, "output does not fit"),
        ("softmax", {"output": np.empty((2, 3), np.float32)}, "output has the wrong dtype"),
        ("softmax", {"output": np.broadcast_to(0.0, (2, 3))}, "read-only"),
        ("softmax", {"stats": np.empty((2, 1))}, "stats has the wrong size"),
        ("softmax", {"stats": 1.0}, "stats cannot be"),
        ("score", {"labels": np.zeros(2)}, "labels has the wrong dtype"),
        ("top_k", {"tokens": np.empty((2, 4), np.int64)}, "tokens has the wrong size"),
        ("kl", {}, "q is missing"),
    ],
)
def test_a_call_that_does_not_fit_is_refused(kernel, slots, message):
    with pytest.raises(ValueError, match=message):
        _native.launch(kernel, 1, {"x": np.zeros((2, 3))} | slots)


V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/cpu,cpuacct"


@pytest.mark.parametrize(
    ("groups", "files", "wanted"),
    [
        ("", {}, 0),
        ("0::/\n", {f"{V2}/cpu.max": "max 100000\n"}, 0),
        ("0::/\n", {f"{V2}/cpu.max": "250000 100000\n"}, 3),
        ("0::/a/b\n", {f"{V2}/a/cpu.max": "50000 100000", f"{V2}/a/b/cpu.max": "8 2"}, 1),
        ("0::/unseen", {f"{V2}/cpu.max": "400000 100000\n"}, 4),
        ("3:cpu,cpuacct:/a\n", {f"{V1}/a/cpu.cfs_quota_us": 6, f"{V1}/a/cpu.cfs_period_us": 3}, 2),
        ("3:cpu,cpuacct:/\n", {f"{V1}/cpu.cfs_quota_us": -1, f"{V1}/cpu.cfs_period_us": 3}, 0),
        ("3:cpuset:/\nnonsense\n", {f"{V2}/cpu.max": "1 1"}, 0),
    ],
)
def test_cpu_quotas_are_read(tmp_path, groups, files, wanted):
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert _native.cpu_quota(str(tmp_path)) == wanted
    assert 1 <= _native.thread_count() <= (_native.cpu_quota("") or os.cpu_count())


@pytest.mark.skipif(sys.platform != "linux", reason="sets the mode through glibc")
def test_results_do_not_depend_on_the_floating_point_mode():
    """The pool's threads start under the unusual mode, so this needs a process of its own."""
    script = f"""
import ctypes, platform, numpy as np
from logitkit import _native
_native.use_instruction_set({_native.instruction_set()!r})
libm, upward = ctypes.CDLL("libm.so.6"), 0x800 if platform.machine() == "x86_64" else 0x400000
x = np.random.default_rng(0).normal(size=(64, 4000)).astype(np.float32)
found = np.empty((2, *x.shape), np.float32)
for out, mode in zip(found, (upward, 0)):
    assert libm.fesetround(mode) == 0
    _native.launch("softmax", 1, dict(x=x, temperature=0.7, output=out))
    assert libm.fegetround() == mode
assert (found[0] == found[1]).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_long_draw_answers_ctrl_c():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread handles signals")
    # The first row is quick, so the calling thread may be left waiting for another.
    rows = {"x": np.zeros((2, 2**20), np.float32), "temperature": np.float32([0, 1])}
    draws = np.empty((2, 5_000_000), np.int32)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        start = time.process_time()
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            launch("draw", {"draws": draws}, **rows, seed=0)
        assert time.process_time() - start < 2
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
