"""Nu-support vector regression."""

from collections.abc import Mapping
from typing import ClassVar

from neurosvm._utils.typing import Array
from neurosvm.learn.learners.base import DualSolution, TrainingSet
from neurosvm.learn.learners.svm import LIBSVM_SOLVER, SupportVectorRegression, solve_with_libsvm


class NuSVR(SupportVectorRegression):
    """An SVR in which `nu` determines the width of the epsilon tube."""

    title = "a nu-support vector regression of the standardised target"
    solver = LIBSVM_SOLVER
    default_parameters: ClassVar[Mapping[str, float]] = {"C": 1, "nu": 0.5}

    def fit_standardised(self, training: TrainingSet, targets: Array) -> DualSolution:
        """Solve the dual problem with LIBSVM."""
        candidate = training.candidate
        solution = solve_with_libsvm("NuSVR", training, targets, C=candidate["C"], nu=candidate["nu"])
        solution.linear_term = float(solution.coefficients @ targets)
        return solution
