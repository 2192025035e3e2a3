"""Stream rows once into a matrix on disk, which later analyses of any of its rows and columns reuse.

Rows are appended in blocks to a .rows file, from which a killed run resumes. That file is then rewritten by column.
"""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from neurosvm import METHOD_VERSION, __version__
from neurosvm._utils.progress import create_progress_bar
from neurosvm._utils.threads import map_threads
from neurosvm._utils.typing import Array
from neurosvm.io.archive import load_archive, save_archive
from neurosvm.io.files import atomic_file, remove_partial_files
from neurosvm.io.locks import file_lock
from neurosvm.matrix import Columns, FeatureMatrix, list_slices
from neurosvm.matrix.files import ArrayFile, read_records

logger = logging.getLogger(__name__)

_BLOCK_VALUES = 2**24
_KEPT_COUNT = 2  # of each kind, besides those in use
_IN_USE_SECONDS = 60  # another process may be writing such a file, or be about to link it
_FINAL_WIDTH = 2048


@dataclass(frozen=True, eq=False)
class MatrixKey:
    """What a matrix holds.

    Attributes
    ----------
    kind : str
        A word for file names and messages.
    method : str
        Describes everything but the row and the column that determines a value.
    rows : list of str
        Identifies the source of each row.
    columns : ndarray of int
        Identifies each column, in ascending order.
    """

    kind: str
    method: str
    rows: list[str]
    columns: Array

    @property
    def prefix(self) -> str:
        """The start of the file name of every matrix that could hold this one."""
        return f"{self.kind}-{_compute_digest(repr((__version__, METHOD_VERSION, self.method)).encode())}"

    @property
    def name(self) -> str:
        """The file name, without a suffix."""
        return f"{self.prefix}-{_compute_digest(repr(self.rows).encode() + self.columns.tobytes())}"


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    """The `rows` and `columns`, as indices, of the matrix in the .npy file `path`."""

    path: Path
    rows: Array
    columns: Array

    def open(self) -> FeatureMatrix:
        """Open the matrix, and mark it as recently used."""
        with suppress(OSError):  # another user's file
            os.utime(self.path)
        return FeatureMatrix.open(self.path).take_columns(self.columns).take_rows(self.rows)


def read_rows(read_row: Callable[[int], Array], shape: tuple[int, int], label: str) -> Array:
    """Read every row into a float32 array of `shape`, in parallel threads. `label` names the progress bar."""
    values = np.empty(shape, np.float32)
    with create_progress_bar(label, len(values)) as bar:
        for row, row_values in enumerate(map_threads(read_row, range(len(values)))):
            values[row] = row_values
            bar.update()
    return values


def find_matrix(directory: Path, key: MatrixKey) -> StoredMatrix | None:
    """Find a matrix in `directory` that holds all the rows and columns of `key`."""
    for path in sorted(directory.glob(f"{key.prefix}-*.npy")):
        with suppress(FileNotFoundError, EOFError, BadZipFile):
            stored = load_archive(path.with_suffix(".npz"), MatrixKey, import_functions=False)
            indices = {row: index for index, row in enumerate(stored.rows)}
            if all(row in indices for row in key.rows) and np.isin(key.columns, stored.columns).all():
                rows = np.array([indices[row] for row in key.rows])
                return StoredMatrix(path, rows, np.searchsorted(stored.columns, key.columns))
    return None


def store_matrix(
    directory: Path, key: MatrixKey, open_reader: Callable[[], Callable[[int], Array]], label: str
) -> StoredMatrix:
    """Find a matrix, or else write it.

    Parameters
    ----------
    directory : Path
        The cache. Matrices that were not used recently are removed from it.
    key : MatrixKey
    open_reader : callable
        Returns the function from a row's index to its values.
    label : str
        Names the progress bar.

    Returns
    -------
    StoredMatrix
    """
    path = directory / f"{key.name}.npy"
    with file_lock(path.with_suffix(".lock")) as is_locked:
        stored = find_matrix(directory, key)
        if stored:
            logger.info(f"Reusing the {key.kind} in {stored.path}")
            return stored
        _remove_unused(directory, key)
        shape = (len(key.rows), len(key.columns))
        # Without a lock, another process could be writing the same blocks.
        rows_path = path.with_suffix(".rows" if is_locked else f".{os.urandom(6).hex()}.rows")
        if is_locked:
            remove_partial_files(directory, path.name)
        blocks = _write_blocks(rows_path, shape, open_reader(), label)
        with atomic_file(path.with_suffix(".npz")) as partial:
            save_archive(partial, key)
        with atomic_file(path) as partial:
            blocks.save(partial, width=_FINAL_WIDTH)
        rows_path.unlink()
    return StoredMatrix(path, np.arange(shape[0]), np.arange(shape[1]))


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _write_blocks(path: Path, shape: tuple[int, int], read_row: Callable[[int], Array], label: str) -> FeatureMatrix:
    """Append the blocks of rows that `path` lacks, each in Fortran order, and return the matrix of all of them."""
    row_count, column_count = shape
    row_bytes = 4 * column_count
    file = ArrayFile(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), path)
    blocks = list_slices(row_count, max(_BLOCK_VALUES // column_count, 1))
    pending = [block for block in blocks if block.stop * row_bytes > path.stat().st_size]
    first_row = pending[0].start if pending else row_count
    if first_row:
        logger.info(f"{label}: resuming after {first_row} of {row_count}")
    with create_progress_bar(label, row_count - first_row) as bar:
        rows = map_threads(read_row, range(first_row, row_count))
        for block in pending:
            values = np.empty((block.stop - block.start, column_count), np.float32)
            for row in values:
                row[:] = next(rows)
                bar.update()
            for columns in list_slices(column_count, _FINAL_WIDTH):  # a transposition that stays in the CPU cache
                file.write(values[:, columns].T, block.start * row_bytes + 4 * len(values) * columns.start)
            os.fsync(file.descriptor)

    def read_columns(columns: Columns) -> Array:
        return np.hstack(
            [
                read_records(file, block.start * row_bytes, (column_count, block.stop - block.start), columns)
                for block in blocks
            ]
        ).T

    return FeatureMatrix.from_reader(shape, read_columns)


def _remove_unused(directory: Path, key: MatrixKey) -> None:
    """Make room for the matrix of `key`. A process that has a removed file open keeps its values."""
    with suppress(FileNotFoundError):  # another process is doing the same
        paths: Sequence[Path] = [*directory.glob(f"{key.kind}-*.npy"), *directory.glob(f"{key.kind}-*.rows")]
        times = {path: path.stat().st_mtime for path in paths if path.stem != key.name}
        for path in sorted(times, key=times.__getitem__, reverse=True)[_KEPT_COUNT - 1 :]:
            if time.time() - times[path] > _IN_USE_SECONDS:
                path.unlink()
                path.with_suffix(".npz").unlink(missing_ok=True)
