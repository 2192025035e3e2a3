"""Simulate T1 scans from Colin27, with a random shape, pose, bias field and noise, and regional grey matter loss."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from neurosvm._utils.typing import Array
from neurosvm.atlas import load_atlas, load_resource
from neurosvm.images import Grid, Volume, apply_ramp, resample, resample_cubic, smooth_array

# The tissue intensities of Colin27.
_CSF_INTENSITY = 30
_GM_INTENSITY = 85
_WM_INTENSITY = 113

_FIELD_OF_VIEW_MM = (204, 240, 216)
_ORIGIN_MM = (-102, -136, -96)


def simulate_head(
    rng: np.random.Generator, *, regions: Sequence[str] = (), gm_loss_fraction: float = 0, spacing: float = 1.5
) -> Volume:
    """Simulate one T1 scan.

    Parameters
    ----------
    rng : numpy.random.Generator
    regions : sequence of str
        The names of the AAL regions that lose grey matter.
    gm_loss_fraction : float
        The fraction of their grey matter that is replaced by CSF.
    spacing : float
        The voxel size, in mm.

    Returns
    -------
    Volume
        A magnitude image with Rician noise, in arbitrary units.
    """
    colin = load_resource("colin27")
    intensity_loss = np.float32(gm_loss_fraction * (_GM_INTENSITY - _CSF_INTENSITY)) * _compute_gm_fraction(
        tuple(regions)
    )
    head = colin.with_data(colin.data - intensity_loss)
    rotation = Rotation.from_euler("xyz", rng.normal(0, 5, 3), degrees=True).as_matrix()
    scales = rng.normal(0.95, 0.03) * rng.normal(1, 0.02, 3)
    translation_mm = rng.normal(0, 4, 3)
    head = head.apply_transform(from_matvec(rotation * scales, translation_mm))

    shape = np.ceil(np.array(_FIELD_OF_VIEW_MM) / spacing).astype(int)
    grid = Grid(tuple(shape.tolist()), from_matvec(np.eye(3) * spacing, _ORIGIN_MM))
    displacement = 2.0 * simulate_smooth_noise(rng, grid, 3, 16) + 0.7 * simulate_smooth_noise(rng, grid, 3, 7)
    bias_field = np.exp(0.08 * simulate_smooth_noise(rng, grid, 1, 45)[0])
    signal = resample_cubic(head, grid, displacement).data * bias_field
    unit_noise = rng.standard_normal((2, *grid.shape), np.float32)
    real_noise, imaginary_noise = unit_noise * np.float32(rng.uniform(0.02, 0.03) * _WM_INTENSITY)
    gain = np.float32(rng.uniform(3, 6))
    return Volume(np.hypot(signal + real_noise, imaginary_noise) * gain, grid.affine)


def simulate_smooth_noise(rng: np.random.Generator, grid: Grid, channels: int, sigma: float) -> Array:
    """Simulate smooth Gaussian random fields, with a standard deviation of about 1.

    Parameters
    ----------
    rng : numpy.random.Generator
    grid : Grid
    channels : int
        The number of independent fields.
    sigma : float
        The standard deviation of the smoothing kernel, in mm.

    Returns
    -------
    ndarray of shape (channels, x, y, z)
    """
    coarse_grid = grid.with_spacing(sigma / 2)
    fields = smooth_array(rng.normal(size=(channels, *coarse_grid.shape)), 2)
    return resample(Volume(fields / fields.std(), coarse_grid.affine), grid, extend=True).data


@cache
def _compute_gm_fraction(regions: tuple[str, ...]) -> Array:
    """Use Colin27's intensities and its original AAL labels, so that the ground truth is independent of neurosvm."""
    atlas = load_atlas("aal_colin27")
    intensities = load_resource("colin27").data
    region_mask = np.isin(atlas.labels.data, [atlas.names.index(region) for region in regions])
    tissue_fraction = apply_ramp(intensities, _CSF_INTENSITY, _GM_INTENSITY)
    wm_fraction = apply_ramp(intensities, _GM_INTENSITY, _WM_INTENSITY)
    return smooth_array(region_mask, 0.7) * (tissue_fraction - wm_fraction)
