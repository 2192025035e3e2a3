"""Formulas, contrasts, filters and repeated measures through the commands, on simulated tables and maps."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from conftest import read_summary, read_tsv, simulate_maps
from hypothesis import given, strategies
from scipy import stats
from scipy.spatial.distance import pdist

from neurosvm.dataset.prepared import load_prepared_study
from neurosvm.dataset.row_filter import apply_filter
from neurosvm.dataset.samples import SampleTable
from neurosvm.dataset.tables import Table
from neurosvm.errors import InputError
from neurosvm.images import Volume
from neurosvm.report.brain_figures import BrainMap, plot_brain_map
from neurosvm.settings import Analysis, Prepared


def simulate_cross_section(row_count=48):
    """The left hippocampus falls with age in patients only."""
    rng = np.random.default_rng(0)
    index = np.arange(row_count)
    table = pd.DataFrame({"participant_id": [f"sub-{number:02}" for number in index + 1]})
    table["group"] = np.where(index % 2, "patient", "control")
    table["age"] = rng.permutation(np.linspace(20, 80, row_count)).round(1)
    table["scan site"] = np.array(list("ABC"))[index % 3]
    table["eTIV"] = rng.normal(1500, 100, row_count).round()
    table["Left-Hippocampus"] = rng.normal(4000, 150, row_count) - 15 * (table.age - 50) * (index % 2)
    table["Right-Hippocampus"] = rng.normal(4000, 150, row_count) + 500 * (index % 3 == 2)
    return table


def simulate_sessions():
    """Patients lose left hippocampal volume between two sessions. TIV is measured again, with error."""
    rng = np.random.default_rng(0)
    table = pd.concat([simulate_cross_section(24).assign(time=time) for time in ("pre", "post")], ignore_index=True)
    table["eTIV"] += rng.normal(0, 5, 48)
    table[["Left-Hippocampus", "Right-Hippocampus"]] += rng.normal(0, 30, (48, 2))
    table["Left-Hippocampus"] -= 100 * ((table.group == "patient") & (table.time == "post"))
    return table


@pytest.fixture
def analyze(cli, tmp_path):
    def run(table, *options):
        table.to_csv(tmp_path / "table.csv", index=False)
        fixed_options = ["--name", "result"] + ([] if "--permutations" in options else ["--permutations", 99])
        return cli("analyze", tmp_path / "table.csv", tmp_path, *fixed_options, *options)

    return run


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "group/result"


def test_an_interaction_in_a_subgroup_equals_statsmodels_and_its_recipe_repeats_it(analyze, directory, cli, tmp_path):
    table = simulate_cross_section()
    options = "--formula", "Group * age + `scan site`", "--where", "age < 75 and `scan site` != 'c'", "--equal-variance"
    assert analyze(table, *options, "--contrast", "age:group", "size=tiv")[0] == 0
    kept = table[(table.age < 75) & (table["scan site"] != "C")]
    fit = smf.ols("Q('Left-Hippocampus') ~ group * age + Q('scan site') + eTIV", kept).fit()
    rows = read_tsv(directory / "features.tsv").set_index(["feature", "contrast"]).loc["Left-Hippocampus"]
    np.testing.assert_allclose(rows.t, fit.tvalues[["group[T.patient]:age", "eTIV"]], rtol=1e-4)
    intervals = fit.conf_int().loc[["group[T.patient]:age", "eTIV"]]
    np.testing.assert_allclose(rows[["ci_low", "ci_high"]], intervals, rtol=1e-3)
    assert list(rows.df) == pytest.approx([fit.df_resid] * 2)
    assert (rows.direction["group:age"], rows.p_fwe["group:age"]) == ("slope of age: patient < control", 0.02)

    summary = read_summary(directory)
    assert (summary["n"], len(summary["excluded"]), summary["models"]) == (len(kept), 48 - len(kept), {})
    matrix = read_tsv(directory / "design_matrix.tsv")
    assert list(matrix)[:4] == ["participant_id", "intercept", "group[patient]", "age"]
    np.testing.assert_allclose(matrix.age, kept.age - kept.age.mean(), atol=1e-4)
    assert {"design_matrix.svg", "effects_table_groupage.svg"} <= {path.name for path in directory.glob("figures/*")}
    assert cli("analyze", tmp_path / "table.csv", tmp_path / "again", "--config", directory / "recipe.toml")[0] == 0
    assert read_summary(tmp_path / "again/group/result")["contrasts"] == summary["contrasts"]


def test_a_target_with_a_formula_gives_the_models_and_the_test_of_its_covariates(analyze, directory):
    table = simulate_cross_section()
    outputs = []
    for options in (["--covariates", "age"], ["--formula", "group + age"]):
        assert analyze(table, "--target", "group", *options)[0] == 0
        features = read_tsv(directory / "features.tsv")[["feature", "t", "p_fwe"]]
        outputs.append((features, read_tsv(directory / "predictions.tsv")))
    for actual, expected in zip(*outputs, strict=True):
        pd.testing.assert_frame_equal(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    "options", [["--formula", "time"], ["--target", "time", "--groups", "post", "pre"]], ids=["formula", "target"]
)
def test_a_repeated_identifier_gives_the_paired_t_test(options, analyze, directory):
    table = simulate_sessions()
    assert analyze(table.sample(frac=1, random_state=0), *options, "--features", "*-Hippocampus")[0] == 0
    expected = stats.ttest_rel(table["Left-Hippocampus"][24:], table["Left-Hippocampus"][:24])
    row = read_tsv(directory / "features.tsv").set_index("feature").loc["Left-Hippocampus"]
    assert (row.t, row.p_uncorrected) == pytest.approx(tuple(expected), rel=1e-3)
    assert read_summary(directory)["subjects"] == 24


@pytest.mark.parametrize("has_scan_ids", [False, True])
def test_a_repeated_identifier_in_any_column_is_the_subject(has_scan_ids, analyze, directory):
    table = pd.concat([simulate_sessions(), simulate_sessions()[:24].assign(time="late")], ignore_index=True)
    table["RID"] = table.pop("participant_id")
    if has_scan_ids:
        table.insert(0, "scan", table.RID + table.time)
    assert analyze(table, "--target", "group", "--features", "*-Hippocampus", "--permutations", 0)[0] == 0
    summary = read_summary(directory)
    assert (summary["subjects"], summary["settings"]["cv_group"]) == (24, "RID")


def test_a_target_joins_the_formula_and_two_numeric_codes_name_the_direction(analyze, directory):
    table = simulate_cross_section().assign(code=lambda rows: 1 + (rows.group == "patient"))
    options = "--target", "scan site", "--no-models", "--formula", "code * age", "--features", "Left-*"
    assert analyze(table, *options, "--contrast", "code:age", "`scan site`")[0] == 0
    rows = read_tsv(directory / "features.tsv").set_index("contrast")
    assert rows.direction["code:age"] == "slope of age: code 2 < code 1"
    assert list(rows.filter(like="auc").dropna().index) == ["scan site"]


def test_group_by_time_is_found_with_missing_sessions_and_another_subject_column(analyze, directory):
    table = simulate_sessions()[:-5].rename(columns={"participant_id": "code"})
    table.insert(0, "participant_id", table.code + table.time)
    options = "--formula", "group * time", "--subject", "code", "--features", "*-Hippocampus", "--permutations", 199
    assert analyze(table, *options)[0] == 0
    rows = read_tsv(directory / "features.tsv").query("p_fwe < 0.05").set_index("contrast")
    assert rows.direction["group:time"] == "post minus pre: patient < control"
    assert set(rows.feature) == {"Left-Hippocampus"}
    assert "sign flips of each subject" in (directory / "report.html").read_text()


def test_three_groups_get_pairwise_follow_ups(analyze, directory):
    table = simulate_cross_section()
    options = "--target", "scan site", "--groups", "C", "B", "A", "--features", "*-Hippocampus", "--no-models"
    assert analyze(table, *options, "--no-tiv", "--permutations", 199)[0] == 0
    assert list(read_tsv(directory / "features.tsv").feature) == ["Right-Hippocampus", "Left-Hippocampus"]
    pairs = read_tsv(directory / "pairwise.tsv").query("p_fwe < 0.05")
    assert list(pairs.direction) == ["C > A", "C > B"]
    values = table.groupby("scan site")["Right-Hippocampus"].apply(list)
    assert pairs.t.iloc[0] == pytest.approx(stats.ttest_ind(values.C, values.A, equal_var=False).statistic, rel=1e-4)
    assert not (directory / "predictions.tsv").exists()


def test_maps_get_contrast_files_peaks_and_cluster_means(analyze, directory, tmp_path):
    table = simulate_cross_section()
    data, space = simulate_maps(np.random.default_rng(0), 48)
    series = data.T.reshape(*space.grid.shape, -1)
    series[2:12, 3:9, 3:8] -= (0.005 * (table.age - 50) * (table.group == "patient")).to_numpy()
    nib.save(nib.Nifti1Image(series, space.affine), tmp_path / "maps.nii")
    options = "--images", tmp_path / "maps.nii", "--fwhm", 0, "--formula", "group * age + `scan site`"
    options += "--contrast", "group:age", "`scan site`", "--permutations", 299, "--cluster-threshold", 0.01
    assert analyze(table, *options)[0] == 0

    clusters = read_tsv(directory / "clusters.tsv")
    (cluster,) = clusters[clusters.significant].itertuples()
    assert (cluster.contrast, cluster.t, cluster.direction[-17:]) == ("group:age", cluster.peak_t, "patient < control")
    assert clusters.query("contrast == 'scan site'").F.notna().all()
    labels, p_values = (
        nib.load(directory / f"label-GM_contrast-groupage_{suffix}.nii.gz").get_fdata()
        for suffix in ("desc-clusters_dseg", "stat-p_statmap")
    )
    np.testing.assert_array_equal(labels > 0, p_values < 0.01)
    assert (directory / "label-GM_contrast-scansite_stat-F_statmap.nii.gz").exists()
    means = read_tsv(directory / "cluster_means.tsv")
    np.testing.assert_allclose(means.GM_groupage_cluster1, series[labels == 1].mean(axis=0), rtol=1e-5)
    peaks = read_tsv(directory / "peaks.tsv").query("contrast == 'group:age'")
    assert (peaks.t.iloc[0], peaks.x.iloc[0]) == (cluster.peak_t, cluster.peak_x)
    assert (peaks.cluster == 1).sum() > 1
    assert pdist(peaks[["x", "y", "z"]]).min() >= 8
    assert f"slice {round(cluster.peak_z / 2)}" in list_slice_titles(directory)


def list_slice_titles(directory):
    volume = Volume.from_image(nib.load(directory / "label-GM_contrast-groupage_stat-t_statmap.nii.gz"))
    peak = tuple(read_tsv(directory / "peaks.tsv").loc[0, ["x", "y", "z"]])
    figure = plot_brain_map(BrainMap(volume, "t", False, volume.with_data(volume.data < -3), (peak,)))
    assert figure.axes[-1].get_ylim()[1] == pytest.approx(np.abs(volume.data).max())
    return [text.get_text() for text in figure.axes[0].texts]


def test_no_vbm_and_no_models_each_give_half_of_the_analysis(analyze, directory):
    table = simulate_cross_section().drop(columns="age")
    summaries = []
    for options in ([], ["--no-vbm"], ["--no-models"]):
        assert analyze(table, "--target", "group", *options)[0] == 0
        summaries.append({key: read_summary(directory)[key] for key in ("vbm", "models")})
    whole, without_vbm, without_models = summaries
    assert (without_vbm, without_models) == (whole | {"vbm": {}}, whole | {"models": {}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--formula", "group * agee"], "no column 'agee'"),
        (["--formula", "group + age", "--where", "age > 78"], "(after --where age > 78, 2 rows are left)"),
        (["--formula", "group", "--where", "age > 99"], "every row is excluded: does not match age > 99"),
        (["--formula", "group", "--where", "group != 'patients'"], "'patients', which no row has in 'group'"),
        (["--formula", "group", "--where", "age > 30 & age < 60"], "is not allowed"),
        (["--formula", "age + `Left-Hippocampus`", "--features", "Left-Hippocampus"], "both in the formula and"),
        (["--formula", "group", "--kernel", "rbf"], "--kernel would have no effect"),
        (["--formula", "group", "--groups", "patient", "control"], "--groups would have no effect"),
        (["--formula", "age", "--cluster-threshold", 0.01], "--cluster-threshold would have no effect"),
        (["--formula", "age + group", "--subject", "group"], "identifies repeated measures"),
        (["--target", "group", "--no-vbm", "--formula", "group"], "--formula would have no effect"),
        (["--target", "group", "--no-vbm", "--no-models"], "--no-vbm must be"),
        (["--target", "group", "--covariates", "age", "--contrast", "age", "AGE"], "names 'age' twice"),
    ],
)
def test_an_invalid_design_is_rejected_by_name(options, message, analyze, directory):
    features = [] if "--features" in options else ["--features", "*-Hippocampus"]
    status, console_output = analyze(simulate_cross_section(), *options, *features)
    assert (status, message in console_output, directory.exists()) == (2, True, False), console_output


@pytest.mark.parametrize("key", ["where", "formula", "contrast"])
def test_a_recipe_runs_no_code(key, analyze, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.toml").write_text(f"target = 'group'\n{key} = 'open(chr(120), chr(119))'\n")
    assert analyze(simulate_cross_section().drop(columns="age"), "--config", "recipe.toml")[0] == 2
    assert not (tmp_path / "x").exists()


def select_rows(text):
    columns = {"age": ["20", "40", None, "60.0"], "site": ["A", "b", "B", None], "years": ["20", "1", "2", "-3"]}
    return apply_filter(SampleTable(Table.from_columns("table.csv", columns), list("wxyz"), None), text).ids


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("site != 'B'", "w"),
        ("not site == 'b'", "w"),
        ("site in ('a', 'B') and 20 < age <= 60", "x"),
        ("age >= 40 or site == 'B'", "xyz"),
        ("age not in [20, 60]", "x"),
        ("age == years or years < -1", "wz"),
        ("not (age > 30 and `site` == 'a')", "wxy"),
    ],
)
def test_a_filter_keeps_the_rows_for_which_it_is_known_to_be_true(text, expected):
    assert select_rows(text) == list(expected)


@given(strategies.lists(strategies.sampled_from([*"()[],.`<-1", "==", " in ", " not ", " and ", "age", "site", "'A'"])))
def test_any_text_is_a_filter_or_an_input_error(tokens):
    try:
        assert set(select_rows("".join(tokens))) <= set("wxyz")
    except InputError as error:
        assert "`where`" in str(error) or "table.csv" in str(error)


def test_trials_stay_in_blocks_when_contrasts_are_named(tmp_path):
    data, space = simulate_maps(np.random.default_rng(0), 30)
    nib.save(nib.Nifti1Image(data.T.reshape(*space.grid.shape, -1), space.affine), tmp_path / "bold.nii")
    pd.DataFrame({"kind": list("aaabbb") * 5, "run": np.arange(30) // 6}).to_csv(tmp_path / "t.csv", index=False)
    analysis = Analysis(target="kind", cv_group="run", contrast="kind")
    cohort = load_prepared_study(tmp_path / "t.csv", Prepared(images=str(tmp_path / "bold.nii")), analysis).cohort
    assert (len(cohort.design.first_rows), cohort.glm.subject.name) == (10, "run")
