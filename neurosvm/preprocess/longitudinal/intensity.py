"""Remove the differences between aligned sessions that are not anatomy: bias field, tissue contrast and blur."""

from dataclasses import dataclass

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.atlas import CSF, GM, WM
from neurosvm.errors import ScanError
from neurosvm.images import Volume, apply_ramp, smooth_array
from neurosvm.preprocess.segmentation.bias import fit_smooth_field

_MIN_INTENSITY = 1e-3  # relative to WM; the lower bound before taking logarithms


@dataclass(frozen=True)
class MatchingParameters:
    """Parameters of `IntensityMatcher`. Ramps are as in `apply_ramp`, of the smoothed tissue fractions."""

    purity_sigma_mm: float = 1.5
    pure_tissue_ramp: tuple[float, float] = (0.8, 0.95)
    pure_csf_ramp: tuple[float, float] = (0.7, 0.95)
    parenchyma_ramp: tuple[float, float] = (0.9, 1)
    interior_sigma_mm: float = 4
    interior_threshold: float = 0.97  # of the smoothed intracranial fraction; it excludes CSF beside the skull

    bias_order: int = 8
    bias_parenchyma_weight: float = 0.02  # relative to pure WM
    blur_parenchyma_weight: float = 0.5  # relative to pure tissue
    blur_sigma_voxels: float = 0.7
    instrument_sigma_mm: float = 2


_DEFAULTS = MatchingParameters()


class IntensityMatcher:
    """Matches sessions to their mean. It fits only voxels that have no CSF beside them, which atrophy does not darken.

    Parameters
    ----------
    template : Volume of shape (x, y, z)
        The subject's bias-corrected template, in which WM is 1.
    tissues : ndarray of shape (3, x, y, z)
        Its GM, WM and CSF fractions.
    parameters : MatchingParameters, optional

    Attributes
    ----------
    csf_contrast : float
        The intensity of pure GM minus that of pure CSF.
    """

    def __init__(self, template: Volume, tissues: Array, parameters: MatchingParameters = _DEFAULTS) -> None:
        spacing = template.grid.spacing
        smoothed = smooth_array(tissues, parameters.purity_sigma_mm / spacing)
        is_interior = (
            smooth_array(tissues.sum(axis=0), parameters.interior_sigma_mm / spacing) > parameters.interior_threshold
        )
        purities = apply_ramp(smoothed, *parameters.pure_tissue_ramp)
        purities[CSF] = apply_ramp(smoothed[CSF], *parameters.pure_csf_ramp) * is_interior
        if not purities.any(axis=(1, 2, 3)).all():
            raise ScanError(
                "the sessions have no voxel of pure grey matter, white matter or CSF by which to match them"
            )
        parenchyma = apply_ramp(smoothed[GM] + smoothed[WM], *parameters.parenchyma_ramp)
        self._order = parameters.bias_order
        self._log_template = np.log(np.maximum(template.data, _MIN_INTENSITY))
        self._bias_weight = purities[WM] + parameters.bias_parenchyma_weight * parenchyma

        # The regressors: each tissue's share of a voxel, going by its intensity; and the change that a blur makes.
        levels = [float(np.average(template.data, weights=purities[tissue])) for tissue in (CSF, GM, WM)]
        self.csf_contrast = levels[1] - levels[0]
        regressors = [np.interp(template.data, levels, row) for row in np.eye(3)]
        regressors.append(smooth_array(template.data, parameters.blur_sigma_voxels) - template.data)
        self._regressors = np.array(regressors, np.float32)
        # They hold the sessions' own noise, so their smoothed copies serve as instrumental variables.
        weight = purities.sum(axis=0) + parameters.blur_parenchyma_weight * parenchyma
        self._is_fitted = weight > 0
        instruments = smooth_array(self._regressors, parameters.instrument_sigma_mm / spacing)[:, self._is_fitted]
        instruments = instruments.astype(float) * weight[self._is_fitted]
        self._estimator = np.linalg.solve(instruments @ self._regressors[:, self._is_fitted].T, instruments)

    def match(self, images: Array) -> Array:
        """Return `images`, of shape (n_sessions, x, y, z), on the template's scale and with their mean's contrast."""
        matched = np.empty_like(images)
        for image, result in zip(images, matched, strict=True):
            log_ratio = np.log(np.maximum(image, _MIN_INTENSITY)) - self._log_template
            result[:] = image * np.exp(-fit_smooth_field(log_ratio, self._bias_weight, self._order))
        mean = matched.mean(axis=0)
        for result in matched:
            coefficients = self._estimator @ (result - mean)[self._is_fitted]
            result -= np.tensordot(coefficients.astype(np.float32), self._regressors, 1)
        return matched
