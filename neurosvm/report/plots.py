"""The statistical plots of an analysis."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from neurosvm._utils.typing import Array
from neurosvm.learn.feature_statistics import compute_correlations
from neurosvm.learn.models import ModelResult
from neurosvm.learn.scores import compute_roc_curve
from neurosvm.report.export import FIGURE_WIDTH_INCHES
from neurosvm.report.pages import MEASURE_NAMES
from neurosvm.vbm.design import Variable

# Okabe and Ito's palette, which is safe for colour-blind readers. CONTROL is blue and CASE vermilion.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_MARKERS = "os^DvPX<>"
_MAX_VECTOR_POINTS = 250  # in one scatter; more are rasterised
_PANEL_COLUMNS = 4
_MAX_FINE_GRID_FEATURES = 2000  # with more, the decision regions use a coarser grid


def plot_performance(model: ModelResult, target: Variable) -> Figure:
    """Plot a model's held-out outputs, its permutation distribution, and its samples by multidimensional scaling.

    Parameters
    ----------
    model : ModelResult
        A classifier gets ROC curves and decision values; a regressor gets predictions and residuals.
    target : Variable
        The truth for every sample.

    Returns
    -------
    Figure
        One row of four panels. One without data is hidden.
    """
    task = model.spec.task
    is_tested = ~np.isnan(model.evaluation.outputs[0])
    outputs = model.evaluation.outputs[:, is_tested]
    tested_target = Variable(target.name, target.values[is_tested], target.levels)
    figure, panels = _create_panels(row_count=1, row_height_inches=1.9)
    if task.levels:
        class_scores = task.compute_class_scores(outputs)
        _draw_roc_curves(panels[0], class_scores, tested_target)
        _draw_decision_values(panels[1], class_scores, tested_target)
    else:
        _draw_predictions(panels[0], panels[1], outputs[0], tested_target)
    _draw_null_distribution(panels[2], model)
    embedding = model.refit.embedding
    panels[3].set(xlabel="MDS 1", ylabel="MDS 2", xticks=[], yticks=[], visible=embedding is not None)
    if embedding is not None:
        _draw_samples(panels[3], embedding[:, 0], embedding[:, 1], target, model)
    return figure


def plot_sites(model: ModelResult, target: Variable, site: Variable) -> Figure:
    """Plot a model's held-out decision values or gaps at each site.

    Parameters
    ----------
    model : ModelResult
    target, site : Variable
        Of every sample.

    Returns
    -------
    Figure
        One panel, with the groups side by side.
    """
    is_tested = ~np.isnan(model.evaluation.outputs[0])
    outputs = model.evaluation.outputs[:, is_tested]
    tested_target = Variable(target.name, target.values[is_tested], target.levels)
    if target.levels:
        values, label = _compute_margins(model.spec.task.compute_class_scores(outputs), tested_target)
        codes = tested_target.values
    else:
        values = outputs[0] - tested_target.values
        label = "Predicted minus true"
        codes = np.zeros(len(values), int)
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, 2.3))
    axes = figure.add_axes((0.08, 0.25, 0.77, 0.72))
    levels = target.levels or ("",)
    jitter = np.random.default_rng(0).uniform(0.2, 0.8, len(values))
    positions = site.values[is_tested] + 0.8 * ((codes + jitter) / len(levels) - 0.5)
    for code, level in enumerate(levels):
        draw_points(axes, positions[codes == code], values[codes == code], label=level[:18], **get_class_style(code))
    axes.axhline(0, color="0.6", linewidth=0.6)
    axes.set_ylabel(label)
    label_levels(axes, site.levels)
    if target.levels:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def plot_against_target(columns: Mapping[str, Array], target: Variable) -> Figure:
    """Draw box plots by group, or scatter plots against a numeric target.

    Parameters
    ----------
    columns : mapping of str to ndarray of shape (samples,)
        By panel title.
    target : Variable
        The horizontal axis.

    Returns
    -------
    Figure
        Four panels to a row.
    """
    figure, panels = _create_panels(row_count=math.ceil(len(columns) / _PANEL_COLUMNS), row_height_inches=1.75)
    for axes in panels[len(columns) :]:
        axes.remove()
    for axes, (name, values) in zip(panels, columns.items(), strict=False):
        axes.set_title(name[:34])
        if target.levels:
            groups = [values[target.values == code] for code in range(len(target.levels))]
            axes.boxplot(groups, positions=range(len(groups)), widths=0.7, showfliers=False, medianprops={"color": "k"})
            _draw_strip_plot(axes, values, target)
        else:
            draw_points(axes, target.values, values, color=_COLOURS[0])
            axes.set_xlabel(target.name[:30])
    return figure


def plot_correlation_matrix(data: Array, names: Sequence[str]) -> Figure:
    """Plot Pearson's r between features.

    Parameters
    ----------
    data : ndarray of shape (samples, features)
    names : sequence of str
        One for each feature.

    Returns
    -------
    Figure
        A heat map.
    """
    height_inches = 2 + 0.09 * len(names)
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, height_inches))
    axes = figure.add_axes((0.25, 1.4 / height_inches, 0.5, 1 - 1.5 / height_inches))
    image = axes.imshow(compute_correlations(data), cmap="RdBu_r", vmin=-1, vmax=1, interpolation="none")
    labels = [name[:28] for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=90, size=6)
    axes.set_yticks(range(len(names)), labels, size=6)
    figure.colorbar(image, cax=axes.inset_axes((1.06, 0, 0.04, 1)), label="Pearson's r")
    return figure


def plot_decision_regions(
    model: ModelResult, data: Array, covariates: Array, feature_indices: Mapping[str, int], target: Variable
) -> Figure:
    """Plot the refitted model's prediction over two features, with the other inputs at their means.

    Parameters
    ----------
    model : ModelResult
        Fitted to `data`.
    data : ndarray of shape (samples, features)
    covariates : ndarray of shape (samples, columns)
        The columns of the confounds.
    feature_indices : mapping of str to int
        The name and column of the horizontal feature, then of the vertical one.
    target : Variable
        Colours the samples.

    Returns
    -------
    Figure
        One panel.
    """
    columns = list(feature_indices.values())
    x, y, predictions = _predict_on_grid(model, data, covariates, columns)
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, 2.9))
    axes = figure.add_axes((0.25, 0.15, 0.45, 0.82))
    geometry: dict[str, Any] = {"extent": (x.min(), x.max(), y.min(), y.max()), "origin": "lower", "aspect": "auto"}
    class_count = len(target.levels)
    if class_count:
        colormap = ListedColormap([get_class_style(code)["color"] for code in range(class_count)])
        axes.imshow(
            predictions, cmap=colormap, vmin=-0.5, vmax=class_count - 0.5, alpha=0.18, interpolation="none", **geometry
        )
    else:
        image = axes.imshow(predictions, cmap="viridis", vmin=target.values.min(), vmax=target.values.max(), **geometry)
        figure.colorbar(image, cax=axes.inset_axes((1.04, 0, 0.03, 1)), label=target.name[:40])
    _draw_samples(axes, data[:, columns[0]], data[:, columns[1]], target, model)
    if class_count:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    x_name, y_name = feature_indices
    axes.set(xlabel=x_name[:50], ylabel=y_name[:50])
    return figure


def _predict_on_grid(
    model: ModelResult, data: Array, covariates: Array, columns: list[int]
) -> tuple[Array, Array, Array]:
    """Return x, y and the prediction, each (size, size), over the range of two `columns` plus 5%."""
    refitted = model.refit.model
    size = 100 if data.shape[1] <= _MAX_FINE_GRID_FEATURES else 20
    minimum = data[:, columns].min(axis=0)
    maximum = data[:, columns].max(axis=0)
    margin = np.where(maximum > minimum, 0.05 * (maximum - minimum), 1)
    x, y = np.meshgrid(*np.linspace(minimum - margin, maximum + margin, size).T)
    samples = np.tile(data.mean(axis=0), (size, 1))
    mean_covariates = np.tile(covariates.mean(axis=0), (size, 1))
    predictions = []
    for grid_row in np.stack([x, y], axis=-1):
        samples[:, columns] = grid_row
        predictions.append(refitted.task.predict(refitted.compute_outputs(samples, mean_covariates)))
    return x, y, np.array(predictions)


def _create_panels(row_count: int, row_height_inches: float) -> tuple[Figure, Array]:
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, row_count * row_height_inches))
    figure.subplots_adjust(left=0.07, bottom=0.24 / row_count, right=0.99, top=1 - 0.1 / row_count)
    figure.subplots_adjust(wspace=0.45, hspace=0.6)
    panels = figure.subplots(row_count, _PANEL_COLUMNS, squeeze=False).ravel()
    for axes in panels:
        axes.locator_params(nbins=4)
    return figure, panels


def get_class_style(code: int) -> dict[str, Any]:
    """Return the colour and the marker of the level `code`."""
    return {"color": _COLOURS[code % len(_COLOURS)], "marker": _MARKERS[code % len(_MARKERS)]}


def draw_points(axes: Axes, x: Array, y: Array, **style: Any) -> None:
    """Scatter `y` against `x` on `axes`. `style` overrides the defaults, which depend on the number of points."""
    is_dense = len(x) > _MAX_VECTOR_POINTS
    defaults: dict[str, Any] = {"s": 3 if is_dense else 8, "alpha": 0.75, "linewidths": 0, "rasterized": is_dense}
    axes.scatter(x, y, **defaults | style)


def _draw_strip_plot(axes: Axes, values: Array, target: Variable) -> None:
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(values))
    class_count = len(target.levels)
    for code in range(class_count):
        in_class = target.values == code
        draw_points(axes, code + jitter[in_class], values[in_class], **get_class_style(code))
    label_levels(axes, target.levels)


def label_levels(axes: Axes, levels: Sequence[str]) -> None:
    """Put `levels` on the horizontal axis of `axes`, from 0."""
    class_count = len(levels)
    if class_count <= 3:
        axes.set_xticks(range(class_count), [level[: 22 // class_count] for level in levels])
    else:
        labels = [level[:9] for level in levels]
        axes.set_xticks(range(class_count), labels, rotation=45, ha="right", size=6, rotation_mode="anchor")
    axes.set_xlim(-0.6, class_count - 0.4)


def _draw_roc_curves(axes: Axes, class_scores: Array, target: Variable) -> None:
    """Draw the curve of CASE for two classes, and otherwise of each class against the rest."""
    class_count = len(target.levels)
    axes.plot([0, 1], [0, 1], color="0.75", linestyle=":")
    for code in [1] if class_count == 2 else range(class_count):
        curve = compute_roc_curve(class_scores[code], target.values == code)
        axes.plot(*curve, color=get_class_style(code)["color"], label=target.levels[code][:12])
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity")
    if class_count > 2:
        axes.legend(loc="lower right", fontsize=5, labelspacing=0.15, handlelength=1, borderpad=0)


def _compute_margins(class_scores: Array, target: Variable) -> tuple[Array, str]:
    """Return the decision values or, for over two classes, the true class's lead over the others; and their label."""
    if len(target.levels) == 2:
        return class_scores[1], "Held-out decision value"
    is_true_class = target.values == np.arange(len(class_scores))[:, None]
    true_scores = (class_scores * is_true_class).sum(axis=0)
    return true_scores - np.where(is_true_class, -np.inf, class_scores).max(axis=0), "Margin of the true group"


def _draw_decision_values(axes: Axes, class_scores: Array, target: Variable) -> None:
    values, label = _compute_margins(class_scores, target)
    axes.axhline(0, color="0.6", linewidth=0.6)
    _draw_strip_plot(axes, values, target)
    axes.set_ylabel(label)


def _draw_predictions(prediction_axes: Axes, residual_axes: Axes, predictions: Array, target: Variable) -> None:
    name = target.name[:22]
    truth = target.values
    draw_points(prediction_axes, truth, predictions, color=_COLOURS[0])
    prediction_axes.set(xlabel=f"True {name}", ylabel=f"Predicted {name}")
    prediction_axes.axline((truth.mean(), truth.mean()), slope=1, color="0.6", linestyle=":")
    draw_points(residual_axes, truth, predictions - truth, color=_COLOURS[0])
    residual_axes.set(xlabel=f"True {name}", ylabel="Residual")
    residual_axes.axhline(0, color="0.6", linestyle=":")


def _draw_null_distribution(axes: Axes, model: ModelResult) -> None:
    evaluation = model.evaluation
    task = model.spec.task
    min_score = 0 if task.levels else -1
    axes.stairs(*np.histogram(evaluation.null_scores, np.linspace(min_score, 1, 34)), color="0.7", fill=True)
    axes.axvline(evaluation.score, color=_COLOURS[1])
    axes.set(xlabel=MEASURE_NAMES[task.measure], ylabel="Permutations", xlim=(min_score, 1.02))
    axes.set_visible(bool(evaluation.null))


def _draw_samples(axes: Axes, x: Array, y: Array, target: Variable, model: ModelResult) -> None:
    """Colour the samples by `target`, and circle the support vectors of `model`."""
    for code, level in enumerate(target.levels):
        in_class = target.values == code
        draw_points(axes, x[in_class], y[in_class], label=level[:20], **get_class_style(code))
    if not target.levels:
        draw_points(axes, x, y, c=target.values, cmap="viridis", alpha=1)
    if model.spec.learner.has_support_vectors:
        support = model.refit.dual_model.support
        size = {"s": 28, "linewidths": 0.4} if len(x) < 200 else {"s": 9, "linewidths": 0.15}
        draw_points(axes, x[support], y[support], facecolors="none", edgecolors="0.2", label="support vector", **size)
