"""Replace a directory of outputs atomically, and keep every file in it that is not an output."""

import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from neurosvm.errors import InputError
from neurosvm.io.files import make_partial_path

OutputLister = Callable[[Path], Collection[str]]  # the outputs in a directory, as relative POSIX paths


@contextmanager
def atomic_directory(directory: Path, list_outputs: OutputLister) -> Iterator[Path]:
    """Replace a directory if the block succeeds.

    Parameters
    ----------
    directory : Path
        The directory to create or replace.
    list_outputs : callable
        Lists the outputs in a directory, as relative POSIX paths. Every other entry moves to the new directory.

    Yields
    ------
    Path
        An empty directory to write in.
    """
    directory = directory.resolve()
    recover_directory(directory, list_outputs)
    partial = make_partial_path(directory)
    partial.mkdir(parents=True)
    try:
        yield partial
        if directory.exists():
            _plan_moves(directory, partial, list_outputs)  # detect a name conflict before either directory changes
            directory.rename(_get_backup_path(directory))
        partial.rename(directory)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        recover_directory(directory, list_outputs)


def recover_directory(directory: Path, list_outputs: OutputLister) -> None:
    """Roll back or complete an interrupted `atomic_directory` with the same `directory` and `list_outputs`."""
    directory = directory.resolve()
    backup = _get_backup_path(directory)
    if not backup.exists():
        return
    if not directory.exists():
        backup.rename(directory)
        return
    for source, destination in _plan_moves(backup, directory, list_outputs):
        destination.parent.mkdir(parents=True, exist_ok=True)
        source.rename(destination)
    shutil.rmtree(backup.rename(make_partial_path(directory)), ignore_errors=True)


def _get_backup_path(directory: Path) -> Path:
    return directory.with_name(f".{directory.name}.previous")


def _plan_moves(old: Path, new: Path, list_outputs: OutputLister) -> list[tuple[Path, Path]]:
    """Return the source and the destination of each entry of `old` that is not an output."""
    outputs = set(map(Path, list_outputs(old)))
    output_directories = {parent for path in outputs for parent in path.parents}
    moves = []
    pending = sorted(old.iterdir())
    while pending:
        source = pending.pop()
        relative = source.relative_to(old)
        destination = new / relative
        is_directory = source.is_dir() and not source.is_symlink()
        if is_directory and (relative in output_directories or destination.is_dir()):
            pending += source.iterdir()
        elif is_directory or relative not in outputs:
            if destination.exists():
                raise InputError(f"{source} was not written by neurosvm and would be overwritten; move or rename it")
            moves.append((source, destination))
    return moves
