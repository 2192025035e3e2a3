"""Scan level: standardise axis order and intensity scale, and correct padding, overflow, NaN and background noise."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation, ornt_transform

from neurosvm._utils.typing import Array
from neurosvm.errors import ScanError
from neurosvm.images import Grid, Volume, smooth_array


@dataclass(frozen=True)
class ConformParameters:
    """Parameters of `conform_scan`."""

    sample_stride_voxels: int = 3  # of the subsample on which intensity statistics are computed

    # Intensity scale
    minimum_percentile: float = 0.01
    low_percentile: float = 2
    high_percentile: float = 98
    reference_percentile: float = 95  # of the above-average voxels; it is mapped to 1
    max_intensity: float = 4  # after scaling
    centred_ratio: float = 0.2  # a scan was mean-centred if its low percentile is below -ratio * its high percentile

    # Constant padding
    min_padding_fraction: float = 0.002  # of the voxels
    air_percentile: float = 25
    max_air_range_fraction: float = 0.1  # of the intensity range, between the low and the air percentiles

    # Integer overflow
    overflow_symmetry_range: tuple[float, float] = (0.9, 1.1)  # of -minimum / maximum
    near_zero_fraction: float = 0.2  # of the maximum
    min_near_zero_ratio: float = 3  # of the count of voxels just above zero to the count just below it
    max_wrapped_fraction: float = 0.3  # of the voxels
    min_int16_range_fraction: float = 0.9  # of 2**15, which the maximum of wrapped 16-bit data exceeds

    # Background noise of ratio images
    corner_size_voxels: int = 12
    corner_percentile: float = 60  # over the eight corners
    min_corner_difference: float = 0.1  # mean absolute difference of adjacent voxels, after scaling
    roughness_sigma_voxels: float = 1
    min_roughness_ratio: float = 0.6  # to the corners' roughness
    noise_mask_threshold: float = 0.4  # of the smoothed mask
    max_noise_fraction: float = 0.97  # of the voxels


_DEFAULTS = ConformParameters()


def conform_scan(scan: Volume, parameters: ConformParameters = _DEFAULTS) -> Volume:
    """Convert a scan to RAS axis order and a standard intensity scale, without resampling.

    Parameters
    ----------
    scan : Volume of shape (x, y, z)
    parameters : ConformParameters, optional

    Returns
    -------
    Volume
        Finite float32 values, with the background near 0 and the brightest tissue near 1.

    Raises
    ------
    ScanError
        If the image is constant, or contains only noise.
    """
    orientation = io_orientation(scan.affine)
    data = np.array(apply_orientation(scan.data, orientation), dtype=np.float32, order="C")
    _mask_padding(data, parameters)
    _correct_overflow(data, parameters)
    _rescale_intensities(data, parameters)
    return Volume(_remove_background_noise(data, parameters), scan.affine @ inv_ornt_aff(orientation, scan.data.shape))


def restore_grid(volume: Volume, original: Grid) -> Volume:
    """Undo the reorientation of `conform_scan`, and any cropping.

    Parameters
    ----------
    volume : Volume of shape (x, y, z)
        A map on the voxels of a conformed scan, or on a crop of them.
    original : Grid
        The grid of the scan before `conform_scan`.

    Returns
    -------
    Volume
        On `original`, with zeros outside `volume`.
    """
    orientation = ornt_transform(io_orientation(volume.affine), io_orientation(original.affine))
    data = apply_orientation(volume.data, orientation)
    origin = np.linalg.solve(original.affine, volume.affine @ inv_ornt_aff(orientation, volume.data.shape))[:3, 3]
    starts = np.rint(origin).astype(int)
    # NIfTI's memory order, which avoids a transposition when the image is written.
    restored = np.zeros(original.shape, data.dtype, order="F")
    restored[tuple(slice(start, start + length) for start, length in zip(starts, data.shape, strict=True))] = data
    return Volume(restored, original.affine)


def _sample_finite_values(data: Array, parameters: ConformParameters) -> Array:
    stride = parameters.sample_stride_voxels
    sample = data[::stride, ::stride, ::stride]
    return sample[np.isfinite(sample)]


def _mask_padding(data: Array, parameters: ConformParameters) -> None:
    """Set to NaN, in place, any constant that pads the image and is not the intensity of zero signal."""
    sample = _sample_finite_values(data, parameters)
    corners = data[tuple(slice(None, None, max(length - 1, 1)) for length in data.shape)]
    percentiles = [parameters.low_percentile, parameters.air_percentile, parameters.high_percentile]
    for value in np.unique(np.r_[corners[np.isfinite(corners)], sample.min(initial=0)]):
        other_values = sample[sample != value]
        if not 0 < len(other_values) <= (1 - parameters.min_padding_fraction) * len(sample):
            continue
        low, air, high = np.percentile(other_values, percentiles)
        # A skull-stripped scan that was centred as a whole has a true background below zero, and no air above it.
        has_air = air - low < parameters.max_air_range_fraction * (high - low)
        is_sentinel = value == np.rint(value) or has_air
        is_below_range = value < 0 and low > value / 2 and is_sentinel
        is_within_range = value == 0 and low < -parameters.centred_ratio * high < 0
        is_above_range = value > other_values.max() and value in corners
        if is_below_range or is_within_range or is_above_range:
            data[data == value] = np.nan
            sample = other_values


def _correct_overflow(data: Array, parameters: ConformParameters) -> None:
    """Unwrap, in place, unsigned values that became negative when they were stored as signed integers."""
    sample = _sample_finite_values(data, parameters)
    minimum = float(sample.min(initial=0))
    maximum = float(sample.max(initial=0))
    min_ratio, max_ratio = parameters.overflow_symmetry_range
    if not min_ratio * maximum < -minimum < max_ratio * maximum:
        return
    # Signed data are continuous across zero. In wrapped data, air and CSF lie only above it.
    near_zero = sample[np.abs(sample) < parameters.near_zero_fraction * maximum]
    is_discontinuous = parameters.min_near_zero_ratio * np.sum(near_zero < 0) < np.sum(near_zero > 0)
    if is_discontinuous and np.mean(sample < 0) < parameters.max_wrapped_fraction:
        is_int16 = parameters.min_int16_range_fraction * 2**15 < maximum < 2**15
        data[data < 0] += np.float32(2**16 if is_int16 else maximum - minimum)


def _rescale_intensities(data: Array, parameters: ConformParameters) -> None:
    """Map the background and non-finite values to 0 and the reference percentile to 1, in place."""
    sample = _sample_finite_values(data, parameters)
    if sample.size == 0 or sample.min() == sample.max():
        raise ScanError("the image is blank")
    percentiles = [parameters.minimum_percentile, parameters.low_percentile, parameters.high_percentile]
    minimum, low, high = np.percentile(sample, percentiles).tolist()
    background = low
    is_finite = np.isfinite(data)
    if not is_finite.all():
        # With a masked background, the lowest finite values are tissue. If the scan was also centred, its minimum
        # is the best estimate of zero signal.
        background = minimum if low < -parameters.centred_ratio * high else min(low, 0)
        data[~is_finite] = background
    reference = np.percentile(sample[sample >= sample.mean(dtype=np.float64)], parameters.reference_percentile)
    data -= background
    data /= np.float32(max(reference - background, 1e-30))
    np.clip(data, 0, parameters.max_intensity, out=data)


def _remove_background_noise(data: Array, parameters: ConformParameters) -> Array:
    """Set to zero the full-range noise that ratio images, such as MP2RAGE, have where there is no signal."""
    size = parameters.corner_size_voxels
    corners = list(product((slice(0, size), slice(-size, None)), repeat=3))
    corner_differences = [np.abs(np.diff(data[corner])).mean() for corner in corners]
    if np.percentile(corner_differences, parameters.corner_percentile) < parameters.min_corner_difference:
        return data
    # The minimum over the axes: noise has a large second difference along all three, and a tissue boundary does not.
    sigma_voxels = parameters.roughness_sigma_voxels
    roughness = np.minimum.reduce(
        [smooth_array(np.abs(np.diff(data, 2, axis, prepend=0, append=0)), sigma_voxels) for axis in range(3)]
    )
    corner_roughness = np.percentile([np.median(roughness[corner]) for corner in corners], parameters.corner_percentile)
    is_rough = roughness > parameters.min_roughness_ratio * corner_roughness
    is_noise = smooth_array(is_rough, sigma_voxels) > parameters.noise_mask_threshold
    if is_noise.mean() > parameters.max_noise_fraction:
        raise ScanError("the image contains only noise")
    return np.where(is_noise, np.float32(0), data)
