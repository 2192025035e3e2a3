"""The typed view of one predictive model."""

from dataclasses import dataclass
from typing import Any

from neurosvm.analysis import metrics
from neurosvm.learn.learners.base import Learner
from neurosvm.learn.models import COVARIATES, ModelResult
from neurosvm.outputs.summary import list_pipeline_steps
from neurosvm.settings.method import Method, serialise_candidate
from neurosvm.vbm.design import Design
from neurosvm.vbm.inference import ALPHA, can_reach_significance


@dataclass(frozen=True, kw_only=True)
class RefitView:
    """A model as refitted on all samples.

    Attributes
    ----------
    parameters : dict
        The kernel and the hyperparameters.
    feature_count : int
    component_count : int or None
        None without a reduction.
    training_error_count : int or None
        None unless it is a classifier.
    contrast_fits : list of ContrastFit
    has_embedding : bool
        Whether the samples are plotted by multidimensional scaling.
    """

    parameters: dict[str, Any]
    feature_count: int
    component_count: int | None
    training_error_count: int | None
    contrast_fits: list[metrics.ContrastFit]
    has_embedding: bool


@dataclass(frozen=True, kw_only=True)
class ModelView:
    """One cross-validated model.

    Attributes
    ----------
    name : str
    is_baseline : bool
        Whether it is the model of the covariates alone.
    method : Method
    learner : Learner
    steps : list of str
        The selection, the reduction and the learner.
    is_linear : bool
    search_candidates : list of dict
        The parameters that a search tried; empty without a search.
    measure : str
        The attribute of `performance` that was tested.
    score, unadjusted_score : float or None
        That measure, with and without the confounds removed.
    unharmonized_score : float or None
        With `harmonize`, that measure without any adjustment for site.
    gap_correlations : dict of str to float or None
        Of "gap" and "gap_corrected" with a numeric target.
    chance : float
    p_value : float or None
    permutation_count : int
    intervals : dict of str to (float, float)
        The 95% intervals, by measure.
    performance : Performance
    site_performance : dict of str to Performance or None
    scored_group_count : int
        The values of `cv_group` whose scores were averaged; 0 if the rows were pooled.
    refit : RefitView
    """

    name: str
    is_baseline: bool
    method: Method
    learner: Learner
    steps: list[str]
    is_linear: bool
    search_candidates: list[dict[str, Any]]
    measure: str
    score: float | None
    unadjusted_score: float | None
    unharmonized_score: float | None
    gap_correlations: dict[str, float | None]
    chance: float
    p_value: float | None
    permutation_count: int
    intervals: dict[str, tuple[float, float]]
    performance: metrics.Performance
    site_performance: dict[str, metrics.Performance | None]
    scored_group_count: int
    refit: RefitView

    @property
    def is_significant(self) -> bool:
        """Whether the model was tested and is better than chance."""
        return self.p_value is not None and self.p_value < ALPHA

    @property
    def has_too_few_permutations(self) -> bool:
        """Whether no p-value can be significant."""
        return not can_reach_significance(self.permutation_count)

    @property
    def has_balanced_weights(self) -> bool:
        """Whether every class has the same total weight."""
        return self.method.class_weight in ((), ("balanced",))


def build_model_view(model: ModelResult, design: Design) -> ModelView:
    """Build the view of `model`, which was fitted to `design`."""
    spec = model.spec
    task = spec.task
    evaluation = model.evaluation
    performance = metrics.measure_performance(task, evaluation.outputs, design.target.values, design.score_groups)
    assert performance is not None  # every scheme tests some sample
    return ModelView(
        name=model.name,
        is_baseline=model.name == COVARIATES,
        method=spec.method,
        learner=spec.learner,
        steps=list_pipeline_steps(model),
        is_linear=spec.is_linear,
        search_candidates=[serialise_candidate(score.candidate) for score in metrics.score_candidates(model)],
        measure=task.measure,
        score=getattr(performance, task.measure),
        unadjusted_score=getattr(model.unadjusted, task.measure, None),
        unharmonized_score=getattr(model.unharmonized, task.measure, None),
        gap_correlations=metrics.correlate_gaps(model, design),
        chance=task.chance,
        p_value=evaluation.p_value,
        permutation_count=len(evaluation.null),
        intervals=evaluation.intervals,
        performance=performance,
        site_performance=metrics.measure_site_performance(model, design),
        scored_group_count=metrics.count_scored_groups(model, design),
        refit=_build_refit_view(model, design),
    )


def _build_refit_view(model: ModelResult, design: Design) -> RefitView:
    return RefitView(
        parameters=serialise_candidate(model.refit.dual_model.candidate),
        feature_count=model.refit.feature_count,
        component_count=model.refit.component_count,
        training_error_count=metrics.count_training_errors(model, design),
        contrast_fits=metrics.describe_contrast_fits(model),
        has_embedding=model.refit.embedding is not None,
    )
