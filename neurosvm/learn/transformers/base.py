"""The protocol of in-fold transformers."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import FitError, InputError
from neurosvm.learn.transformers import get_transformer
from neurosvm.settings.method import Method

TransformerState = dict[str, Any]  # arrays and scalars only, so that results are stored without pickle


@dataclass(frozen=True, eq=False)
class TransformerInput:
    """The rows that a transformer is fitted on or applied to.

    Attributes
    ----------
    values : ndarray of shape (n_samples, n_features)
        Features after confound regression, selection and standardisation. For a `GramTransformer`, inner products.
    confounds : ndarray of shape (n_samples, n_confounds)
        The same rows of `Design.get_confound_matrix`: the intercept, the covariates and the site indicators.
    labels : ndarray of shape (n_samples,) or None
        Class codes or numbers. None except in `fit` of a supervised transformer.
    """

    values: Array
    confounds: Array
    labels: Array | None = None


class Transformer:
    """A transformation that is fitted on the training rows of every outer fold, inner fold and permutation.

    All folds and threads share one instance, so `fit` returns the fitted state instead of storing it. The output
    of `transform` is centred, and scaled unless `no_kernel_scaling` is set, before the learner receives it.

    Attributes
    ----------
    title : str
        A noun phrase for the methods paragraph, which " of all analysed features" can follow.
    is_supervised : bool
        Whether `fit` receives the training labels.
    acts_on_gram : bool
        Whether it needs only inner products; see `GramTransformer`.
    """

    title: ClassVar[str] = "a transformation"
    is_supervised: ClassVar[bool] = False
    acts_on_gram: ClassVar[bool] = False

    def fit(self, training: TransformerInput, method: Method) -> TransformerState:
        """Estimate the transformation.

        Parameters
        ----------
        training : TransformerInput
            The training rows only.
        method : Method
            The options of the model, such as `components`.

        Returns
        -------
        dict of str to ndarray or scalar
        """
        raise NotImplementedError(f"{type(self).__name__} must implement fit")

    def transform(self, state: TransformerState, samples: TransformerInput) -> Array:
        """Apply the transformation to each row independently.

        Parameters
        ----------
        state : dict
            The result of `fit`.
        samples : TransformerInput
            Training rows, test rows or new rows, without labels.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
        """
        raise NotImplementedError(f"{type(self).__name__} must implement transform")


class GramTransformer(Transformer):
    """A linear projection onto combinations of the training rows.

    Its cost does not depend on the number of features, and a linear model keeps its weight maps. `fit` receives the
    centred Gram matrix of the training rows, of shape (n_train, n_train), and returns ``{"axes": axes}`` with shape
    (n_components, n_train). The components are not rescaled afterwards.
    """

    acts_on_gram = True

    def transform(self, state: TransformerState, samples: TransformerInput) -> Array:
        """Project rows, given their inner products with the rows that the columns of ``state["axes"]`` stand for."""
        return samples.values @ state["axes"].T


@dataclass(frozen=True, eq=False)
class FittedTransformer:
    """A fitted transformer of feature rows, with the centring and scaling of its output.

    Attributes
    ----------
    name : str
        The registered name.
    state : dict
        The result of `Transformer.fit`.
    centre : ndarray of shape (n_components,)
        The mean of the transformed training rows.
    scale : float
        The factor that gives those rows a mean squared length of 1, or 1 with `no_kernel_scaling`.
    """

    name: str
    state: TransformerState
    centre: Array
    scale: float

    def transform(self, samples: TransformerInput) -> Array:
        """Return the transformed, centred and scaled `samples`, of shape (n_samples, n_components)."""
        return (apply_transformer(self.name, self.state, samples) - self.centre) * self.scale


def select_training_input(
    transformer: Transformer, values: Array, confounds: Array, labels: Array, train: Array
) -> TransformerInput:
    """Copy the training input for `transformer.fit`.

    Parameters
    ----------
    transformer : Transformer
    values : ndarray of shape (n_samples, n_features), or (n_samples, n_samples) if it acts on the Gram matrix
    confounds : ndarray of shape (n_samples, n_confounds)
    labels : ndarray of shape (n_samples,)
    train : ndarray of bool, shape (n_samples,)

    Returns
    -------
    TransformerInput
        The training rows, with their labels only if `transformer` is supervised.
    """
    training_values = values[np.ix_(train, train)] if transformer.acts_on_gram else values[train]
    return TransformerInput(training_values, confounds[train], labels[train] if transformer.is_supervised else None)


def apply_transformer(name: str, state: TransformerState, samples: TransformerInput) -> Array:
    """Call `transform` of the transformer registered as `name`, and validate its result."""
    transformed = np.asarray(get_transformer(name).transform(state, samples), float)
    if transformed.ndim != 2 or len(transformed) != len(samples.values):
        raise InputError(
            f"`reduce` {name} returned shape {transformed.shape}; expected ({len(samples.values)}, components)"
        )
    if not np.isfinite(transformed).all():
        raise FitError(f"`reduce` {name} returned values that are not finite")
    return transformed
