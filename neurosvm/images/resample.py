"""Interpolation of volumes on other grids and at arbitrary points.

Transforms and displacements map backwards: from a point of the output to the point of the source that is sampled.
"""

import numpy as np

from neurosvm._utils.jit import compile_kernel
from neurosvm._utils.threads import run_in_chunks
from neurosvm._utils.typing import Array
from neurosvm.images.smooth import smooth_array
from neurosvm.images.volume import Grid, Volume

_NO_DISPLACEMENTS = np.zeros((3, 0, 0, 0), np.float32)
_ANTIALIASING_FACTOR = 0.4  # sigma_mm = factor * sqrt(output_spacing^2 - source_spacing^2)


def resample(source: Volume, grid: Grid, displacements: Array | None = None, *, extend: bool = False) -> Volume:
    """Resample each channel by trilinear interpolation.

    Parameters
    ----------
    source : Volume
    grid : Grid
    displacements : ndarray of shape (3, x, y, z), optional
        Added to the world coordinates of each voxel of `grid`, in mm.
    extend : bool, default=False
        Outside the field of view, use the value of the nearest edge voxel instead of zero.

    Returns
    -------
    Volume
        On `grid`, with float32 data.
    """
    to_source = np.linalg.inv(source.affine)
    data = interpolate_array(source.data, grid.shape, to_source @ grid.affine, to_source, displacements, extend)
    return Volume(data, grid.affine)


def sample_points(source: Volume, points: Array, *, extend: bool = False) -> Array:
    """Sample each channel at arbitrary points by trilinear interpolation.

    Parameters
    ----------
    source : Volume
    points : ndarray of shape (n_points, 3)
        World coordinates in mm.
    extend : bool, default=False
        Outside the field of view, use the value of the nearest edge voxel instead of zero.

    Returns
    -------
    ndarray of shape (n_points,) or (n_channels, n_points)
    """
    to_source = np.linalg.inv(source.affine)
    displacements = np.ascontiguousarray(points.T, dtype=np.float32)[:, None, None]
    translation = to_source * [0, 0, 0, 1]  # the points are displacements from the world origin
    values = interpolate_array(source.data, (1, 1, len(points)), translation, to_source, displacements, extend)
    return values[..., 0, 0, :]


def interpolate_array(
    data: Array,
    shape: tuple[int, ...],
    index_matrix: Array,
    displacement_matrix: Array,
    displacements: Array | None,
    extend: bool,
) -> Array:
    """Interpolate an array trilinearly, in voxel coordinates.

    The output voxel v is sampled at ``index_matrix @ v + displacement_matrix[:3, :3] @ displacements[:, v]``.

    Parameters
    ----------
    data : ndarray of shape (..., x, y, z)
    shape : tuple of int
        Spatial shape of the output.
    index_matrix, displacement_matrix : ndarray of shape (4, 4)
        From output indices, and from displacements, to voxel coordinates of `data`.
    displacements : ndarray of shape (3, *shape) or None
    extend : bool
        As in `resample`.

    Returns
    -------
    ndarray of shape (..., *shape)
        In float32.
    """
    channels = np.ascontiguousarray(data, dtype=np.float32).reshape(-1, *data.shape[-3:])
    out = np.empty((len(channels), *shape), np.float32)
    displacements = (
        _NO_DISPLACEMENTS if displacements is None else np.ascontiguousarray(displacements, dtype=np.float32)
    )
    matrices = index_matrix.astype(np.float32, order="C"), displacement_matrix.astype(np.float32, order="C")
    # Each voxel and its successor as one 64-bit value, which halves the loads that the CPU cannot vectorise.
    sizes = channels.shape[1:]
    if sizes[2] == 1:
        channels = np.repeat(channels, 2, axis=3)
    voxel_count = channels[0].size
    pairs = np.ndarray((len(channels), voxel_count - 1), np.uint64, channels, strides=(4 * voxel_count, 4))
    run_in_chunks(_interpolate_trilinear, shape[0], pairs, sizes, *matrices, displacements, extend, out)
    return out.reshape(*data.shape[:-3], *shape)


def downsample(source: Volume, grid: Grid, displacements: Array | None = None, *, extend: bool = False) -> Volume:
    """Resample to a coarser grid, after Gaussian smoothing to prevent aliasing.

    Parameters
    ----------
    source : Volume
    grid : Grid
    displacements : ndarray of shape (3, x, y, z), optional
        Added to the world coordinates of each voxel of `grid`, in mm.
    extend : bool, default=False
        Outside the field of view, use the value of the nearest edge voxel instead of zero.

    Returns
    -------
    Volume
        On `grid`, with float32 data.
    """
    return resample(prevent_aliasing(source, grid), grid, displacements, extend=extend)


def prevent_aliasing(source: Volume, grid: Grid) -> Volume:
    """Smooth `source` along each axis on which its voxels are smaller than those of `grid`."""
    spacing = source.grid.spacing
    sigma_mm = _ANTIALIASING_FACTOR * np.sqrt(np.maximum(grid.spacing.min() ** 2 - spacing**2, 0))
    return source.with_data(smooth_array(source.data, sigma_mm / spacing))


def compute_fov_mask(source: Grid, grid: Grid) -> Array:
    """Find the voxels of one grid that are inside the field of view of another.

    Parameters
    ----------
    source : Grid
        Defines the field of view.
    grid : Grid

    Returns
    -------
    ndarray of bool
        With the shape of `grid`.
    """
    one_voxel = source.with_spacing(source.spacing * source.shape)
    return resample(Volume(np.ones((1, 1, 1), np.float32), one_voxel.affine), grid).data > 0


def resample_cubic(source: Volume, grid: Grid, displacements: Array | None = None) -> Volume:
    """Resample by cubic convolution, which smooths less than trilinear interpolation.

    Parameters
    ----------
    source : Volume of shape (x, y, z)
    grid : Grid
    displacements : ndarray of shape (3, x, y, z), optional
        Added to the world coordinates of each voxel of `grid`, in mm.

    Returns
    -------
    Volume
        On `grid`, with float32 data; zero outside the field of view.
    """
    to_source = np.linalg.inv(source.affine)
    out = np.empty(grid.shape, np.float32)
    displacements = (
        _NO_DISPLACEMENTS if displacements is None else np.ascontiguousarray(displacements, dtype=np.float32)
    )
    matrices = (to_source @ grid.affine).astype(np.float32), to_source.astype(np.float32)
    run_in_chunks(
        _interpolate_cubic, grid.shape[0], np.ascontiguousarray(source.data, np.float32), *matrices, displacements, out
    )
    return Volume(out, grid.affine)


def resample_labels(labels: Volume, grid: Grid, displacements: Array | None = None) -> Volume:
    """Resample by nearest-neighbour interpolation.

    Parameters
    ----------
    labels : Volume of shape (x, y, z)
    grid : Grid
    displacements : ndarray of shape (3, x, y, z), optional
        Added to the world coordinates of each voxel of `grid`, in mm.

    Returns
    -------
    Volume
        On `grid`, with the data type of `labels`; zero outside the field of view.
    """
    to_source = np.linalg.inv(labels.affine)
    matrix = to_source @ grid.affine
    padded = np.pad(labels.data, 1)
    # Adding 1.5 accounts for the padding, and makes the floor round to the nearest voxel.
    if displacements is None and not matrix[:3, :3][~np.eye(3, dtype=bool)].any():  # each axis on its own
        for axis, length in enumerate(grid.shape):
            indices = matrix[axis, 3] + 1.5 + np.arange(length) * matrix[axis, axis]
            padded = padded.take(np.floor(indices).astype(np.intp), axis, mode="clip")
        return Volume(padded, grid.affine)
    out = np.empty(grid.shape, labels.data.dtype)
    first_plane = np.tensordot(matrix[:3, 1:3], np.indices(grid.shape[1:]), 1) + matrix[:3, 3, None, None] + 1.5
    for i in range(len(out)):
        indices = first_plane + i * matrix[:3, 0, None, None]
        if displacements is not None:
            indices += np.tensordot(to_source[:3, :3], displacements[:, i], 1)
        out[i] = padded.take(np.ravel_multi_index(tuple(np.floor(indices).astype(np.intp)), padded.shape, mode="clip"))
    return Volume(out, grid.affine)


@compile_kernel(fastmath=True)
def _compute_row_positions(
    i: int, j: int, index_matrix: Array, displacement_matrix: Array, displacements: Array, out: Array
) -> None:
    """Compute the source positions of the output row (i, j).

    Formula: out[:, k] = index_matrix[:3] @ (i, j, k, 1) + displacement_matrix[:3, :3] @ displacements[:, i, j, k].
    An empty `displacements` omits the second term.
    Units: `out` is in voxels of the source.
    Boundary: none; positions may be outside the source.
    """
    for axis in range(3):
        position = out[axis]
        step = index_matrix[axis, 2]
        origin = index_matrix[axis, 0] * np.float32(i) + index_matrix[axis, 1] * np.float32(j) + index_matrix[axis, 3]
        for k in range(position.size):
            position[k] = origin + step * np.float32(k)
        if displacements.size:
            u, v, w = displacements[0, i, j], displacements[1, i, j], displacements[2, i, j]
            a, b, c = displacement_matrix[axis, 0], displacement_matrix[axis, 1], displacement_matrix[axis, 2]
            for k in range(position.size):
                position[k] += a * u[k] + b * v[k] + c * w[k]


@compile_kernel(fastmath=True)
def _interpolate_trilinear(
    start: int,
    stop: int,
    pairs: Array,
    sizes: tuple[int, int, int],
    index_matrix: Array,
    displacement_matrix: Array,
    displacements: Array,
    extend: bool,
    out: Array,
) -> None:
    """Interpolate each channel trilinearly, for output x in [start, stop).

    Formula: out = sum_q source[q] prod_axis (1 - |p - q|) over the eight voxels q around the position p from
    `_compute_row_positions`.
    Units: p and q are in voxels of the source.
    Boundary: p is clamped to the outer voxel centres. More than half a voxel beyond them, `out` is zero unless
    `extend` is true.
    """
    nx, ny, nz = sizes
    channel_count, _, _, row_length = out.shape
    gathered = np.empty((4, row_length), np.uint64)
    pairs00, pairs01, pairs10, pairs11 = gathered[0], gathered[1], gathered[2], gathered[3]
    corners = gathered.view(np.float32)
    c00, c01, c10, c11 = corners[0], corners[1], corners[2], corners[3]
    strides = (ny * max(nz, 2), max(nz, 2), 1)
    dx, dy = np.uint32(strides[0] * (nx > 1)), np.uint32(strides[1] * (ny > 1))
    fractions = np.empty((3, row_length), np.float32)
    corner_indices = np.empty(row_length, np.uint32)
    gain = np.empty(row_length, np.float32)
    fx, fy, fz = fractions[0], fractions[1], fractions[2]
    outside_gain = np.float32(extend)
    half = np.float32(0.5)
    for i in range(start, stop):
        for j in range(out.shape[2]):
            _compute_row_positions(i, j, index_matrix, displacement_matrix, displacements, fractions)
            corner_indices[:] = 0
            gain[:] = 1
            for axis in range(3):
                position = fractions[axis]
                stride = np.int32(strides[axis])
                last_index = np.float32(sizes[axis] - 1)
                last_cell = np.float32(max(sizes[axis] - 2, 0))
                for k in range(row_length):
                    clamped = min(max(position[k], np.float32(0)), last_index)
                    gain[k] = outside_gain if abs(clamped - position[k]) > half else gain[k]
                    cell = min(np.floor(clamped), last_cell)
                    position[k] = clamped - cell
                    corner_indices[k] += np.uint32(np.int32(cell) * stride)
            for c in range(channel_count):
                values = pairs[c]
                for k in range(row_length):
                    index = corner_indices[k]
                    pairs00[k] = values[index]
                    pairs01[k] = values[index + dy]
                    pairs10[k] = values[index + dx]
                    pairs11[k] = values[index + dx + dy]
                row = out[c, i, j]
                for k in range(row_length):
                    v00 = c00[2 * k] + fz[k] * (c00[2 * k + 1] - c00[2 * k])
                    v01 = c01[2 * k] + fz[k] * (c01[2 * k + 1] - c01[2 * k])
                    v10 = c10[2 * k] + fz[k] * (c10[2 * k + 1] - c10[2 * k])
                    v11 = c11[2 * k] + fz[k] * (c11[2 * k + 1] - c11[2 * k])
                    v0 = v00 + fy[k] * (v01 - v00)
                    v1 = v10 + fy[k] * (v11 - v10)
                    row[k] = gain[k] * (v0 + fx[k] * (v1 - v0))


@compile_kernel(fastmath=True)
def _interpolate_cubic(
    start: int,
    stop: int,
    source: Array,
    index_matrix: Array,
    displacement_matrix: Array,
    displacements: Array,
    out: Array,
) -> None:
    """Interpolate one channel by Keys' cubic convolution (a = -1/2), for output x in [start, stop).

    Formula: out = sum_q source[q] prod_axis W(|p - q|) over the 64 voxels q around the position p from
    `_compute_row_positions`, with W(s) = 1.5 s^3 - 2.5 s^2 + 1 for s <= 1, and -0.5 s^3 + 2.5 s^2 - 4 s + 2 above.
    Units: p and q are in voxels of the source.
    Boundary: the edges are replicated. More than half a voxel beyond the outer voxel centres, `out` is zero.
    """
    positions = np.empty((3, out.shape[2]), np.float32)
    weights = np.empty((3, 4), np.float32)
    taps = np.empty((3, 4), np.uint32)
    for i in range(start, stop):
        for j in range(out.shape[1]):
            _compute_row_positions(i, j, index_matrix, displacement_matrix, displacements, positions)
            for k in range(out.shape[2]):
                is_inside = True
                for axis in range(3):
                    last_index = source.shape[axis] - 1
                    is_inside &= -0.5 <= positions[axis, k] <= last_index + 0.5
                    cell = int(np.floor(positions[axis, k]))
                    t = positions[axis, k] - cell
                    weights[axis, 0] = 0.5 * t * ((2 - t) * t - 1)
                    weights[axis, 1] = 0.5 * (t * t * (3 * t - 5) + 2)
                    weights[axis, 2] = 0.5 * t * ((4 - 3 * t) * t + 1)
                    weights[axis, 3] = 0.5 * t * t * (t - 1)
                    for tap in range(4):
                        taps[axis, tap] = min(max(cell + tap - 1, 0), last_index)
                total = np.float32(0)
                if is_inside:
                    for a in range(4):
                        for b in range(4):
                            row_sum = np.float32(0)
                            for c in range(4):
                                row_sum += weights[2, c] * source[taps[0, a], taps[1, b], taps[2, c]]
                            total += weights[0, a] * weights[1, b] * row_sum
                out[i, j, k] = total
