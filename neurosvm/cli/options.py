"""The command-line options, derived from the field declarations of the settings classes."""

# ruff: noqa: RUF009  (`declare_option` returns a dataclass field)

from collections.abc import Callable, Iterable
from dataclasses import MISSING, Field, dataclass, fields
from pathlib import Path
from typing import Any

from neurosvm.learn.learners import list_learners
from neurosvm.learn.transformers import list_transformers
from neurosvm.settings import Analysis, Prepared, Resources, Scans
from neurosvm.settings.declaration import Section, declare_option, get_value_type, is_multivalued


@dataclass(frozen=True, kw_only=True)
class _CommandOptions:
    """Declarations of the options that belong to no settings class."""

    fwhm: float | None = declare_option(
        None,
        Section.PREDICTION,
        "smooth the maps by this instead of the training value; 0 if they are smoothed already",
        metavar="MM",
    )
    pattern: str | None = declare_option(
        None,
        Section.IMPORT,
        "each file or DICOM directory within SOURCE, as '{subject}_{session}.nii*' or '{subject}/{session}' (default: "
        "each file or directory is a subject)",
        metavar="PATTERN",
    )
    wait: bool = declare_option(False, Section.JOBS, "show progress, and exit with the group job's status")
    dry_run: bool = declare_option(False, Section.JOBS, "print the job scripts, and submit nothing")
    config: Path | None = declare_option(
        None, Section.RUNNING, "a TOML recipe of these options; the command line takes precedence"
    )


_DECLARING_CLASSES = (Scans, Prepared, Analysis, Resources, _CommandOptions)
_ALIASES = {"C": ("--cost",), "neighbours": ("--neighbors",), "nprocs": ("--n_cpus", "--n-cpus"), "work_dir": ("-w",)}
# `neurosvm.settings` is in a lower layer than these registries, so it cannot declare their contents as choices.
_REGISTRIES: dict[str, Callable[[], Iterable[str]]] = {"machine": list_learners, "reduce": list_transformers}
_DEFAULT_METAVARS = {Path: "FILE", int: "N", float: "X"}


@dataclass(frozen=True, kw_only=True)
class Option:
    """A command-line option and recipe key.

    Attributes
    ----------
    name : str
        The name of its field.
    section : Section
    help : str
        The help text, with other options in backticks.
    value_type : type
        The type of one value; `bool` for an option that takes none.
    is_multivalued : bool
    converter : callable
        Converts one argument to a value.
    metavar : str or None
    choices : tuple of str, or None
    """

    name: str
    section: Section
    help: str
    value_type: type
    is_multivalued: bool
    converter: Callable[[str], Any]
    metavar: str | None
    choices: tuple[str, ...] | None

    @property
    def flag(self) -> str:
        """The documented spelling, such as --cv-group."""
        return f"--{self.name.replace('_', '-')}"

    @property
    def spellings(self) -> list[str]:
        """`flag`, then its form with underscores and its aliases."""
        return list(dict.fromkeys([self.flag, f"--{self.name}", *_ALIASES.get(self.name, ())]))


def list_options(sections: Iterable[Section] = Section) -> list[Option]:
    """List the options of some sections.

    Parameters
    ----------
    sections : iterable of Section
        By default, all.

    Returns
    -------
    list of Option
        In the order of `sections`, then in field order.
    """
    declarations = [declaration for cls in _DECLARING_CLASSES for declaration in fields(cls)]
    options: dict[str, Option] = {}
    for section in sections:
        for declaration in declarations:
            if declaration.metadata["section"] is section:  # of two with one name, the first serves both
                options.setdefault(declaration.name, _build_option(declaration))
    return list(options.values())


def _build_option(declaration: Field[Any]) -> Option:
    metadata = declaration.metadata
    value_type = get_value_type(declaration)
    registry = _REGISTRIES.get(declaration.name)
    return Option(
        name=declaration.name,
        section=metadata["section"],
        help=metadata["help"] + _format_default(declaration.default),
        value_type=value_type,
        is_multivalued=is_multivalued(declaration),
        converter=metadata["converter"] or value_type,
        metavar=metadata["metavar"] or _DEFAULT_METAVARS.get(value_type),
        choices=tuple(registry()) if registry else metadata["choices"],
    )


def _format_default(default: Any) -> str:
    if default is False or default in (MISSING, None, ()):
        return ""
    values = default if isinstance(default, tuple) else (default,)
    return f" (default: {' '.join(map(str, values))})"
