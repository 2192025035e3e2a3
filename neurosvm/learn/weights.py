"""A linear model's weights and activation patterns, by feature and by region."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.learn.engine import FittedBatch
from neurosvm.learn.features import Features
from neurosvm.learn.pattern_test import PatternTest, run_pattern_tests
from neurosvm.stats.linalg import compute_orthonormal_basis


@dataclass(frozen=True, eq=False)
class WeightMaps:
    """Means over the folds, for one contrast.

    Attributes
    ----------
    weight : ndarray of shape (n_features,)
        Positive where a higher value favours the contrast's positive side.
    pattern : ndarray of shape (n_features,)
        The activation pattern cov(X) w of the adjusted data: the signal that the weights, a filter, extract.
    expected_ranks : ndarray of shape (n_regions,)
        Each region's mean rank by mean absolute weight, from 1; by kernel weight if there is one.
    kernel_weights : ndarray of shape (n_regions,) or None
        Those of multiple kernel learning, which sum to 1.
    test : PatternTest or None
        None without permutations.
    """

    weight: Array
    pattern: Array
    expected_ranks: Array
    kernel_weights: Array | None = None
    test: PatternTest | None = None

    def average_by_region(self, regions: Array) -> Array:
        """Return each feature's regional "weight_percent", as in `build_region_rows`, given its index in `regions`."""
        mean_magnitudes = np.bincount(regions, np.abs(self.weight)) / np.maximum(np.bincount(regions), 1)
        return (100 * mean_magnitudes / (mean_magnitudes.sum() or 1)).astype(np.float32)[regions]


class WeightCollector:
    """Accumulates weights, regional ranks and selection counts over folds as they are fitted.

    Parameters
    ----------
    features : Features
    regions : ndarray of int, shape (n_features,)
        The region index of each feature.
    units : float or ndarray of shape (n_features,)
        Weights are reported per this change of each feature.
    region_count : int
        The number of regions, if the last ones have no feature.
    """

    def __init__(self, features: Features, regions: Array, units: Array | float = 1, region_count: int = 0) -> None:
        self._features = features
        self._regions = regions.astype(np.intp)
        self._units = units
        self._region_sizes = np.maximum(np.bincount(regions, minlength=region_count), 1)
        self._selection_counts = np.zeros(len(regions), np.int32)
        self._fold_count = 0
        self._kernel_weights: list[Array] = []  # by fold
        # Both by contrast.
        self._weight_sums: dict[int, Array] = defaultdict(partial(np.zeros, len(regions)))
        self._rank_sums: dict[int, Array] = defaultdict(partial(np.zeros, len(self._region_sizes)))

    def add_batch(self, fitted: FittedBatch) -> None:
        """Add the folds of `fitted`. A nonlinear model adds only its selection."""
        contrast_count = 0 if fitted.coefficients is None else fitted.coefficients.shape[1]
        for contrast in range(contrast_count):
            for weights in fitted.iter_weights(contrast):
                self._weight_sums[contrast] += weights
                magnitudes = np.bincount(self._regions, np.abs(weights * self._units), len(self._region_sizes))
                self._rank_sums[contrast] += _rank_descending(magnitudes / self._region_sizes)
        batch = fitted.batch
        self._fold_count += len(batch.folds)
        if batch.selection is None:
            self._selection_counts += len(batch.folds)
        else:
            self._selection_counts += batch.selection.count_columns(len(self._regions))
            kernel_weights = batch.selection.compute_kernel_weights(self._regions, len(self._region_sizes))
            self._kernel_weights += [] if kernel_weights is None else list(kernel_weights)

    @property
    def selection_frequency(self) -> Array:
        """The fraction of folds that selected each feature."""
        return (self._selection_counts / self._fold_count).astype(np.float32)

    def compute_maps(self, confounds: Array, fitted_values: Array | None = None) -> list[WeightMaps]:
        """Compute each contrast's maps.

        Parameters
        ----------
        confounds : ndarray of shape (n_samples, n_confounds)
            They are regressed out of the pattern.
        fitted_values : ndarray, optional
            `Evaluation.fitted_values`, to test the pattern.

        Returns
        -------
        list of WeightMaps
        """
        data = self._features.data
        basis = compute_orthonormal_basis(confounds)
        tests = None
        if fitted_values is not None and len(fitted_values) > 1:
            tests = run_pattern_tests(data, basis, fitted_values, self._regions, len(self._region_sizes))
        maps = []
        for contrast, weight_sum in self._weight_sums.items():
            weight = (weight_sum / self._fold_count).astype(np.float32)
            decisions = data @ weight
            adjusted_decisions = decisions - basis @ (basis.T @ decisions)
            (pattern,) = self._features.combine_rows(adjusted_decisions[None] / (len(data) - 1))
            pattern /= np.maximum(self._units, np.float32(1e-30))
            ranks = self._rank_sums[contrast] / self._fold_count
            kernel_weights = None
            if self._kernel_weights:
                ranks = np.mean(list(map(_rank_descending, self._kernel_weights)), axis=0)
                kernel_weights = np.mean(self._kernel_weights, axis=0)
            test = tests[contrast] if tests else None
            maps.append(WeightMaps(weight * self._units, pattern, ranks, kernel_weights, test))
        return maps


def build_region_rows(
    maps: WeightMaps, selection_frequency: Array, regions: Array, names: tuple[str, ...], contrast: tuple[str, str]
) -> list[dict[str, Any]]:
    """Rank the regions by mean absolute weight, in which unselected features count as zero, or by kernel weight.

    Parameters
    ----------
    maps : WeightMaps
    selection_frequency : ndarray of shape (n_features,)
    regions : ndarray of int, shape (n_features,)
        Each feature's index in `names`.
    names : tuple of str
    contrast : tuple of str
        What positive and negative weights favour.

    Returns
    -------
    list of dict
        The rows of regions.tsv, by rank. "weight_percent" sums to 100.
    """
    sizes = np.bincount(regions, minlength=len(names))
    mean_magnitudes, mean_weights, mean_frequencies = (
        np.bincount(regions, values, len(names)) / np.maximum(sizes, 1)
        for values in (np.abs(maps.weight), maps.weight, selection_frequency)
    )
    percents, signed_percents = np.array([mean_magnitudes, mean_weights]) * 100 / (mean_magnitudes.sum() or 1)
    order = np.lexsort((maps.expected_ranks, -(percents if maps.kernel_weights is None else maps.kernel_weights)))
    return [
        {
            "region": names[region],
            "weight_percent": percents[region],
            "rank": rank,
            "expected_rank": maps.expected_ranks[region],
            "signed_weight": signed_percents[region],
            "speaks_for": contrast[int(signed_percents[region] < 0)] if signed_percents[region] else None,
            "voxels": sizes[region],
            "selected_percent": 100 * mean_frequencies[region],
            "p_fwe": maps.test.region_p[region] if maps.test and sizes[region] else None,
        }
        | ({} if maps.kernel_weights is None else {"kernel_weight": maps.kernel_weights[region]})
        for rank, region in enumerate(order, 1)
    ]


def _rank_descending(values: Array) -> Array:
    """Rank from 1 for the largest. Ties, such as all unselected regions, get their mean rank."""
    _, indices, tie_counts = np.unique(-values, return_inverse=True, return_counts=True)
    return (tie_counts.cumsum() - (tie_counts - 1) / 2)[indices]
