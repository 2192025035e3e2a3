"""Cross-validate one model, and test its score by rerunning the whole pipeline on permuted labels."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, starmap

import numpy as np

from neurosvm._utils.progress import create_progress_bar
from neurosvm._utils.threads import map_threads
from neurosvm._utils.typing import Array
from neurosvm._utils.workspace import get_workspace
from neurosvm.errors import FitError, InputError
from neurosvm.io.checkpoints import TaskComplete, map_blocks, select_share
from neurosvm.learn import engine
from neurosvm.learn.features import Features
from neurosvm.learn.folds import CrossValidation, Folds
from neurosvm.learn.harmonization import HarmonizedFeatures, iter_fold_features
from neurosvm.learn.pattern_test import standardise_outputs
from neurosvm.learn.scores import MIN_PERMUTATIONS, AnyScores, compute_intervals
from neurosvm.learn.specification import ModelSpec
from neurosvm.learn.task import Task
from neurosvm.matrix import list_slices
from neurosvm.settings.method import Method
from neurosvm.stats.linalg import compute_orthonormal_basis
from neurosvm.stats.permutations import Permutations, compute_permutation_p, generate_permutations
from neurosvm.vbm.design import Design

_PERMUTATION_BLOCK_SIZE = 16  # permutations that share one pass over the data
_STRATUM_QUANTILES = (0.2, 0.4, 0.6, 0.8)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The held-out outputs of a model, their scores, and the null distribution.

    Attributes
    ----------
    task : Task
    outputs : ndarray of shape (n_outputs, n_samples)
        Means over the folds that test each row, or NaN; laid out as `engine.FittedBatch.outputs`.
    scores : Scores, ClassScores or RegressionScores
    null : list
        The scores of each permutation that has a solution.
    unsolved_count : int
        The number of permutations without a solution.
    is_exhaustive : bool
        Whether every distinct permutation was used.
    inner_scores : ndarray of shape (n_folds, n_candidates) or None
        The inner scores of a search.
    test_sets : ndarray of shape (n_samples,)
        The first fold that tests each row, or -1.
    fitted_values : ndarray of shape (1 + n_permutations, n_contrasts, n_samples) or None
        A linear model's outputs for every row, summed over the folds and passed to `standardise_outputs`: for the
        observed labels, and then for each of `null`. They determine its pattern.
    """

    task: Task
    outputs: Array
    scores: AnyScores
    null: list[AnyScores]
    unsolved_count: int
    is_exhaustive: bool
    inner_scores: Array | None
    test_sets: Array
    fitted_values: Array | None

    @property
    def score(self) -> float:
        """The tested score, which `Task.measure` names."""
        return getattr(self.scores, self.task.measure)

    @property
    def null_scores(self) -> Array:
        """The tested score of each permutation in `null`."""
        return np.array([getattr(scores, self.task.measure) for scores in self.null])

    @property
    def p_value(self) -> float | None:
        """The permutation p-value, or None with too few permutations.

        Only a model that has a solution is reported, so it is compared only with permutations that have one.
        """
        if self.unsolved_count and len(self.null) < MIN_PERMUTATIONS:
            return None
        if not (self.null or self.is_exhaustive):
            return None
        return float(compute_permutation_p(self.score, self.null_scores))

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The 95% confidence intervals, by score name."""
        return compute_intervals(self.scores, self.null)


@dataclass(eq=False)
class _FoldSums:
    """The results of one label vector, summed over its folds."""

    test_outputs: Array | float = 0.0
    fitted_values: Array | float = 0.0
    test_counts: Array | int = 0
    is_solved: bool = True
    scores: AnyScores | None = None
    inner_scores: list[Array] = field(default_factory=list)

    def add_batch(self, fitted: engine.FittedBatch, spec: ModelSpec) -> None:
        fitted_values = fitted.outputs[:, : len(spec.task.contrasts)].sum(axis=0) if spec.is_linear else 0.0
        self.add(_FoldSums(fitted.sum_test_outputs(), fitted_values, fitted.batch.folds.test.sum(axis=0)))

    def add(self, other: "_FoldSums") -> None:
        self.test_outputs = self.test_outputs + other.test_outputs
        self.fitted_values = self.fitted_values + other.fitted_values
        self.test_counts = self.test_counts + other.test_counts
        self.is_solved &= other.is_solved

    def average_outputs(self) -> Array:
        """Return each row's mean over the folds that test it; NaN if none does."""
        return self.test_outputs / np.where(np.asarray(self.test_counts) > 0, self.test_counts, np.nan)


def cross_validate(
    features: Features | HarmonizedFeatures,
    design: Design,
    scheme: CrossValidation,
    spec: ModelSpec | None = None,
    *,
    permutations: int = 1000,
    seed: int = 0,
    progress_label: str = "SVM",
    batch_callback: Callable[[engine.FittedBatch], None] | None = None,
) -> Evaluation:
    """Cross-validate a model on the observed labels and on permuted ones.

    Parameters
    ----------
    features : Features or HarmonizedFeatures
        The second kind needs a `scheme` with fixed test sets.
    design : Design
    scheme : CrossValidation
    spec : ModelSpec, optional
        By default the linear SVM.
    permutations : int
        The maximum number of label permutations.
    seed : int
        Of the folds and the permutations. Results do not depend on the number of threads.
    progress_label : str
        It also names the checkpoints.
    batch_callback : callable, optional
        Called with each fitted batch of the observed labels' folds.

    Returns
    -------
    Evaluation

    Raises
    ------
    InputError
        If a training or test set is too small.
    FitError
        If the observed labels have no solution.
    TaskComplete
        In a task of an array, after its share of the permutations.
    """
    spec = spec or ModelSpec.from_method(Method(), design)
    truth = design.target.values
    folds = scheme.split(truth, np.random.default_rng([seed, 1, 0]))
    _check_fold_sizes(folds, truth, spec.task, scheme)
    confounds = design.get_confound_matrix()
    label_permutations = generate_label_permutations(design, permutations, seed)
    orders = label_permutations.orders
    observed = _FoldSums()
    permuted = [_FoldSums() for _ in orders]
    block_size = 1 if spec.has_search else _PERMUTATION_BLOCK_SIZE

    basis = compute_orthonormal_basis(confounds)

    def score_sums(sums: _FoldSums, labels: Array) -> AnyScores:
        if spec.is_linear:
            sums.fitted_values = standardise_outputs(
                np.asarray(sums.fitted_values), spec.task.encode_targets(labels), basis
            )
        return spec.task.compute_scores(sums.average_outputs(), labels, design.score_groups)

    def permute_labels(indices: range) -> Array:
        return truth[design.first_rows][orders[indices]][:, design.units]

    def split_permuted(labels: Array, index: int, subset: slice) -> Folds:
        # Each permutation has its own generator, so its folds do not depend on the thread.
        return scheme.split(labels, np.random.default_rng([seed, 1, 1 + index]), subset)

    def fit_permutations(fold_features: Features, subset: slice, indices: range) -> list[_FoldSums]:
        label_vectors = permute_labels(indices)
        splits = [split_permuted(labels, index, subset) for labels, index in zip(label_vectors, indices, strict=True)]
        selectors = fold_features.iter_fold_selectors(label_vectors, [split.train for split in splits])
        results = []
        for labels, selector, split in zip(label_vectors, selectors, splits, strict=True):
            results.append(_FoldSums())
            problem = engine.Problem(fold_features, selector, confounds, labels, spec, is_observed=False)
            try:
                for fitted in engine.fit_folds(problem, split):
                    results[-1].add_batch(fitted, spec)
            except FitError:
                results[-1].is_solved = False
        return results

    def fit_subset(fold_features: Features, subset: slice) -> None:
        """Fit the folds that read one matrix, which is released on return."""
        observed_folds = folds[subset]
        if "loo" in scheme.name and len(orders):  # the same few folds recur
            splits = (
                split_permuted(permute_labels(range(index, index + 1))[0], index, subset)
                for index in range(len(orders))
            )
            fold_features.cache_grams(confounds, (split.train for split in chain([observed_folds], splits)))
        selector = next(fold_features.iter_fold_selectors(truth[None], [observed_folds.train]))
        for fitted in engine.fit_folds(engine.Problem(fold_features, selector, confounds, truth, spec), observed_folds):
            observed.add_batch(fitted, spec)
            if fitted.inner_scores is not None and len(spec.candidates) > 1:
                observed.inner_scores.append(fitted.inner_scores)
            if batch_callback:
                batch_callback(fitted)
            bar.update(len(fitted.batch.folds))
        mapper = map_threads if _benefits_from_threads(fold_features, spec) else map
        fit_block = partial(fit_permutations, fold_features, subset)
        for indices, results in map_blocks(f"{progress_label} from fold {subset.start}", fit_block, blocks, mapper):
            for index, labels, sums in zip(indices, permute_labels(indices), results, strict=True):
                total = permuted[index]
                total.add(sums)
                if total.is_solved and subset.stop in (None, len(folds)):
                    total.scores = score_sums(total, labels)
                    total.test_outputs = total.test_counts = 0
            bar.update(len(indices) * len(observed_folds))

    blocks = [range(len(orders))[block] for block in list_slices(len(orders), block_size)]
    with create_progress_bar(f"{progress_label} fits", len(folds) * (1 + sum(map(len, select_share(blocks))))) as bar:
        for _ in starmap(fit_subset, iter_fold_features(features, folds)):
            pass
    if get_workspace().task:
        raise TaskComplete
    scores = score_sums(observed, truth)
    solved = [sums for sums in permuted if sums.is_solved]
    return Evaluation(
        task=spec.task,
        outputs=observed.average_outputs(),
        scores=scores,
        null=[sums.scores for sums in solved if sums.scores],
        unsolved_count=len(orders) - len(solved),
        is_exhaustive=label_permutations.is_exhaustive and permutations > 0,
        inner_scores=np.vstack(observed.inner_scores) if observed.inner_scores else None,
        test_sets=np.where(folds.test.any(axis=0), folds.test.argmax(axis=0), -1),
        fitted_values=np.array([sums.fitted_values for sums in (observed, *solved)]) if spec.is_linear else None,
    )


def compute_label_strata(design: Design) -> Array:
    """Compute the strata within which labels are permuted.

    Parameters
    ----------
    design : Design

    Returns
    -------
    ndarray of shape (n_units,)
        Codes that divide the design's strata into quintiles of the target's expected value given the covariates.
    """
    if not design.covariates:
        return design.strata
    confounds = design.average_units(design.get_confound_matrix())
    targets = Task(design.target.levels).encode_indicators(design.target.values[design.first_rows]).T
    expected = confounds @ np.linalg.lstsq(confounds, targets, rcond=1e-8)[0]
    # With several classes, along the direction in which the covariates separate them most.
    direction = np.linalg.svd(expected - expected.mean(axis=0), full_matrices=False)[2][0]
    projected = (expected @ (direction * np.sign(direction[np.abs(direction).argmax()]))).round(9)
    strata = design.strata * (len(_STRATUM_QUANTILES) + 1)
    for stratum in np.unique(design.strata):
        mask = design.strata == stratum
        strata[mask] += np.searchsorted(np.quantile(projected[mask], _STRATUM_QUANTILES), projected[mask])
    return strata


def generate_label_permutations(design: Design, count: int, seed: int) -> Permutations:
    """Generate up to `count` permutations of the units of `design`, within `compute_label_strata`."""
    labels = np.unique(design.target.values[design.first_rows], return_inverse=True)[1]
    return generate_permutations(labels, compute_label_strata(design), count, np.random.default_rng([seed, 2]))


def _check_fold_sizes(folds: Folds, truth: Array, task: Task, scheme: CrossValidation) -> None:
    for code in range(len(task.levels)):
        class_mask = truth == code
        if (folds.train & class_mask).sum(axis=1).min() < 2:
            raise InputError(f"{scheme.describe()} leaves a training set with fewer than two of one group")
        if not (folds.test & class_mask).any():
            raise InputError(f"{scheme.describe()} tests no row of one group; raise `test_size`")
    min_tested_count = 2 if task.levels else 3
    if folds.train.sum(axis=1).min() < 3 or folds.test.any(axis=0).sum() < min_tested_count:
        raise InputError(f"{scheme.describe()} leaves fewer than three rows to train on or to test")


def _benefits_from_threads(features: Features, spec: ModelSpec) -> bool:
    """Small unbatched fits spend their time in Python, where threads only contend for the GIL."""
    row_count, column_count = features.data.shape
    has_gram_per_fold = features.estimate_fold_bytes(is_observed=False) > 0
    return (
        spec.is_batched
        or spec.learner.has_inner_optimisation(spec)
        or row_count > 200
        or (has_gram_per_fold and row_count * column_count > 10**6)
    )
