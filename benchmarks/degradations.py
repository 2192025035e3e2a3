"""Simulated faults of acquisition, applied to a scan. None of them changes the anatomy."""

import numpy as np
from scipy import fft, ndimage

from neurosvm.images import Volume


def add_noise(scan, noise_sd, rng):
    """Rician noise."""
    real, imaginary = noise_sd * rng.standard_normal((2, *scan.grid.shape), "f4")
    return scan.with_data(np.hypot(scan.data + real, imaginary).astype("f4"))


def add_bias_field(scan, brain_mask, field_range, rng):
    """A random quadratic field that spans 1 - field_range / 2 to 1 + field_range / 2 within the brain."""
    points = scan.grid.get_coordinates(np.ones(scan.grid.shape, bool))
    points = (points - points[brain_mask.ravel()].mean(axis=0)) / 80
    field = (points @ rng.normal(size=3) + ((points @ rng.normal(size=(3, 3))) * points).sum(axis=1) / 2).reshape(
        scan.grid.shape
    )
    field = (field - field[brain_mask].min()) / np.ptp(field[brain_mask]) - 0.5
    return scan.with_data((scan.data * (1 + field_range * np.clip(field, -1, 1))).astype("f4"))


def resample_scan(scan, spacing_mm):
    """Cubic B-spline interpolation. A coarser voxel first gets the variance of a box of its own size."""
    grid = scan.grid.with_spacing(spacing_mm)
    sigma_mm = np.sqrt(np.maximum(spacing_mm**2 - scan.grid.spacing**2, 0) / 12)
    values = apply_filter(scan.data, sigma_mm / scan.grid.spacing)
    matrix = np.linalg.inv(scan.affine) @ grid.affine
    values = ndimage.affine_transform(values, matrix, output_shape=grid.shape, mode="nearest")
    return Volume(np.maximum(values, 0), grid.affine)


def apply_filter(values, sigma_voxels):
    """A Gaussian blur in the frequency domain, which is exact below one voxel too."""
    spectrum = ndimage.fourier_gaussian(fft.rfftn(values), sigma_voxels, values.shape[-1])
    return fft.irfftn(spectrum, values.shape).astype("f4")


def add_motion(scan, rng, shift_sd_mm=1, segment_count=12):
    """The head is elsewhere during each segment of k-space outside its centre, which blurs and rings."""
    spectrum = fft.fftn(scan.data)
    frequencies = np.meshgrid(*map(fft.fftfreq, scan.grid.shape, scan.grid.spacing), indexing="ij", sparse=True)
    segments = np.array_split(np.argsort(frequencies[1].ravel()), segment_count + 1)
    del segments[segment_count // 2]
    for lines in segments:
        x, y, z = rng.normal(0, shift_sd_mm / np.sqrt(3), 3)
        phase = frequencies[0] * x + frequencies[1][:, lines] * y + frequencies[2] * z
        spectrum[:, lines] *= np.exp(-2j * np.pi * phase)
    return scan.with_data(apply_filter(np.abs(fft.ifftn(spectrum)), 0.5 / scan.grid.spacing).clip(0))


def build_degradations(scan, tissues, rng):
    """`tissues` holds the scan's GM, WM and CSF fractions, from which only the WM level and the masks are taken."""
    brain_mask = tissues[0] + tissues[1] > 0.5
    stripping_mask = ndimage.binary_fill_holes(ndimage.distance_transform_edt(~brain_mask, scan.grid.spacing) <= 2)
    return {
        "noise": add_noise(scan, 0.05 * np.median(scan.data[tissues[1] > 0.9]), rng),
        "bias": add_bias_field(scan, brain_mask, 0.4, rng),
        "0.7mm": resample_scan(scan, 0.7),
        "1.5mm": resample_scan(scan, 1.5),
        "stripped": scan.with_data(scan.data * stripping_mask),
        "2mm": resample_scan(scan, 2),
        "motion": add_motion(scan, rng),
    }
