"""Run the pending steps of a validated study, within its budget, from its checkpoints."""

import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from neurosvm._utils.threads import limit_threads
from neurosvm._utils.workspace import Workspace, get_workspace, use_workspace
from neurosvm.analysis.results import AnalysisResults, fit_model, list_model_names
from neurosvm.analysis.univariate import run_univariate_tests
from neurosvm.dataset.matrix_cache import find_matrix
from neurosvm.dataset.study import Study
from neurosvm.dataset.study_data import build_matrix_key, open_study_data, store_maps
from neurosvm.errors import InputError
from neurosvm.io.archive import load_archive
from neurosvm.io.checkpoints import TaskComplete
from neurosvm.io.directories import recover_directory
from neurosvm.io.files import remove_partial_files
from neurosvm.io.locks import file_lock
from neurosvm.io.scratch import scratch_directory
from neurosvm.outputs.directory import get_cache_path, write_dataset_description
from neurosvm.outputs.ownership import list_analysis_files
from neurosvm.outputs.results import PENDING_RESULTS, AnalysisState, get_analysis_state, read_summary
from neurosvm.settings import Analysis, Resources
from neurosvm.workflows.budget import Budget, check_disk_space, plan_budget

logger = logging.getLogger(__name__)

_MAX_LOGGED_FEATURES = 80


def get_analysis_directory(output_dir: Path, analysis: Analysis) -> Path:
    """Return the directory of `analysis` in `output_dir`."""
    return output_dir.absolute() / "group" / analysis.directory_name


def check_replaceable(study: Study, directory: Path) -> None:
    """Raise `InputError` unless `study` may replace what `directory` holds."""
    summary = read_summary(directory)
    target = study.cohort.design.target.name
    if "fingerprint" not in summary:
        if any(directory.glob("*")):
            raise InputError(f"{directory} holds files that are not an analysis; give another `name`")
    elif study.analysis.name is None and summary["target"] != target:
        raise InputError(
            f"{directory} holds the analysis of '{summary['target'] or summary['formula']}', "
            f"which that of '{target}' would replace; give a `name`"
        )


def check_resources(study: Study, output_dir: Path, resources: Resources) -> Budget:
    """Return the budget of `study`, or raise `InputError` if `resources` or the disk of `output_dir` fall short."""
    budget = plan_budget(study, resources)
    cache = get_cache_path(output_dir)
    # Before preprocessing, the maps are not known.
    is_cached = bool(find_matrix(cache, build_matrix_key(study)) if study.maps else any(cache.glob("maps-*.npy")))
    check_disk_space(study, budget, output_dir, resources.work_dir or output_dir, is_cached=is_cached)
    return budget


def run_study(study: Study, output_dir: Path, resources: Resources) -> dict[str, Any]:
    """Run what is pending of `study` in `output_dir`. Return its summary; nothing for a `task` of `resources`."""
    logger.info("\n".join(study.cohort.describe()))
    if study.features:
        logger.info(f"  {len(study.features)} feature(s): {', '.join(study.features[:_MAX_LOGGED_FEATURES])}")
    directory = get_analysis_directory(output_dir, study.analysis)
    write_dataset_description(output_dir)
    if resources.task_share:
        _run_task(replace(study, fingerprint=study.compute_fingerprint()), output_dir, resources, *resources.task_share)
        return {}
    with file_lock(directory.with_name(f".{directory.name}.lock")) as is_locked:
        if is_locked:
            remove_partial_files(directory.parent, directory.name)
        recover_directory(directory, list_analysis_files)
        check_replaceable(study, directory)  # another job may have finished since the first check
        study = replace(study, fingerprint=study.compute_fingerprint())
        checkpoints = _get_checkpoint_directory(study, output_dir)
        for path in checkpoints.parent.glob("*") if is_locked else ():
            if path != checkpoints:
                shutil.rmtree(path, ignore_errors=True)
        state = get_analysis_state(directory, study.fingerprint)
        if state is AnalysisState.COMPLETE:
            logger.info("The analysis is up to date")
        elif state is AnalysisState.REPORT_PENDING:
            logger.info("The results are up to date; drawing the report")
            _redraw_report(study, directory, resources)
        else:
            _run_workflow(study, output_dir, resources)
        _remove_checkpoints(checkpoints)
        return read_summary(directory)


def _get_checkpoint_directory(study: Study, output_dir: Path) -> Path:
    directory = get_analysis_directory(output_dir, study.analysis)
    return directory.with_name(f".{directory.name}.checkpoints") / study.fingerprint[:16]


@contextmanager
def _use_budget(study: Study, output_dir: Path, resources: Resources) -> Iterator[None]:
    budget = check_resources(study, output_dir, resources)
    if budget.thread_count < resources.nprocs:
        logger.info(f"Using {budget.thread_count} of {resources.nprocs} cores, as more would exceed the memory")
    if budget.scratch_bytes:
        logger.info(
            f"The working matrices do not fit in memory, and stay on disk in {resources.work_dir or output_dir}"
        )
    if resources.work_dir:
        resources.work_dir.mkdir(parents=True, exist_ok=True)
    workspace = Workspace(
        matrix_bytes=0 if budget.scratch_bytes else math.inf,
        scratch_directory=(resources.work_dir or output_dir).absolute(),
        cache_directory=get_cache_path(output_dir),
        checkpoint_directory=_get_checkpoint_directory(study, output_dir),
    )
    with limit_threads(budget.thread_count), use_workspace(workspace):
        yield


def _run_task(study: Study, output_dir: Path, resources: Resources, number: int, count: int) -> None:
    """Add to the checkpoints the blocks of task `number` of `count`."""
    if (
        get_analysis_state(get_analysis_directory(output_dir, study.analysis), study.fingerprint)
        is not AnalysisState.OUTDATED
    ):
        logger.info("The analysis is up to date")
        return
    with _use_budget(study, output_dir, resources):
        stored, space = store_maps(study, get_cache_path(output_dir)) if study.space else (None, None)
        if number == 0:
            logger.info(f"Tasks 1 to {count} can start")
            return
        with use_workspace(replace(get_workspace(), task=(number - 1, count))):
            data = open_study_data(study, stored)
            run_univariate_tests(study, data, space)
            for name in list_model_names(study):
                with suppress(TaskComplete):
                    fit_model(name, study, data, space)
    logger.info(f"Task {number} of {count} is complete")


def _run_workflow(study: Study, output_dir: Path, resources: Resources) -> None:
    # An analysis that is up to date ends without importing Nipype.
    from neurosvm.workflows.analysis import init_analysis_wf, store
    from neurosvm.workflows.graph import run_workflow

    checkpoints = _get_checkpoint_directory(study, output_dir)
    if checkpoints.exists():
        logger.info(f"Resuming from the finished blocks in {checkpoints}")
    with _use_budget(study, output_dir, resources), scratch_directory(resources.work_dir) as work_dir:
        workflow = init_analysis_wf(models=list_model_names(study))
        workflow.inputs.inputnode.study = store(study, work_dir / "study.npz")
        workflow.inputs.inputnode.folder = str(get_analysis_directory(output_dir, study.analysis))
        try:
            run_workflow(workflow, work_dir)
        except InputError:  # a rerun would end in the same way
            _remove_checkpoints(checkpoints)
            raise


def _remove_checkpoints(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError):
        directory.parent.rmdir()


def _redraw_report(study: Study, directory: Path, resources: Resources) -> None:
    from neurosvm.interfaces.analysis import draw_report

    results = load_archive(directory / PENDING_RESULTS, AnalysisResults, import_functions=False)
    with limit_threads(resources.nprocs):
        draw_report(directory, study, results)
