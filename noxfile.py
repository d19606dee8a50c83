"""The test matrix. `nox` runs what CI runs, `nox -s torch -- -k sample` a part, and `nox -l` lists
the rest. CONTRIBUTING.md says what each session covers.
"""

import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2026.12.24"
nox.options.reuse_venv = "yes"
# Two sessions share the cores. They start in this file's order, so the longest come first.
nox.options.allow_parallel, nox.options.parallel = True, 2
# Without bytecode every process would compile PyTorch and JAX again. With a PYTHONPATH the tests
# might not see the wheel.
for variable in ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH"):
    os.environ.pop(variable, None)

ROOT = Path(__file__).parent.resolve()
PYPROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
VERSIONS = nox.project.load_toml(ROOT / "tests/versions.toml")
TESTING = nox.project.dependency_groups(PYPROJECT, "test")
BUILDING = [*PYPROJECT["build-system"]["requires"], "build", "cmake", "ninja"]
NEEDS_KERNELS = {"LOGITKIT_REQUIRE_KERNELS": "1"}
SMOKE = ROOT / "scripts/smoke.py"


def pins(row, *libraries):
    """Requirements for logitkit's own dependencies and these libraries, at one row's versions."""
    names = ["numpy", "array-api-compat", *libraries]
    return [f"{name}=={row[name.partition('[')[0]]}.*" for name in names]


def base(*libraries):
    return [*TESTING, *pins(VERSIONS["default"], *libraries)]


PEERS = base("torch", "jax", "dask[array,distributed]")
PEERS += ["onnx", "onnxruntime", "optax", "scikit-learn", "scipy", "transformers"]
# Several sessions use each of these, as PyTorch takes long to install.
ENVIRONMENTS = {
    "numpy": base(),
    "oldest": [*TESTING, *pins(VERSIONS["versions"]["oldest"])],
    "torch": [*base("torch"), "triton; sys_platform == 'linux'"],
    "jax": base("jax"),
    "strict": [*base(), "array-api-strict"],
    "dask": base("dask[array]"),
    "ndonnx": [*base(), "ndonnx", "onnxruntime"],
    "together": [
        *PEERS,
        *("array-api-strict", "matplotlib", "pandas", "safetensors", "xarray"),
        *("accelerate", "flax", "peft"),
        *("mypy", "pyright[nodejs]"),
    ],
}


def install(session, *arguments, **options):
    session.install("--no-compile", *arguments, **options)  # most modules are never imported


def install_wheel(session, folder):
    (wheel,) = folder.glob("*.whl")
    install(session, "--force-reinstall", "--no-deps", wheel)


def conda_install(session, *specs):
    session.conda_install(*specs, channel="conda-forge", auto_offline=False)


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def build_wheel(session, *settings, python="python", env=None):
    """Build the working tree, compiling only what has changed, and return the wheel's folder."""
    home = Path(session.virtualenv.location)
    folder = emptied(home / "wheel")
    flags = [f"-C{setting}" for setting in (f"build-dir={home / 'build'}", *settings)]
    command = [python, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, *flags]
    session.run(*command, env=NEEDS_KERNELS | (env or {}), silent=True, external=True)
    return folder


def shared(session, name):
    """The Python of `env(name)`."""
    return session.cache_dir.parent / f"env-{name}" / "bin" / "python"


def using(environment, **options):
    """Declare a session that runs in one of ENVIRONMENTS."""
    return nox.session(python=False, requires=[f"env({environment})"], **options)


def take_cores(session):
    """Return this session's share of the cores, and hold its libraries' threads to that."""
    # Under --full, one session runs on long after the others.
    sharing = session.parallel and "--full" not in session.posargs
    cores = max(os.cpu_count() // (nox.options.parallel if sharing else 1), 1)
    if cores == 1:  # Idle OpenMP threads spin, which takes time from the other session.
        session.env["OMP_NUM_THREADS"] = "1"
    return cores


def pytest(session, python, *arguments, backends=(), cover="pairs", **options):
    # Each worker imports and compiles everything again, so there are no more than the cores.
    cores = take_cores(session)
    workers = [f"--numprocesses={min(cores, 8)}", "--dist=worksteal"] if cores > 1 else []
    flags = [*workers, f"--cover={cover}", *(f"--backend={name}" for name in backends)]
    # A keyword may match nothing in one of a session's several runs.
    codes = [0, 5] if "-k" in session.posargs else [0]
    command = [python, "-m", "pytest", "-q", *flags, *arguments, *session.posargs]
    session.run(*command, success_codes=codes, external=True, **options)


def quick_xla(session):
    """XLA's older code generator, which compiles small programs in about half the time."""
    if "--full" in session.posargs:
        return {}
    return {"XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false"}


def files(folder, *names):
    return [path for name in names for path in sorted(ROOT.glob(f"{folder}/test_{name}.py"))]


def kernel_tests():
    """The files that exercise the C++ most."""
    return files("tests", "kernels", "native", "operations", "arrays", "sample", "special_values")


@nox.session(default=False)
def dist(session):
    """The sdist, and from it the one wheel that the other sessions test."""
    install(session, "build")
    folder = emptied(session.cache_dir / "dist")
    session.run("python", "-m", "build", "--outdir", folder, env=NEEDS_KERNELS, silent=True)


@nox.session(default=False, requires=["dist"])
@nox.parametrize("name", list(ENVIRONMENTS), ids=list(ENVIRONMENTS))
def env(session, name):
    """An environment that holds the wheel."""
    install(session, *ENVIRONMENTS[name])
    install_wheel(session, session.cache_dir / "dist")


@nox.session
def lint(session):
    """Ruff, clang-format, and the order of the layers."""
    install(session, "ruff", "clang-format==23.*", "import-linter>=2.18")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    sources = sorted(path for path in ROOT.glob("src/native/**/*") if path.suffix in (".h", ".cpp"))
    session.run("clang-format", "--dry-run", "-Werror", *sources, log=False)
    session.run("lint-imports", "--no-cache", "--no-logo", env={"PYTHONPATH": "src"})


@using("torch")
def triton(session):
    """The suite through the GPU kernels in Triton's interpreter, then their compilation."""
    python, parts = (
        shared(session, "torch"),
        files("tests/gpu", "cupy", "parts", "quick", "sampler", "tiles"),
    )
    pytest(session, python, backends=["triton"], cover="values")
    pytest(session, python, *parts, backends=["triton"])
    pytest(session, python, "tests/gpu", *(f"--ignore={path}" for path in parts))


@using("jax")
def jax(session):
    """The suite on JAX, with 64-bit mode off and on, and no other backend installed."""
    python, backends = shared(session, "jax"), ["jax", "jax-x64"]
    run = functools.partial(pytest, session, python, backends=backends, cover="values")
    # These depend the most on the machine code, so they get the generator that users have.
    numerical = files("tests", "accuracy", "real_sizes", "sample")
    run(*numerical)
    run(*(f"--ignore={path}" for path in numerical), env=quick_xla(session))


@using("together")
def together(session):
    """Every CPU backend in one process: agreement, tools, sharding and the docs."""
    python, backends = shared(session, "together"), ["numpy", "torch", "jax", "strict", "dask"]
    pytest(session, python, "tests/together", backends=backends, cover="values")
    pytest(session, python, "tests/validate", "tests/test_docs.py")
    pytest(session, python, "tests/sharded", "-n0", cover="values", env=quick_xla(session))
    pytest(session, python, "tests/huggingface", "-n0")  # Each worker would import it all again.


@nox.session(requires=["env(torch)"])
def sanitizers(session):
    """The C++ kernels under AddressSanitizer and UBSan."""
    install(session, *BUILDING)
    (wheel,) = build_wheel(session, "cmake.define.LOGITKIT_SANITIZE=ON").glob("*.whl")
    target = emptied(Path(session.virtualenv.location, "sanitized"))
    shutil.unpack_archive(wheel, target, "zip")
    runtimes = [
        session.run("g++", f"-print-file-name={library}", silent=True, external=True).strip()
        for library in ("libasan.so", "libstdc++.so")
    ]
    variables = {
        "PYTHONPATH": str(target),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit
        "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1",
    }
    arguments = [*kernel_tests(), "-k", "not portable", "--capture=sys"]
    python, backends = shared(session, "torch"), ["numpy", "torch"]
    pytest(session, python, *arguments, backends=backends, cover="values", env=variables)


def add_suite(name, cover, default=True):
    def suite(session):
        pytest(session, shared(session, name), backends=[name], cover=cover)

    suite.__doc__ = f"The suite on {name}, with no other backend installed."
    using(name, name=name, default=default)(suite)


# Where a case costs a compilation or a task graph, every value runs, but not every pair.
add_suite("torch", "pairs")
add_suite("dask", "values")
add_suite("numpy", "pairs")
add_suite("strict", "pairs")
add_suite("ndonnx", "values", default=False)


def add_gpu_suite(name, requirements):
    def suite(session):
        tool = shutil.which("nvidia-smi")
        if not (tool and subprocess.run([tool, "-L"], capture_output=True).stdout[:3] == b"GPU"):
            session.skip("not run: no GPU")
        install(session, *requirements)
        install_wheel(session, session.cache_dir / "dist")
        pytest(session, "python", backends=[name])

    suite.__doc__ = f"The suite on {name}, if there is a GPU."
    nox.session(suite, name=name, requires=["dist"])


add_gpu_suite("cupy", [*base(), "cupy-cuda13x"])
add_gpu_suite("torch-cuda", base("torch"))
add_gpu_suite("jax-cuda", base("jax[cuda13]"))


@nox.session(default=False, requires=["dist"])
def transformers(session):
    """The patch on every causal language model that can be made tiny, and in slow trainers."""
    install(session, *base("torch"), "peft", "transformers", "trl")
    install_wheel(session, session.cache_dir / "dist")
    session.run("python", "tests/huggingface/sweep.py")
    tests = [*files("tests/huggingface", "*"), "tests/huggingface/slow_trainers.py"]
    pytest(session, "python", *tests, "-n0", "--full")


@using("together")
def examples(session):
    """Every script in examples/. One that fails shows its output."""
    take_cores(session)
    for example in sorted(ROOT.glob("examples/*.py")):
        session.run(shared(session, "together"), example, silent=True, external=True)


@using("together")
def types(session):
    """Strict mypy on the source; mypy and pyright on the installed package, as a user sees it."""
    python = shared(session, "together")
    session.run(python, "-m", "mypy")
    session.run(python, "-m", "mypy", "tests/typing")
    session.env["PYRIGHT_PYTHON_IGNORE_WARNINGS"] = "1"  # or it asks for its newest release
    session.run(python, "-m", "pyright", "--pythonpath", python, "tests/typing")


@using("oldest")
def oldest(session):
    """The suite on the oldest NumPy and array-api-compat that pyproject.toml allows."""
    pytest(session, shared(session, "oldest"), cover="values")


@nox.session(default=False, requires=["dist"])
def extras(session):
    """The plots and the command's files, on the oldest matplotlib, safetensors and ml_dtypes."""
    row = VERSIONS["versions"]["oldest"] | VERSIONS["extras"]
    install(session, *TESTING, "pandas", "scipy", *pins(row, *VERSIONS["extras"]))
    install_wheel(session, session.cache_dir / "dist")
    without_frameworks = "not (torch or jax or test_check or port_example)"
    arguments = [*files("tests/validate", "plot", "cli"), "-k", without_frameworks]
    # That matplotlib uses names that today's pyparsing deprecates.
    pytest(session, "python", *arguments, "-Wignore::pyparsing.PyparsingDeprecationWarning")


@nox.session(name="oldest-triton", default=False, requires=["dist"])
def oldest_triton(session):
    """Every GPU kernel compiles with the oldest Triton that logitkit accepts. It needs no GPU."""
    install(session, *base("torch"), f"triton=={VERSIONS['triton']['oldest']}.*")
    install_wheel(session, session.cache_dir / "dist")
    pytest(session, "python", "tests/gpu/test_compile.py::test_every_kernel_compiles", "--full")


@nox.session(name="cupy-names")
def cupy_names(session):
    """Each CuPy name and keyword in the source exists in CuPy. It needs no GPU."""
    if sys.platform == "darwin":
        session.skip("not run: CuPy has no macOS build")
    install(session, *pins(VERSIONS["default"]), "cupy-cuda13x")
    session.run("python", "scripts/cupy_names.py")


@nox.session(requires=["dist"], reuse_venv=False)
def packaging(session):
    """Each way to install works outside the checkout. The wheel shows that the sdist compiles."""
    (wheel,), (sdist,) = (session.cache_dir.glob(f"dist/*.{kind}") for kind in ("whl", "tar.gz"))
    no_compiler = {"CC": os.devnull, "CXX": os.devnull}
    from_git = ({}, "cpu-") if "--full" in session.posargs else (no_compiler, "definitions")
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        for source, variables, code_path in [
            (wheel, {}, "cpu-"),
            (sdist, no_compiler, "definitions"),
            (f"git+{ROOT.as_uri()}", *from_git),
        ]:
            install(session, "--no-cache-dir", source, env=variables)
            session.run("python", SMOKE, code_path)
            session.run("logitkit", "--help", silent=True)
            session.run("pip", "uninstall", "--yes", "logitkit", silent=True)
        # A release must fail where a user's install would go on without the kernels.
        command = ["pip", "wheel", "--no-cache-dir", "--no-deps", sdist]
        output = session.run(
            *command, env=no_compiler | NEEDS_KERNELS, success_codes=[1], silent=True
        )
        assert "CMake configuration failed" in output, output


@nox.session
def docs(session):
    """The manual builds with no warning."""
    install(session, "mkdocs-material", "mkdocstrings[python]", "ruff")
    session.run("mkdocs", "build", "--strict")


@nox.session(default=False, requires=["dist"], allow_parallel=False)
def bench(session):
    """Time logitkit beside its peers. Arguments after -- go to `python -m benchmarks`."""
    install(session, *PEERS)
    install_wheel(session, session.cache_dir / "dist")
    session.run("python", "-m", "benchmarks", *(session.posargs or ["grid", "--quick"]))


# The rest take other Pythons, compilers and CPU builds of PyTorch from conda-forge.
CONDA = {"default": False, "venv_backend": "micromamba"}
STABLE_ABI = VERSIONS["wheel"]["python"]


@nox.session(python=STABLE_ABI, **CONDA)
def manylinux(session):
    """Build and repair the stable-ABI Linux wheel, with the release's compiler, glibc and flags."""
    conda_install(session, "gxx_linux-64=14", "sysroot_linux-64=2.28")
    install(session, *BUILDING, "auditwheel", "patchelf", "abi3audit")
    variables = PYPROJECT["tool"]["cibuildwheel"]["linux"]["environment"]
    folder = build_wheel(session, env=variables | {"CXX": "x86_64-conda-linux-gnu-g++"})
    repaired = emptied(session.cache_dir / "manylinux")
    flags = ["--plat=manylinux_2_28_x86_64", "--wheel-dir", repaired]
    session.run("auditwheel", "repair", *flags, *folder.glob("*.whl"), silent=True)
    session.run("abi3audit", "--strict", *repaired.glob("*-abi3-*.whl"))


@nox.session(python=STABLE_ABI, requires=["manylinux"], **CONDA)
def wheel(session):
    """The suite on the repaired wheel, in a process that has loaded GCC 8's libstdc++."""
    conda_install(session, "libstdcxx-ng=8")
    install(session, *TESTING, *pins(VERSIONS["wheel"]))
    install_wheel(session, session.cache_dir / "manylinux")
    library = Path(session.virtualenv.location, "lib/libstdc++.so.6").resolve()
    assert library.name == "libstdc++.so.6.0.25", library
    session.env["LD_PRELOAD"] = str(library)
    session.run("python", SMOKE, "cpu-")
    pytest(session, "python", cover="values")


ROWS = [
    nox.param(row["python"].replace("t", "=*_cp314t"), row, id=name)
    for name, row in VERSIONS["versions"].items()
]


@nox.session(requires=["manylinux"], **CONDA)
@nox.parametrize(("python", "row"), ROWS)
def versions(session, row):
    """The suite on the oldest and the newest of everything, and on free-threaded Python."""
    if "torch" in row:  # PyPI's build would bring gigabytes of CUDA
        conda_install(session, f"pytorch-cpu={row['torch']}")
    from_pypi = [name for name in ("jax", "dask[array]") if name.partition("[")[0] in row]
    install(session, *TESTING, *pins(row, *from_pypi))
    if row["python"].endswith("t") or row["python"] < STABLE_ABI:
        install(session, *BUILDING)
        install_wheel(session, build_wheel(session))
    else:
        install_wheel(session, session.cache_dir / "manylinux")
    session.run("python", SMOKE, "cpu-")

    runs = [([], ["numpy"])]
    for name, split in {"torch": "dtensor", "jax": "jax", "dask": "dask"}.items():
        if name in row:
            runs.append(([], ["jax", "jax-x64"] if name == "jax" else [name]))
            runs.append(([*files("tests/sharded", f"*{split}*"), "-n0"], []))
    failures = 0
    for arguments, backends in runs:  # one library's failure must not hide another's
        try:
            pytest(session, "python", *arguments, backends=backends, cover="values")
        except nox.command.CommandFailed:
            failures += 1
    if failures:
        session.error(f"{failures} of {len(runs)} runs failed")


@nox.session(default=False)
def clang(session):
    """The kernels' tests on a build by Clang. Needs clang++."""
    install(session, *base(), *BUILDING)
    install_wheel(session, build_wheel(session, env={"CXX": "clang++"}))
    session.run("python", SMOKE, "cpu-")
    pytest(session, "python", *kernel_tests(), "-k", "not portable")


@nox.session(default=False)
def aarch64(session):
    """The kernels' tests on a cross-build, under qemu. Needs qemu-user and g++ for aarch64."""
    install(session, "cmake", "ninja")  # these and the compiler run at full speed, on the host
    prefix, version = Path(session.virtualenv.location, "target"), "3.13"
    if not prefix.exists():
        flags = ["--yes", "--channel=conda-forge", "--platform=linux-aarch64", "--prefix", prefix]
        session.run("micromamba", "create", *flags, f"python={version}", external=True, silent=True)
        packages = prefix / f"lib/python{version}/site-packages"
        flags = [f"--python-version={version}", "--only-binary=:all:", "--target", packages]
        flags += [f"--platform=manylinux_2_{minor}_aarch64" for minor in (17, 28)]
        install(session, *flags, *base(), *PYPROJECT["build-system"]["requires"], "build")

    # -0 makes this script sys.executable, so that child processes are emulated too.
    python = prefix / "bin/emulated"
    python.write_text(
        '#!/bin/sh\nexec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "$0" '
        f'{shlex.quote(str(prefix / "bin/python"))} "$@"\n'
    )
    python.chmod(0o755)
    cross = ["cmake.define.CMAKE_SYSTEM_NAME=Linux", "cmake.define.CMAKE_SYSTEM_PROCESSOR=aarch64"]
    folder = build_wheel(session, *cross, python=python, env={"CXX": "aarch64-linux-gnu-g++"})
    target = emptied(prefix / "logitkit")
    shutil.unpack_archive(*folder.glob("*.whl"), target, "zip")
    session.env["PYTHONPATH"] = str(target)
    session.run(python, SMOKE, "cpu-", external=True)
    # qemu 7 fails an assertion of its own when a forked child starts a thread.
    pytest(session, python, *kernel_tests(), "-k", "not portable and not fork", cover="values")


@nox.session(**CONDA)
def workflows(session):
    """The workflows pass actionlint, and cibuildwheel accepts its configuration."""
    conda_install(session, "actionlint")
    install(session, "cibuildwheel")
    session.run("actionlint", *ROOT.glob(".github/workflows/*.yml"))
    for platform in ("linux", "macos"):
        session.run("cibuildwheel", "--print-build-identifiers", f"--platform={platform}")
