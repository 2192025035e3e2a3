"""A method's feature selection and scaling, refitted on each fold's training rows."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.learn import forward
from neurosvm.learn.features import Features, FoldSelection, Selection, Selector, to_feature_matrix
from neurosvm.learn.specification import ModelSpec
from neurosvm.learn.standardisation import StandardisedFeatures
from neurosvm.learn.transformers.confounds import ConfoundRegressor
from neurosvm.learn.vbm_mask import VbmMask, filter_clusters, merge_columns
from neurosvm.matrix import FeatureMatrix
from neurosvm.vbm.space import VoxelSpace


def build_features(
    data: Array | FeatureMatrix,
    confounds: Array,
    spec: ModelSpec,
    space: VoxelSpace | None = None,
    regions: Array | None = None,
) -> Features:
    """Wrap a matrix in the `Features` class that implements the selection and scaling of `spec`.

    Parameters
    ----------
    data : ndarray or FeatureMatrix of shape (n_samples, n_features)
    confounds : ndarray of shape (n_samples, n_confounds)
    spec : ModelSpec
    space : VoxelSpace, optional
        The voxel of each feature; None for a table.
    regions : ndarray of int, shape (n_features,), optional
        The region index of each feature; by default each is a region of its own.

    Returns
    -------
    Features
    """
    data = to_feature_matrix(data)
    regions = np.arange(data.shape[1]) if regions is None else split_regions_by_tissue(regions, space)
    weighted = spec.learner.build_features(data, regions, spec)
    if weighted is not None:
        return weighted
    method = spec.method
    is_standardised = method.scale == "standard"
    prefilter = None
    if method.ranking == "t" and method.cut != "fndr":  # a fixed threshold has a fast path without per-fold rows
        prefilter = VbmMask(data, confounds, space, spec)
        if not method.forward_criterion:
            return prefilter
    if method.select or (is_standardised and spec.task.one_class):
        return StepwiseSelection(data, spec, space, prefilter)
    return StandardisedFeatures(data) if is_standardised else Features(data)


def split_regions_by_tissue(regions: Array, space: VoxelSpace | None) -> Array:
    """Return a code for each feature's combination of its index in `regions` and its tissue in `space`."""
    if space is None:
        return regions
    tissue_indices = np.repeat(np.arange(len(space.masks)), np.count_nonzero(space.masks, axis=(1, 2, 3)))
    return regions.astype(np.intp) * len(space.masks) + tissue_indices


class StepwiseSelection(Features):
    """Scaling, ranking and forward selection on each fold's adjusted training rows.

    Parameters
    ----------
    data : FeatureMatrix of shape (n_samples, n_features)
    spec : ModelSpec
    space : VoxelSpace or None
    prefilter : VbmMask or None
        If given, it replaces the ranking step.
    """

    def __init__(
        self, data: FeatureMatrix, spec: ModelSpec, space: VoxelSpace | None, prefilter: VbmMask | None
    ) -> None:
        super().__init__(data)
        self._spec = spec
        self._space = space
        self._prefilter = prefilter
        self._magnitudes = np.maximum(np.abs(self.centre), data.reduce_columns(lambda values: np.abs(values[0])))

    def iter_selectors(self, label_vectors: Array) -> Iterator[Selector]:
        """Yield a `Selector` for each row of `label_vectors` (n_vectors, n_samples)."""
        if self._prefilter:
            prefilters = self._prefilter.iter_selectors(label_vectors)
        else:
            prefilters = super().iter_selectors(label_vectors)
        for labels, prefilter in zip(label_vectors, prefilters, strict=True):
            yield partial(self._select_batch, labels, prefilter)

    def estimate_fold_bytes(self, *, is_observed: bool) -> int:
        """Estimate the memory of one fold's Gram matrix and selection."""
        return 8 * len(self.data) ** 2 + 16 * self.data.shape[1]

    def _select_batch(
        self, labels: Array, prefilter: Selector, train: Array, regressor: ConfoundRegressor
    ) -> Selection:
        prefiltered = prefilter(train, regressor)
        selections = []
        for fold, mask in enumerate(train):
            columns = prefiltered.get_fold(fold).columns if prefiltered else None
            selections.append(self._select_fold(labels, mask, regressor.select_fold(fold), columns))
        return Selection.from_folds(selections)

    def _select_fold(
        self, labels: Array, train: Array, regressor: ConfoundRegressor, prefiltered: Array | None
    ) -> FoldSelection:
        spec = self._spec
        method = spec.method
        columns = np.arange(self.data.shape[1], dtype=np.int32) if prefiltered is None else prefiltered
        values = self.compute_adjusted(regressor, prefiltered, train)
        deviations = np.sqrt(np.einsum("ij,ij->j", values, values) / max(len(values) - 1, 1))
        varies = deviations > 1e-6 * self._magnitudes[columns]
        divisors = np.where(varies, deviations, 1) if method.scale == "standard" else 1
        scales = (varies / divisors).astype(np.float32)
        values *= scales
        kept = np.arange(len(columns))
        if method.ranking and prefiltered is None:
            kept = self._select_by_ranking(values, labels[train])
        if method.forward_criterion == "scatter":
            kept = kept[sorted(forward.select_by_scatter(values[:, kept], labels[train], method.max_features))]
        elif method.forward_criterion == "score":
            kept = kept[sorted(forward.select_by_score(values[:, kept], labels[train], spec.groups[train], spec))]
        return FoldSelection(columns[kept], scales[kept])

    def _select_by_ranking(self, values: Array, labels: Array) -> Array:
        """Return the union of the columns that each class's ranking keeps."""
        from neurosvm.learn import ranking  # SciPy's optimisers are slow to import

        method = self._spec.method
        task = self._spec.task
        if method.ranking == "cat":
            scores = ranking.cat_scores(values, labels)
            if len(task.levels) == 2:
                scores = scores[-1:]
            p_values = np.array([ranking.compute_null_p_values(row) for row in scores])
        else:
            scores, p_values = ranking.compute_t_scores(values, task.encode_indicators(labels))
        min_count = method.get_min_features(has_voxels=self._space is not None)
        column_sets = []
        for class_scores, class_p_values in zip(scores, p_values, strict=True):
            columns = np.flatnonzero(ranking.apply_cut(class_p_values, method.cut, method.threshold))
            if len(columns) < min_count:
                columns = np.sort(np.argsort(-np.abs(class_scores), kind="stable")[:min_count])
            columns = filter_clusters(columns, class_scores[columns], self._space, method.min_cluster, min_count)
            column_sets.append(columns)
        return merge_columns(column_sets)
