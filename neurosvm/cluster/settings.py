"""The [cluster] table of a recipe."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from neurosvm.errors import InputError, require_option
from neurosvm.settings.coercion import coerce_fields
from neurosvm.settings.declaration import Constraint, validate_fields

# Field metadata. A value in an #SBATCH line cannot be quoted, so each is restricted to a pattern.
_NAME = {"constraint": Constraint.from_pattern(r"[\w.,@+-]+", "a name of letters, digits and _.,@+-")}
_TIME = {"constraint": Constraint.from_pattern(r"(\d+-)?\d+(:\d+){0,2}", 'a time such as "2:00:00"')}
_MEMORY = {"constraint": Constraint.from_pattern(r"[1-9]\d*[MGT]", 'an amount such as "4G"')}
_COUNT = {"constraint": Constraint(lambda value: type(value) is int and value >= 1, "an integer >= 1")}
_IMAGE = {"constraint": Constraint.from_pattern(r"[^-\0][^\0]*", "the file or name of a container image")}
_RUNTIME = {"constraint": Constraint.from_choices(("apptainer", "singularity", "docker"))}
_SBATCH_OPTIONS = {
    "constraint": Constraint.from_pattern(r"--[a-z-]+(=[\w.,:@+/&|\[\]-]+)?", 'a list such as ["--qos=long"]')
}

_RESERVED_SBATCH_OPTIONS = (
    "--job-name",
    "--array",
    "--output",
    "--chdir",
    "--dependency",
    "--clusters",
    "--cpus-per-task",
    "--mem",
)
_BYTES_PER_UNIT = {"M": 2**20, "G": 2**30, "T": 2**40}


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """The resource requests of the Slurm jobs. None selects a default that depends on the study or the site.

    Attributes
    ----------
    partition, account : str or None
    time, memory : str or None
        The limits of each array task in sbatch's syntax, such as "2:00:00" and "4G".
    cpus : int
        The CPUs of each array task.
    group_time, group_memory : str or None
        The limits of the group job. The defaults derive from `time` and `memory`, and from the size of the study.
    group_cpus : int or None
        The CPUs of the group job. By default, `cpus`.
    max_jobs : int or None
        The maximum number of concurrent array tasks.
    batch_size : int or None
        The number of participants in each array task.
    permutation_tasks : int or None
        The number of array tasks that share the analysis's permutations, with the group job's resources; 1 leaves them
        to the group job. By default one for every 250 samples, and at most 20.
    image : str or None
        A container image. By default the jobs run the current Python interpreter.
    runtime : {"apptainer", "singularity", "docker"}
    options : tuple of str
        Additional sbatch options, such as "--qos=long".
    """

    partition: str | None = field(default=None, metadata=_NAME)
    account: str | None = field(default=None, metadata=_NAME)
    time: str | None = field(default=None, metadata=_TIME)
    memory: str | None = field(default=None, metadata=_MEMORY)
    cpus: int = field(default=1, metadata=_COUNT)
    group_time: str | None = field(default=None, metadata=_TIME)
    group_memory: str | None = field(default=None, metadata=_MEMORY)
    group_cpus: int | None = field(default=None, metadata=_COUNT)
    max_jobs: int | None = field(default=None, metadata=_COUNT)
    batch_size: int | None = field(default=None, metadata=_COUNT)
    permutation_tasks: int | None = field(default=None, metadata=_COUNT)
    image: str | None = field(default=None, metadata=_IMAGE)
    runtime: str = field(default="apptainer", metadata=_RUNTIME)
    options: tuple[str, ...] = field(default=(), metadata=_SBATCH_OPTIONS)

    def __post_init__(self) -> None:
        coerce_fields(self)
        try:
            validate_fields(self)
            reserved = list(filter(_is_reserved_option, self.options))
            require_option(not reserved, "options", f"without {' '.join(reserved)}, which neurosvm sets")
            require_option(self.image is not None or self.runtime == "apptainer", "image", "given with `runtime`")
        except InputError as error:
            raise InputError(f"[cluster] {error}") from None

    @classmethod
    def from_table(cls, table: Any, recipe: Path) -> "Cluster":
        """Build the settings from the [cluster] table of a recipe.

        Parameters
        ----------
        table : dict
            The parsed table. Keys may have hyphens for underscores.
        recipe : Path
            The recipe file. An image file is relative to its directory.

        Returns
        -------
        Cluster

        Raises
        ------
        InputError
            If a key is unknown or a value is invalid.
        """
        if not isinstance(table, dict):
            raise InputError(f"{recipe}: cluster must be a table, under a line [cluster]")
        values: dict[str, Any] = {key.replace("-", "_"): value for key, value in table.items()}
        field_names = [declaration.name for declaration in fields(cls)]
        unknown_keys = set(values) - set(field_names)
        if unknown_keys:
            raise InputError(f"{recipe}: [cluster] has no '{min(unknown_keys)}'; it takes {', '.join(field_names)}")
        image = values.get("image")
        if isinstance(image, str) and values.get("runtime") != "docker":
            values["image"] = str((recipe.parent / os.path.expanduser(image)).absolute())
        try:
            return cls(**values)
        except InputError as error:
            raise InputError(f"{recipe}: {error}") from None


def parse_memory(memory: str) -> int:
    """Convert an amount of memory to bytes.

    Parameters
    ----------
    memory : str
        An integer followed by M, G or T, which are powers of 1024.

    Returns
    -------
    int
    """
    return int(memory[:-1]) * _BYTES_PER_UNIT[memory[-1]]


def _is_reserved_option(option: str) -> bool:
    """Check by prefix, because sbatch accepts abbreviated options."""
    return any(reserved.startswith(option.partition("=")[0]) for reserved in _RESERVED_SBATCH_OPTIONS)
