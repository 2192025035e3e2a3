"""The CPU and memory limits of this process, which in a container or a cluster job are below the host's."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

# The CPU allocations of Slurm, SGE, PBS Pro and LSF, which do not always enforce them.
_SCHEDULER_CPU_VARIABLES = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS", "NCPUS", "LSB_DJOB_NUMPROC")
_MEBIBYTE = 2**20


def get_available_cpus() -> int:
    """Get the number of CPUs that this process may use.

    Returns
    -------
    int
        The minimum of the affinity mask, the scheduler's allocation and the cgroup quotas.
    """
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    limits += _read_environment_integers(*_SCHEDULER_CPU_VARIABLES)
    for directory in _iterate_cgroup_directories("cpu"):
        bandwidth = _read_file_integers(directory / "cpu.max")
        if not bandwidth:
            bandwidth = _read_file_integers(directory / "cpu.cfs_quota_us", directory / "cpu.cfs_period_us")
        if len(bandwidth) == 2:
            quota, period = bandwidth
            limits.append(math.ceil(quota / period))
    return min(limits)


def get_available_memory() -> int:
    """Get the memory that this process may use.

    Returns
    -------
    int
        The minimum of the physical memory, Slurm's allocation and the cgroup limits, in bytes.
    """
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [_MEBIBYTE * per_node for per_node in _read_environment_integers("SLURM_MEM_PER_NODE")]
    for per_cpu in _read_environment_integers("SLURM_MEM_PER_CPU"):
        limits += [_MEBIBYTE * per_cpu * cpu_count for cpu_count in _read_environment_integers("SLURM_CPUS_ON_NODE")]
    for directory in _iterate_cgroup_directories("memory"):
        limits += _read_file_integers(directory / "memory.max", directory / "memory.limit_in_bytes")
    return min(limits)


def _read_environment_integers(*names: str) -> list[int]:
    """Read the variables that are set to a positive integer."""
    values = [os.environ.get(name, "") for name in names]
    return [int(value) for value in values if value.isdecimal() and int(value) > 0]


def _read_file_integers(*paths: Path) -> list[int]:
    """Read the integers in the readable files. "max" and -1 mean no limit, and are skipped."""
    tokens = [token for path in paths if os.access(path, os.R_OK) for token in path.read_text().split()]
    return [int(token) for token in tokens if token.isdigit()]


def _iterate_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the cgroup (version 1 or 2) of this process, and its ancestors."""
    membership_file = Path("/proc/self/cgroup")
    if not membership_file.exists():
        return
    for line in membership_file.read_text().splitlines():
        _, controllers, cgroup = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            for path in (cgroup, *Path(cgroup).parents):
                yield Path(f"/sys/fs/cgroup/{controllers}{path}")
