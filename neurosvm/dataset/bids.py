"""Find the T1-weighted scans of a BIDS directory."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from neurosvm.errors import InputError
from neurosvm.settings import Scans

_SCAN_NAME = re.compile(r"sub-[^_]+(?:_[a-zA-Z]+-[^_]+)*_[a-zA-Z0-9]+\.nii(\.gz)?")
_ENTITY_KEYS = {"subject": "sub", "session": "ses", "acquisition": "acq", "ceagent": "ce", "reconstruction": "rec"}
_FILTER_KEYS = {*_ENTITY_KEYS.values(), "run", "echo", "part", "task", "chunk", "desc", "space"}
_FILTER_KEYS |= {"datatype", "suffix", "extension"}
_OTHER_QUERIES = {"bold", "sbref", "fmap", "t2w", "flair", "roi", "pet", "dwi", "asl"}  # of fMRIPrep and similar apps
_REPEAT_KEYS = {"sub", "ses", "run", "echo", "extension"}


@dataclass(frozen=True)
class Session:
    """One session of one subject.

    Attributes
    ----------
    subject : str
        With its "sub-".
    session : str or None
        With its "ses-"; None in a dataset without sessions.
    scans : tuple of Path
        The T1w scans to average.
    unselected : tuple of str
        The names of the session's other T1w scans, which the filter rejected.
    """

    subject: str
    session: str | None
    scans: tuple[Path, ...]
    unselected: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        """The subject and the session, such as "sub-01_ses-1"."""
        return f"{self.subject}_{self.session}" if self.session else self.subject

    @property
    def shared_entities(self) -> str:
        """The other entities that every scan has, such as "_acq-mprage"."""
        first, *others = (scan.name.split("_")[1:-1] for scan in self.scans)
        return "".join(f"_{pair}" for pair in first if pair != self.session and all(pair in other for other in others))

    @property
    def relative_directory(self) -> Path:
        """The anat directory, relative to the dataset's root."""
        return Path(self.subject, self.session or "", "anat")

    @property
    def is_usable(self) -> bool:
        """Whether the scans can be read and averaged, judged by their names and permissions."""
        return not (self.averaging_error or self.read_error)

    @property
    def read_error(self) -> str | None:
        """The reason why a scan cannot be opened, or None."""
        for scan in self.scans:
            if not scan.exists():
                return f"{scan} is a link to content that is not there (for DataLad, run `datalad get`)"
            if not os.access(scan, os.R_OK):
                return f"{scan} cannot be read: permission denied"
        return None

    @property
    def averaging_error(self) -> str | None:
        """The reason why the scans are not repeats of one acquisition and must not be averaged, or None."""
        entities = [_parse_entities(scan) for scan in self.scans]
        names = ", ".join(scan.name for scan in self.scans)
        if len({scan.name.removesuffix(".gz") for scan in self.scans}) < len(entities):
            return f"one scan is there both compressed and not ({names}); remove one"
        for key in sorted(set().union(*entities) - _REPEAT_KEYS):
            if len({scan_entities.get(key) for scan_entities in entities}) > 1:
                return f"its T1w scans differ in '{key}' ({names}); choose one kind with `bids_filter_file`"
        return None


def add_entity_prefix(label: str, entity: str) -> str:
    """Return `label` with the prefix of the BIDS `entity`: "sub-01" for "01" and for "sub-01"."""
    return label if label.startswith(f"{entity}-") else f"{entity}-{label}"


def find_sessions(bids_dir: Path, selection: Scans) -> list[Session]:
    """Find the sessions that have T1w scans. Only the directories of the selected participants are listed.

    Parameters
    ----------
    bids_dir : Path
        The dataset's root.
    selection : Scans
        The participants, the sessions and the filter file.

    Returns
    -------
    list of Session
        Sorted by path, and never empty.
    """
    if not bids_dir.is_dir():
        raise InputError(f"{bids_dir} is not a BIDS directory: there is no such directory")
    subject_labels = sorted({add_entity_prefix(label, "sub") for label in selection.participant_label})
    if subject_labels:
        subject_directories = [bids_dir / label for label in subject_labels]
    else:
        subject_directories = sorted(path for path in bids_dir.glob("sub-*") if path.is_dir())
    if not subject_directories:
        raise InputError(f"{bids_dir} is not a BIDS directory: it has no sub-* directories")
    unknown = [path.name for path in subject_directories if path.parent != bids_dir or not path.is_dir()]
    if unknown:
        raise InputError(f"{bids_dir} has no directory for {', '.join(unknown)}")
    session_labels = {add_entity_prefix(label, "ses") for label in selection.session_label}
    filters = _read_filters(selection.bids_filter_file) if selection.bids_filter_file else {}

    sessions = []
    for subject in subject_directories:
        for anat_directory in sorted([*subject.glob("anat"), *subject.glob("ses-*/anat")]):
            session_label = None if anat_directory.parent == subject else anat_directory.parent.name
            if session_labels and session_label not in session_labels:
                continue
            scans, unselected = _select_scans(anat_directory, filters)
            if scans:
                sessions.append(Session(subject.name, session_label, scans, unselected))
    qualifier = " that the options select" if session_labels or filters else ""
    if not sessions:
        raise InputError(f"{bids_dir} has no T1w scans{qualifier} (sub-*/[ses-*/]anat/sub-*_T1w.nii[.gz])")
    if subject_labels:  # a subset of the participants, such as one job's, need not have every session
        absent = sorted(set(subject_labels) - {session.subject for session in sessions})
    else:
        absent = sorted(session_labels - {session.session for session in sessions})
    if absent:
        raise InputError(f"{bids_dir} has no T1w scans{qualifier} for {', '.join(absent)}")
    return sessions


def _parse_entities(scan: Path) -> dict[str, str]:
    *pairs, last_part = scan.name.split("_")
    suffix, _, extension = last_part.partition(".")
    return dict(pair.split("-", 1) for pair in pairs) | {"datatype": "anat", "suffix": suffix, "extension": extension}


def _select_scans(anat_directory: Path, filters: dict[str, list[Any]]) -> tuple[tuple[Path, ...], tuple[str, ...]]:
    """Return the scans that pass `filters`, and the names of the other T1w scans."""
    selected = []
    unselected = []
    query = {"suffix": ["T1w"]} | filters
    for path in sorted(path for path in anat_directory.iterdir() if _SCAN_NAME.fullmatch(path.name)):
        entities = _parse_entities(path)
        if entities.get("part", "mag") != "mag":
            continue
        if all(any(_matches_filter(entities.get(key), value) for value in values) for key, values in query.items()):
            selected.append(path)
        elif entities["suffix"] == "T1w":
            unselected.append(path.name)
    return tuple(selected), tuple(unselected)


def _matches_filter(actual: str | None, expected: Any) -> bool:
    if actual is None or expected is None:
        return actual is expected
    return expected in ("*", actual) or (actual.isdigit() and str(expected).isdigit() and int(actual) == int(expected))


def _read_filters(path: Path) -> dict[str, list[Any]]:
    """Read fMRIPrep's format: {"t1w": {entity: value, list of values, null for absent, or "*" for present}}."""
    try:
        queries = {name.lower(): query for name, query in json.loads(path.read_bytes()).items()}
        if "t1w" not in queries and set(queries) - _OTHER_QUERIES:
            raise ValueError(f"it has '{min(set(queries) - _OTHER_QUERIES)}' and no 't1w'")
        query = {_ENTITY_KEYS.get(key, key): value for key, value in queries.get("t1w", {}).items()}
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(
            f'{path} is not a filter file such as {{"t1w": {{"acquisition": "mprage"}}}}: {error}'
        ) from None
    unknown = set(query) - _FILTER_KEYS
    if unknown:
        raise InputError(f"{path}: '{min(unknown)}' is not an entity of a T1w scan")
    filters = {key: value if isinstance(value, list) else [value] for key, value in query.items()}
    if "extension" in filters:
        filters["extension"] = [str(value).removeprefix(".") for value in filters["extension"]]
    if filters.get("suffix") == ["*"]:  # any T1w scan, and not any contrast
        del filters["suffix"]
    return filters
