"""Linear algebra for rank-deficient designs."""

import numpy as np

from neurosvm._utils.typing import Array

_RANK_TOLERANCE = 1e-6


def compute_orthonormal_basis(columns: Array) -> Array:
    """Compute an orthonormal basis of the column space.

    Parameters
    ----------
    columns : ndarray of shape (n_rows, n_columns)
        Columns of similar scale. Singular values under 1e-6, or 1e-6 of the largest, count as zero.

    Returns
    -------
    ndarray of shape (n_rows, rank)
        The left singular vectors.
    """
    left_vectors, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return left_vectors[:, singular_values > _RANK_TOLERANCE * max(singular_values.max(initial=0), 1)]
