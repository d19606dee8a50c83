"""Two primitives that serve every operation in the table.

`logitkit` is an operation. It chooses a kernel or the definition only when it is lowered, which is
when the device, the sharding and whether the program is to be exported are known.

`logitkit_tangent` is an operation's derivative, linear in the tangents. Transposed, it is the
declared gradient. Lowered, batched or differentiated again, it comes from the definition.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from ..._core.call import OpCall, sum_to_shape
from ..._core.operation import Operand, grad_of, primal_of
from ..._core.types import Arrays, Names, Operands
from . import internals
from .internals import Primitive
from .parts import has_x64

_OPERATION, _TANGENT = Primitive("logitkit"), Primitive("logitkit_tangent")
_OPERATION.multiple_results = _TANGENT.multiple_results = True


class PrimitiveParams(NamedTuple):
    """The static part of a call: everything but its arrays."""

    backend: Any
    call: OpCall
    names: Names
    constants: tuple[tuple[str, Any], ...]
    x64: bool
    precision: str | None

    def operands(self, arrays: Sequence[Any]) -> Operands:
        return dict(self.constants) | dict(zip(self.names, arrays, strict=True))

    def reference(self, arrays: Sequence[Any]) -> list[Any]:
        results = self.call.reference(self.backend, self.operands(arrays), _pullback)
        return [results[name] for name in self.call.want]


def _as_traced(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Run a rule under the settings of its call. JAX runs rules after a `with` block has ended."""

    @functools.wraps(rule)
    def scoped(*arguments: Any, params: PrimitiveParams, **others: Any) -> Any:
        with internals.enable_x64(params.x64), jax.default_matmul_precision(params.precision):
            return rule(*arguments, params=params, **others)

    return scoped


def _pullback(function: Callable[[Any], Any], inputs: Any, given: Any) -> Any:
    return jax.vjp(function, inputs)[1](given)[0]


def _split_operands(
    backend: Any, call: OpCall, operands: Operands
) -> tuple[PrimitiveParams, list[Any]]:
    arrays = {name: value for name, value in operands.items() if isinstance(value, jax.Array)}
    constants = tuple((name, value) for name, value in operands.items() if name not in arrays)
    settings = has_x64(), jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    params = PrimitiveParams(backend, call, tuple(arrays), constants, *settings)
    return params, list(arrays.values())


def bind(backend: Any, call: OpCall, operands: Operands) -> Arrays:
    params, arrays = _split_operands(backend, call, operands)
    if jax.sharding.get_abstract_mesh().manual_axes:
        # Inside shard_map, all operands must vary over the same mesh axes. This select, which
        # changes no value, makes them.
        varying = functools.reduce(jnp.logical_or, [a.ravel()[:0].any() for a in arrays])
        arrays = [jnp.where(varying, array, array) for array in arrays]
    return dict(zip(call.want, _OPERATION.bind(*arrays, params=params), strict=True))


def shapes(backend: Any, call: OpCall, operands: Operands) -> dict[str, Any]:
    own = call.own(operands)
    return {
        name: jax.ShapeDtypeStruct(
            call.op.results[name].shape(own, call.axis), call.dtype(name, backend, own)
        )
        for name in call.want
    }


@_as_traced
def _abstract(*avals: Any, params: PrimitiveParams) -> list[Any]:
    unsplit = avals[0].sharding.update(spec=jax.P())
    return [
        avals[0].update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=unsplit)
        for result in shapes(params.backend, params.call, params.operands(avals)).values()
    ]


@_as_traced
def _run(
    *arrays: Any,
    params: PrimitiveParams,
    on_cpu: bool = False,
    devices: int | None = None,
    accelerator: bool = False,
) -> list[Any]:
    backend = params.backend.lowered(on_cpu, devices, accelerator)
    results = backend.evaluate(params.call, params.operands(arrays))
    return [results[name] for name in params.call.want]


@_as_traced
def _lower(lowering: Any, *values: Any, params: PrimitiveParams, on_cpu: bool) -> Any:
    devices = internals.count_devices(lowering)
    on_one_cpu = on_cpu and devices == 1 and not internals.is_for_export(lowering)
    function = functools.partial(
        _run, params=params, on_cpu=on_one_cpu, devices=devices, accelerator=not on_cpu
    )
    return mlir.lower_fun(function, multiple_results=True)(lowering, *values)


@_as_traced
def _batch(
    arrays: Sequence[Any], dims: Sequence[Any], *, params: PrimitiveParams
) -> tuple[Any, list[int]]:
    if not params.call.op.rowwise:
        results = jax.vmap(lambda *each: params.reference(each), tuple(dims))(*arrays)
        return results, [0] * len(results)
    size = next(a.shape[dim] for a, dim in zip(arrays, dims, strict=True) if dim is not None)
    batch = [
        batching.bdim_at_front(array, dim, 1 if _may_broadcast(params.call.record(name)) else size)
        for name, array, dim in zip(params.names, arrays, dims, strict=True)
    ]
    results = _OPERATION.bind(*batch, params=params._replace(call=params.call.shifted()))
    return results, [0] * len(results)


def _may_broadcast(record: Operand) -> bool:
    """Whether no declared gradient needs this operand repeated along the batch."""
    return record.extent == "class" or record.dtype == "bool"


def _zero_tangent(value: Any) -> Any:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def _jvp_of(function: Callable[[list[Any]], Any], arrays: Any, tangents: Any) -> tuple[Any, Any]:
    requires_grad = {at: t for at, t in enumerate(tangents) if type(t) is not ad.Zero}

    def moved(values: dict[int, Any]) -> Any:
        return function([values.get(at, array) for at, array in enumerate(arrays)])

    return jax.jvp(moved, ({at: arrays[at] for at in requires_grad},), (requires_grad,))


@_as_traced
def _jvp(arrays: Any, tangents: Any, *, params: PrimitiveParams) -> tuple[Any, Any]:
    call, operands = params.call, params.operands(arrays)
    given = {
        name: tangent
        for name, tangent in zip(params.names, tangents, strict=True)
        if type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0
    }
    if not given or not set(call.want) & set(call.op.differentiable):
        results = _OPERATION.bind(*arrays, params=params)
        return results, list(map(_zero_tangent, results))
    requires_grad = tuple(given)
    gradient = call.op.gradient_for(operands, requires_grad)
    if gradient is None:
        return _jvp_of(params.reference, arrays, tangents)

    whole = call.with_saved(gradient, requires_grad, operands)
    found = _OPERATION.bind(*arrays, params=params._replace(call=whole))
    results = dict(zip(whole.want, found, strict=True))
    changing = tuple(name for name in call.want if grad_of(name) in gradient.operands)
    if gradient.rows_from != "x":
        operands = {n: v for n, v in operands.items() if call.record(n).extent != "entry"}
    operands |= {n: r for n, r in results.items() if n in (*gradient.operands, gradient.rows_from)}
    linear, residuals = _split_operands(
        params.backend, call._replace(want=changing).gradient(gradient, requires_grad), operands
    )
    avals = tuple(jax.typeof(results[name]) for name in changing)
    found = _TANGENT.bind(*residuals, *given.values(), params=linear, avals=avals)
    changes = dict(zip(changing, found, strict=True))
    primals = [results[name] for name in call.want]
    return primals, [changes[n] if n in changes else _zero_tangent(results[n]) for n in call.want]


@_as_traced
def _tangent(*arrays: Any, params: PrimitiveParams, avals: Any) -> list[Any]:
    """The JVP. `params` describes the gradient, whose arrays come first, then the tangents."""
    call, count = params.call, len(params.names)
    operands, tangents = params.operands(arrays[:count]), list(arrays[count:])
    assert call.primal is not None
    primal, requires_grad = call.primal, [primal_of(name) for name in call.want]
    if call.op.rows_from != "x":
        # Only the output was saved. The gradient is linear in g, so its transpose is the JVP.
        def gradient(given: Any) -> list[Any]:
            found = call.define(params.backend, operands | {grad_of(primal.want[0]): given})
            return list(found.values())

        return list(jax.vjp(gradient, operands[call.op.rows_from])[1](tangents))

    def function(values: list[Any]) -> list[Any]:
        moved = operands | dict(zip(requires_grad, values, strict=True))
        return list(primal.define(params.backend, moved).values())

    return jax.jvp(function, ([operands[name] for name in requires_grad],), (tangents,))[1]


@_as_traced
def _transpose(cotangents: Any, *arrays: Any, params: PrimitiveParams, avals: Any) -> list[Any]:
    call, count = params.call, len(params.names)
    assert call.primal is not None
    pairs = zip(call.primal.want, cotangents, strict=True)
    given = {grad_of(name): g for name, g in pairs if type(g) is not ad.Zero}
    if not given:
        return [None] * len(arrays)
    found = bind(params.backend, call, params.operands(arrays[:count]) | given)
    return [None] * count + [
        sum_to_shape(params.backend, found[name], t.aval.shape)
        if ad.is_undefined_primal(t)
        else None
        for name, t in zip(call.want, arrays[count:], strict=True)
    ]


def _batch_tangent(arrays: Any, dims: Any, **parameters: Any) -> tuple[Any, list[int]]:
    results = jax.vmap(functools.partial(_tangent, **parameters), tuple(dims))(*arrays)
    return results, [0] * len(results)


_OPERATION.def_impl(_run)
_OPERATION.def_abstract_eval(_abstract)
mlir.register_lowering(_OPERATION, functools.partial(_lower, on_cpu=False))
mlir.register_lowering(_OPERATION, functools.partial(_lower, on_cpu=True), platform="cpu")
batching.primitive_batchers[_OPERATION] = _batch
ad.primitive_jvps[_OPERATION] = _jvp

_TANGENT.def_impl(_tangent)
_TANGENT.def_abstract_eval(lambda *_, params, avals: list(avals))
mlir.register_lowering(_TANGENT, mlir.lower_fun(_tangent, multiple_results=True))
batching.primitive_batchers[_TANGENT] = _batch_tangent
ad.primitive_transposes[_TANGENT] = _transpose
ad.primitive_jvps[_TANGENT] = lambda arrays, tangents, **parameters: _jvp_of(
    lambda values: _tangent(*values, **parameters), arrays, tangents
)
