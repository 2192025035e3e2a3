"""`group` and `analyze`: validate the inputs, run the pending steps, and save the analysis."""

import hashlib
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from neurosvm import __version__
from neurosvm._utils.threads import limit_threads
from neurosvm._utils.workspace import Workspace, use_workspace
from neurosvm.analysis.results import get_feature_regions
from neurosvm.dataset.bids_study import BidsPlan, complete_bids_study, plan_bids_study
from neurosvm.dataset.prepared import load_prepared_study
from neurosvm.dataset.study import Study
from neurosvm.errors import InputError, reject_unused_options
from neurosvm.io.files import compute_file_digest, format_json, read_json_record, write_file
from neurosvm.learn.models import check_models
from neurosvm.learn.normative.scoring import check_design
from neurosvm.outputs.derivatives import find_common_method
from neurosvm.outputs.directory import check_output_directory, get_cache_path
from neurosvm.outputs.ownership import list_analysis_files
from neurosvm.outputs.recipe import build_recipe
from neurosvm.outputs.results import AnalysisState, get_analysis_state, read_summary
from neurosvm.settings import Analysis, Prepared, Resources, Scans
from neurosvm.workflows.execution import check_replaceable, check_resources, get_analysis_directory, run_study
from neurosvm.workflows.participant import check_longitudinal, preprocess_sessions

logger = logging.getLogger(__name__)

_MIN_REMEMBERED_BYTES = 2**20  # of a table that takes longer to parse than to hash


def run_group(
    bids_dir: Path, output_dir: Path, analysis: Analysis, scans: Scans | None = None, resources: Resources | None = None
) -> dict[str, Any]:
    """Run an analysis from raw scans to the report.

    Parameters
    ----------
    bids_dir : Path
        The raw scans, with participants.tsv.
    output_dir : Path
        The directory for the derivatives, and for the analysis under group/NAME.
    analysis : Analysis
        The design, the test and the models.
    scans : Scans, optional
        Which scans to use; all by default.
    resources : Resources, optional
        The cores, the memory and the work directory.

    Returns
    -------
    dict
        The content of summary.json; empty with `task`.
    """
    bids_dir, output_dir = Path(bids_dir), Path(output_dir)
    analysis, scans = share_longitudinal(analysis, scans or Scans())
    resources = resources or Resources()
    plan = plan_group(bids_dir, output_dir, analysis, scans, resources.work_dir)
    check_resources(plan.study, output_dir, resources)
    preprocessed = preprocess_sessions(bids_dir, scans, plan.required_sessions, output_dir, resources)
    study = replace(
        complete_bids_study(plan, preprocessed),
        command=(str(bids_dir.absolute()), "OUTPUT_DIR", "group"),
        recipe=build_recipe(analysis, scans),
    )
    return run_study(study, output_dir, resources)


def run_analyze(
    table: Path | pd.DataFrame,
    output_dir: Path,
    analysis: Analysis,
    prepared: Prepared | None = None,
    resources: Resources | None = None,
) -> dict[str, Any]:
    """Run an analysis on externally computed maps or features.

    Parameters
    ----------
    table : Path or DataFrame
        One row for each sample. A DataFrame is saved in sourcedata/ of `output_dir`, so that the recipe can repeat it.
    output_dir : Path
        The analysis is written to its group/NAME.
    analysis : Analysis
        The design, the test and the models.
    prepared : Prepared, optional
        The maps or the feature columns; by default the table's numeric columns.
    resources : Resources, optional
        The cores, the memory and the work directory.

    Returns
    -------
    dict
        The content of summary.json; empty with `task`.
    """
    prepared = prepared or Prepared()
    resources = resources or Resources()
    output_dir = Path(output_dir)
    check_output_directory(output_dir, work_dir=resources.work_dir)
    table = _save_frame(table, output_dir) if isinstance(table, pd.DataFrame) else Path(table)
    reject_unused_options({"no_preprocessing": resources.no_preprocessing}, "raw scans")
    directory = get_analysis_directory(output_dir, analysis)
    record_path = get_cache_path(output_dir) / f"table-{directory.name}.json"
    inputs = _describe_table_inputs(table, prepared, analysis)
    record = read_json_record(record_path) or {}
    if (
        inputs
        and record.get("inputs") == inputs
        and get_analysis_state(directory, record["fingerprint"]) is AnalysisState.COMPLETE
    ):
        logger.info("The analysis is up to date")
        return {} if resources.task else read_summary(directory)
    check_size = partial(check_resources, output_dir=output_dir, resources=resources)
    with limit_threads(resources.nprocs), use_workspace(Workspace(cache_directory=get_cache_path(output_dir))):
        study = load_prepared_study(table.absolute(), prepared, analysis, check_size)
    map_paths = [path for maps in study.maps for path in maps.paths]
    study = replace(
        study,
        method_version=find_common_method(map_paths),
        command=("analyze", str(table.absolute()), "OUTPUT_DIR"),
        recipe=build_recipe(analysis, prepared) | study.recipe,
    )
    _check_study(study, output_dir, [table, *map_paths])
    check_size(study)
    summary = run_study(study, output_dir, resources)
    if inputs and summary:
        write_file(record_path, format_json({"inputs": inputs, "fingerprint": summary["fingerprint"]}))
    return summary


def share_longitudinal(analysis: Analysis, scans: Scans) -> tuple[Analysis, Scans]:
    """Set `longitudinal` in both `analysis` and `scans` if either has it."""
    longitudinal = analysis.longitudinal or scans.longitudinal
    return replace(analysis, longitudinal=longitudinal), replace(scans, longitudinal=longitudinal)


def plan_group(bids_dir: Path, output_dir: Path, analysis: Analysis, scans: Scans, work_dir: Path | None) -> BidsPlan:
    """Run every check of `run_group`, whose parameters these are, that needs no scan to be read."""
    analysis, scans = share_longitudinal(analysis, scans)
    plan = plan_bids_study(bids_dir.absolute(), analysis, scans)
    check_longitudinal(scans, plan.required_sessions)
    check_output_directory(output_dir, bids_dir, work_dir)
    _check_study(plan.study, output_dir, [plan.table_path])
    return plan


def _save_frame(frame: pd.DataFrame, output_dir: Path) -> Path:
    text = frame.to_csv(sep="\t", na_rep="n/a", index=any(frame.index.names))
    path = output_dir / "sourcedata" / f"table-{hashlib.sha256(text.encode()).hexdigest()[:12]}.tsv"
    write_file(path, text)
    return path


def _describe_table_inputs(table: Path, prepared: Prepared, analysis: Analysis) -> str | None:
    """Describe all that determines the analysis of a large table of features; None for any other analysis."""
    paths = [table, *filter(None, [analysis.participants])]
    if prepared.images or not all(map(Path.is_file, paths)) or table.stat().st_size < _MIN_REMEMBERED_BYTES:
        return None
    if any(map(callable, analysis.kernel)):
        return None
    return repr((__version__, analysis, prepared, [(path.name, compute_file_digest(path)) for path in paths]))


def _check_study(study: Study, output_dir: Path, input_paths: list[Path]) -> None:
    analysis = study.analysis
    directory = get_analysis_directory(output_dir, analysis)
    replaced = {directory.resolve() / name for name in list_analysis_files(directory)}
    option_paths = filter(None, [analysis.participants, analysis.mask, Path(analysis.atlas), analysis.atlas_names])
    for path in [*input_paths, *option_paths] if replaced else []:
        if path.resolve() in replaced:
            raise InputError(
                f"{path} is an output of {directory}, which this analysis would replace; give another `name`"
            )
    check_replaceable(study, directory)
    if study.cohort.normative:
        check_design(study.cohort.normative)
    if analysis.has_models:
        check_models(
            analysis, study.cohort.model_cohort.design, get_feature_regions(study, study.space).indices, study.space
        )
