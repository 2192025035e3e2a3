"""Add sessions to a BIDS data set, without any text from their headers."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip

from neurosvm.dataset.identifiers import ID_COLUMN
from neurosvm.errors import InputError
from neurosvm.importing.scans import Scan
from neurosvm.importing.sources import Skipped, Source
from neurosvm.io.files import format_json, make_partial_path, read_json_record, write_file
from neurosvm.io.nifti import open_image, read_scan

_COLUMNS = (ID_COLUMN, "group", "age", "sex")
_README = "T1-weighted scans, from `neurosvm import`. Their headers hold no text, but faces are not removed.\n"


def check_destination(source: Path, bids_dir: Path) -> None:
    """Raise `InputError` unless scans from `source` may be written to `bids_dir`."""
    if bids_dir.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{bids_dir} is within the source directory, which is never written to; choose one outside it")
    if bids_dir.exists() and not bids_dir.is_dir():
        raise InputError(f"{bids_dir} is a file")
    if (read_json_record(bids_dir / "dataset_description.json") or {}).get("DatasetType") == "derivative":
        raise InputError(f"{bids_dir} holds derivatives; choose another directory for the raw scans")


def find_conflict(bids_dir: Path, source: Source) -> str | None:
    """Return why the new session of `source` cannot join its subject in `bids_dir`, or None."""
    subject = source.directory.parts[0]
    if (bids_dir / subject / "anat").exists():
        return f"{bids_dir / subject} has a scan without a session, and BIDS does not mix the two layouts"
    for path in bids_dir.glob("sub-*"):
        if path.name != subject and path.name.casefold() == subject.casefold():
            return f"{path} differs from {subject} only in letter case"
    return None


def write_session(bids_dir: Path, source: Source, scans: Sequence[Scan]) -> list[Path]:
    """Write `scans` as the session of `source` in `bids_dir`, whole or not at all, and return their paths."""
    images = [_copy_without_text(scan.path) for scan in scans]
    destination = bids_dir / source.directory
    partial = make_partial_path(bids_dir / source.label)
    names = [f"{source.label}{f'_run-{run}' if len(scans) > 1 else ''}_T1w" for run in range(1, len(scans) + 1)]
    try:
        for name, scan, content in zip(names, scans, images, strict=True):
            write_file(partial / "anat" / f"{name}.nii.gz", igzip.compress(content, mtime=0))
            if scan.sidecar:
                write_file(partial / "anat" / f"{name}.json", format_json(scan.sidecar))
        destination.parent.mkdir(exist_ok=True)
        partial.rename(destination)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return [destination / "anat" / f"{name}.nii.gz" for name in names]


def update_dataset_files(bids_dir: Path) -> Skipped:
    """Create the top-level files that `bids_dir` lacks, and add its new subjects to participants.tsv.

    Returns
    -------
    list of (str, str)
        The table, and the reason, if it was left as it is.
    """
    if not (bids_dir / "dataset_description.json").exists():
        description = {"Name": bids_dir.name, "BIDSVersion": "1.9.0", "DatasetType": "raw"}
        write_file(bids_dir / "dataset_description.json", format_json(description))
    if not any(bids_dir.glob("README*")):
        write_file(bids_dir / "README", _README)
    path = bids_dir / "participants.tsv"
    content = path.read_bytes() if path.exists() else "\t".join(_COLUMNS).encode() + b"\n"
    rows = [line.split(b"\t") for line in content.removeprefix(b"\xef\xbb\xbf").splitlines()]
    if not rows or rows[0][0] != ID_COLUMN.encode():
        return [(str(path), f"it is not tab-separated with {ID_COLUMN} first, so add the new subjects to it yourself")]
    listed = {row[0].strip().removeprefix(b"sub-") for row in rows}
    subjects = [item.name.encode() for item in sorted(bids_dir.glob("sub-*")) if item.is_dir()]
    newline = b"\r\n" if b"\r\n" in content else b"\n"
    added = [
        name + b"\tn/a" * (len(rows[0]) - 1) + newline for name in subjects if name.removeprefix(b"sub-") not in listed
    ]
    if added:
        write_file(path, content.rstrip(b"\r\n") + newline + b"".join(added))
    return []


def _copy_without_text(path: Path) -> bytes:
    """Return the values and the geometry of a scan as a NIfTI file, unless `participant` could not read it."""
    volume = read_scan(path)
    source: Any = open_image(path)
    image = nib.Nifti1Image(volume.data, volume.affine)
    image.header.set_xyzt_units("mm", "sec")
    if isinstance(source, nib.Nifti1Pair):
        stored = np.asanyarray(source.dataobj.get_unscaled()).reshape(volume.grid.shape, order="F")
        image = nib.Nifti1Image(stored, None, dtype=stored.dtype)
        image.header.set_zooms(source.header.get_zooms()[:3])
        image.set_qform(*source.get_qform(coded=True))
        image.set_sform(*source.get_sform(coded=True))
        image.header.set_slope_inter(source.dataobj.slope, source.dataobj.inter)
        image.header.set_xyzt_units(source.header.get_xyzt_units()[0].replace("unknown", "mm"), "sec")
    return bytes(image.to_bytes())
