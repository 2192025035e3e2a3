"""Separable Gaussian smoothing. The boundary is reflected, which conserves the sum."""

import numpy as np

from neurosvm._utils.jit import compile_kernel
from neurosvm._utils.threads import run_in_chunks
from neurosvm._utils.typing import Array
from neurosvm.images.volume import Volume

FWHM_PER_SIGMA = float(np.sqrt(8 * np.log(2)))


def smooth_volume(volume: Volume, sigma_mm: float | Array) -> Volume:
    """Smooth each channel with a Gaussian kernel, truncated at four standard deviations.

    Parameters
    ----------
    volume : Volume
    sigma_mm : float or ndarray of shape (3,)
        Standard deviation along each voxel axis.

    Returns
    -------
    Volume
        With float32 data.
    """
    return volume.with_data(smooth_array(volume.data, sigma_mm / volume.grid.spacing, truncate=4))


def smooth_array(data: Array, sigma_voxels: float | Array, truncate: float = 2.5, out: Array | None = None) -> Array:
    """Smooth the last three axes of an array with a Gaussian kernel.

    Parameters
    ----------
    data : ndarray of shape (..., x, y, z)
    sigma_voxels : float or ndarray of shape (3,)
        Standard deviation along each axis.
    truncate : float, default=2.5
        Radius at which the kernel is truncated, in standard deviations.
    out : ndarray, optional
        A C-contiguous float32 array for the result. It must not share memory with `data`.

    Returns
    -------
    ndarray of shape (..., x, y, z)
        In float32.
    """
    source = np.ascontiguousarray(data, dtype=np.float32).reshape(-1, *data.shape[-3:])
    out = np.empty(data.shape, np.float32) if out is None else out
    half_kernels = [_build_half_kernel(sigma, truncate) for sigma in np.broadcast_to(sigma_voxels, 3)]
    run_in_chunks(_convolve_separable, source.shape[1], source, *half_kernels, out.reshape(source.shape))
    return out


def _build_half_kernel(sigma_voxels: float, truncate: float) -> Array:
    """Return an even number of weights, for the pairs of voxels at offsets 0, 1, ...; the centre counts twice."""
    weights = np.exp(-0.5 * (np.arange(int(truncate * sigma_voxels + 0.5) + 1) / max(sigma_voxels, 1e-6)) ** 2)
    weights[0] /= 2
    return np.append(weights / (2 * weights.sum()), [0] * (len(weights) % 2)).astype(np.float32)


@compile_kernel()
def _reflect_index(index: int, length: int) -> int:
    """Map a voxel index into [0, length).

    Formula: with m = index mod (2 * length), the result is min(m, 2 * length - 1 - m).
    Units: voxels.
    Boundary: half-sample reflection (b a | a b), as SciPy's mode "reflect".
    """
    index %= 2 * length
    return index if index < length else 2 * length - 1 - index


@compile_kernel(fastmath=True)
def _convolve_rows(source: Array, offsets: Array, weights: Array, out: Array) -> None:
    """Sum shifted rows of `source`, four taps in each pass over `out`.

    Formula: out[n] = sum_t weights[t] * (source[offsets[0, t] + n] + source[offsets[1, t] + n]).
    Units: `offsets` is in elements. `weights` has an even length.
    Boundary: none; every row must lie within `source`.
    """
    for tap in range(0, weights.size, 2):
        a, b = source[offsets[0, tap] :], source[offsets[1, tap] :]
        c, d = source[offsets[0, tap + 1] :], source[offsets[1, tap + 1] :]
        first_weight, second_weight = weights[tap], weights[tap + 1]
        if tap:
            for n in range(out.size):
                out[n] += first_weight * (a[n] + b[n]) + second_weight * (c[n] + d[n])
        else:
            for n in range(out.size):
                out[n] = first_weight * (a[n] + b[n]) + second_weight * (c[n] + d[n])


@compile_kernel(fastmath=True)
def _convolve_separable(
    start: int, stop: int, source: Array, x_weights: Array, y_weights: Array, z_weights: Array, out: Array
) -> None:
    """Convolve each channel with a symmetric separable kernel, for x in [start, stop).

    Each plane is padded and flattened, so that every pass is one long loop over data in the CPU cache.

    Formula: out[i, j, k] = sum_abc x_weights[|a|] y_weights[|b|] z_weights[|c|] source[i + a, j + b, k + c].
    Units: the offsets a, b and c are in voxels.
    Boundary: half-sample reflection, by `_reflect_index`.
    """
    channel_count, nx, ny, nz = source.shape
    y_radius = y_weights.size - 1
    z_radius = z_weights.size - 1
    plane_size = ny * nz
    padded_nz = nz + 2 * z_radius
    flat = source.reshape(channel_count, nx * plane_size)
    x_offsets = np.empty((2, x_weights.size), np.int64)
    y_offsets = np.empty((2, y_weights.size), np.int64)
    z_offsets = np.empty((2, z_weights.size), np.int64)
    for side in range(2):
        for tap in range(y_weights.size):
            y_offsets[side, tap] = (y_radius + (2 * side - 1) * tap) * nz
        for tap in range(z_weights.size):
            z_offsets[side, tap] = z_radius + (2 * side - 1) * tap
    y_padded = np.empty((ny + 2 * y_radius) * nz, np.float32)
    xy_smoothed = np.empty(plane_size, np.float32)
    z_padded = np.zeros(ny * padded_nz + 2 * z_radius, np.float32)
    xyz_smoothed = np.empty(ny * padded_nz, np.float32)
    x_smoothed = y_padded[y_radius * nz : y_radius * nz + plane_size]
    for c in range(channel_count):
        for i in range(start, stop):
            for tap in range(x_weights.size):
                x_offsets[0, tap] = _reflect_index(i - tap, nx) * plane_size
                x_offsets[1, tap] = _reflect_index(i + tap, nx) * plane_size
            _convolve_rows(flat[c], x_offsets, x_weights, x_smoothed)
            for tap in range(1, y_radius + 1):
                for j in (-tap, ny - 1 + tap):
                    destination_row = y_padded[(y_radius + j) * nz :]
                    source_row = x_smoothed[_reflect_index(j, ny) * nz :]
                    for k in range(nz):
                        destination_row[k] = source_row[k]
            _convolve_rows(y_padded, y_offsets, y_weights, xy_smoothed)
            for j in range(ny):
                destination_row = z_padded[j * padded_nz + z_radius :]
                source_row = xy_smoothed[j * nz :]
                for k in range(nz):
                    destination_row[k] = source_row[k]
            for tap in range(1, z_radius + 1):
                for k in (-tap, nz - 1 + tap):
                    reflected_k = _reflect_index(k, nz)
                    for j in range(ny):
                        z_padded[j * padded_nz + z_radius + k] = xy_smoothed[j * nz + reflected_k]
            _convolve_rows(z_padded, z_offsets, z_weights, xyz_smoothed)
            for j in range(ny):
                destination_row = out[c, i, j]
                source_row = xyz_smoothed[j * padded_nz :]
                for k in range(nz):
                    destination_row[k] = source_row[k]
