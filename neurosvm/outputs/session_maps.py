"""Write the images and transforms of one session."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from neurosvm._utils.threads import map_threads
from neurosvm._utils.typing import Array
from neurosvm.images import Grid, Volume
from neurosvm.images.header import get_itk_affine
from neurosvm.io.files import format_json, write_file
from neurosvm.io.nifti import copy_image, open_image, write_affine, write_native_volume
from neurosvm.outputs.session_files import SessionFiles
from neurosvm.preprocess.conform import restore_grid

_FRACTION_STEP = 1 / 255


def write_native_maps(files: SessionFiles, tissues: Volume, reference: Path) -> list[Path]:
    """Write the tissue fractions and the brain mask on the voxels of the scan.

    Parameters
    ----------
    files : SessionFiles
        The output paths.
    tissues : Volume
        GM, WM and CSF as channels, cropped to the head.
    reference : Path
        The scan, or the average of the runs.

    Returns
    -------
    list of Path
        The files written.
    """
    image = open_image(reference)
    grid = Grid(image.shape[:3], get_itk_affine(image))
    volumes = {
        files.get_tissue_path(tissue): tissues.with_data(fractions).quantise(_FRACTION_STEP)
        for tissue, fractions in zip(("GM", "WM", "CSF"), tissues.data, strict=True)
    }
    volumes[files.brain_mask_path] = tissues.with_data((tissues.data.sum(axis=0) > 0.5).view(np.uint8))

    def write_map(path: Path) -> None:
        step = 1 if path == files.brain_mask_path else _FRACTION_STEP
        write_native_volume(path, restore_grid(volumes[path], grid), reference, step=step)

    list(map_threads(write_map, volumes))
    return [*volumes, _write_metadata(files.brain_mask_path, {"Type": "Brain"})]


def write_template_maps(files: SessionFiles, warp: Path, modulated_gm: Path, modulated_wm: Path) -> list[Path]:
    """Copy the `warp` and the two modulated maps to their paths in `files`, and return those."""
    sources = {
        files.warp_path: warp,
        files.get_modulated_path("GM"): modulated_gm,
        files.get_modulated_path("WM"): modulated_wm,
    }
    for path, source in sources.items():
        copy_image(source, path)
    return list(sources)


def write_run_average(
    files: SessionFiles, average: Path, transforms: Sequence[Array], *, skull_stripped: bool
) -> list[Path]:
    """Write the average of repeated runs, and each run's transform.

    Parameters
    ----------
    files : SessionFiles
        The output paths.
    average : Path
        The image to copy.
    transforms : sequence of ndarray of shape (4, 4)
        For each run, from the average's world coordinates to the run's.
    skull_stripped : bool
        For the average's BIDS metadata.

    Returns
    -------
    list of Path
        The files written.
    """
    copy_image(average, files.average_path)
    paths = [files.get_run_transform_path(scan) for scan in files.session.scans]
    for path, transform in zip(paths, transforms, strict=True):
        write_affine(path, transform)
    return [files.average_path, _write_metadata(files.average_path, {"SkullStripped": skull_stripped}), *paths]


def _write_metadata(image_path: Path, metadata: Mapping[str, object]) -> Path:
    path = image_path.with_suffix("").with_suffix(".json")
    write_file(path, format_json(metadata))
    return path
