"""The summary metrics of an analysis, shared by summary.json and the report."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.dataset.measure_names import is_tiv_name
from neurosvm.dataset.study import Study
from neurosvm.learn.confusion import confusion_statistics
from neurosvm.learn.engine import find_best_candidate
from neurosvm.learn.models import ModelResult
from neurosvm.learn.scores import ClassScores, Scores
from neurosvm.learn.task import Task
from neurosvm.settings.method import Candidate
from neurosvm.vbm.design import Design
from neurosvm.vbm.inference import ALPHA, VbmResult

_MIN_CORRELATION_ROWS = 3


@dataclass(frozen=True, kw_only=True)
class Performance:
    """The scores of predictions. One that does not apply, or needs a class that is absent, is None.

    Attributes
    ----------
    sample_count : int
        The samples that were scored.
    case_count, control_count : int or None
        With two classes.
    balanced_accuracy, sensitivity, specificity, auc : float or None
        For classes.
    confusion : dict or None
        From `confusion_statistics`, with CASE first.
    r, r2, mae, baseline_mae : float or None
        For a numeric target. `r2` and `baseline_mae` are against predicting the training mean.
    interval_coverage : float or None
        The fraction of true values inside their 95% predictive intervals.
    """

    sample_count: int
    case_count: int | None = None
    control_count: int | None = None
    balanced_accuracy: float | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    auc: float | None = None
    confusion: dict[str, Any] | None = None
    r: float | None = None
    r2: float | None = None
    mae: float | None = None
    baseline_mae: float | None = None
    interval_coverage: float | None = None


@dataclass(frozen=True, kw_only=True)
class SignificantCounts:
    """How many voxels or features pass each threshold, and clusters pass FWE; None for a test that was not run."""

    uncorrected: int | None
    fdr: int | None
    fwe: int | None
    tfce: int | None
    clusters: int | None


@dataclass(frozen=True)
class ContrastFit:
    """One contrast of the model that was refitted on all samples. `margin` is 2 / |w|, in the kernel's space."""

    contrast: str
    support_vector_count: int
    dual_objective: float | None
    margin: float | None


@dataclass(frozen=True)
class CandidateScore:
    """A candidate of a search, its mean inner score (None if it never had a solution), and the folds that chose it."""

    candidate: Candidate
    inner_score: float | None
    fold_count: int


def measure_performance(task: Task, outputs: Array, truth: Array, groups: Array | None = None) -> Performance | None:
    """Score predictions.

    Parameters
    ----------
    task : Task
        The prediction task.
    outputs : ndarray of shape (outputs, samples)
        NaN for a sample that was not tested.
    truth : ndarray of shape (samples,)
        Codes of classes, or numbers.
    groups : ndarray of shape (samples,), optional
        Groups to score one by one, whose scores are averaged.

    Returns
    -------
    Performance or None
        None if no sample was tested.
    """
    is_tested = ~np.isnan(outputs[0])
    if not is_tested.any():
        return None
    scores = task.compute_scores(outputs, truth, groups)
    truth = truth[is_tested]
    if not isinstance(scores, Scores | ClassScores):
        errors = Performance(sample_count=len(truth), mae=scores.mae, baseline_mae=scores.baseline_mae)
        limits = task.compute_prediction_limits(outputs[:, is_tested])
        if limits is not None:
            errors = replace(errors, interval_coverage=float(np.mean((limits[0] <= truth) & (truth <= limits[1]))))
        is_correlatable = len(truth) >= _MIN_CORRELATION_ROWS and np.ptp(truth)
        return replace(errors, r=scores.r, r2=scores.r2) if is_correlatable else errors

    class_count = len(task.levels)
    predicted = task.predict(outputs[:, is_tested])
    counts = np.bincount(truth * class_count + predicted, minlength=class_count**2).reshape(class_count, -1)
    confusion = confusion_statistics(counts[::-1, ::-1], task.levels[::-1])
    performance = Performance(sample_count=len(truth), confusion=confusion)
    if counts.sum(axis=1).all():
        performance = replace(performance, balanced_accuracy=scores.balanced_accuracy, auc=scores.auc)
    if isinstance(scores, ClassScores):
        return performance
    performance = replace(performance, case_count=scores.cases, control_count=scores.controls)
    if scores.cases and scores.controls:
        return replace(performance, sensitivity=scores.sensitivity, specificity=scores.specificity)
    if scores.cases:
        return replace(performance, sensitivity=confusion["accuracy"])
    return replace(performance, specificity=confusion["accuracy"])


def measure_site_performance(model: ModelResult, design: Design) -> dict[str, Performance | None]:
    """Score a model's held-out predictions at each site.

    Parameters
    ----------
    model : ModelResult
        Gives the predictions.
    design : Design
        Gives the truth and the sites.

    Returns
    -------
    dict of str to Performance or None
        By site; empty without a site.
    """
    if design.site is None:
        return {}
    performances = {}
    for code, level in enumerate(design.site.levels):
        rows = design.site.values == code
        outputs = model.evaluation.outputs[:, rows]
        performances[level] = measure_performance(model.spec.task, outputs, design.target.values[rows])
    return performances


def correlate_gaps(model: ModelResult, design: Design) -> dict[str, float | None]:
    """Correlate the "gap" and "gap_corrected" of `model` with the target of `design`; nothing for groups."""
    if model.gaps is None:
        return {}
    correlations: dict[str, float | None] = {}
    for name, gaps in (("gap", model.gaps.raw), ("gap_corrected", model.gaps.corrected)):
        pairs = np.c_[gaps, design.target.values][~np.isnan(gaps)]
        is_defined = len(pairs) >= _MIN_CORRELATION_ROWS and np.ptp(pairs, axis=0).all()
        correlations[name] = float(np.corrcoef(pairs.T)[0, 1]) if is_defined else None
    return correlations


def count_scored_groups(model: ModelResult, design: Design) -> int:
    """Count the groups, such as sites, whose scores were averaged; 0 if `model` was scored on all rows of `design`."""
    groups = model.spec.task.list_scored_groups(model.evaluation.outputs, design.target.values, design.score_groups)
    return len(groups)


def count_significant(test: VbmResult, cluster_forming_p: float) -> SignificantCounts:
    """Count the significant columns and clusters of `test`: at 0.05, or at `cluster_forming_p` if uncorrected."""

    def count(correction: str, threshold: float = ALPHA) -> int | None:
        return int(np.sum(test.p[correction] < threshold)) if correction in test.p else None

    cluster_count = None
    if "clusterfwe" in test.p:
        cluster_count = len(np.unique(test.cluster[test.p["clusterfwe"] < ALPHA]))
    return SignificantCounts(
        uncorrected=count("uncorrected", cluster_forming_p),
        fdr=count("fdr"),
        fwe=count("fwe"),
        tfce=count("tfce"),
        clusters=cluster_count,
    )


def count_complete_pairs(design: Design) -> int:
    """Count the participants in a paired test; 0 if `design` is not paired."""
    return int(np.sum(np.bincount(design.cv_groups[design.first_rows]) > 1)) if design.is_paired else 0


def list_permutation_strata(design: Design) -> list[str]:
    """List the names of the variables of `design` within whose levels the labels are permuted."""
    variables = [design.site, design.cv_group if design.varies_within_groups else None]
    return list(dict.fromkeys(variable.name for variable in variables if variable))


def get_tiv_handling(study: Study) -> Literal["divided", "covariate", "target", "not adjusted"]:
    """Return how `study` handles total intracranial volume."""
    design = study.cohort.design
    if study.analysis.proportional:
        return "divided"
    if any(is_tiv_name(variable.name) or variable.name == study.tiv_column for variable in design.covariates):
        return "covariate"
    return "target" if is_tiv_name(design.target.name) else "not adjusted"


def describe_contrast_fits(model: ModelResult) -> list[ContrastFit]:
    """Describe each contrast of `model` as refitted on all samples; none for a learner without support vectors."""
    if not model.spec.learner.has_support_vectors:
        return []
    task = model.spec.task
    dual = model.refit.dual_model
    fits = []
    for index, (objective, squared_norm) in enumerate(zip(dual.objectives, dual.squared_norms, strict=True)):
        has_margin = squared_norm > 0 and _is_classification(task)
        fits.append(
            ContrastFit(
                contrast=task.contrast_names[index],
                support_vector_count=int(np.count_nonzero(dual.coefficients[index])),
                # libsvm rescales nu-SVC's solution, and its objective is lost.
                dual_objective=float(objective) if model.spec.learner.has_dual_objective else None,
                margin=float(2 / np.sqrt(squared_norm)) if has_margin else None,
            )
        )
    return fits


def count_training_errors(model: ModelResult, design: Design) -> int | None:
    """Count the samples of `design` that the refitted `model` misclassifies; None unless it is a classifier."""
    task = model.spec.task
    return (
        int(np.sum(task.predict(model.refit.training_outputs) != design.target.values))
        if _is_classification(task)
        else None
    )


def score_candidates(model: ModelResult) -> list[CandidateScore]:
    """Score each candidate of `model`, the simplest first; none if it did not search."""
    inner_scores = model.evaluation.inner_scores
    if inner_scores is None:
        return []
    fold_counts = np.bincount(find_best_candidate(inner_scores), minlength=inner_scores.shape[1])
    return [
        CandidateScore(candidate, _average_inner_score(model, inner_scores[:, index]), int(fold_counts[index]))
        for index, candidate in enumerate(model.spec.candidates)
    ]


def list_fold_choices(model: ModelResult) -> list[CandidateScore]:
    """List the candidate that each fold of `model` chose, with its inner score there; none if it did not search."""
    inner_scores = model.evaluation.inner_scores
    if inner_scores is None:
        return []
    return [
        CandidateScore(model.spec.candidates[best], _average_inner_score(model, fold_merits[[best]]), 1)
        for fold_merits, best in zip(inner_scores, find_best_candidate(inner_scores), strict=True)
    ]


def _is_classification(task: Task) -> bool:
    return bool(task.levels) and not task.one_class


def _average_inner_score(model: ModelResult, inner_scores: Array) -> float | None:
    """A search maximises the negative error of a regression, so the sign is restored."""
    solved = inner_scores[np.isfinite(inner_scores)]
    sign = 1 if model.spec.task.levels else -1
    return float(sign * solved.mean()) if len(solved) else None
