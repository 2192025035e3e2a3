"""Score every row against the reference sample, whose own rows are held out.

Real data have heavier tails than the model, so family-wise p-values are not taken from it. A subject's largest |z| is
compared with the largest |z| of each held-out reference subject.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from neurosvm._utils.progress import create_progress_bar
from neurosvm._utils.typing import Array
from neurosvm.learn.normative.basis import Columns, select_rows
from neurosvm.learn.normative.distribution import Distribution, fit_regressors
from neurosvm.matrix import ColumnTile, FeatureMatrix
from neurosvm.matrix.scratch import RowFile, allocate_rows
from neurosvm.stats.permutations import compute_permutation_p
from neurosvm.vbm.inference import ALPHA
from neurosvm.vbm.normative_design import NormativeDesign

_MAX_LEAVE_ONE_OUT_SUBJECTS = 40
_FOLD_COUNT = 10
_MIN_WRITTEN_COLUMNS = 512


@dataclass(frozen=True, eq=False)
class Norm:
    """A `distribution` that was fitted to the whole reference sample, and the `maxima` of its held-out subjects."""

    distribution: Distribution
    maxima: Array

    def score(self, data: Array, columns: Columns) -> "Scores":
        """Score the new rows `data` (n_samples, n_features), whose covariates are `columns`."""
        return Scores(self, self.distribution.compute_z(data, columns), np.full(len(data), -1))


@dataclass(frozen=True, eq=False)
class Scores:
    """The deviations of some rows.

    Attributes
    ----------
    norm : Norm
    z : ndarray or RowFile of shape (n_samples, n_features)
        NaN for a row whose covariates the reference lacks, and for a feature that is not modelled.
    own_maxima : ndarray of shape (n_samples,)
        The index in ``norm.maxima`` of each row's subject, or -1.
    """

    norm: Norm
    z: Array | RowFile
    own_maxima: Array

    def compute_p_fwe(self, row: int, features: Array | slice | int = slice(None)) -> Array:
        """Return the p-values of the `features` of `row`, corrected over all. A subject is not compared with itself."""
        maxima = self.norm.maxima[np.arange(len(self.norm.maxima)) != self.own_maxima[row]]
        z = self.z[row][features]
        return np.where(np.isnan(z), np.nan, compute_permutation_p(np.abs(z), maxima))

    def find_significant(self, row: int) -> Array:
        """Return the mask (n_features,) of the features of `row` that pass family-wise correction."""
        mask = np.abs(self.z[row]) >= self.norm.maxima.min()  # few voxels get this far
        mask[mask] = self.compute_p_fwe(row, mask) < ALPHA
        return mask


def check_design(design: NormativeDesign) -> None:
    """Raise `InputError` if a fold of `design` leaves too few reference subjects."""
    folds = _assign_folds(design)
    for fold in range(folds.max() + 1):
        fit_regressors(design, np.flatnonzero(design.is_reference & (folds != fold)))


def score_rows(
    data: Array | FeatureMatrix, design: NormativeDesign, *, allow_logarithm: bool, allow_file: bool = False
) -> Scores:
    """Fit the normative model, and score each row by a fit that did not see its subject.

    Parameters
    ----------
    data : ndarray or FeatureMatrix of shape (n_samples, n_features)
    design : NormativeDesign
    allow_logarithm : bool
        As in `Distribution.fit`.
    allow_file : bool
        Whether scores that do not fit in memory are kept in a file.

    Returns
    -------
    Scores
    """
    folds = _assign_folds(design)
    columns = design.encode_columns()
    matrix = FeatureMatrix(data)
    z = allocate_rows(matrix.shape) if allow_file else np.empty(matrix.shape, np.float32)
    fit = partial(Distribution.fit, matrix, design, allow_logarithm=allow_logarithm)
    with create_progress_bar("Normative folds", folds.max() + 2) as bar:
        distribution = fit(np.flatnonzero(design.is_reference))
        for fold in range(-1, folds.max() + 1):
            rows = np.flatnonzero(folds == fold)
            fold_distribution = (
                fit(np.flatnonzero(design.is_reference & (folds != fold))) if fold >= 0 else distribution
            )
            if len(rows):
                scores = fold_distribution.score_matrix(matrix.take_rows(rows), select_rows(columns, rows))
                list(
                    scores.map_tiles(
                        partial(_write_tile, z, rows, distribution.deviations > 0),
                        max(scores.tile_width, _MIN_WRITTEN_COLUMNS),
                    )
                )
            bar.update(1)
    maxima = np.array([np.fmax.reduce(np.abs(row)) for row in z])
    null_rows = np.flatnonzero(design.is_reference & ~np.isnan(maxima))
    null_subjects, first_indices = np.unique(design.subjects[null_rows], return_index=True)
    own_maxima = np.where(np.isin(design.subjects, null_subjects), np.searchsorted(null_subjects, design.subjects), -1)
    return Scores(Norm(distribution, maxima[null_rows[first_indices]]), z, own_maxima)


def _write_tile(z: Array | RowFile, rows: Array, is_modelled: Array, tile: ColumnTile) -> None:
    z[rows, tile.columns] = np.where(is_modelled[tile.columns], tile.values, np.float32(np.nan))


def _assign_folds(design: NormativeDesign) -> Array:
    """Return each row's fold, or -1 if its subject has no reference row. Every fold spans the sites and the ages."""
    rows = np.flatnonzero(design.is_reference)
    subjects, first_indices = np.unique(design.subjects[rows], return_index=True)
    values = {variable.name: variable.values[rows[first_indices]] for variable in design.variables}
    order = np.lexsort([subjects, *(values[name] for name in (design.age, design.site) if name)])
    fold_count = len(subjects) if len(subjects) <= _MAX_LEAVE_ONE_OUT_SUBJECTS else _FOLD_COUNT
    folds = np.full(design.subjects.max() + 1, -1)
    folds[subjects[order]] = np.arange(len(subjects)) % fold_count
    return folds[design.subjects]
