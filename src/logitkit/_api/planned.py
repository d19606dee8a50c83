"""Looking up a call's plan before any of its checks. `_backends/plans.py` says what a plan is.

The key holds all that the checks and the choice of operation may depend on: which arguments are
given, each flag's value, and each array's type, dtype, rank, device and need of a gradient. So that
a new temperature or batch size finds the old plan, a float counts only by the interval that it lies
in, and the sizes only by their order. A planned function must therefore decide nothing by more than
that, nor by an array's values. The launchers read sizes, strides and streams on every call.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import numpy as np

from .._backends import backend_of
from .._backends.generic import GenericBackend
from .._backends.plans import Arguments, Plan, Recording
from .._core.protocols import settings
from .._core.types import Names, Shape
from .._kernels import KernelFailure, cpu

F = TypeVar("F", bound=Callable[..., Any])

MOST_PLANS = 1024
"""For each function. A full cache starts again."""
_TINY, _HUGE = 2.0**-126, 2.0**64
_BY_VALUE = (bool, str, type(None))
_SCALARS = (np.float64, np.float32, np.int64, np.int32)
"""As keyword arguments, these mean what Python's numbers do."""
_LANDMARKS: Shape = (0, 1, cpu.LONGEST_ROW)
"""The numbers, beside the flags, that the checks compare sizes with."""
_CACHES: list[dict[Any, Any]] = []


def planned(*counters: str, **operands: str) -> Callable[[F], F]:
    """Decorate a public function whose first argument is the logits.

    Args:
        counters: Keyword arguments, such as a seed, whose integers from 2 up share a plan.
        operands: The argument behind each operand that has another name.
    """

    def decorate(function: F) -> F:
        cache = _Cache(function, operands)
        first = cache.operands["x"]

        def call(*args: Any, **kwargs: Any) -> Any:
            backend = backend_of(args[0] if args else kwargs.get(first))
            context = None if backend is None else backend.plan_context()
            # No plan serves a call inside `portable()`, or inside one that is being recorded.
            if backend is None or context is None or any(settings.__dict__.values()):
                return function(*args, **kwargs)
            values = (*args, *kwargs.values()) if kwargs else args
            key = _key(backend, context, values, kwargs, counters)
            if key is None:
                numbers = {
                    n: v.item() for n, v in kwargs.items() if type(v) in _SCALARS and n != first
                }
                return call(*args, **kwargs | numbers) if numbers else function(*args, **kwargs)
            plan = cache.plans.get(key)  # PyTorch 2.7 cannot trace a closure over the dict itself.
            if not plan:
                return (
                    function(*args, **kwargs)
                    if plan is False
                    else cache.record(backend, key, args, kwargs)
                )
            constants, inputs, run, finish = plan
            slots = constants.copy()
            for operand, place in inputs:
                slots[operand] = values[place]
            try:
                return finish(run(slots))
            except KernelFailure:
                pass  # The call follows this block, so that its error is not chained to this one.
            return function(*args, **kwargs)

        # torch.compile limits recompilations by code object, so each function gets its own.
        call.__code__ = call.__code__.replace(co_name=function.__name__)
        return functools.wraps(function)(call)  # type: ignore[return-value]

    return decorate


def _key(backend: GenericBackend, context: Any, values: Any, kwargs: Any, counters: Names) -> Any:
    """`values` are the positional arguments, then those in `kwargs`. None if no plan can serve."""
    key, sizes = (context, *kwargs), _LANDMARKS
    for value in values:
        kind: Any = type(value)
        if kind in backend.array_types:
            kind = backend.describe(value)
            if kind is None:
                return None
            sizes += (*value.shape,)
        elif kind is float:
            inside = _TINY < value < _HUGE or -_HUGE < value < -_TINY
            kind = (float, value < 0, value < 1) if inside and value != 1 else (float, value)
        elif kind is int:
            is_counter = False
            if counters and 1 < value < 2**64:
                # `key` holds the context, the keywords, and one item for each earlier value.
                keyword = len(key) - len(values)
                is_counter = keyword > 0 and key[keyword] in counters
            if not is_counter:
                kind, sizes = value, (*sizes, value)
        elif kind in _BY_VALUE or isinstance(value, backend.dtype_types):
            kind = kind, value
        else:
            return None
        key += (kind,)
    return key, _order(sizes)


@functools.lru_cache(MOST_PLANS)
def _order(sizes: Shape) -> Shape:
    """Each size's rank among them all. Equal ranks give equal answers to every comparison."""
    return tuple(map(sorted(sizes).index, sizes))


class _Cache:
    """One function's plans. Each step is a single dict operation, so threads need no lock."""

    def __init__(self, function: Callable[..., Any], operands: dict[str, str]) -> None:
        self.function, self.parameters = function, inspect.signature(function).parameters
        self.operands = {"x": next(iter(self.parameters)), **operands}
        self.plans: dict[Any, Plan | Literal[False]] = {}
        _CACHES.append(self.plans)

    def record(self, backend: GenericBackend, key: Any, args: Any, kwargs: Any) -> Any:
        """Make the call on the ordinary path, and keep its plan, or False if it can have none."""
        settings.recording = recording = Recording()
        try:
            result = self.function(*args, **kwargs)
        finally:
            del settings.recording
        # A second operation may be due to these values, such as a NaN, so nothing is kept then.
        if recording.first is not None:
            plan = recording.plan(backend, self._arguments(args, kwargs), result)
            if len(self.plans) >= MOST_PLANS:
                self.plans.clear()
            self.plans[key] = plan or False
        return result

    def _arguments(self, args: Any, kwargs: Any) -> Arguments:
        found: Arguments = {
            name: (None, parameter.default) for name, parameter in self.parameters.items()
        }
        given = [*zip(self.parameters, args, strict=False), *kwargs.items()]
        found |= {name: (place, value) for place, (name, value) in enumerate(given)}
        return found | {operand: found[name] for operand, name in self.operands.items()}


def forget_plans() -> None:
    for plans in _CACHES:
        plans.clear()
