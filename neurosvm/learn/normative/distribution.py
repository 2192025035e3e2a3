"""Each feature's distribution in the reference sample: a linear mean and a log-linear variance.

A new row's residual over its predictive SD has Student's distribution (Crawford and Garthwaite, 2006). Its z-score is
the normal deviate with the same tail probability.
"""

from dataclasses import dataclass

import numpy as np

from neurosvm._utils.threads import map_threads
from neurosvm._utils.typing import Array
from neurosvm.errors import InputError
from neurosvm.learn.normative.basis import Basis, Columns, select_rows
from neurosvm.matrix import FeatureMatrix
from neurosvm.vbm.normative_design import NormativeDesign

MIN_RESIDUAL_DF = 4
# With more rows at its minimum, as for a structure that most people lack, a feature has no meaningful z-score.
_MAX_FLOOR_FRACTION = 0.25
_TILE_VALUES = 2**17
_POOLED_FEATURES = 2000  # from which the variance model that all features share is estimated
_SCORING_STEPS = 4
_NORMAL_DISPERSION = 2.0  # the variance of a squared standard normal value
_MIN_LOG_LIKELIHOOD_GAIN = 2.0  # for which a feature is modelled by its logarithm


@dataclass(frozen=True, eq=False)
class Distribution:
    """The fitted model of every feature.

    Attributes
    ----------
    basis : Basis
    whitening : ndarray of shape (rank, n_regressors)
        W, such that W'W is the pseudo-inverse of the reference rows' X'X.
    df : int
        The residual degrees of freedom, counted in subjects.
    coefficients : ndarray of shape (n_regressors, n_features)
    deviations : ndarray of shape (n_features,)
        The residual SD at the mean covariates; 0 for a feature that is not modelled.
    variance_coefficients : ndarray of shape (n_variance_regressors, n_features)
    is_logarithmic : ndarray of bool, shape (n_features,)
        Whether the model is of the feature's logarithm.
    """

    basis: Basis
    whitening: Array
    df: int
    coefficients: Array
    deviations: Array
    variance_coefficients: Array
    is_logarithmic: Array

    @classmethod
    def fit(
        cls, data: Array | FeatureMatrix, design: NormativeDesign, rows: Array, *, allow_logarithm: bool
    ) -> "Distribution":
        """Fit the model.

        Parameters
        ----------
        data : ndarray or FeatureMatrix of shape (n_samples, n_features)
        design : NormativeDesign
        rows : ndarray of int
            The training rows.
        allow_logarithm : bool
            Whether a positive feature that is clearly closer to lognormal is modelled so.

        Returns
        -------
        Distribution
        """
        basis, whitening, df = fit_regressors(design, rows)
        columns = select_rows(design.encode_columns(), rows)
        orthonormal = basis.encode_mean(columns, len(rows)) @ whitening.T
        complements = 1 - np.square(orthonormal).sum(axis=1, keepdims=True)
        is_informative = complements[:, 0] > 1e-6  # the only row of a site has no residual
        complements = complements[is_informative].astype(np.float32)
        variance_regressors = basis.encode_variance(columns, len(rows))[is_informative].astype(np.float32)

        def fit_means(selection: slice) -> tuple[Array, Array, Array]:
            values = FeatureMatrix(data).read(selection)[rows].astype(float, "C")
            is_logarithmic = (
                _prefer_logarithm(values, orthonormal) if allow_logarithm else np.zeros(values.shape[1], bool)
            )
            is_continuous = np.mean(values == values.min(axis=0), axis=0) <= _MAX_FLOOR_FRACTION
            values[:, is_logarithmic] = np.log(values[:, is_logarithmic])
            projections = orthonormal.T @ values
            squares = np.square((values - orthonormal @ projections)[is_informative])
            squares *= is_continuous & (squares.mean(axis=0) > 1e-12 * np.square(values[0]))  # rounding error
            return whitening.T @ projections, squares, is_logarithmic

        pooled = _normalise(fit_means(slice(None, None, -(-data.shape[1] // _POOLED_FEATURES)))[1] / complements)
        pooled = _normalise(pooled.mean(axis=1, keepdims=True))
        origin = np.zeros((variance_regressors.shape[1], 1), np.float32)
        shared = _fit_log_variance(pooled, variance_regressors, origin, max(float(pooled.var()), 0.01))

        def fit_tile(selection: slice) -> tuple[Array, ...]:
            coefficients, squares, is_logarithmic = fit_means(selection)
            ratios = _normalise(squares / complements)
            slopes = _fit_log_variance(ratios, variance_regressors, shared, _NORMAL_DISPERSION)
            variances = (squares * np.exp(-variance_regressors @ slopes)).sum(axis=0) / complements.sum()
            return coefficients.astype(np.float32), np.sqrt(variances).astype(np.float32), slopes, is_logarithmic

        parts = zip(*map_threads(fit_tile, _list_tiles(len(rows), data.shape[1])), strict=True)
        return cls(basis, whitening, df, *map(np.hstack, parts))

    def is_estimable(self, columns: Columns, row_count: int) -> Array:
        """Return whether the reference rows determine the mean of each of the `row_count` rows in `columns`."""
        regressors = self.basis.encode_mean(columns, row_count)
        directions = self.whitening / np.linalg.norm(self.whitening, axis=1, keepdims=True)
        return np.abs(regressors - regressors @ directions.T @ directions).max(axis=1) < 1e-5

    def compute_z(self, data: Array, columns: Columns) -> Array:
        """Score `data` (n_samples, n_features) at the covariates `columns`; NaN where that is undefined."""
        return np.ascontiguousarray(self.score_matrix(FeatureMatrix(data), columns))

    def score_matrix(self, data: FeatureMatrix, columns: Columns) -> FeatureMatrix:
        """As `compute_z` of `data` and `columns`, computed as its columns are read."""
        regressors = self._encode(columns, len(data))
        is_estimable = self.is_estimable(columns, len(data))[:, None]

        def score_tile(tile: Array, selection: slice | Array) -> Array:
            values = tile.astype(float, "C")
            is_logarithmic = self.is_logarithmic[selection]
            values[:, is_logarithmic] = np.log(values[:, is_logarithmic].clip(1e-12))
            means, deviations = self._compute_moments(*regressors, selection)
            return convert_t_to_z(
                (values - means) / np.where((deviations > 0) & is_estimable, deviations, np.nan), self.df
            )

        return data.transform(score_tile)

    def compute_values(self, z: Array, columns: Columns, feature: int) -> Array:
        """Return the values of `feature` that have the scores `z` (n_samples, n_scores) at the covariates `columns`."""
        means, deviations = self._compute_moments(*self._encode(columns, len(z)), slice(feature, feature + 1))
        values = means + deviations * convert_z_to_t(z, self.df)
        return np.exp(values) if self.is_logarithmic[feature] else values

    def _encode(self, columns: Columns, row_count: int) -> tuple[Array, Array]:
        return self.basis.encode_mean(columns, row_count), self.basis.encode_variance(columns, row_count)

    def _compute_moments(
        self, regressors: Array, variance_regressors: Array, selection: slice | Array
    ) -> tuple[Array, Array]:
        """Return the predictive mean and scale, which includes the uncertainty of that mean."""
        inflations = np.sqrt(1 + np.square(regressors @ self.whitening.T).sum(axis=1, keepdims=True))
        scales = np.exp(variance_regressors @ self.variance_coefficients[:, selection] / 2)
        return regressors @ self.coefficients[:, selection], self.deviations[selection] * scales * inflations


def fit_regressors(design: NormativeDesign, rows: Array) -> tuple[Basis, Array, int]:
    """Return the basis, whitening and df of `design` on `rows`, or raise `InputError` if they are too few."""
    basis = Basis.fit(design, rows)
    regressors = basis.encode_mean(select_rows(design.encode_columns(), rows), len(rows))
    _, singular_values, directions = np.linalg.svd(regressors, full_matrices=False)
    rank = int(np.sum(singular_values > 1e-8 * singular_values[0]))
    df = len(np.unique(design.subjects[rows])) - rank
    if df < MIN_RESIDUAL_DF:
        raise InputError(
            f"the normative model {design.formula} has {rank} parameters, and needs {MIN_RESIDUAL_DF - df} more "
            "reference subject(s); give a smaller `formula`"
        )
    return basis, directions[:rank] / singular_values[:rank, None], df


def convert_t_to_z(t: Array, df: int) -> Array:
    """Approximate the normal deviates of Student's `t` with `df`, by Bailey's (1980) transformation."""
    return np.sign(t) * (8 * df + 1) / (8 * df + 9) * np.sqrt((df + 19 / 12) * np.log1p(np.square(t) / (df + 1 / 12)))


def convert_z_to_t(z: Array, df: int) -> Array:
    """Invert `convert_t_to_z` for `z` and `df`."""
    return np.sign(z) * np.sqrt((df + 1 / 12) * np.expm1(np.square(z * (8 * df + 9) / (8 * df + 1)) / (df + 19 / 12)))


def _list_tiles(row_count: int, column_count: int) -> list[slice]:
    width = max(_TILE_VALUES // max(row_count, 1), 64)
    return [slice(start, start + width) for start in range(0, column_count, width)]


def _normalise(squares: Array) -> Array:
    """Scale each column to a mean of 1, in single precision. A column of zeros becomes ones."""
    means = squares.mean(axis=0)
    return (squares / np.where(means > 0, means, 1) + (means <= 0)).astype(np.float32)


def _prefer_logarithm(values: Array, orthonormal: Array) -> Array:
    is_positive = values.min(axis=0) > 0
    logarithms = np.log(np.where(is_positive, values, 1))
    log_squares, raw_squares = (
        np.square(version - orthonormal @ (orthonormal.T @ version)).sum(axis=0) + 1e-300
        for version in (logarithms, values)
    )
    gains = len(values) / 2 * (np.log(raw_squares) - np.log(log_squares)) - logarithms.sum(axis=0)
    return is_positive & (np.ptp(values, axis=0) > 0) & (gains > _MIN_LOG_LIKELIHOOD_GAIN)


def _fit_log_variance(squares: Array, regressors: Array, prior_mean: Array, dispersion: float) -> Array:
    """Fit a gamma regression to each column of `squares` by Fisher scoring, with a prior SD of 1 for each slope."""
    slopes = np.repeat(prior_mean, squares.shape[1], axis=1)
    inverse = np.linalg.inv(regressors.T @ regressors + dispersion * np.eye(len(slopes))).astype(np.float32)
    for _ in range(_SCORING_STEPS if len(slopes) else 0):
        ratios = squares * np.exp(-regressors @ slopes)
        gradients = regressors.T @ ratios / ratios.mean(axis=0) - regressors.sum(axis=0)[:, None]
        # One extreme residual would make a full step overshoot.
        slopes += (inverse @ (gradients - dispersion * (slopes - prior_mean))).clip(-1.5, 1.5)
    return slopes
