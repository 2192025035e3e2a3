"""Read the atlas and the mask of an analysis, and select its voxels."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.atlas import Atlas, load_atlas
from neurosvm.dataset.study import find_atlas_names_file
from neurosvm.dataset.suggestions import format_suggestions
from neurosvm.dataset.table_reader import read_table
from neurosvm.errors import InputError
from neurosvm.images import Grid, Volume, resample_labels
from neurosvm.io.nifti import read_volume
from neurosvm.settings import Analysis
from neurosvm.vbm.masks import build_tissue_mask
from neurosvm.vbm.space import VoxelSpace


def read_atlas(analysis: Analysis) -> Atlas:
    """Read `analysis.atlas`: a shipped atlas, or a label image with the region names of its table."""
    if analysis.has_bundled_atlas:
        return load_atlas(analysis.atlas.lower())
    path = Path(analysis.atlas)
    if not path.exists():
        raise InputError(f"`atlas` must be aal, aal3 or a label image, and {path} does not exist")
    labels = read_volume(path)
    labels = labels.with_data(np.nan_to_num(labels.data))
    if np.abs(labels.data - np.rint(labels.data)).max() > 0.01:
        raise InputError(f"{path} is not a label image: its values are not integers")
    names = {int(value): f"label-{value:.0f}" for value in np.unique(np.rint(labels.data))}
    names_path = find_atlas_names_file(analysis)
    if names_path:
        names |= _read_region_names(names_path)
    names.pop(0, None)
    return Atlas.from_labels(labels, names)


def build_voxel_space(analysis: Analysis, grid: Grid, atlas: Atlas | None, *, tissue_maps: bool = True) -> VoxelSpace:
    """Select the voxels to analyse from the template and the settings, independently of any subject's data.

    Parameters
    ----------
    analysis : Analysis
        Gives `tissue`, `mask` and `regions`.
    grid : Grid
        The grid of the maps.
    atlas : Atlas or None
        Required by `regions`.
    tissue_maps : bool
        Whether to keep only the voxels in which the template has the tissue.

    Returns
    -------
    VoxelSpace
        With one mask for each tissue.
    """
    masks = np.array(
        [build_tissue_mask(tissue, grid) if tissue_maps else np.ones(grid.shape, bool) for tissue in analysis.tissue]
    )
    if analysis.mask:
        masks &= _read_mask(analysis.mask, grid)
        if not masks.any(axis=(1, 2, 3)).all():
            raise InputError(f"the mask {analysis.mask} covers none of the voxels to analyse")
    if analysis.regions:
        if atlas is None:
            raise InputError("`regions` needs maps in MNI space, or an `atlas` of their own")
        labels = _match_regions(atlas, analysis.regions)
        masks &= np.isin(atlas.resample_to(grid), labels)
        if not masks.any(axis=(1, 2, 3)).all():
            raise InputError("`regions` covers none of the voxels to analyse")
    return VoxelSpace(masks, grid.affine, analysis.tissue)


def _read_region_names(path: Path) -> dict[int, str]:
    table = read_table(path, has_summaries=False).select(["index", "name"])
    table = table.take_rows(table.cells.dropna().index)
    return dict(zip(table["index"].to_numbers().astype(int).tolist(), table["name"].text, strict=True))


def _read_mask(path: Path, grid: Grid) -> Array:
    image = read_volume(path)
    values = np.nan_to_num(image.data)
    # Counts and labels mark every voxel that is not zero; a probability marks those above one half.
    is_probability = not ((values % 1 == 0).all() or values.max() > 1.001)
    is_inside = values > 0.5 if is_probability else values != 0
    return resample_labels(Volume(is_inside, image.affine), grid).data


def _match_regions(atlas: Atlas, patterns: Sequence[str]) -> list[int]:
    """Return the labels of the regions whose names match any of the glob `patterns`."""
    labels = []
    for pattern in patterns:
        matches = [
            label for label, name in enumerate(atlas.names[1:], 1) if fnmatch.fnmatchcase(name.lower(), pattern.lower())
        ]
        if not matches:
            raise InputError(f"the atlas has no region '{pattern}'; {format_suggestions(pattern, atlas.names[1:])}")
        labels += matches
    return labels
