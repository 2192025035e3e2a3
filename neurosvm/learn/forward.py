"""Sequential forward selection among the columns of one fold's training rows."""

from dataclasses import replace

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import FitError
from neurosvm.learn import engine
from neurosvm.learn.features import Features, Selection, select_all_columns
from neurosvm.learn.folds import split_inner_folds
from neurosvm.learn.specification import INNER_FOLD_COUNT, ModelSpec, check_forward_feature_count
from neurosvm.learn.transformers.confounds import ConfoundRegressor


def select_by_scatter(values: Array, labels: Array, max_count: int) -> list[int]:
    """Add, at each step, the column that maximises trace(Sm) / trace(Sw), the total over the within-class scatter.

    Parameters
    ----------
    values : ndarray of shape (n_samples, n_features)
        Centred columns.
    labels : ndarray of shape (n_samples,)
    max_count : int

    Returns
    -------
    list of int
        Column indices, in the order of their selection.
    """
    class_masks = labels == np.unique(labels)[:, None]
    total = np.einsum("ij,ij->j", values, values, dtype=float)
    between = ((class_masks.astype(values.dtype) @ values) ** 2 / class_masks.sum(axis=1, keepdims=True)).sum(axis=0)
    within = np.maximum(total - between, 1e-12 * total)
    selected: list[int] = []
    for _ in range(max(1, min(max_count, int(np.count_nonzero(total))))):
        ratios = (total[selected].sum() + total) / np.maximum(within[selected].sum() + within, 1e-300) * (total > 0)
        ratios[selected] = -1
        selected.append(int(ratios.argmax()))
    return selected


def select_by_score(values: Array, labels: Array, groups: Array, spec: ModelSpec) -> list[int]:
    """Add, at each step, the column that most increases the simplest candidate's inner score, until none does.

    Parameters
    ----------
    values : ndarray of shape (n_samples, n_features)
    labels : ndarray of shape (n_samples,)
    groups : ndarray of shape (n_samples,)
        Rows with the same code stay in the same inner fold.
    spec : ModelSpec

    Returns
    -------
    list of int
        Up to ``spec.method.max_features`` column indices, in the order of their selection.
    """
    row_count, column_count = values.shape
    check_forward_feature_count(column_count)
    spec = replace(spec, method=replace(spec.method, probability=False), candidates=spec.candidates[:1])
    folds = split_inner_folds(np.ones(row_count, bool), labels, groups, INNER_FOLD_COUNT)
    intercept = np.ones((row_count, 1))
    regressor = ConfoundRegressor.fit(intercept, folds.train)
    features = Features(values)
    problem = engine.Problem(features, select_all_columns, intercept, labels, spec, is_observed=False)

    def score_columns(columns: list[int]) -> float:
        # One selection, and so one Gram matrix, serves all inner folds.
        count = len(columns)
        selection = Selection(np.array([0, count]), np.array(sorted(columns), np.int32), np.ones(count, np.float32))
        try:
            fitted = engine.fit_batch(problem, engine.FoldBatch(features, folds, folds.train, regressor, selection))
        except FitError:
            return -np.inf
        return spec.task.compute_inner_score(fitted.sum_test_outputs(), labels)

    selected: list[int] = []
    best_score = -np.inf
    while len(selected) < min(column_count, spec.method.max_features):
        remaining = [column for column in range(column_count) if column not in selected]
        scores = np.array([score_columns([*selected, column]) for column in remaining])
        if selected and scores.max() <= best_score + 1e-9:
            break
        selected.append(remaining[engine.find_best_candidate(scores)])
        best_score = scores.max()
    return selected
