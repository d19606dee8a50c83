"""Train a Transformers language model without building its logits."""

try:
    from ._head import LinearHead
    from ._patch import head_of, patch, unpatch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "logitkit.transformers needs PyTorch and Transformers: pip install torch transformers",
        name=error.name,
    ) from error

__all__ = ["LinearHead", "head_of", "patch", "unpatch"]
