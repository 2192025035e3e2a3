"""Gram matrices of scaled columns, summed over tiles of columns."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np
import scipy.linalg  # noqa: F401  (numba's matrix product; loaded now so that thread limits reach it)

from neurosvm._utils.jit import compile_kernel
from neurosvm._utils.progress import create_progress_bar
from neurosvm._utils.threads import map_threads
from neurosvm._utils.typing import Array
from neurosvm.matrix import list_slices

# From ascending column indices to a new float32 array of shape (n_columns, n_samples).
ColumnReader = Callable[[Array], Array]

TILE_COLUMNS = 2048  # columns that are summed in single precision at a time
_BLOCK_ROWS = 512
MAX_NARROW_COLUMNS = 32  # of a matrix whose folds are multiplied in one call
_MAX_SHARED_TILE_ROWS = 256  # of a matrix whose folds are too small for a call each


def compute_gram(
    read: ColumnReader, columns: Array, scales: Array | None, out: Array, label: str | None = None
) -> None:
    """Compute one Gram matrix, in blocks of its lower triangle.

    Parameters
    ----------
    read : callable
    columns : ndarray of shape (n_columns,)
    scales : ndarray of shape (n_columns,) or None
        The factor of each column.
    out : ndarray of shape (n_samples, n_samples)
        Receives the result.
    label : str, optional
        Names a progress bar.
    """
    blocks = list_slices(len(out), math.ceil(len(out) / math.ceil(len(out) / _BLOCK_ROWS)))
    pairs = [(first, second) for index, first in enumerate(blocks) for second in blocks[: index + 1]]
    mapper = map_threads if len(pairs) > 1 else map

    def add_block(tile: Array, is_first: bool, pair: tuple[slice, slice]) -> None:
        if is_first:
            np.matmul(tile[:, pair[0]].T, tile[:, pair[1]], out=out[pair])
        else:
            out[pair] += tile[:, pair[0]].T @ tile[:, pair[1]]

    parts = list_slices(len(columns), TILE_COLUMNS) or [slice(0, 0)]
    with create_progress_bar(label, len(parts)) if label and len(parts) > 1 else nullcontext() as bar:
        for part in parts:
            tile = read(columns[part])
            if scales is not None:
                tile *= scales[part, None]
            list(mapper(partial(add_block, tile, part.start == 0), pairs))
            if bar is not None:
                bar.update()
    for first, second in pairs:
        if first != second:
            out[second, first] = out[first, second].T


def compute_fold_grams(
    read: ColumnReader, shape: tuple[int, ...], starts: Array, columns: Array, scales: Array, dtype: type
) -> Array:
    """Compute the Gram matrix of each fold.

    Parameters
    ----------
    read : callable
    shape : tuple of int
        (n_samples, n_features).
    starts, columns, scales : ndarray
        As in `Selection`.
    dtype : type

    Returns
    -------
    ndarray of shape (n_folds, n_samples, n_samples)
    """
    row_count, column_count = shape
    fold_count = len(starts) - 1
    if column_count <= MAX_NARROW_COLUMNS:
        squares: Array = np.zeros((fold_count, column_count, 1), dtype)
        squares[np.repeat(np.arange(fold_count), np.diff(starts)), columns, 0] = np.square(scales, dtype=dtype)
        values: Array = read(np.arange(column_count)).astype(dtype, copy=False)
        return values.T @ (squares * values)
    if row_count > _MAX_SHARED_TILE_ROWS or fold_count == 1:
        grams: Array = np.empty((fold_count, row_count, row_count), dtype)
        for gram, start, stop in zip(grams, starts[:-1], starts[1:], strict=True):
            compute_gram(read, columns[start:stop], scales[start:stop], gram)
        return grams
    # Folds share most of their columns, so each tile of those is read once.
    grams = np.zeros((fold_count, row_count, row_count), dtype)
    is_used = np.zeros(column_count, bool)
    is_used[columns] = True
    used_columns = np.flatnonzero(is_used)
    tile_indices = np.empty(column_count, np.uint32)
    cursors = starts[:-1].copy()
    product = np.empty((row_count, row_count), np.float32)
    for part in list_slices(len(used_columns), TILE_COLUMNS):
        tile_columns = used_columns[part]
        tile_indices[tile_columns] = np.arange(len(tile_columns))
        tile = read(tile_columns)
        _add_tile(
            tile, tile_columns[-1], tile_indices, cursors, starts, columns, scales, np.empty_like(tile), product, grams
        )
    return grams


@compile_kernel(fastmath=True)
def _add_tile(
    tile: Array,
    last_column: int,
    tile_indices: Array,
    cursors: Array,
    starts: Array,
    columns: Array,
    scales: Array,
    fold_tile: Array,
    product: Array,
    out: Array,
) -> None:
    """Add to `out` the products of each fold's columns from its cursor to `last_column`, and advance the cursor."""
    row_count = tile.shape[1]
    for fold in range(len(out)):
        cursor = cursors[fold]
        width = 0
        while cursor + width < starts[fold + 1] and columns[cursor + width] <= last_column:
            tile_index = tile_indices[columns[cursor + width]]
            scale = scales[cursor + width]
            for i in range(row_count):
                fold_tile[width, i] = tile[tile_index, i] * scale
            width += 1
        if width:
            cursors[fold] += width
            np.dot(fold_tile[:width].T, fold_tile[:width], product)
            for i in range(row_count):
                for j in range(row_count):
                    out[fold, i, j] += product[i, j]
