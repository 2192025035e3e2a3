"""Build a cohort from a table of samples and the analysis settings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from neurosvm._utils.typing import Array
from neurosvm.dataset.change import build_change_cohort
from neurosvm.dataset.cohort import Cohort
from neurosvm.dataset.formula_design import (
    build_descriptive_design,
    list_categorical_columns,
    list_coding_notes,
    list_formula_columns,
    read_formula,
    read_glm_design,
    read_subject,
    resolve_subject,
)
from neurosvm.dataset.identifiers import match_identifiers, normalise_identifier
from neurosvm.dataset.normative import (
    list_default_columns,
    list_normative_notes,
    read_labels,
    read_normative_design,
    resolve_comparisons,
)
from neurosvm.dataset.row_filter import apply_filter
from neurosvm.dataset.samples import SampleTable
from neurosvm.dataset.suggestions import format_suggestions
from neurosvm.dataset.tables import Column, Table
from neurosvm.dataset.variables import (
    get_column_name,
    read_background_variable,
    read_covariate,
    read_factor_variable,
    read_target,
    read_tiv,
)
from neurosvm.errors import InputError, reject_unused_options
from neurosvm.settings import Analysis
from neurosvm.vbm.design import Design, Variable
from neurosvm.vbm.design_specification import add_curvature_terms, check_estimable
from neurosvm.vbm.formula import Formula
from neurosvm.vbm.glm_design import GlmDesign, build_target_design

_DEFAULT_BACKGROUND = ("age", "sex", "gender", "site")
_MAX_SORT_COLUMNS = 50  # whose cells order the rows of one subject


def select_eligible(samples: SampleTable, analysis: Analysis, required: Sequence[str] = ()) -> SampleTable:
    """Exclude rows by `exclude`, `where` and `groups`, and for missing values.

    Parameters
    ----------
    samples : SampleTable
        The candidate rows.
    analysis : Analysis
        Names the columns of the design, which must have values.
    required : sequence of str
        Further columns that must have values.

    Returns
    -------
    SampleTable
        The eligible rows.
    """
    names = [
        analysis.target,
        *map(get_column_name, analysis.covariates),
        analysis.site,
        analysis.cv_group,
        analysis.subject,
    ]
    if analysis.longitudinal and "session_id" in samples.table:
        names.append("session_id")
    # The column that "tiv" stands for is among `required`.
    names += [name for name in list_formula_columns(analysis) if name.lower() != "tiv" or name in samples.table]
    names += [*required, *list_default_columns(samples.table, analysis)]
    required_names = [samples.table.get_name(name) for name in names if name]
    eligible = samples
    if analysis.exclude:
        eligible = _exclude_by_identifier(eligible, analysis.exclude)
    if analysis.where:
        eligible = apply_filter(eligible, analysis.where)
    if analysis.target and analysis.groups:
        _check_groups(samples.table[analysis.target], analysis.groups)
        eligible = _exclude_other_groups(eligible, analysis.target, analysis.groups)
    return eligible.exclude_incomplete(required_names)


def resolve_analysis(samples: SampleTable, analysis: Analysis) -> Analysis:
    """Return `analysis` with the defaults that depend on the eligible `samples`."""
    return resolve_comparisons(samples, resolve_subject(samples, analysis))


def build_cohort(
    samples: SampleTable,
    analysis: Analysis,
    *,
    tiv_column: str | None = None,
    background_columns: Sequence[str] = (),
    features: Sequence[str] = (),
    allow_trials: bool = False,
) -> Cohort:
    """Sort the samples, and read and check their design.

    Parameters
    ----------
    samples : SampleTable
        From `select_eligible`.
    analysis : Analysis
        From `resolve_analysis`. It names the columns of the design.
    tiv_column : str, optional
        The column of total intracranial volume.
    background_columns : sequence of str
        Columns in which the groups are compared, in addition to the confounds, age, sex, site and TIV.
    features : sequence of str
        The feature columns, which the cohort's notes and digest do not cover.
    allow_trials : bool
        Whether, with `cv_group`, rows without identifiers or with several labels for each are a time series.

    Returns
    -------
    Cohort
        `samples.select_rows(cohort.rows)` gives the samples in its order.
    """
    if not samples.ids:
        counts = Counter(reason for _, reason in samples.excluded).most_common(3)
        raise InputError("every row is excluded: " + "; ".join(f"{reason} ({count})" for reason, count in counts))
    is_target_only = not (analysis.names_contrasts or analysis.subject)
    samples, trial_blocks = _sort_samples(
        samples, analysis, allow_trials and bool(analysis.target) and not analysis.longitudinal
    )
    table = samples.table
    try:
        design, glm = _build_designs(samples, analysis, tiv_column, trial_blocks, is_target_only)
        normative = None
        if analysis.normative:
            subjects = read_subject(samples, analysis.subject).values if analysis.subject else design.units
            normative = read_normative_design(table, analysis, tiv_column, subjects)
    except InputError as error:
        message = str(error) if str(error).startswith(table.list_sources()) else f"{table.source}: {error}"
        if analysis.where:
            message += f" (after `where` {analysis.where}, {len(samples.ids)} rows are left)"
        if analysis.longitudinal and "session_id" in message:
            message += (
                "; if sessions differ between subjects, give a time such as years in `covariates`, or use `where`"
            )
        missing = Counter(reason for _, reason in samples.excluded if reason.startswith("no value"))
        message += "".join(f"; {count} row(s) have {reason}" for reason, count in missing.most_common(1))
        raise InputError(message) from None
    session_columns = ["session_id"] if analysis.subject else []
    background = _read_background(table, design, [*filter(None, [tiv_column]), *background_columns, *session_columns])
    tiv = read_tiv(table[tiv_column]) if tiv_column else None
    baseline_variables = design.confounds
    covariate_names = {covariate.name for covariate in design.covariates}
    if tiv_column and analysis.proportional and table.get_name(tiv_column) not in covariate_names:
        baseline_variables += (read_covariate(table, tiv_column),)
    notes = list_coding_notes(glm, analysis) if glm else []
    if normative:
        notes += list_normative_notes(table, analysis, normative)
        described = {variable.name for variable in background}
        background += tuple(variable for variable in normative.variables if variable.name not in described)
    omitted = set(features) - {variable.name for variable in background}
    metadata = table.take_columns([position for position, name in enumerate(table.names) if name not in omitted])
    cohort = Cohort(
        ids=samples.ids,
        has_identifiers=samples.id_column is not None,
        rows=samples.rows,
        excluded=samples.excluded,
        notes=(*metadata.list_notes(), *notes),
        design=design,
        glm=glm,
        is_target_only=is_target_only,
        tiv=tiv,
        baseline_variables=baseline_variables,
        background=background,
        table_digest=metadata.compute_digest(),
        normative=normative,
    )
    if not (analysis.longitudinal and analysis.has_models):
        return cohort
    session = read_factor_variable(table["session_id"], True) if "session_id" in table else None
    try:
        return replace(
            cohort, change=build_change_cohort(cohort, read_subject(samples, str(analysis.subject)), session)
        )
    except InputError as error:
        raise InputError(f"{table.source}: {error}") from None


def _exclude_by_identifier(samples: SampleTable, identifiers: Sequence[str]) -> SampleTable:
    source = samples.table.source
    if samples.id_column is None:
        raise InputError(f"`exclude` needs identifiers, and {source} has no participant_id column")
    matches = match_identifiers(identifiers, [*samples.ids, *dict(samples.excluded)])
    unknown = [identifier for identifier, rows in zip(identifiers, matches, strict=True) if not rows]
    if unknown:
        raise InputError(f"`exclude` names {', '.join(unknown)}, which {source} does not have")
    matched = {row for rows in matches for row in rows}
    # This reason is stored in summary.json, so its spelling is released.
    return samples.exclude(["excluded by --exclude" if row in matched else None for row in range(len(samples.ids))])


def _check_groups(column: Column, groups: Sequence[str]) -> None:
    present = {column.get_key(label): label for label in dict.fromkeys(column.to_labels()) if label}
    for group in groups:
        if column.get_key(group) not in present:
            raise InputError(
                f"{column.source}: no row with data has '{group}' in '{column.name}'; "
                + format_suggestions(group, present.values())
            )
    if len(set(map(column.get_key, groups))) < len(groups):
        raise InputError("`groups` names one group twice")


def _exclude_other_groups(samples: SampleTable, target: str, groups: Sequence[str]) -> SampleTable:
    column = samples.table[target]
    selected = set(map(column.get_key, groups))
    labels = column.to_labels()
    reasons: dict[str | None, str] = {
        label: f"{column.name} is '{label}', which is not compared"
        for label in set(labels)
        if label and column.get_key(label) not in selected
    }
    return samples.exclude([reasons.get(label) for label in labels])


def _build_designs(
    samples: SampleTable, analysis: Analysis, tiv_column: str | None, trial_blocks: Array | None, is_target_only: bool
) -> tuple[Design, GlmDesign | None]:
    """Return `Cohort.design` and `Cohort.glm`."""
    table = samples.table
    design = None
    glm = None
    if analysis.target:
        design = _build_target_design(table, analysis, tiv_column, trial_blocks)
        if is_target_only and analysis.compares_groups:
            design.check()
    if design and is_target_only and not analysis.no_vbm:
        glm = build_target_design(design)
    elif not analysis.no_vbm:
        glm = read_glm_design(samples, analysis, tiv_column, design.target if design else None)
        check_estimable(glm, equal_variance=analysis.equal_variance)
    if glm and not analysis.equal_variance:
        glm = add_curvature_terms(glm)
    if design is None:
        assert glm is not None
        design = build_descriptive_design(glm)
    elif analysis.has_models and not is_target_only:
        design.check()

    used_names = {variable.name for variable in (design.target, *design.confounds, design.cv_group) if variable}
    unused_names = set(map(table.get_name, analysis.categorical)) - used_names
    reject_unused_options({"categorical": unused_names}, "the target, the covariates and the formula")
    return design, glm


def _build_target_design(
    table: Table, analysis: Analysis, tiv_column: str | None, trial_blocks: Array | None
) -> Design:
    formula = read_formula(table, analysis, tiv_column) if analysis.formula else Formula(())
    categorical = list_categorical_columns(table, analysis, formula)
    column = table[str(analysis.target)]
    if analysis.normative and not analysis.groups:
        target = read_labels(column, analysis)
    elif analysis.names_contrasts and not (analysis.has_models or analysis.groups):
        target = read_factor_variable(column, column.name in categorical)
    else:
        target = read_target(column, replace(analysis, categorical=tuple(categorical)))
    site = table[analysis.site].to_categorical() if analysis.site else None
    cv_group = table[analysis.cv_group].to_categorical() if analysis.cv_group else None

    terms = [term for name in analysis.covariates for term in (get_column_name(name), name)]
    # The models are adjusted for the formula's other columns, and for the square of one that has a curved effect.
    for factor in formula.factors:
        if factor.column != target.name:
            terms += [factor.column, f"{factor.column}^2"] if factor.function else [factor.column]
    adjusts_for_tiv = not (analysis.no_tiv or analysis.proportional)
    if tiv_column and adjusts_for_tiv and table.get_name(tiv_column) != target.name:
        terms.append(tiv_column)
    variables = [read_covariate(table, term, categorical) for term in dict.fromkeys(terms)]
    covariates = {variable.name: variable for variable in variables}
    if site:
        covariates.pop(site.name, None)
    return Design(target, tuple(covariates.values()), site, cv_group, trial_blocks)


def _read_background(table: Table, design: Design, names: Sequence[str]) -> tuple[Variable, ...]:
    """Return the confounds that are not squares, then whichever of the default columns and `names` the table has."""
    background = {
        variable.name: variable for variable in design.confounds if get_column_name(variable.name) == variable.name
    }
    for name in (*_DEFAULT_BACKGROUND, *names):
        column = table.find(name)
        if column and column.name != design.target.name and column.name not in background:
            background[column.name] = read_background_variable(column)
    return tuple(background.values())


def _sort_samples(samples: SampleTable, analysis: Analysis, allow_trials: bool) -> tuple[SampleTable, Array | None]:
    """Return the samples in canonical order, and the codes of the rows that must be permuted together, if any."""
    table = samples.table
    _check_subjects(samples, analysis)
    if samples.id_column is None:
        is_series = allow_trials and analysis.cv_group
        return samples, _find_trial_blocks(table, analysis) if is_series else None
    subjects = [normalise_identifier(identifier) for identifier in samples.ids]
    is_repeated = pd.Index(subjects, dtype=object).duplicated(keep=False)
    if not is_repeated.any():
        return samples.take(sorted(range(len(subjects)), key=subjects.__getitem__)), None

    labels = table[analysis.target].to_categorical().values if analysis.target else np.zeros(len(table), int)
    groups = table[str(analysis.cv_group)].to_categorical().values
    by_subject = pd.DataFrame({"label": labels, "group": groups}).groupby(np.array(subjects, object))
    is_within_subject = (by_subject["label"].nunique() > 1).mean() > 0.5
    if allow_trials and is_within_subject:
        return samples, _find_trial_blocks(table, analysis)
    is_split = by_subject["group"].transform("last").to_numpy() != groups
    if is_split.any() and not is_within_subject and (analysis.has_models or not analysis.subject):
        raise InputError(
            f"{table.source}: the rows of '{samples.ids[is_split.argmax()]}' are in more than one "
            f"'{analysis.cv_group}', so they would be on both sides of a split; give `cv_group` {samples.id_column}"
        )
    contents = table.cells.iloc[:, :_MAX_SORT_COLUMNS].to_numpy(object, na_value="").tolist()
    order = sorted(range(len(subjects)), key=lambda row: (subjects[row], [cell.casefold() for cell in contents[row]]))
    blocks = np.unique([f"{subjects[row]}\0{labels[row]}" for row in order], return_inverse=True)[1]
    return samples.take(order), blocks


def _check_subjects(samples: SampleTable, analysis: Analysis) -> None:
    """A participant's rows must be in one `subject`, and for the models a subject's rows in one `cv_group`."""
    if not analysis.subject:
        return
    table = samples.table
    subjects = table[analysis.subject].to_labels()
    nestings = [([normalise_identifier(identifier) for identifier in samples.ids], samples.ids, analysis.subject)]
    if analysis.has_models:
        nestings.append((list(map(str, subjects)), list(map(str, subjects)), str(analysis.cv_group)))
    for keys, names, column in nestings:
        first_labels: dict[str, str | None] = {}
        for key, name, label in zip(keys, names, table[column].to_labels(), strict=True):
            if first_labels.setdefault(key, label) != label:
                raise InputError(
                    f"{table.source}: the rows of '{name}' have more than one '{column}' ({first_labels[key]} and "
                    f"{label}), so they would be taken as independent"
                )


def _find_trial_blocks(table: Table, analysis: Analysis) -> Array:
    """Number the runs of consecutive rows that have one label and one `cv_group`."""
    labels = table[str(analysis.target)].to_categorical().values
    groups = table[str(analysis.cv_group)].to_categorical().values
    return np.cumsum(np.r_[0, (np.diff(labels) != 0) | (np.diff(groups) != 0)])
