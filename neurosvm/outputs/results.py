"""The directory of one analysis. Its results are saved first, and its report is added afterwards."""

import hashlib
import shutil
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Any

from neurosvm.analysis.results import AnalysisResults
from neurosvm.analysis.trained_model import build_trained_models
from neurosvm.dataset.study import Study
from neurosvm.io.directories import atomic_directory
from neurosvm.io.files import compute_file_digest, format_json, read_json_record, write_file, write_records
from neurosvm.matrix import FeatureMatrix
from neurosvm.outputs import tables
from neurosvm.outputs.contrast_tables import write_univariate_tables
from neurosvm.outputs.deviations import write_deviations
from neurosvm.outputs.ownership import copy_edited_files, list_analysis_files, reject_overwrite
from neurosvm.outputs.recipe import format_recipe
from neurosvm.outputs.saved_model import save_model
from neurosvm.outputs.statmaps import write_statmaps
from neurosvm.outputs.summary import serialise_summary

PENDING_RESULTS = ".results.npz"  # kept until the report is drawn
_MODEL_COLUMNS = ("balanced_accuracy", "sensitivity", "specificity", "auc", "accuracy", "r", "r2", "mae", "p_value")


class AnalysisState(Enum):
    """The completion state of an analysis."""

    OUTDATED = auto()
    REPORT_PENDING = auto()
    COMPLETE = auto()


def read_summary(directory: Path) -> dict[str, Any]:
    """Read the summary.json of `directory`; empty if it is missing or damaged."""
    return read_json_record(directory / "summary.json") or {}


def get_analysis_state(directory: Path, fingerprint: str) -> AnalysisState:
    """Return the completion state, in `directory`, of the analysis with this `fingerprint`."""
    summary = read_summary(directory)
    if summary.get("fingerprint") != fingerprint:
        return AnalysisState.OUTDATED
    missing = [name for name in summary["files"] if not (directory / name).exists()]
    if PENDING_RESULTS in summary["files"] and all(
        name.startswith("figures/") or name.endswith(".html") for name in missing
    ):
        return AnalysisState.REPORT_PENDING
    return AnalysisState.OUTDATED if missing else AnalysisState.COMPLETE


def save_results(
    directory: Path, study: Study, results: AnalysisResults, data: FeatureMatrix, archive_path: Path
) -> None:
    """Replace the analysis in `directory` atomically, with everything but the report.

    Parameters
    ----------
    directory : Path
        Files in it that neurosvm did not write are kept.
    study : Study
        The analysed study.
    results : AnalysisResults
        The results of the analysis.
    data : FeatureMatrix of shape (samples, features)
        The training data of the models.
    archive_path : Path
        An archive of `results`. It is copied, so that a failed report can be drawn again.
    """
    reject_overwrite(_list_foreign_files(directory, ["report.html"]))
    with atomic_directory(directory, list_analysis_files) as partial:
        summary = serialise_summary(study, results)
        write_univariate_tables(partial, study, results)
        _write_model_tables(partial, study, results, summary["models"])
        write_records(partial / "participants.tsv", tables.build_participant_rows(study))
        if results.space:
            write_statmaps(partial, study, results)
        if results.deviations:
            write_deviations(partial, results.deviations, results.space)
        for trained in build_trained_models(study, results, data):
            save_model(partial / "models" / trained.name, trained)
        write_file(partial / "recipe.toml", format_recipe(study.recipe))

        names = sorted(path.relative_to(partial).as_posix() for path in partial.rglob("*") if path.is_file())
        summary["files"] = [*names, PENDING_RESULTS]
        summary["file_digests"] = {name: compute_file_digest(partial / name) for name in names}
        shutil.copyfile(archive_path, partial / PENDING_RESULTS)
        write_file(partial / "summary.json", format_json(summary))
        copy_edited_files(directory, partial)


def save_report(directory: Path, page: str, figures: Mapping[str, bytes], other_pages: Mapping[str, bytes]) -> Path:
    """Add the report to the results of `save_results`.

    Parameters
    ----------
    directory : Path
        The analysis's directory.
    page : str
        The content of report.html.
    figures : mapping of str to bytes
        By file name in figures/.
    other_pages : mapping of str to bytes
        By path in `directory`.

    Returns
    -------
    Path
        Of report.html.
    """
    contents = {f"figures/{name}": content for name, content in figures.items()}
    contents |= {**other_pages, "report.html": page.encode()}
    reject_overwrite(_list_foreign_files(directory, list(contents)))
    summary = read_summary(directory)
    # The files are listed before they are written, so that none is treated as a user file after a crash.
    summary["files"] = sorted({*summary["files"], *contents})
    write_file(directory / "summary.json", format_json(summary))
    for name, content in contents.items():
        write_file(directory / name, content)
        summary["file_digests"][name] = hashlib.sha256(content).hexdigest()
    (directory / PENDING_RESULTS).unlink(missing_ok=True)
    summary["files"] = [name for name in summary["files"] if name != PENDING_RESULTS]
    write_file(directory / "summary.json", format_json(summary))
    return directory / "report.html"


def _list_foreign_files(directory: Path, names: list[str]) -> list[Path]:
    owned = list_analysis_files(directory)
    return [directory / name for name in names if name not in owned]


def _write_model_tables(directory: Path, study: Study, results: AnalysisResults, scores: Mapping[str, Any]) -> None:
    ids = study.cohort.model_cohort.ids
    target = study.cohort.model_cohort.design.target
    truth = [target.levels[code] for code in target.values] if target.levels else target.values.tolist()
    rows: dict[str, tables.Rows] = defaultdict(list, regions=tables.build_model_region_rows(study, results))
    for model in results.models:
        model_scores = {name: scores[model.name][name] for name in _MODEL_COLUMNS if name in scores[model.name]}
        outputs = model.evaluation.outputs
        rows["models"].append({"model": model.name} | model_scores)
        rows["predictions"] += tables.build_prediction_rows(
            model.name, ids, truth, model.spec.task, outputs, model.gaps
        )
        rows["support_vectors"] += tables.build_support_rows(model, ids)
        rows["hyperplane"] += tables.build_hyperplane_rows(model, study.features)
        rows["choices"] += tables.build_choice_rows(model)
    for name, table_rows in rows.items():
        if table_rows:
            write_records(directory / f"{name}.tsv", table_rows)
