"""Held-out predictions within each training fold, from which a regression's errors are calibrated.

The rows form up to ten blocks, and a model is fitted without each pair of blocks. What is learned for block A then
comes from every other block B, as predicted by the model that saw neither. That takes 45 fits, however many folds there
are.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import FitError, InputError
from neurosvm.learn import engine
from neurosvm.learn.features import Features
from neurosvm.learn.folds import Folds
from neurosvm.learn.harmonization import HarmonizedFeatures, iter_fold_features
from neurosvm.learn.specification import ModelSpec
from neurosvm.vbm.design import Design

_MAX_BLOCKS = 10
_MIN_TRAINING_ROWS = 3


@dataclass(frozen=True, eq=False)
class NestedPredictions:
    """The predictions that never saw a block.

    Attributes
    ----------
    blocks : ndarray of shape (n_samples,)
        The block of each row.
    outputs : ndarray of shape (n_blocks, n_outputs, n_samples)
        By models that saw neither the block nor the row; NaN within the block.
    """

    blocks: Array
    outputs: Array


def predict_nested_blocks(
    features: Features | HarmonizedFeatures, design: Design, spec: ModelSpec, test_sets: Array
) -> NestedPredictions | None:
    """Fit the model without each pair of blocks.

    Parameters
    ----------
    features : Features or HarmonizedFeatures
    design : Design
    spec : ModelSpec
    test_sets : ndarray of shape (n_samples,)
        The first fold that tests each row, or -1. No block splits such a set.

    Returns
    -------
    NestedPredictions or None
        None if there are under three blocks, or if a fit has no solution.
    """
    truth = design.target.values
    blocks = np.where(test_sets >= 0, test_sets % _MAX_BLOCKS, 1 + design.cv_groups % (_MAX_BLOCKS - 1))
    blocks = np.unique(blocks, return_inverse=True)[1]
    pairs = list(itertools.combinations(range(blocks.max() + 1), 2))
    test = np.array([np.isin(blocks, pair) for pair in pairs])
    if not pairs or (~test).sum(axis=1).min() < _MIN_TRAINING_ROWS:
        return None
    folds = Folds(~test, test)
    pair_outputs: list[Array] = []
    try:
        for fold_features, subset in iter_fold_features(features, folds):
            selector = next(fold_features.iter_fold_selectors(truth[None], [folds[subset].train]))
            problem = engine.Problem(fold_features, selector, design.get_confound_matrix(), truth, spec)
            for fitted in engine.fit_folds(problem, folds[subset]):
                pair_outputs.extend(fitted.outputs)
    except (FitError, InputError):
        return None
    outputs = np.full((blocks.max() + 1, *pair_outputs[0].shape), np.nan)
    for pair, values in zip(pairs, pair_outputs, strict=True):
        for excluded, predicted in (pair, pair[::-1]):
            np.copyto(outputs[excluded], values, where=blocks == predicted)
    return NestedPredictions(blocks, outputs)
