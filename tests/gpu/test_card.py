"""What only a real card can show: its rounding, its streams and graphs, and the choice of path."""

import contextlib
import os
import subprocess
import sys

import numpy as np
import pytest
from cases import CALLS, OPTIONS, SHAPE, SMOOTH_CALLS, each, options_on
from harness import assert_close, normal

import logitkit as lk

pytestmark = pytest.mark.needs("gpu")
libraries = pytest.mark.parametrize(
    "library", [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("torch", "cupy")]
)


@libraries
@pytest.mark.needs("default")
def test_the_setting_and_the_dtype_choose_the_path(backend, library, monkeypatch):
    def paths():
        dtypes = "float16", "bfloat16", "float32", "float64"
        return [lk.code_path(backend.asarray([1, 2], dtype)) for dtype in dtypes]

    monkeypatch.delenv("LOGITKIT_TRITON", raising=False)
    assert paths() == ["triton"] * 3 + ["definitions"]
    monkeypatch.setenv("LOGITKIT_TRITON", "0")
    assert paths() == ["definitions"] * 4


@pytest.mark.needs("cupy", "default")
@pytest.mark.parametrize(
    ("missing", "path"), [(None, "triton"), ("triton", "definitions"), ("torch", "")]
)
def test_cupy_in_a_process_of_its_own(backend, missing, path):
    """Whether Triton starts without PyTorch depends on its version, but the answer must not."""
    script = (
        f"import sys; sys.modules[{missing!r}] = None\n"
        * bool(missing)
        + "import cupy, logitkit as lk\n"
        "x = cupy.zeros(4, 'float32'); print(lk.softmax(x), lk.code_path(x))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, env=os.environ)
    assert printed.startswith(f"[0.25 0.25 0.25 0.25] {path}")


@libraries
@pytest.mark.needs("default")
def test_a_stale_compiler_gives_one_warning_and_the_right_answer(backend, library, tmp_path):
    """With an empty cache, Triton needs a C compiler to start."""
    ones = "cupy.ones(4, 'float32')" if library == "cupy" else "torch.ones(4, device='cuda')"
    script = (
        f"import {library}, logitkit as lk\n"
        f"x = {ones}; print(lk.softmax(x).tolist(), lk.sample(x, temperature=0), lk.code_path(x))"
    )
    settings = os.environ | {"CC": str(tmp_path / "gone"), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-W", "always::RuntimeWarning", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, env=settings, check=True)
    assert done.stdout.startswith("[0.25, 0.25, 0.25, 0.25]")
    assert done.stdout.strip().endswith("definitions")
    assert done.stderr.count("Triton cannot start") == 1


@contextlib.contextmanager
def captured(backend):
    """Record a CUDA graph, and give what replays it. A sync, or another stream, makes that fail."""
    if backend.has("torch"):
        graph = backend.xp.cuda.CUDAGraph()
        with backend.xp.cuda.graph(graph):
            yield graph.replay
    else:
        with backend.xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                yield lambda: (graph.launch(stream), stream.synchronize())
            finally:
                graph = stream.end_capture()


@libraries
@each(CALLS, without=["linear_loss"])  # CuPy cannot capture a matrix product
def test_a_captured_call_follows_new_logits(backend, library, name):
    x, options = backend.asarray(normal(*SHAPE)), options_on(backend.asarray)
    later = backend.asarray(normal(*SHAPE, seed=1))
    expected = backend.to_numpy(CALLS[name](later, options))
    with captured(backend) as replay:
        result = CALLS[name](x, options)
    x[...] = later
    backend.to_numpy(x)
    replay()
    assert np.array_equal(backend.to_numpy(result), expected)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("length", [1000, 70_001])
def test_a_captured_training_step(backend, length):
    labels = backend.asarray([3, -100, 999])

    def step(x):
        leaf = x.detach().requires_grad_()
        loss = lk.cross_entropy(leaf, labels) + lk.softmax(leaf)[0, 0]
        return backend.xp.autograd.grad(loss, leaf)[0]

    x, later = (backend.asarray(normal(3, length, seed=seed)) for seed in (0, 1))
    expected = step(later)
    with captured(backend) as replay:
        gradient = step(x)
    x.copy_(later)
    replay()
    assert gradient.equal(expected)


@pytest.mark.needs("torch")
def test_a_captured_draw_with_no_seed_is_fresh_on_each_replay(backend):
    x = backend.asarray(np.zeros((8, 1000), np.float32))
    lk.sample(x)
    with captured(backend) as replay:
        drawn = lk.sample(x)
    assert len({(replay(), tuple(drawn.tolist())) for _ in range(3)}) == 3


@pytest.mark.needs("torch")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@each(CALLS)
def test_host_options_and_gradients_cause_no_sync(backend, name):
    x = backend.asarray(normal(*SHAPE)).requires_grad_()
    backend.xp.cuda.set_sync_debug_mode("error")
    try:
        result = CALLS[name](x, OPTIONS)
        if name in SMOOTH_CALLS:
            result.sum().backward()
        with pytest.raises(RuntimeError, match="synchroniz"):
            result.sum().item()
    finally:
        backend.xp.cuda.set_sync_debug_mode("default")


@pytest.mark.needs("jax")
@each(CALLS)
def test_jax_reads_nothing_back(backend, name):
    x = backend.asarray(normal(*SHAPE))
    with backend.jax.transfer_guard_device_to_host("disallow_explicit"):
        result = CALLS[name](x, OPTIONS)
    assert result.device == x.device


def hard_rows(length, count):
    """Random rows of many spreads, rising rows, and rows of equal terms whose errors all add up."""
    spread = np.geomspace(0.01, 20, count)[:, None]
    random = normal(count, length, scale=1) * spread
    rising = np.linspace(0, 1, length) * spread
    level = np.where(np.arange(length) == 0, 0, -spread / 4)
    return np.concatenate([random, random + 100, rising, level]).astype(np.float32)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("length", [3, 500, 1000, 8191, 32_768, 200_003])
def test_the_bound_holds_on_millions_of_entries(backend, length, axis, temperature):
    """Too many for mpmath, so float64 is the oracle."""
    x = hard_rows(length, max(8, 2**19 // length))
    distance = (x.max(-1, keepdims=True).astype(float) - x) / temperature
    ranked = np.sort(distance)
    logs = -distance - np.log1p(np.exp(-ranked[:, 1:]).sum(-1, keepdims=True))
    limits = np.finfo(np.float32)
    for function, expected, depth in [
        (lk.softmax, np.exp(logs), distance),
        (lk.log_softmax, logs, np.maximum(distance, ranked[:, 1:2])),
    ]:
        result = backend.run(
            function, np.moveaxis(x, -1, axis).copy(), axis, temperature=temperature
        )
        bound = (8 + 2 * depth) * limits.eps * np.abs(expected) + limits.smallest_normal
        worst = np.max(np.abs(np.moveaxis(result, axis, -1) - expected) / bound)
        print(f"{function.__name__}: {worst:.2f} of the bound")
        assert worst <= 1


@pytest.mark.parametrize("length", [1000, 50_257])
@pytest.mark.parametrize("offset", [0, 50])
def test_a_small_kl_survives_the_cards_rounding(backend, offset, length):
    """From KL 4e-10 to 0.5. float64 is the oracle, in a form that does not cancel."""
    p, moves = normal(6, length), np.geomspace(3e-5, 1, 6)[:, None]
    q = (p + moves * normal(6, length, scale=1, seed=1) + offset).astype(np.float32)
    masses, d = np.exp(p.astype(float)), q.astype(float) - p
    masses /= masses.sum(-1, keepdims=True)
    r = d - (masses * d).sum(-1, keepdims=True)
    expected = np.log1p((masses * (np.expm1(r) - r)).sum(-1))
    assert_close(backend.run(lk.kl_divergence, p, q), expected, rtol=1e-5)


@pytest.mark.parametrize("axis", [0, 1, 2, 3])
def test_a_broadcast_mask_on_four_axes(backend, axis):
    x, keep = normal(3, 5, 40, 300), normal(3, 1, 40, 300, seed=1) > -4
    keep[0], keep[:, :, 0], keep[..., 0] = True, True, True
    masses = np.where(keep, np.exp(x.astype(float)), 0)
    result = backend.run(lk.softmax, x, axis, where=keep)
    assert_close(result, masses / masses.sum(axis, keepdims=True).clip(1e-300), rtol=1e-5)
