"""Read a directory of derivatives through its sidecars."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from neurosvm.dataset.bids import Session, add_entity_prefix
from neurosvm.dataset.preprocessed import PreprocessedSession
from neurosvm.errors import InputError, reject_unused_options
from neurosvm.io.files import get_file_signature
from neurosvm.outputs.sidecar import SIDECAR_SUFFIX, get_modulated_suffix, read_sidecar
from neurosvm.settings import Scans


def is_derivatives_directory(directory: Path) -> bool:
    """Return whether `directory` contains a neurosvm sidecar."""
    return any(_find_sidecars(directory))


def get_sidecar_signatures(directory: Path) -> dict[Path, list[int]]:
    """Return the signature of each sidecar in `directory`, to detect a write by another job."""
    signatures = {}
    for path in (*_find_sidecars(directory), *directory.glob("sub-*/*_longitudinal.json")):
        with suppress(FileNotFoundError):  # another job has removed it for reprocessing
            signatures[path] = get_file_signature(path)
    return signatures


def read_derivatives(directory: Path, scans: Scans) -> dict[Session, PreprocessedSession]:
    """Read the preprocessed sessions of an output directory, without their raw scans.

    Parameters
    ----------
    directory : Path
        The root of the derivatives.
    scans : Scans
        The participants and sessions to read.

    Returns
    -------
    dict of Session to PreprocessedSession
        In sorted order; failed sessions too.
    """
    reject_unused_options({"bids_filter_file": scans.bids_filter_file}, "raw scans")
    subjects = {add_entity_prefix(label, "sub") for label in scans.participant_label}
    session_ids = {add_entity_prefix(label, "ses") for label in scans.session_label}
    preprocessed: dict[Session, PreprocessedSession] = {}
    for path in sorted(_find_sidecars(directory)):
        sidecar = read_sidecar(path)
        if sidecar is None:
            raise InputError(f"{path} is damaged; run `participant` again")
        session = Session(sidecar.participant_id, sidecar.session_id, ())
        if (subjects and session.subject not in subjects) or (session_ids and session.session not in session_ids):
            continue
        if session not in preprocessed or preprocessed[session].failure:
            preprocessed[session] = sidecar.to_session(path)
        elif not sidecar.failure:
            raise InputError(f"{path.parent} holds the maps of several acquisitions; choose them with `images`")
    absent = sorted(subjects - {session.subject for session in preprocessed})
    if absent or not preprocessed:
        raise InputError(f"{directory} has no derivatives for {', '.join(absent or sorted(session_ids))}")
    return preprocessed


def find_common_method(map_paths: Sequence[Path]) -> int | None:
    """Find the preprocessing method of maps.

    Parameters
    ----------
    map_paths : sequence of Path
        Only modulated maps with a sidecar in a parent directory are considered.

    Returns
    -------
    int or None
        None if none of them does.

    Raises
    ------
    InputError
        If they are of several methods.
    """
    examples = {_find_method_version(path): path for path in map_paths}
    examples.pop(None, None)
    if len(examples) > 1:
        listed = " and ".join(f"{version} ({path})" for version, path in examples.items())
        raise InputError(f"the maps are of preprocessing methods {listed}; run `participant` on all the raw scans")
    return next(iter(examples), None)


def _find_sidecars(directory: Path) -> Iterator[Path]:
    yield from directory.glob(f"sub-*/*{SIDECAR_SUFFIX}")
    yield from directory.glob(f"sub-*/ses-*/*{SIDECAR_SUFFIX}")


def _find_method_version(map_path: Path) -> int | None:
    path = map_path.absolute()
    match = re.fullmatch(f"(.*)_{get_modulated_suffix('[GW]M', '(?:modulated|longitudinal)')}", path.name)
    sidecar = read_sidecar(path.parent.parent / f"{match[1]}{SIDECAR_SUFFIX}") if match else None
    return sidecar.method_version if sidecar else None
