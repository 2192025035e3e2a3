"""The content of an analysis's `summary.json`, in format 1: the summary metrics and the settings."""

from collections.abc import Sequence
from importlib.metadata import version
from platform import python_version
from typing import Any

import numpy as np

from neurosvm import METHOD_VERSION, __version__
from neurosvm.analysis import metrics
from neurosvm.analysis.results import AnalysisResults
from neurosvm.dataset.study import Study
from neurosvm.learn.folds import CrossValidation
from neurosvm.learn.models import ModelResult
from neurosvm.outputs.deviations import serialise_deviations
from neurosvm.outputs.recipe import serialise_settings, to_json_value
from neurosvm.settings.method import serialise_candidate
from neurosvm.vbm.balance import Balance
from neurosvm.vbm.design import Design
from neurosvm.vbm.inference import VbmResult

FORMAT_VERSION = 1
_LIBRARIES = ("nibabel", "nipype", "numba", "numpy", "scikit-learn", "scipy")


def serialise_summary(study: Study, results: AnalysisResults) -> dict[str, Any]:
    """Serialise the summary, without its list of files.

    Parameters
    ----------
    study : Study
        The analysed study.
    results : AnalysisResults
        The results of the analysis.

    Returns
    -------
    dict
        Plain values for JSON.
    """
    analysis = study.analysis
    design = study.cohort.design
    target = design.target
    group_sizes = {level: int(np.sum(target.values == code)) for code, level in enumerate(target.levels)}
    model_design = study.cohort.model_cohort.design
    glm = study.cohort.glm
    contrasts = _serialise_contrasts(study, results)
    has_target = analysis.target is not None
    return {
        "format_version": FORMAT_VERSION,
        "name": analysis.directory_name,
        "n": len(design),
        "target": target.name if has_target else None,
        **serialise_case_and_control(target.levels if has_target else ()),
        "groups": dict(reversed(group_sizes.items())) if has_target else {},
        "formula": str(glm.model.formula) if glm else None,
        "subjects": len(glm.subject.levels) if glm and glm.subject else None,
        "design": {variable.name: variable.describe() for variable in (target, *design.confounds)},
        "tiv": metrics.get_tiv_handling(study),
        "warnings": list(results.warnings),
        "excluded": serialise_exclusions(study.cohort.excluded),
        "balance": [_serialise_balance(balance) for balance in results.balance],
        "tissue_maps": study.tissue_maps,
        "input_smoothed": study.is_input_smoothed,
        "averaged_scans": sum(session.run_count > 1 for session in study.sessions),
        "vbm": contrasts[0]["tests"] if contrasts else {},
        "contrasts": contrasts,
        "permuted": {
            "paired": metrics.count_complete_pairs(design),
            "whole": len(design.first_rows) < len(design),
            "within": metrics.list_permutation_strata(design),
        },
        "cross_validation": CrossValidation.from_settings(model_design, analysis).describe()
        if results.models
        else None,
        "models": {
            model.name: _serialise_model(model, model_design, study.space is not None) for model in results.models
        },
        **({"normative": serialise_deviations(results.deviations)} if results.deviations else {}),
        "settings": serialise_settings(analysis) | {"fwhm": analysis.smoothing_fwhm, "features": study.features},
        "versions": get_versions(study),
        "fingerprint": study.fingerprint,
    }


def get_versions(study: Study) -> dict[str, Any]:
    """Return the versions of neurosvm, of the preprocessing method of `study`, of Python and of the libraries."""
    versions = {"neurosvm": __version__, "method": study.method_version or METHOD_VERSION, "python": python_version()}
    return versions | {library: version(library) for library in _LIBRARIES}


def serialise_case_and_control(levels: Sequence[str]) -> dict[str, str | None]:
    """Serialise which of two `levels` is CASE; both keys are None for any other number of levels."""
    control, case = levels if len(levels) == 2 else (None, None)
    return {"case": case, "control": control}


def serialise_exclusions(excluded: Sequence[tuple[str, str]]) -> list[dict[str, str]]:
    """Serialise the pairs of identifier and reason in `excluded`, sorted."""
    return [{"participant_id": participant_id, "reason": reason} for participant_id, reason in sorted(excluded)]


def serialise_performance(performance: metrics.Performance | None) -> dict[str, Any]:
    """Serialise the scores of `performance` that belong to its kind of target; nothing for None."""
    if performance is None:
        return {}
    scores: dict[str, Any] = {"n": performance.sample_count}
    if performance.confusion is None:
        if performance.interval_coverage is not None:
            scores["interval_coverage"] = performance.interval_coverage
        return scores | {
            "r": performance.r,
            "r2": performance.r2,
            "mae": performance.mae,
            "baseline_mae": performance.baseline_mae,
        }
    scores["balanced_accuracy"] = performance.balanced_accuracy
    if performance.case_count is None:
        scores["auc"] = performance.auc
    else:
        scores |= {
            "sensitivity": performance.sensitivity,
            "specificity": performance.specificity,
            "auc": performance.auc,
            "cases": performance.case_count,
            "controls": performance.control_count,
        }
    return scores | {"accuracy": performance.confusion["accuracy"], "confusion": performance.confusion}


def _serialise_balance(balance: Balance) -> dict[str, Any]:
    return {
        "name": balance.name,
        "summaries": balance.summaries,
        "p_value": balance.p_value,
        "overlap": balance.overlap,
        "differs": balance.is_significant,
    }


def _serialise_contrasts(study: Study, results: AnalysisResults) -> list[dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = {}
    for test in results.tests:
        assert study.cohort.glm is not None
        hypothesis = test.hypothesis
        names = study.cohort.glm.model.column_names
        entry: dict[str, Any] = {
            "name": hypothesis.name,
            "label": test.label,
            "follow_up": hypothesis.is_follow_up,
            "positive": hypothesis.directions[0],
            "weights": [
                {names[index]: float(row[index]) for index in np.flatnonzero(row)} for row in hypothesis.weights
            ],
            "tests": {},
        }
        entries.setdefault(hypothesis.name, entry)["tests"][test.tissue] = _serialise_test(
            test.result, study.analysis.cluster_threshold
        )
    return list(entries.values())


def _serialise_test(test: VbmResult, cluster_forming_p: float) -> dict[str, Any]:
    counts = metrics.count_significant(test, cluster_forming_p)
    return {
        "test": test.test,
        "statistic": test.kind,
        "effect_size": test.effect_name,
        "df": test.df,
        "variance_factors": test.variance_factors,
        "ranked_target": test.ranked_target,
        "voxels": len(test.statistic),
        "uncorrected_voxels": counts.uncorrected,
        "fdr_voxels": counts.fdr,
        "fwe_voxels": counts.fwe,
        "tfce_voxels": counts.tfce,
        "fwe_clusters": counts.clusters,
        "resamplings": test.resamplings,
        "smallest_p": 1 / (1 + test.resamplings) if "fwe" in test.p else None,
    }


def _serialise_model(model: ModelResult, design: Design, is_maps: bool) -> dict[str, Any]:
    evaluation = model.evaluation
    spec = model.spec
    performance = metrics.measure_performance(spec.task, evaluation.outputs, design.target.values, design.score_groups)
    method_defaults = {
        "cut_level": spec.method.threshold,
        "min_features": spec.method.get_min_features(has_voxels=is_maps),
    }
    entry = serialise_performance(performance) | {
        "scored_groups": metrics.count_scored_groups(model, design) or None,
        "measure": spec.task.measure,
        "chance": spec.task.chance,
        "p_value": evaluation.p_value,
        "permutations": len(evaluation.null),
        "smallest_p": None if evaluation.p_value is None else 1 / (1 + len(evaluation.null)),
        "intervals": evaluation.intervals,
        "unadjusted": getattr(model.unadjusted, spec.task.measure, None),
        "machine": spec.machine,
        "linear": spec.is_linear,
        "steps": list_pipeline_steps(model),
        "method": serialise_settings(spec.method) | method_defaults,
        "grid": build_grid_rows(model),
        "final": _serialise_refit(model, design),
    }
    if model.gaps:
        entry["correlation_with_target"] = metrics.correlate_gaps(model, design)
    if model.combat:
        entry["unharmonized"] = getattr(model.unharmonized, spec.task.measure, None)
    if design.site:
        sites = metrics.measure_site_performance(model, design)
        entry["sites"] = {site: serialise_performance(scores) for site, scores in sites.items()}
    return entry


def list_pipeline_steps(model: ModelResult) -> list[str]:
    """List the selection, reduction and learner of `model`, such as ["t", "pca", "linear/rbf c-svc"]."""
    spec = model.spec
    kernels = dict.fromkeys(
        to_json_value(choice["kernel"]) for choice in spec.candidates if spec.learner.accepts_kernel
    )
    reduction = [spec.method.reduce] if spec.method.reduce else []
    return [*spec.method.select, *reduction, f"{'/'.join(kernels)} {spec.machine}".strip()]


def build_grid_rows(model: ModelResult) -> list[dict[str, Any]]:
    """Serialise each candidate of the search of `model`, with its inner score."""
    return [
        serialise_candidate(score.candidate) | {"inner_score": score.inner_score, "chosen_by_folds": score.fold_count}
        for score in metrics.score_candidates(model)
    ]


def _serialise_refit(model: ModelResult, design: Design) -> dict[str, Any]:
    return {
        "parameters": serialise_candidate(model.refit.dual_model.candidate),
        "features": model.refit.feature_count,
        "components": model.refit.component_count,
        "training_errors": metrics.count_training_errors(model, design),
        "machines": [
            {
                "contrast": fit.contrast,
                "support_vectors": fit.support_vector_count,
                "dual_objective": fit.dual_objective,
                "margin": fit.margin,
            }
            for fit in metrics.describe_contrast_fits(model)
        ],
    }
