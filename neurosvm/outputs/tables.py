"""The rows of an analysis's TSV files."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.analysis.metrics import list_fold_choices
from neurosvm.analysis.results import AnalysisResults, get_feature_regions
from neurosvm.dataset.study import Study
from neurosvm.learn.gap import Gaps
from neurosvm.learn.models import ModelResult
from neurosvm.learn.task import DEVIATION_ROW, Task
from neurosvm.learn.weights import build_region_rows
from neurosvm.settings.method import serialise_candidate

Rows = list[dict[str, Any]]


def build_participant_rows(study: Study) -> Rows:
    """Build participants.tsv: each sample of `study`, with the values that were used or compared."""
    cohort = study.cohort
    rows: Rows = [{"participant_id": participant_id} for participant_id in cohort.ids]
    for variable in (cohort.design.target, *cohort.background):
        for row, value in zip(rows, variable.values.tolist(), strict=True):
            if variable.levels:
                row[variable.name] = variable.levels[value] if value >= 0 else None
            else:
                row[variable.name] = None if np.isnan(value) else value
    for row, session in zip(rows, study.sessions, strict=False):
        measures = {**session.measures, "rating": session.rating}
        row |= {column: measures[measure] for measure, column in study.measure_columns.items()}
    return rows


def build_correlation_rows(features: Sequence[str], correlations: Array) -> Rows:
    """Build correlations.tsv from the (features, features) matrix `correlations`."""
    return [
        {"": feature} | dict(zip(features, row, strict=True))
        for feature, row in zip(features, correlations.round(6).tolist(), strict=True)
    ]


def build_model_region_rows(study: Study, results: AnalysisResults) -> Rows:
    """Build regions.tsv: the ranked regions of each contrast of each linear model in `results`."""
    regions = get_feature_regions(study, results.space)
    rows = []
    for model in results.models:
        for maps, sides in zip(model.maps, model.spec.task.contrasts, strict=False):
            assert model.selected is not None
            for row in build_region_rows(maps, model.selected, regions.indices, regions.names, sides):
                rows.append({"model": model.name} | row | {"contrast": " against ".join(sides)})
    return rows


def build_prediction_rows(
    model_name: str, ids: Sequence[str], truth: Sequence[Any], task: Task, outputs: Array, gaps: Gaps | None
) -> Rows:
    """Build one model's part of predictions.tsv.

    Parameters
    ----------
    model_name : str
        For the `model` column.
    ids, truth : sequence of length samples
        Each sample's identifier and true label or number.
    task : Task
        The prediction task.
    outputs : ndarray of shape (outputs, samples)
        NaN for a sample that was not tested, which gets no row.
    gaps : Gaps or None
        For a numeric target.

    Returns
    -------
    list of dict
        In the order of the samples.
    """
    tested = np.flatnonzero(~np.isnan(outputs[0]))
    outputs = outputs[:, tested]
    predicted = task.predict(outputs).tolist()
    if task.levels:
        predicted = [task.levels[code] for code in predicted]
    decisions = _build_decision_columns(task, outputs)
    if gaps:
        decisions |= {"gap": gaps.raw[tested], "gap_corrected": gaps.corrected[tested]}
    return [
        {"participant_id": ids[sample], "model": model_name, "true": truth[sample], "predicted": predicted[index]}
        | {name: None if np.isnan(values[index]) else float(values[index]) for name, values in decisions.items()}
        for index, sample in enumerate(tested.tolist())
    ]


def build_support_rows(model: ModelResult, ids: Sequence[str]) -> Rows:
    """Build the part of support_vectors.tsv of `model`, whose samples are `ids`."""
    if not model.spec.learner.has_support_vectors:
        return []
    dual = model.refit.dual_model
    return [
        {"model": model.name, "contrast": contrast, "participant_id": ids[sample], "coefficient": float(coefficient)}
        for contrast, coefficients in zip(model.spec.task.contrast_names, dual.coefficients, strict=True)
        for sample, coefficient in zip(dual.support, coefficients, strict=True)
        if coefficient
    ]


def build_hyperplane_rows(result: ModelResult, features: Sequence[str]) -> Rows:
    """Build the part of hyperplane.tsv of a linear `result`, on a table's `features` or on covariates alone."""
    model = result.refit.model
    if model.dual_model or (model.weights.size and not features):
        return []
    terms = ["(intercept)"]
    for term in model.terms:
        terms += [f"{term.name}={level}" for level in term.levels] or [term.name]
    terms += features[: model.weights.shape[1]]
    weights = np.c_[model.offsets, model.weights].tolist()
    return [
        {"model": result.name, "contrast": contrast, "term": term, "weight": weight}
        for contrast, row in zip(model.task.contrast_names, weights, strict=True)
        for term, weight in zip(terms, row, strict=True)
    ]


def build_choice_rows(model: ModelResult) -> Rows:
    """Build the part of choices.tsv of `model`: the candidate that each fold selected."""
    return [
        {"model": model.name, "fold": fold, "inner_score": choice.inner_score} | serialise_candidate(choice.candidate)
        for fold, choice in enumerate(list_fold_choices(model), 1)
    ]


def _build_decision_columns(task: Task, outputs: Array) -> dict[str, Array]:
    if not task.levels:
        limits = task.compute_prediction_limits(outputs)
        interval = (
            {}
            if limits is None
            else {"predicted_sd": outputs[DEVIATION_ROW], "predicted_low": limits[0], "predicted_high": limits[1]}
        )
        return {"decision": outputs[0] - outputs[1]} | interval
    contrast_count = len(task.contrasts)
    columns = {"decision": outputs[0]}
    if contrast_count > 1:
        columns["decision"] = task.compute_class_scores(outputs).max(axis=0)
        columns |= {f"decision_{name}": row for name, row in zip(task.contrast_names, outputs, strict=False)}
    probabilities = outputs[contrast_count:]
    return columns | {f"probability_{level}": row for level, row in zip(task.levels, probabilities, strict=False)}
