"""One step of generation on a large vocabulary: penalties, the draw and top log-probabilities."""

import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import inputs, llama, options
from benchmarks.cases import Case
from benchmarks.cells import Cell, warm_up
from benchmarks.harness import FLOOR
from benchmarks.shapes import VOCABULARY, Shape

METHOD = """float32, at temperature 1 unless greedy. Plain is the framework's own code: `argmax` for
greedy, `log_softmax` and `topk` for top log-probabilities, and Transformers' processors for
tensors. The history has 2,048 tokens, and the floor is one copy of the logits. llama.cpp's time
includes filling its array of candidates. Every draw is checked against the filters."""


def zipf(shape):
    """Probabilities that fall as a power of their rank, as a language model's roughly do."""
    row = -1.5 * np.log(np.arange(1, shape.classes + 1, dtype=np.float32))
    return np.random.default_rng(0).permuted(np.broadcast_to(row, shape.dims), axis=-1).copy()


def ascending(shape):
    """Each entry beats all before it, which is the worst order for a running top-k."""
    return np.tile(np.linspace(0, 1, shape.classes, dtype=np.float32), (*shape.batch, 1))


LOGITS = {
    "zipf": zipf,
    "flat": lambda shape: inputs.normal(shape.dims, 0.1),
    "equal": lambda shape: np.zeros(shape.dims, np.float32),
    "ascending": ascending,
}
# Name, function, further arguments, options, and the numbers of rows.
WORKS = [
    ("top_k+top_p+min_p", "sample", (), {"top_k": 40, "top_p": 0.95, "min_p": 0.05}, [1, 32]),
    ("min_p", "sample", (), {"min_p": 0.05}, [1, 32]),
    ("top_p", "sample", (), {"top_p": 0.9}, [1, 32]),
    ("greedy", "sample", (), {"temperature": 0.0}, [1, 32]),
    ("", "top_log_probs", (20,), {}, [32]),
    (
        "",
        "apply_penalties",
        (inputs.HISTORY,),
        {"repetition": 1.3, "presence": 0.5, "frequency": 0.2},
        [32],
    ),
]


def add_arguments(parser):
    options.add_case_filter(parser)
    options.add_filter(parser, "--interface", ["numpy", "torch", "jax"])
    options.add_filter(parser, "--logits", LOGITS, default=["zipf"])
    parser.add_argument("--rows", nargs="+", type=int, help="instead of each case's own")
    parser.add_argument("--classes", type=int, default=VOCABULARY)
    parser.add_argument("--llama", type=Path, metavar="PATH", help="libllama.so, as another peer")
    options.add_budget(parser, 0.3)


def copy(cell):
    return cell.case.arguments[0].make(cell.shape).copy


def transformers(cell):
    call = replace(cell, interface="torch").plain()
    return lambda: call().numpy()


def llama_cpp(path, cell):
    filters = {key: value for key, value in cell.case.options.items() if key != "seed"}
    return llama.sampler(path, cell.case.arguments[0].make(cell.shape)[0], **filters)


def measure(cell, arguments):
    peers = {}
    filters = cell.case.function == "sample" and "temperature" not in cell.case.options
    if filters and arguments.llama and cell.shape.batch == (1,):
        peers["llama.cpp"] = partial(llama_cpp, arguments.llama)
    if filters and cell.interface == "jax":
        peers["Transformers"] = transformers
    if cell.case.function == "apply_penalties":
        peers[FLOOR] = copy
    warm_up(cell)
    return cell.measure(arguments.budget, peers)


def jobs(arguments):
    for interface, kind, work in itertools.product(arguments.interface, arguments.logits, WORKS):
        variant, function, more, settings, batches = work
        if function == "sample":
            settings = settings | {"seed": inputs.SEED}
        case = Case(function, (inputs.Input(LOGITS[kind]), *more), settings, variant)
        # Sorting makes JAX's own code take seconds, so by default it runs one case.
        if interface == "jax" and arguments.case == ["*"]:
            batches = [32] * (variant == "top_p")
        if batches and options.matches(case.name, arguments.case):
            for rows in arguments.rows or batches:
                cell = Cell(case, interface, Shape((rows, arguments.classes)))
                yield cell.labels | {"Logits": kind}, partial(measure, cell, arguments)
