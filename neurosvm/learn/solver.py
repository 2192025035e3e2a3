"""A compiled C-SVC and epsilon-SVR solver, for kernel matrices on which a library's copies and calls would dominate.

It solves LIBSVM's problem by the same second-order SMO (Fan, Chen and Lin, 2005), in the signed coefficients
b = y * alpha: minimise b'Kb / 2 - y'b, with sum(b) = 0 and each y * b in [0, C]. The optimal weight vector is
unique, so a warm start changes only the run time.

K is never formed. It is s (G - L'R)[rows, rows], for a matrix G, a scale s and a few rows L and R, and each of its rows
is computed on first use. The kernels allocate nothing, which makes them quick to compile. numba's cache does not track
calls between files, so they stay in this one.
"""

import numpy as np

from neurosvm._utils.jit import compile_kernel
from neurosvm._utils.typing import Array

_BOUND_PENALTY = np.float32(1e30)
_MAX_ITERATIONS = 10_000_000
_MAX_CACHED_VALUES = 2**23
_WARM_START_WINDOW = 6  # folds over which the warm start is averaged
# The first rows of the array `vectors`. The cached rows of K follow.
_RESIDUALS, _DIAGONAL, _UPPER_PENALTY, _LOWER_PENALTY, _CACHE = range(5)
# The rows of the array `state`.
_COEFFICIENTS, _LOWER, _UPPER, _APPLIED, _WARM_START, _UPDATE_COUNT = range(6)

_compile = compile_kernel(fastmath=True, error_model="numpy", _nrt=False)
_compile_helper = compile_kernel(fastmath=True, error_model="numpy", _nrt=False, no_cpython_wrapper=True)


def solve_dual(
    kernel: Array, rows: Array, targets: Array, bounds: Array, tolerance: float
) -> tuple[Array, float, float]:
    """Solve the dual problem for any kernel, in double precision.

    Parameters
    ----------
    kernel : ndarray of shape (n_samples, n_samples)
    rows : ndarray of shape (n_variables,)
        The row of `kernel` for each variable; rows may repeat.
    targets : ndarray of shape (n_variables,)
        The vector y.
    bounds : ndarray of shape (n_variables,)
        Each coefficient lies between 0 and its signed bound.
    tolerance : float
        The largest accepted violation of the optimality conditions.

    Returns
    -------
    coefficients : ndarray of shape (n_variables,)
    intercept : float
        NaN without convergence.
    squared_norm : float
        b'Kb.
    """
    diagonal = kernel.diagonal()[rows]
    scale = 1 / max(np.abs(diagonal).sum() / len(rows), 1.0)  # the solver's thresholds suit a diagonal near 1
    vectors, indices, scores = _allocate(len(rows), np.float64)
    vectors[_RESIDUALS] = targets
    vectors[_DIAGONAL] = scale * diagonal
    state = np.zeros((3, len(rows)))
    np.minimum(bounds / scale, 0, out=state[_LOWER])
    np.maximum(bounds / scale, 0, out=state[_UPPER])
    no_rows = state[:0]
    intercept = _run_smo(
        np.ascontiguousarray(kernel), rows, no_rows, no_rows, scale, state, tolerance, vectors, indices, scores
    )
    coefficients = scale * state[_COEFFICIENTS]
    return coefficients, intercept, float(coefficients @ (targets - vectors[_RESIDUALS]))


def fit_linear_svc_folds(
    grams: Array,
    confound_columns: Array,
    corrections: Array,
    scales: Array,
    train: Array,
    signs: Array,
    tolerance: float,
) -> tuple[Array, Array]:
    """Fit a linear C-SVC with C = 1 and balanced class weights, for every fold and contrast, in single precision.

    Parameters
    ----------
    grams : ndarray of float32, shape (n_folds, n_samples, n_samples) or (1, n_samples, n_samples)
        Of the unadjusted rows.
    confound_columns : ndarray of shape (n_confounds, n_samples)
        The intercept first.
    corrections, scales : ndarray
        From `ConfoundRegressor.compute_gram_corrections`.
    train : ndarray of bool, shape (n_folds, n_samples)
    signs : ndarray of shape (n_contrasts, n_samples)
        +1, -1, or 0 for a row that the contrast excludes.
    tolerance : float

    Returns
    -------
    coefficients : ndarray of shape (n_folds, n_contrasts, n_samples)
        Of the adjusted, unscaled rows.
    decisions : ndarray of shape (n_folds, n_contrasts, n_samples)
        NaN without convergence.
    """
    # Centring moves only the intercept, because the coefficients sum to zero.
    confounds = np.broadcast_to(confound_columns[1:], corrections[:, 1:].shape)
    left = np.concatenate([confounds, corrections[:, 1:]], axis=1)
    right = np.concatenate([corrections[:, 1:], confounds], axis=1)
    coefficients, decisions = np.zeros((2, len(signs), *train.shape))
    for contrast, contrast_signs in enumerate(signs):
        rows = np.flatnonzero(contrast_signs)
        fold_signs = train.take(rows, axis=1) * contrast_signs[rows]
        _fit_folds(
            grams,
            rows,
            np.ascontiguousarray(left),
            np.ascontiguousarray(right),
            right.take(rows, axis=2).astype(np.float32, "C"),
            scales,
            contrast_signs[rows],
            fold_signs,
            np.zeros((6, len(rows))),
            tolerance,
            *_allocate(len(rows), np.float32),
            coefficients[contrast],
            decisions[contrast],
        )
    return coefficients.transpose(1, 0, 2), decisions.transpose(1, 0, 2)


def _allocate(count: int, dtype: type) -> tuple[Array, Array, Array]:
    """Return the work arrays of `_run_smo`. `scores` is the first row of `indices`, as float32."""
    vectors: Array = np.empty((_CACHE + 2 + min(count, _MAX_CACHED_VALUES // count), count), dtype)
    indices = np.empty((2, count), np.int32)
    return vectors, indices, indices[0].view(np.float32)


@_compile
def _fit_folds(
    grams: Array,
    rows: Array,
    left: Array,
    right: Array,
    right_rows: Array,
    scales: Array,
    signs: Array,
    fold_signs: Array,
    state: Array,
    tolerance: float,
    vectors: Array,
    indices: Array,
    scores: Array,
    coefficients: Array,
    decisions: Array,
) -> None:
    """Fit one contrast in each fold, from a running mean of the previous solutions as fractions of their bounds.

    `left` and `right` hold each fold's L and R, and `right_rows` R[:, rows]. `fold_signs` is 0 outside a training set.
    """
    for fold in range(len(scales)):
        gram = grams[fold % len(grams)]
        scale = scales[fold]
        values = decisions[fold]
        intercept = _initialise_fold(fold_signs[fold], state)
        if intercept == 0:
            _apply_changes(gram, rows, left[fold], right[fold], scale, state, values)
            for i in range(len(rows)):
                diagonal = np.float64(gram[rows[i], rows[i]])
                for c in range(left.shape[1]):
                    diagonal -= left[fold, c, rows[i]] * right[fold, c, rows[i]]
                vectors[_DIAGONAL, i] = scale * diagonal
                vectors[_RESIDUALS, i] = signs[i] - values[rows[i]]
            intercept = _run_smo(
                gram, rows, left[fold], right_rows[fold], scale, state, tolerance, vectors, indices, scores
            )
            _apply_changes(gram, rows, left[fold], right[fold], scale, state, values)
            for i in range(len(rows)):
                coefficients[fold, rows[i]] = scale * state[_COEFFICIENTS, i]
                if fold_signs[fold, i] != 0:
                    state[_UPDATE_COUNT, i] = min(state[_UPDATE_COUNT, i] + 1, _WARM_START_WINDOW)
                    fraction = state[_COEFFICIENTS, i] / (state[_UPPER, i] + state[_LOWER, i])
                    state[_WARM_START, i] += (fraction - state[_WARM_START, i]) / state[_UPDATE_COUNT, i]
        for j in range(len(values)):
            values[j] += intercept


@_compile_helper
def _initialise_fold(signs: Array, state: Array) -> float:
    """Set the bounds and feasible coefficients, and return 0; or with one class only, return its sign."""
    count = len(signs)
    positive_count = 0
    negative_count = 0
    for i in range(count):
        positive_count += signs[i] > 0
        negative_count += signs[i] < 0
    if positive_count == 0 or negative_count == 0:
        return 1.0 if positive_count else -1.0
    excess = 0.0
    for i in range(count):
        state[_UPPER, i] = (positive_count + negative_count) / (2 * positive_count) if signs[i] > 0 else 0.0
        state[_LOWER, i] = -(positive_count + negative_count) / (2 * negative_count) if signs[i] < 0 else 0.0
        fraction = state[_WARM_START, i] if state[_UPDATE_COUNT, i] else 1.0  # with a weak effect, most are bounded
        fraction = 0.0 if fraction < 0.02 else 1.0 if fraction > 0.98 else fraction
        state[_COEFFICIENTS, i] = fraction * (state[_LOWER, i] + state[_UPPER, i])
        state[_APPLIED, i] = 0
        excess += state[_COEFFICIENTS, i]
    for includes_bounded in range(2):  # shift the coefficients to sum to zero, the free ones first
        limit = _LOWER if excess > 0 else _UPPER
        slack = 0.0
        for i in range(count):
            if includes_bounded or state[_LOWER, i] < state[_COEFFICIENTS, i] < state[_UPPER, i]:
                slack += state[_COEFFICIENTS, i] - state[limit, i]
        if abs(excess) < 1e-12 or slack == 0:
            continue
        shrinkage = min(excess / slack, 1.0)
        for i in range(count):
            if includes_bounded or state[_LOWER, i] < state[_COEFFICIENTS, i] < state[_UPPER, i]:
                state[_COEFFICIENTS, i] -= shrinkage * (state[_COEFFICIENTS, i] - state[limit, i])
        excess -= shrinkage * slack
    return 0.0


@_compile_helper
def _apply_changes(
    gram: Array, rows: Array, left: Array, right: Array, scale: float, state: Array, values: Array
) -> None:
    """Add s (G - R'L)[:, rows] d to `values`, for the change d of the coefficients since the previous call."""
    for c in range(len(left)):
        total = 0.0
        for i in range(len(rows)):
            total += left[c, rows[i]] * (state[_COEFFICIENTS, i] - state[_APPLIED, i])
        for j in range(len(values)):
            values[j] -= scale * total * right[c, j]
    for i in range(len(rows)):
        weight = scale * (state[_COEFFICIENTS, i] - state[_APPLIED, i])
        state[_APPLIED, i] = state[_COEFFICIENTS, i]
        if weight != 0:
            gram_row = gram[rows[i]]
            for j in range(len(values)):
                values[j] += weight * gram_row[j]


@_compile_helper
def _find_argmax(keys: Array) -> np.int32:
    """Return the last index of the maximum. Two integer reductions vectorise; a loop that tracks the index does not."""
    maximum = np.int32(-(2**31))
    index = np.int32(0)
    for j in range(len(keys)):
        maximum = max(maximum, keys[j])
    for j in range(len(keys)):
        index = max(index, np.int32(j) if keys[j] == maximum else np.int32(0))
    return index


@_compile_helper
def _load_row(source: Array, rows: Array, factors: Array, right: Array, scale: float, out: Array) -> None:
    """Compute a row of K from that of G, `source`, and that column of L, `factors`. With no `rows`, all are used."""
    real = out.dtype.type
    if len(rows):
        for j in range(len(out)):
            out[j] = real(scale) * source[np.uint32(rows[j])]
    else:
        for j in range(len(out)):
            out[j] = real(scale) * source[j]
    for c in range(len(factors)):
        factor = real(scale * factors[c])
        for j in range(len(out)):
            out[j] -= factor * right[c, j]


@_compile
def _run_smo(
    gram: Array,
    rows: Array,
    left: Array,
    right: Array,
    scale: float,
    state: Array,
    tolerance: float,
    vectors: Array,
    indices: Array,
    scores: Array,
) -> float:
    """Update the coefficients b and residuals y - Kb until no pair violates optimality; return the intercept or NaN.

    `right` is R[:, rows]. `vectors` holds the initial residuals and the diagonal of K.
    """
    count = len(rows)
    real = vectors.dtype.type
    coefficients = state[_COEFFICIENTS]
    lower = state[_LOWER]
    upper = state[_UPPER]
    residuals = vectors[_RESIDUALS]
    diagonal = vectors[_DIAGONAL]
    # The penalties exclude a coefficient at a bound from the working set, in the direction of that bound.
    upper_penalty = vectors[_UPPER_PENALTY]
    lower_penalty = vectors[_LOWER_PENALTY]
    keys = indices[0]
    slots = indices[1]  # each variable's row of `vectors`, or 0
    gathered_count = 0 if count == len(gram) else count
    for j in range(count):
        upper_penalty[j] = _BOUND_PENALTY * (coefficients[j] >= upper[j] - 1e-9)
        lower_penalty[j] = _BOUND_PENALTY * (coefficients[j] <= lower[j] + 1e-9)
        slots[j] = 0
        if rows[j] != j:
            gathered_count = count
    gathered_rows = rows[:gathered_count]
    next_slot = _CACHE
    zero = real(0)
    max_violation = real(tolerance)
    min_curvature = real(1e-6)
    for _ in range(_MAX_ITERATIONS):
        if next_slot + 2 > len(vectors):  # the cache is full
            next_slot = _CACHE
            for j in range(count):
                slots[j] = 0
        for j in range(count):
            scores[j] = residuals[j] - upper_penalty[j]
        for j in range(count):  # makes the integer order of the bit patterns equal the order of the floats
            keys[j] = keys[j] ^ ((keys[j] >> np.int32(31)) & np.int32(0x7FFFFFFF))
        i = _find_argmax(keys)
        if slots[i] == 0:
            _load_row(gram[rows[i]], gathered_rows, left[:, rows[i]], right, scale, vectors[next_slot])
            slots[i] = next_slot
            next_slot += 1
        max_residual = residuals[i] - upper_penalty[i]
        row_i = vectors[slots[i]]
        diagonal_i = diagonal[i]
        has_violation = np.int32(0)
        for j in range(count):
            slope = max(max_residual - residuals[j] - lower_penalty[j], zero)
            has_violation = max(has_violation, np.int32(slope > max_violation))
            scores[j] = slope * slope / max(diagonal_i + diagonal[j] - row_i[j] - row_i[j], min_curvature)
        if has_violation == 0:
            return _compute_intercept(vectors)
        k = _find_argmax(keys)
        if slots[k] == 0:
            _load_row(gram[rows[k]], gathered_rows, left[:, rows[k]], right, scale, vectors[next_slot])
            slots[k] = next_slot
            next_slot += 1
        step = (max_residual - residuals[k]) / max(diagonal_i + diagonal[k] - row_i[k] - row_i[k], min_curvature)
        step = min(np.float64(step), min(upper[i] - coefficients[i], coefficients[k] - lower[k]))
        coefficients[i] += step
        coefficients[k] -= step
        for j in (i, k):
            upper_penalty[j] = _BOUND_PENALTY * (coefficients[j] >= upper[j] - 1e-9)
            lower_penalty[j] = _BOUND_PENALTY * (coefficients[j] <= lower[j] + 1e-9)
        rounded_step = real(step)
        row_k = vectors[slots[k]]
        for j in range(count):
            residuals[j] -= rounded_step * (row_i[j] - row_k[j])
    return np.nan


@_compile_helper
def _compute_intercept(vectors: Array) -> float:
    """Return the mean residual of the free coefficients, or else the middle of the feasible interval."""
    free_sum = 0.0
    free_count = 0
    min_intercept = -1e30
    max_intercept = 1e30
    for j in range(vectors.shape[1]):
        residual = np.float64(vectors[_RESIDUALS, j])
        can_rise = vectors[_UPPER_PENALTY, j] == 0
        can_fall = vectors[_LOWER_PENALTY, j] == 0
        if can_rise and can_fall:
            free_sum += residual
            free_count += 1
        elif can_rise:
            min_intercept = max(min_intercept, residual)
        elif can_fall:
            max_intercept = min(max_intercept, residual)
    return free_sum / free_count if free_count else (min_intercept + max_intercept) / 2
