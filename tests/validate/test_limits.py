"""`compare`'s default limits, on a fresh network. calibrate.py does the same on trained ones."""

import ml_dtypes
import numpy as np
import porting
import pytest
import scipy.special
import torch

from logitkit.validate import compare

RNG = np.random.default_rng(0)


def logits_of(dtype, bugs=()):
    torch.manual_seed(0)
    return dict(porting.variants(porting.OneBlock(), torch.randint(1003, (2, 16)), dtype, bugs))


@pytest.mark.parametrize(
    ("dtype", "bugs"),
    [
        (torch.float32, ["GELU", "no bias", "no last activation"]),
        (torch.bfloat16, ["no bias", "no last activation"]),
    ],
)
def test_a_correct_port_passes_and_planted_bugs_fail(dtype, bugs):
    logits = logits_of(dtype, bugs)
    for view in (lambda x: x), (lambda x: x.log_softmax(-1)):
        compare(logits["PyTorch"], view(logits["port"])).assert_ok()
        assert [bug for bug in bugs if compare(logits["PyTorch"], view(logits[bug])).ok] == []


@pytest.mark.parametrize("scale", [1e-3, 1, 30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_ten_times_the_rounding_fails_at_any_scale(dtype, scale):
    torch.manual_seed(0)
    model, tokens = porting.OneBlock().requires_grad_(False), torch.randint(1003, (2, 16))
    for parameter in model.head.parameters():
        parameter *= scale
    exact, rounded = model.double()(tokens), model.to(dtype)(tokens)
    assert not compare(exact, exact + 10 * (rounded - exact), precision=dtype).ok
    compare(exact, rounded).assert_ok()


def wild_rows(x):
    x[:3] *= 1e4


def masked_with(value):
    def edit(x):
        x[:, 20:] = value

    return edit


@pytest.mark.parametrize("edit", [wild_rows, *map(masked_with, [-100, -1000, -1e4, -np.inf])])
def test_large_values_elsewhere_excuse_nothing(edit):
    a = RNG.normal(size=(32, 100))
    b = a + 2e-5 * RNG.normal(size=a.shape)
    edit(a), edit(b)
    b[:3] = a[:3]
    assert not compare(a, b, precision="float32").ok


def test_rounding_that_swamps_the_logits_is_no_agreement():
    a = scipy.special.log_softmax(0.01 * RNG.normal(size=(8, 1000)), axis=-1)
    assert not compare(*(x.astype(ml_dtypes.bfloat16) for x in (a, a[::-1]))).ok


def test_one_explicit_limit_leaves_the_others():
    a = RNG.normal(size=(8, 100)).astype(np.float32)
    default, report = compare(a, a), compare(a, a, rms_centred=0.5)
    assert report.limits == {**default.limits, "rms_centred": 0.5}
