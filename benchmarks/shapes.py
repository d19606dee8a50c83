"""The shapes of the logits."""

import math
from dataclasses import dataclass

import numpy as np

VOCABULARY = 128_256


@dataclass(frozen=True)
class Shape:
    dims: tuple
    axis: int = -1
    features: int = 64  # Of the hidden states, where a head makes the logits.

    @classmethod
    def parse(cls, text):
        """A name from `NAMED`, or lengths and an axis such as `8x21x128x128@1`."""
        lengths, _, axis = NAMED.get(text, text).partition("@")
        dims, axis = tuple(map(int, lengths.split("x"))), int(axis or -1)
        if len(dims) < 2 or min(dims) < 1 or not -len(dims) <= axis < len(dims):
            raise ValueError(f"{text} needs two or more lengths, and an axis among them")
        axis %= len(dims)
        return cls(dims, -1 if axis == len(dims) - 1 else axis)

    def __str__(self):
        return "x".join(map(str, self.dims)) + (f"@{self.axis}" if self.axis != -1 else "")

    @property
    def size(self):
        return math.prod(self.dims)

    @property
    def classes(self):
        return self.dims[self.axis]

    @property
    def batch(self):
        return tuple(np.delete(self.dims, self.axis).tolist())

    def with_classes(self, count):
        dims = list(self.dims)
        dims[self.axis] = count
        return tuple(dims)

    @property
    def one_row(self):
        """The shape of one row that broadcasts over the batch."""
        dims = [1] * len(self.dims)
        dims[self.axis] = self.classes
        return tuple(dims)


NAMED = {
    "tiny": "64x10",
    "classifier": "2048x1000",
    "vocabulary": "128x50257",
    "attention": "96x256x256",
    "window": "512x49x49",
    "short": "384x64x64",
    "segmentation": "8x21x128x128@1",
    "foreground": "8x2x256x256@1",
    "columns": "50257x128@0",
    "router": "4096x8",
    "row": f"1x{VOCABULARY}",
    "large": "256x50257",
    "huge": f"1024x{VOCABULARY}",
    "gpu-short": "32768x1024",
    "gpu-long": "4096x32768",
}
ON_GPU = ["gpu-short", "gpu-long"]
ON_CPU = [name for name in NAMED if name not in ["large", "huge", *ON_GPU]]


def drawn(seed):
    """Three shapes of one to four million entries that nobody has tuned for."""
    rng = np.random.default_rng(seed)

    def between(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def rows(entries):
        return math.ceil(between(1e6, 4e6) / entries)

    short, long, middle, inner = (
        between(8, 512),
        between(512, 2e5),
        between(8, 512),
        between(2, 512),
    )
    return [
        Shape((rows(short), short)),
        Shape((rows(long), long)),
        Shape((rows(middle * inner), middle, inner), axis=1),
    ]
