"""`compare`'s default limits, on a fresh network. calibrate.py does the same on trained ones."""

import functools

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


def bfloat16(x):
    return x.astype(ml_dtypes.bfloat16)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize("shape", [(64, 100), (1, 1000), (200, 2)])
@pytest.mark.parametrize("entrywise", [False, True])
def test_a_baseline_sets_the_limits(shape, entrywise):
    a, noise = normal(*shape), 1e-3 * normal(2, *shape, seed=1)
    judge = functools.partial(compare, a, baseline=a + noise[0], entrywise=entrywise)
    assert compare(a, a + noise[1], entrywise=entrywise).differs
    judge(a + noise[1]).assert_ok()
    judge(a + 3.5 * noise[0]).assert_ok()
    assert judge(a + 4 * noise[0]).differs


@pytest.mark.parametrize("measure", ["mean_tv", "max_tv", "rms_centred", "max_centred"])
def test_each_limit_is_a_multiple_of_the_baselines_measure(measure):
    a = 3 * normal(64, 100)
    limit = compare(a, a, baseline=bfloat16(a)).limits[measure]
    assert limit == pytest.approx(3.75 * getattr(compare(a, bfloat16(a)), measure), rel=0.05)


def test_a_lucky_baseline_of_few_uncertain_rows_fails_no_correct_run():
    a, errors = np.c_[np.zeros(12), np.r_[0.1, np.full(11, 12.0)]], normal(12, 2) / 100
    lucky = np.r_[errors[:1] / 100, errors[1:]]
    compare(a, a + errors[::-1], baseline=a + lucky).assert_ok()


def test_a_baseline_holds_what_a_does():
    a = normal(64, 100)
    p, q = (scipy.special.softmax(x, axis=-1) for x in (a, a + normal(64, 100, seed=1) / 100))
    compare(p, np.log(q), baseline=q, probabilities="a").assert_ok()
    compare(a, q, baseline=np.log(q), probabilities="b").assert_ok()


def test_a_baseline_that_is_far_away_proves_nothing():
    a, b, baseline = (normal(64, 100, seed=seed) for seed in range(3))
    assert str(compare(a, b, baseline=baseline)).startswith("NOT COMPARED")


def test_a_guess_never_passes_a_row_that_moved_a_tenth_of_its_mass():
    a = 3 * normal(256, 500) - 70
    a[7, :2] = -50
    b = a.copy()
    b[7, 0] += 0.5
    report = compare(a, bfloat16(b))
    assert (report.ok, report.differs) == (False, False)
    assert "moved 12% of its mass" in report.unproven
    assert "pass a baseline" in report.unproven
    compare(a, bfloat16(b), max_tv=0.3).assert_ok()
    compare(a, bfloat16(b), baseline=bfloat16(a)).assert_ok()


def failing(report):
    return [name for name, limit in report.limits.items() if abs(getattr(report, name)) > limit]


@pytest.mark.parametrize("factor", [1.04, 0.96])
@pytest.mark.parametrize("shape", [(512, 50), (512, 2)])
def test_a_scale_fails_below_the_size_of_the_rounding(factor, shape):
    a = normal(*shape) + 4
    assert failing(compare(a, bfloat16(a))) == []
    assert failing(compare(a, bfloat16(factor * a))) == ["scale"]


@pytest.mark.parametrize("baseline", [False, True])
def test_an_offset_of_a_class_fails_below_the_limit_on_an_entry(baseline):
    a = 3 * normal(512, 500)
    noisy = [bfloat16(a + normal(512, 500, seed=seed) / 50) for seed in (1, 2)]
    judge = functools.partial(compare, a, baseline=noisy[0] if baseline else None)
    assert failing(judge(noisy[1])) == []
    noisy[1][:, 17] -= 0.15
    assert failing(judge(noisy[1])) == ["class_offset"]


def test_repeated_rows_repeat_their_rounding_and_are_no_offset():
    a = np.tile(normal(1, 1000), (256, 1))
    compare(a, bfloat16(a + normal(1, 1000, seed=1) / 80)).assert_ok()


def test_a_quantised_model_is_judged_by_kl_and_top1_alone():
    a = 3 * normal(100, 50)
    b = a + normal(100, 50, seed=1) / 2
    kl = scipy.special.rel_entr(*(scipy.special.softmax(x, axis=1) for x in (a, b))).sum(1).mean()
    share = (a.argmax(axis=1) == b.argmax(axis=1)).mean()
    assert compare(a, b, max_kl=1.01 * kl, min_top1=share).max_tv > 0.1
    for name, met, missed in ("max_kl", 1.01 * kl, 0.99 * kl), ("min_top1", share, share + 0.001):
        compare(a, b, **{name: met}).assert_ok()
        assert compare(a, b, **{name: missed}).differs
    assert compare(*(np.r_[x, 0 * x[:50]] for x in (a, b)), min_top1=share + 0.01).differs
    b[3, a[3].argmin()] = -np.inf
    assert failing(compare(a, b, min_top1=0)) == ["mask_mismatches"]


def test_noise_in_a_is_no_scale():
    exact, noise = normal(20_000, 10), 0.15 * normal(20_000, 10, seed=1)
    report = compare(exact + noise, exact, baseline=exact + noise + noise[::-1])
    assert (report.ok, round(report.scale, 2)) == (True, -0.02)


def test_a_scale_that_the_baseline_or_one_rounding_explains_passes():
    a = normal(4096, 10)
    compare(a, 1.02 * a, baseline=1.01 * a).assert_ok()
    compare(a, bfloat16(a * (1 + 2**-8))).assert_ok()


def test_a_mask_of_minus_1000_hides_no_scale():
    a = normal(512, 50) + 4
    b = 1.04 * a
    a[:, 40:] = b[:, 40:] = -1000
    assert failing(compare(a, bfloat16(b))) == ["scale"]


def test_a_small_baseline_with_no_large_error_fails_no_correct_run():
    a, even = normal(6, 8), np.resize([0.01, -0.01], (6, 8))
    b = a + even
    b[2, 3] += 0.07
    assert "max_centred" not in failing(compare(a, b, baseline=a + even))
