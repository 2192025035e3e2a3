"""Collect warnings about the design and the results."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from neurosvm.analysis.univariate import ContrastTest
from neurosvm.dataset.cohort import Cohort
from neurosvm.dataset.study import Study
from neurosvm.learn.harmonization import count_held_out_sites
from neurosvm.learn.models import COVARIATES, ModelResult
from neurosvm.learn.task import Task
from neurosvm.learn.transformers.combat import MIN_ADAPTATION_ROWS
from neurosvm.learn.validation import compute_label_strata
from neurosvm.vbm.balance import Balance, compare_groups
from neurosvm.vbm.design import Design
from neurosvm.vbm.design_specification import is_time_varying, list_time_proxies, split_within_subjects
from neurosvm.vbm.hypotheses import MAX_FOLLOW_UP_LEVELS
from neurosvm.vbm.inference import ALPHA, voxelwise_test

_MIN_TIV_RATIO, _MAX_TIV_RATIO = 0.4, 2.5  # to the cohort's median
_MIN_EXCHANGEABLE_FRACTION = 0.5
_MAX_LISTED_IDS = 10


def compute_covariate_balance(cohort: Cohort) -> list[Balance]:
    """Compare the groups in each background variable, such as age, sex and TIV.

    Parameters
    ----------
    cohort : Cohort
        Gives the groups and the variables.

    Returns
    -------
    list of Balance
        Empty for a numeric target, and for one that varies within subjects. Variables that cannot be compared
        are left out.
    """
    if len(cohort.design.target.levels) < 2 or (
        cohort.glm and cohort.glm.subject and cohort.design.varies_within_groups
    ):
        return []
    variables = cohort.background
    if cohort.glm and cohort.glm.subject:  # the comparison reads one row of each subject
        variables = tuple(variable for variable in variables if not is_time_varying(variable, cohort.glm.subject))
    comparisons = (compare_groups(cohort.design, variable) for variable in variables)
    return [balance for balance in comparisons if balance]


def collect_warnings(
    study: Study,
    balance: Sequence[Balance],
    tests: Sequence[ContrastTest],
    models: Sequence[ModelResult],
    column_count: int,
) -> list[str]:
    """Collect the warnings of an analysis.

    Parameters
    ----------
    study : Study
        The analysed study.
    balance : sequence of Balance
        From `compute_covariate_balance`.
    tests : sequence of ContrastTest
        The univariate tests.
    models : sequence of ModelResult
        The primary model first.
    column_count : int
        The number of voxels or features that were analysed.

    Returns
    -------
    list of str
        One or two sentences each.
    """
    warnings = list(_check_balance(study, balance)) if tests or models else []
    warnings += [*_check_data(study, column_count), *_check_tests(study, tests)]
    if models:
        warnings += _check_label_permutations(study.cohort.model_cohort.design, models[0])
    if models and models[0].combat:
        warnings += _check_harmonization(study.cohort.model_cohort.design, models[0])
    for model in models:
        warnings += _check_model(study.cohort.model_cohort.design, model)
    return warnings


def describe_unseen_sites(row_counts: Mapping[str, int], task: Task) -> list[str]:
    """Say how ComBat treats the sites that it was not fitted to, given their `row_counts` by name and the `task`."""
    adapted = ", ".join(f"{site} ({count})" for site, count in row_counts.items() if count >= MIN_ADAPTATION_ROWS)
    unadjusted = ", ".join(f"{site} ({count})" for site, count in row_counts.items() if count < MIN_ADAPTATION_ROWS)
    notes = []
    if adapted:
        notes.append(
            f"Not in training, and so harmonised from their own rows, without the target: {adapted}. This centres "
            "each such site, and so removes any true difference between its mean and that of the training rows."
        )
        if not task.levels:
            notes.append(
                "At those sites, predicted, its interval and gap are offset by any such difference. gap_corrected is "
                "centred in each, so compare it only between groups of one site."
            )
    if unadjusted:
        notes.append(f"Not in training and with under {MIN_ADAPTATION_ROWS} rows, and so not harmonised: {unadjusted}.")
    return notes


def _check_harmonization(design: Design, primary: ModelResult) -> Iterator[str]:
    assert design.site is not None
    counts = count_held_out_sites(design.site.values, primary.evaluation.test_sets)
    yield from describe_unseen_sites(
        {design.site.levels[site]: count for site, count in counts.items()}, primary.spec.task
    )
    if design.target.levels:
        balance = compare_groups(design, design.site)
        p_value = balance.p_value if balance else 1
    else:
        result = voxelwise_test(design.target.values[:, None], Design(design.site), resamplings=0, equal_variance=True)
        p_value = result.p["uncorrected"][0]
    if p_value < ALPHA and primary.unharmonized:
        measure = primary.spec.task.measure
        yield (
            f"The sites differ in {design.target.name} (p = {p_value:.2g}), so harmonisation can remove some of its "
            f"effect, and scanners can inflate an unadjusted score: {measure.replace('_', ' ')} is "
            f"{primary.evaluation.score:.2f} with ComBat, and {getattr(primary.unharmonized, measure):.2f} without any "
            "adjustment for site."
        )


def _check_balance(study: Study, balance: Sequence[Balance]) -> Iterator[str]:
    adjusted_names = {variable.name for variable in study.cohort.design.confounds}
    if study.analysis.proportional:
        adjusted_names.add(str(study.tiv_column))
    for comparison in balance:
        if not comparison.is_significant:
            continue
        text = f"The groups differ in {comparison.name} (p = {comparison.p_value:.2g}), which is "
        text += "adjusted for." if comparison.name in adjusted_names else "not adjusted for."
        if comparison.has_low_overlap:
            text += " Their overlap is low, so no adjustment can separate its effect from the group effect."
        yield text


def _check_data(study: Study, column_count: int) -> Iterator[str]:
    cohort = study.cohort
    design = cohort.design
    if cohort.is_target_only and design.trial_blocks is not None and len(design.first_rows) < len(design):
        yield (
            f"The {len(design)} rows form {len(design.first_rows)} blocks (one participant's rows, or consecutive "
            "trials), which are averaged for the univariate test and permuted whole."
        )
    if cohort.change:
        yield (
            f"The models use the change per {cohort.change.time_unit} of the {len(cohort.change.weights)} subjects "
            "with two sessions or more: their weights are those of slopes. They are not saved for `predict`."
        )
    if cohort.tiv is not None:
        ratios = cohort.tiv / np.median(cohort.tiv)
        outliers = np.flatnonzero((ratios <= _MIN_TIV_RATIO) | (ratios >= _MAX_TIV_RATIO))
        if len(outliers):
            listed = ", ".join(cohort.ids[index] for index in outliers[:_MAX_LISTED_IDS])
            yield f"The {study.tiv_column} of {listed} is implausible; consider excluding them."
    dropped_count = study.shape[1] - column_count
    if dropped_count:
        yield (
            f"{dropped_count:,} of the mask's {study.shape[1]:,} voxels were excluded: "
            "a map is NaN there, or all maps are equal."
        )
    poor_ids = [session.participant_id for session in study.sessions if session.rating == "poor"]
    if poor_ids:
        listed = ", ".join(poor_ids[:_MAX_LISTED_IDS])
        yield f"{len(poor_ids)} scan(s) rated poor are included: {listed}. See quality.html."


def _check_tests(study: Study, tests: Sequence[ContrastTest]) -> Iterator[str]:
    glm = study.cohort.glm
    if glm is None:
        return
    if glm.subject and not split_within_subjects(glm.model, glm.subject)[1].any():
        yield (
            f"The {len(glm.subject.values)} rows have {len(glm.subject.levels)} values of {glm.subject.name}, within "
            "which no term varies, so the rows of each are averaged for the univariate test."
        )
    proxies = list_time_proxies(glm)
    if proxies:
        yield (
            f"{' and '.join(proxies)} changes within subjects in step with time, so the within-subject tests take "
            "each subject's mean of it."
        )
    if glm.added_terms:
        yield (
            f"The test is also adjusted for {' and '.join(glm.added_terms)}: in this sample, a curved effect of the "
            "covariate would pass for the tested one."
            + (" The models are not, unless `covariates` has it, as in age^2." if study.analysis.has_models else "")
        )
    for hypothesis in glm.hypotheses:
        levels = [
            term.factors[0].variable.levels for term in hypothesis.list_terms(glm.model) if len(term.factors) == 1
        ]
        if hypothesis.is_term and levels and len(levels[0]) > MAX_FOLLOW_UP_LEVELS:
            yield f"{hypothesis.name} has over {MAX_FOLLOW_UP_LEVELS} levels, so pairs are compared only by `contrast`."
    result = tests[0].result
    if result.exhaustive and "fwe" in result.p:
        count = 1 + result.resamplings
        yield f"Only {count} distinct resamplings exist and all were used: no corrected p can be below {1 / count:.3g}."


def _check_label_permutations(design: Design, primary: ModelResult) -> Iterator[str]:
    if primary.evaluation.is_exhaustive:
        count = 1 + len(primary.evaluation.null)
        names = ", ".join(variable.name for variable in design.confounds)
        cause = f" Labels are exchanged only between participants who are similar in {names}." if names else ""
        yield (
            f"Only {count} distinct label permutations exist and all were used: "
            f"no brain model's p can be below {1 / count:.3g}.{cause}"
        )
    if not design.target.levels or primary.evaluation.p_value is None:
        return
    strata = compute_label_strata(design)
    labels = design.target.values[design.first_rows]
    mixed_strata = [stratum for stratum in np.unique(strata) if np.ptp(labels[strata == stratum])]
    exchangeable_fraction = np.isin(strata, mixed_strata).mean()
    if exchangeable_fraction < _MIN_EXCHANGEABLE_FRACTION:
        yield (
            f"Labels are permuted among participants with similar covariates, and only {exchangeable_fraction:.0%} "
            "are in a stratum that holds more than one group, so the models' p-values have little power."
        )


def _check_model(design: Design, model: ModelResult) -> Iterator[str]:
    evaluation = model.evaluation
    if model.name == COVARIATES and (evaluation.p_value or 1) < ALPHA:
        action = "tell the groups apart" if design.target.levels else f"predict {design.target.name}"
        measure = model.spec.task.measure.replace("_", " ")
        yield f"The covariates alone {action} ({measure} {evaluation.score:.2f})."
    if evaluation.unsolved_count:
        yield f"{model.name} has no solution for {evaluation.unsolved_count} permutation(s), which are not counted."
    if not model.refit.is_saveable:
        yield f"{model.name} is not saved for `predict`: it needs external code, which a saved model cannot store."
