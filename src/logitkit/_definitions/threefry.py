"""Threefry-2x32-20 (Salmon, Moraes, Dror and Shaw, 2011) in int32, which every library can wrap."""

from .._core.types import Array

ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
PARITY = 0x1BD11BDA


def threefry(key0: Array, key1: Array, counter0: Array, counter1: Array) -> tuple[Array, Array]:
    keys = (key0, key1, key0 ^ key1 ^ PARITY)
    a, b = counter0 + key0, counter1 + key1
    for group in range(5):
        for bits in ROTATIONS[group % 2]:
            a = a + b
            b = ((b << bits) | unsigned_shift(b, 32 - bits)) ^ a
        a, b = a + keys[(group + 1) % 3], b + (keys[(group + 2) % 3] + (group + 1))
    return a, b


def unsigned_shift(word: Array, bits: int) -> Array:
    return (word >> bits) & ((1 << (32 - bits)) - 1)
