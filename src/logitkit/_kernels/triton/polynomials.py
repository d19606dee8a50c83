"""Polynomials that stand for a smooth function on a short interval, in a few instructions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton
import triton.language as tl

from .tiles import Values


def fit(function: Callable[[Any], Any], degree: int, low: float, high: float) -> tl.constexpr:
    """Interpolate at Chebyshev points. Returns the degree, then the coefficients from the top."""
    fitted = np.polynomial.Chebyshev.interpolate(function, degree, (low, high))
    return tl.constexpr(
        (degree, *fitted.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())
    )


@triton.jit
def evaluate(FITTED: tl.constexpr, x: Values) -> Values:
    """By Horner's rule."""
    DEGREE: tl.constexpr = FITTED[0]
    value = x * FITTED[1] + FITTED[2]
    for at in tl.static_range(3, DEGREE + 2):
        value = value * x + FITTED[at]
    return value
