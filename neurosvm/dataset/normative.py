"""Read the reference sample and the covariates of a normative model from a table."""

import re
from dataclasses import replace

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.dataset.formula_design import list_categorical_columns, read_formula
from neurosvm.dataset.samples import SampleTable
from neurosvm.dataset.suggestions import format_suggestions
from neurosvm.dataset.tables import Column, Table
from neurosvm.dataset.variables import read_factor_variable
from neurosvm.errors import InputError
from neurosvm.settings import Analysis
from neurosvm.vbm.design import MIN_GROUP_SIZE, Variable
from neurosvm.vbm.formula import Factor, Formula, ModelTerm
from neurosvm.vbm.normative_design import NormativeDesign

_DEFAULT_COLUMNS = {
    "age": re.compile(r"(scan|mri|interview)?age(at(scan|mri|visit))?(in)?(years?|yrs?|y|months?)?"),
    "sex": re.compile(r"sex|gender"),
    "site": re.compile(r"site(id)?"),
}
_SPLINE_SIZES = (15, 60, 200, 1000)  # reference subjects from which age has 2, 3, 4 and 5 degrees of freedom
_MIN_REFERENCE_SUBJECTS = 10
_COMPARISON_RULE = (
    f"groups are compared if each has {MIN_GROUP_SIZE} subjects, and if there are two or `groups` lists them"
)


def list_default_columns(table: Table, analysis: Analysis) -> list[str]:
    """List the columns of age, sex and site in `table` that the normative model of `analysis` has by default."""
    if not analysis.normative or analysis.formula:
        return []
    roles = ("age", "sex") if analysis.site else ("age", "sex", "site")
    return [name for role in roles if (name := _find_column(table, analysis, role))]


def resolve_comparisons(samples: SampleTable, analysis: Analysis) -> Analysis:
    """Return `analysis` without its tests and models if it is normative and the groups of `samples` allow none."""
    if not analysis.normative or not samples.ids or _can_compare_groups(samples.table, analysis):
        return analysis
    try:
        return replace(analysis, no_vbm=True, no_models=True)
    except InputError as error:
        raise InputError(f"{error}; {_COMPARISON_RULE}") from None


def read_labels(column: Column, analysis: Analysis) -> Variable:
    """Read the target `column` with the label `analysis.normative` as the first level."""
    labels = column.to_categorical()
    keys = list(map(column.get_key, labels.levels))
    if column.get_key(str(analysis.normative)) not in keys:
        raise InputError(
            f"`normative`: no included row has '{analysis.normative}' in '{column.name}'; "
            + format_suggestions(str(analysis.normative), labels.levels)
        )
    order = np.argsort([key != column.get_key(str(analysis.normative)) for key in keys], kind="stable")
    return Variable(column.name, np.argsort(order)[labels.values], tuple(labels.levels[code] for code in order))


def read_normative_design(table: Table, analysis: Analysis, tiv_column: str | None, subjects: Array) -> NormativeDesign:
    """Build the design of a normative model.

    Parameters
    ----------
    table : Table
        The included rows.
    analysis : Analysis
        The model has the terms of `formula` that lack the target, or else a spline of age, with sex and site; and the
        covariates and TIV.
    tiv_column : str or None
    subjects : ndarray of shape (rows,)
        Codes of the rows that are not independent.

    Returns
    -------
    NormativeDesign
    """
    target = table[str(analysis.target)]
    is_reference = read_labels(target, analysis).values == 0
    subject_count = len(np.unique(subjects[is_reference]))
    if subject_count < _MIN_REFERENCE_SUBJECTS:
        raise InputError(
            f"`normative` needs {_MIN_REFERENCE_SUBJECTS} subjects with '{analysis.normative}' in '{target.name}', and "
            f"has {subject_count}"
        )
    formula = read_formula(table, analysis, tiv_column)
    formula = Formula(
        tuple(term for term in formula.terms if all(factor.column != target.name for factor in term.factors))
    )
    formula = formula.add_main_effects(list(map(Factor, list_default_columns(table, analysis))))
    site = table.get_name(analysis.site) if analysis.site else _find_column(table, analysis, "site")
    categorical = list_categorical_columns(table, analysis, formula) | {site}
    variables = {name: read_factor_variable(table[name], name in categorical) for name in formula.columns}
    candidates = [
        _find_column(table, analysis, "age"),
        *(factor.column for factor in formula.factors if factor.function),
    ]
    age = next((name for name in candidates if name in variables and not variables[name].levels), None)
    spline_df = 1 + int(np.searchsorted(_SPLINE_SIZES, subject_count, "right"))
    if age and age in list_default_columns(table, analysis) and spline_df > 1:
        others = (term for term in formula.terms if term.factors[0].column != age)
        formula = Formula((ModelTerm((Factor(age, "ns", spline_df),)), *others))
    for factor in formula.factors:
        variable = variables[factor.column]
        if factor.function and (variable.levels or (factor.function == "log" and variable.values.min() <= 0)):
            raise InputError(f"'{factor.name}' cannot be computed: '{variable.name}' is {variable.describe()}")
    return NormativeDesign(
        formula, tuple(variables.values()), age, site if site in variables else None, is_reference, subjects
    )


def list_normative_notes(table: Table, analysis: Analysis, design: NormativeDesign) -> list[str]:
    """Note what `design`, or the comparison of the groups of `table` in `analysis`, leaves out."""
    notes = []
    if not _can_compare_groups(table, analysis):
        notes.append(f"There is no group test and no predictive model: {_COMPARISON_RULE}.")
    if design.age is None:
        notes.append(
            "The normative model has no age. If a column holds it, give `formula`, as in 'bs(COLUMN, df=4) + sex'."
        )
    return notes


def _find_column(table: Table, analysis: Analysis, role: str) -> str | None:
    target = table.get_name(str(analysis.target))
    names = (name for name in table.names if _DEFAULT_COLUMNS[role].fullmatch(re.sub(r"[\W_]+", "", name.casefold())))
    return min((name for name in names if name != target), key=len, default=None)


def _can_compare_groups(table: Table, analysis: Analysis) -> bool:
    labels = table[str(analysis.target)].to_categorical()
    subjects = table[analysis.subject].to_categorical().values if analysis.subject else np.arange(len(table))
    counts = np.bincount(np.unique(np.c_[labels.values, subjects], axis=0)[:, 0])
    return bool(counts.min() >= MIN_GROUP_SIZE and (len(counts) == 2 or analysis.groups))
