"""The rows that a saved model is applied to, from derivatives, maps or a table, checked against that model."""

import glob
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.dataset.bids import Session
from neurosvm.dataset.feature_columns import read_feature_values
from neurosvm.dataset.identifiers import ID_COLUMN
from neurosvm.dataset.loading import ScalingReference, read_matrix
from neurosvm.dataset.maps import Maps
from neurosvm.dataset.model_inputs import ModelInputs, check_maps
from neurosvm.dataset.participants import read_sessions
from neurosvm.dataset.patterns import IMAGE_EXTENSIONS, ImageFinder
from neurosvm.dataset.preprocessed import PreprocessedSession
from neurosvm.dataset.samples import SampleTable
from neurosvm.dataset.table_reader import read_table
from neurosvm.dataset.tables import Table
from neurosvm.dataset.variables import encode_labels, encode_term, get_column_name, read_tiv
from neurosvm.errors import InputError, reject_unused_options
from neurosvm.vbm.design import Variable
from neurosvm.vbm.terms import Term

_RESAMPLING_NOTE = (
    "The maps were resampled to the model's grid. That does not undo a difference in template or preprocessing."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class PredictionData:
    """The rows to predict, as numbers.

    Attributes
    ----------
    ids, has_identifiers, excluded, notes
        As in `Cohort`.
    session_ids : list of (str or None), or None
        None without a session_id column.
    data : ndarray of shape (rows, features)
        As float32.
    term_columns : dict of str to ndarray of shape (rows, columns of the term)
        In the order of the model's terms.
    sites : Variable or None
        Its first levels are the model's sites, and the others are new.
    target_values : ndarray of shape (rows,)
        The target, as codes of levels (-1 if unknown) or as numbers (NaN if unknown).
    target_labels : list of (str, float or None)
        The target as it is shown.
    """

    ids: list[str]
    has_identifiers: bool
    excluded: tuple[tuple[str, str], ...]
    notes: tuple[str, ...]
    session_ids: list[str | None] | None
    data: Array
    term_columns: dict[str, Array]
    sites: Variable | None
    target_values: Array
    target_labels: list[str | float | None]


@dataclass(frozen=True, eq=False)
class PredictionInput:
    """The rows to predict, before their data are read.

    Attributes
    ----------
    samples : SampleTable
        The included rows.
    maps : tuple of Maps
        One for each of the model's tissues.
    reference : ScalingReference or None
        For a model that standardises within groups.
    """

    samples: SampleTable
    maps: tuple[Maps, ...] = ()
    reference: ScalingReference | None = None


def build_session_samples(
    model: ModelInputs, directory: Path, participants: Path | None, sessions: list[Session]
) -> SampleTable:
    """Select the sessions that have the model's covariates, except TIV, which `join_preprocessed` adds.

    Parameters
    ----------
    model : ModelInputs
        Names the covariates.
    directory : Path
        A BIDS directory, or a directory of derivatives.
    participants : Path or None
        The table of participants; by default that of `directory`.
    sessions : list of Session
        The candidates.

    Returns
    -------
    SampleTable
        Whose `rows` index `sessions`.
    """
    samples = read_sessions(directory, participants, sessions)
    samples = samples.exclude_incomplete([name for name in _list_required_columns(model) if name != model.tiv_column])
    for term in model.terms:
        if get_column_name(term.name) != model.tiv_column:
            encode_term(term, samples.table)  # an invalid cell must be reported before the preprocessing
    return samples


def list_sessions(samples: SampleTable, sessions: list[Session]) -> list[Session]:
    """Return those of `sessions` that `build_session_samples` included in `samples`."""
    return [sessions[row] for row in samples.rows]


def join_preprocessed(
    model: ModelInputs,
    samples: SampleTable,
    sessions: list[Session],
    preprocessed: Mapping[Session, PreprocessedSession],
) -> PredictionInput:
    """Exclude the rejected scans, and add the TIV and the maps of the others.

    Parameters
    ----------
    model : ModelInputs
        Names the tissues and the TIV column.
    samples : SampleTable
        From `build_session_samples`.
    sessions : list of Session
        As passed to it.
    preprocessed : mapping of Session to PreprocessedSession
        The result for each included session.

    Returns
    -------
    PredictionInput
        For `load_prediction_data`.
    """
    samples = samples.exclude([preprocessed[session].failure for session in list_sessions(samples, sessions)])
    included = [preprocessed[session] for session in list_sessions(samples, sessions)]
    if model.tiv_column:
        samples = samples.assign_numbers({model.tiv_column: [session.measures["tiv"] for session in included]})
    tissues = model.space.tissues if model.space else ()
    maps = tuple(Maps(tuple(session.modulated_maps[tissue] for session in included)) for tissue in tissues)
    return PredictionInput(samples, maps)


def read_prepared_input(
    model: ModelInputs, source: Path, images: str | None, participants: Path | None, fwhm: float | None
) -> PredictionInput:
    """Read and check a table or externally preprocessed maps.

    Parameters
    ----------
    model : ModelInputs
        The model's input requirements.
    source : Path
        A table, or a map (with `*` for several).
    images : str or None
        The pattern of each row's map, with a table as `source`.
    participants : Path or None
        A table of covariates and targets to join.
    fwhm : float or None
        The smoothing in mm. If it is given, the maps need not be as smooth as the training maps.

    Returns
    -------
    PredictionInput
        For `load_prediction_data`.
    """
    if source.name.lower().endswith(IMAGE_EXTENSIONS):
        reject_unused_options({"images": images}, "a table as input")
        table = _build_file_table(source)
        images = "{file}"
    else:
        table = read_table(source.absolute())
    samples = SampleTable.from_table(table, model.target)
    if participants:
        samples = samples.join(read_table(participants))
    if model.space is None:
        return PredictionInput(samples.exclude_incomplete(_list_required_columns(model)))
    if images is None:
        raise InputError(f"this model needs maps; give the pattern of those of {source} with `images`")
    if len(model.space.tissues) > 1:
        raise InputError("this model uses GM and WM together: give a BIDS directory, or a directory of derivatives")
    finder = ImageFinder(images, samples, len(table))
    samples_with_images = finder.exclude_unmatched(samples)
    samples = samples_with_images.exclude_incomplete(_list_required_columns(model))
    if samples.ids:
        samples = samples.exclude(check_maps(model, finder.find_maps(samples), fwhm))
    maps = finder.find_maps(samples)
    group_column = model.standardise_within
    reference = finder.build_scaling_reference(samples_with_images, group_column) if group_column else None
    return PredictionInput(samples, (maps,), reference)


def load_prediction_data(
    model: ModelInputs, prediction_input: PredictionInput, source: Path, fwhm: float | None
) -> PredictionData:
    """Read the features, the covariates and any known targets of the rows.

    Parameters
    ----------
    model : ModelInputs
        Names the features, the covariates and the target.
    prediction_input : PredictionInput
        The rows.
    source : Path
        Named in the error if every row is excluded.
    fwhm : float or None
        The smoothing in mm; by default that of training.

    Returns
    -------
    PredictionData
        In the order of the rows.
    """
    samples = prediction_input.samples
    table = samples.table
    if not samples.ids:
        identifier, reason = samples.excluded[0]
        raise InputError(f"no row of {source} can be scored: {identifier}: {reason}")
    data = read_matrix(
        samples.rows,
        values=read_feature_values(table.select(model.features)),
        maps=prediction_input.maps,
        space=model.space,
        fwhm=model.fwhm if fwhm is None else fwhm,
        reference=prediction_input.reference,
        divisors=read_tiv(table[str(model.tiv_column)]) if model.proportional else None,
        tissue_maps=model.tissue_maps,
    )
    has_nan = np.array([np.isnan(row).any() for row in data])
    if has_nan.any():
        raise InputError(f"the map of {samples.ids[has_nan.argmax()]} has no value (NaN) in voxels that the model uses")
    session_column = table.find("session_id")
    is_resampled = any(model.needs_resampling(maps.read_grid()) for maps in prediction_input.maps[:1])
    target_values, target_labels = _read_truth(model, table)
    return PredictionData(
        ids=samples.ids,
        has_identifiers=samples.id_column is not None,
        excluded=samples.excluded,
        notes=(*table.list_notes(), *([_RESAMPLING_NOTE] if is_resampled else [])),
        session_ids=session_column.to_list() if session_column else None,
        data=data,
        term_columns={term.name: encode_term(term, table) for term in model.terms},
        sites=next((_read_sites(term, table) for term in model.terms if term.is_site), None),
        target_values=target_values,
        target_labels=target_labels,
    )


def _read_sites(term: Term, table: Table) -> Variable:
    codes = encode_labels(table[term.name], term.levels)
    labels = table[term.name].to_categorical()
    new_sites = Variable(term.name, labels.values[codes < 0], labels.levels).drop_unused_levels()
    codes[codes < 0] = len(term.levels) + new_sites.values
    return Variable(term.name, codes, term.levels + new_sites.levels)


def _list_required_columns(model: ModelInputs) -> list[str]:
    scaling_columns = [model.tiv_column if model.proportional else None, model.standardise_within]
    return [*model.features, *(get_column_name(term.name) for term in model.terms), *filter(None, scaling_columns)]


def _build_file_table(pattern: Path) -> Table:
    """Build a table of the files that match `pattern`, each identified by its sub- label, or else by its name."""
    paths = sorted(glob.glob(glob.escape(str(pattern.absolute())).replace("[*]", "*")))  # noqa: PTH207
    if not paths:
        raise InputError(f"{pattern} does not exist")
    ids = []
    for path in map(Path, paths):
        label = re.search(r"sub-[a-zA-Z0-9]+", path.name)
        ids.append(label[0] if label else path.name)
    return Table.from_columns(pattern, {ID_COLUMN: ids, "file": paths})


def _read_truth(model: ModelInputs, table: Table) -> tuple[Array, list[str | float | None]]:
    """Return `PredictionData.target_values` and `PredictionData.target_labels`."""
    target = table.find(model.target)
    if target is None:
        return np.full(len(table), -1 if model.levels else np.nan), [None] * len(table)
    cells = target.to_list()
    if model.levels:
        codes = encode_labels(target, model.levels)
        return codes, [model.levels[code] if code >= 0 else cell for code, cell in zip(codes, cells, strict=True)]
    values = target.to_numbers()
    return values, [value if cell else None for cell, value in zip(cells, values.tolist(), strict=True)]
