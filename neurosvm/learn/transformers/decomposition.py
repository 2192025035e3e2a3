"""Principal components and classical multidimensional scaling, from the Gram matrix."""

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.learn.transformers.base import GramTransformer, TransformerInput, TransformerState
from neurosvm.settings.method import Method

_DEFAULT_MDS_COMPONENTS = 2


class PCA(GramTransformer):
    """The components that explain the fraction `variance`, up to `components`."""

    title = "the principal components"

    def fit(self, training: TransformerInput, method: Method) -> TransformerState:
        """Return the principal axes as combinations of the training rows."""
        return _fit_axes(training.values, method, method.variance, method.components)


class ClassicalMDS(GramTransformer):
    """Classical scaling to `components` dimensions.

    For Euclidean distances it equals PCA, and Gower's formula for new points equals the PCA projection.
    """

    title = "a classical scaling"

    def fit(self, training: TransformerInput, method: Method) -> TransformerState:
        """Return the principal axes as combinations of the training rows."""
        return _fit_axes(training.values, method, 1, method.components or _DEFAULT_MDS_COMPONENTS)


def compute_leading_eigenpairs(
    gram: Array, variance_fraction: float = 1, max_count: int | None = None
) -> tuple[Array, Array]:
    """Compute the fewest leading eigenpairs that explain more than `variance_fraction` of the trace.

    Parameters
    ----------
    gram : ndarray of shape (n_samples, n_samples)
    variance_fraction : float
    max_count : int, optional

    Returns
    -------
    eigenvalues : ndarray of shape (n_components,)
        Descending, and above 1e-6 of the largest.
    eigenvectors : ndarray of shape (n_samples, n_components)
    """
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    eigenvalues = eigenvalues[::-1].clip(0)
    eigenvectors = eigenvectors[:, ::-1]
    required_count = np.searchsorted(eigenvalues.cumsum(), variance_fraction * eigenvalues.sum(), "right") + 1
    rank = np.sum(eigenvalues > 1e-6 * eigenvalues[0])
    count = min(required_count, rank, max_count or rank)
    return eigenvalues[:count], eigenvectors[:, :count]


def _fit_axes(gram: Array, method: Method, variance_fraction: float, max_count: int | None) -> TransformerState:
    """With kernel scaling, the components of the training rows have a mean squared length of 1."""
    eigenvalues, eigenvectors = compute_leading_eigenpairs(gram, variance_fraction, max_count)
    scale = 1 if method.no_kernel_scaling else len(gram) / (eigenvalues.sum() or 1)
    return {"axes": (eigenvectors * np.sqrt(scale / eigenvalues)).T}
