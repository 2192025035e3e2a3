"""ComBat, alone and inside the folds, on simulated sites."""

import numpy as np
import pandas as pd
import pytest
from conftest import read_summary, read_tsv
from hypothesis import given
from hypothesis import strategies as st
from neuroCombat import neuroCombat
from sklearn.svm import SVC

from neurosvm._utils.threads import limit_threads
from neurosvm.errors import InputError
from neurosvm.learn.folds import CrossValidation
from neurosvm.learn.models import brain_model
from neurosvm.learn.transformers.combat import Combat
from neurosvm.settings import Analysis
from neurosvm.vbm.design import Design, Variable


def simulate_sites(sizes=(20, 30, 14), feature_count=12, seed=0, effect=1.0):
    rng = np.random.default_rng(seed)
    sites = np.repeat(np.arange(len(sizes)), sizes)
    labels = np.arange(len(sites)) % 2
    age = rng.uniform(20, 70, len(sites)) + 3 * sites
    scales = rng.uniform(0.5, 2, (len(sizes), 1)) * rng.uniform(0.8, 1.25, (len(sizes), feature_count))
    data = rng.normal(size=(len(sites), feature_count)) - effect * labels[:, None] * (np.arange(feature_count) < 4)
    data = data * scales[sites] + 3 * rng.normal(size=scales.shape)[sites] + 0.05 * age[:, None] + 100
    design = Design(
        Variable("group", labels, ("control", "patient")), (Variable("age", age),), Variable.from_labels("site", sites)
    )
    return data.astype(np.float32), design


def fit_model(data, design, **options):
    analysis = Analysis(**{"target": "group", "site": "site", "harmonize": "combat", "permutations": 0} | options)
    return brain_model("table", data, design, analysis, regions=np.arange(data.shape[1]))


def write_table(path, data, design, prefix="sub-"):
    table = pd.DataFrame(data).add_prefix("vol_")
    table.insert(0, "participant_id", [f"{prefix}{row:03}" for row in range(len(data))])
    table["group"] = np.array(design.target.levels)[design.target.values]
    table["site"] = np.array(["north", "south", "east", "west", "centre"])[design.site.values]
    table.assign(age=design.covariates[0].values).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("feature_count", [3, 700])
def test_combat_equals_neurocombat(feature_count):
    data, design = simulate_sites(feature_count=feature_count)
    table = pd.DataFrame({"site": design.site.values, "age": design.covariates[0].values, "sex": design.target.values})
    expected = neuroCombat(data.T.astype(float), table, "site", ["sex"], ["age"])["data"].T
    arguments = (data, np.c_[table.age, np.eye(2)[table.sex]], design.site.values)
    np.testing.assert_allclose(Combat.fit(*arguments).transform(*arguments), expected, atol=3e-4)


def test_a_constant_feature_and_a_single_row_site_are_left_as_they_are():
    data, design = simulate_sites(sizes=(20, 20, 1))
    data[:, 0] = 7.3
    arguments = (data, np.empty((41, 0)), design.site.values)
    harmonized = Combat.fit(*arguments).transform(*arguments)
    np.testing.assert_array_equal(harmonized[:, 0], data[:, 0])
    np.testing.assert_array_equal(harmonized[-1], data[-1])


def test_each_fold_equals_a_pipeline_that_is_fitted_to_its_training_rows():
    data, design = simulate_sites()
    outputs = fit_model(data, design, cv="plain-loo").evaluation.outputs[0]
    age = design.covariates[0].values[:, None]
    confounds = np.c_[age, np.eye(3)[design.site.values]]
    for row in (0, 25, 63):
        train = np.arange(len(data)) != row
        harmonized = Combat.fit(data[train], age[train], design.site.values[train]).transform(
            data, age, design.site.values
        )
        adjusted = harmonized - confounds @ np.linalg.lstsq(confounds[train], harmonized[train])[0]
        adjusted /= adjusted[train].std(axis=0) * np.sqrt(data.shape[1])
        estimator = SVC(kernel="linear", class_weight="balanced", tol=1e-7).fit(
            adjusted[train], design.target.values[train]
        )
        assert outputs[row] == pytest.approx(estimator.decision_function(adjusted[[row]])[0], abs=2e-3)


def test_a_test_row_does_not_change_the_predictions_of_its_fold():
    data, design = simulate_sites()
    before = fit_model(data, design).evaluation
    data[0] *= 3
    after = fit_model(data, design).evaluation
    others = np.flatnonzero(before.test_sets == before.test_sets[0])[1:]
    np.testing.assert_allclose(after.outputs[0, others], before.outputs[0, others], atol=2e-3)
    assert np.abs(after.outputs - before.outputs).max() > 0.1


@given(st.integers(0, 1000), st.sampled_from(["loo", "kfold", "repeated-kfold", "holdout"]))
def test_harmonised_folds_ignore_the_labels_and_train_on_equal_counts(seed, cv):
    _, design = simulate_sites()
    scheme = CrossValidation.from_settings(design, Analysis(target="g", site="s", harmonize="combat", cv=cv))
    rng = np.random.default_rng(seed)
    labels = rng.permutation(design.target.values)
    folds = scheme.split(labels, rng)
    np.testing.assert_array_equal(folds.test, scheme.split(design.target.values, rng).test)
    assert not (folds.train & folds.test).any()
    assert np.ptp(folds.train @ np.eye(2)[labels], axis=0).max() == 0


def test_harmonised_permutations_do_not_depend_on_the_thread_count():
    data, design = simulate_sites(effect=0.3)
    nulls = []
    for thread_count in (1, 2):
        with limit_threads(thread_count):
            nulls.append(fit_model(data, design, permutations=40).evaluation.null_scores)
    np.testing.assert_array_equal(*nulls)
    assert nulls[0].mean() == pytest.approx(0.5, abs=0.04)


def test_a_saved_model_harmonises_known_and_unseen_sites(cli, tmp_path):
    data, design = simulate_sites(sizes=(40, 40, 40, 40, 4), effect=2)
    table = pd.read_csv(write_table(tmp_path / "all.csv", data, design))
    is_training = table.site.isin(["north", "south", "east"]) & (table.index % 8 < 6)
    table[is_training].to_csv(tmp_path / "train.csv", index=False)
    table[~is_training].to_csv(tmp_path / "new.csv", index=False)
    options = ["--target", "group", "--covariates", "age", "--site", "site", "--harmonize", "combat"]
    assert cli("analyze", tmp_path / "train.csv", tmp_path / "out", *options, "--permutations", 19)[0] == 0
    directory = tmp_path / "out/group/group"
    model = read_summary(directory)["models"]["table"]
    assert model["balanced_accuracy"] > 0.9
    assert model["balanced_accuracy"] >= model["unharmonized"]
    assert (directory / "figures/sites_table.svg").exists()

    status, output = cli("predict", directory / "models/table", tmp_path / "new.csv", tmp_path / "new")
    assert status == 0
    assert "from their own rows, without the target: west (40)" in output
    assert "not harmonised: centre (4)" in output
    predictions = read_tsv(tmp_path / "new/predictions.tsv").merge(table)
    accuracies = (predictions.true == predictions.predicted).groupby(predictions.site).mean()
    assert accuracies.drop("centre").min() >= 0.8


def test_leaving_a_site_out_adapts_it_and_says_so(cli, tmp_path):
    table = write_table(tmp_path / "all.csv", *simulate_sites(sizes=(30, 30, 30), effect=2))
    options = ["--target", "group", "--site", "site", "--cv-group", "site", "--harmonize", "combat"]
    status, output = cli("analyze", table, tmp_path, *options, "--covariates", "age", "--permutations", 0)
    assert status == 0
    assert "from their own rows" in output
    sites = read_summary(tmp_path / "group/group")["models"]["table"]["sites"]
    assert min(scores["balanced_accuracy"] for scores in sites.values()) > 0.85


@pytest.mark.parametrize(("options", "message"), [({}, "`site`"), ({"site": "s", "no_models": True}, "`harmonize`")])
def test_harmonize_needs_a_site_and_models(options, message):
    with pytest.raises(InputError, match=message):
        Analysis(target="group", harmonize="combat", **options)
