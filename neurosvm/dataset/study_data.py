"""Read and check the matrix of a study."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm._utils.workspace import get_workspace
from neurosvm.dataset.digests import compute_row_digests
from neurosvm.dataset.loading import read_matrix, scale_rows
from neurosvm.dataset.maps import Maps, open_row_reader
from neurosvm.dataset.matrix_cache import MatrixKey, StoredMatrix, read_rows, store_matrix
from neurosvm.dataset.study import Study
from neurosvm.errors import InputError
from neurosvm.matrix import ColumnTile, FeatureMatrix
from neurosvm.vbm.space import VoxelSpace

_MAX_EXCESS_NAN_FRACTION = 0.1  # of the voxels, above the median map's


def store_maps(study: Study, directory: Path) -> tuple[StoredMatrix, VoxelSpace]:
    """Smooth and check the maps of a study, unless the cache holds them.

    Parameters
    ----------
    study : Study
        Of maps.
    directory : Path
        The cache.

    Returns
    -------
    stored : StoredMatrix
        For `open_study_data`.
    space : VoxelSpace
        The voxel of each column. A voxel that is NaN in any map, or equal in all, is dropped.
    """
    assert study.space is not None
    fwhm = study.analysis.smoothing_fwhm
    open_reader = partial(open_row_reader, _list_maps(study), study.space, fwhm, tissue_maps=study.tissue_maps)
    stored = store_matrix(directory, build_matrix_key(study), open_reader, "Smoothing maps")
    is_informative, space = check_maps(open_study_data(study, stored), study.cohort.ids, study.space)
    stored = replace(stored, columns=stored.columns[is_informative])
    checkpoints = get_workspace().checkpoint_directory
    if checkpoints:
        link = checkpoints / stored.path.name  # it outlives the removal of the matrix from the cache
        checkpoints.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # it exists, or the file system has no hard links
            link.hardlink_to(stored.path)
        if link.exists() and link.samefile(stored.path):
            stored = replace(stored, path=link)
    return stored, space


def build_matrix_key(study: Study) -> MatrixKey:
    """Identify the smoothed maps of `study`."""
    space = study.space
    assert space is not None
    method = (study.analysis.smoothing_fwhm, study.tissue_maps, space.masks.shape, space.affine.tolist())
    rows = [" ".join(keys) for keys in zip(*(maps.list_keys() for maps in _list_maps(study)), strict=True)]
    return MatrixKey("maps", repr(method), rows, np.flatnonzero(space.masks))


def open_study_data(study: Study, stored: StoredMatrix | None) -> FeatureMatrix:
    """Return the matrix (samples, features) that is analysed: of the table of `study`, or of its `stored` maps."""
    matrix = stored.open() if stored else FeatureMatrix(np.asarray(study.values))
    divisors = _get_divisors(study)
    if divisors is None and study.scaling_reference is None:
        return matrix
    rows = study.cohort.rows
    return matrix.transform(lambda values, _: scale_rows(values, rows, study.scaling_reference, divisors), len(rows))


def summarise_unsmoothed_maps(
    study: Study, space: VoxelSpace, summarise: Callable[[Array], Array], width: int
) -> Array:
    """Apply `summarise`, from voxels to `width` values a row, to the unsmoothed maps of `study` in `space`."""
    divisors = _get_divisors(study)
    if study.scaling_reference:
        return summarise(
            read_matrix(
                study.cohort.rows,
                space=space,
                reference=study.scaling_reference,
                divisors=divisors,
                tissue_maps=study.tissue_maps,
            )
        )
    read_row = open_row_reader(study.maps, space, 0, tissue_maps=study.tissue_maps)

    def summarise_row(row: int) -> Array:
        return summarise(scale_rows(read_row(row)[None], (), None, None if divisors is None else divisors[[row]]))[0]

    return read_rows(summarise_row, (len(study.cohort.rows), width), "Summing regions")


def check_maps(data: FeatureMatrix, ids: Sequence[str], space: VoxelSpace) -> tuple[Array, VoxelSpace]:
    """Reject partial and equal maps, and find the voxels that have a value in every map and differ between them.

    Parameters
    ----------
    data : FeatureMatrix of shape (samples, voxels)
    ids : sequence of str
        Of the samples.
    space : VoxelSpace

    Returns
    -------
    is_informative : ndarray of bool, of shape (voxels,)
    space : VoxelSpace
        Of those voxels.
    """
    is_informative = np.empty(data.shape[1], bool)

    def summarise_tile(tile: ColumnTile) -> Array:
        maxima = tile.values.max(axis=0)
        is_informative[tile.columns] = maxima > tile.values.min(axis=0)  # false for NaN
        is_partial = np.isnan(maxima)
        sums = tile.values[:, ~is_partial].sum(axis=1, dtype=float)
        return np.array([np.isnan(tile.values[:, is_partial]).sum(axis=1), sums])

    nan_counts, sums = sum(data.map_tiles(summarise_tile), np.zeros((2, len(data))))
    _check_coverage(nan_counts / data.shape[1], ids)
    _check_duplicates(data, sums, ids)
    masks = space.masks.copy()
    masks[space.masks] = is_informative
    if not masks.any(axis=(1, 2, 3)).all():
        raise InputError("no voxel has a value in every map and differs between them")
    return is_informative, VoxelSpace(masks, space.affine, space.tissues)


def _list_maps(study: Study) -> Sequence[Maps]:
    return [study.scaling_reference.maps] if study.scaling_reference else study.maps


def _get_divisors(study: Study) -> Array | None:
    return study.cohort.tiv if study.analysis.proportional else None


def _check_coverage(nan_fractions: Array, ids: Sequence[str]) -> None:
    """Reject a partial map, which would shrink the mask of every sample."""
    if nan_fractions.max() > np.median(nan_fractions) + _MAX_EXCESS_NAN_FRACTION:
        raise InputError(
            f"the map of {ids[int(nan_fractions.argmax())]} is NaN in {nan_fractions.max():.0%} of the voxels, which "
            "would be dropped from every map; omit it with `exclude`, or give a `mask` that it covers"
        )


def _check_duplicates(data: FeatureMatrix, sums: Array, ids: Sequence[str]) -> None:
    """Reject equal maps: a copy of a test row among the training rows is data leakage. They have equal `sums`."""
    _, indices, counts = np.unique(sums, return_inverse=True, return_counts=True)
    rows = np.flatnonzero(counts[indices] > 1)
    first_rows: dict[str, int] = {}
    for row, digest in zip(rows.tolist(), compute_row_digests(data.take_rows(rows)) if len(rows) else (), strict=True):
        first_row = first_rows.setdefault(digest, row)
        if first_row != row:
            raise InputError(f"{ids[first_row]} and {ids[row]} have identical maps; omit one with `exclude`")
