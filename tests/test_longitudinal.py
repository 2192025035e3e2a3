"""`--longitudinal`, on simulated rescans with a known loss of volume, and on simulated tables."""

import gzip
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from conftest import read_summary, read_tsv
from nibabel.affines import from_matvec
from scipy import stats
from scipy.spatial.transform import Rotation

from neurosvm.cli import main
from neurosvm.cluster import Submission
from neurosvm.cluster.plan import plan_jobs
from neurosvm.dataset.prepared import load_prepared_study
from neurosvm.demo.simulate import simulate_head, simulate_smooth_noise
from neurosvm.errors import InputError, ScanError
from neurosvm.images import Volume, resample_cubic
from neurosvm.io.files import get_file_signature
from neurosvm.preprocess.subject import build_subject_template
from neurosvm.settings import Analysis, Prepared, Scans

LOSS = 0.015


def simulate_rescan(head, rng, loss=0):
    """The head moved, shrunk by the volume fraction `loss`, and with a new bias field and noise."""
    rotation = Rotation.from_euler("xyz", rng.normal(0, 3, 3), degrees=True).as_matrix()
    moved = head.apply_transform(from_matvec(rotation * (1 - loss) ** (1 / 3), rng.normal(0, 2, 3)))
    signal = resample_cubic(moved, head.grid).data * np.exp(0.05 * simulate_smooth_noise(rng, head.grid, 1, 45)[0])
    real, imaginary = rng.normal(0, 0.01 * np.percentile(signal, 95), (2, *signal.shape))
    return head.with_data(np.hypot(signal + real, imaginary).astype("f4"))


def simulate_other_head(head):
    """Every simulated head is Colin27; its mirror image has another folding pattern."""
    return Volume(head.data[::-1].copy(), head.affine)


def save_session(bids, subject, session, scan):
    path = bids / f"sub-{subject}/ses-{session}/anat/sub-{subject}_ses-{session}_T1w.nii.gz"
    path.parent.mkdir(parents=True)
    nib.save(scan.with_data(np.rint(scan.data).astype("i2")).to_image(), path)


def get_signatures(directory, pattern):
    return {path: get_file_signature(path) for path in directory.glob(pattern) if path.is_file()}


def read_brain_volumes(out):
    table = read_tsv(out / "volumes_longitudinal.tsv").set_index(["participant_id", "session_id"])
    return (table.gm_ml + table.wm_ml).unstack()


@pytest.fixture(scope="module")
def head():
    return simulate_head(np.random.default_rng(0), spacing=2)


@pytest.fixture(scope="module")
def rescans(head, tmp_path_factory):
    """A data set, its derivatives, and the signatures that the sessions' files had before `--longitudinal`."""
    root, rng = tmp_path_factory.mktemp("rescans"), np.random.default_rng(0)
    bids, out = root / "bids", root / "out"
    baseline, unchanged, shrunk = (simulate_rescan(head, rng, loss) for loss in (0, 0, LOSS))
    subjects = {"same": [baseline, unchanged], "shrunk": [baseline, shrunk], "swapped": [shrunk, baseline]}
    for subject, scans in subjects.items():
        for session, scan in enumerate(scans, 1):
            save_session(bids, subject, session, scan)
    assert main([str(bids), str(out), "participant"]) == 0
    signatures = get_signatures(out, "sub-*/ses-*/**/*")
    assert main([str(bids), str(out), "participant", "--longitudinal"]) == 0
    return bids, out, signatures


@pytest.fixture
def copied_rescans(rescans, tmp_path):
    return [shutil.copytree(directory, tmp_path / directory.name) for directory in rescans[:2]]


def test_a_planted_loss_is_recovered_and_none_is_invented(rescans):
    volumes = read_brain_volumes(rescans[1])
    changes = volumes["ses-2"] / volumes["ses-1"] - 1
    assert changes["sub-same"] == pytest.approx(0, abs=0.002)
    assert changes["sub-shrunk"] == pytest.approx(-LOSS, abs=0.003)


def test_the_maps_hold_the_tabulated_volumes(rescans):
    table = read_tsv(rescans[1] / "volumes_longitudinal.tsv")
    assert list(table) == list(read_tsv(rescans[1] / "volumes.tsv"))
    paths = sorted(rescans[1].glob("sub-*/ses-*/anat/*_label-GM_desc-longitudinal_probseg.nii.gz"))
    ratios = np.array([nib.load(path).get_fdata().sum() * 1.5**3 / 1000 for path in paths]) / table.gm_ml.to_numpy()
    np.testing.assert_allclose(ratios, 1, atol=0.01)
    np.testing.assert_allclose(ratios[::2], ratios[1::2], atol=0.0005)


def test_swapping_the_sessions_swaps_their_maps(rescans):
    def read_maps(subject):
        paths = sorted(rescans[1].glob(f"sub-{subject}/ses-*/anat/*label-GM_desc-longitudinal*"))
        return [gzip.decompress(path.read_bytes()) for path in paths]

    first, second = read_maps("shrunk")
    assert (first != second, read_maps("swapped") == [second, first]) == (True, True)


def test_cross_sectional_outputs_stay_as_they_are(rescans):
    _, out, signatures = rescans
    assert signatures.items() < get_signatures(out, "sub-*/ses-*/**/*").items()


def test_a_new_session_redoes_its_subject_alone_and_another_head_is_refused(copied_rescans, head, cli):
    bids, out = copied_rescans
    expected = read_brain_volumes(out)
    signatures = get_signatures(out, "sub-s[hw]*/**/*longitudinal*")
    save_session(bids, "same", 3, simulate_other_head(head))
    submission = Submission(bids_dir=bids, output_dir=out, scans=Scans(longitudinal=True))
    assert [list(batch) for batch in plan_jobs(submission, dry_run=True).batches] == [["sub-same"]]
    status, output = cli(bids, out, "participant", "--longitudinal")
    assert (status, "sub-same_ses-3 does not show the same head" in output) == (1, True)
    assert get_signatures(out, "sub-s[hw]*/**/*longitudinal*") == signatures
    assert not list(out.glob("sub-same/ses-3/anat/*longitudinal*"))
    pd.testing.assert_frame_equal(read_brain_volumes(out), expected, rtol=0.002)


def test_two_sessions_of_different_heads_are_both_named(head):
    with pytest.raises(ScanError, match="ses-1 and ses-2 do not show the same head"):
        build_subject_template([head, simulate_other_head(head)], ["ses-1", "ses-2"])


def test_a_users_file_with_an_output_name_is_kept(copied_rescans, cli):
    bids, out = copied_rescans
    (out / "sub-same/sub-same_longitudinal.json").write_text("my notes")
    status, output = cli(bids, out, "participant", "--longitudinal")
    assert (status, "desc-longitudinal_probseg.nii.gz" in output) == (2, True)
    assert (out / "sub-same/sub-same_longitudinal.json").read_text() == "my notes"


def test_a_data_set_without_sessions_is_refused(rescans, tmp_path, cli):
    scan = tmp_path / "bids/sub-01/anat/sub-01_T1w.nii.gz"
    scan.parent.mkdir(parents=True)
    shutil.copy(next(rescans[0].rglob("*.gz")), scan)
    status, output = cli(tmp_path / "bids", tmp_path / "out", "participant", "--longitudinal")
    assert (status, "ses-* directories" in output, (tmp_path / "out").exists()) == (2, True, False)


def simulate_follow_up(session_count):
    """The groups do not differ on average; patients lose 50 each year. Subjects differ far more than that."""
    rng = np.random.default_rng(0)
    subjects = pd.DataFrame({"participant_id": [f"sub-{index:02}" for index in range(24)]})
    subjects = subjects.assign(group=["control", "patient"] * 12, volume=rng.normal(4000, 500, 24))
    table = subjects.merge(pd.DataFrame({"session_id": range(session_count)}), how="cross")
    table["years"] = table.session_id * rng.uniform(0.9, 1.1, len(table))
    table["volume"] += rng.normal(0, 8, len(table)) - 50 * table.years * (table.group == "patient")
    return table


def test_a_target_is_tested_by_session_and_predicted_from_change(cli, tmp_path):
    table = simulate_follow_up(2)
    table.to_csv(tmp_path / "table.csv", index=False)
    options = "--target", "group", "--features", "volume", "--longitudinal", "--equal-variance", "--permutations", 39
    status, output = cli("analyze", tmp_path / "table.csv", tmp_path, *options)
    assert status == 0, output
    directory = tmp_path / "group/group"
    changes = np.diff(table.volume.to_numpy().reshape(24, 2)).ravel()
    expected = stats.ttest_ind(changes[1::2], changes[::2]).statistic
    assert read_tsv(directory / "features.tsv").t.item() == pytest.approx(expected, rel=1e-3)
    assert read_tsv(directory / "features.tsv").auc.item() in (0, 1)
    assert read_summary(directory)["models"]["table"]["balanced_accuracy"] > 0.9
    assert len(read_tsv(directory / "predictions.tsv").query("model == 'table'")) == 24
    assert not (directory / "models").exists()


def test_change_is_each_subjects_slope_over_time_with_missing_sessions(tmp_path):
    table = simulate_follow_up(3).drop([1, 3, 7, 8]).sample(frac=1, random_state=0)
    study = load_study(tmp_path, table, formula="group * years")
    expected = {
        name: np.polyfit(rows.years, rows.volume, 1)[0]
        for name, rows in table.groupby("participant_id")
        if len(rows) > 1
    }
    slopes = np.asarray(study.cohort.to_model_data(study.values)).ravel()
    assert dict(zip(study.cohort.model_cohort.ids, slopes, strict=True)) == pytest.approx(expected, abs=0.01)
    assert len(expected) == 23


def load_study(tmp_path, table, **options):
    table.to_csv(tmp_path / "table.csv", index=False)
    analysis = Analysis(target="group", longitudinal=True, **options)
    return load_prepared_study(tmp_path / "table.csv", Prepared(features="volume"), analysis)


def compute_patient_slope(study):
    return (
        np.asarray(study.cohort.to_model_data(study.values))
        .ravel()[study.cohort.model_cohort.design.target.values == 1]
        .mean()
    )


@pytest.mark.parametrize(
    ("labels", "covariates"),
    [(["ses-6mo", "ses-1yr"], ()), (["w2", "m1"], ()), (["b", "a"], ("years",)), (["b", "a"], ("age_scan",))],
)
def test_time_runs_forwards_whatever_the_session_labels(tmp_path, labels, covariates):
    table = simulate_follow_up(2)
    table["session_id"] = np.array(labels)[table.session_id]
    table["age_scan"] = np.repeat(np.linspace(20, 80, 24), 2) + table.years
    assert compute_patient_slope(load_study(tmp_path, table, covariates=covariates)) == pytest.approx(-50, abs=8)


def test_a_time_covariate_is_tested_where_one_subject_has_an_extra_session(tmp_path):
    table = simulate_follow_up(3).query("session_id != 1 or participant_id == 'sub-01'")
    with pytest.raises(InputError, match="give a time such as years"):
        load_study(tmp_path, table)
    assert load_study(tmp_path, table, covariates=("years",)).analysis.contrast == ("group:years",)


def test_a_formula_in_age_at_scan_is_refused(tmp_path):
    table = simulate_follow_up(2)
    table["age"] = np.repeat(np.linspace(20, 80, 24), 2) + table.years
    with pytest.raises(InputError, match="'age' differs mostly between subjects"):
        load_study(tmp_path, table, formula="group * age")


def test_participants_are_joined_by_session_and_an_excluded_session_is_named(tmp_path):
    table = simulate_follow_up(3)
    table.drop(columns="volume").drop(4)[::-1].to_csv(tmp_path / "sessions.csv", index=False)
    volumes = table[["participant_id", "volume"]].assign(session_id="ses-0" + table.session_id.astype(str))
    study = load_study(tmp_path, volumes, participants=tmp_path / "sessions.csv", covariates=("years",))
    assert compute_patient_slope(study) == pytest.approx(-50, abs=5)
    assert study.cohort.excluded == (("sub-01", "it has no row in sessions.csv (only ses-01)"),)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, "session_id") for name in ("reaction_time", "SleepTime", "sick_days", "days_since_last_drink")),
        *((name, name) for name in ("Months", "time_since_baseline", "AgeAtScan_yrs", "followup_days")),
    ],
)
def test_a_score_with_a_time_in_its_name_is_not_the_time_axis(tmp_path, name, expected):
    table = simulate_follow_up(3)
    table[name] = table.years if expected == name else np.random.default_rng(0).normal(500, 50, len(table))
    study = load_study(tmp_path, table, covariates=[name])
    assert expected in study.cohort.glm.hypotheses[0].name
    assert compute_patient_slope(study) == pytest.approx(-50, abs=8)
