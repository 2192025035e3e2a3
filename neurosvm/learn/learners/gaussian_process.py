"""Gaussian process regression with predictive intervals, and least-squares classification."""

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.learn.dual_model import Posterior
from neurosvm.learn.learners.base import DualSolution, TrainingSet
from neurosvm.learn.learners.kernel_ridge import KernelRidge, RidgeFit


class GaussianProcess(KernelRidge):
    """The covariance is amplitude (K + I / `C`). Both parameters maximise the restricted likelihood by default.

    Predictions leave out what the confounds explain of the target, so that variance is added to the predictive one.
    """

    title = "a Gaussian process [gp]"
    auto_criterion = "the restricted marginal likelihood"
    uses_likelihood = True

    def fit_contrast(self, training: TrainingSet, sample_weights: Array | None) -> DualSolution:
        """Fit the posterior mean and, for a regression, the predictive variance."""
        solution, fit = self.solve(training, sample_weights)
        if sample_weights is not None:
            return solution
        row_count = len(training.rows)
        confound_count = fit.spectrum.basis.shape[1]
        (inverses,) = fit.inverses
        amplitude = fit.terms.target_squares @ inverses / max(row_count - confound_count, 1)
        projection = (fit.spectrum.eigenvectors * np.sqrt(inverses[:-1])).T
        kernel_means = training.get_training_kernel().mean(axis=1)
        noise = fit.penalties[0] * (1 + confound_count / row_count)
        unmodelled = training.targets.var() - fit.spectrum.remove_confounds(training.targets).var()
        constant = amplitude * (kernel_means.mean() + noise) + unmodelled
        solution.posterior = Posterior(projection, projection @ kernel_means, float(amplitude), float(constant))
        return solution

    def compute_held_out_deviations(self, fit: RidgeFit, targets: Array, held_out: Array) -> Array:
        """Compute what `fit_contrast` would give for the row `held_out` of `targets`, in each fold of `fit`."""
        terms = fit.terms
        inverses = fit.inverses
        row_count = len(targets) - 1
        confound_count = fit.spectrum.basis.shape[1]
        diagonals = (terms.row_squares * inverses).sum(axis=1)
        quadratics = inverses @ terms.target_squares - (terms.row_products * inverses).sum(axis=1) ** 2 / diagonals
        amplitudes = quadratics / max(row_count - confound_count, 1)
        complements = terms.row_squares.sum(axis=1)  # 1 - leverage
        # 1 / G_ii holds the noise at the row's own leverage, which a saved model replaces with the mean one.
        variances = 1 / diagonals + fit.penalties * (1 + confound_count / row_count - 1 / complements)
        centred = targets - targets.mean()
        residuals = fit.spectrum.remove_confounds(targets)
        total_squares = centred @ centred - centred[held_out] ** 2 * len(targets) / row_count
        residual_squares = residuals @ residuals - residuals[held_out] ** 2 / complements
        return np.sqrt((amplitudes * variances + (total_squares - residual_squares) / row_count).clip(0))
