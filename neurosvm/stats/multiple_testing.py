"""Corrections for multiple comparisons."""

from collections.abc import Sequence

import numpy as np

from neurosvm._utils.typing import Array


def adjust_fdr(p: Array) -> Array:
    """Adjust p-values for the false discovery rate, by the Benjamini-Hochberg procedure.

    Parameters
    ----------
    p : ndarray of shape (n_tests,)
        Uncorrected p-values.

    Returns
    -------
    ndarray of shape (n_tests,)
        Adjusted p-values.
    """
    descending = np.argsort(p)[::-1]
    adjusted = np.empty_like(p)
    adjusted[descending] = np.minimum.accumulate(p[descending] * len(p) / np.arange(len(p), 0, -1))
    return adjusted


def adjust_min_p(p_values: Sequence[Array], null_p_values: Array) -> list[Array]:
    """Correct several tests together, by the distribution of their smallest p-value (Westfall and Young).

    Parameters
    ----------
    p_values : sequence of ndarray
        For each test, permutation p-values of any shape.
    null_p_values : ndarray of shape (n_tests, n_permutations)
        The p-value that each permutation has in each test, on the same scale.

    Returns
    -------
    list of ndarray
        The corrected `p_values`.
    """
    null_minima = np.sort(null_p_values.min(axis=0))
    return [(1 + np.searchsorted(null_minima, values, "right")) / (1 + len(null_minima)) for values in p_values]
