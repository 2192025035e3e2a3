"""Initial affine alignment from image content alone, independent of the header's origin and rotation."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from neurosvm._utils.typing import Array
from neurosvm.atlas import load_head_priors
from neurosvm.errors import ScanError
from neurosvm.images import Volume, downsample, sample_points, smooth_volume
from neurosvm.preprocess.registration.affine import (
    AFFINE,
    RIGID,
    SIMILARITY,
    extract_rotation,
    fit_affine,
    stack_gradient,
)

_NO_HEAD_MESSAGE = "no head was found in the image"


@dataclass(frozen=True)
class ScanType:
    """A hypothesis about a scan's contrast and skull stripping.

    Attributes
    ----------
    is_t1 : bool
    skull_stripped : bool
    class_intensities : tuple of float
        Approximate intensity of each class of the head priors, relative to WM in a T1-weighted scan.
    """

    is_t1: bool
    skull_stripped: bool
    class_intensities: tuple[float, ...]


# T2-weighted scans are aligned too, so that they are rejected for their contrast and not for a failed alignment.
_SCAN_TYPES = (
    ScanType(is_t1=True, skull_stripped=False, class_intensities=(0.7, 1, 0.3, 0.3, 0.85, 0)),
    ScanType(is_t1=True, skull_stripped=True, class_intensities=(0.7, 1, 0.2, 0, 0, 0)),
    ScanType(is_t1=False, skull_stripped=False, class_intensities=(0.95, 0.7, 1.3, 0.3, 0.6, 0)),
    ScanType(is_t1=False, skull_stripped=True, class_intensities=(0.95, 0.7, 1.2, 0, 0, 0)),
)


@dataclass(frozen=True, eq=False)
class SearchStage:
    """One stage of the multi-start search."""

    use_smoothed_image: bool
    point_count: int
    generators: Array  # of the transformation group
    max_iterations: int
    retained_count: int = 1  # candidates per T1 scan type; other scan types retain one


@dataclass(frozen=True)
class AlignmentParameters:
    """Parameters of the initial alignment. Intensities are on the scale of `normalise_local_intensity`."""

    # Local intensity normalisation
    normalisation_iterations: int = 2
    normalisation_sigma_mm: float = 18
    min_foreground_ratio: float = 0.3  # to the mean of the above-average voxels
    max_intensity: float = 1.4

    # The scan
    spacing_mm: float = 4
    scan_sigma_mm: float = 3
    foreground_threshold: float = 0.45
    foreground_stride: int = 3  # every nth foreground voxel is sampled
    min_foreground_count: int = 100  # of sampled voxels

    # The reference, which is synthesised from the head priors
    reference_sigma_mm: float = 2
    reference_foreground_threshold: float = 0.4
    sampling_sigma_mm: float = 12  # points are sampled where the intracranial prior, smoothed by this,
    sampling_threshold: float = 0.015  # exceeds this probability
    face_min_y_mm: float = 25  # template coordinates
    face_max_z_mm: float = -25
    intracranial_threshold: float = 0.95  # prior probability

    # Starting poses
    extra_rotation_degrees: float = 30  # in both directions about each axis, besides the 24 axis orders
    vertex_percentile: float = 99.5  # of the foreground's z coordinates
    vault_depth_mm: float = 70  # below the vertex
    initial_scale_range: tuple[float, float] = (0.65, 1.1)

    # The search
    stages: tuple[SearchStage, ...] = (
        SearchStage(use_smoothed_image=True, point_count=700, generators=RIGID, max_iterations=6, retained_count=6),
        SearchStage(
            use_smoothed_image=True, point_count=1500, generators=SIMILARITY, max_iterations=8, retained_count=3
        ),
        SearchStage(use_smoothed_image=False, point_count=3000, generators=AFFINE, max_iterations=10),
    )
    final_stage: SearchStage = SearchStage(
        use_smoothed_image=False, point_count=16000, generators=AFFINE, max_iterations=12
    )
    head_radius_mm: float = 60  # converts a difference of linear parts to a displacement
    duplicate_distance_mm: float = 4

    # Voxels zeroed by padding or defacing
    zeroed_threshold: float = 0.02
    expected_signal_threshold: float = 0.3
    max_zeroed_scalp_fraction: float = 0.6

    # Scoring. Few brains are larger than the template, and no child's is as small as 0.6 of its length.
    min_scale: float = 0.6
    max_unpenalised_scale: float = 1.08
    scale_penalty_slope: float = 2  # per unit of mean scale
    brain_mask_sigma_mm: float = 4
    brain_mask_threshold: float = 0.02  # smoothed prior probability
    min_score: float = 0.3
    max_rotation_degrees: float = 60


_DEFAULTS = AlignmentParameters()


@dataclass(frozen=True, eq=False)
class Pose:
    """An affine alignment of the template with a scan.

    Attributes
    ----------
    transform : ndarray of shape (4, 4)
        From the template's world coordinates to the scan's.
    scan_type : ScanType
        The hypothesis under which the transform was fitted.
    score : float
        Correlation with the reference image, penalised for an implausible scale.
    """

    transform: Array
    scan_type: ScanType
    score: float


@dataclass(frozen=True, eq=False)
class _CranialVault:
    """Moments of the top of the head, which do not depend on how much of the neck and face was scanned."""

    centroid_mm: Array
    radius_mm: float  # root mean square, in the axial plane


@dataclass(frozen=True, eq=False)
class _Reference:
    """A sample of the image that is expected for one scan type."""

    points: Array  # in random order, so that any prefix is an unbiased sample
    intensities: Array
    is_intracranial: Array
    vault: _CranialVault


@dataclass(frozen=True, eq=False)
class _CoarsePriors:
    classes: Volume
    intracranial: Volume
    sampling_mask: Array


def normalise_local_intensity(scan: Volume, spacing_mm: float, parameters: AlignmentParameters = _DEFAULTS) -> Volume:
    """Downsample a scan and divide it by its local mean foreground intensity.

    This bias correction is accurate enough for registration, but not for segmentation.

    Parameters
    ----------
    scan : Volume of shape (x, y, z)
    spacing_mm : float
        Voxel size of the result.
    parameters : AlignmentParameters, optional

    Returns
    -------
    Volume
        The foreground is near 1 everywhere.
    """
    coarse = downsample(scan, scan.grid.with_spacing(spacing_mm), extend=True)
    values = coarse.data
    for _ in range(parameters.normalisation_iterations):
        foreground_mean = np.mean(values[values >= values.mean()])
        is_foreground = values > parameters.min_foreground_ratio * foreground_mean
        channels = coarse.with_data(np.stack([values * is_foreground, is_foreground]))
        weighted_sum, weight = smooth_volume(channels, parameters.normalisation_sigma_mm).data
        values = values * (weight + 1e-3) / (weighted_sum + 1e-3 * foreground_mean)
    return coarse.with_data(np.minimum(values, parameters.max_intensity))


def estimate_initial_alignment(scan: Volume, parameters: AlignmentParameters = _DEFAULTS) -> Pose:
    """Align the head priors with a scan, by a multi-start search over orientations and scan types.

    Parameters
    ----------
    scan : Volume of shape (x, y, z)
        A conformed scan.
    parameters : AlignmentParameters, optional

    Returns
    -------
    Pose

    Raises
    ------
    ScanError
        If no head is found, or if the header's orientation contradicts the anatomy.
    """
    normalised = normalise_local_intensity(scan, parameters.spacing_mm, parameters)
    smoothed = stack_gradient(smooth_volume(normalised, parameters.scan_sigma_mm))
    unsmoothed = stack_gradient(normalised)
    is_foreground = smoothed.data[0] > parameters.foreground_threshold
    foreground_points = normalised.grid.get_coordinates(is_foreground)[:: parameters.foreground_stride]
    if len(foreground_points) < parameters.min_foreground_count:
        raise ScanError(_NO_HEAD_MESSAGE)

    def refine_pose(pose: Pose, stage: SearchStage) -> Pose:
        return _refine_pose(pose, smoothed if stage.use_smoothed_image else unsmoothed, stage, parameters)

    poses = _generate_starting_poses(foreground_points, parameters)
    for stage in parameters.stages:
        poses = _select_poses([refine_pose(pose, stage) for pose in poses], stage.retained_count, parameters)
    best = max(poses, key=lambda pose: pose.score * _compute_explained_fraction(pose, foreground_points, parameters))
    best = refine_pose(best, parameters.final_stage)
    _check_pose(best, parameters)
    return best


def _check_pose(pose: Pose, parameters: AlignmentParameters) -> None:
    if pose.score < parameters.min_score:
        raise ScanError(_NO_HEAD_MESSAGE)
    angle_degrees = np.degrees(Rotation.from_matrix(extract_rotation(pose.transform)).magnitude())
    if angle_degrees > parameters.max_rotation_degrees:
        raise ScanError(
            f"the header's orientation contradicts the anatomy: the head is rotated by {angle_degrees:.0f} degrees, "
            "so left and right cannot be determined"
        )


def _generate_starting_poses(foreground_points: Array, parameters: AlignmentParameters) -> list[Pose]:
    """Match the cranial vaults in every axis order, so that a header that contradicts the anatomy is detected."""
    angles = (-parameters.extra_rotation_degrees, parameters.extra_rotation_degrees)
    extra_rotations = [Rotation.from_euler(axis, angle, degrees=True) for axis in "xyz" for angle in angles]
    rotations = [rotation.as_matrix() for rotation in (*Rotation.create_group("O"), *extra_rotations)]
    vaults = [_measure_vault(foreground_points @ rotation, parameters) for rotation in rotations]
    poses = []
    for scan_type in _SCAN_TYPES:
        reference_vault = _build_reference(scan_type, parameters).vault
        for rotation, vault in zip(rotations, vaults, strict=True):
            if scan_type.is_t1 or np.trace(rotation) > 2:  # a trace above 2 is an angle below 60 degrees
                scale = np.clip(vault.radius_mm / reference_vault.radius_mm, *parameters.initial_scale_range)
                linear = scale * rotation
                translation = rotation @ vault.centroid_mm - linear @ reference_vault.centroid_mm
                poses.append(Pose(from_matvec(linear, translation), scan_type, 0))
    return poses


def _select_poses(poses: list[Pose], count: int, parameters: AlignmentParameters) -> list[Pose]:
    """Select the best distinct poses of each scan type, in order of decreasing score.

    Smoothing removes a thin skull, so scan types are compared only after the last stage, on the unsmoothed image.
    """
    to_millimetres = [*[parameters.head_radius_mm] * 3, 1]
    selected: list[Pose] = []
    for pose in sorted(poses, key=lambda pose: -pose.score):
        same_type = [other.transform for other in selected if other.scan_type == pose.scan_type]
        distances_mm = (np.abs((other - pose.transform) * to_millimetres).max() for other in same_type)
        is_distinct = all(distance > parameters.duplicate_distance_mm for distance in distances_mm)
        if is_distinct and len(same_type) < (count if pose.scan_type.is_t1 else 1):
            selected.append(pose)
    return selected


def _refine_pose(pose: Pose, image: Volume, stage: SearchStage, parameters: AlignmentParameters) -> Pose:
    """Optimise a pose and score it.

    The score includes the intracranial correlation, because the head's outline fits many poses and a scalp can
    resemble a skull-stripped brain.
    """
    reference = _build_reference(pose.scan_type, parameters)
    points = reference.points[: stage.point_count]
    intensities = reference.intensities[: stage.point_count]
    is_intracranial = reference.is_intracranial[: stage.point_count]

    is_valid = np.ones(len(points), bool)
    if not pose.scan_type.skull_stripped:
        # Points zeroed by padding or defacing would shrink the fit, so they are excluded. If most of the scalp is
        # zero, the scan is not a whole head, and they are kept to lower the score.
        observed = sample_points(image, apply_affine(pose.transform, points), extend=True)[0]
        expects_signal = intensities > parameters.expected_signal_threshold
        is_zeroed = (observed < parameters.zeroed_threshold) & expects_signal
        if is_zeroed[~is_intracranial & expects_signal].mean() < parameters.max_zeroed_scalp_fraction:
            is_valid = ~is_zeroed

    fit = fit_affine(
        image, points[is_valid], intensities[is_valid], pose.transform, stage.generators, stage.max_iterations
    )
    mask = is_intracranial & is_valid
    intracranial_fit = fit_affine(image, points[mask], intensities[mask], fit.transform, stage.generators, 1)
    plausibility = _compute_scale_plausibility(fit.transform, parameters)
    return Pose(fit.transform, pose.scan_type, plausibility * (2 * fit.correlation + intracranial_fit.correlation) / 3)


def _compute_scale_plausibility(transform: Array, parameters: AlignmentParameters) -> float:
    """Return a factor in [0, 1] that penalises a transform whose scale is not that of a human head."""
    scales = np.linalg.svd(transform[:3, :3], compute_uv=False)
    if scales.min() <= parameters.min_scale:
        return 0.0
    return np.clip(1 - parameters.scale_penalty_slope * (scales.mean() - parameters.max_unpenalised_scale), 0, 1)


def _compute_explained_fraction(pose: Pose, foreground_points: Array, parameters: AlignmentParameters) -> float:
    """Return the fraction of `foreground_points` that the pose accounts for.

    A small head with large ventricles can fit as a skull-stripped brain, but that leaves its face unexplained.
    """
    if not pose.scan_type.skull_stripped:
        return 1
    brain = smooth_volume(_load_coarse_priors(parameters).intracranial, parameters.brain_mask_sigma_mm)
    probabilities = sample_points(brain.apply_transform(pose.transform), foreground_points)
    return float(np.mean(probabilities > parameters.brain_mask_threshold))


def _measure_vault(points: Array, parameters: AlignmentParameters) -> _CranialVault:
    vertex_z_mm = np.percentile(points[:, 2], parameters.vertex_percentile)
    vault_points = points[points[:, 2] > vertex_z_mm - parameters.vault_depth_mm]
    return _CranialVault(vault_points.mean(axis=0), float(np.sqrt(vault_points[:, :2].var(axis=0).sum())))


@cache
def _load_coarse_priors(parameters: AlignmentParameters) -> _CoarsePriors:
    priors = load_head_priors()
    classes = downsample(priors, priors.grid.with_spacing(parameters.spacing_mm))
    intracranial = classes.with_data(classes.data[:3].sum(axis=0))
    sampling_mask = smooth_volume(intracranial, parameters.sampling_sigma_mm).data > parameters.sampling_threshold
    return _CoarsePriors(classes, intracranial, sampling_mask)


@cache
def _build_reference(scan_type: ScanType, parameters: AlignmentParameters) -> _Reference:
    priors = _load_coarse_priors(parameters)
    grid = priors.classes.grid
    image = priors.classes.with_data(np.tensordot(scan_type.class_intensities, priors.classes.data, 1))
    image = smooth_volume(image, parameters.reference_sigma_mm)
    # The face and neck are excluded: they vary most, and defacing removes them.
    points = grid.get_coordinates(priors.sampling_mask)
    points = points[(points[:, 1] < parameters.face_min_y_mm) | (points[:, 2] > parameters.face_max_z_mm)]
    points = np.random.default_rng(0).permutation(points)
    return _Reference(
        points=points,
        intensities=sample_points(image, points),
        is_intracranial=sample_points(priors.intracranial, points) > parameters.intracranial_threshold,
        vault=_measure_vault(grid.get_coordinates(image.data > parameters.reference_foreground_threshold), parameters),
    )
