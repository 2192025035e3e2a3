"""The columns of a formula: categorical factors in sum coding, numeric ones centred, and their products."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import InputError, require_finite
from neurosvm.stats.linalg import compute_orthonormal_basis
from neurosvm.vbm.design import Variable
from neurosvm.vbm.formula import Factor, Formula, ModelTerm

_SPLINE_DEGREE = 3
_MAX_INTERACTION_COLUMNS = 1000


@dataclass(frozen=True, eq=False)
class EncodedFactor:
    """A factor's columns within one term.

    Attributes
    ----------
    factor : Factor
    variable : Variable
        The column that it is a function of.
    values : ndarray of shape (n_rows, n_columns)
    labels : tuple of str
        For each column, its level or its number in a spline basis; one empty label for a plain number.
    coding : ndarray of shape (n_labels, n_columns)
        The row of `values` for each of `variable.levels`; the identity for a numeric factor.
    """

    factor: Factor
    variable: Variable
    values: Array
    labels: tuple[str, ...]
    coding: Array

    @property
    def is_linear(self) -> bool:
        """Whether it is a numeric column, untransformed."""
        return not self.variable.levels and not self.factor.function

    @property
    def column_names(self) -> list[str]:
        """Such as "group[patient]" or "age"."""
        return [f"{self.factor.name}[{label}]" if label else self.factor.name for label in self.labels]


@dataclass(frozen=True, eq=False)
class EncodedTerm:
    """A term's columns: the products of one column of each factor, the last factor varying fastest."""

    term: ModelTerm
    factors: tuple[EncodedFactor, ...]

    @cached_property
    def values(self) -> Array:
        """The columns, of shape (n_rows, n_columns)."""
        return reduce(multiply_rowwise, [factor.values for factor in self.factors])

    @property
    def column_names(self) -> list[str]:
        """Such as "group[patient]:age"."""
        return [":".join(names) for names in itertools.product(*(factor.column_names for factor in self.factors))]

    def replace_numbers(self, numbers: Mapping[Factor, Array]) -> "EncodedTerm":
        """Return the term with other values, of shape (n_rows,), for some of its linear factors."""
        factors = [
            replace(encoded, values=numbers[encoded.factor][:, None]) if encoded.factor in numbers else encoded
            for encoded in self.factors
        ]
        return EncodedTerm(self.term, tuple(factors))


@dataclass(frozen=True, eq=False)
class ModelMatrix:
    """An intercept, followed by the columns of each term."""

    terms: tuple[EncodedTerm, ...]

    @property
    def formula(self) -> Formula:
        """The formula that was encoded."""
        return Formula(tuple(term.term for term in self.terms))

    @property
    def variables(self) -> dict[str, Variable]:
        """The variable of each column of the formula."""
        return {encoded.factor.column: encoded.variable for term in self.terms for encoded in term.factors}

    @cached_property
    def values(self) -> Array:
        """The columns in their own units, of shape (n_rows, n_columns)."""
        return np.hstack([np.ones((len(self.terms[0].values), 1)), *(term.values for term in self.terms)])

    @property
    def column_names(self) -> tuple[str, ...]:
        """The name of each column."""
        return ("intercept", *(name for term in self.terms for name in term.column_names))

    @cached_property
    def column_terms(self) -> Array:
        """Each column's index in `terms`, of shape (n_columns,); -1 for the intercept."""
        return np.repeat(np.arange(-1, len(self.terms)), [1, *(term.values.shape[1] for term in self.terms)])

    @cached_property
    def column_scales(self) -> Array:
        """Each column's largest absolute value, of shape (n_columns,); 1 for a column of zeros."""
        magnitudes = np.abs(self.values).max(axis=0)
        return np.where(magnitudes > 0, magnitudes, 1)

    @property
    def scaled_values(self) -> Array:
        """`values` over `column_scales`, for computations whose tolerance assumes columns of similar scale."""
        return self.values / self.column_scales

    def check_rank(self) -> None:
        """Raise `InputError`, naming the first term whose columns follow from the earlier ones."""
        values = self.scaled_values
        if compute_orthonormal_basis(values).shape[1] == values.shape[1]:
            return

        def is_deficient(term_indices: list[int]) -> bool:
            columns = values[:, np.isin(self.column_terms, [-1, *term_indices])]
            return compute_orthonormal_basis(columns).shape[1] < columns.shape[1]

        index = next(index for index in range(len(self.terms)) if is_deficient(list(range(index + 1))))
        causes = list(range(index))
        for candidate in range(index):
            remaining = [cause for cause in causes if cause != candidate]
            if is_deficient([*remaining, index]):
                causes = remaining
        term = self.terms[index]
        names = " and ".join(f"'{self.terms[cause].term.name}'" for cause in causes)
        cause = f"follows from {names}"
        if not causes:
            cause = "needs its main effects, as from `*`" if len(term.factors) > 1 else "has too few distinct values"
        cause = _describe_empty_cell(term) or cause
        raise InputError(f"the design is rank-deficient: '{term.term.name}' {cause}")


def build_model_matrix(formula: Formula, variables: Mapping[str, Variable]) -> ModelMatrix:
    """Encode a formula.

    In sum coding, the first level has no column and is -1 in the others, so a term's test is marginal (type III).
    As in R, a categorical factor keeps a column for every level in an interaction whose other factors are not a term.

    Parameters
    ----------
    formula : Formula
    variables : mapping of str to Variable
        The values of each of `formula.columns`.

    Returns
    -------
    ModelMatrix
    """
    term_keys = {frozenset(), *(term.key for term in formula.terms)}
    terms = []
    for term in formula.terms:
        factors = []
        for factor in term.factors:
            variable = variables[factor.column]
            if variable.levels:
                factors.append(_encode_levels(factor, variable, has_margin=term.key - {factor.key} in term_keys))
            else:
                has_linear_term = frozenset([Factor(factor.column).key]) in term_keys
                factors.append(_encode_numbers(factor, variable, has_linear_term=has_linear_term))
        column_count = np.prod([len(factor.labels) for factor in factors], dtype=float)
        if len(factors) > 1 and column_count > _MAX_INTERACTION_COLUMNS:
            raise InputError(
                f"'{term.name}' has {column_count:,.0f} columns; the limit is {_MAX_INTERACTION_COLUMNS:,}"
            )
        terms.append(EncodedTerm(term, tuple(factors)))
    return ModelMatrix(tuple(terms))


def _encode_levels(factor: Factor, variable: Variable, *, has_margin: bool) -> EncodedFactor:
    if factor.function:
        raise InputError(f"'{factor.name}' needs numbers, but '{variable.name}' is {variable.describe()}")
    coding = np.eye(len(variable.levels))
    labels = variable.levels
    if has_margin:
        coding[0] = -1
        coding = coding[:, 1:]
        labels = labels[1:]
    return EncodedFactor(factor, variable, coding[variable.values], labels, coding)


def _encode_numbers(factor: Factor, variable: Variable, *, has_linear_term: bool) -> EncodedFactor:
    require_finite(variable.values, f"'{variable.name}'")
    values = variable.values.astype(float)[:, None]
    labels: tuple[str, ...] = ("",)
    if factor.function == "I":
        # Beside the linear term, centring first changes no fit, and makes that term the slope at the mean.
        values = (values - values.mean() if has_linear_term else values) ** factor.order
    elif factor.function == "log":
        if values.min() <= 0:
            raise InputError(f"'{factor.name}' needs positive values, but '{variable.name}' is {variable.describe()}")
        values = np.log(values)
    elif factor.function == "bs":
        values = _compute_spline_basis(values[:, 0], factor)
        labels = tuple(str(number) for number in range(1, factor.order + 1))
    return EncodedFactor(factor, variable, values - values.mean(axis=0), labels, np.eye(len(labels)))


def _compute_spline_basis(values: Array, factor: Factor) -> Array:
    """Cubic B-splines without the first, with interior knots at equally spaced quantiles, as R's bs gives."""
    from scipy.interpolate import BSpline

    knots = np.quantile(values, np.linspace(0, 1, factor.order - _SPLINE_DEGREE + 2))
    if len(np.unique(knots)) < len(knots):
        raise InputError(f"'{factor.name}' has too few distinct values for its df")
    return BSpline.design_matrix(values, np.pad(knots, _SPLINE_DEGREE, "edge"), _SPLINE_DEGREE).toarray()[:, 1:]


def multiply_rowwise(left: Array, right: Array) -> Array:
    """Return the product of each column of `left` with each of `right`, the second varying fastest."""
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)


def _describe_empty_cell(term: EncodedTerm) -> str | None:
    """Name a combination of the term's levels that no row has."""
    variables = [factor.variable for factor in term.factors if factor.variable.levels]
    observed = set(zip(*(variable.values.tolist() for variable in variables), strict=True))
    for codes in itertools.product(*(range(len(variable.levels)) for variable in variables)):
        if codes and codes not in observed:
            levels = (
                f"{variable.name} {variable.levels[code]}" for variable, code in zip(variables, codes, strict=True)
            )
            return f"has no row with {' and '.join(levels)}"
    return None
