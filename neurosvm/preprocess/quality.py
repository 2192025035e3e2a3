"""Scan level: quality measures, rejection criteria and the quality rating."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from neurosvm.atlas import GM, WM, load_head_priors, load_tissue_template
from neurosvm.errors import ScanError
from neurosvm.images import Volume, resample, smooth_array
from neurosvm.preprocess.segmentation.mixture import HeadModel

RATINGS = ("good", "fair", "poor")


@dataclass(frozen=True)
class QualityParameters:
    """Thresholds for rejecting and rating a scan. Voxels are those of the head model."""

    # Coverage of the brain
    brain_prior_threshold: float = 0.5
    min_coverage: float = 0.995
    # The warp shrinks the priors away from zeroed voxels, so that this fraction is underestimated: its limit is lower.
    max_zeroed_fraction: float = 0.0015

    # WM adjacent to zeroed voxels
    wm_sigma_voxels: float = 0.8
    wm_posterior_threshold: float = 0.6
    zeroed_dilation_voxels: int = 2
    brainstem_half_width_mm: float = 20  # template coordinates
    brainstem_max_z_mm: float = -20
    max_exposed_wm_cm2: float = 2.5

    # Correlation with the template
    template_brain_threshold: float = 0.1
    min_template_fit: float = 0.7

    # Upper limits of each rated measure for "good" and for "fair"
    noise_to_contrast_limits: tuple[float, float] = (0.2, 0.35)
    bias_limits: tuple[float, float] = (1.5, 3.0)
    voxel_mm_limits: tuple[float, float] = (1.5, 2.5)
    template_misfit_limits: tuple[float, float] = (0.2, 0.28)
    outside_view_limits: tuple[float, float] = (0.001, 0.003)


_DEFAULTS = QualityParameters()


def check_coverage(head: HeadModel, parameters: QualityParameters = _DEFAULTS) -> float:
    """Check that the scan contains the whole brain.

    Parameters
    ----------
    head : HeadModel
    parameters : QualityParameters, optional

    Returns
    -------
    float
        The fraction of the brain that was observed.

    Raises
    ------
    ScanError
        If the field of view, padding, defacing or skull stripping removed part of the brain.
    """
    priors = load_head_priors()
    brain_prior = priors.with_data(priors.data[GM] + priors.data[WM])
    brain_mask = resample(brain_prior, head.warp.grid, head.warp.data).data > parameters.brain_prior_threshold
    if (head.zeroed_mask & ~head.observed_mask)[brain_mask].mean() > parameters.max_zeroed_fraction:
        raise ScanError("the brain is cut: part of it is set to zero, as after padding or excessive defacing")
    coverage = float(head.observed_mask[brain_mask].mean())
    if coverage < parameters.min_coverage:
        raise ScanError(f"the field of view cuts the brain: about {1 - coverage:.1%} of it is missing")
    area_cm2 = _measure_exposed_wm_area(head, parameters)
    if area_cm2 > parameters.max_exposed_wm_cm2:
        raise ScanError(f"the brain is cut: {area_cm2:.0f} square cm of white matter is adjacent to zeroed voxels")
    return coverage


def _measure_exposed_wm_area(head: HeadModel, parameters: QualityParameters) -> float:
    """Measure the area of WM that is adjacent to zeroed voxels, in square cm.

    This detects a cut in a skull-stripped scan, whose zeros do not indicate the field of view. Except at the
    brainstem, cortex separates the WM of an intact brain from the background.
    """
    grid = head.warp.grid
    wm_mask = smooth_array(head.posteriors.data[WM], parameters.wm_sigma_voxels) > parameters.wm_posterior_threshold
    dilated_background = ndimage.binary_dilation(head.zeroed_mask, iterations=parameters.zeroed_dilation_voxels)
    x, _, z = grid.get_coordinates(wm_mask & dilated_background).T
    is_outside_brainstem = (np.abs(x) > parameters.brainstem_half_width_mm) | (z > parameters.brainstem_max_z_mm)
    return float(is_outside_brainstem.sum() * grid.spacing[0] ** 2 / 100)


def check_template_fit(tissues: Volume, warp: Volume, parameters: QualityParameters = _DEFAULTS) -> float:
    """Check that the warped GM matches the template's.

    Parameters
    ----------
    tissues : Volume of shape (n_channels, x, y, z)
        Tissue fractions in native space, with GM as the first channel.
    warp : Volume of shape (3, x, y, z)
        The output of `normalise`.
    parameters : QualityParameters, optional

    Returns
    -------
    float
        Pearson's r within the template's brain.

    Raises
    ------
    ScanError
        If r is below ``parameters.min_template_fit``, or undefined.
    """
    template = load_tissue_template().data
    brain_mask = template.sum(axis=0) > parameters.template_brain_threshold
    warped = resample(tissues.with_data(tissues.data[GM]), warp.grid, warp.data).data
    correlation = float(np.corrcoef(warped[brain_mask], template[GM][brain_mask])[0, 1])
    if not correlation >= parameters.min_template_fit:
        raise ScanError(
            f"the grey matter does not match the template (r = {correlation:.2f}, below {parameters.min_template_fit})"
        )
    return correlation


def rate_quality(measures: Mapping[str, float], parameters: QualityParameters = _DEFAULTS) -> tuple[str, list[str]]:
    """Rate a scan by its worst measure.

    Parameters
    ----------
    measures : mapping of str to float
        `Segmentation.measures`, and the result of `check_template_fit` as ``template_fit``.
    parameters : QualityParameters, optional

    Returns
    -------
    rating : str
        One of `RATINGS`.
    reasons : list of str
        The names of the criteria that determined the rating; empty if it is "good".
    """
    criteria = {
        "noise_to_contrast": (measures["noise"] / measures["contrast"], parameters.noise_to_contrast_limits),
        "bias": (measures["bias"], parameters.bias_limits),
        "voxel_mm": (measures["voxel_mm"], parameters.voxel_mm_limits),
        "template_misfit": (1 - measures["template_fit"], parameters.template_misfit_limits),
        "outside_view": (1 - measures["coverage"], parameters.outside_view_limits),
    }
    rating_indices = {name: int(np.searchsorted(limits, value)) for name, (value, limits) in criteria.items()}
    worst_index = max(rating_indices.values())
    reasons = [name for name, index in rating_indices.items() if index == worst_index and index > 0]
    return RATINGS[worst_index], reasons
