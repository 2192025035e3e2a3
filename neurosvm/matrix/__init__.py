"""The samples-by-features matrix, in memory or on disk."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from neurosvm._utils.threads import map_threads
from neurosvm._utils.typing import Array
from neurosvm.errors import InputError, require_finite
from neurosvm.matrix.files import ArrayFile, read_records

Result = TypeVar("Result")
Columns = slice | Array  # consecutive columns, or indices

MAX_LOADED_BYTES = 2**27  # a matrix up to this size is held in memory, and a larger one is read at each use
TILE_VALUES = 2**19
MIN_TILE_WIDTH = 128
# Bounds on a feature's largest absolute value, within which float32 squares neither underflow nor overflow.
_MIN_MAGNITUDE = 1e-12
_MAX_MAGNITUDE = 1e15


@dataclass(frozen=True, eq=False)
class ColumnTile:
    """Consecutive `columns` of a matrix, and their `values` (n_samples, n_columns), which must not be modified."""

    columns: slice
    values: Array


class FeatureMatrix:
    """A samples-by-features matrix that is read in tiles of columns. `numpy.asarray` reads all of it.

    The tiles depend on the shape alone, so a result is the same wherever the values are kept.

    Parameters
    ----------
    values : ndarray or FeatureMatrix of shape (n_samples, n_features)
        It is not copied.
    """

    __array_ufunc__ = None  # so that an array's `@` defers to `__rmatmul__`

    def __init__(self, values: "Array | FeatureMatrix") -> None:
        self.shape: tuple[int, ...]
        self._source: Array | Callable[[Columns], Array]
        if isinstance(values, FeatureMatrix):
            self.shape = values.shape
            self._source = values._source
        else:
            self._source = np.asarray(values)
            self.shape = self._source.shape
        if len(self.shape) != 2:
            raise InputError(f"`values` has shape {self.shape}; expected (n_samples, n_features)")

    @classmethod
    def from_reader(cls, shape: tuple[int, ...], read: Callable[[Columns], Array]) -> "FeatureMatrix":
        """Build the float32 matrix of `shape` whose columns `read` returns. A small one is read at once."""
        matrix = cls(np.empty((0, 0)))
        matrix.shape = shape
        matrix._source = read
        return cls(np.asarray(matrix)) if 4 * shape[0] * shape[1] <= MAX_LOADED_BYTES else matrix

    @classmethod
    def open(cls, path: Path | str) -> "FeatureMatrix":
        """Open the .npy file `path`, of a float32 matrix in Fortran order, as `save` writes it."""
        header = np.load(path, mmap_mode="r")
        if header.dtype != np.float32 or not header.flags.f_contiguous:
            raise InputError(f"{path} must hold a float32 matrix in Fortran order")
        file = ArrayFile(os.open(path, os.O_RDONLY), path)
        offset = header.offset
        row_count, column_count = header.shape
        return cls.from_reader(
            header.shape, lambda columns: read_records(file, offset, (column_count, row_count), columns).T
        )

    def save(self, path: Path | str, width: int | None = None) -> None:
        """Write the matrix to the .npy file `path`, as float32 in Fortran order, in tiles of `width` columns."""
        with Path(path).open("wb") as stream:
            np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": True, "shape": self.shape})
            for tile in self.iter_tiles(width):
                stream.write(tile.values.T.astype("<f4", "C", copy=False).data)
            stream.flush()
            os.fsync(stream.fileno())  # after a power failure, a later run must not find unwritten values

    @property
    def tile_width(self) -> int:
        """The number of columns in a tile of about 2 MiB."""
        return max(TILE_VALUES // max(len(self), 1), MIN_TILE_WIDTH)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if isinstance(self._source, np.ndarray):
            return np.array(self._source, dtype=dtype, copy=copy)
        values = np.empty(self.shape, dtype or np.float32, "F")
        list(self.map_tiles(lambda tile: np.copyto(values[:, tile.columns], tile.values)))
        return values

    def __matmul__(self, weights: Array) -> Array:
        products = self.map_tiles(lambda tile: tile.values @ weights[tile.columns])
        return sum(products, np.zeros((len(self), *weights.shape[1:])))

    def __rmatmul__(self, coefficients: Array) -> Array:
        out = np.empty((*coefficients.shape[:-1], self.shape[1]), np.result_type(coefficients, np.float32))
        list(self.map_tiles(lambda tile: np.matmul(coefficients, tile.values, out=out[..., tile.columns])))
        return out

    def read(self, columns: Columns) -> Array:
        """Return the values (n_samples, n_columns) of `columns`, which must not be modified."""
        source = self._source
        if not isinstance(source, np.ndarray):
            return source(columns)
        if isinstance(columns, slice):
            return source[:, columns]
        return source.take(columns, axis=1) if source.flags.c_contiguous else source.T[columns].T

    def list_tiles(self, width: int | None = None) -> list[slice]:
        """List the columns of each tile of `width` columns; by default, of `tile_width`."""
        return list_slices(self.shape[1], self.tile_width if width is None else width)

    def iter_tiles(self, width: int | None = None) -> Iterator[ColumnTile]:
        """Read the tiles of `list_tiles(width)`, in order."""
        return (ColumnTile(columns, self.read(columns)) for columns in self.list_tiles(width))

    def map_tiles(self, function: Callable[[ColumnTile], Result], width: int | None = None) -> Iterator[Result]:
        """Apply `function` to the tiles of `list_tiles(width)` in parallel threads, and yield the results in order."""
        tiles = self.list_tiles(width)
        mapper = map_threads if len(tiles) > 1 else map
        return mapper(lambda columns: function(ColumnTile(columns, self.read(columns))), tiles)

    def reduce_columns(self, function: Callable[[Array], Array]) -> Array:
        """Join ``function(values)``, which has a last axis of one entry for each column, over the tiles."""
        results = list(self.map_tiles(lambda tile: function(tile.values)))
        return np.concatenate(results or [function(self.read(slice(0)))], axis=-1)

    def transform(self, function: Callable[[Array, Columns], Array], row_count: int | None = None) -> "FeatureMatrix":
        """Return the matrix of ``function(values, columns)``, which maps each column by itself to `row_count` rows."""

        def read(columns: Columns) -> Array:
            return function(self.read(columns), columns).astype(np.float32, "F", copy=False)

        return FeatureMatrix.from_reader((len(self) if row_count is None else row_count, self.shape[1]), read)

    def take_rows(self, rows: Array) -> "FeatureMatrix":
        """Return the matrix of the indices `rows`."""
        if np.array_equal(rows, np.arange(len(self))):
            return self
        return self.transform(lambda values, _: values.T[:, rows].T, len(rows))

    def take_columns(self, indices: Array) -> "FeatureMatrix":
        """Return the matrix of the columns `indices`."""
        if np.array_equal(indices, np.arange(self.shape[1])):
            return self
        return FeatureMatrix.from_reader((len(self), len(indices)), lambda columns: self.read(indices[columns]))


def list_slices(length: int, width: int) -> list[slice]:
    """Divide ``range(length)`` into slices of `width` indices, of which the last may be shorter."""
    if width < 1:
        raise InputError(f"`width` must be at least 1, and is {width}")
    return [slice(start, min(start + width, length)) for start in range(0, length, width)]


def check_matrix(data: Array | FeatureMatrix, sample_count: int) -> None:
    """Raise `InputError` unless `data` is 2D, has `sample_count` rows and is finite.

    Parameters
    ----------
    data : ndarray or FeatureMatrix
        The matrix to check.
    sample_count : int
        The expected number of rows.
    """
    shape = data.shape if isinstance(data, FeatureMatrix) else np.shape(data)
    if len(shape) != 2 or shape[0] != sample_count:
        raise InputError(f"data has shape {shape}; expected ({sample_count}, columns)")
    matrix = FeatureMatrix(data)
    for columns, is_finite in zip(
        matrix.list_tiles(), matrix.map_tiles(lambda tile: np.isfinite(tile.values).all()), strict=True
    ):
        if not is_finite:
            require_finite(matrix.read(columns), "data", first_column=columns.start)


def to_float32(values: Array, names: Sequence[object]) -> Array:
    """Copy a matrix to single precision.

    Parameters
    ----------
    values : ndarray of shape (n_samples, n_features)
        The matrix.
    names : sequence of length n_features
        The feature names, for the error message.

    Returns
    -------
    ndarray of shape (n_samples, n_features)
        A new C-contiguous float32 array.

    Raises
    ------
    InputError
        If the squares of a feature would overflow or underflow.
    """
    magnitudes = np.abs(values).max(axis=0, initial=0).astype(float)
    is_extreme = (magnitudes > _MAX_MAGNITUDE) | ((magnitudes > 0) & (magnitudes < _MIN_MAGNITUDE))
    if is_extreme.any():
        column = is_extreme.argmax()
        raise InputError(
            f"feature '{names[column]}' reaches {magnitudes[column]:.1g}; give it in units between 1e-12 and 1e15"
        )
    return np.array(values, np.float32, order="C")
