"""Read the columns of a formula from a table, and build the design that it tests."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from neurosvm.dataset.change import is_time
from neurosvm.dataset.identifiers import normalise_identifier
from neurosvm.dataset.samples import SampleTable, list_identifier_columns
from neurosvm.dataset.tables import Table
from neurosvm.dataset.variables import get_column_name, read_factor_variable
from neurosvm.errors import InputError
from neurosvm.settings import Analysis
from neurosvm.vbm.design import MAX_CLASS_CODES, MIN_LARGE_GROUP_SIZE, Design, Variable
from neurosvm.vbm.design_specification import is_time_varying
from neurosvm.vbm.formula import Factor, Formula, parse_formula
from neurosvm.vbm.glm_design import GlmDesign, build_formula_design

# Rescans of one head differ in TIV by about 1%, and siblings by several percent.
_MAX_RESCAN_TIV_DEVIATION = 0.015


def list_formula_columns(analysis: Analysis) -> tuple[str, ...]:
    """List the columns that `analysis.formula` names; none without a formula."""
    return parse_formula(analysis.formula).columns if analysis.formula else ()


def resolve_subject(samples: SampleTable, analysis: Analysis) -> Analysis:
    """Fill in the columns of dependent rows.

    Parameters
    ----------
    samples : SampleTable
        The eligible rows.
    analysis : Analysis

    Returns
    -------
    Analysis
        `subject` defaults to a repeated identifier, and `cv_group` to `subject`. With a formula, which has no other way
        to respect `cv_group`, that becomes `subject` or, for large groups of distinct participants, `site`.
    """
    subject = analysis.subject
    site = analysis.site
    if subject is None and (analysis.names_contrasts or analysis.longitudinal or not analysis.cv_group):
        subject = _find_repeated_identifier(samples, analysis)
        if subject is None and analysis.cv_group:
            group_count = len(samples.table[analysis.cv_group].to_categorical().levels)
            if samples.id_column and len(samples.ids) >= MIN_LARGE_GROUP_SIZE * group_count:
                site = site or analysis.cv_group
            else:
                subject = analysis.cv_group
    analysis = replace(analysis, subject=subject, site=site, cv_group=analysis.cv_group or subject)
    return _resolve_longitudinal(samples, analysis) if analysis.longitudinal else analysis


def _resolve_longitudinal(samples: SampleTable, analysis: Analysis) -> Analysis:
    """Without a formula, test whether a target that is constant in each subject interacts with time."""
    table = samples.table
    if analysis.subject is None:
        raise InputError(f"{table.source}: `longitudinal` needs participants with more than one row or session")
    if analysis.no_vbm:
        return analysis
    subject = read_subject(samples, analysis.subject)
    session = read_factor_variable(table["session_id"], True) if "session_id" in table else None
    names = [*list_formula_columns(analysis), *map(get_column_name, analysis.covariates)]
    variables = [read_factor_variable(table[name], name in analysis.categorical) for name in names if name in table]
    varying = [variable for variable in variables if is_time_varying(variable, subject)]
    if analysis.formula:
        slow_times = [variable.name for variable in variables if is_time(variable, subject, session)]
        if slow_times and not varying:
            raise InputError(
                f"{table.source}: '{slow_times[0]}' differs mostly between subjects, so `formula` would test no "
                "change; use a column of the time since each subject's first session"
            )
        return analysis
    target = table[str(analysis.target)]
    if is_time_varying(read_factor_variable(target, False), subject):
        return analysis
    times = [_quote_name(variable.name) for variable in varying if is_time(variable, subject, session)]
    if not (times or session):
        raise InputError(f"{table.source}: `longitudinal` needs a column session_id, or a time in `covariates`")
    time = times[0] if times else "C(session_id)" if table["session_id"].is_numeric() else "session_id"
    target_name = _quote_name(target.name)
    return replace(
        analysis, formula=f"{target_name} * {time}", contrast=analysis.contrast or (f"{target_name}:{time}",)
    )


def _quote_name(name: str) -> str:
    return name if name.isidentifier() and name.isascii() else f"`{name}`"


def read_formula(table: Table, analysis: Analysis, tiv_column: str | None) -> Formula:
    """Parse `formula`, and add the target, the covariates, TIV and the site.

    Parameters
    ----------
    table : Table
    analysis : Analysis
    tiv_column : str or None
        What "tiv" stands for if `table` has no such column. It is added unless `analysis` excludes that.

    Returns
    -------
    Formula
        Whose columns are spelt as in the header of `table`.
    """
    formula = Formula(())
    if analysis.formula:
        formula = parse_formula(analysis.formula).rename_columns(lambda name: _find_name(table, name, tiv_column))
    factors = []
    if analysis.target and table.get_name(analysis.target) not in formula.columns:
        factors.append(Factor(table.get_name(analysis.target)))
    for term in analysis.covariates:
        column = table.get_name(get_column_name(term))
        factors += [Factor(column)] if get_column_name(term) == term else [Factor(column), Factor(column, "I", 2)]
    is_adjusted = not (analysis.no_tiv or analysis.proportional)
    added_columns = [table.get_name(name) for name in (is_adjusted and tiv_column, analysis.site) if name]
    factors += [Factor(column) for column in added_columns if column not in formula.columns]
    return formula.add_main_effects(factors)


def list_categorical_columns(table: Table, analysis: Analysis, formula: Formula) -> set[str]:
    """List the columns whose numbers are labels: those in C(), in `categorical`, and the site."""
    names = [factor.column for term in formula.terms for factor in term.factors if factor.is_categorical]
    return set(map(table.get_name, [*names, *analysis.categorical, *filter(None, [analysis.site])]))


def read_glm_design(
    samples: SampleTable, analysis: Analysis, tiv_column: str | None, target: Variable | None
) -> GlmDesign:
    """Build the design of an analysis that has a formula, contrasts or repeated measures.

    Parameters
    ----------
    samples : SampleTable
        The included rows, in the cohort's order.
    analysis : Analysis
        From `resolve_subject`. Without `contrast`, the terms of the formula that hold the target are tested, or without
        a target all the terms of `formula`.
    tiv_column : str or None
    target : Variable or None
        Its order of levels is kept.

    Returns
    -------
    GlmDesign
    """
    table = samples.table
    formula = read_formula(table, analysis, tiv_column)
    categorical = list_categorical_columns(table, analysis, formula)
    variables = {name: read_factor_variable(table[name], name in categorical) for name in formula.columns}
    if target and target.name in variables and (target.levels or target.name not in categorical):
        variables[target.name] = target
    subject = read_subject(samples, analysis.subject) if analysis.subject else None
    if subject and subject.name in variables:
        raise InputError(f"'{subject.name}' identifies repeated measures, and so cannot be a term of the model")
    if subject and tiv_column and table.get_name(tiv_column) in variables:
        tiv = variables[table.get_name(tiv_column)]
        variables[tiv.name] = _average_rescans(tiv, subject)

    contrasts: Sequence[str | int] = analysis.contrast
    if not contrasts:
        contrasts = [
            index
            for index, term in enumerate(formula.terms)
            if target is None or any(factor.column == target.name for factor in term.factors)
        ]
        if target is None:
            contrasts = contrasts[: len(parse_formula(str(analysis.formula)).terms)]
    site = variables[table.get_name(analysis.site)] if analysis.site else None
    aliases = {"tiv": table.get_name(tiv_column)} if tiv_column and "tiv" not in table else {}
    return build_formula_design(formula, variables, contrasts, site=site, subject=subject, aliases=aliases)


def build_descriptive_design(glm: GlmDesign) -> Design:
    """Describe a cohort that has no target by the first tested grouping, or else by the first tested variable."""
    model = glm.model
    tested = [factor.variable for item in glm.hypotheses for term in item.list_terms(model) for factor in term.factors]
    designs = [Design(variable.to_groups(), cv_group=glm.subject) for variable in tested]
    first = min(designs, key=lambda design: (not design.target.levels, design.varies_within_groups))
    others = [variable for variable in model.variables.values() if variable.name != first.target.name]
    return replace(first, covariates=tuple(others))


def list_coding_notes(glm: GlmDesign, analysis: Analysis) -> list[str]:
    """Note each column of `analysis.formula` whose few whole numbers may be codes, but were taken as quantities."""
    if not analysis.formula:
        return []
    notes = []
    for variable in glm.model.variables.values():
        values = np.unique(variable.values)
        if not variable.levels and 2 < len(values) <= MAX_CLASS_CODES and np.array_equal(values, values.round()):
            notes.append(
                f"{variable.name} has {len(values)} whole numbers and is modelled as a quantity; "
                f"if they are codes, write C({variable.name})."
            )
    return notes


def _find_repeated_identifier(samples: SampleTable, analysis: Analysis) -> str | None:
    """The column of `samples.ids` if they repeat, or else another that does: the first may identify scans."""
    if len(set(map(normalise_identifier, samples.ids))) < len(samples.ids):
        return samples.id_column
    table = samples.table
    names = [
        analysis.target,
        analysis.site,
        *map(get_column_name, analysis.covariates),
        *list_formula_columns(analysis),
    ]
    design_names = {table.get_name(name) for name in names if name and name in table}
    for column in list_identifier_columns(table):
        if column.name not in design_names and all(column.text) and len(set(column.text)) < len(table):
            return column.name
    return None


def _find_name(table: Table, name: str, tiv_column: str | None) -> str:
    return table.get_name(tiv_column if tiv_column and name.lower() == "tiv" and name not in table else name)


def read_subject(samples: SampleTable, name: str) -> Variable:
    """Read the column `name` of `samples` as subjects. Two spellings of one identifier are one subject."""
    column = samples.table[name]
    if column.name != samples.id_column:
        return column.to_categorical()
    return Variable.from_labels(column.name, [normalise_identifier(identifier) for identifier in samples.ids])


def _average_rescans(tiv: Variable, subject: Variable) -> Variable:
    """A head keeps its size, so adjusting a change for the error in measuring it would add noise and bias."""
    row_counts = np.bincount(subject.values)
    means = (np.bincount(subject.values, tiv.values) / row_counts)[subject.values]
    deviations = np.abs(tiv.values / means - 1)[row_counts[subject.values] > 1]
    is_one_head = len(deviations) and np.median(deviations) < _MAX_RESCAN_TIV_DEVIATION
    return replace(tiv, values=means) if is_one_head and not tiv.levels else tiv
