"""The models as scikit-learn estimators. Their parameters are the options of docs/models.md, and a list is searched.

Each `fit` is the refit of an analysis, so cross-validating an estimator repeats every selection in each fold.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, OutlierMixin, RegressorMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data

from neurosvm._utils.typing import Array
from neurosvm.errors import require_option
from neurosvm.learn.features import Features
from neurosvm.learn.learners import DEFAULT_CLASSIFIER, DEFAULT_REGRESSOR
from neurosvm.learn.refit import Model, refit_model
from neurosvm.learn.selection import build_features
from neurosvm.learn.specification import ModelSpec
from neurosvm.learn.transformers.confounds import ConfoundRegressor
from neurosvm.matrix import to_float32
from neurosvm.settings.method import Method
from neurosvm.vbm.design import MAX_CLASS_CODES, Design, Variable

_estimator_dataclass = dataclass(kw_only=True, eq=False, repr=False)


@_estimator_dataclass
class _Estimator(BaseEstimator):
    scale: str = "standard"

    def _build_spec(self, design: Design, **overrides: Any) -> ModelSpec:
        options = {field.name: getattr(self, field.name) for field in fields(self)} | overrides
        if options.get("class_weight", ()) is None:  # as in scikit-learn
            options["class_weight"] = "none"
        require_option(self.scale in ("raw", "standard"), "scale", "raw or standard")
        method = Method(**options)
        method.reject_unused_options(has_voxels=False)
        return ModelSpec.from_method(method, design)

    def _validate_classes(self, X: Any, y: Any) -> tuple[Array, Variable, Array]:
        """Return the validated `X`, the target as class codes, and the classes."""
        X, y = validate_data(self, X, y, ensure_min_samples=2)
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError("y has one class, and two or more are needed")
        return X, Variable("y", codes, tuple(map(str, classes))), classes


@_estimator_dataclass
class _SelectionParameters(_Estimator):
    select: Any = None
    cut: str = "p"
    cut_level: float | None = None
    min_features: int | None = None
    max_features: int = 10


@_estimator_dataclass
class _KernelEstimator(_Estimator):
    kernel: Any = None
    nu: Any = None
    gamma: Any = None
    degree: Any = None
    offset: Any = None
    order: Any = None
    no_kernel_scaling: bool = False
    reduce: str | None = None
    variance: float = 0.95
    components: int | None = None

    def _fit_model(self, X: Array, target: Variable, groups: Any = None, **overrides: Any) -> Self:
        design = Design(target, cv_group=None if groups is None else Variable.from_labels("groups", groups))
        spec = self._build_spec(design, **overrides)
        require_option(
            not spec.task.one_class or len(spec.candidates) == 1,
            "nu",
            "one value, as must each kernel parameter: without labels a search has no score",
        )
        spec.check_fit_count(1, 0, X.shape[1])
        refit = refit_model(_build_table_features(X, design, spec), design, spec)
        self.model_ = refit.model
        self.best_params_ = refit.dual_model.candidate
        self.support_ = refit.dual_model.support
        self.dual_coef_ = refit.dual_model.coefficients
        self.objective_ = np.array(refit.dual_model.objectives)
        self.contrasts_ = spec.task.contrasts
        return self

    @property
    def coef_(self) -> Array:
        """The weights (n_contrasts, n_features) of a linear model, in the units of `X`."""
        return self._get_linear_model().weights

    @property
    def intercept_(self) -> Array:
        """The intercepts (n_contrasts,) of a linear model."""
        return self._get_linear_model().offsets[:, 0]

    def _get_linear_model(self) -> Model:
        if self.model_.dual_model:
            raise AttributeError("only a linear model has coef_ and intercept_")
        return self.model_

    def _compute_outputs(self, X: Any) -> Array:
        check_is_fitted(self)
        return self.model_.compute_outputs(validate_data(self, X, reset=False, dtype=np.float32))


@_estimator_dataclass
class Classifier(ClassifierMixin, _KernelEstimator, _SelectionParameters):
    """A classifier with its feature selection, reduction and hyperparameter search.

    Parameters
    ----------
    machine : str, default="c-svc"
        "c-svc", "nu-svc", "knn", "kernel-ridge", "gp", "mkl" or a registered learner.
    kernel : str, callable or list of these, optional
    C, nu, neighbours, gamma, degree, offset, order : number or list of numbers, optional
        Several values are searched by five inner folds.
    class_weight : "balanced", "none", None or dict, default="balanced"
    multiclass : {"ovo", "ovr"}, default="ovo"
    probability : bool, default=False
        Whether to fit a calibration, which enables `predict_proba`.
    scale : {"standard", "raw"}, default="standard"
    no_kernel_scaling : bool, default=False
        Whether to skip scaling the rows to a mean squared length of 1.
    select, cut, cut_level, min_features, max_features
        As in `FeatureSelector`, but without selection by default.
    reduce : str, optional
        "pca", "mds" or a registered transformer.
    variance : float, default=0.95
        The fraction that "pca" keeps.
    components : int, optional
        The maximum number of components.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    contrasts_ : list of tuple of str
        What a positive and a negative value favour, for each row of the arrays below.
    best_params_ : dict
    support_ : ndarray of shape (n_support,)
        Row indices.
    dual_coef_ : ndarray of shape (n_contrasts, n_support)
    objective_ : ndarray of shape (n_contrasts,)
        The dual objectives.
    model_ : neurosvm.learn.refit.Model
    """

    machine: str = DEFAULT_CLASSIFIER
    C: Any = None
    neighbours: Any = None
    class_weight: Any = "balanced"
    multiclass: str = "ovo"
    probability: bool = False

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
        groups : array-like of shape (n_samples,), optional
            Rows with the same value stay in the same inner fold.

        Returns
        -------
        self
        """
        X, target, self.classes_ = self._validate_classes(X, y)
        return self._fit_model(X, target, groups)

    def decision_function(self, X: Any) -> Array:
        """Return scores (n_samples, n_classes) for `X`; for two classes (n_samples,), positive for the second."""
        scores = self._compute_class_scores(X)
        return (scores[1] - scores[0]) / 2 if len(scores) == 2 else scores.T

    def predict(self, X: Any) -> Array:
        """Return the predicted class of each row of `X` (n_samples, n_features)."""
        codes = self._compute_class_scores(X).argmax(axis=0)
        return self.classes_[codes]

    @available_if(lambda self: self.probability)
    def predict_proba(self, X: Any) -> Array:
        """Return probabilities (n_samples, n_classes) for `X` (n_samples, n_features)."""
        return self._compute_outputs(X)[-len(self.classes_) :].T

    def _compute_class_scores(self, X: Any) -> Array:
        """scikit-learn expects predictions to agree with probabilities, so those are the scores if they exist."""
        outputs = self._compute_outputs(X)
        return outputs[-len(self.classes_) :] if self.probability else self.model_.task.compute_class_scores(outputs)


@_estimator_dataclass
class Regressor(RegressorMixin, _KernelEstimator, _SelectionParameters):
    """A regressor with its feature selection, reduction and hyperparameter search.

    The other parameters and the fitted attributes are those of `Classifier` that do not concern classes.

    Parameters
    ----------
    machine : str, default="epsilon-svr"
        "epsilon-svr", "nu-svr", "knn", "kernel-ridge", "gp", "mkl" or a registered learner.
    epsilon : float or list of float, optional
        In standard deviations of the target.
    """

    machine: str = DEFAULT_REGRESSOR
    C: Any = None
    epsilon: Any = None
    neighbours: Any = None

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the model, with the parameters of `Classifier.fit` and a numeric `y`."""
        X, y = validate_data(self, X, y, y_numeric=True, ensure_min_samples=2)
        return self._fit_model(X, Variable("y", y.astype(float)), groups)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the target.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        return_std : bool, default=False
            Whether to return the predictive standard deviations too, which `machine` "gp" has without `select`.

        Returns
        -------
        ndarray of shape (n_samples,), or a tuple of two
        """
        outputs = self._compute_outputs(X)
        require_option(len(outputs) > 1 or not return_std, "machine", "gp for `return_std`")
        require_option(not (return_std and self.select), "select", "omitted for `return_std`, which would be too small")
        return tuple(outputs) if return_std else outputs[0]


@_estimator_dataclass
class OneClass(OutlierMixin, _KernelEstimator):
    """A one-class SVM. As in scikit-learn, an outlier is predicted as -1 and has a negative decision value.

    It takes `nu` and the kernel, scaling and reduction parameters of `Classifier`, with one value for each.

    Attributes
    ----------
    offset_ : float
        `score_samples` minus `decision_function`.
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the model to the inliers `X` (n_samples, n_features). `y` is ignored."""
        X = validate_data(self, X, ensure_min_samples=2)
        self._fit_model(X, Variable("y", np.zeros(len(X), int), ("usual", "unusual")), machine="one-class")
        self.offset_ = float(self.model_.dual_model.intercepts[0]) if self.model_.dual_model else 0
        return self

    def decision_function(self, X: Any) -> Array:
        """Return the decision value of each row of `X` (n_samples, n_features)."""
        return -self._compute_outputs(X)[0]

    def score_samples(self, X: Any) -> Array:
        """Return the decision value of each row of `X` without the offset."""
        return self.decision_function(X) + self.offset_

    def predict(self, X: Any) -> Array:
        """Return 1 for each inlier among the rows of `X`, and -1 for each outlier."""
        return np.where(self.decision_function(X) >= 0, 1, -1)


@_estimator_dataclass
class FeatureSelector(SelectorMixin, _SelectionParameters):
    """The feature selection alone, for any pipeline.

    Parameters
    ----------
    select : str or list of str, default="t"
        A ranking ("t" or "cat"), a forward selection ("scatter" or "score"), or one of each.
    cut : {"p", "fdr", "fwe", "fndr", "top"}, default="p"
    cut_level : float, optional
        The threshold of `cut`.
    min_features : int, optional
        The minimum number that a ranking keeps.
    max_features : int, default=10
        The maximum number that a forward selection keeps.
    scale : {"standard", "raw"}, default="standard"

    Attributes
    ----------
    kept_ : ndarray of bool, shape (n_features,)
        The mask that `get_support` returns.
    """

    select: Any = "t"

    def fit(self, X: Any, y: Any) -> Self:
        """Select features.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            As in the command, over six distinct numbers are a numeric target.

        Returns
        -------
        self
        """
        if y is not None and _is_numeric_target(y):
            X, y = validate_data(self, X, y, ensure_min_samples=2)
            target = Variable("y", y.astype(float))
        else:
            X, target, _ = self._validate_classes(X, y)
        design = Design(target)
        features = _build_table_features(X, design, self._build_spec(design))
        selector = next(features.iter_selectors(target.values[None]))
        train = np.ones((1, len(X)), bool)
        selection = selector(train, ConfoundRegressor.fit(design.get_confound_matrix(), train))
        self.kept_ = np.isin(np.arange(X.shape[1]), selection.columns) if selection else np.ones(X.shape[1], bool)
        return self

    def _get_support_mask(self) -> Array:
        check_is_fitted(self)
        return self.kept_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _build_table_features(X: Array, design: Design, spec: ModelSpec) -> Features:
    return build_features(to_float32(X, range(X.shape[1])), design.get_confound_matrix(), spec)


def _is_numeric_target(y: Any) -> bool:
    if type_of_target(y, raise_unknown=True) == "continuous":
        return True
    values = np.asarray(y)
    is_categorical = getattr(getattr(y, "dtype", None), "name", None) == "category"
    return values.dtype.kind in "iuf" and not is_categorical and len(np.unique(values)) > MAX_CLASS_CODES
