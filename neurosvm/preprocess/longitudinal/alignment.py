"""Align the sessions of one subject rigidly in the space midway between them, and check that they show one head."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy.linalg import expm, logm

from neurosvm._utils.typing import Array
from neurosvm.images import Grid, Volume, sample_points, smooth_volume
from neurosvm.preprocess.registration.affine import extract_rotation
from neurosvm.preprocess.registration.rigid import RigidImage, prepare_rigid_image, register_rigid


@dataclass(frozen=True)
class SubjectAlignmentParameters:
    """Parameters of `align_sessions`."""

    # Detail is the difference of two Gaussians, which keeps the folding pattern and removes the shape of the head.
    detail_sigmas_mm: tuple[float, float] = (1.5, 4)
    min_detail_correlation: float = 0.6
    min_spacing_mm: float = 1
    margin_mm: float = 22  # around the inside of the skull


_DEFAULTS = SubjectAlignmentParameters()


@dataclass(frozen=True, eq=False)
class SubjectAlignment:
    """The result of `align_sessions`.

    Attributes
    ----------
    grid : Grid
        Isotropic, around the head, and with the template's axes.
    transforms : dict of int to ndarray of shape (4, 4)
        By the index of each session that shows the same head as most others: from the grid's world to the session's.
    correlations : list of float
        Of each session's detail with the reference session's.
    skull_stripped : list of bool
        Whether each session holds only the brain.
    """

    grid: Grid
    transforms: dict[int, Array]
    correlations: list[float]
    skull_stripped: list[bool]


def align_sessions(scans: Sequence[Volume], parameters: SubjectAlignmentParameters = _DEFAULTS) -> SubjectAlignment:
    """Register the sessions to one of them, and move the result to the mean of their positions.

    Parameters
    ----------
    scans : sequence of Volume of shape (x, y, z)
        Conformed scans.
    parameters : SubjectAlignmentParameters, optional

    Returns
    -------
    SubjectAlignment
        Without transforms if no head is that of more than half of the sessions.
    """
    images = [prepare_rigid_image(scan) for scan in scans]
    details = [_extract_detail(image.image, parameters) for image in images]
    transforms: dict[int, Array] = {}
    for reference_index, reference in enumerate(images[: (len(images) + 1) // 2]):
        candidates = [
            np.eye(4) if image is reference else register_rigid(reference, image).transform for image in images
        ]
        reference_values = sample_points(details[reference_index], reference.points)
        correlations = [
            float(np.corrcoef(reference_values, sample_points(detail, apply_affine(transform, reference.points)))[0, 1])
            for detail, transform in zip(details, candidates, strict=True)
        ]
        matches = [index for index, value in enumerate(correlations) if value >= parameters.min_detail_correlation]
        if 2 * len(matches) > len(images):
            transforms = {index: candidates[index] for index in matches}
            break

    midpoint = expm(np.mean([logm(transform).real for transform in transforms.values() or [np.eye(4)]], axis=0))
    spacing_mm = min(np.cbrt(1000 * scans[index].grid.voxel_ml) for index in transforms or [0])
    return SubjectAlignment(
        grid=_build_grid(reference, midpoint, max(spacing_mm, parameters.min_spacing_mm), parameters.margin_mm),
        transforms={index: transform @ np.linalg.inv(midpoint) for index, transform in transforms.items()},
        correlations=correlations,
        skull_stripped=[image.pose.scan_type.skull_stripped for image in images],
    )


def _extract_detail(image: Volume, parameters: SubjectAlignmentParameters) -> Volume:
    fine, coarse = (smooth_volume(image, sigma_mm).data for sigma_mm in parameters.detail_sigmas_mm)
    return image.with_data(fine - coarse)


def _build_grid(reference: RigidImage, midpoint: Array, spacing_mm: float, margin_mm: float) -> Grid:
    """`midpoint` maps the reference session's world to the grid's."""
    rotation = extract_rotation(midpoint @ reference.pose.transform)
    points = apply_affine(midpoint, reference.points) @ rotation
    start = points.min(axis=0) - margin_mm
    shape = np.ceil((points.max(axis=0) + margin_mm - start) / spacing_mm).astype(int)
    return Grid(tuple(shape.tolist()), from_matvec(spacing_mm * rotation, rotation @ start))
