"""The `import` command: NIfTI files or DICOM directories to a BIDS data set."""

import logging
import tempfile
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from neurosvm._utils.progress import create_progress_bar
from neurosvm.errors import InputError, ScanError
from neurosvm.importing.bids_writer import check_destination, find_conflict, update_dataset_files, write_session
from neurosvm.importing.dicom import convert_directory
from neurosvm.importing.scans import Scan
from neurosvm.importing.sources import Source, find_sources

logger = logging.getLogger(__name__)


@dataclass
class ImportReport:
    """What `run_import` did.

    Attributes
    ----------
    imported : list of (str, Path)
        The source of each new scan, and its file.
    skipped : list of (str, str)
        Each file, series or session that was not needed, and why.
    failed : list of (str, str)
        Each source of a session that could not be imported, and why.
    """

    imported: list[tuple[str, Path]] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)
    failed: list[tuple[str, str]] = field(default_factory=list)


def run_import(source: Path, bids_dir: Path, pattern: str | None = None) -> ImportReport:
    """Add the T1-weighted scans of a directory to a BIDS data set.

    Parameters
    ----------
    source : Path
        NIfTI files, or a directory of DICOM or NIfTI files for each subject. It is never changed.
    bids_dir : Path
        It is created if necessary. A session that it has already is left as it is.
    pattern : str, optional
        The path of each file or directory within `source`, with `{subject}`, `{session}`, `{run}` and `*`.

    Returns
    -------
    ImportReport

    Raises
    ------
    InputError
        If nothing matches, two sources would get one label, or `bids_dir` cannot be used.
    """
    source, bids_dir = Path(source).absolute(), Path(bids_dir).absolute()
    check_destination(source, bids_dir)
    sources, skipped = find_sources(source, pattern)
    report = ImportReport(skipped=skipped)
    sessions = [list(items) for _, items in groupby(sources, lambda item: item.label)]
    with create_progress_bar("Importing", len(sessions)) as bar:
        try:
            for items in sessions:
                _import_session(items, bids_dir, report, has_pattern=pattern is not None)
                bar.update()
        finally:
            if any(bids_dir.glob("sub-*")):
                report.skipped += update_dataset_files(bids_dir)
    return report


def _import_session(items: list[Source], bids_dir: Path, report: ImportReport, *, has_pattern: bool) -> None:
    first = items[0]
    names = ", ".join(item.name for item in items)
    if (bids_dir / first.directory).exists():
        report.skipped.append((names, f"{bids_dir / first.directory} exists, and is never overwritten"))
        return
    try:
        conflict = find_conflict(bids_dir, first)
        if conflict:
            raise ScanError(conflict)
        if len({item.run for item in items}) < len(items):
            raise ScanError(f"each could be the scan of {first.label}; tell them apart with `pattern`")
        with tempfile.TemporaryDirectory(prefix="neurosvm-") as directory:
            scans: list[Scan] = []
            for index, item in enumerate(items):
                if item.is_dicom:
                    scans += convert_directory(
                        item, Path(directory, str(index)), report.skipped, has_pattern=has_pattern
                    )
                else:
                    scans.append(Scan(item.name, item.path, {}))
            paths = write_session(bids_dir, first, scans)
    except InputError as error:
        report.failed.append((names, str(error)))
    else:
        report.imported += [(scan.name, path) for scan, path in zip(scans, paths, strict=True)]
