"""The models of an analysis: each is cross-validated, tested by permutation, and refitted on all rows."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from neurosvm._utils.threads import limit_threads, map_threads
from neurosvm._utils.typing import Array
from neurosvm._utils.workspace import get_workspace
from neurosvm.errors import FitError, InputError, reject_unused_options
from neurosvm.learn.features import Features, to_feature_matrix
from neurosvm.learn.folds import CrossValidation
from neurosvm.learn.gap import Gaps, centre_within_sites, compute_gaps
from neurosvm.learn.harmonization import HarmonizedFeatures, count_held_out_sites
from neurosvm.learn.intervals import calibrate_held_out_outputs, calibrate_refit
from neurosvm.learn.learners import get_learner
from neurosvm.learn.nested_blocks import predict_nested_blocks
from neurosvm.learn.refit import Refit, convert_features_to_terms, refit_model
from neurosvm.learn.scores import AnyScores
from neurosvm.learn.selection import build_features, split_regions_by_tissue
from neurosvm.learn.specification import ModelSpec
from neurosvm.learn.standardisation import StandardisedFeatures
from neurosvm.learn.transformers.combat import MIN_ADAPTATION_ROWS, Combat
from neurosvm.learn.validation import Evaluation, cross_validate
from neurosvm.learn.weights import WeightCollector, WeightMaps
from neurosvm.matrix import FeatureMatrix
from neurosvm.settings import Analysis
from neurosvm.settings.method import Method
from neurosvm.vbm.design import Design, Variable
from neurosvm.vbm.space import VoxelSpace

WHOLE_BRAIN = "whole-brain"
VBM_MASK = "vbm-mask"
TABLE = "table"
COVARIATES = "covariates"
NORMATIVE = "normative"
MAX_IMPORTANCE_FEATURES = 200  # drop-column importance costs one cross-validation for each feature


@dataclass(frozen=True, eq=False)
class ModelResult:
    """The results of one model. It holds only dataclasses, arrays, containers and scalars, and any callable kernel.

    Attributes
    ----------
    name : str
    spec : ModelSpec
    evaluation : Evaluation
    refit : Refit
    maps : list of WeightMaps
        One for each contrast of a linear model.
    selected : ndarray of shape (n_features,) or None
        The fraction of folds that selected each feature.
    unadjusted : Scores, ClassScores, RegressionScores or None
        The scores without confound regression.
    importance : ndarray of shape (n_features,) or None
        The decrease of the tested score when each column of a table is dropped.
    gaps : Gaps or None
        For a numeric target.
    combat : Combat or None
        The harmonisation of all rows, which precedes `refit`.
    unharmonized : Scores, ClassScores, RegressionScores or None
        With `combat`, the scores on the same folds without any adjustment for site.
    """

    name: str
    spec: ModelSpec
    evaluation: Evaluation
    refit: Refit
    maps: list[WeightMaps] = field(default_factory=list)
    selected: Array | None = None
    unadjusted: AnyScores | None = None
    importance: Array | None = None
    gaps: Gaps | None = None
    combat: Combat | None = None
    unharmonized: AnyScores | None = None


def list_model_methods(analysis: Analysis, *, has_voxels: bool) -> dict[str, Method]:
    """List the models that use brain data.

    Parameters
    ----------
    analysis : Analysis
    has_voxels : bool
        Whether the features are voxels instead of table columns.

    Returns
    -------
    dict of str to Method
        By model name, the primary model first. Each has its `scale` resolved.
    """
    primary = analysis.method
    compared = analysis.pipelines
    if has_voxels:
        methods = {WHOLE_BRAIN: replace(primary, select=())}
        if primary.select or not primary.machine or get_learner(primary.machine).accepts_selection:
            methods[VBM_MASK] = replace(primary, select=primary.select or ("t",))
    else:
        methods = {TABLE: primary}
    used_labels = {_to_file_label(name) for name in (WHOLE_BRAIN, VBM_MASK, TABLE, COVARIATES, NORMATIVE)}
    for name in compared:
        if _to_file_label(name) in used_labels:
            raise InputError(f"`compare`: the name '{name}' is already in use; set another with name=...")
        used_labels.add(_to_file_label(name))
    default_scale = analysis.scale or ("raw" if has_voxels else "standard")
    return {name: replace(method, scale=method.scale or default_scale) for name, method in (methods | compared).items()}


def check_models(analysis: Analysis, design: Design, regions: Array, space: VoxelSpace | None) -> None:
    """Raise `InputError` for a model that cannot be fitted, before any data are read.

    Parameters
    ----------
    analysis : Analysis
    design : Design
    regions : ndarray of int, shape (n_features,)
        The region index of each feature.
    space : VoxelSpace or None
        The voxel of each feature; None for a table.
    """
    has_voxels = space is not None
    region_sizes = np.bincount(split_regions_by_tissue(regions, space))
    scheme = CrossValidation.from_settings(design, analysis)
    fold_count = len(scheme.split(design.target.values, np.random.default_rng(0)))
    methods = list_model_methods(analysis, has_voxels=has_voxels)
    for name, method in methods.items():
        if name != WHOLE_BRAIN or VBM_MASK not in methods:  # vbm-mask has the same options, and uses more of them
            method.reject_unused_options(has_voxels=has_voxels)
        spec = ModelSpec.from_method(method, design)
        spec.check_fit_count(fold_count, analysis.get_model_permutation_count(has_search=spec.has_search), len(regions))
        spec.learner.check_regions(region_sizes[region_sizes > 0], len(design), method)
        uses_multiclass = len(design.target.levels) > 2 and spec.learner.uses_multiclass_scheme
        reject_unused_options(
            {"multiclass": method.multiclass != "ovo" and not uses_multiclass}, "SVMs of three or more groups"
        )


@limit_threads()
def brain_model(
    name: str,
    data: Array | FeatureMatrix,
    design: Design,
    analysis: Analysis,
    *,
    regions: Array,
    region_count: int = 0,
    space: VoxelSpace | None = None,
    also_unadjusted: bool = False,
) -> ModelResult:
    """Cross-validate one model, test it by permutation, and refit it on all rows.

    Parameters
    ----------
    name : str
        A key of `list_model_methods`: "table" without `space`, "whole-brain" or "vbm-mask" with it, or a name from
        ``analysis.compare``.
    data : ndarray or FeatureMatrix of shape (n_samples, n_features)
    design : Design
    analysis : Analysis
    regions : ndarray of int, shape (n_features,)
        The region index of each feature.
    region_count : int
        The number of regions, if the last ones have no feature.
    space : VoxelSpace, optional
        The voxel of each feature; None for a table.
    also_unadjusted : bool
        Whether to score the model without confound regression too.

    Returns
    -------
    ModelResult

    Raises
    ------
    InputError
        If the data or the options are invalid, or the learner has no solution.
    """
    design.check_data(data)
    matrix = to_feature_matrix(data)
    spec = ModelSpec.from_method(list_model_methods(analysis, has_voxels=space is not None)[name], design)
    scheme = CrossValidation.from_settings(design, analysis)

    def prepare_features(values: FeatureMatrix, variant_design: Design) -> Features | HarmonizedFeatures:
        confounds = variant_design.get_confound_matrix()
        build = partial(build_features, confounds=confounds, spec=spec, space=space, regions=regions if space else None)
        if analysis.harmonize and variant_design.site:
            return HarmonizedFeatures.from_design(values, variant_design, build)
        return build(values)

    def score_variant(variant_data: FeatureMatrix, variant_design: Design) -> AnyScores | None:
        """Cross-validate without permutations; None if the learner has no solution."""
        try:
            variant_features = prepare_features(variant_data, variant_design)
            return cross_validate(
                variant_features, variant_design, scheme, spec, permutations=0, seed=analysis.seed, progress_label=name
            ).scores
        except FitError:
            return None

    is_scored = not get_workspace().task  # a task of an array computes only permutations
    unadjusted = score_variant(matrix, design.drop_confounds()) if also_unadjusted and is_scored else None
    unharmonized = score_variant(matrix, replace(design, site=None)) if analysis.harmonize and is_scored else None
    fold_features = prepare_features(matrix, design)
    if isinstance(fold_features, HarmonizedFeatures):
        combat, features = fold_features.harmonize(np.zeros(len(design), bool))
    else:
        combat = None
        features = fold_features
    # A table's columns have different units, so their weights are comparable only per standard deviation.
    units = 1 if space else features.data.reduce_columns(lambda values: values.std(axis=0, ddof=1))
    collector = WeightCollector(features, regions, units=units, region_count=region_count)
    try:
        evaluation = cross_validate(
            fold_features,
            design,
            scheme,
            spec,
            permutations=analysis.get_model_permutation_count(has_search=spec.has_search),
            seed=analysis.seed,
            progress_label=name,
            batch_callback=collector.add_batch,
        )
        refit = refit_model(features, design, spec, with_layout=True)
    except FitError as error:
        raise InputError(f"{name}: {error}") from None
    importance = None
    if name == TABLE and 1 < data.shape[1] <= MAX_IMPORTANCE_FEATURES:
        reduced_scores = map_threads(
            lambda column: score_variant(matrix.take_columns(np.delete(np.arange(data.shape[1]), column)), design),
            range(data.shape[1]),
        )
        measure = spec.task.measure
        importance = evaluation.score - np.array([getattr(scores, measure, np.nan) for scores in reduced_scores])
    result = ModelResult(
        name,
        spec,
        replace(evaluation, fitted_values=None),
        refit,
        maps=collector.compute_maps(design.get_confound_matrix(), evaluation.fitted_values),
        selected=collector.selection_frequency,
        unadjusted=unadjusted,
        importance=importance,
        combat=combat,
        unharmonized=unharmonized,
    )
    return _calibrate_regression(result, fold_features, design)


def fit_covariates_model(variables: tuple[Variable, ...], design: Design, analysis: Analysis) -> ModelResult:
    """Evaluate the default linear learner on covariates alone, as a baseline.

    Parameters
    ----------
    variables : tuple of Variable
        The predictors.
    design : Design
        Its confounds are not regressed out.
    analysis : Analysis

    Returns
    -------
    ModelResult
    """
    features = StandardisedFeatures(np.hstack([variable.encode_columns() for variable in variables]))
    unadjusted_design = design.drop_confounds()
    spec = ModelSpec.from_method(Method(multiclass=analysis.multiclass), unadjusted_design)
    evaluation = cross_validate(
        features,
        unadjusted_design,
        CrossValidation.from_settings(design, analysis),
        spec,
        permutations=analysis.get_model_permutation_count(has_search=False),
        seed=analysis.seed,
        progress_label=COVARIATES,
    )
    refit = refit_model(features, unadjusted_design, spec)
    refit = replace(refit, model=convert_features_to_terms(refit.model, variables, design.site))
    result = ModelResult(COVARIATES, spec, replace(evaluation, fitted_values=None), refit)
    return _calibrate_regression(result, features, unadjusted_design)


def _calibrate_regression(result: ModelResult, features: Features | HarmonizedFeatures, design: Design) -> ModelResult:
    """Add the gaps of a regression, and after a selection rescale its predictive intervals."""
    if result.spec.task.levels:
        return result
    evaluation = result.evaluation
    truth = design.target.values
    nested = predict_nested_blocks(features, design, result.spec, evaluation.test_sets)
    gaps = compute_gaps(evaluation.outputs[0], truth, nested)
    if isinstance(features, HarmonizedFeatures):
        counts = count_held_out_sites(features.sites, evaluation.test_sets)
        gaps = centre_within_sites(
            gaps, features.sites, [site for site in counts if counts[site] >= MIN_ADAPTATION_ROWS]
        )
    if result.spec.method.select and result.refit.dual_model.posterior:
        result = replace(
            result,
            refit=calibrate_refit(result.refit, evaluation.outputs, truth),
            evaluation=replace(evaluation, outputs=calibrate_held_out_outputs(evaluation.outputs, truth, nested)),
        )
    return replace(result, gaps=gaps)


def _to_file_label(model_name: str) -> str:
    """Spell `model_name` as in output file names, on a case-insensitive file system."""
    return model_name.replace("-", "").casefold()
