"""Descriptive statistics of a table's columns: univariate AUCs, correlations and collinearity."""

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.vbm.design import Variable

MAX_CORRELATED_FEATURES = 1000


def compute_correlations(data: Array) -> Array:
    """Compute Pearson correlations.

    Parameters
    ----------
    data : ndarray of shape (n_samples, n_features)

    Returns
    -------
    ndarray of shape (n_features, n_features)
        0 for a constant column, also on the diagonal.
    """
    centred = data - data.mean(axis=0, dtype=float)
    norms = np.linalg.norm(centred, axis=0) * (np.ptp(data, axis=0) > 0)
    centred /= np.where(norms > 0, norms, np.inf)
    return centred.T @ centred


def compute_variance_inflation(data: Array) -> Array:
    """Compute 1 / (1 - R^2) for the regression of each column on the others.

    Parameters
    ----------
    data : ndarray of shape (n_samples, n_features)

    Returns
    -------
    ndarray of shape (n_features,)
        Infinite for a linearly dependent column, and NaN for a constant one.
    """
    correlations = compute_correlations(data)
    eigenvalues, eigenvectors = np.linalg.eigh(correlations)
    factors = eigenvectors**2 @ (1 / np.maximum(eigenvalues, 1e-16))
    return np.where(correlations.diagonal() == 0, np.nan, np.where(factors > 1e10, np.inf, factors))


def compute_feature_aucs(data: Array, target: Variable) -> dict[str, Array]:
    """Compute, for each column, the probability that a row of a class has a higher value than a row outside it.

    Parameters
    ----------
    data : ndarray of shape (n_samples, n_features)
    target : Variable

    Returns
    -------
    dict of str to ndarray of shape (n_features,)
        "auc" for CASE of two classes, otherwise "auc_LEVEL" for each class; empty for a numeric target.
    """
    names = (
        {1: "auc"} if len(target.levels) == 2 else {code: f"auc_{level}" for code, level in enumerate(target.levels)}
    )
    if not names:
        return {}
    order = np.argsort(data.T, axis=1)
    values = np.take_along_axis(data.T, order, axis=1)
    positions = np.arange(len(data), dtype=np.float32)
    differs = values[:, 1:] != values[:, :-1]
    # Equal values share the mean of their first and last positions.
    firsts = np.maximum.accumulate(np.pad(differs, [(0, 0), (1, 0)]) * positions, axis=1)
    lasts = (
        positions[-1] - np.maximum.accumulate(np.pad(differs[:, ::-1], [(0, 0), (1, 0)]) * positions, axis=1)[:, ::-1]
    )
    aucs = {}
    for code, name in names.items():
        is_member = target.values == code
        count = int(is_member.sum())
        rank_sums = ((firsts + lasts) * is_member[order]).sum(axis=1, dtype=float) / 2
        aucs[name] = (rank_sums - count * (count - 1) / 2) / (count * (len(data) - count))
    return aucs
