import json
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import ml_dtypes
import mpmath
import numpy as np
import pytest
import scipy.special
import torch

from logitkit.validate import compare
from logitkit.validate._common import tiles


def logits(*shape, dtype=np.float32):
    return (3 * np.random.default_rng(0).normal(size=shape)).astype(dtype)


def exact_measures(a, b):
    """Total variation, KL and largest centred difference of one pair of rows."""
    with mpmath.workdps(50):
        masses = [[mpmath.exp(float(value)) for value in row] for row in (a, b)]
        p, q = ([mass / sum(row) for mass in row] for row in masses)
        gaps = [mpmath.mpf(float(x)) - float(y) for x, y in zip(a, b, strict=True)]
        return (
            float(sum(abs(x - y) for x, y in zip(p, q, strict=True)) / 2),
            float(sum(x * mpmath.log(x / y) for x, y in zip(p, q, strict=True))),
            float(max(abs(gap - sum(gaps) / len(gaps)) for gap in gaps)),
        )


@pytest.mark.parametrize("noise", [1e-7, 1e-2, 5.0])
@pytest.mark.parametrize("tile", [7, 50, 2**18])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_measures_match_mpmath_however_the_input_is_tiled(monkeypatch, noise, tile, axis):
    a = logits(3, 4, 20, dtype=np.float64)
    b = a + noise * np.random.default_rng(1).normal(size=a.shape)
    tv, kl, centred = np.array(list(map(exact_measures, a.reshape(12, 20), b.reshape(12, 20)))).T
    shares, whole = [], compare(a, b)
    monkeypatch.setattr(tiles, "TILE_ENTRIES", tile)
    report = compare(*(np.moveaxis(x, -1, axis) for x in (a, b)), axis, progress=shares.append)
    got = [report.mean_tv, report.max_tv, report.mean_kl, report.max_kl, report.max_centred]
    want = [tv.mean(), tv.max(), kl.mean(), kl.max(), centred.max()]
    np.testing.assert_allclose(got, want, rtol=1e-6)
    assert report.rms_centred == pytest.approx(np.sqrt((a - b).var(axis=-1).mean()), rel=1e-6)
    assert report.limits == whole.limits
    x, y = (z - z.mean(axis=-1, keepdims=True) for z in (a, b - a))
    assert report.scale == pytest.approx((x * y).sum() / (x * x).sum(), rel=1e-5)
    assert report.class_offset == pytest.approx(abs(y.mean(axis=(0, 1))).max(), rel=1e-6)
    assert report.flips == (a.argmax(-1) != b.argmax(-1)).sum()
    for flip in report.widest_flips:
        row = a[flip.index]
        assert (flip.top_a, flip.top_b) == (row.argmax(), b[flip.index].argmax())
        assert flip.margin == pytest.approx(row.max() - row[flip.top_b])
    assert shares == sorted(shares)
    assert shares[-1] == 1


def test_a_constant_shift_of_a_row_is_no_difference():
    a = np.round(logits(50, 30) * 64) / 64
    report = compare(a, a + np.arange(50, dtype=np.float32)[:, None] * 100)
    assert report.ok
    assert (report.max_tv, report.max_kl, report.max_centred, report.worst_rows) == (0, 0, 0, ())


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_one_broken_row_among_thousands_fails(dtype):
    a = logits(40, 200, 64, dtype=np.float64)
    b = a.astype(dtype)
    assert compare(a, b).ok
    b[31, 7] = b[31, 8]
    report = compare(a, b)
    assert not report.ok
    assert report.worst_rows[0].index == (31, 7)


def test_a_broken_tail_fails_though_no_mass_moves():
    report = compare(np.float32([[0, -30, -40]]), np.float32([[0, -40, -30]]))
    assert report.max_tv < 1e-12
    assert not report.ok


def test_libraries_and_dtypes_mix():
    a = logits(6, 40)
    tensor = torch.tensor(a, requires_grad=True)
    assert compare(tensor, jnp.asarray(a)).max_tv == 0
    assert compare(a.tolist(), a.astype(">f4")).max_tv == 0
    report = compare(tensor.bfloat16(), jnp.asarray(a, jnp.bfloat16))
    assert (report.precision, report.max_tv) == ("bfloat16", 0)
    assert compare(np.int8([-100, 100]), [0, 200]).ok


@pytest.mark.parametrize("precision", ["float16", np.float16, torch.float16, jnp.float16])
def test_precision_names_the_dtype_of_upcast_logits(precision):
    a = logits(20, 40)
    b = a.astype(np.float16).astype(np.float32)
    assert not compare(a, b).ok
    report = compare(a, b, precision=precision)
    assert report.ok
    assert "only float32 can exclude" in str(report)


def test_limits_can_be_overridden():
    a = logits(20, 40)
    assert compare(a, a * 1.01, mean_tv=0.1, max_tv=0.1, max_centred=1).ok
    assert not compare(a, a * 1.01, mean_tv=0.1, max_tv=0, max_centred=1).ok
    assert "only float32" not in str(compare(a, a))


inf, nan = np.inf, np.nan


@pytest.mark.parametrize(
    ("a", "b", "ok", "nan_mismatches", "mask_mismatches"),
    [
        ([0, 1, nan], [0, 1, 2], False, 1, 0),
        ([0, 1, -inf], [0, 1, -inf], True, 0, 0),
        ([0, 1, -inf], [0, 1, -1e9], True, 0, 0),
        ([0, 1, -1e4], [0, 1, -3e38], True, 0, 0),
        ([0, 1, -inf], [0, 1, -200], False, 0, 1),
        ([0, 1, -200], [0, 1, -1e9], False, 0, 1),
        ([-inf, -inf, -inf], [-inf, -inf, -inf], True, 0, 0),
        ([-inf, -inf, -inf], [0, 0, 0], False, 0, 1),
        ([inf, 0, inf], [inf, 5, inf], True, 0, 0),
        ([inf, 0, 1], [9, 0, 1], False, 0, 1),
    ],
)
def test_special_values(a, b, ok, nan_mismatches, mask_mismatches):
    report = compare([[0, 1, 2], a], [[0, 1, 2], b])
    assert (report.ok, report.nan_mismatches) == (ok, nan_mismatches)
    assert report.mask_mismatches == mask_mismatches
    assert not np.isnan([report.mean_tv, report.mean_kl, report.max_centred]).any()
    assert [row.index for row in report.worst_rows] == ([] if ok else [(1,)])
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["ok"] is ok


@pytest.mark.parametrize(
    ("row", "count"),
    [([nan, 0, 1], count) for count in (1, 999, 1000)]
    + [
        (row, count)
        for row in ([-inf] * 3, [0, -inf, -1e9], [inf] * 3, [inf, 0, 1], [0, 0, 0], [-1e9] * 3)
        for count in (999, 1000)
    ],
)
def test_rows_that_say_nothing_are_no_agreement(row, count):
    a = logits(1000, 3)
    a[:count] = row
    report = compare(a, a)
    assert (report.ok, report.differs) == (False, False)
    assert str(report).startswith("NOT COMPARED")
    assert f"{count:,} of 1,000 rows" in str(report)
    if count < 1000:
        assert compare(a, a, mask=np.arange(1000) >= count).ok


def softmax(x):
    return scipy.special.softmax(x, axis=-1)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("spread", [0.1, 1, 5])
def test_probabilities_are_refused_unless_declared(dtype, spread):
    x = spread * logits(2, 50_257, dtype=np.float64)
    p, q = softmax(x).astype(np.float32), softmax(x).astype(dtype)
    with pytest.raises(ValueError, match=r"a and b look like probabilities.*probabilities=True"):
        compare(p, q[::-1])
    with pytest.raises(ValueError, match="probabilities='b'"):
        compare(x, q)
    compare(p, q, probabilities=True).assert_ok()
    compare(x, q, probabilities="b").assert_ok()
    unrelated = compare(p, q[::-1], probabilities=True)
    assert not unrelated.ok
    assert unrelated.max_tv == pytest.approx(abs(p[0] - p[1]).sum() / 2, rel=0.01)
    assert not compare(p, q[::-1], probabilities=False).ok


def test_probabilities_are_seen_across_tiles_and_beside_padding(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ENTRIES", 7)
    p = np.r_[softmax(logits(1, 20)), np.zeros((3, 20))]
    with pytest.raises(ValueError, match="look like probabilities"):
        compare(p, p)
    assert compare([[0.3, 0.7], [2, 1], [-1, 2]], [[0.3, 0.7], [2, 1], [-1, 2]]).ok


@pytest.mark.parametrize("tile", [5, 40, 2**18])
@pytest.mark.parametrize("make", [np.array, lambda m: torch.tensor(m).long(), lambda m: m[None]])
def test_a_mask_keeps_the_coordinates(monkeypatch, tile, make):
    monkeypatch.setattr(tiles, "TILE_ENTRIES", tile)
    a, mask = logits(3, 6, 10), np.arange(6) < np.array([[2], [0], [5]])
    b = np.where(mask[..., None], a, np.float32(nan))
    assert compare(a, b, mask=make(mask)).ok
    b[2, 3] = b[2, 2]
    report = compare(a.swapaxes(1, 2), b.swapaxes(1, 2), axis=1, mask=make(mask))
    assert (report.ok, report.rows, report.masked_out) == (False, 7, 11)
    assert [row.index for row in report.worst_rows] == [(2, 3)]
    assert report.mean_tv == pytest.approx(compare(a[mask], b[mask]).mean_tv)


def test_a_padded_vocabulary_and_a_leading_axis():
    a = logits(4, 16)
    assert compare(a[:, :13], a[None], classes=13).classes == 13
    assert compare(a[None], a[:, :13], classes=13, mask=[1, 1, 0, 1]).ok
    b = a.copy()
    b[2, 12] += 1
    assert compare(a, b, classes=12).ok
    assert compare(a[None], b, classes=13).worst_rows[0].index == (0, 2)
    assert compare(a.T, b.T[None], axis=0).worst_rows[0].index == (2,)


@pytest.mark.parametrize("view", [torch.int16, torch.uint16])
def test_bfloat16_as_16_bit_integers(view):
    a = logits(4, 16)
    bits = torch.tensor(a).bfloat16().view(view).numpy()
    assert compare(a, bits, precision="bfloat16").ok
    assert not compare(a[::-1], bits, precision="bfloat16").ok
    assert "bfloat16's bits" in str(compare(a, bits))


@pytest.mark.parametrize("tile", [3, 2**18])
def test_entrywise_measures(monkeypatch, tile):
    monkeypatch.setattr(tiles, "TILE_ENTRIES", tile)
    a = logits(12, 5, dtype=np.float64)
    b, shares = 1.1 * a + np.arange(5), []
    report = compare(a, b, entrywise=True, progress=shares.append)
    p, q = scipy.special.expit(a), scipy.special.expit(b)
    kl = (scipy.special.rel_entr(p, q) + scipy.special.rel_entr(1 - p, 1 - q)).sum(axis=1)
    got = report.rms_centred, report.max_centred, report.class_offset, report.max_tv, report.mean_kl
    want = np.sqrt(np.mean((b - a) ** 2)), abs(b - a).max(), abs((b - a).mean(axis=0)).max()
    assert got == pytest.approx((*want, abs(p - q).max(), kl.mean()))
    assert shares[-1] == 1


@pytest.mark.parametrize("shape", [(40, 1), (40, 6), (1,)])
def test_entrywise_takes_a_rows_offset_for_a_difference(shape):
    a = logits(*shape)
    b = a.astype(ml_dtypes.bfloat16)
    compare(a, b, entrywise=True).assert_ok()
    assert compare(a, b + 5, entrywise=True).differs
    assert compare(a, b + 5, entrywise=True, baseline=b).differs
    assert compare(0 * a, a, entrywise=True).differs


@pytest.mark.parametrize(
    ("a", "b", "ok"),
    [(-inf, -inf, True), (-inf, -1e9, True), (inf, inf, True), (-2e4, -3e4, False)]
    + [(1, b, False) for b in (inf, -inf, nan)],
)
def test_entrywise_special_values(a, b, ok):
    assert compare([[1, 2], [a, 3]], [[1, 2], [b, 3]], entrywise=True).ok == ok


def test_a_failing_report_names_the_options_that_may_apply():
    a = logits(4, 6, 10)
    b = a.astype(ml_dtypes.bfloat16).astype(np.float32)
    for words in "precision='bfloat16'", "set axis", "a baseline":
        assert words in str(compare(a, b))
    assert "precision='float16'" in str(compare(a, a.astype(np.float16).astype(np.float32)))
    (hint,) = compare(a, np.round(a), axis=1).hints
    assert "a baseline" in hint
    assert compare(a[0], -a[0], baseline=b[0]).hints == compare(a, a).hints == ()
    assert "baseline equals a" in str(compare(a, b, baseline=a))


def test_a_masked_array_masks():
    assert compare(np.ma.array([0, 1, nan], mask=[0, 0, 1]), [0, 1, -inf]).ok


@pytest.mark.parametrize("shape", [(2**11, 2**10), (2**21,), (2**9, 2**9, 8)])
def test_memory_does_not_grow_with_the_input(monkeypatch, shape):
    monkeypatch.setattr(tiles, "TILE_ENTRIES", 2**13)
    a = np.zeros(shape, np.float32, order="F")
    tracemalloc.start()
    compare(a, a)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < a.nbytes / 2


def test_assert_ok_raises_with_the_table():
    compare([0, 1], [1, 2]).assert_ok()
    report = compare([0, 1], [1, 0])
    with pytest.raises(AssertionError, match="top-1 1 -> 0, margin 1") as raised:
        report.assert_ok()
    assert str(raised.value) == str(report)
    assert not report


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "words"),
    [
        ([1, 2], [1, 2, 3], {}, ValueError, r"\(2,\) and b is \(3,\)"),
        ([[5], [-5]], [[-5], [5]], {}, ValueError, "one class"),
        ([1, 2], [1, 2, 3], {}, ValueError, "set classes"),
        ([1, 2], [1, 2, 3], {"classes": 3}, ValueError, "classes is 3"),
        ([1, 2], [1, 2], {"classes": 1}, ValueError, "classes is 1"),
        ([1, 2], [[1, 2], [1, 2]], {}, ValueError, "shapes differ"),
        ([[1, 2]], [[1, 2]], {"mask": [0]}, ValueError, "mask keeps no position"),
        ([[1, 2]], [[1, 2]], {"mask": [-inf]}, ValueError, "mask holds -inf"),
        (logits(2, 2, 3), logits(2, 2, 3), {"mask": [1, 0]}, ValueError, "one value a row"),
        ([1, 2], [1, 2], {"probabilities": "yes"}, ValueError, "probabilities is 'yes'"),
        ([0.2, 0.8], [0.4, 1.6], {"probabilities": True}, ValueError, "b sums to 2"),
        ([0.2, 0.8], [-1, 2], {"probabilities": True}, ValueError, "b holds -1"),
        ({"logits": [1, 2]}, [1, 2], {}, TypeError, "a is a dict.*'logits'"),
        ([1, 2], Path("b.npy"), {}, TypeError, "b is the path.*load the file"),
        (SimpleNamespace(logits=[1, 2]), [1, 2], {}, TypeError, r"pass its \.logits"),
        ((logits(2, 3), [logits(4)]), [1, 2], {}, TypeError, "a is a tuple"),
        (None, [1, 2], {}, TypeError, "a is a NoneType"),
        ([], [], {}, ValueError, "nothing to compare"),
        ([1, 2], [1, 2], {"axis": 1}, ValueError, "axis 1"),
        ([1, 2], [1j, 2], {}, TypeError, "b has dtype complex128"),
        ([1, 2], [1, 2], {"precision": "half"}, ValueError, "precision is 'half'"),
        ([1, 2], [1, 2], {"max_tv": nan}, ValueError, "max_tv is nan"),
        ([1, 2], [1, 2], {"max_kl": -1}, ValueError, "max_kl is -1"),
        ([1, 2], [1, 2], {"min_top1": 95}, ValueError, "min_top1 is 95"),
        ([1], [1], {"min_top1": 1, "entrywise": True}, ValueError, "two classes"),
        ([1], [1], {"probabilities": True, "entrywise": True}, ValueError, "as they are"),
        ([1, 2], [1, 2], {"baseline": [[1, 2], [1, 2]]}, ValueError, r"baseline is \(2, 2\)"),
        ([1, 2], [1, 2], {"baseline": [1, nan]}, ValueError, "run that is right"),
        ([1, 2], [1, 2], {"baseline": [0.3, 0.7]}, ValueError, "baseline look like prob"),
        (np.zeros(2, ml_dtypes.float8_e5m2), [1, 2], {}, TypeError, "no default limits"),
    ],
)
def test_bad_arguments(a, b, options, error, words):
    with pytest.raises(error, match=words):
        compare(a, b, **options)
