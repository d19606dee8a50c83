"""Train a digit classifier in PyTorch and in JAX with one loss function, then calibrate it.

Needs torch, jax, optax and scikit-learn.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import logitkit as lk

STEPS, LEARNING_RATE, SMOOTHING = 300, 0.5, 0.1


def shared_loss(logits, labels):
    return lk.cross_entropy(logits, labels, label_smoothing=SMOOTHING)


def torch_loss(logits, labels):
    return F.cross_entropy(logits, labels, label_smoothing=SMOOTHING)


def optax_loss(logits, labels):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 10), SMOOTHING)
    return optax.softmax_cross_entropy(logits, targets).mean()


def network(weights, images):
    hidden = images @ weights[0]
    return (hidden * (hidden > 0)) @ weights[1]


def train_in_torch(loss, weights, images, labels):
    weights = [torch.tensor(w, requires_grad=True) for w in weights]
    images, labels = torch.tensor(images), torch.tensor(labels)
    optimizer = torch.optim.SGD(weights, lr=LEARNING_RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(network(weights, images), labels).backward()
        optimizer.step()
    return [w.detach().numpy() for w in weights]


def train_in_jax(loss, weights, images, labels):
    @jax.jit
    def step(weights, images, labels):
        gradients = jax.grad(lambda w: loss(network(w, images), labels))(weights)
        return jax.tree.map(lambda w, gradient: w - LEARNING_RATE * gradient, weights, gradients)

    images, labels = jnp.asarray(images), jnp.asarray(labels)
    for _ in range(STEPS):
        weights = step(weights, images, labels)
    return [np.asarray(w) for w in weights]


def main():
    images, labels = load_digits(return_X_y=True)
    images = images.astype(np.float32) / 16
    images, test_images, labels, test_labels = train_test_split(images, labels, random_state=0)
    generator = np.random.default_rng(0)
    start = [generator.normal(0, 0.1, shape).astype(np.float32) for shape in [(64, 64), (64, 10)]]

    def accuracy(train, loss):
        weights = train(loss, start, images, labels)
        return np.mean(network(weights, test_images).argmax(-1) == test_labels)

    frameworks = [("PyTorch", train_in_torch, torch_loss), ("JAX", train_in_jax, optax_loss)]
    for name, train, native_loss in frameworks:
        ours, native = accuracy(train, shared_loss), accuracy(train, native_loss)
        print(f"{name}: test accuracy {ours:.1%} with logitkit, {native:.1%} with the native loss")
        assert ours > 0.95
        assert abs(ours - native) < 0.005

    # Smoothing leaves the model too unsure. Fit on half of the test images, and judge on the rest.
    logits = network(train_in_torch(shared_loss, start, images, labels), test_images)
    temperature = lk.fit_temperature(logits[::2], test_labels[::2])
    before, after = (
        lk.validate.calibration(logits[1::2], test_labels[1::2], temperature=t).ece
        for t in (1.0, temperature)
    )
    print(f"Temperature {temperature:.2f} takes the ECE from {before:.1%} to {after:.1%}")
    assert after < before / 2


if __name__ == "__main__":
    main()
