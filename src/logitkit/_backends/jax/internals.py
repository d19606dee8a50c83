"""Every use of JAX's private or experimental names. `tests/test_jax_internals.py` checks each."""

import math
import sys
from contextlib import AbstractContextManager
from typing import Any

import jax

# Not from `jax.extend`, whose import makes JAX 0.12 trace every jitted function again.
from jax._src.core import Primitive as Primitive
from jax._src.core import find_top_trace
from jax.experimental.xla_metadata import set_xla_metadata

_THREEFRY = sys.modules.get("jax._src.random.threefry2x32") or sys.modules["jax._src.prng"]
threefry2x32 = _THREEFRY.threefry2x32_p.bind

enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # JAX 0.7

_RUN_AT_ONCE = ("EvalTrace", "JVPTrace", "LinearizeTrace")


def separate_traces() -> AbstractContextManager[Any]:
    """Change the key of every jit cache, the caller's too, so that two paths never share a trace.

    A context of our own would change the key everywhere, and so compile everything again.
    """
    return set_xla_metadata(logitkit_portable=True)


def is_tracing() -> bool:
    """Whether a Python value made now is baked into a jaxpr, or shared by a vmap's batch."""
    trace: Any = find_top_trace(())
    while trace is not None:
        if type(trace).__name__ not in _RUN_AT_ONCE:
            return True
        trace = getattr(trace, "parent_trace", None)
    return False


def concrete_value(array: Any) -> Any:
    """The values behind an array that an eager `grad` may be tracing."""
    while isinstance(array, jax.core.Tracer):
        array = array.to_concrete_value()
    return array


def is_for_export(lowering: Any) -> bool:
    return bool(lowering.module_context.lowering_parameters.for_export)


def count_devices(lowering: Any) -> int:
    """Among how many the compiler may divide the arrays. `shard_map` has divided them already."""
    context = lowering.module_context.axis_context
    if hasattr(context, "manual_axes"):
        sizes = context.mesh.shape
        return math.prod(sizes[axis] for axis in sizes if axis not in context.manual_axes)
    return int(getattr(context, "num_devices", 1))  # Old `pmap` compiles for one device.
