"""One interface to every array library: NumPy arrays go in, NumPy arrays come out."""

import contextlib
import dataclasses
import functools
import os
import tracemalloc
from unittest import mock

import array_api_compat
import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
import pytest

import logitkit as lk
from logitkit.validate._common import adapters, host

FLOATS = ("float16", "bfloat16", "float32", "float64")
NO_DRAW = -(2**31)
FEATURES = {
    *FLOATS,
    *("numpy", "torch", "jax", "strict", "ndonnx", "dask", "cupy"),
    *("cpu", "gpu"),
    *("default", "portable"),  # the code path
    "native",  # served by the C++ kernels
    "complex",
    "grad",
    "int64",
    "raises",  # a bad value inside an array raises
    "marks",  # it gives NaN or NO_DRAW, always or inside `traced`
    "large",
    "quick",  # a new shape costs no compilation, task graph or interpreted kernel
    "strides",
}
BASIC = {"complex", "float16", "float32", "float64", "int64", "large"}


def f32(values):
    return np.asarray(values, dtype=np.float32)


def normal(*shape, scale=3.0, seed=0, dtype="float32"):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def dtypes(*names):
    """Parametrize `dtype` over these floats (default: all), on the backends that have them."""
    cases = [pytest.param(name, marks=pytest.mark.needs(name)) for name in names or FLOATS]
    return pytest.mark.parametrize("dtype", cases)


def assert_close(actual, expected, rtol=2e-6, atol=0.0):
    """Equal shapes, NaN and infinities in the same places, and the rest within tolerance."""
    with np.errstate(invalid="ignore"):  # NumPy 2.0 warns on converting mpmath's NaN
        actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def peak_bytes(call):
    """The most memory that NumPy and Python hold for `call` at one time."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Backend:
    """A library on one device and one code path. The base class is NumPy."""

    library, xp = "numpy", np
    paths = ("portable", "default")

    def __init__(self, name, path):
        self.name, self.path = name, path
        self.features = {self.library, path, *self.load()}
        if path == "portable":
            self.features.discard("native")

    def __str__(self):
        return f"{self.name}-{self.path}"

    def load(self):
        """Import the library and return its features."""
        return BASIC | {"bfloat16", "cpu", "raises", "native", "quick", "strides"}

    def has(self, feature):
        return feature in self.features

    def active(self):
        return lk.portable() if self.path == "portable" else contextlib.nullcontext()

    def asarray(self, values, dtype=None):
        """A copy on this backend's device. Python floats become float32."""
        array = np.array(values, dtype=dtype)
        if dtype is None and array.dtype == np.float64 and not hasattr(values, "dtype"):
            array = f32(array)
        return self.from_numpy(array)

    def threads(self, count):
        return mock.patch.dict(os.environ, OMP_NUM_THREADS=str(count))

    def dtype(self, name):
        return self.asarray(0, name).dtype

    def from_numpy(self, array):
        array.flags.writeable = False
        return array

    def to_numpy(self, array):
        return np.asarray(array)

    def traced(self, function):
        """The function, run so that it cannot read the values of its arrays."""
        return function

    def check_result(self, result, like):
        assert isinstance(result, np.ndarray | np.generic)

    def run(self, function, *args, **kwargs):
        """Call with each NumPy argument moved here; check the result's home and the inputs."""
        given = dict(enumerate(args)) | kwargs
        moved = {k: self.asarray(v) for k, v in given.items() if isinstance(v, np.ndarray)}
        before = {k: self.to_numpy(v).tobytes() for k, v in moved.items()}
        given |= moved
        result = function(*(given[i] for i in range(len(args))), **{k: given[k] for k in kwargs})
        self.check_result(result, given[0])
        output = self.to_numpy(result)
        assert before == {k: self.to_numpy(v).tobytes() for k, v in moved.items()}
        return output

    def grad(self, function, *args, upstream=None):
        """The gradient of sum(upstream * function(*args)) for each argument."""
        gradients = self.pullback(function, upstream, *map(self.asarray, args))
        return tuple(map(self.to_numpy, gradients))


class Foreign(Backend):
    """`load` sets the `adapter` that moves arrays to the device."""

    def from_numpy(self, array):
        return self.adapter.from_numpy(array)

    def to_numpy(self, array):
        return host.to_numpy(array).astype(host.dtype_name(array.dtype), copy=False)

    def check_result(self, result, like):
        assert type(result) is type(like)
        assert array_api_compat.device(result) == array_api_compat.device(like)


class Torch(Foreign):
    library = "torch"

    def load(self):
        import torch

        self.xp, self.device = torch, "cuda" if self.name == "torch-cuda" else "cpu"
        self.adapter = adapters.Torch(self.device)
        torch.zeros(1, device=self.device)
        common = BASIC | {"bfloat16", "grad", "marks", "quick", "strides"}
        if self.name == "triton":
            assert lk.code_path(torch.zeros(2)) == "triton"
            return (common | {"cpu"}) - {"large", "quick"}
        return common | ({"cpu", "raises", "native"} if self.device == "cpu" else {"gpu"})

    @contextlib.contextmanager
    def threads(self, count):
        before = self.xp.get_num_threads()
        self.xp.set_num_threads(count)
        try:
            yield
        finally:
            self.xp.set_num_threads(before)

    def traced(self, function):
        if self.has("gpu"):
            return function
        self.xp.compiler.reset()
        return self.xp.compile(function, fullgraph=True, backend="eager")

    def pullback(self, function, upstream, *arrays):
        nested = arrays[0].requires_grad
        result = function(*(array.requires_grad_() for array in arrays))
        weights = self.xp.ones_like(result) if upstream is None else self.asarray(upstream)
        return self.xp.autograd.grad(
            result, arrays, weights.to(result.dtype), create_graph=nested, materialize_grads=True
        )

    def hvp(self, function, *args, upstream=None, directions):
        """The Hessian of sum(upstream * function(*args)) times `directions`, by argument."""
        arrays = [self.asarray(arg).requires_grad_() for arg in args]
        gradients = self.pullback(function, upstream, *arrays)
        steps = [self.asarray(step) for step in directions]
        products = self.xp.autograd.grad(gradients, arrays, steps, materialize_grads=True)
        return tuple(map(self.to_numpy, products))


class Triton(Torch):
    paths = ("default",)  # its definitions are torch's

    def load(self):
        from triton.runtime import interpreter
        from triton.runtime.interpreter import InterpretedFunction

        def call(function, *arguments, **options):
            """Skip patching the language, which the launch has done: it takes most of the time."""
            ours = function.fn.__module__.startswith("logitkit")
            return (function.rewrite() if ours else plain.__get__(function))(*arguments, **options)

        plain, InterpretedFunction.__call__ = InterpretedFunction.__call__, call
        # The interpreter repeats each integer operation, for a check that only debug mode makes.
        builder = interpreter.interpreter_builder
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
        return super().load()

    def traced(self, function):
        return function


class Jax(Foreign):
    library = "jax"

    def load(self):
        import jax.export

        self.jax, self.xp = jax, jax.numpy
        self.device = jax.devices("gpu" if self.name == "jax-cuda" else "cpu")[0]
        self.adapter = adapters.Jax(self.device)
        wide = {"float64", "int64"} if self.name == "jax-x64" else set()
        place = {"gpu"} if self.name == "jax-cuda" else {"cpu", "raises"}
        return BASIC - {"float64", "int64"} | {"bfloat16", "grad", "marks"} | wide | place

    @contextlib.contextmanager
    def active(self):
        from logitkit._backends.jax.internals import enable_x64

        jax = self.jax
        with (
            super().active(),
            enable_x64(self.has("int64")),
            jax.default_device(self.device),
            jax.default_matmul_precision("highest"),  # a GPU would round inputs to 10 bits
            jax.numpy_rank_promotion("raise"),
            jax.numpy_dtype_promotion("strict"),
        ):
            yield

    def traced(self, function):
        def call(*args, **kwargs):
            arrays = {k: v for k, v in kwargs.items() if isinstance(v, self.jax.Array)}
            return self.jax.jit(functools.partial(function, **kwargs))(*args, **arrays)

        return function if self.has("gpu") else call

    def pullback(self, function, upstream, *arrays):
        result, pull = self.jax.vjp(function, *arrays)
        weights = np.ones(result.shape) if upstream is None else np.asarray(upstream)
        return pull(self.asarray(weights.astype(result.dtype)))

    def hvp(self, function, *args, upstream=None, directions):
        gradients = functools.partial(self.pullback, function, upstream)
        arrays, steps = tuple(map(self.asarray, args)), tuple(map(self.asarray, directions))
        forward_over_reverse = self.jax.jit(lambda *both: self.jax.jvp(gradients, *both)[1])
        return tuple(map(self.to_numpy, forward_over_reverse(arrays, steps)))


class Strict(Foreign):
    library = "strict"
    paths = ("default",)  # no kernel serves it, so this is the definitions

    def load(self):
        import array_api_strict

        self.xp, self.device = array_api_strict, array_api_strict.Device("device1")
        self.adapter = adapters.Strict(self.device)
        return BASIC - {"float16"} | {"cpu", "raises", "quick"}

    def to_numpy(self, array):
        return np.asarray(array.to_device(self.xp.Device("CPU_DEVICE")))


class Ndonnx(Foreign):
    library = "ndonnx"
    paths = ("default",)  # no kernel serves it, so this is the definitions

    def load(self):
        import ndonnx

        self.xp = ndonnx
        return BASIC - {"complex", "float16", "large"} | {"marks"}

    def from_numpy(self, array):
        return self.xp.asarray(array)

    def to_numpy(self, array):
        return array.unwrap_numpy()


class Dask(Foreign):
    library = "dask"
    paths = ("default",)  # no kernel serves rows that are split, as they are here

    def load(self):
        import dask.array

        self.xp = dask.array
        return BASIC | {"marks"}

    def from_numpy(self, array):
        return self.xp.from_array(array, chunks=[max(1, -(-n // 2)) for n in array.shape])

    def to_numpy(self, array):
        computed = np.asarray(array.compute(scheduler="synchronous"))
        assert (computed.shape, computed.dtype) == (array.shape, array.dtype)
        return computed

    def check_result(self, result, like):
        assert type(result) is type(like)


class CuPy(Foreign):
    library = "cupy"

    def load(self):
        import cupy

        self.xp, self.adapter = cupy, adapters.CuPy()
        cupy.zeros(1)
        return BASIC | {"gpu", "marks", "quick", "strides"}


LOADERS = {
    "numpy": Backend,
    "torch": Torch,
    "jax": Jax,
    "jax-x64": Jax,
    "strict": Strict,
    "ndonnx": Ndonnx,
    "dask": Dask,
    "cupy": CuPy,
    "torch-cuda": Torch,
    "jax-cuda": Jax,
    "triton": Triton,
}


def load(name):
    return [LOADERS[name](name, path) for path in LOADERS[name].paths]
