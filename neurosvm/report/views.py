"""Typed views of a study and its results, which the templates and the methods paragraph read."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from neurosvm.analysis import metrics
from neurosvm.analysis.results import AnalysisResults
from neurosvm.dataset.study import Study
from neurosvm.learn.folds import CrossValidation
from neurosvm.outputs.summary import get_versions
from neurosvm.report.deviations import NormativeView, build_normative_view
from neurosvm.report.model_view import ModelView, build_model_view
from neurosvm.report.univariate_view import UnivariateView, build_univariate_view
from neurosvm.settings import Analysis


@dataclass(frozen=True, kw_only=True)
class DesignView:
    """The samples, the variables, and how they were split and permuted.

    Attributes
    ----------
    sample_count : int
    target, target_description : str
        The target's name, and its type with its range or counts.
    group_sizes : dict of str to int
        CASE first; empty for a numeric target.
    case, control : str or None
        None unless there are two groups.
    confounds : dict of str to str
        The description of each covariate and of the site, by name.
    model_confounds : list of str
        Those that the models are adjusted for.
    model_sample_count : int
        The samples of the models.
    time_unit : str or None
        If the models use each subject's rate of change, its unit of time.
    has_covariates : bool
        Whether there is a confound other than the site.
    tiv_handling : {"divided", "covariate", "target", "not adjusted"}
    pair_count : int
        The participants in a paired test; 0 if it is not paired.
    is_within_cv_group : bool
        Whether the target is compared within each `cv_group`.
    has_row_blocks : bool
        Whether related rows are averaged for the univariate test and permuted together.
    permutation_strata : list of str
        The variables within whose levels the target is permuted.
    cross_validation : str
        A description of the scheme.
    is_rebalanced : bool
        Whether the scheme is rebalanced leave-one-out.
    formula : str or None
        The model of the univariate test, unless it is just the target with its confounds.
    added_terms : tuple of str
        The squares of covariates that were added to that test.
    subject : str or None
        The column of repeated measures.
    subject_count : int
        The number of its values.
    """

    sample_count: int
    target: str
    target_description: str
    group_sizes: dict[str, int]
    case: str | None
    control: str | None
    confounds: dict[str, str]
    model_confounds: list[str]
    model_sample_count: int
    time_unit: str | None
    has_covariates: bool
    tiv_handling: str
    pair_count: int
    is_within_cv_group: bool
    has_row_blocks: bool
    permutation_strata: list[str]
    cross_validation: str
    is_rebalanced: bool
    formula: str | None
    added_terms: tuple[str, ...]
    subject: str | None
    subject_count: int


@dataclass(frozen=True, kw_only=True)
class DataView:
    """The type of the analysed data.

    Attributes
    ----------
    is_table, is_tissue_maps, is_in_mni, has_atlas : bool
    is_presmoothed : bool
        Whether the input maps had been smoothed.
    ratings : list of str
        The quality of each scan; empty unless neurosvm preprocessed them.
    averaged_session_count : int
        The sessions with more than one run.
    column_count : int
        The features, or the voxels of all tissues.
    """

    is_table: bool
    is_tissue_maps: bool
    is_in_mni: bool
    has_atlas: bool
    is_presmoothed: bool
    ratings: list[str | None]
    averaged_session_count: int
    column_count: int

    @property
    def column_noun(self) -> str:
        """The plural noun for the columns of the matrix."""
        return "features" if self.is_table else "voxels"


@dataclass(frozen=True, kw_only=True)
class AnalysisView:
    """Everything that the text of an analysis's report states.

    Attributes
    ----------
    settings : Analysis
    design : DesignView
    data : DataView
    tests : list of UnivariateView
        By contrast, and then by tissue.
    models : list of ModelView
        The primary model first.
    normative : NormativeView or None
    versions : dict
        From `get_versions`.
    """

    settings: Analysis
    design: DesignView
    data: DataView
    tests: list[UnivariateView]
    models: list[ModelView]
    normative: NormativeView | None
    versions: dict[str, Any]

    @property
    def is_restricted(self) -> bool:
        """Whether `regions` or `mask` limits the voxels."""
        return bool(self.settings.regions or self.settings.mask)

    @property
    def tissues(self) -> tuple[str, ...]:
        """The tissues of the maps; none for a table."""
        return () if self.data.is_table else self.settings.tissue

    @property
    def family(self) -> str:
        """What one correction covers besides the voxels or features, as a phrase that starts with a space."""
        contrast_count = len({test.contrast for test in self.tests})
        parts = [f"all {contrast_count} contrasts"] if contrast_count > 1 else []
        if len(self.tissues) > 1:
            parts.append("both tissues")
        return f" over {' and '.join(parts)}" if parts else ""

    @property
    def measures(self) -> list[str]:
        """The attributes of `Performance` that apply to the target."""
        if not self.design.group_sizes:
            return ["r", "r2", "mae", "baseline_mae"]
        if self.design.case is None:
            return ["balanced_accuracy", "auc"]
        return ["balanced_accuracy", "sensitivity", "specificity", "auc"]


def build_analysis_view(study: Study, results: AnalysisResults) -> AnalysisView:
    """Build the view of an analysis.

    Parameters
    ----------
    study : Study
        The analysed study.
    results : AnalysisResults
        Its tests and models.

    Returns
    -------
    AnalysisView
        Without the tables and the figures.
    """
    return AnalysisView(
        settings=study.analysis,
        design=_build_design_view(study),
        data=_build_data_view(study, results),
        tests=[build_univariate_view(study, test) for test in results.tests],
        models=[build_model_view(model, study.cohort.model_cohort.design) for model in results.models],
        normative=build_normative_view(results.deviations) if results.deviations else None,
        versions=get_versions(study),
    )


def _build_design_view(study: Study) -> DesignView:
    design = study.cohort.design
    target = design.target
    group_sizes = {level: int(np.sum(target.values == code)) for code, level in enumerate(target.levels)}
    control, case = target.levels if len(target.levels) == 2 else (None, None)
    model_design = study.cohort.model_cohort.design
    strata = metrics.list_permutation_strata(design)
    cross_validation = (
        CrossValidation.from_settings(model_design, study.analysis) if study.analysis.has_models else None
    )
    glm = study.cohort.glm
    return DesignView(
        sample_count=len(design),
        target=target.name,
        target_description=target.describe(),
        group_sizes=dict(reversed(group_sizes.items())),
        case=case,
        control=control,
        confounds={variable.name: variable.describe() for variable in design.confounds},
        model_confounds=[variable.name for variable in model_design.confounds],
        model_sample_count=len(model_design),
        time_unit=study.cohort.change.time_unit if study.cohort.change else None,
        has_covariates=bool(model_design.covariates),
        tiv_handling=metrics.get_tiv_handling(study),
        pair_count=metrics.count_complete_pairs(design),
        is_within_cv_group=design.cv_group is not None and design.cv_group.name in strata,
        has_row_blocks=len(design.first_rows) < len(design),
        permutation_strata=strata,
        cross_validation=cross_validation.describe() if cross_validation else "",
        is_rebalanced=cross_validation is not None and cross_validation.name == "loo",
        formula=str(glm.model.formula) if glm and not study.cohort.is_target_only else None,
        added_terms=glm.added_terms if glm else (),
        subject=glm.subject.name if glm and glm.subject else None,
        subject_count=len(glm.subject.levels) if glm and glm.subject else 0,
    )


def _build_data_view(study: Study, results: AnalysisResults) -> DataView:
    return DataView(
        is_table=results.space is None,
        is_tissue_maps=study.tissue_maps,
        is_in_mni=study.is_mni,
        has_atlas=study.atlas is not None,
        is_presmoothed=study.is_input_smoothed,
        ratings=[session.rating for session in study.sessions],
        averaged_session_count=sum(session.run_count > 1 for session in study.sessions),
        column_count=int(results.space.masks.sum()) if results.space else len(study.features),
    )
