"""softmax, log_softmax and logsumexp. Their maths is in `_definitions/softmax.py`."""

from collections.abc import Sequence
from typing import Any, Literal, overload

from .._core.dtypes import cast
from .._core.types import Axes, DType
from .._definitions import axes
from .arguments import WEIGHTS, accept, as_operand, check_broadcast, float_dtype, is_number
from .hints import ArrayLike, ArrayT
from .planned import planned


@planned()
def softmax(
    x: ArrayT | Sequence[Any],
    axis: Axes = -1,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    dtype: DType | None = None,
) -> ArrayT:
    """Turn logits into probabilities: `exp(x / temperature)`, scaled to sum to 1 along `axis`.

    An entry that is `-inf` or masked gets 0, and a row with no other entry is all 0. In a row with
    `+inf`, or at temperature 0, the maxima share the mass.

    Args:
        x: Logits, in any array library.
        axis: The axis of the classes, a tuple of axes, or None for all.
        temperature: A number, or one value a row. Lower is sharper.
        where: Booleans that broadcast to `x`. False removes a class.
        dtype: The result's dtype, if not that of `x`.

    Examples:
        >>> lk.softmax([1000, 1001, 1002])
        array([0.09003057, 0.24472847, 0.66524096])
        >>> lk.softmax([2.0, 1.0, 0.1], temperature=0.5)
        array([0.86377712, 0.11689952, 0.01932336])
    """
    return _softmax(x, axis, temperature, where, dtype, False)


@planned()
def log_softmax(
    x: ArrayT | Sequence[Any],
    axis: Axes = -1,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    dtype: DType | None = None,
) -> ArrayT:
    """Turn logits into log-probabilities: the logarithm of `softmax`, with the same arguments.

    It keeps both the very negative values and the ones very near 0.

    Examples:
        >>> lk.log_softmax([0.0, -50.0])
        array([-1.92874985e-22, -5.00000000e+01])
    """
    return _softmax(x, axis, temperature, where, dtype, True)


def _softmax(x: Any, axis: Axes, temperature: Any, where: Any, dtype: DType, log: bool) -> Any:
    backend, rows = accept("x", x, axis, temperature, where)
    return backend.run(
        axes.softmax, rows, log, None if dtype is None else float_dtype(backend, dtype)
    )


@overload
def logsumexp(
    x: ArrayT | Sequence[Any],
    axis: Axes = -1,
    *,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    weights: ArrayLike | None = None,
    return_sign: Literal[False] = False,
) -> ArrayT: ...
@overload
def logsumexp(
    x: ArrayT | Sequence[Any],
    axis: Axes = -1,
    *,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    weights: ArrayLike | None = None,
    return_sign: Literal[True],
) -> tuple[ArrayT, ArrayT]: ...
@planned()
def logsumexp(
    x: ArrayT | Sequence[Any],
    axis: Axes = -1,
    *,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    weights: ArrayLike | None = None,
    return_sign: bool = False,
) -> Any:
    """Compute `log(sum(exp(x)))` along `axis` without overflow. Its gradient is the softmax.

    Args:
        x: Logits, in any array library.
        axis: The axis of the classes, a tuple of axes, or None for all.
        where: Booleans that broadcast to `x`. False removes a class.
        weights: Multiply the exponentials, as SciPy's `b` does. They broadcast to `x` and may be
            negative. 0 hides an entry. float64 weights give a float64 result.
        return_sign: Also return the sum's sign, with the logarithm of its size. Without it, a
            negative sum gives NaN.
        keepdims: Keep the summed axes, with size 1.

    Returns:
        One value a row: `-inf` for a row with no live entry, and float32 for half precision.

    Examples:
        >>> lk.logsumexp([[1000.0, 1000.0]])
        array([1000.69314718])
    """
    backend, rows = accept("x", x, axis, 1.0, where)
    given = None
    if weights is not None:
        given = as_operand(backend, rows.x, "weights", weights, WEIGHTS)
        check_broadcast("weights", given.shape, rows.x.shape)
        if (is_number(weights) or not hasattr(weights, "dtype")) and backend.dtypes.kind(
            rows.x.dtype
        ) == "float":
            # A number has no dtype of its own, and a list has the library's default.
            listed = not is_number(weights) and backend.dtypes.kind(given.dtype) == "float"
            dtype = backend.dtypes.default_float(rows.x) if listed else rows.x.dtype
            given = cast(backend, given, backend.dtypes.compute(dtype))
    return backend.run(axes.logsumexp, rows, given, bool(keepdims), bool(return_sign))
