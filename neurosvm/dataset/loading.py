"""Build the samples-by-features matrix, in the same way for training and for prediction."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.dataset.maps import Maps, load_matrix
from neurosvm.vbm.space import VoxelSpace


@dataclass(frozen=True, eq=False)
class ScalingReference:
    """The maps over which `scale` within-group standardises: every row that has one, whatever its label.

    Attributes
    ----------
    maps : Maps
        One map for each of `rows`.
    rows : list of int
        Positions in the table as it was read.
    groups : ndarray of shape (rows,)
        The `cv_group` label of each.
    """

    maps: Maps
    rows: list[int]
    groups: Array


def read_matrix(
    rows: Sequence[int],
    *,
    values: Array | None = None,
    maps: Sequence[Maps] = (),
    space: VoxelSpace | None = None,
    fwhm: float = 0,
    reference: ScalingReference | None = None,
    divisors: Array | None = None,
    tissue_maps: bool = False,
) -> Array:
    """Build the matrix from a table's values or from maps. Nothing is learned across subjects or `cv_group`s.

    Parameters
    ----------
    rows : sequence of int
        The position of each sample in the table as it was read.
    values : ndarray of shape (samples, features), optional
        A table's features as float32, used if `space` is None.
    maps : sequence of Maps
        One for each tissue of `space`.
    space : VoxelSpace, optional
        The voxels to read.
    fwhm : float
        The smoothing of the maps, in mm.
    reference : ScalingReference, optional
        Maps that are read instead of `maps`, and standardised within each group.
    divisors : ndarray of shape (samples,), optional
        The divisor of each row, such as its TIV.
    tissue_maps : bool
        Whether a NaN background counts as zero.

    Returns
    -------
    ndarray of shape (samples, features)
        A new float32 array.
    """
    matrix = np.array(values)
    if space is not None:
        matrix = load_matrix([reference.maps] if reference else maps, space, fwhm, tissue_maps=tissue_maps)
    return scale_rows(matrix, rows, reference, divisors)


def scale_rows(values: Array, rows: Sequence[int], reference: ScalingReference | None, divisors: Array | None) -> Array:
    """Apply the `reference` and `divisors` of `read_matrix` for `rows` to any columns `values`, as they were read."""
    if reference is not None:
        values = np.array(values, order="C")
        for group in np.unique(reference.groups):
            members = values[reference.groups == group].astype(float)
            std = members.std(axis=0)
            values[reference.groups == group] = (members - members.mean(axis=0)) / np.where(std > 0, std, 1)
        positions = {row: position for position, row in enumerate(reference.rows)}
        values = values[[positions[row] for row in rows]]
    return values if divisors is None else values / divisors[:, None].astype(np.float32)
