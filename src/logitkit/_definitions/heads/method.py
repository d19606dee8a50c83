"""How a head's work is divided, and which way its gradient is found, by its shapes and device.

There are three ways, and the first two take no more matrix products than the plain code:

- *Precomputed.* If a token has one result, its gradient is known up to a factor. The forward pass
  finds it beside each chunk's value, and the backward pass only scales it.
- *Kept.* The forward pass saves all of the logits, if they are not much larger than the weight.
- *Recomputed.* The backward pass multiplies again: by chunks of tokens, which needs a float32 sum
  of the weight's size, or by blocks of classes, which does not.
"""

from __future__ import annotations

from typing import NamedTuple

from ..._core.protocols import Backend
from ..._core.types import Array, Operands

ALIGNMENT = 64
"""On an accelerator, the number of classes is padded to a multiple of this."""

_ACCELERATOR_TILE = 2048  # A product with fewer tokens or classes leaves a GPU partly idle.
_CPU_TOKENS, _CPU_CLASSES = (128, 512), 4096
# Where the classes are few, a chunk grows to this many logits.
_ACCELERATOR_LOGITS, _CPU_LOGITS = 2**26, 2**22


class Method(NamedTuple):
    """Each field is a flag of the head's operation."""

    classes: int
    chunk_size: int
    stretch: bool
    """`chunk_size` is the least that a chunk may have, not the most."""
    shards: int
    """Among how many devices the tokens are split, or 0 if that is not known yet."""
    precompute: bool = True
    """Even with a trained weight, whose gradient is then held until the backward pass."""
    keep: bool = False
    by_classes: bool = False


def choose_method(
    backend: Backend, operands: Operands, hiddens: list[Array], chunk_size: int | None, padded: bool
) -> Method:
    products, x, classes = backend.products, hiddens[0], operands["weight"].shape[0]
    features, size = min([hidden.shape[1] for hidden in hiddens]), _itemsize(backend, x)
    accelerator, shards = products.on_accelerator(x), products.count_shards(x)
    stretch = accelerator and chunk_size is None
    # Whether to spend memory of the weight's size to save a product. On a CPU, half precision is
    # well ahead of the plain code without that.
    roomy = chunk_size is None and (accelerator or size > 2)
    if chunk_size is None:
        chunk_size = _default_chunk(accelerator, features, max(classes, 1))
    if not (backend.differentiating(*operands.values()) and products.may_branch_on(x.shape[0])):
        return Method(classes, chunk_size, stretch, shards)

    tokens, most_kept, listed = x.shape[0] // max(shards, 1), chunk_size, "tokens" in operands
    if roomy and classes:
        # In tokens' logits: two chunks and three half-precision weights, less a padded copy.
        room = 2 * chunk_size + 6 * features // size - (features if padded else 0)
        # The gradient of the widest block of classes must fit beside the kept logits.
        block = classes if listed or backend.is_split(x) else classes // 7 + 2 * _ACCELERATOR_TILE
        most_kept = max(room * classes // (classes + min(block, classes)), chunk_size)
    keep = tokens <= most_kept
    # The weight's precomputed gradient is summed in float32, and then scaled into a second array.
    saves_memory = 2 * tokens * size > 3 * max(size, 4) * features
    sum_is_small = roomy or features <= 2 * chunk_size
    precompute = (saves_memory or not keep) if sum_is_small else (saves_memory and size > 2)
    # A token's top class is saved as a float32, and several indices need whole rows.
    by_classes = not (roomy or listed) and 0 < tokens < classes <= 2**24
    # A branch makes torch.compile guard on a dynamic size. PyTorch 2.7 cannot trace `bool` of one.
    flags = [True if flag else False for flag in (precompute, keep, by_classes)]  # noqa: SIM210
    return Method(classes, chunk_size, stretch, shards, *flags)


def _itemsize(backend: Backend, array: Array) -> int:
    wide = backend.dtypes.compute(array.dtype)
    return 2 if wide != array.dtype else 4 if wide == backend.xp.float32 else 8


def _default_chunk(accelerator: bool, features: int, classes: int) -> int:
    """Each chunk reads the whole weight, so a wider one gets more tokens."""
    if accelerator:
        return max(_ACCELERATOR_TILE, features, _ACCELERATOR_LOGITS // classes)
    least, most = _CPU_TOKENS
    return max(min(max(least, features // 4), most), _CPU_LOGITS // classes)


def tokens_per_chunk(method: Method, tokens: int) -> int:
    return _even_size(tokens, method.chunk_size, 1) if method.stretch else method.chunk_size


def classes_per_block(method: Method, tokens: int) -> int:
    classes = method.classes
    if method.stretch:
        return _even_size(classes, max(_ACCELERATOR_TILE, classes // 8), ALIGNMENT)
    return max(1, min(_CPU_CLASSES, method.chunk_size * classes // max(tokens, 1)))


def _even_size(length: int, least: int, multiple: int) -> int:
    """The shortest slice such that all slices of `length`, the last too, have at least `least`."""
    for count in range(length // least, 1, -1):
        size = -(-length // (count * multiple)) * multiple
        if length - (count - 1) * size >= least:
            return size
    return max(length, 1)
