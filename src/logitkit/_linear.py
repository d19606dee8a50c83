"""linear_cross_entropy: the loss of a linear layer, a chunk of tokens at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _loss
from ._alignment import align
from ._arguments import REAL, accept, check_broadcast, follower, integer
from ._backends.base import Backend
from ._cross_entropy import Reduction, loss_options
from ._loss import LabelTerms, LossOptions
from ._primitives.score import SKIP
from ._types import Array, ArrayT, PerRow, Rows

# Enough tokens for a matrix product to run at full speed, and more where the classes are few.
_LEAST_TOKENS = 128
_LEAST_LOGITS = 2**22


class Projection(NamedTuple):
    """Tokens, on the first axis, with the layer that gives their logits."""

    hidden: Array
    weight: Array
    bias: Array
    temperature: Array
    class_weight: Array
    labels: Array
    masks: Array
    mask_of_token: Array
    smoothed: bool
    z_loss: bool
    chunk_size: int

    def per_token(self) -> dict[str, Array]:
        return {
            "hidden": self.hidden,
            "temperature": self.temperature,
            "labels": self.labels,
            "mask_of_token": self.mask_of_token,
        }

    def chunk(self, start: int, stop: int) -> "Projection":
        present = {name: array for name, array in self.per_token().items() if array is not None}
        return self._replace(**{name: array[start:stop, :] for name, array in present.items()})

    def inputs(self, backend: Backend) -> Array:
        """The hidden states. A skipped token's are 0, or a NaN in them would reach the layer."""
        return backend.xp.where(self.labels == SKIP, 0.0, self.hidden)

    def terms(self, backend: Backend) -> LabelTerms:
        logits = backend.xp.astype(
            self.inputs(backend) @ self.weight.T, self.weight.dtype, copy=False
        )
        return self.terms_of(backend, logits if self.bias is None else logits + self.bias[None, :])

    def terms_of(self, backend: Backend, logits: Array) -> LabelTerms:
        where = self.masks
        if self.mask_of_token is not None:
            where = backend.xp.take(where, self.mask_of_token[:, 0], axis=0)
        rows = Rows(backend, logits, 1, self.temperature, where)
        return _loss.label_terms(rows, self.labels, self.class_weight, self.smoothed, self.z_loss)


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

    The value and the gradients are the same. The backward pass computes each chunk's logits again.
    The options that are not listed here are those of `cross_entropy`.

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
    layer = [None if a is None else backend.as_float(a) for a in (given.x, weight, bias)]
    dtype = backend.matmul_dtype(given.x, *[array.dtype for array in layer if array is not None])
    hidden, weight, bias = [None if a is None else xp.astype(a, dtype, copy=False) for a in layer]
    batch, classes = tuple(hidden.shape[:-1]), weight.shape[0]
    tokens = math.prod(batch)

    def column(values: Array) -> Array:
        return xp.reshape(xp.broadcast_to(values, (*batch, 1)), (tokens, 1))

    def terms_of(
        rows: Rows, labels: Array, class_weight: Array, smoothed: bool, z_loss: bool
    ) -> LabelTerms:
        temperature, masks, mask_of_token = rows.temperature, rows.where, None
        if isinstance(temperature, float):
            temperature = backend.scalar(temperature, backend.compute_dtype(dtype), hidden)
        if masks is not None:
            # Tokens that share a mask point to it: broadcast, it could be as large as the logits.
            mask_batch = tuple(masks.shape[:-1])
            masks = xp.reshape(masks, (math.prod(mask_batch), masks.shape[-1]))
            if masks.shape[0] != 1:
                numbers = backend.arange(masks.shape[0], labels.dtype, hidden)
                mask_of_token = column(xp.reshape(numbers, (*mask_batch, 1)))
        projection = Projection(
            xp.reshape(hidden, (tokens, hidden.shape[-1])),
            weight,
            bias,
            None if temperature is None else column(temperature),
            xp.reshape(class_weight, (1, classes))
            if smoothed and class_weight is not None
            else None,
            column(labels),
            masks,
            mask_of_token,
            smoothed,
            z_loss,
            chunk_size,
        )
        terms = backend.map_projected(projection)
        return LabelTerms(*[None if t is None else xp.reshape(t, labels.shape) for t in terms])

    # The rest of the loss needs only the logits' shape, dtype and device.
    stand_in = xp.broadcast_to(backend.scalar(0.0, dtype, hidden), (*batch, classes))
    return _loss.of_labels(align(given._replace(x=stand_in)), targets, options, terms_of)
