"""Every use of Dask's private names."""

from collections.abc import Callable
from typing import Any

from dask.blockwise import Blockwise
from dask.task_spec import Task


def empty_chunk(array: Any) -> Any:
    """An empty array of the type of the chunks."""
    return array._meta


def wrap_tasks(layer: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace the function that a blockwise layer runs on each chunk. Leave other layers alone."""
    if isinstance(layer, Blockwise):
        task = layer.task
        layer.task = Task(task.key, wrap(task.func), *task.args, **task.kwargs)
