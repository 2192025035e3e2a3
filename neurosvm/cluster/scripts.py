"""Format the job scripts. User input reaches their commands only as shell-quoted arguments."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from neurosvm.cluster.settings import Cluster

# File names in the job directory.
PARTICIPANT_SCRIPT = "participant.sh"
PARTICIPANT_LOG = "participant-%a.log"
MATRIX_SCRIPT = "matrix.sh"
MATRIX_LOG = "matrix.log"
PERMUTATION_SCRIPT = "permutations.sh"
PERMUTATION_LOG = "permutations-%a.log"
GROUP_SCRIPT = "group.sh"
GROUP_LOG = "group.log"
STATUS_FILE = "group.status"

_TASK_NUMBER = "${SLURM_ARRAY_TASK_ID:-${PBS_ARRAY_INDEX:-$SGE_TASK_ID}}"


@dataclass(frozen=True, kw_only=True)
class Job:
    """The resource requests and the command of one job script.

    Attributes
    ----------
    name : str
        The Slurm job name.
    cpus : int
    memory, time_limit : str
        In sbatch's syntax.
    launch_command : sequence of str
        The command that precedes neurosvm's arguments.
    bids_dir, output_dir : Path
    analysis_level : {"participant", "group"}
    recipe_file : Path
    work_dir : Path or None
    """

    name: str
    cpus: int
    memory: str
    time_limit: str
    launch_command: Sequence[str]
    bids_dir: Path
    output_dir: Path
    analysis_level: str
    recipe_file: Path
    work_dir: Path | None


def format_participant_script(cluster: Cluster, job: Job, batches: Sequence[Sequence[str]]) -> str:
    """Format the script of the job array that preprocesses the participants.

    Parameters
    ----------
    cluster : Cluster
    job : Job
    batches : sequence of sequence of str
        The participant labels of each array task.

    Returns
    -------
    str
    """
    header = _format_header(cluster, job, {"array": _format_array(cluster, len(batches)), "output": PARTICIPANT_LOG})
    cases = "".join(f"    {index}) labels=({shlex.join(batch)}) ;;\n" for index, batch in enumerate(batches, 1))
    return (
        f"{header}"
        "# For PBS or SGE, replace the #SBATCH lines. Tasks are numbered from 1.\n"
        f'case "{_TASK_NUMBER}" in\n'
        f"{cases}"
        '    *) echo "no such task" >&2; exit 2 ;;\n'
        "esac\n"
        f"{_format_setup(job)}"
        f'exec {_format_command(job)} --participant-label "${{labels[@]}}"\n'
    )


def format_permutation_scripts(cluster: Cluster, job: Job, task_count: int) -> dict[str, str]:
    """Format the job that smooths the maps, and the array that then shares the permutations.

    Parameters
    ----------
    cluster : Cluster
    job : Job
    task_count : int

    Returns
    -------
    dict of str to str
        By file name, in the order of their jobs.
    """
    command = f"{_format_setup(job)}exec {_format_command(job)} --no-preprocessing --task"
    array = {"array": _format_array(cluster, task_count), "output": PERMUTATION_LOG}
    return {
        MATRIX_SCRIPT: f"{_format_header(cluster, job, {'output': MATRIX_LOG})}"
        f"# Start this after every participant task has ended.\n{command} 0/{task_count}\n",
        PERMUTATION_SCRIPT: f"{_format_header(cluster, job, array)}"
        f'# Start this after {MATRIX_SCRIPT} has ended.\n{command} "{_TASK_NUMBER}/{task_count}"\n',
    }


def format_group_script(cluster: Cluster, job: Job) -> str:
    """Format the script of the job that follows the array, and records its exit status in `STATUS_FILE`.

    Parameters
    ----------
    cluster : Cluster
    job : Job

    Returns
    -------
    str
    """
    return (
        f"{_format_header(cluster, job, {'output': GROUP_LOG})}"
        "# Start this after every task has ended, whether or not it succeeded (afterany).\n"
        f"{_format_setup(job)}"
        f"{_format_command(job)} --no-preprocessing\n"
        "status=$?\n"
        f'echo "$status" >{STATUS_FILE}\n'
        'exit "$status"\n'
    )


def _format_array(cluster: Cluster, task_count: int) -> str:
    return f"1-{task_count}%{cluster.max_jobs}" if cluster.max_jobs else f"1-{task_count}"


def _format_header(cluster: Cluster, job: Job, extra_directives: Mapping[str, str]) -> str:
    has_relative_memory = any(option.startswith("--mem-per-") for option in cluster.options)
    directives = {
        "partition": cluster.partition,
        "account": cluster.account,
        "nodes": 1,
        "job-name": job.name,
        "cpus-per-task": job.cpus,
        "mem": None if has_relative_memory else job.memory,  # sbatch rejects both together
        "time": job.time_limit,
        **extra_directives,
    }
    options = [f"--{name}={value}" for name, value in directives.items() if value]
    return "#!/bin/bash\n" + "".join(f"#SBATCH {option}\n" for option in (*options, *cluster.options))


def _format_setup(job: Job) -> str:
    """Create the work directory, which may be on the node's local disk and must exist to be mounted."""
    return f"mkdir -p {shlex.quote(str(job.work_dir))}\n" if job.work_dir else ""


def _format_command(job: Job) -> str:
    arguments = [job.bids_dir, job.output_dir, job.analysis_level, "--config", job.recipe_file, "--nprocs", job.cpus]
    if job.work_dir:
        arguments += ["--work-dir", job.work_dir]
    return shlex.join([*job.launch_command, *map(str, arguments)])
