"""An adapter to each array library: find its devices, move arrays there, and run functions.

The tests and the benchmarks use these too. `host.to_numpy` brings arrays back.
"""

import contextlib
import importlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Literal

import array_api_compat as compat  # type: ignore[import-untyped, unused-ignore]
import numpy as np
from numpy.typing import NDArray

from .host import FORMATS, dtype_name, is_floating
from .report import one_line

Function = Callable[..., Any]


class Adapter:
    """One library on one device. This base class serves NumPy."""

    module_name: ClassVar[str] = "numpy"
    compiler: ClassVar[str | None] = None
    differentiates: ClassVar[bool] = False
    compiles_each_shape: ClassVar[bool] = False
    strides: ClassVar[Literal["any", "non-negative", "none"]] = "any"  # that a view can have

    def __init__(self, device: Any = None, label: str = "") -> None:
        self.module, self.device = importlib.import_module(self.module_name), device
        self.name = f"{self.module_name.partition('.')[0]}:{label}".rstrip(":")

    @classmethod
    def devices(cls, module: Any) -> dict[str, Any]:
        """Map a label to each device, the CPU first. A library without devices has the label ""."""
        return {"": None}

    def supports(self, dtype: str) -> bool:
        return dtype != "bfloat16"

    def from_numpy(self, array: NDArray[Any]) -> Any:
        """Move an array to the device. On a CPU it may keep its memory and strides."""
        return self.module.asarray(array)

    def asarray(self, values: NDArray[Any], dtype: str) -> Any:
        """A contiguous copy in `dtype`, on the device. Call it inside `scope`."""
        return self.from_numpy(values.astype(dtype, order="C"))

    def owns(self, x: Any) -> bool:
        """Whether `x` belongs to this library and device."""
        return isinstance(x, np.ndarray | np.generic)

    @contextlib.contextmanager
    def scope(self, dtypes: Iterable[str]) -> Iterator[None]:
        """Select the device, and allow these dtypes. Warnings are dropped: results are judged."""
        settings = self._settings("float64" in dtypes)
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), settings:
            yield

    def _settings(self, needs_float64: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def compile(self, fn: Function) -> Function:
        return fn

    def gradients(self, scalar_fn: Function, arrays: Sequence[Any]) -> Sequence[Any]:
        """Differentiate with respect to each floating array."""
        return ()

    def vjp(self, fn: Function, x: Any) -> Function:
        """Run `fn(x)`. Return the function from its result's gradient to that of `x`."""
        raise TypeError(f"{self.name} has no gradients")


def _floating_positions(arrays: Sequence[Any]) -> list[int]:
    return [i for i, x in enumerate(arrays) if is_floating(dtype_name(x.dtype))]


class Torch(Adapter):
    module_name = "torch"
    compiler = "torch.compile"
    differentiates = True
    strides = "non-negative"

    @classmethod
    def devices(cls, module: Any) -> dict[str, Any]:
        labels = ["cpu"]
        if module.cuda.is_available():
            labels += [f"cuda:{index}" for index in range(module.cuda.device_count())]
        if module.backends.mps.is_available():
            labels.append("mps:0")
        return {label: module.device(label) for label in labels}

    def supports(self, dtype: str) -> bool:
        return (self.device.type, dtype) != ("mps", "float64")

    def from_numpy(self, array: NDArray[Any]) -> Any:
        if array.dtype.name == "bfloat16":
            return self.from_numpy(array.view(np.int16)).view(self.module.bfloat16)
        return self.module.from_numpy(array).to(self.device)

    def asarray(self, values: NDArray[Any], dtype: str) -> Any:
        if dtype == "bfloat16":  # NumPy knows it only if ml_dtypes is installed
            return super().asarray(values, "float32").bfloat16()
        return super().asarray(values, dtype)

    def owns(self, x: Any) -> bool:
        return compat.is_torch_array(x) and x.device == self.device

    def _settings(self, needs_float64: bool) -> contextlib.AbstractContextManager[Any]:
        # A user's own kernel launches on the current device.
        if self.device.type == "cuda":
            return self.module.cuda.device(self.device)
        return contextlib.nullcontext()

    def compile(self, fn: Function) -> Function:
        return self.module.compile(fn)

    def gradients(self, scalar_fn: Function, arrays: Sequence[Any]) -> Sequence[Any]:
        leaves = [arrays[i].requires_grad_() for i in _floating_positions(arrays)]
        with self.module.enable_grad():
            # The function may work in place, which autograd forbids on a leaf.
            scalar = scalar_fn(*(x.clone() for x in arrays))
        if not scalar.requires_grad:
            return [self.module.zeros_like(leaf) for leaf in leaves]
        return self.module.autograd.grad(scalar, leaves, materialize_grads=True)

    def vjp(self, fn: Function, x: Any) -> Function:
        with self.module.enable_grad():
            result = fn(x.requires_grad_().clone())
        if not result.requires_grad:
            raise TypeError("the result is detached from the input")
        return lambda grad_output: self.module.autograd.grad(result, x, grad_output)[0]


class Jax(Adapter):
    module_name = "jax"
    compiler = "jax.jit"
    compiles_each_shape = True
    differentiates = True
    strides = "none"

    @classmethod
    def devices(cls, module: Any) -> dict[str, Any]:
        found = {f"{d.platform}:{d.id}": d for d in module.local_devices() if d.platform != "cpu"}
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS can leave the CPU out
            found = {"cpu": module.local_devices(backend="cpu")[0], **found}
        return found

    def supports(self, dtype: str) -> bool:
        return True

    def from_numpy(self, array: NDArray[Any]) -> Any:
        return self.module.device_put(array, self.device)

    def owns(self, x: Any) -> bool:
        return isinstance(x, self.module.Array) and x.devices() == {self.device}

    @contextlib.contextmanager
    def _settings(self, needs_float64: bool) -> Iterator[None]:
        from ..._backends.jax.internals import enable_x64

        width = enable_x64(True) if needs_float64 else contextlib.nullcontext()
        with width, self.module.default_device(self.device):
            yield

    def compile(self, fn: Function) -> Function:
        return self.module.jit(fn)

    def gradients(self, scalar_fn: Function, arrays: Sequence[Any]) -> Sequence[Any]:
        return self.module.grad(scalar_fn, argnums=_floating_positions(arrays))(*arrays)

    def vjp(self, fn: Function, x: Any) -> Function:
        pull_back = self.module.vjp(fn, x)[1]
        return lambda grad_output: pull_back(grad_output)[0]


class CuPy(Adapter):
    module_name = "cupy"

    @classmethod
    def devices(cls, module: Any) -> dict[str, Any]:
        # CuPy imports without a driver or a card, and this call then raises.
        return {f"cuda:{index}": index for index in range(module.cuda.runtime.getDeviceCount())}

    def from_numpy(self, array: NDArray[Any]) -> Any:
        if array.dtype.name == "bfloat16":
            return self.module.asarray(array.view(np.uint16)).view(array.dtype)
        return self.module.asarray(array)

    def owns(self, x: Any) -> bool:
        return isinstance(x, self.module.ndarray) and x.device.id == self.device

    def _settings(self, needs_float64: bool) -> contextlib.AbstractContextManager[Any]:
        return self.module.cuda.Device(self.device)


class Dask(Adapter):
    module_name = "dask.array"
    strides = "none"

    def owns(self, x: Any) -> bool:
        return isinstance(x, self.module.Array)


class Strict(Adapter):
    module_name = "array_api_strict"
    strides = "none"

    def supports(self, dtype: str) -> bool:
        return dtype not in FORMATS or hasattr(self.module, dtype)

    def from_numpy(self, array: NDArray[Any]) -> Any:
        return self.module.asarray(array, device=self.device)

    def owns(self, x: Any) -> bool:
        return hasattr(x, "__array_namespace__") and x.__array_namespace__() is self.module


LIBRARIES: dict[str, type[Adapter]] = {
    "numpy": Adapter,
    "torch": Torch,
    "jax": Jax,
    "cupy": CuPy,
    "dask": Dask,
    "array_api_strict": Strict,
}


def find_backends(names: Iterable[str] | None = None) -> tuple[list[Adapter], dict[str, str]]:
    """Return the backends that match names like "torch" or "torch:cuda", and why others cannot run.

    Only the libraries that are named are imported; `None` names them all.
    """
    found: dict[str, Adapter] = {}
    absent = {}
    for name in [names] if isinstance(names, str) else LIBRARIES if names is None else names:
        library = name.partition(":")[0]
        if library not in LIBRARIES:
            raise ValueError(f"backend is {name!r}, but it must be one of {', '.join(LIBRARIES)}")
        kind = LIBRARIES[library]
        try:
            with warnings.catch_warnings(action="ignore"):
                module = importlib.import_module(kind.module_name)
                devices = kind.devices(module)
        except Exception as error:  # a broken install or driver can raise anything
            missing = isinstance(error, ModuleNotFoundError) and error.name == library
            absent[name] = "not installed" if missing else one_line(error)
            continue
        on_each = [kind(device, label) for label, device in devices.items()]
        matches = {one.name: one for one in on_each if f"{one.name}:".startswith(f"{name}:")}
        found |= matches
        if not matches:
            absent[name] = "no such device"
    return list(found.values()), absent
