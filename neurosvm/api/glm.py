"""The voxel-wise general linear model, as an estimator."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from neurosvm.analysis.diagnostics import collect_warnings, compute_covariate_balance
from neurosvm.analysis.univariate import ContrastTest, run_univariate_tests
from neurosvm.api.inputs import build_image, collect_options, list_categorical_columns, stage_arguments, to_frame
from neurosvm.dataset.cohort_builder import build_cohort
from neurosvm.outputs.contrast_tables import list_cluster_columns, list_peak_columns
from neurosvm.vbm.design_specification import list_fitted_columns
from neurosvm.vbm.formula import parse_formula


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ContrastResult:
    """The test of one contrast. Every p-value is two-sided, and is 1 outside the mask.

    Attributes
    ----------
    name, test : str
        Of the contrast, and of its test, such as "Welch's t".
    positive : str
        What a positive t means, such as "patient > control".
    df : tuple of float
        The degrees of freedom; for Welch's test, their median over the voxels.
    stat_img, effect_size_img, p_img, p_fdr_img : Nifti1Image
        t or F; the standardised effect; the uncorrected p-value; and that corrected for the false discovery rate.
    p_fwe_img, p_cluster_fwe_img, p_tfce_img : Nifti1Image or None
        Family-wise p-values of the voxel, of its cluster's mass, and of its TFCE score; None if not computed.
    clusters, peaks : DataFrame
        As clusters.tsv and peaks.tsv.
    pairwise : dict of str to ContrastResult
        For a factor of three to six levels, the test of each pair, under the same correction.
    warnings : list of str
        Those of the report.
    """

    name: str
    test: str
    positive: str
    df: tuple[float, ...]
    stat_img: Any
    effect_size_img: Any
    p_img: Any
    p_fdr_img: Any
    p_fwe_img: Any
    p_cluster_fwe_img: Any
    p_tfce_img: Any
    clusters: pd.DataFrame
    peaks: pd.DataFrame
    warnings: list[str]
    pairwise: dict[str, "ContrastResult"] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<ContrastResult '{self.name}': {self.test}, {len(self.clusters)} cluster(s)>"


@dataclass(eq=False, repr=False)
class SecondLevelGLM(BaseEstimator):
    """Voxel-based morphometry, as `neurosvm analyze --formula` runs it.

    Parameters
    ----------
    formula : str
        Such as "group * age + sex". A column of TIV in the table is added, unless `no_tiv` or `proportional`.
    smoothing_fwhm : float, optional
        In mm; by default 8. It is required for maps that are smoothed already.
    mask_img : path or image, optional
        Only its voxels are analysed. Tissue maps are also masked to their tissue.
    regions : str or list of str, optional
        Only these regions of `atlas` are analysed: names or globs.
    atlas : "aal", "aal3", path or image, default="aal"
    equal_variance : bool, default=False
        Whether to use Student's t and the usual F, as nilearn does, in place of Welch's.
    subject, site : str, optional
        The column of repeated measures; and that of the sites, within which rows are permuted.
    no_tiv, proportional : bool, default=False
        Whether to ignore TIV, or to divide by it.
    random_state : int, default=0
    n_jobs : int, optional
        The number of threads; by default all cores. It never changes a result.

    Attributes
    ----------
    design_matrix_ : DataFrame
        Indexed by the position of each included image.
    mask_img_ : Nifti1Image
    excluded_ : dict of str to str
        The reason for each excluded row, such as a missing value, by identifier or by position from 1.
    """

    formula: str
    smoothing_fwhm: float | None = None
    mask_img: Any = None
    regions: Any = None
    atlas: Any = "aal"
    equal_variance: bool = False
    subject: str | None = None
    site: str | None = None
    no_tiv: bool = False
    proportional: bool = False
    random_state: int = 0
    n_jobs: int | None = None

    def fit(self, imgs: Any, table: Any) -> Self:
        """Check and smooth the maps, and build the design.

        Parameters
        ----------
        imgs : list of paths or images, or one 4D image
            Maps of one tissue, on one grid.
        table : DataFrame or path
            A row for each image, in the same order.

        Returns
        -------
        self
        """
        with stage_arguments(self.n_jobs) as staging:
            formula = parse_formula(self.formula)
            options = collect_options(self)
            # A nuisance term need not be testable, so only the first term is checked here.
            options |= {
                "contrast": formula.terms[0].quoted_name,
                "categorical": list_categorical_columns(to_frame(table), formula.columns),
            }
            self._loaded = staging.load_study(imgs, table, options)
        study = self._loaded.study
        assert study.cohort.glm is not None
        columns = list_fitted_columns(study.cohort.glm, equal_variance=self.equal_variance)
        self.design_matrix_ = pd.DataFrame(columns, study.cohort.rows).sort_index()
        self.mask_img_ = build_image(study, self._loaded.space, np.ones(self._loaded.data.shape[1], int))
        self.excluded_ = dict(study.cohort.excluded)
        return self

    def compute_contrast(
        self,
        contrast: str | Sequence[str],
        n_permutations: int = 5000,
        cluster_threshold: float = 0.001,
        tfce: bool = False,
    ) -> Any:
        """Test a contrast in every voxel.

        Parameters
        ----------
        contrast : str or list of str
            A term, such as "group:age", or a combination, such as "x = group[a] - group[b]". One family-wise
            correction covers all those of a list.
        n_permutations : int, default=5000
            With 0, there is no family-wise correction.
        cluster_threshold : float, default=0.001
            The uncorrected p-value that forms clusters.
        tfce : bool, default=False
            Whether to add threshold-free cluster enhancement.

        Returns
        -------
        ContrastResult, or for a list a dict of them by name
        """
        check_is_fitted(self)
        loaded = self._loaded
        with stage_arguments(self.n_jobs):
            analysis = replace(
                loaded.study.analysis,
                contrast=(contrast,) if isinstance(contrast, str) else tuple(contrast),
                permutations=n_permutations,
                cluster_threshold=cluster_threshold,
                tfce=tfce,
            )
            cohort = build_cohort(loaded.samples, analysis, tiv_column=loaded.study.tiv_column)
            assert cohort.rows == loaded.study.cohort.rows
            study = replace(loaded.study, analysis=analysis, cohort=cohort)
            tests = run_univariate_tests(study, loaded.data, loaded.space)
        notes = collect_warnings(study, compute_covariate_balance(cohort), tests, [], loaded.data.shape[1])
        results: list[ContrastResult] = []
        for test in tests:
            result = self._build_result(test, [*study.notes, *cohort.notes, *notes])
            if test.hypothesis.is_follow_up:
                results[-1].pairwise[result.name] = result
            else:
                results.append(result)
        return results[0] if isinstance(contrast, str) else {result.name: result for result in results}

    def _build_result(self, test: ContrastTest, warnings: list[str]) -> ContrastResult:
        result = test.result
        to_image = partial(build_image, self._loaded.study, self._loaded.space)
        p_images = {name: to_image(values, 1) for name, values in result.p.items()}
        return ContrastResult(
            name=test.hypothesis.name,
            test=result.test,
            positive=test.hypothesis.directions[0],
            df=result.df,
            stat_img=to_image(result.statistic),
            effect_size_img=to_image(result.effect_size),
            p_img=p_images["uncorrected"],
            p_fdr_img=p_images["fdr"],
            p_fwe_img=p_images.get("fwe"),
            p_cluster_fwe_img=p_images.get("clusterfwe"),
            p_tfce_img=p_images.get("tfce"),
            clusters=pd.DataFrame(test.clusters, columns=[*list_cluster_columns([test]), "df"]),
            peaks=pd.DataFrame(test.peaks, columns=list_peak_columns([test])),
            warnings=warnings,
        )
