"""The manual's Flax step against optax. JAX must not have started before this is imported."""

import doctest
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

jax.config.update("jax_num_cpu_devices", 4)


def test_the_manuals_flax_step_on_four_devices():
    page = (Path(__file__).parents[2] / "docs/jax.md").read_text("utf-8")
    names = {}
    exec(doctest.script_from_examples(page.split("Flax NNX\n")[1].split("\n```\n")[0]), names)

    def plain(model, tokens):
        logits = model.embed.attend(model(tokens[:, :-1]))
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    assert len(names["batch"].devices()) == 4
    with jax.set_mesh(names["mesh"]):
        found, expected = (
            jax.tree.leaves(nnx.jit(nnx.value_and_grad(loss))(names["model"], names["batch"]))
            for loss in (names["loss_of"], plain)
        )
    for ours, theirs in zip(found, expected, strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-5 * np.linalg.norm(theirs)
