"""A screen for the permuted maps of `glm`, from a few matrix products in place of one for each probe.

An exact bound on W needs all the coordinates c, but the effect lies almost wholly in a few directions of c, and the
others only lower the residual variance a little. So pairs of permutation and voxel are screened by the effect in those
directions, and W is computed exactly for the pairs that pass. The cut-off is below the lowest score of the N
suprathreshold pairs in a pilot of exact permutations, so about 1 in N later ones, or fewer, is missed. Those lie just
above the threshold, and add next to nothing to a cluster's mass. The observed map is always exact.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from neurosvm._utils.jit import compile_kernel
from neurosvm._utils.typing import Array

_MIN_PILOT_PAIRS = 3000
_CUT_OFF_MARGIN = 0.97
_SAMPLED_VOXELS = 2000
# Costs of a candidate, in the multiplications of a matrix product: a fixed one, and one for each unit and pass.
_CANDIDATE_COST = 1000
_CANDIDATE_COST_PER_UNIT = 45
_PROBES_PER_PASS = 5  # the unrolled loop of `_multiply_pairs`


@dataclass(frozen=True, eq=False)
class ReducedScreen:
    """A pair passes if |effect_weights c|^2 / (1 - |c|^2) >= k * cut_off, for its coordinates c on `probes`.

    Attributes
    ----------
    probes : ndarray of shape (n_probes, n_units)
        Orthonormal rows.
    effect_weights : ndarray of shape (k * n_probes, n_voxels)
        As in `wald`, but scaled so that each voxel's effects have the same null distribution.
    cut_off : float
    threshold : float
        The |t| or F above which the screen finds the pairs.
    """

    probes: Array
    effect_weights: Array
    cut_off: float
    threshold: float


def build_reduced_screen(
    compute_coordinates: Callable[[Array], Array],
    probes: Array,
    effect_weights: Array,
    pilot: list[Array],
    threshold: float,
    exact_cost: float,
) -> ReducedScreen | None:
    """Choose the number of probes that makes a permutation cheapest, and their cut-off.

    Parameters
    ----------
    compute_coordinates : callable
        From pairs (n_pairs, 2) of a pilot's index and a voxel, sorted by voxel, to c (n_probes, n_pairs).
    probes, effect_weights : ndarray
        As in `wald`.
    pilot : list of ndarray
        The indices of the suprathreshold voxels of each pilot permutation.
    threshold : float
        A lower bound on their |t| or F.
    exact_cost : float
        The number of matrix products of the exact screen.

    Returns
    -------
    ReducedScreen or None
        None if the exact screen is as fast, or the pilot is too small.
    """
    if sum(map(len, pilot)) < _MIN_PILOT_PAIRS:
        return None
    voxel_count = effect_weights.shape[1]
    weights = _whiten(effect_weights.reshape(-1, len(probes), voxel_count))
    k = len(weights)
    sample = np.arange(0, voxel_count, max(voxel_count // _SAMPLED_VOXELS, 1))
    sampled_weights = weights[..., sample].astype(float)
    rotation = np.linalg.eigh(np.einsum("jpv,jqv->pq", sampled_weights, sampled_weights))[1][:, ::-1].T
    probes = rotation @ probes

    def compute_scores(voxel_sets: list[Array]) -> Array:
        """(n_probes, n_pairs): the score from the first probe, from the first two, and so on."""
        pairs = np.vstack([np.c_[np.full(len(voxels), index), voxels] for index, voxels in enumerate(voxel_sets)])
        pairs = pairs[np.argsort(pairs[:, 1], kind="stable")]
        coordinates = rotation @ compute_coordinates(pairs)
        effects = np.cumsum(rotation @ weights[..., pairs[:, 1]] * coordinates, axis=1)
        return (effects**2).sum(axis=0) / k / np.maximum(1 - np.cumsum(coordinates**2, axis=0), 1e-6)

    cut_offs = _CUT_OFF_MARGIN * compute_scores(pilot).min(axis=1)
    pass_fractions = np.mean(compute_scores([sample] * len(pilot)) >= cut_offs[:, None], axis=1)
    pass_count = np.ceil(len(probes) / _PROBES_PER_PASS)
    candidate_cost = _CANDIDATE_COST / probes.shape[1] + _CANDIDATE_COST_PER_UNIT * pass_count
    costs = np.arange(1, len(probes) + 1) + pass_fractions * candidate_cost
    count = int(costs.argmin()) + 1
    if costs.min() >= exact_cost:
        return None
    reduced_weights = (rotation[:count].astype(np.float32) @ weights).reshape(k * count, -1)
    return ReducedScreen(probes[:count], reduced_weights, float(cut_offs[count - 1]), threshold)


def _whiten(weights: Array) -> Array:
    """Orthonormalise each voxel's k rows of `weights`, of shape (k, n_probes, n_voxels), by Gram-Schmidt."""
    weights = weights.copy()
    for index, row in enumerate(weights):
        for previous in weights[:index]:
            row -= previous * np.einsum("pv,pv->v", row, previous)
        row /= np.maximum(np.sqrt(np.einsum("pv,pv->v", row, row)), 1e-20)
    return weights


def compute_pair_terms(pairs: Array, probes: Array, membership: Array, residuals: Array) -> tuple[Array, Array]:
    """Compute c = P e and each group's sum of squares q_g, as in `wald`, for single pairs.

    Parameters
    ----------
    pairs : ndarray of shape (n_pairs, 2)
        Permutation indices, and voxel indices.
    probes, membership : ndarray of shape (n_permutations, n_probes or n_groups, n_units)
        P and the indicator of each group, permuted.
    residuals : ndarray of shape (n_voxels, n_units)

    Returns
    -------
    coordinates, sums_of_squares : ndarray of shape (n_probes or n_groups, n_pairs)
    """
    coordinates, sums_of_squares = (np.empty((rows.shape[1], len(pairs)), np.float32) for rows in (probes, membership))
    _multiply_pairs(pairs, probes, membership, residuals, coordinates, sums_of_squares)
    return coordinates, sums_of_squares


@compile_kernel(fastmath=True, _nrt=False)
def _multiply_pairs(
    pairs: Array, probes: Array, membership: Array, residuals: Array, coordinates: Array, sums_of_squares: Array
) -> None:
    """Fill the results of `compute_pair_terms`.

    Five probes and three groups share a pass, padded by the last of each: starting a pass costs as much as 40 units.
    """
    last_probe = probes.shape[1] - 1
    last_group = membership.shape[1] - 1
    for index in range(max(last_probe // _PROBES_PER_PASS, last_group // 3) + 1):
        first = _PROBES_PER_PASS * index
        p0, p1, p2 = min(first, last_probe), min(first + 1, last_probe), min(first + 2, last_probe)
        p3, p4 = min(first + 3, last_probe), min(first + 4, last_probe)
        g0, g1, g2 = min(3 * index, last_group), min(3 * index + 1, last_group), min(3 * index + 2, last_group)
        for pair in range(len(pairs)):
            permutation = np.uint32(pairs[pair, 0])
            voxel = np.uint32(pairs[pair, 1])
            c0 = c1 = c2 = c3 = c4 = q0 = q1 = q2 = np.float32(0)
            for unit in range(residuals.shape[1]):
                value = residuals[voxel, unit]
                square = value * value
                c0 += probes[permutation, p0, unit] * value
                c1 += probes[permutation, p1, unit] * value
                c2 += probes[permutation, p2, unit] * value
                c3 += probes[permutation, p3, unit] * value
                c4 += probes[permutation, p4, unit] * value
                q0 += membership[permutation, g0, unit] * square
                q1 += membership[permutation, g1, unit] * square
                q2 += membership[permutation, g2, unit] * square
            coordinates[p0, pair], coordinates[p1, pair], coordinates[p2, pair] = c0, c1, c2
            coordinates[p3, pair], coordinates[p4, pair] = c3, c4
            sums_of_squares[g0, pair], sums_of_squares[g1, pair], sums_of_squares[g2, pair] = q0, q1, q2
