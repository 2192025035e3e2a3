"""Family-wise tests of a linear model's pattern, from the permutations that test its score.

A feature's statistic is its pattern in standard units: its partial correlation with the model's output, times that of
the output with the target. Without the second factor, a model of permuted labels would have as strong a pattern in any
set of correlated features. A region's statistic is the root mean square of its features'.
"""

from dataclasses import dataclass

import numpy as np

from neurosvm._utils.threads import map_threads
from neurosvm._utils.typing import Array
from neurosvm.matrix import FeatureMatrix
from neurosvm.stats.permutations import compute_permutation_p
from neurosvm.vbm.glm import compute_normalised_residuals
from neurosvm.vbm.partition import normalise_residuals

_TILE_COLUMNS = 1024


@dataclass(frozen=True, eq=False)
class PatternTest:
    """The p-values of one contrast, each corrected over the contrasts too.

    Attributes
    ----------
    feature_p : ndarray of shape (n_features,)
        Corrected over the features.
    region_p : ndarray of shape (n_regions,)
        Corrected over the regions; 1 for a region without features.
    """

    feature_p: Array
    region_p: Array


def standardise_outputs(outputs: Array, targets: Array, basis: Array) -> Array:
    """Adjust a model's outputs, and scale each to a norm equal to its partial correlation with its target.

    Parameters
    ----------
    outputs, targets : ndarray of shape (n_contrasts, n_samples)
    basis : ndarray of shape (n_samples, confound_rank)
        Orthonormal columns that span the confounds.

    Returns
    -------
    ndarray of float32, shape (n_contrasts, n_samples)
    """
    columns = np.r_[outputs, targets].T
    residuals, target_residuals = np.split(normalise_residuals(columns, basis, np.abs(columns).max(axis=0)).T, 2)
    return (residuals * (residuals * target_residuals).sum(axis=1, keepdims=True)).astype(np.float32)


def run_pattern_tests(
    data: FeatureMatrix, basis: Array, fitted_values: Array, regions: Array, region_count: int
) -> list[PatternTest]:
    """Compare the pattern of each feature and region with the permutations' maxima.

    Parameters
    ----------
    data : FeatureMatrix of shape (n_samples, n_features)
    basis : ndarray of shape (n_samples, confound_rank)
        Orthonormal columns that span the confounds.
    fitted_values : ndarray of shape (1 + n_permutations, n_contrasts, n_samples)
        From `standardise_outputs`; the observed labels' come first.
    regions : ndarray of int, shape (n_features,)
    region_count : int

    Returns
    -------
    list of PatternTest
        One for each contrast.
    """
    fit_count, contrast_count, row_count = fitted_values.shape
    outputs = fitted_values.reshape(-1, row_count).T
    sizes = np.bincount(regions, minlength=region_count)
    is_pooled = sizes.max() > 1
    order = np.argsort(regions, kind="stable")
    observed = np.empty((contrast_count, len(regions)), np.float32)

    def summarise_tile(start: int) -> tuple[Array, Array, Array]:
        columns = order[start : start + _TILE_COLUMNS]
        squares = compute_normalised_residuals(data.read(columns), None, basis).T.astype(np.float32) @ outputs
        np.square(squares, out=squares)
        observed[:, columns] = squares[:, :contrast_count].T
        present = np.unique(regions[columns]) if is_pooled else order[:0]
        return squares.max(axis=0), present, np.float32(regions[columns] == present[:, None]) @ squares

    maxima = np.zeros(outputs.shape[1], np.float32)
    sums = np.zeros((region_count * is_pooled, outputs.shape[1]))
    for tile_maxima, present, tile_sums in map_threads(summarise_tile, range(0, len(order), _TILE_COLUMNS)):
        np.maximum(maxima, tile_maxima, out=maxima)
        sums[present] += tile_sums
    feature_p = compute_permutation_p(observed, maxima.reshape(fit_count, -1).max(axis=1)[1:])
    region_p = np.ones((contrast_count, region_count))
    if is_pooled:
        mean_squares = (sums / sizes.clip(1)[:, None]).reshape(-1, fit_count, contrast_count)
        region_p = compute_permutation_p(mean_squares[:, 0].T, mean_squares[:, 1:].max(axis=(0, 2)))
    else:
        region_p[:, regions] = feature_p
    return [PatternTest(*pair) for pair in zip(feature_p.astype(np.float32), region_p, strict=True)]
