"""The one-class support vector machine."""

from collections.abc import Mapping
from typing import ClassVar

from neurosvm._utils.typing import Array
from neurosvm.errors import require_option
from neurosvm.learn.learners.base import DualSolution, TrainingSet
from neurosvm.learn.learners.svm import LIBSVM_SOLVER, SupportVectorMachine, require_convergence, solve_with_libsvm
from neurosvm.settings.method import Method

# With these kernels an outlier can be the row that is most similar to all others.
_NONLOCAL_KERNELS = frozenset({"linear", "polynomial", "sigmoid", "spline"})


class OneClassSVM(SupportVectorMachine):
    """Novelty detection: it is trained on the controls, and an outlier has a positive output."""

    title = "a one-class support vector machine, trained on the controls"
    solver = LIBSVM_SOLVER
    supports_classification = True
    is_one_class = True
    accepts_selection = False
    uses_class_weights = False
    default_kernel = "rbf"
    default_parameters: ClassVar[Mapping[str, float]] = {"nu": 0.1}

    def check_method(self, method: Method, name: str) -> None:
        """Also reject the kernels that do not decay with distance."""
        is_local = _NONLOCAL_KERNELS.isdisjoint(method.kernel)
        require_option(is_local, "kernel", f"rbf, laplace, bessel or anova for {name}")
        super().check_method(method, name)

    def fit_contrast(self, training: TrainingSet, sample_weights: Array | None) -> DualSolution:
        """Solve the dual problem, and negate LIBSVM's solution, in which inliers are positive."""
        solution = solve_with_libsvm("OneClassSVM", training, None, nu=training.candidate["nu"])
        require_convergence(solution.intercept)
        return DualSolution(-solution.coefficients, -solution.intercept, solution.squared_norm)
