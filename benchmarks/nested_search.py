"""A nested RBF search on 100 simulated whole-brain maps, on one thread, compared with GridSearchCV on the voxels.

usage: nested_search.py DERIVATIVES

Both get the same five outer and five inner folds, and the same kernel scaling.
"""

import sys
import time
from pathlib import Path

import numpy as np
from inference_speed import simulate_maps
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC

from neurosvm._utils.threads import limit_threads
from neurosvm.learn.features import Features
from neurosvm.learn.folds import CrossValidation, split_inner_folds
from neurosvm.learn.specification import ModelSpec
from neurosvm.learn.validation import cross_validate
from neurosvm.settings.method import Method
from neurosvm.vbm.design import Design, Variable

GRID = {"C": [1, 10], "gamma": [0.1, 1]}


class UnitNormScaler(FunctionTransformer):
    """Scale the rows to a mean squared distance of 1 from their training mean."""

    def fit(self, x, y=None):
        self.length_ = np.sqrt(x.var(axis=0, dtype=float).sum())
        return self

    def transform(self, x):
        return x / self.length_


def run_grid_search_cv(maps, labels, folds):
    decisions = np.zeros(len(labels))
    for train, test in zip(folds.train, folds.test, strict=True):
        inner = split_inner_folds(np.ones(train.sum(), bool), labels[train], np.arange(train.sum()), 5)
        search = GridSearchCV(
            make_pipeline(UnitNormScaler(), SVC(class_weight="balanced", tol=1e-5)),
            {f"svc__{name}": values for name, values in GRID.items()},
            cv=[tuple(map(np.flatnonzero, masks)) for masks in zip(inner.train, inner.test, strict=True)],
            scoring="balanced_accuracy",
            refit=lambda results: results["mean_test_score"].round(9).argmax(),
        )
        decisions[test] = search.fit(maps[train], labels[train]).decision_function(maps[test])
    return decisions


with limit_threads(1):
    rng = np.random.default_rng(0)
    maps, _ = simulate_maps(Path(sys.argv[1]), 100, rng)
    labels = rng.permutation(np.arange(100) % 2)
    maps[labels == 1, :40_000] *= 0.9
    design = Design(Variable("group", labels, ("a", "b")))
    scheme = CrossValidation("kfold", np.arange(100), folds=5)
    spec = ModelSpec.from_method(Method(kernel="rbf", **GRID), design)
    cross_validate(Features(maps[:, :100]), design, scheme, spec, permutations=0)  # loads the compiled kernels
    start = time.process_time()
    decisions = cross_validate(Features(maps), design, scheme, spec, permutations=0).outputs[0]
    middle = time.process_time()
    reference_decisions = run_grid_search_cv(maps, labels, scheme.split(labels, np.random.default_rng([0, 1, 0])))
    end = time.process_time()
seconds = middle - start
reference_seconds = end - middle
print(f"neurosvm {seconds:.2f} s, GridSearchCV {reference_seconds:.0f} s, ratio {reference_seconds / seconds:.0f}")
agreement_count = np.sum((decisions > 0) == (reference_decisions > 0))
max_difference = np.abs(decisions - reference_decisions).max()
print(f"{agreement_count} of 100 predictions agree, and decisions to {max_difference:.0e}")
