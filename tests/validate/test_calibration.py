import json

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import torch
from sklearn.calibration import calibration_curve

from logitkit.validate import calibration
from logitkit.validate._common import tiles

RNG = np.random.default_rng(0)
LOGITS = (3 * RNG.normal(size=(6, 200, 7))).astype(np.float32)
TARGETS = (LOGITS / 2 + RNG.gumbel(size=LOGITS.shape)).argmax(axis=-1)
TARGETS[1], TARGETS[3, 150:] = -100, -100


@pytest.mark.parametrize("bins", [1, 15, 100])
@pytest.mark.parametrize("temperature", [1.0, 2.5, np.linspace(0.5, 3, 6)[:, None, None]])
@pytest.mark.parametrize("make", [np.asarray, torch.tensor, jnp.asarray])
def test_it_matches_scikit_learn(monkeypatch, bins, temperature, make):
    monkeypatch.setattr(tiles, "TILE_ENTRIES", 1000)
    kept = TARGETS != -100
    p = scipy.special.softmax(LOGITS.astype(float) / temperature, axis=-1)[kept]
    right, confidence = p.argmax(axis=1) == TARGETS[kept], p.max(axis=1)
    accuracies, confidences = calibration_curve(right, confidence, n_bins=bins)
    counts = np.histogram(confidence, bins, (0, 1))[0]

    logits = np.where(kept[..., None], LOGITS, np.float32("nan")).swapaxes(1, 2)
    got = calibration(make(logits), make(TARGETS), axis=1, temperature=temperature, bins=bins)
    assert [b.count for b in got.bins] == counts.tolist()
    np.testing.assert_allclose([b.accuracy for b in got.bins if b.count], accuracies)
    np.testing.assert_allclose([b.confidence for b in got.bins if b.count], confidences)
    ece = np.average(abs(accuracies - confidences), weights=counts[counts > 0])
    want = ece, kept.sum(), right.mean(), confidence.mean()
    assert (got.ece, got.rows, got.accuracy, got.confidence) == pytest.approx(want, rel=1e-12)
    assert json.loads(json.dumps(got.to_dict(), allow_nan=False))["ece"] == got.ece


def test_a_bin_includes_its_upper_edge():
    got = calibration([[0, 0], [0, -np.inf], [np.inf, 0]], [0, 1, 0], bins=2)
    assert [(b.lower, b.upper, b.count) for b in got.bins] == [(0, 0.5, 1), (0.5, 1, 2)]
    assert got.ece == 0.5
    assert str(got).startswith("expected calibration error 50.00%")


@pytest.mark.parametrize(
    ("probabilities", "ece"),
    [([[0.9, 0.1]], 0), ([0.1], 0), ([[0.1]], 0), ([[1, 0]], 0.1), ([0], 0.1)],
    ids=str,
)
@pytest.mark.parametrize("make", [np.asarray, lambda x: torch.tensor(x).bfloat16()])
def test_probabilities_are_refused_unless_declared(probabilities, ece, make):
    p, targets = make(probabilities * 10), [0] * 9 + [1]
    with pytest.raises(ValueError, match="look like probabilities: pass probabilities=True"):
        calibration(p, targets)
    assert calibration(p, targets, probabilities=True).ece == pytest.approx(ece, abs=0.002)
    assert calibration(p, targets, probabilities=False).ece > 0.15


def test_ignored_rows_do_not_hide_probabilities():
    rows, targets = [[0.9, 0.1], [-3, 2], [5, 1]], np.uint8([0, 255, 255])
    with pytest.raises(ValueError, match="look like probabilities"):
        calibration(rows, targets, ignore_index=255)
    assert calibration(rows, targets, ignore_index=255, probabilities=True).rows == 1


@pytest.mark.parametrize(("shape", "of_targets"), [(-1, -1), ((-1, 1), -1), ((-1, 1), (-1, 1))])
def test_one_logit_an_example_is_a_binary_classifier(shape, of_targets):
    x = np.r_[LOGITS[0, :, 0], np.inf, -np.inf].astype(float)
    targets, p = x + RNG.logistic(size=x.shape) > 0, scipy.special.expit(x / 2)
    accuracies, confidences = calibration_curve((x > 0) == targets, np.maximum(p, 1 - p), n_bins=15)
    got = calibration(x.reshape(shape), targets.reshape(of_targets), temperature=2)
    np.testing.assert_allclose([b.accuracy for b in got.bins if b.count], accuracies)
    np.testing.assert_allclose([b.confidence for b in got.bins if b.count], confidences)


def test_one_row_with_no_batch_axis():
    assert calibration(np.log([0.2, 0.8]), 1).ece == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("logits", "targets", "options", "error", "words"),
    [
        ([[0, 1]], [2], {}, ValueError, r"targets is 2 in row \[0\]"),
        ([[0, 1]], [-1], {}, ValueError, "targets is -1"),
        ([[0, 1]], [-100], {}, ValueError, "every target is -100"),
        (np.zeros((0, 2)), [], {}, ValueError, "no row"),
        ([[0, 1]], [1.0], {}, TypeError, "integer class indices"),
        ([[0, 1]], [[0, 1]], {}, ValueError, "one class index a row"),
        ([[0], [3]], [0, 2], {}, ValueError, "from 0 to 1"),
        ([1.0, 2, 3], [0, 1], {}, ValueError, "one class index a row"),
        (np.ma.array([2, 3], mask=[0, 1]), [0, 1], {}, TypeError, "logits has masked"),
        ([[0, 2]], [-100], {"ignore_index": 255}, ValueError, "targets is -100"),
        ([[0, 2]], [0], {"ignore_index": None}, TypeError, "ignore_index is None"),
        ([[0, 2]], [0], {"probabilities": "yes"}, ValueError, "probabilities is 'yes'"),
        ([[0.5, 0.6]], [0], {"probabilities": True}, ValueError, "1 of the rows are no prob"),
        ([[-1, 2]], [0], {"probabilities": True}, ValueError, "are no probabilities"),
        ([0.5, 1.5], [0, 1], {"probabilities": True}, ValueError, "are no probabilities"),
        ([[0, 1], [0, np.nan]], [-100, 0], {}, ValueError, r"NaN .* row \[1\]"),
        ([[-np.inf, -np.inf]], [0], {}, ValueError, "no live entry"),
        ([[0, 1]], [1], {"bins": 0}, ValueError, "bins is 0"),
        ([[0, 1]], [1], {"temperature": -1}, ValueError, "temperature is -1"),
        (LOGITS, TARGETS, {"temperature": np.ones(200)}, ValueError, "one value a row"),
        ({"logits": 1}, [1], {}, TypeError, "logits is a dict"),
    ],
)
def test_bad_input(logits, targets, options, error, words):
    with pytest.raises(error, match=words):
        calibration(logits, targets, **options)
