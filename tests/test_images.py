"""Smoothing and resampling, compared with SciPy and nilearn."""

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from neurosvm._utils.threads import limit_threads
from neurosvm.images import (
    FWHM_PER_SIGMA,
    Grid,
    Volume,
    resample,
    resample_cubic,
    resample_labels,
    sample_points,
    smooth_volume,
)

SHAPES = st.tuples(*[st.integers(1, 9)] * 3)


def generate_oblique_affine(rng):
    return from_matvec(Rotation.random(rng=rng).as_matrix() * rng.uniform(0.7, 2, 3), rng.normal(0, 3, 3))


@given(SHAPES, st.floats(0, 5), st.integers(1, 3))
def test_smoothing_matches_scipy(shape, sigma, thread_count):
    data = np.random.default_rng(0).random(shape)
    spacing = np.array([1, 1.5, 3])
    with limit_threads(thread_count):
        actual = smooth_volume(Volume(data, np.diag([*spacing, 1])), sigma).data
    np.testing.assert_allclose(actual, ndimage.gaussian_filter(data, sigma / spacing), atol=1e-5)


def test_fwhm_smoothing_matches_nilearn():
    from nilearn.image import smooth_img

    image = nib.Nifti1Image(np.random.default_rng(0).random((20, 22, 18), "f4"), np.diag([-2, 1.5, 3, 1]))
    actual = smooth_volume(Volume.from_image(image), 8 / FWHM_PER_SIGMA).data
    np.testing.assert_allclose(actual, smooth_img(image, 8).get_fdata(), atol=1e-5)


@given(SHAPES, st.integers(0, 100))
def test_labels_on_a_parallel_grid_equal_those_through_a_zero_warp(shape, seed):
    rng = np.random.default_rng(seed)
    source_affine, affine = (
        from_matvec(np.diag(rng.choice([-2, 1, 1.5], 3)), rng.integers(-3, 4, 3)) for _ in range(2)
    )
    source, grid = Volume(rng.integers(1, 9, shape), source_affine), Grid((5, 6, 4), affine)
    expected = resample_labels(source, grid, np.zeros((3, *grid.shape))).data
    np.testing.assert_array_equal(resample_labels(source, grid).data, expected)


@given(SHAPES, st.integers(0, 100))
def test_resampling_matches_scipy(shape, seed):
    rng = np.random.default_rng(seed)
    source = Volume(rng.random(shape), generate_oblique_affine(rng))
    grid = Grid((5, 6, 4), generate_oblique_affine(rng))
    displacements = rng.normal(size=(3, *grid.shape))
    points = grid.get_coordinates(np.ones(grid.shape, bool)) + displacements.reshape(3, -1).T
    voxel_coordinates = apply_affine(np.linalg.inv(source.affine), points).T
    linear, nearest = (ndimage.map_coordinates(source.data, voxel_coordinates, order=k, mode="nearest") for k in (1, 0))
    in_fov = source.grid.contains(points)
    np.testing.assert_allclose(resample(source, grid, displacements, extend=True).data.ravel(), linear, atol=1e-4)
    np.testing.assert_allclose(sample_points(source, points), linear * in_fov, atol=1e-4)
    np.testing.assert_array_equal(resample_labels(source, grid, displacements).data.ravel(), nearest * in_fov)


def test_cubic_resampling_is_exact_for_a_quadratic():
    x, y, z = np.indices((12, 12, 12))
    resampled = resample_cubic(
        Volume(x * y + z**2, np.eye(4)), Grid((6, 6, 6), from_matvec(np.eye(3), [2.3, 3.5, 2.9]))
    )
    x, y, z = np.indices((6, 6, 6))
    np.testing.assert_allclose(resampled.data, (x + 2.3) * (y + 3.5) + (z + 2.9) ** 2, atol=1e-3)


def test_with_spacing_preserves_the_grid_centre():
    grid = Grid((11, 20, 7), generate_oblique_affine(np.random.default_rng(0)))
    centres = [g.get_coordinates(np.ones(g.shape, bool)).mean(0) for g in (grid, grid.with_spacing(2.5))]
    assert centres[0] == pytest.approx(centres[1])
