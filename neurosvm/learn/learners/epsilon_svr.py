"""Epsilon-support vector regression."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.learn.learners.base import DualSolution, TrainingSet
from neurosvm.learn.learners.svm import SMO_SOLVER, SupportVectorRegression
from neurosvm.learn.solver import solve_dual


class EpsilonSVR(SupportVectorRegression):
    """An SVR that ignores errors below `epsilon` standard deviations of the target."""

    title = "an epsilon-support vector regression of the standardised target"
    solver = SMO_SOLVER
    default_parameters: ClassVar[Mapping[str, float]] = {"C": 1, "epsilon": 0.1}

    def fit_standardised(self, training: TrainingSet, targets: Array) -> DualSolution:
        """Solve the dual problem, which has one variable for each row and each edge of the epsilon tube."""
        row_count = len(targets)
        epsilon = training.candidate["epsilon"]
        repeated_rows = np.concatenate([training.rows, training.rows])
        tube_edges = np.concatenate([targets - epsilon, targets + epsilon])
        bounds = np.array([1.0, -1]).repeat(row_count) * training.candidate["C"]
        variables, intercept, squared_norm = solve_dual(
            training.kernel, repeated_rows, tube_edges, bounds, training.tolerance
        )
        coefficients = variables[:row_count] + variables[row_count:]
        linear_term = coefficients @ targets - epsilon * np.abs(coefficients).sum()
        return DualSolution(coefficients, intercept, squared_norm, linear_term)
