"""The C-support vector classifier."""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import FitError
from neurosvm.learn.learners.base import BatchSolution, DualSolution, TrainingSet
from neurosvm.learn.learners.svm import SMO_SOLVER, SupportVectorMachine, require_convergence
from neurosvm.learn.solver import fit_linear_svc_folds, solve_dual
from neurosvm.learn.specification import ModelSpec
from neurosvm.learn.transformers.confounds import ConfoundRegressor

_HARD_MARGIN_C = 1e5  # replaces an infinite C: a margin under about 1% of the data's spread counts as overlap


class CSVC(SupportVectorMachine):
    """A soft-margin SVM, or a hard-margin one if `C` is infinite."""

    title = "a C-support vector classifier"
    solver = SMO_SOLVER
    supports_classification = True
    supports_hard_margin = True
    default_parameters: ClassVar[Mapping[str, float]] = {"C": 1}

    def fit_contrast(self, training: TrainingSet, sample_weights: Array | None) -> DualSolution:
        """Solve the dual problem, in which each coefficient is bounded by `C` times its sample weight."""
        signs = training.targets
        is_hard_margin = training.candidate["C"] == math.inf
        if is_hard_margin:
            mean_diagonal = np.abs(training.kernel[training.rows, training.rows]).mean()
            bounds = signs * (_HARD_MARGIN_C / (mean_diagonal or 1))
        else:
            bounds = signs * (training.candidate["C"] * sample_weights)
        coefficients, intercept, squared_norm = solve_dual(
            training.kernel, training.rows, signs, bounds, training.tolerance
        )
        if is_hard_margin and (math.isnan(intercept) or (coefficients / bounds).max() > 0.999):
            raise FitError("the classes overlap, so no hard margin separates them; give a finite `C`")
        require_convergence(intercept)
        return DualSolution(coefficients, intercept, squared_norm, float(coefficients @ signs))

    def can_fit_batch(self, spec: ModelSpec) -> bool:
        """Return whether `spec` has the linear kernel, `C` = 1 and balanced class weights."""
        is_default = spec.class_weights is None and spec.candidates == [{"kernel": "linear", "C": 1}]
        return is_default and type(self) is CSVC  # the compiled loop would bypass the methods of a subclass

    def fit_batch(
        self, grams: Array, regressor: ConfoundRegressor, train: Array, targets: Array, tolerance: float
    ) -> BatchSolution:
        """Fit all folds in one compiled loop, each with a warm start from the previous ones."""
        corrections, scales = regressor.compute_gram_corrections(grams, train)
        coefficients, outputs = fit_linear_svc_folds(
            grams, regressor.confounds.T, corrections, scales, train, targets, tolerance
        )
        if np.isnan(outputs).any():
            raise FitError("the SVM did not converge")
        return BatchSolution(coefficients, outputs)
