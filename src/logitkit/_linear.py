"""linear_cross_entropy: the loss of a linear layer, a chunk of tokens at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _loss
from ._alignment import align
from ._arguments import REAL, accept, check_broadcast, follower, integer
from ._backends.base import Backend
from ._cross_entropy import Reduction, loss_options
from ._loss import Factors, LossOptions
from ._primitives.score import SKIP
from ._types import Array, ArrayT, PerRow, Rows

# Enough tokens for a matrix product to run at full speed, and more where the classes are few.
_LEAST_TOKENS = 128
_LEAST_LOGITS = 2**22

PER_TOKEN = ("hidden", "temperature", *Factors._fields[1:], "labels", "mask_of_token")


class Projection(NamedTuple):
    """Tokens, on the first axis, with the layer that gives their logits. The floats come first."""

    hidden: Array
    weight: Array
    bias: Array
    temperature: Array
    class_weight: Array
    of_label: Array
    sample_weight: Array
    label_smoothing: Array
    z_loss: Array
    labels: Array
    masks: Array
    mask_of_token: Array
    chunk_size: int
    summed: bool
    """Whether only the sum of the losses matters, so that gradients can be taken beside them."""

    def per_token(self) -> dict[str, Array]:
        arrays = {name: getattr(self, name) for name in PER_TOKEN}
        return {name: array for name, array in arrays.items() if array is not None}

    def chunk(self, start: int, stop: int) -> "Projection":
        return self._replace(**{name: a[start:stop, :] for name, a in self.per_token().items()})

    def inputs(self, backend: Backend) -> Array:
        """The hidden states. A skipped token's are 0, or a NaN in them would reach the layer."""
        return backend.xp.where(self.labels == SKIP, 0.0, self.hidden)

    def losses(self, backend: Backend) -> Array:
        # Not `@ weight.T`: XLA would keep a transposed copy of the weight.
        product = backend.xp.tensordot(self.inputs(backend), self.weight, axes=((1,), (1,)))
        logits = backend.xp.astype(product, self.weight.dtype, copy=False)
        return self.losses_of(backend, logits if self.bias is None else logits + self.bias[None, :])

    def losses_of(self, backend: Backend, logits: Array) -> Array:
        where = self.masks
        if self.mask_of_token is not None:
            where = backend.xp.take(where, self.mask_of_token[:, 0], axis=0)
        factors = Factors(*[getattr(self, name) for name in Factors._fields])
        rows = Rows(backend, logits, 1, self.temperature, where)
        return _loss.label_losses(rows, self.labels, factors)


def linear_cross_entropy(
    hidden: ArrayT | Sequence[Any],
    weight: Array,
    targets: Array,
    *,
    bias: Array = None,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    class_weight: Array = None,
    sample_weight: PerRow = None,
    label_smoothing: PerRow = 0.0,
    z_loss: PerRow = 0.0,
    temperature: PerRow = 1.0,
    where: Array = None,
    chunk_size: int | None = None,
) -> ArrayT:
    """Compute `cross_entropy(hidden @ weight.T + bias, targets)` without holding all the logits.

    The value and the gradients are the same. The options that are not listed here are those of
    `cross_entropy`.

    Args:
        hidden: The batch shape, then the features.
        weight: Shaped (classes, features).
        targets: Class indices of the batch shape.
        bias: Shaped (classes,).
        chunk_size: How many tokens' logits to hold at a time. By default 128, or more when the
            classes are few.

    Examples:
        >>> weight = [[2.5, -1.0], [1.2, 3.0], [0.3, 0.5]]
        >>> print(f"{lk.linear_cross_entropy([[1.0, 0.0], [0.0, 1.0]], weight, [0, 1]):.4f}")
        0.2101
    """
    rows = accept("hidden", hidden, -1, temperature, None)
    backend, hidden = rows.backend, rows.x
    if rows.where is not None:
        raise TypeError("hidden has masked entries; fill them, with hidden.filled(...)")
    weight = follower(backend, hidden, "weight", weight, REAL)
    targets = follower(backend, hidden, "targets", targets, ("integer",))
    if hidden.ndim == 0 or weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but must be (classes, features), where the "
            f"features are the last axis of hidden, which has shape {tuple(hidden.shape)}"
        )
    batch, classes = tuple(hidden.shape[:-1]), weight.shape[0]
    if tuple(targets.shape) != batch:
        raise ValueError(
            f"targets has shape {tuple(targets.shape)}, but hidden of shape {tuple(hidden.shape)} "
            f"needs class indices of shape {batch}"
        )
    if bias is not None:
        bias = follower(backend, hidden, "bias", bias, REAL)
        if tuple(bias.shape) != (classes,):
            raise ValueError(f"bias has shape {tuple(bias.shape)}, but must be {(classes,)}")
    if where is not None:
        rows = rows._replace(where=follower(backend, hidden, "where", where, ("bool",)))
        check_broadcast(rows.where.shape, (*batch, classes))
    if chunk_size is not None:
        chunk_size = integer("chunk_size", chunk_size, 1)
    else:
        chunk_size = max(_LEAST_TOKENS, _LEAST_LOGITS // max(classes, 1))
    options = loss_options(
        backend,
        hidden,
        reduction,
        ignore_index,
        class_weight,
        sample_weight,
        label_smoothing,
        z_loss,
    )
    return backend.run(_linear_cross_entropy, rows, weight, bias, targets, options, chunk_size)


def _linear_cross_entropy(
    given: Rows, weight: Array, bias: Array, targets: Array, options: LossOptions, chunk_size: int
) -> Array:
    backend, xp = given.backend, given.backend.xp
    layer = [backend.as_float(array) for array in (given.x, weight, bias) if array is not None]
    dtype = backend.matmul_dtype(given.x, *[array.dtype for array in layer])
    hidden, weight = [xp.astype(array, dtype, copy=False) for array in layer[:2]]
    bias = None if bias is None else xp.astype(layer[2], dtype, copy=False)
    batch, classes = tuple(hidden.shape[:-1]), weight.shape[0]
    tokens, kept = math.prod(batch), options.reduction == "none"

    def column(values: Array) -> Array:
        if values is None:
            return None
        return xp.reshape(xp.broadcast_to(values, (*batch, 1)), (tokens, 1))

    def losses_of(rows: Rows, labels: Array, factors: Factors) -> Array:
        temperature, masks, mask_of_token = rows.temperature, rows.where, None
        if isinstance(temperature, float):
            temperature = backend.scalar(temperature, backend.compute_dtype(dtype), hidden)
        if masks is not None:
            # Tokens that share a mask point to it: broadcast, it could be as large as the logits.
            mask_batch = tuple(masks.shape[:-1])
            masks = xp.reshape(masks, (math.prod(mask_batch), masks.shape[-1]))
            if masks.shape[0] != 1:
                numbers = backend.arange(masks.shape[0], labels.dtype, hidden)
                mask_of_token = xp.reshape(numbers, (*mask_batch, 1))
        spread_by_class = factors.class_weight is not None and factors.label_smoothing is not None
        projection = Projection(
            hidden=xp.reshape(hidden, (tokens, hidden.shape[-1])),
            weight=weight,
            bias=bias,
            temperature=column(temperature),
            class_weight=xp.reshape(factors.class_weight, (1, -1)) if spread_by_class else None,
            of_label=column(factors.of_label),
            sample_weight=column(factors.sample_weight),
            label_smoothing=column(factors.label_smoothing),
            z_loss=column(factors.z_loss),
            labels=column(labels),
            masks=masks,
            mask_of_token=column(mask_of_token),
            chunk_size=chunk_size,
            # A float16 gradient must wait for the caller's loss scale, or it underflows.
            summed=not kept and dtype != getattr(xp, "float16", None),
        )
        losses = backend.map_projected(projection)
        return xp.reshape(losses, labels.shape) if kept else losses

    # The rest of the loss needs only the logits' shape, dtype and device.
    stand_in = xp.broadcast_to(backend.scalar(0.0, dtype, hidden), (*batch, classes))
    return _loss.of_labels(align(given._replace(x=stand_in)), targets, options, losses_of)
