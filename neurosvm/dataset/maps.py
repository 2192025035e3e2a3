"""Read, smooth and mask images into a matrix."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.dataset.matrix_cache import read_rows
from neurosvm.errors import InputError
from neurosvm.images import FWHM_PER_SIGMA, Grid, Volume, resample_cubic, resample_labels, smooth_volume
from neurosvm.io.files import get_file_signature
from neurosvm.io.nifti import get_grid, open_image, read_values, read_volume
from neurosvm.vbm.space import VoxelSpace

MapReader = Callable[[int], Volume]


@dataclass(frozen=True)
class Maps:
    """The maps of one tissue, one for each sample.

    Attributes
    ----------
    paths : tuple of Path
        A file for each sample, or one 4D file.
    volumes : tuple of int
        For a 4D file, the index of each sample's volume.
    """

    paths: tuple[Path, ...]
    volumes: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.volumes or self.paths)

    def describe(self, index: int) -> str:
        """Return the name of the map at `index`, for a message."""
        return f"volume {self.volumes[index] + 1} of {self.paths[0]}" if self.volumes else str(self.paths[index])

    def list_keys(self) -> list[str]:
        """List a key for each map, which changes whenever its file may have."""
        keys = []
        for path in self.paths:
            pair = [path.with_suffix(suffix) for suffix in (".hdr", ".img", ".mat")]
            keys.append(repr([(str(file), get_file_signature(file)) for file in (path, *filter(Path.exists, pair))]))
        return [f"{keys[0]} {volume}" for volume in self.volumes] or keys

    def read_grid(self) -> Grid:
        """Return the most frequent grid, from the headers alone. The others may differ only in the order of storage."""
        grids = [get_grid(open_image(path)) for path in self.paths]
        keys = [(grid.shape, (grid.affine.round(2) + 0.0).tobytes()) for grid in grids]
        reference = keys.index(Counter(keys).most_common(1)[0][0])
        for path, grid in zip(self.paths, grids, strict=True):
            require_grid(path, grid, grids[reference], str(self.paths[reference]))
        return grids[reference]

    def open_reader(self, grid: Grid) -> MapReader:
        """Return a function from a sample's index to its map, moved to `grid`. A 4D file is read once, here."""
        if not self.volumes:
            return lambda index: _move_to_grid(read_volume(self.paths[index]), grid)
        image = open_image(self.paths[0])
        values = read_values(self.paths[0], image).reshape(*image.shape[:3], math.prod(image.shape[3:]), order="A")
        affine = get_grid(image).affine
        return lambda index: _move_to_grid(Volume(values[..., self.volumes[index]], affine), grid)


def _move_to_grid(volume: Volume, grid: Grid) -> Volume:
    """Reorder the axes, or else interpolate. Only `predict` accepts maps that need the latter."""
    if volume.grid.find_orientation(grid) is not None:
        return volume.reorient(grid)
    is_finite = np.isfinite(volume.data)
    # Trilinear interpolation would add to the smoothing.
    moved = resample_cubic(volume.with_data(np.where(is_finite, volume.data, np.float32(0))), grid)
    if is_finite.all():
        return moved
    return moved.with_data(
        np.where(resample_labels(volume.with_data(is_finite), grid).data, moved.data, np.float32(np.nan))
    )


def require_grid(path: Path, actual: Grid, expected: Grid, reference_name: str) -> None:
    """Raise `InputError` unless two grids differ at most in the order of storage.

    Parameters
    ----------
    path : Path
        The image, for the message.
    actual, expected : Grid
        Its grid, and the required one.
    reference_name : str
        The name of the image with the `expected` grid, for the message.
    """
    if actual.find_orientation(expected) is not None:
        return
    if sorted(actual.shape) != sorted(expected.shape):
        raise InputError(
            f"{path} is not on the grid of {reference_name}: its shape is {actual.shape}, not {expected.shape}"
        )
    raise InputError(f"{path} is not on the grid of {reference_name}: its voxel size, axes or origin differ")


def transpose_volume(volume: Volume) -> Volume:
    """Reverse the axes of `volume`. Files are in Fortran order, so this gives C order without a copy."""
    return Volume(np.ascontiguousarray(volume.data.T), volume.affine[:, [2, 1, 0, 3]])


def open_row_reader(
    maps: Sequence[Maps], space: VoxelSpace, fwhm: float, *, tissue_maps: bool = False
) -> Callable[[int], Array]:
    """Build a function that reads, smooths and masks one sample's maps.

    Parameters
    ----------
    maps : sequence of Maps
        One for each tissue of `space`.
    space : VoxelSpace
        The voxels to keep.
    fwhm : float
        The smoothing, in mm.
    tissue_maps : bool
        Whether a NaN background counts as zero.

    Returns
    -------
    callable
        From a sample's index to its float32 row (voxels,), with NaN where a map has no value.
    """
    readers = []
    for tissue_source, mask in zip(maps, space.masks, strict=True):
        voxel_indices = np.ravel_multi_index(np.nonzero(mask), mask.shape, order="F")
        readers.append(partial(_read_row, tissue_source.open_reader(space.grid), voxel_indices, fwhm, tissue_maps))
    return lambda index: np.concatenate([read(index) for read in readers])


def load_matrix(maps: Sequence[Maps], space: VoxelSpace, fwhm: float, *, tissue_maps: bool = False) -> Array:
    """Read all the rows of `open_row_reader`, whose parameters these are, into an array (samples, voxels)."""
    read_row = open_row_reader(maps, space, fwhm, tissue_maps=tissue_maps)
    return read_rows(read_row, (len(maps[0]), int(space.masks.sum())), "Smoothing maps")


def _read_row(read_map: MapReader, voxel_indices: Array, fwhm: float, tissue_maps: bool, index: int) -> Array:
    volume = transpose_volume(read_map(index))
    is_finite = np.isfinite(volume.data)
    if not is_finite.all():
        volume = volume.with_data(np.where(is_finite, volume.data, np.float32(0)))
        if tissue_maps and _has_nan_background(is_finite):
            is_finite[:] = True
    if fwhm:
        volume = smooth_volume(volume, fwhm / FWHM_PER_SIGMA)
    return np.where(is_finite.ravel()[voxel_indices], volume.data.ravel()[voxel_indices], np.float32(np.nan))


def _has_nan_background(is_finite: Array) -> bool:
    """Return whether most of the grid's faces are NaN. A missing slab covers one face and strips of four others."""
    return np.mean([is_finite.take([0, -1], axis).mean() for axis in range(3)]) < 0.5
