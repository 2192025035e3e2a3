"""Read and write images and transforms."""

import errno
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from neurosvm._utils.typing import Array
from neurosvm.errors import InputError, ScanError
from neurosvm.images import Grid, Volume
from neurosvm.images.header import convert_to_millimetres, find_flip_conflict, find_size_conflict, get_itk_affine
from neurosvm.io.files import write_file

MAX_VOXELS = 512**3
_MAX_SCAN_VOXEL_MM = 8
_MIN_SCAN_EXTENT_MM = 60
_MAX_SCAN_EXTENT_MM = 1000
Intent = tuple[str, tuple[float, ...]]  # NiBabel's name for a NIfTI intent, and its parameters
_RAS_TO_LPS = np.array([-1, -1, 1])
_INVALID_FILE_ERRNOS = None, errno.EINVAL, errno.EISDIR  # any other errno is a system error, possibly transient
_READ_ERRORS: Any = (
    EOFError,
    OSError,
    ValueError,
    OverflowError,
    zlib.error,
    isal_zlib.error,
    ImageFileError,
    HeaderDataError,
)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Convert errors from an unreadable file to `ScanError`. System errors remain `OSError`; both name `path`."""
    if not path.exists():
        raise ScanError(f"{path} does not exist")
    try:
        yield
    except InputError:
        raise
    except PermissionError:
        raise ScanError(f"{path} cannot be read: permission denied") from None
    except _READ_ERRORS as error:
        if getattr(error, "errno", None) not in _INVALID_FILE_ERRNOS:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise ScanError(f"{path} is truncated, damaged or not an image ({' '.join(str(error).split())})") from None


def open_image(path: Path) -> Any:
    """Read and validate the header of an image, without reading its data.

    Parameters
    ----------
    path : Path

    Returns
    -------
    nibabel image

    Raises
    ------
    ScanError
        If the file is missing or unreadable, is not a real-valued image of at least three dimensions and at most
        `MAX_VOXELS` voxels per volume, or has an invalid or ambiguous affine.
    """
    with _translate_read_errors(path):
        image = nib.load(path)
        if len(getattr(image, "shape", ())) < 3 or image.get_data_dtype().kind not in "iuf":
            raise ScanError(f"{path} is not a three-dimensional image of real numbers")
        if math.prod(map(int, image.shape[:3])) > MAX_VOXELS:
            raise ScanError(
                f"{path} has {' x '.join(map(str, image.shape))} voxels; the limit is 512 x 512 x 512 in all"
            )
        if not np.isfinite(image.affine).all() or np.linalg.det(image.affine) == 0:
            raise ScanError(f"{path} has no valid voxel-to-world matrix")
        conflict = find_flip_conflict(image)
        if conflict:
            raise ScanError(f"{path}: {conflict}")
        return image


def get_grid(image: Any) -> Grid:
    """Return the spatial grid of an image.

    Parameters
    ----------
    image : nibabel image

    Returns
    -------
    Grid
        With the affine in mm.
    """
    return Grid(tuple(map(int, image.shape[:3])), convert_to_millimetres(image, image.affine))


def is_oriented(image: Any) -> bool:
    """Test whether the header defines left and right.

    Parameters
    ----------
    image : nibabel image

    Returns
    -------
    bool
        False for NIfTI without a qform or an sform, and for Analyze without a ``.mat`` file.
    """
    if isinstance(image, nib.Nifti1Pair):
        return bool(image.header["qform_code"] or image.header["sform_code"])
    return "mat" not in image.file_map or Path(image.file_map["mat"].filename).exists()


def read_values(path: Path, image: Any) -> Array:
    """Read all values of an image.

    Parameters
    ----------
    path : Path
    image : nibabel image
        The result of ``open_image(path)``.

    Returns
    -------
    ndarray of shape (x, y, z, ...)
        Scaled float32 values, in the file's memory order.

    Raises
    ------
    ScanError
        If the file is truncated or corrupt.
    """
    with _translate_read_errors(path):
        if not path.name.endswith(".nii.gz"):
            return np.asarray(image.dataobj, dtype=np.float32)
        with igzip.open(path) as stream:
            values = np.asarray(type(image).from_stream(stream).dataobj, dtype=np.float32)
            stream.read(2**20)  # the CRC is verified only at the end of the stream
        return values


def read_volume(path: Path) -> Volume:
    """Read an image that contains one volume.

    Parameters
    ----------
    path : Path

    Returns
    -------
    Volume of shape (x, y, z)

    Raises
    ------
    ScanError
        If the file is invalid, or contains several volumes.
    """
    image = open_image(path)
    volume_count = math.prod(image.shape[3:])
    if volume_count != 1:
        raise ScanError(f"{path} holds {volume_count} volumes, where one is expected")
    grid = get_grid(image)
    return Volume(read_values(path, image).reshape(grid.shape, order="A"), grid.affine)


def read_scan(path: Path) -> Volume:
    """Read a raw scan of a head.

    Parameters
    ----------
    path : Path

    Returns
    -------
    Volume of shape (x, y, z)

    Raises
    ------
    ScanError
        As for `read_volume`, and if the orientation is undefined, or the voxel size or field of view is ambiguous
        or implausible.
    """
    image = open_image(path)
    grid = get_grid(image)
    if not is_oriented(image):
        raise ScanError(f"{path} has neither a qform nor an sform, so left and right are unknown")
    conflict = find_size_conflict(image)
    if conflict:
        raise ScanError(f"{path}: {conflict}")
    extent_mm = grid.spacing * grid.shape
    is_head_sized = extent_mm.min() >= _MIN_SCAN_EXTENT_MM and extent_mm.max() <= _MAX_SCAN_EXTENT_MM
    if grid.spacing.max() > _MAX_SCAN_VOXEL_MM or not is_head_sized:
        spacing_text = " x ".join(f"{size:.3g}" for size in grid.spacing)
        extent_text = " x ".join(f"{size:.3g}" for size in extent_mm)
        raise ScanError(
            f"{path} has an implausible size for a head scan: its voxels of {spacing_text} mm span {extent_text} mm"
        )
    return read_volume(path)


def read_itk_transform(path: Path) -> Array:
    """Read the transform from an image's world coordinates in NiBabel to those in ITK.

    Parameters
    ----------
    path : Path

    Returns
    -------
    ndarray of shape (4, 4)
        In RAS+ mm. It is the identity unless the qform and the sform differ.
    """
    image = open_image(path)
    return get_itk_affine(image) @ np.linalg.inv(get_grid(image).affine)


def read_channels(path: Path) -> Volume:
    """Read a multi-channel image from `write_volume`, or a displacement field from `write_warp`.

    Parameters
    ----------
    path : Path

    Returns
    -------
    Volume of shape (n_channels, x, y, z)
        Displacements are converted from LPS to RAS.
    """
    image = open_image(path)
    channels = np.moveaxis(read_values(path, image).reshape(*image.shape[:3], -1, order="A"), 3, 0)
    channels = np.ascontiguousarray(channels)
    if image.header.get_intent()[0] == "vector":
        channels = channels * _RAS_TO_LPS.astype(np.float32)[:, None, None, None]
    return Volume(channels, image.affine)


def write_volume(
    path: Path, volume: Volume, *, step: float = 1, space: str = "aligned", intent: Intent | None = None
) -> None:
    """Write a volume as NIfTI, in its own data type.

    Parameters
    ----------
    path : Path
        The file is compressed if its suffix is ``.gz``.
    volume : Volume
        Boolean data are stored as uint8.
    step : float, default=1
        The scale factor ``scl_slope``: the value that a stored 1 represents.
    space : str, default="aligned"
        NiBabel's name of the qform and sform code, such as "mni".
    intent : tuple of (str, tuple of float), optional
        NiBabel's name of a NIfTI intent, and its parameters.
    """
    image = _build_image(volume, step)
    if intent:
        image.header.set_intent(*intent)
    _write_image(path, image, space)


def write_native_volume(path: Path, volume: Volume, scan_path: Path, *, step: float = 1) -> None:
    """Write a volume with both the qform and the sform of a scan, because programs differ in which they read.

    Parameters
    ----------
    path : Path
    volume : Volume
        On the grid of the scan.
    scan_path : Path
    step : float, default=1
        The scale factor ``scl_slope``: the value that a stored 1 represents.
    """
    image = _build_image(volume, step)
    scan = open_image(scan_path)
    if not isinstance(scan, nib.Nifti1Pair):
        _write_image(path, image, "aligned")
        return
    affine = convert_to_millimetres(scan, scan.affine)
    qform, qform_code = scan.get_qform(coded=True)
    image.set_sform(affine, int(scan.header["sform_code"]) or qform_code)
    image.set_qform(convert_to_millimetres(scan, qform) if qform_code else affine, qform_code or "aligned")
    _write_bytes(path, image.to_bytes())


def write_warp(path: Path, warp: Volume) -> None:
    """Write a warp as an ITK displacement field.

    Parameters
    ----------
    path : Path
    warp : Volume of shape (3, x, y, z)
        RAS displacements in mm, on the template's grid.
    """
    displacements = warp.data * _RAS_TO_LPS.astype(np.float32)[:, None, None, None]
    image = nib.Nifti1Image(np.moveaxis(displacements, 0, 3)[:, :, :, None], warp.affine)
    image.header.set_intent("vector")
    image.header.set_xyzt_units("mm")
    _write_image(path, image, "mni")


def write_affine(path: Path, transform: Array) -> None:
    """Write an affine transform in the ITK text format.

    Parameters
    ----------
    path : Path
    transform : ndarray of shape (4, 4)
        Between RAS+ world coordinates in mm.
    """
    flip = np.diag([*_RAS_TO_LPS, 1])
    lps_transform = flip @ transform @ flip
    parameters = " ".join(f"{value:.9g}" for value in (*lps_transform[:3, :3].ravel(), *lps_transform[:3, 3]))
    header_lines = "#Insight Transform File V1.0", "#Transform 0", "Transform: AffineTransform_double_3_3"
    write_file(path, "\n".join([*header_lines, f"Parameters: {parameters}", "FixedParameters: 0 0 0", ""]))


def copy_image(source: Path, path: Path) -> None:
    """Copy a NIfTI file, and compress it if it is not compressed.

    Parameters
    ----------
    source : Path
    path : Path
        The destination, with the suffix ``.nii.gz``.
    """
    if source.suffix == ".gz":
        write_file(path, source.read_bytes())
    else:
        _write_bytes(path, source.read_bytes())


def _build_image(volume: Volume, step: float) -> Any:
    image = volume.with_data(volume.data.astype(np.uint8) if volume.data.dtype == bool else volume.data).to_image()
    image.header.set_slope_inter(step, 0)
    return image


def _write_image(path: Path, image: Any, space: str) -> None:
    image.set_sform(image.affine, space)
    image.set_qform(image.affine, space)
    _write_bytes(path, image.to_bytes())


def _write_bytes(path: Path, content: bytes) -> None:
    write_file(path, igzip.compress(content, 1, mtime=0) if path.suffix == ".gz" else content)
