"""Edge-preserving denoising by non-local means."""

import numpy as np

from neurosvm._utils.jit import compile_kernel
from neurosvm._utils.threads import run_in_chunks
from neurosvm._utils.typing import Array
from neurosvm.images import smooth_array

_SD_PER_MAD = 1.4826  # of a normal distribution
_NOISE_SAMPLE_SIZE = 100_000
_PATCH_VOXEL_COUNT = 7
_CUTOFF_VARIANCE_RATIO = 7  # a patch has no weight if its mean squared difference exceeds this many noise variances
_MIN_NOISE_SD = 1e-4
_RESIDUAL_SIGMA_VOXELS = 1


def estimate_noise(data: Array, mask: Array) -> float:
    """Estimate the noise from the median absolute deviation of the 6-neighbour Laplacian.

    Parameters
    ----------
    data : ndarray of shape (x, y, z)
    mask : ndarray of bool, of shape (x, y, z)
        Voxels of one homogeneous tissue.

    Returns
    -------
    float
        The standard deviation, in the units of `data`.
    """
    indices = np.flatnonzero(mask)
    indices = indices[:: max(1, len(indices) // _NOISE_SAMPLE_SIZE)]
    strides = np.array([data.shape[1] * data.shape[2], data.shape[2], 1])
    neighbour_means = np.take(data, indices + np.r_[strides, -strides][:, None], mode="clip").mean(axis=0)
    residuals = np.take(data, indices) - neighbour_means  # their variance is 7/6 of the noise's
    return float(_SD_PER_MAD * np.sqrt(6 / 7) * np.median(np.abs(residuals - np.median(residuals))))


def denoise_array(data: Array, noise_sd: float) -> Array:
    """Average each voxel with its 26 neighbours, weighted by patch similarity.

    That also flattens thin sulci and WM, the more so the noisier the scan. Adding back the smooth part of what it
    removed (Tukey's twicing) restores their local means.

    Parameters
    ----------
    data : ndarray of shape (x, y, z)
    noise_sd : float
        Standard deviation of the noise, in the units of `data`.

    Returns
    -------
    ndarray of shape (x, y, z)
        In float32.
    """
    padded = np.pad(data.astype(np.float32, copy=False), ((3, 3), (2, 2), (2, 2)), mode="edge")
    out = np.empty_like(padded)
    cutoff = _PATCH_VOXEL_COUNT * _CUTOFF_VARIANCE_RATIO * max(noise_sd, _MIN_NOISE_SD) ** 2
    run_in_chunks(_apply_non_local_means, len(data), padded, np.float32(1 / cutoff), out)
    denoised = out[3:-3, 2:-2, 2:-2]
    return denoised + smooth_array(data - denoised, _RESIDUAL_SIGMA_VOXELS)


@compile_kernel(fastmath=True)
def _apply_non_local_means(start: int, stop: int, padded: Array, inverse_cutoff: float, out: Array) -> None:
    """Filter the unpadded planes x in [start, stop).

    Formula: out[p] = sum_q w padded[q] / sum_q w over the 3 x 3 x 3 voxels q around p, with
    w = max(0, 1 - inverse_cutoff * d)^2, where d is the sum of squared differences between the 7-voxel crosses
    centred on p and q.
    Units: `inverse_cutoff` is in 1 / intensity^2; neighbourhoods are in voxels, whatever their size.
    Boundary: the caller replicates the edges by (3, 2, 2) voxels, and discards that margin of `out`.
    """
    _, ny, nz = padded.shape
    plane_size = ny * nz
    flat = padded.ravel()
    weighted_sum = np.empty(plane_size, np.float32)
    weight_sum = np.empty(plane_size, np.float32)
    distance = np.empty(plane_size, np.float32)
    for i in range(start + 3, stop + 3):
        first = i * plane_size
        weighted_sum[:] = flat[first : first + plane_size]
        weight_sum[:] = 1
        for index in range(27):
            shift = (index // 9 - 1) * plane_size + (index // 3 % 3 - 1) * nz + index % 3 - 1
            if shift == 0:
                continue
            centre = flat[first:]
            neighbour = flat[first + shift :]
            for n in range(plane_size):
                distance[n] = (centre[n] - neighbour[n]) ** 2
            for stride in (1, nz, plane_size):
                centre_next = flat[first + stride :]
                neighbour_next = flat[first + shift + stride :]
                centre_previous = flat[first - stride :]
                neighbour_previous = flat[first + shift - stride :]
                for n in range(plane_size):
                    forward_term = (centre_next[n] - neighbour_next[n]) ** 2
                    backward_term = (centre_previous[n] - neighbour_previous[n]) ** 2
                    distance[n] += forward_term + backward_term
            for n in range(plane_size):
                weight = max(np.float32(0), np.float32(1) - inverse_cutoff * distance[n]) ** 2
                weighted_sum[n] += weight * neighbour[n]
                weight_sum[n] += weight
        out_plane = out[i].ravel()
        for n in range(plane_size):
            out_plane[n] = weighted_sum[n] / weight_sum[n]
