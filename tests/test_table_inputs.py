"""Tables as clinics and other programs write them give the clean table's design, or an error that names the cause."""

import io
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from conftest import read_summary, read_tsv
from hypothesis import given
from hypothesis import strategies as st
from test_bids import create_empty_scans

from neurosvm.atlas import read_region_names
from neurosvm.cluster.settings import Cluster
from neurosvm.dataset.bids import find_sessions
from neurosvm.dataset.identifiers import match_identifiers
from neurosvm.dataset.measure_names import is_brain_measure
from neurosvm.dataset.participants import read_participants
from neurosvm.dataset.prepared import load_prepared_study
from neurosvm.dataset.summary_rows import find_summary_rows
from neurosvm.dataset.table_reader import read_table
from neurosvm.errors import InputError
from neurosvm.settings import Analysis, Prepared, Scans

VOLUMES = ("Left-Hippocampus", "Right-Amygdala")


def simulate_volumes(count=40, seed=0):
    """Simulate volumes without an effect. The patients come first, as in a sorted sheet."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"participant_id": [f"sub-{index + 1:03}" for index in range(count)]})
    rows["group"] = np.repeat(["patient", "control"], count // 2)
    rows[list(VOLUMES)] = rng.normal([4100, 1600], [400, 150], (count, 2)).round(1)
    return rows


@pytest.fixture
def load_study(tmp_path):
    def load(rows, features=(), target="group", **options):
        rows.to_csv(tmp_path / "t.csv", index=False)
        return load_prepared_study(tmp_path / "t.csv", Prepared(features=features), Analysis(target=target, **options))

    return load


@pytest.mark.parametrize("name", ["Measure:volume", "lh.aparc.a2009s.thickness", "record_id", "PTID", "Proband"])
@pytest.mark.parametrize("tiv_name", ["EstimatedTotalIntraCranialVol", "IntraCranialVol", "eTIV"])
def test_numeric_identifiers_and_tiv_are_not_features(name, tiv_name, load_study, tmp_path):
    rows = simulate_volumes().rename(columns={"participant_id": name})
    rows[name] = np.r_[1001:1021, 2001:2021]
    rows[tiv_name] = np.random.default_rng(0).normal(1.5e6, 1e5, 40)
    rows[[name, "group"]].set_axis(["participant_id", "group"], axis=1)[::-1].to_csv(tmp_path / "p.csv", index=False)
    study = load_study(rows.drop(columns="group"), participants=tmp_path / "p.csv", covariates="tiv^2")
    assert (study.features, study.cohort.ids[0]) == (VOLUMES, "1001")
    assert list(study.cohort.design.target.values) == [1] * 20 + [0] * 20
    assert [variable.name for variable in study.cohort.design.covariates] == [tiv_name, f"{tiv_name}^2"]
    unadjusted = load_study(rows, no_tiv=True)
    assert (unadjusted.features, unadjusted.cohort.design.covariates) == (VOLUMES, ())


@pytest.mark.parametrize("name", ["MMSE", "age", "CSF_tau", "WM_score", "frontal_assessment_battery", "brainAge"])
def test_other_numbers_among_brain_measures_are_rejected_by_name(name, load_study):
    rows = simulate_volumes().assign(**{name: np.random.default_rng(0).integers(15, 31, 40)})
    with pytest.raises(InputError, match=f"not recognised brain measures \\('{name}'\\)"):
        load_study(rows)
    assert load_study(rows, covariates=name).features == VOLUMES
    assert load_study(rows, features=[name, VOLUMES[0]]).features == (name, VOLUMES[0])


def test_the_names_of_the_written_volumes_are_brain_measures():
    names = ["gm_ml", "wm_ml", "csf_ml", "csf_vol", "lh_bankssts_thickness", *read_region_names("aal").values()]
    assert [name for name in names if not is_brain_measure(name)] == []


@pytest.mark.parametrize(
    ("target", "recode"),
    [
        ("age", lambda rows: 12 * rows.age),
        ("age", lambda rows: 2020 - rows.age),
        ("age", lambda rows: np.log(rows.age)),
        ("age", lambda rows: rows.age // 10),
        ("group", lambda rows: (rows.group == "patient") * (1 + np.arange(40) % 3)),
        ("site", lambda rows: (rows.site == "x") * 7),
    ],
)
def test_a_recoding_of_the_target_is_rejected_even_if_requested(target, recode, load_study):
    rows = simulate_volumes().assign(age=np.random.default_rng(0).uniform(20, 80, 40).round(1), site=list("xyzx") * 10)
    options = {"groups": list("xyz")} if target == "site" else {}
    with pytest.raises(InputError, match=f"'{target}' is among the features, as 'copy'"):
        load_study(rows.assign(copy=recode(rows)), features=["copy", *VOLUMES], target=target, **options)


@pytest.mark.parametrize(
    ("name", "labels", "case"),
    [
        ("isControl", ("true", "false"), "false"),
        ("healthy", ("0", "1"), "0"),
        ("is_HC", ("Yes", "No"), "No"),
        ("case_control", ("0", "1"), "1"),
        ("isPatient", ("true", "false"), "true"),
    ],
)
def test_the_controls_of_a_flag_column_are_control(name, labels, case, load_study):
    study = load_study(simulate_volumes().assign(**{name: labels * 20}), target=name)
    assert study.cohort.design.target.levels[1] == case


def test_spellings_of_sex_are_two_levels_and_a_capped_age_is_a_number(load_study):
    ages = ["89+", *map(str, range(50, 89))]
    rows = simulate_volumes().assign(sex=["M", "male", "F", "female"] * 10, age=ages)
    study = load_study(rows, covariates=["sex", "age"])
    sex, age = study.cohort.design.covariates
    assert (sex.levels, list(sex.values[:4]), age.values[0]) == (("F", "M"), [1, 1, 0, 0], 89)
    assert "1 value(s) of age are capped" in study.cohort.notes[0]
    design = load_study(rows, VOLUMES, target="sex", groups=["female", "MALE"]).cohort.design
    assert (len(design), design.target.levels) == (40, ("M", "F"))


@pytest.mark.parametrize("labels", [("Total",), ("Mean", "SD"), ("Summe",), ("Moyenne", "Écart-type"), ("",)])
@pytest.mark.parametrize("has_identifiers", [True, False])
def test_summary_rows_are_not_data(labels, has_identifiers, load_study):
    rows = simulate_volumes().drop(columns="group").assign(age=np.random.default_rng(0).integers(20, 80, 40))
    summaries = rows.drop(columns="participant_id").agg(["sum"] if len(labels) == 1 else ["mean", "std"]).round(2)
    columns = rows.columns if has_identifiers else rows.columns[1:]
    extended = pd.concat([rows, summaries.assign(participant_id=labels)])
    study, clean = (load_study(table[columns], target="age") for table in (extended, rows))
    np.testing.assert_array_equal(study.values, clean.values)
    assert len(study.cohort.notes) == len(labels)


@pytest.mark.parametrize("label", ["Site {} total", "Site {}"])
@pytest.mark.parametrize(("statistic", "is_last"), [("sum", False), ("mean", False), ("mean", True)])
def test_each_groups_summary_row_is_not_data(label, statistic, is_last, load_study):
    rows = simulate_volumes()
    parts = []
    for group, members in rows.groupby("group", sort=False):
        summary = (
            members[list(VOLUMES)].agg([statistic]).round(2).assign(participant_id=label.format(group), group=group)
        )
        parts += [members, summary]
    extended = pd.concat(parts[::2] + parts[1::2] if is_last else parts)
    np.testing.assert_array_equal(load_study(extended).values, load_study(rows).values)


def test_cat12s_abbreviations_are_brain_measures(load_study):
    rows = simulate_volumes()
    assert len(load_study(rows.assign(lCau=rows[VOLUMES[0]] + 1, rCau=rows[VOLUMES[1]] + 1)).features) == 4


@given(st.integers(0, 10**6), st.integers(4, 60), st.integers(1, 6), st.sampled_from([1, 3, 500]))
def test_ordinary_rows_are_not_summaries(seed, row_count, column_count, spread):
    values = np.random.default_rng(seed).lognormal(0, 0.5, (row_count, column_count)) * spread
    assert find_summary_rows([["Max", *map(str, row)] for row in values.round().astype(int)]) == []


@pytest.mark.parametrize(
    ("column", "code"), [(VOLUMES[0], -999), (VOLUMES[0], -1), (VOLUMES[1], 9999), ("age", 999), ("age", -9)]
)
def test_a_missing_value_code_is_rejected_by_cell(column, code, load_study):
    rows = simulate_volumes().assign(age=np.arange(40) % 23 + 50, change=np.arange(40) % 7 - 1, side=[-1, 1] * 20)
    assert len(load_study(rows, covariates=["age", "change", "side"]).cohort.design) == 40
    rows.loc[6, column] = code
    with pytest.raises(InputError, match=f"t.csv, line 8: '{code}(.0)?' in column '{column}' looks like a code"):
        load_study(rows, covariates=["age", "change", "side"])


def test_leading_zeros_are_ignored_only_where_that_is_unambiguous(load_study, tmp_path):
    assert match_identifiers(["sub-0050770", "sub-01", "sub-1", "sub-2"], ["50770.0", "1", "02", "002"]) == [
        [0],
        [],
        [1],
        [],
    ]
    rows = simulate_volumes()
    pd.DataFrame({"participant_id": range(1, 41), "group": rows.group}).to_csv(tmp_path / "p.csv", index=False)
    study = load_study(rows.drop(columns="group"), participants=tmp_path / "p.csv", exclude=7)
    assert (len(study.cohort.design), study.cohort.excluded[0][0]) == (39, "sub-007")

    create_empty_scans(tmp_path / "bids", "sub-0000007_T1w.nii")
    samples = read_participants(tmp_path / "bids", tmp_path / "p.csv", find_sessions(tmp_path / "bids", Scans()))
    assert (samples.ids, samples.table["group"].to_list(), len(samples.excluded)) == (["sub-0000007"], ["patient"], 39)


def test_an_invalid_cell_in_a_sessions_table_names_that_file(tmp_path):
    create_empty_scans(tmp_path, "sub-a_ses-01_T1w.nii", "sub-b_ses-01_T1w.nii")
    (tmp_path / "participants.tsv").write_text("participant_id\tage\nsub-a\t30\nsub-b\t50\n")
    (tmp_path / "sub-b/sub-b_sessions.tsv").write_text("session_id\tage\nses-0\t1\n1\tfifty\n")
    table = read_participants(tmp_path, tmp_path / "participants.tsv", find_sessions(tmp_path, Scans())).table
    with pytest.raises(InputError, match=r"sub-b_sessions\.tsv, line 3: 'fifty'"):
        table.take_rows([1])["age"].to_numbers()


@pytest.mark.parametrize(("column", "value"), [("group", "control"), ("age", 30), ("sex", "M"), (VOLUMES[0], 4000)])
def test_the_fingerprint_depends_on_each_cell_and_not_on_the_row_order(column, value, load_study):
    rows = simulate_volumes().assign(age=np.arange(40) % 23 + 50, sex=["F", "M"] * 20)
    original = load_study(rows, covariates="age").compute_fingerprint()
    assert load_study(rows[::-1], covariates="age").compute_fingerprint() == original
    rows.loc[0, column] = value
    assert load_study(rows, covariates="age").compute_fingerprint() != original


def test_a_scalar_is_accepted_for_every_sequence_field():
    assert Scans(participant_label="12", session_label=1) == Scans(participant_label=("12",), session_label=("1",))
    assert Prepared(features="age").features == ("age",)
    assert Cluster(options="--qos=long").options == ("--qos=long",)
    analysis = Analysis(target="dx", tissue="WM", groups=[1, 2], class_weight={"ill": 3})
    assert (analysis.tissue, analysis.groups, analysis.class_weight) == (("WM",), ("1", "2"), ("ill=3",))


def test_a_filter_files_suffix_and_extension_are_honoured(tmp_path):
    create_empty_scans(tmp_path, "sub-a_T1w.nii", "sub-a_T1w.nii.gz", "sub-a_UNIT1.nii")

    def select_scans(queries):
        (tmp_path / "filter.json").write_text(json.dumps(queries))
        return [
            scan.name for scan in find_sessions(tmp_path, Scans(bids_filter_file=tmp_path / "filter.json"))[0].scans
        ]

    assert select_scans({"t1w": {"extension": ".nii.gz"}}) == ["sub-a_T1w.nii.gz"]
    assert select_scans({"t1w": {"suffix": "UNIT1"}}) == ["sub-a_UNIT1.nii"]
    assert select_scans({"bold": {"task": "rest"}}) == ["sub-a_T1w.nii", "sub-a_T1w.nii.gz"]
    with pytest.raises(InputError, match="has 't1' and no 't1w'"):
        select_scans({"t1": {}})


def save_workbook(path):
    workbook = openpyxl.Workbook()
    rows = simulate_volumes(20)
    for row in (list(rows), *rows.to_numpy().tolist()):
        workbook.active.append(row)
    workbook.active["XFD1048576"].number_format = "0.00"
    workbook.save(path)


def test_a_distant_formatted_cell_adds_no_rows(tmp_path):
    save_workbook(tmp_path / "t.xlsx")
    table = read_table(tmp_path / "t.xlsx")
    assert (len(table), len(table.names)) == (20, 4)


def test_a_damaged_file_is_named_in_the_error(cli, tmp_path):
    content = io.BytesIO()
    save_workbook(content)
    with zipfile.ZipFile(content) as intact, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as damaged:
        for name in intact.namelist():
            damaged.writestr(name, intact.read(name)[: 1500 if "sheet1" in name else None])
    (tmp_path / "deep.toml").write_text("groups = " + "[" * 100_000)
    (tmp_path / "deep.json").write_text("[" * 100_000)
    create_empty_scans(tmp_path / "bids", "sub-a_T1w.nii")
    commands = {
        "t.xlsx": ("analyze", tmp_path / "t.xlsx", tmp_path / "out", "--target", "group"),
        "deep.toml": ("submit", tmp_path / "deep.toml"),
        "deep.json": (tmp_path / "bids", tmp_path / "out", "participant", "--bids-filter-file", tmp_path / "deep.json"),
    }
    for name, command in commands.items():
        status, output = cli(*command)
        assert (status, name in output) == (2, True)


@pytest.mark.parametrize(
    "options",
    [
        "--fwhm 8",
        "--atlas aal3",
        "--tissue WM",
        "--multiclass ovr",
        "--draws 3 --cv kfold",
        "--draws 3 --target age",
        "--categorical age",
        "--no-preprocessing",
    ],
)
def test_an_option_that_does_not_apply_is_rejected_by_name(options, cli, tmp_path):
    simulate_volumes().assign(age=np.arange(40) % 23 + 50).to_csv(tmp_path / "t.csv", index=False)
    common_options = "--target", "group", "--features", *VOLUMES
    status, output = cli("analyze", tmp_path / "t.csv", tmp_path / "out", *common_options, *options.split())
    assert (status, options.split()[0] in output, (tmp_path / "out").exists()) == (2, True, False)


def test_group_options_are_rejected_at_the_participant_level(cli, tmp_path):
    assert "--fwhm would have no effect" in cli(tmp_path, tmp_path / "out", "participant", "--fwhm", 6)[1]


def test_the_recipe_repeats_the_run_from_another_directory(cli, tmp_path, monkeypatch):
    rows = simulate_volumes()
    rows.drop(columns="group").to_csv(tmp_path / "t.csv", index=False)
    rows[["participant_id", "group"]].to_csv(tmp_path / "p.csv", index=False)
    (tmp_path / "r.toml").write_text("class_weight = {patient = 2}\npermutations = 0\n")
    monkeypatch.chdir(tmp_path)
    assert cli("analyze", "t.csv", "out", "--target", "group", "--participants", "p.csv", "--config", "r.toml")[0] == 0
    first = tmp_path / "out/group/group"
    assert read_summary(first)["settings"]["participants"] == str(tmp_path / "p.csv")
    monkeypatch.chdir(first)
    assert cli("analyze", tmp_path / "t.csv", tmp_path / "again", "--config", "recipe.toml")[0] == 0
    assert read_tsv(tmp_path / "again/group/group/predictions.tsv").equals(read_tsv(first / "predictions.tsv"))
