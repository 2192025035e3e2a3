"""Normative models, on simulated tables and maps."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from conftest import read_summary, read_tsv
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from neurosvm.analysis.deviations import build_sample_names
from neurosvm.atlas import load_atlas, load_tissue_template
from neurosvm.images import downsample
from neurosvm.learn.normative.distribution import convert_t_to_z, convert_z_to_t
from neurosvm.learn.normative.scoring import score_rows
from neurosvm.vbm.design import Variable
from neurosvm.vbm.formula import Factor, Formula, ModelTerm, parse_formula
from neurosvm.vbm.normative_design import NormativeDesign


def simulate_table(control_count, patient_count, seed=0):
    rng = np.random.default_rng(seed)
    count = control_count + patient_count
    table = pd.DataFrame({"participant_id": [f"sub-{row:03}" for row in range(count)]})
    table["group"] = ["control"] * control_count + ["patient"] * patient_count
    table["Age"] = rng.uniform(20, 80, count).round(1)
    table["sex"] = np.array(["F", "M"])[np.arange(count) % 2]
    table["tiv"] = rng.normal(1500, 120, count).round()
    for name in ("Left-Hippocampus", "Right-Hippocampus", "Left-Amygdala", "Right-Amygdala"):
        table[name] = rng.normal(2 * table.tiv - 0.4 * (table.Age - 40) ** 2, 100)
    table.loc[table.group == "patient", "Left-Hippocampus"] *= 0.6
    return table


def build_design(formula, variables, is_reference, age=None, site=None, subjects=None):
    subjects = np.arange(len(is_reference)) if subjects is None else subjects
    return NormativeDesign(formula, tuple(variables), age, site, is_reference, subjects)


@pytest.fixture
def analyze(cli, tmp_path):
    def run(table, *options):
        table.to_csv(tmp_path / "table.csv", index=False)
        return cli("analyze", tmp_path / "table.csv", tmp_path, "--target", "group", "--normative", "control", *options)

    return run


@given(st.floats(-5, 5), st.integers(8, 2000))
def test_t_becomes_the_z_of_equal_probability(t, df):
    z = convert_t_to_z(np.array(t), df)
    assert z == pytest.approx(np.sign(t) * stats.norm.isf(stats.t.sf(abs(t), df)), abs=0.01)
    assert convert_z_to_t(z, df) == pytest.approx(t, abs=1e-9)


def test_scores_equal_the_prediction_errors_of_statsmodels():
    table = simulate_table(30, 2).rename(columns={"Left-Amygdala": "y"})
    table.loc[30:, "Age"] = [41.0, 57.0]
    variables = [Variable("Age", table.Age.to_numpy()), Variable.from_labels("sex", table.sex)]
    design = build_design(parse_formula("bs(Age, df=4) + sex"), variables, np.arange(32) < 30)
    z = score_rows(table[["y"]].to_numpy(), design, allow_logarithm=False).z[:, 0]
    for row in (table.Age[:30].argsort()[15], 30, 31):
        fit = smf.ols("y ~ bs(Age, df=4) + sex", table[:30].drop(row, errors="ignore")).fit()
        prediction = fit.get_prediction(table.loc[[row]])
        t = (table.y[row] - prediction.predicted_mean) / prediction.se_obs
        assert z[row] == pytest.approx(stats.norm.ppf(stats.t.cdf(t, fit.df_resid))[0], abs=2e-3)


def test_z_is_standard_at_every_age_and_site_and_for_skewed_features():
    rng = np.random.default_rng(0)
    age = rng.uniform(20, 80, 3000)
    site = np.arange(3000) % 3
    deviations = np.exp(np.outer(age - 50, [0.015, 0, -0.015, 0.008]) + 0.4 * site[:, None])
    data = ((age - 40) ** 2 / 100 + 3 * site)[:, None] + deviations * rng.normal(size=(3000, 4))
    data[:, 3] = np.exp(data[:, 3] / 4)
    formula = Formula((ModelTerm((Factor("age", "ns", 4),)), ModelTerm((Factor("site"),))))
    variables = [Variable("age", age), Variable.from_labels("site", site)]
    z = score_rows(data, build_design(formula, variables, np.arange(3000) < 900, "age", "site"), allow_logarithm=True).z
    for rows in (age < 35, age > 65, site == 0, site == 2):
        np.testing.assert_allclose(z[rows].mean(axis=0), 0, atol=0.17)
        np.testing.assert_allclose(z[rows].std(axis=0), 1, atol=0.12)
    assert abs(stats.skew(z[:, 3])) < 0.15


def test_heavy_tails_do_not_inflate_the_family_wise_error():
    rejections = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        data = rng.standard_t(3, (70, 50))
        scores = score_rows(data, build_design(Formula(()), [], np.arange(70) < 20), allow_logarithm=False)
        rejections += [scores.compute_p_fwe(row).min() < 0.05 for row in range(20, 70)]
    assert 0.02 < np.mean(rejections) < 0.075


def test_no_row_of_a_subject_reaches_the_model_that_scores_it():
    data = np.random.default_rng(0).normal(size=(120, 5))
    age = Variable("age", np.linspace(20, 80, 120))
    subjects = np.arange(120) // 2
    design = build_design(parse_formula("age"), [age], np.arange(120) != 1, "age", subjects=subjects)
    before = score_rows(data, design, allow_logarithm=True).z
    data[0] += 50
    after = score_rows(data, design, allow_logarithm=True).z
    np.testing.assert_array_equal(after[1], before[1])
    assert np.abs(after[2] - before[2]).max() > 0.1


def test_one_patient_against_twenty_controls(analyze, tmp_path):
    table = simulate_table(20, 1).assign(**{"5th-Ventricle": [8, 0.1, 0.1] + [0] * 18})
    status, output = analyze(table, "--permutations", 19)
    assert status == 0, output
    assert "their lowest value: 5th-Ventricle" in output
    directory = tmp_path / "group/group"
    summary = read_summary(directory)
    assert summary["normative"]["formula"] == "ns(Age, df=2) + tiv + sex"
    assert (summary["normative"]["deviating"], summary["models"], summary["vbm"]) == (1, {}, {})
    rows = read_tsv(directory / "deviations.tsv")
    assert len(rows) == 21 * 4
    (flagged,) = rows.query("p_fwe < 0.05").itertuples()
    assert (flagged.participant_id, flagged.feature, flagged.p_fwe) == (
        "sub-020",
        "Left-Hippocampus",
        pytest.approx(1 / 21),
    )
    assert flagged.z < -4
    assert [path.name for path in (directory / "deviations").iterdir()] == ["sub-020.html"]
    assert "sex F" in (directory / "deviations/sub-020.html").read_text()


def test_groups_that_are_large_enough_are_compared_too(analyze, tmp_path):
    assert analyze(simulate_table(20, 6), "--permutations", 19)[0] == 0
    summary = read_summary(tmp_path / "group/group")
    assert summary["models"]["table"]["balanced_accuracy"] > 0.8
    assert summary["normative"]["deviating"] == 6


def test_predict_gives_the_scores_of_the_analysis_and_keeps_edited_files(analyze, cli, tmp_path):
    table = simulate_table(50, 3).assign(site=["a", "b"] * 26 + ["c"])
    table.loc[50, "participant_id"] = "../<b>=1"
    assert "no other reference subject shares its site" in analyze(table, "--no-vbm", "--no-models")[1]
    expected = read_tsv(tmp_path / "group/group/deviations.tsv").query("participant_id in ['../<b>=1', 'sub-051']")
    arguments = ["predict", tmp_path / "group/group/models/normative", tmp_path / "table.csv", tmp_path / "new"]
    for _ in range(2):
        assert cli(*arguments)[0] == 0
    rows = read_tsv(tmp_path / "new/deviations.tsv")
    pd.testing.assert_frame_equal(rows, expected.reset_index(drop=True), atol=1e-5)
    assert len(read_summary(tmp_path / "new")["excluded"]) == 51
    pages = sorted((tmp_path / "new/deviations").iterdir())
    assert len(pages) == 2
    assert "<b>=1" not in pages[0].read_text()
    (tmp_path / "new/deviations.tsv").write_text("edited")
    assert "would be overwritten" in cli(*arguments)[1]


@pytest.mark.parametrize(
    ("control_count", "options", "message"),
    [
        (9, [], "needs 10 subjects"),
        (20, ["--normative", "healthy"], "no included row has 'healthy'"),
        (12, ["--formula", "bs(Age, df=6) + sex"], "give a smaller --formula"),
        (20, ["--machine", "gp"], "groups are compared if each has 3"),
    ],
)
def test_an_impossible_normative_analysis_is_refused(analyze, control_count, options, message):
    status, output = analyze(simulate_table(control_count, 1), *options)
    assert status != 0
    assert message in output


@given(st.lists(st.text("aA./_ é", min_size=1, max_size=3), max_size=8))
def test_sample_names_are_distinct_file_names(ids):
    names = build_sample_names(ids, None)
    assert len({name.casefold() for name in names}) == len(ids)
    assert not any("/" in name or name.startswith(".") for name in names)


def test_a_planted_loss_is_found_in_maps_by_the_analysis_and_by_predict(analyze, cli, tmp_path):
    template = load_tissue_template()
    template = downsample(template.with_data(template.data[0]), template.grid.with_spacing(4))
    atlas = load_atlas("aal")
    in_region = atlas.resample_to(template.grid) == atlas.names.index("Hippocampus_L")
    table = simulate_table(22, 1)[["participant_id", "group", "Age"]]
    rng = np.random.default_rng(0)
    for row in table.itertuples():
        values = template.data * rng.normal(1, 0.15, in_region.shape) * (1 - 0.3 * in_region * (row.group == "patient"))
        nib.save(template.with_data(values.astype("f4")).to_image(), tmp_path / f"{row.participant_id}.nii")
    images = ["--images", "{participant_id}.nii"]
    status, output = analyze(table, *images, "--fwhm", 8)
    assert status == 0, output
    assert (
        cli("predict", tmp_path / "group/group/models/normative", tmp_path / "table.csv", tmp_path / "new", *images)[0]
        == 0
    )
    for directory in (tmp_path / "group/group", tmp_path / "new"):
        patient = read_tsv(directory / "deviation_summary.tsv").iloc[-1]
        assert (patient.feature, patient.p_fwe < 0.05, patient.voxel_p_fwe < 0.05) == ("Hippocampus_L", True, True)
        z = nib.load(directory / "deviations/sub-022_label-GM_stat-z_statmap.nii.gz").get_fdata()
        assert in_region.flat[z.argmin()]
        assert z.min() == pytest.approx(patient.voxel_z, abs=1e-3)
