"""A tour of logitkit on each array library that is installed. It needs only NumPy."""

import importlib
import importlib.util
from math import inf

import numpy as np

import logitkit as lk

LIBRARIES = {"numpy": "numpy", "torch": "torch", "jax": "jax.numpy"}
SOFTMAX_EXAMPLES = [  # logits, temperature, probabilities, the decimals they are given to
    ([2.0, 1.0, 0.1], 1, [0.659001, 0.242433, 0.098566], 6),
    ([2.0, 1.0, 0.1], 0.5, [0.863777, 0.116900, 0.019323], 6),
    ([2.0, 1.0, 0.1], 2, [0.501688, 0.304289, 0.194023], 6),
    ([1000, 1001, 1002], 1, [0.090031, 0.244728, 0.665241], 6),
    ([1.0, 1.2, 0.9], 1, [0.319873, 0.390694, 0.289433], 6),
    ([2.0, 1.0, 0.5], 1, [0.628532, 0.231224, 0.140244], 6),
    ([5.0, 1.0, 0.2], 1, [0.974141, 0.017842, 0.008017], 6),
    ([2.5, 1.2, 0.3], 1, [0.7229, 0.1970, 0.0801], 4),
    ([2.0, 2.5, 0.1, -1.0], 0.2, [0.076, 0.924, 0.000, 0.000], 3),
    ([2.0, 2.5, 0.1, -1.0], 1, [0.351, 0.579, 0.053, 0.017], 3),
    ([2.0, 2.5, 0.1, -1.0], 3, [0.325, 0.384, 0.172, 0.119], 3),
]


def show(call, result, expected, decimals=6):
    values = np.asarray(result, dtype=float)
    print(f"  {call:<58}{values.round(decimals).tolist()}")
    np.testing.assert_allclose(values, expected, rtol=0, atol=10.0**-decimals)


def tour(xp):
    for logits, temperature, expected, decimals in SOFTMAX_EXAMPLES:
        result = lk.softmax(xp.asarray(logits), temperature=temperature)
        show(f"softmax({logits}, temperature={temperature})", result, expected, decimals)

    x = xp.asarray([2.0, 1.0, 0.1])
    masked = lk.log_softmax(x, where=[True, True, False])
    show(
        "log_softmax of [2.0, 1.0, 0.1], the last class masked",
        masked,
        [-0.313262, -1.313262, -inf],
    )
    show("logsumexp([2.0, 1.0, 0.1])", lk.logsumexp(x), 2.417030)

    batch = xp.asarray([[2.5, 1.2, 0.3], [-1.0, 3.0, 0.5]])
    show("cross_entropy of two rows, labels [0, 1]", lk.cross_entropy(batch, [0, 1]), 0.2101, 4)

    next_word = xp.asarray([2.0, 2.5, 0.1, -1.0])
    draws = np.asarray(lk.sample(next_word, seed=7, num_samples=10_000))
    shares = np.bincount(draws, minlength=4) / len(draws)
    print(f"  {'sample([2.0, 2.5, 0.1, -1.0], seed=7, num_samples=10_000)':<58}{draws[:12]} ...")
    np.testing.assert_allclose(shares, [0.351, 0.579, 0.053, 0.017], atol=0.02)
    return draws[:100].tolist()


def main():
    draws = {}
    for library, namespace in LIBRARIES.items():
        if importlib.util.find_spec(library) is None:
            print(f"{library}: not installed")
            continue
        xp = importlib.import_module(namespace)
        print(f"{library} (code path: {lk.code_path(xp.asarray([0.0, 1.0]))})")
        draws[library] = tour(xp)
    assert all(drawn == draws["numpy"] for drawn in draws.values()), "one seed, different draws"
    print(f"Every result is as expected on {', '.join(draws)}.")


if __name__ == "__main__":
    main()
