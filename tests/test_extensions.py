"""Learners and in-fold transformers that are registered from outside the package."""

import subprocess
import sys
from dataclasses import replace
from typing import ClassVar

import numpy as np
import pytest
from conftest import build_two_group_design
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_classif
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LinearRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.preprocessing import StandardScaler

from neurosvm.errors import InputError
from neurosvm.io.archive import load_archive, save_archive
from neurosvm.learn.dual_model import DualModel
from neurosvm.learn.folds import CrossValidation, split_inner_folds
from neurosvm.learn.learners import list_learners, register_learner, unregister_learner
from neurosvm.learn.learners.base import DualSolution, Learner
from neurosvm.learn.models import ModelResult, brain_model
from neurosvm.learn.transformers import list_transformers, register_transformer, unregister_transformer
from neurosvm.learn.transformers.base import Transformer
from neurosvm.learn.validation import generate_label_permutations
from neurosvm.settings import Analysis
from neurosvm.vbm.design import Variable

ROW_COUNT = 32
FEATURE_COUNT = 210  # too many for drop-column importance, which would repeat the cross-validation
PERMUTATION_COUNT = 19
ANALYSIS = Analysis(target="group", machine="ridge", cv="kfold", folds=4, permutations=PERMUTATION_COUNT)


class Ridge(Learner):
    """Kernel ridge regression of the class signs, with the penalty 1 / C."""

    title = "a kernel ridge classifier"
    supports_classification = True
    default_parameters: ClassVar = {"C": 1}

    def fit_contrast(self, training, sample_weights):
        penalty = np.diag(1 / (training.candidate["C"] * sample_weights))
        return DualSolution(np.linalg.solve(training.get_training_kernel() + penalty, training.targets), 0.0)


class TanhRidge(Ridge):
    """A learner whose outputs are not a kernel expansion."""

    def compute_outputs(self, model, kernel, task):
        return np.tanh(super().compute_outputs(model, kernel, task))


class WhitenedPCA(Transformer):
    """Records its inputs in `fit_inputs` and `transform_inputs`."""

    fit_inputs: ClassVar = []
    transform_inputs: ClassVar = []

    def fit(self, training, method):
        self.fit_inputs.append(training)
        pca = PCA(method.components, svd_solver="full").fit(training.values.astype(float))
        return {"mean": pca.mean_, "axes": pca.components_ / np.sqrt(pca.explained_variance_)[:, None]}

    def transform(self, state, samples):
        self.transform_inputs.append(samples)
        return (samples.values - state["mean"]) @ state["axes"].T


class BestFeatures(Transformer):
    is_supervised = True

    def fit(self, training, method):
        selector = SelectKBest(f_classif, k=method.components).fit(training.values.astype(float), training.labels)
        return {"columns": selector.get_support(indices=True)}

    def transform(self, state, samples):
        assert samples.labels is None
        return samples.values[:, state["columns"]]


class ConfoundAppender(Transformer):
    def fit(self, training, method):
        return {}

    def transform(self, state, samples):
        return np.c_[samples.values[:, :3], samples.confounds]


class RowDropper(ConfoundAppender):
    def transform(self, state, samples):
        return samples.values[1:]


LEARNERS = {"ridge": Ridge, "tanh-ridge": f"{__name__}:TanhRidge"}
TRANSFORMERS = {"whiten": WhitenedPCA, "best": BestFeatures, "append": ConfoundAppender, "drop": RowDropper}


@pytest.fixture(autouse=True)
def registered_extensions():
    builtin_names = [list_learners(), list_transformers()]
    for name, learner in LEARNERS.items():
        register_learner(name, learner)
    for name, transformer in TRANSFORMERS.items():
        register_transformer(name, transformer)
    WhitenedPCA.fit_inputs.clear()
    WhitenedPCA.transform_inputs.clear()
    yield
    for name in LEARNERS:
        unregister_learner(name)
    for name in TRANSFORMERS:
        unregister_transformer(name)
    assert [list_learners(), list_transformers()] == builtin_names


def simulate_study():
    """Return data, labels and ages. The ages are distinct, so they identify rows."""
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(ROW_COUNT) < 14).astype(int)
    ages = 20.0 + rng.permutation(ROW_COUNT)
    data = rng.normal(size=(ROW_COUNT, FEATURE_COUNT)) + np.outer(ages / 20, rng.random(FEATURE_COUNT))
    data[:, :40] += 1.2 * labels[:, None]
    return data.astype(np.float32), labels, ages


DATA, LABELS, AGES = simulate_study()
DESIGN = build_two_group_design(LABELS, covariates=(Variable("age", AGES),))


def run_model(**options):
    return brain_model("table", DATA, DESIGN, replace(ANALYSIS, **options), regions=np.arange(FEATURE_COUNT))


def list_validation_runs(permutation_count=PERMUTATION_COUNT):
    """List the labels and folds of the observed run, then those of each permutation."""
    scheme = CrossValidation.from_settings(DESIGN, ANALYSIS)
    orders = generate_label_permutations(DESIGN, permutation_count, ANALYSIS.seed).orders
    return [
        (labels, scheme.split(labels, np.random.default_rng([ANALYSIS.seed, 1, index])))
        for index, labels in enumerate([LABELS, *LABELS[orders]])
    ]


def predict_with_sklearn(labels, train, transformer):
    """Fit the whole pipeline on the rows in the mask `train`, and return the decisions for all rows."""
    values = DATA.astype(float)
    values -= LinearRegression().fit(AGES[train, None], values[train]).predict(AGES[:, None])
    values = StandardScaler().fit(values[train]).transform(values)
    if transformer is not None:
        values = transformer.fit(values[train], labels[train]).transform(values)
    values -= values[train].mean(axis=0)
    values /= np.sqrt(np.square(values[train]).sum(axis=1).mean())
    sample_weights = train.sum() / 2 / np.bincount(labels[train])[labels[train]]
    return KernelRidge(alpha=1).fit(values[train], 2 * labels[train] - 1, sample_weights).predict(values)


def cross_validate_with_sklearn(labels, folds, transformer):
    decisions = np.zeros(ROW_COUNT)
    for train, test in zip(folds.train, folds.test, strict=True):
        decisions[test] = predict_with_sklearn(labels, train, transformer)[test]
    return decisions


@pytest.mark.parametrize(
    ("options", "transformer"),
    [
        ({}, None),
        ({"reduce": "pca", "components": 4}, PCA(4, svd_solver="full")),
        ({"reduce": "whiten", "components": 4}, PCA(4, whiten=True, svd_solver="full")),
        ({"reduce": "best", "components": 6}, SelectKBest(f_classif, k=6)),
    ],
)
def test_validation_permutations_and_refit_equal_a_scikit_learn_loop(options, transformer, tmp_path):
    save_archive(tmp_path / "result.npz", run_model(**options))
    result = load_archive(tmp_path / "result.npz", ModelResult)
    runs = list_validation_runs()
    decisions = [cross_validate_with_sklearn(labels, folds, transformer) for labels, folds in runs]
    np.testing.assert_allclose(result.evaluation.outputs[0], decisions[0], atol=1e-4)
    accuracies = []
    all_scores = [result.evaluation.scores, *result.evaluation.null]
    for (labels, _), expected, scores in zip(runs, decisions, all_scores, strict=True):
        accuracies.append(balanced_accuracy_score(labels, expected > 0))
        assert scores.balanced_accuracy == pytest.approx(accuracies[-1])
        assert scores.auc == pytest.approx(roc_auc_score(labels, expected))
    assert result.evaluation.p_value == pytest.approx(np.mean(np.array(accuracies) >= accuracies[0] - 1e-9))

    expected = predict_with_sklearn(LABELS, np.ones(ROW_COUNT, bool), transformer)
    np.testing.assert_allclose(result.refit.model.compute_outputs(DATA, AGES[:, None])[0], expected, atol=1e-4)
    assert result.spec.learner.title == Ridge.title


def test_a_transformer_is_fitted_on_exactly_the_training_rows_and_without_labels():
    run_model(reduce="whiten", components=4, C=(0.1, 10), permutations=3)
    expected_masks = []
    for labels, folds in [*list_validation_runs(3), (LABELS, None)]:
        for train in np.ones((1, ROW_COUNT), bool) if folds is None else folds.train:  # None is the refit
            expected_masks += [train, *split_inner_folds(train, labels, DESIGN.cv_groups, 5).train]

    standardised_ages = DESIGN.get_confound_matrix()[:, 1]
    masks = [np.isin(standardised_ages, training.confounds[:, 1]) for training in WhitenedPCA.fit_inputs]
    assert sorted(map(tuple, masks)) == sorted(map(tuple, expected_masks))
    for training, mask in zip(WhitenedPCA.fit_inputs, masks, strict=True):
        residuals = DATA[mask] - LinearRegression().fit(AGES[mask, None], DATA[mask]).predict(AGES[mask, None])
        np.testing.assert_allclose(training.values, residuals / residuals.std(axis=0, ddof=1), atol=1e-4)
    assert all(samples.labels is None for samples in WhitenedPCA.fit_inputs + WhitenedPCA.transform_inputs)


@pytest.mark.parametrize("options", [{"reduce": "append", "kernel": "rbf"}, {"machine": "tanh-ridge"}])
def test_the_refitted_model_reproduces_its_training_outputs(options):
    refit = run_model(permutations=0, **options).refit
    np.testing.assert_allclose(refit.model.compute_outputs(DATA, AGES[:, None]), refit.training_outputs, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "is_saveable", "has_weight_maps"),
    [
        ({}, True, True),
        ({"kernel": "rbf"}, True, False),
        ({"machine": "knn"}, True, False),
        ({"kernel": np.inner}, False, False),
        ({"machine": "tanh-ridge"}, False, False),
        ({"reduce": "whiten", "components": 4}, False, False),
    ],
)
def test_a_model_is_saveable_if_it_predicts_without_external_code(options, is_saveable, has_weight_maps):
    result = run_model(permutations=0, **options)
    assert result.refit.is_saveable == is_saveable
    assert bool(result.maps) == has_weight_maps
    model = result.refit.model
    if is_saveable and model.dual_model:
        dual = model.dual_model
        loaded = replace(model, dual_model=DualModel(dual.candidate, dual.support, dual.coefficients, dual.intercepts))
        np.testing.assert_array_equal(
            loaded.compute_outputs(DATA, AGES[:, None]), model.compute_outputs(DATA, AGES[:, None])
        )


def test_invalid_registrations_and_transformer_outputs_raise_input_error():
    with pytest.raises(InputError, match="already registered"):
        register_learner("c-svc", Ridge)
    with pytest.raises(InputError, match="as a class or as 'module:Class'"):
        register_learner("instance", Ridge())
    with pytest.raises(InputError, match="not an externally registered"):
        unregister_transformer("pca")
    with pytest.raises(InputError, match=r"`machine` must be one of .*ridge"):
        run_model(machine="lasso")
    with pytest.raises(InputError, match="`reduce` drop returned shape"):
        run_model(reduce="drop")


def test_listing_the_registries_does_not_import_numpy():
    script = (
        "import sys; from neurosvm.learn import learners, transformers; "
        "learners.list_learners(); transformers.list_transformers(); assert 'numpy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
