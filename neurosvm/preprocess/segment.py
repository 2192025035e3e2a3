"""Scan level: segmentation of a T1-weighted scan into tissue fractions."""

from dataclasses import dataclass

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.atlas import GM, WM
from neurosvm.images import Volume, resample, sample_points
from neurosvm.preprocess.conform import conform_scan
from neurosvm.preprocess.quality import check_coverage
from neurosvm.preprocess.registration.initial_alignment import estimate_initial_alignment
from neurosvm.preprocess.segmentation.denoise import denoise_array, estimate_noise
from neurosvm.preprocess.segmentation.fractions import estimate_tissue_fractions
from neurosvm.preprocess.segmentation.mixture import HeadModel, fit_head_model
from neurosvm.preprocess.segmentation.tissue_intensities import estimate_tissue_intensities

_MASK_POSTERIOR_THRESHOLD = 0.5
_PURE_WM_POSTERIOR_THRESHOLD = 0.9
_CROP_MARGIN_MM = 3
_BIAS_PERCENTILES = (2, 98)


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The result of `segment`.

    The volumes are on the scan's voxels, cropped and in RAS axis order; `conform.restore_grid` undoes both.

    Attributes
    ----------
    tissues : Volume of shape (3, x, y, z)
        Fractions of GM, WM and CSF.
    corrected : Volume of shape (x, y, z)
        The denoised, bias-corrected scan, with WM near 1.
    pose : ndarray of shape (4, 4)
        Affine transform from the template's world coordinates to the scan's.
    measures : dict of str to float
        ``gm_ml``, ``wm_ml``, ``csf_ml`` and ``tiv`` in millilitres; ``noise`` (standard deviation) and ``contrast``
        (WM minus GM), relative to WM; ``bias``, the relative range of the bias field in the brain; ``coverage``, the
        observed fraction of the brain; and ``voxel_mm``, the largest voxel dimension.
    skull_stripped : bool
    """

    tissues: Volume
    corrected: Volume
    pose: Array
    measures: dict[str, float]
    skull_stripped: bool


def segment(scan: Volume) -> Segmentation:
    """Segment a T1-weighted scan into GM, WM and CSF.

    Parameters
    ----------
    scan : Volume of shape (x, y, z)
        A whole head or a skull-stripped brain, in any axis order and intensity scale.

    Returns
    -------
    Segmentation

    Raises
    ------
    ScanError
        If the scan cannot give valid maps. The message names the cause.
    """
    scan = conform_scan(scan)
    pose = estimate_initial_alignment(scan)
    skull_stripped = pose.scan_type.skull_stripped
    scan = scan.apply_transform(np.linalg.inv(pose.transform))
    head = fit_head_model(scan, skull_stripped)
    coverage = check_coverage(head)

    scan = _crop_to_cranium(scan, head)
    values = scan.data / resample(head.bias, scan.grid, extend=True).data
    noise_sd = _estimate_wm_noise(scan.with_data(values), head)
    values = denoise_array(values, noise_sd)
    intensities = estimate_tissue_intensities(scan.with_data(values), head)
    values /= resample(intensities.warp.with_data(intensities.local_wm), scan.grid, extend=True).data
    tissues = estimate_tissue_fractions(scan.with_data(values), head, intensities)
    tissues = tissues.apply_transform(pose.transform)

    gm_ml, wm_ml, csf_ml = tissues.millilitres()
    measures = {
        "gm_ml": gm_ml,
        "wm_ml": wm_ml,
        "csf_ml": csf_ml,
        "tiv": gm_ml + wm_ml + csf_ml,
        "noise": noise_sd,
        "bias": _measure_bias_range(head),
        "contrast": 1 - intensities.gm,
        "coverage": coverage,
        "voxel_mm": tissues.grid.spacing.max(),
    }
    measures = {name: float(value) for name, value in measures.items()}
    return Segmentation(tissues, tissues.with_data(values), pose.transform, measures, skull_stripped)


def _crop_to_cranium(scan: Volume, head: HeadModel) -> Volume:
    posteriors = head.posteriors
    points = posteriors.grid.get_coordinates(posteriors.data[:3].sum(axis=0) > _MASK_POSTERIOR_THRESHOLD)
    return scan.crop(scan.grid.get_bounding_box(points, _CROP_MARGIN_MM))


def _estimate_wm_noise(corrected: Volume, head: HeadModel) -> float:
    wm_posterior = head.posteriors.with_data(head.posteriors.data[WM])
    return estimate_noise(corrected.data, resample(wm_posterior, corrected.grid).data > _PURE_WM_POSTERIOR_THRESHOLD)


def _measure_bias_range(head: HeadModel) -> float:
    """Return the ratio of the bias field's upper percentile in the brain to its lower one, minus 1."""
    posteriors = head.posteriors
    points = posteriors.grid.get_coordinates(posteriors.data[GM] + posteriors.data[WM] > _MASK_POSTERIOR_THRESHOLD)
    low, high = np.percentile(sample_points(head.bias, points), _BIAS_PERCENTILES)
    return high / low - 1
