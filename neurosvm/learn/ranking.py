"""Rank features by t or CAT scores, and threshold the ranking."""

import numpy as np
from scipy import optimize, special

from neurosvm._utils.typing import Array
from neurosvm.errors import require_finite
from neurosvm.vbm.inference import adjust_fdr

_MIN_EMPIRICAL_NULL_SCORES = 200
_NULL_FRACTION = 0.75  # of the scores, the smallest, to which the null distribution is fitted


def compute_t_scores(values: Array, indicators: Array) -> tuple[Array, Array]:
    """Test the correlation of each indicator with each column.

    Parameters
    ----------
    values : ndarray of shape (n_samples, n_features)
        Centred columns.
    indicators : ndarray of shape (n_tests, n_samples)

    Returns
    -------
    t, p : ndarray of shape (n_tests, n_features)
        Student's t, and its two-sided p-value.
    """
    centred = (indicators - indicators.mean(axis=1, keepdims=True)).astype(values.dtype)
    norms = np.outer(np.linalg.norm(centred, axis=1), np.sqrt(np.einsum("ij,ij->j", values, values)))
    r = (centred @ values / np.where(norms > 0, norms, 1)).astype(float)
    df = max(len(values) - 2, 1)
    t = r * np.sqrt(df / np.maximum(1 - r**2, 1e-12))
    return t, 2 * special.stdtr(df, -np.abs(t))


def cat_scores(values: Array, labels: Array) -> Array:
    """Compute shrinkage correlation-adjusted t-scores of each class against the pooled mean.

    After Zuber and Strimmer (2009) and Ahdesmaki and Strimmer (2010): class frequencies, variances and correlations
    are each shrunk by their James-Stein intensity. The correlation matrix is a low-rank term plus a multiple of the
    identity, so its inverse square root needs only the smaller of the two Gram matrices.

    Parameters
    ----------
    values : ndarray of float, shape (n_samples, n_features)
    labels : ndarray of shape (n_samples,)

    Returns
    -------
    ndarray of shape (n_classes, n_features)
        The classes are in the order of ``np.unique(labels)``.
    """
    require_finite(values, "values")
    _, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    row_count = len(codes)
    class_count = len(counts)
    frequencies = counts / row_count
    shrinkage = _compute_shrinkage(
        (frequencies * (1 - frequencies)).sum(), ((frequencies - 1 / class_count) ** 2).sum(), row_count
    )
    frequencies = shrinkage / class_count + (1 - shrinkage) * frequencies
    means = ((codes == np.arange(class_count)[:, None]) / counts[:, None]).astype(values.dtype) @ values

    residuals = np.empty_like(values)
    second_moments, fourth_moments = np.zeros((2, values.shape[1]), values.dtype)
    scale = np.abs(values[:8]).max() or 1  # keeps fourth powers within single precision
    for residual_row, row, code in zip(residuals, values, codes, strict=True):
        np.subtract(row, means[code], out=residual_row)
        squares = (residual_row / scale) ** 2
        second_moments += squares
        fourth_moments += squares * squares
    second_moments = second_moments.astype(float) * float(scale) ** 2 / row_count
    fourth_moments = fourth_moments.astype(float) * float(scale) ** 4 / row_count

    median = np.median(second_moments)
    shrinkage = _compute_shrinkage(
        (fourth_moments - second_moments**2).sum(), ((second_moments - median) ** 2).sum(), row_count
    )
    variances = (shrinkage * median + (1 - shrinkage) * second_moments) * row_count / max(row_count - class_count, 1)
    standard_errors = np.sqrt(np.outer((1 - frequencies) / frequencies / row_count, variances))
    t = (means - frequencies @ means) / np.where(standard_errors > 0, standard_errors, np.inf)
    return _decorrelate_scores(t, residuals, second_moments, fourth_moments)


def compute_null_p_values(scores: Array) -> Array:
    """Compute two-sided p-values under a normal null distribution.

    Parameters
    ----------
    scores : ndarray of shape (n_features,)
        With 200 or more, the null's standard deviation is fitted to the smallest 75%; otherwise it is 1.

    Returns
    -------
    ndarray of shape (n_features,)
    """
    magnitudes = np.abs(scores)
    deviation = _fit_null_deviation(magnitudes) if len(magnitudes) >= _MIN_EMPIRICAL_NULL_SCORES else 1.0
    return special.erfc(magnitudes / deviation * 0.5**0.5)


def compute_local_fdr(p_values: Array) -> Array:
    """Compute local false discovery rates: the null fraction over Grenander's decreasing density estimate.

    Parameters
    ----------
    p_values : ndarray of shape (n_features,)

    Returns
    -------
    ndarray of shape (n_features,)
    """
    distinct, indices, counts = np.unique(p_values, return_inverse=True, return_counts=True)
    null_fraction = min(1, max(float(np.mean(p_values > 1 - _NULL_FRACTION)), 1 / len(p_values)) / _NULL_FRACTION)
    # Null p-values are uniform, which bounds the distribution function on both sides.
    cdf = np.clip(counts.cumsum() / len(p_values), null_fraction * distinct, 1 - null_fraction * (1 - distinct))
    widths = np.maximum(np.diff(distinct, prepend=0, append=1), 1e-300)
    density = optimize.isotonic_regression(np.diff(cdf, prepend=0, append=1) / widths, weights=widths, increasing=False)
    return (null_fraction / np.maximum(density.x[:-1], null_fraction))[indices]


def apply_cut(p_values: Array, cut: str, level: float) -> Array:
    """Threshold p-values.

    Parameters
    ----------
    p_values : ndarray of shape (n_features,)
    cut : {"p", "fdr", "fwe", "fndr", "top"}
        "top" keeps no feature, so that the caller's minimum count decides.
    level : float

    Returns
    -------
    ndarray of bool, shape (n_features,)
    """
    if cut == "fndr":
        return compute_local_fdr(p_values) < level
    if cut == "fdr":
        return adjust_fdr(p_values) <= level
    return p_values < {"p": level, "fwe": level / len(p_values), "top": 0}[cut]


def _decorrelate_scores(t: Array, residuals: Array, second_moments: Array, fourth_moments: Array) -> Array:
    """Multiply `t` by the inverse square root of the shrunk correlation matrix. `residuals` is overwritten."""
    row_count, column_count = residuals.shape
    varies = second_moments > 0
    inverse_variances = np.where(varies, (row_count - 1) / row_count, 0) / np.where(varies, second_moments, 1)
    residuals *= np.sqrt(inverse_variances).astype(residuals.dtype)
    is_wide = column_count > row_count
    gram = (residuals @ residuals.T if is_wide else residuals.T @ residuals).astype(float)
    row_squares = gram.diagonal() if is_wide else np.einsum("ij,ij->i", residuals, residuals, dtype=float)
    # Both are sums over pairs of distinct columns.
    squared_correlations = (gram**2).sum() / row_count**2 - varies.sum() * ((row_count - 1) / row_count) ** 2
    squared_products = (row_squares**2).mean() - (fourth_moments * inverse_variances**2).sum()
    shrinkage = 1.0
    if varies.sum() > 1:
        shrinkage = _compute_shrinkage(squared_products - squared_correlations, squared_correlations, row_count)
        shrinkage = max(shrinkage, 1e-6)
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    eigenvalues = np.maximum(eigenvalues, 1e-9)
    damping = 1 - (1 + (1 - shrinkage) / shrinkage * eigenvalues / (row_count - 1)) ** -0.5
    if is_wide:
        correlated = (t.astype(residuals.dtype) @ residuals.T @ eigenvectors * damping / eigenvalues) @ eigenvectors.T
        correlated = correlated.astype(residuals.dtype) @ residuals
    else:
        correlated = (t @ eigenvectors * damping) @ eigenvectors.T
    return np.where(varies, (t - correlated) / np.sqrt(shrinkage), t)


def _fit_null_deviation(magnitudes: Array) -> float:
    """Fit a truncated normal distribution to the smallest `magnitudes` by maximum likelihood."""
    cutoff = np.quantile(magnitudes, _NULL_FRACTION)
    if not cutoff > 0:
        return 1.0
    mean_square = np.mean((magnitudes[magnitudes <= cutoff] / cutoff) ** 2)

    def compute_negative_log_likelihood(ratio: float) -> float:  # `ratio` is the deviation over the cutoff
        return np.log(ratio * special.erf(0.5**0.5 / ratio)) + mean_square / (2 * ratio**2)

    max_ratio = 1 / special.ndtri(0.5 + _NULL_FRACTION / 2)  # a wider null would imply more scores than there are
    return cutoff * optimize.minimize_scalar(compute_negative_log_likelihood, bounds=(0.05, max_ratio)).x


def _compute_shrinkage(variance: float, squared_distance: float, row_count: int) -> float:
    """Compute the James-Stein intensity from the estimates' variance and squared distance to the shrinkage target."""
    return float(np.clip(variance / squared_distance / (row_count - 1), 0, 1)) if squared_distance > 0 else 1
