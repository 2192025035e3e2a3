"""Selection of the voxels that pass a t-test on each fold's adjusted training rows.

The labels may be numeric. With over two classes, each is tested against the rest and the masks are merged.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.learn.features import Features, Selection, Selector
from neurosvm.learn.fold_tests import FoldTest, VoxelTester
from neurosvm.learn.specification import ModelSpec
from neurosvm.learn.standardisation import compute_training_scales
from neurosvm.learn.transformers.confounds import ConfoundRegressor
from neurosvm.matrix import FeatureMatrix, list_slices
from neurosvm.vbm.space import VoxelSpace

_MAX_SHARED_FOLDS = 50  # of one label vector, for which all selections are made in advance
_MIN_SHARED_ROWS = 100


class VbmMask(Features):
    """Features that are selected by a t-test with a fixed threshold in each fold.

    Parameters
    ----------
    data : ndarray or FeatureMatrix of shape (n_samples, n_features)
    confounds : ndarray of shape (n_samples, n_confounds)
    space : VoxelSpace or None
        The voxel of each feature; None for a table.
    spec : ModelSpec
    """

    def __init__(
        self, data: Array | FeatureMatrix, confounds: Array, space: VoxelSpace | None, spec: ModelSpec
    ) -> None:
        super().__init__(data)
        self._confounds = confounds
        self._space = space
        self._method = spec.method
        self._task = spec.task
        self._min_count = min(self._method.get_min_features(has_voxels=space is not None), data.shape[1])

    @cached_property
    def _tester(self) -> VoxelTester:
        """It holds a matrix, so it is built on first use."""
        return VoxelTester(self.data, self._confounds, self._method, self._min_count)

    def iter_selectors(self, label_vectors: Array) -> Iterator[Selector]:
        """Yield a `Selector` for each row of `label_vectors` (n_vectors, n_samples)."""
        for _, indicators, products in self._iter_products(label_vectors):
            for vector in zip(indicators, products, strict=True):
                yield partial(self._select_batch, *vector, {})

    def iter_fold_selectors(self, label_vectors: Array, trains: Sequence[Array]) -> Iterator[Selector]:
        """As `iter_selectors`. With few folds in each of `trains`, one pass serves many rows of `label_vectors`."""
        if max(map(len, trains)) > _MAX_SHARED_FOLDS or len(self.data) < _MIN_SHARED_ROWS:
            yield from self.iter_selectors(label_vectors)
            return
        for block, indicators, products in self._iter_products(label_vectors):
            vectors = list(zip(indicators, products, trains[block], strict=True))
            tests = [_list_tests(*vector, ConfoundRegressor.fit(self._confounds, vector[2])) for vector in vectors]
            results = iter(self._tester.select_voxels([test for vector_tests in tests for test in vector_tests]))
            for vector_indicators, vector_products, train in vectors:
                starts, columns = self._merge_results([next(results) for _ in vector_indicators])
                known = dict(zip(map(np.ndarray.tobytes, train), np.split(columns, starts[1:-1]), strict=True))
                yield partial(self._select_batch, vector_indicators, vector_products, known)

    def estimate_fold_bytes(self, *, is_observed: bool) -> int:
        """Estimate one fold's memory: observed labels can select most voxels, and permuted ones the test's level."""
        row_count, voxel_count = self.data.shape
        chance_count = self._method.threshold * voxel_count if self._method.cut == "p" else 0
        selected_count = voxel_count if is_observed else int(max(chance_count, self._min_count))
        return 8 * row_count**2 + 16 * selected_count

    def _iter_products(self, label_vectors: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Yield blocks of vectors that share a pass, with their indicators and y'e, each (n_vectors, n_tests, ...)."""
        indicators = np.array([self._task.encode_indicators(labels) for labels in label_vectors])
        for block in list_slices(len(indicators), max(1, max(8, len(self.data) // 6) // indicators.shape[1])):
            products = self._tester.compute_products(indicators[block].reshape(-1, len(self.data)))
            yield block, indicators[block], products.reshape(*indicators[block].shape[:2], -1)

    def _select_batch(
        self, indicators: Array, products: Array, known: dict[bytes, Array], train: Array, regressor: ConfoundRegressor
    ) -> Selection:
        """`known` holds the columns of some training masks."""
        if known and all(mask.tobytes() in known for mask in train):
            starts, columns = _pack_columns([known[mask.tobytes()] for mask in train])
        else:
            tests = _list_tests(indicators, products, train, regressor)
            starts, columns = self._merge_results(self._tester.select_voxels(tests))
        if self._method.scale != "standard":
            return Selection(starts, columns, np.ones(len(columns), np.float32))
        used_columns, used_indices = np.unique(columns, return_inverse=True)
        scales = compute_training_scales(
            self.data.take_columns(used_columns), self.centre[used_columns], train, regressor
        )
        fold_indices = np.repeat(np.arange(len(train)), np.diff(starts))
        return Selection(starts, columns, scales[fold_indices, used_indices])

    def _merge_results(self, results: list[tuple[Array, Array, Array]]) -> tuple[Array, Array]:
        """Return the `starts` and `columns` of a `Selection`, from those and the statistics of each class's test."""
        min_cluster = self._method.min_cluster
        if len(results) == 1 and min_cluster == 1:
            return results[0][:2]
        masks_by_test = [
            [
                filter_clusters(columns[start:stop], statistics[start:stop], self._space, min_cluster, self._min_count)
                for start, stop in pairwise(starts.tolist())
            ]
            for starts, columns, statistics in results
        ]
        return _pack_columns([merge_columns(sets) for sets in zip(*masks_by_test, strict=True)])


def _list_tests(indicators: Array, products: Array, train: Array, regressor: ConfoundRegressor) -> list[FoldTest]:
    return [FoldTest(*test, train, regressor) for test in zip(indicators, products, strict=True)]


def filter_clusters(
    columns: Array, statistics: Array, space: VoxelSpace | None, min_cluster: int, min_count: int
) -> Array:
    """Drop the selected voxels that lie in small clusters.

    Parameters
    ----------
    columns : ndarray of shape (n_selected,)
        Ascending indices.
    statistics : ndarray of shape (n_selected,)
        Signed; a cluster has one sign.
    space : VoxelSpace or None
        None keeps every column.
    min_cluster : int
        The minimum cluster size, in voxels.
    min_count : int
        If fewer voxels would remain, this many with the largest absolute statistic are kept instead.

    Returns
    -------
    ndarray
        Ascending indices.
    """
    if space is None or min_cluster == 1:
        return columns
    cluster_labels = space.find_cluster_roots(columns, statistics)
    kept = np.flatnonzero(np.bincount(cluster_labels)[cluster_labels] >= min_cluster)
    if len(kept) < min_count:
        kept = np.sort(np.argsort(-np.abs(statistics))[:min_count])
    return columns[kept]


def merge_columns(column_sets: Sequence[Array]) -> Array:
    """Return the union of arrays of ascending indices. Merging is ten times as fast as `np.unique`."""
    merged = np.sort(np.concatenate(column_sets), kind="stable")
    return merged[np.r_[True, merged[1:] != merged[:-1]]]


def _pack_columns(column_sets: list[Array]) -> tuple[Array, Array]:
    """Return the `starts` and `columns` of a `Selection`."""
    return np.cumsum([0, *map(len, column_sets)]), np.concatenate(column_sets)
