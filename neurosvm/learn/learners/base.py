"""The learner protocol."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import require_option
from neurosvm.learn.dual_model import DualModel, Posterior
from neurosvm.learn.task import Task
from neurosvm.settings.method import Candidate, Method

if TYPE_CHECKING:
    from neurosvm.learn.features import Features
    from neurosvm.learn.specification import ModelSpec
    from neurosvm.learn.transformers.confounds import ConfoundRegressor
    from neurosvm.matrix import FeatureMatrix

AUTO = "auto"


@dataclass(eq=False, slots=True)
class TrainingSet:
    """The input of one fit.

    Attributes
    ----------
    kernel : ndarray of shape (n_samples, n_samples)
        The kernel of all rows. It is shared between fits, so a learner must not modify it.
    rows : ndarray of shape (n_train,)
        The indices of the training rows in `kernel`.
    targets : ndarray of shape (n_train,)
        Numbers for regression. Otherwise class codes in `Learner.fit`, and +1 or -1 in `Learner.fit_contrast`.
    candidate : dict
        The kernel and one value for each hyperparameter.
    tolerance : float
        The stopping tolerance of an iterative solver.
    confounds : ndarray of shape (n_samples, n_confounds) or None
        The columns that were regressed out of the rows, the intercept first; None for the intercept alone.
    """

    kernel: Array
    rows: Array
    targets: Array
    candidate: Candidate
    tolerance: float
    confounds: Array | None = None

    def get_training_kernel(self) -> Array:
        """Return a copy of the kernel of the training rows, of shape (n_train, n_train)."""
        return self.kernel.take(self.rows, axis=0).take(self.rows, axis=1)


@dataclass(eq=False, slots=True)
class DualSolution:
    """The solution for one contrast: output(x) = sum_i coefficients[i] k(x_i, x) + intercept.

    Attributes
    ----------
    coefficients : ndarray of shape (n_train,)
    intercept : float
    squared_norm : float
        The squared norm of the weight vector in the kernel's feature space.
    linear_term : float
        The dual objective is ``linear_term - squared_norm / 2``.
    posterior : Posterior or None
        For a regression that has predictive intervals.
    """

    coefficients: Array
    intercept: float
    squared_norm: float = 0.0
    linear_term: float = 0.0
    posterior: Posterior | None = None


@dataclass(frozen=True, eq=False)
class BatchSolution:
    """Linear models for a batch of folds.

    Attributes
    ----------
    coefficients : ndarray of shape (n_folds, n_contrasts, n_samples)
        Dual coefficients of the adjusted, unscaled rows.
    outputs : ndarray of shape (n_folds, n_contrasts, n_samples)
        For a regression, a second row may hold the predictive standard deviation.
    """

    coefficients: Array
    outputs: Array


class Learner:
    """An algorithm that is fitted to a kernel matrix.

    A subclass sets the attributes that differ from the defaults, and implements `fit_contrast`. It overrides `fit`
    if it does not fit each contrast separately, and `compute_outputs` if its outputs are not a kernel expansion.
    All folds and threads share one instance, so it holds no state.

    Attributes
    ----------
    title : str
        A noun phrase for the methods paragraph.
    solver : str or None
        The solver, for the methods paragraph; ``[key]`` cites a reference of the report.
    supports_classification, supports_regression : bool
        Whether the target may be categorical, and whether it may be numeric.
    is_one_class : bool
        Whether only the controls of a two-class target are used for training.
    default_parameters : mapping of str to float or str
        The hyperparameters. The option of the same name, if `neurosvm.settings.method.HYPERPARAMETER_NAMES` lists one,
        replaces the default and can be searched. A default of `AUTO` is estimated by the learner.
    auto_criterion : str
        What such an estimate optimises, for the methods paragraph.
    default_kernel : str
    accepts_kernel : bool
        Whether the option `kernel` applies.
    accepts_selection : bool
        Whether the option `select` applies, so that maps have a "vbm-mask" model.
    supports_hard_margin : bool
        Whether `C` may be infinite.
    uses_class_weights : bool
        Whether the option `class_weight` applies.
    uses_multiclass_scheme : bool
        Whether the option `multiclass` applies. Otherwise each class is contrasted with the rest.
    uses_kernel_scaling : bool
        Whether the scale of the rows affects the outputs.
    has_support_vectors : bool
        Whether the rows with a nonzero coefficient are reported as support vectors.
    has_dual_objective : bool
        Whether `DualModel.objectives` is meaningful.
    """

    title: ClassVar[str] = "a kernel method"
    solver: ClassVar[str | None] = None
    supports_classification: ClassVar[bool] = False
    supports_regression: ClassVar[bool] = False
    is_one_class: ClassVar[bool] = False
    default_parameters: ClassVar[Mapping[str, float | str]] = {}
    auto_criterion: ClassVar[str] = ""
    default_kernel: ClassVar[str] = "linear"
    accepts_kernel: ClassVar[bool] = True
    accepts_selection: ClassVar[bool] = True
    supports_hard_margin: ClassVar[bool] = False
    uses_class_weights: ClassVar[bool] = True
    uses_multiclass_scheme: ClassVar[bool] = True
    uses_kernel_scaling: ClassVar[bool] = True
    has_support_vectors: ClassVar[bool] = False
    has_dual_objective: ClassVar[bool] = False

    @property
    def is_kernel_expansion(self) -> bool:
        """Whether the outputs are ``coefficients @ kernel + intercepts``, as `compute_outputs` is inherited."""
        return type(self).compute_outputs is Learner.compute_outputs

    def check_method(self, method: Method, name: str) -> None:
        """Raise `InputError` if `method` has options that this learner, registered as `name`, cannot use."""
        require_option(self.accepts_kernel or not method.kernel, "kernel", f"omitted for {name}, which has its own")
        require_option(self.supports_hard_margin or np.inf not in method.C, "C", f"finite for {name}")
        require_option(self.accepts_selection or not method.select, "select", f"omitted for {name}")

    def has_inner_optimisation(self, spec: "ModelSpec") -> bool:
        """Return whether each fit of `spec` estimates hyperparameters, and so costs as much as a search."""
        return any(AUTO in candidate.values() for candidate in spec.candidates)

    def check_regions(self, sizes: Array, row_count: int, method: Method) -> None:
        """Raise `InputError` if `method` cannot be fitted to `row_count` rows of regions with `sizes` columns."""

    def build_features(self, data: "FeatureMatrix", regions: Array, spec: "ModelSpec") -> "Features | None":
        """Wrap `data` in the learner's own weighting of the columns, if it has one.

        Parameters
        ----------
        data : FeatureMatrix of shape (n_samples, n_features)
        regions : ndarray of int, shape (n_features,)
            A code for each combination of atlas region and tissue, or for each column of a table.
        spec : ModelSpec

        Returns
        -------
        Features or None
            None selects and scales the columns as `spec` says.
        """
        return None

    def fit(self, training: TrainingSet, spec: "ModelSpec") -> DualModel:
        """Fit every contrast of the task.

        Parameters
        ----------
        training : TrainingSet
            Its targets are class codes or numbers.
        spec : ModelSpec

        Returns
        -------
        DualModel

        Raises
        ------
        FitError
            If there is no solution. A search then skips the candidate, and a permutation test the permutation.
        """
        task = spec.task
        contrast_targets = task.encode_targets(training.targets)
        coefficients = np.zeros(contrast_targets.shape)
        intercepts = np.zeros(len(contrast_targets))
        objectives = [0.0] * len(contrast_targets)
        squared_norms = [0.0] * len(contrast_targets)
        posterior = None
        for contrast, targets in enumerate(contrast_targets):
            included = np.flatnonzero(targets) if task.levels else np.arange(len(targets))
            targets = targets[included]
            sample_weights = None
            if task.levels and not task.one_class:
                sign_sum = targets.sum()
                if abs(sign_sum) == len(targets):  # an inner fold can lack a small class
                    intercepts[contrast] = np.sign(sign_sum)
                    continue
                sample_weights = spec.compute_sample_weights(training.targets[included], (targets > 0).view(np.uint8))
            subset = TrainingSet(
                training.kernel,
                training.rows[included],
                targets,
                training.candidate,
                training.tolerance,
                training.confounds,
            )
            solution = self.fit_contrast(subset, sample_weights)
            posterior = solution.posterior
            coefficients[contrast, included] = solution.coefficients
            intercepts[contrast] = solution.intercept
            objectives[contrast] = float(solution.linear_term - solution.squared_norm / 2)
            squared_norms[contrast] = float(solution.squared_norm)
        return DualModel(
            training.candidate,
            training.rows,
            coefficients,
            intercepts,
            tuple(objectives),
            tuple(squared_norms),
            spec.machine,
            posterior,
        )

    def fit_contrast(self, training: TrainingSet, sample_weights: Array | None) -> DualSolution:
        """Fit one binary contrast, or the regression.

        Parameters
        ----------
        training : TrainingSet
            For classification its targets are +1 and -1, and both occur.
        sample_weights : ndarray of shape (n_train,) or None
            The class weight of each row. None for regression and one-class tasks.

        Returns
        -------
        DualSolution
            A positive output favours the rows with target +1.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement fit_contrast or fit")

    def compute_outputs(self, model: DualModel, kernel: Array, task: Task) -> Array:
        """Compute decision values, or predicted numbers.

        Parameters
        ----------
        model : DualModel
        kernel : ndarray of shape (n_support, n_samples)
            The kernel between the support rows of `model` and the rows to predict.
        task : Task

        Returns
        -------
        ndarray of shape (n_contrasts, n_samples)
        """
        return model.coefficients @ kernel + model.intercepts[:, None]

    def can_fit_batch(self, spec: "ModelSpec") -> bool:
        """Return whether `fit_batch` fits `spec`, which has one candidate, kernel scaling and no reduction."""
        return False

    def fit_batch(
        self, grams: Array, regressor: "ConfoundRegressor", train: Array, targets: Array, tolerance: float
    ) -> BatchSolution:
        """Fit a batch of folds in one call, which replaces `fit` where `can_fit_batch` is true.

        Parameters
        ----------
        grams : ndarray of float32, shape (n_folds, n_samples, n_samples) or (1, n_samples, n_samples)
            The Gram matrix of the unadjusted rows, for each fold or for all.
        regressor : ConfoundRegressor
        train : ndarray of bool, shape (n_folds, n_samples)
        targets : ndarray of shape (n_contrasts, n_samples)
            From `Task.encode_targets`.
        tolerance : float

        Returns
        -------
        BatchSolution
        """
        raise NotImplementedError(f"{type(self).__name__} has no batched fit")

    def fit_leave_one_out(
        self, gram: Array, regressor: "ConfoundRegressor", train: Array, targets: Array, spec: "ModelSpec"
    ) -> BatchSolution | None:
        """Fit linear regressions that each hold out one row, in closed form. None leaves them to `fit`.

        Parameters
        ----------
        gram : ndarray of shape (n_samples, n_samples)
            Of the unadjusted rows.
        regressor : ConfoundRegressor
        train : ndarray of bool, shape (n_folds, n_samples)
        targets : ndarray of shape (n_samples,)
        spec : ModelSpec
            It has one candidate.

        Returns
        -------
        BatchSolution or None
        """
        return None
