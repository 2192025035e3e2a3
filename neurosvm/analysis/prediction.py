"""Apply a trained model to new samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.analysis.deviations import Deviations, build_sample_names, list_unscored_reasons
from neurosvm.analysis.diagnostics import describe_unseen_sites
from neurosvm.analysis.metrics import Performance, measure_performance
from neurosvm.analysis.trained_model import TrainedModel, TrainedNormativeModel, TrainingRecord
from neurosvm.dataset.digests import compute_row_digests
from neurosvm.dataset.identifiers import match_identifiers
from neurosvm.dataset.prediction_input import PredictionData
from neurosvm.errors import InputError
from neurosvm.learn.gap import Gaps, centre_within_sites, remove_trend
from neurosvm.learn.transformers.combat import MIN_ADAPTATION_ROWS

_REFERENCE_REASON = "it is in the reference sample; the analysis's deviations.tsv has its held-out scores"


@dataclass(frozen=True, eq=False, kw_only=True)
class PredictionResults:
    """The predictions of one model.

    Attributes
    ----------
    model : TrainedModel
        The applied model.
    samples : PredictionData
        The input samples.
    outputs : ndarray of shape (outputs, samples)
        For a numeric target, the predictions, twice the training mean, and any predictive standard deviation.
    gaps : Gaps or None
        For a numeric target. A training sample has its cross-validated gaps.
    outlier_reasons : list of str or None
        Why a sample gets no prediction.
    in_training : ndarray of bool, shape (samples,)
        Whether a sample's identifier or data equal a training sample's.
    can_recognise_training : bool
        Whether either could be compared.
    performance : Performance or None
        On the new samples whose target is known.
    excluded : list of (str, str)
        The identifier and reason of each sample without a prediction, sorted.
    warnings : list of str
        On the input.
    """

    model: TrainedModel
    samples: PredictionData
    outputs: Array
    gaps: Gaps | None
    outlier_reasons: list[str | None]
    in_training: Array
    can_recognise_training: bool
    performance: Performance | None
    excluded: list[tuple[str, str]]
    warnings: list[str]


def predict_samples(model: TrainedModel, samples: PredictionData) -> PredictionResults:
    """Predict each sample, and score those that are new and have a target.

    Parameters
    ----------
    model : TrainedModel
        The model to apply.
    samples : PredictionData
        Prepared as `model.inputs` specifies.

    Returns
    -------
    PredictionResults
        For every sample.

    Raises
    ------
    InputError
        If every sample lies far outside the training data.
    """
    task = model.model.task
    sample_count = len(samples.ids)
    # A one-class model detects outliers, so it scores all samples.
    outlier_reasons = _explain_outliers(
        replace(model, domain=None) if task.one_class else model, samples, model.inputs.features
    )
    if all(outlier_reasons):
        raise InputError(f"no sample can be scored: {samples.ids[0]}: {outlier_reasons[0]}")
    covariates = np.hstack([np.empty((sample_count, 0)), *samples.term_columns.values()])
    is_scored = np.array([not reason for reason in outlier_reasons])
    data, new_site_counts = _harmonize_samples(model, samples, covariates, is_scored)
    outputs = model.model.compute_outputs(data, covariates)
    if not task.levels:
        outputs = np.vstack([outputs[:1], np.full((2, sample_count), model.target_mean), outputs[1:]])

    digests = compute_row_digests(samples.data)
    in_training = np.zeros(sample_count, bool)
    if samples.has_identifiers:
        in_training |= np.array([bool(rows) for rows in match_identifiers(samples.ids, model.participant_ids)])
    if digests:
        in_training |= np.isin(digests, model.row_digests)
    can_recognise = bool(digests and model.row_digests) or bool(samples.has_identifiers and model.participant_ids)
    warnings = list(samples.notes)
    if not can_recognise:
        warnings.insert(0, "Without identifiers, rows that were in the training set cannot be recognised.")

    has_truth = samples.target_values >= 0 if task.levels else ~np.isnan(samples.target_values)
    gaps = None if task.levels else _compute_new_gaps(model, samples, outputs[0], digests, in_training)
    if samples.sites:
        names = samples.sites.levels
        warnings += describe_unseen_sites({names[site]: count for site, count in new_site_counts.items()}, task)
        adapted_sites = [site for site, count in new_site_counts.items() if count >= MIN_ADAPTATION_ROWS]
        gaps = gaps and centre_within_sites(gaps, np.where(is_scored, samples.sites.values, -1), adapted_sites)
    if gaps and (in_training & has_truth).any():
        warnings.append(
            "A training sample's gap and gap_corrected are those of its cross-validated prediction, since the model "
            "fits its own samples too closely. They are n/a for other data with a training sample's identifier."
        )
    is_external = ~in_training & has_truth & is_scored
    outliers = [(name, reason) for name, reason in zip(samples.ids, outlier_reasons, strict=True) if reason]
    return PredictionResults(
        model=model,
        samples=samples,
        outputs=outputs,
        gaps=gaps,
        outlier_reasons=outlier_reasons,
        in_training=in_training,
        can_recognise_training=can_recognise,
        performance=measure_performance(task, outputs[:, is_external], samples.target_values[is_external]),
        excluded=sorted([*samples.excluded, *outliers]),
        warnings=warnings,
    )


def score_samples(
    trained: TrainedNormativeModel, samples: PredictionData, unsmoothed: Array
) -> tuple[Deviations, list[str]]:
    """Score new samples against a normative model.

    Parameters
    ----------
    trained : TrainedNormativeModel
    samples : PredictionData
        Prepared as `trained.inputs` specifies.
    unsmoothed : ndarray of shape (samples, features)
        Their data without smoothing.

    Returns
    -------
    deviations : Deviations
        A sample of the reference, or one in other units, has a reason in place of scores.
    warnings : list of str

    Raises
    ------
    InputError
        If no sample can be scored.
    """
    model = trained.model
    values = model.regions.transform(unsmoothed) if model.regions else samples.data
    features = model.features.score(values, samples.term_columns)
    # A patient may be extreme in any one feature, so only the covariates and the row as a whole are checked.
    reasons = _explain_outliers(trained, samples, ())
    known_digests = set(trained.row_digests)
    unscored_reasons = list_unscored_reasons(features, trained.inputs.terms, samples.term_columns)
    for row, digest in enumerate(compute_row_digests(samples.data)):
        reasons[row] = _REFERENCE_REASON if digest in known_digests else reasons[row] or unscored_reasons[row]
    if all(reasons):
        raise InputError(f"no sample can be scored: {samples.ids[0]}: {reasons[0]}")
    deviations = Deviations(
        model=model,
        ids=samples.ids,
        names=build_sample_names(samples.ids, samples.session_ids),
        labels=[None if label is None else str(label) for label in samples.target_labels],
        is_reference=np.zeros(len(reasons), bool),
        terms=trained.inputs.terms,
        columns=samples.term_columns,
        values=values,
        features=features,
        voxels=model.voxels.score(samples.data, samples.term_columns) if model.voxels else None,
        reasons=reasons,
    )
    warnings = [*samples.notes, *deviations.list_warnings()]
    matches = match_identifiers(samples.ids, trained.participant_ids) if samples.has_identifiers else []
    known_count = sum(bool(rows) and not reason for rows, reason in zip(matches, reasons, strict=False))
    if known_count:
        warnings.append(
            f"{known_count} sample(s) have the identifier of a reference subject. If they are the same people, their "
            "deviations are too small."
        )
    return deviations, warnings


def _harmonize_samples(
    model: TrainedModel, samples: PredictionData, covariates: Array, is_scored: Array
) -> tuple[Array, dict[int, int]]:
    """Return the harmonised data, and the row count of each site that training did not fit."""
    if model.combat is None or samples.sites is None:
        return samples.data, {}
    arguments = (samples.data, covariates[:, : len(model.combat.covariate_means)], samples.sites.values)
    combat = model.combat.adapt(*arguments, is_scored)
    counts = np.bincount(samples.sites.values[is_scored], minlength=len(samples.sites.levels))
    is_trained = np.pad(model.combat.is_fitted, (0, len(counts) - len(model.combat.is_fitted)))
    return combat.transform(*arguments), {
        site: counts[site] for site in np.flatnonzero(~is_trained & (counts > 0)).tolist()
    }


def _compute_new_gaps(
    model: TrainedModel, samples: PredictionData, predictions: Array, digests: list[str], in_training: Array
) -> Gaps:
    truth = samples.target_values
    raw = np.where(in_training, np.nan, predictions - truth)
    if model.gaps is None:
        return Gaps(raw, np.full(len(raw), np.nan), np.full(2, np.nan))
    corrected = remove_trend(raw, truth, model.gaps.trend)
    training_rows = {digest: row for row, digest in enumerate(model.row_digests)}
    for index, digest in enumerate(digests):
        if digest in training_rows and not np.isnan(truth[index]):
            raw[index] = model.gaps.raw[training_rows[digest]]
            corrected[index] = model.gaps.corrected[training_rows[digest]]
    return Gaps(raw, corrected, model.gaps.trend)


def _explain_outliers(
    model: TrainingRecord, samples: PredictionData, checked_features: Sequence[str]
) -> list[str | None]:
    """Return each sample's outlier reason, or None."""
    if model.domain is None:
        return [None] * len(samples.ids)
    reasons = []
    for index, row in enumerate(samples.data):
        covariates = {name: columns[index, 0] for name, columns in samples.term_columns.items()}
        reasons.append(model.domain.explain_outlier(row, checked_features, covariates))
    return reasons
