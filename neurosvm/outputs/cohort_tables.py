"""`quality.tsv`, `quality.html` and the tables of volumes: one row for each session of the current data set."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from neurosvm.analysis.quality import SessionQuality
from neurosvm.atlas import read_region_names
from neurosvm.dataset.preprocessed import PreprocessedSession
from neurosvm.io.files import write_file, write_tsv
from neurosvm.outputs.ownership import is_neurosvm_page, read_header, reject_overwrite

_LONGITUDINAL_NAME = "volumes_longitudinal.tsv"
_FILE_NAMES = ("quality.tsv", "quality.html", "volumes.tsv", _LONGITUDINAL_NAME)
_VOLUMES = ["gm_ml", "wm_ml", "csf_ml", "tiv"]
_MEASURES = ["noise", "contrast", "bias", "coverage", "template_fit", "voxel_mm", *_VOLUMES]
_QUALITY_COLUMNS = ["participant_id", "session_id", "rating", "outlier_in", *_MEASURES, "failure"]


def check_cohort_tables(output_dir: Path) -> None:
    """Raise `InputError` if a cohort table in `output_dir` was not written by neurosvm, or has other columns."""
    is_replaceable = {
        "quality.tsv": read_header(output_dir / "quality.tsv") in (_QUALITY_COLUMNS, [""]),
        "quality.html": is_neurosvm_page(output_dir / "quality.html"),
        "volumes.tsv": _is_volume_table(output_dir / "volumes.tsv"),
        _LONGITUDINAL_NAME: _is_volume_table(output_dir / _LONGITUDINAL_NAME),
    }
    reject_overwrite(output_dir / name for name in _FILE_NAMES if not is_replaceable[name])


def _is_volume_table(path: Path) -> bool:
    columns = [name for name in read_header(path) if name != "session_id"]
    if columns == ["participant_id"]:  # written without rows when every scan failed
        return path.read_bytes().count(b"\n") == 1
    return columns == ["participant_id", *_VOLUMES, *read_region_names("aal").values()]


def remove_cohort_tables(output_dir: Path) -> None:
    """Remove the cohort tables of `output_dir`. Call `check_cohort_tables` first."""
    for name in _FILE_NAMES:
        (output_dir / name).unlink(missing_ok=True)


def write_cohort_tables(output_dir: Path, qualities: Sequence[SessionQuality], quality_page: str) -> None:
    """Write the three cohort files.

    Parameters
    ----------
    output_dir : Path
        The root of the derivatives.
    qualities : sequence of SessionQuality
        Every session, the failed ones too.
    quality_page : str
        The content of quality.html.
    """
    quality_rows = [build_quality_row(quality) for quality in qualities]
    write_tsv(output_dir / "quality.tsv", _QUALITY_COLUMNS, quality_rows)
    write_file(output_dir / "quality.html", quality_page)
    _write_volume_table(output_dir / "volumes.tsv", [quality.session for quality in qualities])


def write_longitudinal_table(output_dir: Path, sessions: Sequence[PreprocessedSession]) -> None:
    """Write volumes_longitudinal.tsv into `output_dir`, or remove it if there are no `sessions`."""
    if sessions:
        _write_volume_table(output_dir / _LONGITUDINAL_NAME, sessions)
    else:
        (output_dir / _LONGITUDINAL_NAME).unlink(missing_ok=True)


def _write_volume_table(path: Path, sessions: Sequence[PreprocessedSession]) -> None:
    columns = ["participant_id"]
    if any(session.session_id for session in sessions):
        columns.append("session_id")
    succeeded = [session for session in sessions if session.failure is None]
    if succeeded:
        columns += [*_VOLUMES, *succeeded[0].region_ml]
    volume_rows = (
        {"participant_id": session.participant_id, "session_id": session.session_id}
        | session.measures
        | session.region_ml
        for session in succeeded
    )
    write_tsv(path, columns, volume_rows)


def build_quality_row(quality: SessionQuality) -> dict[str, Any]:
    """Serialise `quality` as a row of quality.tsv."""
    session = quality.session
    return {
        "participant_id": session.participant_id,
        "session_id": session.session_id,
        "rating": session.rating or "failed",
        "outlier_in": ", ".join(quality.outlier_measures) or None,
        **{name: session.measures.get(name) for name in _MEASURES},
        "failure": session.failure,
    }
