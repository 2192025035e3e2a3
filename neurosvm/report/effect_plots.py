"""Plot the design matrix, and the data behind a tested effect."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from neurosvm._utils.typing import Array
from neurosvm.analysis.effects import EffectData, EffectPanels
from neurosvm.report.export import FIGURE_WIDTH_INCHES
from neurosvm.report.plots import draw_points, get_class_style, label_levels

_MAX_DESIGN_COLUMNS = 60
_MAX_VECTOR_LINES = 150
_MAX_CURVE_POINTS = 100
_MAX_LEGEND_ENTRIES = 12


def plot_design_matrix(columns: Mapping[str, Array]) -> Figure:
    """Plot the first columns of a design matrix, each of shape (samples,) and scaled to its largest absolute value."""
    names = list(columns)[:_MAX_DESIGN_COLUMNS]
    values = np.array([columns[name] / (np.abs(columns[name]).max() or 1) for name in names])
    height_inches = 0.55 + 0.13 * len(names)
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, height_inches))
    axes = figure.add_axes((0.27, 0.45 / height_inches, 0.71, 1 - 0.55 / height_inches))
    extent = (0.5, values.shape[1] + 0.5, len(names) - 0.5, -0.5)
    axes.imshow(values, cmap="RdBu_r", vmin=-1.2, vmax=1.2, aspect="auto", interpolation="none", extent=extent)
    axes.set_yticks(range(len(names)), [name[:40] for name in names], size=6)
    axes.locator_params(axis="x", integer=True)
    axes.set_xlabel("Row of design_matrix.tsv")
    return figure


def plot_effects(panels: EffectPanels, value_label: str) -> Figure:
    """Plot groups as points, numbers as fitted curves with bands, and each subject's repeated measures as a line.

    Parameters
    ----------
    panels : EffectPanels
    value_label : str
        For the vertical axis.

    Returns
    -------
    Figure
        One row, with a panel for each response.
    """
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, 2.3))
    figure.subplots_adjust(left=0.09, bottom=0.22, right=0.99, top=0.75 if panels.series else 0.9, wspace=0.4)
    all_axes = figure.subplots(1, max(len(panels.responses), 2))
    for axes in all_axes[len(panels.responses) :]:
        axes.remove()
    for axes, response in zip(all_axes, panels.responses, strict=False):
        axes.locator_params(nbins=4)
        axes.set(title=response.title[:30], xlabel=panels.x.name[:30])
        _draw_response(axes, panels, response)
    all_axes[0].set_ylabel(value_label)
    if panels.series:
        handles, labels = all_axes[0].get_legend_handles_labels()
        figure.legend(
            handles[:_MAX_LEGEND_ENTRIES],
            labels[:_MAX_LEGEND_ENTRIES],
            loc="upper center",
            ncols=6,
            title=panels.series.name[:60],
            frameon=False,
        )
    return figure


def _draw_response(axes: Axes, panels: EffectPanels, response: EffectData) -> None:
    x = panels.x
    series_codes = panels.series.values if panels.series else np.zeros(len(x.values), int)
    series_count = series_codes.max() + 1
    positions = x.values.astype(float)
    jitter = np.zeros(len(positions))
    if x.levels:
        label_levels(axes, x.levels)
        spacing = (0.3 if panels.subjects is not None else 0.7) / series_count
        positions += spacing * (series_codes - (series_count - 1) / 2)
        if panels.subjects is None:
            jitter = np.random.default_rng(0).uniform(-0.3, 0.3, len(positions)) * spacing
    # Without a second variable, each group has its colour.
    is_coloured_by_x = bool(x.levels) and panels.series is None and panels.subjects is None
    colour_codes = x.values if is_coloured_by_x else series_codes
    if panels.subjects is not None:
        _draw_subject_lines(axes, positions, response.adjusted, panels.subjects, colour_codes)

    for code in np.unique(colour_codes):
        rows = np.flatnonzero(colour_codes == code)
        style = get_class_style(code)
        label = panels.series.levels[code][:24] if panels.series else None
        draw_points(axes, (positions + jitter)[rows], response.adjusted[rows], label=label, alpha=0.5, **style)
        if not panels.has_fit:
            continue
        rows = rows[np.unique(positions[rows], return_index=True)[1]]
        rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MAX_CURVE_POINTS)).round().astype(int)]
        fitted = response.fitted[rows]
        margins = response.margins[rows]
        if x.levels:
            colour = "k" if is_coloured_by_x else style["color"]
            axes.errorbar(positions[rows], fitted, margins, color=colour, marker="_", markersize=9, capsize=2, zorder=3)
        else:
            axes.fill_between(
                positions[rows], fitted - margins, fitted + margins, color=style["color"], alpha=0.2, lw=0
            )
            axes.plot(positions[rows], fitted, color=style["color"], zorder=3)


def _draw_subject_lines(axes: Axes, x: Array, y: Array, subjects: Array, colour_codes: Array) -> None:
    order = np.lexsort((x, subjects))
    subject_rows = np.split(order, np.flatnonzero(np.diff(subjects[order])) + 1)
    lines = LineCollection(
        [np.c_[x[rows], y[rows]] for rows in subject_rows],
        colors=[get_class_style(colour_codes[rows[0]])["color"] for rows in subject_rows],
        linewidths=0.4,
        alpha=0.35,
        rasterized=len(subject_rows) > _MAX_VECTOR_LINES,
    )
    axes.add_collection(lines)
