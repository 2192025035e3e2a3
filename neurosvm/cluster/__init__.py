"""The `submit` command: run a study on Slurm."""

import logging

from neurosvm._utils.loggers import output_logger
from neurosvm.cluster import slurm
from neurosvm.cluster.monitor import wait_for_jobs
from neurosvm.cluster.plan import Plan, Submission, plan_jobs
from neurosvm.cluster.scripts import (
    GROUP_LOG,
    GROUP_SCRIPT,
    MATRIX_LOG,
    MATRIX_SCRIPT,
    PARTICIPANT_LOG,
    PARTICIPANT_SCRIPT,
    PERMUTATION_LOG,
    PERMUTATION_SCRIPT,
)
from neurosvm.errors import IncompleteError, InputError
from neurosvm.io.files import write_file
from neurosvm.outputs.directory import write_dataset_description

logger = logging.getLogger(__name__)

_MAX_LISTED_SESSIONS = 10
_JOBS = (
    (PARTICIPANT_SCRIPT, PARTICIPANT_LOG, "Participant array"),
    (MATRIX_SCRIPT, MATRIX_LOG, "Smoothing"),
    (PERMUTATION_SCRIPT, PERMUTATION_LOG, "Permutation array"),
    (GROUP_SCRIPT, GROUP_LOG, "Group"),
)


def run_submit(given: Submission, *, wait: bool = False, dry_run: bool = False) -> int:
    """Submit a job array for the participants that are not preprocessed yet, and a group job that follows it.

    Between them, a second array shares the permutations of a large analysis.

    The job IDs, the scripts of a dry run and the group job's log go to the "neurosvm.stdout" logger, at level INFO.

    Parameters
    ----------
    given : Submission
        The study and its resource requests.
    wait : bool
        Whether to block until the group job has ended.
    dry_run : bool
        Whether to log the scripts, and neither write nor submit them. Slurm is then not required.

    Returns
    -------
    int
        With `wait`, the exit status of the group job; otherwise 0.

    Raises
    ------
    InputError
        If the study is invalid, or Slurm is not installed.
    IncompleteError
        If a Slurm command fails, or a job is cancelled or can never start.
    """
    if not (dry_run or slurm.is_installed()):
        raise InputError("sbatch is not on the PATH; `dry_run` shows the scripts, for another scheduler")
    plan = plan_jobs(given, dry_run=dry_run)
    _log_plan(plan)
    if dry_run:
        for name, text in plan.files.items():
            if not name.endswith(".json"):
                output_logger.info(f"# ==> {plan.directory / name} <==\n{text}")
        return 0

    write_dataset_description(given.output_dir)
    for name, text in plan.files.items():
        write_file(plan.directory / name, text)
    group_job_id = _submit_jobs(plan)
    if not wait:
        return 0
    try:
        return wait_for_jobs(given, plan, group_job_id)
    except KeyboardInterrupt:
        raise IncompleteError("no longer waiting; the jobs continue") from None


def _log_plan(plan: Plan) -> None:
    participant_count = sum(map(len, plan.batches))
    logger.info(
        f"{participant_count} participants to preprocess in {len(plan.batches)} task(s); "
        f"{plan.completed_count} sessions are up to date"
    )
    if plan.unusable_sessions:
        heading = f"{len(plan.unusable_sessions)} sessions cannot be used, and will be excluded:"
        logger.info("\n  ".join([heading, *plan.unusable_sessions[:_MAX_LISTED_SESSIONS]]))
    if plan.active_job_ids:
        logger.info(f"The group job also waits for job {', '.join(plan.active_job_ids)}, submitted earlier")


def _submit_jobs(plan: Plan) -> str:
    """Submit the scripts of `plan`, each to start after the previous one, and return the ID of the group job."""
    job_ids: dict[str, str] = {}
    dependencies = []
    try:
        for script, log_name, title in _JOBS:
            if script not in plan.files:
                continue
            if script != PARTICIPANT_SCRIPT:
                dependencies = [*plan.active_job_ids, *job_ids.values()]
            # afterany, because a job with an afterok dependency stays pending forever once one task has failed.
            options = [f"--dependency=afterany:{':'.join(dependencies)}"] if dependencies else []
            job_ids[title] = slurm.submit_job(plan.directory / script, log_name, *options)
    except IncompleteError:
        for job_id in job_ids.values():
            slurm.cancel_job(job_id)
        raise
    for title, job_id in job_ids.items():
        output_logger.info(f"{title}: job {job_id}")
    output_logger.info(f"Logs: {plan.directory}")
    return job_ids["Group"]
