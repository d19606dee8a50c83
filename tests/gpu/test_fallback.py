"""A Triton that cannot start, and a kernel that fails. The driver is a stand-in, so no GPU runs."""

import os
import subprocess
import sys
import types
import warnings

import pytest
import triton
from launches import HostMemory, slots_for
from triton.backends.compiler import GPUTarget

from logitkit._kernels import KernelFailure
from logitkit._kernels import triton as kernels
from logitkit._kernels.triton import plan


class Driver:
    """A card that takes real compiled code, and notes each launch."""

    def __init__(self):
        self.utils, self.launches = self, []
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
            if programs > self.most_programs:
                raise RuntimeError("invalid configuration argument")
            self.launches.append((metadata.name, programs, stream))

        return launch


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    def forget():
        for cached in (plan._prepared, plan._compiled, kernels.launcher_for):
            cached.cache_clear()
        getattr(triton.compiler.compiler.max_shared_mem, "cache_clear", lambda: None)()

    card = Driver()
    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr(plan, "_failures", {})
    monkeypatch.setattr(kernels, "_warned", [])
    forget()
    yield card
    forget()


@pytest.fixture
def builds(monkeypatch):
    """Each kernel that was sent to the compiler."""
    found, build = [], plan.build
    monkeypatch.setattr(plan, "build", lambda *given: found.append(given[0]) or build(*given))
    return found


def softmax(launcher, *shape, flipped=()):
    launcher.launch("softmax", 1, slots_for("softmax", shape, 1, flipped=flipped, options=False))


def fails_quietly(call):
    with warnings.catch_warnings(action="error"), pytest.raises(KernelFailure):
        call()


def test_a_launch_names_its_stream(driver):
    memory = HostMemory()
    launcher = kernels.launcher_for(memory, 0)
    assert kernels.launcher_for(memory, 0) is launcher
    assert (launcher.name, launcher.kernels) == ("triton", kernels.KERNELS)
    softmax(launcher, 64, 256)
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


def test_an_old_triton_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", types.ModuleType("triton"))
    sys.modules["triton"].__spec__, sys.modules["triton"].__version__ = triton.__spec__, "3.3.1"
    with pytest.warns(RuntimeWarning, match=r"version 3\.3\.1, and 3\.6 is the oldest"):
        assert kernels.launcher_for(HostMemory(), 0) is None


def test_no_triton_is_no_fault(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert kernels.launcher_for(HostMemory(), 0) is None


def test_a_kernel_that_does_not_compile_is_tried_once(monkeypatch):
    tried = []

    def fail(*given):
        tried.append(given)
        raise RuntimeError("ptxas crashed")

    launcher = kernels.launcher_for(HostMemory(), 0)
    monkeypatch.setattr(plan, "build", fail)
    with (
        pytest.warns(RuntimeWarning, match="softmax failed .*ptxas crashed"),
        pytest.raises(KernelFailure),
    ):
        softmax(launcher, 64, 256)
    fails_quietly(lambda: softmax(launcher, 64, 256))
    fails_quietly(lambda: softmax(launcher, 72, 248))  # Another shape, with the same code.
    assert len(tried) == 1


def test_a_kernel_with_too_much_shared_memory_is_not_launched(driver, builds):
    driver.shared, launcher = 4096, kernels.launcher_for(HostMemory(), 0)
    with pytest.warns(RuntimeWarning, match="shared memory"), pytest.raises(KernelFailure):
        softmax(launcher, 64, 256, flipped=["x"])
    fails_quietly(lambda: softmax(launcher, 64, 256, flipped=["x"]))
    assert (len(builds), driver.launches) == (1, [])
    softmax(launcher, 64, 256)
    assert len(driver.launches) == 1


def test_a_failed_launch_leaves_other_shapes_alone(driver, builds):
    driver.most_programs, launcher = 16, kernels.launcher_for(HostMemory(), 0)
    with pytest.warns(RuntimeWarning, match="invalid configuration"), pytest.raises(KernelFailure):
        softmax(launcher, 128, 256)
    fails_quietly(lambda: softmax(launcher, 128, 256))
    softmax(launcher, 64, 256)
    assert (len(builds), len(driver.launches)) == (1, 1)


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
