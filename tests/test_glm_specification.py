"""Explicit design matrices, contrasts, variance groups and exchangeability blocks."""

import numpy as np
import pytest
from conftest import build_two_group_design
from scipy import linalg, stats
from test_vbm import specify_target

from neurosvm.errors import InputError
from neurosvm.stats.permutations import generate_permutations
from neurosvm.vbm.design import Variable
from neurosvm.vbm.inference import InferenceOptions, infer_contrasts, voxelwise_test
from neurosvm.vbm.specification import (
    Contrast,
    DesignMatrix,
    ExchangeabilityBlocks,
    GlmSpecification,
    VarianceFactor,
    VarianceGroups,
)


def infer_contrast(data, specification, space=None, **options):
    return infer_contrasts(data, [specification], space, InferenceOptions(**options))[0]


def specify_interaction(labels, age, weights, variance_factors=()):
    """Group by age, with a row for each unit and one exchangeability block."""
    z_age = stats.zscore(age)
    regressors = np.c_[np.ones(len(age)), labels, z_age, labels * z_age]
    return GlmSpecification(
        DesignMatrix(regressors, ("intercept", "group", "age", "group:age")),
        Contrast("effect", np.array(weights)),
        VarianceGroups(variance_factors),
        ExchangeabilityBlocks(units=np.arange(len(age)), blocks=np.zeros(len(age), int)),
    )


def compute_ols_statistic(data, regressors, weights):
    """The textbook t for a vector of `weights`, or F for a matrix."""
    coefficients, sums_of_squares, *_ = np.linalg.lstsq(regressors, data.astype(float))
    variances = sums_of_squares / (len(regressors) - regressors.shape[1])
    effects = weights @ coefficients
    covariance = weights @ np.linalg.inv(regressors.T @ regressors) @ weights.T
    if weights.ndim == 1:
        return effects / np.sqrt(covariance * variances)
    return np.sum(effects * np.linalg.solve(covariance, effects), axis=0) / len(weights) / variances


@pytest.mark.parametrize(
    "weights",
    [[0, 0, 0, 1], [0, 0, -2, -2], [[0, 1, 0, 0], [0, 0, 0, 1]], [[0, 1, 1, 0], [0, 0, 1, -1]]],
    ids=["interaction", "slope_of_cases", "f_of_columns", "f_of_combinations"],
)
def test_explicit_specification_matches_ordinary_least_squares(simulated_study, weights):
    data, _, labels, age = simulated_study
    specification = specify_interaction(labels, age, weights)
    regressors = specification.design_matrix.values
    weights = specification.contrast.weights
    result = infer_contrast(data, specification, permutation_count=49, seed=3)

    expected = compute_ols_statistic(data, regressors, weights)
    is_t_test = weights.ndim == 1
    expected_p = 2 * stats.t.sf(np.abs(expected), 26) if is_t_test else stats.f.sf(expected, 2, 26)
    assert (result.test, result.df) == (("Student's t", (26,)) if is_t_test else ("F", (2, 26)))
    np.testing.assert_allclose(result.statistic, expected, atol=1e-4)
    np.testing.assert_allclose(result.p["uncorrected"], expected_p, rtol=1e-3)

    # Freedman-Lane: refit the permuted residuals of the null model.
    null_model = regressors @ linalg.null_space(np.atleast_2d(weights))
    residuals = data - null_model @ np.linalg.lstsq(null_model, data)[0]
    orders = generate_permutations(np.arange(30), np.zeros(30), 49, np.random.default_rng([3, 0])).orders
    maxima = [np.abs(compute_ols_statistic(residuals, regressors[order], weights)).max() for order in orders]
    expected_fwe = (1 + np.sum(maxima >= np.abs(expected)[:, None], axis=1)) / 50
    np.testing.assert_allclose(result.p["fwe"], np.maximum(expected_fwe, result.p["uncorrected"]))


def test_cell_means_contrast_matches_two_group_design(simulated_study):
    data, space, labels, _ = simulated_study
    specification = GlmSpecification(
        DesignMatrix(np.c_[~labels, labels], ("control", "case")),
        Contrast("group", np.array([-1, 1]), "Cohen's d"),
        VarianceGroups((VarianceFactor("group", labels.astype(int)),)),
        ExchangeabilityBlocks(units=np.arange(30), blocks=np.zeros(30, int)),
    )
    result = infer_contrast(data, specification, space, permutation_count=49)
    expected = voxelwise_test(data, build_two_group_design(labels), space, resamplings=49)
    assert (result.test, result.effect_name) == ("Welch's t", "Cohen's d")
    np.testing.assert_allclose(result.statistic, expected.statistic, atol=1e-4)
    np.testing.assert_allclose(result.effect_size, expected.effect_size, atol=1e-4)
    np.testing.assert_array_equal(result.p["clusterfwe"], expected.p["clusterfwe"])


@pytest.mark.parametrize(
    ("weights", "variance_factors", "message"),
    [
        ([0, 1], (), r"`contrast` has shape \(1, 2\); expected \(1, 4\)"),
        ([0, 0, 0, 0], (), "no non-zero weight"),
        ([1, 0, 0, 0], (), "has no intercept"),
        ([0, 1, 0, 0], (VarianceFactor("site", np.arange(3)),), r"`codes` has shape \(3,\); expected \(30,\)"),
    ],
)
def test_invalid_specification_is_rejected(simulated_study, weights, variance_factors, message):
    data, _, labels, age = simulated_study
    with pytest.raises(InputError, match=message):
        infer_contrast(data, specify_interaction(labels, age, weights, variance_factors))


def test_paired_specification_has_subject_means_and_one_variance():
    subject = Variable.from_labels("subject", list("abcabc"))
    specification = specify_target(build_two_group_design(np.arange(6) >= 3, cv_group=subject))
    expected_names = ("intercept", "group[case]", "subject[b]", "subject[c]")
    assert specification.design_matrix.column_names == expected_names
    assert specification.contrast.weights.tolist() == [[0, 2, 0, 0]]
    assert specification.variance_groups.factors == ()
    assert specification.exchangeability.blocks.tolist() == [0, 1, 2, 0, 1, 2]
