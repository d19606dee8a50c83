"""Which entry is drawn: the random stream, seeds, steps and batches."""

import numpy as np
import oracle
import pytest
import stream
from harness import dtypes, f32, normal
from numpy import inf

import logitkit as lk

X = normal(6, 600, scale=1)
ROWS = X.tolist()
SEEDS = np.int32([7, 0, 2**31 - 1, 7, 123, 99])
STEPS = np.int32([0, 5, 1, 2, 2**31 - 1, 3])


@pytest.mark.parametrize(
    ("counter", "key", "output"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_the_reference_generator_gives_random123s_answers(counter, key, output):
    assert stream.threefry(key, counter) == output


@pytest.mark.pinned
@dtypes()
@pytest.mark.parametrize(
    ("seed", "step", "expected"),
    [
        (0, 0, [117, 319, 524, 5, 472, 330]),
        (42, 7, [543, 270, 472, 434, 128, 120]),
        (18446744073709551615, 1099511627779, [439, 420, 401, 27, 412, 253]),
    ],
)
def test_released_draws_never_change(backend, seed, step, expected, dtype):
    x = (np.arange(600) * 37 % 101 / 16).astype(dtype)  # exact in every dtype
    assert backend.run(lk.sample, x, seed=seed, step=step, num_samples=6).tolist() == expected


@pytest.mark.parametrize("length", [1, 3, 256, 257, 600])
def test_one_seed_follows_the_stream(backend, length):
    seed, step, x = 2**63 + 2**31 + 5, 2**32 + 1, X[:, :length]
    options = {"seed": seed, "step": step, "temperature": 0.7}
    expected = [
        [stream.draw(row, seed, step, index, number, 0.7) for number in range(2)]
        for index, row in enumerate(x.tolist())
    ]
    assert backend.run(lk.sample, x, num_samples=2, **options).tolist() == expected


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_rows_are_numbered_in_c_order_of_the_batch(backend, axis):
    x = np.moveaxis(X.reshape(2, 3, 600), -1, axis)
    draws = backend.run(lk.sample, x, axis, seed=3)
    assert draws.shape == (2, 3)
    assert draws.ravel().tolist() == [stream.draw(row, 3, row=i) for i, row in enumerate(ROWS)]


def test_seeds_and_steps_by_row_follow_the_stream(backend):
    requests = list(zip(ROWS, SEEDS.tolist(), STEPS.tolist(), strict=True))
    expected = [stream.draw(*request) for request in requests]
    assert backend.run(lk.sample, X, seed=SEEDS, step=STEPS).tolist() == expected
    expected = [stream.draw(row, 9, step, i) for i, (row, _, step) in enumerate(requests)]
    assert backend.run(lk.sample, X, seed=9, step=STEPS[:, None]).tolist() == expected


@pytest.mark.parametrize(
    "dtype",
    [
        *("int8", "uint8", "int16", "uint16", "int32", "uint32"),
        *(pytest.param(name, marks=pytest.mark.needs("int64")) for name in ("int64", "uint64")),
    ],
)
def test_equal_seeds_draw_alike_in_every_integer_dtype(backend, dtype):
    top = np.iinfo(dtype).max
    values = [0, 1, top, top // 2, top // 2 + 1, 77]
    expected = [stream.draw(row, value, value) for row, value in zip(ROWS, values, strict=True)]
    seeds = np.array(values, dtype)
    assert backend.run(lk.sample, X, seed=seeds, step=seeds).tolist() == expected


@pytest.mark.parametrize(
    "kind", [list, lambda values: np.array(values, np.uint64)], ids=["list", "numpy"]
)
def test_wide_seeds_from_the_host_keep_all_their_bits(backend, kind):
    values = [2**64 - 1, 2**63, 2**32, 2**32 + 1, 1, 2**53 + 1]
    draws = backend.run(lambda x: lk.sample(x, seed=kind(values), step=0), X)
    assert draws.tolist() == [stream.draw(*pair) for pair in zip(ROWS, values, strict=True)]


@pytest.mark.parametrize("seed", [np.int64(3), np.uint8(3), np.array(3)], ids=repr)
def test_a_scalar_array_is_one_seed(backend, seed):
    expected = [stream.draw(row, 3, row=i) for i, row in enumerate(ROWS)]
    assert backend.run(lk.sample, X, seed=seed).tolist() == expected


def test_a_numpy_generator_advances(backend):
    def two_calls(generator):
        return [backend.run(lk.sample, X, seed=generator).tolist() for _ in range(2)]

    first, second = two_calls(np.random.default_rng(0))
    assert first != second
    assert [first, second] == two_calls(np.random.default_rng(0))


def test_no_seed_is_fresh_on_each_call(backend):
    assert backend.run(lk.sample, X).tolist() != backend.run(lk.sample, X).tolist()


@pytest.mark.parametrize("count", [0, 1])
def test_num_samples_adds_a_last_axis(backend, count):
    draws = backend.run(lk.sample, X.T, 0, seed=3, num_samples=count)
    assert draws.tolist() == [[stream.draw(r, 3, row=i)] * count for i, r in enumerate(ROWS)]


REQUESTS = {
    "seed": SEEDS,
    "step": STEPS,
    "temperature": f32([0, 0.7, 1, 1.5, 0.9, 1]),
    "top_k": np.int32([0, 0, 50, 0, 300, 1]),
    "top_p": f32([1, 1, 0.9, 0.5, 1, 1]),
    "min_p": f32([0, 0, 0, 0.01, 0.1, 0]),
}


def serve(backend, rows, x=X):
    options = {name: values[rows] for name, values in REQUESTS.items()}
    return backend.run(lk.sample, x[rows], num_samples=2, **options)


def test_a_mixed_batch_draws_from_its_filtered_rows(backend):
    filters = {name: values for name, values in REQUESTS.items() if name not in ("seed", "step")}
    kept = oracle.filter_logits(X, **filters).astype(float).tolist()
    requests = zip(kept, SEEDS.tolist(), STEPS.tolist(), strict=True)
    expected = [[stream.draw(*request, number=n) for n in range(2)] for request in requests]
    assert serve(backend, slice(None)).tolist() == expected


@pytest.mark.parametrize("rows", [[5, 3, 1, 0, 2, 4], [2], [*range(6), 3, 3, 1]], ids=str)
def test_a_request_keeps_its_tokens_in_any_batch(backend, rows):
    assert np.array_equal(serve(backend, rows), serve(backend, slice(None))[rows])


@pytest.mark.parametrize(("length", "padding"), [(3, 597), (256, 1), (600, 500)])
def test_padding_on_the_right_changes_no_draw(backend, length, padding):
    x, rows = X[:, :length], slice(None)
    padded = np.pad(x, [(0, 0), (0, padding)], constant_values=-inf)
    assert np.array_equal(serve(backend, rows, padded), serve(backend, rows, x))


def test_top_k_of_one_is_greedy(backend):
    x = np.round(X)
    assert np.array_equal(backend.run(lk.sample, x, top_k=1), x.argmax(-1))


def test_only_the_infinities_are_drawn(backend):
    draws = backend.run(lk.sample, f32([3e38, inf, -inf, inf]), seed=0, num_samples=40)
    assert set(draws.tolist()) == {1, 3}


@pytest.mark.large
def test_a_row_longer_than_float32_can_index(backend):
    x = np.full(2**24 + 300, -40, np.float32)
    live = [2**24 + 1, 2**24 + 299]
    x[live] = 0
    assert set(backend.run(lk.sample, x, seed=0, num_samples=16).tolist()) == set(live)


@pytest.mark.large
@pytest.mark.needs("native")
def test_filters_on_a_row_longer_than_float32_can_count(backend):
    x = np.zeros(2**24 + 302, np.float32)
    assert np.isfinite(backend.run(lk.filter_logits, x, top_k=2**24 + 1)).sum() == 2**24 + 1
    kept = np.isfinite(backend.run(lk.filter_logits, x, top_p=0.5)).sum()
    assert kept == oracle.mp.ceil(x.size * oracle.SLACK / 2)
