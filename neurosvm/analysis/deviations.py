"""Each sample's deviations from a normative model, by region or column and by voxel."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.atlas import UNLABELLED
from neurosvm.dataset.study import Study
from neurosvm.dataset.study_data import summarise_unsmoothed_maps
from neurosvm.errors import InputError
from neurosvm.learn.normative.basis import Columns
from neurosvm.learn.normative.scoring import Norm, Scores, score_rows
from neurosvm.matrix import FeatureMatrix
from neurosvm.vbm.inference import ALPHA, can_reach_significance
from neurosvm.vbm.space import VoxelSpace
from neurosvm.vbm.terms import Term

_MAX_NAME_LENGTH = 100
_MAX_LISTED_NAMES = 10
_UNMATCHED_REASON = "no other reference subject shares its"


@dataclass(frozen=True, eq=False)
class RegionSums:
    """The features of maps: the sum over each region's voxels, each times its region's weight.

    Attributes
    ----------
    indices : ndarray of shape (n_voxels,)
        Each voxel's feature, from 1; 0 for none.
    weights : ndarray of shape (n_features,)
        A voxel's volume in ml for tissue maps, and otherwise one over the number of voxels.
    """

    indices: Array
    weights: Array

    def transform(self, maps: Array) -> Array:
        """Convert `maps` (n_samples, n_voxels) to features (n_samples, n_features)."""
        sums = np.array([np.bincount(self.indices, row, len(self.weights) + 1)[1:] for row in maps])
        return (sums * self.weights).astype(np.float32)


@dataclass(frozen=True, eq=False, kw_only=True)
class NormativeModel:
    """Everything that scores new samples.

    Attributes
    ----------
    label, formula : str
        Of the reference sample and of the mean.
    feature_names : tuple of str
        Regions or columns.
    unit : str
        Of the features, if it is known.
    is_mni : bool
        Whether the maps are in MNI space.
    features : Norm
    voxels : Norm or None
    regions : RegionSums or None
    """

    label: str
    formula: str
    feature_names: tuple[str, ...]
    unit: str
    is_mni: bool
    features: Norm
    voxels: Norm | None
    regions: RegionSums | None

    def list_omitted_features(self) -> list[str]:
        """List the features that are not continuous in the reference sample, and so have no scores."""
        return [self.feature_names[index] for index in np.flatnonzero(self.features.distribution.deviations == 0)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Deviations:
    """The scores of some samples.

    Attributes
    ----------
    model : NormativeModel
    ids : list of str
    names : list of str
        Distinct, and safe in a file name.
    labels : list of (str or None)
        Each sample's target.
    is_reference : ndarray of bool, shape (n_samples,)
    terms : tuple of Term
        The covariates.
    columns : dict of str to ndarray of shape (n_samples, n_columns)
        Their values.
    values : ndarray of shape (n_samples, n_features)
    features : Scores
    voxels : Scores or None
    reasons : list of (str or None)
        Why a sample has no scores.
    """

    model: NormativeModel
    ids: list[str]
    names: list[str]
    labels: list[str | None]
    is_reference: Array
    terms: tuple[Term, ...]
    columns: dict[str, Array]
    values: Array
    features: Scores
    voxels: Scores | None
    reasons: list[str | None]

    @property
    def scored_rows(self) -> list[int]:
        """The indices of the samples that have scores."""
        return [row for row, reason in enumerate(self.reasons) if not reason]

    def rank_features(self, row: int) -> Array:
        """Return the indices of the features that have a z-score in `row`, the largest |z| first."""
        magnitudes = np.abs(self.features.z[row])
        return np.argsort(-magnitudes, kind="stable")[: np.count_nonzero(~np.isnan(magnitudes))]

    def describe_covariates(self, row: int) -> dict[str, float | str]:
        """Return the number or the level of each covariate of `row`."""
        return {
            term.name: term.levels[self.columns[term.name][row].argmax()]
            if term.levels
            else float(self.columns[term.name][row, 0])
            for term in self.terms
        }

    def is_extrapolated(self, row: int) -> bool:
        """Return whether the age of `row` lies outside the reference sample's."""
        basis = self.model.features.distribution.basis
        return bool(basis.age and not basis.age_summary[0] <= self.columns[basis.age][row, 0] <= basis.age_summary[1])

    def list_warnings(self) -> list[str]:
        """List what limits these scores."""
        warnings = []
        reference_count = len(self.model.features.maxima)
        if not can_reach_significance(reference_count):
            warnings.append(
                f"With {reference_count} reference subjects, no deviation's p_fwe can be below {ALPHA}; 20 are needed."
            )
        omitted = self.model.list_omitted_features()
        if omitted:
            warnings.append(
                f"{len(omitted)} feature(s) have no deviations, as over a quarter of the reference subjects have their "
                f"lowest value: {_abbreviate(omitted)}."
            )
        extrapolated = [self.ids[row] for row in self.scored_rows if self.is_extrapolated(row)]
        if extrapolated:
            warnings.append(
                f"{len(extrapolated)} sample(s) are outside the reference's ages, so their norm is extrapolated: "
                f"{_abbreviate(extrapolated)}."
            )
        for reason in dict.fromkeys(
            reason for reason in self.reasons if reason and reason.startswith(_UNMATCHED_REASON)
        ):
            ids = [identifier for identifier, other in zip(self.ids, self.reasons, strict=True) if other == reason]
            warnings.append(f"No deviations for {_abbreviate(ids)}: {reason}.")
        return warnings


def compute_deviations(study: Study, data: FeatureMatrix, space: VoxelSpace | None) -> Deviations | None:
    """Fit the normative model of a study, if it has one, and score every sample.

    Parameters
    ----------
    study : Study
    data : FeatureMatrix of shape (samples, features)
        From `open_study_data`.
    space : VoxelSpace or None
        The voxel of each column; None for a table.

    Returns
    -------
    Deviations or None
    """
    cohort = study.cohort
    design = cohort.normative
    if design is None:
        return None
    names = study.features
    regions = voxels = None
    if space:
        names, regions = _build_region_sums(study, space)
        values = summarise_unsmoothed_maps(study, space, regions.transform, len(names))
        voxels = score_rows(data, design, allow_logarithm=False, allow_file=True)
    else:
        values = np.asarray(data)
    features = score_rows(values, design, allow_logarithm=True)
    if not len(features.norm.maxima):
        raise InputError(f"`normative`: no feature is continuous among the rows with '{study.analysis.normative}'")
    target = cohort.design.target
    labels: list[str | None] = [target.levels[code] for code in target.values]
    model = NormativeModel(
        label=str(labels[design.is_reference.argmax()]),
        formula=str(design.formula),
        feature_names=names,
        unit="ml" if study.tissue_maps and not study.analysis.proportional else "",
        is_mni=study.is_mni,
        features=features.norm,
        voxels=voxels.norm if voxels else None,
        regions=regions,
    )
    sessions = next(
        (variable for variable in cohort.background if variable.name == "session_id" and variable.levels), None
    )
    return Deviations(
        model=model,
        ids=cohort.ids,
        names=build_sample_names(cohort.ids, [sessions.levels[code] for code in sessions.values] if sessions else None),
        labels=labels,
        is_reference=design.is_reference,
        terms=design.terms,
        columns=design.encode_columns(),
        values=values,
        features=features,
        voxels=voxels,
        reasons=list_unscored_reasons(features, design.terms, design.encode_columns()),
    )


def list_unscored_reasons(scores: Scores, terms: Sequence[Term], columns: Columns) -> list[str | None]:
    """Return, for each row of `scores`, why it has none, or None. `terms` and `columns` are the covariates."""
    is_unscored = np.array([np.isnan(row).all() for row in scores.z])
    reasons: list[str | None] = [None] * len(is_unscored)
    for row in np.flatnonzero(is_unscored):
        names = [
            term.name
            for term in terms
            if term.levels and not (columns[term.name][~is_unscored] @ columns[term.name][row]).any()
        ]
        reasons[row] = f"{_UNMATCHED_REASON} {' and '.join(names) or 'covariates'}; fit the model with controls that do"
    return reasons


def build_sample_names(ids: Sequence[str], sessions: Sequence[str | None] | None) -> list[str]:
    """Return `ids` as distinct file names. A repeated one gets its entry of `sessions`, and then a number."""
    id_counts = Counter(ids)
    names = []
    used: set[str] = set()
    for row, identifier in enumerate(ids):
        text = f"{identifier}_{sessions[row]}" if sessions and id_counts[identifier] > 1 else identifier
        name = stem = re.sub(r"^[.-]|[^\w.-]", "_", text).encode()[:_MAX_NAME_LENGTH].decode(errors="ignore")
        while name.casefold() in used:
            name = f"{stem}_row-{row + 1}"
            stem = name
        used.add(name.casefold())
        names.append(name)
    return names


def _abbreviate(names: Sequence[str]) -> str:
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (" and more" if names[_MAX_LISTED_NAMES:] else "")


def _build_region_sums(study: Study, space: VoxelSpace) -> tuple[tuple[str, ...], RegionSums]:
    """One feature for each labelled region of each tissue; without an atlas, one for the whole mask."""
    labels = space.apply_mask(study.atlas.resample_to(space.grid)) if study.atlas else np.zeros(space.masks.sum(), int)
    region_names = study.atlas.names if study.atlas and labels.any() else ("Whole mask",)
    indices = np.zeros(len(labels), np.int32)
    names: list[str] = []
    for tissue in space.tissues:
        tissue_labels = labels[space.get_columns(tissue)]
        for label in np.unique(tissue_labels):
            if region_names[label] != UNLABELLED:
                names.append(f"{region_names[label]} ({tissue})" if len(space.tissues) > 1 else region_names[label])
                indices[space.get_columns(tissue)][tissue_labels == label] = len(names)
    voxel_ml = abs(np.linalg.det(space.affine)) / 1000
    weights = np.full(len(names), voxel_ml) if study.tissue_maps else 1 / np.bincount(indices)[1:]
    return tuple(names), RegionSums(indices, weights)
