"""Questions about dtypes, answered with the array API alone."""

from typing import TYPE_CHECKING, Any

from ..._core.types import Array, DType

if TYPE_CHECKING:
    from .backend import GenericBackend


class GenericDtypes:
    def __init__(self, backend: "GenericBackend") -> None:
        self.backend = backend

    def kind(self, dtype: DType) -> str | None:
        for kind, standard in (("float", "real floating"), ("integer", "integral"), ("bool",) * 2):
            if self.backend.xp.isdtype(dtype, standard):
                return kind
        return None

    def resolve(self, dtype: Any) -> DType:
        """The dtype that a `dtype=` argument names."""
        return dtype

    def is_signed(self, dtype: DType) -> bool:
        return self.backend.xp.iinfo(dtype).min < 0

    def compute(self, dtype: DType) -> DType:
        xp = self.backend.xp
        return xp.float32 if xp.finfo(dtype).bits < 32 else dtype

    def default_float(self, like: Array) -> DType:
        return self._defaults(like)["real floating"]

    def index(self, like: Array) -> DType:
        return self._defaults(like)["indexing"]

    def widest_float(self, like: Array) -> DType:
        xp, device = self.backend.xp, self.backend.device(like)
        floats = xp.__array_namespace_info__().dtypes(device=device, kind="real floating")
        return floats.get("float64", xp.float32)

    def of_product(self, like: Array, *dtypes: DType) -> DType:
        return self.backend.xp.result_type(*dtypes)

    def _defaults(self, like: Array) -> dict[str, DType]:
        info = self.backend.xp.__array_namespace_info__()
        return info.default_dtypes(device=self.backend.device(like))
