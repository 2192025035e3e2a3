"""Recognise neurosvm's outputs by their content, so that another file of the same name is never overwritten."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from neurosvm.errors import InputError
from neurosvm.io.files import compute_file_digest, read_json_record, write_file

logger = logging.getLogger(__name__)

_PAGE_FOOTER = b"<footer>neurosvm "
_PAGE_END_BYTES = 2**16  # holds the footer and the script that follows it


def reject_overwrite(foreign_paths: Iterable[Path]) -> None:
    """Raise `InputError` for those of `foreign_paths` that exist."""
    existing = [str(path) for path in foreign_paths if os.path.lexists(path)]
    if existing:
        raise InputError(
            f"{', '.join(existing)} would be overwritten, and is not as this command writes it; "
            "move it, or choose another output directory"
        )


def reject_analysis_directory(output_dir: Path) -> None:
    """Raise `InputError` if `output_dir`, which another command would write to, holds an analysis."""
    if list_analysis_files(output_dir):
        raise InputError(f"{output_dir} holds an analysis, whose files would be overwritten")


def is_neurosvm_page(path: Path, title: str = "") -> bool:
    """Return whether `path` is an HTML page that neurosvm wrote, with a title that starts with `title`."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        head = stream.read(_PAGE_END_BYTES)
        stream.seek(max(0, path.stat().st_size - _PAGE_END_BYTES))
        return f"<title>{title}".encode() in head and _PAGE_FOOTER in stream.read()


def read_header(path: Path) -> list[str]:
    """Read the column names of the TSV file `path`; empty if it is not a file."""
    if not path.is_file():
        return []
    with path.open(encoding="utf-8", errors="replace") as stream:
        return stream.readline(2**16).rstrip("\n").split("\t")


def list_analysis_files(directory: Path) -> list[str]:
    """List the files that an analysis wrote into `directory`; empty if it holds no analysis."""
    summary = read_json_record(directory / "summary.json") or {}
    return [*summary.get("files", ()), "summary.json"] if "fingerprint" in summary else []


def copy_edited_files(directory: Path, destination: Path) -> None:
    """Copy each output of the analysis in `directory` that has changed since, to a name that is not an output's."""
    digests = (read_json_record(directory / "summary.json") or {}).get("file_digests", {})
    for name, written_digest in digests.items():
        path = directory / name
        digest = compute_file_digest(path) if path.is_file() else written_digest
        copy = Path(name).with_name(f"edited-{digest[:8]}_{path.name}")
        if digest != written_digest and not (directory / copy).exists():
            write_file(destination / copy, path.read_bytes())
            logger.info(f"{path} was edited; that version is kept as {copy}")
