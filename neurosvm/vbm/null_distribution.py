"""The permutation distribution of a map's maxima, for family-wise error (FWE) correction."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from neurosvm._utils.progress import create_progress_bar
from neurosvm._utils.typing import Array
from neurosvm.io.checkpoints import map_blocks, select_share
from neurosvm.vbm.cluster_statistics import ClusterFinder, compute_tfce
from neurosvm.vbm.space import VoxelSpace
from neurosvm.vbm.statistic_map import FittedGlm

_BATCH_SIZE = 192  # permutations that share one pass over the residuals
_MAPS_PER_TFCE_CALL = 4  # they share a workspace, whose allocation costs a fifth of one map's time


@dataclass(frozen=True, eq=False)
class NullMaxima:
    """Maxima over all voxels, under each permutation.

    Attributes
    ----------
    statistic : ndarray of shape (n_permutations,)
        The largest |t| or F.
    cluster_mass : ndarray of shape (n_permutations,)
        The largest cluster mass; 0 without clusters.
    tfce : ndarray of shape (n_permutations,)
        The largest TFCE score; 0 if TFCE was not requested.
    """

    statistic: Array
    cluster_mass: Array
    tfce: Array


def compute_null_maxima(
    glm: FittedGlm, cluster_finder: ClusterFinder, resamples: Array, tfce_space: VoxelSpace | None, name: str
) -> NullMaxima:
    """Compute the maxima of the map under each permutation, in parallel threads.

    Parameters
    ----------
    glm : FittedGlm
        The fitted model.
    cluster_finder : ClusterFinder
        The definition of a cluster.
    resamples : ndarray of shape (n_permutations, n_units)
        From `FittedGlm.draw_resamples`.
    tfce_space : VoxelSpace or None
        The positions of the voxels, if TFCE is requested.
    name : str
        Of the checkpoints.

    Returns
    -------
    NullMaxima
        In the order of `resamples`; in a task of an array, only of its share.
    """
    batch_size = _BATCH_SIZE
    if tfce_space:  # complete maps are large, so only a study with many units computes many at once
        batch_size = _MAPS_PER_TFCE_CALL * min(1 + resamples.shape[1] // 80, 12)
    batches = [resamples[start : start + batch_size] for start in range(0, len(resamples), batch_size)]
    results = [np.empty((0, 3))]
    with create_progress_bar("VBM resamplings", sum(map(len, select_share(batches)))) as progress:
        for _, maxima in map_blocks(name, partial(_compute_batch_maxima, glm, cluster_finder, tfce_space), batches):
            results.append(maxima)
            progress.update(len(maxima))
    return NullMaxima(*np.vstack(results).T)


def _compute_batch_maxima(
    glm: FittedGlm, cluster_finder: ClusterFinder, tfce_space: VoxelSpace | None, resamples: Array
) -> Array:
    """(n_permutations, 3), with a column for each field of `NullMaxima`."""
    maxima = np.zeros((len(resamples), 3))
    if tfce_space:
        maps = glm.compute_maps(resamples)
        for start in range(0, len(resamples), _MAPS_PER_TFCE_CALL):
            chunk = slice(start, start + _MAPS_PER_TFCE_CALL)
            maxima[chunk, 2] = compute_tfce(maps[chunk], tfce_space).max(axis=(1, 2, 3))
    else:
        maps = glm.compute_thresholded_maps(resamples, cluster_finder.min_threshold)
    maxima[:, 0] = [np.abs(statistic_map.values).max(initial=0) for statistic_map in maps]
    maxima[:, 1] = [cluster_finder.find_clusters(statistic_map).masses.max() for statistic_map in maps]
    return maxima
