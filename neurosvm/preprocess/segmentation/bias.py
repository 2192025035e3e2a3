"""Smooth fields, such as a bias field, fitted to weighted voxel values."""

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.images import smooth_array

_BENDING_PENALTY = 8e-6  # relative to the sum of the weights


def fit_smooth_field(values: Array, weight: Array, order: int) -> Array:
    """Fit a discrete cosine basis by weighted least squares, with a bending energy penalty.

    Parameters
    ----------
    values, weight : ndarray of shape (x, y, z)
    order : int
        Number of basis functions along each axis.

    Returns
    -------
    ndarray of shape (x, y, z)
        The fitted field, in float32.
    """
    bases = [
        np.cos(np.pi * np.outer((np.arange(length) + 0.5) / length, np.arange(order))).astype(np.float32)
        for length in values.shape
    ]
    basis_products = [(basis[:, :, None] * basis[:, None]).reshape(len(basis), -1) for basis in bases]
    normal_tensor = _contract_axes(weight, basis_products).reshape((order,) * 6)
    normal_matrix = normal_tensor.transpose(0, 2, 4, 1, 3, 5).reshape(order**3, -1)
    bending_energy = (np.indices((order,) * 3) ** 2).sum(axis=0).ravel() ** 2
    penalty = np.diag(_BENDING_PENALTY * normal_matrix[0, 0] * bending_energy + 1e-9)
    coefficients = np.linalg.solve(normal_matrix + penalty, _contract_axes(weight * values, bases).ravel())
    return _contract_axes(coefficients.reshape((order,) * 3), [basis.T for basis in bases])


def compute_local_mean(
    values: Array, weight: Array, sigma_voxels: float | Array, prior_mean: float, prior_weight: float
) -> Array:
    """Compute a Gaussian-weighted local mean that is shrunk towards a prior.

    Parameters
    ----------
    values, weight : ndarray of shape (x, y, z)
    sigma_voxels : float or ndarray of shape (3,)
    prior_mean : float
        The limit of the result where the smoothed `weight` is much less than `prior_weight`.
    prior_weight : float

    Returns
    -------
    ndarray of shape (x, y, z)
    """
    weighted_sum = smooth_array(values * weight, sigma_voxels) + prior_weight * prior_mean
    return weighted_sum / (smooth_array(weight, sigma_voxels) + prior_weight)


def _contract_axes(array: Array, matrices: list[Array]) -> Array:
    """Contract each axis of `array` with the rows of the corresponding matrix, in float32."""
    array = array.astype(np.float32, copy=False)
    for matrix in matrices:
        array = np.tensordot(array, matrix, (0, 0))
    return array
