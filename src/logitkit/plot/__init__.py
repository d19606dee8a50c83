"""Charts of logits. They need matplotlib, which the extra `plot` installs."""

try:
    from ._bars import filtered, probabilities, temperatures
    from ._reliability import reliability
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "logitkit.plot needs matplotlib: pip install matplotlib", name=error.name
    ) from error

__all__ = ["filtered", "probabilities", "reliability", "temperatures"]
