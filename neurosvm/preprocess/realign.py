"""Session level: realign the repeated runs of one session, and average them into one scan."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import ScanError
from neurosvm.images import Volume, compute_fov_mask, resample_cubic, sample_points
from neurosvm.preprocess.conform import conform_scan, restore_grid
from neurosvm.preprocess.registration.rigid import prepare_rigid_image, register_rigid

_MIN_CORRELATION = 0.7


@dataclass(frozen=True, eq=False)
class Realignment:
    """The result of `realign_runs`.

    Attributes
    ----------
    average : Volume of shape (x, y, z)
        The mean of the runs, on the grid of the reference run.
    reference_index : int
        Index of the reference run: the first of those with the smallest voxels.
    transforms : list of ndarray of shape (4, 4)
        Rigid transforms from the reference run's world coordinates to each run's.
    """

    average: Volume
    reference_index: int
    transforms: list[Array]


def realign_runs(runs: Sequence[Volume]) -> Realignment:
    """Register repeated runs rigidly, match their intensity scales and average them.

    Each voxel is the mean of the runs whose field of view contains it.

    Parameters
    ----------
    runs : sequence of Volume of shape (x, y, z)
        Raw scans of one head. Their grids may differ.

    Returns
    -------
    Realignment

    Raises
    ------
    ScanError
        If a run has no head, or does not match the reference run.
    """
    reference_index = int(np.argmin([round(run.grid.voxel_ml, 5) for run in runs]))
    fixed = conform_scan(runs[reference_index])
    target = prepare_rigid_image(fixed)

    intensity_sum = fixed.data.copy()
    run_counts = np.ones(fixed.grid.shape, np.float32)
    transforms = [np.eye(4) for _ in runs]
    for index, run in enumerate(runs):
        if index == reference_index:
            continue
        moving = conform_scan(run)
        fit = register_rigid(target, prepare_rigid_image(moving))
        if fit.correlation < _MIN_CORRELATION:
            raise ScanError(
                f"runs {reference_index + 1} and {index + 1} do not show the same head in the same contrast "
                f"(r = {fit.correlation:.2f} after realignment)"
            )
        aligned = moving.apply_transform(np.linalg.inv(fit.transform))
        intensity_sum += _estimate_gain(fixed, aligned, target.points) * resample_cubic(aligned, fixed.grid).data
        run_counts += compute_fov_mask(aligned.grid, fixed.grid)
        transforms[index] = fit.transform
    average = restore_grid(fixed.with_data(intensity_sum / run_counts), runs[reference_index].grid)
    return Realignment(average, reference_index, transforms)


def _estimate_gain(fixed: Volume, aligned: Volume, points: Array) -> float:
    """Estimate the factor that gives `aligned` the median intensity of `fixed` at `points`."""
    aligned_median = np.median(sample_points(aligned, points[aligned.grid.contains(points)]))
    return np.median(sample_points(fixed, points)) / aligned_median
