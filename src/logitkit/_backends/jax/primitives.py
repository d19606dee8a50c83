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

from ..._core.call import Call, sum_to_shape
from ..._core.types import Arrays, Names, Operands
from . import internals
from .internals import Primitive

_OPERATION, _TANGENT = Primitive("logitkit"), Primitive("logitkit_tangent")
_OPERATION.multiple_results = _TANGENT.multiple_results = True


class Site(NamedTuple):
    """All of an application but its arrays."""

    backend: Any
    call: Call
    names: Names
    constants: tuple[tuple[str, Any], ...]

    def operands(self, arrays: Sequence[Any]) -> Operands:
        return dict(self.constants) | dict(zip(self.names, arrays, strict=True))

    def reference(self, arrays: Sequence[Any]) -> list[Any]:
        results = self.call.reference(self.backend, self.operands(arrays), _pullback)
        return [results[name] for name in self.call.want]


def _pullback(function: Callable[[Any], Any], inputs: Any, given: Any) -> Any:
    return jax.vjp(function, inputs)[1](given)[0]


def _site(backend: Any, call: Call, operands: Operands) -> tuple[Site, list[Any]]:
    arrays = {name: value for name, value in operands.items() if isinstance(value, jax.Array)}
    constants = tuple((name, value) for name, value in operands.items() if name not in arrays)
    return Site(backend, call, tuple(arrays), constants), list(arrays.values())


def bind(backend: Any, call: Call, operands: Operands) -> Arrays:
    site, arrays = _site(backend, call, operands)
    if jax.sharding.get_abstract_mesh().manual_axes:
        # Inside shard_map, make every operand vary over the devices that any one does.
        varying = functools.reduce(jnp.logical_or, [a.ravel()[:0].any() for a in arrays])
        arrays = [jnp.where(varying, array, array) for array in arrays]
    return dict(zip(call.want, _OPERATION.bind(*arrays, site=site), strict=True))


def shapes(backend: Any, call: Call, operands: Operands) -> dict[str, Any]:
    own = call.own(operands)
    return {
        name: jax.ShapeDtypeStruct(
            call.op.results[name].shape(own, call.axis), call.dtype(name, backend, own)
        )
        for name in call.want
    }


def _abstract(*avals: Any, site: Site) -> list[Any]:
    unsplit = avals[0].sharding.update(spec=jax.P())
    return [
        avals[0].update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=unsplit)
        for result in shapes(site.backend, site.call, site.operands(avals)).values()
    ]


def _run(*arrays: Any, site: Site, on_cpu: bool = False, split: bool = True) -> list[Any]:
    results = site.backend.lowered(on_cpu, split).evaluate(site.call, site.operands(arrays))
    return [results[name] for name in site.call.want]


def _lower(lowering: Any, *values: Any, site: Site, on_cpu: bool) -> Any:
    split = internals.is_split(lowering)
    on_cpu = on_cpu and not split and not internals.is_for_export(lowering)
    function = functools.partial(_run, site=site, on_cpu=on_cpu, split=split)
    return mlir.lower_fun(function, multiple_results=True)(lowering, *values)


def _batch(arrays: Sequence[Any], dims: Sequence[Any], *, site: Site) -> tuple[Any, list[int]]:
    if not site.call.op.rowwise:
        results = jax.vmap(lambda *each: site.reference(each), tuple(dims))(*arrays)
        return results, [0] * len(results)
    size = next(a.shape[dim] for a, dim in zip(arrays, dims, strict=True) if dim is not None)
    batch = [
        batching.bdim_at_front(array, dim, 1 if name in ("where", "class_weight") else size)
        for name, array, dim in zip(site.names, arrays, dims, strict=True)
    ]
    results = _OPERATION.bind(*batch, site=site._replace(call=site.call.shifted()))
    return results, [0] * len(results)


def _zero_tangent(value: Any) -> Any:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def _jvp_of(function: Callable[[list[Any]], Any], arrays: Any, tangents: Any) -> tuple[Any, Any]:
    moving = {at: t for at, t in enumerate(tangents) if type(t) is not ad.Zero}

    def moved(values: dict[int, Any]) -> Any:
        return function([values.get(at, array) for at, array in enumerate(arrays)])

    return jax.jvp(moved, ({at: arrays[at] for at in moving},), (moving,))


def _jvp(arrays: Any, tangents: Any, *, site: Site) -> tuple[Any, Any]:
    call, operands = site.call, site.operands(arrays)
    given = {
        name: tangent
        for name, tangent in zip(site.names, tangents, strict=True)
        if type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0
    }
    if not given or not set(call.want) & set(call.op.differentiable):
        results = _OPERATION.bind(*arrays, site=site)
        return results, list(map(_zero_tangent, results))
    moving = tuple(given)
    gradient = call.op.gradient_for(operands, moving)
    if gradient is None:
        return _jvp_of(site.reference, arrays, tangents)

    saved = tuple(n for n in call.op.saved(gradient, call.want, moving) if n not in call.want)
    whole = call._replace(want=call.want + saved)
    found = _OPERATION.bind(*arrays, site=site._replace(call=whole))
    results = dict(zip(whole.want, found, strict=True))
    changing = tuple(name for name in call.want if "grad_" + name in gradient.operands)
    if gradient.rows_from != "x":
        operands = {"temperature": operands.get("temperature")}
    operands |= {n: r for n, r in results.items() if n in (*gradient.operands, gradient.rows_from)}
    linear, residuals = _site(
        site.backend, call._replace(want=changing).gradient(gradient, moving), operands
    )
    avals = tuple(jax.typeof(results[name]) for name in changing)
    found = _TANGENT.bind(*residuals, *given.values(), site=linear, avals=avals)
    changes = dict(zip(changing, found, strict=True))
    primals = [results[name] for name in call.want]
    return primals, [changes[n] if n in changes else _zero_tangent(results[n]) for n in call.want]


def _tangent(*arrays: Any, site: Site, avals: Any) -> list[Any]:
    """`site` is that of the gradient, and the tangents follow its arrays."""
    call, count = site.call, len(site.names)
    operands, tangents = site.operands(arrays[:count]), list(arrays[count:])
    assert call.primal is not None
    primal, moving = call.primal, [name[len("grad_") :] for name in call.want]
    if call.op.rows_from != "x":
        # The inputs are gone, but a gradient is linear, so its own pullback is the derivative.
        def gradient(given: Any) -> list[Any]:
            found = call.define(site.backend, operands | {"grad_" + primal.want[0]: given})
            return list(found.values())

        return list(jax.vjp(gradient, operands[call.op.rows_from])[1](tangents))

    def function(values: list[Any]) -> list[Any]:
        moved = operands | dict(zip(moving, values, strict=True))
        return list(primal.define(site.backend, moved).values())

    return jax.jvp(function, ([operands[name] for name in moving],), (tangents,))[1]


def _transpose(cotangents: Any, *arrays: Any, site: Site, avals: Any) -> list[Any]:
    call, count = site.call, len(site.names)
    assert call.primal is not None
    pairs = zip(call.primal.want, cotangents, strict=True)
    given = {"grad_" + name: g for name, g in pairs if type(g) is not ad.Zero}
    if not given:
        return [None] * len(arrays)
    found = bind(site.backend, call, site.operands(arrays[:count]) | given)
    return [None] * count + [
        sum_to_shape(site.backend, found[name], t.aval.shape) if ad.is_undefined_primal(t) else None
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
_TANGENT.def_abstract_eval(lambda *_, site, avals: list(avals))
mlir.register_lowering(_TANGENT, mlir.lower_fun(_tangent, multiple_results=True))
batching.primitive_batchers[_TANGENT] = _batch_tangent
ad.primitive_transposes[_TANGENT] = _transpose
ad.primitive_jvps[_TANGENT] = lambda arrays, tangents, **parameters: _jvp_of(
    lambda values: _tangent(*values, **parameters), arrays, tangents
)
