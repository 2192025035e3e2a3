"""Kernel ridge, Gaussian processes and multiple kernel learning, on simulated data."""

import numpy as np
import pandas as pd
import pytest
from conftest import build_two_group_design, read_tsv, simulate_maps
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import null_space
from scipy.optimize import minimize, minimize_scalar
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct, WhiteKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import KernelCenterer
from sklearn.svm import SVC

from neurosvm.errors import InputError
from neurosvm.learn import engine
from neurosvm.learn.estimators import Classifier, Regressor
from neurosvm.learn.features import Features, select_all_columns
from neurosvm.learn.folds import Folds
from neurosvm.learn.models import brain_model
from neurosvm.learn.specification import ModelSpec
from neurosvm.settings import Analysis
from neurosvm.settings.method import Method
from neurosvm.vbm.design import Design, Variable

RAW = {"scale": "raw", "no_kernel_scaling": True}


def simulate_regression(row_count=60, feature_count=8, seed=0, noise=1.0):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count, feature_count)).astype(np.float32).astype(float)
    return features, 50 + 3 * features @ rng.normal(size=feature_count) / feature_count**0.5 + rng.normal(
        0, noise, row_count
    )


@pytest.mark.parametrize("feature_count", [8, 200])
def test_linear_kernel_ridge_equals_scikit_learn(feature_count):
    X, y = simulate_regression(feature_count=feature_count)
    model = Regressor(machine="kernel-ridge", C=0.25, **RAW).fit(X[:45], y[:45])
    np.testing.assert_allclose(model.predict(X[45:]), Ridge(alpha=4).fit(X[:45], y[:45]).predict(X[45:]), atol=1e-4)


def test_rbf_kernel_ridge_equals_scikit_learn_on_the_centred_kernel():
    X, y = simulate_regression()
    kernel = rbf_kernel(X, X[:45], gamma=0.1)
    kernel = KernelCenterer().fit(kernel[:45]).transform(kernel)
    expected = (
        KernelRidge(alpha=0.1, kernel="precomputed").fit(kernel[:45], y[:45] - y[:45].mean()).predict(kernel[45:])
    )
    model = Regressor(machine="kernel-ridge", kernel="rbf", gamma=0.1, C=10, **RAW).fit(X[:45], y[:45])
    np.testing.assert_allclose(model.predict(X[45:]), expected + y[:45].mean(), atol=1e-4)


def test_the_default_penalty_minimises_generalised_cross_validation():
    X, y = simulate_regression(feature_count=30, noise=3)
    centred = X - X.mean(axis=0)

    def compute_error(log_penalty):
        hat = centred @ np.linalg.solve(centred.T @ centred + np.exp(log_penalty) * np.eye(30), centred.T) + 1 / 60
        return np.sum((y - hat @ y) ** 2) / (60 - hat.trace()) ** 2

    expected = Ridge(alpha=np.exp(minimize_scalar(compute_error, bounds=(-5, 10)).x)).fit(X, y).coef_
    np.testing.assert_allclose(Regressor(machine="kernel-ridge", scale="raw").fit(X, y).coef_[0], expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("feature_count", [8, 40])
def test_the_gaussian_process_equals_scikit_learn(feature_count):
    X, y = simulate_regression(feature_count=feature_count, noise=2)
    X -= X[:45].mean(axis=0)
    # A broad prior on the intercept makes the marginal likelihood the restricted one.
    kernel = ConstantKernel() * DotProduct(0, "fixed") + WhiteKernel() + ConstantKernel(1e5, "fixed")
    mean, deviation = GaussianProcessRegressor(kernel).fit(X[:45], y[:45] - 50).predict(X[45:], return_std=True)
    actual = Regressor(machine="gp", scale="raw").fit(X[:45], y[:45]).predict(X[45:], return_std=True)
    np.testing.assert_allclose(actual, [mean + 50, deviation], atol=5e-3)


@given(
    machine=st.sampled_from(["kernel-ridge", "gp"]),
    feature_count=st.sampled_from([3, 25, 90]),
    cost=st.sampled_from([(), (0.5,)]),
    has_confounds=st.booleans(),
    no_kernel_scaling=st.booleans(),
    seed=st.integers(0, 5),
)
def test_closed_form_leave_one_out_equals_refitting(
    machine, feature_count, cost, has_confounds, no_kernel_scaling, seed
):
    X, y = simulate_regression(30, feature_count, seed, noise=2)
    confounds = (Variable("tiv", X[:, 0] + y / 3), Variable.from_labels("sex", np.arange(30) % 2)) * has_confounds
    design = Design(Variable("age", y), confounds)
    spec = ModelSpec.from_method(Method(machine=machine, C=cost, no_kernel_scaling=no_kernel_scaling), design)
    problem = engine.Problem(Features(X), select_all_columns, design.get_confound_matrix(), y, spec)
    test = np.eye(30, dtype=bool)
    (closed_form,) = engine.fit_folds(problem, Folds(~test, test))
    assert closed_form.inner_scores is None
    # A second kind of fold in the batch rules the closed form out.
    test = np.r_[test, [np.arange(30) < 2]]
    (refitted,) = engine.fit_folds(problem, Folds(~test, test))
    np.testing.assert_allclose(
        closed_form.outputs.diagonal(0, 0, 2), refitted.outputs[:30].diagonal(0, 0, 2), atol=3e-3
    )
    np.testing.assert_allclose(closed_form.outputs[:, 0], refitted.outputs[:30, 0], atol=3e-3)
    np.testing.assert_allclose(list(closed_form.iter_weights()), list(refitted.iter_weights())[:30], atol=2e-3)


def test_saved_predictive_intervals_cover_new_rows_although_a_covariate_is_removed(cli, tmp_path):
    X, y = simulate_regression(1150)
    table = pd.DataFrame(X).add_prefix("vol_").assign(age=y, tiv=1500 + 30 * (y - 50) + 70 * X[::-1, 0])
    table[:150].to_csv(tmp_path / "train.csv", index=False)
    table[150:].to_csv(tmp_path / "new.csv", index=False)
    assert (
        cli("analyze", tmp_path / "train.csv", tmp_path, "--target", "age", "--machine", "gp", "--permutations", 0)[0]
        == 0
    )
    for _ in range(2):
        assert cli("predict", tmp_path / "group/age/models/table", tmp_path / "new.csv", tmp_path / "new")[0] == 0
    rows = read_tsv(tmp_path / "new/predictions.tsv")
    assert rows.true.between(rows.predicted_low, rows.predicted_high).mean() == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize("machine", ["kernel-ridge", "gp"])
def test_least_squares_classification_is_not_biased_to_the_larger_class(machine):
    rng = np.random.default_rng(0)
    labels = np.arange(3000) % 5 == 0
    X = rng.normal(size=(3000, 4)) + 0.8 * labels[:, None]
    is_correct = Classifier(machine=machine).fit(X[:400], labels[:400]).predict(X) == labels
    assert [is_correct[labels].mean(), is_correct[~labels].mean()] == pytest.approx([0.79, 0.79], abs=0.05)


def test_an_indefinite_kernel_is_refused():
    with pytest.raises(InputError, match="`kernel` must be"):
        Regressor(machine="gp", kernel="sigmoid").fit(*simulate_regression())


def test_kernel_weights_minimise_the_svm_objective():
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    X = rng.normal(size=(40, 3)) + np.outer(labels, [1.5, 1, 0])
    standardised = (X - X.mean(axis=0)) / X.std(axis=0)

    def compute_objective(log_weights):
        weights = np.exp(log_weights) / np.linalg.norm(np.exp(log_weights)) / np.sqrt(3)
        svm = SVC(kernel="linear", tol=1e-9).fit(standardised * np.sqrt(weights), labels)
        return np.abs(svm.dual_coef_).sum() - np.sum(svm.coef_**2) / 2

    directions = null_space(np.ones((1, 3)))
    expected = np.exp(
        directions @ minimize(lambda x: compute_objective(directions @ x), [0, 0], method="Nelder-Mead").x
    )
    expected /= expected.sum()
    coefficients = SVC(kernel="linear").fit(standardised * np.sqrt(expected), labels).coef_[0] * np.sqrt(expected)
    np.testing.assert_allclose(
        Classifier(machine="mkl").fit(X, labels).coef_[0] * X.std(axis=0), coefficients, atol=0.04
    )


@pytest.mark.parametrize("machine", ["c-svc", "mkl"])
def test_planted_regions_rank_first_and_have_significant_patterns(machine):
    data, space = simulate_maps(np.random.default_rng(0), 30)
    labels = np.arange(30) % 2
    regions = np.arange(data.shape[1]) // 192
    data -= 0.04 * np.outer(labels, np.isin(regions, [2, 9]))
    analysis = Analysis(target="group", machine=machine, permutations=39, cv="kfold", folds=5)
    (maps,) = brain_model(
        "whole-brain", data, build_two_group_design(labels), analysis, regions=regions, space=space
    ).maps
    assert set(np.argsort(maps.expected_ranks)[:2]) == set(np.flatnonzero(maps.test.region_p < 0.05)) == {2, 9}
    assert set(regions[maps.test.feature_p < 0.05]) <= {2, 9}
    if machine == "mkl":
        assert maps.kernel_weights.sum() == pytest.approx(1)
        assert maps.kernel_weights[[2, 9]].min() > 2 * np.median(maps.kernel_weights)


def test_pattern_p_values_are_uniform_under_the_null():
    rejections = []
    for seed in range(150):
        rng = np.random.default_rng(seed)
        data, space = simulate_maps(rng, 16, shape=(6, 6, 6))
        design = build_two_group_design(
            np.arange(16) % 2, covariates=(Variable("tiv", data[:, 0] + rng.normal(0, 0.05, 16)),)
        )
        analysis = Analysis(target="group", permutations=9, cv="kfold", folds=4, seed=seed)
        (maps,) = brain_model(
            "whole-brain", data, design, analysis, regions=np.arange(216) ** 2 // 6000, space=space
        ).maps
        rejections.append([maps.test.region_p.min() <= 0.2, maps.test.feature_p.min() <= 0.2])
    assert np.mean(rejections, axis=0) == pytest.approx([0.2, 0.2], abs=0.09)


@pytest.mark.parametrize("machine", ["epsilon-svr", "gp"])
def test_a_signal_that_features_share_is_significant_in_those_alone(machine):
    rng = np.random.default_rng(0)
    age = rng.normal(size=60)
    data = rng.normal(size=(60, 16)) + np.outer(age, np.arange(16) < 10)
    analysis = Analysis(target="age", machine=machine, permutations=39, cv="kfold")
    (maps,) = brain_model("table", data, Design(Variable("age", age)), analysis, regions=np.arange(16)).maps
    np.testing.assert_array_equal(maps.test.region_p < 0.05, np.arange(16) < 10)


def test_predictive_intervals_cover_after_selecting_noise():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(1100, 600)).astype("f4")
    age = rng.normal(size=1100)
    analysis = Analysis(target="age", machine="gp", select="t", cut="top", cut_level=40, permutations=0, cv="kfold")
    result = brain_model("table", data[:100], Design(Variable("age", age[:100])), analysis, regions=np.arange(600))
    low, high = result.spec.task.compute_prediction_limits(result.evaluation.outputs)
    assert np.mean((low < age[:100]) & (age[:100] < high)) == pytest.approx(0.95, abs=0.04)
    means, deviations = result.refit.model.compute_outputs(data[100:])
    assert np.mean(np.abs(means - age[100:]) < 1.96 * deviations) == pytest.approx(0.95, abs=0.04)
