"""A gallery of kernels with the bugs that kernels really have. `audit` must fail each."""

import jax
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import logitkit as lk
from logitkit.validate import audit
from logitkit.validate._audit.cases import hard_cases
from logitkit.validate._audit.gradients import exact_gradient, random_grad_output
from logitkit.validate._audit.trial import Subject
from logitkit.validate._common.adapters import find_backends


def edited(edit):
    def kernel(x):
        p = lk.softmax(x)
        edit(p, *x.shape)
        return p

    return kernel


@edited
def zeroes_rows_after_the_eighth(p, rows, width):
    p[8:] = 0


@edited
def drops_the_last_block_of_64(p, rows, width):
    if width % 64 == 0:
        p[:, -64:] = 0


@edited
def copies_row_0_when_wide(p, rows, width):
    if width > 1024:
        p[:] = p[0]


@edited
def stops_at_the_grid_limit(p, rows, width):
    p[65535:] = 0


@edited
def forgets_the_last_rows_of_a_tile(p, rows, width):
    p[rows // 32 * 32 or rows :] = 0


def sums_without_the_last_entry_of_8193(x):
    p = lk.softmax(x)
    return p / p[:, :-1].sum(axis=1, keepdims=True) if x.shape[1] == 8193 else p


def misses_one_lane_in_the_maximum(x):
    seen = np.delete(x, 77, axis=1) if x.shape[1] > 77 else x
    return np.where(np.isinf(np.exp(x - seen.max(axis=1, keepdims=True))), np.nan, lk.softmax(x))


def strided(strides):
    return lambda x: lk.softmax(as_strided(x, x.shape, strides(x)))


GALLERY = {
    "rows after the eighth": (zeroes_rows_after_the_eighth, "9 x 5"),
    "last block": (drops_the_last_block_of_64, "x 64"),
    "row 0": (copies_row_0_when_wide, "x 1,025"),
    "grid": (stops_at_the_grid_limit, "65,537 x 2"),
    "row tiles": (forgets_the_last_rows_of_a_tile, "33 x 1,025"),
    "one width": (sums_without_the_last_entry_of_8193, "x 8,193"),
    "lane": (misses_one_lane_in_the_maximum, "moving maximum"),
    "all strides": (strided(lambda x: (x.shape[1] * x.itemsize, x.itemsize)), "padded rows"),
    "class stride": (strided(lambda x: (x.strides[0], x.itemsize)), "every other class"),
    "sign of a stride": (strided(lambda x: np.abs(x.strides)), "reversed classes"),
}


@pytest.mark.parametrize("name", GALLERY)
def test_a_broken_kernel_fails_only_in_the_sweep(name):
    kernel, case = GALLERY[name]
    assert audit(kernel, "softmax", dtypes="float32", sweep="none").ok
    report = audit(kernel, "softmax", dtypes="float32", strict=False)
    assert not report.ok
    assert any(case in f.case for f in report.findings if f.kind == "wrong")


@pytest.mark.parametrize("name", ["rows after the eighth", "last block", "row 0", "all strides"])
def test_the_short_sweep_finds_the_commonest_in_half_precision(name):
    assert not audit(GALLERY[name][0], "softmax", dtypes="float16", sweep="short", strict=False).ok


def short(fn, op, backend="torch", **options):
    return audit(fn, op, backend, dtypes="float32", **{"sweep": "short", **options})


def test_the_smallest_failure_keeps_its_rows_and_layout():
    tall = short(zeroes_rows_after_the_eighth, "softmax", "numpy")
    assert np.shape(tall.smallest_input) == (9, 3)
    report = short(lambda x: lk.softmax(x.as_strided(x.shape, (x.shape[1], 1))), "softmax")
    assert "laid out as column-major" in str(report)


def test_a_loss_that_ignores_the_stride_of_its_labels():
    report = short(lambda x, y: lk.cross_entropy(x, y.as_strided(y.shape, (1,))), "cross_entropy")
    assert report.smallest_layout not in (None, "contiguous")


@pytest.mark.parametrize("op", ["softmax", "log_softmax", "logsumexp", "cross_entropy"])
def test_the_reference_gradient_matches_autograd(op):
    (case,) = (case for case in hard_cases("float64") if case.name == "random rows")
    x = torch.tensor(case.logits, requires_grad=True)
    if op == "cross_entropy":
        y = torch.nn.functional.cross_entropy(x, torch.tensor(case.labels), reduction="none")
    else:
        y = getattr(torch, op)(x, -1)
    upstream = random_grad_output(y.detach().numpy(), "float64")
    y.backward(torch.tensor(upstream))
    np.testing.assert_allclose(
        exact_gradient(op, case, upstream, "float64").value, x.grad, atol=1e-14
    )


def with_backward(backward):
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.p = lk.softmax(x)
            return ctx.p.clone()

        @staticmethod
        def backward(ctx, g):
            return backward(ctx.p, g)

    return Softmax.apply


def right(p, g):
    return p * (g - (p * g).sum(-1, keepdim=True))


@pytest.mark.parametrize(
    "backward",
    [
        lambda p, g: p * g,
        lambda p, g: p * (1 - p) * g,
        lambda p, g: p * 0,
        lambda p, g: right(p, g.as_strided(g.shape, (g.shape[1], 1))),
        lambda p, g: right(p, g) * (torch.arange(len(p)) < 8)[:, None],
        lambda p, g: right(p.bfloat16(), g.bfloat16()).float(),
        lambda p, g: p.no_such_method(),
    ],
)
def test_a_broken_backward_pass_fails(backward):
    failure = short(with_backward(backward), "softmax", strict=False).smallest_failure
    assert failure.detail.startswith("gradient")


def test_a_sound_backward_pass_passes():
    short(with_backward(right), "softmax").assert_ok()
    assert short(with_backward(lambda p, g: p), "softmax", gradients=False, sweep="none").ok


@pytest.mark.parametrize("fn", [lambda x: lk.softmax(x.detach()), lambda x: lk.softmax(x.numpy())])
def test_a_forward_only_kernel_says_so(fn):
    report = short(fn, "softmax", sweep="none")
    assert str(report).startswith("PASS: softmax on torch:cpu, values only")
    assert "has no gradient" in str(report)
    assert not short(fn, "softmax", sweep="none", gradients=True).ok


def test_gradients_on_jax():
    def finding(fn):
        (backend,), _ = find_backends(["jax:cpu"])
        subject = Subject(jax.jit(fn), "softmax", backend, gradients=True)
        return subject.attempt(hard_cases("float32")[0], "float32").finding  # one shape to compile

    assert finding(lk.softmax) is None
    assert "gradient is 0 for" in finding(lambda x: jax.lax.stop_gradient(lk.softmax(x))).detail


def test_the_large_sweep_has_short_and_long_rows_of_over_a_million_entries():
    shapes = set()
    kernel = edited(lambda p, *shape: shapes.add(shape))
    audit(kernel, "softmax", dtypes="float32", sweep="large").assert_ok()
    assert sorted(width > 2**14 for rows, width in shapes if rows * width > 2**20) == [False, True]
