"""Find the installed array libraries and their devices, and run functions on them."""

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


class Backend:
    """One library on one device. This base class serves NumPy."""

    module_name: ClassVar[str] = "numpy"
    compiler: ClassVar[str | None] = None
    differentiates: ClassVar[bool] = False
    compiles_each_shape: ClassVar[bool] = False
    strides: ClassVar[Literal["any", "non-negative", "none"]] = "any"  # that a view can have

    def __init__(self, name: str, module: Any, device: Any = None) -> None:
        self.name, self.module, self.device = name, module, device

    @classmethod
    def devices(cls, module: Any) -> dict[str, Any]:
        """Map a label to each device, the CPU first. A library without devices has the label ""."""
        return {"": None}

    def supports(self, dtype: str) -> bool:
        return dtype != "bfloat16"

    def asarray(self, values: NDArray[Any], dtype: str) -> Any:
        """Copy host values to the device. Call it inside `scope`."""
        return self.module.asarray(values.astype(dtype, order="C"))

    def owns(self, x: Any) -> bool:
        """Whether `x` belongs to this library and device."""
        return isinstance(x, np.ndarray | np.generic)

    @contextlib.contextmanager
    def scope(self, dtypes: Iterable[str]) -> Iterator[None]:
        """Get ready for arrays of these dtypes. Results are judged, so warnings are dropped."""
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


class _Torch(Backend):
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

    def asarray(self, values: NDArray[Any], dtype: str) -> Any:
        host = values.astype("float32" if dtype == "bfloat16" else dtype, order="C")
        return self.module.from_numpy(host).to(self.device, getattr(self.module, dtype))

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
            # A function may write to a copy, but not to a leaf.
            scalar = scalar_fn(*(x.clone() for x in arrays))
        if not scalar.requires_grad:
            return [self.module.zeros_like(leaf) for leaf in leaves]
        return self.module.autograd.grad(scalar, leaves, materialize_grads=True)

    def vjp(self, fn: Function, x: Any) -> Function:
        with self.module.enable_grad():
            result = fn(x.requires_grad_().clone())
        if not result.requires_grad:
            raise TypeError("the result is detached from the input")
        return lambda upstream: self.module.autograd.grad(result, x, upstream)[0]


class _Jax(Backend):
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

    def asarray(self, values: NDArray[Any], dtype: str) -> Any:
        return self.module.device_put(values.astype(self.module.numpy.dtype(dtype)), self.device)

    def owns(self, x: Any) -> bool:
        return isinstance(x, self.module.Array) and x.devices() == {self.device}

    @contextlib.contextmanager
    def _settings(self, needs_float64: bool) -> Iterator[None]:
        jax = self.module
        # Older releases keep the switch in jax.experimental.
        enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
        width = enable_x64(True) if needs_float64 else contextlib.nullcontext()
        with width, jax.default_device(self.device):
            yield

    def compile(self, fn: Function) -> Function:
        return self.module.jit(fn)

    def gradients(self, scalar_fn: Function, arrays: Sequence[Any]) -> Sequence[Any]:
        return self.module.grad(scalar_fn, argnums=_floating_positions(arrays))(*arrays)

    def vjp(self, fn: Function, x: Any) -> Function:
        pull_back = self.module.vjp(fn, x)[1]
        return lambda upstream: pull_back(upstream)[0]


class _CuPy(Backend):
    module_name = "cupy"

    @classmethod
    def devices(cls, module: Any) -> dict[str, Any]:
        # CuPy imports without a driver or a card, and this call then raises.
        return {f"cuda:{index}": index for index in range(module.cuda.runtime.getDeviceCount())}

    def owns(self, x: Any) -> bool:
        return isinstance(x, self.module.ndarray) and x.device.id == self.device

    def _settings(self, needs_float64: bool) -> contextlib.AbstractContextManager[Any]:
        return self.module.cuda.Device(self.device)


class _Dask(Backend):
    module_name = "dask.array"
    strides = "none"

    def owns(self, x: Any) -> bool:
        return isinstance(x, self.module.Array)


class _Strict(Backend):
    module_name = "array_api_strict"
    strides = "none"

    def supports(self, dtype: str) -> bool:
        return dtype not in FORMATS or hasattr(self.module, dtype)

    def owns(self, x: Any) -> bool:
        return hasattr(x, "__array_namespace__") and x.__array_namespace__() is self.module


LIBRARIES: dict[str, type[Backend]] = {
    "numpy": Backend,
    "torch": _Torch,
    "jax": _Jax,
    "cupy": _CuPy,
    "dask": _Dask,
    "array_api_strict": _Strict,
}


def find_backends(names: Iterable[str] | None = None) -> tuple[list[Backend], dict[str, str]]:
    """Return the backends that match names like "torch" or "torch:cuda", and why others cannot run.

    Only the libraries that are named are imported; `None` names them all.
    """
    found: dict[str, Backend] = {}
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
        on_each = [kind(f"{library}:{k}".rstrip(":"), module, v) for k, v in devices.items()]
        matches = {one.name: one for one in on_each if f"{one.name}:".startswith(f"{name}:")}
        found |= matches
        if not matches:
            absent[name] = "no such device"
    return list(found.values()), absent
