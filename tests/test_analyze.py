"""`analyze` and `predict` on simulated maps and tables."""

import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from conftest import build_two_group_design, read_summary, read_tsv, simulate_maps
from scipy import stats
from sklearn.linear_model import LinearRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from neurosvm.atlas import load_tissue_template
from neurosvm.dataset.prepared import load_prepared_study
from neurosvm.images import downsample
from neurosvm.learn.folds import CrossValidation
from neurosvm.learn.validation import generate_label_permutations
from neurosvm.settings import Analysis, Prepared
from neurosvm.vbm.design import Variable

FEATURES = ["vol_a", "vol_b", "vol_c"]


def simulate_participants(count=30, seed=0):
    rng = np.random.default_rng(seed)
    is_patient = np.arange(count) % 2
    age = rng.normal(50, 9, count).round(1)
    volumes = rng.normal(size=(3, count)) + [[-2.5], [0], [0]] * is_patient + 0.05 * age
    columns = {
        "participant_id": [f"sub-{index + 1}" for index in range(count)],
        "group": np.where(is_patient, "patient", "control"),
    }
    columns |= {"age": age, "site": np.array(["x", "y", "z"])[np.arange(count) % 3]}
    return pd.DataFrame(columns | dict(zip(FEATURES, (volumes * [[100], [1], [0.01]]).round(5), strict=True)))


def compute_reference_decisions(train, test, build_confounds):
    fit = LinearRegression().fit(build_confounds(train), train[FEATURES])
    adjusted = [rows[FEATURES] - fit.predict(build_confounds(rows)) for rows in (train, test)]
    scaler = StandardScaler().fit(adjusted[0])
    train_features, test_features = (scaler.transform(rows) / np.sqrt(len(FEATURES)) for rows in adjusted)
    estimator = SVC(kernel="linear", class_weight="balanced", tol=1e-7).fit(train_features, train.group == "patient")
    return estimator.decision_function(test_features)


@pytest.fixture
def table(tmp_path):
    simulate_participants().to_csv(tmp_path / "subjects.csv", index=False)
    return tmp_path / "subjects.csv"


@pytest.fixture
def analyze(cli, table, tmp_path):
    def run(*options, source=table):
        return cli("analyze", source, tmp_path / "out", "--target", "group", "--permutations", 19, *options)

    return run


@pytest.mark.parametrize("target", ["group", "age"])
def test_the_estimate_of_a_target_is_the_least_squares_coefficient(target, cli, tmp_path):
    rows = simulate_participants()
    rows.to_csv(tmp_path / "table.csv", index=False)
    options = "--features", "vol_a", "--covariates", "site", "--equal-variance", "--no-models", "--permutations", 39
    assert cli("analyze", tmp_path / "table.csv", tmp_path, "--target", target, *options)[0] == 0
    (actual,) = read_tsv(tmp_path / "group" / target / "features.tsv").itertuples()
    predictor = rows.age if target == "age" else rows.group == "patient"
    regressors = np.c_[predictor, pd.get_dummies(rows.site)].astype(float)
    coefficients, (sum_of_squares,), *_ = np.linalg.lstsq(regressors, rows.vol_a)
    df = len(rows) - regressors.shape[1]
    margin = stats.t.ppf(0.975, df) * np.sqrt(sum_of_squares / df * np.linalg.inv(regressors.T @ regressors)[0, 0])
    expected = coefficients[0] + np.array([0, -margin, margin])
    np.testing.assert_allclose([actual.estimate, actual.ci_low, actual.ci_high], expected, rtol=1e-3)


def save_maps(directory, extension=".nii", affine=None):
    data, space = simulate_maps(np.random.default_rng(0), 30)
    data[1::2, :300] -= 0.1
    directory.mkdir()
    for index, row in enumerate(data, 1):
        nib.save(
            nib.Nifti1Image(row.reshape(space.grid.shape), space.affine if affine is None else affine),
            directory / f"mwp1sub-{index}_T1w{extension}",
        )
    return data.T.reshape(*space.grid.shape, -1), space.affine


def test_a_table_and_its_saved_model_equal_a_scikit_learn_pipeline(analyze, cli, tmp_path):
    assert analyze("--features", "VOL_*", "--covariates", "age^2", "--site", "site", "--cv", "plain-loo")[0] == 0
    rows, directory = simulate_participants(), tmp_path / "out/group/group"

    def build_confounds(rows):
        return np.c_[rows.age, rows.age**2, rows.site.to_numpy()[:, None] == ["x", "y", "z"]]

    actual = read_tsv(directory / "predictions.tsv").query("model == 'table'").set_index("participant_id").decision
    expected = [compute_reference_decisions(rows.drop(index=i), rows.loc[[i]], build_confounds)[0] for i in rows.index]
    np.testing.assert_allclose(actual[rows.participant_id], expected, atol=1e-3)
    assert read_tsv(directory / "regions.tsv").region[0] == "vol_a"
    assert set(read_summary(directory)["models"]["table"]["sites"]) == {"x", "y", "z"}

    new = simulate_participants(40, seed=1).assign(site=["x", "elsewhere"] * 20)
    new.to_csv(tmp_path / "new.csv", index=False)
    assert cli("predict", directory / "models/table", tmp_path / "new.csv", tmp_path / "new")[0] == 0
    np.testing.assert_allclose(
        read_tsv(tmp_path / "new/predictions.tsv").decision,
        compute_reference_decisions(rows, new, build_confounds),
        atol=1e-3,
    )
    assert len(read_summary(tmp_path / "new")["in_training"]) == 30
    assert read_summary(tmp_path / "new")["models"]["table"]["cases"] == 5
    assert cli("predict", directory / "models/covariates", tmp_path / "new.csv", tmp_path / "new")[0] == 0

    new.drop(columns="vol_b").to_csv(tmp_path / "new.csv", index=False)
    assert "no column 'vol_b'" in cli("predict", directory / "models/table", tmp_path / "new.csv", tmp_path / "new")[1]


def test_every_image_format_and_a_4d_image_give_one_result(analyze, cli, tmp_path):
    results = []
    for extension in (".nii.gz", ".img", ".mgz"):
        series, affine = save_maps(tmp_path / extension[1:], extension)
        assert analyze("--images", tmp_path / extension[1:] / "mwp1{participant_id}*", "--fwhm", 3)[0] == 0
        results.append((tmp_path / "out/group/group/predictions.tsv").read_text())
    nib.save(nib.Nifti1Image(series, affine), tmp_path / "all.nii")
    assert analyze("--images", tmp_path / "all.nii", "--fwhm", 3)[0] == 0
    assert set(results) == {(tmp_path / "out/group/group/predictions.tsv").read_text()}

    summary = read_summary(tmp_path / "out/group/group")
    assert summary["models"]["whole-brain"]["balanced_accuracy"] > 0.9
    assert "not taken to be in MNI space" in summary["warnings"][0]
    assert read_tsv(tmp_path / "out/group/group/clusters.tsv").regions.isna().all()
    model = tmp_path / "out/group/group/models/vbm-mask"
    shutil.copy(tmp_path / "mgz/mwp1sub-2_T1w.mgz", tmp_path / "renamed.mgz")
    assert cli("predict", model, tmp_path / "renamed.mgz", tmp_path / "new")[0] == 0
    assert read_tsv(tmp_path / "new/predictions.tsv")[["predicted", "in_training"]].values.tolist() == [
        ["patient", "yes"]
    ]


def test_mni_maps_keep_their_grid_and_get_labels_of_the_correct_hemisphere(analyze, tmp_path):
    template, rng = load_tissue_template(), np.random.default_rng(0)
    gm = downsample(template.with_data(template.data[0]), template.grid.with_spacing(5))
    hippocampus = (
        np.linalg.norm(gm.grid.get_coordinates(gm.data >= 0) - [28, -20, -14], axis=1).reshape(gm.grid.shape) < 8
    )
    series = gm.data[..., None] * (
        rng.normal(1, 0.05, (*gm.grid.shape, 30)) - 0.3 * hippocampus[..., None] * (np.arange(30) % 2)
    )
    series[:, :, 18, 0] = np.nan
    nib.save(nib.as_closest_canonical(nib.Nifti1Image(series, gm.affine)), tmp_path / "maps.nii")
    assert analyze("--images", tmp_path / "maps.nii", "--fwhm", 0)[0] == 0
    directory = tmp_path / "out/group/group"
    assert read_tsv(directory / "clusters.tsv").regions[0].startswith("Hippocampus_R")
    t = nib.load(directory / "label-GM_stat-t_statmap.nii.gz")
    assert t.shape == gm.grid.shape
    assert t.get_fdata()[:, :, 17].any()
    assert not t.get_fdata()[:, :, 18].any()

    nib.save(nib.Nifti1Image(hippocampus.astype("u1") * 7, gm.affine), tmp_path / "mine.nii.gz")
    (tmp_path / "mine.tsv").write_text("index\tname\n7\tMy blob\n")
    assert analyze("--images", tmp_path / "maps.nii", "--atlas", tmp_path / "mine.nii.gz")[0] == 0
    assert read_tsv(directory / "regions.tsv").region[0] == "My blob"


def test_invalid_map_errors_name_the_file_or_row(analyze, tmp_path):
    maps = tmp_path / "maps"
    series, affine = save_maps(maps)
    pattern = maps / "mwp1{participant_id}*.nii"
    nib.save(nib.Nifti1Image(series[..., :29], affine), tmp_path / "short.nii")
    assert "short.nii has 29 volume(s)" in analyze("--images", tmp_path / "short.nii")[1]
    assert "no file matches" in analyze("--images", tmp_path / "{participant_id}.nii")[1]
    sub_5_path = maps / "mwp1sub-5_T1w.nii"
    sub_5_path.unlink()
    assert analyze("--images", pattern)[0] == 0
    summary = read_summary(tmp_path / "out/group/group")
    assert summary["excluded"] == [{"participant_id": "sub-5", "reason": "no file matches --images"}]

    nib.save(nib.Nifti1Image(series[..., 4], affine * [-1, 1, 1, 1]), sub_5_path)
    assert "mwp1sub-5_T1w.nii is not on the grid" in analyze("--images", pattern)[1]
    shutil.copy(maps / "mwp1sub-6_T1w.nii", sub_5_path)
    assert "sub-5 and sub-6 have identical maps" in analyze("--images", pattern)[1]
    sub_5_path.unlink()
    sub_5_path.symlink_to(maps / "mwp1sub-6_T1w.nii")
    assert "is the image of two rows" in analyze("--images", pattern)[1]
    shutil.copy(sub_5_path, maps / "mwp1sub-1_copy.nii")
    assert "more than one file for sub-1" in analyze("--images", pattern)[1]
    assert read_summary(tmp_path / "out/group/group") == summary
    assert [path.name for path in (tmp_path / "out/group").iterdir()] == ["group"]


def test_invalid_table_errors_name_the_row_or_column(analyze, table, tmp_path):
    assert "the target 'group' is among the features" in analyze("--features", "*")[1]
    rows = simulate_participants().astype({"vol_a": object})
    rows.loc[3, "vol_a"], rows.loc[4, "age"] = "failed", np.nan
    rows.to_csv(table, index=False)
    assert "line 5: 'failed' in column 'vol_a'" in analyze()[1]
    assert analyze("--features", "vol_b", "--covariates", "age")[0] == 0
    assert read_summary(tmp_path / "out/group/group")["excluded"] == [
        {"participant_id": "sub-5", "reason": "no value for age"}
    ]
    pd.concat([simulate_participants(), simulate_participants(seed=1).assign(site="w")]).to_csv(table, index=False)
    assert "The 60 rows have 30 values of participant_id" in analyze()[1]
    assert "both sides of a split" in analyze("--cv-group", "site")[1]
    assert analyze("--cv-group", "participant_id")[0] == 0


def test_columns_that_leak_the_target_are_not_features(analyze, table, tmp_path):
    rows = simulate_participants().sort_values("group").reset_index(drop=True).drop(columns="participant_id")
    rows.assign(order=range(5, 35)).to_csv(table)
    assert "4 feature(s): age, vol_a, vol_b, vol_c" in analyze()[1]
    assert "--exclude needs identifiers" in analyze("--exclude", 7)[1]
    rows.assign(dx=(rows.group == "patient") * 1).to_csv(table, index=False)
    assert "among the features, as 'dx'" in analyze()[1]

    rows.insert(0, "Subject", np.arange(30) * 7 + 100)
    rows.to_csv(table, index=False)
    assert "4 feature(s)" in analyze("--exclude", 107)[1]
    assert read_summary(tmp_path / "out/group/group")["excluded"][0]["participant_id"] == "107"


def test_a_target_that_varies_within_few_cv_groups_is_rejected(analyze, table):
    rows = simulate_participants().sort_values("group")
    rows.assign(family=np.arange(30) // 2).to_csv(table, index=False)
    assert "varies within only 1 of the 15" in analyze("--cv-group", "family")[1]
    repeated = simulate_participants(seed=1).assign(site="w")
    repeated.loc[0, "group"] = "patient"
    pd.concat([simulate_participants(), repeated]).to_csv(table, index=False)
    assert "both sides of a split" in analyze("--cv-group", "site")[1]


def test_a_confound_with_one_censored_value_is_reported(analyze, table):
    rows = simulate_participants()
    rows["age"] = (rows.age + 30 * (rows.group == "patient")).astype(object)
    rows.loc[1, "age"] = "89+"
    rows.to_csv(table, index=False)
    assert "The groups differ in age" in analyze("--features", "vol_a")[1]


def test_a_directory_without_a_summary_is_not_replaced(analyze, tmp_path):
    directory = tmp_path / "out/group/group"
    directory.mkdir(parents=True)
    (directory / "report.html").write_text("someone else's")
    assert "not an analysis" in analyze()[1]


def test_a_wildcard_does_not_extend_a_numeric_identifier(analyze, table, tmp_path):
    maps = tmp_path / "maps"
    series, affine = save_maps(maps)
    (maps / "mwp1sub-1_T1w.nii").unlink()
    simulate_participants().assign(participant_id=range(1, 31)).to_csv(table, index=False)
    assert "29 included" in analyze("--images", maps / "mwp1s*{participant_id}_*.nii")[1]
    series[:10, ..., 0] = np.nan
    nib.save(nib.Nifti1Image(series[..., 0], affine), maps / "mwp1sub-1_T1w.nii")
    assert "the map of 1 is NaN in 71%" in analyze("--images", maps / "mwp1{participant_id}*.nii")[1]


def test_labels_are_escaped_in_html_and_tsv(analyze, table, tmp_path):
    markup_labels = {"patient": "<script>$x^$</script>", "control": "=1+1"}
    simulate_participants().replace({"group": markup_labels}).to_csv(table, index=False)
    assert analyze()[0] == 0
    assert "<script>$" not in (tmp_path / "out/group/group/report.html").read_text()
    assert "\t=1+1" not in (tmp_path / "out/group/group/predictions.tsv").read_text()


def test_the_count_of_distinct_permutations_is_reported(analyze, table):
    simulate_participants(6).to_csv(table, index=False)
    assert "Only 20 distinct label permutations exist" in analyze("--permutations", 1000)[1]


def test_trials_are_permuted_in_blocks_within_runs(tmp_path):
    series, affine = save_maps(tmp_path / "maps")
    nib.save(nib.Nifti1Image(series, affine), tmp_path / "bold.nii")
    pd.DataFrame({"kind": list("aaabbb") * 5, "run": np.arange(30) // 6}).to_csv(tmp_path / "t.csv", index=False)
    study = load_prepared_study(
        tmp_path / "t.csv", Prepared(images=str(tmp_path / "bold.nii")), Analysis(target="kind", cv_group="run")
    )
    design = study.cohort.design
    permuted = design.target.values[design.first_rows][generate_label_permutations(design, 100, 0).orders][
        :, design.units
    ]
    assert len(permuted) == 2**5 - 1
    assert {tuple(run) for run in permuted.reshape(-1, 6)} == {(0, 0, 0, 1, 1, 1), (1, 1, 1, 0, 0, 0)}


def test_several_groups_get_weights_for_each_pair(cli, table, tmp_path):
    rows = simulate_participants(45).assign(kind=lambda rows: np.arange(45) % 3 + 1)
    rows.assign(vol_b=rows.vol_b + 5 * (rows.kind == 2), vol_c=rows.vol_c + 0.05 * (rows.kind == 3)).to_csv(
        table, index=False
    )
    command = "analyze", table, tmp_path, "--target", "kind", "--features", "vol_*", "--permutations", 19
    assert "--groups, CASE first; or, if they are quantities and not codes, give --machine" in cli(*command)[1]
    assert cli(*command, "--groups", 1, 2, 3, "--probability")[0] == 0
    directory = tmp_path / "group/kind"
    summary = read_summary(directory)
    assert (summary["vbm"]["table"]["test"], summary["models"]["table"]["p_value"]) == ("Welch's F", 0.05)
    first = read_tsv(directory / "regions.tsv").query("rank == 1").set_index("contrast")
    assert first.loc[["1 against 2", "1 against 3"], ["region", "speaks_for"]].values.tolist() == [
        ["vol_b", 2],
        ["vol_c", 3],
    ]
    assert cli("predict", directory / "models/table", table, tmp_path / "again")[0] == 0
    repeated = read_tsv(tmp_path / "again/predictions.tsv")
    assert (repeated.predicted == repeated.true).mean() > 0.9
    assert (repeated.filter(like="probability_").idxmax(axis=1).str[-1].astype(int) == repeated.true).mean() > 0.9


def test_a_numeric_target_is_regressed_and_its_hyperplane_is_in_its_own_units(cli, table, tmp_path):
    rows = simulate_participants(60).assign(
        score=lambda rows: 10 + 0.05 * rows.vol_a - 300 * rows.vol_c + 0.2 * rows.age
    )
    rows[:40].to_csv(table, index=False)
    options = "--features", *FEATURES, "age", "--permutations", 19, "--C", 10, "--epsilon", 0.001
    assert cli("analyze", table, tmp_path, "--target", "score", *options)[0] == 0
    directory = tmp_path / "group/score"
    assert read_summary(directory)["models"]["table"]["r"] > 0.99
    np.testing.assert_allclose(
        read_tsv(directory / "hyperplane.tsv").weight, [10, 0.05, 0, -300, 0.2], rtol=0.01, atol=0.01
    )
    importance = read_tsv(directory / "features.tsv").set_index("feature").drop_one_importance
    assert (importance.idxmax(), importance.idxmin()) == ("vol_a", "vol_b")
    rows[40:].to_csv(table, index=False)
    assert cli("predict", directory / "models/table", table, tmp_path / "new")[0] == 0
    assert read_summary(tmp_path / "new")["models"]["table"]["mae"] < 0.05


def test_pipelines_are_compared_on_the_same_folds_and_the_recipe_repeats_them(analyze, cli, table, tmp_path):
    save_maps(tmp_path / "maps")
    compared = "name=same", "select=cat cut=top cut-level=50 reduce=pca kernel=rbf C=1,10"
    assert analyze("--images", "maps/mwp1{participant_id}_T1w.nii", "--fwhm", 0, "--compare", *compared)[0] == 0
    directory = tmp_path / "out/group/group"
    decisions = read_tsv(directory / "predictions.tsv").pivot(
        index="participant_id", columns="model", values="decision"
    )
    assert decisions["same"].equals(decisions["whole-brain"])
    pipeline_name = read_tsv(directory / "models.tsv").model.iloc[-1]
    assert set(read_tsv(directory / "choices.tsv").model) == {pipeline_name} - set(
        read_tsv(directory / "regions.tsv").model
    )
    (selection,) = directory.glob("*model-cat*")  # and no weights, because the kernel is not linear
    assert nib.load(selection).get_fdata().ravel()[:300].sum() > 45
    assert cli("analyze", table, tmp_path / "again", "--config", directory / "recipe.toml")[0] == 0
    assert read_summary(tmp_path / "again/group/group")["models"] == read_summary(directory)["models"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--C", "inf", "--features", "vol_b"], "table: the classes overlap"),
        (["--machine", "nu-svr"], "predicts a number"),
        (
            ["--C", *range(1, 31), "--gamma", *range(1, 31), "--kernel", "rbf", "--permutations", 100_000],
            "the limit is",
        ),
        (["--compare", "kernel=rbf C=much"], "--compare 'kernel=rbf C=much'"),
        (["--class-weight", "ill=2"], "for control, patient"),
    ],
)
def test_a_model_that_cannot_be_fitted_leaves_no_result(options, message, analyze, tmp_path):
    status, console_output = analyze(*options)
    assert (status, message in console_output, list(tmp_path.glob("out/group/*"))) == (2, True, [])


def test_logo_holds_out_one_group_and_scores_each_site_separately(analyze, table, tmp_path):
    families = build_two_group_design(np.arange(12) // 6, cv_group=Variable.from_labels("family", np.arange(12) // 2))
    scheme = CrossValidation.from_settings(families, Analysis(target="group", cv="logo", cv_group="family"))
    assert scheme.split(families.target.values, np.random.default_rng(0)).test.sum(axis=1).tolist() == [2] * 6

    # No effect within a site, and the site's offset is negatively correlated with its fraction of patients.
    rng, sites = np.random.default_rng(0), np.repeat(np.arange(4), 20)
    is_patient = np.arange(80) % 20 < np.array([4, 16, 4, 16])[sites]
    volume = np.array([0, 10, 20, 30])[sites] + rng.normal(size=80)
    rows = simulate_participants(80).assign(site=sites, group=np.where(is_patient, "patient", "control"), vol_a=volume)
    rows.to_csv(table, index=False)
    assert analyze("--features", "vol_a", "--cv", "logo", "--cv-group", "site")[0] == 0
    actual = read_tsv(tmp_path / "out/group/group/predictions.tsv").merge(rows)
    by_site = [custom for _, custom in actual.groupby("site")]
    model = read_summary(tmp_path / "out/group/group")["models"]["table"]
    assert abs(balanced_accuracy_score(actual.true, actual.predicted) - 0.5) > 0.1
    assert model["balanced_accuracy"] == pytest.approx(
        np.mean([balanced_accuracy_score(s.true, s.predicted) for s in by_site])
    )
    assert model["auc"] == pytest.approx(np.mean([roc_auc_score(s.true == "patient", s.decision) for s in by_site]))


def test_the_methods_paragraph_describes_the_settings(analyze, table, tmp_path):
    simulate_participants().assign(participant_id=np.arange(30) // 2 + 100).to_csv(table, index=False)
    assert analyze("--cv-group", "participant_id", "--cv", "kfold", "--machine", "nu-svc")[0] == 0
    page = (tmp_path / "out/group/group/report.html").read_text()
    expected = "paired within each participant_id", "d_z", "LIBSVM", "Not adjusted for total intracranial volume"
    assert ([text for text in expected if text not in page], "stratified" in page) == ([], False)
