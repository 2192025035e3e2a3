"""From simulated raw scans to the report, through the command."""

import json
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
from conftest import QUICK_OPTIONS, get_modulated_path, read_map_bytes, read_summary, read_tsv
from nibabel.affines import apply_affine, from_matvec
from nilearn.image import smooth_img
from scipy import ndimage, stats

from neurosvm.atlas import SPACE
from neurosvm.demo import AFFECTED_REGIONS
from neurosvm.demo.simulate import simulate_head


def test_the_affected_regions_rank_first_in_the_correct_hemisphere(study):
    bids, out = study
    directory = out / "group/group"
    summary = read_summary(directory)
    assert (summary["n"], summary["case"]) == (14, "patient")
    assert summary["models"]["vbm-mask"]["balanced_accuracy"] >= 0.85
    regions = read_tsv(directory / "regions.tsv").query("model == 'vbm-mask'")
    assert len(regions) == 117
    assert regions.region.iloc[0] in AFFECTED_REGIONS
    ranks = regions.set_index("region")["rank"]
    assert all(ranks[name] < ranks[name.replace("_L", "_R")] for name in AFFECTED_REGIONS)
    top = read_tsv(directory / "clusters.tsv").iloc[0]
    assert (top.direction, top.peak_x < -10, top.p_fwe < 0.05) == ("patient < control", True, True)
    assert not read_tsv(directory / "clusters.tsv").query("direction == 'patient > control'").significant.any()
    t = nib.load(directory / "label-GM_stat-t_statmap.nii.gz")
    assert apply_affine(t.affine, np.argwhere(t.get_fdata() < -6))[:, 0].mean() < -10

    # The scans themselves are darker on the left, measured with NiBabel and SciPy alone.
    def compute_asymmetry(path):
        image = nib.load(path)
        insulae = apply_affine(np.linalg.inv(image.affine), [[-35, 3, 2], [36, 3, 2]])
        left, right = ndimage.map_coordinates(ndimage.gaussian_filter(image.get_fdata(), 2.5), insulae.T, order=1)
        return left / right

    ratios = [compute_asymmetry(path) for path in sorted(bids.glob("sub-[01]*/anat/*.gz"))]
    assert np.mean(ratios[1::2]) < np.mean(ratios[::2])


def test_exclusions_are_named_and_a_failed_scan_leaves_no_map(study, cli):
    bids, out = study
    reasons = {row["participant_id"]: row["reason"] for row in read_summary(out / "group/group")["excluded"]}
    assert "sub-broken_T1w.nii.gz is truncated" in reasons.pop("sub-broken")
    assert reasons == {"sub-norow": "no row in participants.tsv", "sub-noscan": "no T1w scan"}
    assert "sub-broken" in (out / "group/group/report.html").read_text().partition("<h2>")[0]
    assert not (out / "sub-broken/anat").exists()
    status, console_output = cli(bids, out, "participant", "--participant_label", "broken", "sub-01")
    assert (status, "sub-broken failed" in console_output) == (1, True)
    assert read_tsv(out / "quality.tsv").set_index("participant_id").rating["sub-broken"] == "failed"


def test_native_maps_and_the_transform_agree_with_the_modulated_map(study):
    bids, out = study
    anat = out / "sub-14/anat"
    scan, gm = (nib.load(bids / "sub-14/anat/sub-14_T1w.nii.gz"), nib.load(anat / "sub-14_label-GM_probseg.nii.gz"))
    assert gm.shape == scan.shape
    np.testing.assert_allclose(gm.affine, scan.affine, atol=1e-4)
    field = nib.load(anat / f"sub-14_from-T1w_to-{SPACE}_mode-image_xfm.nii.gz")
    assert (field.shape[3:], field.header.get_intent()[0]) == ((1, 3), "vector")
    points = apply_affine(field.affine, np.moveaxis(np.indices(field.shape[:3]), 0, -1)) + field.get_fdata()[
        :, :, :, 0
    ] * [-1, -1, 1]
    warped = ndimage.map_coordinates(
        gm.get_fdata(), np.moveaxis(apply_affine(np.linalg.inv(gm.affine), points), -1, 0), order=1
    )
    volumes = np.linalg.det(np.stack(np.gradient(points, axis=(0, 1, 2)), -1)) / np.linalg.det(field.affine)
    assert (
        np.corrcoef((warped * volumes).ravel(), nib.load(get_modulated_path(out, "sub-14")).get_fdata().ravel())[0, 1]
        > 0.995
    )


def test_without_tiv_the_t_map_is_scipys_on_nilearns_smoothing(study, cli):
    bids, out = study
    assert cli(bids, out, "group", "--target", "group", "--no-tiv", "--permutations", 0, "--name", "plain")[0] == 0
    mask = nib.load(out / "group/plain/label-GM_desc-analysis_mask.nii.gz").get_fdata() > 0
    maps = np.array(
        [smooth_img(get_modulated_path(out, f"sub-{index:02}"), 8).get_fdata()[mask] for index in range(1, 15)]
    )
    actual = nib.load(out / "group/plain/label-GM_stat-t_statmap.nii.gz").get_fdata()[mask]
    np.testing.assert_allclose(actual, stats.ttest_ind(maps[1::2], maps[::2], equal_var=False).statistic, atol=2e-3)


def test_analyze_on_derivatives_equals_group_for_any_row_order_and_nprocs(study, cli, tmp_path):
    bids, out = study
    read_tsv(out / "volumes.tsv")[::-1].to_csv(tmp_path / "volumes.csv", index=False)
    pattern = get_modulated_path(out, "{participant_id}")
    options = "--participants", bids / "participants.tsv", "--nprocs", 1, *QUICK_OPTIONS
    assert cli("analyze", tmp_path / "volumes.csv", tmp_path, "--images", pattern, *options)[0] == 0
    for name in ("predictions.tsv", "regions.tsv", "clusters.tsv"):
        assert (tmp_path / "group/group" / name).read_text() == (out / "group/group" / name).read_text()

    assert (
        cli("analyze", out / "volumes.tsv", tmp_path, "--name", "regions", "--features", "*_L", "*_R", *options)[0] == 0
    )
    assert set(read_tsv(tmp_path / "group/regions/features.tsv").feature[:2]) <= set(AFFECTED_REGIONS)


def test_both_tissues_with_named_regions_of_another_atlas(study, cli):
    bids, out = study
    options = "--tissue", "gm", "WM", "--atlas", "AAL3", "--regions", "Insula_*", "--proportional", "--tfce"
    assert cli(bids, out, "group", *QUICK_OPTIONS, *options, "--name", "both")[0] == 0
    assert set(read_summary(out / "group/both")["vbm"]) == {"GM", "WM"}
    regions = read_tsv(out / "group/both/regions.tsv").query("model == 'whole-brain' and voxels > 0")
    assert list(regions.region) == ["Insula_L", "Insula_R"]


def test_user_columns_keep_their_names_beside_computed_measures(study, cli, tmp_path):
    bids, out = study
    rng = np.random.default_rng(0)
    rows = read_tsv(bids / "participants.tsv")[:14].assign(rating=rng.integers(1, 9, 14), gm_ml=rng.normal(size=14))
    options = "--participants", tmp_path / "p.csv", "--regions", "Amygdala_L", "--permutations", 0, "--name", "own"
    for table, covariate in ((rows, "tiv^2"), (rows.assign(tiv=rng.uniform(1, 2, 14)), "tiv")):
        table.to_csv(tmp_path / "p.csv", index=False)
        assert (
            cli(bids, out, "group", "--target", "group", "--covariates", "rating", "gm_ml", covariate, *options)[0] == 0
        )
        assert list(read_summary(out / "group/own")["design"])[-1] == covariate
        actual = read_tsv(out / "group/own/participants.tsv")
        np.testing.assert_allclose(actual[table.columns[2:]], table[table.columns[2:]], rtol=1e-6)
        assert (actual.neurosvm_gm_ml > 400).all()
    assert cli("predict", out / "group/own/models/whole-brain", out, tmp_path, *options[:2])[0] == 0

    paragraph = (out / "group/own/report.html").read_text().partition('id="paragraph"')[2].partition("<h3>")[0]
    assert [word for word in ("LIBSVM", "Unified", "Winkler", "whole-brain") if word in paragraph] == []
    assert [word for word in ("SPM", "CAT12", "non-local means", "Amygdala_L") if word not in paragraph] == []


def test_a_saved_model_classifies_new_raw_scans(study, cli, tmp_path):
    bids, out = study
    shutil.copytree(bids / "sub-01", tmp_path / "new/sub-01")
    for seed, (label, loss) in enumerate({"ill": 0.4, "well": 0}.items(), 100):
        anat = tmp_path / f"new/sub-{label}/anat"
        anat.mkdir(parents=True)
        head = simulate_head(np.random.default_rng(seed), regions=AFFECTED_REGIONS, gm_loss_fraction=loss, spacing=2)
        nib.save(head.to_image(), anat / f"sub-{label}_T1w.nii")
    model = out / "group/group/models/vbm-mask"
    assert cli("predict", model, tmp_path / "new", tmp_path / "out")[0] == 0
    rows = read_tsv(tmp_path / "out/predictions.tsv")
    assert list(rows.predicted) == ["control", "patient", "control"]
    assert list(rows.in_training) == ["yes", "no", "no"]

    (tmp_path / "new/participants.tsv").write_text("participant_id\tgroup\n01\tcontrol\nill\tPatient\nwell\tcontrol\n")
    assert "0 to do" in cli("predict", model, tmp_path / "new", tmp_path / "out")[1]
    score = read_summary(tmp_path / "out")["models"]["vbm-mask"]
    assert (score["cases"], score["controls"], score["balanced_accuracy"]) == (1, 1, 1)


def test_a_rerun_recomputes_only_changed_scans(study, cli, tmp_path):
    assert "The analysis is up to date" in cli(*study, "group", *QUICK_OPTIONS)[1]
    bids, out = tmp_path / "bids", tmp_path / "out"
    for subject in ("sub-01", "sub-02"):
        for source, target in zip(study, (bids, out), strict=True):
            shutil.copytree(source / subject, target / subject)
    assert "0 to do" in cli(bids, out, "participant")[1]
    (out / "sub-02/.lock").touch()  # as after a kill just before the lock's release
    assert ("0 to do" in cli(bids, out, "participant")[1], (out / "sub-02/.lock").exists()) == (True, False)
    get_modulated_path(out, "sub-01").unlink()
    assert "1 to do" in cli(bids, out, "participant")[1]
    assert read_map_bytes(out, "sub-01") == read_map_bytes(study[1], "sub-01")

    scan = bids / "sub-01/anat/sub-01_T1w.nii.gz"
    scan.symlink_to(scan.rename(tmp_path / "annexed.nii.gz"))
    (tmp_path / "annexed.nii.gz").rename(tmp_path / "dropped")
    assert "datalad get" in cli(bids, out, "participant")[1]
    (tmp_path / "dropped").rename(tmp_path / "annexed.nii.gz")
    assert "0 to do" in cli(bids, out, "participant")[1]

    blank = nib.Nifti1Image(np.zeros((90, 90, 90), "u1"), np.diag([2, 2, 2, 1]))
    nib.save(blank, bids / "sub-02/anat/sub-02_T1w.nii.gz")
    status, console_output = cli(bids, out, "participant")
    assert (status, "1 to do" in console_output, get_modulated_path(out, "sub-02").exists()) == (1, True, False)


def test_runs_are_averaged_and_their_transforms_saved(study, cli, tmp_path):
    scan = nib.load(study[0] / "sub-01/anat/sub-01_T1w.nii.gz")
    anat = tmp_path / "bids/sub-a/ses-1/anat"
    anat.mkdir(parents=True)
    for run, shift in ((1, [0, 0, 0]), (2, [5, -3, 8])):
        moved = nib.Nifti1Image(scan.dataobj, from_matvec(np.eye(3), shift) @ scan.affine)
        nib.save(moved, anat / f"sub-a_ses-1_acq-x_run-{run}_T1w.nii.gz")
    assert cli(tmp_path / "bids", tmp_path / "out", "participant")[0] == 0
    text = (tmp_path / "out/sub-a/ses-1/anat/sub-a_ses-1_acq-x_run-2_from-orig_to-T1w_mode-image_xfm.txt").read_text()
    parameters = np.array(text.splitlines()[3].split()[1:], float)
    np.testing.assert_allclose(parameters, [*np.eye(3).ravel(), -5, 3, 8], atol=0.05)
    sidecar_content = json.loads((tmp_path / "out/sub-a/ses-1/sub-a_ses-1_preprocessing.json").read_text())
    assert sidecar_content["measures"]["gm_ml"] == pytest.approx(read_tsv(study[1] / "volumes.tsv").gm_ml[0], rel=0.01)


def test_the_example_embeds_the_anatomical_workflow(study, tmp_path, request):
    script = request.config.rootpath / "workflows" / "embed_anatomical.py"
    subprocess.run([sys.executable, script, study[0] / "sub-01/anat/sub-01_T1w.nii.gz", tmp_path], check=True)
    actual = nib.load(get_modulated_path(study[1], "sub-01")).get_fdata()
    np.testing.assert_allclose(nib.load(next(tmp_path.glob("maps/*.nii.gz"))).get_fdata(), actual, atol=0.02)


def test_group_analyses_every_session_as_a_repeated_measure(study, cli, tmp_path):
    """Each subject's second session is another simulated head, so that the values are those of `study`."""
    bids, out = tmp_path / "bids", tmp_path / "out"
    for number in range(1, 8):
        subject, session = f"sub-{(number + 1) // 2}", f"ses-{2 - number % 2}"
        link = bids / subject / session / f"anat/{subject}_{session}_T1w.nii.gz"
        link.parent.mkdir(parents=True)
        link.symlink_to(study[0] / f"sub-{number:02}/anat/sub-{number:02}_T1w.nii.gz")
        (bids / subject / f"{subject}_sessions.tsv").write_text("session_id\tyears\nses-2\t1.5\nses-1\t0\n")
    (bids / "participants.tsv").write_text("participant_id\tage\n" + "".join(f"sub-{n}\t4{n}\n" for n in range(1, 5)))
    options = "--formula", "years", "--name", "change", "--no-tiv", "--regions", "Insula_L"
    assert "--subject participant_id" in cli(bids, out, "group", *options)[1]
    assert cli(bids, out, "group", *options, "--subject", "participant_id")[0] == 0
    mask = nib.load(out / "group/change/label-GM_desc-analysis_mask.nii.gz").get_fdata() > 0
    maps = [smooth_img(get_modulated_path(study[1], f"sub-{n:02}"), 8).get_fdata()[mask] for n in range(1, 7)]
    actual = nib.load(out / "group/change/label-GM_contrast-years_stat-t_statmap.nii.gz").get_fdata()[mask]
    np.testing.assert_allclose(actual, stats.ttest_rel(maps[1::2], maps[::2]).statistic, rtol=0.02, atol=0.01)
    assert list(read_tsv(out / "group/change/participants.tsv").session_id) == ["ses-1", "ses-2"] * 3 + ["ses-1"]
