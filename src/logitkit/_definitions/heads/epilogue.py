"""What follows a head's product, entry by entry: z = softcap tanh((x + bias) scale / softcap).

It is computed in float32 and rounded once. float16 may hold neither the scale nor the cap.
"""

from __future__ import annotations

from math import inf

from ..._core.dtypes import as_array, cast
from ..._core.errors import may_hold
from ..._core.operation import LIKE_X, PER_ROW, Operand, Operation
from ..._core.protocols import Rows
from ..._core.types import Array, Arrays, Names, PerRow
from ..shift import live_logits


def epilogue(
    rows: Rows,
    want: Names,
    *,
    bias: Array | None = None,
    scale: PerRow | None = None,
    softcap: PerRow | None = None,
) -> Arrays:
    """A class with a bias of -inf stays dead under the cap."""
    backend, xp, z, dead = rows.backend, rows.backend.xp, live_logits(rows), None
    if bias is not None:
        bias = cast(backend, bias, z.dtype)
        if softcap is not None and may_hold(backend, bias == -inf):
            dead, bias = bias == -inf, xp.where(bias == -inf, 0.0, bias)
        z = z + bias
    if scale is not None:
        z = z * as_array(rows, scale, z.dtype)
    if softcap is not None:
        cap = as_array(rows, softcap, z.dtype)
        z = xp.tanh(z / cap) * cap
    return {"output": z if dead is None else xp.where(dead, -inf, z)}


def epilogue_grad(
    rows: Rows,
    want: Names,
    *,
    grad: Array,
    extra_grad: Array | None = None,
    scale: PerRow | None = None,
    softcap: PerRow | None = None,
) -> Arrays:
    """dz/dx = scale (1 - (z / softcap)^2), times the sum of the two gradients of z.

    The rows are z, as the product x was overwritten. They are read only under a cap.
    """
    backend, xp, dtype = rows.backend, rows.backend.xp, rows.backend.dtypes.compute(grad.dtype)
    g = cast(backend, grad, dtype)
    if extra_grad is not None:
        g = g + cast(backend, extra_grad, dtype)
    if softcap is not None:
        cap = as_array(rows, softcap, dtype)
        tanh = live_logits(rows) / cap
        # A saturated z is the cap, rounded as z is. This also covers a dead class.
        g = g * xp.where(xp.abs(rows.x) < cast(backend, cap, rows.x.dtype), 1 - tanh * tanh, 0.0)
    return {"grad_x": g if scale is None else g * as_array(rows, scale, dtype)}


def bias_grad(rows: Rows, want: Names) -> Arrays:
    """The sum over the tokens, which are the axis here, of the gradient of x."""
    dtype = rows.backend.dtypes.compute(rows.x.dtype)
    return {"total": rows.backend.xp.sum(rows.x, axis=rows.axis, keepdims=True, dtype=dtype)}


_FACTORS = {"scale": Operand("one"), "softcap": Operand("one")}
_GRADS = {"grad": Operand("entry"), "extra_grad": Operand("entry")}
EPILOGUE = Operation(
    "epilogue", epilogue, {"output": LIKE_X}, operands={"bias": Operand("class"), **_FACTORS}
)
EPILOGUE_GRAD = Operation(
    "epilogue_grad", epilogue_grad, {"grad_x": LIKE_X}, operands=_GRADS | _FACTORS
)
BIAS_GRAD = Operation("bias_grad", bias_grad, {"total": PER_ROW})
