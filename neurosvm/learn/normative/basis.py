"""The regressors of a normative model, which are fixed by its reference rows and apply to any others."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import InputError
from neurosvm.vbm.formula import Factor
from neurosvm.vbm.model_matrix import multiply_rowwise
from neurosvm.vbm.normative_design import NormativeDesign

Columns = Mapping[str, Array]  # each variable's numbers or indicators, of shape (n_samples, n_columns)

# The prior SD of a feature's log variance about that of all features: for one SD of age, and for a site.
_AGE_PRIOR_SD = 0.3
_SITE_PRIOR_SD = 0.5


@dataclass(frozen=True)
class BasisFactor:
    """A function of one variable, less `centre`, over `scale`. A spline continues linearly beyond its `knots`."""

    factor: Factor
    knots: tuple[float, ...] = ()
    centre: float = 0.0
    scale: float = 1.0

    @classmethod
    def fit(cls, factor: Factor, values: Array) -> "BasisFactor":
        """Put the knots of `factor` at the quantiles of `values` (n_samples, n_columns), or standardise it."""
        if factor.function in ("bs", "ns"):
            knot_count = factor.order + (1 if factor.function == "ns" else -1)
            knots = np.unique(np.quantile(values, np.linspace(0, 1, knot_count)))
            if len(knots) > 1:
                return cls(factor, tuple(knots.tolist()))
            factor = replace(factor, function="")
        if values.shape[1] > 1:
            return cls(factor)
        values = np.log(values) if factor.function == "log" else values
        return cls(factor, (), float(values.mean()), float(values.std()) if np.ptp(values) else 1.0)

    def encode(self, columns: Columns) -> Array:
        """Return the regressors (n_samples, n_regressors) of the rows in `columns`."""
        values = columns[self.factor.column]
        if self.knots:
            return self._encode_spline(values[:, 0])
        if self.factor.function == "log":
            if values.min() <= 0:
                raise InputError(f"'{self.factor.name}' needs positive values, and one is {values.min():g}")
            values = np.log(values)
        return ((values - self.centre) / self.scale) ** (self.factor.order if self.factor.function == "I" else 1)

    def _encode_spline(self, values: Array) -> Array:
        from scipy.interpolate import BSpline, CubicSpline

        if self.factor.function == "ns":
            spline = CubicSpline(self.knots, np.eye(len(self.knots)), bc_type="natural")
        else:
            spline = BSpline(np.pad(self.knots, 3, "edge"), np.eye(len(self.knots) + 2), 3)
        inside = values.clip(self.knots[0], self.knots[-1])
        return spline(inside) + spline(inside, 1) * (values - inside)[:, None]


@dataclass(frozen=True)
class Basis:
    """The regressors of the mean and of the log variance.

    Attributes
    ----------
    terms : tuple of tuple of BasisFactor
        Of the mean. Every level keeps its column, so they are collinear.
    age, site : str or None
        The variables of the variance.
    age_summary : tuple of float
        The lowest, highest and mean age, and its SD; empty without `age`.
    site_shares : tuple of float
        The fraction of the rows at each site; empty without `site`.
    """

    terms: tuple[tuple[BasisFactor, ...], ...]
    age: str | None
    site: str | None
    age_summary: tuple[float, ...]
    site_shares: tuple[float, ...]

    @classmethod
    def fit(cls, design: NormativeDesign, rows: Array) -> "Basis":
        """Fix the regressors of `design` by the rows with the indices `rows`."""
        columns = select_rows(design.encode_columns(), rows)
        terms = tuple(
            tuple(BasisFactor.fit(factor, columns[factor.column]) for factor in term.factors)
            for term in design.formula.terms
        )
        age_summary: tuple[float, ...] = ()
        if design.age:
            ages = columns[design.age]
            age_summary = tuple(map(float, (ages.min(), ages.max(), ages.mean(), ages.std() or 1)))
        site_shares = tuple(columns[design.site].mean(axis=0).tolist()) if design.site else ()
        return cls(terms, design.age, design.site, age_summary, site_shares)

    def encode_mean(self, columns: Columns, row_count: int) -> Array:
        """Return the intercept and the terms of the `row_count` rows in `columns`."""
        blocks = [reduce(multiply_rowwise, [factor.encode(columns) for factor in term]) for term in self.terms]
        return np.hstack([np.ones((row_count, 1)), *blocks])

    def encode_variance(self, columns: Columns, row_count: int) -> Array:
        """Return centred regressors of the `row_count` rows in `columns`, whose coefficients have a prior SD of 1."""
        blocks = [np.empty((row_count, 0))]
        if self.age:
            lowest, highest, mean, deviation = self.age_summary
            blocks.append(_AGE_PRIOR_SD * (columns[self.age].clip(lowest, highest) - mean) / deviation)
        if self.site:
            blocks.append(_SITE_PRIOR_SD * (columns[self.site] - np.array(self.site_shares)))
        return np.hstack(blocks)


def select_rows(columns: Columns, rows: Array) -> dict[str, Array]:
    """Return the `rows`, which are indices, of each of `columns`."""
    return {name: values[rows] for name, values in columns.items()}
