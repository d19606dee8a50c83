"""Each "theirs and ours" row of the manual, run on arrays of three axes."""

import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import torch
from harness import assert_close, normal
from scipy import special, stats

import logitkit as lk

DOCS = Path(__file__).parents[2] / "docs"
V = 4  # Every axis has this size, so that a row that reduces the wrong one still runs, and fails.
RNG = np.random.default_rng(0)
ARRAYS = {
    **{name: normal(V, V, V, scale=1, seed=seed) for seed, name in enumerate("xpqh")},
    "W": normal(V, V, seed=5),
    "b": normal(V, seed=6),
    "w": np.float32([0.5, 1, 2, 3]),
    "y": RNG.integers(V, size=(V, V)),
    "soft": special.softmax(normal(V, V, V, seed=7), -1),
    "keep": np.arange(V) != 1,
}
NUMBERS = {"V": V, "dim": 1, "axis": 1, "t": 0.7, "k": 2, "a": 0.1, "inf": np.inf, "lk": lk}
PAGES = {
    "pytorch": (
        torch.as_tensor,
        {"torch": torch, "F": torch.nn.functional, "n": 20_000} | vars(torch.distributions),
    ),
    "jax": (jax.numpy.asarray, {"jax": jax, "optax": optax}),
    "scipy": (np.asarray, {"np": np, "special": special, "stats": stats}),
}


def rows(page):
    text = (DOCS / f"{page}.md").read_text("utf-8")
    table = re.search(r"^\| [\w ]+ \| logitkit \|\n\|---\|---\|\n((?:\|.*\n)+)", text, re.MULTILINE)
    for line in table[1].splitlines():
        theirs, ours = (re.findall("`(.+?)`", cell) for cell in line.split("|")[1:3])
        for pair in zip(theirs, ours, strict=True):
            yield pytest.param(page, *pair, id=f"{page}: {pair[0]}")


@pytest.mark.parametrize(("page", "theirs", "ours"), [row for page in PAGES for row in rows(page)])
def test_row(page, theirs, ours):
    convert, modules = PAGES[page]
    names = modules | NUMBERS | {name: convert(array) for name, array in ARRAYS.items()}
    if "lk.sample" not in ours:
        expected, found = (eval(code, names) for code in (theirs, ours))
        pairs = (
            zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
        )
        for pair in pairs:
            assert_close(*pair, rtol=1e-5, atol=1e-6)
        return

    def draws(code):
        """The streams differ, so compare how often each class comes, over the last axis."""
        if page == "pytorch":
            torch.manual_seed(0)
            return np.asarray(eval(code, names))
        keys = jax.random.split(jax.random.key(0), 20_000)
        return np.asarray(jax.vmap(lambda key: eval(code, names | {"key": key}), out_axes=-1)(keys))

    shares = [(draws(code)[..., None] == np.arange(V)).mean(-2) for code in (ours, theirs)]
    assert_close(*shares, atol=0.025)
