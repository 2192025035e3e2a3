"""Grids, resampling and smoothing. Lengths are in millimetres, and world axes are RAS+."""

from neurosvm.images.resample import (
    compute_fov_mask,
    downsample,
    prevent_aliasing,
    resample,
    resample_cubic,
    resample_labels,
    sample_points,
)
from neurosvm.images.smooth import FWHM_PER_SIGMA, smooth_array, smooth_volume
from neurosvm.images.volume import Grid, Volume, apply_ramp

__all__ = [
    "FWHM_PER_SIGMA",
    "Grid",
    "Volume",
    "apply_ramp",
    "compute_fov_mask",
    "downsample",
    "prevent_aliasing",
    "resample",
    "resample_cubic",
    "resample_labels",
    "sample_points",
    "smooth_array",
    "smooth_volume",
]
