"""The data of the page's slice viewer, which `templates/page.js` decodes."""

import base64
from collections.abc import Iterable
from typing import Any

import numpy as np
from isal import igzip
from matplotlib import colormaps
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

from neurosvm._utils.typing import Array
from neurosvm.atlas import Atlas, load_resource
from neurosvm.images import Grid, resample_labels
from neurosvm.report.brain_figures import BrainMap

_MAX_LAYER_BYTES = 5e6  # no layer is added once the encoded maps exceed this
_MAX_VOXELS = 3e6


def build_viewer_data(maps: Iterable[tuple[str, BrainMap]], atlas: Atlas | None) -> dict[str, Any]:
    """Quantise maps to int8, and encode them with their background.

    Parameters
    ----------
    maps : iterable of (str, BrainMap)
        At least one, with its title; all in one space. Those beyond about 5 MB are not read.
    atlas : Atlas or None
        Names the region under the cursor.

    Returns
    -------
    dict
        For JSON. Every array is on one RAS+ grid, as base64 of its gzipped bytes.
    """
    data: dict[str, Any] = {}
    layers = []
    encoded_bytes = 0
    for title, brain_map in maps:
        if not data:
            grid = _build_ras_grid(load_resource("t1_template").grid if brain_map.is_mni else brain_map.volume.grid)
            data = _encode_background(grid, brain_map.is_mni, atlas)
        layer = _encode_layer(title, brain_map, grid)
        layers.append(layer)
        encoded_bytes += len(layer["values"])
        if encoded_bytes > _MAX_LAYER_BYTES:
            break
    return data | {"layers": layers, "colours": colormaps["RdBu_r"](np.arange(256), bytes=True)[:, :3].tolist()}


def _build_ras_grid(grid: Grid) -> Grid:
    """Reorient `grid` to RAS+, and coarsen it to about `_MAX_VOXELS` if it is larger."""
    voxel_count = np.prod(grid.shape)
    if voxel_count > _MAX_VOXELS:
        grid = grid.with_spacing(grid.spacing * (voxel_count / _MAX_VOXELS) ** (1 / 3))
    orientation = io_orientation(grid.affine)
    shape = apply_orientation(np.empty(grid.shape, bool), orientation).shape
    return Grid(shape, grid.affine @ inv_ornt_aff(orientation, grid.shape))


def _encode_background(grid: Grid, is_mni: bool, atlas: Atlas | None) -> dict[str, Any]:
    anatomy = None
    if is_mni:
        intensities = resample_labels(load_resource("t1_template"), grid).data.clip(0, 1)
        anatomy = _encode_array((intensities**2 * 55).astype(np.uint8) * 4)  # 56 grey levels compress well
    regions = None
    if atlas is not None:
        regions = {"names": atlas.names, "labels": _encode_array(atlas.resample_to(grid).astype("<u2"))}
    return {"shape": grid.shape, "affine": grid.affine.tolist(), "mni": is_mni, "anatomy": anatomy, "regions": regions}


def _encode_layer(title: str, brain_map: BrainMap, grid: Grid) -> dict[str, Any]:
    values = resample_labels(brain_map.volume, grid).data
    step = float(np.abs(values).max() or 1) / 127
    codes = np.rint(values / step)
    if not brain_map.is_mni:  # without a template, the viewer draws the non-zero voxels as the background
        codes = np.where(codes == 0, np.sign(values), codes)
    significant = None
    if brain_map.significant is not None:
        significant = _encode_array(resample_labels(brain_map.significant, grid).data.astype(np.uint8))
    return {
        "title": title,
        "label": brain_map.label,
        "step": step,
        "limit": brain_map.compute_colour_limit(),
        "values": _encode_array(codes.astype(np.int8)),
        "significant": significant,
        "peak": np.array(np.unravel_index(np.abs(values).argmax(), values.shape)).tolist(),
    }


def _encode_array(values: Array) -> str:
    return base64.b64encode(igzip.compress(values.tobytes(), 3, mtime=0)).decode()
