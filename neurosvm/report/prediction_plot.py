"""New samples against the cross-validated outputs of the training samples."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from neurosvm._utils.typing import Array
from neurosvm.analysis.prediction import PredictionResults
from neurosvm.report.export import FIGURE_WIDTH_INCHES
from neurosvm.report.plots import draw_points, get_class_style

MAX_NAMED_SAMPLES = 60
_MAX_PANELS = 6
_ROW_INCHES = 0.13
_HISTOGRAM_INCHES = 1.2
_MARGIN_INCHES = 0.75
_MAX_LABEL_LENGTH = 24


def plot_against_training(results: PredictionResults) -> Figure:
    """Plot the training samples' held-out outputs as histograms, above a row for each scored sample of `results`.

    Returns
    -------
    Figure
        With over two classes, it has a column for each class's mean decision value.
    """
    task = results.model.model.task
    held_out = results.model.held_out
    assert held_out is not None
    rows = np.flatnonzero([not reason for reason in results.outlier_reasons])
    training, new = held_out.outputs[:1], results.outputs[:1, rows]
    labels = [
        f"Decision value (positive: {task.levels[1]})" if task.levels else f"Predicted {results.model.inputs.target}"
    ]
    if len(task.levels) > 2:
        signs = task.contrast_matrix.T if task.pairwise else np.maximum(task.contrast_matrix.T, 0)
        weights = signs / np.abs(signs).sum(axis=1, keepdims=True)
        training, new = weights @ held_out.outputs, weights @ results.outputs[: len(held_out.outputs), rows]
        labels = [f"Decision for {level[:_MAX_LABEL_LENGTH]}" for level in task.levels[:_MAX_PANELS]]
    is_named = len(rows) <= MAX_NAMED_SAMPLES
    row_inches = _ROW_INCHES * (len(rows) + 1) if is_named else 1.5
    height = _HISTOGRAM_INCHES + row_inches + _MARGIN_INCHES
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, height))
    margins = {"left": 0.17, "right": 0.98, "top": 1 - 0.35 / height, "bottom": 0.4 / height, "hspace": 0.04}
    panels = figure.subplots(
        2, len(labels), sharex="col", squeeze=False, height_ratios=[_HISTOGRAM_INCHES, row_inches], gridspec_kw=margins
    )
    positions = np.arange(len(rows)) if is_named else np.random.default_rng(0).uniform(0, len(rows) - 1, len(rows))
    truth = results.samples.target_values[rows] if task.levels else np.full(len(rows), -1)
    for (top, bottom), label, training_values, values in zip(panels.T, labels, training, new, strict=False):
        _draw_histograms(top, training_values, held_out.truth, task.levels)
        for code in np.unique(truth).tolist():
            style = get_class_style(code) if code >= 0 else {"color": "black"}
            draw_points(bottom, values[truth == code], positions[truth == code], **style)
        bottom.set(xlabel=label, ylim=(len(rows), -1), yticks=[])
        for axes in (top, bottom) if len(task.levels) == 2 else ():
            axes.axvline(0, color="0.6", linewidth=0.6)
    panels[0, 0].set_ylabel("Training samples")
    if is_named:
        panels[1, 0].set_yticks(positions, [results.samples.ids[row][:_MAX_LABEL_LENGTH] for row in rows])
        panels[1, 0].grid(axis="y", color="0.92")
        panels[1, 0].set_axisbelow(True)
    else:
        panels[1, 0].set_ylabel("Scored samples")
    if task.levels:
        names = [level[:_MAX_LABEL_LENGTH] for level in task.levels]
        figure.legend(panels[0, 0].patches, names, loc="upper right", ncols=min(len(names), _MAX_PANELS))
    return figure


def _draw_histograms(axes: Axes, values: Array, truth: Array, levels: tuple[str, ...]) -> None:
    edges = np.histogram_bin_edges(values, min(max(len(values) // 4, 8), 40))
    for code in range(len(levels) or 1):
        counts = np.histogram(values[truth == code] if levels else values, edges)[0]
        axes.stairs(counts, edges, fill=True, alpha=0.5, color=get_class_style(code)["color"])
    axes.locator_params("y", integer=True)
