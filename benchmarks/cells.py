"""A cell is one case on one interface, shape and dtype, with or without gradients."""

import math
import time
from dataclasses import dataclass
from functools import cache, partial

import logitkit as lk
from benchmarks import frameworks
from benchmarks.cases import CASES, Case
from benchmarks.checks import check_for
from benchmarks.harness import OURS, PLAIN, Measurements, race
from benchmarks.shapes import Shape

# PyTorch has no batching rule for some step of the plain code.
NOT_MAPPED = {
    "cross_entropy:class_weight+label_smoothing",
    "apply_penalties:presence+frequency",
    *(name for name, case in CASES.items() if "min_p" in case.options),
}


@dataclass(frozen=True)
class Cell:
    case: Case
    interface: str
    shape: Shape
    dtype: str = "float32"
    gradient: bool = False
    device: str = "cpu"

    @property
    def exists(self):
        case, interface, shape = self.case, self.interface, self.shape
        if self.gradient and (interface in ("numpy", "cupy") or not case.differentiable_results):
            return False
        if interface == "func" and not self.gradient:
            return False
        if interface == "vmap" and (shape.axis == 0 or case.is_head or case.name in NOT_MAPPED):
            return False
        if case.function == "fit_temperature":  # It gives a float, and needs a few mistakes.
            return interface in ("numpy", "torch") and math.prod(shape.batch) >= 16
        return not case.is_head or (len(shape.dims) == 2 and shape.axis == -1)

    @property
    def labels(self):
        return {
            "Case": self.case.name,
            "Interface": self.interface + " + grad" * (self.gradient and self.interface != "func"),
            "Shape": str(self.shape),
            "dtype": self.dtype,
        }

    @property
    def framework(self):
        return frameworks.load(self.interface, self.device)

    def bind(self, function):
        return self.framework.bind(function, self.case, self.shape, self.dtype, self.gradient)

    def ours(self, wrap=lambda function: function):
        return self.bind(wrap(getattr(lk, self.case.function)))

    def plain(self, wrap=lambda function: function):
        return self.bind(wrap(self.framework.plain_function(self.case.function, self.dtype)))

    def check(self):
        return check_for(self.framework, self.case, self.shape, self.dtype)

    def measure(self, budget, peers=None):
        """`peers` maps more contenders' names to functions from this cell to a call."""
        builders = {OURS: self.ours, PLAIN: self.plain}
        builders |= {name: partial(peer, self) for name, peer in (peers or {}).items()}
        try:
            self.framework.begin_cell()
            check = self.check()
        except Exception as error:
            found = Measurements()
            found.fail("the setting up", error)
            return found
        return race(builders, check, self.framework, budget)


@cache
def _warm_up(interface, device):
    cell = Cell(CASES["softmax"], interface, Shape((512, 1000)), device=device)
    calls, deadline = (cell.ours(), cell.plain()), time.perf_counter() + 1
    while time.perf_counter() < deadline:
        for call in calls:
            cell.framework.time(call)


def warm_up(cell):
    """In a new thread pool, threads can share a core for a second, and calls then crawl."""
    is_torch = frameworks.INTERFACES[cell.interface][0] == "torch"
    _warm_up("torch" if is_torch else cell.interface, cell.device)
