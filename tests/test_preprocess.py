"""Preprocessing of simulated heads, compared with the ground truth."""

from dataclasses import dataclass

import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from neurosvm._utils.threads import limit_threads
from neurosvm.atlas import load_atlas, load_resource, load_tissue_template
from neurosvm.demo import AFFECTED_REGIONS
from neurosvm.demo.simulate import simulate_head, simulate_smooth_noise
from neurosvm.errors import ScanError
from neurosvm.images import FWHM_PER_SIGMA, Volume, downsample, resample, resample_cubic, sample_points, smooth_volume
from neurosvm.preprocess.conform import restore_grid
from neurosvm.preprocess.normalise import modulate, normalise
from neurosvm.preprocess.realign import realign_runs
from neurosvm.preprocess.registration.warp import RegistrationLevel, compute_jacobian, estimate_warp, remove_folds
from neurosvm.preprocess.segment import Segmentation, segment
from neurosvm.preprocess.segmentation.denoise import denoise_array, estimate_noise
from neurosvm.preprocess.segmentation.morphology import dilate_geodesic


@dataclass(frozen=True)
class PreprocessedScan:
    segmentation: Segmentation
    warp: Volume
    modulated: Volume


def build_rigid_transform(degrees, translation=(0, 0, 0)):
    return from_matvec(Rotation.from_rotvec(np.radians(degrees) * np.array([0.8, 0.36, 0.48])).as_matrix(), translation)


def preprocess_scan(scan):
    segmentation = segment(scan)
    warp = normalise(segmentation.tissues, segmentation.pose)
    return PreprocessedScan(segmentation, warp, modulate(segmentation.tissues, warp))


@pytest.fixture(scope="module")
def head():
    return simulate_head(np.random.default_rng(0), spacing=2)


@pytest.fixture(scope="module")
def baseline(head):
    return preprocess_scan(head)


def test_segment_recovers_phantom_fractions():
    template = load_tissue_template()
    gm, wm = (ndimage.zoom(tissue, 1.5, order=1) for tissue in template.data)
    gm, wm = ((tissue > 0.5) * 1.0 for tissue in (gm, wm))
    intracranial_mask = ndimage.binary_fill_holes(ndimage.binary_dilation(gm + wm > 0, iterations=3))
    expected = smooth_volume(
        Volume(np.stack([gm, wm, intracranial_mask - gm - wm]), template.grid.with_spacing(1).affine), 0.5
    )
    rng = np.random.default_rng(0)
    values = np.tensordot([0.68, 1, 0.25], expected.data, 1) * np.exp(
        0.1 * simulate_smooth_noise(rng, expected.grid, 1, 50)[0]
    )
    result = segment(expected.with_data(values + intracranial_mask * rng.normal(0, 0.025, values.shape)))
    actual = resample(result.tissues, expected.grid).data
    for tissue in (0, 1):
        actual_mask = actual[tissue] > 0.5
        expected_mask = expected.data[tissue] > 0.5
        assert 2 * (actual_mask & expected_mask).sum() / (actual_mask.sum() + expected_mask.sum()) > 0.9
    assert result.tissues.millilitres()[:2] == pytest.approx(expected.millilitres()[:2], rel=0.1)
    assert result.measures["noise"] == pytest.approx(0.025, rel=0.25)


def test_modulation_preserves_volume_and_jacobian_is_positive(baseline):
    tissues = baseline.segmentation.tissues
    assert baseline.modulated.millilitres()[:2] == pytest.approx(tissues.millilitres()[:2], rel=0.005)
    assert compute_jacobian(baseline.warp).min() > 0
    assert tissues.data.min() >= 0
    assert tissues.data.sum(0).max() < 1.0001


def build_storage_variants(head):
    rng = np.random.default_rng(1)
    air = ~ndimage.binary_fill_holes(smooth_volume(head, 2).data > 0.25 * head.data.mean() + 15)
    log_bias = np.linspace(-0.7, 0.7, head.grid.shape[0])[:, None, None]
    padding = np.isin(np.arange(head.grid.shape[0]), [0, 1, 2, -3 + len(head.data), -1 + len(head.data)])[:, None, None]
    unsigned = np.minimum(head.data * 32768 / np.percentile(head.data[~air], 88), 65535).astype(np.uint16)
    return {
        "padded low": head.with_data(np.where(padding, -1024, head.data)),
        "padded lowest": head.with_data(np.where(padding, -32768, head.data)),
        "padded high": head.with_data(np.where(padding, 32767, head.data)),
        "overflow": head.with_data(unsigned.astype(np.int16).astype(np.float32)),
        "translated and rotated": head.apply_transform(build_rigid_transform(35, (200, -200, 100))),
        "axis order": Volume.from_image(head.to_image().as_reoriented(np.array([[2, -1], [0, 1], [1, -1]]))),
        "scale": head.with_data(head.data * 1e-7),
        "nan": head.with_data(np.where(air, np.nan, head.data)),
        "bias field": head.with_data(head.data * np.exp(log_bias)),
        "mp2rage": head.with_data(np.where(air, np.percentile(head.data, 98) * rng.random(air.shape), head.data)),
    }


@pytest.mark.parametrize("name", ["translated and rotated", "axis order", "scale", "nan", "bias field", "mp2rage"])
def test_results_are_invariant_to_header_and_storage(head, baseline, name):
    scan = build_storage_variants(head)[name]
    actual = preprocess_scan(scan)
    result = actual.segmentation
    brain = load_tissue_template().data.sum(0) > 0.1
    assert result.measures["gm_ml"] == pytest.approx(baseline.segmentation.measures["gm_ml"], rel=0.015)
    assert np.corrcoef(actual.modulated.data[0][brain], baseline.modulated.data[0][brain])[0, 1] > 0.97
    gm = result.tissues.with_data(result.tissues.data[0])
    points = gm.grid.get_coordinates(gm.data > 0.3)[::50]
    np.testing.assert_allclose(sample_points(restore_grid(gm, scan.grid), points), sample_points(gm, points), atol=1e-3)


@pytest.mark.parametrize("name", ["padded low", "padded lowest", "padded high", "overflow"])
def test_padding_and_overflow_are_corrected(head, baseline, name):
    measures = segment(build_storage_variants(head)[name]).measures
    for volume in ("gm_ml", "wm_ml", "tiv"):
        assert measures[volume] == pytest.approx(baseline.segmentation.measures[volume], rel=0.005)


def test_volumes_are_invariant_to_z_scoring_within_the_brain_mask(head, baseline):
    mask = resample(baseline.segmentation.tissues, head.grid).data.sum(axis=0) > 0.5
    z_scores = (head.data - head.data[mask].mean()) / head.data[mask].std()
    actual, expected = (
        segment(head.with_data(values * mask)).tissues.millilitres() for values in (z_scores, head.data)
    )
    assert actual[:2] == pytest.approx(expected[:2], rel=0.015)


def test_volumes_are_invariant_to_noise(head, baseline):
    wm_intensity = np.median(head.data[resample(baseline.segmentation.tissues, head.grid).data[1] > 0.9])
    real, imaginary = np.random.default_rng(0).normal(0, 0.05 * wm_intensity, (2, *head.grid.shape))
    actual = segment(head.with_data(np.hypot(head.data + real, imaginary))).tissues.millilitres()
    assert actual[:2] == pytest.approx(baseline.segmentation.tissues.millilitres()[:2], rel=0.01)


def test_volumes_are_invariant_to_voxel_size(head, baseline):
    grid = head.grid.with_spacing(1.2)
    matrix = (np.linalg.inv(head.affine) @ grid.affine)[:3]
    actual = segment(Volume(ndimage.affine_transform(head.data, matrix, output_shape=grid.shape), grid.affine))
    assert actual.tissues.millilitres()[:2] == pytest.approx(baseline.segmentation.tissues.millilitres()[:2], rel=0.01)


@pytest.mark.parametrize(("margin_mm", "tolerance"), [(4, 0.015), (0, 0.05)])
def test_volumes_are_invariant_to_skull_stripping(head, baseline, margin_mm, tolerance):
    """Without a margin the ventricles and sulci are zero too, and partial voxels are lost."""
    brain = resample(baseline.segmentation.tissues, head.grid).data[:2].sum(axis=0) > 0.5
    mask = ndimage.binary_fill_holes(ndimage.distance_transform_edt(~brain, 2) <= margin_mm) if margin_mm else brain
    actual = segment(head.with_data(head.data * mask)).tissues.millilitres()
    assert actual[:2] == pytest.approx(baseline.segmentation.tissues.millilitres()[:2], rel=tolerance)


def test_enlarged_ventricles_do_not_change_cerebellar_gm(head, baseline):
    gm, wm, csf = resample(baseline.segmentation.tissues, head.grid).data
    coordinates = head.grid.get_coordinates(np.ones(head.grid.shape, bool))
    x, y, z = apply_affine(np.linalg.inv(baseline.segmentation.pose), coordinates).T.reshape(3, *head.grid.shape)
    ventricles = (csf > 0.8) & (np.abs(x) > 4) & (np.abs(x) < 30) & (np.abs(y + 12) < 40) & (z > 8) & (z < 30)
    lesion = (wm > 0.5) & (ndimage.distance_transform_edt(~ventricles, 2) <= 14)
    result = segment(head.with_data(np.where(lesion, np.median(head.data[ventricles]), head.data)))
    cerebellum = (y < -45) & (z < -25)
    actual = resample(result.tissues, head.grid).data[0]
    assert actual[cerebellum].sum() == pytest.approx(gm[cerebellum].sum(), rel=0.02)


def test_local_atrophy_is_recovered_and_causes_no_gm_increase(baseline):
    atrophied = preprocess_scan(
        simulate_head(np.random.default_rng(0), regions=AFFECTED_REGIONS, gm_loss_fraction=0.4, spacing=2)
    ).modulated
    difference = smooth_volume(
        atrophied.with_data(atrophied.data[0] - baseline.modulated.data[0]), 8 / FWHM_PER_SIGMA
    ).data
    assert difference.max() < -difference.min() / 4
    atlas = load_atlas()
    for name in AFFECTED_REGIONS:
        mask = atlas.labels.data == atlas.names.index(name)
        loss = 1 - atrophied.data[0][mask].sum() / baseline.modulated.data[0][mask].sum()
        assert 0.22 < loss < 0.5, name  # 0.4 was planted, in Colin27's own outline of the region


def test_results_are_independent_of_thread_count(head):
    with limit_threads(1):
        expected = preprocess_scan(head).modulated.data
    with limit_threads(3):
        np.testing.assert_array_equal(preprocess_scan(head).modulated.data, expected)


def build_invalid_scans(head, tissues):
    fractions = resample(tissues, head.grid).data
    extracranial = 0.7 * head.data * (1 - fractions.sum(0))
    wm_intensity = np.median(head.data[fractions[1] > 0.9])
    rng = np.random.default_rng(0)
    return {
        "blank": (head.with_data(head.data * 0), "blank"),
        "noise": (head.with_data(rng.random(head.grid.shape)), "noise"),
        "smooth noise": (
            head.with_data(np.exp(simulate_smooth_noise(rng, head.grid, 1, 6)[0])),
            "no head|contrast|orientation|cut",
        ),
        "t2": (head.with_data(extracranial + wm_intensity * np.tensordot([0.9, 0.6, 1.9], fractions, 1)), "not T1"),
        "flair": (head.with_data(extracranial + wm_intensity * np.tensordot([1, 0.8, 0.15], fractions, 1)), "not T1"),
        "cut": (head.crop((slice(0, 72), slice(0, 120), slice(0, 108))), "cuts the brain"),
        "padded": (head.with_data(head.data * (np.arange(108) < 72)), "brain is cut"),
        "flipped": (head.apply_transform(np.diag([1, -1, 1, 1])), "orientation"),
    }


@pytest.mark.parametrize("name", ["blank", "noise", "smooth noise", "t2", "flair", "cut", "padded", "flipped"])
def test_invalid_scan_raises_scan_error_with_its_cause(head, baseline, name):
    scan, cause = build_invalid_scans(head, baseline.segmentation.tissues)[name]
    with pytest.raises(ScanError, match=cause):
        segment(scan)


def test_wm_lesion_is_not_classified_as_gm():
    colin = load_resource("colin27")
    colin = downsample(colin, colin.grid.with_spacing(1.5))
    coordinates = colin.grid.get_coordinates(np.ones(colin.grid.shape, bool))
    lesion = (np.linalg.norm(coordinates - [-24, -8, 32], axis=1) < 4.5).reshape(colin.grid.shape)
    gm, wm, _ = sample_points(
        segment(colin.with_data(np.where(lesion, 85, colin.data))).tissues, colin.grid.get_coordinates(lesion)
    )
    assert gm.mean() < 0.1
    assert wm.mean() > 0.8


def test_large_ventricles_are_registered(head, baseline):
    pose = baseline.segmentation.pose
    warp = baseline.warp
    x, y, z = (head.grid.get_coordinates(np.ones(head.grid.shape, bool)) - apply_affine(pose, [0, -15, 18])).T
    expansion = -0.65 * np.exp(-((x / 45) ** 2) - (y / 70) ** 2 - (z / 38) ** 2)
    displacements = (expansion * np.array([x, 0.3 * y, z])).reshape(3, *head.grid.shape)
    enlarged = preprocess_scan(resample_cubic(head, head.grid, displacements))
    template = load_tissue_template().data.sum(0)
    ventricles = (template < 0.2) & (ndimage.gaussian_filter(template, 5) > 0.65)
    ventricles[:, :, :50] = False
    assert compute_jacobian(enlarged.warp)[ventricles].mean() > 2.2 * compute_jacobian(warp)[ventricles].mean()
    assert resample(enlarged.segmentation.tissues, warp.grid, enlarged.warp.data).data[2][ventricles].mean() > 0.9


def test_registration_recovers_a_known_warp():
    fixed = downsample(load_tissue_template(), load_tissue_template().grid.with_spacing(3))
    expected = 2.5 * simulate_smooth_noise(np.random.default_rng(0), fixed.grid, 3, 25)
    warp = estimate_warp(
        resample(fixed, fixed.grid, expected), fixed, [RegistrationLevel(6, 20, 9, 3), RegistrationLevel(3, 30, 6, 1.5)]
    )
    error = np.linalg.norm(warp.data - expected, axis=0)[fixed.data[0] > 0.5]
    assert np.median(error) < 0.6


def test_jacobian_of_linear_warp_and_fold_removal():
    grid = load_tissue_template().grid.with_spacing(8)
    linear = np.array([[0.2, 0.1, 0], [0, -0.3, 0.05], [0.1, 0, 0.1]])
    displacements = (grid.get_coordinates(np.ones(grid.shape, bool)) @ linear.T).T.reshape(3, *grid.shape).astype("f4")
    for fourth_order in (False, True):
        actual = compute_jacobian(Volume(displacements, grid.affine), fourth_order=fourth_order)
        np.testing.assert_allclose(actual, np.linalg.det(np.eye(3) + linear), rtol=1e-4)
    displacements[0, 10, 10, 10] += 40
    folded = Volume(displacements, grid.affine)
    assert compute_jacobian(folded).min() < 0
    assert compute_jacobian(remove_folds(folded)).min() > 0


def test_realignment_recovers_the_transform_and_reduces_noise(head, baseline):
    rng = np.random.default_rng(0)
    motion = build_rigid_transform(25, (4, -7, 5))
    noise_sd = 0.08 * np.percentile(head.data, 90)
    runs = [head, resample_cubic(head.apply_transform(motion), head.grid)]
    runs = [
        run.with_data(np.abs(gain * (run.data + rng.normal(0, noise_sd, run.grid.shape))))
        for run, gain in zip(runs, (1, 3), strict=True)
    ]
    result = realign_runs(runs)
    wm_mask = resample(baseline.segmentation.tissues, head.grid).data[1] > 0.9
    points = head.grid.get_coordinates(wm_mask)
    assert np.abs(apply_affine(result.transforms[1], points) - apply_affine(motion, points)).max() < 0.4
    run_variation, average_variation = (
        volume.data[wm_mask].std() / volume.data[wm_mask].mean() for volume in (runs[0], result.average)
    )
    assert average_variation < 0.9 * run_variation


def test_denoising_preserves_an_edge():
    step = np.broadcast_to(np.arange(30) >= 15, (30, 30, 30)) * 0.3
    noisy = (step + np.random.default_rng(0).normal(0, 0.02, step.shape)).astype("f4")
    noise_sd = estimate_noise(noisy, ndimage.binary_erosion(step > 0))
    assert noise_sd == pytest.approx(0.02, rel=0.15)
    assert (denoise_array(noisy, noise_sd) - step)[:, :, 13:17].std() < 0.01


def test_geodesic_dilation_is_limited_by_mask_and_distance():
    mask = np.ones((3, 3, 21), "f4")
    marker = np.zeros((3, 3, 21), "f4")
    mask[..., 8] = 0.2
    marker[..., 10] = 1
    assert dilate_geodesic(marker, mask, np.array([1, 1, 2]), 10)[1, 1] == pytest.approx(
        [0] * 5 + [0.2] * 4 + [1] * 7 + [0] * 5
    )


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("name", "count"), [("aal", 116), ("aal3", 166), ("aal_colin27", 116)])
def test_atlas_regions_are_in_the_named_hemisphere(name, count):
    atlas = load_atlas(name)
    assert len(atlas.names) == count + 1
    centres = ndimage.center_of_mass(atlas.labels.data > 0, atlas.labels.data, range(1, count + 1))
    for region, x in zip(atlas.names[1:], apply_affine(atlas.labels.affine, centres)[:, 0], strict=True):
        if region in ("Thal_Re_R", "LC_L", "LC_R"):  # these have no voxel in the source image
            continue
        if region.endswith("_L"):
            assert x < 0, region
        elif region.endswith("_R"):
            assert x > 0, region
        else:
            assert abs(x) < 6, region


def test_warped_aal_overlaps_the_independently_warped_aal3():
    aal = load_atlas("aal")
    aal3 = load_atlas("aal3")
    grid = aal.labels.grid
    aal3_labels = aal3.resample_to(grid)
    common_names = set(aal.names[1:]) & set(aal3.names)

    def compute_mean_dice(labels):
        pairs = [(labels == aal.names.index(name), aal3_labels == aal3.names.index(name)) for name in common_names]
        return np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])

    assert compute_mean_dice(aal.labels.data) > compute_mean_dice(load_atlas("aal_colin27").resample_to(grid)) + 0.08
