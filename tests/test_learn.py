"""The default linear SVM, its folds and its permutation test, against plain scikit-learn pipelines."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import build_two_group_design, simulate_maps
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from sklearn.feature_selection import f_classif
from sklearn.linear_model import LinearRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from neurosvm._utils.threads import limit_threads
from neurosvm.learn.features import Features, Selection
from neurosvm.learn.folds import CrossValidation
from neurosvm.learn.models import fit_covariates_model
from neurosvm.learn.scores import Scores
from neurosvm.learn.selection import build_features
from neurosvm.learn.specification import ModelSpec
from neurosvm.learn.transformers.confounds import ConfoundRegressor
from neurosvm.learn.validation import cross_validate, generate_label_permutations
from neurosvm.learn.weights import WeightCollector, build_region_rows
from neurosvm.settings import CV_SCHEMES, Analysis
from neurosvm.vbm.design import Variable

DEFAULTS = Analysis(target="group")


def compute_reference_mask(values, labels, analysis, shape):
    f, p = f_classif(values, labels)
    mask = {
        "p": lambda: p < analysis.threshold,
        "fwe": lambda: p < analysis.threshold / len(p),
        "fdr": lambda: stats.false_discovery_control(p) <= analysis.threshold,
        "top": lambda: np.zeros(len(p), bool),
    }[analysis.cut]()
    is_increased = values[labels].mean(0) > values[~labels].mean(0)
    for signed_mask in (mask & is_increased, mask & ~is_increased):
        clusters = ndimage.label(signed_mask.reshape(shape))[0].ravel()
        mask[signed_mask & (np.bincount(clusters)[clusters] < analysis.min_cluster)] = False
    min_count = int(analysis.threshold) if analysis.cut == "top" else analysis.min_features or 100
    return mask if mask.sum() >= min_count else f >= np.sort(f)[-min_count]


def fit_reference_fold(data, covariates, labels, train, model, analysis, shape):
    """Fit the same steps with scikit-learn on the training rows, and return decisions and weights."""
    values = data.astype(float)
    if covariates.size:
        values -= LinearRegression().fit(covariates[train], values[train]).predict(covariates)
    mask = compute_reference_mask(values[train], labels[train], analysis, shape) if model == "vbm-mask" else slice(None)
    scaler = StandardScaler(with_std=model == "standardised").fit(values[train][:, mask])
    values = scaler.transform(values[:, mask])
    rms_norm = np.sqrt((values[train] ** 2).sum(1).mean())
    svc = SVC(kernel="linear", class_weight="balanced", tol=1e-7).fit(values[train] / rms_norm, labels[train])
    weights = np.zeros(data.shape[1])
    weights[mask] = svc.coef_[0] / rms_norm / (scaler.scale_ if scaler.with_std else 1)
    return svc.decision_function(values / rms_norm), weights


def build_model_features(model, data, design, space, analysis=DEFAULTS):
    select = ("t",) if model == "vbm-mask" else ()
    method = replace(analysis.method, select=select, scale="standard" if model == "standardised" else "raw")
    return build_features(data, design.get_confound_matrix(), ModelSpec.from_method(method, design), space)


def simulate_cohort(seed, rows=26, effect=0.06):
    rng = np.random.default_rng(seed)
    data, space = simulate_maps(rng, rows)
    labels = rng.permutation(np.arange(rows) < 0.4 * rows)
    tiv = rng.normal(1500, 120, rows) + 40 * labels
    data += np.outer(tiv / 1500 - 1, rng.random(data.shape[1]) * 0.5)
    data[labels, :400] -= effect
    return data, space, labels, tiv


def assert_folds_match(model, data, space, labels, design, analysis):
    features = build_model_features(model, data, design, space, analysis)
    scheme = CrossValidation.from_settings(design, replace(analysis, draws=1))
    batches = []
    cross_validate(features, design, scheme, permutations=0, batch_callback=batches.append)
    (fitted,) = batches
    covariates = np.hstack([np.empty((len(labels), 0)), *(v.encode_columns() for v in design.confounds)])
    folds = zip(fitted.batch.folds.train, fitted.outputs[:, 0], fitted.iter_weights(), strict=True)
    for train, decisions, weights in folds:
        expected_decisions, expected_weights = fit_reference_fold(
            data, covariates, labels, train, model, analysis, space.grid.shape
        )
        np.testing.assert_allclose(decisions, expected_decisions, atol=2e-4)
        np.testing.assert_allclose(weights, expected_weights, atol=1e-3 * np.abs(expected_weights).max())


@pytest.mark.parametrize("model", ["whole-brain", "vbm-mask", "standardised"])
@pytest.mark.parametrize("cv", ["loo", "plain-loo", "kfold", "holdout"])
@pytest.mark.parametrize(("effect", "is_adjusted"), [(0.06, False), (0.06, True), (0, True)])
def test_each_fold_equals_the_reference_pipeline(model, cv, effect, is_adjusted):
    data, space, labels, tiv = simulate_cohort(1, effect=effect)
    design = build_two_group_design(labels, covariates=(Variable("tiv", tiv),) if is_adjusted else ())
    assert_folds_match(model, data, space, labels, design, replace(DEFAULTS, cv=cv, min_features=20))


@pytest.mark.parametrize(
    "rule",
    [{"cut": "fdr"}, {"cut": "fwe"}, {"cut": "top", "cut_level": 250}, {"min_cluster": 8}],
)
def test_each_cut_equals_the_reference_pipeline(rule):
    data, space, labels, tiv = simulate_cohort(2, effect=0.08)
    design = build_two_group_design(labels, covariates=(Variable("tiv", tiv),))
    assert_folds_match("vbm-mask", data, space, labels, design, replace(DEFAULTS, min_features=5, **rule))


@pytest.mark.parametrize("model", ["whole-brain", "vbm-mask"])
def test_a_site_unseen_in_training_gets_the_mean_site_effect(model):
    data, space, labels, tiv = simulate_cohort(3, rows=36)
    site = Variable.from_labels("site", np.arange(36) % 4)
    data += 0.03 * site.values[:, None]
    design = build_two_group_design(labels, covariates=(Variable("tiv", tiv),), site=site, cv_group=site)
    assert_folds_match(model, data, space, labels, design, replace(DEFAULTS, cv="logo", cv_group="site"))


@pytest.mark.parametrize("model", ["whole-brain", "vbm-mask"])
def test_a_larger_study_with_uneven_folds_equals_the_reference_pipeline(model):
    data, space, labels, tiv = simulate_cohort(5, rows=107)
    design = build_two_group_design(labels, covariates=(Variable("tiv", tiv), Variable("age", np.arange(107.0) % 40)))
    assert_folds_match(model, data, space, labels, design, replace(DEFAULTS, cv="kfold"))


@given(
    st.sampled_from([(7, 9000), (9, 20), (530, 2100)]),
    st.integers(0, 10**6),
    st.lists(st.sampled_from([0, 0.001, 0.3, 1]), min_size=1, max_size=4),
)
def test_each_folds_gram_matrix_is_that_of_its_scaled_columns(shape, seed, fractions):
    rng = np.random.default_rng(seed)
    data = rng.normal(3, 1, shape)
    features = Features(data)
    column_sets = [np.flatnonzero(rng.random(shape[1]) < fraction).astype(np.int32) for fraction in fractions]
    columns = np.concatenate(column_sets)
    selection = Selection(np.cumsum([0, *map(len, column_sets)]), columns, rng.random(len(columns), np.float32))
    for fold, gram in enumerate(features.compute_grams(selection)):
        selected = selection.get_fold(fold)
        rows = (data - data.mean(axis=0))[:, selected.columns] * selected.scales
        np.testing.assert_allclose(gram, rows @ rows.T, atol=1e-5 * len(selected.columns))


@given(st.integers(0, 10**6), st.integers(0, 7), st.sampled_from([0, 0.05]))
def test_the_bounds_exclude_no_selected_voxel_for_any_held_out_rows(seed, count, effect):
    data, space, labels, tiv = simulate_cohort(seed, rows=18, effect=effect)
    data[0] *= 1.3
    design = build_two_group_design(labels, covariates=(Variable("tiv", tiv),))
    analysis = replace(DEFAULTS, min_features=5)
    test = np.random.default_rng(seed).permuted(np.tile(np.arange(18) < count, (12, 1)), axis=1)
    features = build_model_features("vbm-mask", data, design, space, analysis)
    selector = next(features.iter_selectors(labels[None]))
    selection = selector(~test, ConfoundRegressor.fit(design.get_confound_matrix(), ~test))
    for fold, train in enumerate(~test):
        values = data[train].astype(float)
        values -= LinearRegression().fit(tiv[train, None], values).predict(tiv[train, None])
        expected = compute_reference_mask(values, labels[train], analysis, space.grid.shape)
        assert selection.get_fold(fold).columns.tolist() == np.flatnonzero(expected).tolist()


@pytest.mark.parametrize("model", ["vbm-mask", "standardised"])
def test_permuted_scores_equal_the_reference_pipeline(model):
    data, space, labels, tiv = simulate_cohort(4, rows=20)
    design = build_two_group_design(labels, covariates=(Variable("tiv", tiv),))
    scheme = CrossValidation("plain-loo", np.arange(20))
    result = cross_validate(build_model_features(model, data, design, space), design, scheme, permutations=4)
    for order, scores in zip(generate_label_permutations(design, 4, 0).orders, result.null, strict=True):
        permuted = labels[order]
        row_indices = np.arange(20)
        expected = [
            fit_reference_fold(data, tiv[:, None], permuted, row_indices != i, model, DEFAULTS, space.grid.shape)[0][i]
            for i in row_indices
        ]
        assert scores.balanced_accuracy == pytest.approx(balanced_accuracy_score(permuted, np.array(expected) > 0))
        assert scores.auc == pytest.approx(roc_auc_score(permuted, expected), abs=0.011)


@pytest.mark.parametrize("model", ["whole-brain", "vbm-mask"])
@pytest.mark.parametrize(("cases", "tiv_difference"), [(20, 0), (12, 0), (20, 2)])
def test_null_cohorts_score_at_chance(model, cases, tiv_difference):
    """A mask made from all subjects scores near 1 here, and covariates fitted with the label near 0.8."""
    rng = np.random.default_rng(cases + tiv_difference)
    accuracies = []
    for _ in range(100):
        data, space = simulate_maps(rng, 40, (20, 20, 20))
        labels = rng.permutation(np.arange(40) < cases)
        tiv = 1500 + 120 * (rng.normal(size=40) + tiv_difference * labels)
        data *= (tiv / 1500)[:, None].astype("f4")
        design = build_two_group_design(labels, covariates=(Variable("tiv", tiv),))
        scheme = CrossValidation.from_settings(design, replace(DEFAULTS, draws=2))
        result = cross_validate(build_model_features(model, data, design, space), design, scheme, permutations=0)
        accuracies.append(result.scores.balanced_accuracy)
    assert 0.45 < np.mean(accuracies) < 0.55


def test_results_do_not_depend_on_the_thread_count():
    data, space, labels, _ = simulate_cohort(5)
    design = build_two_group_design(labels)
    results = []
    for threads in (1, 3):
        with limit_threads(threads):
            features = build_model_features("vbm-mask", data, design, space)
            results.append(cross_validate(features, design, CrossValidation("loo", np.arange(26)), permutations=49))
    assert results[0].null == results[1].null
    assert results[0].p_value == 1 / 50
    low, high = results[0].intervals["balanced_accuracy"]
    assert 0.5 < low < results[0].scores.balanced_accuracy <= high


@given(st.sampled_from(CV_SCHEMES), st.integers(0, 100), st.booleans())
def test_no_scheme_splits_a_group_or_trains_on_a_test_row(cv, seed, has_mixed_groups):
    rng = np.random.default_rng(seed)
    subjects = np.repeat(np.arange(12), rng.integers(2, 4, 12))
    labels = np.arange(len(subjects)) % 2 == 0 if has_mixed_groups else subjects < 5
    design = build_two_group_design(labels, cv_group=Variable.from_labels("subject", subjects))
    folds = CrossValidation.from_settings(design, replace(DEFAULTS, cv=cv, cv_group="subject")).split(labels, rng)
    for train, test in zip(folds.train, folds.test, strict=True):
        assert test.any()
        assert not set(subjects[train]) & set(subjects[test])
    assert cv == "holdout" or folds.test.any(0).all()
    permuted = labels[design.first_rows][generate_label_permutations(design, 20, 0).orders][:, design.units]
    for row in permuted:
        fractions = np.bincount(subjects, row) / np.bincount(subjects)
        assert (
            (fractions == np.bincount(subjects, labels) / np.bincount(subjects)).all()
            if has_mixed_groups
            else set(fractions) == {0, 1}
        )


def test_rebalancing_gives_every_fold_the_same_group_sizes():
    labels = np.arange(17) < 6
    folds = CrossValidation.from_settings(build_two_group_design(labels), DEFAULTS).split(
        labels, np.random.default_rng(0)
    )
    assert len(np.unique(folds.test, axis=0)) == len(folds) == 6 * 11
    assert set((folds.train & labels).sum(1)) == {5}
    assert set((folds.train & ~labels).sum(1)) == {10}


@given(st.lists(st.integers(-3, 3), min_size=6, max_size=30))
def test_scores_equal_scikit_learns(values):
    decisions = np.array(values, float)
    labels = np.arange(len(values)) % 3 == 0
    scores = Scores.from_decisions(decisions, labels)
    assert scores.auc == pytest.approx(roc_auc_score(labels, decisions))
    assert scores.balanced_accuracy == pytest.approx(balanced_accuracy_score(labels, decisions > 0))


def test_the_region_with_the_simulated_effect_ranks_first():
    data, space, labels, _ = simulate_cohort(6, effect=0.1)
    design = build_two_group_design(labels)
    regions = np.minimum(np.arange(data.shape[1]) // 400 + 1, 4) % 4
    features = build_model_features("vbm-mask", data, design, space)
    collector = WeightCollector(features, regions, region_count=5)
    cross_validate(
        features, design, CrossValidation("loo", np.arange(26)), permutations=0, batch_callback=collector.add_batch
    )
    (maps,) = collector.compute_maps(design.get_confound_matrix())
    rows = build_region_rows(
        maps, collector.selection_frequency, regions, ("unlabelled", "affected", "b", "c", "empty"), ("case", "control")
    )
    assert (rows[0]["region"], rows[0]["expected_rank"]) == ("affected", 1)
    assert rows[0]["speaks_for"] == "control"
    assert sum(row["weight_percent"] for row in rows) == pytest.approx(100)
    np.testing.assert_allclose(maps.pattern, np.cov(data.T) @ maps.weight, atol=1e-5)


@given(st.integers(3, 20), st.integers(3, 20), st.integers(2, 6))
def test_k_fold_trains_every_fold_on_the_same_group_sizes(cases, controls, k):
    labels = np.arange(cases + controls) < cases
    folds = CrossValidation("kfold", np.arange(len(labels)), folds=k).split(labels, np.random.default_rng(0))
    assert (folds.test.sum(0) == 1).all()
    assert set((folds.train & labels).sum(1)) == {cases + cases // -k}
    assert set((folds.train & ~labels).sum(1)) == {controls + controls // -k}


def test_the_covariates_model_identifies_the_site_term_by_name():
    site = Variable.from_labels("site", np.arange(12) % 2)
    variables = (Variable("age", np.arange(12.0)), replace(site))
    design = build_two_group_design(np.arange(12) < 6, site=site)
    result = fit_covariates_model(variables, design, replace(DEFAULTS, permutations=0))
    assert [term.is_site for term in result.refit.model.terms] == [False, True]
