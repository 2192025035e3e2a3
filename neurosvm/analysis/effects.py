"""The data behind a tested effect, adjusted for the rest of the model, with the fit and its confidence band."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from neurosvm._utils.typing import Array
from neurosvm.vbm.design import Variable
from neurosvm.vbm.design_specification import is_time_varying, split_within_subjects
from neurosvm.vbm.glm_design import GlmDesign
from neurosvm.vbm.hypotheses import Hypothesis


@dataclass(frozen=True, eq=False, kw_only=True)
class EffectData:
    """One response, such as a cluster's mean, against the variables of a hypothesis.

    Attributes
    ----------
    title : str
        Names the response.
    adjusted : ndarray of shape (n_rows,)
        The response, less the fitted effects of the other variables.
    fitted, margins : ndarray of shape (n_rows,)
        The model's value at each row's plotted variables, and the half-width of its pointwise 95% interval.
    """

    title: str
    adjusted: Array
    fitted: Array
    margins: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class EffectPanels:
    """Several responses against the same variables.

    Attributes
    ----------
    x : Variable
        The horizontal axis: what varies within subjects, or else a number, or else the first grouping.
    series : Variable or None
        The combinations of the other tested variables. A number is split at its median.
    subjects : ndarray of shape (n_rows,) or None
        The rows to join by lines.
    has_fit : bool
        Whether `EffectData.fitted` is a function of `x` and `series`, which it is not for two numbers.
    responses : tuple of EffectData
    """

    x: Variable
    series: Variable | None
    subjects: Array | None
    has_fit: bool
    responses: tuple[EffectData, ...]


def compute_effect_panels(
    design: GlmDesign, hypothesis: Hypothesis, responses: Sequence[tuple[str, Array]]
) -> EffectPanels:
    """Fit the model to a few responses, for plotting.

    Parameters
    ----------
    design : GlmDesign
    hypothesis : Hypothesis
        The variables of its terms are plotted.
    responses : sequence of (str, ndarray of shape (n_rows,))
        A title and the values.

    Returns
    -------
    EffectPanels
        Its intervals use a sandwich variance over subjects, or over rows.
    """
    model = design.model
    plotted = {
        factor.variable.name: factor.variable.to_groups()
        for term in hypothesis.list_terms(model)
        for factor in term.factors
    }
    is_plotted_term = [all(factor.variable.name in plotted for factor in term.factors) for term in model.terms]
    is_plotted = np.r_[True, is_plotted_term][model.column_terms + 1]
    subject = design.subject or design.block
    clusters = np.unique(subject.values if subject else design.exchangeability.units, return_inverse=True)[1]

    # Centring puts the other variables at their means, so that the adjusted values keep the response's level.
    regressors = model.scaled_values
    regressors[:, ~is_plotted] -= regressors[:, ~is_plotted].mean(axis=0)
    estimator = _compute_estimator(design, regressors)
    cluster_count = clusters.max() + 1
    df = max(min(cluster_count - 1, len(regressors) - regressors.shape[1]), 1)
    correction = (
        cluster_count / (cluster_count - 1) * (len(regressors) - 1) / max(len(regressors) - regressors.shape[1], 1)
    )

    panels = []
    for title, values in responses:
        coefficients = estimator @ values
        residuals = values - regressors @ coefficients
        fitted = regressors[:, is_plotted] @ coefficients[is_plotted]
        scores = np.array([np.bincount(clusters, row * residuals) for row in estimator[is_plotted]])
        variances = ((regressors[:, is_plotted] @ (scores @ scores.T)) * regressors[:, is_plotted]).sum(axis=1)
        margins = special.stdtrit(df, 0.975) * np.sqrt(correction * variances.clip(0))
        panels.append(EffectData(title=title, adjusted=fitted + residuals, fitted=fitted, margins=margins))

    def varies_within(variable: Variable) -> bool:
        return subject is not None and is_time_varying(variable, subject)

    x, *others = sorted(plotted.values(), key=lambda variable: (not varies_within(variable), bool(variable.levels)))
    return EffectPanels(
        x=x,
        series=_cross_variables(others) if others else None,
        subjects=clusters if varies_within(x) else None,
        has_fit=all(variable.levels for variable in others),
        responses=tuple(panels),
    )


def _compute_estimator(design: GlmDesign, regressors: Array) -> Array:
    """(n_columns, n_rows). As in the test, effects within subjects come from the deviations from their means."""
    if design.subject is None:
        return np.linalg.pinv(regressors, 1e-8)
    deviations, is_within = split_within_subjects(design.model, design.subject)
    estimator = np.empty(regressors.T.shape)
    estimator[is_within] = np.linalg.pinv(deviations[:, is_within], 1e-8)
    between_estimator = np.linalg.pinv(regressors[:, ~is_within], 1e-8)
    estimator[~is_within] = between_estimator - between_estimator @ regressors[:, is_within] @ estimator[is_within]
    return estimator


def _cross_variables(variables: Sequence[Variable]) -> Variable:
    variables = [variable if variable.levels else _split_numbers(variable) for variable in variables]
    combinations, codes = np.unique(np.column_stack([item.values for item in variables]), axis=0, return_inverse=True)
    levels = [", ".join(item.levels[code] for item, code in zip(variables, row, strict=True)) for row in combinations]
    return Variable(", ".join(variable.name for variable in variables), codes, tuple(levels))


def _split_numbers(variable: Variable) -> Variable:
    median = np.median(variable.values)
    levels = (f"≤ {median:.4g}", f"> {median:.4g}")
    return Variable(variable.name, (variable.values > median).astype(int), levels)
