"""Measure how each session differs from the subject's template.

A small deformation explains the boundaries that moved. The intensity that it leaves unexplained beside CSF is a change
of partial volume, as where the cortex thins inside a narrow sulcus. Both are nearly linear in a session's noise, which
therefore adds no bias, as it does to a segmentation.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.atlas import CSF, GM, WM
from neurosvm.images import Grid, Volume, apply_ramp, downsample, resample, resample_cubic, smooth_array, smooth_volume
from neurosvm.preprocess.longitudinal.intensity import IntensityMatcher
from neurosvm.preprocess.registration.warp import RegistrationLevel, compute_jacobian, estimate_warp

_MIN_LOCAL_SHARE = 1e-4


@dataclass(frozen=True)
class ChangeParameters:
    """Parameters of `measure_changes`. Ramps are as in `apply_ramp`."""

    min_spacing_mm: float = 1.5
    sigma_voxels: float = 0.55  # smoothing of the images, on that grid

    # The intensities are matched again before each level, because a displacement passes in part for a blur.
    levels: tuple[RegistrationLevel, ...] = (
        RegistrationLevel(spacing_mm=3, iterations=8, fluid_sigma_mm=9, elastic_sigma_mm=0),
        RegistrationLevel(spacing_mm=1.5, iterations=8, fluid_sigma_mm=4.5, elastic_sigma_mm=0),
    )
    intensity_scale: float = 3  # gives the images' edges the strength of a tissue map's

    # The skull does not follow the brain, so it is masked out.
    mask_sigma_mm: float = 1.5
    mask_ramp: tuple[float, float] = (0.15, 0.4)  # of the smoothed GM and WM
    boundary_sigma_mm: float = 1
    boundary_ramp: tuple[float, float] = (0.02, 0.15)  # of the smoothed CSF

    # A change of partial volume is shared among the voxels of GM near it or, where there are none, of WM.
    sharing_sigma_mm: float = 1.5
    wm_share: float = 0.05  # relative to GM's


_DEFAULTS = ChangeParameters()


def measure_changes(
    sessions: Sequence[Volume], corrected: Volume, tissues: Volume, parameters: ChangeParameters = _DEFAULTS
) -> list[Volume]:
    """Compute each session's amounts of GM and WM, in the space of the subject's template.

    Parameters
    ----------
    sessions : sequence of Volume of shape (x, y, z)
        Rigidly aligned with the template.
    corrected : Volume of shape (x, y, z)
        The template without its bias field, in which WM is 1.
    tissues : Volume of shape (3, x, y, z)
        Its GM, WM and CSF fractions.
    parameters : ChangeParameters, optional

    Returns
    -------
    list of Volume of shape (2, x, y, z)
        The session's volume of each tissue, per unit of the template's volume.
    """
    grid = tissues.grid.with_spacing(max(parameters.min_spacing_mm, tissues.grid.spacing.min()))
    sigma_mm = parameters.sigma_voxels * grid.spacing.min()
    template, *images = (resample_cubic(smooth_volume(image, sigma_mm), grid) for image in (corrected, *sessions))
    fractions = downsample(tissues, grid).data
    matcher = IntensityMatcher(template, fractions)
    brain = smooth_array(fractions[GM] + fractions[WM], parameters.mask_sigma_mm / grid.spacing)
    mask = template.with_data(apply_ramp(brain, *parameters.mask_ramp))

    displacements = np.zeros((len(images), 3, *grid.shape), np.float32)
    matched = matcher.match(np.array([image.data for image in images]))
    for level in parameters.levels:
        displacements += _register_to_mean(parameters.intensity_scale * matched, mask, grid, level)
        warped = [resample_cubic(image, grid, field).data for image, field in zip(images, displacements, strict=True)]
        matched = matcher.match(np.array(warped))

    csf = smooth_array(fractions[CSF], parameters.boundary_sigma_mm / grid.spacing)
    tissue_per_intensity = apply_ramp(csf, *parameters.boundary_ramp) * mask.data / np.float32(matcher.csf_contrast)
    shares = fractions[:2] * np.array([1, parameters.wm_share], np.float32)[:, None, None, None]
    sharing_sigma_voxels = parameters.sharing_sigma_mm / grid.spacing
    local_shares = smooth_array(shares.sum(axis=0), sharing_sigma_voxels) + _MIN_LOCAL_SHARE
    amounts = []
    for residuals, field in zip(matched - matched.mean(axis=0), displacements, strict=True):
        # Dividing before smoothing conserves the total.
        gains = smooth_array(tissue_per_intensity * residuals / local_shares, sharing_sigma_voxels)
        session_amounts = (fractions[:2] + shares * gains) * compute_jacobian(Volume(field, grid.affine))
        amounts.append(Volume(np.maximum(session_amounts, 0), grid.affine))
    return amounts


def _register_to_mean(images: Array, mask: Volume, grid: Grid, level: RegistrationLevel) -> Array:
    """Displacements in mm, of shape (n_sessions, 3, x, y, z), that sum to zero over the sessions."""
    mean = Volume(images.mean(axis=0)[None], grid.affine)
    warps = (estimate_warp(mean, mean.with_data(image[None]), [level], weight=mask) for image in images)
    displacements = np.array([resample(warp, grid, extend=True).data for warp in warps])
    return displacements - displacements.mean(axis=0)
