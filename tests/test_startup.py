"""What a first call costs, and installs that are broken or too old. Each is a new process."""

import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import logitkit as lk


def run(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.needs("torch")
def test_eager_calls_on_tensors_do_not_import_dynamo():
    script = """
import sys, torch, logitkit as lk
x = torch.ones(2, 3, requires_grad=True)
(lk.cross_entropy(lk.softmax(x), lk.sample(x)) + lk.linear_cross_entropy(x, x, [0, 1])).backward()
print("torch._dynamo" in sys.modules)
"""
    assert run(script).stdout == "False\n"


@pytest.mark.needs("jax")
def test_the_callers_jitted_functions_are_not_traced_again():
    script = """
import jax, logitkit as lk
function, x = jax.jit(lambda x: print("traced")), jax.numpy.ones(3)
function(x), lk.softmax(x), function(x)
with lk.portable():
    pass
function(x)
"""
    assert run(script).stdout == "traced\n"


WITHOUT_KERNELS = """
import sys, numpy as np
class Finder:
    def find_spec(self, name, *_):
        if name == "logitkit._native":
            raise {}
sys.meta_path.insert(0, Finder())
import logitkit as lk
for size in (2, 2**20, 2**20):
    print(lk.softmax(np.zeros(size))[0] * size, lk.code_path([1.0]))
"""


@pytest.mark.needs("numpy")
@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("ImportError('GLIBCXX_3.4.30 not found')", "GLIBCXX_3.4.30"),
        ("ModuleNotFoundError()", "installed without its C++ kernels"),
    ],
    ids=["broken", "absent"],
)
def test_without_the_extension_the_definitions_run_after_one_warning(error, cause):
    done = run(WITHOUT_KERNELS.format(error))
    assert done.stdout == "1.0 definitions\n" * 3
    assert done.stderr.count("RuntimeWarning") == 1
    assert cause in done.stderr


TOO_OLD = """
import sys, types, logitkit as lk
for name in ({library!r}, {module!r}):
    sys.modules[name] = types.SimpleNamespace(__version__={version!r}, {kind}=type("Old", (), {{}}))
with lk.portable():
    print(lk.sample([0.0, 99.0]))
try:
    lk.softmax(sys.modules[{module!r}].{kind}())
except ImportError as error:
    print(error)
"""


@pytest.mark.needs("numpy")
@pytest.mark.parametrize(
    ("module", "kind", "version", "oldest"),
    [
        ("torch", "Tensor", "2.6.0+cpu", "2.7"),
        ("jax", "Array", "0.7.1", "0.7.2"),
        ("dask.array", "Array", "2024.12.1", "2025.1"),
    ],
)
def test_an_old_library_gets_one_clear_error_and_harms_no_other(module, kind, version, oldest):
    library = module.partition(".")[0]
    script = TOO_OLD.format(library=library, module=module, kind=kind, version=version)
    drawn, error = run(script).stdout.splitlines()
    assert drawn == "1"
    assert f"needs {library} {oldest} or later" in error
    assert version in error


@pytest.mark.parametrize("version", [None, "2023.12", "2024.12"])
def test_a_library_that_does_not_conform_is_refused_by_name(version):
    namespace = types.SimpleNamespace(__name__="partial", __array_api_version__=version)
    array = types.SimpleNamespace(__array_namespace__=lambda: namespace, ndim=1)
    with pytest.raises(TypeError, match=r"partial does not conform .* 2024\.12"):
        lk.softmax(array)


def test_a_library_that_lacks_any_name_that_we_use_is_refused():
    package = Path(lk.__file__).parent
    folders = "_api", "_core", "_definitions", "_backends/generic"
    source = "".join(p.read_text("utf-8") for f in folders for p in (package / f).rglob("*.py"))
    used = set(re.findall(r"\bxp\.(\w+)", source)) - {"float64"}  # which a device may lack
    namespace = types.SimpleNamespace(__name__="partial", __array_api_version__="2024.12")
    with pytest.raises(TypeError) as raised:
        lk.softmax(types.SimpleNamespace(__array_namespace__=lambda: namespace, ndim=1))
    assert used <= set(re.findall(r"\w+", str(raised.value))), "add them to versions._NEEDED"


def test_dir_lists_the_lazy_modules():
    assert {"plot", "validate", *lk.__all__} <= set(dir(lk))
