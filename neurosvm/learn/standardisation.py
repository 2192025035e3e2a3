"""Scaling of every column by the standard deviation of each fold's adjusted training rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from neurosvm._utils.progress import create_progress_bar
from neurosvm._utils.threads import map_threads
from neurosvm._utils.typing import Array
from neurosvm.learn.features import Features, FoldSelection, Selection, Selector
from neurosvm.learn.grams import TILE_COLUMNS
from neurosvm.learn.transformers.confounds import ConfoundRegressor
from neurosvm.matrix import FeatureMatrix, list_slices

_MAX_CACHE_BYTES = 2e8
_CACHE_SHAPE_THRESHOLD = 120  # Gram matrices are cached for up to this many rows, and more columns than this
_CACHE_BLOCK_FOLDS = 320
_CACHE_TILE_COLUMNS = 512


@dataclass(frozen=True, eq=False, kw_only=True)
class _CachedSelection(Selection):
    """Every column, with its `grams`. Only weights need the scales (n_folds, n_features), of `compute_scales`."""

    compute_scales: Callable[[], Array]

    def get_fold(self, fold: int) -> FoldSelection:
        return FoldSelection(self.columns, self.compute_scales()[fold])

    def count_columns(self, column_count: int) -> Array:
        return np.full(column_count, len(self.compute_scales()))


class StandardisedFeatures(Features):
    """Every column of `data`, divided by the standard deviation of its adjusted training rows."""

    def __init__(self, data: Array | FeatureMatrix) -> None:
        super().__init__(data)
        self._columns = np.arange(self.data.shape[1], dtype=np.int32)
        self._grams: dict[bytes, Array] = {}  # upper triangles, by training mask

    def iter_selectors(self, label_vectors: Array) -> Iterator[Selector]:
        """Yield the same label-independent `Selector` for each row of `label_vectors`."""
        for _ in label_vectors:
            yield self._scale_all_columns

    def estimate_fold_bytes(self, *, is_observed: bool) -> int:
        """Estimate the memory of one fold's Gram matrix and scales."""
        column_bytes = 4 * is_observed if self._grams else 12
        return 8 * len(self.data) ** 2 + column_bytes * self.data.shape[1]

    def cache_grams(self, confounds: Array, trains: Iterable[Array]) -> None:
        """For a wide matrix of few rows, compute the Gram matrix of each mask in `trains`, with `confounds`."""
        row_count, column_count = self.data.shape
        if not row_count <= _CACHE_SHAPE_THRESHOLD < column_count:
            return
        distinct = {mask.tobytes(): None for train in trains for mask in train}
        keys = list(distinct)[: int(_MAX_CACHE_BYTES / (2 * row_count * (row_count + 1)))]
        masks = np.frombuffer(b"".join(keys), bool).reshape(-1, row_count)
        blocks = list_slices(len(masks), _CACHE_BLOCK_FOLDS)
        with create_progress_bar("Gram matrices", len(masks)) as bar:
            results = map_threads(lambda block: self._compute_triangles(confounds, masks[block]), blocks)
            for block, triangles in zip(blocks, results, strict=True):
                self._grams.update(zip(keys[block], triangles, strict=True))
                bar.update(len(triangles))

    def _compute_triangles(self, confounds: Array, train: Array) -> Array:
        """The folds' squared scales times the products of each pair of rows: one matrix product for all folds."""
        compute_scales = build_scaler(train, ConfoundRegressor.fit(confounds, train))
        row_count = len(self.data)
        ends = np.cumsum(np.arange(row_count, 0, -1))
        triangles = np.zeros((len(train), ends[-1]))
        products = np.empty((ends[-1], _CACHE_TILE_COLUMNS), np.float32)
        for tile in self.data.iter_tiles(_CACHE_TILE_COLUMNS):
            values = np.subtract(tile.values, self.centre[tile.columns], order="C")
            tile_products = products[:, : values.shape[1]]
            for row, end in enumerate(ends):
                np.multiply(values[row:], values[row], out=tile_products[end - row_count + row : end])
            triangles += np.square(compute_scales(values.astype(float))) @ tile_products.T
        return triangles.astype(np.float32)

    def _scale_all_columns(self, train: Array, regressor: ConfoundRegressor) -> Selection:
        compute_scales = partial(compute_training_scales, self.data, self.centre, train, regressor)
        if self._grams and all(mask.tobytes() in self._grams for mask in train):
            triangles = np.array([self._grams[mask.tobytes()] for mask in train])
            grams = triangles.take(_get_triangle_indices(len(self.data)), axis=1)
            return _CachedSelection(
                np.zeros(2, int), self._columns, np.zeros(0), grams, compute_scales=cache(compute_scales)
            )
        starts = np.arange(len(train) + 1) * len(self._columns)
        return Selection(starts, np.tile(self._columns, len(train)), compute_scales().ravel())


def compute_training_scales(data: FeatureMatrix, centre: Array, train: Array, regressor: ConfoundRegressor) -> Array:
    """Compute the reciprocal standard deviation of each column's adjusted training rows.

    Parameters
    ----------
    data : FeatureMatrix of shape (n_samples, n_features)
    centre : ndarray of shape (n_features,)
        An offset that limits rounding errors.
    train : ndarray of bool, shape (n_folds, n_samples)
    regressor : ConfoundRegressor

    Returns
    -------
    ndarray of float32, shape (n_folds, n_features)
        0 where the adjusted training rows are constant.
    """
    compute_scales = build_scaler(train, regressor)
    scales = np.empty((len(train), len(centre)), np.float32)
    for tile in data.iter_tiles(min(TILE_COLUMNS, data.tile_width)):
        scales[:, tile.columns] = compute_scales(np.subtract(tile.values, centre[tile.columns], dtype=float))
    return scales


def build_scaler(train: Array, regressor: ConfoundRegressor) -> Callable[[Array], Array]:
    """Build `compute_training_scales` of `train` and `regressor`, for centred float64 columns that it overwrites."""
    weights = train.astype(float)
    bases = (regressor.whitening @ regressor.confounds.T) * weights[:, None]
    degrees_of_freedom = weights.sum(axis=1, keepdims=True) - 1

    def compute_scales(values: Array) -> Array:
        explained_squares = sum((bases[:, confound] @ values) ** 2 for confound in range(bases.shape[1]))
        total_squares = weights @ np.square(values, out=values)
        residual_squares = total_squares - explained_squares
        residual_squares[residual_squares <= 1e-10 * total_squares] = np.inf
        return np.sqrt(degrees_of_freedom / residual_squares).astype(np.float32)

    return compute_scales


@cache
def _get_triangle_indices(size: int) -> Array:
    """The index of each entry (size, size) of a symmetric matrix in its upper triangle."""
    indices = np.zeros((size, size), np.intp)
    indices[np.triu_indices(size)] = np.arange(size * (size + 1) // 2)
    return np.maximum(indices, indices.T)
