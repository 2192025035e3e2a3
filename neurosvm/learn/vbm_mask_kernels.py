"""The compiled kernels of `neurosvm.learn.fold_tests`, whose docstring defines r, y, e, m, D, W and Z."""

import numpy as np

from neurosvm._utils.jit import compile_kernel
from neurosvm._utils.typing import Array

_BOUND_TILE_VOXELS = 1024
_MIN_DENOMINATOR = np.float32(1e-5)
_SCAN_VOXELS = 32  # voxels that one vectorised comparison with the floor can skip


@compile_kernel()
def take_columns(matrix: Array, columns: Array) -> Array:
    """Return ``matrix[:, columns]`` in single precision, in a third of NumPy's time."""
    out = np.empty((len(matrix), len(columns)), np.float32)
    for i in range(len(matrix)):
        source = matrix[i]
        destination = out[i]
        for c in range(len(columns)):
            destination[c] = source[np.uint32(columns[c])]
    return out


@compile_kernel(fastmath=True)
def apply_coarse_bound(
    products: Array, max_norms: Array, max_label_norm: float, max_inflation: float, threshold: float
) -> Array:
    """Find, by the Cauchy-Schwarz inequality, the voxels that could have r^2 |y - mean|^2 >= `threshold`.

    Parameters
    ----------
    products : ndarray of shape (n_voxels,)
        y'e.
    max_norms : ndarray of shape (n_voxels,)
        An upper bound of |e_D|.
    max_label_norm : float
        The maximum of |m_D| over the folds.
    max_inflation : float
        The maximum of 1 + |W Z_D'|^2 over the folds.
    threshold : float

    Returns
    -------
    ndarray of bool, shape (n_voxels,)
    """
    is_candidate = np.empty(len(products), np.bool_)
    for v in range(len(products)):
        max_numerator = (abs(products[v]) + max_label_norm * max_norms[v]) ** 2
        is_candidate[v] = max_numerator >= threshold * (np.float32(1) - max_inflation * max_norms[v] ** 2)
    return is_candidate


@compile_kernel(fastmath=True, error_model="numpy")
def apply_tight_bound(
    is_candidate: Array,
    residuals: Array,
    products: Array,
    max_norms: Array,
    row_terms: Array,
    held_out_count: int,
    max_label_norm: float,
    max_inflation: float,
    threshold: float,
) -> None:
    """Exclude more voxels by a bound for small samples, in which a row counts only as far as it increases |r|.

    By its chord, sqrt(1 - u) >= 1 - c u. So a fold needs |y'e| + sum over D of (-sign m e + sqrt(threshold) c
    inflation e^2) >= sqrt(threshold), and no fold's sum exceeds that of the `held_out_count` largest terms.

    Parameters
    ----------
    is_candidate : ndarray of bool, shape (n_voxels,)
        Updated in place.
    residuals : ndarray of shape (n_samples, n_voxels)
        e.
    products, max_norms : ndarray of shape (n_voxels,)
        As in `apply_coarse_bound`.
    row_terms : ndarray of shape (3, n_samples)
        Each row's minimum m, maximum m and maximum inflation, over the folds that hold it out.
    held_out_count : int
        The maximum size of D.
    max_label_norm, max_inflation, threshold : float
        As in `apply_coarse_bound`.
    """
    root_threshold = np.sqrt(threshold)
    one = np.float32(1)
    zero = np.float32(0)
    workspace = np.empty((3 + held_out_count, _BOUND_TILE_VOXELS), np.float32)  # rows from 3 hold the largest terms
    sign = workspace[0]
    slope = workspace[1]
    term = workspace[2]
    for start in range(0, len(products), _BOUND_TILE_VOXELS):
        width = min(_BOUND_TILE_VOXELS, len(products) - start)
        tile_products = products[start:]
        tile_norms = max_norms[start:]
        for v in range(width):
            sign[v] = -one if tile_products[v] >= 0 else one
            slope[v] = root_threshold / (one + np.sqrt(max(one - max_inflation * tile_norms[v] ** 2, zero)))
        workspace[3:] = 0
        for i in range(len(residuals)):
            e = residuals[i, start:]
            min_m, max_m, inflation = row_terms[0, i], row_terms[1, i], row_terms[2, i]
            for v in range(width):
                term[v] = max(min_m * sign[v] * e[v], max_m * sign[v] * e[v]) + slope[v] * inflation * e[v] * e[v]
            for k in range(held_out_count):  # an insertion sort
                largest = workspace[3 + k]
                for v in range(width):
                    largest[v], term[v] = max(largest[v], term[v]), min(largest[v], term[v])
        for k in range(1, held_out_count):
            workspace[3] += workspace[3 + k]
        max_sum = workspace[3]
        tile_candidates = is_candidate[start:]
        for v in range(width):
            opposite_numerator = max(max_label_norm * tile_norms[v] - abs(tile_products[v]), zero) ** 2
            passes_with_opposite_sign = opposite_numerator >= threshold * (one - max_inflation * tile_norms[v] ** 2)
            tile_candidates[v] &= (abs(tile_products[v]) + max_sum[v] >= root_threshold) | passes_with_opposite_sign


@compile_kernel(fastmath=True, error_model="numpy", _nrt=False)
def scan_folds(
    residuals: Array,
    products: Array,
    voxels: Array,
    tests: Array,
    rows: Array,
    row_terms: Array,
    label_squares: Array,
    floors: Array,
    workspace: Array,
    counts: Array,
    selected: Array,
    statistics: Array,
) -> None:
    """Compute r^2 for every fold and voxel, and append the voxels that reach the fold's floor.

    Parameters
    ----------
    residuals : ndarray of shape (n_samples, n_voxels)
        e.
    products : ndarray of shape (n_tests, n_voxels)
        y'e.
    voxels : ndarray of shape (n_voxels,)
        The column of each in the whole matrix.
    tests : ndarray of shape (n_folds,)
        Each fold's row of `products`.
    rows : ndarray of shape (n_folds, n_held_out)
        D, padded to a multiple of four.
    row_terms : ndarray of shape (n_folds, 2 + n_confounds, n_held_out)
        For each of `rows`: m, 1 and W Z'; zeros for the padding.
    label_squares, floors : ndarray of shape (n_folds,)
        |y - mean|^2 of the training rows, and the lowest r^2 to keep.
    workspace : ndarray of shape (2 + n_confounds, width)
        All folds are evaluated on `width` voxels at a time, which stay in the CPU cache.
    counts : ndarray of shape (n_folds,)
        The number of voxels so far; updated, even beyond the capacity.
    selected, statistics : ndarray of shape (n_folds, capacity)
        Receive the columns and their signed r^2.
    """
    numerator = workspace[0]
    denominator = workspace[1]
    offset_projection = workspace[2]
    for start in range(0, len(voxels), len(numerator)):
        width = min(len(numerator), len(voxels) - start)
        for fold in range(len(tests)):
            terms = row_terms[fold]
            tile_products = products[tests[fold], start:]
            for v in range(width):
                numerator[v] = tile_products[v]
                denominator[v] = 1
            for index in range(2, len(workspace)):
                for v in range(width):
                    workspace[index, v] = 0
            for k in range(0, rows.shape[1], 4):  # four memory streams are nearly twice as fast as one
                e0, e1 = residuals[rows[fold, k], start:], residuals[rows[fold, k + 1], start:]
                e2, e3 = residuals[rows[fold, k + 2], start:], residuals[rows[fold, k + 3], start:]
                m0, m1, m2, m3 = terms[0, k], terms[0, k + 1], terms[0, k + 2], terms[0, k + 3]
                w0, w1, w2, w3 = terms[1, k], terms[1, k + 1], terms[1, k + 2], terms[1, k + 3]
                z0, z1, z2, z3 = terms[2, k], terms[2, k + 1], terms[2, k + 2], terms[2, k + 3]
                for v in range(width):
                    a, b, c, d = e0[v], e1[v], e2[v], e3[v]
                    numerator[v] -= m0 * a + m1 * b + m2 * c + m3 * d
                    denominator[v] -= w0 * a * a + w1 * b * b + w2 * c * c + w3 * d * d
                    offset_projection[v] += z0 * a + z1 * b + z2 * c + z3 * d
                for index in range(3, len(workspace)):
                    projection = workspace[index]
                    z0, z1, z2, z3 = terms[index, k], terms[index, k + 1], terms[index, k + 2], terms[index, k + 3]
                    for v in range(width):
                        projection[v] += z0 * e0[v] + z1 * e1[v] + z2 * e2[v] + z3 * e3[v]
            for index in range(2, len(workspace)):
                projection = workspace[index]
                for v in range(width):
                    denominator[v] -= projection[v] * projection[v]
            label_square = label_squares[fold]
            for v in range(width):  # a voxel that is constant in the training rows has no t; a branch would be scalar
                square = numerator[v] * abs(numerator[v]) * np.float32(denominator[v] > _MIN_DENOMINATOR)
                numerator[v] = square / (label_square * max(denominator[v], _MIN_DENOMINATOR))
            signed_r2 = numerator
            floor = floors[fold]
            end = counts[fold]
            last = selected.shape[1] - 1
            for offset in range(0, width, _SCAN_VOXELS):
                scanned = signed_r2[offset : min(offset + _SCAN_VOXELS, width)]
                any_passes = np.int32(0)
                for v in range(len(scanned)):
                    any_passes |= np.int32(abs(scanned[v]) >= floor)
                if any_passes:
                    for v in range(len(scanned)):
                        selected[fold, min(end, last)] = voxels[start + offset + v]
                        statistics[fold, min(end, last)] = scanned[v]
                        end += abs(scanned[v]) >= floor
            counts[fold] = end


@compile_kernel(fastmath=True, error_model="numpy")
def apply_cuts(
    counts: Array, selected: Array, statistics: Array, table_indices: Array, critical_tables: Array, min_count: int
) -> tuple[Array, Array, Array]:
    """Keep the voxels that reach each fold's critical value.

    Parameters
    ----------
    counts, selected, statistics : ndarray
        From `scan_folds`, with at least `min_count` voxels in each fold.
    table_indices : ndarray of shape (n_folds,)
        Each fold's row of `critical_tables`.
    critical_tables : ndarray of shape (n_tables, 1) or (n_tables, n_all_voxels)
        The critical r^2; for FDR, by the number of selected voxels.
    min_count : int
        If fewer voxels pass, this many with the highest r^2 are selected.

    Returns
    -------
    starts, columns : ndarray
        As in `Selection`.
    kept_statistics : ndarray
        The signed r^2 of each entry of `columns`.
    """
    starts = np.zeros(len(counts) + 1, np.int64)
    columns = np.empty(counts.sum() + 1, np.int32)
    kept_statistics = np.empty(len(columns), np.float32)
    end = 0
    for fold in range(len(counts)):
        r2 = np.abs(statistics[fold, : counts[fold]])
        table = critical_tables[table_indices[fold]]
        critical = np.float32(-1)
        count = len(table)
        while count > 0 and table[min(count, len(table)) - 1] > critical:  # the Benjamini-Hochberg fixed point
            critical = table[min(count, len(table)) - 1]
            count = 0
            for k in range(len(r2)):
                count += r2[k] >= critical
        if count < min_count:
            critical = np.partition(r2, len(r2) - min_count)[len(r2) - min_count]
        for k in range(len(r2)):
            columns[end] = selected[fold, k]
            kept_statistics[end] = statistics[fold, k]
            end += r2[k] >= critical
        starts[fold + 1] = end
    return starts, columns[:end], kept_statistics[:end]
