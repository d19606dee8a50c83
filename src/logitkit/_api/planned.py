"""Looking up a call's plan before any of its checks. `_backends/plans.py` says what a plan is.

The key holds all that the checks and the choice of operation may depend on: which arguments are
given, each flag's value, and each array's type, dtype, shape, device and need of a gradient. A
float counts only by the interval that it lies in, so a new temperature finds the old plan. A
planned function must therefore treat all floats of one interval alike, and must not choose its
operation by an array's values. Strides and streams are left to the launchers, which read them on
every call.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

from .._backends import backend_of
from .._backends.generic import GenericBackend
from .._backends.plans import Plan, Recording
from .._core.protocols import settings
from .._kernels import KernelFailure, cpu

F = TypeVar("F", bound=Callable[..., Any])

MOST_PLANS = 1024
"""For each function. A full cache starts again."""
_PLANNED_AT_ONCE = 64  # Beyond so many keys, one must come twice to be worth its plan.
_TINY, _HUGE = 2.0**-126, 2.0**64
_BY_VALUE = (int, bool, str, type(None))
_CACHES: list[dict[Any, Any]] = []


def planned(*counters: str, any_size: bool = False, **operands: str) -> Callable[[F], F]:
    """Decorate a public function whose first argument is the logits.

    Args:
        counters: Keyword arguments, such as a seed, whose integers from 2 up share a plan.
        any_size: No check depends on the sizes of the logits, if they are the only array.
        operands: The argument behind each operand that has another name.
    """

    def decorate(function: F) -> F:
        cache = _Cache(function, any_size, operands)
        plans = cache.plans

        def call(*args: Any, **kwargs: Any) -> Any:
            backend = backend_of(args[0]) if args else None
            context = None if backend is None else backend.plan_context()
            if backend is None or context is None or getattr(settings, "portable", False):
                return function(*args, **kwargs)
            values = (*args, *kwargs.values())
            kinds, shapes, array_types = [context, *kwargs], [], backend.array_types
            for value in values:
                kind: Any = type(value)
                if kind in array_types:
                    kind = backend.describe(value)
                    shapes.append(value.shape)
                elif kind is float:
                    inside = _TINY < value < _HUGE or -_HUGE < value < -_TINY
                    kind = (float, value < 0, value < 1) if inside and value != 1 else (value,)
                elif kind is int and 1 < value < 2**63 and counters:
                    name = len(kinds) - len(kwargs) - len(args)
                    kind = int if name > 0 and kinds[name] in counters else (int, value)
                elif kind in _BY_VALUE or isinstance(value, backend.dtype_types):
                    kind = kind, value
                else:
                    kind = None
                if kind is None:
                    return function(*args, **kwargs)
                kinds.append(kind)
            key = tuple(kinds)
            plan = plans.get(key) if any_size else None
            if plan is None or not 0 < math.prod(shapes[0]) <= cpu.LONGEST_ROW:
                plan = plans.get(sized := (key, *shapes))
                if plan is None:
                    return cache.miss(backend, sized, args, kwargs)
            slots = plan.constants.copy()
            for operand, place in plan.inputs:
                slots[operand] = values[place]
            try:
                return plan.finish(plan.run(slots))
            except KernelFailure:
                pass  # Outside this block, so that an error is not chained to it.
            return function(*args, **kwargs)

        # torch.compile counts recompilations by code object, which each function needs its own of.
        call.__code__ = call.__code__.replace(co_name=function.__name__)
        return functools.wraps(function)(call)  # type: ignore[return-value]

    return decorate


class _Cache:
    """One function's plans. Each step is a single dict operation, so threads need no lock."""

    def __init__(
        self, function: Callable[..., Any], any_size: bool, operands: dict[str, str]
    ) -> None:
        self.function, self.any_size = function, any_size
        self.parameters = inspect.signature(function).parameters
        self.operands = {"x": next(iter(self.parameters)), **operands}
        self.plans: dict[Any, Plan | None] = {}
        _CACHES.append(self.plans)

    def miss(self, backend: GenericBackend, key: Any, args: Any, kwargs: Any) -> Any:
        plans = self.plans
        if len(plans) >= MOST_PLANS:
            plans.clear()
        if len(plans) >= _PLANNED_AT_ONCE and key not in plans:
            plans[key] = None
            return self.function(*args, **kwargs)
        outer, recording = getattr(settings, "recording", None), Recording()
        settings.recording = recording
        try:
            result = self.function(*args, **kwargs)
        finally:
            settings.recording = outer
        plan = recording.first and recording.plan(backend, self._arguments(args, kwargs), result)
        plans[key[0] if plan and plan.any_size and self.any_size else key] = plan
        return result

    def _arguments(self, args: Any, kwargs: Any) -> dict[str, tuple[int | None, Any]]:
        """Each operand's argument: its place among those given, or None, and its value."""
        found: dict[str, tuple[int | None, Any]]
        found = {name: (None, parameter.default) for name, parameter in self.parameters.items()}
        given = [*zip(self.parameters, args, strict=False), *kwargs.items()]
        found |= {name: (place, value) for place, (name, value) in enumerate(given)}
        return found | {operand: found[name] for operand, name in self.operands.items()}


def forget_plans() -> None:
    for plans in _CACHES:
        plans.clear()
