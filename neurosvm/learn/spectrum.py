"""Ridge regression in the eigenbasis of a kernel, where every penalty and every held-out row costs one sum.

The confounds are unpenalised effects. With K and y projected off them, G = (K + penalty I)^-1 and the dual coefficients
are a = G y. Holding out row i replaces G by G - g g' / G_ii, where g is its column i; no trace of the row remains.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh, lapack

from neurosvm._utils.jit import compile_kernel
from neurosvm._utils.typing import Array
from neurosvm.stats.linalg import compute_orthonormal_basis

_MIN_EIGENVALUE = 1e-6  # of the mean diagonal: a Gram matrix is summed in single precision
_LOG_PENALTY_RANGE = (-4.0, 3.0)  # decimal, relative to the mean diagonal
_GRID_POINTS = 15
_GOLDEN_STEPS = 18
_GOLDEN_RATIO = 0.6180339887498949


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The eigendecomposition of a kernel that is projected off the confounds.

    Attributes
    ----------
    eigenvalues : ndarray of shape (rank,)
        The positive ones.
    eigenvectors : ndarray of shape (n_samples, rank)
    basis : ndarray of shape (n_samples, confound_rank)
        Orthonormal columns that span the confounds.
    """

    eigenvalues: Array
    eigenvectors: Array
    basis: Array

    @classmethod
    def from_kernel(cls, kernel: Array, confounds: Array) -> "Spectrum":
        """Decompose a positive semidefinite `kernel`, given `confounds` of shape (n_samples, n_columns)."""
        basis = compute_orthonormal_basis(confounds)
        product = kernel @ basis
        product -= basis @ (basis.T @ product) / 2
        projected = kernel - np.c_[basis, product] @ np.c_[product, basis].T
        tolerance = _MIN_EIGENVALUE * max(projected.trace() / len(kernel), 1e-6 * kernel.trace() / len(kernel), 1e-300)
        # A table with few columns has a low rank, which a pivoted Cholesky factor reveals at a fraction of the cost.
        triangle, pivots, rank, _ = lapack.dpstrf(projected, tol=tolerance, lower=True)
        if 0 < 3 * rank < 2 * len(kernel):
            factor = np.tril(triangle[:, :rank])[np.argsort(pivots)]
            eigenvalues, rotation = np.linalg.eigh(factor.T @ factor)
            eigenvectors = factor @ (rotation / np.sqrt(eigenvalues.clip(tolerance)))
        else:
            eigenvalues, eigenvectors = eigh(projected, driver="evd", overwrite_a=True, check_finite=False)
        is_positive = eigenvalues > tolerance
        return cls(eigenvalues[is_positive], eigenvectors[:, is_positive], basis)

    def remove_confounds(self, values: Array) -> Array:
        """Return the residuals of `values` (n_samples,) on the confounds."""
        return values - self.basis @ (self.basis.T @ values)

    def build_terms(self, targets: Array, held_out: Array | None = None) -> "SpectralTerms":
        """Project `targets` (n_samples,), and the rows with the indices `held_out`, each of which defines a fold."""
        residuals = self.remove_confounds(targets)
        projections = residuals @ self.eigenvectors
        null_residuals = residuals - self.eigenvectors @ projections
        rank = len(self.eigenvalues)
        null_count = max(len(targets) - self.basis.shape[1] - rank, 0)
        row_squares = row_products = np.zeros((1, 0))
        if held_out is not None:
            vectors = self.eigenvectors[held_out]
            null_squares = 1 - np.square(self.basis[held_out]).sum(axis=1) - np.square(vectors).sum(axis=1)
            row_squares = np.c_[np.square(vectors), null_squares.clip(0) * bool(null_count)]
            row_products = np.c_[vectors * projections, null_residuals[held_out] * bool(null_count)]
        return SpectralTerms(
            np.r_[self.eigenvalues, 0],
            np.r_[np.ones(rank), null_count],
            np.r_[np.square(projections), null_residuals @ null_residuals * bool(null_count)],
            np.ascontiguousarray(row_products),
            np.ascontiguousarray(row_squares),
            projections,
        )


@dataclass(frozen=True, eq=False)
class SpectralTerms:
    """The coordinates u of the targets and v of each held-out row. The last eigenspace is the kernel's null space.

    Attributes
    ----------
    eigenvalues, dimensions, target_squares : ndarray of shape (rank + 1,)
        Of each eigenspace; the last is |u|^2.
    row_products, row_squares : ndarray of shape (n_folds, rank + 1), or (1, 0) if no row is held out
        u'v and |v|^2.
    projections : ndarray of shape (rank,)
        u.
    """

    eigenvalues: Array
    dimensions: Array
    target_squares: Array
    row_products: Array
    row_squares: Array
    projections: Array

    def optimise_penalties(self, mean_diagonals: Array, *, by_likelihood: bool) -> Array:
        """Estimate each fold's penalty.

        Parameters
        ----------
        mean_diagonals : ndarray of shape (n_folds,)
            Of each fold's training kernel. The penalty lies within 1e-4 and 1e3 times this.
        by_likelihood : bool
            Whether to maximise the restricted likelihood, or else to minimise the generalised cross-validation error.

        Returns
        -------
        ndarray of shape (n_folds,)
        """
        shared = np.array([self.eigenvalues, self.dimensions, self.target_squares])
        return _optimise_penalties(shared, self.row_products, self.row_squares, mean_diagonals, by_likelihood)


@compile_kernel(fastmath=True, error_model="numpy")
def _compute_loss(shared: Array, products: Array, squares: Array, penalty: float, by_likelihood: bool) -> float:
    """Return (n - k) log y'Gy - log |G|, with the amplitude profiled out, or else |Gy|^2 / tr(G)^2."""
    eigenvalues = shared[0]
    dimensions = shared[1]
    target_squares = shared[2]
    quadratic = squared_norm = trace = 0.0
    for k in range(len(eigenvalues)):
        inverse = 1 / (eigenvalues[k] + penalty)
        quadratic += target_squares[k] * inverse
        squared_norm += target_squares[k] * inverse * inverse
        trace += dimensions[k] * inverse
    diagonal = 1.0
    if len(squares):
        diagonal = coefficient = second_diagonal = second_coefficient = 0.0  # row i of G, Gy, G^2 and G^2 y
        for k in range(len(eigenvalues)):
            inverse = 1 / (eigenvalues[k] + penalty)
            diagonal += squares[k] * inverse
            coefficient += products[k] * inverse
            second_diagonal += squares[k] * inverse * inverse
            second_coefficient += products[k] * inverse * inverse
        residual = coefficient / diagonal
        quadratic -= residual * coefficient
        squared_norm += residual * (residual * second_diagonal - 2 * second_coefficient)
        trace -= second_diagonal / diagonal
    if not by_likelihood:
        return squared_norm / max(trace * trace, 1e-300)
    log_determinant = np.log(diagonal) + dimensions.sum() * np.log(penalty)
    for start in range(0, len(eigenvalues) - 1, 16):  # one logarithm for 16 factors, which cannot overflow
        product = 1.0
        for k in range(start, min(start + 16, len(eigenvalues) - 1)):
            product *= 1 + eigenvalues[k] / penalty
        log_determinant += np.log(product)
    return (dimensions.sum() - (len(squares) > 0)) * np.log(max(quadratic, 1e-300)) + log_determinant


@compile_kernel()
def _optimise_penalties(
    shared: Array, products: Array, squares: Array, mean_diagonals: Array, by_likelihood: bool
) -> Array:
    """Search a logarithmic grid, and then between the neighbours of its best point by golden section."""
    grid = np.linspace(_LOG_PENALTY_RANGE[0], _LOG_PENALTY_RANGE[1], _GRID_POINTS)
    penalties = np.empty(len(mean_diagonals))
    losses = np.empty(_GRID_POINTS)
    for fold, unit in enumerate(mean_diagonals):
        for index in range(_GRID_POINTS):
            losses[index] = _compute_loss(
                shared, products[fold], squares[fold], unit * 10 ** grid[index], by_likelihood
            )
        best = int(losses.argmin())
        near = grid[max(best - 1, 0)]
        far = grid[min(best + 1, _GRID_POINTS - 1)]
        inner = far + _GOLDEN_RATIO * (near - far)
        inner_loss = _compute_loss(shared, products[fold], squares[fold], unit * 10**inner, by_likelihood)
        for _ in range(_GOLDEN_STEPS):
            trial = near + _GOLDEN_RATIO * (far - near)
            loss = _compute_loss(shared, products[fold], squares[fold], unit * 10**trial, by_likelihood)
            if loss < inner_loss:
                near = inner
                inner = trial
                inner_loss = loss
            else:
                far = near
                near = trial
        penalties[fold] = unit * 10**inner
    return penalties
