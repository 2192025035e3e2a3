"""Plot a map on slices, on the cortical surface and on a glass brain. In MNI space, left is on the left.

`nilearn.plotting` is not used: importing it takes about 2 s, over a tenth of a small analysis.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from scipy.ndimage import binary_erosion

from neurosvm._utils.typing import Array
from neurosvm.atlas import load_resource
from neurosvm.images import Grid, Volume, resample, resample_labels
from neurosvm.report.export import FIGURE_WIDTH_INCHES
from neurosvm.report.surface import render_surface_views

_AXIAL_CUTS_MM = (-32, -18, -6, 6, 20, 38, 56)
_MIN_CUT_DISTANCE_MM = 4
_PIXEL_MM = 0.5
_ROW_WIDTH_FRACTION = 0.9  # of the figure; the colour bar has the rest
_MAX_ROW_HEIGHT_INCHES = 1.9
_TITLE_HEIGHT_INCHES = 0.18
_GLASS_BRAIN_TITLES = ("Sagittal, anterior at the right", "Coronal", "Axial")  # by projected axis
_GLASS_BRAIN_ZOOM = 4  # pixels per voxel
_NATIVE_SLICE_COUNT = 7
_NATIVE_SLICE_PIXELS = 320  # minimum, along the longer side


@dataclass(frozen=True, eq=False)
class BrainMap:
    """A map to display.

    Attributes
    ----------
    volume : Volume
        3D, and zero outside the mask.
    label : str
        For the colour bar.
    is_mni : bool
        Whether it can be overlaid on the template.
    significant : Volume or None
        These voxels are opaque and outlined, and the others translucent. With None, opacity follows magnitude.
    peaks : tuple of (float, float, float)
        World coordinates in mm, the strongest first, through which the slices go.
    """

    volume: Volume
    label: str
    is_mni: bool
    significant: Volume | None = None
    peaks: tuple[tuple[float, float, float], ...] = ()

    def compute_colour_limit(self) -> float:
        """Compute the largest magnitude of a statistic map, or another map's 99.9th percentile; 1 for an empty map."""
        magnitudes = np.abs(self.volume.data[self.volume.data != 0])
        return float(np.percentile(magnitudes, 99.9 if self.significant is None else 100)) if len(magnitudes) else 1.0


@dataclass(frozen=True, eq=False)
class _Panel:
    title: str
    pixels: Array  # uint8, (height, width, 3)
    has_side_labels: bool = False


def plot_brain_map(brain_map: BrainMap, *, glass_brain: bool = False) -> Figure:
    """Plot a row of slices and, in MNI space, a row of surface views.

    Parameters
    ----------
    brain_map : BrainMap
        The map to plot.
    glass_brain : bool, default False
        In MNI space, begin with a glass brain of the significant voxels.

    Returns
    -------
    Figure
        One axes for each row, then the colour bar.
    """
    colour_scale = _build_colour_scale(brain_map)
    if brain_map.is_mni:
        rows = [_render_axial_slices(brain_map, colour_scale), _render_surfaces(brain_map, colour_scale)]
        if glass_brain:
            rows.insert(0, _render_glass_brain(brain_map, colour_scale))
    else:
        rows = [_render_native_slices(brain_map, colour_scale)]
    mosaics = [np.hstack([panel.pixels for panel in panels]) for panels in rows]
    row_width = _ROW_WIDTH_FRACTION * FIGURE_WIDTH_INCHES
    heights = [min(row_width * mosaic.shape[0] / mosaic.shape[1], _MAX_ROW_HEIGHT_INCHES) for mosaic in mosaics]
    figure_height = sum(heights) + _TITLE_HEIGHT_INCHES * len(rows)
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, figure_height))
    bottom = figure_height
    for panels, mosaic, height in zip(rows, mosaics, heights, strict=True):
        bottom -= height + _TITLE_HEIGHT_INCHES
        axes = figure.add_axes((0, bottom / figure_height, _ROW_WIDTH_FRACTION, height / figure_height))
        _draw_mosaic(axes, mosaic, panels)
    colour_bar_axes = figure.add_axes((_ROW_WIDTH_FRACTION + 0.012, 0.15, 0.012, 0.7))
    figure.colorbar(colour_scale, cax=colour_bar_axes, label=brain_map.label)
    return figure


def render_slices(brain_map: BrainMap, limit: float) -> tuple[Array, list[str]]:
    """Render one row of slices without a figure, which is ten times as fast as `plot_brain_map`.

    Parameters
    ----------
    brain_map : BrainMap
    limit : float
        The value at each end of the colour scale.

    Returns
    -------
    pixels : ndarray of uint8, shape (height, width, 3)
    titles : list of str
        Of the slices, from the left.
    """
    colour_scale = ScalarMappable(Normalize(-limit, limit), colormaps["RdBu_r"])
    panels = (_render_axial_slices if brain_map.is_mni else _render_native_slices)(brain_map, colour_scale)
    return np.hstack([panel.pixels for panel in panels]), [panel.title for panel in panels]


def _build_colour_scale(brain_map: BrainMap) -> ScalarMappable:
    limit = brain_map.compute_colour_limit()
    if brain_map.volume.data.min() < 0:
        return ScalarMappable(Normalize(-limit, limit), colormaps["RdBu_r"])
    return ScalarMappable(Normalize(0, limit), colormaps["Reds"])


def _draw_mosaic(axes: Axes, mosaic: Array, panels: Sequence[_Panel]) -> None:
    axes.imshow(mosaic, interpolation="nearest")
    axes.axis("off")
    left = 0
    for panel in panels:
        width = panel.pixels.shape[1]
        right = left + width
        axes.text((left + right) / 2, 0, panel.title, ha="center", va="bottom")
        if panel.has_side_labels:
            for x, side in ((left + 0.06 * width, "L"), (right - 0.06 * width, "R")):
                axes.text(x, 0.05 * len(mosaic), side, ha="center", va="top", weight="bold")
        left = right


def _blend_overlay(background: Array, values: Array, significant: Array | None, colour_scale: ScalarMappable) -> Array:
    """Blend `values` over a grey `background` in [0, 1], as uint8 RGB. Opacity saturates at half the colour limit."""
    opacity = np.minimum(2 * np.abs(values) / colour_scale.norm.vmax, 1)
    if significant is not None:
        opacity = np.where(significant, 1, 0.3 * opacity)
    opacity = opacity[..., None].astype(np.float32)
    pixels = (1 - opacity) * 255 * background[..., None] + opacity * colour_scale.to_rgba(values, bytes=True)[..., :3]
    if significant is not None:
        pixels[significant & ~binary_erosion(significant)] = 20
    return pixels.astype(np.uint8)


def _select_cuts(peaks: Sequence[float], defaults: Sequence[float], min_distance: float) -> list[float]:
    """As many positions as `defaults`, ascending: those of the first distinct `peaks`, then the farthest defaults."""
    cuts: list[float] = []
    for peak in peaks:
        if len(cuts) < len(defaults) and all(abs(peak - cut) >= min_distance for cut in cuts):
            cuts.append(peak)
    while len(cuts) < len(defaults):
        cuts.append(max(defaults, key=lambda default: min((abs(default - cut) for cut in cuts), default=0)))
    return sorted(set(cuts))


def _render_axial_slices(brain_map: BrainMap, colour_scale: ScalarMappable) -> list[_Panel]:
    panels = []
    cuts = _select_cuts([peak[2] for peak in brain_map.peaks], _AXIAL_CUTS_MM, _MIN_CUT_DISTANCE_MM)
    for z in cuts:
        affine = np.array([[0, 0, _PIXEL_MM, -76], [0, -_PIXEL_MM, 0, 78], [1, 0, 0, z], [0, 0, 0, 1]])
        grid = Grid((1, int(190 / _PIXEL_MM), int(152 / _PIXEL_MM)), affine)
        anatomy = resample(load_resource("t1_template"), grid).data[0]
        background = np.where(anatomy > 0.05, 0.15 + 0.75 * anatomy.clip(0, 1) ** 2, 1)
        significant = None if brain_map.significant is None else resample(brain_map.significant, grid).data[0] > 0.5
        pixels = _blend_overlay(background, resample(brain_map.volume, grid).data[0], significant, colour_scale)
        panels.append(_Panel(f"z = {z:g} mm", pixels, has_side_labels=z == cuts[0]))
    return panels


def _render_surfaces(brain_map: BrainMap, colour_scale: ScalarMappable) -> list[_Panel]:
    panels = []
    for view in render_surface_views():
        background = np.full(view.mask.shape, 0.9, np.float32)
        significant = None if brain_map.significant is None else view.sample_volume(brain_map.significant) > 0.5
        unshaded = _blend_overlay(background, view.sample_volume(brain_map.volume), significant, colour_scale)
        pixels = np.where(view.mask[..., None], unshaded * view.shading[..., None], 255)
        panels.append(_Panel(view.title, pixels.astype(np.uint8)))
    return panels


def _render_glass_brain(brain_map: BrainMap, colour_scale: ScalarMappable) -> list[_Panel]:
    """Project the significant value of largest magnitude along each axis, over the template's silhouette."""
    template = load_resource("t1_template")
    volume = brain_map.volume
    if brain_map.significant is not None:
        volume = volume.with_data(volume.data * brain_map.significant.data)
    # The template's first axis runs to the left.
    values = resample_labels(volume, template.grid).data[::-1]
    anatomy = template.data[::-1]
    panels = []
    for axis, title in enumerate(_GLASS_BRAIN_TITLES):
        projection = np.take_along_axis(values, np.abs(values).argmax(axis, keepdims=True), axis).squeeze(axis)
        projection = _upsample_slice(projection, _GLASS_BRAIN_ZOOM)
        density = anatomy.sum(axis)
        density = _upsample_slice(density / density.max(), _GLASS_BRAIN_ZOOM)
        silhouette = density > 0.03
        outline = silhouette & ~binary_erosion(silhouette, iterations=2)
        background = 1 - 0.16 * density - 0.6 * outline
        colours = colour_scale.to_rgba(projection, bytes=True)[..., :3]
        pixels = np.where(projection[..., None], colours, 255 * background[..., None]).astype(np.uint8)
        padding = (_GLASS_BRAIN_ZOOM * max(anatomy.shape) - len(pixels)) // 2
        pixels = np.pad(pixels, [(padding, padding), (30, 30), (0, 0)], constant_values=255)
        panels.append(_Panel(title, pixels, has_side_labels=axis != 0))
    return panels


def _render_native_slices(brain_map: BrainMap, colour_scale: ScalarMappable) -> list[_Panel]:
    """Slice the axis with the fewest voxels, in the stored orientation."""
    axis = 2 - int(np.argmin(brain_map.volume.data.shape[::-1]))
    values = np.moveaxis(brain_map.volume.data, axis, 0)
    significant = None if brain_map.significant is None else np.moveaxis(brain_map.significant.data, axis, 0) > 0
    nonempty = np.flatnonzero(values.any(axis=(1, 2))) if values.any() else np.array([0])
    positions = np.linspace(0, len(nonempty) - 1, _NATIVE_SLICE_COUNT + 2)[1:-1].round().astype(int)
    spacing = np.delete(brain_map.volume.grid.spacing, axis)[::-1]
    zoom = np.ceil(spacing * _NATIVE_SLICE_PIXELS / (spacing * values.shape[:0:-1]).max()).astype(int).tolist()
    panels = []
    peak_indices = [round(np.linalg.solve(brain_map.volume.affine, [*peak, 1])[axis]) for peak in brain_map.peaks]
    for index in map(int, _select_cuts(peak_indices, np.unique(nonempty[positions]).tolist(), 1)):
        plane = _upsample_slice(values[index], zoom)
        significant_plane = None if significant is None else _upsample_slice(significant[index], zoom)
        pixels = _blend_overlay(1 - 0.15 * (plane != 0), plane, significant_plane, colour_scale)
        panels.append(_Panel(f"slice {index}", pixels))
    return panels


def _upsample_slice(plane: Array, zoom: int | Sequence[int]) -> Array:
    """Rotate `plane` so that its second axis points up, and repeat each voxel by `zoom` (rows, columns)."""
    row_zoom, column_zoom = np.broadcast_to(zoom, 2)
    return plane.T[::-1].repeat(row_zoom, axis=0).repeat(column_zoom, axis=1)
