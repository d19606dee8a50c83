"""Runs each test that takes `backend` on every `--backend`, on both code paths."""

import gc
import itertools
import os
import sys

import hypothesis
import pytest

pytest.register_assert_rewrite("harness")

import harness  # noqa: E402
import selection  # noqa: E402

pytest_plugins = ["pytester"]

# Tracing makes millions of objects, which Python would search for cycles again and again.
gc.set_threshold(100_000)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# These need more than one backend's packages, so they run only when named on the command line.
collect_ignore = ["gpu", "huggingface", "sharded", "together", "validate", "test_docs.py"]
collect_ignore += ["typing"]  # for the type checkers
BACKENDS = pytest.StashKey[list[harness.Backend]]()
FINISHED = itertools.count(1)


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=list(harness.LOADERS),
        help="array library to test; repeat it for several (default: numpy)",
    )
    parser.addoption(
        "--cover",
        choices=[*selection.STRENGTHS, "all"],
        default="pairs",
        help="of each test's parameters, run every value, every pair (default) or every case",
    )
    parser.addoption("--full", action="store_true", help="every case, and draws at full size")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*features): only on backends with these features")
    config.addinivalue_line("markers", "large: big input, too slow for Triton's interpreter")
    config.addinivalue_line("markers", "pinned: every case runs, whatever --cover says")
    config.addinivalue_line("markers", "costly: every value runs, but not every pair")
    names = list(dict.fromkeys(config.getoption("--backend") or ["numpy"]))
    if "triton" in names:
        if "torch" in names:
            raise pytest.UsageError("triton takes over CPU tensors: run it apart from torch")
        os.environ.update(TRITON_INTERPRET="1", LOGITKIT_TRITON="1")
    # The GPU libraries and pytest's workers share one card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    if hasattr(config, "cache"):  # workers and later runs reuse what XLA has compiled
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.cache.mkdir("jax")))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    backends = [backend for name in names for backend in harness.load(name)]
    if config.getoption("--cover") == "values" and not config.getoption("--full"):
        backends = [backend for backend in backends if str(backend) != "jax-x64-portable"]
    config.stash[BACKENDS] = backends


def pytest_report_header(config):
    return "backends: " + ", ".join(map(str, config.stash[BACKENDS]))


def pytest_ignore_collect(collection_path, config):
    """Leave test_torch_*.py and the like unimported unless their library was asked for."""
    absent = {"torch", "jax", "strict"} - {backend.library for backend in config.stash[BACKENDS]}
    return any(collection_path.name.startswith(f"test_{name}_") for name in absent) or None


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", metafunc.config.stash[BACKENDS], ids=str, indirect=True)


@pytest.hookimpl(trylast=True)  # after -k, so that what it leaves is covered too
def pytest_collection_modifyitems(config, items):
    """Deselect what does not exist on a backend, such as gradients on NumPy, then thin the rest."""

    def applies(item):
        needs = {feature for mark in item.iter_markers("needs") for feature in mark.args}
        assert needs <= harness.FEATURES, f"{item.nodeid} needs an unknown feature: {needs}"
        if item.get_closest_marker("large"):
            needs.add("large")
        own = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        return any(needs <= b.features for b in ([own] if own else config.stash[BACKENDS]))

    possible, cover = list(filter(applies, items)), config.getoption("--cover")
    if cover == "all" or config.getoption("--full"):
        kept = set(possible)
    else:
        kept = selection.select(possible, selection.STRENGTHS[cover])
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_runtest_setup(item):
    # Optimising machine code takes half of a small JAX test's time. XLA's own passes still run.
    if "jax" in sys.modules:
        marked = item.get_closest_marker("large") or item.get_closest_marker("pinned")
        optimised = marked or item.config.getoption("--full")
        sys.modules["jax"].config.update("jax_disable_most_optimizations", not optimised)


def pytest_runtest_teardown():
    # JAX keeps every program mapped, and XLA crashes at Linux's limit of 65,530 memory maps.
    if next(FINISHED) % 400 == 0 and "jax" in sys.modules:
        sys.modules["jax"].clear_caches()


@pytest.fixture
def backend(request):
    with request.param.active():
        yield request.param


@pytest.fixture
def backends(request):
    """Every backend and path of this run; enter `active()` before using one."""
    return request.config.stash[BACKENDS]
