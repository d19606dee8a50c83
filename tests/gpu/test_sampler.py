"""The kernels for long rows against the CPU's, on each way that they find a cut.

The interpreter is slow, so only `--full` runs thousands of rows.
"""

import ml_dtypes
import numpy as np
import pytest
from harness import NO_DRAW, assert_close, f32, normal
from numpy import inf, nan

import logitkit as lk

pytestmark = pytest.mark.needs("default")

LENGTH = 4400  # Just long enough for a histogram. A top-k up to 10 needs none.
KINDS = ("normal", "power_law", "flat", "equal", "few_live", "bfloat16", "on_edges", "ascending")


@pytest.fixture(autouse=True)
def _dirty_scratch(backend, monkeypatch):
    """Fresh memory is often zero, which would hide a read of scratch that nothing has written."""
    if backend.library == "torch":
        from logitkit._backends.torch.kernels import _Memory

        empty = _Memory.empty
        monkeypatch.setattr(_Memory, "empty", lambda *arguments: empty(*arguments).fill_(0x7B))


def row(kind, length, rng):
    x = f32(rng.normal(size=length) * rng.uniform(1, 4))
    if kind == "power_law":
        x = f32(-rng.uniform(1, 2) * np.log1p(rng.permutation(length)))
    elif kind == "few_live":
        x[rng.permutation(length)[rng.integers(1, 20) :]] = -inf
    elif kind == "on_edges":
        # The blocks' maxima are 255 / 64 apart, so the bins are 1 / 16 wide, as the steps are.
        x = -np.abs(np.round(x * 16)) / 16
        x[0], x[256:512], x[512::256] = 0, np.minimum(x[256:512], -4), -1
        x[256] = -255 / 64
    other = {"flat": x / 300, "equal": 0 * x - 3 if kind == "equal" else x, "ascending": np.sort(x)}
    return f32(x.astype(ml_dtypes.bfloat16)) if kind == "bfloat16" else other.get(kind, x)


def moved(backend, options):
    return {k: backend.asarray(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}


def check_draws(backend, x, *args, **options):
    options |= {"seed": 2**63 + 11, "step": 5, "return_log_prob": True}
    found = lk.sample(backend.asarray(x), *args, **moved(backend, options))
    tokens, log_probs = lk.sample(x, *args, **options)
    np.testing.assert_array_equal(backend.to_numpy(found[0]), tokens)
    assert_close(backend.to_numpy(found[1]), log_probs, rtol=1e-5)


def check_cuts(backend, x, **options):
    assert_close(backend.run(lk.filter_logits, x, **options), lk.filter_logits(x, **options))


MIXED = [
    # The kind of row, temperature, top_k, top_p and min_p.
    ("normal", 0.8, 0, 0.9, 0),
    ("power_law", 1, 7, 0.95, 0.01),
    ("flat", 1, 3000, 0.5, 0),
    ("equal", 2, 700, 0.3, 0),
    ("few_live", 1, 300, 0.99, 0),
    ("bfloat16", 1.5, 2000, 1, 0),
    ("power_law", 1, -1, 0.7, 0),
    ("ascending", 1, 0, 1, 0.2),
    ("bfloat16", 0, 0, 0.5, 0),
]


def mixed_batch():
    kinds, temperature, top_k, top_p, min_p = zip(*MIXED, strict=True)
    x = np.stack([row(kind, LENGTH, np.random.default_rng(1)) for kind in kinds])
    shares = {"top_p": f32(top_p), "min_p": f32(min_p)}
    return x, {"temperature": f32(temperature), "top_k": np.int16(top_k), **shares}


@pytest.mark.parametrize("check", [check_draws, check_cuts])
def test_each_row_has_its_own_settings(backend, check):
    x, options = mixed_batch()
    check(backend, x, **options, where=np.arange(LENGTH) % 50 != 7)


def test_a_cut_on_either_side_of_the_edge_of_a_bin(backend):
    x = row("on_edges", LENGTH, np.random.default_rng(2))
    count, masses = np.count_nonzero(x > -1), np.exp(x.astype(float))
    share = masses[x > -0.5].sum() / masses[x > -1].sum()
    top_k, top_p = np.int32([count, count + 1, count, count]), [1, 1, share - 1e-5, share + 1e-5]
    kept = backend.run(lk.filter_logits, np.stack([x] * 4), top_k=top_k, top_p=f32(top_p)) > -inf
    sizes = np.array([count, count + 1, *(np.count_nonzero(x > -0.5) + np.arange(2))])
    np.testing.assert_array_equal(kept, np.argsort(np.argsort(-x, stable=True)) < sizes[:, None])


@pytest.mark.needs("cpu")
def test_the_order_of_the_programs_changes_no_bit(backend, monkeypatch):
    from triton.runtime.interpreter import interpreter_builder as builder

    x, set_index = backend.asarray(mixed_batch()[0][[2, 5]]), builder.set_grid_idx
    options = {"top_k": 3000, "top_p": 0.8, "seed": 1, "return_log_prob": True}
    forwards = lk.sample(x, **options)
    monkeypatch.setattr(
        builder, "set_grid_idx", lambda i, *_: set_index(builder.grid_dim[0] - 1 - i, 0, 0)
    )
    assert [part.tolist() for part in lk.sample(x, **options)] == [
        part.tolist() for part in forwards
    ]


def test_special_rows_in_a_histogram(backend):
    x = normal(5, LENGTH)
    x[0, [5, 900, 4000]], x[1, 4399], x[2], x[3, 9:] = inf, nan, -inf, np.finfo("f4").min
    options = {"top_p": f32([0.5, 0.9, 0.9, 0.99, 0.9]), "top_k": np.int32([0, 0, 0, 400, -2])}
    tokens = backend.run(lk.sample, x, seed=3, **options)
    options["top_k"][4], x[[1, 2]] = 0, 0
    expected = lk.sample(x, seed=3, **options)
    assert tokens.tolist() == [expected[0], NO_DRAW, NO_DRAW, expected[3], NO_DRAW]


@pytest.mark.parametrize(("count", "filters"), [(17, {"top_k": 30}), (3, {})])
def test_several_draws_from_strided_half_precision_rows(backend, count, filters):
    check_draws(backend, normal(1, 600, 2).astype("float16"), 1, num_samples=count, **filters)


@pytest.mark.parametrize("filters", [{}, {"top_k": 3}], ids=["unfiltered", "top_k"])
@pytest.mark.parametrize("temperature", [1.0, 0.0])
def test_a_nan_in_an_unlikely_block_spoils_the_draw(backend, filters, temperature):
    x = np.full(513, -500, np.float32)
    x[0], x[512] = 0, nan
    assert backend.run(lk.sample, x, seed=0, temperature=temperature, **filters) == NO_DRAW


def test_more_blocks_than_a_program_holds(backend, monkeypatch):
    from launches import forget

    from logitkit._kernels.triton import blocks

    shape = blocks.Shape
    monkeypatch.setattr(blocks, "Shape", lambda rows, each, keys, n: shape(rows, 4, 4, n))
    forget()
    x = np.round(normal(2, 1500), 1)
    x[1, [1100, 1400]] = 20
    check_draws(backend, x, temperature=f32([3, 0]))
    check_draws(backend, x[0], top_k=3, top_p=0.9)
    found = lk.top_log_probs(backend.asarray(x[1]), 3)
    assert backend.to_numpy(found.indices).tolist() == np.argsort(-x[1], stable=True)[:3].tolist()
    forget()


def test_top_log_probs_beyond_the_kernels_k(backend):
    x = np.round(normal(400), 1)
    found = lk.top_log_probs(backend.asarray(x), 300)
    assert backend.to_numpy(found.indices).tolist() == np.argsort(-x, stable=True)[:300].tolist()


def test_a_history_longer_than_a_tile(backend):
    x, tokens = normal(2, 300), np.random.default_rng(0).integers(200, size=(2, 2100))
    options = {"prompt": tokens[::-1] + 50, "repetition": 1.5, "frequency": 0.1}
    expected = lk.apply_penalties(x, tokens, **options)
    assert_close(backend.run(lk.apply_penalties, x, tokens, **options), expected, atol=1e-6)


@pytest.mark.needs("cpu")
@pytest.mark.parametrize(
    ("filters", "reads", "blocks"),
    [({}, 1, 1), ({"top_k": 50, "top_p": 0.9, "min_p": 0.01}, 1, 51), ({"top_p": 0.9}, 3, 1)],
    ids=["unfiltered", "top_k", "top_p"],
)
def test_how_often_the_logits_are_read(backend, monkeypatch, pytestconfig, filters, reads, blocks):
    from triton.runtime.interpreter import interpreter_builder as builder

    length = 128_256 if pytestconfig.getoption("--full") else 27_648 if "top_k" in filters else 4608
    given, load, counts = normal(length), builder.create_masked_load, []
    x = backend.asarray(given)

    def counted(pointers, mask, *rest, **options):
        offsets = pointers.data.astype(np.int64) - x.data_ptr()
        counts.append(np.count_nonzero(mask.data & (offsets >= 0) & (offsets < x.nbytes)))
        return load(pointers, mask, *rest, **options)

    monkeypatch.setattr(builder, "create_masked_load", counted)
    assert lk.sample(x, seed=1, **filters) == lk.sample(given, seed=1, **filters)
    assert sum(counts) == reads * length + blocks * 256


def pytest_generate_tests(metafunc):
    if "batch" in metafunc.fixturenames:
        metafunc.parametrize("batch", range(16 if metafunc.config.getoption("--full") else 1))


def test_random_rows_and_settings(backend, batch, pytestconfig):
    rng = np.random.default_rng(batch)
    count, length = (
        128 if pytestconfig.getoption("--full") else 8,
        [1000, 4100, 200, 6001][batch % 4],
    )
    x = np.stack([row(KINDS[at % 8], length + 600, rng)[:length] for at in range(count)])
    x[:, -1] = np.where((x > -inf).any(-1), x[:, -1], 0)

    def sometimes(values, otherwise):
        return np.where(rng.random(count) < 0.6, values, otherwise)

    options = {
        "temperature": f32(sometimes(rng.uniform(0.2, 2, count), 1)),
        "top_k": sometimes(np.int64(length ** rng.random(count)), 0),
        "top_p": f32(sometimes(1 - rng.random(count) ** 3, 1)).clip(0, 1 - 1e-3 * (batch % 2)),
        "min_p": f32(sometimes(0, rng.random(count) ** 4)),
    }
    check_draws(backend, x, **options)
