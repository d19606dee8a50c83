"""A head's bias, scale and cap, and their gradients, as `_definitions/heads/epilogue.py` has them.

The result of each kernel may be written over one of its inputs.
"""

import triton
import triton.language as tl

from . import tiling
from .chunks import Chunk, last_pass, load, locate_span, sums
from .recorder import Recorder, Slots
from .shift import LOG2_E, reciprocal
from .sums import start_summing
from .tiles import INF, Operand, Values, get, put, rounded_for

# Taylor's coefficients of tanh(u) / u in u^2, from u^14 down. The error is 1e-8 at u = 0.5.
_SERIES = tl.constexpr(
    (
        -929569 / 638512875,
        21844 / 6081075,
        -1382 / 155925,
        62 / 2835,
        -17 / 315,
        2 / 15,
        -1 / 3,
        1.0,
    )
)


@triton.jit
def _capped(z: Values, cap: Values, inverse: Values) -> Values:
    """cap tanh(z / cap). Near 0, tanh(u) = 1 - 2 / (exp(2 u) + 1) cancels, so use a series."""
    u = z * inverse
    square, series = u * u, _SERIES[0]
    for at in tl.static_range(1, 8):
        series = series * square + _SERIES[at]
    far = cap - 2 * cap / (tl.exp2(tl.abs(u) * (2 * LOG2_E)) + 1)
    return tl.where(square < 0.25, z * series, tl.where(z < 0, -far, far))


@triton.jit
def _step(chunk: Chunk, x: Operand, bias: Operand, scale: Values, cap: tl.tuple) -> tuple[Values]:
    z = load(x, chunk, 0.0).to(tl.float32)
    if bias is not None:
        shift = load(bias, chunk, 0.0).to(tl.float32)
        z += shift
    z *= scale
    if len(cap) > 0:
        z = _capped(z, cap[0], cap[1])
        if bias is not None:
            z = tl.where(shift == -INF, -INF, z)
    return (z,)


@triton.jit
def epilogue(
    extent: tl.tuple, x: Operand, bias: Operand, scale: Operand, softcap: Operand, output: Operand,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    span, factor, cap = locate_span(extent, x, SHAPE), 1.0, ()
    if scale is not None:
        factor = get(scale, span.tile)
    if softcap is not None:
        cap = get(softcap, span.tile), reciprocal(get(softcap, span.tile))
    last_pass(_step, (x, bias, factor, cap), (output,), span, SHAPE)


@triton.jit
def _gradient_step(
    chunk: Chunk, x: Operand, grad: Operand, extra_grad: Operand, scale: Values, cap: tl.tuple
) -> tuple[Values]:
    g = load(grad, chunk, 0.0).to(tl.float32)
    if extra_grad is not None:
        g += load(extra_grad, chunk, 0.0).to(tl.float32)
    if len(cap) > 0:
        z = load(x, chunk, 0.0).to(tl.float32)
        tanh = z * cap[1]
        g *= tl.where(tl.abs(z) < cap[0], 1 - tanh * tanh, 0.0)
    return (g * scale,)


@triton.jit
def epilogue_grad(
    extent: tl.tuple, x: Operand, grad: Operand, extra_grad: Operand, scale: Operand,
    softcap: Operand, grad_x: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    span, factor, cap = locate_span(extent, x, SHAPE), 1.0, ()
    if scale is not None:
        factor = get(scale, span.tile)
    if softcap is not None:
        value = get(softcap, span.tile)
        saturated = rounded_for(x, value).to(x[0].dtype.element_ty).to(tl.float32)
        cap = saturated, reciprocal(value)
    last_pass(_gradient_step, (x, grad, extra_grad, factor, cap), (grad_x,), span, SHAPE)


@triton.jit
def _widened_step(chunk: Chunk, x: Operand) -> tuple[Values]:
    return (load(x, chunk, 0.0).to(tl.float32),)


@triton.jit
def bias_grad(extent: tl.tuple, x: Operand, parts: Operand, SHAPE: tl.constexpr) -> None:
    span = locate_span(extent, x, SHAPE)
    put(parts, span.tile, sums(_widened_step, (x,), span, SHAPE)[0], span.tile.part)


def launch_epilogue(recorder: Recorder, axis: int, slots: Slots) -> None:
    x, bias, output = slots["x"], slots.get("bias"), slots["output"]
    tiles = tiling.for_rows(axis, tiling.ENTRYWISE, x, bias, output)
    recorder.start(epilogue, tiles, axis, x, bias, slots.get("scale"), slots.get("softcap"), output)


def launch_epilogue_grad(recorder: Recorder, axis: int, slots: Slots) -> None:
    given = slots["x"], slots["grad"], slots.get("extra_grad")
    tiles = tiling.for_rows(axis, tiling.ENTRYWISE, *given, slots["grad_x"])
    factors = slots.get("scale"), slots.get("softcap")
    recorder.start(epilogue_grad, tiles, axis, *given, *factors, slots["grad_x"])


def launch_bias_grad(recorder: Recorder, axis: int, slots: Slots) -> None:
    tiles = tiling.for_rows(axis, tiling.REDUCE, slots["x"])
    start_summing(recorder, bias_grad, tiles, axis, slots["total"], slots["x"])
