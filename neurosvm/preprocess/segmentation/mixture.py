"""A low-resolution mixture model of the head: class intensities, bias field and warped priors, fitted alternately.

The scan is sampled on a grid in template space, so the fit does not depend on the scan's axis order or rotation.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage

from neurosvm._utils.typing import Array
from neurosvm.atlas import BONE, CSF, GM, SOFT_TISSUE, WM, load_head_priors
from neurosvm.errors import ScanError
from neurosvm.images import Grid, Volume, apply_ramp, compute_fov_mask, downsample, resample, smooth_array
from neurosvm.preprocess.registration.warp import RegistrationLevel, estimate_warp
from neurosvm.preprocess.segmentation.bias import compute_local_mean, fit_smooth_field


@dataclass(frozen=True)
class MixtureParameters:
    """Parameters of the head model. Voxels are those of the model's grid; ramps are as in `apply_ramp`."""

    # Sampling
    spacing_mm: float = 2.5
    scan_sigma_mm: float = 0.86  # of the total blur, whatever the voxel size
    zero_intensity: float = 1e-3  # of the conformed scan; also the lower bound before taking logarithms

    # Zeroed background. The thresholds apply to the smoothed indicator of zero voxels.
    zero_mask_sigma_voxels: float = 1
    zero_core_threshold: float = 0.9
    zero_edge_threshold: float = 0.5
    stripped_csf_weight: float = 10  # relative to the priors of the classes outside the skull

    # CSF where the priors expect WM
    local_mean_sigma_mm: float = 15
    local_mean_iterations: int = 3
    local_mean_prior_weight: float = 1e-4
    min_parenchyma_ratio: float = 0.75  # to the local mean of the brain, which is mostly between GM and WM
    pure_class_prior: float = 0.7
    csf_percentile: float = 25
    wm_percentile: float = 75
    deep_csf_min_wm_prior: float = 0.5
    deep_csf_dilation_voxels: int = 3

    # Initial bias field, from WM alone
    initial_min_wm_prior: float = 0.8
    initial_min_intensity: float = 0.02  # of the conformed scan
    initial_min_weight_voxels: float = 100
    initial_bias_order: int = 3
    initial_bias_iterations: int = 4
    initial_cauchy_scale: float = 0.08  # of the residuals of log intensity

    # Alternating optimisation
    bias_orders: tuple[int, ...] = (4, 5, 7, 8)  # basis functions per axis, in each outer iteration
    bias_parenchyma_sigma_voxels: float = 1
    bias_parenchyma_ramp: tuple[float, float] = (0.7, 0.95)
    em_iterations: int = 3  # per outer iteration
    warp_iterations: int = 4  # per outer iteration
    warp_fluid_sigma_mm: float = 6
    warp_elastic_sigma_mm: float = 2.5

    # Class likelihoods. Intensities are relative to WM.
    bins_per_unit_intensity: int = 64
    bin_count: int = 160
    histogram_sigma_bins: float = 2
    variance_offset: float = 1e-4
    prior_offset: float = 1e-4
    max_gm_wm_ratio: float = 0.96

    # Corrections of the posteriors
    marrow_bone_prior_ramp: tuple[float, float] = (0.02, 0.15)
    intracranial_sigma_voxels: float = 1
    intracranial_threshold: float = 0.5
    intracranial_dilation_voxels: int = 2


_DEFAULTS = MixtureParameters()
_SAMPLING_VARIANCE = 1 / 12 + 1 / 6  # in squared voxels: of the voxel itself, and of linear interpolation


@dataclass(frozen=True, eq=False)
class HeadModel:
    """A fitted head model. All attributes share one grid, in template space up to the affine pose.

    Attributes
    ----------
    bias : Volume of shape (x, y, z)
        The bias field, as the intensity of WM.
    warp : Volume of shape (3, x, y, z)
        Displacements to the head priors, in mm.
    posteriors : Volume of shape (6, x, y, z)
        Class probabilities, in the order of the head priors.
    observed_mask : ndarray of bool
        Voxels inside the field of view. For a whole head, it excludes `zeroed_mask`.
    zeroed_mask : ndarray of bool
        Background that padding, defacing or skull stripping set to zero.
    """

    bias: Volume
    warp: Volume
    posteriors: Volume
    observed_mask: Array
    zeroed_mask: Array


@dataclass(frozen=True, eq=False)
class _Mixture:
    posteriors: Array  # (6, x, y, z)
    means: Array  # of GM, WM and CSF
    standard_deviations: Array


def fit_head_model(scan: Volume, skull_stripped: bool, parameters: MixtureParameters = _DEFAULTS) -> HeadModel:
    """Fit class intensities, a bias field and a warp of the head priors to a scan.

    Parameters
    ----------
    scan : Volume of shape (x, y, z)
        A conformed scan whose affine maps to template space.
    skull_stripped : bool
    parameters : MixtureParameters, optional

    Returns
    -------
    HeadModel

    Raises
    ------
    ScanError
        If the scan has no brain, or is not T1-weighted.
    """
    atlas = _load_coarse_priors(parameters.spacing_mm)
    grid = atlas.grid
    values = _sample_scan(scan, grid, parameters)
    log_values = np.log(np.maximum(values, parameters.zero_intensity))

    observed_mask = compute_fov_mask(scan.grid, grid)
    zeroed_mask = _find_zeroed_background(values, observed_mask, parameters)
    if not skull_stripped:  # zeros from padding and defacing are missing data
        observed_mask &= ~zeroed_mask
    deep_csf_mask = _find_deep_csf(values, atlas.data, parameters)
    # Stripping removed any class but GM and WM. Its zeros are no class's intensity, and would narrow that of CSF.
    data_mask = observed_mask & ~zeroed_mask
    stripped_mask = observed_mask & zeroed_mask
    fit_mask = data_mask & ~ndimage.binary_dilation(deep_csf_mask)  # for the bias field and the class intensities

    log_bias = _initialise_log_bias(values, log_values, atlas.data[WM], fit_mask, parameters)
    priors = _constrain_priors(atlas.data, deep_csf_mask, stripped_mask, parameters)
    posteriors = priors
    warp = None
    for order in parameters.bias_orders:
        for _ in range(parameters.em_iterations):
            mixture = _run_em_step(values * np.exp(-log_bias), priors, posteriors, data_mask, fit_mask, parameters)
            posteriors = mixture.posteriors
            log_bias = _update_log_bias(log_values, mixture, fit_mask, order, parameters)
        warp = _register_priors(atlas, posteriors, warp, skull_stripped, parameters)
        priors = resample(atlas, grid, warp.data, extend=True).data
        priors = _constrain_priors(priors, deep_csf_mask, stripped_mask, parameters)
    assert warp is not None

    corrected = values * np.exp(-log_bias)
    mixture = _run_em_step(corrected, priors, posteriors, data_mask, fit_mask, parameters)
    posteriors = mixture.posteriors
    _check_t1_contrast(mixture.means, parameters)
    _reassign_marrow(mixture, corrected, priors[BONE], parameters)
    _reassign_extracranial(posteriors, parameters)
    return HeadModel(atlas.with_data(np.exp(log_bias)), warp, atlas.with_data(posteriors), observed_mask, zeroed_mask)


def _sample_scan(scan: Volume, grid: Grid, parameters: MixtureParameters) -> Array:
    spacing = scan.grid.spacing
    sigma_mm = np.sqrt(np.maximum(parameters.scan_sigma_mm**2 - _SAMPLING_VARIANCE * spacing**2, 0))
    return resample(scan.with_data(smooth_array(scan.data, sigma_mm / spacing)), grid).data


@cache
def _load_coarse_priors(spacing_mm: float) -> Volume:
    priors = load_head_priors()
    return downsample(priors, priors.grid.with_spacing(spacing_mm), extend=True)


def _find_zeroed_background(values: Array, fov_mask: Array, parameters: MixtureParameters) -> Array:
    """Find thick regions of zeros that are connected to the boundary, unlike those in sulci, ventricles or bone."""
    zero_density = smooth_array((values < parameters.zero_intensity) | ~fov_mask, parameters.zero_mask_sigma_voxels)
    components, _ = ndimage.label(np.pad(zero_density > parameters.zero_core_threshold, 1, constant_values=True))
    is_background = (components == components[0, 0, 0])[1:-1, 1:-1, 1:-1]
    return ndimage.binary_dilation(is_background) & (zero_density > parameters.zero_edge_threshold) & fov_mask


def _find_deep_csf(values: Array, priors: Array, parameters: MixtureParameters) -> Array:
    """Find voxels where the priors expect WM, but whose intensity is far below that of the surrounding brain.

    Large ventricles and cavities would otherwise be fitted as bias, and inflate the variance of WM.
    """
    brain_prior = priors[GM] + priors[WM]
    sigma_voxels = parameters.local_mean_sigma_mm / parameters.spacing_mm
    is_parenchyma = np.ones(values.shape, bool)
    for _ in range(parameters.local_mean_iterations):
        local_mean = compute_local_mean(
            values, brain_prior * is_parenchyma, sigma_voxels, 0, parameters.local_mean_prior_weight
        )
        ratios = values / (local_mean + 1e-6)
        is_parenchyma = ratios > parameters.min_parenchyma_ratio
    gm_ratio = np.median(ratios[priors[GM] > parameters.pure_class_prior])
    csf_ratio = np.percentile(ratios[priors[CSF] > parameters.pure_class_prior], parameters.csf_percentile)
    wm_ratio = np.percentile(ratios[priors[WM] > parameters.pure_class_prior], parameters.wm_percentile)
    if not csf_ratio < gm_ratio < wm_ratio:  # not T1-weighted, so dark voxels are not CSF
        return np.zeros(values.shape, bool)
    is_csf = (ratios < (gm_ratio + csf_ratio) / 2) & (priors[WM] > parameters.deep_csf_min_wm_prior)
    eroded = ndimage.binary_erosion(is_csf)  # removes sulci, which are thin
    return ndimage.binary_dilation(eroded, iterations=parameters.deep_csf_dilation_voxels, mask=is_csf)


def _constrain_priors(priors: Array, csf_mask: Array, stripped_mask: Array, parameters: MixtureParameters) -> Array:
    """Return a copy of `priors` in which GM and WM within either mask are CSF."""
    priors = priors.copy()
    mask = csf_mask | stripped_mask
    priors[CSF, mask] += priors[:2, mask].sum(axis=0)
    priors[:2, mask] = 0
    priors[CSF, stripped_mask] *= parameters.stripped_csf_weight
    return priors


def _initialise_log_bias(
    values: Array, log_values: Array, wm_prior: Array, fit_mask: Array, parameters: MixtureParameters
) -> Array:
    """Fit a low-order field to WM by robust regression. Without it, a strong bias is fitted as tissue contrast."""
    is_wm = (wm_prior > parameters.initial_min_wm_prior) & (values > parameters.initial_min_intensity)
    weight = wm_prior * (is_wm & fit_mask)
    if weight.sum() < parameters.initial_min_weight_voxels:
        raise ScanError("no brain was found in the image")
    robust_weight = weight
    for _ in range(parameters.initial_bias_iterations):
        log_bias = fit_smooth_field(log_values, robust_weight, parameters.initial_bias_order)
        robust_weight = weight / (1 + ((log_values - log_bias) / parameters.initial_cauchy_scale) ** 2)
    return log_bias


def _update_log_bias(
    log_values: Array, mixture: _Mixture, fit_mask: Array, order: int, parameters: MixtureParameters
) -> Array:
    """Fit the field to the residual log intensities of GM and WM, weighted by posterior times precision."""
    means = mixture.means
    precisions = ((means[:2] / mixture.standard_deviations[:2]) ** 2).astype(np.float32)
    class_weights = mixture.posteriors[:2] * precisions[:, None, None, None]
    # CSF darkens the voxels beside it, which would pass for a field that falls towards the brain's surface.
    parenchyma = smooth_array(mixture.posteriors[:2].sum(axis=0), parameters.bias_parenchyma_sigma_voxels)
    class_weights *= apply_ramp(parenchyma, *parameters.bias_parenchyma_ramp)
    weight = class_weights.sum(axis=0) * fit_mask
    expected = class_weights[GM] * np.float32(np.log(means[GM] / means[WM])) / (weight + 1e-6)
    return fit_smooth_field(log_values - expected, weight, order)


def _register_priors(
    atlas: Volume, posteriors: Array, initial_warp: Volume | None, skull_stripped: bool, parameters: MixtureParameters
) -> Volume:
    """Register the priors to the posteriors of GM and WM and, for a whole head, of CSF and bone."""
    class_count = 2 if skull_stripped else 4
    level = RegistrationLevel(
        parameters.spacing_mm,
        parameters.warp_iterations,
        parameters.warp_fluid_sigma_mm,
        parameters.warp_elastic_sigma_mm,
    )
    fixed = atlas.with_data(posteriors[:class_count])
    moving = atlas.with_data(atlas.data[:class_count])
    return estimate_warp(fixed, moving, [level], initial_warp)


def _run_em_step(
    values: Array,
    priors: Array,
    posteriors: Array,
    observed_mask: Array,
    fit_mask: Array,
    parameters: MixtureParameters,
) -> _Mixture:
    """Run one EM step. GM and WM are Gaussian; the density of each other class is its smoothed histogram."""
    bin_count = parameters.bin_count  # also the index of an extra bin for excluded voxels
    bin_indices = np.minimum(values * parameters.bins_per_unit_intensity + 0.5, bin_count - 1).astype(np.intp)
    bin_centres = np.arange(bin_count) / parameters.bins_per_unit_intensity

    fit_indices = np.where(fit_mask, bin_indices, bin_count).ravel()
    histograms = [np.bincount(fit_indices, weight.ravel(), bin_count + 1)[:bin_count] for weight in posteriors]
    counts = np.array(histograms) + 1e-6
    densities = counts / counts.sum(axis=1, keepdims=True)
    means = densities[:3] @ bin_centres
    variances = (densities[:3] * (bin_centres - means[:, None]) ** 2).sum(axis=1)
    standard_deviations = np.sqrt(variances + parameters.variance_offset)
    densities = ndimage.gaussian_filter1d(densities, parameters.histogram_sigma_bins, axis=1)
    for tissue in (GM, WM):
        gaussian = np.exp(-0.5 * ((bin_centres - means[tissue]) / standard_deviations[tissue]) ** 2)
        densities[tissue] = gaussian / gaussian.sum()

    likelihoods = np.c_[densities + 1e-7, np.ones(len(priors))].astype(np.float32)
    joint = np.take(likelihoods, np.where(observed_mask, bin_indices, bin_count).ravel(), axis=1).reshape(priors.shape)
    joint *= priors + np.float32(parameters.prior_offset)
    joint /= joint.sum(axis=0)
    return _Mixture(joint, means, standard_deviations)


def _check_t1_contrast(means: Array, parameters: MixtureParameters) -> None:
    if not means[CSF] < means[GM] < parameters.max_gm_wm_ratio * means[WM]:
        raise ScanError(
            "the contrast is not T1-weighted: the mean intensities of CSF, grey matter and white matter should "
            f"increase in that order, but are {means[CSF]:.2f}, {means[GM]:.2f} and {means[WM]:.2f}"
        )


def _reassign_marrow(mixture: _Mixture, corrected: Array, bone_prior: Array, parameters: MixtureParameters) -> None:
    """Reassign marrow from CSF to bone, in place. It fits the upper tail of CSF, which moves the skull outwards."""
    posteriors = mixture.posteriors
    marrow = posteriors[CSF] * apply_ramp(corrected, mixture.means[CSF], mixture.means[GM])
    marrow *= apply_ramp(bone_prior, *parameters.marrow_bone_prior_ramp)
    posteriors[CSF] -= marrow
    posteriors[BONE] += marrow


def _reassign_extracranial(posteriors: Array, parameters: MixtureParameters) -> None:
    """Reassign GM, WM and CSF outside their largest connected component to soft tissue, in place.

    The priors classify the eyes as CSF.
    """
    intracranial = smooth_array(posteriors[:3].sum(axis=0), parameters.intracranial_sigma_voxels)
    components, _ = ndimage.label(intracranial > parameters.intracranial_threshold)
    largest = np.argmax(np.bincount(components.ravel(), minlength=2)[1:]) + 1
    is_inside = ndimage.binary_dilation(components == largest, iterations=parameters.intracranial_dilation_voxels)
    posteriors[SOFT_TISSUE] += posteriors[:3].sum(axis=0) * ~is_inside
    posteriors[:3] *= is_inside
