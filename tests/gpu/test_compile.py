"""Every kernel compiles for each card within its shared memory, and one that fails falls back.

This needs Triton's compiler, not its interpreter, and no GPU.
"""

import functools
import importlib
import itertools
import os
import pkgutil
import re
import subprocess
import sys
import types
import warnings

import pytest
import triton
from launches import DTYPES, HostMemory, slots_for, variants
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.compiler import make_backend

from logitkit._kernels import KernelFailure
from logitkit._kernels import triton as kernels
from logitkit._kernels.triton import (
    KERNELS,
    compiler,
)

SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 120: 101_376}
LEAST_SHARED_BYTES = min(SHARED_BYTES.values())
ALL_BUT_X = ("q", "grad_output", "targets", "where", "output", "grad_x", "grad_q", "keep")

cards = pytest.mark.parametrize("card", SHARED_BYTES, ids="sm_{}".format)


def build(variant, card):
    return compiler.build(variant, GPUTarget("cuda", card, 32))


@functools.cache
def shared_bytes(variant, card):
    """Compile only as far as the allocation of shared memory, which takes a third of the time."""
    target, context = GPUTarget("cuda", card, 32), ir.context()
    backend = make_backend(target)
    options = backend.parse_options(variant.options())
    ir.load_dialects(context)
    backend.load_dialects(context)
    hooks = backend.get_codegen_implementation(options), backend.get_module_map()
    module = variant.source().make_ir(target, options, *hooks, context)
    module = backend.make_ttgir(backend.make_ttir(module, {}, options, card), {}, options, card)
    steps, ptx = ir.pass_manager(context), get_ptx_version_from_options(options, card)
    passes.convert.add_scf_to_cf(steps)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(steps, card, ptx)
    steps.run(module, "allocate")
    return module.get_int_attr("ttg.shared")


def started(name, shape, axis, **choices):
    return variants(name, axis, slots_for(name, shape, axis, **choices))


def assert_fit(found, card):
    needed = {variant: shared_bytes(variant, card) for variant in found}
    assert needed
    assert not {str(v): size for v, size in needed.items() if size > LEAST_SHARED_BYTES}


def every_kernel():
    modules = pkgutil.iter_modules(kernels.__path__, kernels.__name__ + ".")
    return {
        kernel
        for module in modules
        for kernel in vars(importlib.import_module(module.name)).values()
        if getattr(kernel, "arg_names", [None])[0] == "extent" and "locate" not in kernel.__name__
    }


@cards
def test_every_kernel_compiles(card, pytestconfig):
    """Each in one form. The cards take turns with the dtypes, and by default with the kernels."""
    turn, chosen = list(SHARED_BYTES).index(card), {}
    shapes = [((128, 50_257), 1), ((3, 200), 1), ((3, 5, 50_257), 2), ((70, 10, 100), 1)]
    for shape, axis in shapes[turn % 4 :] + shapes[: turn % 4]:
        for name in KERNELS:
            for variant in started(name, shape, axis, dtype=list(DTYPES)[turn % len(DTYPES)]):
                chosen.setdefault(variant.kernel, variant)
    assert set(chosen) == every_kernel()
    share = (
        slice(None) if pytestconfig.getoption("--full") else slice(turn, None, len(SHARED_BYTES))
    )
    for variant in sorted(chosen.values(), key=str)[share]:
        compiled = build(variant, card)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_BYTES[card]


@pytest.mark.parametrize("flipped", [("x",), ("x", "output")], ids=["one", "both"])
def test_softmax_of_a_transposed_array_fits(flipped):
    assert_fit(started("softmax", (64, 1000), 1, flipped=flipped, options=False), 86)


def test_stopping_early_gives_the_compilers_figure():
    (variant,) = started("softmax", (64, 256), 1, flipped=["x"], options=False)
    assert shared_bytes(variant, 86) == build(variant, 86).metadata.shared > 512


def every_variant(name):
    """Each tile shape: aligned and alike, aligned and crossed, and at odd sizes."""
    found = {}
    for beside, power in itertools.product((1, 2, 4, 8, 16, 32), range(2, 17)):
        shape, axis = ((2 ** (21 - power), 2**power), 1) if beside == 1 else ((2**power, beside), 0)
        odd = tuple(size - (size > 2) for size in shape)
        for layout, variants_found in enumerate(
            [
                started(name, shape, axis, dtype="bfloat16", options=False),
                started(name, shape, axis, flipped=ALL_BUT_X),
                started(name, odd, axis, dtype="float16"),
            ]
        ):
            for variant in variants_found:
                found.setdefault((variant.kernel, variant.constants, layout), variant)
    return found.values()


def worst_variants(name):
    """The largest chunks, with the other arrays lying across x, so that layouts must change."""
    found = started(name, (512, 64), 0, flipped=ALL_BUT_X)[:1]
    return found + started(name, (128, 16_384), 1, dtype="bfloat16", flipped=ALL_BUT_X)[:1]


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        # The other operations start the same kernels as these, with other flags.
        few = ["softmax", "softmax_grad", "score", "score_grad", "kl", "kl_grad", "keep_mask"]
        metafunc.parametrize(
            "name", sorted(KERNELS) if metafunc.config.getoption("--full") else few
        )


def test_tiles_fit_in_shared_memory(name, pytestconfig):
    """By default the largest tiles, on a card with the least shared memory."""
    full = pytestconfig.getoption("--full")
    for card in SHARED_BYTES if full else [86]:
        assert_fit(worst_variants(name), card)
    if full:  # There are 4,000 variants in all, so the cards take turns with them.
        found = list(every_variant(name))
        for turn, card in enumerate(SHARED_BYTES):
            assert_fit(found[turn :: len(SHARED_BYTES)], card)


@pytest.mark.parametrize("card", [80, 90], ids="sm_{}".format)
def test_aligned_rows_move_sixteen_bytes_at_a_time(card):
    (variant,) = started("softmax", (64, 4096), 1, dtype="bfloat16", options=False)
    ptx = build(variant, card).asm["ptx"]
    assert ptx.count("ld.global") == ptx.count("ld.global.v4") > 0
    assert ptx.count("st.global") == ptx.count("st.global.v4") > 0


def test_kl_keeps_the_rounding_error_of_a_difference():
    """Reordered, the two-sum would be 0. It must reach the optimised code as it was written."""
    (variant,) = started("kl", (8, 128), 1, options=False)
    code = build(variant, 90).asm["llir"]
    assert not re.search(r"= f(add|sub|mul) (fast|reassoc)", code)
    steps = {
        result: operands
        for result, *operands in re.findall(r"(%\w+) = f(add|sub) [^%\n]*(%\w+), (%\w+)", code)
    }
    # b_part = a - (a - b)
    assert any(
        kind == "sub" and steps.get(b, [])[:2] == ["sub", a] for kind, a, b in steps.values()
    )


class Driver:
    """A card that takes real compiled code, and notes each launch."""

    def __init__(self):
        self.utils, self.launches, self.most_launches = self, [], 2**31
        self.arch, self.shared, self.most_programs = 86, 101_376, 2**31

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": self.shared}

    def load_binary(self, *arguments):
        return None, 1, 32, 0, 1024  # With no module, there is none to unload.

    def launcher_cls(self, source, metadata):
        def launch(programs, y, z, stream, *arguments):
            if programs > self.most_programs or len(self.launches) >= self.most_launches:
                raise RuntimeError("invalid configuration argument")
            self.launches.append((metadata.name, programs, stream))

        return launch


@pytest.fixture
def driver(monkeypatch):
    def forget():
        for cached in (compiler._compiled, kernels.launcher_for):
            cached.cache_clear()
        getattr(triton.compiler.compiler.max_shared_mem, "cache_clear", lambda: None)()

    card = Driver()
    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr(kernels, "_warned", [])
    forget()
    yield card
    forget()


@pytest.fixture
def builds(monkeypatch):
    """Each kernel that was sent to the compiler."""
    found, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda *given: found.append(given[0]) or build(*given))
    return found


def start_softmax(launcher, *shape, flipped=()):
    launcher.launch("softmax", 1, slots_for("softmax", shape, 1, flipped=flipped, options=False))


def fails_quietly(call):
    with warnings.catch_warnings(action="error"), pytest.raises(KernelFailure):
        call()


def test_a_launch_names_its_stream(driver):
    memory = HostMemory()
    launcher = kernels.launcher_for(memory, 0)
    assert kernels.launcher_for(memory, 0) is launcher
    assert (launcher.name, launcher.kernels) == ("triton", kernels.KERNELS)
    start_softmax(launcher, 64, 256)
    assert driver.launches == [("softmax", 16, memory.stream(0))]


def test_an_old_card_is_passed_over_quietly(driver):
    driver.arch = 75
    assert kernels.launcher_for(HostMemory(), 0) is None


@pytest.mark.parametrize(
    "error",
    [
        AssertionError("libcuda.so cannot found!"),
        FileNotFoundError("No such file or directory: '/old/bin/gcc'"),
        subprocess.CalledProcessError(1, "gcc"),
    ],
    ids=["libcuda", "stale_cc", "failing_cc"],
)
def test_a_triton_that_cannot_start_warns_once(driver, error):
    def fail():
        raise error

    driver.get_current_target = fail
    with pytest.warns(RuntimeWarning, match="Triton cannot start") as caught:
        launchers = [kernels.launcher_for(HostMemory(), device) for device in (0, 0, 1)]
    assert launchers == [None] * 3
    assert [str(error) in str(warning.message) for warning in caught] == [True]


def test_an_old_triton_is_named(driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", types.ModuleType("triton"))
    sys.modules["triton"].__spec__, sys.modules["triton"].__version__ = triton.__spec__, "3.3.1"
    with pytest.warns(RuntimeWarning, match=r"version 3\.3\.1, and 3\.6 is the oldest"):
        assert kernels.launcher_for(HostMemory(), 0) is None


def test_no_triton_is_no_fault(driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert kernels.launcher_for(HostMemory(), 0) is None


def test_a_kernel_that_does_not_compile_is_tried_once(driver, monkeypatch):
    tried = []

    def fail(*given):
        tried.append(given)
        raise RuntimeError("ptxas crashed")

    launcher = kernels.launcher_for(HostMemory(), 0)
    monkeypatch.setattr(compiler, "build", fail)
    with (
        pytest.warns(RuntimeWarning, match="softmax failed .*ptxas crashed"),
        pytest.raises(KernelFailure),
    ):
        start_softmax(launcher, 64, 256)
    fails_quietly(lambda: start_softmax(launcher, 64, 256))
    fails_quietly(lambda: start_softmax(launcher, 72, 248))  # Another shape, with the same code.
    assert len(tried) == 1


def test_a_kernel_with_too_much_shared_memory_is_not_launched(driver, builds):
    driver.shared, launcher = 512, kernels.launcher_for(HostMemory(), 0)
    with pytest.warns(RuntimeWarning, match="shared memory"), pytest.raises(KernelFailure):
        start_softmax(launcher, 64, 256, flipped=["x"])
    fails_quietly(lambda: start_softmax(launcher, 64, 256, flipped=["x"]))
    assert (len(builds), driver.launches) == (1, [])
    start_softmax(launcher, 64, 256)
    assert len(driver.launches) == 1


def test_a_failed_launch_leaves_other_shapes_alone(driver, builds):
    driver.most_programs, launcher = 16, kernels.launcher_for(HostMemory(), 0)
    with pytest.warns(RuntimeWarning, match="invalid configuration"), pytest.raises(KernelFailure):
        start_softmax(launcher, 128, 256)
    fails_quietly(lambda: start_softmax(launcher, 128, 256))
    start_softmax(launcher, 64, 256)
    assert (len(builds), len(driver.launches)) == (1, 1)


@pytest.mark.parametrize(("in_place", "error"), [(False, KernelFailure), (True, RuntimeError)])
def test_there_is_no_fallback_once_an_operand_may_be_overwritten(driver, in_place, error):
    driver.most_launches, launcher = 1, kernels.launcher_for(HostMemory(), 0)
    slots = slots_for("softmax", (2, 50_257), 1, options=False)
    slots["output"] = slots["x"] if in_place else slots["x"].copy()
    with pytest.warns(RuntimeWarning, match="invalid configuration"), pytest.raises(error):
        launcher.launch("softmax", 1, slots)
    assert len(driver.launches) == 1


@pytest.mark.parametrize(
    ("setting", "interpret", "expected"),
    [("", "", (True, False)), ("0", "", (False, False)), ("1", "1", (False, True))],
)
def test_the_setting(monkeypatch, setting, interpret, expected):
    monkeypatch.setenv("LOGITKIT_TRITON", setting)
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    assert (kernels.allowed(), kernels.interpreted()) == expected


def test_asking_for_the_setting_imports_no_library():
    script = "import sys, logitkit._kernels.triton; print({'torch', 'triton'} & set(sys.modules))"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, env=os.environ)
    assert printed.strip() == "set()"
