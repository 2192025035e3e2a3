"""ComBat: an empirical-Bayes location and scale for each site and feature (Johnson, Li and Rabinovic, 2007).

The model of feature j in row i at site s is y = mean_j + x_i'b_j + sd_j (location_sj + scale_sj e), with standard
normal e. Each site's locations have a normal prior, and its squared scales an inverse gamma prior, both fitted over the
features.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from neurosvm._utils.jit import compile_kernel
from neurosvm._utils.threads import run_in_chunks
from neurosvm._utils.typing import Array
from neurosvm.matrix import Columns, ColumnTile, FeatureMatrix

MIN_TRAINING_ROWS = 2  # of a site, for a variance
MIN_ADAPTATION_ROWS = 10  # of a site that training did not see
_TILE_COLUMNS = 256
_MAX_ITERATIONS = 200
_TOLERANCE = 1e-6  # of the relative change of a squared scale


@dataclass(frozen=True, eq=False)
class Combat:
    """The fitted parameters.

    Attributes
    ----------
    coefficients : ndarray of shape (1 + n_covariates, n_features)
        The mean over the sites, at `covariate_means`, and then the effect of each covariate.
    covariate_means : ndarray of shape (n_covariates,)
    deviations : ndarray of shape (n_features,)
        The pooled SD; 0 for a feature that does not vary, which is left as it is.
    locations, scales : ndarray of shape (n_sites, n_features)
        In units of `deviations`; 0 and 1 for a site that is not fitted.
    is_fitted : ndarray of bool, shape (n_sites,)
    """

    coefficients: Array
    covariate_means: Array
    deviations: Array
    locations: Array
    scales: Array
    is_fitted: Array

    @classmethod
    def fit(cls, data: Array | FeatureMatrix, covariates: Array, sites: Array, train: Array | None = None) -> "Combat":
        """Estimate the parameters of each site that has `MIN_TRAINING_ROWS`.

        Parameters
        ----------
        data : ndarray or FeatureMatrix of shape (n_samples, n_features)
        covariates : ndarray of shape (n_samples, n_covariates)
            Their effects are preserved. They may be collinear.
        sites : ndarray of shape (n_samples,)
            Codes from 0.
        train : ndarray of bool, shape (n_samples,), optional
            The rows to fit; all by default.

        Returns
        -------
        Combat
        """
        train = np.ones(len(data), bool) if train is None else train
        is_fitted = np.bincount(sites[train], minlength=sites.max() + 1) >= MIN_TRAINING_ROWS
        rows = np.flatnonzero(train & is_fitted[sites])
        shape = (len(is_fitted), data.shape[1])
        coefficients = np.zeros((1 + covariates.shape[1], data.shape[1]))
        model = cls(
            coefficients, np.zeros(covariates.shape[1]), np.zeros(shape[1]), np.zeros(shape), np.ones(shape), is_fitted
        )
        if not len(rows):
            return model
        codes = np.cumsum(is_fitted)[sites[rows]] - 1
        counts = np.bincount(codes)
        covariate_means = covariates[rows].mean(axis=0)
        centred = covariates[rows] - covariate_means
        coefficients[1:], means, squares = _summarise_sites(data, rows, codes, centred, None)
        coefficients[0] = counts @ means / len(rows)
        deviations = np.sqrt(squares.sum(axis=0) / len(rows))
        deviations *= deviations > 1e-7 * np.abs(coefficients[0])  # the rounding of single precision
        model = replace(model, covariate_means=covariate_means, deviations=deviations)
        model._estimate_sites(np.flatnonzero(is_fitted), counts, means, squares)
        return model

    def adapt(
        self, data: Array | FeatureMatrix, covariates: Array, sites: Array, is_new: Array | None = None
    ) -> "Combat":
        """Add each site that is not fitted and has `MIN_ADAPTATION_ROWS`, from its own rows.

        The mean, the covariates' effects and the pooled SD stay those of training.

        Parameters
        ----------
        data, covariates, sites
            As in `fit`. A code beyond the fitted ones is a new site.
        is_new : ndarray of bool, shape (n_samples,), optional
            The rows to use; all by default.

        Returns
        -------
        Combat
            With a row for every code of `sites`.
        """
        padding = (0, max(sites.max() + 1 - len(self.is_fitted), 0))
        is_fitted = np.pad(self.is_fitted, padding)
        is_new = np.ones(len(data), bool) if is_new is None else is_new
        is_added = ~is_fitted & (np.bincount(sites[is_new], minlength=len(is_fitted)) >= MIN_ADAPTATION_ROWS)
        if not (is_added.any() or padding[1]):
            return self
        model = replace(
            self,
            locations=np.pad(self.locations, (padding, (0, 0))),
            scales=np.pad(self.scales, (padding, (0, 0)), constant_values=1),
            is_fitted=is_fitted | is_added,
        )
        rows = np.flatnonzero(is_new & is_added[sites])
        if len(rows):
            codes = np.cumsum(is_added)[sites[rows]] - 1
            centred = covariates[rows] - self.covariate_means
            _, means, squares = _summarise_sites(data, rows, codes, centred, self.coefficients[1:])
            model._estimate_sites(np.flatnonzero(is_added), np.bincount(codes), means, squares)
        return model

    def transform(self, data: Array, covariates: Array, sites: Array) -> Array:
        """Return `data` without the location and scale of each row's site, as float32. See `fit` for the parameters."""
        return self._transform_columns(covariates, sites, data, slice(None))

    def transform_matrix(self, data: FeatureMatrix, covariates: Array, sites: Array) -> FeatureMatrix:
        """As `transform` of `data`, `covariates` and `sites`, computed as its columns are read."""
        return data.transform(partial(self._transform_columns, covariates, sites))

    def _transform_columns(self, covariates: Array, sites: Array, values: Array, columns: Columns) -> Array:
        coefficients = np.ascontiguousarray(self.coefficients[:, columns])
        factors = np.ascontiguousarray(1 / self.scales[:, columns])
        offsets = coefficients[0] * (1 - factors) - self.deviations[columns] * self.locations[:, columns] * factors
        harmonized = np.empty(values.shape, np.float32)
        centred = covariates - self.covariate_means
        arguments = (sites, centred, coefficients[1:], factors, np.ascontiguousarray(offsets), harmonized)
        run_in_chunks(_transform_tiles, _count_tiles(values), np.ascontiguousarray(values), *arguments)
        return harmonized

    def _estimate_sites(self, sites: Array, counts: Array, means: Array, squares: Array) -> None:
        """Write the posterior means of `sites`, given the statistics of `_summarise_sites`."""
        columns = np.flatnonzero(self.deviations)
        if not len(columns):
            return
        deviations = self.deviations[columns]
        grand_means = self.coefficients[0, columns]
        for site, count, site_means, site_squares in zip(sites, counts, means, squares, strict=True):
            locations = (site_means[columns] - grand_means) / deviations
            variances = site_squares[columns] / deviations**2 / (count - 1)
            variances[variances < 1e-12] = 1  # a feature that is constant at this site says nothing of its scale
            if len(columns) > 1 and variances.var() > 1e-12:
                priors = np.array([locations.mean(), locations.var(ddof=1), variances.mean(), variances.var(ddof=1)])
                run_in_chunks(_shrink_estimates, len(columns), float(count), priors, locations, variances)
            self.locations[site, columns] = locations
            self.scales[site, columns] = np.sqrt(variances)


def _count_tiles(data: Array) -> int:
    return -(-data.shape[1] // _TILE_COLUMNS)


def _summarise_sites(
    data: Array | FeatureMatrix, rows: Array, codes: Array, covariates: Array, effects: Array | None
) -> tuple[Array, Array, Array]:
    """Return the covariates' effects, and each site's adjusted mean and residual sum of squares.

    Unless `effects` are given, they are fitted within the sites.
    """
    counts = np.bincount(codes)
    site_covariates = (codes == np.arange(len(counts))[:, None]) @ covariates / counts[:, None]
    within = covariates - site_covariates[codes]
    operator = np.zeros((0, len(rows)))
    if effects is None:
        norms = np.linalg.norm(covariates, axis=0)
        norms[norms == 0] = 1
        operator = np.linalg.pinv(within / norms, 1e-8) / norms[:, None]
    effects = np.zeros((covariates.shape[1], data.shape[1])) if effects is None else effects.copy()
    means, squares = np.empty((2, len(counts), data.shape[1]))

    def summarise_tile(tile: ColumnTile) -> None:
        values = np.ascontiguousarray(tile.values)
        tile_effects = effects[:, tile.columns].copy()
        sums = np.zeros((2, len(counts), values.shape[1]))
        _summarise_tiles(0, _count_tiles(values), values, rows, codes, within, operator, tile_effects, *sums)
        effects[:, tile.columns] = tile_effects
        means[:, tile.columns], squares[:, tile.columns] = sums

    list(FeatureMatrix(data).map_tiles(summarise_tile))
    return effects, means - site_covariates @ effects, squares


@compile_kernel(fastmath=True)
def _summarise_tiles(
    start: int,
    stop: int,
    data: Array,
    rows: Array,
    codes: Array,
    within: Array,
    operator: Array,
    effects: Array,
    means: Array,
    squares: Array,
) -> None:
    """Add ``operator @ data[rows]`` to `effects`, and each site's mean and squared residuals to the last two."""
    counts = np.bincount(codes)
    residuals = np.empty(_TILE_COLUMNS)
    for tile in range(start, stop):
        first = tile * _TILE_COLUMNS
        last = min(first + _TILE_COLUMNS, data.shape[1])
        for i in range(len(rows)):
            values = data[rows[i], first:last]
            _add_scaled(means[codes[i], first:last], 1 / counts[codes[i]], values)
            for c in range(len(operator)):
                _add_scaled(effects[c, first:last], operator[c, i], values)
        for i in range(len(rows)):
            values = data[rows[i], first:last]
            site_means = means[codes[i], first:last]
            for j in range(last - first):
                residuals[j] = values[j] - site_means[j]
            for c in range(len(effects)):
                _add_scaled(residuals, -within[i, c], effects[c, first:last])
            site_squares = squares[codes[i], first:last]
            for j in range(last - first):
                site_squares[j] += residuals[j] ** 2


@compile_kernel(fastmath=True)
def _add_scaled(total: Array, factor: float, values: Array) -> None:
    for j in range(len(values)):
        total[j] += factor * values[j]


@compile_kernel(error_model="numpy")
def _shrink_estimates(start: int, stop: int, count: float, priors: Array, locations: Array, variances: Array) -> None:
    """Replace one site's estimates with the fixed point of their conditional posterior means.

    `priors` holds the mean and the variance, over the features, of `locations` and then of `variances`.
    """
    prior_location, location_variance, prior_variance, variance_variance = priors
    shape = 2 + prior_variance**2 / variance_variance
    rate = prior_variance * (shape - 1)
    for j in range(start, stop):
        distance = locations[j] - prior_location
        variance = variances[j]
        shift = 0.0
        for _ in range(_MAX_ITERATIONS):
            shift = distance * variance / (location_variance * count + variance)
            previous = variance
            variance = (rate + ((count - 1) * variances[j] + count * shift**2) / 2) / (count / 2 + shape - 1)
            if abs(variance - previous) < _TOLERANCE * previous:
                break
        locations[j] -= shift
        variances[j] = variance


@compile_kernel(fastmath=True)
def _transform_tiles(
    start: int,
    stop: int,
    data: Array,
    sites: Array,
    covariates: Array,
    effects: Array,
    factors: Array,
    offsets: Array,
    out: Array,
) -> None:
    """Compute factor (y - x'b) + x'b + offset."""
    expected = np.empty(_TILE_COLUMNS)
    for tile in range(start, stop):
        first = tile * _TILE_COLUMNS
        last = min(first + _TILE_COLUMNS, data.shape[1])
        for i in range(len(data)):
            expected[:] = 0
            for c in range(len(effects)):
                _add_scaled(expected, covariates[i, c], effects[c, first:last])
            values = data[i, first:last]
            site_factors = factors[sites[i], first:last]
            site_offsets = offsets[sites[i], first:last]
            destination = out[i, first:last]
            for j in range(last - first):
                destination[j] = site_factors[j] * (values[j] - expected[j]) + expected[j] + site_offsets[j]
