"""`predict`: apply a saved model to raw scans, derivatives, maps or a table."""

import shlex
import tempfile
from pathlib import Path
from typing import Any

from neurosvm import METHOD_VERSION
from neurosvm._utils.threads import limit_threads
from neurosvm._utils.typing import Array
from neurosvm.analysis.prediction import predict_samples, score_samples
from neurosvm.analysis.trained_model import TrainedNormativeModel, TrainingRecord
from neurosvm.dataset.bids import find_sessions
from neurosvm.dataset.prediction_input import (
    PredictionData,
    PredictionInput,
    build_session_samples,
    join_preprocessed,
    list_sessions,
    load_prediction_data,
    read_prepared_input,
)
from neurosvm.errors import InputError, reject_unused_options
from neurosvm.io.files import write_file
from neurosvm.outputs.derivatives import find_common_method, is_derivatives_directory, read_derivatives
from neurosvm.outputs.deviations import write_deviations
from neurosvm.outputs.directory import check_output_directory
from neurosvm.outputs.predicted_deviations import check_deviation_output, save_deviations
from neurosvm.outputs.predictions import check_prediction_output, save_predictions
from neurosvm.outputs.saved_model import load_model
from neurosvm.report.prediction import render_prediction_report
from neurosvm.settings import Resources, Scans, check_fwhm
from neurosvm.workflows.budget import check_prediction_memory
from neurosvm.workflows.participant import preprocess_sessions


def run_predict(
    model_dir: Path,
    source: Path,
    output_dir: Path,
    *,
    images: str | None = None,
    participants: Path | None = None,
    fwhm: float | None = None,
    scans: Scans | None = None,
    resources: Resources | None = None,
) -> dict[str, Any]:
    """Apply a saved model to new data.

    Parameters
    ----------
    model_dir : Path
        Such as OUTPUT_DIR/group/NAME/models/whole-brain.
    source : Path
        A BIDS directory, a directory of derivatives, a table, or a map (with `*` for several).
    output_dir : Path
        The directory for predictions.tsv, summary.json, report.html and the derivatives of raw scans.
    images : str, optional
        The pattern of each row's map, with a table as `source`.
    participants : Path, optional
        A table of covariates and targets.
    fwhm : float, optional
        The smoothing in mm, in place of the training's, for maps that are smoothed already.
    scans : Scans, optional
        Which sessions of a directory to use; all by default.
    resources : Resources, optional
        The cores and the work directory.

    Returns
    -------
    dict
        The content of summary.json.
    """
    model_dir, source, output_dir = Path(model_dir), Path(source), Path(output_dir)
    participants = Path(participants) if participants else None
    model = load_model(model_dir)
    scans = scans or Scans()
    resources = resources or Resources()
    reject_unused_options({"task": resources.task}, "`group` and `analyze`")
    is_raw = source.is_dir() and not is_derivatives_directory(source)
    check_output_directory(output_dir, source if is_raw else None, resources.work_dir)
    if isinstance(model, TrainedNormativeModel):
        check_deviation_output(output_dir)
    else:
        check_prediction_output(output_dir, [source, participants] if participants else [source])
    _check_options(model, source, images, fwhm, scans)

    if is_raw:
        _check_current_method(model, model_dir)
        prediction_input = _read_raw_scans(model, source.absolute(), output_dir, participants, scans, resources)
    elif source.is_dir():
        prediction_input = _read_derivatives(model, source.absolute(), participants, scans)
    else:
        with limit_threads(resources.nprocs):
            prediction_input = read_prepared_input(model.inputs, source, images, participants, fwhm)
    _check_map_method(model, prediction_input)
    if model.inputs.space:
        check_prediction_memory(len(prediction_input.maps[0]), int(model.inputs.space.masks.sum()), resources)
    with limit_threads(resources.nprocs):
        samples = load_prediction_data(model.inputs, prediction_input, source, fwhm)
        if isinstance(model, TrainedNormativeModel):
            unsmoothed = (
                load_prediction_data(model.inputs, prediction_input, source, 0) if model.inputs.space else samples
            )
            return _write_deviations(model, samples, unsmoothed.data, output_dir)
        results = predict_samples(model, samples)
    summary = save_predictions(output_dir, results)
    write_file(output_dir / "report.html", render_prediction_report(results))
    return summary


def _write_deviations(
    model: TrainedNormativeModel, samples: PredictionData, unsmoothed: Array, output_dir: Path
) -> dict[str, Any]:
    from neurosvm.report.deviations import render_deviation_report, render_sample_pages  # imports Matplotlib

    deviations, warnings = score_samples(model, samples, unsmoothed)
    unscored = [(name, reason) for name, reason in zip(samples.ids, deviations.reasons, strict=True) if reason]
    excluded = [*samples.excluded, *unscored]
    space = model.inputs.space
    pages = render_sample_pages(deviations, space)
    pages["report.html"] = render_deviation_report(deviations, excluded, warnings).encode()
    output_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=output_dir) as partial:
        write_deviations(Path(partial), deviations, space)
        for name, page in pages.items():
            write_file(Path(partial, name), page)
        return save_deviations(output_dir, Path(partial), deviations, excluded, warnings)


def _check_options(model: TrainingRecord, source: Path, images: str | None, fwhm: float | None, scans: Scans) -> None:
    check_fwhm(fwhm)
    reject_unused_options({"longitudinal": scans.longitudinal}, "`participant` and `group`")
    if source.is_dir() or model.inputs.space is None:
        map_options = {"images": images, "fwhm": fwhm is not None}
        reject_unused_options(map_options, "a model of maps, with a table or maps as input")
    if not source.is_dir():
        reject_unused_options(vars(scans), "a directory as input")
    elif model.scan_method_version is None:
        raise InputError("this model was trained on externally prepared data: give a table or maps, not a directory")


def _check_current_method(model: TrainingRecord, model_dir: Path) -> None:
    if model.scan_method_version == METHOD_VERSION:
        return
    recipe = model_dir.absolute().parent.parent / "recipe.toml"
    options = ["--config", str(recipe)] if recipe.is_file() else ["--target", model.inputs.target]
    raise InputError(
        f"this model was trained on maps of preprocessing method {model.scan_method_version}, and raw scans now give "
        f"method {METHOD_VERSION}. Train it again with `neurosvm BIDS_DIR OUTPUT_DIR group {shlex.join(options)}`, "
        f"or give a directory of derivatives of method {model.scan_method_version}"
    )


def _check_map_method(model: TrainingRecord, prediction_input: PredictionInput) -> None:
    paths = [path for maps in prediction_input.maps for path in maps.paths]
    method_version = find_common_method(paths)
    if model.map_method_version and method_version not in (None, model.map_method_version):
        raise InputError(
            f"this model was trained on maps of preprocessing method {model.map_method_version}, and {paths[0]} is "
            f"of method {method_version}; train it again, or give maps of method {model.map_method_version}"
        )


def _read_raw_scans(
    model: TrainingRecord,
    bids_dir: Path,
    output_dir: Path,
    participants: Path | None,
    scans: Scans,
    resources: Resources,
) -> PredictionInput:
    sessions = find_sessions(bids_dir, scans)
    samples = build_session_samples(model.inputs, bids_dir, participants, sessions)
    required_sessions = list_sessions(samples, sessions)
    preprocessed = preprocess_sessions(bids_dir, scans, required_sessions, output_dir, resources, any_method=False)
    return join_preprocessed(model.inputs, samples, sessions, preprocessed)


def _read_derivatives(
    model: TrainingRecord, directory: Path, participants: Path | None, scans: Scans
) -> PredictionInput:
    preprocessed = read_derivatives(directory, scans)
    sessions = list(preprocessed)
    samples = build_session_samples(model.inputs, directory, participants, sessions)
    return join_preprocessed(model.inputs, samples, sessions, preprocessed)
