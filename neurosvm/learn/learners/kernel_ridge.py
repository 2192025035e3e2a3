"""Kernel ridge regression, and least-squares classification."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import require_option
from neurosvm.learn.learners.base import AUTO, BatchSolution, DualSolution, Learner, TrainingSet
from neurosvm.learn.specification import ModelSpec
from neurosvm.learn.spectrum import SpectralTerms, Spectrum
from neurosvm.learn.transformers.confounds import ConfoundRegressor
from neurosvm.settings.method import Method

_MAX_LEVERAGE = 1 - 1e-6  # at 1, a fold loses a column of the confounds


@dataclass(frozen=True, eq=False)
class RidgeFit:
    """Solutions that share one `spectrum`, with `penalties` (n_folds,) in the units of its eigenvalues."""

    spectrum: Spectrum
    terms: SpectralTerms
    penalties: Array

    @property
    def inverses(self) -> Array:
        """The eigenvalues of G, of shape (n_folds, rank + 1)."""
        return 1 / (self.terms.eigenvalues + self.penalties[:, None])


class KernelRidge(Learner):
    """Least squares with the penalty 1 / `C`, which by default minimises the generalised cross-validation error."""

    title = "a kernel ridge regression"
    supports_classification = True
    supports_regression = True
    default_parameters: ClassVar[Mapping[str, float | str]] = {"C": AUTO}
    auto_criterion = "generalised cross-validation"
    uses_likelihood: ClassVar[bool] = False

    def check_method(self, method: Method, name: str) -> None:
        """Also reject the kernels that are not positive semidefinite."""
        super().check_method(method, name)
        is_indefinite = {"sigmoid", "bessel", "spline"} & set(method.kernel) or min(method.offset, default=0) < 0
        require_option(
            not is_indefinite, "kernel", f"linear, rbf, laplace, anova or, with an offset from 0, polynomial for {name}"
        )

    def fit_contrast(self, training: TrainingSet, sample_weights: Array | None) -> DualSolution:
        """Fit the numbers or the signs. Class weights act on the intercept, as priors do in discriminant analysis."""
        return self.solve(training, sample_weights)[0]

    def solve(self, training: TrainingSet, sample_weights: Array | None) -> tuple[DualSolution, RidgeFit]:
        """Return the result of `fit_contrast`, with the same parameters, and its spectral form."""
        kernel = training.get_training_kernel()
        confounds = np.ones((len(kernel), 1)) if training.confounds is None else training.confounds[training.rows]
        spectrum = Spectrum.from_kernel(kernel, confounds)
        terms = spectrum.build_terms(training.targets)
        mean_diagonals = np.array([spectrum.eigenvalues.sum() / len(kernel) or 1])
        fit = RidgeFit(spectrum, terms, self._get_penalties(terms, training.candidate["C"], mean_diagonals, 1))
        coefficients = spectrum.eigenvectors @ (terms.projections * fit.inverses[0, :-1])
        fitted = kernel @ coefficients
        intercept = float(np.average(training.targets - fitted, weights=sample_weights))
        return DualSolution(coefficients, intercept, float(coefficients @ fitted)), fit

    def fit_leave_one_out(
        self, gram: Array, regressor: ConfoundRegressor, train: Array, targets: Array, spec: ModelSpec
    ) -> BatchSolution | None:
        """Derive every fold, with its own confound regression, scaling and penalty, from one eigendecomposition."""
        held_out = train.argmin(axis=1)
        spectrum = Spectrum.from_kernel(gram, regressor.confounds)
        leverages = np.square(spectrum.basis[held_out]).sum(axis=1)
        if leverages.max() > _MAX_LEVERAGE:
            return None
        terms = spectrum.build_terms(targets, held_out)
        traces = spectrum.eigenvalues.sum() - terms.row_squares @ terms.eigenvalues / (1 - leverages)
        if traces.min() <= 1e-6 * spectrum.eigenvalues.sum():
            return None
        mean_diagonals = traces / (len(gram) - 1)
        units = 1 if spec.method.no_kernel_scaling else mean_diagonals
        fit = RidgeFit(spectrum, terms, self._get_penalties(terms, spec.candidates[0]["C"], mean_diagonals, units))
        inverses = fit.inverses
        residuals = (terms.row_products * inverses).sum(axis=1) / (terms.row_squares * inverses).sum(axis=1)
        weights = inverses[:, :-1] * (terms.projections - residuals[:, None] * spectrum.eigenvectors[held_out])
        fitted = (weights * spectrum.eigenvalues) @ spectrum.eigenvectors.T
        fitted -= np.einsum("fcr,fr->fc", regressor.operators, fitted) @ regressor.confounds.T
        outputs = (fitted + (train @ targets / (len(gram) - 1))[:, None])[:, None]
        deviations = self.compute_held_out_deviations(fit, targets, held_out)
        if deviations is not None:
            outputs = np.concatenate([outputs, np.broadcast_to(deviations[:, None, None], outputs.shape)], axis=1)
        return BatchSolution((weights @ spectrum.eigenvectors.T)[:, None], outputs)

    def compute_held_out_deviations(self, fit: RidgeFit, targets: Array, held_out: Array) -> Array | None:
        """Return the predictive SD of `targets` at the index `held_out` of each fold of `fit`, if there is one."""
        return None

    def _get_penalties(
        self, terms: SpectralTerms, cost: float | str, mean_diagonals: Array, units: Array | float
    ) -> Array:
        if isinstance(cost, str):
            return terms.optimise_penalties(mean_diagonals, by_likelihood=self.uses_likelihood)
        return np.broadcast_to(units / cost, mean_diagonals.shape)
