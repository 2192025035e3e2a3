"""k-nearest neighbours."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import FitError
from neurosvm.learn.dual_model import DualModel
from neurosvm.learn.kernels import NEGATIVE_SQUARED_DISTANCE
from neurosvm.learn.learners.base import Learner, TrainingSet
from neurosvm.learn.specification import ModelSpec
from neurosvm.learn.task import Task


class NearestNeighbours(Learner):
    """The class-weighted vote, or the mean target, of the `neighbours` nearest rows by Euclidean distance."""

    title = "a k-nearest-neighbour model"
    supports_classification = True
    supports_regression = True
    default_kernel = NEGATIVE_SQUARED_DISTANCE
    accepts_kernel = False
    uses_multiclass_scheme = False
    uses_kernel_scaling = False
    default_parameters: ClassVar[Mapping[str, float]] = {"neighbours": 5}

    def fit(self, training: TrainingSet, spec: ModelSpec) -> DualModel:
        """Store each training row's signed vote, or its target, as its coefficient."""
        neighbour_count = training.candidate["neighbours"]
        if neighbour_count > len(training.rows):
            raise FitError(f"`neighbours` {neighbour_count} is more than the {len(training.rows)} training rows")
        votes = spec.task.encode_targets(training.targets)
        if spec.task.levels:
            votes = votes * spec.compute_sample_weights(training.targets, training.targets)
        return DualModel(training.candidate, training.rows, votes, np.zeros(len(votes)), learner_name=spec.machine)

    def compute_outputs(self, model: DualModel, kernel: Array, task: Task) -> Array:
        """Return the normalised vote, from -1 to 1, or the mean target of the nearest rows."""
        nearest_rows = np.argsort(-kernel, axis=0, kind="stable")[: model.candidate["neighbours"]]
        votes = model.coefficients[:, nearest_rows]
        if task.levels:
            return votes.sum(axis=1) / np.abs(votes).sum(axis=1)
        return votes.mean(axis=1)
