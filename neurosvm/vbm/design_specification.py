"""The translation of a hypothesis into a `GlmSpecification`: every decision about how it is tested."""

from dataclasses import replace

import numpy as np
from scipy import special

from neurosvm._utils.typing import Array
from neurosvm.stats.descriptive import compute_fractional_ranks, compute_standardised_moment
from neurosvm.stats.linalg import compute_orthonormal_basis
from neurosvm.vbm.design import Variable
from neurosvm.vbm.formula import Factor, Formula
from neurosvm.vbm.glm_design import GlmDesign
from neurosvm.vbm.hypotheses import Hypothesis
from neurosvm.vbm.model_matrix import EncodedFactor, ModelMatrix, build_model_matrix
from neurosvm.vbm.partition import partition_design
from neurosvm.vbm.sandwich import SandwichDesign, build_averaging_matrix
from neurosvm.vbm.specification import (
    Contrast,
    DesignMatrix,
    EffectSizeName,
    ExchangeabilityBlocks,
    GlmSpecification,
    RepeatedMeasures,
    VarianceFactor,
    VarianceGroups,
)

_MAX_SKEWNESS = 0.5
_MAX_KURTOSIS = 5
_MIN_RANK_BIN_SIZE = 10  # units
_MAX_RANK_BINS = 20
# Of a column's sum of squares. Time since baseline has at least half within subjects, and age at scan far less.
_MIN_WITHIN_FRACTION = 0.25
_MAX_SEPARATE_CELLS = 6
_MIN_SEPARATE_CELL_SIZE = 15  # units
_MIN_PROXY_FRACTION = 0.5
_CURVATURE_P = 0.01
_MIN_CURVATURE_DF = 5


def build_specification(design: GlmDesign, hypothesis: Hypothesis, *, equal_variance: bool = False) -> GlmSpecification:
    """Specify the test of one hypothesis.

    With repeated measures, a contrast of columns that vary mostly between subjects is tested on the subjects' means,
    one of columns that vary within subjects on the deviations from those means, and one of both on the rows.

    Parameters
    ----------
    design : GlmDesign
    hypothesis : Hypothesis
        One of `design.hypotheses`.
    equal_variance : bool
        Whether all units share one residual variance. A skewed predictor is then not replaced by its ranks.

    Returns
    -------
    GlmSpecification
    """
    if design.subject is None:
        return _specify_permutation_test(design, hypothesis, design.exchangeability, equal_variance)

    subjects = np.unique(design.subject.values, return_inverse=True)[1]
    values = design.model.scaled_values
    deviations, is_within = split_within_subjects(design.model, design.subject)
    tested_is_within = is_within[hypothesis.weights.any(axis=0)]
    if not tested_is_within.any():
        first_rows = np.unique(subjects, return_index=True)[1]
        blocks = design.exchangeability.blocks[first_rows]
        exchangeability = ExchangeabilityBlocks(subjects, blocks, within_effects=values[:, is_within])
        return _specify_permutation_test(design, hypothesis, exchangeability, equal_variance, ~is_within)

    is_within_test = bool(tested_is_within.all())
    deviations[:, _find_time_proxies(design.model, deviations, is_within)] = 0
    effect_size: EffectSizeName = "Cohen's d_z" if hypothesis.is_difference and is_within_test else "partial r"
    return GlmSpecification(
        design_matrix=DesignMatrix(deviations if is_within_test else values, design.model.column_names),
        contrast=Contrast(hypothesis.name, hypothesis.weights / design.model.column_scales, effect_size),
        variance_groups=VarianceGroups(),
        exchangeability=design.exchangeability,
        repeated=RepeatedMeasures(subjects, is_within_test, equal_variance=equal_variance and is_within_test),
    )


def check_estimable(design: GlmDesign, *, equal_variance: bool = False) -> None:
    """Raise `InputError`, before any data are read, unless every hypothesis of `design` can be tested."""
    for hypothesis in design.hypotheses:
        specification = build_specification(design, hypothesis, equal_variance=equal_variance)
        if specification.repeated:
            SandwichDesign(specification)
        else:
            partition_design(specification.design_matrix, specification.contrast)


def list_fitted_columns(design: GlmDesign, *, equal_variance: bool = False) -> dict[str, Array]:
    """List the model's columns, of shape (n_rows,), by name; then those that a test computed from ranks."""
    columns = dict(zip(design.model.column_names, design.model.values.T, strict=True))
    for hypothesis in design.hypotheses:
        specification = build_specification(design, hypothesis, equal_variance=equal_variance)
        matrix = specification.design_matrix
        for index in np.flatnonzero(specification.contrast.weights.any(axis=0)) if matrix.rank_transformed else []:
            name = matrix.column_names[index]
            columns[f"{name} (ranks)"] = matrix.values[specification.exchangeability.units, index]
            if len(design.hypotheses) == 1:
                del columns[name]
    return columns


def add_curvature_terms(design: GlmDesign) -> GlmDesign:
    """Add the square of each linear covariate if it is associated with a tested effect, at p < 0.01.

    Where groups differ in the spread of age, a curved age effect passes for a group effect, and where they differ in
    its mean, for an interaction. The decision uses the design alone, and never the maps.

    Parameters
    ----------
    design : GlmDesign

    Returns
    -------
    GlmDesign
        With those terms last, and named in `added_terms`.
    """
    for index, term in enumerate(design.model.terms):
        factor = term.factors[0]
        if len(term.factors) > 1 or not factor.is_linear or factor.factor.column.endswith("^2"):
            continue
        own_columns = np.flatnonzero(design.model.column_terms == index)
        hypotheses = [hypothesis for hypothesis in design.hypotheses if not hypothesis.weights[:, own_columns].any()]
        square = (factor.values / factor.values.std()) ** 2 if factor.values.any() else factor.values
        if not any(_is_confounded(design, hypothesis, square) for hypothesis in hypotheses):
            continue
        added = Factor(factor.factor.column, "I", 2)
        model = build_model_matrix(design.model.formula.add_main_effects([added]), design.model.variables)
        padded = [replace(old, weights=np.pad(old.weights, [(0, 0), (0, 1)])) for old in design.hypotheses]
        design = replace(design, model=model, hypotheses=tuple(padded), added_terms=(*design.added_terms, added.name))
    return design


def _is_confounded(design: GlmDesign, hypothesis: Hypothesis, column: Array) -> bool:
    """Whether the F test of the hypothesis rejects when `column` is the response, and the model does not span it."""
    if hypothesis.is_follow_up:
        return False
    specification = build_specification(design, hypothesis, equal_variance=True)
    if specification.repeated:
        return False
    partition = partition_design(specification.design_matrix, specification.contrast)
    residuals = specification.exchangeability.average_units(column)[:, 0]
    residuals = residuals - partition.nuisance_basis @ (partition.nuisance_basis.T @ residuals)
    explained = ((partition.effect_basis.T @ residuals) ** 2).sum()
    unexplained = residuals @ residuals - explained
    k = partition.effect_basis.shape[1]
    df = len(residuals) - partition.nuisance_basis.shape[1] - k
    if df < _MIN_CURVATURE_DF or unexplained < 1e-6 * len(residuals):
        return False
    return bool(special.fdtrc(k, df, explained / k / (unexplained / df)) < _CURVATURE_P)


def split_within_subjects(model: ModelMatrix, subject: Variable) -> tuple[Array, Array]:
    """Find what varies within subjects.

    Parameters
    ----------
    model : ModelMatrix
    subject : Variable

    Returns
    -------
    deviations : ndarray of shape (n_rows, n_columns)
        Of `model.scaled_values` from each subject's mean.
    is_within : ndarray of bool, of shape (n_columns,)
        Whether a quarter or more of the variance of the column's term is within subjects.
    """
    subjects = np.unique(subject.values, return_inverse=True)[1]
    values = model.scaled_values
    deviations = values - (build_averaging_matrix(subjects) @ values)[subjects]
    deviations[np.abs(deviations) < 1e-12] = 0
    within_squares = np.bincount(model.column_terms + 1, (deviations**2).sum(axis=0))
    total_squares = np.bincount(model.column_terms + 1, ((values - values.mean(axis=0)) ** 2).sum(axis=0))
    return deviations, (within_squares > _MIN_WITHIN_FRACTION * total_squares + 1e-9)[model.column_terms + 1]


def list_time_proxies(design: GlmDesign) -> list[str]:
    """List the terms, such as age at scan, that within-subject tests take at each subject's mean."""
    if design.subject is None:
        return []
    is_proxy = _find_time_proxies(design.model, *split_within_subjects(design.model, design.subject))
    return [design.model.terms[index].term.name for index in np.unique(design.model.column_terms[is_proxy])]


def _find_time_proxies(model: ModelMatrix, deviations: Array, is_within: Array) -> Array:
    """Whether each column is of a between-subject term whose change within subjects mostly follows the other terms'."""
    basis = compute_orthonormal_basis(deviations[:, is_within])
    explained = np.bincount(model.column_terms + 1, ((basis.T @ deviations) ** 2).sum(axis=0))
    totals = np.bincount(model.column_terms + 1, (deviations**2).sum(axis=0))
    is_proxy_term = explained > _MIN_PROXY_FRACTION * totals + 1e-18
    return is_proxy_term[model.column_terms + 1] & ~is_within


def is_time_varying(variable: Variable, subject: Variable) -> bool:
    """Return whether a quarter or more of the variance of `variable` is within the levels of `subject`."""
    if not np.isfinite(variable.values).all() or np.ptp(variable.values) == 0:
        return False
    model = build_model_matrix(Formula(()).add_main_effects([Factor(variable.name)]), {variable.name: variable})
    return bool(split_within_subjects(model, subject)[1].any())


def _specify_permutation_test(
    design: GlmDesign,
    hypothesis: Hypothesis,
    exchangeability: ExchangeabilityBlocks,
    equal_variance: bool,
    columns: Array | slice = slice(None),
) -> GlmSpecification:
    model = design.model
    tested_terms = hypothesis.list_terms(model)
    tested_factors = {encoded.factor: encoded for term in tested_terms for encoded in term.factors}
    plain_units = replace(exchangeability, within_effects=None)  # those effects are removed from the data only
    ranks = {} if equal_variance else _rank_skewed_factors(list(tested_factors.values()), plain_units)

    values = model.scaled_values
    weights = hypothesis.weights / model.column_scales
    rank_transformed: tuple[str, ...] = ()
    if ranks and hypothesis.is_term:
        # Only the tested columns change, so the null model still fits every other effect as the formula gives it.
        row_ranks = {factor: unit_ranks[exchangeability.units] - 0.5 for factor, unit_ranks in ranks.items()}
        values[:, weights.any(axis=0)] = tested_terms[0].replace_numbers(row_ranks).values
        weights = hypothesis.weights
        rank_transformed = tuple(factor.column for factor in ranks)

    tested_names = {encoded.variable.name for encoded in tested_factors.values()}
    if design.site and tested_names == {design.site.name}:  # permutations within sites would leave the effect in place
        exchangeability = replace(exchangeability, blocks=np.zeros_like(exchangeability.blocks))
    # The two residuals of a pair are equal and opposite, so they cannot give separate variances.
    is_pooled = equal_variance or design.block is not None
    effect_size: EffectSizeName = "partial r"
    if hypothesis.is_difference:
        effect_size = "Cohen's d_z" if design.is_paired else "Cohen's d"
    return GlmSpecification(
        design_matrix=DesignMatrix(
            values=plain_units.average_units(values[:, columns]),
            column_names=tuple(np.array(model.column_names)[columns].tolist()),
            rank_transformed=rank_transformed,
        ),
        contrast=Contrast(hypothesis.name, weights[:, columns], effect_size),
        variance_groups=VarianceGroups()
        if is_pooled
        else _build_variance_groups(design, hypothesis, ranks, exchangeability),
        exchangeability=exchangeability,
    )


def _rank_skewed_factors(factors: list[EncodedFactor], exchangeability: ExchangeabilityBlocks) -> dict[Factor, Array]:
    """The units' ranks in each factor whose few extreme values would otherwise set a slope's standard error."""
    ranks = {}
    for encoded in factors:
        if not encoded.is_linear or len(np.unique(encoded.values)) <= 2:
            continue
        values = exchangeability.average_units(encoded.values / encoded.values.std())[:, 0]
        skewness = compute_standardised_moment(values, 3)
        if abs(skewness) > _MAX_SKEWNESS or compute_standardised_moment(values, 4) > _MAX_KURTOSIS:
            ranks[encoded.factor] = compute_fractional_ranks(values)
    return ranks


def _build_variance_groups(
    design: GlmDesign, hypothesis: Hypothesis, ranks: dict[Factor, Array], exchangeability: ExchangeabilityBlocks
) -> VarianceGroups:
    """Cross the groups in the tested terms and their interactions, bins of `ranks`, and sites."""
    first_rows = exchangeability.first_rows
    tested_terms = hypothesis.list_terms(design.model)
    tested_keys = frozenset().union(*(term.term.key for term in tested_terms))
    related_terms = [*tested_terms, *(term for term in design.model.terms if term.term.key & tested_keys)]
    variables = {encoded.variable.name: encoded.variable for term in related_terms for encoded in term.factors}

    groupings = {}
    for name, variable in variables.items():
        distinct_values, row_codes = np.unique(variable.values, return_inverse=True)
        is_grouping = variable.levels or len(distinct_values) == 2
        if is_grouping and np.array_equal(row_codes[first_rows][exchangeability.units], row_codes):
            groupings[name] = row_codes[first_rows]
    factors = []
    if groupings:
        _, cells, sizes = np.unique(np.array(list(groupings.values())), axis=1, return_inverse=True, return_counts=True)
        tested_names = {encoded.variable.name for term in tested_terms for encoded in term.factors}
        is_one_way = len(groupings) == 1 and groupings.keys() <= tested_names
        # The variances of many small cells are so uncertain that the test would lose most of its level.
        is_separate = is_one_way or (len(sizes) <= _MAX_SEPARATE_CELLS and sizes.min() >= _MIN_SEPARATE_CELL_SIZE)
        factors.append(VarianceFactor(" by ".join(groupings), cells, pooling="none" if is_separate else "any"))
    bin_count = min(len(first_rows) // _MIN_RANK_BIN_SIZE, _MAX_RANK_BINS)
    for factor, unit_ranks in ranks.items():
        factors.append(VarianceFactor(factor.column, (unit_ranks * bin_count).astype(int), pooling="adjacent"))
    if design.site and design.site.name not in variables:
        factors.append(VarianceFactor(design.site.name, design.site.values[first_rows], pooling="any"))
    return VarianceGroups(tuple(factors))
