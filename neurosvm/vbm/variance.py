"""The assignment of units to variance groups, which pools levels of similar residual variance."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.vbm.specification import VarianceGroups

_MAX_POOLED_CLASSES = 3  # each costs matrix products in every permutation
_MIN_GROUP_DF = 2.5


@dataclass(frozen=True, eq=False)
class VarianceAssignment:
    """The variance groups after pooling.

    Attributes
    ----------
    membership : ndarray of bool, of shape (n_groups, n_units)
        Whether each unit is in each group.
    factor_names : tuple of str
        The factors that still split a group. Empty if there is one group.
    """

    membership: Array
    factor_names: tuple[str, ...]


def assign_variance_groups(
    groups: VarianceGroups, compute_squares: Callable[[], Array], unit_dfs: Array
) -> VarianceAssignment:
    """Cross the variance factors, pooling the levels of those that allow it.

    Parameters
    ----------
    groups : VarianceGroups
        The factors.
    compute_squares : callable
        Returns each unit's sum over the voxels of the null model's squared residuals, which have norm 1 in each voxel.
    unit_dfs : ndarray of shape (n_units,)
        Each unit's residual degrees of freedom: 1 minus its leverage in the full model.

    Returns
    -------
    VarianceAssignment
        The group of each unit.
    """
    cells = np.zeros(len(unit_dfs), int)
    factor_names = []
    for factor in groups.factors:
        parent_cells = cells
        codes = factor.codes
        if factor.pooling != "none":
            codes = _pool_levels(codes, compute_squares, unit_dfs, adjacent_only=factor.pooling == "adjacent")
        cells = parent_cells * (int(codes.max()) + 1) + codes
        if factor.pooling != "none":
            for parent_cell in np.unique(parent_cells):
                _merge_small_cells(cells, parent_cells == parent_cell, unit_dfs)
        if len(np.unique(cells)) > len(np.unique(parent_cells)):
            factor_names.append(factor.name)
    return VarianceAssignment(cells == np.unique(cells)[:, None], tuple(factor_names))


def _pool_levels(codes: Array, compute_squares: Callable[[], Array], unit_dfs: Array, *, adjacent_only: bool) -> Array:
    """Each unit's class, after pooling levels by Ward's linkage on their log residual variance over all voxels."""
    codes = np.unique(codes, return_inverse=True)[1]
    level_dfs = np.bincount(codes, unit_dfs) + 1e-6
    sums_of_squares = np.bincount(codes, compute_squares())
    log_variances = np.log((sums_of_squares + 1e-12) / np.maximum(level_dfs, 0.5))
    level_order = range(len(level_dfs)) if adjacent_only else np.argsort(log_variances, kind="stable")
    classes = [[level] for level in level_order]
    while len(classes) > _MAX_POOLED_CLASSES:
        weights = np.array([level_dfs[levels].sum() for levels in classes])
        means = np.array([level_dfs[levels] @ log_variances[levels] for levels in classes]) / weights
        merge_costs = np.diff(means) ** 2 / (1 / weights[:-1] + 1 / weights[1:])
        index = int(np.argmin(merge_costs))
        classes[index : index + 2] = [classes[index] + classes[index + 1]]
    level_classes = np.empty(len(level_dfs), int)
    for index, levels in enumerate(classes):
        level_classes[levels] = index
    return level_classes[codes]


def _merge_small_cells(cells: Array, in_parent: Array, unit_dfs: Array) -> None:
    """In place, merge each cell of one parent that cannot estimate a variance with the nearest cell of that parent."""
    while True:
        codes, inverse = np.unique(cells[in_parent], return_inverse=True)
        cell_dfs = np.bincount(inverse, unit_dfs[in_parent])
        if len(codes) == 1 or cell_dfs.min() >= _MIN_GROUP_DF:
            return
        smallest = codes[cell_dfs.argmin()]
        others = codes[codes != smallest]
        cells[cells == smallest] = others[np.abs(others - smallest).argmin()]
