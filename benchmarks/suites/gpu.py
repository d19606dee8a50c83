"""torch CUDA, CuPy and JAX CUDA against each framework's own calls, in one process."""

import gc
import os
from functools import partial

import cupy
import cupyx.scipy.special
import jax
import jax.numpy as jnp
import numpy as np
import torch

import logitkit as lk
from benchmarks import contenders as c
from benchmarks import inputs, samplers
from benchmarks import targets as t
from benchmarks.contenders import BACKWARD, COMPILED, DEFINITIONS, EAGER, JITTED, LOSS
from benchmarks.harness import FLOOR, OURS, Device, close, race
from benchmarks.inputs import TEMPERATURE, VOCABULARY, shrunk, title
from benchmarks.report import Case, Row, Table

os.environ.setdefault("LOGITKIT_TRITON", "1")
# JAX reads these when it first touches the card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")

SHAPES = [(32_768, 1024), (32_768, 32_768), (16_384, 131_072)]
DTYPES = ["float32", "bfloat16"]
# How many times each operation must read or write an array of the logits' size.
PASSES = {"softmax": 2, "log_softmax": 2, "logsumexp": 1, LOSS: 1, BACKWARD: 3}
COMPILED_WORK = {"softmax", BACKWARD}  # Inductor takes seconds for each case.


class Gpu(Device):
    """A framework on the card, with its arrays and contenders."""

    rounds, burst_seconds, slow_seconds = 3, 0.01, 1.0
    works = tuple(PASSES)

    def settle(self):
        """No thread pool competes with the card."""

    def finish(self, result):
        torch.cuda.synchronize()  # The whole device, so CuPy's stream too.

    def our_draw(self, sample, x):
        return partial(sample, x, 0)


class Torch(Gpu):
    name, peers = "torch CUDA", (EAGER, COMPILED)

    def array(self, values):
        return torch.from_numpy(values).cuda()

    def tile(self, rows, count):
        return self.array(widened(rows)).to(getattr(torch, rows.dtype.name)).repeat(count, 1)

    def watch_memory(self, call):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - before

    def ours(self, work, x, y, wrap):
        return c.torch_call(c.LOGITKIT, work, x, y, wrap)

    def theirs(self, work, x, y):
        calls = {EAGER: c.torch_call(c.TORCH, work, x, y)}
        if work in COMPILED_WORK:
            calls[COMPILED] = c.torch_call(c.TORCH, work, x, y, c.compiled)
        return calls

    def their_draw(self, x, filters):
        sample = samplers.torch_sampler(**filters)
        return lambda: sample(x.float())


class CuPy(Gpu):
    name, peers = "CuPy", ("cupyx",)
    works = tuple(work for work in PASSES if work != BACKWARD)

    def array(self, values):
        return cupy.asarray(values)

    def tile(self, rows, count):
        return cupy.tile(self.array(rows.view(np.uint32)), (count, 1)).view(rows.dtype)

    def watch_memory(self, call):
        pool = cupy.get_default_memory_pool()
        pool.free_all_blocks()  # The pool keeps what it takes, so its growth is the peak.
        before = pool.total_bytes()
        return lambda: pool.total_bytes() - before

    def ours(self, work, x, y, wrap):
        return partial(wrap(c.LOGITKIT[work]), x, y)

    def theirs(self, work, x, y):
        function = c.scipy_style(cupyx.scipy.special, cupy)[work]
        dtype = x.dtype if work in c.FULL_SIZE_OUTPUT else np.float32
        return {"cupyx": lambda: function(widened(x), y).astype(dtype, copy=False)}

    def their_draw(self, x, filters):
        sample = samplers.cumulative_sampler(cupy, **filters)
        return lambda: sample(widened(x))


class Jax(Gpu):
    name, peers = "JAX CUDA", (JITTED,)

    def array(self, values):
        return jax.device_put(values, jax.devices("gpu")[0])

    def tile(self, rows, count):
        return jax.jit(lambda rows: jnp.tile(rows, (count, 1)))(self.array(rows))

    def finish(self, result):
        jax.block_until_ready(result)

    def watch_memory(self, call):
        return c.Xla().watch_memory(call.__self__)

    def ours(self, work, x, y, wrap):
        return c.Jitted(wrap(c.jax_function(c.LOGITKIT, work)), x, y).enqueue

    def theirs(self, work, x, y):
        return {JITTED: c.Jitted(c.jax_function(c.JAX, work), x, y).enqueue}

    def our_draw(self, sample, x):
        return c.Jitted(sample, x, jax.random.key(0)).enqueue

    def their_draw(self, x, filters):
        return self.our_draw(samplers.jax_sampler(**filters), x)


def widened(x):
    return x.astype(np.float32, copy=False)


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()


def copy_bandwidth(length):
    """Bytes read and written a second by a copy on the card."""
    source = torch.ones(length, device="cuda")
    copy = partial(torch.empty_like(source).copy_, source)
    return 2 * source.nbytes / race({FLOOR: copy}, None, device=Torch()).seconds[FLOOR]


def operation(gpu, work, shape, dtype, bandwidth, definitions):
    free_memory()
    rows = inputs.normal((16, shape[1]), dtype=jnp.dtype(dtype))
    x, y = gpu.tile(rows, shape[0] // len(rows)), gpu.array(inputs.labels(*shape))
    calls = {OURS: gpu.ours(work, x, y, lambda function: function)} | gpu.theirs(work, x, y)
    if definitions:
        calls[DEFINITIONS] = gpu.ours(work, x, y, c.portable)
    found = race(calls, close(inputs.TOLERANCE[dtype]), x.nbytes, gpu)
    found.seconds[FLOOR] = PASSES[work] * x.nbytes / bandwidth
    return found


def draws(gpu, filters, shape, dtype, bandwidth):
    def sample(logits, seed):
        return lk.sample(logits, temperature=TEMPERATURE, seed=seed, **filters)

    free_memory()
    on_host = inputs.normal(shape, dtype=jnp.dtype(dtype))
    x = gpu.tile(on_host, 1)
    calls = {OURS: gpu.our_draw(sample, x), gpu.peers[0]: gpu.their_draw(x, filters)}
    if dtype == "float32":
        calls[DEFINITIONS] = gpu.our_draw(c.portable(sample), x)
    found = race(calls, samplers.draws_obey(on_host, **filters), x.nbytes, gpu)
    found.seconds[FLOOR] = x.nbytes / bandwidth
    return found


def bandwidth_share(found, ours):
    return found.seconds[FLOOR] / found.seconds[ours]


def cases(gpu, shrink, bandwidth):
    no_slower = t.faster(1, gpu.peers[0])
    saturates = t.Target("90% of copy", lambda found, ours: bandwidth_share(found, ours) >= 0.9)
    for dtype in DTYPES:
        for shape in SHAPES:
            size, smallest = shrunk(shape, shrink), shape == SHAPES[0]
            for work in gpu.works:
                doubles = work == BACKWARD and EAGER in gpu.peers
                targets = [t.faster(2, EAGER) if doubles else no_slower]
                targets += [saturates] * (work in ("softmax", LOSS) and shape[1] >= 4096)
                rows = [Row(targets)] + [Row(ours=DEFINITIONS)] * smallest
                measure = partial(operation, gpu, work, size, dtype, bandwidth, smallest)
                yield Case(title(work, size, dtype), measure, rows)
        size = shrunk((64, VOCABULARY), shrink)
        for filters in [{}, {"top_p": 0.9}]:
            rows = [Row([no_slower])] + [Row(ours=DEFINITIONS)] * (dtype == "float32")
            name = title("sample", size, dtype, samplers.describe_filters(filters))
            yield Case(name, partial(draws, gpu, filters, size, dtype, bandwidth), rows)


def tables(shrink):
    bandwidth = copy_bandwidth(shrink(2**29))
    share = {"Of copy": lambda found, ours: f"{bandwidth_share(found, ours):.0%}"}
    method = (
        f"{torch.cuda.get_device_name()}, where a copy reads and writes {bandwidth / 1e9:,.0f} "
        'GB/s. "Of copy" is the share of that which the work reaches, counting one pass over the '
        "logits for a reduction, two for softmax and three for a loss with its gradient. Calls "
        f"are queued back to back. Sampling is at temperature {TEMPERATURE}."
    )
    peer_notes = {
        Torch: "The sampling peer is Transformers' warpers with `torch.multinomial`.",
        CuPy: "The peers widen bfloat16 first; the sampling peer searches a cumulative sum.",
        Jax: "The peers are `jax.nn`, optax and `jax.random.categorical`; all calls are jitted.",
    }
    gc.freeze()  # Collecting between cases would otherwise walk three frameworks' objects.
    for framework, note in peer_notes.items():  # JAX goes last: it never hands memory back.
        gpu = framework()
        path = lk.code_path(gpu.array(np.zeros((2, 2), np.float32)))
        yield Table(
            gpu.name,
            f"{method} The code path is `{path}`. {note}",
            t.speedups(*gpu.peers) | share | {"Peak memory": t.memory_of()},
            list(cases(gpu, shrink, bandwidth)),
        )
        method = "The same card and method."
