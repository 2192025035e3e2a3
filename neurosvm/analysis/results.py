"""The typed results of one analysis, and the steps that compute them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.analysis.deviations import Deviations, compute_deviations
from neurosvm.analysis.diagnostics import collect_warnings, compute_covariate_balance
from neurosvm.analysis.univariate import ContrastTest
from neurosvm.atlas import UNLABELLED
from neurosvm.dataset.study import Study
from neurosvm.learn.feature_statistics import (
    MAX_CORRELATED_FEATURES,
    compute_correlations,
    compute_feature_aucs,
    compute_variance_inflation,
)
from neurosvm.learn.models import (
    COVARIATES,
    ModelResult,
    brain_model,
    fit_covariates_model,
    list_model_methods,
)
from neurosvm.matrix import FeatureMatrix
from neurosvm.vbm.balance import Balance
from neurosvm.vbm.space import VoxelSpace


@dataclass(frozen=True, eq=False)
class FeatureStatistics:
    """Descriptive statistics of a table's columns.

    Attributes
    ----------
    values : ndarray of shape (samples, features)
        As analysed, before any adjustment.
    aucs : dict of str to ndarray of shape (features,)
        By column name in features.tsv.
    variance_inflation : ndarray of shape (features,) or None
        None for a wide table.
    correlations : ndarray of shape (features, features) or None
        None for a wide table.
    """

    values: Array
    aucs: dict[str, Array]
    variance_inflation: Array | None
    correlations: Array | None


@dataclass(frozen=True, eq=False, kw_only=True)
class AnalysisResults:
    """The results from which, with the study, the outputs and the report are built.

    Attributes
    ----------
    space : VoxelSpace or None
        The voxels that were analysed; None for a table.
    tests : tuple of ContrastTest
        By contrast, and then by tissue; empty with `no_vbm`.
    models : tuple of ModelResult
        The primary model first; empty without a target, or with `no_models`.
    deviations : Deviations or None
        With `normative`.
    features : FeatureStatistics or None
        None for maps.
    balance : tuple of Balance
        How the groups compare in the other variables.
    warnings : tuple of str
        On the input, the design and the results.
    """

    space: VoxelSpace | None
    tests: tuple[ContrastTest, ...]
    models: tuple[ModelResult, ...]
    deviations: Deviations | None
    features: FeatureStatistics | None
    balance: tuple[Balance, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class FeatureRegions:
    """The region of each column of the matrix: `indices` (features,) into `names`."""

    indices: Array
    names: tuple[str, ...]


def list_model_names(study: Study) -> list[str]:
    """List the models of a study, the primary one first.

    Parameters
    ----------
    study : Study
        Its settings name the brain models. With covariates, the model of those alone follows.

    Returns
    -------
    list of str
        Names for `fit_model`.
    """
    if not study.analysis.has_models:
        return []
    names = list(list_model_methods(study.analysis, has_voxels=study.space is not None))
    return [*names, COVARIATES] if study.cohort.model_cohort.baseline_variables else names


def get_feature_regions(study: Study, space: VoxelSpace | None) -> FeatureRegions:
    """Assign each column to its atlas region. In a table, each feature is a region of its own.

    Parameters
    ----------
    study : Study
        Gives the atlas or the features.
    space : VoxelSpace or None
        The voxel of each column; None for a table.

    Returns
    -------
    FeatureRegions
        One index for each column.
    """
    if space is None:
        return FeatureRegions(np.arange(len(study.features)), study.features)
    if study.atlas is None:
        return FeatureRegions(np.zeros(space.masks.sum(), int), (UNLABELLED,))
    return FeatureRegions(space.apply_mask(study.atlas.resample_to(space.grid)), study.atlas.names)


def fit_model(name: str, study: Study, data: FeatureMatrix, space: VoxelSpace | None) -> ModelResult:
    """Cross-validate one model, test it by permutation, and refit it on all samples.

    Parameters
    ----------
    name : str
        One of `list_model_names`.
    study : Study
        Gives the design and the settings.
    data : FeatureMatrix of shape (samples, features)
        From `open_study_data`.
    space : VoxelSpace or None
        The voxel of each column; None for a table.

    Returns
    -------
    ModelResult
        With the unadjusted score too, if the groups differ in a confound.
    """
    cohort = study.cohort.model_cohort
    design = cohort.design
    if name == COVARIATES:
        return fit_covariates_model(cohort.baseline_variables, design, study.analysis)
    confound_names = {variable.name for variable in design.confounds}
    imbalanced_names = {balance.name for balance in compute_covariate_balance(cohort) if balance.is_significant}
    regions = get_feature_regions(study, space)
    return brain_model(
        name,
        study.cohort.to_model_data(data),
        design,
        study.analysis,
        regions=regions.indices,
        region_count=len(regions.names),
        space=space,
        also_unadjusted=bool(confound_names & imbalanced_names),
    )


def collect_results(
    study: Study,
    data: FeatureMatrix,
    space: VoxelSpace | None,
    tests: Sequence[ContrastTest],
    models: Sequence[ModelResult],
) -> AnalysisResults:
    """Join the tests and the models, and add the deviations, the feature statistics and the warnings.

    Parameters
    ----------
    study : Study
        The analysed study.
    data : FeatureMatrix of shape (samples, features)
        From `open_study_data`.
    space : VoxelSpace or None
        The voxel of each column; None for a table.
    tests : sequence of ContrastTest
        From `run_univariate_tests`.
    models : sequence of ModelResult
        From `fit_model`, the primary one first.

    Returns
    -------
    AnalysisResults
        Complete.
    """
    balance = compute_covariate_balance(study.cohort)
    deviations = compute_deviations(study, data, space)
    warnings = [*study.notes, *study.cohort.notes, *collect_warnings(study, balance, tests, models, data.shape[1])]
    return AnalysisResults(
        space=space,
        tests=tuple(tests),
        models=tuple(models),
        deviations=deviations,
        features=None if space else _describe_features(study, data),
        balance=tuple(balance),
        warnings=(*warnings, *(deviations.list_warnings() if deviations else ())),
    )


def _describe_features(study: Study, data: FeatureMatrix) -> FeatureStatistics:
    cohort = study.cohort
    aucs = {}
    if study.analysis.target and study.analysis.compares_groups:
        aucs = compute_feature_aucs(np.asarray(cohort.to_model_data(data)), cohort.model_cohort.design.target)
    values = np.asarray(data)
    if data.shape[1] > MAX_CORRELATED_FEATURES:
        return FeatureStatistics(values, aucs, None, None)
    return FeatureStatistics(values, aucs, compute_variance_inflation(values), compute_correlations(values))
