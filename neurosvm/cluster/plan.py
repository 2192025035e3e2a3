"""Plan the remaining work of a study as arrays of participant and permutation tasks, and one group job."""

import hashlib
import json
import math
import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from neurosvm.cluster import slurm
from neurosvm.cluster.container import build_launch_command, find_linked_directories
from neurosvm.cluster.scripts import (
    GROUP_SCRIPT,
    PARTICIPANT_SCRIPT,
    Job,
    format_group_script,
    format_participant_script,
    format_permutation_scripts,
)
from neurosvm.cluster.settings import Cluster, parse_memory
from neurosvm.dataset.bids import Session, find_sessions
from neurosvm.dataset.study import Study, find_atlas_names_file
from neurosvm.errors import IncompleteError, InputError, reject_unused_options, require_option
from neurosvm.io.files import read_json_record
from neurosvm.outputs.directory import check_output_directory
from neurosvm.outputs.recipe import build_recipe, format_recipe, normalise_path
from neurosvm.outputs.session_files import SessionFiles
from neurosvm.outputs.subject_files import list_subject_files
from neurosvm.settings import Analysis, Scans
from neurosvm.settings.coercion import coerce_fields
from neurosvm.workflows.budget import estimate_memory
from neurosvm.workflows.group import plan_group
from neurosvm.workflows.participant import check_derivatives, check_longitudinal

_SCANS_PER_CPU = 25  # two to ten minutes of work
_MAX_TASKS = 1000
_SAMPLES_PER_PERMUTATION_TASK = 250
_MAX_DEFAULT_PERMUTATION_TASKS = 20
_MAX_REQUESTED_MATRIX_BYTES = 2**33  # larger matrices stay on disk, unless `group_memory` has room
_GIBIBYTE = 2**30
_RECIPE_FILE = "recipe.toml"
_BATCHES_FILE = "batches.json"  # the names of the scans of each array task, by array index


@dataclass(frozen=True, kw_only=True)
class Submission:
    """A study to run on Slurm.

    Attributes
    ----------
    bids_dir, output_dir : Path
    analysis : Analysis or None
        With None, all participants are preprocessed and the group job only writes the cohort tables.
    scans : Scans
    cluster : Cluster
    work_dir : Path or None
        The directory for intermediate files on the nodes.
    """

    bids_dir: Path
    output_dir: Path
    analysis: Analysis | None = None
    scans: Scans = Scans()  # noqa: RUF009  (frozen)
    cluster: Cluster = Cluster()  # noqa: RUF009
    work_dir: Path | None = None

    def __post_init__(self) -> None:
        coerce_fields(self)

    def get_job_name(self, level: str) -> str:
        """Get a Slurm job name that is shared by all submissions to `output_dir`.

        Parameters
        ----------
        level : {"participant", "group"}

        Returns
        -------
        str
        """
        digest = hashlib.sha256(os.fsencode(self.output_dir.resolve())).hexdigest()[:8]
        return f"neurosvm-{level}-{digest}"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The jobs of one submission.

    Attributes
    ----------
    directory : Path
        The job directory, for scripts and logs. It does not exist yet.
    files : dict of str to str
        The text of each file to write in `directory`, by name.
    batches : list of list of str
        The participant labels of each array task.
    permutation_task_count : int
        The size of the array that shares the permutations; 0 if there is none.
    completed_count : int
        The number of sessions whose derivatives are up to date.
    unusable_sessions : list of str
        The label and the cause of each session that cannot be preprocessed.
    active_job_ids : list of str
        Earlier arrays that are still queued, whose scans are not submitted again.
    """

    directory: Path
    files: dict[str, str]
    batches: list[list[str]]
    permutation_task_count: int
    completed_count: int
    unusable_sessions: list[str]
    active_job_ids: list[str]


@dataclass(frozen=True)
class _SchedulerState:
    active_tasks: list[slurm.Task]  # of earlier submissions to the same output directory
    max_task_count: int
    max_minutes: float


def plan_jobs(submission: Submission, *, dry_run: bool = False) -> Plan:
    """Validate a study and plan its jobs, without writing or submitting anything.

    Parameters
    ----------
    submission : Submission
    dry_run : bool
        Whether to assume an empty queue and default limits if Slurm is unavailable.

    Returns
    -------
    Plan

    Raises
    ------
    InputError
        If the study is invalid, so that the error appears before any time is spent in the queue.
    """
    submission = _resolve_paths(submission)
    cluster = submission.cluster
    output_dir = submission.output_dir
    require_option("\\" not in str(output_dir), "output_dir", "without a backslash, which Slurm's log paths exclude")
    sessions, study = _validate_study(submission)
    group_memory = _select_group_memory(cluster, study)

    remaining = [session for session in sessions if not SessionFiles(output_dir, session).read_current_sidecar()]
    check_derivatives(output_dir, [SessionFiles(output_dir, session) for session in remaining])
    if submission.scans.longitudinal or (submission.analysis and submission.analysis.longitudinal):
        remaining = _add_longitudinal_sessions(sessions, remaining, output_dir)
    unusable = _describe_unusable_sessions(remaining)
    if len(unusable) == len(sessions):
        raise InputError(f"no scan can be used; {unusable[sessions[0]]}")

    scheduler = _query_scheduler(submission, dry_run=dry_run)
    usable = [session for session in remaining if session not in unusable]
    scans_by_subject = _find_unsubmitted_scans(usable, scheduler.active_tasks)
    batches = _split_into_batches(list(scans_by_subject), cluster, scheduler.max_task_count)

    directory = output_dir / "jobs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    inputs = _list_input_mounts(submission, sessions) if cluster.image else []
    files = {_RECIPE_FILE: format_recipe(build_recipe(submission.analysis, submission.scans))}
    if batches:
        batch_scans = [[name for subject in batch for name in scans_by_subject[subject]] for batch in batches]
        minutes = min(15 + math.ceil(max(map(len, batch_scans)) / cluster.cpus), scheduler.max_minutes)
        participant_job = _build_job(
            submission,
            "participant",
            directory,
            inputs,
            cpus=cluster.cpus,
            memory=cluster.memory or f"{2 * cluster.cpus}G",
            time_limit=cluster.time or str(minutes),
        )
        files[PARTICIPANT_SCRIPT] = format_participant_script(cluster, participant_job, batches)
        files[_BATCHES_FILE] = json.dumps(dict(enumerate(batch_scans, 1)))
    group_minutes = min(120 + len(sessions) // 5, scheduler.max_minutes)
    group_job = _build_job(
        submission,
        "group",
        directory,
        inputs,
        cpus=cluster.group_cpus or cluster.cpus,
        memory=group_memory,
        time_limit=cluster.group_time or cluster.time or str(group_minutes),
    )
    permutation_task_count = _count_permutation_tasks(cluster, study, scheduler.max_task_count)
    if permutation_task_count:
        files |= format_permutation_scripts(cluster, group_job, permutation_task_count)
    files[GROUP_SCRIPT] = format_group_script(cluster, group_job)
    return Plan(
        directory=directory,
        files=files,
        batches=batches,
        permutation_task_count=permutation_task_count,
        completed_count=len(sessions) - len(remaining),
        unusable_sessions=list(unusable.values()),
        active_job_ids=sorted({task.job_id for task in scheduler.active_tasks}),
    )


def _resolve_paths(submission: Submission) -> Submission:
    return replace(
        submission,
        bids_dir=submission.bids_dir.resolve(),
        output_dir=submission.output_dir.resolve(),
        work_dir=submission.work_dir.resolve() if submission.work_dir else None,
    )


def _validate_study(submission: Submission) -> tuple[list[Session], Study | None]:
    """Run every check that reads no scan. Return the required sessions, and the study of any analysis."""
    cluster = submission.cluster
    if cluster.image and cluster.runtime != "docker" and not Path(cluster.image).exists():
        raise InputError(f"the image {cluster.image} does not exist")
    if submission.analysis is None:
        sessions = find_sessions(submission.bids_dir, submission.scans)
        check_longitudinal(submission.scans, sessions)
        check_output_directory(submission.output_dir, submission.bids_dir, submission.work_dir)
        reject_unused_options({"permutation_tasks": cluster.permutation_tasks}, "a recipe with an analysis")
        return sessions, None
    group_plan = plan_group(
        submission.bids_dir, submission.output_dir, submission.analysis, submission.scans, submission.work_dir
    )
    return group_plan.required_sessions, group_plan.study


def _select_group_memory(cluster: Cluster, study: Study | None) -> str:
    recommended_bytes = required_bytes = float(_GIBIBYTE)
    if study:
        needs = estimate_memory(study, cluster.group_cpus or cluster.cpus)
        recommended_bytes = needs.minimum + (needs.matrices if needs.matrices <= _MAX_REQUESTED_MATRIX_BYTES else 0)
        required_bytes = estimate_memory(study, 1).minimum
    recommended = f"{math.ceil(1.35 * recommended_bytes / _GIBIBYTE + 0.5)}G"
    if not cluster.group_memory:
        return max(recommended, cluster.memory or recommended, key=parse_memory)
    if parse_memory(cluster.group_memory) < required_bytes:
        raise InputError(
            f"[cluster] `group_memory` is {cluster.group_memory}, and this analysis should have {recommended}"
        )
    return cluster.group_memory


def _count_permutation_tasks(cluster: Cluster, study: Study | None, max_task_count: int) -> int:
    if study is None:
        return 0
    default_count = min(study.shape[0] // _SAMPLES_PER_PERMUTATION_TASK, _MAX_DEFAULT_PERMUTATION_TASKS)
    count = min(cluster.permutation_tasks or default_count, max_task_count)
    return count if count > 1 else 0


def _add_longitudinal_sessions(
    sessions: Sequence[Session], remaining: Sequence[Session], output_dir: Path
) -> list[Session]:
    """Add to `remaining` the sessions of each subject whose longitudinal maps are not up to date."""
    pending = set(remaining)
    for files in list_subject_files(output_dir, sessions):
        if files.read_current_results() is None:
            files.check_overwrite()
            pending.update(session_files.session for session_files in files.sessions)
    return [session for session in sessions if session in pending]


def _describe_unusable_sessions(sessions: Sequence[Session]) -> dict[Session, str]:
    causes = {session: session.averaging_error or session.read_error for session in sessions}
    return {session: f"{session.label}: {cause}" for session, cause in causes.items() if cause}


def _query_scheduler(submission: Submission, *, dry_run: bool) -> _SchedulerState:
    partition = submission.cluster.partition or os.environ.get("SBATCH_PARTITION")
    try:
        tasks = slurm.list_tasks(submission.get_job_name("participant"))
        return _SchedulerState(
            active_tasks=[task for task in tasks if not task.exceeds_limits],
            max_task_count=min(_MAX_TASKS, slurm.get_max_array_size()),
            max_minutes=slurm.get_time_limit_minutes(partition) or math.inf,
        )
    except (IncompleteError, FileNotFoundError):
        if not dry_run:
            raise
        return _SchedulerState(active_tasks=[], max_task_count=_MAX_TASKS, max_minutes=math.inf)


def _find_unsubmitted_scans(sessions: Sequence[Session], active_tasks: Sequence[slurm.Task]) -> dict[str, list[str]]:
    """Return the names of each subject's scans, without the sessions that `active_tasks` will preprocess."""
    directories = {task.directory for task in active_tasks}
    batches = {directory: read_json_record(directory / _BATCHES_FILE) or {} for directory in directories}
    submitted_names = {name for task in active_tasks for name in batches[task.directory].get(task.array_index, ())}
    scans_by_subject: dict[str, list[str]] = {}
    for session in sessions:
        names = [scan.name for scan in session.scans]
        if not submitted_names.issuperset(names):
            scans_by_subject.setdefault(session.subject, []).extend(names)
    return scans_by_subject


def _split_into_batches(subjects: list[str], cluster: Cluster, max_task_count: int) -> list[list[str]]:
    """Split into batches of equal size, so that no task has only seconds of work."""
    subject_count = len(subjects)
    if cluster.batch_size:
        requested_count = math.ceil(subject_count / cluster.batch_size)
    else:
        requested_count = max(1, round(subject_count / (_SCANS_PER_CPU * cluster.cpus)))
    batch_count = min(requested_count, max_task_count, subject_count)
    return [
        subjects[subject_count * index // batch_count : subject_count * (index + 1) // batch_count]
        for index in range(batch_count)
    ]


def _list_input_mounts(submission: Submission, sessions: Sequence[Session]) -> list[Path]:
    """List the paths that a container must be able to read."""
    bids_dir = submission.bids_dir
    analysis = submission.analysis
    option_paths = [submission.scans.bids_filter_file]
    if analysis:
        option_paths += [analysis.participants, analysis.mask, Path(analysis.atlas), find_atlas_names_file(analysis)]
    option_files = [normalise_path(path) for path in option_paths if path and path.is_file()]
    bids_files = [bids_dir / "participants.tsv"]
    for session in sessions:
        bids_files += [*session.scans, bids_dir / session.subject / f"{session.subject}_sessions.tsv"]
    return [bids_dir, *find_linked_directories(bids_files, bids_dir), *option_files]


def _build_job(
    submission: Submission,
    level: str,
    directory: Path,
    inputs: Sequence[Path],
    *,
    cpus: int,
    memory: str,
    time_limit: str,
) -> Job:
    """Build the "participant" or the "group" job. Without an analysis, both run the participant level."""
    outputs = [path for path in (submission.output_dir, submission.work_dir) if path]
    return Job(
        name=submission.get_job_name(level),
        cpus=cpus,
        memory=memory,
        time_limit=time_limit,
        launch_command=build_launch_command(submission.cluster, inputs, outputs, cpus, memory),
        bids_dir=submission.bids_dir,
        output_dir=submission.output_dir,
        analysis_level=level if submission.analysis else "participant",
        recipe_file=directory / _RECIPE_FILE,
        work_dir=submission.work_dir,
    )
