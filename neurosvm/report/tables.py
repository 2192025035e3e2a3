"""The tables of an analysis's report. Long ones are truncated; the TSV files are complete."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neurosvm.analysis.results import AnalysisResults
from neurosvm.analysis.univariate import ContrastTest
from neurosvm.atlas import UNLABELLED
from neurosvm.dataset.study import Study
from neurosvm.learn.models import ModelResult
from neurosvm.outputs import tables
from neurosvm.outputs.contrast_tables import build_feature_rows
from neurosvm.outputs.summary import build_grid_rows
from neurosvm.outputs.tables import Rows
from neurosvm.vbm.peaks import MIN_PEAK_DISTANCE_MM

MAX_SAMPLE_ROWS = 2000
_MAX_FEATURE_ROWS = 300
_MAX_CLUSTER_ROWS = 50
_MAX_CLUSTER_PEAKS = 3
_MAX_CHOICE_ROWS = 500
_MAX_HYPERPLANE_ROWS = 300
_MAX_REGION_ROWS = 200
_MAX_CONTRASTS = 28  # the pairs of eight classes


@dataclass(frozen=True, kw_only=True)
class ClusterSummary:
    """The significant clusters of one sign.

    Attributes
    ----------
    main_cluster : dict
        The row of clusters.tsv with the largest mass.
    peak_region : str or None
        The atlas region of its peak; None if it has no label.
    other_peak_regions : list of str
        The distinct regions in which the other clusters peak.
    """

    main_cluster: dict[str, Any]
    peak_region: str | None
    other_peak_regions: list[str]


@dataclass(frozen=True, kw_only=True)
class ClusterTable:
    """The clusters of one test.

    Attributes
    ----------
    rows : list of dict
        The first of `cluster_count`.
    cluster_count : int
    summaries : list of ClusterSummary
        The negative sign first.
    significant : list of tuple
        Each significant one of `rows`, with its strongest peaks.
    """

    rows: Rows
    cluster_count: int
    summaries: list[ClusterSummary]
    significant: list[tuple[dict[str, Any], Rows]]


@dataclass(frozen=True, kw_only=True)
class ModelTables:
    """The tables of one model.

    Attributes
    ----------
    grid, choices : list of dict
        The candidates of a search, and what each fold selected; empty without a search.
    hyperplane : list of dict
        Empty for maps and for a nonlinear model.
    regions : dict of str to list of dict
        The ranked regions, by contrast.
    """

    grid: Rows
    choices: Rows
    hyperplane: Rows
    regions: dict[str, Rows]


@dataclass(frozen=True, kw_only=True)
class AnalysisTables:
    """The rows that the report shows, with the columns of the TSV files.

    Attributes
    ----------
    participants : list of dict
    held_out : dict of str to list
        By model, each participant's decision value or prediction; None if no fold tested them. Empty if the
        models' samples are not the rows of `participants`.
    features : list of list of dict
        For each test, by falling absolute statistic, or one list without a test; empty for maps.
    clusters : list of ClusterTable
        For each test; empty for a table.
    models : dict of str to ModelTables
        By name.
    has_region_file : bool
        Whether regions.tsv has rows.
    """

    participants: Rows
    held_out: dict[str, list[Any]]
    features: list[Rows]
    clusters: list[ClusterTable]
    models: dict[str, ModelTables]
    has_region_file: bool


def build_analysis_tables(study: Study, results: AnalysisResults) -> AnalysisTables:
    """Build the tables of a report.

    Parameters
    ----------
    study : Study
        The analysed study.
    results : AnalysisResults
        Its tests and models.

    Returns
    -------
    AnalysisTables
        Truncated for display.
    """
    is_table = results.space is None
    feature_tests: Sequence[ContrastTest | None] = (results.tests or [None]) if is_table else []
    region_rows = tables.build_model_region_rows(study, results)
    return AnalysisTables(
        participants=tables.build_participant_rows(study)[:MAX_SAMPLE_ROWS],
        held_out={} if study.cohort.change else {model.name: _list_held_out_outputs(model) for model in results.models},
        features=[build_feature_rows(study, results, test, _MAX_FEATURE_ROWS) for test in feature_tests],
        clusters=[] if is_table else list(map(_build_cluster_table, results.tests)),
        models={model.name: _build_model_tables(model, study, region_rows) for model in results.models},
        has_region_file=bool(region_rows),
    )


def _list_held_out_outputs(model: ModelResult) -> list[Any]:
    """The predicted label for more than two classes; otherwise the decision value or the predicted number."""
    task = model.spec.task
    outputs = model.evaluation.outputs[:, :MAX_SAMPLE_ROWS]
    values = outputs[0].tolist()
    if len(task.levels) > 2:
        values = [task.levels[code] for code in task.predict(np.nan_to_num(outputs))]
    return [None if is_untested else value for value, is_untested in zip(values, np.isnan(outputs[0]), strict=True)]


def _build_cluster_table(test: ContrastTest) -> ClusterTable:
    rows = test.clusters
    peak_column = f"peak_{test.result.kind}"
    negative = [row for row in rows if row["significant"] and row[peak_column] <= 0]
    positive = [row for row in rows if row["significant"] and row[peak_column] > 0]
    return ClusterTable(
        rows=rows[:_MAX_CLUSTER_ROWS],
        cluster_count=len(rows),
        summaries=[_summarise_clusters(clusters) for clusters in (negative, positive) if clusters],
        significant=[(row, _list_peaks(test, row)) for row in rows[:_MAX_CLUSTER_ROWS] if row["significant"]],
    )


def _list_peaks(test: ContrastTest, cluster: dict[str, Any]) -> Rows:
    """The cluster's own maximum comes first, which peaks.tsv omits if it is close to another cluster's."""
    maximum = {name.removeprefix("peak_"): value for name, value in cluster.items() if name.startswith("peak_")}
    position = [maximum[axis] for axis in "xyz"]
    others = [
        peak
        for peak in test.peaks
        if peak["cluster"] == cluster["cluster"]
        and math.dist(position, [peak[axis] for axis in "xyz"]) >= MIN_PEAK_DISTANCE_MM
    ]
    return [maximum | {"df": cluster["df"]}, *others[: _MAX_CLUSTER_PEAKS - 1]]


def _summarise_clusters(clusters: Sequence[dict[str, Any]]) -> ClusterSummary:
    main_region, *other_regions = dict.fromkeys(cluster["peak_region"] for cluster in clusters)
    return ClusterSummary(
        main_cluster=clusters[0],
        peak_region=None if main_region == UNLABELLED else main_region,
        other_peak_regions=[region for region in other_regions if region not in (None, UNLABELLED)],
    )


def _build_model_tables(model: ModelResult, study: Study, region_rows: Rows) -> ModelTables:
    rows_by_contrast: dict[str, Rows] = {}
    for row in region_rows:
        if row["model"] == model.name:
            rows_by_contrast.setdefault(row["contrast"], []).append(row)
    regions = {
        contrast: rows[:_MAX_REGION_ROWS]
        for contrast, rows in sorted(rows_by_contrast.items())[:_MAX_CONTRASTS]
        if study.space is None or len(rows) > 1  # maps without an atlas have a single region
    }
    return ModelTables(
        grid=build_grid_rows(model),
        choices=tables.build_choice_rows(model)[:_MAX_CHOICE_ROWS],
        hyperplane=tables.build_hyperplane_rows(model, study.features)[:_MAX_HYPERPLANE_ROWS],
        regions=regions,
    )
