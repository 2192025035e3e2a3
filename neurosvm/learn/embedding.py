"""The representation of all rows that one fold's learner receives."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.learn.features import Features, FoldSelection
from neurosvm.learn.kernels import compute_kernel_from_products, kernel_matrix, requires_feature_rows
from neurosvm.learn.transformers import get_transformer
from neurosvm.learn.transformers.base import (
    FittedTransformer,
    TransformerInput,
    apply_transformer,
    select_training_input,
)
from neurosvm.learn.transformers.confounds import ConfoundRegressor
from neurosvm.settings.method import Candidate, Method


@dataclass(frozen=True, eq=False)
class FoldData:
    """The features of one fold, with the steps that precede its transformer.

    Attributes
    ----------
    features : Features
    regressor : ConfoundRegressor
        A batch of this fold alone.
    selection : FoldSelection or None
        None selects every column, unscaled.
    train : ndarray of bool, shape (n_samples,)
        The rows on which the transformer and the learner are fitted.
    """

    features: Features
    regressor: ConfoundRegressor
    selection: FoldSelection | None
    train: Array

    def compute_rows(self, gram_scale: float = 1.0) -> Array:
        """Compute the adjusted, selected rows (n_samples, n_selected), with inner products scaled by `gram_scale`."""
        values = self.features.compute_adjusted(self.regressor, self.selection.columns if self.selection else None)
        return values * np.float32(np.sqrt(gram_scale)) * (self.selection.scales if self.selection else 1)


@dataclass(frozen=True, eq=False)
class Embedding:
    """All rows after confound regression, selection, scaling and transformation, each fitted on the training rows.

    Attributes
    ----------
    data : FoldData
    gram : ndarray of shape (n_samples, n_samples)
        The inner products of the embedded rows.
    scale : float
        The factor of the inner products before the transformer.
    components : ndarray of shape (n_samples, n_components) or None
        The output of the transformer.
    axes : ndarray of shape (n_components, n_samples) or None
        For a Gram transformer, `components` is the unscaled Gram matrix of the adjusted rows times ``axes.T``.
    transformer : FittedTransformer or None
        For a transformer of feature rows.
    """

    data: FoldData
    gram: Array
    scale: float
    components: Array | None = None
    axes: Array | None = None
    transformer: FittedTransformer | None = None

    @cached_property
    def rows(self) -> Array:
        """The embedded rows, of shape (n_samples, n_dimensions)."""
        if self.components is not None:
            return self.components
        return self.data.compute_rows(self.scale)

    def compute_kernel(self, candidate: Candidate) -> Array:
        """Compute the kernel matrix (n_samples, n_samples) of `candidate`."""
        if requires_feature_rows(candidate):
            return kernel_matrix(self.rows, self.rows, **candidate)
        return compute_kernel_from_products(self.gram, self.gram.diagonal(), self.gram.diagonal(), candidate)

    def backproject_coefficients(self, support: Array, coefficients: Array) -> Array:
        """Express a linear model in the adjusted rows, before their scaling and Gram transformer.

        Parameters
        ----------
        support : ndarray of shape (n_support,)
            Row indices.
        coefficients : ndarray of shape (n_contrasts, n_support)

        Returns
        -------
        ndarray of shape (n_contrasts, n_samples)
        """
        if self.components is not None:
            return coefficients @ self.components[support] @ self.axes
        expanded = np.zeros((len(coefficients), len(self.gram)))
        expanded[:, support] = coefficients * self.scale
        return expanded


def embed_gram(data: FoldData, raw_gram: Array | None, labels: Array, method: Method) -> Embedding:
    """Embed a fold that has no transformer, or a Gram transformer.

    Parameters
    ----------
    data : FoldData
    raw_gram : ndarray of shape (n_samples, n_samples) or None
        The Gram matrix of the selected columns, before confound regression. None reads them, if they are few.
    labels : ndarray of shape (n_samples,)
    method : Method

    Returns
    -------
    Embedding
    """
    if raw_gram is None:
        columns = data.selection.columns if data.selection else slice(None)
        rows = data.features.read_centred(columns).T.astype(float) * (data.selection.scales if data.selection else 1)
        gram, scale = data.regressor.transform_rows_to_gram(rows, data.train)
    else:
        gram, scale = data.regressor.transform_gram(raw_gram, data.train)
    if method.no_kernel_scaling and scale:
        gram = gram / scale
        scale = 1.0
    if not method.reduce:
        return Embedding(data, gram, scale)
    transformer = get_transformer(method.reduce)
    confounds = data.regressor.confounds
    state = transformer.fit(select_training_input(transformer, gram, confounds, labels, data.train), method)
    axes = np.zeros((len(state["axes"]), len(gram)))  # zero for test rows, which avoids a copy of the Gram matrix
    axes[:, data.train] = state["axes"]
    components = transformer.transform({"axes": axes}, TransformerInput(gram, confounds))
    return Embedding(data, components @ components.T, scale, components, axes * scale)


def embed_rows(data: FoldData, labels: Array, method: Method) -> Embedding:
    """Embed a fold whose transformer, ``method.reduce``, acts on feature rows.

    Parameters
    ----------
    data : FoldData
    labels : ndarray of shape (n_samples,)
    method : Method

    Returns
    -------
    Embedding
    """
    assert method.reduce is not None
    transformer = get_transformer(method.reduce)
    rows = data.compute_rows()
    confounds = data.regressor.confounds
    state = transformer.fit(select_training_input(transformer, rows, confounds, labels, data.train), method)
    transformed = apply_transformer(method.reduce, state, TransformerInput(rows, confounds))
    centre = transformed[data.train].mean(axis=0)
    components = transformed - centre
    output_scale = 1.0
    if not method.no_kernel_scaling:
        mean_squared_length = np.square(components[data.train]).sum(axis=1).mean()
        output_scale = float(mean_squared_length or 1) ** -0.5
    components *= output_scale
    fitted = FittedTransformer(method.reduce, state, centre, output_scale)
    return Embedding(data, components @ components.T, 1.0, components, transformer=fitted)
