"""A model that was fitted on all samples, with the metadata required to predict new samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.analysis.deviations import NormativeModel
from neurosvm.analysis.results import AnalysisResults
from neurosvm.dataset.digests import compute_row_digests
from neurosvm.dataset.model_inputs import ModelInputs
from neurosvm.dataset.study import Study
from neurosvm.learn.domain import TrainingDomain
from neurosvm.learn.gap import Gaps
from neurosvm.learn.models import COVARIATES, NORMATIVE
from neurosvm.learn.refit import Model
from neurosvm.learn.transformers.combat import Combat
from neurosvm.matrix import FeatureMatrix
from neurosvm.vbm.design import Variable
from neurosvm.vbm.space import VoxelSpace


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingRecord:
    """What a saved model of any kind records of its training data.

    Attributes
    ----------
    name : str
        Such as "whole-brain".
    inputs : ModelInputs
        How its input is prepared.
    domain : TrainingDomain or None
        The range of its training data; optional in the stored format.
    scan_method_version : int or None
        The preprocessing method, if it was trained from raw scans.
    map_method_version : int or None
        The preprocessing method of its maps, also where `analyze` read neurosvm's derivatives.
    participant_ids : list of str
        Of the training samples; empty if they had no identifiers.
    row_digests : list of str
        Of the training samples, to recognise one under another identifier.
    """

    name: str
    inputs: ModelInputs
    domain: TrainingDomain | None
    scan_method_version: int | None
    map_method_version: int | None
    participant_ids: list[str]
    row_digests: list[str]


@dataclass(frozen=True, eq=False)
class HeldOutOutputs:
    """The cross-validated `outputs` (contrasts, samples) of the training samples, and their `truth`."""

    outputs: Array
    truth: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainedModel(TrainingRecord):
    """A predictive model that `predict` can apply.

    Attributes
    ----------
    model : Model
        Its weights or support vectors.
    target_mean : float or None
        The training mean of a numeric target.
    combat : Combat or None
        The harmonisation that precedes `model`. Its sites are the levels of the last term.
    gaps : Gaps or None
        Of the training samples, for a numeric target; optional in the stored format.
    held_out : HeldOutOutputs or None
        Optional in the stored format.
    """

    model: Model
    target_mean: float | None
    combat: Combat | None
    gaps: Gaps | None
    held_out: HeldOutOutputs | None


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainedNormativeModel(TrainingRecord):
    """A normative `model` that `predict` can apply. Its training samples are the reference sample."""

    model: NormativeModel


def build_trained_models(
    study: Study, results: AnalysisResults, data: FeatureMatrix
) -> list[TrainedModel | TrainedNormativeModel]:
    """Package each model of an analysis that can be saved.

    Parameters
    ----------
    study : Study
        The analysed study.
    results : AnalysisResults
        Holds the refitted models.
    data : FeatureMatrix of shape (samples, features)
        The training data.

    Returns
    -------
    list of TrainedModel or TrainedNormativeModel
        Without the models that require external code, and those of change: `predict` reads single scans.
    """
    cohort = study.cohort
    target = cohort.design.target
    trained: list[TrainedModel | TrainedNormativeModel] = []
    saveable = [result for result in results.models if result.refit.is_saveable and not cohort.change]
    brain_record = _build_record(study, results.space, data, cohort.design.confounds, slice(None)) if saveable else None
    for result in saveable:
        assert brain_record is not None
        record = brain_record
        if result.name == COVARIATES:
            record = replace(
                record,
                inputs=replace(record.inputs, features=(), space=None, proportional=False, standardise_within=None),
                domain=TrainingDomain.from_data(
                    FeatureMatrix(np.empty((len(data), 0))), cohort.baseline_variables, is_maps=False
                ),
                row_digests=[],
            )
        record = replace(record, name=result.name, inputs=replace(record.inputs, terms=result.refit.model.terms))
        target_mean = None if target.levels else float(target.values.mean())
        outputs = result.evaluation.outputs[: len(result.spec.task.contrasts)]
        is_tested = ~np.isnan(outputs[0])
        trained.append(
            TrainedModel(
                **vars(record),
                model=result.refit.model,
                target_mean=target_mean,
                combat=result.combat,
                gaps=result.gaps,
                held_out=HeldOutOutputs(outputs[:, is_tested], target.values[is_tested]),
            )
        )
    if cohort.normative and results.deviations:
        record = _build_record(study, results.space, data, cohort.normative.variables, cohort.normative.is_reference)
        record = replace(record, name=NORMATIVE, inputs=replace(record.inputs, terms=cohort.normative.terms))
        trained.append(TrainedNormativeModel(**vars(record), model=results.deviations.model))
    return trained


def _build_record(
    study: Study, space: VoxelSpace | None, data: FeatureMatrix, covariates: Sequence[Variable], rows: Array | slice
) -> TrainingRecord:
    """Describe `rows` of the brain data. The caller sets the name and the terms."""
    analysis = study.analysis
    cohort = study.cohort
    data = data.take_rows(np.arange(len(data))[rows])
    covariates = [replace(variable, values=variable.values[rows]) for variable in covariates]
    inputs = ModelInputs(
        target=cohort.design.target.name,
        levels=cohort.design.target.levels,
        features=study.features,
        terms=(),
        space=space,
        fwhm=analysis.smoothing_fwhm,
        tiv_column=study.tiv_column,
        proportional=analysis.proportional,
        standardise_within=analysis.cv_group if study.scaling_reference else None,
        tissue_maps=study.tissue_maps,
        smoothness=study.smoothness,
        has_domain=True,
    )
    return TrainingRecord(
        name="",
        inputs=inputs,
        domain=TrainingDomain.from_data(data, covariates, is_maps=space is not None),
        scan_method_version=study.method_version if study.sessions else None,
        map_method_version=study.method_version,
        participant_ids=np.array(cohort.ids)[rows].tolist() if cohort.has_identifiers else [],
        row_digests=_compute_distinctive_digests(study, data),
    )


def _compute_distinctive_digests(study: Study, data: FeatureMatrix) -> list[str]:
    """Rows of a few discrete values can be equal by chance, so their digests are used only as a fallback."""
    digests = compute_row_digests(data)
    is_continuous = study.space is not None or len(np.unique(np.asarray(data))) > 0.5 * math.prod(data.shape) > len(
        data
    )
    is_only_key = not study.cohort.has_identifiers and len(set(digests)) == len(digests)
    return digests if is_continuous or is_only_key else []
