"""Spatial information in image headers: units, and consistency of the qform and sform."""

from typing import Any

import nibabel as nib
import numpy as np
from nibabel.affines import voxel_sizes
from numpy.typing import NDArray

_MILLIMETRES_PER_UNIT = {1: 1000, 3: 0.001}  # keyed by NIfTI's unit codes for metres and microns
_SCANNER_XFORM_CODE = 1
_VOXEL_SIZE_TOLERANCE = 0.005  # relative


def convert_to_millimetres(image: Any, affine: NDArray[Any]) -> NDArray[Any]:
    """Convert an affine from an image's spatial unit to millimetres.

    Parameters
    ----------
    image : nibabel image
    affine : ndarray of shape (4, 4)

    Returns
    -------
    ndarray of shape (4, 4)
    """
    scale: float = 1
    if isinstance(image, nib.Nifti1Pair):
        scale = _MILLIMETRES_PER_UNIT.get(int(image.header["xyzt_units"]) % 8, 1)
    return np.diag([scale, scale, scale, 1]) @ affine


def find_flip_conflict(image: Any) -> str | None:
    """Check whether the qform and the sform differ by a left-right flip.

    Parameters
    ----------
    image : nibabel image

    Returns
    -------
    str or None
        A description of the conflict, if there is one.
    """
    if not (isinstance(image, nib.Nifti1Pair) and image.header["qform_code"] and image.header["sform_code"]):
        return None
    qform_to_sform = image.get_sform()[:3, :3] @ np.linalg.inv(image.get_qform()[:3, :3])
    is_flipped = np.linalg.det(qform_to_sform) < 0 or qform_to_sform[0, 0] < 0
    return "its qform and sform disagree about left and right" if is_flipped else None


def find_size_conflict(image: Any) -> str | None:
    """Check whether the sform's voxel sizes differ from pixdim.

    The two then give different tissue volumes, and the header does not indicate which is correct.

    Parameters
    ----------
    image : nibabel image

    Returns
    -------
    str or None
        A description of the conflict, if there is one.
    """
    if not (isinstance(image, nib.Nifti1Pair) and image.header["sform_code"]):
        return None
    sform = image.get_sform()
    sform_sizes = voxel_sizes(sform)
    pixdim_sizes = np.abs(image.header["pixdim"][1:4])
    # Without a qform, a pixdim of ones is a default that was never set.
    if not image.header["qform_code"] and (pixdim_sizes == 1).all():
        return None
    if np.allclose(sform_sizes, pixdim_sizes, rtol=_VOXEL_SIZE_TOLERANCE):
        return None
    sform_text, pixdim_text = (" x ".join(f"{size:.4g}" for size in values) for values in (sform_sizes, pixdim_sizes))
    return f"its sform has voxels of {sform_text}, and its qform and pixdim {pixdim_text}; correct the header"


def get_itk_affine(image: Any) -> NDArray[Any]:
    """Return the affine that ITK and ANTs read: the qform, unless the sform is orthogonal and has the scanner code.

    Parameters
    ----------
    image : nibabel image

    Returns
    -------
    ndarray of shape (4, 4)
        From voxel indices to RAS+ world coordinates in mm.
    """
    affine = image.affine
    if isinstance(image, nib.Nifti1Pair) and image.header["qform_code"]:
        axes = affine[:3, :3] / voxel_sizes(affine)
        is_orthogonal = np.allclose(axes.T @ axes, np.eye(3), atol=1e-4)
        prefers_sform = image.header["sform_code"] == _SCANNER_XFORM_CODE and is_orthogonal
        if not (prefers_sform or np.allclose(image.get_qform(), affine, atol=1e-4)):
            affine = image.get_qform()
    return convert_to_millimetres(image, affine)
