"""The partition of a design matrix into the effect that a contrast tests and the null model."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import null_space

from neurosvm._utils.typing import Array
from neurosvm.errors import InputError
from neurosvm.stats.linalg import compute_orthonormal_basis
from neurosvm.vbm.specification import Contrast, DesignMatrix


@dataclass(frozen=True, eq=False)
class DesignPartition:
    """Two mutually orthogonal orthonormal bases, which together span the design matrix.

    Attributes
    ----------
    nuisance_basis : ndarray of shape (n_units, nuisance_rank)
        The null model.
    effect_basis : ndarray of shape (n_units, n_contrasts)
        The tested effect. A single column has the sign of the contrast.
    effect_norm : float
        The norm of the tested regressors, after the null model is projected out. For a t contrast, the estimate
        is `effect_basis.T @ data / effect_norm`.
    """

    nuisance_basis: Array
    effect_basis: Array
    effect_norm: float


def partition_design(design_matrix: DesignMatrix, contrast: Contrast) -> DesignPartition:
    """Split X into X pinv(C), whose coefficients the contrast C tests, and the null model X null_space(C).

    Parameters
    ----------
    design_matrix : DesignMatrix
        X, of shape (n_units, n_columns).
    contrast : Contrast
        C, of shape (n_contrasts, n_columns).

    Returns
    -------
    DesignPartition
        Orthonormal bases of the two parts.

    Raises
    ------
    InputError
        If the contrast is not estimable, or leaves no residual.
    """
    regressors = np.asarray(design_matrix.values, float)
    weights = np.atleast_2d(contrast.weights)
    is_tested = weights.any(axis=0)
    if np.array_equal(weights[:, is_tested], np.eye(len(weights))):
        # The contrast only selects columns, so the partition needs no arithmetic and has no rounding error.
        tested = regressors.compress(is_tested, axis=1)
        nuisance = regressors.compress(~is_tested, axis=1)
    else:
        tested = regressors @ np.linalg.pinv(weights)
        nuisance = regressors @ null_space(weights)

    nuisance_basis = compute_orthonormal_basis(nuisance)
    original_norms = np.linalg.norm(tested, axis=0)
    tested -= nuisance_basis @ (nuisance_basis.T @ tested)
    effect_norm = float(np.linalg.norm(tested))
    effect_basis = compute_orthonormal_basis(tested / np.maximum(original_norms, 1e-30))
    if effect_basis.shape[1] < np.linalg.matrix_rank(weights):
        raise InputError(
            f"the contrast '{contrast.name}' is not estimable: it is wholly confounded with the model's other terms"
        )
    if nuisance_basis.shape[1] + effect_basis.shape[1] >= len(regressors):
        raise InputError(f"too few subjects are left to estimate a variance for '{contrast.name}'")
    return DesignPartition(nuisance_basis, tested / effect_norm if len(weights) == 1 else effect_basis, effect_norm)


def normalise_residuals(values: Array, nuisance_basis: Array, magnitudes: Array) -> Array:
    """Regress the null model out of some voxels, and scale their residuals to norm 1.

    Parameters
    ----------
    values : ndarray of shape (n_units, n_voxels)
        Float64 responses, which are overwritten.
    nuisance_basis : ndarray of shape (n_units, nuisance_rank)
        Orthonormal columns.
    magnitudes : ndarray of shape (n_voxels,)
        A voxel whose residuals have a norm under 1e-6 of this gets zeros.

    Returns
    -------
    ndarray of shape (n_units, n_voxels)
    """
    values -= np.matmul(nuisance_basis, nuisance_basis.T @ values, out=np.empty_like(values))
    norms = np.sqrt(np.einsum("ij,ij->j", values, values))
    has_variance = norms > 1e-6 * magnitudes
    values *= has_variance / np.where(has_variance, norms, 1)
    return values
