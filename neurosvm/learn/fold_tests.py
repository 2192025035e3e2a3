"""The voxels that pass a t-test on each fold's adjusted training rows, from the residuals of all rows.

Student's t is a function of r, the correlation of the labels y with a voxel's adjusted values. Let e be the voxel's
unit-norm residuals on the confounds Z of all rows, and D the rows outside a training set. Then

    r = (y'e - m_D'e_D) / sqrt(|y - mean|^2 (1 - |e_D|^2 - |W Z_D'e_D|^2)),

where m is the residual of y under the fold's confound regression, and W is its whitening matrix. The rows D cancel
exactly: this is the t-test of the training rows alone. The formula also bounds r over all folds, which excludes most
voxels before any fold is evaluated.
"""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
from scipy.special import betainccinv

from neurosvm._utils.threads import map_threads
from neurosvm._utils.typing import Array
from neurosvm.learn.transformers.confounds import ConfoundRegressor
from neurosvm.learn.vbm_mask_kernels import apply_coarse_bound, apply_cuts, apply_tight_bound, scan_folds, take_columns
from neurosvm.matrix import FeatureMatrix
from neurosvm.matrix.scratch import TiledMatrix
from neurosvm.settings.method import Method
from neurosvm.stats.linalg import compute_orthonormal_basis
from neurosvm.vbm.glm import compute_normalised_residuals

# The residuals are read in panels: wide ones for the many small passes of leave-one-out, and otherwise narrow ones that
# stay in the CPU cache while many folds are tested.
PANEL_VALUES = 2**22
_MAX_WIDE_PANEL_ROWS = 200
_NARROW_PANEL_VOXELS = 288
_SCANNED_VOXELS = 2048
_INITIAL_CAPACITY = 2048
_MAX_BOUNDED_HELD_OUT = 6  # with more held-out rows in a fold, the bound excludes too few voxels to save time
_MIN_FLOOR_CHI_SQUARE = 0.1  # n r^2, below which every voxel is considered
_FDR_INTERPOLATION_POINTS = 4096


class FoldTest:
    """One label vector in some folds.

    Parameters
    ----------
    labels : ndarray of shape (n_samples,)
        y: numbers, or the indicator of a class.
    products : ndarray of shape (n_voxels,)
        y'e, from `VoxelTester.compute_products`.
    train : ndarray of bool, shape (n_folds, n_samples)
    regressor : ConfoundRegressor
        Of those folds.
    """

    def __init__(self, labels: Array, products: Array, train: Array, regressor: ConfoundRegressor) -> None:
        self.products = products
        self.train_counts = train.sum(axis=1)
        self.label_squares = np.maximum(train @ labels**2 - (train @ labels) ** 2 / self.train_counts, 1e-3)
        self.held_out = ~train
        self.held_out_count = train.shape[1] - int(self.train_counts.min())
        self.label_residuals = regressor.transform(labels) * self.held_out  # m_D
        self.loadings = (regressor.whitening @ regressor.confounds.T) * self.held_out[:, None]  # W Z_D'
        self.floor = 0.0  # voxels with a lower r^2 are not considered

    @property
    def is_bound_useful(self) -> bool:
        """Whether to bound r first. With few held-out rows in all, reading them costs less."""
        is_dense = self.held_out.sum() >= self.held_out.shape[1] / 2
        return bool(self.floor and is_dense and self.held_out_count <= _MAX_BOUNDED_HELD_OUT)

    @cached_property
    def bound_terms(self) -> tuple[float, float, Array]:
        """The largest |m_D| and inflation, and the `row_terms` of `apply_tight_bound`."""
        residuals = self.label_residuals
        inflations = 1 + (self.loadings**2).sum(axis=(1, 2))
        extremes = [
            np.min(residuals, axis=0, where=self.held_out, initial=residuals.max()),
            np.max(residuals, axis=0, where=self.held_out, initial=residuals.min()),
            (inflations[:, None] * self.held_out).max(axis=0),
        ]
        row_terms = (np.array(extremes) * self.held_out.any(axis=0)).astype(np.float32)
        return np.linalg.norm(residuals, axis=1).max(), inflations.max(), row_terms

    def gather_held_out(self, width: int) -> tuple[Array, Array]:
        """Return the `rows` and `row_terms` of `scan_folds`, padded to `width`."""
        folds, rows = np.nonzero(self.held_out)
        positions = np.arange(len(folds)) - np.searchsorted(folds, folds)
        padded_rows = np.zeros((len(self.held_out), width), np.int64)
        padded_rows[folds, positions] = rows
        terms = np.zeros((len(self.held_out), 2 + self.loadings.shape[1], width), np.float32)
        terms[folds, 0, positions] = self.label_residuals[folds, rows]
        terms[folds, 1, positions] = 1
        terms[folds, 2:, positions] = self.loadings[folds, :, rows]
        return padded_rows, terms


class VoxelTester:
    """Holds the residuals e of a matrix, and runs a `FoldTest` on them.

    Parameters
    ----------
    data : FeatureMatrix of shape (n_samples, n_voxels)
    confounds : ndarray of shape (n_samples, n_confounds)
    method : Method
        Gives the cut.
    min_count : int
        The minimum number of voxels that a fold selects.
    """

    def __init__(self, data: FeatureMatrix, confounds: Array, method: Method, min_count: int) -> None:
        self._method = method
        self._min_count = min_count
        self._max_norm_cache: dict[int, Array] = {}
        self._critical_value_cache: dict[int, Array] = {}
        basis = compute_orthonormal_basis(confounds)
        width = PANEL_VALUES // len(data) // 16 * 16 + 16 if len(data) <= _MAX_WIDE_PANEL_ROWS else _NARROW_PANEL_VOXELS
        self._residuals = TiledMatrix(data.shape, width, "C")
        self._residuals.fill(lambda columns: compute_normalised_residuals(data.read(columns), None, basis))

    def compute_products(self, labels: Array) -> Array:
        """Compute y'e (n_vectors, n_voxels) for each row of `labels` (n_vectors, n_samples)."""
        products = np.empty((len(labels), self._residuals.shape[1]), np.float32)
        for tile in self._residuals:
            np.matmul(labels.astype(np.float32), tile.values, out=products[:, tile.columns])
        return products

    def select_voxels(self, tests: Sequence[FoldTest]) -> list[tuple[Array, Array, Array]]:
        """Return the result of `apply_cuts` for each of `tests`. Those that use no bound share a pass."""
        tables = []
        for test in tests:
            counts, table_indices = np.unique(test.train_counts, return_inverse=True)
            tables.append((table_indices, np.array([self._get_critical_values(int(count)) for count in counts])))
            test.floor = min(tables[-1][1].min(), self._estimate_floor(test))
        results: dict[int, tuple[Array, Array, Array]] = {}
        while len(results) < len(tests):
            pending = [index for index in range(len(tests)) if index not in results]
            group = pending[:1] if tests[pending[0]].is_bound_useful else pending
            scanned = self._scan([tests[index] for index in group])
            ends = np.cumsum([len(tests[index].held_out) for index in group])[:-1]
            for index, counts, *values in zip(group, *(np.split(array, ends) for array in scanned), strict=True):
                if counts.min() >= self._min_count:
                    results[index] = apply_cuts(counts, *values, *tables[index], self._min_count)
                else:
                    floor = tests[index].floor
                    tests[index].floor = (
                        0.7 * floor if floor * self._residuals.shape[0] > _MIN_FLOOR_CHI_SQUARE else 0.0
                    )
        return [results[index] for index in range(len(tests))]

    def _estimate_floor(self, test: FoldTest) -> float:
        """Estimate, from a subsample, an r^2 below each fold's strongest `_min_count` voxels."""
        stride = max(1, self._min_count // 8)
        subsample = np.abs(test.products[::stride])
        rank = len(subsample) - min(len(subsample), 2 * self._min_count // stride)
        factor = 0.85 if test.held_out_count <= _MAX_BOUNDED_HELD_OUT else 0.65  # larger test sets vary more
        return factor * np.partition(subsample, rank)[rank] ** 2 / test.label_squares.max()

    def _scan(self, tests: Sequence[FoldTest]) -> tuple[Array, Array, Array]:
        """Return the `counts`, `selected` and `statistics` of `scan_folds` for the folds of `tests`."""
        width = -(-max(test.held_out_count for test in tests) // 4) * 4
        rows, terms = map(np.concatenate, zip(*(test.gather_held_out(width) for test in tests), strict=True))
        fold_tests = np.repeat(np.arange(len(tests)), [len(test.held_out) for test in tests])
        label_squares = np.concatenate([test.label_squares for test in tests]).astype(np.float32)
        floors = np.array([test.floor for test in tests], np.float32)[fold_tests]
        workspace = np.empty((terms.shape[1], _SCANNED_VOXELS), np.float32)
        fold_terms = (fold_tests, rows, terms, label_squares, floors, workspace)
        counts = np.zeros(len(rows), np.int64)
        buffers = [np.empty((len(rows), _INITIAL_CAPACITY), dtype) for dtype in (np.int32, np.float32)]
        is_bounded = len(tests) == 1 and tests[0].is_bound_useful
        for tile in self._residuals:
            residuals = tile.values
            if is_bounded:
                candidates = self._find_candidates(tests[0], residuals, tile.columns)
                residuals = take_columns(residuals, candidates)
                voxels = candidates + np.int32(tile.columns.start)
                products = tests[0].products[voxels][None]
            else:
                voxels = np.arange(tile.columns.start, tile.columns.stop, dtype=np.int32)
                products = np.array([test.products[tile.columns] for test in tests])
            previous_counts = counts.copy()
            scan_folds(residuals, products, voxels, *fold_terms, counts, *buffers)
            if counts.max() >= buffers[0].shape[1]:
                capacity = min(4 * counts.max(), self._residuals.shape[1] + 1)
                buffers = [_widen(buffer, previous_counts.max(), capacity) for buffer in buffers]
                counts = previous_counts
                scan_folds(residuals, products, voxels, *fold_terms, counts, *buffers)
        return counts, buffers[0], buffers[1]

    def _find_candidates(self, test: FoldTest, residuals: Array, columns: slice) -> Array:
        """Return the indices in `columns` of the voxels that could reach the floor of `test` in some fold."""
        products = test.products[columns]
        max_norms = self._get_max_norms(test.held_out_count)[columns]
        max_label_norm, max_inflation, row_terms = test.bound_terms
        bounds = np.array([max_label_norm, max_inflation, 0.999 * test.floor * test.label_squares.min()], np.float32)
        is_candidate = apply_coarse_bound(products, max_norms, *bounds)
        # The tight bound reads every row of every voxel, which saves time if the folds would read more values.
        if np.count_nonzero(is_candidate) * (3 * len(test.held_out) + 4 * len(residuals)) > residuals.size:
            apply_tight_bound(is_candidate, residuals, products, max_norms, row_terms, test.held_out_count, *bounds)
        return np.flatnonzero(is_candidate).astype(np.int32)

    def _get_critical_values(self, row_count: int) -> Array:
        """Return the critical r^2 for `row_count` rows: one value, or for FDR one for each count of selected voxels."""
        if row_count not in self._critical_value_cache:
            cut = self._method.cut
            level = self._method.threshold
            voxel_count = self._residuals.shape[1]
            compute_critical = partial(betainccinv, 0.5, max(row_count - 2, 1) / 2)
            if cut == "fdr":
                ranks = np.geomspace(1, voxel_count, _FDR_INTERPOLATION_POINTS)
                table = np.interp(np.arange(1, voxel_count + 1), ranks, compute_critical(level * ranks / voxel_count))
            elif cut == "top":
                table = np.array([2.0])  # unattainable, so the minimum count decides
            else:
                table = np.array([compute_critical(level / voxel_count if cut == "fwe" else level)])
            self._critical_value_cache[row_count] = table.astype(np.float32)
        return self._critical_value_cache[row_count]

    def _get_max_norms(self, count: int) -> Array:
        """Return the norm of each voxel's `count` largest residuals, which bounds |e_D|."""

        def sum_largest(values: Array) -> Array:
            return np.sort(np.square(values.T, order="C"))[:, len(values) - count :].sum(axis=1)

        if count not in self._max_norm_cache:
            squares = map_threads(
                lambda columns: FeatureMatrix(self._residuals.read(columns)).reduce_columns(sum_largest),
                self._residuals.tiles,
            )
            self._max_norm_cache[count] = np.sqrt(np.concatenate(list(squares)))
        return self._max_norm_cache[count]


def _widen(buffer: Array, used_count: int, capacity: int) -> Array:
    widened = np.empty((len(buffer), capacity), buffer.dtype)
    widened[:, :used_count] = buffer[:, :used_count]
    return widened
