"""Parse the arguments of each command, from the command line and from a recipe."""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from neurosvm import __version__
from neurosvm.cli.messages import spell_options
from neurosvm.cli.options import Option, list_options
from neurosvm.cli.recipe import read_recipe, read_recipe_arguments, resolve_recipe_path
from neurosvm.errors import InputError, reject_unused_options
from neurosvm.settings.declaration import Section

_USAGE = """\
neurosvm BIDS_DIR OUTPUT_DIR participant [options]
       neurosvm BIDS_DIR OUTPUT_DIR group --target COLUMN [--groups CASE CONTROL] [options]
       neurosvm analyze TABLE OUTPUT_DIR --target COLUMN [--images PATTERN] [options]
       neurosvm predict MODEL INPUT OUTPUT_DIR [options]
       neurosvm import SOURCE BIDS_DIR [--pattern PATTERN]
       neurosvm submit RECIPE [--wait] [--dry-run]
       neurosvm demo OUTPUT_DIR"""

DESCRIPTION = "Voxel-based morphometry and SVM classification of T1 MRI. Each command has its own --help."
ANALYSIS_LEVELS = ("participant", "group")
POSITIONAL_HELP = {
    "bids_dir": "the scans, in BIDS layout",
    "output_dir": "the directory for derivatives and reports",
    "analysis_level": "participant: preprocess only; group: also analyse and report",
    "table": "one row per sample",
    "model": "a directory such as OUTPUT_DIR/group/NAME/models/whole-brain",
    "input": "a BIDS directory, a derivatives directory, a table, or a map",
    "source": "a directory of NIfTI files, or of a DICOM directory for each subject",
    "recipe": "a TOML file with bids_dir, output_dir, the options of group, and [cluster]",
}


@dataclass(frozen=True)
class Command:
    """The arguments that a command takes.

    Attributes
    ----------
    paths : tuple of str
        The names of its positional path arguments.
    sections : tuple of Section
        Its options, in the order of the help.
    """

    paths: tuple[str, ...]
    sections: tuple[Section, ...]


_GROUP_SECTIONS = (
    Section.TABLES,
    Section.DESIGN,
    Section.VOXELS,
    Section.MACHINE,
    Section.SELECTION,
    Section.VALIDATION,
)
# "bids" is the BIDS App form, which has no command name and ends with an analysis level.
COMMANDS = {
    "bids": Command(("bids_dir", "output_dir"), (Section.SCANS, *_GROUP_SECTIONS, Section.RUNNING)),
    "analyze": Command(("table", "output_dir"), (Section.MAPS, Section.FEATURES, *_GROUP_SECTIONS, Section.RUNNING)),
    "predict": Command(
        ("model", "input", "output_dir"),
        (Section.MAPS, Section.PREDICTION, Section.TABLES, Section.SCANS, Section.RUNNING),
    ),
    "import": Command(("source", "bids_dir"), (Section.IMPORT,)),
    "submit": Command(("recipe",), (Section.JOBS,)),
    "demo": Command(("output_dir",), (Section.RUNNING,)),
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")


def parse_arguments(argv: list[str]) -> Namespace:
    """Parse a command line, and the recipe that it names.

    Parameters
    ----------
    argv : list of str
        The arguments after the program name.

    Returns
    -------
    argparse.Namespace
        `command` is the command name or the analysis level. An option that was not given is None.

    Raises
    ------
    InputError
        If an argument or the recipe is invalid.
    """
    command = "bids"
    if argv and argv[0] in COMMANDS and argv[0] != "bids":
        command, *argv = argv
    arguments = build_parser(command).parse_args(argv)
    if arguments.command == "participant":
        # Checked before the recipe is applied: a recipe applies to both levels, so it may set these options.
        options = list_options((Section.SCANS, *_GROUP_SECTIONS))
        names = [option.name for option in options if option.section is not Section.SCANS]
        reject_unused_options({name: getattr(arguments, name) is not None for name in names}, "the group level")
    if command == "submit":
        _apply_submit_recipe(arguments.recipe, arguments)
    elif command != "import" and arguments.config:
        _apply_recipe(arguments.config, command, arguments)
    return arguments


def build_parser(command: str) -> ArgumentParser:
    """Build the parser of one command.

    Parameters
    ----------
    command : str
        A key of `COMMANDS`.

    Returns
    -------
    argparse.ArgumentParser
        Raises `InputError` for invalid arguments, instead of exiting.
    """
    parser = _Parser(
        prog="neurosvm",
        usage=_USAGE,
        description=DESCRIPTION,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for name in COMMANDS[command].paths:
        parser.add_argument(name, type=Path, metavar=name.upper(), help=POSITIONAL_HELP[name])
    if command == "bids":
        parser.add_argument(
            "command", choices=ANALYSIS_LEVELS, metavar="ANALYSIS_LEVEL", help=POSITIONAL_HELP["analysis_level"]
        )
    else:
        parser.set_defaults(command=command)
    parser.add_argument("--version", action="version", version=f"neurosvm {__version__}")
    groups = {section: parser.add_argument_group(section.value) for section in COMMANDS[command].sections}
    for option in list_options(groups):
        groups[option.section].add_argument(*option.spellings, **_build_argparse_keywords(option))
    return parser


def _build_argparse_keywords(option: Option) -> dict[str, Any]:
    # Every default is None, so that a recipe can fill in the options that were not given.
    keywords = {"dest": option.name, "default": None, "help": spell_options(option.help)}
    if option.value_type is bool:
        return keywords | {"action": "store_true"}
    if option.is_multivalued:
        keywords |= {"nargs": "+", "action": "extend"}
    return {**keywords, "type": option.converter, "metavar": option.metavar, "choices": option.choices}


def _apply_recipe(path: Path, command: str, arguments: Namespace) -> None:
    """Set the options that the command line did not give."""
    placeholders = ["." for _ in COMMANDS[command].paths]
    if command == "bids":
        placeholders.append("group")
    recipe_arguments = read_recipe_arguments(path)
    try:
        recipe_values = build_parser(command).parse_args([*placeholders, *recipe_arguments])
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    for name, value in vars(recipe_values).items():
        if getattr(arguments, name, None) is None:
            setattr(arguments, name, value)


def _apply_submit_recipe(path: Path, arguments: Namespace) -> None:
    """Set the options of `group`, and `bids_dir`, `output_dir` and `cluster`."""
    recipe = read_recipe(path)
    _apply_recipe(path, "bids", arguments)
    for name in COMMANDS["bids"].paths:
        if not isinstance(recipe.get(name), str):
            raise InputError(f'{path} needs {name} = "a directory"')
        setattr(arguments, name, resolve_recipe_path(path, recipe[name]))
    if "nprocs" in recipe or "no_preprocessing" in recipe:
        raise InputError(f"{path}: the jobs set nprocs and no_preprocessing themselves; give cpus under [cluster]")
    if "mem_gb" in recipe or "task" in recipe:
        raise InputError(f"{path}: give memory, group_memory and permutation_tasks under [cluster], not mem_gb or task")
    arguments.cluster = recipe.get("cluster", {})
