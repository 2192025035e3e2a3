"""Build the command that starts neurosvm in a job: this installation, or a container with read-only inputs."""

import csv
import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from neurosvm.cluster.settings import Cluster
from neurosvm.errors import InputError

_MAX_MOUNTS = 20


def build_launch_command(
    cluster: Cluster, inputs: Sequence[Path], outputs: Sequence[Path], cpus: int, memory: str
) -> list[str]:
    """Build the command that precedes neurosvm's arguments.

    Parameters
    ----------
    cluster : Cluster
        Without an `image`, the command runs the current Python interpreter.
    inputs, outputs : sequence of Path
        Mounted read-only and writable, at the same paths as on the host.
    cpus : int
        The CPU limit of the job.
    memory : str
        The memory limit of the job, such as "4G".

    Returns
    -------
    list of str
    """
    if cluster.image is None:
        return [sys.executable, "-m", "neurosvm"]
    # An output directory may be inside an input, so parents are mounted first.
    mounts = []
    for path in sorted({*inputs, *outputs}, key=lambda path: (len(path.parts), path)):
        mounts += ["--mount", _format_mount(path, writable=path in outputs)]
    if cluster.runtime != "docker":
        return [cluster.runtime, "exec", "--cleanenv", "--no-home", *mounts, cluster.image, "neurosvm"]
    # Docker's daemon starts the container outside the job, so the job's limits are repeated.
    limits = [f"--cpus={cpus}", f"--memory={memory}", f"--user={os.getuid()}:{os.getgid()}"]
    limits += [f"--group-add={group}" for group in os.getgroups()]
    return ["docker", "run", "--rm", "--network=none", "--read-only", "--volume=/tmp", *limits, *mounts, cluster.image]


def find_linked_directories(files: Iterable[Path], root: Path) -> list[Path]:
    """Find the directories outside `root` that symbolic links point into, which must also be mounted.

    Parameters
    ----------
    files : iterable of Path
        Paths under `root`. Those that do not exist are skipped.
    root : Path

    Returns
    -------
    list of Path
        The directories, or their common ancestor if there are more than 20.

    Raises
    ------
    InputError
        If that ancestor is the root of the file system.
    """
    directories = set()
    for file in filter(Path.exists, files):
        for target in _iterate_link_targets(root, file.relative_to(root).parts):
            if not target.is_relative_to(root):
                directories.add(target if target.is_dir() else target.parent)
    if len(directories) <= _MAX_MOUNTS:
        return sorted(directories)
    ancestor = Path(os.path.commonpath(directories))
    if len(ancestor.parts) < 2:
        raise InputError(f"the scans of {root} link to {len(directories)} directories with no common ancestor to mount")
    return [ancestor]


def _iterate_link_targets(root: Path, parts: Sequence[str]) -> Iterator[Path]:
    """Yield every intermediate link target of a path, unresolved, because a container follows each in turn."""
    path = root
    for part in parts:
        path /= part
        while path.is_symlink():
            path = Path(os.path.normpath(path.parent / path.readlink()))
            yield path


def _format_mount(path: Path, *, writable: bool) -> str:
    """Format a bind mount. Docker and Apptainer both parse it as a CSV record."""
    fields = ["type=bind", f"source={path}", f"destination={path}"]
    if not writable:
        fields.append("readonly")
    record = io.StringIO()
    csv.writer(record, lineterminator="").writerow(fields)
    return record.getvalue()
