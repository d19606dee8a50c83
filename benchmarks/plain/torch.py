"""`torch` and `torch.nn.functional`."""

import torch
import torch.nn.functional as F

from benchmarks.plain.base import Plain


class Functional(Plain):
    xp = torch

    def softmax(self, x, axis=-1, temperature=None, where=None, dtype=None):
        return torch.softmax(self.prepare(x, temperature, where), axis, dtype)

    def log_softmax(self, x, axis=-1, temperature=None, where=None, dtype=None):
        return torch.log_softmax(self.prepare(x, temperature, where), axis, dtype)

    def logsumexp(self, x, axis=-1, where=None, keepdims=False, weights=None, return_sign=False):
        if weights is None:
            return torch.logsumexp(self.prepare(x, None, where), axis, keepdims)
        top = x.detach().amax(axis, keepdim=True)
        total = (weights * (x - top).exp()).sum(axis)
        result = total.abs().log() + top.squeeze(axis)
        return (result, total.sign()) if return_sign else result

    def linear(self, hidden, weight, bias):
        return F.linear(hidden, weight, bias).float()

    def pick(self, x, y, axis=-1):
        if y.ndim == x.ndim:
            return x.gather(axis, y)
        return x.gather(axis, y.unsqueeze(axis)).squeeze(axis)

    def cross_entropy(
        self, logits, y, axis=-1, reduction="mean", class_weight=None, sample_weight=None,
        z_loss=0, temperature=None, where=None, **rest,
    ):  # fmt: skip
        x = self.prepare(logits, temperature, where)
        if class_weight is not None:
            rest["weight"] = class_weight.to(x.dtype)
        by_row = z_loss or sample_weight is not None
        losses = _cross_entropy(x, y, axis, reduction="none" if by_row else reduction, **rest)
        if not by_row:
            return losses
        if z_loss:
            losses = losses + z_loss * torch.logsumexp(logits, axis) ** 2
        if sample_weight is None:
            return losses.mean()
        return (losses * sample_weight).sum() / sample_weight.sum()

    def binary_cross_entropy(self, x, y, sample_weight=None, **rest):
        if sample_weight is None:
            return F.binary_cross_entropy_with_logits(x, y, **rest)
        total = F.binary_cross_entropy_with_logits(x, y, sample_weight, reduction="sum", **rest)
        return total / sample_weight.sum()

    def top_log_probs(self, x, k, axis=-1, temperature=None, where=None):
        return tuple(self.log_softmax(x, axis, temperature, where).topk(k, axis))

    def fit_temperature(self, x, y, sample_weight=None, **rest):
        from benchmarks.frameworks.numpy import NumPy

        if sample_weight is not None:
            rest["sample_weight"] = sample_weight.cpu().numpy()
        return NumPy().plain.fit_temperature(x.float().cpu().numpy(), y.cpu().numpy(), **rest)


def _cross_entropy(x, y, axis, **options):
    """PyTorch wants the classes on axis 1. Views put them there where they can."""
    if x.ndim == 1 or axis == 1 or (axis == -1 and x.ndim == 2):
        return F.cross_entropy(x, y, **options)
    if axis == 0:
        losses = F.cross_entropy(x[None], y[None], **options)
    else:
        x = x.movedim(axis, -1).flatten(0, -2)
        targets = y.movedim(axis, -1).flatten(0, -2) if y.is_floating_point() else y.flatten()
        losses = F.cross_entropy(x, targets, **options)
    return losses.view(y.shape) if losses.ndim else losses
