"""The matrix products and loops of a linear head. `_core/protocols.py` says what each is for."""

from collections.abc import Callable
from typing import Any

from ..._core.call import OpCall, with_rows
from ..._core.dtypes import cast
from ..._core.operation import Operation
from ..._core.protocols import Rows, Step
from ..._core.types import Array, Arrays, DType, Names


class GenericProducts:
    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def on_accelerator(self, like: Array) -> bool:
        return False

    def may_branch_on(self, size: int) -> bool:
        return isinstance(size, int)

    def can_pad(self, array: Array, axis: int) -> bool:
        return True

    def count_shards(self, array: Array) -> int:
        return 1

    def with_whole_features(self, weight: Array) -> Array:
        return weight

    def scan_tokens(
        self, step: Step, sums: Arrays, arrays: Arrays, size_for: Callable[[int], int], shards: int
    ) -> tuple[Arrays, Arrays]:
        length = arrays["x"].shape[0]
        if not self.may_branch_on(length):
            return step(sums, arrays)  # A saved program has no loop of unknown length.
        return self.backend.scan(step, sums, arrays, size_for(length))

    def columns(self, matrix: Array, start: int, count: int) -> Array:
        return matrix[:, start : start + count]

    def checkpointed(self, step: Step, weights: list[Array]) -> Step:
        return step

    def projector(self) -> Callable[[Array, Array], Array]:
        xp = self.backend.xp

        def project(hidden: Array, weight: Array) -> Array:
            if 0 in hidden.shape:  # ONNX Runtime crashes on an empty product.
                return xp.sum(hidden, axis=1)[:, None] + xp.sum(weight, axis=1)[None, :]
            return cast(self.backend, xp.tensordot(hidden, weight, axes=((1,), (1,))), hidden.dtype)

        return project

    def add_product(self, total: Array | None, a: Array, b: Array, axis: int, out: Any) -> Array:
        product = self.backend.xp.tensordot(a, b, axes=((axis,), (0,)))
        return product if total is None else total + cast(self.backend, product, total.dtype)

    def scaled(self, array: Array, factor: Array, dtype: DType) -> Array:
        return cast(self.backend, cast(self.backend, array, factor.dtype) * factor, dtype)

    def apply(self, op: Operation, rows: Rows, want: Names, out: Arrays, **operands: Any) -> Arrays:
        if not (out and self.may_overwrite(rows.x, rows.temperature, *operands.values())):
            return self.backend.apply(op, rows, want, **operands)
        call = OpCall(op, rows.axis, want or op.default, None)
        return self.backend.evaluate_into(call, with_rows(rows, operands), out)

    def may_overwrite(self, *operands: Any) -> bool:
        return False


class MutableProducts(GenericProducts):
    """NumPy's and CuPy's."""

    def on_accelerator(self, like: Array) -> bool:
        return not self.backend.is_concrete_on_cpu(like)

    def may_overwrite(self, *operands: Any) -> bool:
        return True
