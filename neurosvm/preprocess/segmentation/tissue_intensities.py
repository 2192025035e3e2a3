"""Global and local intensities of pure CSF, GM and WM."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.atlas import CSF, GM, WM, load_head_priors, load_tissue_template
from neurosvm.images import Volume, apply_ramp, resample, resample_cubic, resample_labels, smooth_volume
from neurosvm.preprocess.registration.warp import RegistrationLevel, estimate_warp
from neurosvm.preprocess.segmentation.bias import compute_local_mean
from neurosvm.preprocess.segmentation.mixture import HeadModel


@dataclass(frozen=True)
class IntensityParameters:
    """Parameters of `estimate_tissue_intensities`. Ramps are as in `apply_ramp`."""

    spacing_mm: float = 2.0
    interior_sigma_mm: float = 6
    interior_threshold: float = 0.97  # of the template's smoothed intracranial fraction
    brain_posterior_ramp: tuple[float, float] = (0.05, 0.4)

    # Global intensities
    min_wm_posterior: float = 0.9
    min_gm_posterior: float = 0.6
    min_csf_posterior: float = 0.5
    zero_intensity: float = 0.01
    max_masked_csf_fraction: float = 0.3
    csf_percentile: float = 5  # most CSF voxels contain some tissue, so pure CSF is in the lower tail

    # Registration of the tissue template. The last level's spacing must equal `spacing_mm`.
    registration_levels: tuple[RegistrationLevel, ...] = (
        RegistrationLevel(spacing_mm=4, iterations=15, fluid_sigma_mm=6, elastic_sigma_mm=2),
        RegistrationLevel(spacing_mm=2.0, iterations=8, fluid_sigma_mm=4, elastic_sigma_mm=1.2),
    )

    # Local intensities. The prior weights shrink them towards the global ones.
    min_wm_fraction: float = 0.8
    wm_sigma_mm: float = 8
    wm_prior_weight: float = 0.02
    gm_sigma_mm: float = 4
    gm_prior_weight: float = 0.01


_DEFAULTS = IntensityParameters()


@dataclass(frozen=True, eq=False)
class TissueIntensities:
    """The intensities of pure tissues. All arrays are on the grid of `warp`.

    Attributes
    ----------
    csf, gm : float
        Global intensities, relative to WM.
    local_gm : ndarray of shape (x, y, z)
        GM intensity, relative to `local_wm`.
    local_wm : ndarray of shape (x, y, z)
        WM intensity, in the units of the bias-corrected scan.
    interior_mask : ndarray of bool, of shape (x, y, z)
        Voxels more than about 10 mm inside the skull.
    warp : Volume of shape (3, x, y, z)
        Displacements to the tissue template, in mm.
    """

    csf: float
    gm: float
    local_gm: Array
    local_wm: Array
    interior_mask: Array
    warp: Volume


def estimate_tissue_intensities(
    corrected: Volume, head: HeadModel, parameters: IntensityParameters = _DEFAULTS
) -> TissueIntensities:
    """Estimate the intensities of pure tissues.

    The tissue template, registered to a preliminary segmentation, identifies the voxels without partial volume.

    Parameters
    ----------
    corrected : Volume of shape (x, y, z)
        The denoised, bias-corrected scan, in the space of `head`.
    head : HeadModel
    parameters : IntensityParameters, optional

    Returns
    -------
    TissueIntensities
    """
    template = load_tissue_template()
    spacing_mm = parameters.spacing_mm
    grid = template.grid.with_spacing(spacing_mm)
    values = resample_cubic(corrected, grid).data
    posteriors = resample(head.posteriors.with_data(head.posteriors.data[:3]), grid).data
    depth = _compute_depth(parameters.interior_sigma_mm)
    head_depth = resample(depth, head.warp.grid, head.warp.data)
    interior_mask = resample(head_depth, grid).data > parameters.interior_threshold
    brain_weight = apply_ramp(posteriors[GM] + posteriors[WM], *parameters.brain_posterior_ramp)

    # Interpolation mixes the tissues, by more in a scan with larger voxels, so these are the scan's own values.
    voxel_values = resample_labels(corrected, grid).data
    wm = float(np.median(voxel_values[posteriors[WM] > parameters.min_wm_posterior]))
    gm = float(np.median(voxel_values[posteriors[GM] > parameters.min_gm_posterior]))
    csf = _estimate_csf_intensity(voxel_values, posteriors[CSF], interior_mask, parameters)

    wm_fraction = apply_ramp(values, gm, wm)
    preliminary = Volume(np.stack([apply_ramp(values, csf, gm) - wm_fraction, wm_fraction]) * brain_weight, grid.affine)
    warp = estimate_warp(preliminary, template, parameters.registration_levels, head.warp)
    warped_template = resample(template, grid, warp.data).data

    interior_mask = resample(depth, grid, warp.data).data > parameters.interior_threshold

    is_wm = (wm_fraction > parameters.min_wm_fraction) & (values < 2 * wm - gm)
    weight = warped_template[WM] ** 2 * brain_weight * is_wm
    local_wm = compute_local_mean(values, weight, parameters.wm_sigma_mm / spacing_mm, wm, parameters.wm_prior_weight)

    ratios = values / local_wm
    csf_ratio = csf / wm
    gm_ratio = gm / wm
    is_gm = (ratios > (csf_ratio + gm_ratio) / 2) & (ratios < 1)
    weight = warped_template[GM] ** 2 * brain_weight * is_gm
    local_gm = compute_local_mean(
        ratios, weight, parameters.gm_sigma_mm / spacing_mm, gm_ratio, parameters.gm_prior_weight
    )
    return TissueIntensities(csf_ratio, gm_ratio, local_gm, local_wm, interior_mask, warp)


@cache
def _compute_depth(sigma_mm: float) -> Volume:
    """The template's smoothed intracranial fraction. A scan's own would change with skull stripping."""
    priors = load_head_priors()
    return smooth_volume(priors.with_data(priors.data[:3].sum(axis=0)), sigma_mm)


def _estimate_csf_intensity(
    values: Array, csf_posterior: Array, interior_mask: Array, parameters: IntensityParameters
) -> float:
    """Estimate the intensity of pure CSF. Exact zeros are masked voxels, which count only if they replace the CSF."""
    csf_values = values[(csf_posterior > parameters.min_csf_posterior) & interior_mask]
    unmasked = csf_values[csf_values > parameters.zero_intensity]
    if len(unmasked) <= (1 - parameters.max_masked_csf_fraction) * len(csf_values):
        return 0.0
    return float(np.percentile(unmasked, parameters.csf_percentile))
