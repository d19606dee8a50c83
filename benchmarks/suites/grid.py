"""Every function and option against the plain code, by interface, shape and dtype."""

import contextlib
import itertools
import os

import logitkit as lk
from benchmarks import options, shapes
from benchmarks.cases import CASES
from benchmarks.cells import Cell, warm_up
from benchmarks.checks import TOLERANCE
from benchmarks.frameworks import INTERFACES
from benchmarks.peers import PEERS, peers_for
from benchmarks.shapes import Shape

METHOD = """Plain is what a user of that framework would write. A speed-up is the other's time over
ours, from the medians of interleaved rounds, so above 1x is faster. Memory is the peak beyond the
inputs; JAX's is from XLA's analysis. `@` names the class axis where it is not the last. The floor
reads each input once and writes each result once."""
LARGE = 10**6  # Entries. Smaller cells face no other peers.
ROW_FUNCTIONS = ["softmax", "cross_entropy", "entropy", "kl_divergence"]


def add_arguments(parser):
    options.add_case_filter(parser)
    parser.add_argument("--interface", nargs="+", choices=list(INTERFACES))
    parser.add_argument(
        "--shape",
        nargs="+",
        help=f"{', '.join(shapes.NAMED)}, drawn, or lengths and an axis such as 8x21x64@1",
    )
    options.add_filter(parser, "--dtype", TOLERANCE)
    options.add_filter(parser, "--gradient", ["no", "yes"])
    parser.add_argument("--seed", type=int, default=0, help="chooses the drawn shapes")
    parser.add_argument("--quick", action="store_true", help="a few cells of every case")
    parser.add_argument("--portable", action="store_true", help="the definitions, with no kernel")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--peers", nargs="+", choices=list(PEERS), default=[], help="more, on large shapes"
    )
    options.add_budget(parser, 0.1)


def is_quick(cell):
    """Every case on the three main interfaces, and the commonest on the rest and on more shapes."""
    usual, tiny, long = map(Shape.parse, ["classifier", "tiny", "vocabulary"])
    if cell.device == "cuda":
        usual, tiny, long = map(Shape.parse, ["gpu-long", "gpu-short", "gpu-long"])
    name, main = cell.case.name, cell.interface in ("numpy", "cupy", "torch", "jax")
    has_gradient = cell.case.differentiable_results and cell.interface not in ("numpy", "cupy")
    if cell.gradient != bool(has_gradient):
        return False
    if cell.dtype == "bfloat16":
        return name in ROW_FUNCTIONS and cell.shape == long and cell.interface in ("torch", "jax")
    if cell.shape == usual:
        return main or name in (ROW_FUNCTIONS[:2] if cell.interface == "compile" else ROW_FUNCTIONS)
    if cell.shape == Shape.parse("foreground"):
        return name == "cross_entropy:ignore_index+class_weight" and cell.interface == "torch"
    if cell.shape in (tiny, long):
        return main and name in [*ROW_FUNCTIONS, "sample"]
    return name == "softmax" and cell.interface in ("numpy", "torch")


def cells(arguments):
    on_cpu = arguments.device == "cpu"
    names = arguments.shape or ([*shapes.ON_CPU, "drawn"] if on_cpu else shapes.ON_GPU)
    sizes = [
        shape
        for name in names
        for shape in (shapes.drawn(arguments.seed) if name == "drawn" else [Shape.parse(name)])
    ]
    # JAX goes last on a card, since it never hands memory back.
    default = (
        [name for name in INTERFACES if name != "cupy"] if on_cpu else ["torch", "cupy", "jax"]
    )
    chosen = [case for name, case in CASES.items() if options.matches(name, arguments.case)]
    everything = (
        Cell(case, interface, shape, dtype, gradient == "yes", arguments.device)
        for interface, shape, dtype, case, gradient in itertools.product(
            arguments.interface or default, sizes, arguments.dtype, chosen, arguments.gradient
        )
        if interface != ("cupy" if on_cpu else "numpy")
    )
    return [cell for cell in everything if cell.exists and (is_quick(cell) or not arguments.quick)]


def jobs(arguments):
    if arguments.device == "cuda":
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def measure(cell):
        warm_up(cell)  # This also imports the framework, as `portable()` needs.
        peers = peers_for(cell, arguments.peers if cell.shape.size >= LARGE else [])
        with lk.portable() if arguments.portable else contextlib.nullcontext():
            return cell.measure(arguments.budget, peers)

    return [(cell.labels, lambda cell=cell: measure(cell)) for cell in cells(arguments)]
