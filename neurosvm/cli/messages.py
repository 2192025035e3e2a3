"""Console output: the library's messages with parameters spelt as options, and the summary of a run."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neurosvm._utils.loggers import output_logger, package_logger
from neurosvm.cli.options import list_options

if TYPE_CHECKING:
    from neurosvm.importing import ImportReport

_ALPHA = 0.05
_SCORE_LABELS = {
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "r": "r",
    "r2": "R2",
    "mae": "MAE",
    "p_value": "p",
}


def spell_options(message: str) -> str:
    """Replace each `parameter_name` in a message with --parameter-name.

    Parameters
    ----------
    message : str
        A name in backticks that is not an option is kept.

    Returns
    -------
    str
    """
    return re.sub(r"`(\w+)`", lambda match: _get_flags().get(match[1], match[0]), message)


@cache
def _get_flags() -> dict[str, str]:
    return {option.name: option.flag for option in list_options()}


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name == output_logger.name:
            print(record.getMessage(), flush=True)
            return
        from tqdm import tqdm

        tqdm.write(spell_options(record.getMessage()), file=sys.stderr)


@contextmanager
def console_logging() -> Iterator[None]:
    """Print the library's log and progress bars on standard error, and `output_logger` on standard output."""
    handler = _ConsoleHandler()
    previous_level = package_logger.level
    package_logger.addHandler(handler)
    package_logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        package_logger.setLevel(previous_level)
        package_logger.removeHandler(handler)


def print_error(message: str) -> None:
    """Print an error on standard error.

    Parameters
    ----------
    message : str
        With parameters in backticks.
    """
    print(f"neurosvm: error: {spell_options(message)}", file=sys.stderr)


def print_import_report(report: "ImportReport", bids_dir: Path) -> None:
    """Print on standard output what the `report` of an import into `bids_dir` lists."""
    for name, path in report.imported:
        print(f"Imported {name} as {path.relative_to(bids_dir.absolute())}")
    for verb, entries in (("Skipped", report.skipped), ("Could not import", report.failed)):
        for name, reason in entries:
            print(f"{verb} {name}: {spell_options(reason)}")
    print(f"{len(report.imported)} imported, {len(report.skipped)} skipped, {len(report.failed)} failed.")
    if report.imported:
        print(
            f"Fill in {bids_dir / 'participants.tsv'}. The labels are from your file names, and faces are not removed."
        )


def print_summary(summary: dict[str, Any], report_directory: Path) -> None:
    """Print the main results of a run on standard output.

    Parameters
    ----------
    summary : dict
        The contents of summary.json.
    report_directory : Path
        The directory of report.html.
    """
    for name, model in summary["models"].items():
        scores = [f"{label} {model[key]:.3f}" for key, label in _SCORE_LABELS.items() if model.get(key) is not None]
        if not scores:
            scores = [f"accuracy {model['accuracy']:.3f} on {model['n']} of one group"]
        elif model["n"] != summary["n"]:
            scores.append(f"on {model['n']} held out")
        print(f"{name}: {', '.join(scores)}")
    tests = summary.get("vbm", {})
    if len(summary.get("contrasts", ())) > 1 or summary.get("settings", {}).get("formula"):
        contrasts = summary["contrasts"]
        tests = {f"{item['name']}, {tissue}": test for item in contrasts for tissue, test in item["tests"].items()}
    for name, test in tests.items():
        if (test["smallest_p"] or 0) >= _ALPHA:
            print(f"{name}: too few permutations for FWE at 0.05; {test['fdr_voxels']} of {test['voxels']} pass FDR")
            continue
        if test["fwe_clusters"] is not None:
            print(f"{name}: {test['fwe_clusters']} cluster(s) pass cluster-mass FWE at 0.05")
        if test["fwe_voxels"] is not None:
            print(f"{name}: {test['fwe_voxels']} of {test['voxels']} pass FWE at 0.05")
    if summary.get("normative", {}).get("scored"):
        normative = summary["normative"]
        print(f"normative: {normative['deviating']} of {normative['scored']} sample(s) deviate at FWE 0.05")
    for warning in summary.get("warnings", []):
        print(f"Note: {spell_options(warning)}")
    print(f"{summary['n']} included, {len(summary['excluded'])} excluded. Report: {report_directory / 'report.html'}")
