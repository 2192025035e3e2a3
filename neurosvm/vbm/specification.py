"""The explicit specification of a GLM and of its permutation test.

A row is one row of the data matrix. A unit is one independent observation: the mean of one or more rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import InputError, require_finite

EffectSizeName = Literal["partial r", "Cohen's d", "Cohen's d_z"]


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """The regressors of a GLM.

    Attributes
    ----------
    values : ndarray of shape (n_units, n_columns)
        Columns of similar scale, which may be rank-deficient.
    column_names : tuple of str
        The name of each column.
    rank_transformed : tuple of str
        The variables whose ranks stand in for their values in the tested columns. The fit does not use this.
    """

    values: Array
    column_names: tuple[str, ...]
    rank_transformed: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Contrast:
    """The null hypothesis `weights @ coefficients == 0`.

    Attributes
    ----------
    name : str
        The name of the effect, for messages.
    weights : ndarray of shape (n_columns,) or (n_contrasts, n_columns)
        Weights of rank 1 give a t test, and others an F test. They must be estimable, and must leave the intercept
        in the null model, because no permutation changes a mean.
    effect_size : {"partial r", "Cohen's d", "Cohen's d_z"}
        The effect size of a t test. d is the contrast's estimate over the pooled residual standard deviation, and
        d_z is that over sqrt(2), for pairs of units. An F test always reports partial eta squared.
    """

    name: str
    weights: Array
    effect_size: EffectSizeName = "partial r"


@dataclass(frozen=True, eq=False)
class VarianceFactor:
    """A categorical variable whose levels have separate residual variances.

    Attributes
    ----------
    name : str
        The name of the variable.
    codes : ndarray of shape (n_units,)
        Each unit's level, from 0.
    pooling : {"none", "adjacent", "any"}
        Which levels the fit may pool into at most three classes of similar residual variance: none, those with
        consecutive codes, or any. A class with too few degrees of freedom is then merged with the nearest one.
    """

    name: str
    codes: Array
    pooling: Literal["none", "adjacent", "any"] = "none"


@dataclass(frozen=True, eq=False)
class VarianceGroups:
    """The groups of units that share a residual variance.

    Attributes
    ----------
    factors : tuple of VarianceFactor
        Each factor splits the groups of the factors before it. Without factors, all units share one variance.
    """

    factors: tuple[VarianceFactor, ...] = ()


@dataclass(frozen=True, eq=False)
class ExchangeabilityBlocks:
    """Which rows are averaged into units, and within which blocks the units are permuted.

    Attributes
    ----------
    units : ndarray of shape (n_rows,)
        Each row's unit, from 0 to n_units - 1.
    blocks : ndarray of shape (n_units,)
        Each unit's block. Only units of the same block are exchanged.
    within_effects : ndarray of shape (n_rows, n_columns), optional
        Regressors whose effects are estimated within the units and removed before averaging, so that a subject's
        mean does not depend on which of its sessions are missing.
    """

    units: Array
    blocks: Array
    within_effects: Array | None = None

    @cached_property
    def first_rows(self) -> Array:
        """The index of each unit's first row, of shape (n_units,)."""
        return np.unique(self.units, return_index=True)[1]

    def average_units(self, values: Array) -> Array:
        """Average the rows of each unit.

        Parameters
        ----------
        values : ndarray of shape (n_rows, n_columns)
            Floating-point values.

        Returns
        -------
        ndarray of shape (n_units, n_columns)
            Of the same dtype; `values` itself if each row is the unit of its index.
        """
        if np.array_equal(self.first_rows, np.arange(len(self.units))):
            return values
        if len(self.first_rows) == len(self.units):
            return values[self.first_rows]
        return self._averaging_matrix.astype(values.dtype, copy=False) @ values

    @cached_property
    def _averaging_matrix(self) -> Array:
        membership = self.units == np.arange(len(self.first_rows))[:, None]
        matrix = membership / membership.sum(axis=1, keepdims=True)
        if self.within_effects is not None:
            unit_means = matrix @ self.within_effects
            matrix -= unit_means @ np.linalg.pinv(self.within_effects - unit_means[self.units], 1e-6)
        return matrix


@dataclass(frozen=True, eq=False)
class RepeatedMeasures:
    """Dependent rows, whose signs are flipped together in place of a permutation.

    Attributes
    ----------
    subjects : ndarray of shape (n_rows,)
        Each row's subject, from 0 to n_subjects - 1.
    is_within : bool
        Whether each subject's mean is removed from the data, as it already is from the design matrix.
    equal_variance : bool
        Whether the errors are independent with one variance, in place of a sandwich estimate.
    """

    subjects: Array
    is_within: bool
    equal_variance: bool = False


@dataclass(frozen=True, eq=False)
class GlmSpecification:
    """Everything that the GLM and its permutation test need, except the data.

    Attributes
    ----------
    design_matrix : DesignMatrix
        The regressors, with one row for each unit.
    contrast : Contrast
        The hypothesis to test.
    variance_groups : VarianceGroups
        The units that share a residual variance.
    exchangeability : ExchangeabilityBlocks
        The units, and the blocks within which they are permuted.
    repeated : RepeatedMeasures, optional
        If given, it replaces `variance_groups` and the blocks, and each unit must be one row.
    """

    design_matrix: DesignMatrix
    contrast: Contrast
    variance_groups: VarianceGroups
    exchangeability: ExchangeabilityBlocks
    repeated: RepeatedMeasures | None = None

    def __post_init__(self) -> None:
        unit_count = len(self.exchangeability.blocks)
        column_count = len(self.design_matrix.column_names)
        weights = np.atleast_2d(self.contrast.weights)
        if not np.array_equal(np.unique(self.exchangeability.units), np.arange(unit_count)):
            raise InputError(f"`units` must hold every index from 0 to {unit_count - 1}, one for each of `blocks`")
        _require_shape("design_matrix", self.design_matrix.values, (unit_count, column_count))
        _require_shape("contrast", weights, (len(weights), column_count))
        for factor in self.variance_groups.factors:
            _require_shape("codes", factor.codes, (unit_count,))
        require_finite(self.design_matrix.values, "`design_matrix`")
        require_finite(weights, "`contrast`")
        if not weights.any():
            raise InputError(f"contrast '{self.contrast.name}' has no non-zero weight")


def _require_shape(name: str, values: Array, expected: tuple[int, ...]) -> None:
    if values.shape != expected:
        raise InputError(f"`{name}` has shape {values.shape}; expected {expected}")
