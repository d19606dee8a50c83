"""CPU tensors against eager and compiled PyTorch."""

from functools import partial

import torch
from torch import nn

from benchmarks import contenders as c
from benchmarks import inputs
from benchmarks import targets as t
from benchmarks.contenders import BACKWARD, COMPILED, EAGER, LOSS
from benchmarks.harness import FLOOR, OURS, close, race
from benchmarks.inputs import LARGE, MEDIUM, SHORT_ROWS, shrunk, title
from benchmarks.report import Case, Row, Table

LEAN = t.Target(
    "memory ≤ 60%",
    lambda found, ours: (
        found.memory[ours] + found.logits_bytes <= 0.6 * (found.memory[EAGER] + found.logits_bytes)
    ),
)
CASES = [
    *[
        (BACKWARD, shape, Row([t.faster(3, EAGER), LEAN], [t.faster(3, COMPILED)]))
        for shape in LARGE
    ],
    *[
        (work, shape, Row([t.faster(target, EAGER)], [t.faster(stretch, EAGER)]))
        for work in ["softmax", "log_softmax"]
        for shapes, target, stretch in [(LARGE, 1.8, 3), ([MEDIUM, SHORT_ROWS], 1.2, 2)]
        for shape in shapes
    ],
    *[
        (work, (64, 10), Row([t.within(2, EAGER)], [t.faster(1, EAGER)]))
        for work in ["softmax", BACKWARD]
    ],
]


def against_pytorch(work, shape, dtype, with_compiled):
    x = torch.from_numpy(inputs.normal(shape)).to(getattr(torch, dtype))
    y = torch.from_numpy(inputs.labels(*shape))
    calls = {
        OURS: c.torch_call(c.LOGITKIT, work, x, y),
        EAGER: c.torch_call(c.TORCH, work, x, y),
        FLOOR: c.floor(work, x.nbytes),
    }
    if with_compiled:
        calls[COMPILED] = c.torch_call(c.TORCH, work, x, y, wrap=c.compiled)
    return race(calls, close(inputs.TOLERANCE[dtype]), x.nbytes)


def training_step(loss, tokens, features, classes):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(features, features), nn.GELU(), nn.Linear(features, classes))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x = torch.from_numpy(inputs.normal((tokens, features)))
    y = torch.from_numpy(inputs.labels(tokens, classes))

    def step():
        optimizer.zero_grad()
        value = loss(model(x), y)
        value.backward()
        optimizer.step()
        return value.detach(), model[0].weight.grad

    return step


def training(shape):
    losses = {OURS: c.LOGITKIT[LOSS], EAGER: c.TORCH[LOSS]}
    calls = {name: training_step(loss, *shape) for name, loss in losses.items()}
    return race(calls, close(inputs.TOLERANCE["float32"]))


def tables(shrink):
    memory = {"PyTorch's": t.memory_of(EAGER)}
    for dtype in ["float32", "bfloat16"]:
        cases = []
        for work, shape, row in CASES:
            size = shrunk(shape, shrink)
            measure = partial(against_pytorch, work, size, dtype, LEAN in row.targets)
            cases.append(Case(title(work, size), measure, [row]))
        yield Table(
            f"{dtype} CPU tensors",
            "The memory target is a share of eager PyTorch's peak, counting the logits in both.",
            t.speedups(EAGER, COMPILED) | t.FLOOR_AND_MEMORY | memory,
            cases,
        )
    shapes = [shrunk(shape, shrink) for shape in inputs.TRAINING]
    yield Table(
        "A PyTorch training step",
        inputs.TRAINING_METHOD,
        t.speedups(EAGER) | {"Peak memory": t.memory_of()} | memory,
        [Case(title("step", s), partial(training, s), [Row([t.faster(1, EAGER)])]) for s in shapes],
    )
