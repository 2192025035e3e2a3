"""`participant`: preprocess the sessions that need it, and tabulate the cohort."""

import logging
import os
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

from neurosvm import METHOD_VERSION
from neurosvm._utils.progress import create_progress_bar
from neurosvm.analysis.quality import compare_quality
from neurosvm.dataset.bids import Session, find_sessions
from neurosvm.dataset.preprocessed import PreprocessedSession
from neurosvm.errors import IncompleteError, reject_unused_options
from neurosvm.outputs.cohort_tables import (
    check_cohort_tables,
    remove_cohort_tables,
    write_cohort_tables,
    write_longitudinal_table,
)
from neurosvm.outputs.derivatives import get_sidecar_signatures
from neurosvm.outputs.directory import check_output_directory, write_dataset_description
from neurosvm.outputs.session_files import SessionFiles
from neurosvm.outputs.subject_files import SubjectFiles, list_subject_files
from neurosvm.report.quality import render_cohort_report
from neurosvm.settings import Resources, Scans

logger = logging.getLogger(__name__)

_MAX_SMALL_STUDY_SIZE = 100
_MAX_TABULATION_ATTEMPTS = 3

Preprocessed = dict[Session, PreprocessedSession]
Files = TypeVar("Files", SessionFiles, SubjectFiles)
Result = TypeVar("Result")


def run_participant(
    bids_dir: Path, output_dir: Path, scans: Scans | None = None, resources: Resources | None = None
) -> dict[str, str]:
    """Preprocess every session that is not up to date.

    Parameters
    ----------
    bids_dir : Path
        The raw scans.
    output_dir : Path
        The directory for the derivatives.
    scans : Scans, optional
        Which scans to use; all by default.
    resources : Resources, optional
        The cores and the work directory.

    Returns
    -------
    dict of str to str
        Why each rejected scan failed, by its session's label, such as "sub-01_ses-2".
    """
    bids_dir, output_dir = Path(bids_dir), Path(output_dir)
    scans = scans or Scans()
    resources = resources or Resources()
    reject_unused_options({"task": resources.task}, "`group` and `analyze`")
    sessions = find_sessions(bids_dir.absolute(), scans)
    check_longitudinal(scans, sessions)
    check_output_directory(output_dir, bids_dir, resources.work_dir)
    is_array_task = bool(scans.participant_label) and not resources.no_preprocessing
    preprocessed = preprocess_sessions(bids_dir, scans, sessions, output_dir, resources, is_array_task=is_array_task)
    return {session.label: result.failure for session, result in preprocessed.items() if result.failure}


def check_longitudinal(scans: Scans, sessions: Sequence[Session]) -> None:
    """Raise `InputError` if `scans` asks for longitudinal maps, and `sessions` are not named."""
    has_no_sessions = scans.longitudinal and not any(session.session for session in sessions)
    reject_unused_options({"longitudinal": has_no_sessions}, "scans in ses-* directories")


def check_derivatives(output_dir: Path, pending: Sequence[SessionFiles]) -> None:
    """Raise `InputError` if preprocessing the `pending` sessions into `output_dir` would overwrite a user's file."""
    check_cohort_tables(output_dir)
    for files in pending:
        files.check_overwrite()


def preprocess_sessions(
    bids_dir: Path,
    scans: Scans,
    sessions: Sequence[Session],
    output_dir: Path,
    resources: Resources,
    *,
    is_array_task: bool = False,
    any_method: bool = True,
) -> Preprocessed:
    """Bring the derivatives of some sessions, and the cohort tables, up to date.

    Parameters
    ----------
    bids_dir : Path
        The data set that the cohort tables list.
    scans : Scans
        Its filter applies to those tables. With `longitudinal`, the maps are those through each subject's template.
    sessions : sequence of Session
        The required sessions.
    output_dir : Path
        The directory for the derivatives.
    resources : Resources
        The cores, the work directory, and whether preprocessing is allowed.
    is_array_task : bool
        Whether this may be one of very many jobs, which cannot each tabulate a large cohort.
    any_method : bool
        Whether, with `resources.no_preprocessing`, derivatives that are all of an earlier method may be reused.

    Returns
    -------
    dict of Session to PreprocessedSession
        For each of `sessions`, all of one preprocessing method.
    """
    output_dir = output_dir.absolute()
    preprocessed, method_version = _find_reusable_sessions(
        sessions, output_dir, resources, any_method and not scans.longitudinal
    )
    pending = [SessionFiles(output_dir, session) for session in sessions if session not in preprocessed]
    usable_labels = [files.session.label for files in pending if files.session.is_usable]
    if resources.no_preprocessing and usable_labels:
        raise IncompleteError(
            f"{len(usable_labels)} scan(s) are not preprocessed by method {method_version}; "
            f"run or submit again for {', '.join(usable_labels)}"
        )
    check_derivatives(output_dir, pending)
    write_dataset_description(output_dir)
    logger.info(f"Preprocessing: {len(pending)} to do, {len(preprocessed)} up to date")
    errors: list[str] = []
    if pending:
        from neurosvm.workflows.session import process_session  # a run with nothing to do starts without Nipype

        remove_cohort_tables(output_dir)  # they are about to be out of date
        finished, errors = _process_pending("Preprocessing", process_session, pending, resources)
        preprocessed |= {files.session: result for files, result in finished}
    results = preprocessed
    if scans.longitudinal and not errors:
        longitudinal, errors = _preprocess_subjects(sessions, preprocessed, output_dir, resources)
        results = preprocessed | longitudinal
    for session in sessions:
        if session in results and results[session].failure:
            logger.info(f"{session.label} failed: {results[session].failure}")
    if errors:
        raise IncompleteError(f"could not finish {'; '.join(errors)}. Run again, or omit them with `exclude`")

    if is_array_task and _is_large_study(output_dir, len(sessions)):
        logger.info("The cohort tables are written by `group`, or by `participant` without `participant_label`")
    else:
        all_sessions = find_sessions(bids_dir.absolute(), Scans(bids_filter_file=scans.bids_filter_file))
        _tabulate_cohort(output_dir, all_sessions, preprocessed, method_version)
        logger.info(f"Quality: {output_dir / 'quality.html'}")
    return {session: results[session] for session in sessions}


def _find_reusable_sessions(
    sessions: Sequence[Session], output_dir: Path, resources: Resources, any_method: bool
) -> tuple[Preprocessed, int]:
    """Return the sessions that need no more work, and their preprocessing method."""
    stored = {}
    for session in sessions:
        files = SessionFiles(output_dir, session)
        sidecar = files.read_current_sidecar(any_method=True)
        if sidecar:
            files.remove_stale_lock()
            stored[session] = sidecar.to_session(files.sidecar_path)
    methods = {result.method_version for result in stored.values() if not result.failure}
    if any_method and resources.no_preprocessing and len(methods) == 1:
        (method_version,) = methods
        if method_version != METHOD_VERSION:
            logger.info(f"These derivatives are of preprocessing method {method_version}, and are used as they are")
        return stored, method_version
    current = {session: result for session, result in stored.items() if result.method_version == METHOD_VERSION}
    if len(current) < len(stored) and not resources.no_preprocessing:
        logger.info(
            f"{len(stored) - len(current)} scan(s) have derivatives of preprocessing method "
            f"{min(result.method_version for result in stored.values())}; "
            f"they are recomputed from the raw scans by method {METHOD_VERSION}"
        )
    return current, METHOD_VERSION


def _preprocess_subjects(
    sessions: Sequence[Session], preprocessed: Preprocessed, output_dir: Path, resources: Resources
) -> tuple[Preprocessed, list[str]]:
    """Return the sessions with their longitudinal maps, and a description of each unfinished subject."""
    longitudinal: Preprocessed = {}
    pending = []
    subjects = list_subject_files(output_dir, [session for session in sessions if not preprocessed[session].failure])
    for files in subjects:
        results = files.read_current_results()
        if results is None:
            files.check_overwrite()
            pending.append(files)
        else:
            longitudinal |= files.apply_results(results, preprocessed)
    if pending and resources.no_preprocessing:
        labels = ", ".join(files.label for files in pending)
        raise IncompleteError(f"{len(pending)} subject(s) have no longitudinal maps; run or submit again for {labels}")
    logger.info(f"Longitudinal: {len(pending)} subject(s) to do, {len(subjects) - len(pending)} up to date")
    if not pending:
        return longitudinal, []
    from neurosvm.workflows.subject import process_subject

    remove_cohort_tables(output_dir)
    finished, errors = _process_pending("Longitudinal", process_subject, pending, resources)
    for files, results in finished:
        longitudinal |= files.apply_results(results, preprocessed)
    return longitudinal, errors


def _process_pending(
    title: str,
    process: Callable[[Files, Path, int], Result | IncompleteError],
    pending: Sequence[Files],
    resources: Resources,
) -> tuple[list[tuple[Files, Result]], list[str]]:
    """Return each finished session or subject with its result, and a description of each unfinished one."""
    from neurosvm.workflows.workers import process_in_workers

    # One whose job was killed is processed last, so that it does not block the others.
    ordered = sorted(pending, key=lambda files: files.was_interrupted)
    finished = []
    errors = []
    with create_progress_bar(title, len(pending)) as bar:
        for files, result in process_in_workers(process, ordered, resources):
            if isinstance(result, IncompleteError):
                errors.append(f"{files.label} ({result})")
            else:
                finished.append((files, result))
            bar.update()
    return finished, errors


def _tabulate_cohort(output_dir: Path, sessions: Sequence[Session], known: Preprocessed, method_version: int) -> None:
    """Write the cohort tables, again if other jobs finish meanwhile. Sessions not in `known` are read from disk."""
    tabulated_signatures = None
    for _ in range(_MAX_TABULATION_ATTEMPTS):
        signatures = get_sidecar_signatures(output_dir)
        if signatures == tabulated_signatures:
            break
        tabulated_signatures = signatures
        results = {}
        page_paths = []
        for session in sessions:
            files = SessionFiles(output_dir, session)
            result = known.get(session) or _read_session(files, method_version)
            if result:
                results[session] = result
                page_paths.append(files.page_path.relative_to(output_dir).as_posix())
        qualities = compare_quality(list(results.values()))
        write_cohort_tables(output_dir, qualities, render_cohort_report(qualities, page_paths))
        longitudinal: Preprocessed = {}
        subjects = {path.parent.name for path in signatures if path.name.endswith("_longitudinal.json")}
        for subject in list_subject_files(output_dir, [session for session in results if session.subject in subjects]):
            subject = subject.restrict_to_stored()
            subject_results = subject.read_current_results()
            longitudinal |= subject.apply_results(subject_results, results) if subject_results else {}
        write_longitudinal_table(output_dir, list(longitudinal.values()))


def _read_session(files: SessionFiles, method_version: int) -> PreprocessedSession | None:
    sidecar = files.read_matching_sidecar()
    return sidecar.to_session(files.sidecar_path) if sidecar and sidecar.method_version == method_version else None


def _is_large_study(output_dir: Path, session_count: int) -> bool:
    """Whether tabulating the cohort would cost more than a job of `session_count`. The listing is bounded."""
    with os.scandir(output_dir) as entries:
        return any(islice(entries, _MAX_SMALL_STUDY_SIZE + 2 * session_count, None))
