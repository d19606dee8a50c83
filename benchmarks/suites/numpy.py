"""NumPy input against SciPy, PyTorch, JAX and ONNX Runtime."""

import math
import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import onnx
import onnxruntime
import scipy.special
import torch

import logitkit as lk
from benchmarks import contenders as c
from benchmarks import inputs, samplers
from benchmarks import targets as t
from benchmarks.contenders import COMPILED, DEFINITIONS, EAGER, JITTED, LOSS
from benchmarks.harness import FLOOR, OURS, close, race
from benchmarks.inputs import LARGE, MEDIUM, SHORT_ROWS, VOCABULARY, shrunk, title
from benchmarks.report import Case, Row, Table

SCIPY, ONNX = "SciPy", "ONNX Runtime"
FASTEST = (SCIPY, EAGER, JITTED)
ONNX_GRAPHS = {
    "softmax": "(float[n, k] out) { out = Softmax(x) }",
    "log_softmax": "(float[n, k] out) { out = LogSoftmax(x) }",
    "logsumexp": "(float[n] out) { out = ReduceLogSumExp<axes=[1], keepdims=0>(x) }",
    LOSS: "(float out) { out = SoftmaxCrossEntropyLoss(x, y) }",
}


def onnx_call(work, x, y):
    header = '<ir_version: 8, opset_import: ["" : 17]> graph (float[n, k] x, int64[n] y) => '
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    model = onnx.parser.parse_model(header + ONNX_GRAPHS[work]).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x, "y": y})[0]


def against_peers(work, shape, large, definitions):
    x, y = inputs.normal(shape), inputs.labels(*shape)
    tensors = torch.from_numpy(x), torch.from_numpy(y)
    calls = {
        OURS: partial(c.LOGITKIT[work], x, y),
        SCIPY: partial(c.SCIPY[work], x, y),
        EAGER: c.torch_call(c.TORCH, work, *tensors),
        JITTED: c.Jitted(c.JAX[work], *jax.device_put((x, y))),
        ONNX: onnx_call(work, x, y),
        FLOOR: c.floor(work, x.nbytes),
    }
    if large:
        calls[COMPILED] = c.torch_call(c.TORCH, work, *tensors, wrap=c.compiled)
    if definitions:
        calls[DEFINITIONS] = c.portable(calls[OURS])
    return race(calls, close(inputs.TOLERANCE["float32"]), x.nbytes)


def draws(shape):
    x = inputs.normal(shape)
    sample = samplers.cumulative_sampler(np)
    calls = {
        OURS: partial(lk.sample, x, temperature=inputs.TEMPERATURE, seed=0),
        SCIPY: partial(sample, x),
        EAGER: partial(samplers.torch_sampler(), torch.from_numpy(x)),
        JITTED: c.Jitted(samplers.jax_sampler(), jax.device_put(x), jax.random.key(0)),
        FLOOR: c.floor("sample", x.nbytes),
    }
    return race(calls, samplers.draws_obey(x), x.nbytes)


def against_scipy(work, shape, dtype="float32", axis=-1):
    x = inputs.normal(shape, dtype=dtype)
    calls = {
        OURS: partial(getattr(lk, work), x, axis=axis),
        SCIPY: partial(getattr(scipy.special, work), x, axis=axis),
        FLOOR: c.floor(work, x.nbytes),
    }
    return race(calls, close(inputs.TOLERANCE[dtype]), x.nbytes)


def tenfold(work, shape, larger):
    calls = {
        name: partial(c.LOGITKIT[work], inputs.normal(size), inputs.labels(*size))
        for name, size in [(OURS, larger), (t.TENTH, shape)]
    }
    return race(calls, None)


def import_time():
    def importing(modules):
        return partial(subprocess.run, [sys.executable, "-c", f"import {modules}"], check=True)

    return race({OURS: importing("numpy, logitkit"), "NumPy": importing("numpy")}, None)


def peer_cases(shrink):
    def case(work, shape, *rows):
        size = shrunk(shape, shrink)
        definitions = any(row.ours == DEFINITIONS for row in rows)
        measure = partial(against_peers, work, size, shape in LARGE, definitions)
        return Case(title(work, size), measure, rows)

    lean, ahead_of_onnx = t.scratch_at_most(0.05), t.faster(1, ONNX)
    for work in ["softmax", "log_softmax"]:
        for shape in LARGE:
            kernel = Row([t.faster(2, *FASTEST), lean], [ahead_of_onnx, t.within(1.15, FLOOR)])
            yield case(work, shape, kernel, Row([t.within(2.5, SCIPY)], ours=DEFINITIONS))
        yield case(work, MEDIUM, Row([t.faster(1.3, *FASTEST), lean], [ahead_of_onnx]))
        for shape in [SHORT_ROWS, (1, VOCABULARY)]:
            yield case(work, shape, Row([t.faster(1, *FASTEST)], [t.faster(2, *FASTEST)]))
    for work in ["logsumexp", LOSS]:
        for shape in LARGE:
            stretch = [t.faster(2, COMPILED), t.within(1.3, FLOOR)]
            yield case(work, shape, Row([t.faster(4, *FASTEST), lean], stretch))
    size = shrunk((32, VOCABULARY), shrink)
    row = Row([t.faster(30, EAGER, JITTED), lean], [t.faster(100, EAGER, JITTED)])
    yield Case(title("sample", size), partial(draws, size), [row])


def scipy_cases(shrink):
    row = Row([t.faster(1.5, SCIPY)], [t.faster(4, SCIPY)])
    yield Case("softmax, 3 numbers", partial(against_scipy, "softmax", (3,)), [row])
    variants = [
        (LARGE[0], "float64", -1),
        (LARGE[0][::-1], "float32", 0),
        ((16, 21, 256, 128), "float32", 1),
    ]
    for shape, dtype, axis in variants:
        for work in ["softmax", "log_softmax", "logsumexp"]:
            size = shrunk(shape, shrink)
            measure = partial(against_scipy, work, size, dtype, axis)
            name = title(work, size, dtype, f"axis {axis}")
            yield Case(name, measure, [Row([t.faster(1, SCIPY)])])


def scaling_cases(shrink):
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    small, large = (shrunk(shape, shrink) for shape in LARGE)
    for work in ["softmax", LOSS]:
        for shape, factors in [(small, (10, 1)), (small, (1, 10)), (large, (10, 1))]:
            larger = (shape[0] * factors[0], shape[1] * factors[1])
            if 3 * 4 * math.prod(larger) < memory:
                measure = partial(tenfold, work, shape, larger)
                yield Case(title(work, larger), measure, [Row([t.within(15, t.TENTH)])])


def tables(shrink):
    yield Table(
        "float32 NumPy arrays",
        'Each peer gets its own array type ready-made. "Fastest" is among SciPy, eager PyTorch and '
        "jitted JAX with optax. ONNX Runtime reuses its output memory between calls. Sampling is "
        f"at temperature {inputs.TEMPERATURE}; its target is over `torch.multinomial` and "
        "`jax.random.categorical`, and its SciPy column is a search in NumPy's cumulative sum.",
        t.speedups(SCIPY, EAGER, COMPILED, JITTED, ONNX) | t.FLOOR_AND_MEMORY,
        list(peer_cases(shrink)),
    )
    yield Table(
        "Tiny input, float64 and other axes",
        "The peer is `scipy.special`.",
        t.speedups(SCIPY) | t.FLOOR_AND_MEMORY,
        list(scipy_cases(shrink)),
    )
    yield Table(
        "Ten times the size",
        "Linear growth is 10x; the target leaves room for the smaller array's help from the cache. "
        "A shape over a third of the machine's memory is left out.",
        t.SCALING,
        list(scaling_cases(shrink)),
    )
    light = t.Target(
        "adds under 50 ms", lambda found, ours: found.seconds[ours] - found.seconds["NumPy"] < 0.05
    )
    yield Table(
        "Import",
        "A fresh interpreter that imports NumPy and logitkit, against one that imports NumPy.",
        {"Time": t.time_of(), "NumPy alone": t.time_of("NumPy")},
        [Case("import logitkit", import_time, [Row([light])])],
    )
