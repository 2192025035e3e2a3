"""The design of an analysis: its target, its confounds, and the grouping of its rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import InputError, require_finite
from neurosvm.matrix import FeatureMatrix, check_matrix
from neurosvm.stats.linalg import compute_orthonormal_basis
from neurosvm.vbm.specification import ExchangeabilityBlocks

MIN_GROUP_SIZE = 3
MAX_CLASS_CODES = 6  # a numeric target with more distinct values is continuous
MIN_LARGE_GROUP_SIZE = 5  # mean rows per `cv_group` from which it is treated as a site, not a subject or a family
_MIN_RESIDUAL_DF = 2
_MAX_LISTED_LEVELS = 8


@dataclass(frozen=True, eq=False)
class Variable:
    """A numeric or categorical variable.

    Attributes
    ----------
    name : str
        The column name.
    values : ndarray of shape (n_rows,)
        Numbers, or for a categorical variable, integer codes that index `levels`.
    levels : tuple of str
        The category labels; empty for a numeric variable.
    """

    name: str
    values: Array
    levels: tuple[str, ...] = ()

    @classmethod
    def from_labels(cls, name: str, labels: Any) -> "Variable":
        """Create a categorical variable.

        Parameters
        ----------
        name : str
            The column name.
        labels : array-like of shape (n_rows,)
            Each row's label, which is converted to a string.

        Returns
        -------
        Variable
            Its levels are the sorted distinct labels.
        """
        levels, codes = np.unique(np.asarray(labels, str), return_inverse=True)
        return cls(name, codes, tuple(levels.tolist()))

    def encode_columns(self) -> Array:
        """Encode the variable as regressors.

        Returns
        -------
        ndarray of shape (n_rows, n_levels) or (n_rows, 1)
            An indicator column for every level, or the numbers.
        """
        if self.levels:
            return np.eye(len(self.levels))[self.values]
        return self.values[:, None].astype(float)

    def drop_unused_levels(self) -> "Variable":
        """Return the variable without the levels that no row has."""
        if not self.levels:
            return self
        used_codes, codes = np.unique(self.values, return_inverse=True)
        return Variable(self.name, codes, tuple(self.levels[code] for code in used_codes))

    def to_groups(self) -> "Variable":
        """Convert a numeric variable with two distinct values to a categorical one, and return any other as it is."""
        distinct_values, codes = np.unique(self.values, return_inverse=True)
        if self.levels or len(distinct_values) != 2:
            return self
        return Variable(self.name, codes, tuple(f"{value:g}" for value in distinct_values))

    def describe(self) -> str:
        """Summarise the variable in one line.

        Returns
        -------
        str
            The range of a numeric variable, or the first levels of a categorical one with their counts.
        """
        if not self.levels:
            return f"numeric, {self.values.min():.4g} to {self.values.max():.4g}"
        counts = np.bincount(self.values, minlength=len(self.levels))
        entries = [f"{level} ({count})" for level, count in zip(self.levels, counts, strict=True)]
        description = "categorical: " + ", ".join(entries[:_MAX_LISTED_LEVELS])
        if len(entries) > _MAX_LISTED_LEVELS:
            description += f" and {len(entries) - _MAX_LISTED_LEVELS} more"
        return description


@dataclass(frozen=True, eq=False)
class Design:
    """One target with its confounds. `glm_design.build_target_design` generates its formula.

    A unit is one independent observation: a `cv_group` if the target is constant within every group, or else a
    trial block, or else a row.

    Attributes
    ----------
    target : Variable
        The variable to test or predict. Of two groups, level 0 is the control and level 1 the case.
    covariates : tuple of Variable
        The variables to adjust for.
    site : Variable, optional
        A categorical confound within whose levels the units are permuted.
    cv_group : Variable, optional
        Rows of one level stay on the same side of every cross-validation split.
    trial_blocks : ndarray of shape (n_rows,), optional
        Rows with the same code share one label in every permutation.
    """

    target: Variable
    covariates: tuple[Variable, ...] = ()
    site: Variable | None = None
    cv_group: Variable | None = None
    trial_blocks: Array | None = None

    def __len__(self) -> int:
        return len(self.target.values)

    @property
    def confounds(self) -> tuple[Variable, ...]:
        """The covariates, followed by the site."""
        return (*self.covariates, self.site) if self.site else self.covariates

    @cached_property
    def varies_within_groups(self) -> bool:
        """Whether the target has several values in any `cv_group`."""
        if self.cv_group is None:
            return False
        combinations = np.unique(np.c_[self.cv_group.values, self.target.values], axis=0)
        return len(combinations) > len(np.unique(self.cv_group.values))

    @cached_property
    def cv_groups(self) -> Array:
        """Each row's `cv_group` as a code from 0, or without `cv_group` its index, of shape (n_rows,)."""
        return np.unique(self.cv_group.values, return_inverse=True)[1] if self.cv_group else np.arange(len(self))

    @cached_property
    def is_paired(self) -> bool:
        """Whether the target's levels are compared within each `cv_group`, which has at most one unit of each."""
        if not (self.target.levels and self.varies_within_groups):
            return False
        combinations = np.c_[self.cv_groups, self.target.values][self.first_rows]
        return len(np.unique(combinations, axis=0)) == len(combinations)

    @cached_property
    def has_large_groups(self) -> bool:
        """Whether the target varies within `cv_group` levels of the size of sites or runs."""
        return self.varies_within_groups and len(self) >= MIN_LARGE_GROUP_SIZE * (self.cv_groups.max() + 1)

    @property
    def score_groups(self) -> Array | None:
        """The group within which each row's held-out prediction is scored, of shape (n_rows,); None to pool them."""
        return self.cv_groups if self.has_large_groups else None

    @cached_property
    def units(self) -> Array:
        """Each row's unit, from 0 to n_units - 1, of shape (n_rows,)."""
        codes = self.trial_blocks
        if self.cv_group is not None and not self.varies_within_groups:
            codes = self.cv_group.values
        return np.arange(len(self)) if codes is None else np.unique(codes, return_inverse=True)[1]

    @cached_property
    def first_rows(self) -> Array:
        """The index of each unit's first row, of shape (n_units,)."""
        return np.unique(self.units, return_index=True)[1]

    @cached_property
    def strata(self) -> Array:
        """Each unit's permutation stratum, of shape (n_units,): its site, and its `cv_group` if the target varies."""
        keys = [np.zeros(len(self), int)]
        if self.site:
            keys.append(self.site.values)
        if self.cv_group and self.varies_within_groups:
            keys.append(self.cv_group.values)
        return np.unique(np.column_stack(keys)[self.first_rows], axis=0, return_inverse=True)[1]

    def average_units(self, rows: Array) -> Array:
        """Average the rows of each unit.

        Parameters
        ----------
        rows : ndarray of shape (n_rows, n_columns)
            Floating-point values.

        Returns
        -------
        ndarray of shape (n_units, n_columns)
            A new array of the same dtype.
        """
        return ExchangeabilityBlocks(self.units, self.strata).average_units(rows)

    def get_confound_matrix(self) -> Array:
        """Encode the intercept and the confounds.

        Returns
        -------
        ndarray of shape (n_rows, n_columns)
            Every level keeps its column, so the matrix is rank-deficient if a confound is categorical.
        """
        return self._stack_columns(list(self.confounds))

    def drop_confounds(self) -> "Design":
        """Remove the covariates and the site.

        Returns
        -------
        Design
            A copy with the same target and grouping of the rows.
        """
        return replace(self, covariates=(), site=None)

    def check_data(self, data: Array | FeatureMatrix) -> None:
        """Raise `InputError` unless `data` matches the design, and all values of both are finite.

        Parameters
        ----------
        data : ndarray or FeatureMatrix
            Must have shape (n_rows, n_features).
        """
        check_matrix(data, len(self))
        self.check_variables()

    def check_variables(self) -> None:
        """Raise `InputError` unless the target and the confounds are finite."""
        for variable in (self.target, *self.confounds):
            require_finite(variable.values, f"'{variable.name}'")

    def check(self) -> None:
        """Raise `InputError` unless the target's effect is estimable."""
        self._check_group_sizes()
        self._check_within_group_variation()
        self._check_unit_count()
        self._check_rank()

    def _check_group_sizes(self) -> None:
        unit_description = "usable member(s)"
        if self.cv_group and not self.varies_within_groups:
            unit_description = f"value(s) of '{self.cv_group.name}'"
        for code, level in enumerate(self.target.levels):
            unit_count = np.sum(self.target.values[self.first_rows] == code)
            if unit_count < MIN_GROUP_SIZE:
                raise InputError(
                    f"group '{level}' of '{self.target.name}' has {unit_count} {unit_description}; "
                    f"at least {MIN_GROUP_SIZE} are needed"
                )

    def _check_within_group_variation(self) -> None:
        """A within-group test needs the target to vary in at least half of the groups, unless they are the sites."""
        group = self.cv_group
        if not group or not self.varies_within_groups or (self.site and self.site.name == group.name):
            return
        varying = [level for code, level in enumerate(group.levels) if np.ptp(self.target.values[group.values == code])]
        if 2 * len(varying) < len(group.levels):
            raise InputError(
                f"'{self.target.name}' varies within only {len(varying)} of the {len(group.levels)} values of "
                f"'{group.name}' ({', '.join(varying[:5])}), and the test would use only those; exclude them "
                f"or, if these are sites, add `site` {group.name}"
            )

    def _check_unit_count(self) -> None:
        variables = [*self.confounds, self.target]
        parameter_count = 1 + sum(max(len(variable.levels) - 1, 1) for variable in variables)
        min_unit_count = parameter_count + _MIN_RESIDUAL_DF
        if len(self.first_rows) < min_unit_count:
            names = ", ".join(variable.name for variable in variables)
            raise InputError(
                f"a model of {names} needs at least {min_unit_count} subjects, and has {len(self.first_rows)}"
            )

    def _check_rank(self) -> None:
        variables = [*self.confounds, self.target]
        for index, variable in enumerate(variables):
            if np.ptp(variable.values) == 0:
                raise InputError(f"'{variable.name}' has the same value for every subject in the analysis")
            collinear = self._find_collinear_variables(variable, variables[:index])
            if not collinear:
                continue
            names = " and ".join(f"'{other.name}'" for other in collinear)
            if variable is self.target:
                raise InputError(
                    f"the target '{variable.name}' is wholly confounded with {names}: a covariate that "
                    "duplicates the target leaves no effect to test"
                )
            raise InputError(f"the design is rank-deficient: '{variable.name}' is collinear with {names}")

    def _find_collinear_variables(self, variable: Variable, candidates: list[Variable]) -> list[Variable]:
        """A minimal subset of `candidates` that is collinear with `variable`; empty if there is none."""

        def compute_rank(variables: list[Variable]) -> int:
            return compute_orthonormal_basis(self.average_units(self._stack_columns(variables))).shape[1]

        def is_collinear(variables: list[Variable]) -> bool:
            return compute_rank([*variables, variable]) < compute_rank(variables) + compute_rank([variable]) - 1

        if not is_collinear(candidates):
            return []
        collinear = candidates
        for candidate in candidates:
            remaining = [other for other in collinear if other is not candidate]
            if is_collinear(remaining):
                collinear = remaining
        return collinear

    def _stack_columns(self, variables: list[Variable]) -> Array:
        """An intercept, followed by the standardised columns of `variables`."""
        return np.hstack([np.ones((len(self), 1)), *map(standardise_columns, variables)])


def standardise_columns(variable: Variable) -> Array:
    """Encode a variable as columns of similar scale. In a model with an intercept, this changes no fitted value.

    Parameters
    ----------
    variable : Variable
        The variable to encode.

    Returns
    -------
    ndarray of shape (n_rows, n_levels) or (n_rows, 1)
        An indicator column for every level, or z-scores.
    """
    columns = variable.encode_columns()
    return columns if variable.levels else (columns - columns.mean()) / (columns.std() or 1)
