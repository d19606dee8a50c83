"""What the host does for a call on a card, seen through a stand-in for the driver."""

import contextlib
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from launches import HostMemory, stand_in
from torch.utils._python_dispatch import TorchDispatchMode

import logitkit as lk
from benchmarks.cases import CASES
from benchmarks.frameworks.torch import Eager
from benchmarks.shapes import Shape
from logitkit._kernels.triton import launcher, tiling
from logitkit._kernels.triton.recorder import Buffer

ROW_FUNCTIONS = (
    *("softmax", "log_softmax", "logsumexp", "entropy", "kl_divergence", "log_prob"),
    *("cross_entropy", "binary_cross_entropy"),
)


@pytest.fixture
def started():
    with stand_in() as launches:
        yield launches


class Operations(TorchDispatchMode):
    """Lists what PyTorch is asked to do, but for allocations and views."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if not function.is_view and "empty" not in function.__name__:
            self.names.append(function.__name__)
        return function(*arguments, **options or {})


@pytest.mark.parametrize("shape", ["64x10", "3x9000", "2x21x5x7@1"])
@pytest.mark.parametrize("name", [n for n, c in CASES.items() if c.function in ROW_FUNCTIONS])
def test_a_call_and_its_gradient_are_only_our_kernels(started, name, shape):
    case = CASES[name]
    call = Eager().bind(getattr(lk, case.function), case, Shape.parse(shape), "bfloat16", True)
    call()
    del started[:]
    with Operations() as seen:
        call()
    assert len(started) >= 2
    # A learned setting's gradient is in float32, and has a value for each row or entry.
    learned = any(getattr(value, "learned", False) for value in case.options.values())
    assert set(seen.names) <= ({"sum.dim_IntList", "_to_copy.default"} if learned else set())


@pytest.mark.parametrize("function", [lk.softmax, lk.entropy, lambda x: lk.kl_divergence(x, x)])
def test_a_small_call_is_one_launch(started, function):
    function(torch.empty(256, 4000))
    assert len(started) == 1


def random_slots(rng):
    """Few enough kinds that most come twice, and differ from another in one respect only."""
    rows, length = (3, 5000) if rng.random() < 0.3 else (4, 8)

    def array(dtype="float32"):
        offset, order = rng.integers(2), rng.choice(["C", "F"], p=[0.8, 0.2])
        return np.empty(rows * length + 1, dtype)[offset:][: rows * length].reshape(
            rows, length, order=order
        )

    temperatures = [None, rng.random(), int(rng.integers(1, 9)), np.empty(rows, "float64")]
    return {
        "x": array(rng.choice(["float32", "float16"])),
        "temperature": temperatures[rng.integers(4)],
        "labels": np.empty(rows, "int64"),
        "ignore_index": int(rng.choice([-100, 1])),
        "log_prob": np.empty(rows, "float32"),
    }


class OneScratch(HostMemory):
    scratch = np.empty(2**16, "uint8")

    def empty(self, like, shape, dtype):
        return self.scratch


def test_a_replay_starts_what_a_fresh_recording_would(started):
    rng, warm = np.random.default_rng(0), launcher.TritonLauncher(OneScratch(), 0)
    for _ in range(300):
        slots, found = random_slots(rng), []
        for each in (warm, launcher.TritonLauncher(OneScratch(), 0)):
            each.launch("score", 1, slots)
            found.append(started.copy())
            started.clear()
        assert found[0] == found[1]
    assert warm._replay.cache_info().hits > 150


def test_new_numbers_are_no_new_kind_of_call(started):
    each, x = launcher.TritonLauncher(HostMemory(), 0), np.empty((4, 8), "float32")
    for temperature in (0.5, 0.25, 0.0):
        each.launch("softmax", 1, {"x": x, "temperature": temperature, "output": x})
    assert [arguments[2] for _, _, arguments in started] == [(2.0,), (4.0,), (np.inf,)]
    assert each._replay.cache_info().misses == 1


def test_scratch_arrays_do_not_overlap(started):
    x, memory = np.empty((3, 5000), "float32"), OneScratch()
    slots = {"x": x, "q": x, "kl": np.empty(3, "float32")}
    recorder = launcher.record(
        "kl", 1, [(n, *memory.describe(a)[1:], True) for n, a in slots.items()]
    )
    used = {
        (buffer.offset, buffer.offset + buffer.size * buffer.itemsize)
        for launch in recorder.launches
        for buffer in launch.operands
        if getattr(buffer, "source", None) == launcher.SCRATCH
    }
    edges = [edge for span in sorted(used) for edge in span]
    assert len(used) > 5
    assert edges == sorted(edges)
    assert edges[-1] <= recorder.scratch_bytes


def test_the_recordings_are_bounded_and_keep_no_array(started, monkeypatch):
    monkeypatch.setattr(launcher, "_RECORDINGS", 8)
    each, references = launcher.TritonLauncher(HostMemory(), 0), []
    for rows in range(1, 20):
        x = np.empty((rows, 8), "float32")
        each.launch("softmax", 1, {"x": x, "output": x})
        references.append(weakref.ref(x))
    del x
    gc.collect()
    assert each._replay.cache_info().currsize == 8
    assert not any(reference() is not None for reference in references)


def test_threads_share_a_recording(started):
    each = launcher.TritonLauncher(HostMemory(), 0)
    arrays = [np.empty((4, 8), "float32") for _ in range(200)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: each.launch("softmax", 1, {"x": x, "output": x}), arrays))
    pairs = sorted((arguments[1][0], arguments[5][0]) for _, _, arguments in started)
    assert pairs == sorted((x.ctypes.data, x.ctypes.data) for x in arrays)


def test_a_launch_makes_its_own_device_current(started):
    class TwoCards(HostMemory):
        current = 0

        @contextlib.contextmanager
        def on(self, device):
            before, self.current = self.current, device
            yield
            self.current = before

        def stream(self, device):
            return 7 if device == self.current else None

        def describe(self, array):
            assert self.current == 1
            return super().describe(array)

    memory, x = TwoCards(), np.empty((4, 8), "float32")
    launcher.TritonLauncher(memory, 1).launch("softmax", 1, {"x": x, "output": x})
    assert (len(started), memory.current) == (1, 0)


def test_only_an_aligned_address_is_promised_to_the_compiler(started):
    """A card would fault on a vector load from any other."""
    each, memory = launcher.TritonLauncher(HostMemory(), 0), np.empty(40, "float32")
    for offset in range(8):
        x = memory[offset : offset + 32].reshape(4, 8)
        each.launch("softmax", 1, {"x": x, "output": x})
        pointer = started[-1][0].parameters[1][0]
        assert pointer.known == (None if x.ctypes.data % 16 else 16)


def test_every_tile_covers_its_rows():
    rng = np.random.default_rng(0)
    reaches = [reach for reach in vars(tiling).values() if isinstance(reach, tiling.Reach)]
    for _ in range(3000):
        length, rows, beside = (round(2 ** rng.uniform(0, most)) for most in (20, 20, 8))
        steps = [(length + rng.integers(2), 1), (1, beside), (2, 3)][rng.integers(3)]
        dtype = rng.choice(["float32", "bfloat16"])
        x = Buffer(1, dtype, (rows, length), tuple(map(int, steps)), rng.random() < 0.9)
        tile, warps, _, parts, _ = tiling.for_rows(1, reaches[rng.integers(len(reaches))], x)
        body = length - length % tile.vector
        assert all(size.bit_count() == 1 for size in (tile.rows, tile.width, warps))
        assert tile.loops or parts * tile.chunks * tile.width >= body
        assert tile.peels or body == length
        assert tile.full * tile.width <= max(length - tile.peels * (2 * tile.vector - 2), 0)
        assert not tile.peels or tile.width // tile.vector >= 2 * tile.vector - 2


def test_a_column_beyond_32_bits_gets_a_wide_stride(started):
    x = np.lib.stride_tricks.as_strided(np.empty(1, "float32"), (64, 2**26), (2**28, 4))
    launcher.TritonLauncher(HostMemory(), 0).launch("softmax", 0, {"x": x, "output": x})
    assert started[-1][0].parameters[1][1].type == "i64"


def test_freed_storage_is_refused(started):
    x = torch.zeros(4, 8)
    lk.softmax(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        lk.softmax(x)
