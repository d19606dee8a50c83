"""PyTorch. The definitions are differentiable as they stand, so every transform can use them."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import array_api_compat.torch
import numpy as np
import torch
from torch.autograd import forward_ad

from .._kernels import torch_glue
from .._primitives import DEFINITIONS, Primitives
from .._primitives.threefry import threefry
from .._types import Array, DType, Rows, Words
from .base import Backend, frozen_draw

if TYPE_CHECKING:
    from .._linear import Projection

T = TypeVar("T")


def _exporting() -> bool:
    # Not is_exporting(), which PyTorch 2.11 takes for True under any torch.compile.
    return torch.compiler._is_exporting_flag


def _recording() -> bool:
    """Whether the operations are being saved as a program, which must not need logitkit to run."""
    return _exporting() if torch.compiler.is_compiling() else _intercepted()


def _intercepted() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def _transforming() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


class TorchBackend(Backend):
    def run(self, definition: Callable[..., Array], *arguments: Any) -> Array:
        return definition(*arguments)

    def kernels(self, rows: Rows) -> Primitives:
        temperature = rows.temperature
        learned = isinstance(temperature, torch.Tensor) and temperature.requires_grad
        if (learned and torch.is_grad_enabled()) or _transforming() or _recording():
            return DEFINITIONS
        return torch_glue.choose(rows)

    def normalise_bare(self, x: Array, axis: int, log: bool) -> Array | None:
        if x.requires_grad or torch.compiler.is_compiling() or _transforming() or _intercepted():
            return None
        kernels = torch_glue.eager_kernels(x, axis) if torch_glue.is_plain(x) else None
        if kernels is None:
            return None
        out = kernels.empty_like(x, x.dtype)
        kernels.launcher.normalise(x, axis, None, None, log, None, out)
        return out

    def readable(self, array: Array) -> bool:
        return (
            not torch.compiler.is_compiling()
            and array.is_cpu
            and type(array).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            and not torch._C._are_functorch_transforms_active()
            and not _recording()
        )

    def integer(self, value: Array) -> int:
        return value.item()  # int() refuses a large uint64.

    def traces_host_arrays(self) -> bool:
        return torch.compiler.is_dynamo_compiling()

    def on_host(self, name: str, value: Any, kinds: tuple[str, ...]) -> Array:
        if self.traces_host_arrays():
            return np.asarray(value)
        return super().on_host(name, value, kinds)

    def adopt(self, array: Array, like: Array) -> Array:
        if not self.traces_host_arrays():
            # A copy, as torch takes neither negative strides nor read-only memory.
            half = array.dtype.itemsize < 4 and array.dtype.kind in "fV"
            array = np.array(array, np.float32 if half else None, order="C")
        tensor = torch.as_tensor(array, device="cpu")
        if tensor.dtype == torch.float64:
            tensor = tensor.to(self.widest_float(like))
        return tensor.to(like.device, non_blocking=True)

    def beside(self, name: str, array: Array, like: Array) -> Array:
        if backend_for(array) is not self:
            raise TypeError(
                f"{name} is a DTensor but the logits are a plain Tensor; distribute the logits, "
                f"or pass {name}.full_tensor()"
            )
        if array.device == like.device:
            return array
        if array.ndim == 0 and array.is_cpu:
            return array.to(like.device, non_blocking=True)
        return super().beside(name, array, like)

    def kind(self, dtype: DType) -> str | None:
        if dtype.is_floating_point:
            return "float"
        return (
            "integer" if dtype in torch_glue.INTEGERS else "bool" if dtype == torch.bool else None
        )

    def is_signed(self, dtype: DType) -> bool:
        return dtype.is_signed

    def default_float(self, like: Array) -> DType:
        return torch.get_default_dtype()

    def index_dtype(self, like: Array) -> DType:
        return torch.int64

    def widest_float(self, like: Array) -> DType:
        return torch.float32 if like.device.type == "mps" else torch.float64

    def compute_dtype(self, dtype: DType) -> DType:
        return dtype if dtype == torch.float64 else torch.float32

    def stop_gradient(self, array: Array) -> Array:
        return array.detach()

    def for_derivatives(self, same_values: Callable[..., T], result: T, *inputs: Array) -> T:
        first: Any = result[0] if isinstance(result, tuple) else result
        tracked = torch.is_grad_enabled() and any(
            array is not None and array.requires_grad for array in (first, *inputs)
        )
        if tracked or _transforming() or _recording():
            return same_values(result, *inputs)
        return result

    def scalar(self, value: float, dtype: DType, like: Array) -> Array:
        return torch.full((), value, dtype=dtype, device=like.device)

    def arange(self, length: int, dtype: DType, like: Array) -> Array:
        return torch.arange(length, dtype=dtype, device=like.device)

    def differs(self, integers: Array, number: int) -> Array:
        if number < 0 and not integers.dtype.is_signed:
            return torch.ones_like(integers, dtype=torch.bool)
        return integers.to(torch.int64) != number

    def max(self, values: Array, axis: int) -> Array:
        return values.amax(axis, keepdim=True)

    def sum(self, values: Array, axis: int) -> Array:
        wide = self.widest_float(values)
        if values.dtype == wide and not values.is_cpu:
            return super().sum(values, axis)  # A GPU thread adds a long run in order.
        return values.sum(axis, keepdim=True, dtype=wide).to(values.dtype)

    def pick(self, values: Array, indices: Array, axis: int) -> Array:
        if values.is_cuda and torch.compiler.is_compiling():
            # Triton 3.6 has failed to compile a loss into which Inductor fused the gather.
            return self.pick_by_sum(values, indices, axis)
        return values.gather(axis, indices)

    def largest(self, values: Array, count: int | None) -> Array:
        return values.sort(descending=True).values if count is None else values.topk(count).values

    def map_projected(self, projection: "Projection") -> Array:
        exporting = torch.compiler.is_compiling() and _recording()
        if exporting or _transforming() or not torch_glue.all_plain(*projection):
            return super().map_projected(projection)
        import logitkit._backends.torch_linear as torch_linear

        return torch_linear.map_projected(projection)

    def matmul_dtype(self, like: Array, *dtypes: DType) -> DType:
        dtype, device = functools.reduce(torch.promote_types, dtypes), like.device.type
        if device != "meta" and torch.is_autocast_enabled(device) and dtype != torch.float64:
            return torch.get_autocast_dtype(device)
        return dtype

    def running_sum(self, values: Array) -> Array:
        return values.cumsum(-1)  # compat's wrapper warns under torch.compile.

    def move_axis(self, array: Array, source: int, destination: int) -> Array:
        return array.movedim(source, destination)  # vmap has no rule for the name moveaxis.

    def threefry(self, *words: Array) -> tuple[Array, Array]:
        if torch.compiler.is_compiling() and not _exporting():
            return _opaque_threefry(*words)
        return threefry(*words)

    def check_fresh_draw(self, generator: Any, like: Array) -> None:
        if generator is None or (
            isinstance(generator, torch.Generator) and _follows(generator, like)
        ):
            return
        if torch.compiler.is_dynamo_compiling():
            raise frozen_draw(generator, "seed=None, or an integer and a step")
        capturing = like.is_cuda and torch.cuda.is_current_stream_capturing()
        if capturing or _exporting() or torch._C._is_tracing():
            raise frozen_draw(generator, "seed=None, or tensors for seed and step")

    def fresh_words(self, generator: Any, like: Array) -> Words:
        if generator is None:
            words = torch.randint(-(2**31), 2**31, (2,), device=like.device).to(torch.int32)
            return Words(words[0], words[1])
        words = torch.randint(-(2**31), 2**31, (2,), generator=generator, device=generator.device)
        if _follows(generator, like):
            return Words(*words.to(torch.int32).unbind())
        return Words(*words.tolist())

    def rewinder(self, generator: Any) -> Callable[[], None]:
        if generator.device.type != "cpu" or torch.compiler.is_compiling():
            return lambda: None
        return functools.partial(generator.set_state, generator.get_state())


def _follows(generator: torch.Generator, like: Array) -> bool:
    return isinstance(like, torch.Tensor) and generator.device.type == like.device.type


# Inductor takes minutes over the unrolled rounds.
@torch.library.custom_op("logitkit::threefry", mutates_args=())
def _opaque_threefry(
    key0: torch.Tensor, key1: torch.Tensor, counter0: torch.Tensor, counter1: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    a, b = threefry(key0, key1, counter0, counter1)
    return a.contiguous(), b.contiguous()


@_opaque_threefry.register_fake
def _(*words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    shape = torch.broadcast_shapes(*(word.shape for word in words))
    return words[0].new_empty(shape), words[0].new_empty(shape)


@_opaque_threefry.register_vmap
def _(info: Any, axes: tuple[int | None, ...], *words: torch.Tensor) -> Any:
    pairs = zip(words, axes, strict=True)
    return _opaque_threefry(*(w[None] if a is None else w.movedim(a, 0) for w, a in pairs)), (0, 0)


TORCH = TorchBackend(array_api_compat.torch)
TORCH.library = "torch"


def backend_for(tensor: torch.Tensor) -> TorchBackend:
    if type(tensor) is torch.Tensor:
        return TORCH
    loaded = sys.modules.get("torch.distributed.tensor")
    if loaded is None or not isinstance(tensor, loaded.DTensor):
        return TORCH
    import logitkit._backends.dtensor as dtensor_backend

    return dtensor_backend.DTENSOR
