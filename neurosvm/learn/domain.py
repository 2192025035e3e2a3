"""The applicability domain of a model: the range of its training data, outside which it does not predict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.matrix import FeatureMatrix
from neurosvm.vbm.design import Variable

_MAX_EXCESS_SD = 10  # of one column, beyond the training rows' range
_MAX_SCALED_DISTANCE = 5  # of a whole row from the training mean, over that of a typical new row
_MAX_RELATIVE_SD = 0.3  # a positive column with a lower coefficient of variation has a lower limit above zero
_MAX_UNIT_RATIO = 5  # that limit is at least the training minimum over this
_MIN_CORRELATED_VOXELS = 20_000  # in a smaller region, disease alone can remove the correlation with the mean map
_MAX_CORRELATION_DROP = 0.35
_MAX_RANGE_CHECKED_FEATURES = 1000  # among more columns, one extreme value is expected and has little influence
_MIN_DISTINCT_VALUES = 5  # a rating, or a mostly empty structure, has no meaningful SD


@dataclass(frozen=True, eq=False)
class TrainingDomain:
    """Summary statistics of the training data.

    Attributes
    ----------
    centre : ndarray of shape (n_features,)
        The training mean.
    scale : ndarray of shape (n_features,), or (1,) for maps
        The standard deviation of a new row about `centre`; 0 excludes a feature. Voxels share one, as in their models.
    limits : ndarray of shape (n_features, 2)
        The lowest and highest accepted values; no rows for maps and for wide tables.
    covariate_limits : dict of str to list of float
        The same for each numeric covariate.
    """

    centre: Array
    scale: Array
    limits: Array
    covariate_limits: dict[str, list[float]]

    @classmethod
    def from_data(cls, data: FeatureMatrix, covariates: Sequence[Variable], *, is_maps: bool) -> "TrainingDomain":
        """Summarise the training data.

        Parameters
        ----------
        data : FeatureMatrix of shape (n_samples, n_features)
        covariates : sequence of Variable
        is_maps : bool
            Whether the features are voxels.

        Returns
        -------
        TrainingDomain
        """
        row_count = len(data)
        centre, variance = data.reduce_columns(
            lambda values: np.array([values.mean(axis=0, dtype=float), row_count * values.var(axis=0, dtype=float)])
        )
        variance *= (row_count + 1) / (row_count * (row_count - 1))  # of a new row about this centre
        scale = np.sqrt(variance.mean(keepdims=True) if is_maps else variance)
        checked = () if is_maps or data.shape[1] > _MAX_RANGE_CHECKED_FEATURES else np.asarray(data).T
        limits = np.reshape([_compute_limits(column) for column in checked], (-1, 2))
        scale[np.flatnonzero(np.isinf(limits[:, 0]))] = 0
        numeric = {variable.name: _compute_limits(variable.values) for variable in covariates if not variable.levels}
        covariate_limits = {name: bounds for name, bounds in numeric.items() if np.isfinite(bounds[0])}
        return cls(centre.astype(np.float32), scale.astype(np.float32), limits, covariate_limits)

    def explain_outlier(self, row: Array, features: Sequence[str], covariates: Mapping[str, float]) -> str | None:
        """Check one new row against the domain.

        Parameters
        ----------
        row : ndarray of shape (n_features,)
        features : sequence of str
            The names of a table's columns.
        covariates : mapping of str to float

        Returns
        -------
        str or None
            The reason why the row is an outlier, or None if it is not.
        """
        range_checks = [(name, covariates[name], bounds) for name, bounds in self.covariate_limits.items()]
        range_checks += zip(features, row, self.limits, strict=False)
        for name, value, (low, high) in range_checks:
            if not low <= value <= high:
                return f"{name} is {value:.4g}, far outside the training range; check its units"
        scale = np.broadcast_to(self.scale, row.shape)
        deviations = (row - self.centre)[scale > 0] / scale[scale > 0].astype(float)
        distance = np.sqrt(np.mean(deviations**2)) if len(deviations) else 0
        # A few columns can all be extreme by chance, and each was checked above.
        if distance > _MAX_SCALED_DISTANCE + _MAX_EXCESS_SD / np.sqrt(max(len(deviations), 1)):
            return f"its values lie {distance:.0f} SD from the training mean; check their units and preprocessing"
        if len(self.scale) == 1 and len(row) >= _MIN_CORRELATED_VOXELS:
            expected = self.centre.std() / np.hypot(self.centre.std(), self.scale[0])
            correlation = np.corrcoef(row, self.centre)[0, 1]
            if correlation < expected - _MAX_CORRELATION_DROP:
                return (
                    f"it does not match the training maps (r = {correlation:.2f}, not {expected:.2f}); check its space"
                )
        return None


def _compute_limits(values: Array) -> list[float]:
    """Return the lowest and highest accepted values of one column."""
    if len(np.unique(values)) < _MIN_DISTINCT_VALUES:
        return [-np.inf, np.inf]
    deviation = values.std(ddof=1, dtype=float)
    low = values.min() - _MAX_EXCESS_SD * deviation
    high = values.max() + _MAX_EXCESS_SD * deviation
    if values.min() > 0 and deviation < _MAX_RELATIVE_SD * values.mean():
        low = max(low, values.min() / _MAX_UNIT_RATIO)  # a volume in ml, not mm^3, is often under 10 SD away
    return [float(low), float(high)]
