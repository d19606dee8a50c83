"""The test matrix. `nox` runs all of it but the benchmark; `nox -s torch -- -k sample` a part.

Where a case costs a compilation, a run takes a share of the cases, and the commit picks
which. `nox -- --full` runs them all.

The wheel is built once a run, and sessions with equal dependencies share an environment in .nox/.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"

ROOT = Path(__file__).parent.resolve()
WORK = ROOT / ".nox"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]

TORCH = "torch==2.13.0"
TESTING = ["pytest", "pytest-xdist", "hypothesis", "mpmath", "ml_dtypes", *PROJECT["dependencies"]]
PEERS = [TORCH, "jax", "optax", "scipy", "transformers", "dask[array,distributed]"]
ENVIRONMENTS = {
    "numpy": TESTING,
    "oldest": [requirement.replace(">=", "==") for requirement in TESTING],
    "torch": [*TESTING, TORCH, "triton; sys_platform == 'linux'"],
    "jax": [*TESTING, "jax"],
    "strict": [*TESTING, "array-api-strict"],
    "dask": [*TESTING, "dask[array]"],
    "cupy": [*TESTING, "cupy-cuda13x"],
    "torch-cuda": [*TESTING, TORCH],
    "jax-cuda": [*TESTING, "jax[cuda13]"],
    "together": [*TESTING, *PEERS, "array-api-strict", "scikit-learn", "matplotlib", "mypy"],
    "bench": [*PROJECT["dependencies"], *PEERS, "onnx", "onnxruntime"],
    "tools": ["build", "ruff", "mkdocs-material", "mkdocstrings[python]"],
}
_installed = set()


def run(session, *command, **options):
    return session.run(*map(str, command), external=True, **options)


def pip(session, python, *arguments, **options):
    run(session, python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments, **options)


def create(session, folder):
    run(session, sys.executable, "-m", "virtualenv", "--quiet", folder)
    return folder / "bin" / "python"


def environment(session, name):
    """The Python of a shared environment. All but "tools" hold a wheel of the working tree."""
    if name not in _installed:
        python = create(session, WORK / name)
        pip(session, python, *ENVIRONMENTS[name])
        if name != "tools":
            pip(session, python, "--force-reinstall", "--no-deps", built(session, "*.whl"))
        _installed.add(name)
    return WORK / name / "bin" / "python"


def built(session, pattern):
    """The sdist, or the wheel, which is built from it."""
    if "dist" not in _installed:
        shutil.rmtree(WORK / "dist", ignore_errors=True)
        python = environment(session, "tools")
        run(session, python, "-m", "build", "--outdir", WORK / "dist", silent=True)
        _installed.add("dist")
    (path,) = (WORK / "dist").glob(pattern)
    return path


def pytest(session, name, *arguments, **options):
    python = environment(session, name)
    run(session, python, "-m", "pytest", "-q", *arguments, *session.posargs, **options)


PARALLEL = ["--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal"]


def share(one_in):
    return "--cover=values" if one_in > 3 else "--cover=pairs"


def has_gpu():
    tool = shutil.which("nvidia-smi")
    return tool and subprocess.run([tool, "-L"], capture_output=True).stdout.startswith(b"GPU")


def add_backend_session(backend, one_in=1, gpu=False):
    def suite(session):
        if gpu and not has_gpu():
            session.skip("not run: no GPU")
        pytest(
            session, backend.removesuffix("-x64"), f"--backend={backend}", share(one_in), *PARALLEL
        )

    suite.__doc__ = f"The suite on {backend}, with no other backend installed."
    nox.session(suite, name=backend)


@nox.session
def lint(session):
    """Ruff's checks and formatting."""
    python = environment(session, "tools")
    run(session, python, "-m", "ruff", "check")
    run(session, python, "-m", "ruff", "format", "--check")


SHARES = {"numpy": 1, "torch": 3, "jax": 12, "jax-x64": 24, "strict": 1, "dask": 4}
for backend, one_in in SHARES.items():
    add_backend_session(backend, one_in)
for backend in ("cupy", "torch-cuda", "jax-cuda"):
    add_backend_session(backend, gpu=True)


@nox.session
def triton(session):
    """The suite through the GPU kernels in Triton's interpreter, then their compilation."""
    pytest(session, "torch", "--backend=triton", share(10), *PARALLEL)
    pytest(session, "torch", "--backend=triton", "tests/gpu/test_parts.py")
    pytest(session, "torch", "tests/gpu/test_compile.py", *PARALLEL)


@nox.session
def together(session):
    """Every CPU backend in one process: agreement, tools, sharding, docs and examples."""
    backends = [f"--backend={name}" for name in ("numpy", "torch", "jax", "strict", "dask")]
    pytest(session, "together", "tests/together", *backends, share(3), *PARALLEL)
    pytest(session, "together", "tests/validate", "tests/test_docs.py", *PARALLEL)
    pytest(session, "together", "tests/sharded", share(4), "-n2", "--dist=loadfile")
    for example in sorted(ROOT.glob("examples/*.py")):
        run(session, environment(session, "together"), example)


@nox.session
def types(session):
    """Strict mypy."""
    run(session, environment(session, "together"), "-m", "mypy")


@nox.session
def oldest(session):
    """The suite on the oldest NumPy and array-api-compat that pyproject.toml allows."""
    pytest(session, "oldest", share(2), *PARALLEL)


@nox.session
def sanitizers(session):
    """The C++ kernels under AddressSanitizer and UBSan."""
    python, target = environment(session, "torch"), WORK / "sanitized"
    flags = ["--no-deps", "--upgrade", "-Ccmake.define.LOGITKIT_SANITIZE=ON"]
    pip(session, python, *flags, "--target", target, ROOT)
    runtimes = [
        run(session, "g++", f"-print-file-name={library}", silent=True).strip()
        for library in ("libasan.so", "libstdc++.so")
    ]
    variables = {
        "PYTHONPATH": str(target),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit
        "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1",
    }
    files = [f"tests/test_{name}.py" for name in ("kernels", "arrays", "sample", "special_values")]
    selection = ["--backend=numpy", "--backend=torch", "-k", "not portable", "--capture=sys"]
    pytest(session, "torch", *files, *selection, share(3), *PARALLEL, env=variables)


SMOKE_TEST = """
import importlib.resources, sys, numpy as np, logitkit as lk
assert importlib.resources.files(lk).joinpath("py.typed").is_file()
assert lk.code_path(np.ones(2)).startswith(sys.argv[1]), lk.code_path(np.ones(2))
assert abs(lk.softmax([2.0, 1.0, 0.1])[0] - 0.65900114) < 1e-8
assert lk.sample([0.0, 50.0, 0.0], seed=0) == 1
"""


@nox.session
def packaging(session):
    """Each way to install works outside the checkout. The wheel shows that the sdist compiles."""
    no_compiler = {"CC": os.devnull, "CXX": os.devnull}
    from_git = ({}, "cpu-") if "--full" in session.posargs else (no_compiler, "definitions")
    for source, variables, code_path in [
        (built(session, "*.whl"), {}, "cpu-"),
        (built(session, "*.tar.gz"), no_compiler, "definitions"),
        (f"git+{ROOT.as_uri()}", *from_git),
    ]:
        with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
            python = create(session, Path(folder, "environment"))
            pip(session, python, "--no-cache-dir", source, env=variables)
            run(session, python, "-c", SMOKE_TEST, code_path, log=False)
            run(session, python.with_name("logitkit"), "--help", silent=True)


@nox.session
def docs(session):
    """The manual builds with no warning."""
    run(session, environment(session, "tools"), "-m", "mkdocs", "build", "--strict")


@nox.session(default=False)
def bench(session):
    """Time logitkit beside its peers. Arguments after -- go to `python -m benchmarks`."""
    run(session, environment(session, "bench"), "-m", "benchmarks", *session.posargs)
