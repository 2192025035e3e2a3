"""The model fitted on all rows, in a self-contained form that predicts new rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.learn import engine
from neurosvm.learn.calibrate import compute_probabilities
from neurosvm.learn.dual_model import DualModel
from neurosvm.learn.embedding import Embedding
from neurosvm.learn.features import Features, FoldSelection
from neurosvm.learn.kernels import kernel_matrix
from neurosvm.learn.specification import ModelSpec
from neurosvm.learn.task import Task
from neurosvm.learn.transformers.base import FittedTransformer, TransformerInput
from neurosvm.learn.transformers.decomposition import compute_leading_eigenpairs
from neurosvm.vbm.design import Design, Variable
from neurosvm.vbm.terms import Term

_MAX_LAYOUT_ROWS = 2000
_PREDICTION_BLOCK_ROWS = 32


@dataclass(frozen=True, eq=False)
class Model:
    """A fitted pipeline.

    It first computes ``values = weights @ features + offsets @ [1, covariates]``. For a linear model these are the
    outputs. Otherwise they are embedded rows, and the outputs follow from their kernel with `support`.

    Attributes
    ----------
    task : Task
    terms : tuple of Term
        The covariates, in the order of their columns.
    weights : ndarray of shape (n_values, n_features), or (n_values,) with `columns`
    offsets : ndarray of shape (n_values, 1 + n_covariate_columns)
    columns : ndarray of shape (n_values,) or None
        If given, `weights` has one scale for each of these features, in place of a diagonal matrix.
    support : ndarray of shape (n_support, n_dimensions) or None
        The embedded support rows of a nonlinear model.
    dual_model : DualModel or None
        None for a linear model.
    calibration : ndarray of shape (n_levels, n_contrasts + 1) or None
    transformer : FittedTransformer or None
        A transformer of feature rows, which is applied to the values.
    confound_coding : ndarray of shape (n_confounds, 1 + n_covariate_columns) or None
        Maps ``[1, covariates]`` to the confounds that `transformer` receives.
    """

    task: Task
    terms: tuple[Term, ...]
    weights: Array
    offsets: Array
    columns: Array | None = None
    support: Array | None = None
    dual_model: DualModel | None = None
    calibration: Array | None = None
    transformer: FittedTransformer | None = None
    confound_coding: Array | None = None

    def compute_outputs(self, features: Array, covariates: Array | None = None) -> Array:
        """Compute the outputs for new rows.

        Parameters
        ----------
        features : ndarray of shape (n_samples, n_features)
        covariates : ndarray of shape (n_samples, n_covariate_columns), optional
            The columns of `terms`, in their original units.

        Returns
        -------
        ndarray of shape (n_outputs, n_samples)
            One output for each contrast, then each class's probability if the model is calibrated, or the predictive
            standard deviation of a Gaussian process.
        """
        if covariates is None:
            covariates = np.empty((len(features), 0))
        regressors = np.c_[np.ones(len(features)), covariates]
        starts = range(0, len(features), _PREDICTION_BLOCK_ROWS)
        blocks = (slice(start, start + _PREDICTION_BLOCK_ROWS) for start in starts)
        outputs = np.hstack([self._compute_block_outputs(features[block], regressors[block]) for block in blocks])
        if self.calibration is None:
            return outputs
        return np.vstack([outputs, compute_probabilities(self.calibration, outputs)])

    def _compute_block_outputs(self, features: Array, regressors: Array) -> Array:
        if self.columns is None:
            values = np.einsum("ij,kj->ik", features, self.weights, dtype=float)
        else:
            values = features[:, self.columns] * self.weights.astype(float)
        values += regressors @ self.offsets.T
        if self.dual_model is None or self.support is None:
            return values.T
        if self.transformer is not None and self.confound_coding is not None:
            values = self.transformer.transform(TransformerInput(values, regressors @ self.confound_coding.T))
        kernel = kernel_matrix(self.support, values, **self.dual_model.candidate)
        outputs = self.dual_model.learner.compute_outputs(self.dual_model, kernel, self.task)
        if self.dual_model.posterior is None:
            return outputs
        diagonal = kernel_matrix(values, values, **self.dual_model.candidate).diagonal()
        return np.vstack([outputs, self.dual_model.posterior.compute_deviations(kernel, diagonal)])


@dataclass(frozen=True, eq=False)
class Refit:
    """The result of fitting on all rows.

    Attributes
    ----------
    model : Model
    dual_model : DualModel
        Its support indexes the rows of the training data.
    training_outputs : ndarray of shape (n_outputs, n_samples)
        The outputs for the training rows, which are not held out.
    embedding : ndarray of shape (n_samples, 2) or None
        Classical MDS coordinates of the embedded rows.
    feature_count : int
        The number of selected features.
    component_count : int or None
        The number of dimensions after the transformer.
    """

    model: Model
    dual_model: DualModel
    training_outputs: Array
    embedding: Array | None
    feature_count: int
    component_count: int | None

    @property
    def is_saveable(self) -> bool:
        """Whether `model` predicts without external code, which a saved model cannot hold.

        It does not with a callable kernel, a transformer of feature rows, or an externally registered learner that
        overrides `Learner.compute_outputs`.
        """
        return self.dual_model.is_saveable and self.model.transformer is None


def refit_model(features: Features, design: Design, spec: ModelSpec, *, with_layout: bool = False) -> Refit:
    """Fit the whole pipeline, with its search, on all rows.

    Parameters
    ----------
    features : Features
    design : Design
    spec : ModelSpec
    with_layout : bool
        Whether to compute `Refit.embedding`, for up to 2,000 rows.

    Returns
    -------
    Refit
    """
    labels = design.target.values
    selector = next(features.iter_selectors(labels[None]))
    fold = engine.fit_all_rows(engine.Problem(features, selector, design.get_confound_matrix(), labels, spec))
    embedding = fold.embedding
    dual_model = fold.dual_model
    if spec.learner.is_kernel_expansion and not dual_model.posterior:  # a row without a coefficient has no effect
        is_support = dual_model.coefficients.any(axis=0)
    else:
        is_support = np.ones(len(dual_model.support), bool)
    dual_model = replace(
        dual_model, support=dual_model.support[is_support], coefficients=dual_model.coefficients[:, is_support]
    )
    feature_count = features.data.shape[1]
    selection = embedding.data.selection or FoldSelection(np.arange(feature_count), np.ones(feature_count, np.float32))
    model = replace(_build_model(embedding, selection, dual_model, design, spec), calibration=fold.calibration)
    layout = _compute_layout(embedding.gram) if with_layout and len(design) <= _MAX_LAYOUT_ROWS else None
    component_count = None if embedding.components is None else embedding.components.shape[1]
    return Refit(model, dual_model, fold.outputs, layout, len(selection.columns), component_count)


def convert_features_to_terms(model: Model, variables: Sequence[Variable], site: Variable | None) -> Model:
    """Convert a linear model of the columns of `variables` to one that has terms and no features.

    Parameters
    ----------
    model : Model
    variables : sequence of Variable
    site : Variable or None
        The one among `variables` that is the site.

    Returns
    -------
    Model
        The offsets of each categorical variable sum to zero.
    """
    offsets = np.c_[model.offsets, model.weights]
    for variable, block in zip(variables, _split_by_variable(offsets, variables), strict=True):
        if variable.levels:
            offsets[:, 0] += block.mean(axis=1)
            block -= block.mean(axis=1, keepdims=True)
    return Model(model.task, _build_terms(variables, site), model.weights[:, :0], offsets)


def _build_model(
    embedding: Embedding, selection: FoldSelection, dual_model: DualModel, design: Design, spec: ModelSpec
) -> Model:
    """Collapse the linear steps of `embedding` into the weights and offsets of a `Model`."""
    features = embedding.data.features
    regressor = embedding.data.regressor
    operator = regressor.operators[0]
    is_linear = spec.is_linear_candidate(dual_model.candidate) and not dual_model.posterior  # a variance needs the rows
    axes = embedding.axes
    if is_linear:
        axes = embedding.backproject_coefficients(dual_model.support, dual_model.coefficients)
    if axes is not None:
        combinations = features.combine_rows(axes - axes @ regressor.confounds @ operator)
        weights = np.array([selection.compute_weights(row) for row in combinations], np.float32)
        weights = weights.reshape(len(axes), features.data.shape[1])
        confound_effects = operator @ (features.data @ weights.T.astype(float))
    else:
        weights = selection.scales * np.float32(np.sqrt(embedding.scale))
        confound_effects = (operator @ features.data.take_columns(selection.columns)) * weights
    offsets = _to_original_units(-confound_effects.T, design.confounds)
    terms = _build_terms(design.confounds, design.site)
    if is_linear:
        offsets[:, 0] += dual_model.intercepts
        return Model(spec.task, terms, weights, offsets)
    confound_coding = None
    if embedding.transformer is not None:
        confound_coding = _to_original_units(np.eye(len(operator)), design.confounds)
    return Model(
        spec.task,
        terms,
        weights,
        offsets,
        columns=selection.columns if axes is None else None,
        support=embedding.rows[dual_model.support],
        dual_model=dual_model,
        transformer=embedding.transformer,
        confound_coding=confound_coding,
    )


def _compute_layout(gram: Array) -> Array:
    eigenvalues, eigenvectors = compute_leading_eigenpairs(gram, max_count=2)
    return np.pad(eigenvectors * np.sqrt(eigenvalues), [(0, 0), (0, 2 - len(eigenvalues))])


def _build_terms(variables: Sequence[Variable], site: Variable | None) -> tuple[Term, ...]:
    site_name = site.name if site else None  # an archive does not preserve object identity
    return tuple(Term(variable.name, variable.levels, variable.name == site_name) for variable in variables)


def _to_original_units(offsets: Array, variables: Sequence[Variable]) -> Array:
    """Convert, in place, coefficients of the standardised confound matrix to coefficients of the raw covariates."""
    for variable, block in zip(variables, _split_by_variable(offsets, variables), strict=True):
        if not variable.levels:
            block /= variable.values.std()
            offsets[:, 0] -= block[:, 0] * variable.values.mean()
    return offsets


def _split_by_variable(offsets: Array, variables: Sequence[Variable]) -> list[Array]:
    """Return a view of each variable's columns, which follow the intercept."""
    widths = [len(variable.levels) or 1 for variable in variables]
    return np.split(offsets, np.cumsum([1, *widths]), axis=1)[1:-1]
