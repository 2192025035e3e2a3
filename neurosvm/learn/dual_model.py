"""The fitted state of a learner."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.learn.learners import get_learner, get_saved_model_learner
from neurosvm.settings.method import Candidate

if TYPE_CHECKING:
    from neurosvm.learn.learners.base import Learner


@dataclass(frozen=True, eq=False)
class Posterior:
    """The predictive variance of a Gaussian process.

    For a row with the kernel values k to the support rows and k0 to itself, it is
    ``amplitude * (k0 - 2 mean(k) - |projection @ k - offsets|^2) + constant``.

    Attributes
    ----------
    projection : ndarray of shape (rank, n_support)
    offsets : ndarray of shape (rank,)
    amplitude, constant : float
        In the target's units, squared.
    """

    projection: Array
    offsets: Array
    amplitude: float
    constant: float

    def compute_deviations(self, kernel: Array, diagonal: Array) -> Array:
        """Return each row's predictive SD, from its `kernel` (n_support, n_samples) and `diagonal` (n_samples,)."""
        explained = np.square(self.projection @ kernel - self.offsets[:, None]).sum(axis=0)
        return np.sqrt((self.amplitude * (diagonal - 2 * kernel.mean(axis=0) - explained) + self.constant).clip(0))


@dataclass(frozen=True, eq=False)
class DualModel:
    """Coefficients of training rows, from which `Learner.compute_outputs` computes outputs.

    Attributes
    ----------
    candidate : dict
        The kernel and one value for each hyperparameter.
    support : ndarray of shape (n_support,)
        Row indices.
    coefficients : ndarray of shape (n_contrasts, n_support)
    intercepts : ndarray of shape (n_contrasts,)
    objectives : tuple of float
        The maximum of each contrast's dual problem; may be empty.
    squared_norms : tuple of float
        The squared norm of each contrast's weight vector; may be empty.
    learner_name : str or None
        The registered name. None for a saved model, whose kernel identifies the learner.
    posterior : Posterior or None
    """

    candidate: Candidate
    support: Array
    coefficients: Array
    intercepts: Array
    objectives: tuple[float, ...] = ()
    squared_norms: tuple[float, ...] = ()
    learner_name: str | None = None
    posterior: Posterior | None = None

    @property
    def learner(self) -> "Learner":
        """The learner that computes the outputs."""
        if self.learner_name is None:
            return get_saved_model_learner(self.candidate["kernel"])
        return get_learner(self.learner_name)

    @property
    def is_saveable(self) -> bool:
        """Whether the arrays and `choice` determine the outputs without external code."""
        kernel = self.candidate["kernel"]
        if callable(kernel):
            return False
        return type(self.learner).compute_outputs is type(get_saved_model_learner(kernel)).compute_outputs
