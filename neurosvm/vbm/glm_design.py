"""A model, its hypotheses and the dependence between its rows, from a formula or from a target with covariates."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from neurosvm.errors import InputError
from neurosvm.vbm.design import MIN_GROUP_SIZE, Design, Variable
from neurosvm.vbm.formula import Factor, Formula
from neurosvm.vbm.hypotheses import Hypothesis, build_hypotheses
from neurosvm.vbm.model_matrix import ModelMatrix, build_model_matrix
from neurosvm.vbm.specification import ExchangeabilityBlocks

_SITE_NAME_PATTERN = re.compile(r"site|scanner|cent(er|re)", re.IGNORECASE)
_MIN_RESIDUAL_DF = 2


@dataclass(frozen=True, eq=False, kw_only=True)
class GlmDesign:
    """What is tested in every voxel or feature. `design_specification` decides how.

    Attributes
    ----------
    model : ModelMatrix
    hypotheses : tuple of Hypothesis
        One family-wise correction covers them all.
    exchangeability : ExchangeabilityBlocks
        The rows that are averaged, and the blocks within which they are permuted.
    site : Variable or None
        Its levels have separate residual variances.
    subject : Variable or None
        Rows of one level are repeated measures.
    block : Variable or None
        A small group, such as a pair, that has a mean of its own in `model`; all rows then share one variance.
    is_paired : bool
        Whether each such group has at most one unit of each tested level.
    added_terms : tuple of str
        The squares of covariates that `design_specification.add_curvature_terms` added.
    """

    model: ModelMatrix
    hypotheses: tuple[Hypothesis, ...]
    exchangeability: ExchangeabilityBlocks
    site: Variable | None = None
    subject: Variable | None = None
    block: Variable | None = None
    is_paired: bool = False
    added_terms: tuple[str, ...] = ()


def build_target_design(design: Design) -> GlmDesign:
    """Generate the formula `target + covariates + site`, and test the target.

    Parameters
    ----------
    design : Design
        If the target varies within its `cv_group`, each group also gets a mean, and is permuted within.

    Returns
    -------
    GlmDesign
    """
    variables = [design.target, *design.confounds]
    if design.cv_group and design.varies_within_groups:
        variables.append(design.cv_group)
    by_name: dict[str, Variable] = {}
    for variable in variables:
        if not any(_is_same_variable(variable, other) for other in by_name.values()):
            # Variables from Python need not have distinct names.
            is_taken = Factor(variable.name).key in [Factor(name).key for name in by_name]
            by_name[f"{variable.name} ({len(by_name) + 1})" if is_taken else variable.name] = variable
    model = build_model_matrix(Formula(()).add_main_effects(list(map(Factor, by_name))), by_name)
    has_small_blocks = design.varies_within_groups and (design.is_paired or not design.has_large_groups)
    large_groups = design.cv_group if design.has_large_groups else None
    return GlmDesign(
        model=model,
        hypotheses=build_hypotheses(model, [0]),
        exchangeability=ExchangeabilityBlocks(units=design.units, blocks=design.strata),
        site=design.site or large_groups or _find_site(design.covariates),
        block=design.cv_group if has_small_blocks else None,
        is_paired=design.is_paired,
    )


def build_formula_design(
    formula: Formula,
    variables: Mapping[str, Variable],
    contrasts: Sequence[str | int],
    *,
    site: Variable | None = None,
    subject: Variable | None = None,
    aliases: Mapping[str, str] | None = None,
) -> GlmDesign:
    """Encode a formula and its contrasts.

    Parameters
    ----------
    formula : Formula
    variables : mapping of str to Variable
        The values of each of `formula.columns`.
    contrasts : sequence of str or int
        As in `build_hypotheses`.
    site : Variable, optional
        One of `variables`, within whose levels the rows are permuted.
    subject : Variable, optional
        Rows of one level are repeated measures.
    aliases : mapping of str to str, optional
        As in `build_hypotheses`.

    Returns
    -------
    GlmDesign

    Raises
    ------
    InputError
        If the rows are too few, the design is rank-deficient, or a contrast is not one of the model.
    """
    row_count = len(variables[formula.columns[0]].values)
    if subject is not None and len(np.unique(subject.values)) == row_count:
        subject = None
    for variable in variables.values():
        if np.ptp(variable.values) == 0:
            raise InputError(f"'{variable.name}' has the same value for every subject in the analysis")
    model = build_model_matrix(formula, variables)
    min_row_count = len(model.column_names) + _MIN_RESIDUAL_DF
    if row_count < min_row_count:
        raise InputError(f"the model {formula} needs at least {min_row_count} rows, and has {row_count}")
    model.check_rank()
    hypotheses = build_hypotheses(model, contrasts, aliases)
    for hypothesis in hypotheses:
        for term in hypothesis.list_terms(model):
            for factor in term.factors:
                _check_group_sizes(factor.variable, subject)
    blocks = site.values if site else np.zeros(row_count, int)
    return GlmDesign(
        model=model,
        hypotheses=hypotheses,
        exchangeability=ExchangeabilityBlocks(units=np.arange(row_count), blocks=blocks),
        site=site or _find_site(tuple(variables.values())),
        subject=subject,
    )


def _is_same_variable(first: Variable, second: Variable) -> bool:
    return first.name == second.name and np.array_equal(first.values, second.values)


def _find_site(variables: Sequence[Variable]) -> Variable | None:
    """The first categorical variable that is named like a site."""
    return next(
        (variable for variable in variables if variable.levels and _SITE_NAME_PATTERN.search(variable.name)), None
    )


def _check_group_sizes(variable: Variable, subject: Variable | None) -> None:
    for code, level in enumerate(variable.levels):
        rows = np.flatnonzero(variable.values == code)
        subject_count = len(np.unique(subject.values[rows])) if subject else len(rows)
        if subject_count < MIN_GROUP_SIZE:
            raise InputError(
                f"group '{level}' of '{variable.name}' has {subject_count} usable member(s); "
                f"at least {MIN_GROUP_SIZE} are needed"
            )
