"""The files that `predict` writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from neurosvm import __version__
from neurosvm.analysis.prediction import PredictionResults
from neurosvm.io.files import format_json, read_json_record, write_file, write_records
from neurosvm.outputs.ownership import is_neurosvm_page, read_header, reject_analysis_directory, reject_overwrite
from neurosvm.outputs.summary import serialise_case_and_control, serialise_exclusions, serialise_performance
from neurosvm.outputs.tables import Rows, build_prediction_rows

_FIRST_COLUMNS = ["participant_id", "model", "true", "predicted"]
_OTHER_COLUMN_PREFIXES = ("decision", "probability", "predicted_", "gap", "in_training", "session_id", "reason")


def check_prediction_output(output_dir: Path, inputs: Sequence[Path]) -> None:
    """Check that only the files of an earlier `predict` would be replaced.

    Parameters
    ----------
    output_dir : Path
        The output directory of `predict`.
    inputs : sequence of Path
        The input paths, which must not be overwritten either.

    Raises
    ------
    InputError
        Naming a file that would be lost.
    """
    reject_analysis_directory(output_dir)
    summary = read_json_record(output_dir / "summary.json") or {}
    header = read_header(output_dir / "predictions.tsv")
    has_expected_header = (
        header[: len(_FIRST_COLUMNS)] == _FIRST_COLUMNS
        and "in_training" in header
        and all(name.startswith(_OTHER_COLUMN_PREFIXES) for name in header[len(_FIRST_COLUMNS) :])
    )
    is_input = (output_dir / "predictions.tsv").resolve() in [path.resolve() for path in inputs]
    is_replaceable = {
        "predictions.tsv": has_expected_header and not is_input,
        "report.html": is_neurosvm_page(output_dir / "report.html", title="Predictions of "),
        "summary.json": {"in_training", "models", "versions"} <= summary.keys(),
    }
    reject_overwrite(output_dir / name for name, replaceable in is_replaceable.items() if not replaceable)


def save_predictions(output_dir: Path, results: PredictionResults) -> dict[str, Any]:
    """Write predictions.tsv and summary.json of `results` into `output_dir`, and return the summary."""
    summary = serialise_predictions(results)
    write_records(output_dir / "predictions.tsv", build_new_sample_rows(results))
    write_file(output_dir / "summary.json", format_json(summary))
    return summary


def build_new_sample_rows(results: PredictionResults) -> Rows:
    """Build predictions.tsv from `results`. An outlier has a reason in place of its prediction."""
    samples = results.samples
    model = results.model
    rows = build_prediction_rows(
        model.name, samples.ids, samples.target_labels, model.model.task, results.outputs, results.gaps
    )
    not_in_training = "no" if results.can_recognise_training else "unknown"
    has_outliers = any(results.outlier_reasons)
    for index, (row, reason) in enumerate(zip(rows, results.outlier_reasons, strict=True)):
        if reason:
            row |= dict.fromkeys(row.keys() - {"participant_id", "model", "true"})
        row["in_training"] = "yes" if results.in_training[index] else not_in_training
        if samples.session_ids is not None:
            row["session_id"] = samples.session_ids[index]
        if has_outliers:
            row["reason"] = reason
    return rows


def serialise_predictions(results: PredictionResults) -> dict[str, Any]:
    """Serialise `results` as the content of summary.json."""
    model = results.model
    scores = serialise_performance(results.performance)
    if scores and not model.inputs.levels:
        scores["baseline"] = model.target_mean
    return {
        "n": results.outlier_reasons.count(None),
        "target": model.inputs.target,
        **serialise_case_and_control(model.inputs.levels),
        "in_training": [name for name, known in zip(results.samples.ids, results.in_training, strict=True) if known],
        "warnings": results.warnings,
        "excluded": serialise_exclusions(results.excluded),
        "models": {model.name: scores} if scores else {},
        "versions": {"neurosvm": __version__},
    }
