"""Cross-validated prediction from maps, as an estimator."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.utils.validation import check_is_fitted

from neurosvm._utils.typing import Array
from neurosvm.analysis.metrics import measure_performance
from neurosvm.analysis.prediction import predict_samples
from neurosvm.analysis.results import collect_results, fit_model, get_feature_regions
from neurosvm.analysis.trained_model import TrainedModel, build_trained_models
from neurosvm.api.inputs import (
    LoadedStudy,
    build_image,
    collect_options,
    list_categorical_columns,
    stage_arguments,
    to_frame,
)
from neurosvm.dataset.identifiers import ID_COLUMN
from neurosvm.dataset.prediction_input import load_prediction_data
from neurosvm.errors import InputError, require_option
from neurosvm.learn.learners import DEFAULT_CLASSIFIER, DEFAULT_REGRESSOR
from neurosvm.learn.models import VBM_MASK, WHOLE_BRAIN, ModelResult, check_models
from neurosvm.outputs.summary import serialise_performance
from neurosvm.outputs.tables import build_model_region_rows, build_prediction_rows
from neurosvm.vbm.design import MAX_CLASS_CODES

_TARGET, _GROUPS, _SITE = "y", "groups", "sites"


@dataclass(eq=False, repr=False, kw_only=True)
class ImageDecoder(BaseEstimator):
    """A classifier or regressor of maps, cross-validated and tested by permutation as in `neurosvm analyze`.

    Every step is fitted inside each training fold. Floating-point `y` of over two values, and integers of over six, are
    a quantity; anything else is classes.

    Parameters
    ----------
    cv : str, optional
        "loo", "plain-loo", "kfold", "repeated-kfold", "holdout" or "logo"; by default "loo" up to 200 samples.
    n_permutations : int, optional
        By default 1,000, or 100 with a search. With 0, there is no p-value and no interval.
    select : str or list of str, optional
        Feature selection. "t" gives the model `vbm-mask`, and None `whole-brain`.
    machine, kernel, C : optional
        The estimator and its parameters, as in models.md. A list is searched in nested folds.
    harmonize : "combat", optional
        It needs the `sites` of `fit`.
    smoothing_fwhm, mask_img, regions, atlas, random_state, n_jobs
        As in `SecondLevelGLM`.
    options : dict, optional
        Any other field of `Analysis`, such as ``{"folds": 5}``.

    Attributes
    ----------
    cv_scores_ : Series
        The held-out scores, and `p_value`: the numbers of models.tsv.
    cv_intervals_ : dict of str to (float, float)
        Their 95% intervals.
    cv_predictions_ : DataFrame
        As predictions.tsv, indexed by the position of each tested image.
    coef_img_, pattern_img_ : Nifti1Image or None
        A linear model's weights and activation pattern, averaged over the folds. With over two classes they have a
        volume for each of `contrasts_`.
    regions_ : DataFrame
        As regions.tsv.
    classes_ : ndarray
        Only for classes. Of two, the second is CASE: the one that does not read as a control.
    contrasts_ : list of (str, str)
        What a positive and a negative weight favour.
    excluded_ : dict of str to str
        As in `SecondLevelGLM`.
    warnings_ : list of str
        Those of the report.
    """

    cv: str | None = None
    n_permutations: int | None = None
    select: Any = None
    machine: str | None = None
    kernel: Any = None
    C: Any = None
    harmonize: str | None = None
    smoothing_fwhm: float | None = None
    mask_img: Any = None
    regions: Any = None
    atlas: Any = "aal"
    options: dict[str, Any] | None = None
    random_state: int = 0
    n_jobs: int | None = None

    def fit(self, imgs: Any, y: Any, confounds: Any = None, groups: Any = None, sites: Any = None) -> Self:
        """Cross-validate the model, test it, and fit it on all the maps.

        Parameters
        ----------
        imgs : list of paths or images, or one 4D image
        y : array-like of shape (n_samples,)
        confounds : DataFrame or array-like of shape (n_samples, n_confounds), optional
            Removed inside each fold. Include TIV here to adjust for it.
        groups : array-like of shape (n_samples,), optional
            Rows with one value, such as a subject's scans, stay on one side of every split.
        sites : array-like of shape (n_samples,), optional
            Adjusted for; labels are permuted within each.

        Returns
        -------
        self
        """
        require_option(np.ndim(y) == 1, "y", "one value for each image")
        labels = pd.Series(y).reset_index(drop=True).infer_objects()
        is_numeric = labels.nunique() > {"f": 2, "i": MAX_CLASS_CODES, "u": MAX_CLASS_CODES}.get(
            labels.dtype.kind, np.inf
        )
        table = _build_table(confounds, {_TARGET: labels, _GROUPS: groups, _SITE: sites})
        covariates = [name for name in table if name not in (_TARGET, _GROUPS, _SITE, ID_COLUMN)]
        options = collect_options(self, "options")
        options |= {
            "target": _TARGET,
            "no_vbm": True,
            "machine": self.machine or (DEFAULT_REGRESSOR if is_numeric else DEFAULT_CLASSIFIER),
            "covariates": covariates,
            "categorical": [*list_categorical_columns(table, covariates), *([] if is_numeric else [_TARGET])],
            "cv_group": None if groups is None else _GROUPS,
            "site": None if sites is None else _SITE,
        }
        repeated = sorted(name for name in self.options or () if options.get(name) is not None or name == "compare")
        require_option(not repeated, "options", f"without {', '.join(repeated)}")
        with stage_arguments(self.n_jobs) as staging:
            loaded = staging.load_study(imgs, table, options | (self.options or {}))
            study = loaded.study
            require_option(
                is_numeric != bool(study.cohort.design.target.levels),
                "y",
                f"of over {MAX_CLASS_CODES} values for this `machine`",
            )
            check_models(
                study.analysis, study.cohort.design, get_feature_regions(study, loaded.space).indices, loaded.space
            )
            model = fit_model(VBM_MASK if self.select else WHOLE_BRAIN, study, loaded.data, loaded.space)
            self._store_results(loaded, model, labels)
        return self

    def predict(self, imgs: Any, confounds: Any = None, sites: Any = None) -> Array:
        """Predict the class or the value of new maps.

        Parameters
        ----------
        imgs : list of paths or images, or one image
            Maps in MNI space may be on another grid. One far outside the training data raises `InputError`.
        confounds, sites
            As in `fit`, if the model has them.

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        outputs = self._compute_outputs(imgs, confounds, sites)
        predictions = self._task.predict(outputs)
        return self.classes_[predictions] if self._task.levels else predictions

    def decision_function(self, imgs: Any, confounds: Any = None, sites: Any = None) -> Array:
        """Score `imgs`, with the `confounds` and `sites` of `predict`.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            For two classes, positive for the second of `classes_`; for a quantity, the prediction.
        """
        outputs = self._compute_outputs(imgs, confounds, sites)
        return self._task.compute_class_scores(outputs).T if len(self._task.levels) > 2 else outputs[0]

    def score(self, imgs: Any, y: Any, confounds: Any = None, sites: Any = None) -> float:
        """Return the balanced accuracy, or R², of `predict` on `imgs`, `confounds` and `sites`, against `y`."""
        predictions = self.predict(imgs, confounds, sites)
        return float((balanced_accuracy_score if self._task.levels else r2_score)(y, predictions))

    def _store_results(self, loaded: LoadedStudy, model: ModelResult, labels: pd.Series) -> None:
        study = loaded.study
        design = study.cohort.design
        results = collect_results(study, loaded.data, loaded.space, [], [model])
        evaluation = model.evaluation
        self._task = task = model.spec.task
        self._trained = next(iter(build_trained_models(study, results, loaded.data)), None)
        truth = labels.to_numpy()[study.cohort.rows]
        scores = serialise_performance(
            measure_performance(task, evaluation.outputs, design.target.values, design.score_groups)
        )
        self.cv_scores_ = pd.Series(
            {name: score for name, score in scores.items() if isinstance(score, float)}
            | {"p_value": evaluation.p_value},
            dtype=float,
        )
        self.cv_intervals_ = evaluation.intervals
        rows = build_prediction_rows(model.name, study.cohort.ids, truth, task, evaluation.outputs, model.gaps)
        is_tested = ~np.isnan(evaluation.outputs[0])
        predictions = pd.DataFrame(rows, np.array(study.cohort.rows)[is_tested]).drop(columns=[ID_COLUMN, "model"])
        if task.levels:
            self.classes_ = truth[np.unique(design.target.values, return_index=True)[1]]
            predictions["predicted"] = self.classes_[task.predict(evaluation.outputs[:, is_tested])]
        elif hasattr(self, "classes_"):
            del self.classes_
        self.cv_predictions_ = predictions.sort_index()
        self.coef_img_, self.pattern_img_ = (
            build_image(study, loaded.space, np.squeeze([getattr(maps, name) for maps in model.maps]))
            if model.maps
            else None
            for name in ("weight", "pattern")
        )
        self.regions_ = pd.DataFrame(build_model_region_rows(study, results))
        self.contrasts_ = task.contrasts
        self.excluded_ = dict(study.cohort.excluded)
        self.warnings_ = list(results.warnings)

    def _compute_outputs(self, imgs: Any, confounds: Any, sites: Any) -> Array:
        check_is_fitted(self)
        model = self._trained
        if not isinstance(model, TrainedModel):
            raise InputError("a model with a Python kernel or transformer cannot predict new maps")
        with stage_arguments(self.n_jobs) as staging:
            table = None if confounds is None and sites is None else _build_table(confounds, {_SITE: sites})
            new_input = staging.read_new_samples(model, imgs, table, None)
            results = predict_samples(model, load_prediction_data(model.inputs, new_input, Path("imgs"), None))
            for name, reason in results.excluded[:1]:
                raise InputError(f"sample {name} cannot be scored: {reason}")
        return results.outputs


def _build_table(confounds: Any, columns: dict[str, Any]) -> pd.DataFrame:
    """Join `confounds` and those `columns` that are not None, by position."""
    frames = [] if confounds is None else [to_frame(confounds)]
    reserved = [name for frame in frames for name in frame if name.casefold() in (_TARGET, _GROUPS, _SITE)]
    require_option(not reserved, "confounds", f"without a column named {' or '.join(reserved)}")
    frames += [
        pd.Series(values, name=name).reset_index(drop=True) for name, values in columns.items() if values is not None
    ]
    lengths = list(map(len, frames))
    if len(set(lengths)) > 1:
        raise InputError(
            f"`y`, `confounds`, `groups` and `sites` must have one length, and have {sorted(set(lengths))}"
        )
    return pd.concat(frames, axis=1)
