"""Which entry is drawn: the random stream, seeds, steps and batches."""

import numpy as np
import oracle
import pytest
import stream
from harness import assert_close, dtypes, f32, normal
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


@pytest.mark.parametrize("filters", [{}, {"top_k": 2}], ids=["unfiltered", "top_k"])
@pytest.mark.parametrize(("seed", "level", "position"), [(3164347, 0, 3), (14702007, 1, 222)])
def test_a_variate_has_62_bits(backend, seed, level, position, filters):
    """These seeds give a variate so near 0 that its second word decides whether an entry wins."""
    key = stream.threefry(stream.threefry((seed, 0), (0, 0)), (0, 0))
    share = stream.variate(key, position, level) / stream.variate(key, 0, level)
    rare = position if level else position * stream.BLOCK
    x = np.full((2, rare + 1), -inf, np.float32)
    x[:, 0], x[:, rare] = 0, np.log([share * 0.999, share * 1.001])
    draws = backend.run(lk.sample, x, seed=np.int32([seed] * 2), step=0, **filters)
    assert stream.variate(key, position, level) < 2**-26
    assert draws.tolist() == [0, rare]


def draw_and_score(backend, x, *args, **options):
    moved = {k: backend.asarray(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    found = lk.sample(backend.asarray(x), *args, return_log_prob=True, **moved)
    return [backend.to_numpy(part) for part in found]


@dtypes()
@pytest.mark.parametrize("length", [9, 600])
@pytest.mark.parametrize("names", [(), ("min_p",), ("top_k", "top_p", "min_p")], ids=str)
def test_the_log_probability_of_a_draw(backend, names, length, dtype):
    x = X[:, :length].astype(dtype)
    x[1, 4], x[2, 8], x[3, [1, 5]] = 30, 60, inf  # Confident rows keep their tiny values.
    filters = {name: REQUESTS[name] for name in ("temperature", *names)}
    filters["where"] = np.arange(length) != 2
    tokens, log_probs = draw_and_score(backend, x, seed=4, num_samples=2, **filters)
    assert np.array_equal(tokens, backend.run(lk.sample, x, seed=4, num_samples=2, **filters))
    assert log_probs.dtype == ("float64" if dtype == "float64" else "float32")
    expected = oracle.log_softmax(oracle.filter_logits(x, **filters))
    rtol = 1e-12 if dtype == "float64" else 1e-5
    assert_close(log_probs, np.take_along_axis(expected, tokens, -1), rtol=rtol)


def test_a_log_probability_near_0_survives_top_k(backend):
    x = X[0] - 80
    x[300] = 0
    token, log_prob = draw_and_score(backend, x, top_k=5, seed=0)
    assert token == 300
    assert_close(log_prob, -np.exp(np.sort(x)[-5:-1].astype(float)).sum(), rtol=2e-5)


@pytest.mark.parametrize(
    ("shape", "count"), [((4, 3), None), ((4, 3), 2), ((4, 0), None), ((4, 3), 0)]
)
def test_log_probabilities_have_the_shape_of_the_draws(backend, shape, count):
    tokens, log_probs = draw_and_score(backend, np.zeros(shape, "f4"), 0, seed=1, num_samples=count)
    assert tokens.shape == shape[1:] + (() if count is None else (count,))
    assert_close(log_probs, np.full(tokens.shape, np.log(0.25)))


@pytest.mark.needs("marks")
@pytest.mark.parametrize("length", [9, 300])
def test_a_row_with_no_draw_has_no_log_probability(backend, length):
    x, top_p, step = X[:5, :length].copy(), f32([1, 1, 1, 2, 1]), np.int32([0, 0, 0, 0, -1])
    x[1, 5], x[2] = np.nan, -inf

    def score(x, top_p, step):
        return lk.sample(x, top_p=top_p, seed=1, step=step, return_log_prob=True)[1]

    found = backend.run(backend.traced(score), x, top_p, step)
    assert np.isnan(found).tolist() == [False, True, True, True, True]


@pytest.mark.needs("grad")
def test_a_draws_log_probability_has_no_gradient(backend):
    def function(x):
        return x[:, 0] + lk.sample(x, seed=1, top_k=3, return_log_prob=True)[1]

    assert_close(backend.grad(function, X[:, :5])[0], np.eye(5)[[0] * 6])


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
