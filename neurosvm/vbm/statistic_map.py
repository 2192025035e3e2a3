"""Statistic maps, and what inference needs of a model that computes them under resampling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from neurosvm._utils.typing import Array


@dataclass(frozen=True, eq=False)
class StatisticMap:
    """Some or all voxels of one statistic map.

    Attributes
    ----------
    voxels : ndarray of shape (n,)
        Ascending column indices.
    values : ndarray of shape (n,)
        t, or F if there are several contrasts.
    inverse_df : ndarray of shape (n,)
        The reciprocal of the denominator degrees of freedom.
    """

    voxels: Array
    values: Array
    inverse_df: Array


class FittedGlm(Protocol):
    """A GLM of every voxel. A resample is a row of indices (a permutation) or of signs, one for each unit.

    Attributes
    ----------
    test_name : str
        Such as "Welch's t".
    contrast_count : int
        The rank of the contrast: 1 for a t test.
    residual_df : int
        The number of observations minus the rank of the model.
    constant_df : float or None
        The statistic's denominator degrees of freedom; None if they differ between voxels.
    variance_factors : tuple of str
        The variables whose levels have separate residual variances.
    partial_correlations : ndarray of shape (n_contrasts, n_voxels)
        The correlation of each voxel with each orthonormal column of the tested effect, given the null model.
    effect_basis, effect_norm : ndarray of shape (n_observations, n_contrasts), float
        As in `DesignPartition`.
    identity : ndarray of shape (n_units,)
        The resample that leaves the data as they are.
    """

    test_name: str
    contrast_count: int
    residual_df: int
    constant_df: float | None
    variance_factors: tuple[str, ...]
    partial_correlations: Array
    effect_basis: Array
    effect_norm: float
    identity: Array

    def draw_resamples(self, count: int, rng: np.random.Generator, *, may_enumerate: bool) -> tuple[Array, bool]:
        """Return at most `count` resamples, and whether they are all the distinct ones besides the identity."""

    def prepare_screen(self, resamples: Array, p_threshold: float, /) -> None:
        """Speed up `compute_thresholded_maps`, if possible, for thresholds whose p-value is at most `p_threshold`."""

    def compute_maps(self, resamples: Array, /) -> list[StatisticMap]:
        """Compute the statistic of every voxel under each resample. Voxels without residual variance get 0."""

    def compute_thresholded_maps(self, resamples: Array, threshold: float, /) -> list[StatisticMap]:
        """Compute, under each resample, at least the voxels whose |t| or F reaches `threshold`, and the maximum."""


def join_tiles(tile_results: Sequence[tuple[Array, ...]], resample_count: int) -> list[StatisticMap]:
    """Regroup voxels from tiles into maps.

    Parameters
    ----------
    tile_results : sequence of tuple of ndarray
        For each tile in order: the resample index of each voxel, followed by the fields of `StatisticMap`.
    resample_count : int

    Returns
    -------
    list of StatisticMap
        One for each resample.
    """
    resample_indices, *fields = (np.concatenate(parts) for parts in zip(*tile_results, strict=True))
    by_resample = np.argsort(resample_indices, kind="stable")
    ends = np.bincount(resample_indices, minlength=resample_count).cumsum()
    return list(map(StatisticMap, *(np.split(field.take(by_resample), ends[:-1]) for field in fields)))
