"""Spatial statistics of a statistic map: cluster mass, and threshold-free cluster enhancement (TFCE)."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from neurosvm._utils.typing import Array
from neurosvm.vbm.space import VoxelSpace
from neurosvm.vbm.statistic_map import FittedGlm, StatisticMap

_TFCE_STEP = 1 / 128  # equal heights share a level of the integral, which saves a quarter of its time
_UNREACHABLE_THRESHOLD = 1e15  # finite, because fast-math kernels assume that there are no infinities


@dataclass(frozen=True, eq=False)
class Clusters:
    """The clusters of one statistic map.

    Attributes
    ----------
    voxels : ndarray of shape (n,)
        The ascending column indices of the suprathreshold voxels.
    roots : ndarray of shape (n,)
        For each of them, the index in `voxels` of the first voxel of its cluster.
    masses : ndarray
        The mass of each cluster at the index of its root, and 0 elsewhere. Never empty.
    """

    voxels: Array
    roots: Array
    masses: Array


class ClusterFinder:
    """Finds clusters, whose mass is the sum of |t| or F minus the critical value for each voxel's df.

    Parameters
    ----------
    glm : FittedGlm
        The model whose maps are clustered.
    space : VoxelSpace or None
        The adjacency of the columns. With None there are no clusters.
    cluster_forming_p : float
        The uncorrected two-sided p-value below which a voxel is in a cluster.

    Attributes
    ----------
    min_threshold : float
        No voxel with a lower |t| or F is in a cluster.
    """

    def __init__(self, glm: FittedGlm, space: VoxelSpace | None, cluster_forming_p: float) -> None:
        self._space = space
        if glm.constant_df is None:
            # Welch's degrees of freedom differ between voxels, up to the residual ones, so this is interpolated.
            self._inverse_dfs = np.geomspace(1 / glm.residual_df, 2, 1024)
        else:
            self._inverse_dfs = np.array([1 / glm.constant_df])
        self._critical_values = special.fdtri(glm.contrast_count, 1 / self._inverse_dfs, 1 - cluster_forming_p)
        if glm.contrast_count == 1:
            self._critical_values = np.sqrt(self._critical_values)
        self.min_threshold = float(self._critical_values[0]) if space else _UNREACHABLE_THRESHOLD

    def find_clusters(self, statistic_map: StatisticMap) -> Clusters:
        """Find the clusters of a map.

        Parameters
        ----------
        statistic_map : StatisticMap
            At least the voxels that reach `min_threshold`.

        Returns
        -------
        Clusters
            Their voxels and masses.
        """
        values = statistic_map.values
        candidates = np.flatnonzero(np.abs(values) >= self.min_threshold)
        critical_values = np.interp(statistic_map.inverse_df[candidates], self._inverse_dfs, self._critical_values)
        excess = np.abs(values[candidates]) - critical_values
        is_suprathreshold = excess > 0
        selected = candidates[is_suprathreshold]
        voxels = statistic_map.voxels[selected]
        roots = self._space.find_cluster_roots(voxels, values[selected]) if self._space else voxels
        return Clusters(voxels, roots, np.bincount(roots, excess[is_suprathreshold], minlength=1))


def compute_tfce(maps: list[StatisticMap], space: VoxelSpace) -> Array:
    """Compute the absolute TFCE score of complete maps, with E = 0.5, H = 2 and 6-connectivity.

    Parameters
    ----------
    maps : list of StatisticMap
        Maps that hold every voxel.
    space : VoxelSpace
        The positions of the voxels.

    Returns
    -------
    ndarray of shape (n_maps, *space.cropped_mask.shape)
        The scores, as float32.
    """
    from tfce import tfce

    volumes = np.zeros((len(maps), *space.cropped_mask.shape), np.float32)
    for volume, statistic_map in zip(volumes, maps, strict=True):
        volume[space.cropped_mask] = np.rint(statistic_map.values / _TFCE_STEP) * _TFCE_STEP
    return np.abs(tfce(volumes.T, connectivity=6).T, out=volumes)  # `tfce` works in Fortran order
