"""The statistics of a confusion matrix, as R's caret defines them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from neurosvm._utils.typing import Array


def confusion_statistics(counts: Array, levels: Sequence[str]) -> dict[str, Any]:
    """Compute the overall and per-class statistics of a confusion matrix.

    The interval and the p-values assume independent predictions.

    Parameters
    ----------
    counts : array-like of shape (n_classes, n_classes)
        True classes in rows, and predicted classes in columns.
    levels : sequence of str
        The class names.

    Returns
    -------
    dict
        "levels", "counts", "accuracy", "accuracy_interval" (95%, Clopper-Pearson), "no_information_rate",
        "no_information_p", "kappa", "mcnemar_p", and "classes" with each class's statistics against the rest.
        An undefined statistic is None.
    """
    counts = np.asarray(counts)
    total = int(counts.sum())
    correct = int(counts.trace())
    true_counts = counts.sum(axis=1)
    predicted_counts = counts.sum(axis=0)
    majority_rate = true_counts.max() / total
    chance_agreement = true_counts @ predicted_counts / total**2
    return {
        "levels": list(levels),
        "counts": counts.tolist(),
        "accuracy": correct / total,
        "accuracy_interval": [
            float(special.betaincinv(correct, total - correct + 1, 0.025)) if correct else 0.0,
            float(special.betaincinv(correct + 1, total - correct, 0.975)) if correct < total else 1.0,
        ],
        "no_information_rate": float(majority_rate),
        "no_information_p": float(special.bdtrc(correct - 1, total, majority_rate)) if correct else 1.0,
        "kappa": _divide_or_none(correct / total - chance_agreement, 1 - chance_agreement),
        "mcnemar_p": _compute_symmetry_p(counts),
        "classes": {
            level: _compute_class_statistics(counts[code, code], true_counts[code], predicted_counts[code], total)
            for code, level in enumerate(levels)
        },
    }


def _compute_class_statistics(
    true_positives: int, true_count: int, predicted_count: int, total: int
) -> dict[str, float | None]:
    true_negatives = total - true_count - predicted_count + true_positives
    sensitivity = _divide_or_none(true_positives, true_count)
    specificity = _divide_or_none(true_negatives, total - true_count)
    precision = _divide_or_none(true_positives, predicted_count)
    return {
        "sensitivity": sensitivity,
        "specificity": specificity,
        "positive_predictive_value": precision,
        "negative_predictive_value": _divide_or_none(true_negatives, total - predicted_count),
        "precision": precision,
        "recall": sensitivity,
        "f1": _divide_or_none(2 * true_positives, true_count + predicted_count),
        "prevalence": _divide_or_none(true_count, total),
        "detection_rate": _divide_or_none(true_positives, total),
        "detection_prevalence": _divide_or_none(predicted_count, total),
        "balanced_accuracy": None if sensitivity is None or specificity is None else (sensitivity + specificity) / 2,
    }


def _compute_symmetry_p(counts: Array) -> float | None:
    """McNemar's test with continuity correction, or Bowker's; None unless every pair of classes has an error."""
    upper = np.triu_indices(len(counts), 1)
    differences = np.abs(counts - counts.T)[upper]
    totals = (counts + counts.T)[upper]
    if not totals.all():
        return None
    correction = 1 if len(counts) == 2 else 0
    return float(special.chdtrc(len(differences), (np.maximum(differences - correction, 0) ** 2 / totals).sum()))


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None
