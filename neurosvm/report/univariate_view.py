"""The typed view of one univariate test."""

from dataclasses import dataclass

from neurosvm.analysis import metrics
from neurosvm.analysis.effects import EffectPanels
from neurosvm.analysis.univariate import ContrastTest
from neurosvm.dataset.study import Study
from neurosvm.report.figures import name_statistic_map
from neurosvm.vbm.inference import ALPHA, can_reach_significance


@dataclass(frozen=True, kw_only=True)
class UnivariateView:
    """The univariate test of one contrast, in one tissue or in a table.

    Attributes
    ----------
    tissue : str
    contrast : str or None
        Its name; None for the target of an analysis that names no contrast.
    definition : str or None
        The text of a linear combination.
    directions : tuple of str
        The meaning of a positive statistic, and of a negative one.
    is_follow_up : bool
    map_title : str
        In the viewer.
    df : tuple of float
    feature_dfs : dict of str to float
        The denominator degrees of freedom of each of a table's features.
    effects : EffectPanels or None
    name, statistic_name, effect_size_name : str
        Such as "Welch's t", "t" and "Cohen's d".
    variance_factors : tuple of str
        The variables whose levels have separate variances.
    is_target_ranked : bool
    column_count, permutation_count : int
    significant : SignificantCounts
    has_too_few_permutations : bool
        Whether no family-wise p-value can be significant.
    """

    tissue: str
    contrast: str | None
    definition: str | None
    directions: tuple[str, str]
    is_follow_up: bool
    map_title: str
    df: tuple[float, ...]
    feature_dfs: dict[str, float]
    effects: EffectPanels | None
    name: str
    statistic_name: str
    effect_size_name: str
    variance_factors: tuple[str, ...]
    is_target_ranked: bool
    column_count: int
    permutation_count: int
    significant: metrics.SignificantCounts
    has_too_few_permutations: bool

    @property
    def has_fwe(self) -> bool:
        """Whether family-wise error was controlled; otherwise only the false discovery rate was."""
        return self.significant.fwe is not None

    @property
    def is_sign_flipped(self) -> bool:
        """Whether the null distribution is from sign flips of whole subjects, in place of permutations."""
        return self.name.startswith(("Within-subject", "Marginal"))


def build_univariate_view(study: Study, contrast_test: ContrastTest) -> UnivariateView:
    """Build the view of `contrast_test`, a test of `study`."""
    assert study.cohort.glm is not None
    test = contrast_test.result
    hypothesis = contrast_test.hypothesis
    # The most extreme resample of each contrast ties with the smallest p-value of any.
    resamples_per_contrast = (1 + test.resamplings) // len(study.cohort.glm.hypotheses) - 1
    is_any_significant = any(test.p[name].min() < ALPHA for name in test.p.keys() - {"uncorrected", "fdr"})
    return UnivariateView(
        tissue=contrast_test.tissue,
        contrast=hypothesis.name if contrast_test.label else None,
        definition=hypothesis.definition,
        directions=hypothesis.directions,
        is_follow_up=hypothesis.is_follow_up,
        map_title=name_statistic_map(contrast_test),
        df=test.df,
        feature_dfs=dict(zip(study.features, test.voxel_df.tolist(), strict=False)),
        effects=contrast_test.effects,
        has_too_few_permutations="fwe" in test.p
        and not is_any_significant
        and not can_reach_significance(max(resamples_per_contrast, 0)),
        name=test.test,
        statistic_name=test.kind,
        effect_size_name=test.effect_name,
        variance_factors=test.variance_factors,
        is_target_ranked=test.ranked_target,
        column_count=len(test.statistic),
        permutation_count=test.resamplings,
        significant=metrics.count_significant(test, study.analysis.cluster_threshold),
    )
