"""The report of a group analysis."""

import shlex

from neurosvm.analysis.results import AnalysisResults
from neurosvm.dataset.study import Study
from neurosvm.outputs.recipe import format_recipe
from neurosvm.report.export import figure_exporter
from neurosvm.report.figures import draw_analysis_figures, iter_viewer_maps
from neurosvm.report.methods import compose_methods
from neurosvm.report.pages import render_template
from neurosvm.report.tables import build_analysis_tables
from neurosvm.report.viewer import build_viewer_data
from neurosvm.report.views import build_analysis_view


def render_analysis_report(study: Study, results: AnalysisResults) -> tuple[str, dict[str, bytes]]:
    """Render the report of an analysis.

    Parameters
    ----------
    study : Study
        The analysed study.
    results : AnalysisResults
        Its tests and models.

    Returns
    -------
    page : str
        Self-contained HTML.
    figure_files : dict of str to bytes
        The figures for print, by file name.
    """
    view = build_analysis_view(study, results)
    with figure_exporter() as exporter:
        figures = draw_analysis_figures(study, results, exporter)
    if view.normative:
        exporter.files["centiles.svg"] = view.normative.chart
    viewer_data = None
    if results.space is not None and (results.tests or any(model.maps for model in results.models)):
        viewer_data = build_viewer_data(iter_viewer_maps(study, results), study.atlas)
    page = render_template(
        "analysis.html",
        settings=view.settings,
        design=view.design,
        data=view.data,
        tests=view.tests,
        models=view.models,
        normative=view.normative,
        family=view.family,
        measures=view.measures,
        is_restricted=view.is_restricted,
        versions=view.versions,
        warnings=results.warnings,
        excluded=study.cohort.excluded,
        balance=results.balance,
        tables=build_analysis_tables(study, results),
        figures=figures,
        viewer_data=viewer_data,
        viewer_titles=[layer["title"] for layer in viewer_data["layers"]] if viewer_data else [],
        methods=compose_methods(view),
        command=shlex.join(["neurosvm", *study.command, "--config", "recipe.toml"]),
        recipe=format_recipe(study.recipe),
    )
    return page, exporter.files
