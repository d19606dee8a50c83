"""The classifier functions and logsumexp's weights against PyTorch, SciPy and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import scipy.special
import torch
import xarray
from harness import assert_close, normal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

import logitkit as lk

X = normal(50, 7, dtype="float64")


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_binary_loss_and_its_gradient_match_pytorch(reduction):
    x, rng = torch.tensor(X, requires_grad=True), np.random.default_rng(1)
    y, weight, pos_weight = (torch.tensor(rng.random(shape)) for shape in (X.shape, (50, 1), 7))
    options = {"reduction": reduction, "pos_weight": pos_weight}
    ours = lk.binary_cross_entropy(x, y, sample_weight=weight, **options)
    theirs = torch.nn.functional.binary_cross_entropy_with_logits(x, y, weight, **options)
    torch.testing.assert_close(*[(r, torch.autograd.grad(r.sum(), x)) for r in (ours, theirs)])


@pytest.mark.parametrize("axis", [0, -1, None])
def test_weighted_logsumexp_matches_scipy(axis):
    weights = np.round(normal(50, 7, seed=1, dtype="float64"))
    ours = lk.logsumexp(X, axis, weights=weights, return_sign=True)
    assert_close(ours, scipy.special.logsumexp(X, axis, weights, return_sign=True), rtol=1e-12)


def test_the_fitted_temperature_matches_scikit_learn():
    features = normal(400, 4, scale=1, dtype="float64")
    labels = (features + normal(400, 4, scale=1, seed=1)).argmax(-1)
    model = LogisticRegression(C=100).fit(features[:30], labels[:30])
    scaled = CalibratedClassifierCV(FrozenEstimator(model), method="temperature")
    scaled.fit(features[30:], labels[30:])
    (calibrator,) = scaled.calibrated_classifiers_[0].calibrators
    ours = lk.fit_temperature(model.decision_function(features[30:]), labels[30:])
    assert_close(ours, 1 / calibrator.beta_, rtol=1e-4)


@pytest.mark.parametrize("labelled", [pd.DataFrame, xarray.DataArray])
def test_labelled_arrays_come_back_as_numpy_arrays(labelled):
    result = lk.softmax(labelled(X))
    assert type(result) is np.ndarray
    assert_close(result, scipy.special.softmax(X, -1), rtol=1e-12)
