"""Convert a directory of DICOM files with dcm2niix, and choose its T1-weighted series."""

import importlib.util
import json
import os
import re
import subprocess
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from neurosvm.errors import ScanError
from neurosvm.importing.scans import T1_NAME, Scan, find_other_kind
from neurosvm.importing.sources import Skipped, Source

# Free text, dates, identifiers and places are left out: any of them can name the patient.
_NUMERIC_FIELDS = (
    "MagneticFieldStrength",
    "EchoTime",
    "RepetitionTime",
    "InversionTime",
    "FlipAngle",
    "SliceThickness",
    "PixelBandwidth",
)
_TEXT_FIELDS = ("Modality", "Manufacturer", "ManufacturersModelName", "MRAcquisitionType")
_READ_FIELDS = (
    "PatientID",
    "PatientName",
    "PatientBirthDate",
    "SeriesNumber",
    "SeriesDescription",
    "ContrastBolusAgent",
)
_NO_AGENT = ("", "no", "none", "n/a", "0")
_MIN_EXTENT_MM = 100
_MAX_VOXEL_MM = 8
_MAX_ECHO_SECONDS = 0.03
_MIN_NAME_LENGTH = 3
_MIN_RECORD_DIGITS = 6


@dataclass(frozen=True, eq=False)
class _Series:
    """The converted image `path`, its `header` fields from dcm2niix, its `shape` and its voxel `spacing` in mm."""

    path: Path
    header: dict[str, Any]
    shape: tuple[int, ...]
    spacing: tuple[float, ...]

    @property
    def description(self) -> str:
        return str(self.header.get("SeriesDescription") or self.header.get("ProtocolName") or "")

    @property
    def image_type(self) -> set[str]:
        return set(self.header.get("ImageType", ()))

    @property
    def protocol(self) -> tuple[Any, ...]:
        """Equal for repeats of one acquisition."""
        times = (self.header.get(name) for name in _NUMERIC_FIELDS)
        return (self.shape, self.spacing, self.description, frozenset(self.image_type), *times)


def _require_converter() -> None:
    """Raise `ScanError` unless the extra for DICOM is installed."""
    if not all(map(importlib.util.find_spec, ("dcm2niix", "pydicom"))):
        raise ScanError(
            "it holds no T1-weighted NIfTI file, and DICOM files need the extra [dicom]: pip install dcm2niix pydicom"
        )


def convert_directory(source: Source, directory: Path, skipped: Skipped, *, has_pattern: bool) -> list[Scan]:
    """Convert one session.

    Parameters
    ----------
    source : Source
    directory : Path
        A new private directory for the converted files, which hold the patient's identity.
    skipped : list of (str, str)
        Receives each series that is not chosen, and why.
    has_pattern : bool
        Whether the user asked for the labels of `source`. Otherwise they may not identify the patient.

    Returns
    -------
    list of Scan
        The T1-weighted series with the smallest voxels, and its repeats.

    Raises
    ------
    ScanError
        If there is none, or the files are of several patients or visits.
    """
    _require_converter()
    headers = _read_series_headers(source.path)
    if not headers:
        raise ScanError("it holds no T1-weighted NIfTI file and no DICOM image")
    series = _run_converter(source.path, directory, headers)
    for uid in sorted(headers.keys() - {item.header.get("SeriesInstanceUID") for item in series}):
        skipped.append((_name_series(source, headers[uid]), "dcm2niix could not convert it; slices may be missing"))
    if len({(header["PatientID"], header["PatientName"]) for header in headers.values()}) > 1:
        raise ScanError("it holds several patients; give a directory for each, and their names with `pattern`")
    if not has_pattern and any(_reveals_identity(source.subject, header) for header in headers.values()):
        raise ScanError("its name is the patient's name, birth date or hospital ID, and would be the label; rename it")
    reasons = {item: _explain_rejection(item) for item in series}
    candidates = [item for item in series if not reasons[item]]
    # Vendors save one acquisition again with their intensity and distortion corrections.
    candidates.sort(
        key=lambda item: (
            round(float(np.prod(item.spacing)), 2),
            "DERIVED" in item.image_type,
            "ND" in item.image_type,
            "NORM" not in item.image_type,
        )
    )
    repeats: dict[Any, _Series] = {}
    for item in candidates:
        if item.protocol != candidates[0].protocol:
            reasons[item] = (
                f"series {candidates[0].header.get('SeriesNumber')} is preferred, by its voxel size or its corrections"
            )
        elif repeats.setdefault(item.header.get("AcquisitionTime", item.path), item) is not item:
            reasons[item] = "it is a copy of another series"
    skipped += [(_name_series(source, item.header), reason) for item, reason in reasons.items() if reason]
    if not candidates:
        raise ScanError("none of its series is a usable T1-weighted scan; each is listed as skipped")
    if len({item.header.get("StudyInstanceUID") for item in candidates}) > 1:
        raise ScanError(
            "it has T1-weighted series of several visits; give a directory for each, and {session} in `pattern`"
        )
    return [
        Scan(_name_series(source, item.header), item.path, _build_sidecar(item.header)) for item in repeats.values()
    ]


def _name_series(source: Source, header: dict[str, Any]) -> str:
    return f"{source.name}, series {header.get('SeriesNumber')} '{header.get('SeriesDescription', '')}'"


def _read_series_headers(directory: Path) -> dict[str, dict[str, str]]:
    """Read, by series UID, the fields that dcm2niix omits, and those of the series that it cannot convert."""
    import pydicom

    headers = {}
    for path in sorted(Path(parent, name) for parent, _, names in os.walk(directory) for name in names):
        with warnings.catch_warnings(action="ignore"), suppress(pydicom.errors.InvalidDicomError, EOFError, OSError):
            tags = ["SeriesInstanceUID", "Rows", *_READ_FIELDS]
            dataset = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=tags)
            if "Rows" in dataset:
                headers[str(dataset.get("SeriesInstanceUID"))] = {
                    name: str(dataset.get(name) or "") for name in _READ_FIELDS
                }
    return headers


def _run_converter(source: Path, directory: Path, headers: dict[str, dict[str, str]]) -> list[_Series]:
    import dcm2niix

    directory.mkdir()
    options = ["-g", "i", "-b", "y", "-ba", "n", "-z", "n", "-d", "9", "-f", "%s", "-o", str(directory)]
    subprocess.run([dcm2niix.bin, *options, source], capture_output=True, check=False)  # fails if any one series does
    series = []
    for path in directory.glob("*.nii"):
        if path.with_suffix(".json").exists():
            header = json.loads(path.with_suffix(".json").read_text(errors="replace"), strict=False)
            image: Any = nib.load(path)
            spacing = tuple(np.round(image.header.get_zooms()[:3], 3).tolist())
            series.append(
                _Series(path, headers.get(header.get("SeriesInstanceUID"), {}) | header, image.shape, spacing)
            )
    return sorted(series, key=lambda item: (int(item.header.get("SeriesNumber") or 0), item.path))


def _explain_rejection(series: _Series) -> str | None:
    header = series.header
    extent_mm = min(count * size for count, size in zip((*series.shape, 1), series.spacing, strict=False))
    if header.get("Modality") != "MR":
        return "it is not an MR image"
    other_kind = find_other_kind(series.description)
    if other_kind:
        return other_kind
    if header.get("ContrastBolusAgent", "").casefold() not in _NO_AGENT:
        return "it is contrast-enhanced"
    if len(series.shape) > 3 or {"PHASE", "P", "IMAGINARY"} & series.image_type:
        return "it is not a single magnitude volume"
    if extent_mm < _MIN_EXTENT_MM or max(series.spacing) > _MAX_VOXEL_MM:
        return f"it spans {extent_mm:.0f} mm, in voxels of up to {max(series.spacing):g} mm"
    if any(series.path.parent.glob(f"{series.path.stem}_Eq*")):  # dcm2niix's interpolation over the gaps
        return "its slices are unevenly spaced, so some are probably missing"
    if header.get("EchoTime", 0) > _MAX_ECHO_SECONDS or not (
        T1_NAME.search(series.description) or _has_t1_timing(header)
    ):
        return "it is not T1-weighted"
    return None


def _has_t1_timing(header: dict[str, Any]) -> bool:
    """Recognise an inversion-prepared or spoiled gradient echo, or a spin echo with a short repetition time."""
    repetition_seconds = header.get("RepetitionTime", np.inf)
    if header.get("EchoTime", np.inf) > 0.02:
        return False
    if "SE" in header.get("ScanningSequence", "") and repetition_seconds < 0.9:
        return True
    is_spoiled = (
        header.get("MRAcquisitionType") == "3D" and repetition_seconds < 0.04 and 7 <= header.get("FlipAngle", 0) <= 35
    )
    return bool(0.3 <= header.get("InversionTime", 0) <= 1.5 or is_spoiled)


def _reveals_identity(label: str, header: dict[str, Any]) -> bool:
    """A study's code, such as P017, is often entered as the name and the ID; it identifies nobody."""
    name = str(header.get("PatientName", ""))
    words = (
        [] if re.search(r"\d", name) else [word for word in re.split(r"[\W_]+", name) if len(word) >= _MIN_NAME_LENGTH]
    )
    numbers = [re.sub(r"\D", "", str(header.get(field, ""))) for field in ("PatientID", "PatientBirthDate")]
    parts = [*words, *(number for number in numbers if len(number) >= _MIN_RECORD_DIGITS)]
    return any(part.casefold() in label.casefold() for part in parts)


def _build_sidecar(header: dict[str, Any]) -> dict[str, Any]:
    numbers = {name: header[name] for name in _NUMERIC_FIELDS if isinstance(header.get(name), int | float)}
    return {name: header[name] for name in _TEXT_FIELDS if name in header} | numbers
