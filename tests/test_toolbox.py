"""Every learner, feature selection and search, against plain scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import simulate_maps
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, SequentialFeatureSelector, f_classif, f_regression
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR, OneClassSVM
from sklearn.utils.estimator_checks import check_estimator

from neurosvm.errors import InputError
from neurosvm.learn.engine import find_best_candidate
from neurosvm.learn.estimators import Classifier, FeatureSelector, OneClass, Regressor
from neurosvm.learn.feature_statistics import compute_variance_inflation
from neurosvm.learn.features import Features
from neurosvm.learn.folds import CrossValidation, split_inner_folds
from neurosvm.learn.refit import refit_model
from neurosvm.learn.selection import build_features
from neurosvm.learn.specification import ModelSpec
from neurosvm.learn.validation import cross_validate
from neurosvm.settings.method import Method, parse_pipeline
from neurosvm.vbm.design import Design, Variable

# The number of classes, with 0 for a numeric target, and the options.
PIPELINES = [
    (2, "select=t cut=fdr"),
    (2, "select=t cut=fndr"),
    (2, "select=cat cut=fdr"),
    (2, "select=cat cut=fndr reduce=pca kernel=rbf"),
    (2, "select=scatter max-features=3 kernel=anova"),
    (2, "select=t,score cut=top cut-level=4 max-features=2"),
    (2, "reduce=mds components=3 kernel=spline probability"),
    (2, "kernel=linear,rbf C=0.1,10 scale=standard"),
    (2, "kernel=rbf gamma=10 class-weight=none"),
    (2, "machine=knn neighbours=1,5"),
    (2, "machine=nu-svc kernel=rbf nu=0.3,0.6"),
    (2, "machine=one-class scale=standard"),
    (3, "select=t cut=top cut-level=5 reduce=pca"),
    (3, "select=cat cut=top cut-level=5 multiclass=ovr probability"),
    (0, "select=t cut=top cut-level=10 C=0.1,10"),
    (0, "machine=nu-svr kernel=laplace"),
]


def simulate_study(class_count, seed=0, rows=30, effect=1.5, columns=60):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(rows) % class_count) if class_count else rng.normal(size=rows)
    data = rng.normal(size=(rows, columns)) + 0.5 * rng.normal(size=(rows, 1)) + 5
    data[:, :4] += effect * labels[:, None]
    return data.astype("f4"), Design(Variable("y", labels, tuple("abc"[:class_count])))


def run_cross_validation(data, design, options, scheme=None):
    """Return the evaluation without permutations, and the index pairs of its folds."""
    spec = ModelSpec.from_method(Method(**options), design)
    scheme = scheme or CrossValidation("kfold", np.arange(len(data)), folds=4)
    result = cross_validate(
        build_features(data, design.get_confound_matrix(), spec), design, scheme, spec, permutations=0
    )
    folds = scheme.split(design.target.values, np.random.default_rng([0, 1, 0]))
    return result, list_index_pairs(folds)


def list_index_pairs(folds):
    return [tuple(map(np.flatnonzero, masks)) for masks in zip(folds.train, folds.test, strict=True)]


def make_pooled_accuracy_scorer(labels):
    """Return a scorer whose mean over the inner folds ranks candidates as the pooled balanced accuracy does."""
    return lambda estimator, x, y: np.sum((estimator.predict(x) == y) / np.bincount(labels)[y])


@pytest.mark.parametrize(("class_count", "pipeline_text"), PIPELINES)
def test_a_fold_is_independent_of_its_test_rows_and_equals_a_refit_on_its_training_rows(class_count, pipeline_text):
    data, design = simulate_study(class_count)
    covariate = np.random.default_rng(1).normal(1500, 100, len(data))
    data += (covariate / 200).astype("f4")[:, None]
    design = replace(design, covariates=(Variable("tiv", covariate),))
    method = Method(**parse_pipeline(pipeline_text)[1])
    result, ((train, test),) = run_cross_validation(
        data, design, parse_pipeline(pipeline_text)[1], CrossValidation("holdout", np.arange(30))
    )
    training_design = Design(
        replace(design.target, values=design.target.values[train]), (Variable("tiv", covariate[train]),)
    )
    spec = ModelSpec.from_method(method, training_design)
    model = refit_model(
        build_features(data[train], training_design.get_confound_matrix(), spec), training_design, spec
    ).model
    outputs = model.compute_outputs(data[test], covariate[test, None])
    np.testing.assert_allclose(result.outputs[: len(outputs), test], outputs, atol=2e-3)


@pytest.mark.parametrize(("class_count", "pipeline_text"), PIPELINES)
def test_noise_scores_at_chance_level(class_count, pipeline_text):
    options = parse_pipeline(pipeline_text.removesuffix(" probability"))[1]
    results = [run_cross_validation(*simulate_study(class_count, seed, effect=0), options)[0] for seed in range(100)]
    assert np.mean([result.score for result in results]) == pytest.approx(results[0].task.chance, abs=0.05)


def test_a_nested_search_equals_grid_search_cv():
    data, design = simulate_study(2, rows=42, effect=0.9)
    labels = design.target.values
    grid = {"C": [0.1, 1, 30], "gamma": [0.01, 0.3]}
    options = {"kernel": "rbf", "no_kernel_scaling": True, "select": "t", "cut": "top", "cut_level": 8, **grid}
    result, outer_splits = run_cross_validation(data, design, options)
    pipeline = make_pipeline(SelectKBest(f_classif, k=8), SVC(class_weight="balanced", tol=1e-6))
    for train, test in outer_splits:
        inner_splits = list_index_pairs(
            split_inner_folds(np.ones(len(train), bool), labels[train], np.arange(len(train)), 5)
        )
        search = GridSearchCV(
            pipeline,
            {f"svc__{name}": values for name, values in grid.items()},
            cv=inner_splits,
            scoring=make_pooled_accuracy_scorer(labels[train]),
            refit=lambda results: results["mean_test_score"].round(9).argmax(),
        )
        expected = search.fit(data[train], labels[train]).decision_function(data[test])
        np.testing.assert_allclose(result.outputs[0, test], expected, atol=1e-3)
    assert len(set(find_best_candidate(result.inner_scores))) > 1


def test_a_tie_selects_the_simpler_model():
    data, design = simulate_study(2, effect=30)
    estimator = Classifier(kernel=["rbf", "linear"], C=[100, 10], gamma=[1, 0.1], scale="raw").fit(
        data, design.target.values
    )
    assert estimator.best_params_ == {"kernel": "linear", "C": 10}


@pytest.mark.parametrize(
    ("class_count", "options", "reference"),
    [
        (3, {}, OneVsOneClassifier(SVC(kernel="linear", class_weight="balanced", tol=1e-6))),
        (3, {"multiclass": "ovr"}, OneVsRestClassifier(SVC(kernel="linear", class_weight="balanced", tol=1e-6))),
        (
            3,
            {"reduce": "pca", "variance": 0.6},
            make_pipeline(PCA(0.6), OneVsOneClassifier(SVC(kernel="linear", class_weight="balanced"))),
        ),
        (2, {"machine": "knn", "class_weight": "none"}, KNeighborsClassifier()),
        (2, {"C": np.inf}, SVC(kernel="linear", C=1e6)),
        (
            2,
            {"kernel": lambda a, b: (a @ b.T / 60 + 1) ** 2, "class_weight": "none"},
            make_pipeline(StandardScaler(with_std=False), SVC(kernel="poly", degree=2, gamma=1 / 60, coef0=1)),
        ),
        (0, {"machine": "knn", "neighbours": 3}, KNeighborsRegressor(3)),
    ],
)
def test_predictions_equal_scikit_learns(class_count, options, reference):
    data, design = simulate_study(class_count, rows=45, effect=0.8)
    result, outer_splits = run_cross_validation(data, design, options | {"no_kernel_scaling": True})
    np.testing.assert_allclose(
        result.task.predict(result.outputs), cross_val_predict(reference, data, design.target.values, cv=outer_splits)
    )


@pytest.mark.parametrize(("multiclass", "reference"), [("ovo", OneVsOneClassifier), ("ovr", OneVsRestClassifier)])
def test_the_default_multiclass_learner_equals_scikit_learns(multiclass, reference):
    data, design = simulate_study(3, rows=44, effect=0.8)
    result, outer_splits = run_cross_validation(data, design, {"multiclass": multiclass})
    for train, test in outer_splits:
        rows = data.astype(float) - data[train].mean(axis=0)
        rows /= np.sqrt(np.mean(np.sum(rows[train] ** 2, axis=1)))
        estimator = reference(SVC(kernel="linear", class_weight="balanced", tol=1e-6)).fit(
            rows[train], design.target.values[train]
        )
        actual = result.task.compute_class_scores(result.outputs[:, test])
        np.testing.assert_allclose(actual.T, estimator.decision_function(rows[test]), atol=1e-3)


def test_regression_with_a_mask_equals_the_reference_pipeline():
    rng = np.random.default_rng(0)
    data, _ = simulate_maps(rng, 24)
    age = rng.normal(50, 10, 24)
    data[:, :200] -= (0.004 * age[:, None]).astype("f4")
    options = {"select": "t", "cut": "top", "cut_level": 50}
    result, outer_splits = run_cross_validation(
        data, Design(Variable("age", age)), options, CrossValidation("plain-loo", np.arange(24))
    )
    expected, intercepts = np.zeros((2, 24))
    for train, test in outer_splits:
        values = (
            SelectKBest(f_regression, k=50).fit(data[train].astype(float), age[train]).transform(data).astype(float)
        )
        values -= values[train].mean(0)
        values /= np.sqrt((values[train] ** 2).sum(1).mean())
        mean = age[train].mean()
        deviation = age[train].std(ddof=1)
        estimator = SVR(kernel="linear", tol=1e-6).fit(values[train], (age[train] - mean) / deviation)
        expected[test] = mean + deviation * estimator.predict(values[test])
        intercepts[test] = mean + deviation * estimator.intercept_
    np.testing.assert_allclose(result.outputs[0], expected, atol=0.01)
    assert result.scores.r == pytest.approx(np.corrcoef(expected - intercepts, age)[0, 1], abs=1e-4)


def test_one_class_is_trained_on_the_controls_only():
    data, design = simulate_study(2, effect=4)
    result, outer_splits = run_cross_validation(data, design, {"machine": "one-class", "scale": "standard"})
    for train, test in outer_splits:
        controls = data[train[design.target.values[train] == 0]]
        reference = make_pipeline(StandardScaler(), OneClassSVM(nu=0.1, gamma=1 / 60, tol=1e-7)).fit(controls)
        np.testing.assert_allclose(result.outputs[0, test], -reference.decision_function(data[test]), atol=1e-4)
    assert result.score > 0.9


def test_forward_selection_equals_a_reference_search():
    data, design = simulate_study(2, rows=40, effect=0.7, columns=8)
    labels = design.target.values
    actual = Classifier(select="score", max_features=2, scale="raw", no_kernel_scaling=True).fit(data, labels)
    inner_splits = list_index_pairs(split_inner_folds(np.ones(40, bool), labels, np.arange(40), 5))
    svc = SVC(kernel="linear", class_weight="balanced")
    reference = SequentialFeatureSelector(svc, n_features_to_select=2, cv=inner_splits, scoring="balanced_accuracy")
    assert (actual.coef_[0] != 0).tolist() == reference.fit(data, labels).get_support().tolist()

    def compute_scatter_ratio(columns):
        return data[:, columns].var(0).sum() / sum(data[labels == k][:, columns].var(0).sum() / 2 for k in (0, 1))

    expected_columns = []
    for _ in range(3):
        expected_columns.append(
            max(
                set(range(8)) - set(expected_columns),
                key=lambda column: compute_scatter_ratio([*expected_columns, column]),
            )
        )
    kept = FeatureSelector(select="scatter", max_features=3, scale="raw").fit(data, labels).get_support(indices=True)
    assert kept.tolist() == sorted(expected_columns)


@pytest.mark.parametrize("class_count", [2, 3])
def test_probabilities_are_calibrated(class_count):
    data, design = simulate_study(class_count, rows=1800, effect=0.7, columns=6)
    labels = design.target.values
    estimator = Classifier(probability=True).fit(data[:900], labels[:900])
    probabilities = estimator.predict_proba(data[900:])
    truth = labels[900:]
    assert log_loss(truth, probabilities) < 0.9 * np.log(class_count)
    assert probabilities.max(1).mean() == pytest.approx(
        balanced_accuracy_score(truth, probabilities.argmax(1)), abs=0.05
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"C": np.inf}, "no hard margin"),
        ({"machine": "nu-svc", "nu": 0.9, "class_weight": "none"}, "must be below 0.667"),
        ({"machine": "nu-svc", "nu": 0.05}, "overlap too much"),
        ({"C": 1e12}, "did not converge"),
        ({"C": range(1, 50), "gamma": range(1, 50), "kernel": "rbf"}, "over 1,000 combinations"),
        ({"gamma": 2}, "would have no effect"),
        ({"cut": "top"}, "would have no effect"),
        ({"machine": "knn", "neighbours": 99}, "more than the 60"),
    ],
)
def test_an_infeasible_fit_or_invalid_option_raises_input_error(options, message):
    data, design = simulate_study(3, rows=60, effect=0.3, columns=2)
    with pytest.raises(InputError, match=message):
        Classifier(**options).fit(data, design.target.values == 0)


def test_variance_inflation_is_that_of_a_regression():
    data = simulate_study(2, columns=5)[0].astype(float)
    others = np.c_[np.ones(30), data[:, 1:]]
    residual = np.linalg.lstsq(others, data[:, 0])[1][0]
    assert compute_variance_inflation(data)[0] == pytest.approx(30 * data[:, 0].var() / residual)
    assert np.isinf(compute_variance_inflation(np.c_[data, data[:, :2].sum(1)])).tolist() == [1, 1, 0, 0, 0, 1]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        Classifier(),
        Classifier(kernel="rbf", C=(1, 10)),
        Classifier(probability=True),
        Regressor(),
        OneClass(),
        FeatureSelector(),
    ],
    ids=repr,
)
def test_estimators_pass_scikit_learns_checks(estimator):
    check_estimator(estimator)


def test_a_fit_is_compared_only_with_permutations_that_have_a_solution():
    data, design = simulate_study(2, effect=8, columns=2)
    spec = ModelSpec.from_method(Method(machine="nu-svc", nu=0.2), design)
    result = cross_validate(
        build_features(data, design.get_confound_matrix(), spec),
        design,
        CrossValidation("holdout", np.arange(30)),
        spec,
        permutations=20,
    )
    assert (result.score, result.unsolved_count, result.p_value) == (1, 20, None)


@pytest.mark.parametrize("class_count", [0, 3])
def test_intervals_cover_the_score_on_new_samples(class_count):
    covered = []
    for seed in range(60):
        data, design = simulate_study(class_count, seed, rows=1040, effect=0.6, columns=12)
        training_design = Design(replace(design.target, values=design.target.values[:40]))
        spec = ModelSpec.from_method(Method(), training_design)
        features = Features(data[:40])
        result = cross_validate(
            features,
            training_design,
            CrossValidation("kfold", np.arange(40), folds=5),
            spec,
            permutations=19,
            seed=seed,
        )
        predicted = spec.task.predict(refit_model(features, training_design, spec).model.compute_outputs(data[40:]))
        truth = design.target.values[40:]
        score = balanced_accuracy_score(truth, predicted) if class_count else np.corrcoef(predicted, truth)[0, 1]
        low, high = result.intervals[spec.task.measure]
        covered.append(low <= score <= high)
    assert np.mean(covered) >= 0.9


def test_feature_selector_treats_an_integer_target_as_continuous():
    rng = np.random.default_rng(0)
    age, values = rng.integers(20, 80, 60), rng.normal(size=(60, 30))
    values[:, 3] += age / 20
    assert FeatureSelector().fit(values, age).get_support(indices=True).tolist() == [3]
    assert FeatureSelector(cut="top", cut_level=2).fit(values, age).get_support().sum() == 2
