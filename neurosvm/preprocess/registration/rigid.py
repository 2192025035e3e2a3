"""Rigid registration of two scans of one head."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine, from_matvec

from neurosvm._utils.typing import Array
from neurosvm.atlas import load_head_priors
from neurosvm.images import Volume, sample_points, smooth_volume
from neurosvm.preprocess.registration.affine import RIGID, AffineFit, extract_rotation, fit_affine, stack_gradient
from neurosvm.preprocess.registration.initial_alignment import (
    Pose,
    estimate_initial_alignment,
    normalise_local_intensity,
)


@dataclass(frozen=True)
class RigidParameters:
    """Parameters of `prepare_rigid_image` and `register_rigid`."""

    intracranial_threshold: float = 0.5  # prior probability
    sample_stride: int = 23  # every nth intracranial voxel of the head priors is sampled
    spacing_mm: float = 2
    sigmas_mm: tuple[float, ...] = (3, 1)  # smoothing of both images, at each level
    max_iterations: int = 30  # per level


_DEFAULTS = RigidParameters()


@dataclass(frozen=True, eq=False)
class RigidImage:
    """A scan that is prepared for rigid registration.

    Attributes
    ----------
    image : Volume of shape (x, y, z)
        Downsampled and locally normalised.
    pose : Pose
    points : ndarray of shape (n_points, 3)
        World coordinates inside the skull only, because the jaw and neck move between scans.
    """

    image: Volume
    pose: Pose
    points: Array


def prepare_rigid_image(scan: Volume, parameters: RigidParameters = _DEFAULTS) -> RigidImage:
    """Find the head in a conformed `scan`, and prepare it to be either image of `register_rigid`."""
    pose = estimate_initial_alignment(scan)
    priors = load_head_priors()
    intracranial_mask = priors.data[:3].sum(axis=0) > parameters.intracranial_threshold
    points = apply_affine(pose.transform, priors.grid.get_coordinates(intracranial_mask)[:: parameters.sample_stride])
    return RigidImage(normalise_local_intensity(scan, parameters.spacing_mm), pose, points[scan.grid.contains(points)])


def register_rigid(fixed: RigidImage, moving: RigidImage, parameters: RigidParameters = _DEFAULTS) -> AffineFit:
    """Fit the transform from `fixed`'s world to `moving`'s, starting from the rigid part of their relative pose."""
    relative_pose = moving.pose.transform @ np.linalg.inv(fixed.pose.transform)
    rotation = extract_rotation(relative_pose)
    centroid = fixed.points.mean(axis=0)
    transform = from_matvec(rotation, apply_affine(relative_pose, centroid) - rotation @ centroid)
    for sigma_mm in parameters.sigmas_mm:
        image = stack_gradient(smooth_volume(moving.image, sigma_mm))
        target_values = sample_points(smooth_volume(fixed.image, sigma_mm), fixed.points)
        fit = fit_affine(image, fixed.points, target_values, transform, RIGID, parameters.max_iterations)
        transform = fit.transform
    return fit
