"""Tests on contingency tables."""

import numpy as np
from scipy.special import chdtrc

from neurosvm._utils.typing import Array


def compute_chi_squared_p(counts: Array) -> float:
    """Test independence by Pearson's chi-squared, with Yates's correction for a 2 x 2 table.

    Parameters
    ----------
    counts : ndarray of shape (n_rows, n_columns)
        Observed counts. No row or column may sum to zero.

    Returns
    -------
    float
        The p-value.
    """
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    df = (counts.shape[0] - 1) * (counts.shape[1] - 1)
    deviations = np.abs(counts - expected)
    if df == 1:
        deviations = np.maximum(deviations - 0.5, 0)
    return float(chdtrc(df, (deviations**2 / expected).sum()))
