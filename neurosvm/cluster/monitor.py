"""Poll the queue until the jobs of a submission have ended."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from neurosvm._utils.loggers import output_logger
from neurosvm._utils.progress import create_progress_bar
from neurosvm.cluster import slurm
from neurosvm.cluster.plan import Plan, Submission
from neurosvm.cluster.scripts import GROUP_LOG, STATUS_FILE
from neurosvm.errors import IncompleteError

logger = logging.getLogger(__name__)

_MAX_FAILED_POLLS = 20
_MAX_POLL_INTERVAL_SECONDS = 30
_STATUS_FILE_TIMEOUT_SECONDS = 10
_NORMAL_REASONS = {"", "None", "Priority", "Resources", "Dependency", "JobArrayTaskLimit", "Prolog", "Cleaning"}


def wait_for_jobs(submission: Submission, plan: Plan, group_job_id: str) -> int:
    """Block until the group job has left the queue, and forward its log to the "neurosvm.stdout" logger.

    Parameters
    ----------
    submission : Submission
    plan : Plan
        The plan that was submitted.
    group_job_id : str

    Returns
    -------
    int
        The exit status of the group job.

    Raises
    ------
    IncompleteError
        If a job can never start, the group job was cancelled or killed, or Slurm stops responding.
    """
    job_names = f"{submission.get_job_name('participant')},{submission.get_job_name('group')}"
    task_count = len(plan.batches) + plan.permutation_task_count + bool(plan.permutation_task_count) + 1
    elapsed_seconds = 0.0
    failed_poll_count = 0
    ended_count = 0
    pending_since: dict[tuple[str, str], float] = {}
    with create_progress_bar("Jobs ended", task_count) as progress:
        while True:
            interval = min(_MAX_POLL_INTERVAL_SECONDS, 1 + elapsed_seconds / 20)
            time.sleep(interval)
            elapsed_seconds += interval
            try:
                tasks = [task for task in slurm.list_tasks(job_names) if task.directory == plan.directory]
            except IncompleteError:  # a busy controller does not always respond
                failed_poll_count += 1
                if failed_poll_count > _MAX_FAILED_POLLS:
                    raise
                continue
            failed_poll_count = 0
            progress.update(task_count - len(tasks) - ended_count)
            ended_count = task_count - len(tasks)
            blocked_task = _find_blocked_task(tasks, pending_since, elapsed_seconds)
            if blocked_task:
                for job_id in {group_job_id, *(task.job_id for task in tasks)}:
                    slurm.cancel_job(job_id)
                raise IncompleteError(
                    f"job {blocked_task.job_id} could never start ({blocked_task.reason}), and was cancelled; "
                    "see [cluster]"
                )
            if all(task.job_id != group_job_id for task in tasks):
                break
    return _collect_exit_status(plan.directory, group_job_id)


def _find_blocked_task(
    tasks: list[slurm.Task], pending_since: dict[tuple[str, str], float], now: float
) -> slurm.Task | None:
    """Find a task whose pending reason has exceeded its timeout.

    `pending_since` maps (job ID, reason) to the time of its first observation, in seconds, and is updated in place.
    """
    pending = {(task.job_id, task.reason): task for task in tasks if task.reason not in _NORMAL_REASONS}
    for key in pending_since.keys() - pending.keys():
        del pending_since[key]
    for job_id, reason in sorted(pending.keys() - pending_since.keys()):
        logger.info(f"Job {job_id} is pending: {reason}")
        pending_since[job_id, reason] = now
    return next((task for key, task in pending.items() if now - pending_since[key] >= task.pending_timeout), None)


def _collect_exit_status(job_directory: Path, group_job_id: str) -> int:
    status_file = job_directory / STATUS_FILE
    for _ in range(_STATUS_FILE_TIMEOUT_SECONDS):  # a network file system lists a new file with a delay
        if status_file in job_directory.iterdir():
            break
        time.sleep(1)
    with suppress(FileNotFoundError):
        group_log = (job_directory / GROUP_LOG).read_text(errors="replace")
        if group_log:
            output_logger.info(group_log.removesuffix("\n"))
    with suppress(FileNotFoundError, ValueError):
        return int(status_file.read_text())
    raise IncompleteError(f"the group job {group_job_id} was cancelled or killed; submit again for the remaining work")
