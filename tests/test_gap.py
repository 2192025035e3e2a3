"""The gap between predicted and true age, on simulated tables."""

import numpy as np
import pandas as pd
import pytest
from conftest import read_tsv

from neurosvm.learn.estimators import Regressor
from neurosvm.learn.models import brain_model
from neurosvm.settings import Analysis
from neurosvm.vbm.design import Design, Variable


def simulate_ageing(age, extra_years=0, feature_count=60):
    noise = np.random.default_rng(0).normal(0, 80, (len(age), feature_count))
    return (noise - (age + extra_years)[:, None]).astype(np.float32)


def fit_gaps(data, age, **options):
    analysis = Analysis(target="age", permutations=0, **options)
    return brain_model("table", data, Design(Variable("age", age)), analysis, regions=np.arange(data.shape[1])).gaps


@pytest.mark.parametrize("options", [{}, {"cv": "kfold"}, {"cv": "holdout", "test_size": 0.5}])
def test_the_corrected_gap_has_no_trend_with_age(options):
    age = np.linspace(20, 80, 160)
    gaps = fit_gaps(
        simulate_ageing(age, feature_count=201)[:, ::-1] + simulate_ageing(0 * age, feature_count=201), age, **options
    )
    correlations = pd.DataFrame({"raw": gaps.raw, "corrected": gaps.corrected}).corrwith(pd.Series(age))
    assert correlations.raw < -0.5
    assert abs(correlations.corrected) < 0.2


def test_a_rows_own_age_does_not_reach_the_trend_that_corrects_it():
    age = np.linspace(20, 80, 40)
    data = simulate_ageing(age, feature_count=201)
    corrections = []
    for first_age in (20, 200):
        gaps = fit_gaps(data, np.r_[first_age, age[1:]], machine="kernel-ridge")
        corrections.append(gaps.raw - gaps.corrected)
    # Rows 10, 20 and 30 share the block, and so the trend, of row 0.
    np.testing.assert_allclose(corrections[0][10::10], corrections[1][10::10], atol=1e-3)
    assert np.abs(corrections[0][1] - corrections[1][1]) > 0.5


def test_a_model_of_controls_tests_the_gap_between_groups(cli, tmp_path):
    is_patient = np.arange(240) % 2
    age = np.random.default_rng(1).uniform(20, 65, 240) + 12 * is_patient
    table = pd.DataFrame(simulate_ageing(age, 10 * is_patient, 210)).add_prefix("vol_")
    table = table.assign(age=age, group=np.where(is_patient, "patient", "control"))
    table.insert(0, "participant_id", [f"sub-{row:03}" for row in range(240)])
    table.to_csv(tmp_path / "all.csv", index=False)
    options = ["--target", "age", "--where", "group == 'control'", "--machine", "gp", "--permutations", 0]
    assert cli("analyze", tmp_path / "all.csv", tmp_path, *options)[0] == 0
    assert cli("predict", tmp_path / "group/age/models/table", tmp_path / "all.csv", tmp_path / "gaps")[0] == 0
    gaps = read_tsv(tmp_path / "gaps/predictions.tsv")
    held_out = read_tsv(tmp_path / "group/age/predictions.tsv")
    np.testing.assert_allclose(gaps.gap_corrected[::2], held_out.gap_corrected)
    np.testing.assert_allclose(gaps.gap[1::2], (gaps.predicted - gaps.true)[1::2], atol=1e-4)

    options = [
        "--participants",
        tmp_path / "all.csv",
        "--target",
        "group",
        "--features",
        "gap_corrected",
        "--no-models",
    ]
    assert cli("analyze", tmp_path / "gaps/predictions.tsv", tmp_path, *options, "--formula", "group + age")[0] == 0
    (result,) = read_tsv(tmp_path / "group/group/features.tsv").itertuples()
    volumes = table.filter(like="vol_").to_numpy()[::2]
    model = Regressor(machine="gp").fit(volumes, age[::2])
    assert result.ci_low < np.mean(model.predict(volumes - 10) - model.predict(volumes)) < result.ci_high
    assert result.p_fwe < 0.01


def test_an_older_unseen_site_has_no_false_gap_after_harmonisation(cli, tmp_path):
    age = np.r_[np.linspace(20, 80, 120), np.linspace(65, 80, 40)]
    table = pd.DataFrame(simulate_ageing(age, feature_count=210)).add_prefix("vol_")
    table = table.assign(age=age, site=["a", "b"] * 60 + ["c"] * 40)
    table[:120].to_csv(tmp_path / "train.csv", index=False)
    table[120:].to_csv(tmp_path / "new.csv", index=False)
    options = ["--target", "age", "--site", "site", "--harmonize", "combat", "--permutations", 0, "--no-vbm"]
    assert cli("analyze", tmp_path / "train.csv", tmp_path, *options)[0] == 0
    assert (
        "centred in each"
        in cli("predict", tmp_path / "group/age/models/table", tmp_path / "new.csv", tmp_path / "new")[1]
    )
    assert read_tsv(tmp_path / "new/predictions.tsv").gap_corrected.mean() == pytest.approx(0, abs=1e-4)
