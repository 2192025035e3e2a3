"""Keep the finished blocks of a long step, from which a run resumes and the tasks of an array are merged."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from zipfile import BadZipFile

from neurosvm._utils.threads import map_threads
from neurosvm._utils.workspace import get_workspace
from neurosvm.io.archive import load_archive, save_archive
from neurosvm.io.files import atomic_file

Item = TypeVar("Item")
Result = TypeVar("Result")


class TaskComplete(Exception):
    """A task of an array has finished its blocks, without which the step has no result."""


def map_blocks(
    name: str,
    function: Callable[[Item], Result],
    items: Sequence[Item],
    mapper: Callable[[Callable[[int], Any], Iterable[int]], Iterator[Any]] = map_threads,
) -> Iterator[tuple[Item, Result]]:
    """Apply a function to each item whose result the workspace does not hold yet, and add that result.

    Parameters
    ----------
    name : str
        Unique within the analysis.
    function : callable
        Returns what `save_archive` accepts.
    items : sequence
        A task of an array takes only its share.
    mapper : callable
        `map_threads` or `map`.

    Returns
    -------
    iterator of tuple
        Each item with its result, in order.
    """
    workspace = get_workspace()

    def run_block(index: int) -> tuple[Item, Result]:
        item = items[index]
        return item, _load_or_compute(workspace.checkpoint_directory, f"{name} {index}", lambda: function(item))

    return mapper(run_block, select_share(range(len(items))))


def select_share(items: Sequence[Item]) -> Sequence[Item]:
    """Return the `items` of this task of an array, or all of them."""
    task_index, task_count = get_workspace().task or (0, 1)
    return items[task_index::task_count]


def run_step(name: str, function: Callable[[], Result]) -> Result:
    """Return the workspace's result of the step `name`, or else call `function` and keep its result."""
    return _load_or_compute(get_workspace().checkpoint_directory, name, function)


def _load_or_compute(directory: Path | None, name: str, function: Callable[[], Any]) -> Any:
    if directory is None:
        return function()
    path = directory / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.npz"
    with suppress(FileNotFoundError, EOFError, BadZipFile):  # a power failure can leave an incomplete file
        return load_archive(path, object, import_functions=False)
    result = function()
    with atomic_file(path) as partial:
        save_archive(partial, result)
    return result
