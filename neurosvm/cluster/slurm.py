"""Wrappers of the Slurm commands. None of them requires Slurm accounting."""

import math
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from neurosvm.errors import IncompleteError

_PERMANENT_REASON = re.compile(
    r"Partition(TimeLimit|Config)|\w*Max\w+Per(Job|Node|Limit)|QOSMin|\w+NotAllowed|Job's \w+ not permitted"
    r"|DependencyNever|BadConstr"
)
_PERMANENT_TIMEOUT_SECONDS = 10
# Slurm also reports these while it reloads its accounts, or while nodes are down.
_POSSIBLY_TRANSIENT_REASON = re.compile(r"Invalid|PartitionNodeLimit")
_POSSIBLY_TRANSIENT_TIMEOUT_SECONDS = 600

# Prefixes of the environment variables that are not passed to Slurm commands.
_EXCLUDED_VARIABLE_PREFIXES = (
    # These would filter the queue, or pass the limits of a submitting job on to the jobs that it submits.
    *("SQUEUE_", "SINFO_", "SLURM_MEM_", "SLURM_CPUS_", "SLURM_TRES_", "SLURM_ARRAY_"),
    # These would make the group job an array, redirect its errors, send it to another cluster, or block.
    *("SBATCH_ARRAY_INX", "SBATCH_ERROR", "SBATCH_CLUSTERS", "SBATCH_WAIT"),
)


@dataclass(frozen=True)
class Task:
    """A job or array task in the queue.

    Attributes
    ----------
    job_id : str
        For an array task, the ID of the array.
    array_index : str
    directory : Path
        The working directory, which identifies the submission.
    reason : str
        Slurm's reason code, for a pending task.
    """

    job_id: str
    array_index: str
    directory: Path
    reason: str

    @property
    def exceeds_limits(self) -> bool:
        """Whether the task's resource request exceeds the site's limits."""
        return bool(_PERMANENT_REASON.match(self.reason))

    @property
    def pending_timeout(self) -> float:
        """The time for which `reason` must persist before the task is cancelled, in seconds."""
        if self.exceeds_limits:
            return _PERMANENT_TIMEOUT_SECONDS
        return _POSSIBLY_TRANSIENT_TIMEOUT_SECONDS if _POSSIBLY_TRANSIENT_REASON.match(self.reason) else math.inf


def is_installed() -> bool:
    """Check whether sbatch is on the PATH.

    Returns
    -------
    bool
    """
    return shutil.which("sbatch") is not None


def submit_job(script: Path, log_name: str, *options: str) -> str:
    """Submit a job script, with its directory as the working directory.

    Parameters
    ----------
    script : Path
    log_name : str
        The name of the log file in that directory, as an sbatch filename pattern.
    *options : str
        Additional sbatch options.

    Returns
    -------
    str
        The job ID.
    """
    escaped_directory = str(script.parent).replace("%", "%%")
    path_options = [f"--chdir={script.parent}", f"--output={escaped_directory}/{log_name}"]
    # SBATCH_* variables override a script's directives, and the command line overrides both.
    header = script.read_text().partition("\n# ")[0]
    directives = re.findall(r"^#SBATCH (?!--output=)(\S+)$", header, re.MULTILINE)
    output = _run_command("sbatch", "--parsable", *directives, *path_options, *options, str(script))
    return output.split()[-1].split(";")[0]


def list_tasks(job_names: str) -> list[Task]:
    """List the current user's pending and running tasks.

    Parameters
    ----------
    job_names : str
        Comma-separated job names.

    Returns
    -------
    list of Task
    """
    states = "PENDING,CONFIGURING,RUNNING,SUSPENDED,REQUEUED"
    filters = ["--all", "--array", "--me", f"--states={states}", f"--name={job_names}"]
    output = _run_command("squeue", "--noheader", *filters, "--format=%F|%K|%r|%Z")
    rows = (line.split("|", 3) for line in output.splitlines())
    return [Task(job_id, array_index, Path(directory), reason) for job_id, array_index, reason, directory in rows]


def get_time_limit_minutes(partition: str | None) -> int | None:
    """Get the time limit of a partition.

    Parameters
    ----------
    partition : str or None
        None is the default partition.

    Returns
    -------
    int or None
        In minutes. None if the partition is unlimited or unknown.
    """
    output = _run_command("sinfo", "--noheader", "--all", "--format=%P %l")
    for name, limit in map(str.split, output.splitlines()):
        is_selected = name.rstrip("*") == partition if partition else name.endswith("*")
        match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
        if is_selected and match:
            days, hours, minutes = map(int, match.groups("0"))
            return (24 * days + hours) * 60 + minutes
    return None


def cancel_job(job_id: str) -> None:
    """Cancel a job, or all tasks of an array.

    Parameters
    ----------
    job_id : str
    """
    _run_command("scancel", job_id)


def get_max_array_size() -> int:
    """Get the maximum number of tasks in a job array.

    Returns
    -------
    int
        One less than the site's limit, which is an exclusive bound on the index, because tasks are numbered from 1.
    """
    configuration = _run_command("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", configuration)
    return max(1, min(map(int, limits), default=1001) - 1)


def _run_command(*command: str) -> str:
    """Return the standard output of a command, or raise `IncompleteError` if it fails."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(_EXCLUDED_VARIABLE_PREFIXES)
    }
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="surrogateescape", check=False
    )
    if result.returncode:
        raise IncompleteError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout
