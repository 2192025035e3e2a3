"""Kernels, learners and scores against published values, and against R (see data/make_r_reference.R)."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_iris

from neurosvm.learn.confusion import confusion_statistics
from neurosvm.learn.estimators import Classifier, OneClass, Regressor
from neurosvm.learn.kernels import kernel_matrix
from neurosvm.learn.ranking import cat_scores, compute_local_fdr, compute_null_p_values

REFERENCE = json.loads((Path(__file__).parent / "data/r_reference.json").read_text())
X, X_TEST, LABELS, Y = (np.array(REFERENCE[name]) for name in ("x", "new", "three", "y"))
R_COMPATIBLE_OPTIONS = {"no_kernel_scaling": True, "class_weight": "none"}
PARAMETERS = {
    "linear": {},
    "polynomial": {"degree": 2, "gamma": 0.3, "offset": 1.5},
    "rbf": {"gamma": 0.3},
    "sigmoid": {"gamma": 0.03, "offset": 0.1},
    "laplace": {"gamma": 0.3},
    "bessel": {"gamma": 0.7, "order": 2, "degree": 2},
    "anova": {"gamma": 0.3, "degree": 2},
    "spline": {},
}


def test_the_iris_fit_equals_published_values():
    x, y = (values[50:] for values in load_iris(return_X_y=True))
    x = x[:, [0, 2]]
    estimator = Classifier(C=1, **R_COMPATIBLE_OPTIONS).fit(x, y)
    np.testing.assert_allclose(np.abs(estimator.coef_[0]) * x.std(axis=0, ddof=1), [0.6035, 3.1493], atol=1e-4)
    assert estimator.objective_[0] == pytest.approx(20.8588, abs=1e-4)
    assert (len(estimator.support_), np.sum(estimator.predict(x) != y)) == (26, 7)


def test_kernels_equal_known_values():
    values = [kernel_matrix([-1, 0, 1], [0, 1, 2], name).item() for name in ("linear", "polynomial", "rbf")]
    assert values == pytest.approx([2, 27, 0.04978707])


def test_confusion_statistics_equal_carets():
    statistics = confusion_statistics([[15, 20], [7, 64]], ["case", "control"])
    names = ["accuracy", "no_information_rate", "no_information_p", "kappa", "mcnemar_p"]
    assert [statistics[name] for name in names] == pytest.approx([0.7453, 0.6698, 0.05839, 0.3643, 0.02092], rel=2e-4)
    assert statistics["accuracy_interval"] == pytest.approx([0.6514, 0.8249], abs=5e-5)
    case = statistics["classes"]["case"]
    assert (case["balanced_accuracy"], case["negative_predictive_value"]) == pytest.approx((0.6650, 64 / 84), abs=5e-5)


@pytest.mark.parametrize("kernel", PARAMETERS)
def test_kernels_equal_kernlabs(kernel):
    np.testing.assert_allclose(
        kernel_matrix(X[:5], X_TEST[:4], kernel, **PARAMETERS[kernel]), REFERENCE["kernels"][kernel], rtol=1e-6
    )


@pytest.mark.parametrize("kernel", REFERENCE["kernlab"])
def test_c_svc_equals_kernlabs(kernel):
    estimator = Classifier(kernel=kernel, C=2, **PARAMETERS[kernel], **R_COMPATIBLE_OPTIONS).fit(X, LABELS > 0)
    np.testing.assert_allclose(estimator.decision_function(X_TEST), REFERENCE["kernlab"][kernel]["decision"], atol=2e-3)
    assert estimator.objective_[0] == pytest.approx(REFERENCE["kernlab"][kernel]["objective"], rel=1e-4)


def test_learners_equal_e1071s():
    rbf = {"kernel": "rbf", "gamma": 0.3, "no_kernel_scaling": True}
    # e1071's decisions are positive for the first class, and for inliers.
    estimators = {
        "weighted": (Classifier(C=2, class_weight={False: 3}, **rbf).fit(X, LABELS > 0), -1),
        "nu-svc": (Classifier(machine="nu-svc", nu=0.4, class_weight="none", **rbf).fit(X, LABELS > 0), -1),
        "pairs": (Classifier(C=0.5, **R_COMPATIBLE_OPTIONS).fit(X, 2 - LABELS), 1),
        "epsilon-svr": (Regressor(C=2, epsilon=0.2, **rbf).fit(X, Y), 1),
        "nu-svr": (Regressor(machine="nu-svr", C=2, nu=0.4, no_kernel_scaling=True).fit(X, Y), 1),
        "one-class": (OneClass(nu=0.3, **rbf).fit(X), -1),
    }
    for name, (estimator, sign) in estimators.items():
        expected = np.reshape(REFERENCE["e1071"][name]["output"], (len(X_TEST), -1))
        np.testing.assert_allclose(sign * estimator.model_.compute_outputs(X_TEST).T, expected, atol=1e-3, err_msg=name)
        assert estimator.support_.tolist() == REFERENCE["e1071"][name]["support"], name


def test_cat_scores_equal_sdas():
    wide = np.array(REFERENCE["wide"], "f4")
    groups = np.array(REFERENCE["groups"])
    for name, (values, labels) in {"wide": (wide, groups), "two": (wide, groups > 0), "tall": (X, LABELS)}.items():
        np.testing.assert_allclose(cat_scores(values, labels), REFERENCE["cat"][name], atol=1e-4)


def test_local_fdr_selects_the_features_that_fdrtool_selects():
    actual = compute_local_fdr(compute_null_p_values(np.array(REFERENCE["scores"])))
    expected = np.array(REFERENCE["local_fdr"])
    assert np.abs(actual - expected).mean() < 0.02
    assert np.sum((actual < 0.8) != (expected < 0.8)) <= 3
