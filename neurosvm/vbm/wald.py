"""Kernels for the Wald statistic W of `glm`, on one tile of voxels and one batch of permutations.

A screening kernel bounds W for every (permutation, voxel) pair, and `compute_wald` evaluates the pairs that pass.

Notation: e is a voxel's permuted standardised residuals, with sum 0 and norm 1, so every array is dimensionless. Q
is an orthonormal basis of the design matrix, and A one of the tested effect, with k columns. B, of shape (n_units,
n_basis), joins orthonormal bases of each variance group's rows of Q. The probes P, of shape (n_probes, n_units),
are orthonormal rows that span the centred columns of B.

=================  =========================  =====================================================
Name               Shape                      Definition
=================  =========================  =====================================================
coordinates        (n_probes, ...)            c = P e
scales             (n_groups, ...)            r_g, the group's residual SD over the voxel's largest
sums_of_squares    (n_groups, ...)            q_g, the sum of e^2 in group g
offsets            (n_groups + 1,)            group g has columns offsets[g]:offsets[g + 1] of B
dfs                (n_groups,)                df_g, the group's residual degrees of freedom
probe_to_basis     (n_basis, n_probes)        B' P', which maps c to B' e
basis_to_effect    (k, n_basis)               A' B
basis_to_misfit    (n_basis, n_basis)         I - B' Q Q' B
effect_grams       (n_groups, k, k)           A_g' A_g
effect_weights     (k * n_probes, n_voxels)   row j * n_probes + p: weight of c_p in effect j
running_maxima     (n_permutations,)          the largest W in the tiles so far
=================  =========================  =====================================================
"""

import numpy as np

from neurosvm._utils.jit import compile_kernel
from neurosvm._utils.typing import Array

TILE_WIDTH = 512  # voxels; a tile's products stay in the CPU cache
SCREENING_MARGIN = 0.999  # so that float32 rounding cannot exclude a pair that reaches the threshold


@compile_kernel(fastmath=True, error_model="numpy")
def screen_by_min_variance(
    coordinates: Array,
    effect_weights: Array,
    min_variance: Array,
    contrast_slots: tuple[int, ...],
    probe_slots: tuple[int, ...],
    threshold: float,
    running_maxima: Array,
    pairs: Array,
) -> int:
    """Screen pairs by the bound k W <= |effect|^2 / (min_variance (1 - |c|^2)), for one or two variance groups.

    Parameters
    ----------
    coordinates : ndarray of shape (n_probes, n_permutations, TILE_WIDTH)
        c. Only the first n_voxels of the last axis are read.
    effect_weights : ndarray of shape (k * n_probes, n_voxels)
        The linear map from c to the effect.
    min_variance : ndarray of shape (n_voxels,)
        The minimum over groups of r_g^2 min_eigenvalue(A_g' A_g) / df_g.
    contrast_slots, probe_slots : tuple of int
        Tuples of length k and n_probes. Their lengths are compile-time constants, which lets numba vectorise
        over voxels; their values are not read.
    threshold : float
        A pair passes if its bound on W reaches this or its permutation's running maximum.
    running_maxima : ndarray of shape (n_permutations,)
        The largest W so far.
    pairs : ndarray of shape (n_permutations * TILE_WIDTH, 2)
        Output: the permutation index and the voxel index within the tile of each pair that passes.

    Returns
    -------
    int
        The number of rows written to `pairs`.
    """
    probe_count = len(probe_slots)
    voxel_count = len(min_variance)
    pair_count = 0
    margins = np.empty(voxel_count, np.float32)
    for permutation in range(coordinates.shape[1]):
        limit = np.float32(SCREENING_MARGIN * len(contrast_slots) * min(threshold, running_maxima[permutation]))
        any_passed = np.int32(0)
        for voxel in range(voxel_count):
            unexplained = np.float32(1)
            squared_effect = np.float32(0)
            for probe in range(probe_count):
                unexplained -= coordinates[probe, permutation, voxel] * coordinates[probe, permutation, voxel]
            for contrast in range(len(contrast_slots)):
                effect = np.float32(0)
                for probe in range(probe_count):
                    weight = effect_weights[contrast * probe_count + probe, voxel]
                    effect += weight * coordinates[probe, permutation, voxel]
                squared_effect += effect * effect
            margins[voxel] = squared_effect - limit * min_variance[voxel] * unexplained
            any_passed = max(any_passed, np.int32(margins[voxel] >= 0))
        if any_passed:
            for voxel in range(voxel_count):
                if margins[voxel] >= 0:
                    pairs[pair_count, 0] = permutation
                    pairs[pair_count, 1] = voxel
                    pair_count += 1
    return pair_count


@compile_kernel(fastmath=True, error_model="numpy")
def screen_by_group_variances(
    coordinates: Array,
    scales: Array,
    sums_of_squares: Array,
    offsets: Array,
    dfs: Array,
    probe_to_basis: Array,
    basis_to_effect: Array,
    effect_grams: Array,
    threshold: float,
    running_maxima: Array,
    pairs: Array,
) -> int:
    """Screen pairs by a tighter bound than `screen_by_min_variance`, for two or more variance groups.

    Fitting group g separately gives a lower bound on its variance, u_g = r_g^2 (q_g - |B_g' e|^2) / df_g. For k = 1,
    W <= effect^2 / sum of u_g A_g' A_g. Matrix inversion is convex, so otherwise k W <= sum of |A_g effect|^2 / u_g.

    Parameters
    ----------
    coordinates, threshold, running_maxima, pairs
        As in `screen_by_min_variance`.
    scales : ndarray of shape (n_groups, n_voxels)
        r_g.
    sums_of_squares : ndarray of shape (n_groups, n_permutations, n_voxels)
        q_g.
    offsets, dfs, probe_to_basis, basis_to_effect, effect_grams : ndarray
        As in the module's table; float32, except `offsets`.

    Returns
    -------
    int
        The number of rows written to `pairs`.
    """
    contrast_count = effect_grams.shape[1]
    voxel_count = sums_of_squares.shape[2]
    pair_count = 0
    effects = np.empty((contrast_count, voxel_count), np.float32)
    variances = np.empty((len(dfs), voxel_count), np.float32)
    term = np.empty(voxel_count, np.float32)
    bound = np.empty(voxel_count, np.float32)
    for permutation in range(coordinates.shape[1]):
        effects[:] = 0
        bound[:] = 0
        for group in range(len(dfs)):
            for voxel in range(voxel_count):  # subtracting 1e-5 keeps u_g a lower bound under float32 rounding
                variances[group, voxel] = sums_of_squares[group, permutation, voxel] - np.float32(1e-5)
            for basis_index in range(offsets[group], offsets[group + 1]):
                term[:] = 0
                for probe in range(len(coordinates)):
                    factor = probe_to_basis[basis_index, probe]
                    for voxel in range(voxel_count):
                        term[voxel] += factor * coordinates[probe, permutation, voxel]
                for voxel in range(voxel_count):
                    variances[group, voxel] -= term[voxel] * term[voxel]
                    term[voxel] *= scales[group, voxel]
                for contrast in range(contrast_count):
                    factor = basis_to_effect[contrast, basis_index]
                    for voxel in range(voxel_count):
                        effects[contrast, voxel] += factor * term[voxel]
            factor = np.float32(1) / dfs[group]
            for voxel in range(voxel_count):
                variance = factor * variances[group, voxel] * scales[group, voxel] ** 2
                variances[group, voxel] = max(variance, np.float32(1e-14))
        for group in range(len(dfs)):
            if contrast_count == 1:
                factor = effect_grams[group, 0, 0]
                for voxel in range(voxel_count):
                    bound[voxel] += factor * variances[group, voxel]
                continue
            term[:] = 0
            for i in range(contrast_count):
                for j in range(contrast_count):
                    factor = effect_grams[group, i, j]
                    for voxel in range(voxel_count):
                        term[voxel] += factor * effects[i, voxel] * effects[j, voxel]
            for voxel in range(voxel_count):
                bound[voxel] += abs(term[voxel]) / variances[group, voxel]
        if contrast_count == 1:
            for voxel in range(voxel_count):
                bound[voxel] = effects[0, voxel] ** 2 / bound[voxel]
        limit = np.float32(SCREENING_MARGIN * contrast_count * min(threshold, running_maxima[permutation]))
        for voxel in range(voxel_count):
            if bound[voxel] >= limit:
                pairs[pair_count, 0] = permutation
                pairs[pair_count, 1] = voxel
                pair_count += 1
    return pair_count


@compile_kernel(fastmath=True, error_model="numpy")
def gather_candidates(pairs: Array, coordinates: Array, residuals: Array, membership: Array) -> tuple[Array, Array]:
    """Collect the inputs of `compute_wald` for each pair, with q_g = sum over units of membership * residual^2.

    Parameters
    ----------
    pairs : ndarray of shape (n_pairs, 2)
        Permutation indices, and voxel indices within the tile.
    coordinates : ndarray of shape (n_probes, n_permutations, TILE_WIDTH)
        c.
    residuals : ndarray of shape (n_voxels, n_units)
        The standardised residuals, not permuted.
    membership : ndarray of shape (n_groups, n_permutations, n_units)
        1 where the unit's residual moves into the group, and otherwise 0.

    Returns
    -------
    coordinates : ndarray of shape (n_probes, n_pairs)
    sums_of_squares : ndarray of shape (n_groups, n_pairs)
    """
    pair_coordinates = np.empty((len(coordinates), len(pairs)), np.float32)
    sums_of_squares = np.empty((len(membership), len(pairs)), np.float32)
    for pair in range(len(pairs)):
        permutation = np.uint32(pairs[pair, 0])
        voxel = np.uint32(pairs[pair, 1])
        for probe in range(len(pair_coordinates)):
            pair_coordinates[probe, pair] = coordinates[probe, permutation, voxel]
        for group in range(len(membership)):
            total = np.float32(0)
            for unit in range(residuals.shape[1]):
                total += membership[group, permutation, unit] * residuals[voxel, unit] * residuals[voxel, unit]
            sums_of_squares[group, pair] = total
    return pair_coordinates, sums_of_squares


def compute_wald(
    coordinates: Array,
    scales: Array,
    sums_of_squares: Array,
    offsets: Array,
    dfs: Array,
    probe_to_basis: Array,
    basis_to_effect: Array,
    basis_to_misfit: Array,
    effect_grams: Array,
) -> tuple[Array, Array, Array]:
    """Compute W exactly for each pair.

    With z_g = r_g B_g' e, the effect is A' B z, and the misfit, which only separate fits of the groups would
    explain, is m = (I - B' Q Q' B) z. Then s_g^2 = (r_g^2 q_g - |z_g|^2 + |m_g|^2) / df_g, V = sum of s_g^2 A_g' A_g,
    and W = effect' V^-1 effect / k. With several groups, 1 / df = 3 L / (k (k + 2)), with the L of `glm`, and
    Welch's correction divides W by 1 + 2 (k - 1) / (3 df).

    Parameters
    ----------
    coordinates : ndarray of shape (n_probes, n_pairs)
        c.
    scales, sums_of_squares : ndarray of shape (n_groups, n_pairs)
        r_g and q_g.
    offsets, dfs, probe_to_basis, basis_to_effect, basis_to_misfit, effect_grams : ndarray
        As in the module's table.

    Returns
    -------
    wald : ndarray of shape (n_pairs,)
        W, after Welch's correction.
    statistics : ndarray of shape (n_pairs,)
        t = sign(effect) sqrt(W) if k = 1, and otherwise F = W.
    inverse_df : ndarray of shape (n_pairs,)
        The reciprocal of the denominator degrees of freedom.
    """
    k = len(basis_to_effect)
    basis_groups = np.repeat(np.arange(len(dfs)), np.diff(offsets))
    z = probe_to_basis @ coordinates
    z *= scales[basis_groups]
    effects = basis_to_effect @ z
    differences = np.square(basis_to_misfit @ z)
    differences -= np.square(z, out=z)
    variances = (basis_groups == np.arange(len(dfs))[:, None]) @ differences
    variances += sums_of_squares * scales**2
    np.maximum(variances, 1e-8, out=variances)
    variances /= dfs[:, None]
    flat_grams = effect_grams.reshape(len(dfs), k * k)
    inverse = (flat_grams.T @ variances).reshape(k, k, -1)
    for pivot in range(k):  # Gauss-Jordan inversion of V, in place
        reciprocal = 1 / inverse[pivot, pivot]
        inverse[pivot, pivot] = 1
        inverse[pivot] *= reciprocal
        for row in (*range(pivot), *range(pivot + 1, k)):
            factor = inverse[row, pivot].copy()
            inverse[row, pivot] = 0
            inverse[row] -= factor * inverse[pivot]
    wald = ((inverse * effects).sum(axis=1) * effects).sum(axis=0) / k
    if len(dfs) == 1:
        inverse_df = np.full(len(wald), 1 / dfs[0])
    else:
        variances *= flat_grams @ inverse.reshape(k * k, -1)
        inverse_df = 3 / (k * (k + 2) * dfs) @ np.square(variances, out=variances)
        wald /= 1 + 2 * (k - 1) / 3 * inverse_df
    return wald, wald if k > 1 else np.copysign(np.sqrt(wald), effects[0]), inverse_df


@compile_kernel()
def select_suprathreshold(
    pairs: Array,
    tile_start: int,
    wald: Array,
    statistics: Array,
    inverse_df: Array,
    threshold: float,
    running_maxima: Array,
) -> tuple[Array, Array, Array, Array]:
    """Keep the pairs with W >= min(threshold, running maximum), and update the running maxima.

    Parameters
    ----------
    pairs : ndarray of shape (n_pairs, 2)
        Permutation indices, and voxel indices within the tile.
    tile_start : int
        The index of the tile's first voxel in the data matrix.
    wald, statistics, inverse_df : ndarray of shape (n_pairs,)
        The results of `compute_wald`.
    threshold : float
        The threshold on W.
    running_maxima : ndarray of shape (n_permutations,)
        The largest W so far; modified in place.

    Returns
    -------
    permutations, voxels, statistics, inverse_df : ndarray of shape (n_selected,)
        For each selected pair. `voxels` are column indices of the data matrix.
    """
    permutations = np.empty(len(pairs), np.int16)
    voxels = np.empty(len(pairs), np.int32)
    values = np.empty((2, len(pairs)), np.float32)
    count = 0
    for pair in range(len(pairs)):
        permutation = pairs[pair, 0]
        if wald[pair] >= min(threshold, running_maxima[permutation]):
            running_maxima[permutation] = max(running_maxima[permutation], wald[pair])
            permutations[count] = permutation
            voxels[count] = tile_start + pairs[pair, 1]
            values[0, count] = statistics[pair]
            values[1, count] = inverse_df[pair]
            count += 1
    return permutations[:count].copy(), voxels[:count].copy(), values[0, :count].copy(), values[1, :count].copy()
