"""The gap between a predicted and a true number, and its correction for regression to the mean."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.learn.nested_blocks import NestedPredictions


@dataclass(frozen=True, eq=False)
class Gaps:
    """Held-out gaps, which are NaN where they are unknown.

    Attributes
    ----------
    raw, corrected : ndarray of shape (n_samples,)
        Predicted minus true, and that without its trend.
    trend : ndarray of shape (2,)
        The intercept and slope of `raw` against the target, which correct the gaps of new rows.
    """

    raw: Array
    corrected: Array
    trend: Array


def compute_gaps(predictions: Array, truth: Array, nested: NestedPredictions | None) -> Gaps:
    """Compute the gaps of cross-validated `predictions` from `truth`, each corrected by its block's `nested` trend."""
    raw = predictions - truth
    corrected = np.full(len(truth), np.nan)
    if nested:
        trends = np.array([_fit_trend(truth, outputs[0] - truth) for outputs in nested.outputs])
        corrected = remove_trend(raw, truth, trends[nested.blocks].T)
    return Gaps(raw, corrected, _fit_trend(truth, raw))


def remove_trend(gaps: Array, truth: Array, trend: Array) -> Array:
    """Subtract from `gaps` the line `trend`, an intercept and a slope, at `truth`."""
    return gaps - trend[0] - trend[1] * truth


def centre_within_sites(gaps: Gaps, sites: Array, adapted_sites: Iterable[int]) -> Gaps:
    """Return `gaps` with a mean corrected gap of 0 in each of the `adapted_sites` among the rows' `sites`.

    ComBat moves such a site's mean prediction to that of training, whatever its mean target, so that only differences
    within the site are known.
    """
    corrected = gaps.corrected.copy()
    for site in adapted_sites:
        rows = (sites == site) & ~np.isnan(corrected)
        corrected[rows] -= corrected[rows].sum() / max(rows.sum(), 1)
    return replace(gaps, corrected=corrected)


def _fit_trend(truth: Array, gaps: Array) -> Array:
    is_known = ~np.isnan(gaps)
    x = truth[is_known] - truth[is_known].mean()
    slope = x @ gaps[is_known] / (x @ x or 1)
    return np.array([gaps[is_known].mean() - slope * truth[is_known].mean(), slope])
