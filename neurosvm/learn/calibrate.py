"""Class probabilities from decision values: Platt's sigmoid, which for several classes is a softmax."""

import numpy as np
from scipy.special import softmax

from neurosvm._utils.typing import Array

_ABSENT_CLASS_LOGIT = -1e3


def fit_calibration(held_out_outputs: Array, labels: Array, class_count: int, sample_weights: Array) -> Array:
    """Fit a logistic regression to decision values.

    Parameters
    ----------
    held_out_outputs : ndarray of shape (n_contrasts, n_train)
        From the inner folds.
    labels : ndarray of shape (n_train,)
    class_count : int
    sample_weights : ndarray of shape (n_train,)
        The learner's. Balanced weights imply equal class priors.

    Returns
    -------
    ndarray of shape (class_count, n_contrasts + 1)
        The coefficients of each class's logit, with the intercept last.
    """
    from sklearn.linear_model import LogisticRegression

    scale = np.sqrt(np.mean(held_out_outputs**2)) or 1
    # The default penalty keeps a small, separable sample from giving probabilities of 0 and 1.
    logistic = LogisticRegression(max_iter=1000)
    logistic.fit(held_out_outputs.T / scale, labels, sample_weight=sample_weights / sample_weights.mean())
    calibration = np.zeros((class_count, len(held_out_outputs) + 1))
    calibration[:, -1] = _ABSENT_CLASS_LOGIT * ~np.isin(np.arange(class_count), logistic.classes_)
    calibration[logistic.classes_[-len(logistic.coef_) :]] = np.c_[logistic.coef_ / scale, logistic.intercept_]
    return calibration


def compute_probabilities(calibration: Array, outputs: Array) -> Array:
    """Apply `calibration` to `outputs` (n_contrasts, n_samples), giving shape (n_classes, n_samples)."""
    return softmax(calibration[:, :-1] @ outputs + calibration[:, -1:], axis=0)
