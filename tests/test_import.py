"""The `import` command, on simulated heads and simulated patients' details."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from conftest import get_modulated_path, read_tsv
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

from neurosvm.io.files import get_file_signature

IDENTITY = {"PatientName": "Surname^Forename", "PatientID": "73519842", "PatientBirthDate": "19570311"}
T1 = {"SeriesDescription": "t1_mprage_sag Surname", "EchoTime": 3, "RepetitionTime": 2300, "InversionTime": 900}
T2 = {"SeriesDescription": "axial", "EchoTime": 95, "RepetitionTime": 5000}


def build_small_scan(seed=0, size=24):
    values = np.random.default_rng(seed).integers(1, 900, (size, size, size), np.int16)
    return nib.Nifti1Image(values, np.diag([144 / size] * 3 + [1]))


def write_series(directory, image, number, **fields):
    """Write `image` as a DICOM file for each slice of its last axis."""
    directory.mkdir(parents=True, exist_ok=True)
    affine = np.diag([-1, -1, 1, 1]) @ image.affine  # to LPS
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    values = np.asarray(image.dataobj).clip(0).astype("<u2")
    fields = {
        "SeriesInstanceUID": generate_uid(),
        "StudyInstanceUID": "1.2.3",
        "AcquisitionTime": f"10{number:02}00",
        **IDENTITY,
        **fields,
    }
    for index in range(image.shape[2]):
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.update(
            {
                "SOPClassUID": MRImageStorage,
                "SOPInstanceUID": generate_uid(),
                "Modality": "MR",
                "Manufacturer": "SIEMENS",
                "ImageType": ["ORIGINAL", "PRIMARY", "M"],
                "ImageComments": "Forename Surname",
                "StudyDate": "20200101",
                "StudyTime": "100000",
                "SeriesNumber": number,
                "InstanceNumber": index + 1,
                "ImagePositionPatient": (affine @ [0, 0, index, 1])[:3].round(4).tolist(),
                "ImageOrientationPatient": (affine[:3, :2] / spacing[:2]).T.ravel().round(6).tolist(),
                "PixelSpacing": spacing[[1, 0]].round(4).tolist(),
                "SliceThickness": round(spacing[2], 4),
                "Rows": image.shape[1],
                "Columns": image.shape[0],
                "SamplesPerPixel": 1,
                "PhotometricInterpretation": "MONOCHROME2",
                "BitsAllocated": 16,
                "BitsStored": 16,
                "HighBit": 15,
                "PixelRepresentation": 0,
                "PixelData": values[..., index].T.tobytes(),
                **fields,
            }
        )
        dataset.save_as(directory / f"IM{number}_{index}", enforce_file_format=True)


def list_scans(bids):
    return sorted(path.name for path in bids.rglob("*.nii.gz"))


def read_everything(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return b"".join(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in paths)


def assert_valid_bids(bids):
    validator = Path(sys.executable).with_name("bids-validator-deno")
    report = json.loads(subprocess.run([validator, bids, "--json"], capture_output=True, check=False).stdout)
    assert [issue for issue in report["issues"]["issues"] if issue["severity"] == "error"] == []


def test_a_dicom_series_gives_the_volumes_of_its_nifti_file_without_the_identity(study, cli, tmp_path):
    source, bids, out = tmp_path / "dicom", tmp_path / "bids", tmp_path / "out"
    write_series(source / "02/a", nib.load(study[0] / "sub-02/anat/sub-02_T1w.nii.gz"), 2, **T1)
    write_series(source / "02/b", build_small_scan(), 3, **T2)
    before = {path: get_file_signature(path) for path in source.rglob("*")}
    status, output = cli("import", source, bids)
    assert status == 0, output
    assert "Skipped 02, series 3 'axial': it is not T1-weighted" in output
    assert before == {path: get_file_signature(path) for path in source.rglob("*")}
    content = read_everything(bids)
    assert [text for text in ("Surname", "Forename", "73519842", "19570311", "1957-") if text.encode() in content] == []
    assert_valid_bids(bids)

    assert cli(bids, out, "participant")[0] == 0
    actual, expected = (
        read_tsv(path / "volumes.tsv").set_index("participant_id").loc["sub-02"] for path in (out, study[1])
    )
    for name in ("gm_ml", "wm_ml", "tiv", "Hippocampus_L", "Hippocampus_R"):
        assert actual[name] == pytest.approx(expected[name], rel=0.005)
    actual, expected = (nib.load(get_modulated_path(path, "sub-02")).get_fdata() for path in (out, study[1]))
    assert np.abs(actual - expected).mean() < 0.1 * np.abs(actual[::-1] - expected).mean()


def test_repeats_become_runs_and_other_series_are_explained(cli, tmp_path):
    session = tmp_path / "dicom/P1/baseline"
    write_series(session, build_small_scan(1, 36), 1, **T1)
    write_series(session, build_small_scan(2, 36), 2, **T1)
    write_series(session, build_small_scan(3), 3, **T1)
    write_series(session, build_small_scan(4, 48), 4, **T1 | {"SeriesDescription": "T1 post gad"})
    write_series(session, build_small_scan(5, 48), 5, **T1 | {"ContrastBolusAgent": "Gadovist"})
    write_series(session, build_small_scan(6, 48), 6, **T1)
    (session / "IM6_20").unlink()
    status, output = cli("import", tmp_path / "dicom", tmp_path / "bids", "--pattern", "{subject}/{session}")
    assert status == 0, output
    assert list_scans(tmp_path / "bids") == [f"sub-P1_ses-baseline_run-{run}_T1w.nii.gz" for run in (1, 2)], output
    for reason in (
        "series 1 is preferred",
        "marks it as contrast-enhanced",
        "it is contrast-enhanced",
        "may be missing",
    ):
        assert reason in output


@pytest.mark.parametrize(
    ("name", "second_series", "message"),
    [
        ("P1", {"PatientID": "2", "PatientName": "Other"}, "several patients"),
        ("P1", {"StudyInstanceUID": "1.2.4", "StudyDate": "20220101"}, "several visits"),
        ("SURNAME_F", {}, "would be the label"),
        ("73519842", {}, "would be the label"),
    ],
)
def test_an_ambiguous_or_identifying_directory_is_refused(name, second_series, message, cli, tmp_path):
    write_series(tmp_path / "dicom" / name, build_small_scan(1), 1, **T1)
    write_series(tmp_path / "dicom" / name, build_small_scan(2), 2, **T1 | second_series)
    status, output = cli("import", tmp_path / "dicom", tmp_path / "bids")
    assert (status, message in output, (tmp_path / "bids").exists()) == (1, True, False), output


def test_nifti_files_keep_their_values_and_no_subject_is_overwritten(cli, tmp_path):
    source, bids = tmp_path / "scans", tmp_path / "bids"
    source.mkdir()
    image = build_small_scan()
    image.header["descrip"] = b"Surname"
    image.header.set_slope_inter(0.5, 3)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"Surname"))
    for name in ("P-01_T1.nii", "P-01_T2.nii.gz", "a_b_c.nii"):
        nib.save(image, source / name)
    (source / "P-02_T1.nii").write_bytes((source / "P-01_T1.nii").read_bytes()[:900])
    command = "import", source, bids, "--pattern", "{subject}_{session}.nii*"
    status, output = cli(*command)
    assert (status, "P-02_T1.nii is truncated" in output, "in two ways" in output) == (1, True, True), output
    assert list_scans(bids) == ["sub-P01_ses-T1_T1w.nii.gz", "sub-P01_ses-T2_T1w.nii.gz"]
    imported, original = (
        nib.load(bids / "sub-P01/ses-T1/anat/sub-P01_ses-T1_T1w.nii.gz"),
        nib.load(source / "P-01_T1.nii"),
    )
    np.testing.assert_array_equal(imported.get_fdata(), original.get_fdata())
    np.testing.assert_array_equal(imported.affine, original.affine)
    assert b"Surname" not in read_everything(bids)
    assert_valid_bids(bids)

    (bids / "participants.tsv").write_bytes(b"participant_id\tdiagnosis\r\nsub-P01\tAD")
    for name in ("P-01_T1.nii", "P-02_T1.nii"):
        nib.save(build_small_scan(1), source / name)
    status, output = cli(*command)
    assert (status, "is never overwritten" in output) == (0, True)
    np.testing.assert_array_equal(nib.load(imported.get_filename()).get_fdata(), imported.get_fdata())
    assert (bids / "participants.tsv").read_bytes() == b"participant_id\tdiagnosis\r\nsub-P01\tAD\r\nsub-P02\tn/a\r\n"


def test_without_a_pattern_other_contrasts_are_not_subjects(cli, tmp_path):
    for name in (
        "01_T1w.nii",
        "01_FLAIR.nii",
        "sub-02.nii.gz",
        "03/mprage.nii",
        "03/other.nii",
        "04/a.nii",
        "04/b.nii",
        "05/t2.nii",
    ):
        (tmp_path / "scans" / name).parent.mkdir(parents=True, exist_ok=True)
        nib.save(build_small_scan(), tmp_path / "scans" / name)
    output = cli("import", tmp_path / "scans", tmp_path / "bids")[1]
    assert "each could be the scan of sub-04" in output
    assert "Could not import 05: it holds no T1-weighted NIfTI file" in output
    assert list_scans(tmp_path / "bids") == [f"sub-0{index}_T1w.nii.gz" for index in (1, 2, 3)]
    assert "never written to" in cli("import", tmp_path / "scans", tmp_path / "scans/bids")[1]
    nib.save(build_small_scan(), tmp_path / "scans/0-2.nii")
    assert "would both be the subject sub-02" in cli("import", tmp_path / "scans", tmp_path / "other")[1]
