"""Top-k and top-p sampling against Transformers' warpers and plain NumPy."""

from functools import cache, partial

import jax
import numpy as np
import torch
import transformers

import logitkit as lk
from benchmarks import contenders as c
from benchmarks import inputs, samplers
from benchmarks import targets as t
from benchmarks.contenders import DEFINITIONS
from benchmarks.harness import FLOOR, OURS, race
from benchmarks.inputs import TEMPERATURE, VOCABULARY, title
from benchmarks.report import Case, Row, Table

WARPERS, PLAIN = "Transformers", "plain NumPy"
MODEL = "distilbert/distilgpt2"
TEXT = (
    "The lighthouse keeper climbed the stairs every evening, lit the lamp and wrote the weather "
    "in a green notebook. One night in November the wind turned, and he saw a ship far too close."
)
FILTERS = [{"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}]
# For each batch size: our contenders, with their target and stretch target over Transformers.
TARGETS = {
    32: {"NumPy": (50, 150), "torch": (50, 150), "jitted JAX": (3, 30), DEFINITIONS: (1.5, 5)},
    1: {"NumPy": (25, 100), "torch": (25, 100)},
}


@cache
def model_logits():
    transformers.logging.disable_progress_bar()
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt")
    with torch.inference_mode():
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL)(**tokens).logits[0].numpy()


def real(rows, length):
    """Each row's sorted logits, interpolated linearly to `length` entries and shuffled."""
    ranked = np.sort(model_logits()[-rows:])
    positions = np.linspace(0, ranked.shape[1] - 1, length)
    stretched = np.array([np.interp(positions, np.arange(len(row)), row) for row in ranked])
    return np.random.default_rng(0).permuted(stretched, axis=-1)


def peaked(rows, length):
    logits = inputs.normal((rows, length), scale=1)
    logits[np.arange(rows), inputs.labels(rows, length)] = 20
    return logits


def median_killer(length):
    """Musser's sequence, on which median-of-three quickselect is quadratic."""
    half = length // 2
    i = np.arange(1, half + 1)
    return np.concatenate([np.where(i % 2, i, half + i - 1), 2 * i]) / length


KINDS = {
    "real": real,
    "flat": lambda rows, length: inputs.normal((rows, length), scale=0.1),
    "peaked": peaked,
    "all equal": lambda rows, length: np.zeros((rows, length)),
}
HARD_ROWS = {
    "ascending": lambda n: np.linspace(0, 1, n),
    "descending": lambda n: np.linspace(1, 0, n),
    "organ pipe": lambda n: -np.abs(np.linspace(-1, 1, n)),
    "median-of-three killer": median_killer,
    "two values": lambda n: np.arange(n) % 2,
    "adjacent floats and an outlier": lambda n: np.r_[-1e30, 1 + np.arange(n - 1) * 2.0**-23],
}


def sampler(filters):
    return lambda logits, seed: lk.sample(logits, temperature=TEMPERATURE, seed=seed, **filters)


def against_peers(kind, shape, filters):
    x = KINDS[kind](*shape).astype(np.float32)
    tensor, sample = torch.from_numpy(x), sampler(filters)
    calls = {
        "NumPy": partial(sample, x, 0),
        "torch": partial(sample, tensor, 0),
        WARPERS: partial(samplers.torch_sampler(**filters), tensor),
        PLAIN: partial(samplers.cumulative_sampler(np, **filters), x),
        FLOOR: c.floor("sample", x.nbytes),
    }
    if len(x) > 1:
        calls["jitted JAX"] = c.Jitted(sample, jax.device_put(x), jax.random.key(0))
        calls[DEFINITIONS] = c.portable(calls["NumPy"])
    return race(calls, samplers.draws_obey(x, **filters), x.nbytes, c.Xla())


def tenfold(kind, length, filters):
    calls = {
        name: partial(sampler(filters), HARD_ROWS[kind](n).astype(np.float32), 0)
        for name, n in [(OURS, 10 * length), (t.TENTH, length)]
    }
    return race(calls, None)


def tables(shrink):
    length = shrink(VOCABULARY)
    method = (
        f"Temperature {TEMPERATURE}, float32. Real rows are {MODEL}'s logits at the last positions "
        f"of a short text, sorted, interpolated linearly to {length:,} entries and shuffled. Flat "
        "rows are normal with deviation 0.1; peaked rows are standard normal with one entry of 20. "
        "Transformers is its warpers with `torch.multinomial`; plain NumPy partitions, sorts and "
        "searches a cumulative sum. Every draw is checked against the warpers' cut."
    )
    for filters in FILTERS:
        cases = []
        for batch, targets in TARGETS.items():
            rows = [
                Row([t.faster(target, WARPERS)], [t.faster(stretch, WARPERS)], ours)
                for ours, (target, stretch) in targets.items()
            ]
            for kind in KINDS:
                measure = partial(against_peers, kind, (batch, length), filters)
                cases.append(Case(title(kind, (batch, length)), measure, rows))
        columns = t.speedups(WARPERS, PLAIN) | t.FLOOR_AND_MEMORY
        yield Table(f"Sampling with {samplers.describe_filters(filters)}", method, columns, cases)
        method = "The same rows and peers."
    yield Table(
        "Rows that defeat simple selection algorithms",
        f"One NumPy row of {10 * length:,} entries against one a tenth as long. Linear growth is "
        "10x and quadratic growth is 100x.",
        t.SCALING,
        [
            Case(
                f"{kind}, {samplers.describe_filters(filters)}",
                partial(tenfold, kind, length, filters),
                [Row([t.within(20, t.TENTH)])],
            )
            for kind in HARD_ROWS
            for filters in FILTERS
        ],
    )
