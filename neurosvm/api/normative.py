"""The normative model of maps, as a transformer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from neurosvm.analysis.deviations import Deviations
from neurosvm.analysis.prediction import score_samples
from neurosvm.analysis.results import collect_results
from neurosvm.analysis.trained_model import TrainedNormativeModel, build_trained_models
from neurosvm.api.inputs import build_image, collect_options, list_categorical_columns, stage_arguments, to_frame
from neurosvm.dataset.digests import compute_row_digests
from neurosvm.dataset.prediction_input import load_prediction_data
from neurosvm.errors import InputError
from neurosvm.outputs.deviations import iter_feature_rows
from neurosvm.vbm.formula import parse_formula

_REFERENCE = "neurosvm_reference"


@dataclass(eq=False, repr=False)
class NormativeModel(BaseEstimator):
    """The distribution of each voxel and region in a reference sample, as `neurosvm analyze --normative` fits it.

    Parameters
    ----------
    formula : str, optional
        The model of the mean, such as "bs(age, df=4) + sex". By default a spline of age, with sex and site, where the
        table has them. TIV is added as in `SecondLevelGLM`.
    smoothing_fwhm, mask_img, regions, atlas, subject, site, no_tiv, proportional, n_jobs
        As in `SecondLevelGLM`.

    Attributes
    ----------
    formula_ : str
        The model that was fitted.
    mask_img_, excluded_
        As in `SecondLevelGLM`.
    warnings_ : list of str
        Those of the report.
    """

    formula: str | None = None
    smoothing_fwhm: float | None = None
    mask_img: Any = None
    regions: Any = None
    atlas: Any = "aal"
    subject: str | None = None
    site: str | None = None
    no_tiv: bool = False
    proportional: bool = False
    n_jobs: int | None = None

    def fit(self, imgs: Any, table: Any) -> Self:
        """Fit the model.

        Parameters
        ----------
        imgs : list of paths or images, or one 4D image
            The reference sample alone: at least 10 subjects, and 20 for any p-value below 0.05.
        table : DataFrame or path
            A row for each image, in the same order.

        Returns
        -------
        self
        """
        frame = to_frame(table).assign(**{_REFERENCE: "reference"})
        options = collect_options(self)
        options |= {"target": _REFERENCE, "normative": "reference", "no_vbm": True, "no_models": True}
        with stage_arguments(self.n_jobs) as staging:
            options["categorical"] = list_categorical_columns(
                frame, parse_formula(self.formula).columns if self.formula else ()
            )
            loaded = staging.load_study(imgs, frame, options)
            results = collect_results(loaded.study, loaded.data, loaded.space, [], [])
            (trained,) = build_trained_models(loaded.study, results, loaded.data)
        assert isinstance(trained, TrainedNormativeModel)
        assert results.deviations is not None
        self._study = loaded.study
        self._trained = trained
        self._reference = results.deviations
        self.formula_ = trained.model.formula
        self.mask_img_ = build_image(loaded.study, loaded.space, np.ones(loaded.data.shape[1], int))
        self.excluded_ = dict(loaded.study.cohort.excluded)
        self.warnings_ = results.deviations.list_warnings()
        return self

    def transform(self, imgs: Any, table: Any) -> list[Any]:
        """Compute a z-map for each image. An image of the reference sample gets its held-out scores.

        Parameters
        ----------
        imgs : list of paths or images, or one image
        table : DataFrame or path
            Their covariates. A row that cannot be scored raises `InputError`.

        Returns
        -------
        list of Nifti1Image
            Negative is less than expected.
        """
        images = []
        for deviations, row in self._score_rows(imgs, table):
            assert deviations.voxels is not None
            assert self._trained.inputs.space is not None
            images.append(build_image(self._study, self._trained.inputs.space, np.nan_to_num(deviations.voxels.z[row])))
        return images

    def fit_transform(self, imgs: Any, table: Any) -> list[Any]:
        """Fit the model to `imgs` and `table`, and return their held-out z-maps."""
        return self.fit(imgs, table).transform(imgs, table)

    def score_regions(self, imgs: Any, table: Any) -> pd.DataFrame:
        """Score each region of `imgs`, given the `table` of `transform`.

        Returns
        -------
        DataFrame
            As deviations.tsv, indexed by the position of the image.
        """
        frames = [
            pd.DataFrame(iter_feature_rows(deviations, row)).assign(position=position)
            for position, (deviations, row) in enumerate(self._score_rows(imgs, table))
        ]
        return pd.concat(frames).set_index("position")[["feature", "z", "p_fwe", "centile", "value"]]

    def _score_rows(self, imgs: Any, table: Any) -> list[tuple[Deviations, int]]:
        """Return the scores that hold each image, and its row in them."""
        check_is_fitted(self)
        trained = self._trained
        reference_rows = {digest: row for row, digest in enumerate(trained.row_digests)}
        with stage_arguments(self.n_jobs) as staging:
            new_input = staging.read_new_samples(trained, imgs, table, None)
            samples = load_prediction_data(trained.inputs, new_input, Path("imgs"), None)
            digests = compute_row_digests(samples.data)
            new_scores = self._reference
            if not reference_rows.keys() >= set(digests):
                unsmoothed = load_prediction_data(trained.inputs, new_input, Path("imgs"), 0).data
                new_scores = score_samples(trained, samples, unsmoothed)[0]
        scored = [
            (self._reference, reference_rows[digest]) if digest in reference_rows else (new_scores, row)
            for row, digest in enumerate(digests)
        ]
        for name, (deviations, row) in zip(samples.ids, scored, strict=True):
            if deviations.reasons[row]:
                raise InputError(f"sample {name} cannot be scored: {deviations.reasons[row]}")
        return scored
