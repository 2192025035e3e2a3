"""The nu-support vector classifier."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import FitError
from neurosvm.learn.learners.base import DualSolution, TrainingSet
from neurosvm.learn.learners.svm import LIBSVM_SOLVER, SupportVectorMachine, require_convergence, solve_with_libsvm


class NuSVC(SupportVectorMachine):
    """An SVM in which `nu` bounds the fractions of margin errors and of support vectors."""

    title = "a nu-support vector classifier"
    solver = LIBSVM_SOLVER
    supports_classification = True
    has_dual_objective = False  # LIBSVM rescales the solution, and the objective is lost
    default_parameters: ClassVar[Mapping[str, float]] = {"nu": 0.5}

    def fit_contrast(self, training: TrainingSet, sample_weights: Array | None) -> DualSolution:
        """Solve the dual problem, or raise `FitError` if `nu` is infeasible."""
        assert sample_weights is not None
        nu = training.candidate["nu"]
        max_nu = 1 - abs(sample_weights @ training.targets) / sample_weights.sum()
        if nu >= max_nu:
            raise FitError(
                f"`nu` {nu:g} is infeasible: with these group sizes and weights it must be below {max_nu:.3g}"
            )
        # Below a minimum nu the optimal margin is zero, and LIBSVM divides by it.
        zero_margin_message = (
            f"`nu` {nu:g} is infeasible: the classes overlap too much for any margin; raise it, or use c-svc"
        )
        try:
            solution = solve_with_libsvm("NuSVC", training, training.targets, sample_weights, nu=nu)
        except ValueError:
            raise FitError(zero_margin_message) from None
        if np.abs(solution.coefficients / sample_weights).max() * training.tolerance > 0.1:
            raise FitError(zero_margin_message)
        require_convergence(solution.intercept)
        return solution
