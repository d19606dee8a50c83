"""The limits of `compare`, from a baseline or from a guess at the rounding.

tests/validate/calibrate.py checks the constants on real models, and describes how.
"""

import math

import numpy as np

from .._common.host import FORMATS
from .rounding import allowed_error
from .tally import LEAST_SAMPLE, Tally

# Below 4 even after the limits are rounded to two digits.
BASELINE_MULTIPLE = 3.75
# However coarse the rounding, distributions that are further apart than this differ.
_MOST_MEAN_TV, _MOST_TV = 0.1, 0.5
# The total variation is itself computed in float64.
_LEAST_TV = 4 * FORMATS["float64"].eps


def judged_limits(
    tally: Tally, baseline: Tally | None, given: dict[str, float], min_top1: float | None
) -> dict[str, float]:
    """The most that each judged measure may be. The caller's limits are `given`."""
    limits: dict[str, float] = {}
    if baseline or ("mean_kl" not in given and min_top1 is None):
        limits = _from_baseline(baseline) if baseline else _from_rounding(tally)
        # A limit on the largest difference says how large all of them may be.
        if "max_centred" in given:
            del limits["rms_centred"]
        else:
            limits |= _on_trends(tally, baseline, limits["rms_centred"])
        if tally.pair.entrywise:  # the limits on the differences bound these
            del limits["mean_tv"], limits["max_tv"]
        limits = {name: float(f"{limit:.2g}") for name, limit in limits.items()}
    if min_top1 is not None:
        limits["flips"] = math.floor(round((1 - min_top1) * tally.rows, 6))
    return {**limits, **given, "nan_mismatches": 0, "mask_mismatches": 0}


def _from_rounding(tally: Tally) -> dict[str, float]:
    """A mean of few rows or entries scatters, and so gets more room."""
    error = allowed_error(tally.unmasked, tally.pair.precisions)
    likely_error = allowed_error(tally.likely, tally.pair.precisions)
    # An error moves little mass in a confident row.
    moved = likely_error * min(2 * tally.impurity / tally.rows, 1)
    independent = tally.entries - (0 if tally.pair.entrywise else tally.informative)
    return {
        "mean_tv": min(moved * (0.5 + 1.5 / math.sqrt(tally.rows)) + _LEAST_TV, _MOST_MEAN_TV),
        "max_tv": min(1.5 * likely_error + _LEAST_TV, _MOST_TV),
        "rms_centred": error * (1 + 1 / math.sqrt(max(independent, 1))),
        "max_centred": 10 * error,
    }


def _from_baseline(baseline: Tally) -> dict[str, float]:
    measures = baseline.measures()
    found = {name: measures[name] for name in ("mean_tv", "max_tv", "rms_centred", "max_centred")}
    # In a small sample the baseline may be close by luck, so count at least what normal noise of
    # its size usually gives. For the total variation, only the uncertain rows are a sample.
    if baseline.entries < LEAST_SAMPLE**2:
        found["max_centred"] = max(found["max_centred"], 2 * found["rms_centred"])
    if baseline.impurity < LEAST_SAMPLE * baseline.most_impurity:
        impurities = baseline.impurity / baseline.rows, baseline.most_impurity
        for name, impurity in zip(("mean_tv", "max_tv"), impurities, strict=True):
            found[name] = max(found[name], min(impurity, 0.5) * found["rms_centred"])
    return {name: BASELINE_MULTIPLE * value for name, value in found.items()}


def _on_trends(tally: Tally, baseline: Tally | None, error: float) -> dict[str, float]:
    """Limit a scale and a class's offset, which are bugs well below the size of the rounding.

    The errors within a row come from one hidden state, so the noise shrinks with the rows alone.
    """
    limits, root_rows = {}, math.sqrt(tally.rows)
    if tally.regression[3] >= LEAST_SAMPLE:
        rounded_factor = 2 * FORMATS[tally.pair.precision].eps
        known = BASELINE_MULTIPLE * abs(baseline.fitted_scale()[0]) if baseline else 0
        noise = tally.fitted_scale()[1]
        # Noise in `a` itself pulls the fit down by up to its square.
        limits["scale"] = rounded_factor + known + 5 * noise / root_rows + noise**2
    if tally.class_sums.size:
        # Rounded weights, or rows that are alike, give every class some offset.
        others = np.delete(tally.class_sums, np.abs(tally.class_sums).argmax()) / tally.rows
        usual = 10 * float(others.std()) if others.size else 0
        limits["class_offset"] = error + usual + 6 * tally.measures()["rms_centred"] / root_rows
    return limits
