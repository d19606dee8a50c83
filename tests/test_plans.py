"""A call that finds its plan gives the bits, or the error, that the ordinary path gives."""

import concurrent.futures
import gc
import inspect
import sys
import weakref

import numpy as np
import pytest
from harness import f32, normal

import logitkit as lk
from logitkit._api import planned
from logitkit._backends import backend_of

pytestmark = pytest.mark.needs("default", "strides")  # The libraries whose memory kernels read.

NUMBERS = [0.25, 0.5, 0.999, 1.5, 3.0, 1.0, 0.0, 1, 2, 1e-40, 1e30, -0.5, float("nan")]


class Case:
    """Random arguments. A `kind` seeds their types and shapes, and `rng` their sizes and values."""

    def __init__(self, backend, kind, rng):
        self.backend, self.kind, self.rng = backend, np.random.default_rng(kind), rng
        rank = self.kind.integers(1, 5)
        self.axis = int(self.kind.integers(-rank, rank))
        sizes = [0, 1, 2, 3, 4, 5, 7] if rng.random() < 0.2 else [2, 3, 4]
        self.shape = tuple(rng.choice(sizes, rank).tolist())
        self.classes, self.batch = self.shape[self.axis], np.delete(self.shape, self.axis).tolist()
        self.dtype = self.kind.choice(["float32", "float32", "float16", "float64"])

    def array(self, values, dtype=None):
        """In any of three layouts."""
        values, layout = np.asarray(values, dtype or self.dtype), self.rng.integers(3)
        if layout == 0 or not values.ndim:
            return self.backend.asarray(values)
        if layout == 1:
            return self.backend.asarray(np.repeat(values, 2, -1))[..., ::2]
        return self.backend.asarray(np.ascontiguousarray(values.swapaxes(0, -1))).swapaxes(0, -1)

    def spoiled(self, values, *bad):
        values = np.array(values)
        if values.size and self.rng.random() < 0.1:
            values.flat[self.rng.integers(values.size)] = self.rng.choice(bad)
        return values

    def logits(self):
        return self.array(self.spoiled(self.rng.normal(size=self.shape), np.nan, np.inf, -np.inf))

    def setting(self, shapes=None):
        if self.kind.random() < 0.4:
            return NUMBERS[self.rng.integers(5 if self.rng.random() < 0.7 else len(NUMBERS))]
        shapes = shapes or [self.batch, np.insert(self.batch, self.axis % len(self.shape), 1), ()]
        shape = np.intp(shapes[self.kind.integers(len(shapes))])
        values = self.spoiled(self.rng.uniform(0.1, 0.9, shape), 0, -1, 2, np.nan)
        return self.array(values, self.kind.choice(["float32", "float32", "float64"]))

    def indices(self, count=None):
        at = self.axis % len(self.shape)
        shape = self.batch if count is None else [*self.batch[:at], count, *self.batch[at:]]
        values = self.rng.integers(max(self.classes, 1), size=shape)
        return self.array(self.spoiled(values, -100, -1, 9), "int64")

    def probabilities(self):
        values = self.rng.uniform(0.1, 1, self.shape)
        return self.array(self.spoiled(values / values.sum(self.axis, keepdims=True), 2, -1))

    def options(self, *names, **more):
        entries = [self.shape, self.shape[-1:]]
        makers = {
            "where": lambda: self.array(
                self.rng.random(entries[self.kind.integers(2)]) < 0.8,
                self.kind.choice(["bool", "int64"]),
            ),
            "class_weight": lambda: self.array(self.spoiled(self.rng.random(self.classes), 0, -1)),
            "reduction": lambda: str(self.kind.choice(["mean", "sum", "none"])),
            "top_k": lambda: int(self.rng.integers(5)),
            **more,
        }
        chosen = [name for name in names if self.kind.random() < 0.4]
        return {name: makers.get(name, self.setting)() for name in chosen}


ROWS = ("temperature", "where")
LOSS = (*ROWS, "reduction", "class_weight", "sample_weight", "label_smoothing", "z_loss")
FILTERS = (*ROWS, "top_k", "top_p", "min_p")


def along(case, *names, **more):
    return {"axis": case.axis, **case.options(*names, **more)}


def binary(case):
    def weight():
        return case.setting([case.shape, case.shape[-1:]])

    names = "reduction", "sample_weight", "pos_weight"
    return [case.probabilities()], case.options(*names, sample_weight=weight, pos_weight=weight)


def sample(case):
    stream = {"seed": int(case.rng.choice([0, 1, 5, 2**40])), "step": int(case.rng.integers(9))}
    return [], along(case, *FILTERS, "num_samples", num_samples=lambda: 3) | stream


# A function, and what gives its other arguments.
CALLS = {
    "softmax": (lk.softmax, lambda c: ([c.axis], c.options(*ROWS))),
    "log_softmax": (lk.log_softmax, lambda c: ([], along(c, *ROWS))),
    "logsumexp": (
        lk.logsumexp,
        lambda c: (
            [],
            along(c, "where", "weights", weights=c.logits)
            | {name: True for name in ("keepdims", "return_sign") if c.kind.random() < 0.3},
        ),
    ),
    "label_loss": (lk.cross_entropy, lambda c: ([c.indices()], along(c, *LOSS))),
    "soft_loss": (lk.cross_entropy, lambda c: ([c.probabilities()], along(c, *LOSS))),
    "binary_loss": (lk.binary_cross_entropy, binary),
    "log_prob": (lk.log_prob, lambda c: ([c.indices()], along(c, *ROWS))),
    "several": (lk.log_prob, lambda c: ([c.indices(c.rng.integers(4))], along(c, *ROWS))),
    "entropy": (lk.entropy, lambda c: ([], along(c, *ROWS))),
    "kl": (lk.kl_divergence, lambda c: ([c.logits()], along(c, *ROWS))),
    "filter": (lk.filter_logits, lambda c: ([], along(c, *FILTERS))),
    "sample": (lk.sample, sample),
    "top": (lk.top_log_probs, lambda c: ([int(c.rng.integers(4))], along(c, *ROWS))),
    "penalties": (
        lk.apply_penalties,
        lambda c: ([c.indices(3)], along(c, "repetition", "presence", "frequency")),
    ),
}


def outcome(backend, function, args, kwargs, leaves):
    """All that a caller can see of a call: its error, or each result and gradient."""
    try:
        result = function(*args, **kwargs)
    except (TypeError, ValueError) as error:
        assert error.__context__ is None  # noqa: PT017
        return type(error), str(error)
    parts = list(result) if isinstance(result, tuple) else [result]
    seen = [type(result), *[(type(p), getattr(p, "requires_grad", None)) for p in parts]]
    if leaves and parts[0].requires_grad:
        upstream = backend.asarray(normal(*parts[0].shape)).to(parts[0].dtype)
        parts += backend.xp.autograd.grad(parts[0], leaves, upstream, materialize_grads=True)
    arrays = [backend.to_numpy(part) for part in parts]
    seen += [a.flags.c_contiguous for a in arrays]
    return seen, [(a.dtype, a.shape, np.where(a == a, a, np.nan).tobytes()) for a in arrays]


@pytest.fixture
def misses(monkeypatch):
    """The keys of the calls that found no plan."""
    keys, record = [], planned._Cache.record
    monkeypatch.setattr(planned._Cache, "record", lambda *a: keys.append(a[2]) or record(*a))
    planned.forget_plans()
    return keys


def unplanned(function):
    def call(*args, **kwargs):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(planned, "_key", lambda *_: None)
            return function(*args, **kwargs)

    return call


@pytest.mark.parametrize("name", CALLS)
def test_hits_agree_with_misses(backend, name, misses, request):
    (function, make), rng = CALLS[name], np.random.default_rng(0)
    kinds, repeats = (12, 20) if backend.has("quick") else (3, 2)
    kinds, hits = kinds * (10 if request.config.getoption("--full") else 1), 0
    for kind in np.repeat(range(kinds), repeats):
        case = Case(backend, kind, rng if backend.has("quick") else np.random.default_rng(kind))
        case.rng = rng
        x, (args, kwargs) = case.logits(), make(case)
        leaves = []
        if backend.has("grad") and rng.random() < 0.6:
            floats = [a for a in (x, *args, *kwargs.values()) if hasattr(a, "is_floating_point")]
            leaves = [x] if rng.random() < 0.7 else [a for a in floats if a.is_floating_point()]
            leaves = [leaf.requires_grad_() for leaf in leaves]
        expected = outcome(backend, unplanned(function), (x, *args), kwargs, leaves)
        for _ in range(2):  # The first may find the plan of an earlier case.
            before = len(misses)
            found = outcome(backend, function, (x, *args), kwargs, leaves)
            assert found == expected, (kind, case.shape, kwargs)
            hits += len(misses) == before
    assert hits


def test_new_sizes_and_temperatures_share_one_plan(backend, misses):
    for rows in range(2, 7):
        x = backend.asarray(normal(rows, 9))
        lk.cross_entropy(x, backend.asarray(np.zeros(rows, np.int64)), temperature=rows / 10)
    assert len(misses) == 1


def test_a_flag_is_ordered_among_the_sizes(backend):
    """k is checked against the length of the rows."""
    arrays = [backend.asarray(normal(length)) for length in (2, 3, 4, 5)]
    keys = [planned._key(backend_of(x), (), (x, 3), {}, ()) for x in arrays]
    assert [keys.index(key) for key in keys] == [0, 1, 2, 2]


def test_portable_uses_no_plan_and_makes_none(backend, misses, monkeypatch):
    x = backend.asarray(normal(4, 5))
    lk.softmax(x)
    monkeypatch.setattr(planned, "_key", None)
    with lk.portable():
        lk.softmax(x)
    assert len(misses) == 1


def test_the_cache_is_bounded(backend, misses, monkeypatch):
    monkeypatch.setattr(planned, "MOST_PLANS", 4)
    x, labels = backend.asarray(normal(2, 5)), backend.asarray([0, 1])
    for index in range(10):
        lk.cross_entropy(x, labels, ignore_index=-index - 1)
    assert len(misses) == 10
    assert 0 < sum(map(len, planned._CACHES)) <= 4


def test_a_plan_keeps_no_array_alive(backend, misses):
    arrays = [backend.asarray(a) for a in (normal(4, 5), [0, 1, 2, 3], f32([1, 2, 3, 4]))]
    if backend.has("grad"):
        arrays[0].requires_grad_()
    gc.disable()
    try:
        for _ in range(2):
            arrays.append(lk.cross_entropy(*arrays[:2], temperature=arrays[2], reduction="none"))
        references = list(map(weakref.ref, arrays))
        arrays.clear()
        assert [reference() for reference in references] == [None] * 5
    finally:
        gc.enable()
    assert len(misses) == 1


@pytest.mark.needs("quick")
def test_threads_share_the_cache_while_it_overflows(backend, misses, monkeypatch):
    monkeypatch.setattr(planned, "MOST_PLANS", 3)
    x, labels = backend.asarray(normal(6, 7)), backend.asarray(np.arange(6))

    def loss(index):
        return float(
            lk.cross_entropy(x, labels, ignore_index=index % 6, temperature=0.5 + index % 5)
        )

    expected, interval = list(map(unplanned(loss), range(30))), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert list(pool.map(loss, range(600))) == expected * 20
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.needs("torch")
def test_grad_mode_and_autocast_are_followed(backend):
    torch, x = backend.xp, backend.asarray(normal(4, 5)).requires_grad_()
    expected = lk.softmax(x)
    for _ in range(2):
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert not lk.softmax(x).requires_grad
        with torch.autocast(x.device.type):
            found = lk.softmax(x)
        assert found.requires_grad
        assert torch.equal(found, expected)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", ["softmax", "loss"])
def test_a_planned_call_has_second_and_batched_gradients(backend, name, misses):
    torch, x = backend.xp, backend.asarray(normal(4, 5, scale=1)).requires_grad_()
    labels, t = backend.asarray([0, 1, 2, 3]), backend.asarray([1, 2, 3, 0.5]).requires_grad_()
    options = {"temperature": t, "where": backend.asarray(np.arange(5) != 4)}

    def derivatives():
        if name == "softmax":
            y = lk.softmax(x, **options)
        else:
            y = lk.cross_entropy(x, labels, reduction="none", label_smoothing=0.1, **options)
        many = backend.asarray(normal(3, *y.shape))
        batched = torch.autograd.grad(y, (x, t), many, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y, (x, t), many[0], create_graph=True)
        return batched, torch.autograd.grad(sum(g.square().sum() for g in first), (x, t))

    expected = derivatives()
    torch.testing.assert_close(derivatives(), expected, rtol=0, atol=0)
    assert len(misses) == 1


@pytest.mark.needs("torch")
@pytest.mark.parametrize("forget", ["before the forward pass", "before the recomputation"])
def test_checkpointing_may_run_a_call_once_with_its_plan_and_once_without(backend, forget):
    from torch.utils.checkpoint import checkpoint

    x, labels = backend.asarray(normal(4, 5)).requires_grad_(), backend.asarray([0, 1, 2, 3])
    options = {
        "where": backend.asarray([1, 1, 1, 1, 0]),
        "temperature": backend.asarray(np.arange(1.0, 5)),
    }

    def loss(x):
        return lk.cross_entropy(x, labels, **options) + lk.binary_cross_entropy(x, x > 0)

    (expected,) = backend.xp.autograd.grad(loss(x), x)
    if forget == "before the forward pass":
        planned.forget_plans()
    result = checkpoint(loss, x, use_reentrant=False)
    if forget == "before the recomputation":
        planned.forget_plans()
    assert backend.xp.equal(*backend.xp.autograd.grad(result, x), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda a: lk.binary_cross_entropy(a(1.0), a(1.0)),
        lambda a: lk.softmax(a(1.0), None),
        lambda a: lk.kl_divergence(a([0.0, 1, 2]), a([[2.0, 1, 0]])),
        lambda a: lk.kl_divergence(a([[0.0, 1, 2]]), a([2.0, 1, 0])),
    ],
)
def test_logits_that_gain_an_axis_work_every_time(backend, call):
    leaves = []

    def array(values):
        made = backend.asarray(values)
        leaves.append(made.requires_grad_() if backend.has("grad") else None)
        return made

    def run():
        leaves.clear()
        result = call(array)
        return outcome(backend, lambda: result, (), {}, leaves if backend.has("grad") else [])

    assert run() == run() == run()


def test_keywords_and_numpy_scalars_find_plans(backend, misses):
    x = backend.asarray(normal(4, 5))
    for temperature in (0.5, *np.linspace(0.2, 0.8, 3), np.float32(0.25)):
        found = lk.softmax(x=x, temperature=temperature)
    assert len(misses) == 1
    assert (found == lk.softmax(x, temperature=0.25)).all()


@pytest.mark.needs("torch")
def test_an_operand_that_a_plan_casts_may_not_be_freed(backend):
    x, mask = backend.asarray(normal(4, 5)), backend.asarray([1, 0, 1, 1, 1]).clone()
    lk.softmax(x, where=mask)
    mask.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage has been freed"):
        lk.softmax(x, where=mask)


@pytest.mark.needs("torch", "native")
def test_a_loss_and_its_gradient_take_few_frames(backend):
    # PyTorch 2.7 cannot tell whether checkpointing is on, so there every call prepares for it.
    pytest.importorskip("torch", minversion="2.8")
    x, labels = backend.asarray(normal(64, 10)).requires_grad_(), backend.asarray([1] * 64)
    lk.cross_entropy(x, labels)
    frames = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("logitkit"):
            frames.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        lk.cross_entropy(x, labels).backward()
    finally:
        sys.setprofile(None)
    assert 0 < len(frames) <= 25, frames


@pytest.mark.needs("numpy")
def test_help_and_dir_are_readable():
    assert (
        str(inspect.signature(lk.softmax))
        == "(x, axis=-1, *, temperature=1.0, where=None, dtype=None)"
    )
    assert [name for name in dir(lk) if name.startswith("_")] == ["__version__"]
    assert all(getattr(lk, name).__doc__ for name in lk.__all__)
