"""Rigid and affine registration by Gauss-Newton iteration on a sparse sample of points."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine
from scipy.linalg import expm

from neurosvm._utils.typing import Array
from neurosvm.images import Volume, sample_points

_MIN_OVERLAP_FRACTION = 0.25  # of the points, inside the field of view
_MAX_STEP_MM = 10
_TOLERANCE_MM = 0.02
_STEP_SAMPLE_STRIDE = 16  # the step length is measured on every nth point


def _build_generator(*entries: tuple[int, int, float]) -> Array:
    """Build a (4, 4) Lie algebra generator from its (row, column, value) entries."""
    matrix = np.zeros((4, 4))
    for row, column, value in entries:
        matrix[row, column] = value
    return matrix


_PLANES = ((1, 2), (0, 2), (0, 1))
_TRANSLATIONS = [_build_generator((axis, 3, 1)) for axis in range(3)]
_ROTATIONS = [_build_generator((a, b, 1), (b, a, -1)) for a, b in _PLANES]
_SCALINGS = [_build_generator((axis, axis, 1)) for axis in range(3)]
_SHEARS = [_build_generator((a, b, 1), (b, a, 1)) for a, b in _PLANES]

RIGID = np.array(_TRANSLATIONS + _ROTATIONS)
SIMILARITY = np.array([*RIGID, sum(_SCALINGS)])
AFFINE = np.array([*RIGID, *_SCALINGS, *_SHEARS])


@dataclass(frozen=True, eq=False)
class AffineFit:
    """The result of `fit_affine`.

    Attributes
    ----------
    transform : ndarray of shape (4, 4)
        From the sample points to the image's world coordinates.
    correlation : float
        Pearson's r before the last step; 0 if the overlap is too small or the covariance is not positive.
    """

    transform: Array
    correlation: float


def stack_gradient(image: Volume) -> Volume:
    """Stack an image and its gradient as the four channels that `fit_affine` takes.

    Parameters
    ----------
    image : Volume of shape (x, y, z)

    Returns
    -------
    Volume of shape (4, x, y, z)
        The intensity, then its derivative per mm along each world axis.
    """
    gradient = np.tensordot(np.linalg.inv(image.affine)[:3, :3].T.astype(np.float32), np.gradient(image.data), 1)
    return image.with_data(np.concatenate([image.data[None], gradient]))


def fit_affine(
    image: Volume, points: Array, target: Array, initial_transform: Array, generators: Array, max_iterations: int
) -> AffineFit:
    """Maximise the correlation of `target` with the image at the transformed `points`.

    Parameters
    ----------
    image : Volume of shape (4, x, y, z)
        The output of `stack_gradient`.
    points : ndarray of shape (n_points, 3)
        Coordinates in mm. Those that map outside the field of view are excluded.
    target : ndarray of shape (n_points,)
        The expected intensity at each point.
    initial_transform : ndarray of shape (4, 4)
    generators : ndarray of shape (n_parameters, 4, 4)
        The generators of the transformation group: `RIGID`, `SIMILARITY` or `AFFINE`.
    max_iterations : int

    Returns
    -------
    AffineFit
    """
    homogeneous = np.c_[points, np.ones(len(points))]
    basis = generators[:, :3].reshape(len(generators), 12)
    transform = initial_transform
    correlation = 0.0
    for _ in range(max_iterations):
        transformed = apply_affine(transform, points)
        in_fov = image.grid.contains(transformed)
        if in_fov.mean() < _MIN_OVERLAP_FRACTION:
            return AffineFit(transform, 0.0)
        channels = sample_points(image, transformed[in_fov])
        gradient = transform[:3, :3].T @ channels[1:]
        jacobian = basis @ (gradient[:, None] * homogeneous[in_fov].T).reshape(12, -1)
        rows = np.vstack([jacobian, channels[0], target[in_fov]])
        rows -= rows.mean(axis=1, keepdims=True)
        gram = rows @ rows.T
        if gram[-2, -1] <= 0:
            return AffineFit(transform, 0.0)
        correlation = float(gram[-2, -1] / np.sqrt(gram[-2, -2] * gram[-1, -1]))
        # The target is regressed on the image and its derivatives; the image's coefficient is the gain.
        *coefficients, gain = np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1], rcond=1e-12)[0]
        update = np.tensordot(coefficients, generators, 1) / max(gain, 0.5 * gram[-2, -1] / gram[-2, -2])
        step_mm = float(np.abs(homogeneous[::_STEP_SAMPLE_STRIDE] @ update.T).max())
        transform = transform @ expm(update * min(1, _MAX_STEP_MM / max(step_mm, 1e-9)))
        if step_mm < _TOLERANCE_MM:
            break
    return AffineFit(transform, correlation)


def extract_rotation(transform: Array) -> Array:
    """Extract the orthogonal factor of the polar decomposition of a transform's linear part.

    Parameters
    ----------
    transform : ndarray of shape (4, 4)

    Returns
    -------
    ndarray of shape (3, 3)
    """
    left, _, right = np.linalg.svd(transform[:3, :3])
    return left @ right
