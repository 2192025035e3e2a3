"""The report of `predict`."""

from neurosvm.analysis.prediction import PredictionResults
from neurosvm.outputs.predictions import build_new_sample_rows
from neurosvm.report.export import figure_exporter
from neurosvm.report.pages import MEASURE_NAMES, render_template
from neurosvm.report.prediction_plot import plot_against_training
from neurosvm.report.tables import MAX_SAMPLE_ROWS


def render_prediction_report(results: PredictionResults) -> str:
    """Render the predictions of a saved model.

    Parameters
    ----------
    results : PredictionResults
        From `predict_samples`.

    Returns
    -------
    str
        Self-contained HTML.
    """
    model = results.model
    levels = model.inputs.levels
    control, case = levels if len(levels) == 2 else (None, None)
    figure_url = None
    if model.held_out:
        with figure_exporter() as exporter:
            figure_url = exporter.export_svg("predictions", plot_against_training(results))
    return render_template(
        "prediction.html",
        model_name=model.name,
        target=model.inputs.target,
        case=case,
        figure_url=figure_url,
        has_classes=bool(levels),
        control=control,
        training_mean=None if levels else model.target_mean,
        sample_count=len(results.samples.ids),
        scored_count=results.outlier_reasons.count(None),
        in_training_count=int(results.in_training.sum()),
        can_recognise_training=results.can_recognise_training,
        performance=results.performance,
        measures=[measure for measure in MEASURE_NAMES if getattr(results.performance, measure, None) is not None],
        warnings=results.warnings,
        excluded=results.excluded,
        rows=build_new_sample_rows(results)[:MAX_SAMPLE_ROWS],
    )
