"""Check a PyTorch-to-JAX port of a small network with `compare`, then catch a planted bug."""

import jax
import jax.numpy as jnp
import torch

from logitkit.validate import compare

VOCABULARY, WIDTH = 1000, 64


def port(weights, tokens, *, tanh_gelu):
    """The network in JAX. PyTorch's GELU is exact by default; JAX's is the tanh approximation."""
    x = weights["0.weight"][tokens]
    x = jax.nn.standardize(x, epsilon=1e-5) * weights["1.weight"] + weights["1.bias"]
    x = jax.nn.gelu(x @ weights["2.weight"].T + weights["2.bias"], approximate=tanh_gelu)
    return x @ weights["4.weight"].T + weights["4.bias"]


def main():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Embedding(VOCABULARY, WIDTH),
        torch.nn.LayerNorm(WIDTH),
        torch.nn.Linear(WIDTH, 4 * WIDTH),
        torch.nn.GELU(),
        torch.nn.Linear(4 * WIDTH, VOCABULARY),
    )
    tokens = torch.randint(VOCABULARY, (8, 32))
    reference = model(tokens)
    weights = {name: jnp.asarray(value.numpy()) for name, value in model.state_dict().items()}

    # On a GPU, JAX multiplies float32 matrices in a lower precision unless told otherwise.
    with jax.default_matmul_precision("highest"):
        correct = compare(reference, port(weights, tokens.numpy(), tanh_gelu=False))
        buggy = compare(reference, port(weights, tokens.numpy(), tanh_gelu=True))
    print(f"The correct port\n{correct}\n\nThe port with JAX's default GELU\n{buggy}")
    correct.assert_ok()
    assert not buggy.ok, "the planted bug went unnoticed"


if __name__ == "__main__":
    main()
