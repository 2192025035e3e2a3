"""The directory that `predict` writes with a normative model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from neurosvm import __version__
from neurosvm.analysis.deviations import Deviations
from neurosvm.io.files import compute_file_digest, format_json, read_json_record, write_file
from neurosvm.outputs.deviations import serialise_deviations
from neurosvm.outputs.ownership import reject_analysis_directory, reject_overwrite
from neurosvm.outputs.summary import serialise_exclusions

_DEVIATION_FILES = ("summary.json", "report.html", "deviations.tsv", "deviation_summary.tsv")


def check_deviation_output(output_dir: Path, names: Sequence[str] = ()) -> None:
    """Raise `InputError` if `predict` with a normative model would lose a file of `output_dir`.

    Parameters
    ----------
    output_dir : Path
    names : sequence of str
        The paths to write there, as far as they are known.
    """
    reject_analysis_directory(output_dir)
    unedited = _list_unedited_files(output_dir)
    reject_overwrite(output_dir / name for name in (*_DEVIATION_FILES, *names) if name not in unedited)


def save_deviations(
    output_dir: Path, partial: Path, deviations: Deviations, excluded: Sequence[tuple[str, str]], warnings: list[str]
) -> dict[str, Any]:
    """Replace the files of an earlier `predict` with a normative model.

    Parameters
    ----------
    output_dir : Path
    partial : Path
        A directory on the same file system, whose files are moved there.
    deviations : Deviations
    excluded : sequence of (str, str)
        The identifier and the reason of each sample without scores.
    warnings : list of str

    Returns
    -------
    dict
        The content of summary.json.
    """
    names = sorted(path.relative_to(partial).as_posix() for path in partial.rglob("*") if path.is_file())
    check_deviation_output(output_dir, names)
    summary = {
        "n": len(deviations.scored_rows),
        "warnings": warnings,
        "excluded": serialise_exclusions(excluded),
        "models": {},
        "normative": serialise_deviations(deviations),
        "versions": {"neurosvm": __version__},
        "file_digests": {name: compute_file_digest(partial / name) for name in names},
    }
    for name in _list_unedited_files(output_dir) - {"summary.json"}:
        (output_dir / name).unlink()
    write_file(output_dir / "summary.json", format_json(summary))
    for name in names:
        (output_dir / name).parent.mkdir(exist_ok=True)
        (partial / name).replace(output_dir / name)
    return summary


def _list_unedited_files(output_dir: Path) -> set[str]:
    """List the files of an earlier `save_deviations` that are as it wrote them."""
    summary = read_json_record(output_dir / "summary.json") or {}
    if "normative" not in summary:
        return set()
    digests = summary.get("file_digests", {})
    paths = [*map(output_dir.joinpath, _DEVIATION_FILES), *output_dir.glob("deviations/*")]
    files = {path.relative_to(output_dir).as_posix(): path for path in paths if path.is_file()}
    return {"summary.json", *(name for name, path in files.items() if digests.get(name) == compute_file_digest(path))}
