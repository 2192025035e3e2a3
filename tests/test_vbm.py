import itertools

import nibabel as nib
import numpy as np
import pytest
from conftest import build_two_group_design, simulate_maps
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats

from neurosvm._utils.threads import limit_threads
from neurosvm.errors import InputError
from neurosvm.learn.models import brain_model
from neurosvm.matrix import FeatureMatrix
from neurosvm.settings import Analysis
from neurosvm.stats.descriptive import compute_fractional_ranks
from neurosvm.stats.permutations import generate_permutations
from neurosvm.vbm.balance import compare_groups
from neurosvm.vbm.cluster_statistics import compute_tfce
from neurosvm.vbm.cluster_table import build_cluster_rows
from neurosvm.vbm.design import Design, Variable
from neurosvm.vbm.design_specification import build_specification
from neurosvm.vbm.glm import VoxelGlm
from neurosvm.vbm.glm_design import build_target_design
from neurosvm.vbm.inference import voxelwise_test
from neurosvm.vbm.space import VoxelSpace


def specify_target(design):
    glm_design = build_target_design(design)
    return build_specification(glm_design, glm_design.hypotheses[0])


def fit_glm(data, design):
    return VoxelGlm(FeatureMatrix(data), specify_target(design))


def test_default_matches_scipy_welch_t(simulated_study):
    data, space, labels, _ = simulated_study
    result = voxelwise_test(data, build_two_group_design(labels), space, resamplings=0)
    cases = data[labels].astype(float)
    controls = data[~labels].astype(float)
    expected = stats.ttest_ind(cases, controls, equal_var=False)
    np.testing.assert_allclose(result.statistic, expected.statistic, atol=1e-4)
    np.testing.assert_allclose(result.p["uncorrected"], expected.pvalue, rtol=1e-3)
    np.testing.assert_allclose(result.p["fdr"], stats.false_discovery_control(expected.pvalue), rtol=1e-3)
    np.testing.assert_array_equal(result.cluster > 0, expected.pvalue < 0.001)
    d = stats.ttest_ind(cases, controls).statistic * np.sqrt(1 / 11 + 1 / 19)
    np.testing.assert_allclose(result.effect_size, d, atol=1e-4)


@pytest.mark.parametrize("equal_variance", [False, True])
def test_three_groups_match_scipy_f(simulated_study, equal_variance):
    data, space, *_ = simulated_study
    codes = np.repeat([0, 1, 2], [7, 9, 14])
    design = Design(Variable("group", codes, ("a", "b", "c")))
    result = voxelwise_test(data, design, space, resamplings=20, equal_variance=equal_variance)
    expected = stats.f_oneway(*(data[codes == c].astype(float) for c in range(3)), equal_var=equal_variance)
    np.testing.assert_allclose(result.statistic, expected.statistic, atol=1e-3)
    np.testing.assert_allclose(result.p["uncorrected"], expected.pvalue, rtol=2e-3)


def test_continuous_target_matches_pearson_correlation(simulated_study):
    data, space, _, age = simulated_study
    result = voxelwise_test(data, Design(Variable("age", age)), space, resamplings=0)
    expected = stats.pearsonr(age[:, None], data.astype(float))
    np.testing.assert_allclose(result.effect_size, expected.statistic, atol=1e-5)
    np.testing.assert_allclose(result.p["uncorrected"], expected.pvalue, rtol=1e-3)


def test_equal_variance_with_covariates_matches_nilearn(simulated_study):
    from nilearn.maskers import NiftiMasker
    from nilearn.mass_univariate import permuted_ols

    data, space, labels, age = simulated_study
    masker = NiftiMasker(nib.Nifti1Image(space.masks[0].astype("u1"), space.affine)).fit()
    sex = np.arange(30) % 2
    design = build_two_group_design(labels, covariates=(Variable("age", age), Variable("sex", sex, ("f", "m"))))
    result = voxelwise_test(data, design, space, resamplings=4000, equal_variance=True)
    expected = permuted_ols(
        labels[:, None] * 1.0, data.astype(float), np.c_[age, sex], n_perm=1500, random_state=0,
        masker=masker, threshold=0.001, verbose=0,
    )  # fmt: skip
    np.testing.assert_allclose(result.statistic, expected["t"][0], atol=1e-4)
    assert (result.p["fwe"] < 0.05).any()
    np.testing.assert_allclose(result.p["fwe"], 10 ** -expected["logp_max_t"][0], atol=0.05)
    np.testing.assert_allclose(result.p["clusterfwe"], 10 ** -expected["logp_max_mass"][0], atol=0.05)


@pytest.mark.parametrize("levels", [2, 3])
def test_screened_permutations_match_refit_of_permuted_residuals(simulated_study, levels):
    data, _, _, age = simulated_study
    codes = np.arange(30) % levels
    design = Design(Variable("group", codes, tuple("abc"[:levels])), (Variable("age", age),))
    confounds = design.get_confound_matrix()
    residuals = data - confounds @ np.linalg.lstsq(confounds, data)[0]
    regressors = np.c_[confounds, codes[:, None] == np.arange(1, levels)]
    hat = regressors @ np.linalg.pinv(regressors)
    squares = (residuals - hat @ residuals) ** 2
    unit_dfs = 1 - np.diag(hat)
    scale = np.sqrt([squares[codes == c].sum(0) / unit_dfs[codes == c].sum() for c in range(levels)])[codes]
    standardised = (residuals - np.average(residuals, axis=0, weights=1 / scale)) / scale
    orders = np.random.default_rng(1).permuted(np.tile(np.arange(30), (8, 1)), axis=1)
    glm = fit_glm(data, design)
    for order, thresholded, complete in zip(
        orders, glm.compute_thresholded_maps(orders, 3), glm.compute_maps(orders), strict=True
    ):
        refitted = voxelwise_test(standardised[np.argsort(order)] * scale, design, resamplings=0).statistic
        np.testing.assert_allclose(complete.values, refitted, atol=1e-3)
        assert set(np.flatnonzero(np.abs(refitted) > 3.001)) <= set(thresholded.voxels)
        np.testing.assert_allclose(thresholded.values, refitted[thresholded.voxels], atol=1e-3)
        assert np.abs(thresholded.values).max() == pytest.approx(np.abs(refitted).max(), abs=1e-3)


def test_welch_with_covariates_matches_groupwise_sandwich_estimator(simulated_study):
    data, _, labels, age = simulated_study
    columns = np.c_[labels, np.ones(30), age]
    inverse = np.linalg.pinv(columns)
    residuals = data - columns @ inverse @ data
    unit_dfs = 1 - np.diag(columns @ inverse)
    variance = sum(
        np.sum(inverse[0, g] ** 2) * np.sum(residuals[g] ** 2, 0) / unit_dfs[g].sum() for g in (labels, ~labels)
    )
    result = voxelwise_test(data, build_two_group_design(labels, covariates=(Variable("age", age),)), resamplings=0)
    np.testing.assert_allclose(result.statistic, inverse[0] @ data / np.sqrt(variance), atol=1e-4)


def test_tfce_detects_simulated_effect_independently_of_thread_count(simulated_study):
    data, space, labels, _ = simulated_study
    results = []
    for threads in (1, 3):
        with limit_threads(threads):
            results.append(voxelwise_test(data, build_two_group_design(labels), space, resamplings=200, tfce=True))
    for name, values in results[0].p.items():
        np.testing.assert_array_equal(values, results[1].p[name])
    significant = space.unmask(results[0].p["tfce"] < 0.05)["GM"].data
    assert significant[3:8, 4:9, 3:7].sum() > 30
    assert significant.sum() - significant[2:9, 3:10, 2:8].sum() < 5


def test_tfce_matches_sum_over_thresholds(simulated_study):
    data, space, labels, _ = simulated_study
    maps = fit_glm(data, build_two_group_design(labels)).compute_maps(
        np.array([np.arange(30), np.roll(np.arange(30), 7)])
    )
    for statistic_map, scores in zip(maps, compute_tfce(maps, space), strict=True):
        volume = statistic_map.values.reshape(space.grid.shape)
        expected = 0
        step = 0.005
        for height, sign in itertools.product(np.arange(step / 2, np.abs(volume).max(), step), (1, -1)):
            clusters = ndimage.label(sign * volume > height)[0].ravel()
            expected += (clusters > 0) * np.sqrt(np.bincount(clusters)[clusters]) * height**2 * step
        np.testing.assert_allclose(scores.ravel(), expected, rtol=0.02, atol=0.2)


def test_repeated_rows_of_a_subject_form_one_unit(simulated_study):
    data, _, labels, _ = simulated_study
    subject = Variable.from_labels("subject", [f"{i:02}" for i in np.repeat(np.arange(30), 3)])
    repeated = voxelwise_test(
        np.repeat(data, 3, 0), build_two_group_design(np.repeat(labels, 3), cv_group=subject), resamplings=50
    )
    single = voxelwise_test(data, build_two_group_design(labels), resamplings=50)
    np.testing.assert_allclose(repeated.statistic, single.statistic, atol=1e-4)
    np.testing.assert_allclose(repeated.p["fwe"], single.p["fwe"])


def test_two_conditions_per_subject_match_paired_t(simulated_study):
    data, *_ = simulated_study
    design = build_two_group_design(np.arange(30) >= 15, cv_group=Variable.from_labels("subject", np.arange(30) % 15))
    result = voxelwise_test(data, design, resamplings=10)
    np.testing.assert_allclose(result.statistic, stats.ttest_rel(data[15:], data[:15]).statistic, atol=1e-3)
    differences = data[15:] - data[:15]
    np.testing.assert_allclose(result.effect_size, differences.mean(0) / differences.std(0, ddof=1), atol=1e-3)
    assert (result.test, result.effect_name, result.df) == ("Paired t", "Cohen's d_z", (14,))


def test_constant_voxel_has_statistic_zero_and_p_one(simulated_study):
    data, space, labels, _ = simulated_study
    data[:, :5] = [0, 0.3, 1, 1e6, -2]
    result = voxelwise_test(data, build_two_group_design(labels), space, resamplings=20)
    assert not result.statistic[:5].any()
    assert all((p[:5] == 1).all() for p in result.p.values())


@given(st.integers(0, 1000), st.floats(0.05, 0.9))
def test_clusters_match_scipy_connected_components(seed, density):
    rng = np.random.default_rng(seed)
    space = VoxelSpace(rng.random((1, 6, 5, 7)) < 0.9, np.eye(4), ("GM",))
    signs = rng.choice([-1, 1], space.masks.sum()) * (rng.random(space.masks.sum()) < density)
    image = space.unmask(signs)["GM"].data
    columns = np.flatnonzero(signs)
    expected = space.apply_mask(ndimage.label(image > 0)[0] - ndimage.label(image < 0)[0])[columns]
    roots = space.find_cluster_roots(columns, signs[columns])
    np.testing.assert_array_equal(roots[:, None] == roots, expected[:, None] == expected)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 1)), min_size=2, max_size=6))
def test_exhaustive_permutations_list_each_label_sequence_once(units):
    kinds, strata = np.array(units).T
    permutations = generate_permutations(kinds, strata, 1000, np.random.default_rng(0))
    orders = (list(order) for order in itertools.permutations(range(len(kinds))))
    expected = {tuple(kinds[order]) for order in orders if (strata[order] == strata).all()} - {tuple(kinds)}
    assert permutations.is_exhaustive
    assert sorted(map(tuple, kinds[permutations.orders])) == sorted(expected)
    assert (strata[permutations.orders] == strata).all()


def test_rank_deficiency_error_names_collinear_variables():
    rng = np.random.default_rng(0)
    labels = np.arange(20) < 10
    a, b, c = rng.normal(size=(3, 20))
    covariates = tuple(Variable(*pair) for pair in {"a": a, "b": b, "c": c, "total": a + c}.items())
    with pytest.raises(InputError, match="'total' is collinear with 'a' and 'c'"):
        build_two_group_design(labels, covariates=covariates).check()
    with pytest.raises(InputError, match="'group' is wholly confounded with 'scanner'"):
        build_two_group_design(
            labels, covariates=covariates[:1], site=Variable.from_labels("scanner", np.arange(20) // 5)
        ).check()


def test_balance_detects_difference_and_low_overlap():
    design = build_two_group_design(np.arange(40) < 20)
    separated = compare_groups(design, Variable("age", np.arange(40.0)))
    assert separated.has_low_overlap
    assert not compare_groups(design, Variable("age", np.arange(40.0) % 20)).is_significant
    sex = compare_groups(design, Variable("sex", np.repeat([0, 1, 0, 1], [15, 5, 6, 14]), ("f", "m")))
    assert sex.p_value == pytest.approx(stats.chi2_contingency([[15, 5], [6, 14]]).pvalue)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_value_is_rejected(simulated_study, value):
    data, _, labels, age = simulated_study
    with pytest.raises(InputError, match="'age' is"):
        voxelwise_test(data, build_two_group_design(labels, covariates=(Variable("age", np.r_[value, age[1:]]),)))
    data[4, 7] = value
    with pytest.raises(InputError, match=r"at index \[4, 7\]"):
        voxelwise_test(data, build_two_group_design(labels))
    with pytest.raises(InputError, match=r"at index \[4, 7\]"):
        brain_model(
            "table",
            data,
            build_two_group_design(labels),
            Analysis(target="group"),
            regions=np.zeros(data.shape[1], int),
        )


def test_fwe_p_is_at_least_uncorrected_p():
    rng = np.random.default_rng(0)
    for seed in range(20):
        p = voxelwise_test(
            rng.lognormal(size=(12, 1)), build_two_group_design(np.arange(12) < 4), resamplings=49, seed=seed
        ).p
        assert p["fwe"] >= p["uncorrected"]


def test_one_correction_covers_both_tissues(simulated_study):
    data, space, labels, _ = simulated_study
    wm_data = simulate_maps(np.random.default_rng(1), 30)[0]
    joint_space = VoxelSpace(np.concatenate([space.masks] * 2), space.affine, ("GM", "WM"))
    options = {"resamplings": 99, "tfce": True}
    joint = voxelwise_test(np.c_[data, wm_data], build_two_group_design(labels), joint_space, **options)
    for tissue, values in (("GM", data), ("WM", wm_data)):
        restricted = joint.select_columns(joint_space.get_columns(tissue))
        separate = voxelwise_test(values, build_two_group_design(labels), space, **options)
        np.testing.assert_array_equal(restricted.cluster, separate.cluster)
        np.testing.assert_allclose(restricted.cluster_mass, separate.cluster_mass, rtol=1e-4)
        for name in ("fwe", "clusterfwe", "tfce"):
            assert (restricted.p[name] >= separate.p[name]).all()
            assert tissue == "WM" or (restricted.p[name] > separate.p[name]).any()
        rows = build_cluster_rows(restricted, space, ("positive", "negative"), None)
        assert [row["significant"] for row in rows] == [row["p_fwe"] < 0.05 for row in rows]


def test_cluster_significance_ignores_peak_p(simulated_study):
    data, space, labels, _ = simulated_study
    result = voxelwise_test(data, build_two_group_design(labels), space, resamplings=99)
    result.p["fwe"][:] = 0.01
    result.p["clusterfwe"][:] = 0.2
    assert not any(row["significant"] for row in build_cluster_rows(result, space, ("positive", "negative"), None))


@pytest.mark.parametrize("role", ["site", "covariates", "cv_group"])
def test_each_site_by_group_cell_has_separate_variance(role):
    rng = np.random.default_rng(0)
    cells = np.repeat(np.arange(4), [10, 20, 45, 5])
    labels = cells % 2
    site = Variable("site", cells // 2, ("noisy", "quiet"))
    data = rng.normal(size=(80, 600)) * np.where(site.values, 1, 2)[:, None]
    columns = np.c_[labels, site.encode_columns()]
    inverse = np.linalg.pinv(columns)
    residuals = data - columns @ inverse @ data
    dfs = 1 - np.diag(columns @ inverse)
    members = [cells == cell for cell in range(4)]
    variance = sum(
        np.sum(inverse[0, rows] ** 2) * np.sum(residuals[rows] ** 2, 0) / dfs[rows].sum() for rows in members
    )
    glm = fit_glm(data, build_two_group_design(labels, **{role: (site,) if role == "covariates" else site}))
    orders = np.array([np.arange(80), rng.permutation(80)])
    maps = glm.compute_maps(orders)
    np.testing.assert_allclose(maps[0].values, inverse[0] @ data / np.sqrt(variance), atol=1e-4)
    for complete, thresholded in zip(maps, glm.compute_thresholded_maps(orders, 2), strict=True):
        assert set(np.flatnonzero(np.abs(complete.values) > 2.001)) <= set(thresholded.voxels)


def test_pooled_variances_of_small_sites_keep_nominal_error_rate():
    rng = np.random.default_rng(0)
    sites = np.minimum(np.arange(61) // 3, 20)
    design = build_two_group_design(np.arange(61) % 2, site=Variable.from_labels("site", sites))
    result = voxelwise_test(rng.normal(size=(61, 4000)) * (1 + sites % 2)[:, None], design, resamplings=19)
    assert np.mean(result.p["uncorrected"] < 0.05) == pytest.approx(0.05, abs=0.015)


def test_skewed_target_with_heteroscedastic_noise_keeps_nominal_error_rate():
    rng = np.random.default_rng(0)
    rejections = []
    for seed in range(200):
        target = rng.lognormal(size=60)
        data = rng.normal(size=(60, 200)) * (1 + stats.rankdata(target) / 60)[:, None]
        result = voxelwise_test(data, Design(Variable("dose", target)), resamplings=19, seed=seed)
        rejections.append(result.p["fwe"].min() <= 0.05)
    assert np.mean(rejections) < 0.085
    unranked = voxelwise_test(data, Design(Variable("dose", target)), resamplings=0, equal_variance=True)
    np.testing.assert_allclose(unranked.effect_size, stats.pearsonr(target[:, None], data).statistic, atol=1e-5)
    ranked = stats.pearsonr(stats.rankdata(target)[:, None], data)
    np.testing.assert_allclose(result.effect_size, ranked.statistic, atol=1e-5)


def test_fractional_ranks_match_scipy():
    values = np.random.default_rng(0).integers(10, size=40) / 3
    np.testing.assert_allclose(compute_fractional_ranks(values), (stats.rankdata(values) - 0.5) / 40)


def test_memory_mapped_matrix_matches_array(simulated_study, tmp_path):
    data, space, labels, _ = simulated_study
    FeatureMatrix(data).save(tmp_path / "data.npy")
    result = voxelwise_test(
        FeatureMatrix.open(tmp_path / "data.npy"), build_two_group_design(labels), space, resamplings=49
    )
    expected = voxelwise_test(data, build_two_group_design(labels), space, resamplings=49)
    np.testing.assert_array_equal(result.statistic, expected.statistic)
    np.testing.assert_equal(result.p, expected.p)
