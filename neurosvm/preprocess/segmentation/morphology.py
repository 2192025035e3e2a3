"""Greyscale morphology."""

import numpy as np

from neurosvm._utils.jit import compile_kernel
from neurosvm._utils.threads import run_in_chunks
from neurosvm._utils.typing import Array

_DISABLED_AXIS_PENALTY = 1e9


def dilate_geodesic(marker: Array, mask: Array, spacing_mm: Array, distance_mm: float) -> Array:
    """Apply a greyscale geodesic dilation to `marker` under `mask`.

    Each voxel gets the minimum of `mask` along the best path from `marker`, so that a gap of low values stops it.

    Parameters
    ----------
    marker : ndarray of shape (x, y, z)
    mask : ndarray of shape (x, y, z)
        Voxelwise upper bound of the result.
    spacing_mm : ndarray of shape (3,)
        Voxel size.
    distance_mm : float
        Extent of the dilation along each axis.

    Returns
    -------
    ndarray of shape (x, y, z)
        In float32.
    """
    mask = np.ascontiguousarray(mask, np.float32)
    current = np.minimum(marker, mask, dtype=np.float32)
    buffer = np.empty_like(mask)
    step_counts = np.rint(distance_mm / spacing_mm).astype(int)
    iterations = step_counts.max()
    for iteration in range(iterations):
        # Axes with larger voxels skip some iterations, so that the distance is the same along all axes.
        is_active = (iteration + 1) * step_counts // iterations > iteration * step_counts // iterations
        penalties = np.where(is_active, 0, _DISABLED_AXIS_PENALTY).astype(np.float32)
        run_in_chunks(_dilate_once, len(current), current, mask, penalties, buffer)
        current, buffer = buffer, current
    return current


@compile_kernel(fastmath=True)
def _dilate_once(start: int, stop: int, source: Array, mask: Array, penalties: Array, out: Array) -> None:
    """Apply one elementary geodesic dilation, for x in [start, stop).

    Formula: out[p] = min(mask[p], max(source[p], source[q] - penalties[axis])) over the six face neighbours q.
    Units: `penalties` is in the units of `source`.
    Boundary: the edges are replicated.
    """
    nx, ny, nz = source.shape
    x_penalty, y_penalty, z_penalty = penalties[0], penalties[1], penalties[2]
    for i in range(start, stop):
        for j in range(ny):
            out_row = out[i, j]
            source_row = source[i, j]
            mask_row = mask[i, j]
            x_previous = source[max(i - 1, 0), j]
            x_next = source[min(i + 1, nx - 1), j]
            y_previous = source[i, max(j - 1, 0)]
            y_next = source[i, min(j + 1, ny - 1)]
            for k in range(nz):
                out_row[k] = max(
                    source_row[k], max(x_previous[k], x_next[k]) - x_penalty, max(y_previous[k], y_next[k]) - y_penalty
                )
            source_z_next = source_row[1:]
            out_z_next = out_row[1:]
            for k in range(nz - 1):
                out_row[k] = max(out_row[k], source_z_next[k] - z_penalty)
            for k in range(nz - 1):
                out_z_next[k] = max(out_z_next[k], source_row[k] - z_penalty)
            for k in range(nz):
                out_row[k] = min(out_row[k], mask_row[k])
