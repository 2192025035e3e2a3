"""Reduce repeated measures to each subject's rate of change, from which the models predict."""

import re
from dataclasses import replace

import numpy as np

from neurosvm.dataset.cohort import ChangeCohort, Cohort
from neurosvm.errors import InputError
from neurosvm.vbm.design import Design, Variable
from neurosvm.vbm.design_specification import is_time_varying

_TIME_WORD = re.compile(r"age|time|timepoint|years?|yrs?|months?|mo|weeks?|wks?|days?|interval")
_TIME_QUALIFIER = re.compile(
    r"at|in|of|since|from|after|first|baseline|bl|follow|up|followup|fu|elapsed|study|scan|mri|visit|session|point"
)


def build_change_cohort(cohort: Cohort, subject: Variable, session: Variable | None) -> ChangeCohort | None:
    """Build the cohort of subjects that have two times or more.

    Parameters
    ----------
    cohort : Cohort
        With a row for each session.
    subject : Variable
        Each row's subject.
    session : Variable or None
        Each row's session. Time is the first covariate that `is_time` accepts, or else the order of the sessions.

    Returns
    -------
    ChangeCohort or None
        None if the target itself varies within subjects, so that the models predict it for each row.
    """
    design = cohort.design
    if is_time_varying(design.target, subject):
        return None
    varying = [variable for variable in design.confounds if is_time_varying(variable, subject)]
    candidates = [variable for variable in design.confounds if is_time(variable, subject, session)]
    candidates += [session] if session else varying
    if not candidates:
        raise InputError("`longitudinal` needs a column session_id, or a time in `formula`")
    time = candidates[0]

    first_rows = []
    weights = []
    for code in np.unique(subject.values):
        rows = np.flatnonzero(subject.values == code)
        deviations = time.values[rows] - time.values[rows].mean()
        if np.ptp(time.values[rows]) == 0:
            continue
        if np.ptp(design.target.values[rows]):
            raise InputError(f"'{design.target.name}' differs between the sessions of {cohort.ids[rows[0]]}")
        first_rows.append(int(rows[time.values[rows].argmin()]))
        weights.append(np.zeros(len(design), np.float32))
        weights[-1][rows] = deviations / (deviations @ deviations)
    if not first_rows:
        raise InputError(f"`longitudinal` needs subjects with more than one {time.name}")

    def take(variable: Variable) -> Variable:
        return Variable(variable.name, variable.values[first_rows], variable.levels)

    def take_baselines(variables: tuple[Variable, ...]) -> tuple[Variable, ...]:
        names = {
            variable.name.removesuffix("^2") for variable in (time, *varying) if is_time_varying(variable, subject)
        }
        return tuple(
            take(variable).drop_unused_levels()
            for variable in variables
            if variable.name.removesuffix("^2") not in names
        )

    subject_design = Design(
        take(design.target),
        take_baselines(design.covariates),
        design.site and take(design.site).drop_unused_levels(),
        design.cv_group and take(design.cv_group).drop_unused_levels(),
    )
    subject_design.check()
    subjects = replace(
        cohort,
        ids=[cohort.ids[row] for row in first_rows],
        rows=[cohort.rows[row] for row in first_rows],
        design=subject_design,
        glm=None,
        tiv=None if cohort.tiv is None else cohort.tiv[first_rows],
        baseline_variables=take_baselines(cohort.baseline_variables),
        background=tuple(take(variable) for variable in cohort.background if not is_time_varying(variable, subject)),
    )
    return ChangeCohort(subjects, np.array(weights), "session" if time.levels else f"unit of {time.name}")


def is_time(variable: Variable, subject: Variable, session: Variable | None) -> bool:
    """Return whether `variable` is a number that measures time within the levels of `subject`.

    Either its whole name is that of a time, as "years_since_baseline" is and "reaction_time" is not, and it differs
    between each subject's rows; or it counts from an origin and rises with every `session`.
    """
    if variable.levels or variable.name.endswith("^2"):
        return False
    order = np.lexsort((variable.values if session is None else session.values, subject.values))
    values = variable.values[order]
    is_continued = np.diff(subject.values[order]) == 0
    steps = np.diff(values)[is_continued]
    if not steps.size:
        return False
    words = [word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", variable.name)]
    other_words = [word for word in words if not _TIME_WORD.fullmatch(word)]
    has_time_word = len(other_words) < len(words)
    if has_time_word and all(map(_TIME_QUALIFIER.fullmatch, other_words)):
        return bool(steps.all())
    has_origin = (has_time_word and {"since", "from", "after"} & set(words)) or not values[
        np.r_[True, ~is_continued]
    ].any()
    return bool(session is not None and has_origin and (steps > 0).all())
