"""Centring and confound regression, fitted on each fold's training rows without the labels."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from neurosvm._utils.typing import Array

_MIN_EIGENVALUE = 1e-8
_MIN_TRACE_FRACTION = 1e-7


@dataclass(frozen=True, eq=False)
class ConfoundRegressor:
    """Least-squares confound regression for a batch of folds.

    In fold f, data X become the adjusted data ``X - confounds @ operators[f] @ X``. The operator does not depend on
    X, so it also applies to a Gram matrix. Every model has this step, so it is not in the registry.

    Attributes
    ----------
    confounds : ndarray of shape (n_samples, n_confounds)
        The matrix Z, with the intercept first.
    operators : ndarray of shape (n_folds, n_confounds, n_samples)
        Maps data to regression coefficients. It is zero outside the training rows.
    whitening : ndarray of shape (n_folds, n_confounds, n_confounds)
        W, such that W'W is the pseudo-inverse of the training rows' Z'Z.
    """

    acts_on_gram: ClassVar[bool] = True
    is_supervised: ClassVar[bool] = False

    confounds: Array
    operators: Array
    whitening: Array

    @classmethod
    def fit(cls, confounds: Array, train: Array) -> "ConfoundRegressor":
        """Compute the minimum-norm fit after centring, in which an unseen site has the mean site effect.

        Parameters
        ----------
        confounds : ndarray of shape (n_samples, n_confounds)
        train : ndarray of bool, shape (n_folds, n_samples)

        Returns
        -------
        ConfoundRegressor
        """
        train = train.astype(float)
        covariates = confounds[:, 1:]
        covariate_count = covariates.shape[1]
        row_counts = train.sum(axis=1)
        means = train @ covariates / row_counts[:, None]
        outer_products = (covariates[:, :, None] * covariates[:, None]).reshape(len(confounds), -1)
        moments = (train @ outer_products).reshape(len(train), covariate_count, covariate_count)
        scatter = moments - row_counts[:, None, None] * means[:, :, None] * means[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(scatter)
        inverse_roots = np.where(eigenvalues > _MIN_EIGENVALUE, np.maximum(eigenvalues, _MIN_EIGENVALUE) ** -0.5, 0)
        covariate_whitening = eigenvectors.transpose(0, 2, 1) * inverse_roots[..., None]
        whitening = np.zeros((len(train), covariate_count + 1, covariate_count + 1))
        whitening[:, 0, 0] = row_counts**-0.5
        whitening[:, 1:, 1:] = covariate_whitening
        whitening[:, 1:, :1] = -covariate_whitening @ means[..., None]
        operators = (whitening.transpose(0, 2, 1) @ whitening @ confounds.T) * train[:, None]
        return cls(confounds, operators, whitening)

    def select_fold(self, fold: int) -> "ConfoundRegressor":
        """Return the regressor of the fold with index `fold`, as a batch of one."""
        return ConfoundRegressor(self.confounds, self.operators[fold : fold + 1], self.whitening[fold : fold + 1])

    def recentre(self, mask: Array) -> "ConfoundRegressor":
        """Return the same slopes, with each fold's origin at the mean of its rows in `mask` (n_folds, n_samples)."""
        operators = self.operators.copy()
        operators[:, 0] += self.to_raw_coefficients(mask / mask.sum(axis=1, keepdims=True))
        return ConfoundRegressor(self.confounds, operators, self.whitening)

    def transform(self, values: Array) -> Array:
        """Return each fold's residuals of `values` (n_samples,), with shape (n_folds, n_samples)."""
        return values - (self.operators @ values) @ self.confounds.T

    def transform_gram(self, gram: Array, train: Array) -> tuple[Array, float]:
        """Compute the Gram matrix of the adjusted rows, for a batch of one fold.

        Parameters
        ----------
        gram : ndarray of shape (n_samples, n_samples)
            Of the unadjusted rows.
        train : ndarray of bool, shape (n_samples,)

        Returns
        -------
        adjusted : ndarray of shape (n_samples, n_samples)
            Scaled to a mean training diagonal of 1.
        scale : float
            The factor of that scaling; 0 if the confounds explain the data.
        """
        (correction,), (scale,) = self.compute_gram_corrections(gram[None], train[None])
        adjusted = np.concatenate([self.confounds.T, correction]).T @ np.concatenate([correction, self.confounds.T])
        np.subtract(gram, adjusted, out=adjusted)
        adjusted *= scale
        return adjusted, float(scale)

    def transform_rows_to_gram(self, rows: Array, train: Array) -> tuple[Array, float]:
        """Compute `transform_gram` for `train` from a few float64 columns `rows`, without their own Gram matrix."""
        adjusted = rows - self.confounds @ (self.operators[0] @ rows)
        trace, raw_trace = np.square(adjusted[train]).sum(), np.square(rows[train]).sum()
        scale = float(train.sum() / trace) if trace > _MIN_TRACE_FRACTION * raw_trace else 0.0
        return (scale * adjusted) @ adjusted.T, scale

    def compute_gram_corrections(self, grams: Array, train: Array) -> tuple[Array, Array]:
        """Express each fold's adjusted Gram matrix, s (I - Z P) G (I - Z P)', as s (G - Z M - M'Z').

        Parameters
        ----------
        grams : ndarray of shape (n_folds, n_samples, n_samples) or (1, n_samples, n_samples)
            G.
        train : ndarray of bool, shape (n_folds, n_samples)

        Returns
        -------
        corrections : ndarray of shape (n_folds, n_confounds, n_samples)
            M = P G - (P G P') Z' / 2, where P is `operators`.
        scales : ndarray of shape (n_folds,)
            The factor s that gives a mean training diagonal of 1; 0 if the confounds explain the data.
        """
        operators = self.operators
        columns = self.confounds.T
        products = operators.astype(grams.dtype, copy=False).reshape(len(grams), -1, train.shape[1]) @ grams
        products = products.reshape(operators.shape)
        corrections = products - products @ operators.transpose(0, 2, 1) @ columns / 2
        raw_traces = (grams.diagonal(axis1=1, axis2=2) * train).sum(axis=1, dtype=float)
        traces = raw_traces - 2 * ((corrections * columns).sum(axis=1) * train).sum(axis=1)
        min_fraction = max(_MIN_TRACE_FRACTION, 8 * np.finfo(grams.dtype).eps)
        return corrections, train.sum(axis=1) / np.where(traces > min_fraction * raw_traces, traces, np.inf)

    def to_raw_coefficients(self, coefficients: Array) -> Array:
        """Convert coefficients (n_folds, n_samples) of the adjusted rows to coefficients of the unadjusted rows."""
        return coefficients - np.einsum("fc,fcr->fr", coefficients @ self.confounds, self.operators)
