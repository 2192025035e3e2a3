"""The feature matrix, each fold's selection of its columns, and the resulting Gram matrices."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.learn.grams import compute_fold_grams, compute_gram
from neurosvm.learn.transformers.confounds import ConfoundRegressor
from neurosvm.matrix import Columns, FeatureMatrix


@dataclass(eq=False, slots=True)
class FoldSelection:
    """The columns of one fold.

    Attributes
    ----------
    columns : ndarray of shape (n_selected,)
        Ascending indices.
    scales : ndarray of shape (n_selected,)
        The factor of each column.
    """

    columns: Array
    scales: Array

    def compute_weights(self, combination: Array) -> Array:
        """Convert a combination of unscaled rows (n_features,) to a weight vector, zero for unselected columns."""
        weights = np.zeros_like(combination)
        weights[self.columns] = combination[self.columns] * self.scales**2
        return weights


@dataclass(frozen=True, eq=False)
class Selection:
    """The columns of a batch of folds, in compressed sparse row layout.

    Attributes
    ----------
    starts : ndarray of shape (n_folds + 1,)
        Fold f uses ``columns[starts[f]:starts[f + 1]]``. With two entries, all folds share one selection.
    columns, scales : ndarray of shape (starts[-1],)
        As in `FoldSelection`.
    grams : ndarray of shape (n_folds, n_samples, n_samples) or None
        Precomputed Gram matrices; the other attributes are then empty.
    """

    starts: Array
    columns: Array
    scales: Array
    grams: Array | None = None

    @classmethod
    def from_folds(cls, folds: Sequence[FoldSelection]) -> "Selection":
        """Concatenate the selections of `folds`."""
        starts = np.cumsum([0, *(len(fold.columns) for fold in folds)])
        columns = np.concatenate([fold.columns for fold in folds])
        scales = np.concatenate([fold.scales for fold in folds])
        return cls(starts, columns, scales)

    def get_fold(self, fold: int) -> FoldSelection:
        """Return the selection of the fold with index `fold`."""
        fold %= len(self.starts) - 1
        entries = slice(self.starts[fold], self.starts[fold + 1])
        return FoldSelection(self.columns[entries], self.scales[entries])

    def count_columns(self, column_count: int) -> Array:
        """Count the folds that select each of `column_count` columns."""
        return np.bincount(self.columns, minlength=column_count)

    def compute_kernel_weights(self, regions: Array, region_count: int) -> Array | None:
        """Return any learned weights (n_folds, `region_count`) of the `regions` (n_features,) of the columns."""
        return None


# Takes training masks (n_folds, n_samples) and their regressor. A result of None selects every column, unscaled.
Selector = Callable[[Array, ConfoundRegressor], Selection | None]


def select_all_columns(train: Array, regressor: ConfoundRegressor) -> None:
    """Select every column, unscaled, as a `Selector`."""


class Features:
    """A feature matrix whose columns are all used, unscaled. Subclasses select or scale columns in each fold.

    Parameters
    ----------
    data : ndarray or FeatureMatrix of shape (n_samples, n_features)
        Used in single precision.
    """

    def __init__(self, data: Array | FeatureMatrix) -> None:
        self.data = to_feature_matrix(data)
        # Each fold is centred again on its training rows; this offset only limits rounding errors.
        self.centre = self.data.reduce_columns(lambda values: values.mean(axis=0, dtype=float)).astype(np.float32)
        self._full_grams: dict[type, Array] = {}

    def iter_selectors(self, label_vectors: Array) -> Iterator[Selector]:
        """Yield a `Selector` for each row of `label_vectors` (n_vectors, n_samples)."""
        for _ in label_vectors:
            yield select_all_columns

    def iter_fold_selectors(self, label_vectors: Array, trains: Sequence[Array]) -> Iterator[Selector]:
        """As `iter_selectors`, given each vector's training masks, whose selections may share a pass over the data."""
        return self.iter_selectors(label_vectors)

    def estimate_fold_bytes(self, *, is_observed: bool) -> int:
        """Estimate the memory of one fold's own Gram matrix and selection, for observed or permuted labels."""
        return 0

    def cache_grams(self, confounds: Array, trains: Iterable[Array]) -> None:
        """Prepare for the recurring training masks in `trains`, with `confounds`, where that is faster."""

    def read_centred(self, columns: Columns) -> Array:
        """Return a new array (n_columns, n_samples) of the centred `columns`."""
        return np.subtract(self.data.read(columns).T, self.centre[columns, None], order="C")

    def combine_rows(self, coefficients: Array) -> Array:
        """Compute ``coefficients @ data``, for `coefficients` (n_combinations, n_samples) whose rows sum to zero."""
        rounded = coefficients.astype(np.float32)
        combinations = rounded @ self.data
        for combination, rounding_error in zip(combinations, rounded.sum(axis=1, dtype=float), strict=True):
            combination -= rounding_error * self.centre
        return combinations

    def compute_adjusted(self, regressor: ConfoundRegressor, columns: Array | None, rows: Array | None = None) -> Array:
        """Compute the residuals of one fold's confound regression.

        Parameters
        ----------
        regressor : ConfoundRegressor
            A batch of one fold.
        columns, rows : ndarray or None
            Indices, or for `rows` a mask; None means all.

        Returns
        -------
        ndarray of float32, shape (n_rows, n_columns)
            A new array.
        """
        data = self.data if columns is None else self.data.take_columns(columns)
        centre = self.centre if columns is None else self.centre[columns]
        confounds = (regressor.confounds if rows is None else regressor.confounds[rows]).astype(np.float32)
        operator = regressor.operators[0].astype(np.float32)
        adjusted = np.empty((len(confounds), len(centre)), np.float32)
        for tile in data.iter_tiles():
            values = tile.values - centre[tile.columns]
            adjusted[:, tile.columns] = (values if rows is None else values[rows]) - confounds @ (operator @ values)
        return adjusted

    def compute_grams(self, selection: Selection | None, dtype: type = np.float64) -> Array:
        """Compute the Gram matrices (n_folds or 1, n_samples, n_samples) of the selected, unadjusted columns."""
        row_count, column_count = self.data.shape
        if selection is None:
            if not self._full_grams:
                gram = np.empty((row_count, row_count))
                compute_gram(self.read_centred, np.arange(column_count), None, gram, "Gram matrix")
                self._full_grams[np.float64] = gram[None]
            if dtype not in self._full_grams:
                self._full_grams[dtype] = self._full_grams[np.float64].astype(dtype)
            return self._full_grams[dtype]
        if selection.grams is not None:
            return selection.grams.astype(dtype, copy=False)
        return compute_fold_grams(
            self.read_centred, self.data.shape, selection.starts, selection.columns, selection.scales, dtype
        )


def to_feature_matrix(data: Array | FeatureMatrix) -> FeatureMatrix:
    """Wrap `data` in single precision, with a copy only if it has another type."""
    matrix = FeatureMatrix(data)
    return matrix if matrix.read(slice(0)).dtype == np.float32 else FeatureMatrix(np.asarray(matrix, np.float32))
