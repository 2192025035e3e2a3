"""The TSV files of the univariate tests."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.analysis.results import AnalysisResults
from neurosvm.analysis.univariate import ContrastTest
from neurosvm.dataset.study import Study
from neurosvm.io.files import write_records, write_tsv
from neurosvm.outputs.tables import Rows, build_correlation_rows
from neurosvm.vbm.design_specification import list_fitted_columns

_CLUSTER_COLUMNS = ("peak_effect_size", "peak_p_fwe", "peak_p_fdr", "voxels", "volume_ml", "mass", "p_fwe")
_PEAK_COLUMNS = ("df", "effect_size", "p_uncorrected", "p_fdr", "p_fwe", "cluster_p_fwe", "region")


def write_univariate_tables(directory: Path, study: Study, results: AnalysisResults) -> None:
    """Write the tables of clusters and peaks or of features, and the design matrix.

    Parameters
    ----------
    directory : Path
        The analysis's directory.
    study : Study
        If it names no contrast, the pairwise follow-ups go into pairwise.tsv.
    results : AnalysisResults
    """
    tests = list(results.tests)
    follow_ups = []
    if not study.analysis.names_contrasts:
        follow_ups = [test for test in tests if test.hypothesis.is_follow_up]
        tests = [test for test in tests if not test.hypothesis.is_follow_up]
    if results.features is not None:
        _write_feature_table(directory / "features.tsv", study, results, tests)
        if follow_ups:
            _write_feature_table(directory / "pairwise.tsv", study, results, follow_ups)
        if results.features.correlations is not None:
            rows = build_correlation_rows(study.features, results.features.correlations)
            write_records(directory / "correlations.tsv", rows)
    elif tests:
        _write_cluster_table(directory / "clusters.tsv", tests)
        if follow_ups:
            _write_cluster_table(directory / "pairwise.tsv", follow_ups)
        _write_peak_table(directory / "peaks.tsv", results.tests)
        means = {
            "_".join(filter(None, [test.tissue, test.label, f"cluster{cluster}"])): values
            for test in results.tests
            for cluster, values in test.cluster_means.items()
        }
        sessions = {
            variable.name: np.array([*variable.levels, None])[variable.values]
            for variable in study.cohort.background
            if variable.name == "session_id" and variable.levels
        }
        _write_sample_table(directory / "cluster_means.tsv", study, sessions | means)
    if study.cohort.glm:
        columns = list_fitted_columns(study.cohort.glm, equal_variance=study.analysis.equal_variance)
        _write_sample_table(directory / "design_matrix.tsv", study, columns)


def build_feature_rows(
    study: Study, results: AnalysisResults, test: ContrastTest | None, max_rows: int | None = None
) -> Rows:
    """Build one contrast's part of features.tsv.

    Parameters
    ----------
    study : Study
        Names the features.
    results : AnalysisResults
        Of a table.
    test : ContrastTest or None
        None without a univariate test.
    max_rows : int, optional
        Build only this many.

    Returns
    -------
    list of dict
        By falling absolute statistic.
    """
    assert results.features is not None
    columns: dict[str, Array | None] = {}
    order = np.arange(len(study.features))
    if test:
        result = test.result
        order = np.argsort(-np.abs(result.statistic), kind="stable")
        columns[result.kind] = result.statistic
        columns["df"] = result.voxel_df if test.label else None
        if result.estimate is not None:
            ci_low, ci_high = result.compute_interval()
            columns |= {"estimate": result.estimate, "ci_low": ci_low, "ci_high": ci_high}
        columns["effect_size"] = result.effect_size
        columns |= {f"p_{correction}": p_values for correction, p_values in result.p.items()}
    is_target = test is None or _describes_target(study, test)
    if is_target:
        columns |= results.features.aucs
    if not (test and test.hypothesis.is_follow_up):
        columns["vif"] = results.features.variance_inflation
    if is_target:
        for primary in results.models[:1]:
            columns["drop_one_importance"] = primary.importance
            if primary.spec.method.select and primary.selected is not None:
                columns["selected_percent"] = 100 * primary.selected
    order = order[:max_rows]
    rows: Rows = [{"feature": study.features[index]} for index in order]
    for name, values in columns.items():
        if values is not None:
            for row, value in zip(rows, values[order].astype(float).tolist(), strict=True):
                row[name] = None if math.isnan(value) else value
    return rows


def list_cluster_columns(tests: Sequence[ContrastTest]) -> list[str]:
    """List the columns of clusters.tsv that describe a cluster of `tests`."""
    peak_columns = [f"peak_{name}" for name in ("x", "y", "z", *_list_statistics(tests))]
    return ["tissue", "cluster", "direction", *peak_columns, *_CLUSTER_COLUMNS, "significant", "peak_region", "regions"]


def list_peak_columns(tests: Sequence[ContrastTest]) -> list[str]:
    """List the columns of peaks.tsv that describe a peak of `tests`."""
    return ["tissue", "cluster", "direction", "x", "y", "z", *_list_statistics(tests), *_PEAK_COLUMNS]


def _describes_target(study: Study, test: ContrastTest) -> bool:
    """Whether `test` is of the target's main effect or, with models of change, of its interaction with one factor."""
    cohort = study.cohort
    if cohort.is_target_only or cohort.glm is None:
        return not test.hypothesis.is_follow_up
    if not test.hypothesis.is_term:
        return False
    columns = [factor.variable.name for term in test.hypothesis.list_terms(cohort.glm.model) for factor in term.factors]
    return cohort.design.target.name in columns and len(columns) == (2 if cohort.change else 1)


def _write_feature_table(path: Path, study: Study, results: AnalysisResults, tests: Sequence[ContrastTest]) -> None:
    rows = [] if tests else build_feature_rows(study, results, None)
    for test in tests:
        test_rows = build_feature_rows(study, results, test)
        if test.label:
            statistics = dict.fromkeys(_list_statistics(tests)) | _describe_numerator(test, tests)
            for index, row in enumerate(test_rows):
                direction = test.hypothesis.directions[row[test.result.kind] < 0]
                leading = {"contrast": test.hypothesis.name, "feature": None, "direction": direction}
                test_rows[index] = leading | statistics | row | {"effect_size_name": test.result.effect_name}
        rows += test_rows
    write_records(path, rows)


def _write_cluster_table(path: Path, tests: Sequence[ContrastTest]) -> None:
    statistics = _list_statistics(tests)
    columns = list_cluster_columns(tests)
    if tests[0].label:
        columns = ["contrast", *columns, *statistics, *_describe_numerator(tests[0], tests), "df", "effect_size_name"]
    rows = []
    for test in tests:
        shared = {"contrast": test.hypothesis.name, "effect_size_name": test.result.effect_name} | _describe_numerator(
            test, tests
        )
        rows += [row | shared | {test.result.kind: row[f"peak_{test.result.kind}"]} for row in test.clusters]
    write_tsv(path, columns, rows)


def _write_peak_table(path: Path, tests: Sequence[ContrastTest]) -> None:
    columns = ["contrast", *list_peak_columns(tests)]
    write_tsv(path, columns, [row | {"contrast": test.hypothesis.name} for test in tests for row in test.peaks])


def _write_sample_table(path: Path, study: Study, columns: dict[str, Array]) -> None:
    names = ["participant_id", *columns]
    cells = zip(study.cohort.ids, *(values.tolist() for values in columns.values()), strict=True)
    write_tsv(path, names, [dict(zip(names, row, strict=True)) for row in cells])


def _list_statistics(tests: Sequence[ContrastTest]) -> list[str]:
    return [name for name in ("t", "F") if any(test.result.kind == name for test in tests)]


def _describe_numerator(test: ContrastTest, tests: Sequence[ContrastTest]) -> dict[str, int | None]:
    """The column of F's numerator degrees of freedom, which a table of t tests does not have."""
    if "F" not in _list_statistics(tests):
        return {}
    return {"df_numerator": int(test.result.df[0]) if test.result.kind == "F" else None}
