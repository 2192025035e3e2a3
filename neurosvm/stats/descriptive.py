"""Ranks and the shape of a distribution."""

import numpy as np

from neurosvm._utils.typing import Array


def compute_fractional_ranks(values: Array) -> Array:
    """Compute (rank - 0.5) / n. Values that are equal to nine decimals share their mean rank.

    Parameters
    ----------
    values : ndarray of shape (n,)
        The sample.

    Returns
    -------
    ndarray of shape (n,)
        Ranks between 0 and 1, with mean 0.5.
    """
    _, inverse, counts = np.unique(values.round(9), return_inverse=True, return_counts=True)
    return ((counts.cumsum() - counts / 2) / len(values))[inverse]


def compute_standardised_moment(values: Array, order: int) -> float:
    """Compute the mean of a power of the z-scores.

    Parameters
    ----------
    values : ndarray of shape (n,)
        The sample.
    order : int
        The power: 3 for skewness, and 4 for kurtosis (which is 3 for a normal distribution).

    Returns
    -------
    float
        The moment, without bias correction; 0 for a constant sample.
    """
    z_scores = (values - values.mean()) / (values.std() or 1)
    return float(np.mean(z_scores**order))
