"""The sidecar of a preprocessed session, in format 1. It alone decides whether the session is processed again."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from neurosvm import METHOD_VERSION, __version__
from neurosvm.atlas import SPACE
from neurosvm.dataset.preprocessed import PreprocessedSession
from neurosvm.io.files import compute_file_digest, format_json, get_file_signature, read_json_record, write_file

FORMAT_VERSION = 1
SIDECAR_SUFFIX = "_preprocessing.json"


@dataclass(frozen=True)
class InputFile:
    """A raw scan: its file name, its signature from `get_file_signature`, and its SHA-256."""

    name: str
    signature: list[int]
    digest: str


@dataclass(frozen=True, kw_only=True)
class Sidecar:
    """The preprocessing record of one session.

    Attributes
    ----------
    participant_id, session_id : str
        With their `sub-` and `ses-`. `session_id` is None without sessions.
    inputs : list of InputFile
        The scans that were read.
    unselected : list of str
        The names of the session's other T1w scans.
    output_sizes : dict of str to int
        Each output's size in bytes, by its path from the sidecar's directory.
    failure : str or None
        Why the scan was rejected; there are then no measures.
    rating : str or None
        "good", "fair" or "poor".
    limiting_measures : list of str
        The measures that determined the rating.
    measures, region_ml : dict of str to float
        Quality measures and tissue volumes; the grey matter of each AAL region.
    method_version : int
        The preprocessing method.
    neurosvm_version : str
        The release that wrote it.
    """

    participant_id: str
    session_id: str | None
    inputs: list[InputFile]
    unselected: list[str]
    output_sizes: dict[str, int]
    failure: str | None = None
    rating: str | None = None
    limiting_measures: list[str] = field(default_factory=list)
    measures: dict[str, float] = field(default_factory=dict)
    region_ml: dict[str, float] = field(default_factory=dict)
    method_version: int = METHOD_VERSION
    neurosvm_version: str = __version__

    def to_session(self, path: Path) -> PreprocessedSession:
        """Describe the session for an analysis. `path` is this sidecar's, from which its maps' paths follow."""
        prefix = path.name.removesuffix(SIDECAR_SUFFIX)
        anat = path.parent / "anat"
        return PreprocessedSession(
            participant_id=self.participant_id,
            session_id=self.session_id,
            method_version=self.method_version,
            failure=self.failure,
            rating=self.rating,
            run_count=len(self.inputs),
            measures=self.measures,
            region_ml=self.region_ml,
            modulated_maps={tissue: anat / f"{prefix}_{get_modulated_suffix(tissue)}" for tissue in ("GM", "WM")},
        )


def get_modulated_suffix(tissue: str, description: str = "modulated") -> str:
    """Return the file name suffix of a modulated map of `tissue`. `description` is its desc entity."""
    return f"space-{SPACE}_label-{tissue}_desc-{description}_probseg.nii.gz"


def describe_inputs(scans: Sequence[Path]) -> list[InputFile]:
    """Describe the readable `scans`. An unreadable one is omitted, which marks the sidecar as out of date."""
    readable = [scan for scan in scans if scan.is_file() and os.access(scan, os.R_OK)]
    return [InputFile(scan.name, get_file_signature(scan), compute_file_digest(scan)) for scan in readable]


def write_sidecar(path: Path, sidecar: Sidecar) -> None:
    """Write `sidecar` to `path` atomically."""
    content: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "method_version": sidecar.method_version,
        "neurosvm_version": sidecar.neurosvm_version,
        "participant_id": sidecar.participant_id,
        "session_id": sidecar.session_id,
        "settings": {"space": SPACE},
        "inputs": [{"name": scan.name, "stamp": scan.signature, "sha256": scan.digest} for scan in sidecar.inputs],
        "unselected": sidecar.unselected,
        "outputs": sidecar.output_sizes,
    }
    if sidecar.failure is None:
        content |= {
            "rating": sidecar.rating,
            "limited_by": sidecar.limiting_measures,
            "measures": sidecar.measures,
            "region_ml": sidecar.region_ml,
        }
    else:
        content["failure"] = sidecar.failure
    write_file(path, format_json(content))


def read_sidecar(path: Path) -> Sidecar | None:
    """Read the sidecar at `path`; None if it is missing or damaged, and its session must be processed again."""
    content = read_json_record(path) or {}
    try:
        return Sidecar(
            participant_id=content["participant_id"],
            session_id=content["session_id"],
            inputs=[InputFile(scan["name"], scan["stamp"], scan["sha256"]) for scan in content["inputs"]],
            unselected=content.get("unselected", []),
            output_sizes=content["outputs"],
            failure=content.get("failure"),
            rating=content.get("rating"),
            limiting_measures=content.get("limited_by", []),
            measures=content.get("measures", {}),
            region_ml=content.get("region_ml", {}),
            method_version=content["method_version"],
            neurosvm_version=content["neurosvm_version"],
        )
    except (KeyError, TypeError):
        return None
