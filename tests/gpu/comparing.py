"""An operation on any backend, against its definition on NumPy. Rows are on axis 1."""

import numpy as np

from logitkit._backends import backend_of
from logitkit._core.call import OpCall
from logitkit._core.operation import TABLE


def _call(name, want):
    return OpCall(TABLE[name], 1, tuple(want or TABLE[name].results), None)


def defined(name, operands, want=None):
    with np.errstate(all="ignore"):
        return _call(name, want).define(backend_of(operands["x"]), operands)


def computed(backend, name, operands, want=None):
    moved = {k: backend.asarray(v) if isinstance(v, np.ndarray) else v for k, v in operands.items()}
    moved = {k: v for k, v in moved.items() if k in TABLE[name].records}
    found = backend_of(moved["x"]).evaluate(_call(name, want), moved)
    return {key: backend.to_numpy(value) for key, value in found.items()}


def agreed(backend, name, operands, want=None, atol=1e-37, rtol=2e-5):
    """Check each result, and return them."""
    found = computed(backend, name, operands, want)
    for key, value in defined(name, operands, want).items():
        if key in ("mean_stats", "target_stats"):  # A NaN row has no maximum to split them at.
            value = np.where(np.isnan(found["stats"][:, :1]), found[key], value)
        unlabelled = key == "stats" and name == "loss" and "labels" not in operands
        if unlabelled or key == "untempered_stats":  # Nothing reads the label's column.
            value = np.concatenate([value[:, :2], found[key][:, 2:]], 1)
        pair = np.float64(found[key]), np.float64(value)
        np.testing.assert_allclose(*pair, rtol=rtol, atol=atol, err_msg=key)
    return found
