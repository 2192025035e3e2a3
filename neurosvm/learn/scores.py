"""Scores of held-out outputs, and confidence intervals that allow for their dependence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from neurosvm._utils.typing import Array

MIN_PERMUTATIONS = 19
Z_95 = 1.959964  # the 97.5% quantile of the standard normal distribution
_INTERVAL_GRID_POINTS = 2001
_AVERAGED_SCORES = frozenset({"balanced_accuracy", "sensitivity", "specificity", "auc", "r"})


@dataclass(frozen=True)
class Scores:
    """The scores of two classes.

    Attributes
    ----------
    balanced_accuracy, sensitivity, specificity, auc : float
    cases, controls : int
        The numbers of tested rows.
    """

    balanced_accuracy: float
    sensitivity: float
    specificity: float
    auc: float
    cases: int
    controls: int

    @classmethod
    def from_decisions(cls, decisions: Array, is_case: Array) -> "Scores":
        """Score decision values.

        Parameters
        ----------
        decisions : ndarray of shape (n_samples,)
            Positive predicts CASE; NaN excludes the row.
        is_case : ndarray of bool, shape (n_samples,)

        Returns
        -------
        Scores
            All 0.5 if a class is absent.
        """
        tested = ~np.isnan(decisions)
        cases = decisions[tested & is_case]
        controls = np.sort(decisions[tested & ~is_case])
        if not (len(cases) and len(controls)):
            return cls(0.5, 0.5, 0.5, 0.5, len(cases), len(controls))
        sensitivity = float(np.mean(cases > 0))
        specificity = float(np.mean(controls <= 0))
        doubled_ranks = np.searchsorted(controls, cases) + np.searchsorted(controls, cases, "right")
        auc = float(doubled_ranks.mean() / 2 / len(controls))
        return cls((sensitivity + specificity) / 2, sensitivity, specificity, auc, len(cases), len(controls))


@dataclass(frozen=True)
class ClassScores:
    """The scores of over two classes.

    Attributes
    ----------
    balanced_accuracy, auc : float
        Means over each class against the rest.
    counts : tuple of int
        The number of tested rows of each class that is present.
    """

    balanced_accuracy: float
    auc: float
    counts: tuple[int, ...]

    @classmethod
    def from_class_scores(cls, class_scores: Array, labels: Array) -> "ClassScores":
        """Score `class_scores` (n_classes, n_samples) against the class codes `labels` (n_samples,)."""
        present = np.unique(labels)
        predicted = class_scores.argmax(axis=0)
        recalls = [np.mean(predicted[labels == code] == code) for code in present]
        aucs = [Scores.from_decisions(class_scores[code], labels == code).auc for code in present]
        return cls(float(np.mean(recalls)), float(np.mean(aucs)), tuple(np.bincount(labels)[present].tolist()))


@dataclass(frozen=True)
class RegressionScores:
    """The scores of a numeric target.

    Attributes
    ----------
    r : float
        Pearson's correlation.
    r2 : float
        Relative to predicting the training mean.
    mae, baseline_mae : float
        The mean absolute errors of the model and of the training mean, in the target's units.
    count : int
        The number of tested rows.
    """

    r: float
    r2: float
    mae: float
    baseline_mae: float
    count: int

    @classmethod
    def from_predictions(
        cls, predicted: Array, mean_training_predictions: Array, mean_training_targets: Array, truth: Array
    ) -> "RegressionScores":
        """Score held-out predictions.

        Parameters
        ----------
        predicted : ndarray of shape (n_samples,)
        mean_training_predictions : ndarray of shape (n_samples,)
            Of each row's fold. It is subtracted for `r`: holding out a high target lowers it, which would make `r`
            negative on noise.
        mean_training_targets : ndarray of shape (n_samples,)
            Of each row's fold; the baseline prediction.
        truth : ndarray of shape (n_samples,)

        Returns
        -------
        RegressionScores
        """
        x = predicted - mean_training_predictions
        x = x - x.mean()
        y = truth - truth.mean()
        r = x @ y / np.sqrt((x @ x) * (y @ y)) if x @ x > 1e-18 * (y @ y) > 0 else 0
        errors = predicted - truth
        baseline_errors = mean_training_targets - truth
        r2 = 1 - errors @ errors / (baseline_errors @ baseline_errors or 1)
        return cls(float(r), float(r2), float(np.abs(errors).mean()), float(np.abs(baseline_errors).mean()), len(truth))


AnyScores = Scores | ClassScores | RegressionScores


def average_scores(group_scores: Sequence[Any], pooled: Any) -> AnyScores:
    """Average `group_scores`. Counts, R^2 and errors in the target's units are taken from `pooled`."""
    names = _AVERAGED_SCORES.intersection(vars(pooled))
    means = {name: float(np.mean([getattr(scores, name) for scores in group_scores])) for name in names}
    return replace(pooled, **means)


def compute_intervals(scores: AnyScores, null: Sequence[Any]) -> dict[str, tuple[float, float]]:
    """Compute 95% score intervals.

    Folds share training rows, so their errors are dependent. The variance is therefore multiplied by the ratio of
    the permuted scores' variance to that of independent predictions.

    Parameters
    ----------
    scores : Scores, ClassScores or RegressionScores
    null : sequence
        The scores of the permutations.

    Returns
    -------
    dict of str to tuple of float
        Lower and upper limits by score name; empty with fewer than `MIN_PERMUTATIONS`.
    """
    if len(null) < MIN_PERMUTATIONS:
        return {}

    def compute_inflation(name: str, independent_variance: float) -> float:
        null_variance = float(np.var([getattr(permuted, name) for permuted in null], ddof=1))
        return max(1.0, null_variance / independent_variance)

    if isinstance(scores, RegressionScores):
        fisher_variance = 1 / max(scores.count - 3, 1)
        variance = compute_inflation("r", fisher_variance) * fisher_variance
        low, high = np.tanh(np.arctanh(scores.r * (1 - 1e-12)) + Z_95 * np.sqrt(variance) * np.array([-1, 1]))
        return {"r": (round(float(low), 4), round(float(high), 4))}
    grid = np.linspace(0, 1, _INTERVAL_GRID_POINTS)  # hypothetical true scores
    counts = np.array(scores.counts if isinstance(scores, ClassScores) else (scores.cases, scores.controls))
    effective_count = len(counts) ** 2 / (1 / counts).sum()
    chance = 1 / len(counts)
    binomial = compute_inflation("balanced_accuracy", chance * (1 - chance) / effective_count) * grid * (1 - grid)
    variances = {"balanced_accuracy": binomial / effective_count}
    if isinstance(scores, Scores):
        cases, controls = counts
        # Hanley and McNeil's variance, in Newcombe's symmetric form.
        pair_factor = 1 + ((cases + controls) / 2 - 1) * ((1 - grid) / (2 - grid) + grid / (1 + grid))
        auc_inflation = compute_inflation("auc", (cases + controls + 1) / (12 * cases * controls))
        variances |= {
            "sensitivity": binomial / cases,
            "specificity": binomial / controls,
            "auc": auc_inflation * grid * (1 - grid) * pair_factor / (cases * controls),
        }
    intervals = {}
    for name, grid_variances in variances.items():
        accepted = grid[(grid - getattr(scores, name)) ** 2 <= Z_95**2 * grid_variances]
        intervals[name] = (round(float(accepted[0]), 4), round(float(accepted[-1]), 4))
    return intervals


def compute_roc_curve(decisions: Array, is_case: Array) -> tuple[Array, Array]:
    """Compute the receiver operating characteristic.

    Parameters
    ----------
    decisions : ndarray of shape (n_samples,)
    is_case : ndarray of bool, shape (n_samples,)

    Returns
    -------
    false_positive_rates, true_positive_rates : ndarray of shape (n_thresholds,)
        From the highest threshold to the lowest.
    """
    thresholds = np.r_[np.inf, np.unique(decisions)[::-1]][:, None]
    return (decisions[~is_case] >= thresholds).mean(axis=1), (decisions[is_case] >= thresholds).mean(axis=1)
