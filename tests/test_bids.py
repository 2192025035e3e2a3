"""Errors in a BIDS directory, its table or the options are found before any scan is read."""

import gzip
import json
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

from neurosvm.dataset.bids import find_sessions
from neurosvm.dataset.participants import read_participants
from neurosvm.errors import ScanError
from neurosvm.io.nifti import read_scan
from neurosvm.settings import Scans


def create_empty_scans(root, *names):
    for name in names:
        directories = [part for part in name.split("_") if part.startswith(("sub-", "ses-"))]
        path = root.joinpath(*directories, "anat", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.fixture
def bids(tmp_path):
    root = tmp_path / "bids"
    create_empty_scans(root, *(f"sub-{n}_T1w.nii.gz" for n in range(10)))
    rows = [f"sub-{n}\t{'aaaabbbbcc'[n]}\t{'xxxxyyyyzz'[n]}\t{20 + n * n}\t{'FM'[n % 2]}" for n in range(10)]
    (root / "participants.tsv").write_text("\n".join(["participant_id\tdiagnosis\tcopy\tage\tsex", *rows]))
    return root


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "needs --target"),
        ("--target diagnoses", "did you mean 'diagnosis'"),
        ("--target diagnosis", "more than two groups (a (4), b (4), c (2))"),
        ("--target diagnosis --groups a d", "has 'd' in 'diagnosis'; there are 'a', 'b', 'c'"),
        ("--target diagnosis --groups a c", "group 'c' of 'diagnosis' has 2"),
        ("--target diagnosis --groups a b --exclude 0 sub-1", "group 'a' of 'diagnosis' has 2"),
        ("--target diagnosis --groups a b --covariates copy", "confounded with 'copy'"),
        ("--target diagnosis --groups a b --covariates diagnosis", "duplicates the target"),
        ("--target sex --covariates weight", "no column 'weight'"),
        ("--target sex --categorical weight", "no column 'weight'"),
        ("--target sex --exclude 77", "--exclude names 77"),
        ("--target sex --regions Hipocampus_L", "did you mean 'Hippocampus_L'"),
        ("--target sex --fwhm -1", "--fwhm must be"),
        ("--target sex --name ../up", "--name must be"),
        ("--target sex --participant-label 99", "no directory for sub-99"),
        ("--target sex --session-label 2", "no T1w scans"),
        ("--target sex --mask absent.nii", "absent.nii does not exist"),
        ("--target sex --colour red", "unrecognized arguments"),
    ],
)
def test_an_invalid_option_gives_one_error_line_and_no_output(cli, bids, tmp_path, options, message):
    status, console_output = cli(bids, tmp_path / "out", "group", *options.split())
    assert (status, len(console_output.splitlines())) == (2, 1)
    assert message in console_output
    assert not (tmp_path / "out").exists()


def test_invalid_input_and_output_directories_are_rejected(cli, bids, tmp_path):
    assert "not a BIDS directory" in cli(tmp_path, tmp_path / "out", "participant")[1]
    create_empty_scans(tmp_path / "t2", "sub-1_T2w.nii.gz")
    assert "no T1w scans" in cli(tmp_path / "t2", tmp_path / "out", "participant")[1]
    (tmp_path / "link").symlink_to(bids)
    for output in (bids, tmp_path / "link", bids / "sub-1"):
        assert "the input directory" in cli(bids, output, "participant")[1]
    (tmp_path / "t2/dataset_description.json").write_text('{"Name": "other"}')
    assert "holds another data set" in cli(bids, tmp_path / "t2", "participant")[1]


def test_an_analysis_too_large_for_memory_is_rejected_before_preprocessing(cli, bids, tmp_path, monkeypatch):
    monkeypatch.setattr("neurosvm.settings.get_available_memory", lambda: 2**29)
    assert "GiB of memory, and the job has 0.5 GiB" in cli(bids, tmp_path / "out", "group", "--target", "sex")[1]


def test_command_line_options_override_the_recipe(cli, bids, tmp_path, request):
    recipe = request.config.rootpath / "workflows" / "case_control.toml"
    command = bids, tmp_path / "out", "group", "--config"
    assert "no column 'group'" in cli(*command, recipe)[1]
    assert "has 'patient' in 'diagnosis'" in cli(*command, recipe, "--target", "diagnosis")[1]
    (tmp_path / "typo.toml").write_text("fwmh = 6")
    assert "'fwmh' is not an option" in cli(*command, tmp_path / "typo.toml")[1]


def test_a_subject_has_one_row_with_the_columns_of_the_selected_session(cli, tmp_path):
    root = tmp_path / "bids"
    create_empty_scans(root, "sub-a_ses-1_T1w.nii", "sub-a_ses-2_T1w.nii", "sub-b_ses-2_T1w.nii")
    (root / "participants.tsv").write_text("participant_id\tage\tgroup\nsub-a\t30\tx\nsub-b\t50\ty\n")
    (root / "sub-a/sub-a_sessions.tsv").write_text("session_id\tage\tscore\nses-1\t31\t7\nses-2\t33\t9\n")
    assert len(find_sessions(root, Scans())) == 3
    assert "choose with --session-label" in cli(root, tmp_path / "out", "group", "--target", "group")[1]
    table = read_participants(root, root / "participants.tsv", find_sessions(root, Scans(session_label=("2",)))).table
    assert (table["age"].to_list(), table["score"].to_list()) == (["33", "50"], ["9", None])


def test_the_participant_level_does_not_import_pandas():
    code = "import sys, neurosvm.workflows.participant; print('pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_only_repeats_of_one_acquisition_are_averaged(tmp_path):
    create_empty_scans(
        tmp_path,
        *(f"sub-a_{entities}_T1w.nii" for entities in ("acq-x_run-1", "acq-x_run-2", "acq-x_part-phase", "acq-y")),
    )
    assert "differ in 'acq'" in find_sessions(tmp_path, Scans())[0].averaging_error
    (tmp_path / "filter.json").write_text(json.dumps({"t1w": {"acquisition": "x", "suffix": "T1w"}}))
    (session,) = find_sessions(tmp_path, Scans(bids_filter_file=tmp_path / "filter.json"))
    assert (len(session.scans), session.averaging_error) == (2, None)


def test_invalid_headers_are_rejected_by_file_name(tmp_path):
    def make_scan(shape=(40, 40, 40)):
        return nib.Nifti1Image(np.random.default_rng(0).random(shape, "f4"), np.diag([4, 4, 4, 1]))

    mirrored = make_scan()
    mirrored.set_qform(np.diag([-4, 4, 4, 1]), 1)
    unoriented = make_scan()
    unoriented.set_sform(None, 0)
    oversized = make_scan().header
    oversized.set_data_shape((2000, 2000, 2000))
    compressed = gzip.compress(make_scan().to_bytes())
    cases = {
        "left and right": gzip.compress(mirrored.to_bytes()),
        "neither a qform": gzip.compress(unoriented.to_bytes()),
        "the limit is": gzip.compress(oversized.binaryblock + bytes(4)),
        "holds 2 volumes": gzip.compress(make_scan((40, 40, 40, 2)).to_bytes()),
        "implausible size for a head scan": gzip.compress(make_scan((40, 40, 3)).to_bytes()),
        "truncated": compressed[:-5000],
        "damaged": compressed[:9000] + bytes(50) + compressed[9050:],
        "not an image": b"text",
    }
    for cause, content in cases.items():
        (tmp_path / "scan.nii.gz").write_bytes(content)
        with pytest.raises(ScanError, match=f"scan.nii.gz.*{cause}"):
            read_scan(tmp_path / "scan.nii.gz")


def test_a_qform_alone_one_volume_and_metres_read_as_a_clean_scan(tmp_path):
    values = np.random.default_rng(0).random((30, 40, 50), "f4")
    image = nib.Nifti1Image(values[..., None], None)
    image.set_qform(np.diag([-0.004, 0.004, 0.004, 1]), 1)
    image.header.set_xyzt_units("meter")
    nib.save(image, tmp_path / "scan.nii")
    scan = read_scan(tmp_path / "scan.nii")
    np.testing.assert_array_equal(scan.data, values)
    np.testing.assert_allclose(scan.affine, np.diag([-4, 4, 4, 1]), atol=1e-5)
