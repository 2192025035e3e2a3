"""These need NEUROSVM_TEST_DATA."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, read_summary, read_tsv
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from neurosvm.errors import ScanError
from neurosvm.images import Volume, resample
from neurosvm.preprocess.segment import segment


def test_atypical_scans_are_processed_or_rejected(real_data, cli, tmp_path):
    status, console_output = cli(real_data / "hard", tmp_path, "participant")
    assert (status, "sub-cut_T1w.nii.gz: the field of view cuts the brain" in console_output) == (1, True)
    quality = read_tsv(tmp_path / "quality.tsv").set_index("participant_id")
    assert (quality.template_fit[["sub-fine", "sub-rescan"]] > 0.85).all()
    assert len(list(tmp_path.glob("sub-rescan/anat/*_xfm.txt"))) == 2


def test_skull_stripped_oblique_scans_produce_a_report(real_data, cli, tmp_path):
    options = "--target", "group", "--permutations", 19, "--exclude", "04", "05", "55", "56"
    assert cli(real_data / "ds002748", tmp_path, "group", *options)[0] == 0
    summary = read_summary(tmp_path / "group/group")
    assert (summary["groups"], len(summary["excluded"])) == ({"depr": 3, "control": 3}, 66)


@pytest.mark.parametrize(
    ("groups", "min_accuracy"), [("face house", 0.93), ("face house cat shoe bottle chair scissors scrambledpix", 0.55)]
)
def test_haxby_categories_are_decoded(groups, min_accuracy, real_data, cli, tmp_path):
    haxby, recipe = real_data / "haxby", ROOT / "workflows/fmri_trials.toml"
    images = "--images", haxby / "bold.nii.gz", "--mask", haxby / "mask.nii.gz"
    options = "--config", recipe, "--groups", *groups.split(), "--permutations", 3
    assert cli("analyze", haxby / "volumes.tsv", tmp_path, *images, *options)[0] == 0
    assert read_summary(tmp_path / "group/category")["models"]["whole-brain"]["balanced_accuracy"] >= min_accuracy


def test_abide_leave_one_site_out_equals_a_scikit_learn_pipeline(real_data, cli, tmp_path):
    aseg, phenotypes = real_data / "tables/abide_aseg.tsv", real_data / "tables/abide_phenotypes.csv"
    options = ["--target", "DX_GROUP", "--groups", "1", "2", "--cv-group", "SITE_ID", "--permutations", "0"]
    assert cli("analyze", aseg, tmp_path, "--participants", phenotypes, *options)[0] == 0
    volumes = pd.read_csv(aseg, sep="\t", index_col=0)
    tiv = volumes.pop("IntraCranialVol").to_frame()
    participants = pd.read_csv(phenotypes, index_col=0).loc[volumes.index]
    actual = read_tsv(tmp_path / "group/DX_GROUP/predictions.tsv").query("model == 'table'")
    actual = actual.set_index("participant_id").decision
    for site in participants.SITE_ID.unique():
        train = (site != participants.SITE_ID).to_numpy()
        adjusted = volumes - LinearRegression().fit(tiv[train], volumes[train]).predict(tiv)
        values = StandardScaler().fit(adjusted[train]).transform(adjusted)
        values /= np.sqrt((values[train] ** 2).sum(1).mean())
        estimator = SVC(kernel="linear", class_weight="balanced", tol=1e-6).fit(
            values[train], participants.DX_GROUP[train] == 1
        )
        np.testing.assert_allclose(
            actual[volumes.index[~train]], estimator.decision_function(values[~train]), atol=2e-3
        )
    assert read_summary(tmp_path / "group/DX_GROUP")["models"]["table"]["balanced_accuracy"] == pytest.approx(
        0.59, abs=0.03
    )


def test_maps_of_another_pipeline_get_aal_names(real_data, cli, tmp_path):
    options = "--images", "{participant_id}_*.nii.gz", "--target", "sex", "--permutations", 19
    assert cli("analyze", real_data / "aomic-maps/participants.tsv", tmp_path, *options)[0] == 0
    assert read_tsv(tmp_path / "group/sex/regions.tsv").region.nunique() == 117


def test_paired_sessions_give_cohens_d_z(real_data, cli, tmp_path):
    source = real_data / "tables/brain_volumes.csv"
    options = "--target", "session", "--groups", "ses-02", "ses-01", "--cv-group", "participant_id"
    assert cli("analyze", source, tmp_path, *options, "--features", "*_vol", "--permutations", 0)[0] == 0
    wide = (
        pd.read_csv(source).dropna(subset="gm_vol").pivot(index="participant_id", columns="session", values="csf_vol")
    )
    differences = (wide["ses-02"] - wide["ses-01"]).dropna()
    effect_size = read_tsv(tmp_path / "group/session/features.tsv").set_index("feature").effect_size["csf_vol"]
    assert effect_size == pytest.approx(differences.mean() / differences.std(), abs=1e-4)


def test_a_t2_contrast_simulated_from_a_real_head_is_rejected_for_its_contrast(real_data):
    head = Volume.from_image(nib.load(min(real_data.glob("heads/sub-*/anat/*_T1w.nii*"))))
    fractions = resample(segment(head).tissues, head.grid).data
    brain = np.median(head.data[fractions[1] > 0.9]) * np.tensordot([0.9, 0.6, 1.9], fractions, 1)
    with pytest.raises(ScanError, match="not T1-weighted"):
        segment(head.with_data(brain + 0.7 * head.data * (1 - fractions.sum(axis=0))))
