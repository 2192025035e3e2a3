"""Partial volume fractions of GM, WM and CSF, at the scan's resolution.

To bound the peak memory, a low-resolution map is upsampled only in the expression that uses it, and each
full-resolution array is released after its last use.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.atlas import CSF, GM, WM, load_head_priors, load_tissue_template
from neurosvm.images import Volume, apply_ramp, resample, smooth_array, smooth_volume
from neurosvm.preprocess.segmentation.mixture import HeadModel
from neurosvm.preprocess.segmentation.morphology import dilate_geodesic
from neurosvm.preprocess.segmentation.tissue_intensities import TissueIntensities


@dataclass(frozen=True)
class FractionParameters:
    """Parameters of `estimate_tissue_fractions`.

    Values without a unit in their name are fractions or probabilities. A ramp holds the inputs that `apply_ramp`
    maps to 0 and to 1. Parenchyma is GM plus WM. GM proximity is the smoothed mask of the template's GM.
    """

    # Regularisation: prior_weight = (reference_contrast / GM/WM contrast)^2
    reference_contrast: float = 0.226
    max_prior_weight: float = 2.5
    neighbourhood_sigma_mm: float = 1.5

    # GM proximity
    proximity_gm_threshold: float = 0.6
    proximity_sigma_mm: float = 2

    # WM fraction
    wm_clip_range: tuple[float, float] = (-0.5, 1.5)
    wm_atlas_weight: float = 0.5  # of the prior weight; the neighbourhood has the rest
    cortex_wm_penalty: float = 0.7
    cortex_proximity_ramp: tuple[float, float] = (0.1, 0.3)
    subcortical_wm_penalty: float = 0.5
    subcortical_intensity_ramp: tuple[float, float] = (0.15, 0.4)  # local GM intensity; 0 is global GM, 1 is WM
    subcortical_template_gm_ramp: tuple[float, float] = (0.4, 0.9)
    wm_output_ramp: tuple[float, float] = (0, 0.9)
    wm_brain_posterior_ramp: tuple[float, float] = (0.1, 0.5)

    # Parenchyma fraction
    max_parenchyma_fraction: float = 1.2  # before smoothing
    neutral_prior_weight: float = 0.5  # the map is smoothed above this prior weight, and sharpened below it
    parenchyma_output_ramp: tuple[float, float] = (0.25, 0.85)
    parenchyma_brain_posterior_ramp: tuple[float, float] = (0, 0.2)
    template_brain_sigma_voxels: float = 0.5  # on the grid of the tissue intensities
    template_brain_ramp: tuple[float, float] = (0.1, 0.3)

    # Removal of dura, sinuses and marrow, by geodesic dilation of a marker
    marker_min_wm_fraction: float = 0.5
    marker_min_wm_posterior: float = 0.5
    marker_min_template_gm: float = 0.6
    marker_min_brain_posterior: float = 0.9
    dilation_distance_mm: float = 8

    # Reassignment of false GM
    false_gm_proximity_ramp: tuple[float, float] = (0.12, 0.03)  # decreasing
    lesion_template_wm_ramp: tuple[float, float] = (0.6, 0.85)

    # CSF fraction
    intracranial_sigma_voxels: float = 1.2  # on the grid of the head model
    intracranial_posterior_ramp: tuple[float, float] = (0.4, 0.8)
    pial_csf_ramp: tuple[float, float] = (0.05, 0.25)  # of the smoothed parenchyma fraction; a layer of 1.5 mm


_DEFAULTS = FractionParameters()


def estimate_tissue_fractions(
    corrected: Volume,
    head: HeadModel,
    intensities: TissueIntensities,
    parameters: FractionParameters = _DEFAULTS,
) -> Volume:
    """Estimate the fraction of each voxel that is GM, WM and CSF.

    A voxel whose intensity is between those of two pure tissues is a linear mixture of them. The weight of its
    neighbours increases as the GM/WM contrast decreases. It must not depend on the noise, because it moves volume
    between the tissues.

    Parameters
    ----------
    corrected : Volume of shape (x, y, z)
        The denoised scan divided by its local WM intensity, in the space of `head`.
    head : HeadModel
    intensities : TissueIntensities
    parameters : FractionParameters, optional

    Returns
    -------
    Volume of shape (3, x, y, z)
        Fractions of GM, WM and CSF, in float32.
    """
    model = _PartialVolumeModel(corrected, head, intensities, parameters)

    wm_fraction = model.estimate_wm_fraction(model.upsample_template_map(intensities.local_gm))
    parenchyma = model.regularise_parenchyma(model.unmix_parenchyma())
    brain_posterior = model.upsample_head_map(head.posteriors.data[GM] + head.posteriors.data[WM])
    parenchyma = model.remove_non_brain_tissue(parenchyma, wm_fraction, brain_posterior)

    fractions = np.empty((3, *corrected.grid.shape), np.float32)
    np.minimum(wm_fraction, parenchyma, out=fractions[WM])
    del wm_fraction
    fractions[WM] *= apply_ramp(brain_posterior, *parameters.wm_brain_posterior_ramp)
    np.subtract(parenchyma, fractions[WM], out=fractions[GM])
    del parenchyma, brain_posterior

    model.reassign_false_gm(fractions[GM], fractions[WM])
    model.estimate_csf_fraction(fractions[GM], fractions[WM], out=fractions[CSF])
    return corrected.with_data(fractions)


class _PartialVolumeModel:
    """The steps of `estimate_tissue_fractions` and their shared inputs. It stores no full-resolution result."""

    def __init__(
        self,
        corrected: Volume,
        head: HeadModel,
        intensities: TissueIntensities,
        parameters: FractionParameters,
    ) -> None:
        self.values = corrected.data
        self.grid = corrected.grid
        self.head = head
        self.intensities = intensities
        self.parameters = parameters
        self.sigma_voxels = parameters.neighbourhood_sigma_mm / self.grid.spacing

        contrast = 1 - intensities.gm
        self.prior_weight = min((parameters.reference_contrast / contrast) ** 2, parameters.max_prior_weight)

        warp = intensities.warp
        self.template = resample(load_tissue_template(), warp.grid, warp.data).data
        self.gm_proximity = resample(_compute_gm_proximity(parameters), warp.grid, warp.data).data
        priors = load_head_priors()
        self.priors = resample(priors.with_data(priors.data[:2]), head.warp.grid, head.warp.data).data

    def upsample_template_map(self, values: Array) -> Array:
        """Upsample a map from the grid of the warped template and the tissue intensities to the scan's."""
        return resample(self.intensities.warp.with_data(values), self.grid, extend=True).data

    def upsample_head_map(self, values: Array) -> Array:
        """Upsample a map from the grid of the head model to the scan's."""
        return resample(self.head.warp.with_data(values), self.grid, extend=True).data

    def estimate_wm_fraction(self, local_gm: Array) -> Array:
        """Unmix WM from GM, and regularise the result by the neighbourhood and the priors."""
        parameters = self.parameters
        priors = self.priors
        wm_fraction = np.clip((self.values - local_gm) / (1 - local_gm), *parameters.wm_clip_range)
        neighbourhood_weight = (1 - parameters.wm_atlas_weight) * self.prior_weight
        wm_fraction += neighbourhood_weight * smooth_array(np.maximum(wm_fraction, 0), self.sigma_voxels)
        atlas_weight = parameters.wm_atlas_weight * self.prior_weight
        wm_fraction += self.upsample_head_map(atlas_weight * priors[WM] / (priors[GM] + priors[WM] + 1e-3))
        wm_fraction /= 1 + self.prior_weight
        wm_fraction -= self._compute_cortex_penalty()
        wm_fraction -= self._compute_subcortical_penalty()
        return apply_ramp(wm_fraction, *parameters.wm_output_ramp)

    def _compute_cortex_penalty(self) -> Array:
        """Cortex covers the WM, so a high-intensity voxel adjacent to CSF is more probably GM."""
        parameters = self.parameters
        intensities = self.intensities
        local_csf = 1 - smooth_array(apply_ramp(self.values, intensities.csf, intensities.gm), self.sigma_voxels)
        cortex = apply_ramp(self.gm_proximity, *parameters.cortex_proximity_ramp)
        return self.upsample_template_map(parameters.cortex_wm_penalty * cortex) * local_csf

    def _compute_subcortical_penalty(self) -> Array:
        """The putamen and the thalamus have nearly the intensity of WM."""
        parameters = self.parameters
        intensities = self.intensities
        relative_gm = (intensities.local_gm - intensities.gm) / (1 - intensities.gm)
        penalty = parameters.subcortical_wm_penalty * apply_ramp(relative_gm, *parameters.subcortical_intensity_ramp)
        penalty *= apply_ramp(self.template[GM], *parameters.subcortical_template_gm_ramp)
        return self.upsample_template_map(penalty * intensities.interior_mask)

    def unmix_parenchyma(self) -> Array:
        """Unmix parenchyma from CSF. The result is not yet restricted to [0, 1].

        The GM intensity is the global one, because a local one would follow the darkening that atrophy causes.
        """
        csf = self.intensities.csf
        return np.minimum(
            (np.minimum(self.values, 1) - csf) / (self.intensities.gm - csf),
            self.parameters.max_parenchyma_fraction,
        )

    def regularise_parenchyma(self, parenchyma: Array) -> Array:
        """Smooth or sharpen `parenchyma` according to the prior weight, and map it to [0, 1]. Overwrites its input."""
        neutral_weight = self.parameters.neutral_prior_weight
        smoothing_weight = (self.prior_weight - neutral_weight) / (self.prior_weight + neutral_weight)
        parenchyma += smoothing_weight * (smooth_array(parenchyma, self.sigma_voxels) - parenchyma)
        # Subarachnoid CSF contains vessels and membranes, and has a higher intensity than ventricular CSF.
        return apply_ramp(parenchyma, *self.parameters.parenchyma_output_ramp)

    def remove_non_brain_tissue(self, parenchyma: Array, wm_fraction: Array, brain_posterior: Array) -> Array:
        """Remove dura, sinuses and marrow from `parenchyma`. Overwrites its input.

        They are separated from high-confidence brain voxels by distance, or by a gap of low intensity.
        """
        parameters = self.parameters
        parenchyma *= apply_ramp(brain_posterior, *parameters.parenchyma_brain_posterior_ramp)
        template_brain = smooth_array(self.template.sum(axis=0), parameters.template_brain_sigma_voxels)
        parenchyma *= self.upsample_template_map(apply_ramp(template_brain, *parameters.template_brain_ramp))
        marker = self._find_confident_wm(wm_fraction) | self._find_confident_gm(brain_posterior)
        return dilate_geodesic(marker, parenchyma, self.grid.spacing, parameters.dilation_distance_mm)

    def _find_confident_wm(self, wm_fraction: Array) -> Array:
        is_probable = self.upsample_head_map(self.head.posteriors.data[WM]) > self.parameters.marker_min_wm_posterior
        return is_probable & (wm_fraction > self.parameters.marker_min_wm_fraction)

    def _find_confident_gm(self, brain_posterior: Array) -> Array:
        is_expected = self.upsample_template_map(self.template[GM]) > self.parameters.marker_min_template_gm
        return is_expected & (brain_posterior > self.parameters.marker_min_brain_posterior)

    def reassign_false_gm(self, gm_fraction: Array, wm_fraction: Array) -> None:
        """Reassign GM that is far from the template's GM, in place.

        It is a WM lesion, or a mixture of WM and CSF at a ventricle's boundary.
        """
        parameters = self.parameters
        distance_weight = (
            apply_ramp(self.gm_proximity, *parameters.false_gm_proximity_ramp) * self.intensities.interior_mask
        )
        false_gm = gm_fraction * self.upsample_template_map(distance_weight)
        gm_fraction -= false_gm
        wm_fraction += false_gm * np.maximum(
            apply_ramp(self.values, self.intensities.csf, 1),
            self.upsample_template_map(apply_ramp(self.template[WM], *parameters.lesion_template_wm_ramp)),
        )

    def estimate_csf_fraction(self, gm_fraction: Array, wm_fraction: Array, out: Array) -> None:
        """Write to `out` the intracranial fraction that is neither GM nor WM."""
        parameters = self.parameters
        posterior = smooth_array(self.head.posteriors.data[:3].sum(axis=0), parameters.intracranial_sigma_voxels)
        intracranial = apply_ramp(self.upsample_head_map(posterior), *parameters.intracranial_posterior_ramp)
        # A layer of CSF, too thin for the head model to resolve, always covers the brain.
        np.maximum(
            intracranial,
            apply_ramp(smooth_array(gm_fraction + wm_fraction, self.sigma_voxels), *parameters.pial_csf_ramp),
            out=intracranial,
        )
        np.maximum(intracranial - gm_fraction - wm_fraction, 0, out=out)


@cache
def _compute_gm_proximity(parameters: FractionParameters) -> Volume:
    template = load_tissue_template()
    gm_mask = template.with_data(template.data[GM] > parameters.proximity_gm_threshold)
    return smooth_volume(gm_mask, parameters.proximity_sigma_mm)
