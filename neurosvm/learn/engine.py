"""The cross-validation loop, which serves observed and permuted labels, inner searches and the refit."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import FitError
from neurosvm.learn.calibrate import compute_probabilities, fit_calibration
from neurosvm.learn.dual_model import DualModel
from neurosvm.learn.embedding import Embedding, FoldData, embed_gram, embed_rows
from neurosvm.learn.features import Features, Selection, Selector
from neurosvm.learn.folds import Folds, split_inner_folds
from neurosvm.learn.grams import MAX_NARROW_COLUMNS
from neurosvm.learn.learners.base import TrainingSet
from neurosvm.learn.specification import INNER_FOLD_COUNT, ModelSpec
from neurosvm.learn.transformers.confounds import ConfoundRegressor
from neurosvm.matrix import list_slices
from neurosvm.settings.method import KERNELS, Candidate

OBSERVED_TOLERANCE = 1e-5  # of the solver, for reported numbers
PERMUTED_TOLERANCE = 1e-3  # LIBSVM's default, for the null distribution
_MAX_BATCH_BYTES = 2**25
_OUTPUT_BLOCK_ROWS = 256  # so that the kernel matrix is never copied whole
_WEIGHT_BLOCK_FOLDS = 16  # folds whose weight vectors are computed by one matrix product


@dataclass(frozen=True, eq=False)
class Problem:
    """One label vector, with the features, confounds and specification of its fit.

    Attributes
    ----------
    features : Features
    selector : callable
        The feature selection for these labels, from `Features.iter_selectors`.
    confounds : ndarray of shape (n_samples, n_confounds)
    labels : ndarray of shape (n_samples,)
    spec : ModelSpec
    is_observed : bool
        False if only the score is needed, as for permuted labels.
    """

    features: Features
    selector: Selector
    confounds: Array
    labels: Array
    spec: ModelSpec
    is_observed: bool = True

    @property
    def tolerance(self) -> float:
        """The solver's stopping tolerance."""
        return OBSERVED_TOLERANCE if self.is_observed else PERMUTED_TOLERANCE


@dataclass(frozen=True, eq=False)
class FoldBatch:
    """Folds whose confound regression and feature selection were fitted together.

    Attributes
    ----------
    features : Features
        The matrix that all later steps of these folds read.
    folds : Folds
    learner_train : ndarray of bool, shape (n_folds, n_samples)
        The training rows, or for a one-class task the controls among them.
    regressor : ConfoundRegressor
    selection : Selection or None
        None selects every column, unscaled.
    """

    features: Features
    folds: Folds
    learner_train: Array
    regressor: ConfoundRegressor
    selection: Selection | None


@dataclass(frozen=True, eq=False)
class FittedFold:
    """The result of one fold.

    Attributes
    ----------
    embedding : Embedding
    dual_model : DualModel
    outputs : ndarray of shape (n_outputs, n_samples)
        See `FittedBatch`.
    inner_scores : ndarray of shape (n_candidates,)
    calibration : ndarray or None
        From `fit_calibration`.
    """

    embedding: Embedding
    dual_model: DualModel
    outputs: Array
    inner_scores: Array
    calibration: Array | None


@dataclass(frozen=True, eq=False)
class FittedBatch:
    """The results of a batch of folds.

    Attributes
    ----------
    batch : FoldBatch
    outputs : ndarray of shape (n_folds, n_outputs, n_samples)
        One output for each contrast. Then follow the class probabilities, if requested, or for regression the mean
        prediction and the mean target of the training rows, and any predictive standard deviation.
    coefficients : ndarray of shape (n_folds, n_contrasts, n_samples) or None
        Dual coefficients of the adjusted rows, for a linear model.
    inner_scores : ndarray of shape (n_folds, n_candidates) or None
    """

    batch: FoldBatch
    outputs: Array
    coefficients: Array | None
    inner_scores: Array | None = None

    def iter_weights(self, contrast: int = 0) -> Iterator[Array]:
        """Yield each fold's weight vector (n_features,) for `contrast`, in the units of the adjusted columns."""
        assert self.coefficients is not None
        selection = self.batch.selection
        coefficients = self.batch.regressor.to_raw_coefficients(self.coefficients[:, contrast])
        for start in range(0, len(coefficients), _WEIGHT_BLOCK_FOLDS):
            combinations = self.batch.features.combine_rows(coefficients[start : start + _WEIGHT_BLOCK_FOLDS])
            for fold, combination in enumerate(combinations, start):
                yield selection.get_fold(fold).compute_weights(combination) if selection else combination

    def sum_test_outputs(self) -> Array:
        """Sum each row's outputs over the folds that test it, to shape (n_outputs, n_samples)."""
        return (self.outputs * self.batch.folds.test[:, None]).sum(axis=0)


def fit_folds(problem: Problem, folds: Folds) -> Iterator[FittedBatch]:
    """Fit `problem` in every fold of `folds`, and yield the results in batches of bounded memory."""
    for batch in _iter_batches(problem, folds):
        yield fit_batch(problem, batch)


def fit_batch(problem: Problem, batch: FoldBatch) -> FittedBatch:
    """Fit the transformer and the learner of `problem` in every fold of `batch`."""
    spec = problem.spec
    if spec.is_batched:
        solution = spec.learner.fit_batch(
            batch.features.compute_grams(batch.selection, np.float32),
            batch.regressor,
            batch.learner_train,
            spec.task.encode_targets(problem.labels),
            problem.tolerance,
        )
        return FittedBatch(batch, solution.outputs, solution.coefficients)
    if _is_linear_leave_one_out(problem, batch):
        (gram,) = batch.features.compute_grams(None)
        closed_form = spec.learner.fit_leave_one_out(gram, batch.regressor, batch.learner_train, problem.labels, spec)
        if closed_form:
            outputs = _insert_training_means(closed_form.outputs, problem.labels, batch.learner_train)
            return FittedBatch(batch, outputs, closed_form.coefficients)
    fold_outputs = []
    coefficients = []
    inner_scores = []
    for train, embedding in zip(batch.folds.train, _iter_embeddings(problem, batch), strict=True):
        fold = _fit_fold(problem, train, embedding)
        fold_outputs.append(fold.outputs)
        inner_scores.append(fold.inner_scores)
        if problem.is_observed and spec.is_linear:
            model = fold.dual_model
            coefficients.append(embedding.backproject_coefficients(model.support, model.coefficients))
    stacked_coefficients = np.array(coefficients) if coefficients else None
    return FittedBatch(batch, np.array(fold_outputs), stacked_coefficients, np.array(inner_scores))


def fit_all_rows(problem: Problem) -> FittedFold:
    """Fit `problem` in a single fold that has no test rows."""
    train = np.ones((1, len(problem.labels)), bool)
    (batch,) = _iter_batches(problem, Folds(train, ~train))
    return _fit_fold(problem, train[0], next(_iter_embeddings(problem, batch)))


def find_best_candidate(inner_scores: Array) -> Array:
    """Return the index of the highest score along the last axis. A tie selects the first, the simplest."""
    return (inner_scores >= inner_scores.max(axis=-1, keepdims=True) - 1e-9).argmax(axis=-1)


def _is_linear_leave_one_out(problem: Problem, batch: FoldBatch) -> bool:
    """Whether the folds regress on one shared Gram matrix, and each holds out one row."""
    spec = problem.spec
    is_plain = spec.is_linear and len(spec.candidates) == 1 and not (spec.method.reduce or spec.task.levels)
    return is_plain and batch.selection is None and bool(((~batch.learner_train).sum(axis=1) == 1).all())


def _insert_training_means(outputs: Array, labels: Array, train: Array) -> Array:
    """Insert the mean training prediction and target after the first of `outputs` (n_folds, n_outputs, n_samples)."""
    sums = np.stack([(outputs[:, 0] * train).sum(axis=1), train @ labels], axis=1)
    means = np.repeat((sums / train.sum(axis=1, keepdims=True))[..., None], len(labels), axis=2)
    return np.concatenate([outputs[:, :1], means, outputs[:, 1:]], axis=1)


def _iter_batches(problem: Problem, folds: Folds) -> Iterator[FoldBatch]:
    """Fit the steps that precede the transformer, for outer folds, inner folds and the refit alike."""
    features = problem.features
    fold_bytes = 8 * problem.confounds.size + features.estimate_fold_bytes(is_observed=problem.is_observed)
    batch_size = max(1, _MAX_BATCH_BYTES // fold_bytes)
    for start in range(0, len(folds), batch_size):
        batch_folds = folds[start : start + batch_size]
        train = batch_folds.train
        regressor = ConfoundRegressor.fit(problem.confounds, train)
        if problem.spec.task.one_class:
            # The slopes come from all training rows: the residuals of a fit to the controls alone would be smaller
            # in the controls, and mimic a group difference.
            train = train & (problem.labels == 0)
            regressor = regressor.recentre(train)
        yield FoldBatch(features, batch_folds, train, regressor, problem.selector(train, regressor))


def _iter_embeddings(problem: Problem, batch: FoldBatch) -> Iterator[Embedding]:
    spec = problem.spec
    is_narrow = batch.features.data.shape[1] <= MAX_NARROW_COLUMNS
    grams = None if spec.transforms_rows or is_narrow else batch.features.compute_grams(batch.selection)
    for fold, train in enumerate(batch.learner_train):
        selection = batch.selection.get_fold(fold) if batch.selection else None
        data = FoldData(batch.features, batch.regressor.select_fold(fold), selection, train)
        if spec.transforms_rows:
            yield embed_rows(data, problem.labels, spec.method)
        else:
            yield embed_gram(data, None if grams is None else grams[fold % len(grams)], problem.labels, spec.method)


def _fit_fold(problem: Problem, train: Array, embedding: Embedding) -> FittedFold:
    spec = problem.spec
    candidate = spec.candidates[0]
    inner_scores = np.zeros(1)
    calibration = None
    needs_calibration = spec.method.probability and problem.is_observed
    if needs_calibration or len(spec.candidates) > 1:
        inner_outputs, inner_scores = _search_candidates(problem, train)
        best_index = int(find_best_candidate(inner_scores))
        candidate = spec.candidates[best_index]
        if needs_calibration:
            labels = problem.labels[train]
            sample_weights = spec.compute_sample_weights(labels, labels)
            calibration = fit_calibration(inner_outputs[best_index], labels, len(spec.task.levels), sample_weights)
    kernel = embedding.compute_kernel(candidate)
    model, outputs = _fit_predict(problem, candidate, kernel, embedding.data.train)
    if calibration is not None:
        outputs = np.vstack([outputs, compute_probabilities(calibration, outputs)])
    elif not spec.task.levels:
        if model.posterior and problem.is_observed:
            outputs = np.vstack([outputs, model.posterior.compute_deviations(kernel[model.support], kernel.diagonal())])
        (outputs,) = _insert_training_means(outputs[None], problem.labels, train[None])
    return FittedFold(embedding, model, outputs, inner_scores, calibration)


def _fit_predict(problem: Problem, candidate: Candidate, kernel: Array, train: Array) -> tuple[DualModel, Array]:
    """Fit the learner on the rows in the mask `train`, and compute its outputs for all rows."""
    spec = problem.spec
    learner = spec.learner
    rows = np.flatnonzero(train)
    training = TrainingSet(kernel, rows, problem.labels[rows], candidate, problem.tolerance, problem.confounds)
    model = learner.fit(training, spec)
    blocks = list_slices(len(kernel), _OUTPUT_BLOCK_ROWS)
    return model, np.hstack(
        [learner.compute_outputs(model, kernel[model.support, block], spec.task) for block in blocks]
    )


def _search_candidates(problem: Problem, train: Array) -> tuple[Array, Array]:
    """Cross-validate each candidate within `train`, refitting every step in each inner fold.

    Returns the held-out outputs (n_candidates, n_contrasts, n_train) and the scores, which are -inf on failure.
    """
    spec = problem.spec
    outputs = np.zeros((len(spec.candidates), len(spec.task.contrasts), len(problem.labels)))
    failures: dict[int, FitError] = {}
    kernel_groups = _group_by_kernel(spec.candidates)
    for batch in _iter_batches(problem, split_inner_folds(train, problem.labels, spec.groups, INNER_FOLD_COUNT)):
        for test, embedding in zip(batch.folds.test, _iter_embeddings(problem, batch), strict=True):
            for indices in kernel_groups:
                kernel = None
                for index in indices:
                    if index in failures:
                        continue
                    try:
                        if kernel is None:
                            kernel = embedding.compute_kernel(spec.candidates[index])
                        _, fold_outputs = _fit_predict(problem, spec.candidates[index], kernel, embedding.data.train)
                        np.copyto(outputs[index], fold_outputs, where=test)
                    except FitError as error:
                        failures[index] = error
    if len(failures) == len(outputs):
        raise failures[0]
    outputs = outputs[..., train]
    truth = problem.labels[train]
    scores = [
        -np.inf if index in failures else spec.task.compute_inner_score(candidate_outputs, truth)
        for index, candidate_outputs in enumerate(outputs)
    ]
    return outputs, np.array(scores)


def _group_by_kernel(candidates: list[Candidate]) -> list[list[int]]:
    """List the indices of the candidates that share a kernel matrix."""
    groups: dict[tuple[object, ...], list[int]] = {}
    for index, candidate in enumerate(candidates):
        kernel = candidate["kernel"]
        key = (kernel, *(candidate[name] for name in KERNELS.get(kernel, ())))
        groups.setdefault(key, []).append(index)
    return list(groups.values())
