"""Compare each scan's quality measures with the cohort's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neurosvm.dataset.preprocessed import PreprocessedSession

OUTLIER_Z = 3.5
# Each measure's minimum spread, as a fraction of its median, so that a uniform cohort has no outliers.
MIN_RELATIVE_SPREADS = {
    "noise": 0.1,
    "contrast": 0.05,
    "bias": 0.1,
    "template_fit": 0.005,
    "gm_ml": 0.05,
    "wm_ml": 0.05,
    "csf_ml": 0.1,
    "tiv": 0.05,
}
_MIN_SPREAD = 2e-3
_MIN_COHORT_SIZE = 8
_SD_PER_MAD = 1.4826


@dataclass(frozen=True)
class SessionQuality:
    """A session, the robust z-score of each of its measures (none if it failed), and those that are outliers."""

    session: PreprocessedSession
    z_scores: dict[str, float]
    outlier_measures: tuple[str, ...]


def compare_quality(sessions: Sequence[PreprocessedSession]) -> list[SessionQuality]:
    """Score each session's measures against the cohort's median and MAD.

    Parameters
    ----------
    sessions : sequence of PreprocessedSession
        Failed ones are kept, without scores.

    Returns
    -------
    list of SessionQuality
        In the same order. A cohort of under eight has no outliers.
    """
    qualities = [SessionQuality(session, {}, ()) for session in sessions]
    measured = [index for index, session in enumerate(sessions) if session.failure is None]
    if not measured:
        return qualities
    values = np.array([[sessions[index].measures[name] for name in MIN_RELATIVE_SPREADS] for index in measured])
    medians = np.median(values, axis=0)
    spreads = _SD_PER_MAD * np.median(np.abs(values - medians), axis=0)
    min_spreads = np.maximum(medians * list(MIN_RELATIVE_SPREADS.values()), _MIN_SPREAD)
    threshold = OUTLIER_Z if len(measured) >= _MIN_COHORT_SIZE else np.inf
    for index, row in zip(measured, (values - medians) / np.maximum(spreads, min_spreads), strict=True):
        z_scores = dict(zip(MIN_RELATIVE_SPREADS, row.tolist(), strict=True))
        outliers = tuple(name for name, z_score in z_scores.items() if abs(z_score) > threshold)
        qualities[index] = SessionQuality(sessions[index], z_scores, outliers)
    return qualities
