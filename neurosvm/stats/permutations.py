"""Permutations and their p-values. The observed order is never listed, but counts in the p-value."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from neurosvm._utils.typing import Array

_TIE_TOLERANCE = 1e-5  # relative


@dataclass(frozen=True, eq=False)
class Permutations:
    """The permutations of one test.

    Attributes
    ----------
    orders : ndarray of shape (n_permutations, n_units)
        One order of the unit indices in each row.
    is_exhaustive : bool
        Whether every distinct permutation is listed, except the observed one.
    """

    orders: Array
    is_exhaustive: bool


def generate_permutations(
    labels: Array, strata: Array, count: int, rng: np.random.Generator, *, may_enumerate: bool = True
) -> Permutations:
    """Draw random permutations within strata, or enumerate the distinct ones if there are at most `count`.

    Parameters
    ----------
    labels : ndarray of shape (n_units,)
        Non-negative integer labels. Two permutations are distinct if they give different sequences of labels.
    strata : ndarray of shape (n_units,)
        Only units with the same code are exchanged.
    count : int
        The number of permutations requested.
    rng : numpy.random.Generator
        The source of the random permutations.
    may_enumerate : bool
        If false, `count` random permutations are drawn even where fewer distinct ones exist.

    Returns
    -------
    Permutations
        At most `count` permutations.
    """
    stratum_units = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
    distinct_count = math.prod(_count_distinct_sequences(labels[units]) for units in stratum_units)
    if may_enumerate and distinct_count <= count + 1:
        return Permutations(_enumerate_orders(labels, stratum_units, distinct_count), is_exhaustive=True)
    orders = np.empty((count, len(labels)), np.int32)
    for units in stratum_units:
        orders[:, units] = rng.permuted(np.tile(units, (count, 1)), axis=1)
    return Permutations(orders, is_exhaustive=False)


def compute_permutation_p(observed: Array | float, null: Array, *, is_in_null: bool = False) -> Array:
    """Compute (1 + number of null values >= observed) / (1 + n_permutations).

    Values within 1e-5 relative are ties, so that rounding cannot lower the p-value.

    Parameters
    ----------
    observed : float or ndarray
        The statistics to test.
    null : ndarray of shape (n_permutations,)
        The statistic under each permutation.
    is_in_null : bool
        Whether `null` holds each of `observed` already, so that 1 is not added.

    Returns
    -------
    ndarray
        The p-values, in the shape of `observed`.
    """
    exceedance_counts = len(null) - np.searchsorted(np.sort(null), observed - _TIE_TOLERANCE * np.abs(observed))
    added_count = 0 if is_in_null else 1
    return (added_count + exceedance_counts) / (added_count + len(null))


def _count_distinct_sequences(labels: Array) -> int:
    """The multinomial coefficient of the label counts."""
    return math.factorial(len(labels)) // math.prod(map(math.factorial, np.bincount(labels).tolist()))


def _enumerate_orders(labels: Array, stratum_units: list[Array], distinct_count: int) -> Array:
    """One order for each distinct sequence of `labels`, except the observed sequence."""
    units_by_label = np.concatenate([units[np.argsort(labels[units], kind="stable")] for units in stratum_units])
    stratum_assignments = []
    for units in stratum_units:
        _, label_counts = np.unique(labels[units], return_counts=True)
        stratum_assignments.append(list(_iter_assignments(units.tolist(), label_counts.tolist())))
    orders = np.empty((distinct_count, len(labels)), np.int32)
    for order, assignments in zip(orders, itertools.product(*stratum_assignments), strict=True):
        order[list(itertools.chain(*assignments))] = units_by_label
    return orders[(labels[orders] != labels).any(axis=1)]


def _iter_assignments(indices: list[int], counts: list[int]) -> Iterator[tuple[int, ...]]:
    """Every assignment of `counts[0]` of `indices` to the first label, `counts[1]` to the second, and so on."""
    if not counts:
        yield ()
        return
    for chosen in itertools.combinations(indices, counts[0]):
        remaining = [index for index in indices if index not in chosen]
        for assignment in _iter_assignments(remaining, counts[1:]):
            yield chosen + assignment
