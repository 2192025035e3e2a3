"""A method with its defaults resolved for one target."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import InputError, reject_unused_options, require_option
from neurosvm.learn.candidates import list_candidates
from neurosvm.learn.learners import DEFAULT_CLASSIFIER, DEFAULT_REGRESSOR, get_learner
from neurosvm.learn.learners.base import Learner
from neurosvm.learn.task import Task
from neurosvm.learn.transformers import get_transformer
from neurosvm.learn.transformers.base import Transformer
from neurosvm.settings.method import Candidate, Method
from neurosvm.vbm.design import Design, Variable

INNER_FOLD_COUNT = 5
MAX_FORWARD_FEATURES = 500
_MAX_FITS = 200_000_000


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """Everything that determines how one model is fitted, except its data.

    Attributes
    ----------
    method : Method
    task : Task
    machine : str
        The registered name of the learner.
    candidates : list of dict
        The hyperparameter grid, the simplest first.
    class_weights : ndarray of shape (n_levels,) or None
        None balances the two sides of each contrast.
    groups : ndarray of shape (n_samples,)
        Rows with the same code stay in the same inner fold.
    """

    method: Method
    task: Task
    machine: str
    candidates: list[Candidate]
    class_weights: Array | None
    groups: Array

    @classmethod
    def from_method(cls, method: Method, design: Design) -> "ModelSpec":
        """Resolve `method` for the target of `design`, or raise `InputError` if they are incompatible."""
        levels = design.target.levels
        learner_name = method.machine or (DEFAULT_CLASSIFIER if levels else DEFAULT_REGRESSOR)
        learner = get_learner(learner_name)
        if method.reduce is not None:
            get_transformer(method.reduce)  # raises for an unknown name
        _check_target(method, learner_name, design.target)
        is_pairwise = len(levels) > 2 and method.multiclass == "ovo" and learner.uses_multiclass_scheme
        task = Task(levels, is_pairwise, learner.is_one_class)
        class_weights = _parse_class_weights(method.class_weight, levels)
        learner.check_method(method, learner_name)
        return cls(method, task, learner_name, list_candidates(method, learner_name), class_weights, design.cv_groups)

    @property
    def learner(self) -> Learner:
        """The learner that `machine` names."""
        return get_learner(self.machine)

    @property
    def transformer(self) -> Transformer | None:
        """The transformer that ``method.reduce`` names."""
        return get_transformer(self.method.reduce) if self.method.reduce else None

    @cached_property
    def transforms_rows(self) -> bool:
        """Whether there is a transformer that needs feature rows."""
        return self.transformer is not None and not self.transformer.acts_on_gram

    @cached_property
    def is_linear(self) -> bool:
        """Whether every candidate is linear in the features, so that the model has weight maps."""
        return all(map(self.is_linear_candidate, self.candidates))

    @cached_property
    def is_batched(self) -> bool:
        """Whether the folds are fitted together by `Learner.fit_batch`."""
        method = self.method
        if method.reduce or method.probability or method.no_kernel_scaling or len(self.candidates) > 1:
            return False
        return self.learner.can_fit_batch(self)

    @property
    def has_search(self) -> bool:
        """Whether each fold costs many times one fit."""
        return self.method.has_search or self.learner.has_inner_optimisation(self)

    def is_linear_candidate(self, candidate: Candidate) -> bool:
        """Return whether the outputs of `candidate` are a linear function of the features."""
        return candidate["kernel"] == "linear" and self.learner.is_kernel_expansion and not self.transforms_rows

    def compute_sample_weights(self, labels: Array, balance_codes: Array) -> Array:
        """Compute the class weight of each training row.

        Parameters
        ----------
        labels : ndarray of shape (n_train,)
            Class codes, which index `class_weights`.
        balance_codes : ndarray of shape (n_train,)
            Without `class_weights`, the rows of each of these codes get the same total weight.

        Returns
        -------
        ndarray of shape (n_train,)
        """
        if self.class_weights is not None:
            return self.class_weights[labels]
        counts = np.bincount(balance_codes)
        return len(balance_codes) / np.count_nonzero(counts) / counts[balance_codes]

    def check_fit_count(self, fold_count: int, permutation_count: int, feature_count: int) -> None:
        """Raise `InputError` if a validation with these counts could exceed the limit on the number of fits."""
        method = self.method
        search_fold_count = INNER_FOLD_COUNT if len(self.candidates) > 1 else 0
        fit_count = 1 + search_fold_count * len(self.candidates)
        if method.forward_criterion == "score":
            keeps_fixed_count = method.ranking and method.cut == "top"
            searched_count = min(feature_count, method.threshold if keeps_fixed_count else math.inf)
            if not method.ranking or keeps_fixed_count:
                check_forward_feature_count(int(searched_count))
            searched_count = min(searched_count, MAX_FORWARD_FEATURES)
            step_count = min(searched_count, method.max_features)
            fit_count += int((1 + search_fold_count) * INNER_FOLD_COUNT * searched_count * step_count)
        fit_count *= fold_count * (1 + permutation_count) * len(self.task.contrasts)
        if fit_count > _MAX_FITS:
            raise InputError(
                f"this search needs up to {fit_count:,} fits, and the limit is {_MAX_FITS:,}; "
                "list fewer values, lower `permutations`, or use `cv` kfold"
            )


def check_forward_feature_count(feature_count: int) -> None:
    """Raise `InputError` if forward selection by score would search over `MAX_FORWARD_FEATURES` features."""
    if feature_count > MAX_FORWARD_FEATURES:
        raise InputError(
            f"`select` score searches up to {MAX_FORWARD_FEATURES} features, and has {feature_count:,}; "
            "rank them first, as in `select` t score `cut` top `cut_level` 50"
        )


def _check_target(method: Method, learner_name: str, target: Variable) -> None:
    """Raise `InputError` if the learner or an option does not suit the kind of target."""
    learner = get_learner(learner_name)
    if target.levels and not learner.supports_classification:
        raise InputError(f"{learner_name} predicts a number, and '{target.name}' is categorical")
    if not target.levels and not learner.supports_regression:
        raise InputError(f"{learner_name} predicts groups, and '{target.name}' is numeric")
    if learner.is_one_class:
        require_option(len(target.levels) == 2, "groups", f"two for {learner_name}, which is trained on the second")
    if not target.levels:
        require_option(
            not (method.probability or method.class_weight), "target", "categorical for `probability` or `class_weight`"
        )
        require_option(not {"cat", "scatter"} & set(method.select), "select", "t or score for a numeric target")
    elif method.class_weight:
        reject_unused_options({"class_weight": not learner.uses_class_weights}, "a classifier")


def _normalise_label(label: str) -> str:
    return label.casefold().removesuffix(".0")


def _parse_class_weights(entries: tuple[str, ...], levels: tuple[str, ...]) -> Array | None:
    """Parse the option `class_weight` into a weight for each level, or None for balanced weights."""
    if entries in ((), ("balanced",)):
        return None
    weights = np.ones(len(levels))
    if entries == ("none",):
        return weights
    normalised_levels = [_normalise_label(level) for level in levels]
    is_parsed = True
    for entry in entries:
        label, _, value = str(entry).rpartition("=")
        try:
            weights[normalised_levels.index(_normalise_label(label))] = float(value)
        except ValueError:
            is_parsed = False
    require_option(
        is_parsed and bool(((weights > 0) & np.isfinite(weights)).all()),
        "class_weight",
        f"balanced, none, or LABEL=WEIGHT with a weight above 0, for {', '.join(levels)}",
    )
    return weights
