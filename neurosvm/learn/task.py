"""The prediction task: how a model's outputs become predictions and scores."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.learn.scores import Z_95, AnyScores, ClassScores, RegressionScores, Scores, average_scores

DEVIATION_ROW = 3  # of a regression's outputs, if it has predictive standard deviations


@dataclass(frozen=True)
class Task:
    """Classification, regression or novelty detection.

    In every method, `outputs` has shape (n_outputs, n_samples) and the layout of `engine.FittedBatch.outputs`, and
    `truth` holds class codes or numbers with shape (n_samples,).

    Attributes
    ----------
    levels : tuple of str
        The class names; empty for regression. Of two, the second is CASE.
    pairwise : bool
        Whether the contrasts are one-vs-one instead of one-vs-rest.
    one_class : bool
        Whether the learner is trained on the first class only.
    """

    levels: tuple[str, ...]
    pairwise: bool = False
    one_class: bool = False

    @cached_property
    def contrast_matrix(self) -> Array:
        """The sign of each level in each contrast (n_contrasts, n_levels); 0 for an excluded level."""
        indicators = np.eye(len(self.levels))[::-1]
        if self.pairwise or len(indicators) == 2:
            return np.array([positive - negative for positive, negative in itertools.combinations(indicators, 2)])
        return 2 * indicators - 1

    @cached_property
    def contrasts(self) -> list[tuple[str, str]]:
        """For each contrast, what a positive and a negative output favour."""
        if not self.levels:
            return [("higher", "lower")]
        return [
            (self.levels[signs.argmax()], self.levels[signs.argmin()] if np.sum(signs < 0) == 1 else "the rest")
            for signs in self.contrast_matrix
        ]

    @property
    def contrast_names(self) -> list[str]:
        """The name of each contrast."""
        return [f"{positive} against {negative}" for positive, negative in self.contrasts]

    @property
    def measure(self) -> str:
        """The name of the tested score. A one-class boundary is tight around its training rows, so only ranks count."""
        if self.one_class:
            return "auc"
        return "balanced_accuracy" if self.levels else "r"

    @property
    def chance(self) -> float:
        """The chance level of `measure`."""
        return 1 / len(self.levels) if self.levels else 0

    def encode_targets(self, labels: Array) -> Array:
        """Return each contrast's targets (n_contrasts, n_samples): the signs of class codes, or the numbers."""
        if self.levels:
            return self.contrast_matrix.take(labels, axis=1)
        return labels[None].astype(float)

    def encode_indicators(self, labels: Array) -> Array:
        """Return the vectors (n_tests, n_samples) with which a univariate ranking correlates each feature."""
        if not self.levels:
            return (labels[None] - labels.mean()) / (labels.std() or 1)
        first_code = 1 if len(self.levels) == 2 else 0
        return 1.0 * (labels == np.arange(first_code, len(self.levels))[:, None])

    def compute_class_scores(self, outputs: Array) -> Array:
        """Compute scores (n_levels, n_samples), of which the highest gives the predicted class.

        One-vs-one contrasts vote, and their summed decision values break ties.
        """
        outputs = outputs[: len(self.contrast_matrix)]
        if len(self.levels) == 2:
            return np.array([-outputs[0], outputs[0]])
        if not self.pairwise:
            return outputs[::-1]
        signs = self.contrast_matrix.T
        votes = (signs > 0) @ (outputs > 0).astype(float) + (signs < 0) @ (outputs <= 0).astype(float)
        confidence = signs @ outputs
        return votes + confidence / (3 * (np.abs(confidence) + 1))

    def predict(self, outputs: Array) -> Array:
        """Return class codes or numbers, of shape (n_samples,)."""
        return self.compute_class_scores(outputs).argmax(axis=0) if self.levels else outputs[0]

    def compute_prediction_limits(self, outputs: Array) -> Array | None:
        """Return the 95% predictive intervals (2, n_samples) of a regression that has them."""
        if self.levels or len(outputs) <= DEVIATION_ROW:
            return None
        return outputs[0] + Z_95 * np.array([[-1], [1]]) * outputs[DEVIATION_ROW]

    def list_scored_groups(self, outputs: Array, truth: Array, groups: Array | None) -> list[Array]:
        """List the tested row indices of each of `groups` that has every class, or three rows of a varying target."""
        if groups is None:
            return []
        tested = np.flatnonzero(~np.isnan(outputs[0]))
        group_rows = (tested[groups[tested] == group] for group in np.unique(groups[tested]))
        if self.levels:
            return [rows for rows in group_rows if len(np.unique(truth[rows])) == len(self.levels)]
        return [rows for rows in group_rows if len(rows) >= 3 and np.ptp(truth[rows])]

    def compute_scores(self, outputs: Array, truth: Array, groups: Array | None = None) -> AnyScores:
        """Score held-out outputs.

        Parameters
        ----------
        outputs : ndarray of shape (n_outputs, n_samples)
            NaN for rows that were not tested.
        truth : ndarray of shape (n_samples,)
        groups : ndarray of shape (n_samples,), optional
            Each group is scored separately and the scores are averaged. In a pooled score, the offset that the rows
            of a held-out site share would count as signal or as error.

        Returns
        -------
        Scores, ClassScores or RegressionScores
        """
        group_rows = self.list_scored_groups(outputs, truth, groups)
        if group_rows:
            group_scores = [self.compute_scores(outputs[:, rows], truth[rows]) for rows in group_rows]
            return average_scores(group_scores, self.compute_scores(outputs, truth))
        if len(self.levels) == 2:
            return Scores.from_decisions(outputs[0], truth == 1)
        tested = ~np.isnan(outputs[0])
        if self.levels:
            return ClassScores.from_class_scores(self.compute_class_scores(outputs[:, tested]), truth[tested])
        return RegressionScores.from_predictions(
            outputs[0, tested], outputs[1, tested], outputs[2, tested], truth[tested]
        )

    def compute_inner_score(self, outputs: Array, truth: Array) -> float:
        """Compute the objective of a search: `measure`, or for regression the negative mean absolute error."""
        if not self.levels:
            return -float(np.abs(outputs[0] - truth).mean())
        if self.one_class:
            return Scores.from_decisions(outputs[0], truth == 1).auc
        counts = np.bincount(truth)
        correct_counts = np.bincount(truth, self.predict(outputs) == truth)
        return float(np.mean(correct_counts[counts > 0] / counts[counts > 0]))
