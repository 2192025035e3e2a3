"""The analysis mask, and checks of external maps against the template."""

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.atlas import load_tissue_template, read_resource
from neurosvm.images import FWHM_PER_SIGMA, Grid, Volume, downsample, resample, smooth_volume
from neurosvm.settings import TISSUES

_TEMPLATE_FWHM_MM = 8
_MIN_TISSUE_FRACTION = 0.2
_MAX_OUTSIDE_FRACTION = 0.1  # of a map's signal voxels, outside the template's skull
_MAX_EXTENT_ERROR_MM = 15
_MIN_TISSUE_CORRELATION = 0.5


def build_tissue_mask(tissue: str, grid: Grid) -> Array:
    """Select the voxels where the template, smoothed by 8 mm FWHM, has a tissue fraction above 0.2.

    Parameters
    ----------
    tissue : {"GM", "WM"}
        The tissue.
    grid : Grid
        The output grid, in the template's space.

    Returns
    -------
    ndarray of bool, of shape `grid.shape`
        The mask.
    """
    return resample(_smooth_template(tissue), grid).data > _MIN_TISSUE_FRACTION


def find_mni_mismatch(image: Volume) -> str | None:
    """Check that an image's signal lies within the template's skull and spans its brain.

    Parameters
    ----------
    image : Volume
        A 3D map that represents a set of maps.

    Returns
    -------
    str or None
        Why the maps are not in MNI space, or None if they appear to be.
    """
    magnitudes = np.abs(np.nan_to_num(image.data, posinf=0, neginf=0))
    if not magnitudes.any():
        return "they are blank"
    has_signal = magnitudes > 0.1 * np.percentile(magnitudes[magnitudes > 0], 98)
    priors = read_resource("head_priors")  # not cached: too large to keep during an analysis
    intracranial = smooth_volume(priors.with_data(priors.data[:3].sum(axis=0)), 3)
    is_inside = resample(intracranial, image.grid).data > 0.05
    outside_fraction = 1 - is_inside[has_signal].mean()
    if outside_fraction > _MAX_OUTSIDE_FRACTION:
        return f"{outside_fraction:.0%} of their signal lies outside the template's skull"
    extent = np.percentile(image.grid.get_coordinates(has_signal), [1, 99], axis=0)
    expected_extent = np.percentile(intracranial.grid.get_coordinates(intracranial.data > 0.6), [1, 99], axis=0)
    if np.abs(extent - expected_extent).max() > _MAX_EXTENT_ERROR_MM:
        return "their signal does not span the template's brain"
    return None


def identify_tissue(image: Volume) -> str | None:
    """Identify a tissue map by its correlation with the template's tissues.

    Parameters
    ----------
    image : Volume
        A 3D map in MNI space.

    Returns
    -------
    str or None
        "GM" or "WM"; None if the map is constant, has substantial negative values or resembles neither.
    """
    grid = load_tissue_template().grid.with_spacing(4)
    values = downsample(image.with_data(np.nan_to_num(image.data, posinf=0, neginf=0)), grid).data
    templates = np.array([resample(_smooth_template(tissue), grid).data for tissue in TISSUES])
    brain_mask = templates.sum(axis=0) > 0.7
    if np.ptp(values[brain_mask]) == 0 or values.min() < -0.05 * values.max():
        return None
    correlations = np.corrcoef(values[brain_mask], templates[:, brain_mask])[0, 1:]
    return TISSUES[correlations.argmax()] if correlations.max() > _MIN_TISSUE_CORRELATION else None


def _smooth_template(tissue: str) -> Volume:
    template = load_tissue_template()
    return smooth_volume(template.with_data(template.data[TISSUES.index(tissue)]), _TEMPLATE_FWHM_MM / FWHM_PER_SIGMA)
