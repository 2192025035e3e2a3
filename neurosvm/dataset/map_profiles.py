"""Check the space, scale, smoothness and coverage of externally preprocessed maps, as a cohort."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm._utils.workspace import get_workspace
from neurosvm.dataset.maps import MapReader, Maps, transpose_volume
from neurosvm.dataset.matrix_cache import MatrixKey, read_rows, store_matrix
from neurosvm.errors import InputError
from neurosvm.images import FWHM_PER_SIGMA, Grid, Volume, downsample
from neurosvm.io.nifti import is_oriented, open_image
from neurosvm.matrix import ColumnTile, FeatureMatrix
from neurosvm.vbm.masks import find_mni_mismatch

_THUMBNAIL_MM = 8
_MAX_REFERENCE_CANDIDATES = 25
# Unsmoothed tissue maps measure 1 to 2.6 mm, or about a voxel on a coarse grid; smoothed by 4 mm, 3.5 or more.
_MAX_UNSMOOTHED_MM = 3.3
_MAX_UNSMOOTHED_VOXELS = 1.25
# Two maps differ in smoothness if they exceed both of these.
_MAX_SMOOTHNESS_RATIO = 1.15
_MAX_SMOOTHING_MM = 2.5
_MAX_TISSUE_SCALE_RATIO = 3
_MAX_OTHER_SCALE_RATIO = 20
# In 1 - r. Two subjects' thumbnails differ by about 0.07; with a shift of 10 mm, by 0.25.
_MIN_MISMATCH = 0.2
_MISMATCH_RATIO = 3
_MAX_EMPTY_FRACTION = 0.05
_MAX_LISTED_MAPS = 10
_MIN_CACHED_MAPS = 100


@dataclass(frozen=True, eq=False)
class MapProfiles:
    """Summary measures of each map.

    Attributes
    ----------
    names : list of str
        The name of each map, for messages.
    grid : Grid
        Their grid.
    thumbnails : FeatureMatrix of shape (maps, voxels)
        The maps at a voxel size of about 8 mm.
    smoothness : ndarray of shape (maps,)
        The FWHM in mm of the blur of each map's edges.
    """

    names: list[str]
    grid: Grid
    thumbnails: FeatureMatrix
    smoothness: Array

    @property
    def typical_smoothness(self) -> float:
        """The median of `smoothness`, in mm."""
        return float(np.median(self.smoothness))

    @property
    def is_smoothed(self) -> bool:
        """Whether tissue maps have been smoothed."""
        return is_smoothed(self.typical_smoothness, self.grid)

    @cached_property
    def moments(self) -> Array:
        """The mean and the root mean square of each thumbnail, of shape (2, maps)."""
        sums = self.thumbnails.map_tiles(
            lambda tile: np.array(
                [tile.values.sum(axis=1, dtype=float), np.square(tile.values, dtype=float).sum(axis=1)]
            )
        )
        means, mean_squares = sum(sums, np.zeros((2, len(self.names)))) / self.thumbnails.shape[1]
        return np.array([means, np.sqrt(mean_squares)])

    @property
    def scales(self) -> Array:
        """The root mean square of each thumbnail."""
        return self.moments[1]

    def compute_distances(self) -> tuple[int, Array]:
        """Return the index of the most typical map, and each map's 1 - r with it, of shape (maps,)."""
        means, scales = self.moments
        candidates = np.unique(np.linspace(0, len(means) - 1, _MAX_REFERENCE_CANDIDATES).astype(int))
        deviations = np.sqrt(np.maximum(scales**2 - means**2, 1e-60))

        def multiply_tile(tile: ColumnTile) -> Array:
            standardised = (tile.values - means[:, None]) / deviations[:, None]
            return standardised[candidates] @ standardised.T / self.thumbnails.shape[1]

        distances = 1 - sum(self.thumbnails.map_tiles(multiply_tile), np.zeros((len(candidates), len(means))))
        best = int(np.median(distances, axis=1).argmin())
        return int(candidates[best]), distances[best]


def profile_maps(maps: Maps, grid: Grid) -> MapProfiles:
    """Read each of `maps` on `grid`, and measure it. A blank map raises `InputError`."""
    x_weights, y_weights, z_weights = map(_build_downsampling_matrix, grid.shape, grid.spacing)
    voxel_count = len(x_weights) * len(y_weights) * len(z_weights)

    def measure_map(read_map: MapReader, index: int) -> Array:
        volume = transpose_volume(read_map(index))
        if not np.isfinite(volume.data.sum()):
            volume = volume.with_data(np.nan_to_num(volume.data, posinf=0, neginf=0))
        if not volume.data.any():
            raise InputError(f"{maps.describe(index)} is blank")
        thumbnail = y_weights @ np.tensordot(z_weights, volume.data, 1) @ x_weights.T
        return np.append(thumbnail, estimate_smoothness(volume))

    def open_reader() -> Callable[[int], Array]:
        return partial(measure_map, maps.open_reader(grid))

    cache_directory = get_workspace().cache_directory
    if cache_directory and len(maps) >= _MIN_CACHED_MAPS:
        key = MatrixKey(
            "profiles", repr((grid.shape, grid.affine.tolist())), maps.list_keys(), np.arange(voxel_count + 1)
        )
        measures = store_matrix(cache_directory, key, open_reader, "Checking maps").open()
    else:
        measures = FeatureMatrix(read_rows(open_reader(), (len(maps), voxel_count + 1), "Checking maps"))
    names = [maps.describe(index) for index in range(len(maps))]
    smoothness = measures.read(slice(voxel_count, None))[:, 0].astype(float)
    return MapProfiles(names, grid, measures.take_columns(np.arange(voxel_count)), smoothness)


def _build_downsampling_matrix(length: int, spacing: float) -> Array:
    """The matrix (thumbnail voxels, `length`) of `downsample` along one axis, which is faster than it on a volume."""
    impulses = Volume(
        np.eye(length, dtype=np.float32)[..., None, None], np.diag([spacing, _THUMBNAIL_MM, _THUMBNAIL_MM, 1.0])
    )
    grid = impulses.grid.with_spacing(np.maximum(impulses.grid.spacing, _THUMBNAIL_MM))
    return np.ascontiguousarray(downsample(impulses, grid, extend=True).data[..., 0, 0].T)


def estimate_smoothness(volume: Volume) -> float:
    """Estimate the blur of a map's edges.

    Across an edge blurred by sigma, finite differences h apart correlate by exp(-h^2 / (4 sigma^2)).

    Parameters
    ----------
    volume : Volume
        A 3D map. Zeros count as background.

    Returns
    -------
    float
        The FWHM in mm; 0 if no axis has four voxels.
    """
    variances = []
    for axis, spacing in enumerate(volume.grid.spacing):
        if volume.data.shape[axis] < 4:
            continue
        lines = np.moveaxis(volume.data, axis, 0)[:, ::3, ::3].astype(float)
        differences = np.diff(lines, axis=0)
        # A threshold or a mask adds an edge of its own, which is unrelated to the smoothing.
        is_inside = (lines[2:] != 0) & (lines[1:-1] != 0) & (lines[:-2] != 0)
        before = differences[:-1][is_inside]
        after = differences[1:][is_inside]
        correlation = before @ after / max(np.sqrt((before @ before) * (after @ after)), 1e-300)
        variances.append(-(spacing**2) / (4 * np.log(np.clip(correlation, 1e-3, 0.9999))))
    return FWHM_PER_SIGMA * float(np.sqrt(np.mean(variances))) if variances else 0.0


def is_smoothed(smoothness: float, grid: Grid) -> bool:
    """Return whether a tissue map on `grid`, whose edges start sharp, has been smoothed if its FWHM is `smoothness`."""
    return bool(smoothness > max(_MAX_UNSMOOTHED_MM, _MAX_UNSMOOTHED_VOXELS * grid.spacing.max()))


def find_space_mismatch(maps: Maps, typical_map: Volume) -> str | None:
    """Return why `maps`, judged by their `typical_map`, are not in MNI space; None if they appear to be."""
    if not is_oriented(open_image(maps.paths[0])):
        return "their headers do not define the left-right orientation"
    return find_mni_mismatch(typical_map)


def differs_in_smoothness(first: float, second: float) -> bool:
    """Return whether the FWHMs `first` and `second`, in mm, differ as if one map had been smoothed further."""
    low, high = sorted((first, second))
    return high > _MAX_SMOOTHNESS_RATIO * low and high**2 - low**2 > _MAX_SMOOTHING_MM**2


def check_smoothness(profiles: MapProfiles) -> None:
    """Raise `InputError` if `profiles` divide into a sharper and a smoother set."""
    order = np.argsort(profiles.smoothness, kind="stable")
    values = profiles.smoothness[order]
    for split in range(1, len(order)):
        if differs_in_smoothness(values[split - 1], values[split]):
            is_minority_smoother = len(order) - split <= split
            minority = order[split:] if is_minority_smoother else order[:split]
            relation = "smoother" if is_minority_smoother else "less smooth"
            raise InputError(
                f"the maps differ in smoothness (about {np.median(values[:split]):.1f} and "
                f"{np.median(values[split:]):.1f} mm FWHM), which would be mistaken for a difference in anatomy. "
                f"These are {relation} than the rest: {_format_names(profiles, minority)}; give all of them unsmoothed"
            )


def check_scale(profiles: MapProfiles, *, tissue_maps: bool) -> None:
    """Raise `InputError` for a map in other units than the rest. The limit is stricter for `tissue_maps`."""
    ratios = profiles.scales / np.quantile(profiles.scales, 0.5, method="lower")
    limit = _MAX_TISSUE_SCALE_RATIO if tissue_maps else _MAX_OTHER_SCALE_RATIO
    outliers = np.flatnonzero((ratios > limit) | (ratios < 1 / limit))
    if len(outliers):
        raise InputError(
            f"{_format_names(profiles, outliers)}: the values are {ratios[outliers[0]]:.3g} times those of the other "
            "maps; rescale, or omit with `exclude`"
        )


def find_mismatches(profiles: MapProfiles) -> list[str | None]:
    """Find the tissue maps that do not show the cohort's anatomy.

    Parameters
    ----------
    profiles : MapProfiles
        Of tissue maps.

    Returns
    -------
    list of (str or None)
        For each map, the reason to exclude it, or None.

    Raises
    ------
    InputError
        If more than a third of the maps have a reason.
    """
    if len(profiles.names) < 3:
        return [None] * len(profiles.names)
    reference, distances = profiles.compute_distances()
    typical_distance = np.percentile(np.delete(distances, reference), 25)
    relative = profiles.thumbnails.transform(lambda values, _: values / profiles.scales[:, None])
    typical = relative.reduce_columns(lambda values: np.median(values, axis=0))
    is_tissue = typical > 0.5 * np.percentile(typical, 99)
    is_empty = relative.transform(lambda values, columns: values < 0.05 * typical[columns])
    empty_fractions = is_empty @ is_tissue / is_tissue.sum()
    reasons: list[str | None] = []
    for name, distance, empty_fraction in zip(profiles.names, distances, empty_fractions, strict=True):
        if distance > max(_MIN_MISMATCH, _MISMATCH_RATIO * typical_distance):
            reasons.append(
                f"{name} does not match the cohort's maps (r = {1 - distance:.2f}, "
                f"against {1 - typical_distance:.2f}); check its normalisation"
            )
        elif empty_fraction > _MAX_EMPTY_FRACTION:
            reasons.append(f"{name} is empty in {empty_fraction:.0%} of the tissue that the cohort's maps have")
        else:
            reasons.append(None)
    if 3 * sum(map(bool, reasons)) > len(reasons):
        mismatched = [index for index, reason in enumerate(reasons) if reason]
        raise InputError(f"the maps are not in one space: {_format_names(profiles, mismatched)} do not match the rest")
    return reasons


def _format_names(profiles: MapProfiles, indices: Sequence[int] | Array) -> str:
    listed = ", ".join(profiles.names[index] for index in sorted(indices)[:_MAX_LISTED_MAPS])
    omitted_count = len(indices) - _MAX_LISTED_MAPS
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed
