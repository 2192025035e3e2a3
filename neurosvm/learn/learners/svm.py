"""The base classes of the support vector machines: their attributes, the LIBSVM call and the target standardisation."""

import math
from typing import ClassVar

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import FitError
from neurosvm.learn.learners.base import DualSolution, Learner, TrainingSet

SMO_SOLVER = "neurosvm's own sequential minimal optimisation"
LIBSVM_SOLVER = "LIBSVM [svm], through scikit-learn"
_MAX_ITERATIONS = 5_000_000


class SupportVectorMachine(Learner):
    """The base class of the learners that have a sparse dual solution."""

    has_support_vectors: ClassVar[bool] = True
    has_dual_objective: ClassVar[bool] = True


class SupportVectorRegression(SupportVectorMachine):
    """The base class of the SVRs. The target is standardised on the training rows, as in e1071 and kernlab."""

    supports_regression = True
    uses_class_weights = False

    def fit_contrast(self, training: TrainingSet, sample_weights: Array | None) -> DualSolution:
        """Fit the standardised target, and return coefficients and an intercept in the target's units."""
        row_count = len(training.rows)
        mean = training.targets.sum() / row_count
        centred = training.targets - mean
        deviation = math.sqrt(centred @ centred / max(row_count - 1, 1)) or 1
        solution = self.fit_standardised(training, centred / deviation)
        require_convergence(solution.intercept)
        solution.coefficients = deviation * solution.coefficients
        solution.intercept = mean + deviation * solution.intercept
        return solution

    def fit_standardised(self, training: TrainingSet, targets: Array) -> DualSolution:
        """Fit the standardised `targets`, of shape (n_train,). The intercept is NaN without convergence."""
        raise NotImplementedError


def require_convergence(intercept: float) -> None:
    """Raise `FitError` if `intercept` is NaN, by which the solvers report that they did not converge."""
    if math.isnan(intercept):
        raise FitError("the solver did not converge; lower `C`, or standardise the features")


def solve_with_libsvm(
    class_name: str,
    training: TrainingSet,
    targets: Array | None,
    sample_weights: Array | None = None,
    **parameters: float,
) -> DualSolution:
    """Fit an estimator of `sklearn.svm` to the precomputed kernel.

    Parameters
    ----------
    class_name : str
        The name of the estimator's class.
    training : TrainingSet
    targets, sample_weights : ndarray of shape (n_train,) or None
    **parameters : float
        Passed to the estimator's constructor.

    Returns
    -------
    DualSolution
        The intercept is NaN without convergence, and the linear term is zero.
    """
    from sklearn import config_context, svm  # takes a second to import, and the default analysis does not need it

    kernel = training.get_training_kernel()
    with config_context(assume_finite=True, skip_parameter_validation=True):
        estimator = getattr(svm, class_name)(
            kernel="precomputed", tol=training.tolerance, max_iter=_MAX_ITERATIONS, **parameters
        )
        estimator.fit(kernel, targets, sample_weight=sample_weights)
    coefficients = np.zeros(len(kernel))
    coefficients[estimator.support_] = estimator.dual_coef_[0]
    intercept = math.nan if estimator.fit_status_ else float(estimator.intercept_[0])
    return DualSolution(coefficients, intercept, float(coefficients @ kernel @ coefficients))
