"""Scan level: spatial normalisation of tissue maps to the template, and modulation."""

from dataclasses import dataclass

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.atlas import GM, WM, load_tissue_template
from neurosvm.images import Volume, downsample, smooth_array, smooth_volume
from neurosvm.preprocess.registration.affine import AFFINE, fit_affine, stack_gradient
from neurosvm.preprocess.registration.warp import (
    RegistrationLevel,
    compose_with_affine,
    compute_jacobian,
    estimate_warp,
    remove_folds,
)


@dataclass(frozen=True)
class NormalisationParameters:
    """Parameters of `normalise`."""

    # Affine registration, of T1-like images synthesised from the tissue maps
    affine_spacing_mm: float = 3
    affine_gm_intensity: float = 0.7  # relative to WM
    affine_mask_sigma_voxels: float = 2
    affine_mask_threshold: float = 0.05
    affine_sample_stride: int = 3  # every nth voxel of the mask is sampled
    affine_max_iterations: int = 15

    # The template is a smooth average; registering unsmoothed maps to it would distort them.
    moving_sigma_mm: float = 1.1

    # A warp that follows a loss of GM displaces adjacent GM, and modulation shows that as a gain. So the coarse
    # levels match only the WM boundary, which does not move when the cortex thins.
    wm_levels: tuple[RegistrationLevel, ...] = (
        RegistrationLevel(spacing_mm=6, iterations=15, fluid_sigma_mm=9, elastic_sigma_mm=3, contrast_sigma_mm=8),
        RegistrationLevel(spacing_mm=3, iterations=12, fluid_sigma_mm=9, elastic_sigma_mm=1, contrast_sigma_mm=3),
        RegistrationLevel(spacing_mm=3, iterations=16, fluid_sigma_mm=3, elastic_sigma_mm=1.5, contrast_sigma_mm=4),
    )
    wm_channel_scale: float = 1.4  # gives one channel about the force of two

    # The fine level also matches the cortex, but does not displace GM further than VBM's smoothing does.
    gm_wm_levels: tuple[RegistrationLevel, ...] = (
        RegistrationLevel(
            spacing_mm=1.5, iterations=10, fluid_sigma_mm=1.4, elastic_sigma_mm=0.6, transport_sigma_mm=4
        ),
    )


_PARAMETERS = NormalisationParameters()


def normalise(tissues: Volume, pose: Array) -> Volume:
    """Estimate the warp from the template to a scan.

    Parameters
    ----------
    tissues : Volume of shape (n_channels, x, y, z)
        Tissue fractions, with GM and WM as the first two channels.
    pose : ndarray of shape (4, 4)
        An approximate affine transform from the template's world coordinates to the scan's.

    Returns
    -------
    Volume of shape (3, x, y, z)
        For each voxel of the template's grid, the displacement in mm to the scan's world coordinates. It includes
        the affine part.

    Raises
    ------
    ScanError
        If no warp without folds is found.
    """
    template = load_tissue_template()
    brain = tissues.with_data(tissues.data[:2])
    affine = _register_affine(template, brain, pose, _PARAMETERS)
    moving = smooth_volume(brain, _PARAMETERS.moving_sigma_mm).apply_transform(np.linalg.inv(affine))
    wm_warp = _register_wm(template, moving, _PARAMETERS)
    warp = estimate_warp(template, moving, _PARAMETERS.gm_wm_levels, wm_warp)
    return compose_with_affine(remove_folds(warp), affine)


def modulate(tissues: Volume, warp: Volume) -> Volume:
    """Warp tissue maps to the template and multiply them by the Jacobian determinant.

    The determinant includes the affine part, so every region keeps its native volume.

    Parameters
    ----------
    tissues : Volume of shape (n_channels, x, y, z)
        Tissue fractions in native space.
    warp : Volume of shape (3, x, y, z)
        The output of `normalise`.

    Returns
    -------
    Volume of shape (n_channels, x, y, z)
        On the grid of `warp`.
    """
    warped = downsample(tissues, warp.grid, warp.data)
    return warped.with_data(warped.data * np.maximum(compute_jacobian(warp, fourth_order=True), 0))


def _register_affine(template: Volume, brain: Volume, pose: Array, parameters: NormalisationParameters) -> Array:
    """Refine `pose`, the affine transform from `template` to `brain`."""
    fixed = _synthesise_image(template, parameters)
    moving = _synthesise_image(brain, parameters)
    mask = smooth_array(fixed.data, parameters.affine_mask_sigma_voxels) > parameters.affine_mask_threshold
    points = fixed.grid.get_coordinates(mask)[:: parameters.affine_sample_stride]
    values = fixed.data[mask][:: parameters.affine_sample_stride]
    return fit_affine(stack_gradient(moving), points, values, pose, AFFINE, parameters.affine_max_iterations).transform


def _synthesise_image(tissues: Volume, parameters: NormalisationParameters) -> Volume:
    """Combine GM and WM into one low-resolution image with T1-like contrast."""
    image = tissues.with_data(parameters.affine_gm_intensity * tissues.data[GM] + tissues.data[WM])
    return downsample(image, tissues.grid.with_spacing(parameters.affine_spacing_mm))


def _register_wm(template: Volume, moving: Volume, parameters: NormalisationParameters) -> Volume:
    scale = np.float32(parameters.wm_channel_scale)
    fixed_wm = template.with_data(scale * template.data[[WM]])
    moving_wm = moving.with_data(scale * moving.data[[WM]])
    return estimate_warp(fixed_wm, moving_wm, parameters.wm_levels)
