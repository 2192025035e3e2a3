"""Select and draw the figures of an analysis's report."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.analysis.results import AnalysisResults, get_feature_regions
from neurosvm.analysis.univariate import ContrastTest
from neurosvm.dataset.study import Study
from neurosvm.learn.models import COVARIATES, ModelResult
from neurosvm.report import plots
from neurosvm.report.brain_figures import BrainMap, plot_brain_map
from neurosvm.report.effect_plots import plot_design_matrix, plot_effects
from neurosvm.report.export import FigureExporter
from neurosvm.vbm.design_specification import list_fitted_columns
from neurosvm.vbm.inference import ALPHA

_VOLUME_LABELS = {"gm_ml": "Grey matter (ml)", "wm_ml": "White matter (ml)", "csf_ml": "CSF (ml)", "tiv": "TIV (ml)"}
_QUALITY_LABELS = {
    "noise": "Noise (fraction of WM)",
    "contrast": "Contrast (fraction of WM)",
    "template_fit": "Fit to the template (r)",
}
_MAP_LABELS = {
    "weight": "Weight, relative to its maximum",
    "pattern": "Pattern, relative to its maximum",
    "regions": "Region's weight (%)",
    "selection": "Folds that selected the voxel (%)",
}
_MAX_PLOTTED_TESTS = 12
_MAX_MODEL_MAP_FIGURES = 9
_MAX_PLOTTED_FEATURES = 12
_MAX_CORRELATED_FEATURES = 30


@dataclass(frozen=True, kw_only=True)
class MapFigure:
    """The figure of one map of a model. `kind` is "weight", "pattern", "regions" or "selection"."""

    kind: str
    title: str
    url: str


@dataclass
class AnalysisFigures:
    """The data URLs of the figures. One that does not apply is None or absent.

    Attributes
    ----------
    volumes, quality : str or None
        For preprocessed scans.
    performance, sites : dict of str to str
        By model.
    design_matrix : str or None
    statistic_maps, effects : dict of int to str
        By index in `AnalysisResults.tests`.
    model_maps : dict of str to list of MapFigure
        By model.
    features, correlations, decision_regions : str or None
        For a table. The last two need two features.
    """

    volumes: str | None = None
    quality: str | None = None
    performance: dict[str, str] = field(default_factory=dict)
    sites: dict[str, str] = field(default_factory=dict)
    design_matrix: str | None = None
    statistic_maps: dict[int, str] = field(default_factory=dict)
    effects: dict[int, str] = field(default_factory=dict)
    model_maps: dict[str, list[MapFigure]] = field(default_factory=dict)
    features: str | None = None
    correlations: str | None = None
    decision_regions: str | None = None


@dataclass(frozen=True, eq=False)
class _ModelMap:
    model_name: str
    kind: str
    title: str
    brain_map: BrainMap


def draw_analysis_figures(study: Study, results: AnalysisResults, exporter: FigureExporter) -> AnalysisFigures:
    """Draw every figure of an analysis.

    Parameters
    ----------
    study : Study
        The analysed study.
    results : AnalysisResults
        Its tests and models.
    exporter : FigureExporter
        Collects the files for print.

    Returns
    -------
    AnalysisFigures
        For embedding in the page.
    """
    target = study.cohort.design.target
    figures = AnalysisFigures()
    if study.sessions:
        volumes = _collect_measures(study, _VOLUME_LABELS)
        quality = _collect_measures(study, _QUALITY_LABELS)
        figures.volumes = exporter.export_svg("volumes", plots.plot_against_target(volumes, target))
        figures.quality = exporter.export_svg("quality", plots.plot_against_target(quality, target))
    model_design = study.cohort.model_cohort.design
    for model in results.models:
        figure = plots.plot_performance(model, model_design.target)
        figures.performance[model.name] = exporter.export_svg(f"performance_{model.name}", figure)
        if model_design.site and model.name != COVARIATES:
            figure = plots.plot_sites(model, model_design.target, model_design.site)
            figures.sites[model.name] = exporter.export_svg(f"sites_{model.name}", figure)
    if study.cohort.glm:
        columns = list_fitted_columns(study.cohort.glm, equal_variance=study.analysis.equal_variance)
        figures.design_matrix = exporter.export_svg("design_matrix", plot_design_matrix(columns))
    for index, test in _select_plotted_tests(results):
        # The strongest features of a plain comparison have a figure of their own.
        if test.effects and (results.space or not study.cohort.is_target_only):
            figure = plot_effects(test.effects, "Adjusted cluster mean" if results.space else "Adjusted value")
            figures.effects[index] = exporter.export_svg(f"effects_{_name_figure(test)}", figure)
    if not study.analysis.compares_groups:
        return figures
    if results.space is None:
        _add_table_figures(figures, study, results, exporter)
    else:
        _add_brain_figures(figures, study, results, exporter)
    return figures


def iter_viewer_maps(study: Study, results: AnalysisResults) -> Iterator[tuple[str, BrainMap]]:
    """Yield the statistic maps and then the models' maps, building each on demand.

    Parameters
    ----------
    study : Study
        The analysed study.
    results : AnalysisResults
        Of maps.

    Yields
    ------
    title : str
    brain_map : BrainMap
    """
    for _, test in _select_plotted_tests(results):
        yield name_statistic_map(test), _build_statistic_map(study, results, test)
    for model_map in _iter_model_maps(study, results):
        yield f"{model_map.model_name}: {model_map.title}", model_map.brain_map


def name_statistic_map(test: ContrastTest) -> str:
    """Return the title of the map of `test` in the viewer."""
    return f"{test.tissue} {test.result.kind} map" + (f", {test.hypothesis.name}" if test.label else "")


def _name_figure(test: ContrastTest) -> str:
    return f"{test.tissue}_{test.label}" if test.label else test.tissue


def _select_plotted_tests(results: AnalysisResults) -> list[tuple[int, ContrastTest]]:
    """The first tests with their indices, preferring those with a significant cluster; no follow-up without one."""
    tests = [item for item in enumerate(results.tests) if item[1].cluster_means or not item[1].hypothesis.is_follow_up]
    tests = sorted(tests, key=lambda item: not item[1].cluster_means)[:_MAX_PLOTTED_TESTS]
    return sorted(tests, key=lambda item: item[0])


def _collect_measures(study: Study, labels: Mapping[str, str]) -> dict[str, Array]:
    return {label: np.array([session.measures[name] for session in study.sessions]) for name, label in labels.items()}


def _add_table_figures(
    figures: AnalysisFigures, study: Study, results: AnalysisResults, exporter: FigureExporter
) -> None:
    assert results.features is not None
    design = study.cohort.design
    names = study.features
    data = results.features.values
    order = np.arange(len(names))
    if results.tests:
        order = np.argsort(-np.abs(results.tests[0].result.statistic), kind="stable")
    if study.cohort.is_target_only:
        strongest = {names[index]: data[:, index] for index in order[:_MAX_PLOTTED_FEATURES]}
        figures.features = exporter.export_svg("features", plots.plot_against_target(strongest, design.target))
    if len(names) == 1:
        return
    indices = np.sort(order[:_MAX_CORRELATED_FEATURES])
    figure = plots.plot_correlation_matrix(data[:, indices], [names[index] for index in indices])
    figures.correlations = exporter.export_svg("correlations", figure)
    if not results.models:
        return
    design = study.cohort.model_cohort.design
    data = np.asarray(study.cohort.to_model_data(data))
    covariates = np.hstack([np.empty((len(data), 0)), *(variable.encode_columns() for variable in design.confounds)])
    combat = results.models[0].combat
    if combat and design.site:
        data = combat.transform(data, covariates[:, : len(combat.covariate_means)], design.site.values)
    suffix = f" per {study.cohort.change.time_unit}" if study.cohort.change else ""
    feature_indices = {names[index] + suffix: index for index in order[:2]}
    figure = plots.plot_decision_regions(results.models[0], data, covariates, feature_indices, design.target)
    figures.decision_regions = exporter.export_svg("decisions", figure)


def _add_brain_figures(
    figures: AnalysisFigures, study: Study, results: AnalysisResults, exporter: FigureExporter
) -> None:
    for index, test in _select_plotted_tests(results):
        figure = plot_brain_map(_build_statistic_map(study, results, test), glass_brain=True)
        figures.statistic_maps[index] = exporter.export_png(f"vbm_{_name_figure(test)}", figure)
    for number, model_map in enumerate(islice(_iter_model_maps(study, results), _MAX_MODEL_MAP_FIGURES), 1):
        name = f"map{number}_{model_map.model_name}_{model_map.kind}"
        url = exporter.export_png(name, plot_brain_map(model_map.brain_map))
        map_figure = MapFigure(kind=model_map.kind, title=model_map.title, url=url)
        figures.model_maps.setdefault(model_map.model_name, []).append(map_figure)


def _build_statistic_map(study: Study, results: AnalysisResults, test: ContrastTest) -> BrainMap:
    assert results.space is not None
    result = test.result
    space = results.space.select_tissue(test.tissue)
    is_significant = result.p.get("clusterfwe", result.p["fdr"]) < ALPHA
    peaks = [peak for peak in test.peaks if (peak["cluster_p_fwe"] or peak["p_fdr"]) < ALPHA]
    # Each cluster's own maximum comes before any secondary peak.
    main_peaks = {peak["cluster"]: peak for peak in reversed(peaks)}
    peaks.sort(key=lambda peak: peak is not main_peaks[peak["cluster"]])
    return BrainMap(
        volume=space.unmask(result.statistic)[test.tissue],
        label=result.kind,
        is_mni=study.is_mni,
        significant=space.unmask(is_significant)[test.tissue],
        peaks=tuple((peak["x"], peak["y"], peak["z"]) for peak in peaks),
    )


def _iter_model_maps(study: Study, results: AnalysisResults) -> Iterator[_ModelMap]:
    """Order the maps by contrast and then by model, so that truncation keeps some maps of every model."""
    assert results.space is not None
    region_indices = get_feature_regions(study, results.space).indices if study.atlas else None
    models = [model for model in results.models if model.name != COVARIATES]
    for contrast_index in range(max([1, *(len(model.maps) for model in models)])):
        for model in models:
            suffix = ""
            if len(model.maps) > max(1, contrast_index):
                suffix = f", {model.spec.task.contrast_names[contrast_index]}"
            for kind, values in _compute_map_values(model, contrast_index, region_indices).items():
                for tissue, volume in results.space.unmask(values).items():
                    brain_map = BrainMap(volume, _MAP_LABELS[kind], study.is_mni)
                    yield _ModelMap(model.name, kind, f"{tissue} {kind}{suffix}", brain_map)


def _compute_map_values(model: ModelResult, contrast_index: int, region_indices: Array | None) -> dict[str, Array]:
    """Return each kind of map as (voxels,). A model without weights shows its selection frequency, once."""
    if contrast_index >= len(model.maps):
        if contrast_index == 0 and model.spec.method.select and model.selected is not None:
            return {"selection": 100 * model.selected}
        return {}
    maps = model.maps[contrast_index]
    values = {"weight": _scale_to_unit_maximum(maps.weight), "pattern": _scale_to_unit_maximum(maps.pattern)}
    if region_indices is not None:
        values["regions"] = maps.average_by_region(region_indices) * (region_indices > 0)
    return values


def _scale_to_unit_maximum(values: Array) -> Array:
    return values / (np.abs(values).max() or 1)
