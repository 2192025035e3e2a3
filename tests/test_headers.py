"""Headers whose qform and sform differ, and the BIDS validity of the outputs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from conftest import get_modulated_path
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from neurosvm.atlas import SPACE
from neurosvm.errors import ScanError
from neurosvm.images import Volume
from neurosvm.images.header import get_itk_affine
from neurosvm.io.nifti import read_scan

RIGID_TRANSFORM = from_matvec(Rotation.from_euler("xz", [8, 12], degrees=True).as_matrix(), [15, -10, 6])


def simulate_scan():
    return nib.Nifti1Image(np.random.default_rng(0).random((30, 40, 50), "f4"), np.diag([4.0, 4, 4, 1]))


def test_from_image_converts_units_and_drops_a_singleton_fourth_axis():
    values = simulate_scan().get_fdata(dtype="f4")
    image = nib.Nifti1Image(values[..., None], np.diag([0.004, 0.004, 0.004, 1]))
    image.header.set_xyzt_units("meter")
    volume = Volume.from_image(image)
    np.testing.assert_array_equal(volume.data, values)
    np.testing.assert_allclose(volume.affine, np.diag([4, 4, 4, 1]))


@pytest.mark.parametrize("scale", [0.5, 0.8, 1.2])
def test_sform_with_conflicting_voxel_size_is_rejected(scale, tmp_path):
    image = simulate_scan()
    image.set_qform(image.affine, 1)
    header = image.header.copy()
    header.set_sform(image.affine @ np.diag([scale, scale, 1, 1]), 1)
    nib.save(nib.Nifti1Image(image.dataobj, None, header), tmp_path / "scan.nii")
    for read in (read_scan, lambda path: Volume.from_image(nib.load(path))):
        with pytest.raises(ScanError, match=r"scan\.nii: its sform has voxels of .* qform and pixdim 4 x 4 x 4"):
            read(tmp_path / "scan.nii")


@pytest.mark.parametrize(("qform_code", "sform_code"), [(1, 1), (1, 2), (2, 1), (1, 4), (0, 2), (1, 0)])
def test_itk_affine_matches_simpleitk(qform_code, sform_code, tmp_path):
    import SimpleITK

    image = simulate_scan()
    image.set_qform(image.affine, qform_code)
    image.set_sform(RIGID_TRANSFORM @ np.diag([4.0, 4, 4, 1]), sform_code)
    nib.save(image, tmp_path / "scan.nii")
    expected = SimpleITK.ReadImage(tmp_path / "scan.nii").TransformIndexToPhysicalPoint((3, 5, 7))
    actual = get_itk_affine(nib.load(tmp_path / "scan.nii")) @ [3, 5, 7, 1]
    np.testing.assert_allclose(actual[:3] * [-1, -1, 1], expected, atol=1e-3)


def test_itk_applies_the_warp_to_a_scan_whose_qform_and_sform_differ(study, cli, tmp_path):
    import SimpleITK

    scan = nib.load(study[0] / "sub-01/anat/sub-01_T1w.nii.gz")
    scan.set_qform(RIGID_TRANSFORM @ scan.affine, 1)
    path = tmp_path / "bids/sub-01/anat/sub-01_T1w.nii.gz"
    path.parent.mkdir(parents=True)
    nib.save(scan, path)
    assert cli(tmp_path / "bids", tmp_path / "out", "participant")[0] == 0

    def apply_transform(image_path, output_directory):
        field = SimpleITK.ReadImage(output_directory / f"sub-01/anat/sub-01_from-T1w_to-{SPACE}_mode-image_xfm.nii.gz")
        transform = SimpleITK.DisplacementFieldTransform(SimpleITK.Cast(field, SimpleITK.sitkVectorFloat64))
        image = SimpleITK.ReadImage(image_path, SimpleITK.sitkFloat32)
        return SimpleITK.GetArrayFromImage(SimpleITK.Resample(image, field, transform)).ravel()

    gm_name = "sub-01/anat/sub-01_label-GM_probseg.nii.gz"
    pairs = (path, study[0] / path.relative_to(tmp_path / "bids")), (tmp_path / "out" / gm_name, study[1] / gm_name)
    for conflicting_path, baseline_path in pairs:
        actual = apply_transform(conflicting_path, tmp_path / "out")
        expected = apply_transform(baseline_path, study[1])
        assert np.corrcoef(actual, expected)[0, 1] > 0.99
    np.testing.assert_allclose(nib.load(tmp_path / "out" / gm_name).affine, scan.affine, atol=1e-4)


def test_outputs_pass_the_bids_validator(study, cli, tmp_path):
    output_directory = shutil.copytree(study[1], tmp_path / "out")
    anat_directory = tmp_path / "bids/sub-runs/anat"
    anat_directory.mkdir(parents=True)
    for run in (1, 2):
        shutil.copy(study[0] / "sub-01/anat/sub-01_T1w.nii.gz", anat_directory / f"sub-runs_run-{run}_T1w.nii.gz")
    assert (
        cli("predict", output_directory / "group/group/models/whole-brain", tmp_path / "bids", output_directory)[0] == 0
    )
    assert nib.load(get_modulated_path(output_directory, "sub-runs")).header["sform_code"] == 4
    validator = Path(sys.executable).with_name("bids-validator-deno")
    validator_output = subprocess.run([validator, output_directory, "--json"], capture_output=True, check=False).stdout
    report = json.loads(validator_output)
    assert [issue for issue in report["issues"]["issues"] if issue["severity"] == "error"] == []
    assert report["summary"]["totalFiles"] > 14 * 6
