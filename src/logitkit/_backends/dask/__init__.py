"""Dask."""

from .backend import DASK

__all__ = ["DASK"]
