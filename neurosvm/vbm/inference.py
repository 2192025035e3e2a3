"""A statistic map with its uncorrected, FDR and family-wise p-values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from neurosvm._utils.threads import limit_threads
from neurosvm._utils.typing import Array
from neurosvm.matrix import FeatureMatrix, check_matrix
from neurosvm.stats.multiple_testing import adjust_fdr, adjust_min_p
from neurosvm.stats.permutations import compute_permutation_p
from neurosvm.vbm.cluster_statistics import ClusterFinder, Clusters, compute_tfce
from neurosvm.vbm.design import Design
from neurosvm.vbm.design_specification import add_curvature_terms, build_specification
from neurosvm.vbm.glm import VoxelGlm
from neurosvm.vbm.glm_design import GlmDesign, build_target_design
from neurosvm.vbm.null_distribution import compute_null_maxima
from neurosvm.vbm.sandwich import SandwichGlm
from neurosvm.vbm.space import VoxelSpace
from neurosvm.vbm.specification import Contrast, GlmSpecification
from neurosvm.vbm.statistic_map import FittedGlm

CLUSTER_FORMING_P = 0.001
ALPHA = 0.05


@dataclass(frozen=True, kw_only=True)
class InferenceOptions:
    """How the p-values are corrected.

    Attributes
    ----------
    permutation_count : int
        The number of resamples. A single contrast uses fewer if fewer distinct ones exist. With 0, there is no FWE.
    cluster_forming_p : float
        The uncorrected two-sided p-value below which a voxel is in a cluster.
    tfce : bool
        Whether to compute threshold-free cluster enhancement.
    seed : int
        The seed of the resamples.
    """

    permutation_count: int = 5000
    cluster_forming_p: float = CLUSTER_FORMING_P
    tfce: bool = False
    seed: int = 0


@dataclass(frozen=True, eq=False)
class VbmResult:
    """The test of one contrast in every column (voxel) of a matrix.

    Attributes
    ----------
    test : str
        The name of the test, such as "Welch's t".
    kind : {"t", "F"}
        The type of `statistic`.
    statistic : ndarray of shape (n_voxels,)
        t or F.
    effect_size : ndarray of shape (n_voxels,)
        The standardised effect.
    effect_name : str
        The type of `effect_size`, such as "Cohen's d".
    p : dict of str to ndarray of shape (n_voxels,)
        Two-sided p-values: "uncorrected" and "fdr"; with permutations also "fwe", "clusterfwe" (given a space)
        and "tfce" (if requested).
    cluster : ndarray of shape (n_voxels,)
        Cluster labels, from 1 in order of decreasing mass; 0 outside clusters.
    cluster_mass : ndarray of shape (n_clusters,)
        The mass of each cluster, in the order of the labels.
    resamplings : int
        The number of permutations used.
    exhaustive : bool
        Whether those were all the distinct permutations.
    df : tuple of float
        The degrees of freedom of t, or of F's numerator and denominator. For Welch's test, the median over voxels.
    variance_factors : tuple of str
        The variables whose levels have separate residual variances.
    ranked_target : bool
        Whether a tested predictor was replaced by its ranks.
    voxel_df : ndarray of shape (n_voxels,)
        The denominator degrees of freedom in each voxel.
    estimate : ndarray of shape (n_voxels,) or None
        The value of a t contrast, in the data's units; None for F, and for a test of ranks.
    """

    test: str
    kind: str
    statistic: Array
    effect_size: Array
    effect_name: str
    p: dict[str, Array]
    cluster: Array
    cluster_mass: Array
    resamplings: int
    exhaustive: bool
    df: tuple[float, ...]
    variance_factors: tuple[str, ...]
    ranked_target: bool
    voxel_df: Array
    estimate: Array | None

    def compute_interval(self) -> tuple[Array, Array]:
        """Compute the limits of the uncorrected 95% confidence interval of `estimate`; NaN where t is 0."""
        assert self.estimate is not None
        standard_errors = np.abs(self.estimate / np.where(self.statistic != 0, self.statistic, np.nan))
        margins = special.stdtrit(self.voxel_df, 0.975) * standard_errors
        return self.estimate - margins, self.estimate + margins

    def select_columns(self, columns: slice) -> "VbmResult":
        """Restrict the result to one tissue.

        Parameters
        ----------
        columns : slice
            The tissue's columns, from `VoxelSpace.get_columns`.

        Returns
        -------
        VbmResult
            The same p-values, with the tissue's clusters relabelled from 1.
        """
        old_labels, new_labels = np.unique(np.r_[0, self.cluster[columns]], return_inverse=True)
        return replace(
            self,
            statistic=self.statistic[columns],
            effect_size=self.effect_size[columns],
            voxel_df=self.voxel_df[columns],
            estimate=None if self.estimate is None else self.estimate[columns],
            p={name: values[columns] for name, values in self.p.items()},
            cluster=new_labels[1:].astype(np.int32),
            cluster_mass=self.cluster_mass[old_labels[1:] - 1],
        )


@limit_threads()
def voxelwise_test(
    data: Array | FeatureMatrix,
    design: Design,
    space: VoxelSpace | None = None,
    *,
    resamplings: int = 5000,
    equal_variance: bool = False,
    tfce: bool = False,
    seed: int = 0,
) -> VbmResult:
    """Test a design's target in every column of a matrix.

    Each correction covers all the columns, and so all the tissues of `space`, together.

    Parameters
    ----------
    data : ndarray or FeatureMatrix of shape (n_rows, n_voxels)
        Finite values.
    design : Design
        The target, the confounds and the grouping of the rows.
    space : VoxelSpace, optional
        The positions of the columns. Clusters and TFCE need it.
    resamplings : int
        The number of permutations; fewer are used if fewer distinct ones exist. With 0, there is no FWE correction.
    equal_variance : bool
        Whether to assume one residual variance (Student's t), in place of one for each group and site (Welch's t).
    tfce : bool
        Whether to compute threshold-free cluster enhancement.
    seed : int
        The seed of the permutations.

    Returns
    -------
    VbmResult
        The statistic, effect size, clusters and p-values.
    """
    design.check_variables()
    glm_design = build_target_design(design)
    if not equal_variance:
        glm_design = add_curvature_terms(glm_design)
    glm_design = replace(glm_design, hypotheses=glm_design.hypotheses[:1])
    options = InferenceOptions(permutation_count=resamplings, tfce=tfce, seed=seed)
    return infer_design(data, glm_design, space, options, equal_variance=equal_variance)[0]


def infer_design(
    data: Array | FeatureMatrix,
    design: GlmDesign,
    space: VoxelSpace | None,
    options: InferenceOptions,
    *,
    equal_variance: bool = False,
) -> list[VbmResult]:
    """Test each hypothesis of a design. Call this inside `limit_threads`.

    Parameters
    ----------
    data : ndarray or FeatureMatrix of shape (n_rows, n_voxels)
        Finite values.
    design : GlmDesign
    space : VoxelSpace or None
        The positions of the columns. Clusters and TFCE need it.
    options : InferenceOptions
    equal_variance : bool
        As in `build_specification`.

    Returns
    -------
    list of VbmResult
        In the order of `design.hypotheses`.
    """
    specifications = [
        build_specification(design, hypothesis, equal_variance=equal_variance) for hypothesis in design.hypotheses
    ]
    results = infer_contrasts(data, specifications, space, options)
    if design.is_paired:
        return [replace(result, test="Paired t" if result.kind == "t" else "Repeated-measures F") for result in results]
    return results


def infer_contrasts(
    data: Array | FeatureMatrix,
    specifications: Sequence[GlmSpecification],
    space: VoxelSpace | None,
    options: InferenceOptions,
) -> list[VbmResult]:
    """Test explicit specifications, with each correction covering all contrasts and all columns together.

    Call this inside `limit_threads`, so that the result does not depend on the number of BLAS threads.

    Parameters
    ----------
    data : ndarray or FeatureMatrix of shape (n_rows, n_voxels)
        Finite values.
    specifications : sequence of GlmSpecification
        Those with the same units and blocks share their resamples, which preserves their dependence.
    space : VoxelSpace or None
        The positions of the columns. Clusters and TFCE need it.
    options : InferenceOptions

    Returns
    -------
    list of VbmResult
        One for each specification.
    """
    check_matrix(data, len(specifications[0].exchangeability.units))
    is_single = len(specifications) == 1
    tests = [
        _test_contrast(FeatureMatrix(data), item, space, options, is_single, f"contrast {index}")
        for index, item in enumerate(specifications)
    ]
    results = [result for result, _ in tests]

    uncorrected = np.array([result.p["uncorrected"] for result in results])
    for result, values in zip(results, adjust_fdr(uncorrected.ravel()).reshape(uncorrected.shape), strict=True):
        result.p["fdr"] = values
    for name in tests[0][1]:
        corrected = [result.p.pop(name) for result in results]
        if not is_single:
            corrected = adjust_min_p(corrected, np.array([null_p[name] for _, null_p in tests]))
        for result, values in zip(results, corrected, strict=True):
            # A permutation p can fall below the parametric one, by chance or where a voxel has few degrees of freedom.
            result.p[name] = np.maximum(values, result.p["uncorrected"]) if name == "fwe" else values
    return results


def can_reach_significance(permutation_count: int) -> bool:
    """Return whether the smallest p-value of `permutation_count` permutations is below `ALPHA`."""
    return 1 / (1 + permutation_count) < ALPHA


def _test_contrast(
    data: FeatureMatrix,
    specification: GlmSpecification,
    space: VoxelSpace | None,
    options: InferenceOptions,
    may_enumerate: bool,
    checkpoint_name: str,
) -> tuple[VbmResult, dict[str, Array]]:
    """The result, corrected over columns only; and for each such correction, the p-value of each resample's maximum."""
    glm: FittedGlm = (SandwichGlm if specification.repeated else VoxelGlm)(data, specification)
    is_t_test = glm.contrast_count == 1
    (observed,) = glm.compute_maps(glm.identity[None])
    statistic = observed.values.astype(float)
    f_values = statistic**2 if is_t_test else statistic
    p = {"uncorrected": special.fdtrc(glm.contrast_count, 1 / observed.inverse_df.astype(float), f_values)}

    cluster_finder = ClusterFinder(glm, space, options.cluster_forming_p)
    cluster_labels, cluster_masses = _label_clusters(cluster_finder.find_clusters(observed), len(statistic))

    rng = np.random.default_rng([options.seed, 0])
    resamples, is_exhaustive = glm.draw_resamples(options.permutation_count, rng, may_enumerate=may_enumerate)
    null_p = {}
    if options.permutation_count:
        tfce_space = space if options.tfce else None
        if not tfce_space:
            glm.prepare_screen(resamples, max(options.cluster_forming_p, CLUSTER_FORMING_P))
        null = compute_null_maxima(glm, cluster_finder, resamples, tfce_space, checkpoint_name)
        scores = {"fwe": (np.abs(statistic), null.statistic)}
        if space:
            scores["clusterfwe"] = (np.r_[0, cluster_masses][cluster_labels], null.cluster_mass)
        if tfce_space:
            scores["tfce"] = (compute_tfce([observed], tfce_space)[0][tfce_space.cropped_mask], null.tfce)
        for name, (values, maxima) in scores.items():
            p[name] = compute_permutation_p(values, maxima)
            # The observed maximum counts as one more resample, as it does in its own p-value.
            null_p[name] = compute_permutation_p(maxima, np.r_[maxima, values.max()], is_in_null=True)

    df = round(1 / float(np.median(observed.inverse_df)), 2)
    effect_name: str = specification.contrast.effect_size if is_t_test else "partial eta squared"
    ranked_variables = specification.design_matrix.rank_transformed
    if ranked_variables:
        effect_name += f" with the ranks of {' and '.join(ranked_variables)}"
    result = VbmResult(
        test=glm.test_name,
        kind="t" if is_t_test else "F",
        statistic=observed.values.copy(),
        effect_size=_compute_effect_size(glm, specification.contrast),
        effect_name=effect_name,
        p=p,
        cluster=cluster_labels,
        cluster_mass=cluster_masses,
        resamplings=len(resamples),
        exhaustive=is_exhaustive,
        df=(df,) if is_t_test else (glm.contrast_count, df),
        variance_factors=glm.variance_factors,
        ranked_target=bool(ranked_variables),
        voxel_df=1 / observed.inverse_df,
        estimate=_compute_estimate(data, specification, glm) if is_t_test and not ranked_variables else None,
    )
    return result, null_p


def _label_clusters(clusters: Clusters, voxel_count: int) -> tuple[Array, Array]:
    """`VbmResult.cluster` and `VbmResult.cluster_mass`."""
    by_decreasing_mass = np.argsort(-clusters.masses, kind="stable")
    labels = np.zeros(voxel_count, np.int32)
    labels[clusters.voxels] = np.argsort(by_decreasing_mass)[clusters.roots] + 1
    return labels, clusters.masses[by_decreasing_mass][: labels.max()]


def _compute_estimate(data: FeatureMatrix, specification: GlmSpecification, glm: FittedGlm) -> Array:
    weights = glm.effect_basis[:, 0] / glm.effect_norm
    average_units = specification.exchangeability.average_units
    return data.reduce_columns(lambda values: weights @ average_units(values.astype(float)))


def _compute_effect_size(glm: FittedGlm, contrast: Contrast) -> Array:
    if glm.contrast_count > 1:
        return (glm.partial_correlations**2).sum(axis=0)
    correlations = glm.partial_correlations[0]
    if contrast.effect_size == "partial r":
        return correlations
    pooled_sd = np.sqrt(np.maximum(1 - correlations**2, 1e-8) / glm.residual_df)
    if contrast.effect_size == "Cohen's d_z":  # a pair's difference has twice the residual variance
        pooled_sd *= np.sqrt(2)
    return (correlations / glm.effect_norm / pooled_sd).astype(np.float32)
