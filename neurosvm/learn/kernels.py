"""Kernel functions, with kernlab's formulas. `gamma` is its sigma or scale, and `offset` is e1071's coef0."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from neurosvm._utils.typing import Array
from neurosvm.errors import FitError, InputError
from neurosvm.settings.method import KERNELS, Candidate

MAX_ELEMENTWISE_FEATURES = 2000
NEGATIVE_SQUARED_DISTANCE = "nearness"  # a similarity for distance-based learners; saved models store this name
_MAX_KERNEL_VALUE = 1e30


def kernel_matrix(a: Array, b: Array, kernel: str | Callable[..., Any] = "linear", **parameters: float) -> Array:
    """Compute the kernel between each row of `a` and each row of `b`.

    Parameters
    ----------
    a : array-like of shape (n_a, n_features)
    b : array-like of shape (n_b, n_features)
    kernel : str or callable
        A key of `neurosvm.settings.method.KERNELS`, or a function of `a` and `b` that returns the matrix.
    **parameters : float
        `gamma`, `offset`, `degree` or `order`, in place of the kernel's defaults.

    Returns
    -------
    ndarray of shape (n_a, n_b)

    Raises
    ------
    InputError
        If the kernel is unknown, has too many features, or overflows.
    """
    a, b = np.atleast_2d(np.asarray(a, float), np.asarray(b, float))
    defaults = KERNELS.get(kernel, {}) if isinstance(kernel, str) else {}
    candidate: Candidate = {"kernel": kernel, **defaults, **parameters}
    if not requires_feature_rows(candidate):
        return compute_kernel_from_products(
            a @ b.T, np.einsum("ij,ij->i", a, a), np.einsum("ij,ij->i", b, b), candidate
        )
    if callable(kernel):
        values = np.asarray(kernel(a, b), float)
        if values.shape != (len(a), len(b)):
            raise InputError("a kernel must take two matrices of rows, and return a value for each pair of rows")
        return _check_overflow(values)
    if a.shape[1] > MAX_ELEMENTWISE_FEATURES:
        raise InputError(
            f"the {kernel} kernel takes up to {MAX_ELEMENTWISE_FEATURES:,} features, and has {a.shape[1]:,}; "
            "add `reduce` pca, or use a smaller mask"
        )
    with np.errstate(over="ignore", invalid="ignore"):
        if kernel == "anova":
            sums = np.array([np.exp(-candidate["gamma"] * (row - b) ** 2).sum(axis=1) for row in a])
            return _check_overflow(sums ** candidate["degree"])
        return _check_overflow(np.array([_compute_spline_factors(row, b).prod(axis=1) for row in a]))


def requires_feature_rows(candidate: Candidate) -> bool:
    """Return whether the kernel needs more than inner products, so that its cost grows with the feature count."""
    return callable(candidate["kernel"]) or candidate["kernel"] in ("anova", "spline")


def compute_kernel_from_products(
    products: Array, a_squared_norms: Array, b_squared_norms: Array, candidate: Candidate
) -> Array:
    """Compute a kernel for which `requires_feature_rows` is false.

    Parameters
    ----------
    products : ndarray of shape (n_a, n_b)
        The inner products of two sets of rows.
    a_squared_norms : ndarray of shape (n_a,)
    b_squared_norms : ndarray of shape (n_b,)
    candidate : dict
        The kernel and its parameters.

    Returns
    -------
    ndarray of shape (n_a, n_b)
    """
    kernel = candidate["kernel"]
    gamma = candidate.get("gamma", 1)
    if kernel == "linear":
        return products
    if kernel == "polynomial":
        with np.errstate(over="ignore"):
            return _check_overflow((gamma * products + candidate["offset"]) ** int(candidate["degree"]))
    if kernel == "sigmoid":
        return np.tanh(gamma * products + candidate["offset"])
    squared_distances = np.maximum(a_squared_norms[:, None] + b_squared_norms - 2 * products, 0)
    if kernel == NEGATIVE_SQUARED_DISTANCE:
        return -squared_distances
    if kernel == "rbf":
        return np.exp(-gamma * squared_distances)
    if kernel == "laplace":
        return np.exp(-gamma * np.sqrt(squared_distances))
    if kernel == "bessel":  # J_v(r) / r^v over its value at zero, which is this hypergeometric function
        base = special.hyp0f1(candidate["order"] + 1.0, -(gamma**2) * squared_distances / 4)
        return base ** int(candidate["degree"])
    raise InputError(f"the kernel must be one of {', '.join(KERNELS)}")


def _compute_spline_factors(x: Array, y: Array) -> Array:
    minimum = np.minimum(x, y)
    return 1 + x * y * (1 + minimum) - (x + y) / 2 * minimum**2 + minimum**3 / 3


def _check_overflow(values: Array) -> Array:
    if not np.abs(values).max(initial=0) < _MAX_KERNEL_VALUE:
        raise FitError("the kernel's values overflow; standardise the features, or use fewer or a lower `degree`")
    return values
