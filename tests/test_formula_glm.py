"""Formulas, contrasts and repeated measures on simulated data, against statsmodels, SciPy and direct formulas."""

import itertools

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from conftest import simulate_maps
from hypothesis import given, strategies
from scipy import linalg, stats
from statsmodels.stats.anova import anova_lm

from neurosvm.errors import InputError
from neurosvm.matrix import FeatureMatrix
from neurosvm.vbm import permuted_residuals
from neurosvm.vbm.design import Design, Variable
from neurosvm.vbm.design_specification import add_curvature_terms, build_specification, check_estimable
from neurosvm.vbm.formula import parse_formula
from neurosvm.vbm.glm_design import build_formula_design
from neurosvm.vbm.inference import InferenceOptions, infer_design, voxelwise_test
from neurosvm.vbm.sandwich import SandwichGlm
from neurosvm.vbm.screening import build_reduced_screen

FEATURE_COUNT = 4


def simulate_cohort(row_count=60):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "group": rng.choice(["control", "patient"], row_count, p=[0.6, 0.4]),
            "stage": rng.choice(["a", "b", "c"], row_count),
            "age": rng.uniform(20, 80, row_count),
            "dose": rng.uniform(1, 9, row_count),
        }
    )
    signal = 0.03 * table.age * (table.group == "patient") + (table.stage == "b")
    return table, rng.normal(size=(row_count, FEATURE_COUNT)) + signal.to_numpy()[:, None]


def simulate_sessions(session_count, dropout=0.0, subject_count=24):
    rng = np.random.default_rng(1)
    subjects = np.repeat(np.arange(subject_count), session_count)
    years = np.tile(np.arange(session_count), subject_count)
    table = pd.DataFrame(
        {"subject": subjects.astype(str), "time": years.astype(str), "years": years * 1.0, "age": 40.0 + subjects % 7}
    )
    table["group"] = np.where(subjects < 9, "patient", "control")
    data = rng.normal(size=(len(table), FEATURE_COUNT)) + 5 * rng.normal(size=(subject_count, FEATURE_COUNT))[subjects]
    data -= (0.5 * years * (subjects < 9))[:, None]
    is_kept = (years == 0) | (rng.random(len(table)) >= dropout)
    return table[is_kept].reset_index(drop=True), data[is_kept]


def build_design(table, formula, *contrasts):
    variables = {
        name: Variable(name, column.to_numpy()) if column.dtype == float else Variable.from_labels(name, column)
        for name, column in table.items()
    }
    parsed = parse_formula(formula)
    used = {name: variables[name] for name in parsed.columns}
    return build_formula_design(parsed, used, contrasts, subject=variables.get("subject"))


def infer(table, data, formula, *contrasts, equal_variance=False, permutation_count=0):
    design = build_design(table, formula, *contrasts)
    options = InferenceOptions(permutation_count=permutation_count)
    return infer_design(data, design, None, options, equal_variance=equal_variance)


def compute_anova(table, data, formula, term):
    """The type III row of `term`, for each feature."""
    centred = table.assign(**{name: table[name] - table[name].mean() for name in {"age", "years"} & set(table)})
    fits = [smf.ols(f"y ~ {formula}", centred.assign(y=column)).fit() for column in data.T]
    return pd.DataFrame([anova_lm(fit, typ=3).loc[term] for fit in fits]), fits[0].df_resid


def assert_matches_anova(result, rows, residual_df):
    is_t_test = rows.df.iloc[0] == 1
    assert result.df == ((residual_df,) if is_t_test else (rows.df.iloc[0], residual_df))
    np.testing.assert_allclose(result.statistic ** (2 if is_t_test else 1), rows.F, rtol=2e-4, atol=1e-6)
    np.testing.assert_allclose(result.p["uncorrected"], rows["PR(>F)"], rtol=1e-3)


def to_sum_coding(text):
    for name in ("group", "stage", "time"):
        text = text.replace(name, f"C({name}, Sum)")
    return text


@pytest.mark.parametrize(
    ("formula", "term"),
    [
        ("group * age", "group:age"),
        ("group * age", "group"),
        ("group * age", "age"),
        ("group * stage", "group:stage"),
        ("group * stage", "group"),
        ("group * stage", "stage"),
        ("group + bs(age, df=5)", "bs(age, df=5)"),
        ("group + bs(age, df=5)", "group"),
        ("group + group:age", "group:age"),
        ("group * stage * age", "group:stage:age"),
        ("age + I(age ** 2) + dose", "I(age ** 2)"),
        ("age + I(age ** 2) + dose", "age"),
        ("group + log(dose)", "log(dose)"),
    ],
)
def test_a_term_equals_the_type_3_test_of_statsmodels(formula, term):
    table, data = simulate_cohort()
    result = infer(table, data, formula, term, equal_variance=True)[0]
    reference_formula, reference_term = (to_sum_coding(text).replace("log", "np.log") for text in (formula, term))
    assert_matches_anova(result, *compute_anova(table, data, reference_formula, reference_term))


def test_signs_and_linear_combinations_equal_statsmodels():
    table, data = simulate_cohort()
    contrasts = "age:group", "slope = age + group[patient]:age", "both=group[Patient] - group[control], 2*age/3, age"
    interaction, slope, both = infer(table, data, "group * age", *contrasts, equal_variance=True)
    fit = smf.ols("y ~ group * age", table.assign(y=data[:, 0], age=table.age - table.age.mean())).fit()
    assert interaction.statistic[0] == pytest.approx(fit.tvalues["group[T.patient]:age"], rel=1e-4)
    assert slope.statistic[0] == pytest.approx(fit.t_test([0, 0, 1, 1]).tvalue.item(), rel=1e-4)
    assert both.statistic[0] == pytest.approx(fit.f_test([[0, 1, 0, 0], [0, 0, 1, 0.5]]).fvalue, rel=1e-4)
    assert (
        build_design(table, "group * age", "group:age").hypotheses[0].directions[0] == "slope of age: patient > control"
    )


def test_pairwise_follow_ups_are_welch_tests_in_one_family():
    table, data = simulate_cohort()
    design = build_design(table, "stage", "stage")
    assert [item.name for item in design.hypotheses] == ["stage", "stage: b vs a", "stage: c vs a", "stage: c vs b"]
    results = infer(table, data, "stage", "stage", permutation_count=199)
    for result, (first, second) in zip(results[1:], itertools.combinations("abc", 2), strict=True):
        expected = stats.ttest_ind(data[table.stage == second], data[table.stage == first], equal_var=False)
        np.testing.assert_allclose(result.statistic, expected.statistic, atol=1e-4)
        np.testing.assert_allclose(result.voxel_df, expected.df, rtol=1e-4)
    (alone,) = infer(table, data, "stage", "pair=stage[b] - stage[a]", permutation_count=199)
    assert (results[1].p["fwe"] >= alone.p["fwe"]).all()
    assert (results[1].p["fwe"] > alone.p["fwe"]).any()
    uncorrected = np.concatenate([result.p["uncorrected"] for result in results])
    np.testing.assert_allclose(
        np.concatenate([r.p["fdr"] for r in results]), stats.false_discovery_control(uncorrected)
    )


def test_one_correction_over_several_contrasts_holds_its_level():
    table, _ = simulate_cohort(40)
    rng = np.random.default_rng(2)
    design = build_design(table, "group + age + dose", "group", "age", "dose")
    rejections = []
    for seed in range(300):
        results = infer_design(
            rng.normal(size=(40, 5)), design, None, InferenceOptions(permutation_count=99, seed=seed)
        )
        rejections.append(min(result.p["fwe"].min() for result in results) <= 0.2)
    assert 0.13 < np.mean(rejections) < 0.26


def test_a_target_with_covariates_equals_its_formula():
    table, data = simulate_cohort()
    design = Design(Variable.from_labels("group", table.group), (Variable("age", table.age.to_numpy()),))
    expected = voxelwise_test(data, design, resamplings=99)
    (actual,) = infer(table, data, "group + age", "group", permutation_count=99)
    np.testing.assert_allclose(actual.statistic, expected.statistic, atol=1e-5)
    np.testing.assert_allclose(actual.effect_size, expected.effect_size, atol=1e-5)
    np.testing.assert_array_equal(actual.p["fwe"], expected.p["fwe"])


def test_a_curved_covariate_does_not_pass_for_a_group_effect():
    rng = np.random.default_rng(0)
    age = np.linspace(20, 80, 60)
    table = pd.DataFrame({"age": age, "group": np.where(np.abs(age - 50) > 20, "patient", "control")})
    data = rng.normal(size=(60, 200)) + ((age - 50) ** 2 / 200)[:, None]
    design = Design(Variable.from_labels("group", table.group), (Variable("age", age),))
    assert (voxelwise_test(data, design, resamplings=0).p["uncorrected"] < 0.05).mean() < 0.1
    assert add_curvature_terms(build_design(table, "group + age", "group")).added_terms == ("I(age**2)",)
    assert add_curvature_terms(build_design(simulate_cohort()[0], "group + age", "group")).added_terms == ()


@pytest.mark.parametrize("equal_variance", [False, True])
def test_two_sessions_give_the_paired_t_test(equal_variance):
    table, data = simulate_sessions(2)
    (result,) = infer(table, data, "time + age", "time", equal_variance=equal_variance)
    differences = data[1::2] - data[::2]
    expected = stats.ttest_1samp(differences, 0)
    assert result.df == (23,)
    np.testing.assert_allclose(result.statistic, expected.statistic, rtol=1e-4)
    np.testing.assert_allclose(result.p["uncorrected"], expected.pvalue, rtol=1e-3)
    np.testing.assert_allclose(result.effect_size, differences.mean(0) / differences.std(0, ddof=1), rtol=1e-4)


def test_group_by_time_is_welchs_t_of_the_differences_and_group_that_of_the_means():
    table, data = simulate_sessions(2)
    interaction, group = infer(table, data, "group * time", "group:time", "group")
    for result, values in ((interaction, data[1::2] - data[::2]), (group, data[1::2] + data[::2])):
        expected = stats.ttest_ind(values[:9], values[9:], equal_var=False)
        np.testing.assert_allclose(result.statistic, expected.statistic, rtol=1e-4)


def test_three_sessions_give_hotellings_test():
    table, data = simulate_sessions(3)
    result = infer(table, data, "time", "time")[0]
    differences = np.diff(data[:, 0].reshape(24, 3))
    t_squared = 24 * differences.mean(0) @ np.linalg.solve(np.cov(differences.T), differences.mean(0))
    assert result.df == (2, 22)
    assert result.statistic[0] == pytest.approx(t_squared * 22 / (2 * 23), rel=1e-4)


@pytest.mark.parametrize("term", ["time", "group:time", "years", "group:years"])
def test_missing_sessions_with_equal_variance_equal_a_fixed_effect_for_each_subject(term):
    table, data = simulate_sessions(3, dropout=0.3)
    time = term.removeprefix("group:")
    result = infer(table, data, f"group * {time}", term, equal_variance=True)[0]
    model = build_design(table, f"group * {time}", term).model
    within = model.values[:, 2:]  # noqa: F841  (the formula reads it)
    fit = smf.ols("y ~ within + subject", table.assign(y=data[:, 0])).fit()
    names = [f"within[{index - 2}]" for index in np.flatnonzero(model.column_terms == 1 + (":" in term))]
    expected = fit.f_test(np.eye(len(fit.params))[[fit.params.index.get_loc(name) for name in names]])
    assert result.df[-1] == expected.df_denom
    assert result.statistic[0] ** (2 if len(names) == 1 else 1) == pytest.approx(expected.fvalue, rel=1e-3)


def compute_cr2_t(regressors, response, subjects, weights):
    """Bell and McCaffrey's t and degrees of freedom, with explicit n by n matrices."""
    estimator = weights @ np.linalg.pinv(regressors)
    annihilator = np.eye(len(response)) - regressors @ np.linalg.pinv(regressors)
    vectors = []
    for subject in np.unique(subjects):
        rows = np.flatnonzero(subjects == subject)
        eigenvalues, eigenvectors = np.linalg.eigh(annihilator[np.ix_(rows, rows)])
        root = (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T
        vectors.append(annihilator[:, rows] @ linalg.pinv(root, atol=1e-5) @ estimator[rows])
    gram = np.array(vectors) @ np.array(vectors).T
    return estimator @ response / np.linalg.norm(np.array(vectors) @ response), np.trace(gram) ** 2 / (gram**2).sum()


@pytest.mark.parametrize(
    ("contrast", "is_within"), [("group:years", True), ("late=group[patient] + group[patient]:years", False)]
)
def test_missing_sessions_equal_the_explicit_cr2_sandwich(contrast, is_within):
    table, data = simulate_sessions(4, dropout=0.4)
    design = build_design(table, "group * years + age", contrast)
    (result,) = infer(table, data, "group * years + age", contrast)
    regressors = design.model.values
    weights = design.hypotheses[0].weights[0]
    if is_within:
        regressors = np.c_[regressors, pd.get_dummies(table.subject, dtype=float)]
        weights = np.pad(weights, (0, 24))
    expected_t, expected_df = compute_cr2_t(regressors, data[:, 0], table.subject.to_numpy(), weights)
    assert result.statistic[0] == pytest.approx(expected_t, rel=1e-3)
    assert result.df[0] == pytest.approx(expected_df, abs=0.01)


def test_dropout_does_not_turn_an_effect_of_time_into_one_of_group():
    table, data = simulate_sessions(3)
    is_kept = ((table.group == "control") | (table.years == 0) | (table.subject.astype(int) < 4)).to_numpy()
    table, data = table[is_kept], data[is_kept]
    (expected,) = infer(table, data, "group * time", "group")
    (actual,) = infer(table, data + 100 * table.years.to_numpy()[:, None], "group * time", "group")
    np.testing.assert_allclose(actual.statistic, expected.statistic, atol=1e-3)


def test_few_subjects_enumerate_every_sign_flip():
    table, data = simulate_sessions(2, subject_count=6)
    (result,) = infer(table, data, "time", "time", permutation_count=1000)
    differences = data[1::2] - data[::2]
    signs = np.array(list(itertools.product([1, -1], repeat=6)))
    maxima = np.abs(stats.ttest_1samp(signs[:, :, None] * differences, 0, axis=1).statistic).max(axis=1)
    expected = (maxima[:, None] >= np.abs(result.statistic) - 1e-4).mean(axis=0)
    assert (result.exhaustive, result.resamplings) == (True, 31)
    np.testing.assert_allclose(result.p["fwe"], np.maximum(expected, result.p["uncorrected"]))


@pytest.mark.parametrize("equal_variance", [False, True])
@pytest.mark.parametrize(("term", "threshold"), [("group:years", 2.5), ("group:time", 4)])
def test_screened_sign_flips_keep_every_suprathreshold_voxel(term, threshold, equal_variance):
    table, _ = simulate_sessions(3, dropout=0.2)
    data, _ = simulate_maps(np.random.default_rng(0), len(table))
    design = build_design(table, term.replace(":", "*"), term)
    specification = build_specification(design, design.hypotheses[0], equal_variance=equal_variance)
    model = SandwichGlm(FeatureMatrix(data), specification)
    signs, _ = model.draw_resamples(20, np.random.default_rng(0), may_enumerate=False)
    for full, screened in zip(model.compute_maps(signs), model.compute_thresholded_maps(signs, threshold), strict=True):
        assert len(full.voxels) == data.shape[1] > len(screened.voxels)
        assert set(full.voxels[np.abs(full.values) >= threshold]) <= set(screened.voxels)
        assert np.abs(full.values).max() == np.abs(screened.values).max()


@pytest.mark.parametrize(
    ("formula", "contrast", "message"),
    [
        ("group + copy", "group", "'copy' follows from 'group'"),
        ("group * gap", "group", "'group:gap' has no row with group patient and gap c"),
        ("group + age", "group:age", "'group:age' is not one term of the formula"),
        ("group + age", "x=group[ill]", r"no coefficient 'group\[ill\]'"),
        ("group + age", "x=intercept", "no coefficient 'intercept'"),
        ("group + age", "x=group[patient] + group[control]", "'x' is not estimable"),
        ("group + age", "x=age * age", "must add or subtract"),
        ("group + age", "x=age + 1", "must add or subtract"),
        ("group + age", "group[patient]", "needs a name"),
        ("log(group)", "log(group)", "needs numbers"),
        ("log(signed)", "log(signed)", "needs positive values"),
        ("0 + group", "group", "intercept cannot be removed"),
        ("y ~ group", "group", "only the right-hand side"),
        ("group + (1 | stage)", "group", "`subject`"),
        ("group + exp(age)", "group", r"'exp\(age\)' is not allowed"),
        ("group +", "group", "cannot parse"),
    ],
)
def test_an_invalid_model_is_refused_by_name(formula, contrast, message):
    table, _ = simulate_cohort()
    table = table.assign(copy=table.group, signed=table.age - 50)
    table["gap"] = table.stage.mask((table.group == "patient") & (table.stage == "c"), "a")
    with pytest.raises(InputError, match=message):
        check_estimable(build_design(table, formula, contrast))


@pytest.mark.parametrize("jitter", [0, 0.1])
def test_age_at_scan_does_not_absorb_the_effect_of_time(jitter):
    table, data = simulate_sessions(2)
    age_at_scan = table.age + table.years * np.random.default_rng(0).normal(1, jitter, len(table))
    (actual,) = infer(table.assign(age=age_at_scan), data, "time + age", "time")
    np.testing.assert_allclose(actual.statistic, stats.ttest_rel(data[1::2], data[::2]).statistic, rtol=1e-4)


def test_two_codings_of_time_are_not_estimable():
    table, _ = simulate_sessions(2)
    table["years"] += table.subject.astype(int) % 2 * 0.1
    with pytest.raises(InputError, match="'time' is not estimable"):
        check_estimable(build_design(table, "time + years", "time"))


@pytest.mark.parametrize("template", ["{}", "{{{}}}", "I({})", "log({})", "bs(age, df={})", "C({})", "age:{}"])
def test_a_formula_or_contrast_runs_no_code(template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = template.format("open(chr(120), chr(119))")
    for formula, contrast in ((text, "age"), ("age", text), ("age", f"x={text}")):
        with pytest.raises(InputError):
            build_design(simulate_cohort()[0], formula, contrast)
    assert list(tmp_path.iterdir()) == []


@given(strategies.lists(strategies.sampled_from([*"+-*:()[],=`/. 01", "age", "group", "I", "C", "bs", "df", "**"])))
def test_any_text_is_a_model_or_an_input_error(tokens):
    text = "".join(tokens)
    for parse in (parse_formula, lambda text: build_design(simulate_cohort()[0], "group * age", f"x={text}").model):
        try:
            assert parse(text).terms
        except InputError as error:
            assert "`formula`" in str(error) or "`contrast`" in str(error)


@pytest.mark.parametrize(
    ("formula", "term"),
    [
        ("group + age + dose", "group"),
        ("stage + age", "stage"),
        ("bs(age, df=3) + stage * group + dose", "bs(age, df=3)"),
    ],
)
def test_the_reduced_screen_gives_the_p_values_of_the_exact_one(formula, term, monkeypatch):
    table, _ = simulate_cohort()
    data, space = simulate_maps(np.random.default_rng(0), len(table), shape=(50, 50, 40))
    design = build_design(table, formula, term)
    options = InferenceOptions(permutation_count=200)
    screens = []

    def record_screen(*arguments):
        screens.append(build_reduced_screen(*arguments))
        return screens[-1]

    monkeypatch.setattr(permuted_residuals, "build_reduced_screen", record_screen)
    actual = infer_design(data, design, space, options)
    monkeypatch.setattr(permuted_residuals, "build_reduced_screen", lambda *_: None)
    expected = infer_design(data, design, space, options)
    assert None not in screens
    for correction in ("fwe", "clusterfwe"):
        np.testing.assert_array_equal(*([result.p[correction] for result in results] for results in (actual, expected)))
