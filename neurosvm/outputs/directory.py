"""The output directory as a whole: whether it may be written to, and its BIDS description."""

from pathlib import Path

from neurosvm import __version__
from neurosvm.errors import InputError
from neurosvm.io.files import format_json, read_json_record, write_file

# Outputs for which BIDS has no rule.
_BIDSIGNORE_PATTERNS = (
    b"/group /jobs /quality.tsv /volumes.tsv /predictions.tsv /summary.json *.html *_preprocessing.json *_xfm.* "
    b"/volumes_longitudinal.tsv *_longitudinal.json /deviations /deviations.tsv /deviation_summary.tsv"
).split()


def check_output_directory(output_dir: Path, bids_dir: Path | None = None, work_dir: Path | None = None) -> None:
    """Check that the output and work directories may be written to.

    Parameters
    ----------
    output_dir : Path
        It may not hold another data set.
    bids_dir : Path, optional
        The input. Neither directory may lie in it, except under its derivatives/.
    work_dir : Path, optional
        The directory for intermediate files.
    """
    _check_location(output_dir, "output", bids_dir)
    if work_dir:
        _check_location(work_dir, "work", bids_dir)
    description = output_dir / "dataset_description.json"
    if description.exists() and "neurosvm" not in str((read_json_record(description) or {}).get("GeneratedBy")):
        raise InputError(f"the output directory {output_dir} holds another data set (see its {description.name})")


def get_cache_path(output_dir: Path) -> Path:
    """Return the directory in `output_dir` for what later runs reuse. It may be deleted between runs."""
    return output_dir.absolute() / ".cache"


def write_dataset_description(output_dir: Path) -> None:
    """Write dataset_description.json into `output_dir`, and add neurosvm's patterns to its .bidsignore."""
    description = {
        "Name": "neurosvm derivatives",
        "BIDSVersion": "1.9.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "neurosvm", "Version": __version__}],
    }
    write_file(output_dir / "dataset_description.json", format_json(description))
    ignore_file = output_dir / ".bidsignore"
    lines = ignore_file.read_bytes().splitlines() if ignore_file.exists() else []
    missing = [pattern for pattern in _BIDSIGNORE_PATTERNS if pattern not in lines]
    if missing:
        write_file(ignore_file, b"\n".join([*lines, *missing, b""]))


def _check_location(directory: Path, role: str, bids_dir: Path | None) -> None:
    if bids_dir and directory.resolve().is_relative_to(bids_dir.resolve()):
        parts = directory.resolve().relative_to(bids_dir.resolve()).parts
        if len(parts) < 2 or parts[0] != "derivatives":
            raise InputError(
                f"the {role} directory {directory} is {'inside ' if parts else ''}the input directory, which is never "
                f"written to; choose one outside it, or {bids_dir / 'derivatives' / 'neurosvm'}"
            )
    if directory.exists() and not directory.is_dir():
        raise InputError(f"the {role} directory {directory} is a file")
