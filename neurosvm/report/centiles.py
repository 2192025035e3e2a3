"""Centile charts as SVG. They come from a template, since Matplotlib would take minutes for a study's pages."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from neurosvm._utils.typing import Array
from neurosvm.analysis.deviations import Deviations
from neurosvm.learn.normative.basis import select_rows
from neurosvm.report.pages import render_template

_CENTILES = (2.5, 25, 50, 75, 97.5)
_CURVE_POINTS = 40
_MAX_POINTS = 300  # of each group, in one panel
_PANEL_COLUMNS = 3
_PLOT_WIDTH = 200
_PLOT_HEIGHT = 150


@dataclass(frozen=True)
class _Panel:
    """One feature, in the pixels of its plot area. Ticks are pairs of a position and a label."""

    title: str
    bands: list[str]
    median: str
    reference_points: list[list[float]]
    highlighted_points: list[list[float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def render_centile_chart(deviations: Deviations, features: Sequence[int], rows: Sequence[int], anchor: int) -> str:
    """Draw the centiles of some features against age, with the reference sample.

    Parameters
    ----------
    deviations : Deviations
    features : sequence of int
        One for each panel.
    rows : sequence of int
        The samples to highlight.
    anchor : int
        The sample whose other covariates the curves have. Every point is moved to those, and keeps its z-score.

    Returns
    -------
    str
        An SVG document.
    """
    distribution = deviations.model.features.distribution
    age = distribution.basis.age
    reference_rows = _thin([row for row in deviations.scored_rows if deviations.is_reference[row]])
    point_rows = np.r_[reference_rows, _thin(rows)].astype(int)
    if age:
        ages = deviations.columns[age][point_rows, 0]
        limits = np.r_[distribution.basis.age_summary[:2], ages]
        x = np.r_[np.linspace(limits.min(), limits.max(), _CURVE_POINTS), ages]
    else:
        x = np.r_[np.linspace(0, 1, _CURVE_POINTS), np.random.default_rng(0).uniform(0.1, 0.9, len(point_rows))]
    columns = select_rows(deviations.columns, np.full(len(x), anchor)) | ({age: x[:, None]} if age else {})
    x_pixels, x_ticks = _scale_axis(x, _PLOT_WIDTH)
    panels = []
    for feature in features:
        z = np.tile(ndtri(np.array(_CENTILES) / 100), (len(x), 1))
        z[_CURVE_POINTS:] = np.nan_to_num(np.asarray(deviations.features.z)[point_rows, feature])[:, None]
        y_pixels, y_ticks = _scale_axis(distribution.compute_values(z, columns, feature), _PLOT_HEIGHT)
        points = np.stack(np.broadcast_arrays(x_pixels[:, None], _PLOT_HEIGHT - y_pixels), axis=-1).round(1)
        curves = points[:_CURVE_POINTS].transpose(1, 0, 2)
        samples = points[_CURVE_POINTS:, 0].tolist()
        unit = f" ({deviations.model.unit})" if deviations.model.unit else ""
        panels.append(
            _Panel(
                title=deviations.model.feature_names[feature][:34] + unit,
                bands=[_format_points(np.r_[curves[index], curves[-1 - index, ::-1]]) for index in (0, 1)],
                median=_format_points(curves[2]),
                reference_points=samples[: len(reference_rows)],
                highlighted_points=samples[len(reference_rows) :],
                x_ticks=x_ticks if age else [],
                y_ticks=[(_PLOT_HEIGHT - position, label) for position, label in y_ticks],
            )
        )
    return render_template(
        "centiles.svg", panels=panels, x_label=age or "", columns=_PANEL_COLUMNS, width=_PLOT_WIDTH, height=_PLOT_HEIGHT
    )


def _thin(rows: Sequence[int]) -> Sequence[int]:
    return rows[:: 1 + len(rows) // _MAX_POINTS]


def _scale_axis(values: Array, length: int) -> tuple[Array, list[tuple[float, str]]]:
    """Return `values` in pixels from 0 to `length`, with a margin, and the ticks."""
    margin = 0.04 * (np.ptp(values) or 1)
    low = values.min() - margin
    high = values.max() + margin
    ticks = [tick for tick in MaxNLocator(5).tick_values(low, high) if low <= tick <= high]
    scale = length / (high - low)
    return (values - low) * scale, [(round((tick - low) * scale, 1), f"{tick:.6g}") for tick in ticks]


def _format_points(points: Array) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points.tolist())
