import decimal
import functools
import json

import jax
import mpmath
import numpy as np
import pytest
import scipy.special
import torch

import logitkit as lk
from logitkit import validate
from logitkit.validate._audit.cases import hard_cases
from logitkit.validate._audit.reference import exact

OPS = ["softmax", "log_softmax", "logsumexp", "cross_entropy"]
# test_sweeps.py has the shapes; these tests are about arithmetic.
audit = functools.partial(validate.audit, sweep="none")


def shifted(x):
    return x - x.max(axis=-1, keepdims=True)


def normalised(masses):
    return masses / masses.sum(axis=-1, keepdims=True)


def textbook_log_softmax(x):
    return shifted(x) - np.log(np.exp(shifted(x)).sum(axis=-1, keepdims=True))


def kinds(report):
    return {finding.kind for finding in report.findings}


@pytest.mark.parametrize("op", OPS)
def test_the_reference_matches_mpmath_beyond_float64(op):
    cases = [case for case in hard_cases("float64") if case.name.startswith(("random", "conf"))]
    for case in cases:
        # The caller's decimal context must not matter.
        with decimal.localcontext(prec=3, traps=[decimal.Inexact]):
            got = exact(op, case.logits, case.labels)
        for i, (row, label) in enumerate(zip(case.logits.tolist(), case.labels, strict=True)):
            with mpmath.workdps(200):
                total = mpmath.log(sum(map(mpmath.exp, row)))
                want = {
                    "softmax": [mpmath.exp(x - total) for x in row],
                    "log_softmax": [x - total for x in row],
                    "logsumexp": [total],
                    "cross_entropy": [total - row[label]],
                }[op]
                pairs = zip(np.ravel(got.value[i]), np.ravel(got.residual[i]), want, strict=True)
                for value, residual, true in pairs:
                    assert abs(mpmath.mpf(value) + residual - true) <= 1e-30 * abs(true) + 5e-324


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_logitkit_passes(op, library):
    report = audit(getattr(lk, op), op, library, sweep="short")
    report.assert_ok()
    assert report.gradients == (library == "torch")
    assert report.findings == ()


def test_naive_softmax_fails_on_large_logits():
    report = audit(lambda x: normalised(np.exp(x)), "softmax")
    assert report.smallest_input == [[1000, 1001, 1002]]
    assert report.smallest_failure.kind == "wrong"
    assert report.worst_ulp["float32"] == np.inf
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["ok"] is False
    with pytest.raises(AssertionError, match=r"\[\[1000, 1001, 1002\]\]"):
        report.assert_ok()


@pytest.mark.parametrize(
    ("fn", "library"),
    [(lambda x: scipy.special.softmax(x, -1), "numpy"), (jax.nn.softmax, "jax")],
)
def test_conventions_do_not_fail(fn, library):
    report = audit(
        fn, "softmax", library, dtypes="float32", strict=library == "numpy", gradients=False
    )
    assert report.ok
    conventions = {f.case for f in report.findings if f.kind == "convention"}
    assert conventions == {"no live entry", "+inf entries"}


def test_a_lost_small_loss_is_imprecise():
    strict = audit(textbook_log_softmax, "log_softmax")
    assert (strict.smallest_input, kinds(strict)) == ([[0, -20, -40]], {"imprecise", "convention"})
    assert audit(textbook_log_softmax, "log_softmax", strict=False).ok


def test_a_mean_loss_is_accepted_and_a_sum_is_not():
    def loss(x, y, **options):
        # In float32, PyTorch's sum of a long tail is wrong on some processors.
        return torch.nn.functional.cross_entropy(x.double(), y, **options).to(x.dtype)

    assert audit(loss, "cross_entropy", "torch", strict=False).ok
    summed = audit(lambda x, y: loss(x, y, reduction="sum"), "cross_entropy", "torch", strict=False)
    assert summed.smallest_labels == [0, 2]


def drops_the_tail(x):
    masses = np.exp(shifted(x))
    whole_vectors = x.shape[-1] // 16 * 16 or None
    return masses / masses[:, :whole_vectors].sum(axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("fn", "case"),
    [
        (lambda x: normalised(np.exp(x - x.max())), "rows far apart"),
        (lambda x: normalised(np.exp(np.clip(x, -80, 80))), "large logits"),
        (lambda x: normalised(np.exp(x - x.max(-1, keepdims=True, initial=0))), "very negative"),
        (lambda x: np.nan_to_num(normalised(np.exp(shifted(x)))), "NaN beside"),
        (lambda x: normalised(np.exp(shifted(x)))[:, 0], "ordinary row"),
        (lambda x: x.no_such_method(), "one class"),
        (drops_the_tail, "random rows"),
    ],
)
def test_planted_bugs_are_wrong(fn, case):
    failure = audit(fn, "softmax", strict=False).smallest_failure
    assert failure.kind == "wrong"
    assert failure.case.startswith(case)


def test_a_failing_input_is_shrunk_and_still_fails():
    x = np.array(audit(drops_the_tail, "softmax").smallest_input)
    assert x.shape[0] == 1
    assert 16 < x.shape[1] < 67
    assert abs(drops_the_tail(x).sum() - 1) > 1e-8


def test_float32_arithmetic_fails_a_float64_audit():
    report = audit(lambda x: lk.softmax(x).astype(np.float32), "softmax", dtypes=["float64"])
    assert not report.ok
    assert "returns float32" in [finding.detail for finding in report.findings]


def test_ulp_is_measured_in_the_input_dtype():
    def two_off(x):
        exact_enough = lk.softmax(x.astype(np.float64))
        return exact_enough + 2 * 2.0**-24 * (abs(exact_enough - 0.7) < 0.1)

    assert audit(two_off, "softmax", dtypes="float32").worst_ulp["float32"] == pytest.approx(2)


def test_half_precision_sums_overflow():
    report = audit(textbook_log_softmax, "log_softmax", dtypes=[np.float16])
    assert report.smallest_failure.case == "long flat row"
    assert np.shape(report.smallest_input) == (1, 65520)  # the first count that rounds to inf


def test_writing_to_the_input_is_reported():
    def in_place(x):
        x[:] = lk.softmax(x)
        return x

    report = audit(in_place, "softmax")
    assert report.ok
    assert {finding.detail for finding in report.findings} == {"writes to its input"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"op": "sigmoid"}, "op is 'sigmoid'"),
        ({"baseline": lk.log_softmax}, "baseline is no softmax"),
        ({"sweep": True}, "sweep is True"),
        ({"gradients": True}, "numpy has none"),
        ({"backend": "pytorch"}, "backend is 'pytorch'"),
        ({"backend": "torch:cuda:99"}, "no such device"),
        ({"dtypes": ["bfloat16"]}, "numpy takes float16, float32, float64"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(ValueError, match=words):
        audit(lk.softmax, **{"op": "softmax", **options})


def torch_softmax(x):
    return torch.softmax(x, -1)


@pytest.mark.parametrize(
    ("op", "fn"), [("softmax", torch_softmax), ("cross_entropy", torch.nn.functional.cross_entropy)]
)
def test_what_the_baseline_gets_wrong_too_fails_nothing(op, fn):
    alone, report = (audit(fn, op, "torch", dtypes="float32", baseline=b) for b in (None, fn))
    assert (alone.ok, report.ok) == (False, True)
    assert "pass it as baseline" in str(alone)
    shared = {f.case for f in report.findings if f.kind == "shared"}
    assert shared == {f.case for f in alone.findings if f.kind != "convention"}


def off_on_long_rows(factor, of_gradient=1.0):
    def fn(x):
        p = lk.softmax(x)
        long = factor * (p.detach() + of_gradient * (p - p.detach()))
        return long if x.shape[1] > 1000 else p

    return fn


def refuses_long_rows(x):
    assert x.shape[1] <= 1000
    return lk.softmax(x)


@pytest.mark.parametrize(
    ("fn", "baseline", "ok"),
    [
        (off_on_long_rows(1.02), off_on_long_rows(1.01), True),
        (off_on_long_rows(1.0001), off_on_long_rows(1.01), True),
        (refuses_long_rows, refuses_long_rows, True),
        (off_on_long_rows(1.1), off_on_long_rows(1.01), False),
        (off_on_long_rows(1.0005), off_on_long_rows(1.0003), False),
        (off_on_long_rows(1.01, of_gradient=2), off_on_long_rows(1.01), False),
        (off_on_long_rows(1.01), refuses_long_rows, False),
        (refuses_long_rows, off_on_long_rows(1.01), False),
    ],
)
def test_a_baseline_excuses_only_a_fault_as_bad_as_its_own(fn, baseline, ok):
    assert audit(fn, "softmax", "torch", dtypes="float32", baseline=baseline).ok == ok
