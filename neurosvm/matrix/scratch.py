"""Working matrices, which the workspace keeps in memory or on disk."""

import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from neurosvm._utils.threads import map_threads
from neurosvm._utils.typing import Array
from neurosvm._utils.workspace import get_workspace
from neurosvm.matrix import ColumnTile, list_slices
from neurosvm.matrix.files import ArrayFile, read_records

_COMPUTED_VALUES = 2**15  # their intermediate arrays stay in the CPU cache
_MIN_COMPUTED_COLUMNS = 16


class TiledMatrix:
    """A float32 matrix whose tiles of columns are each contiguous, and are read in turn.

    Parameters
    ----------
    shape : tuple of int
    width : int
        The number of columns in a tile.
    order : {"C", "F"}
        The memory layout within a tile.
    """

    def __init__(self, shape: tuple[int, ...], width: int, order: Literal["C", "F"]) -> None:
        self.shape = shape
        self.tiles = list_slices(shape[1], width)
        self._order = order
        self._storage: Array | ArrayFile
        workspace = get_workspace()
        if workspace.fits_in_memory(4 * shape[0] * shape[1]):
            self._storage = np.empty(shape[0] * shape[1], np.float32)
        else:
            descriptor, name = tempfile.mkstemp(dir=workspace.scratch_directory)
            Path(name).unlink()  # so that a killed process leaves nothing
            self._storage = ArrayFile(descriptor, name)

    def fill(self, compute_columns: Callable[[slice], Array]) -> None:
        """Store ``compute_columns(columns)`` for all columns, in parallel threads, a few at a time."""
        width = max(_COMPUTED_VALUES // self.shape[0], _MIN_COMPUTED_COLUMNS)

        def fill_tile(columns: slice) -> None:
            shape = (self.shape[0], columns.stop - columns.start)
            tile = (
                np.empty(shape, np.float32, self._order) if isinstance(self._storage, ArrayFile) else self.read(columns)
            )
            for part in list_slices(shape[1], width):
                tile[:, part] = compute_columns(slice(columns.start + part.start, columns.start + part.stop))
            if isinstance(self._storage, ArrayFile):
                self._storage.write(tile.ravel(self._order), 4 * shape[0] * columns.start)

        list(map_threads(fill_tile, self.tiles))

    def read(self, columns: slice) -> Array:
        """Return the values of `columns`, which is one of `tiles`. They must not be modified."""
        start = self.shape[0] * columns.start
        stop = self.shape[0] * columns.stop
        if isinstance(self._storage, ArrayFile):
            flat = self._storage.read_into(np.empty(stop - start, np.float32), 4 * start)
        else:
            flat = self._storage[start:stop]
        return flat.reshape(self.shape[0], -1, order=self._order)

    def __iter__(self) -> Iterator[ColumnTile]:
        return (ColumnTile(columns, self.read(columns)) for columns in self.tiles)


@dataclass(frozen=True)
class RowFile:
    """A float32 matrix in a file, which is written in tiles of columns and read by row. An archive can refer to it.

    Attributes
    ----------
    path : Path
    shape : tuple of int
    """

    path: Path
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, row: int) -> Array:
        file = ArrayFile(os.open(self.path, os.O_RDONLY), self.path)
        return read_records(file, 0, (len(self), self.shape[1]), np.array([row]))[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, index: tuple[Array, slice], values: Array) -> None:
        file = ArrayFile(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), self.path)
        for row, row_values in zip(index[0].tolist(), values.astype(np.float32), strict=True):
            file.write(row_values, 4 * (row * self.shape[1] + index[1].start))


def allocate_rows(shape: tuple[int, ...]) -> Array | RowFile:
    """Allocate a float32 result of `shape`: beside the workspace's checkpoints, if it does not fit in memory."""
    workspace = get_workspace()
    if workspace.checkpoint_directory is None or workspace.fits_in_memory(4 * shape[0] * shape[1]):
        return np.empty(shape, np.float32)
    workspace.checkpoint_directory.mkdir(parents=True, exist_ok=True)
    return RowFile(workspace.checkpoint_directory / f"rows-{shape[0]}x{shape[1]}.f32", shape)
