"""Diffeomorphic registration of tissue maps, by composition of small smooth updates (demons).

A warp is a `Volume` of shape (3, x, y, z) that holds displacements in world millimetres: the point p of its grid
maps to p + displacement(p).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from neurosvm._utils.jit import compile_kernel
from neurosvm._utils.threads import run_in_chunks
from neurosvm._utils.typing import Array
from neurosvm.errors import ScanError
from neurosvm.images import Grid, Volume, downsample, resample, smooth_array
from neurosvm.images.resample import interpolate_array

_HESSIAN_SCALE = 0.4
_DAMPING = 8e-3  # added to the Hessian, so that regions without edges do not move
_MAX_STEP_VOXELS = 0.45  # a step below half a voxel cannot fold the grid
_DENSITY_EPSILON = 0.05  # added to a local mean of tissue density before dividing by it
_TRANSPORT_DECAY = 0.75  # fraction of the net displacement that is removed at every second iteration
_MIN_DOWNSAMPLING_RATIO = 1.9  # of a level's spacing to the moving image's

_MIN_JACOBIAN = 0.03
_MAX_UNFOLDING_ITERATIONS = 100
_UNFOLDING_MASK_SIGMA_VOXELS = 1.2
_UNFOLDING_MASK_GAIN = 20
_UNFOLDING_SIGMA_VOXELS = 1


@dataclass(frozen=True)
class RegistrationLevel:
    """One level of a multi-resolution registration.

    Attributes
    ----------
    spacing_mm : float
        Voxel size of the level's grid.
    iterations : int
    fluid_sigma_mm : float
        Smoothing of each update.
    elastic_sigma_mm : float
        Smoothing of the whole warp after each update.
    contrast_sigma_mm : float
        Scale at which the two images' amplitudes are equalised, so that only edges drive the warp; 0 disables it.
    transport_sigma_mm : float
        Scale above which the level's net displacement of the first channel is removed; 0 disables it.
    """

    spacing_mm: float
    iterations: int
    fluid_sigma_mm: float
    elastic_sigma_mm: float
    contrast_sigma_mm: float = 0
    transport_sigma_mm: float = 0


def estimate_warp(
    fixed: Volume,
    moving: Volume,
    levels: Sequence[RegistrationLevel],
    initial_warp: Volume | None = None,
    *,
    weight: Volume | None = None,
) -> Volume:
    """Estimate the warp through which `moving` matches `fixed` in every channel.

    Parameters
    ----------
    fixed, moving : Volume of shape (n_channels, x, y, z)
        Their grids may differ.
    levels : sequence of RegistrationLevel
        From coarse to fine.
    initial_warp : Volume, optional
        The identity by default.
    weight : Volume of shape (x, y, z), optional
        How much each position of `fixed` counts, from 0 to 1.

    Returns
    -------
    Volume of shape (3, x, y, z)
        Displacements in mm, on the field of view of `fixed` at the last level's spacing.
    """
    warp = initial_warp
    for spacing_mm, same_spacing_levels in groupby(levels, lambda level: level.spacing_mm):
        grid = fixed.grid.with_spacing(spacing_mm)
        target = downsample(fixed, grid, extend=True).data
        source = moving
        if spacing_mm > _MIN_DOWNSAMPLING_RATIO * moving.grid.spacing.min():
            source = downsample(moving, grid, extend=True)
        displacements = np.zeros((3, *grid.shape)) if warp is None else resample(warp, grid, extend=True).data
        displacements = _transform_vectors(np.linalg.inv(grid.affine), displacements)
        weights = None if weight is None else downsample(weight, grid).data
        for level in same_spacing_levels:
            _optimise_level(target, source, grid, displacements, level, weights)
        warp = Volume(_transform_vectors(grid.affine, displacements), grid.affine)
    assert warp is not None
    return warp


def _optimise_level(
    target: Array, source: Volume, grid: Grid, displacements: Array, level: RegistrationLevel, weights: Array | None
) -> None:
    """Update `displacements`, which are in voxels of `grid`, in place."""
    to_source = np.linalg.inv(source.affine) @ grid.affine
    force, step = np.empty((2, 4, *grid.shape), np.float32)
    transport_sigma_voxels = level.transport_sigma_mm / level.spacing_mm
    if level.transport_sigma_mm:
        initial_displacements = displacements.copy()
        density = target[0]
        local_density = smooth_array(density, transport_sigma_voxels) + _DENSITY_EPSILON
    for iteration in range(level.iterations):
        warped = interpolate_array(source.data, grid.shape, to_source, to_source, displacements, extend=True)
        if level.contrast_sigma_mm:
            _match_contrast(target, warped, level.contrast_sigma_mm / level.spacing_mm)
        run_in_chunks(_compute_force, grid.shape[0], target, warped, force)
        if weights is not None:
            force *= weights
        smooth_array(force, level.fluid_sigma_mm / level.spacing_mm, out=step)
        run_in_chunks(_convert_force_to_step, grid.shape[0], step)
        composed = force[:3]
        run_in_chunks(_compose_with_step, grid.shape[0], displacements, step, composed)
        if level.transport_sigma_mm and iteration % 2:
            composed -= smooth_array((composed - initial_displacements) * density, transport_sigma_voxels) * (
                _TRANSPORT_DECAY / local_density
            )
        smooth_array(composed, level.elastic_sigma_mm / level.spacing_mm, out=displacements)


def _match_contrast(target: Array, warped: Array, sigma_voxels: float) -> None:
    """Modify `warped` in place, to remove the part of ``target - warped`` that a smooth gain explains."""
    total = target + warped
    warped += (
        total * smooth_array(target - warped, sigma_voxels) / (smooth_array(total, sigma_voxels) + _DENSITY_EPSILON)
    )


def compose_with_affine(warp: Volume, transform: Array) -> Volume:
    """Compose a warp with an affine transform that is applied after it.

    Parameters
    ----------
    warp : Volume of shape (3, x, y, z)
    transform : ndarray of shape (4, 4)

    Returns
    -------
    Volume of shape (3, x, y, z)
        The warp p -> transform(p + displacement(p)).
    """
    index_to_displacement = (transform - np.eye(4)) @ warp.affine
    displacements = _transform_vectors(transform, warp.data)
    for axis, indices in enumerate(np.indices(warp.grid.shape, sparse=True)):
        displacements += (index_to_displacement[:3, axis, None, None, None] * indices).astype(np.float32)
    displacements += index_to_displacement[:3, 3, None, None, None].astype(np.float32)
    return warp.with_data(displacements)


def compute_jacobian(warp: Volume, *, fourth_order: bool = False) -> Array:
    """Compute the Jacobian determinant: the volume that each voxel maps to, divided by its own.

    Parameters
    ----------
    warp : Volume of shape (3, x, y, z)
        It is extrapolated by odd reflection at the boundary.
    fourth_order : bool, default=False
        Use fourth-order central differences. Other tools detect folds with second-order differences, but those
        also smooth, which changes modulated volumes by 0.4%.

    Returns
    -------
    ndarray of shape (x, y, z)
    """
    determinants = np.empty(warp.grid.shape, np.float32)
    displacements = _transform_vectors(np.linalg.inv(warp.affine), warp.data)
    displacements = np.pad(displacements, [(0, 0), (2, 2), (2, 2), (2, 2)], mode="reflect", reflect_type="odd")
    stencil = np.array([2 / 3, -1 / 12] if fourth_order else [1 / 2, 0], np.float32)
    run_in_chunks(_compute_determinants, len(determinants), displacements, *stencil, determinants)
    return determinants


def remove_folds(warp: Volume) -> Volume:
    """Smooth a warp locally until no Jacobian determinant is near or below zero.

    Parameters
    ----------
    warp : Volume of shape (3, x, y, z)

    Returns
    -------
    Volume of shape (3, x, y, z)

    Raises
    ------
    ScanError
        If the iteration does not converge.
    """
    for _ in range(_MAX_UNFOLDING_ITERATIONS):
        determinants = compute_jacobian(warp)
        if determinants.min() >= _MIN_JACOBIAN:
            return warp
        weight = smooth_array(determinants < 2 * _MIN_JACOBIAN, _UNFOLDING_MASK_SIGMA_VOXELS)
        weight = np.minimum(_UNFOLDING_MASK_GAIN * weight, 1)
        update = smooth_array(warp.data, _UNFOLDING_SIGMA_VOXELS)
        update -= warp.data
        update *= weight
        warp = warp.with_data(warp.data + update)
    raise ScanError("the brain cannot be warped to the template without folding")


def _transform_vectors(matrix: Array, vectors: Array) -> Array:
    """Apply the linear part of `matrix` to `vectors` of shape (3, ...), in float32."""
    return np.tensordot(matrix[:3, :3].astype(np.float32), vectors.astype(np.float32, copy=False), 1)


@compile_kernel(fastmath=True)
def _compute_force(start: int, stop: int, target: Array, warped: Array, out: Array) -> None:
    """Compute the symmetric demons force and its scalar Hessian, for x in [start, stop).

    Formula: out[:3] = sum_c r g and out[3] = sum_c (|g|^2 + r^2 / 2), where c is the channel,
    r = target - warped, and g is the mean central-difference gradient of both images.
    Units: g is in intensity per voxel.
    Boundary: `out` is zero on the faces of the grid.
    """
    channel_count, nx, ny, nz = target.shape
    target_planes = target.reshape(channel_count, nx, -1)
    warped_planes = warped.reshape(channel_count, nx, -1)
    size = (ny - 2) * nz
    quarter = np.float32(0.25)
    out_planes = out.reshape(4, nx, -1)
    for i in range(start, stop):
        for axis in range(4):
            out_planes[axis, i][:] = 0
        if i == 0 or i == nx - 1:
            continue
        residual = np.empty(size, np.float32)
        hessian = out_planes[3, i, nz:]
        for c in range(channel_count):
            target_values = target_planes[c, i, nz:]
            warped_values = warped_planes[c, i, nz:]
            for n in range(size):
                residual[n] = target_values[n] - warped_values[n]
                hessian[n] += np.float32(0.5) * residual[n] * residual[n]
            for axis in range(3):
                di = (1, 0, 0)[axis]
                dn = (0, nz, 1)[axis]
                target_next = target_planes[c, i + di, nz + dn :]
                target_previous = target_planes[c, i - di, nz - dn :]
                warped_next = warped_planes[c, i + di, nz + dn :]
                warped_previous = warped_planes[c, i - di, nz - dn :]
                force = out_planes[axis, i, nz:]
                for n in range(size):
                    gradient = quarter * (target_next[n] - target_previous[n] + warped_next[n] - warped_previous[n])
                    force[n] += residual[n] * gradient
                    hessian[n] += gradient * gradient
        out[:, i, :, 0] = 0
        out[:, i, :, nz - 1] = 0


@compile_kernel(fastmath=True, error_model="numpy")
def _convert_force_to_step(start: int, stop: int, step: Array) -> None:
    """Convert the smoothed output of `_compute_force` to a Gauss-Newton step in place, for x in [start, stop).

    Formula: step[:3] = f / max(_HESSIAN_SCALE * h + _DAMPING, |f| / _MAX_STEP_VOXELS), where f = step[:3] and
    h = step[3] on input. step[3] is overwritten.
    Units: the step is in voxels.
    Boundary: none; the operation is voxelwise.
    """
    planes = step.reshape(4, step.shape[1], -1)
    for i in range(start, stop):
        u, v, w = planes[0, i], planes[1, i], planes[2, i]
        scale = planes[3, i]
        for n in range(u.size):
            norm = np.sqrt(u[n] * u[n] + v[n] * v[n] + w[n] * w[n])
            divisor = np.float32(_HESSIAN_SCALE) * scale[n] + np.float32(_DAMPING)
            scale[n] = np.float32(1) / max(divisor, norm / np.float32(_MAX_STEP_VOXELS))
        for component in (u, v, w):
            for n in range(u.size):
                component[n] *= scale[n]


@compile_kernel(fastmath=True)
def _compose_with_step(start: int, stop: int, field: Array, step: Array, out: Array) -> None:
    """Apply a step of under half a voxel before the displacements `field`, for x in [start, stop).

    Formula: out[p] = step[p] + field[p + step[p]], by one-sided differences towards the step. That is trilinear
    interpolation without its products of two steps, and it reads no scattered voxel.
    Units: voxels.
    Boundary: the edges are replicated.
    """
    _, nx, ny, nz = field.shape
    padded = np.empty(nz + 2, np.float32)
    z_previous, z_next = padded[:nz], padded[2:]
    for c in range(3):
        for i in range(start, stop):
            for j in range(ny):
                row, out_row, own_step = field[c, i, j], out[c, i, j], step[c, i, j]
                u, v, w = step[0, i, j], step[1, i, j], step[2, i, j]
                x_previous, x_next = field[c, max(i - 1, 0), j], field[c, min(i + 1, nx - 1), j]
                y_previous, y_next = field[c, i, max(j - 1, 0)], field[c, i, min(j + 1, ny - 1)]
                padded[0], padded[nz + 1] = row[0], row[nz - 1]
                for k in range(nz):
                    padded[k + 1] = row[k]
                for k in range(nz):
                    out_row[k] = (
                        row[k]
                        + own_step[k]
                        + _compute_upwind_change(u[k], x_previous[k], row[k], x_next[k])
                        + _compute_upwind_change(v[k], y_previous[k], row[k], y_next[k])
                        + _compute_upwind_change(w[k], z_previous[k], row[k], z_next[k])
                    )


@compile_kernel(fastmath=True)
def _compute_upwind_change(step: float, previous: float, value: float, following: float) -> float:
    """Return the change of `value` over `step`.

    Formula: |step| * (q - value), where q is the neighbour towards which `step` points.
    Units: `step` is in voxels.
    Boundary: none.
    """
    return abs(step) * ((following if step > 0 else previous) - value)


@compile_kernel(fastmath=True)
def _compute_determinants(
    start: int, stop: int, padded: Array, inner_weight: float, outer_weight: float, out: Array
) -> None:
    """Compute the Jacobian determinants of a displacement field u, for x in [start, stop).

    Formula: out = det(I + du/dv), where du/dv = inner_weight * (u[v+1] - u[v-1]) + outer_weight * (u[v+2] - u[v-2]).
    Units: u and v are in voxels; `out` is a volume ratio.
    Boundary: the caller pads u by two voxels on every side.
    """
    _, ny, nz = out.shape
    m = np.empty((3, 3, nz), np.float32)  # the Jacobian matrices of one row
    for i in range(start, stop):
        for j in range(ny):
            for axis in range(3):
                di, dj, dk = int(axis == 0), int(axis == 1), int(axis == 2)
                for c in range(3):
                    plus_1 = padded[c, i + 2 + di, j + 2 + dj, 2 + dk :]
                    minus_1 = padded[c, i + 2 - di, j + 2 - dj, 2 - dk :]
                    plus_2 = padded[c, i + 2 + 2 * di, j + 2 + 2 * dj, 2 + 2 * dk :]
                    minus_2 = padded[c, i + 2 - 2 * di, j + 2 - 2 * dj, 2 - 2 * dk :]
                    entry = m[c, axis]
                    identity = np.float32(c == axis)
                    for k in range(nz):
                        entry[k] = (
                            identity + inner_weight * (plus_1[k] - minus_1[k]) + outer_weight * (plus_2[k] - minus_2[k])
                        )
            for k in range(nz):
                out[i, j, k] = (
                    m[0, 0, k] * (m[1, 1, k] * m[2, 2, k] - m[1, 2, k] * m[2, 1, k])
                    - m[0, 1, k] * (m[1, 0, k] * m[2, 2, k] - m[1, 2, k] * m[2, 0, k])
                    + m[0, 2, k] * (m[1, 0, k] * m[2, 1, k] - m[1, 1, k] * m[2, 0, k])
                )
